//! The keyed hashes under which a call shares a cached result, a session, or its agent's limits.

use toolbus_core::resource_limits::ResolvedLimits;
use toolbus_infra::catalog::Definition;
use toolbus_infra::crypto::vault::{Hash, Vault};
use toolbus_infra::postgres::StoredCall;
use toolbus_schemas::capability::AgentShare;
use toolbus_schemas::json::{Tree, to_bytes};
use toolbus_schemas::manifest::{CacheScope, Manifest};
use uuid::Uuid;

use crate::access::Caller;

/// Returns the key of the call's result in the cache, or `None` if it is not to be cached.
pub(super) fn cache_key(
    vault: &Vault,
    caller: &Caller,
    tool: &Definition,
    call: &StoredCall,
    parameters: &Tree,
    credentials: &[Uuid],
) -> Option<Hash> {
    if call.relations.context.documents.is_some() || call.relations.context.resume.is_some() {
        return None;
    }
    let ([agent, user], project) = match tool.manifest.cache?.scope {
        CacheScope::Caller => (
            caller.identity(),
            caller.project_id.as_deref().unwrap_or_default(),
        ),
        CacheScope::Tenant => Default::default(),
    };
    // The tool sees its context, so another context may give another result.
    let context = call
        .tool_context
        .as_ref()
        .and_then(|json| json.tree().ok())
        .map(|tree| tree.canonical());
    // Other files, hosts or credentials may also give another result.
    let scope = (
        &call.request_bounds.permissions,
        &call.inputs,
        credentials,
        call.masks_results,
    );
    // A caller that only claims a user must not share the verified user's results.
    let scope = to_bytes(&(scope, call.has_verified_user && !user.is_empty()));
    let tenant = caller.tenant_id.as_bytes();
    let project = project.as_bytes();
    let id = tool.id.as_bytes();
    let parts = [
        tenant,
        agent,
        user,
        project,
        id,
        &parameters.canonical(),
        &context.unwrap_or_default(),
        &scope,
    ];
    Some(vault.hash("cache", &parts))
}

/// Returns what the call takes of the memory and CPU that its token allows its agent in all.
///
/// A tool keeps its share while it waits for its own calls, so each level of those is counted apart.
pub(super) fn agent_share(
    vault: &Vault,
    caller: &Caller,
    tool: &Definition,
    limits: &ResolvedLimits,
    call: &StoredCall,
) -> Option<AgentShare> {
    let token = caller
        .token()
        .filter(|_| tool.manifest.run.profile().is_sandboxed)?;
    let most_memory_mb = token.bounds.limits.memory_mb;
    let most_cpu_millicores = token.bounds.limits.cpu_millicores;
    most_memory_mb.or(most_cpu_millicores)?;
    let level = call.relations.inherited.tool_lists.len();
    let suffix = (level > 0).then(|| level.to_string());
    let mut parts = vec![caller.tenant_id.as_bytes(), token.agent_did.as_bytes()];
    parts.extend(suffix.as_ref().map(String::as_bytes));
    let agent = vault.hash("agent", &parts);
    let ResolvedLimits {
        memory_mb,
        cpu_millicores,
        ..
    } = *limits;
    Some(AgentShare {
        agent: hex::encode(agent),
        memory_mb,
        cpu_millicores,
        most_memory_mb,
        most_cpu_millicores,
    })
}

/// Returns the hash of the call's owner, if its tool keeps or does anything for one. The owner is
/// the agent and the verified user that the key or token is bound to, or else the key itself.
pub(super) fn owner(vault: &Vault, caller: &Caller, tool: &Manifest) -> Option<String> {
    if !(tool.calls_tools() || tool.permissions.memory || tool.run.is_stateful_function()) {
        return None;
    }
    let identity = match &caller.bearer {
        Some(bearer) => {
            // A key that is bound to no agent can mint a token for any.
            let unbound_key = caller.key().filter(|key| key.agent_did.is_none());
            let key_id = unbound_key.map(|key| key.id);
            to_bytes(&(key_id, bearer.agent_did(), caller.verified_user()))
        }
        None => to_bytes(&(&caller.agent_did, &caller.user_id)),
    };
    let parts = [caller.tenant_id.as_bytes(), &identity];
    Some(hex::encode(vault.hash("owner", &parts)))
}

/// Returns the lock that has a stateful function's session run one call at a time.
pub(super) fn session_lock(
    vault: &Vault,
    tool: &Manifest,
    call: &StoredCall,
    session_id: Option<&str>,
) -> Option<Hash> {
    let session = || to_bytes(&(&call.owner, session_id, &tool.tool_id));
    (tool.run.is_stateful_function()).then(|| vault.hash("session lock", &[&session()]))
}
