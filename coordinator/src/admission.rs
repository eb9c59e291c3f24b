//! Decides whether a call may run. Every entrance comes through [`approve`], and the cache is consulted only after.

use std::sync::Arc;

use chrono::Utc;
use toolbus_backplane::bus::ReplyTo;
use toolbus_backplane::catalog::Definition;
use toolbus_backplane::state::results::{self, Slot};
use toolbus_backplane::store::insert::NewExecution;
use toolbus_backplane::store::keys::Key;
use toolbus_backplane::store::{Execution, StoredCall};
use toolbus_backplane::vault::Hash;
use toolbus_schemas::artifact::{self, Input};
use toolbus_schemas::json::{Tree, TreeError, to_bytes};
use toolbus_schemas::limits::{MIB, REQUEST_BYTES};
use toolbus_schemas::machine::State;
use toolbus_schemas::manifest::CacheScope;
use toolbus_schemas::nesting::{Bounds, nest};
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{CallError, Code, Json, Name, Outcome, Request};
use uuid::Uuid;

use crate::Coordinator;
use crate::access::Caller;

const DEFAULT_PRIORITY: u8 = 5;

/// A request as an entrance received it.
pub(crate) struct Submission {
    pub request: Request,
    pub bytes: usize,
    pub bearer: Option<Arc<Key>>,
    pub reply_to: ReplyTo,
    /// Set for a delivery without an id.
    pub delivery_hash: Option<Hash>,
    pub is_redelivered: bool,
    /// Set where the entrance has given up on the request, which then gets this outcome.
    pub doom: Option<CallError>,
}

/// A row to record. It already has its outcome if the call was refused.
pub(crate) struct Admitted {
    pub row: NewExecution,
    /// What a cached answer says about this call.
    about: ExecutionMetadata,
}

/// One tool and the parameters for it.
pub(crate) struct Proposal<'a> {
    pub tool_id: &'a str,
    pub tool_version: Option<&'a str>,
    pub parameters: Tree,
    pub tool_context: Option<&'a Json>,
    pub bounds: &'a Bounds,
    pub needs_sandbox: bool,
}

pub(crate) struct Approved {
    pub tool: Arc<Definition>,
    pub is_deprecated: bool,
    pub parameters: Json,
    pub inputs: Vec<Input>,
    pub repaired: Vec<String>,
    pub lock_key: Option<Hash>,
    pub cache_key: Option<Hash>,
}

pub(crate) struct Refusal {
    pub error: CallError,
    /// The version that refused, where it came to one.
    tool: Option<Arc<Definition>>,
}

impl From<CallError> for Refusal {
    fn from(error: CallError) -> Self {
        Self { error, tool: None }
    }
}

/// The error is a refusal that claims no id: no identity, unreadable JSON, or a service that is away.
pub(crate) async fn admit(coordinator: &Coordinator, submission: &Submission) -> Result<Admitted, CallError> {
    let (request, vault) = (&submission.request, &coordinator.backplane.vault);
    let caller = coordinator.access.identify(&request.agent_context, submission.bearer.as_ref()).await?;
    let parameters = match read_parameters(submission) {
        Err(error) if error.code == Code::MALFORMED => return Err(error),
        read => read,
    };
    let canonical = parameters.as_ref().map(Tree::canonical).unwrap_or_default();
    let mut row = new_row(coordinator, submission, &caller, &canonical, parameters.is_ok());
    let request_bounds = request.bounds();
    let approval = match (parameters, submission.doom.clone()) {
        (Err(error), _) | (_, Some(error)) => Err(error.into()),
        (Ok(parameters), None) => {
            let proposal = Proposal {
                tool_id: &request.tool_id,
                tool_version: request.tool_version.as_deref(),
                parameters,
                tool_context: request.tool_context.as_ref(),
                bounds: &request_bounds,
                needs_sandbox: submission.reply_to.sandbox,
            };
            approve(coordinator, &caller, proposal).await
        }
    };
    let tool = approval.as_ref().map_or_else(|refusal| refusal.tool.as_ref(), |approved| Some(&approved.tool));
    if let Some(tool) = tool {
        (row.execution.tool_ref, row.execution.tool_version) = (Some(tool.id), Some(tool.version.to_string()));
        row.pool = tool.manifest.pool.to_string();
    }
    let Approved { tool, is_deprecated, parameters, inputs, repaired, lock_key, cache_key } = match approval {
        Ok(approved) => approved,
        Err(Refusal { error, .. }) if error.code == Code::UNAVAILABLE => return Err(error),
        Err(Refusal { error, .. }) => {
            let mut refused = Admitted { row, about: ExecutionMetadata::default() };
            refused.refuse(error);
            return Ok(refused);
        }
    };
    let about = ExecutionMetadata { repaired: repaired.clone(), deprecated: is_deprecated, ..Default::default() };
    let call = StoredCall {
        parameters,
        tool_context: request.tool_context.clone(),
        inputs,
        agent_bounds: caller.bounds(),
        request_bounds,
        intent: request.intent.clone(),
        repaired,
        fallback_from: None,
        is_sensitive: tool.compiled.is_sensitive,
    };
    row.call = Some(call.pack(vault, row.execution.id));
    (row.execution.lock_key, row.execution.cache_key) = (lock_key, cache_key);
    row.idempotency_hash = request
        .idempotency_key
        .as_ref()
        .map(|key| vault.hash("idempotency", &[caller.tenant_id.as_bytes(), key.as_bytes()]));
    Ok(Admitted { row, about })
}

