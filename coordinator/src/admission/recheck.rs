//! Checks a recorded call again, with the rights that its caller has now.

use toolbus_infra::postgres::transitions::readmit::{Readmission, readmit};
use toolbus_infra::postgres::{Execution, StoredCall, executions};
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{CallError, Code, artifact};

use super::checks::{CheckedCall, check};
use super::proposal::ProposedCall;
use crate::Coordinator;
use crate::access::{TokenExpiry, unavailable};

pub(crate) async fn load_call(
    coordinator: &Coordinator,
    execution: &Execution,
) -> Result<StoredCall, CallError> {
    let call = executions::stored_call(&coordinator.infra.store, execution.id).await;
    call.map_err(unavailable)?
        .ok_or_else(|| CallError::new(Code::MALFORMED, "the stored call cannot be read"))
}

/// Checks the call as it is stored against the given tool.
pub(crate) async fn recheck_stored_call(
    coordinator: &Coordinator,
    execution: &Execution,
    tool_id: &str,
    tool_version: Option<&str>,
) -> Result<CheckedCall, CallError> {
    let call = load_call(coordinator, execution).await?;
    recheck(coordinator, execution, call, tool_id, tool_version).await
}

/// Admits a call again that has waited for its `run_at` or its hooks, and that nobody has approved
/// as it is now. If its row has changed meanwhile, it is due again shortly.
pub(crate) async fn go_on(
    coordinator: &Coordinator,
    execution: &Execution,
    mut call: StoredCall,
    tool_version: Option<&str>,
) -> Result<(), CallError> {
    let infra = &coordinator.infra;
    call.approval_reasons.clear();
    let checked = recheck(
        coordinator,
        execution,
        call,
        &execution.tool_id,
        tool_version,
    )
    .await?;
    let columns = checked.to_columns(&infra.vault, execution.id);
    let reason = Readmission::CheckedAgain;
    readmit(&infra.store, reason, execution, &checked.tool, &columns)
        .await
        .map_err(unavailable)?;
    coordinator.dispatcher.release_poll.wake();
    coordinator.reconciler_poll.wake();
    Ok(())
}

async fn recheck(
    coordinator: &Coordinator,
    execution: &Execution,
    call: StoredCall,
    tool_id: &str,
    tool_version: Option<&str>,
) -> Result<CheckedCall, CallError> {
    let size = JsonSize::of(call.parameters.as_str());
    let check = check_stored(coordinator, execution, call, tool_id, tool_version);
    let budget = &coordinator.infra.budget;
    budget
        .with_parse_memory(&execution.tenant_id, size, Box::pin(check))
        .await
}

async fn check_stored(
    coordinator: &Coordinator,
    execution: &Execution,
    mut call: StoredCall,
    tool_id: &str,
    tool_version: Option<&str>,
) -> Result<CheckedCall, CallError> {
    let token_expiry = TokenExpiry::of(execution, &call);
    let is_fallback = tool_id != execution.tool_id;
    // A fallback has hooks of its own.
    call.relations.hooks.has_passed &= !is_fallback;
    let mut parameters = call
        .parameters
        .tree()
        .map_err(|error| CallError::for_field(Code::TOO_LARGE, "parameters", error))?;
    artifact::restore_references(&mut parameters, &call.inputs);
    let proposal = ProposedCall {
        tool_id,
        tool_version,
        parameters,
        tool_context: call.tool_context.as_ref(),
        intent: call.intent.as_deref(),
        session_id: execution.session_id.as_deref(),
        bounds: call.request_bounds,
        needs_sandbox: execution.reply_to().is_sandbox_request,
        purpose: execution.purpose,
        sensitive: &call.sensitive,
        policies: None,
        relations: call.relations,
        resume_from: None,
        trace: call.trace,
    };
    let access = &coordinator.access;
    let caller = access
        .caller_of(execution, call.token, token_expiry)
        .await?;
    let mut checked = check(coordinator, &caller, proposal)
        .await
        .map_err(|failed| failed.error)?;
    checked.call.repaired = call.repaired;
    checked.call.fallback_from = call.fallback_from;
    // A fallback answers in the first tool's place, so that tool's hooks judge its result too.
    checked.awaits_hooks |= execution.awaits_hooks;
    // The reasons that an approver was shown stay on record.
    if !is_fallback && !call.approval_reasons.is_empty() {
        checked.call.approval_reasons = call.approval_reasons;
    }
    Ok(checked)
}
