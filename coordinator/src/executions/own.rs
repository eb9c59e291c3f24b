//! Finds a call for its owner, who may read the outcome unmasked. The built-in tool `get_result`
//! rests on this.

use toolbus_infra::postgres::executions::{self, ExecutionRecord};
use toolbus_infra::postgres::{Execution, Store, StoredCall};
use toolbus_schemas::manifest::{Builtin, Run};
use toolbus_schemas::request::is_invocation_id;
use toolbus_schemas::{CallError, Code, Json, Manifest, Status};

use crate::access::{Caller, unavailable};

pub(crate) const GET_RESULT: &str = include_str!("get_result.yaml");

pub(crate) struct OwnCall {
    pub record: ExecutionRecord,
    /// Absent for a call that was refused, or that shared another's outcome.
    pub call: Option<StoredCall>,
}

pub(crate) fn is_get_result(manifest: &Manifest) -> bool {
    manifest.run == Run::Builtin(Builtin::GetResult)
}

/// Finds the call that the parameters of `get_result` name.
pub(crate) async fn find_named(
    store: &Store,
    caller: &Caller,
    parameters: Option<&Json>,
) -> Result<OwnCall, CallError> {
    let parameters = parameters.and_then(|json| json.tree().ok());
    let id = (parameters.as_ref())
        .and_then(|tree| tree.get("invocation_id").as_str())
        .filter(|id| is_invocation_id(id));
    let refuse = |code, problem| CallError::for_field(code, "invocation_id", problem);
    let id = id.ok_or_else(|| refuse(Code::SCHEMA_VIOLATION, "must be the id of a call"))?;
    let found = find(store, caller, id).await?;
    found.ok_or_else(|| refuse(Code::NOT_FOUND, "names no call of yours"))
}

pub(crate) async fn find(
    store: &Store,
    caller: &Caller,
    invocation_id: &str,
) -> Result<Option<OwnCall>, CallError> {
    let record = executions::by_invocation(store, &caller.tenant_id, invocation_id).await;
    let Some(record) = record.map_err(unavailable)? else {
        return Ok(None);
    };
    let call = executions::stored_call(store, record.execution.id).await;
    let call = call.map_err(unavailable)?;
    Ok(is_owner(caller, &record, call.as_ref()).then_some(OwnCall { record, call }))
}

/// The owner is the agent and the verified user that the key or token is bound to, or else the key
/// itself.
fn is_owner(caller: &Caller, record: &ExecutionRecord, call: Option<&StoredCall>) -> bool {
    let execution = &record.execution;
    let Some(bearer) = &caller.bearer else {
        let had_no_key = execution.key_id.is_none() && record.token_id.is_none();
        return had_no_key && caller.is_maker_of(execution);
    };
    let is_same_agent = match bearer.agent_did() {
        Some(own) => execution.agent_did.as_ref() == Some(own),
        None => record.token_id.is_none(),
    };
    // If it is not known whether the user was verified, only the same user may read the call.
    let is_same_user = match call {
        Some(call) => call.verified_user(execution) == caller.verified_user(),
        None => execution.user_id == caller.user_id,
    };
    is_same_agent
        && is_same_user
        && !execution.purpose.is_internal()
        && bearer.can_see(execution)
        && bearer.can_read_unmasked(execution)
}

/// The answer of `get_result` for a call that has not ended.
pub(crate) fn no_outcome_yet(execution: &Execution) -> CallError {
    let status = execution.status().unwrap_or(Status::Pending);
    let message = if status == Status::PendingApproval {
        "the call is still waiting for approval"
    } else {
        "the call has not ended yet"
    };
    CallError::new(Code::NO_OUTCOME_YET, message)
        .with_detail("invocation_id", execution.invocation_id.as_str())
        .with_detail("status", status.as_str())
}