/// Every check of one call: the caller's right, the tool and its version, the parameters, the limits.
pub(crate) async fn approve(
    coordinator: &Coordinator,
    caller: &Caller,
    proposal: Proposal<'_>,
) -> Result<Approved, Refusal> {
    let Proposal { tool_id, tool_version, mut parameters, tool_context, bounds, needs_sandbox } = proposal;
    let (registry, vault, tenant_id) = (&coordinator.registry, &coordinator.backplane.vault, &caller.tenant_id);
    // First, so that a key learns nothing about a tool that it may not call.
    caller.may_call(tool_id)?;
    let version = match registry.find(tenant_id, tool_id, tool_version).await {
        Err(mut error) if error.code == Code::TOOL_NOT_FOUND => {
            if let Some(meant) = registry.suggest(tenant_id, tool_id, |name| caller.may_call(name).is_ok()).await {
                error.message.push_str(&format!("; did you mean `{meant}`?"));
            }
            Err(error)
        }
        found => found,
    }?;
    let tool = registry.definition(&version).await?;
    let mut check = || {
        version.status.check(tool_id, &version.version)?;
        if needs_sandbox && tool.manifest.run.program().is_none() {
            let problem = format!(
                "names a `{}` tool, which runs in no sandbox: use tool.execute.request",
                tool.manifest.run.kind()
            );
            return Err(CallError::at(Code::NO_SANDBOX, "tool_id", problem));
        }
        let inputs = tool.manifest.run.program().map(|_| artifact::take_inputs(&mut parameters)).transpose()?;
        let repaired = tool.compiled.accept_parameters(&mut parameters)?;
        // The worker adds the operator's bounds, which may differ from pool to pool.
        nest(&Bounds::default(), &caller.bounds(), &tool.manifest, bounds)?;
        Ok((inputs.unwrap_or_default(), repaired, tool.compiled.lock_name(&parameters)?))
    };
    let refuse = |error| Refusal { error, tool: Some(Arc::clone(&tool)) };
    let (inputs, repaired, lock_name) = check().map_err(refuse)?;
    coordinator.backplane.artifacts.reserve(tenant_id, &inputs).await.map_err(refuse)?;
    let cache_key = tool.manifest.cache.map(|policy| {
        let ([agent, user], project) = match policy.scope {
            CacheScope::Caller => (caller.identity(), caller.project_id.as_deref().unwrap_or_default()),
            CacheScope::Tenant => Default::default(),
        };
        // The tool sees its context, so another context may give another result.
        let context = tool_context.and_then(|json| json.tree().ok()).map(|tree| tree.canonical()).unwrap_or_default();
        let (tenant, project) = (tenant_id.as_bytes(), project.as_bytes());
        // And it sees other files and hosts where the request narrows them.
        let (id, scope) = (tool.id.as_bytes(), to_bytes(&(&bounds.permissions, &inputs)));
        vault.hash("cache", &[tenant, agent, user, project, id, &parameters.canonical(), &context, &scope])
    });
    Ok(Approved {
        is_deprecated: version.status == ToolStatus::Deprecated,
        parameters: parameters.to_json(),
        inputs,
        repaired,
        lock_key: lock_name.map(|name| vault.hash("lock", &[tenant_id.as_bytes(), name.as_bytes()])),
        cache_key,
        tool,
    })
}

