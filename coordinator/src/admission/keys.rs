//! The keyed hashes under which a call shares a cached result, or its agent's limits.

use toolbus_core::resource_limits::ResolvedLimits;
use toolbus_infra::catalog::Definition;
use toolbus_infra::crypto::vault::{Hash, Vault};
use toolbus_infra::postgres::StoredCall;
use toolbus_schemas::capability::AgentShare;
use toolbus_schemas::json::{Tree, to_bytes};
use toolbus_schemas::manifest::CacheScope;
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
pub(super) fn agent_share(
    vault: &Vault,
    caller: &Caller,
    tool: &Definition,
    limits: &ResolvedLimits,
) -> Option<AgentShare> {
    let token = caller
        .token()
        .filter(|_| tool.manifest.run.profile().is_sandboxed)?;
    let most_memory_mb = token.bounds.limits.memory_mb;
    let most_cpu_millicores = token.bounds.limits.cpu_millicores;
    most_memory_mb.or(most_cpu_millicores)?;
    let agent = vault.hash(
        "agent",
        &[caller.tenant_id.as_bytes(), token.agent_did.as_bytes()],
    );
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