/// Gives an outcome to each call whose result is cached. Without Redis they all run.
pub(crate) async fn answer_from_cache(coordinator: &Coordinator, batch: &mut [Admitted]) {
    let cacheable: Vec<_> = batch.iter_mut().filter(|each| each.row.execution.cache_key.is_some()).collect();
    if cacheable.is_empty() {
        return;
    }
    let slots: Vec<_> = cacheable.iter().filter_map(|each| slot(&each.row.execution)).collect();
    let found =
        results::get(&coordinator.backplane.state, &coordinator.backplane.vault, &slots).await.unwrap_or_default();
    for (admitted, result) in cacheable.into_iter().zip(found) {
        metrics::counter!("toolbus_result_cache_lookups_total", "result" => if result.is_some() { "hit" } else { "miss" }).increment(1);
        if let Some(result) = result {
            admitted.finish(Outcome { execution_metadata: admitted.about.clone(), ..result });
        }
    }
}

fn slot(execution: &Execution) -> Option<Slot<'_>> {
    Some(Slot {
        tenant_id: &execution.tenant_id,
        tool_id: &execution.tool_id,
        cache_key: execution.cache_key.as_ref()?,
    })
}

impl Admitted {
    /// A refused call keeps no parameters and binds no idempotency key.
    pub(crate) fn refuse(&mut self, error: CallError) {
        (self.row.call, self.row.idempotency_hash) = (None, None);
        self.finish(error.into());
    }

    fn finish(&mut self, outcome: Outcome) {
        (self.row.execution.state, self.row.outcome) = (State::Finished, Some(outcome));
    }
}

fn read_parameters(submission: &Submission) -> Result<Tree, CallError> {
    if submission.bytes > REQUEST_BYTES {
        return Err(request_too_large());
    }
    let tree = |field, json: &Option<Json>| {
        json.as_ref().map(Json::tree).transpose().map_err(|error| {
            CallError::at(if error == TreeError::TooDeep { Code::TOO_LARGE } else { Code::MALFORMED }, field, error)
        })
    };
    let request = &submission.request;
    tree("tool_context", &request.tool_context)?;
    tree("metadata", &request.metadata)?;
    Ok(tree("parameters", &request.parameters)?.unwrap_or_else(|| Tree::Object(Default::default())))
}

pub(crate) fn request_too_large() -> CallError {
    CallError::new(
        Code::TOO_LARGE,
        format!("the request is over {} MiB: send less in `parameters`", REQUEST_BYTES / MIB),
    )
}

fn new_row(
    coordinator: &Coordinator,
    submission: &Submission,
    caller: &Caller,
    canonical: &[u8],
    is_within_limits: bool,
) -> NewExecution {
    let (request, id, [agent, user]) = (&submission.request, Uuid::now_v7(), caller.identity());
    let execution = Execution {
        id,
        revision: 0,
        state: State::Held,
        tenant_id: caller.tenant_id.clone(),
        invocation_id: request.invocation_id.clone().unwrap_or_else(|| id.to_string()),
        key_id: caller.key.as_ref().map(|key| key.id),
        agent_did: caller.agent_did.clone(),
        user_id: caller.user_id.clone(),
        session_id: request.agent_context.session_id.clone(),
        project_id: caller.project_id.clone(),
        tool_id: request.tool_id.clone(),
        tool_version: None,
        tool_ref: None,
        attempts: 0,
        retries: 0,
        losses: 0,
        fallbacks: 0,
        cancel_requested: false,
        wait: None,
        lock_key: None,
        cache_key: None,
        reply: to_bytes(&submission.reply_to),
        metadata: request.metadata.as_ref().filter(|_| is_within_limits).map(|json| json.as_str().into()),
        created_at: Utc::now(),
        started_at: None,
        finished_at: None,
    };
    NewExecution {
        execution,
        pool: Name::default_pool().to_string(),
        priority: request.priority.unwrap_or(DEFAULT_PRIORITY),
        expires_in_seconds: request.expires_in_seconds,
        fingerprint: coordinator
            .backplane
            .vault
            .hash("fingerprint", &[request.tool_id.as_bytes(), agent, user, canonical]),
        idempotency_hash: None,
        delivery_hash: submission.delivery_hash.clone(),
        is_redelivered: submission.is_redelivered,
        leader: None,
        call: None,
        outcome: None,
    }
}
