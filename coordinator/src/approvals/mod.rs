//! Calls that need a person's approval. They wait in PostgreSQL and hold no other resource.

pub(crate) mod routes;
pub(crate) mod sql;

use std::time::Duration;

use toolbus_core::lifecycle::NextStep;
use toolbus_infra::postgres::transitions::readmit::{AdmittedColumns, Readmission, readmit};
use toolbus_infra::postgres::transitions::steps::{self, ExecutionChange};
use toolbus_infra::postgres::{self, Execution};
use toolbus_schemas::audit::AuditEntry;
use toolbus_schemas::state::Wait;
use toolbus_schemas::{CallError, Code};

use crate::access::{Bearer, unavailable};
use crate::{Coordinator, admission, audit, reconciler};

/// A decision is retried because the reconciler may raise the waiting call's revision at the same
/// time.
const MAX_DECISION_TRIES: usize = 5;

/// Audits and announces that the calls wait for approval, then gives each its deadline. If any of
/// this fails the call stays due, and the reconciler tries again.
pub(crate) async fn request_approvals(coordinator: &Coordinator, calls: &[Execution]) {
    if !calls.is_empty() && coordinator.infra.publisher.is_ready() {
        let _ = Box::pin(try_request_approvals(coordinator, calls)).await;
    }
}

async fn try_request_approvals(
    coordinator: &Coordinator,
    calls: &[Execution],
) -> Result<(), CallError> {
    let infra = &coordinator.infra;
    let mut entries = Vec::new();
    let mut changes = Vec::new();
    for execution in calls {
        let call = postgres::executions::stored_call(&infra.store, execution.id)
            .await
            .map_err(unavailable)?;
        let token_id = call
            .as_ref()
            .and_then(|call| Some(call.token.as_ref()?.id.as_str()));
        let entry = AuditEntry {
            outcome: "pending_approval".to_owned(),
            reason: call.as_ref().map(|call| call.approval_reasons.join("; ")),
            ..audit::call_entry(execution, token_id)
        };
        entries.push((execution, entry));
        let seconds = coordinator
            .rules
            .tenant(&execution.tenant_id)
            .await?
            .settings
            .approval_seconds;
        let after = Duration::from_secs(seconds.into());
        changes.push(ExecutionChange::for_execution(
            execution,
            NextStep::Wait {
                reason: Wait::Approval,
                after,
                wake_key: None,
                limit: Some(after),
            },
        ));
    }
    coordinator
        .auditor
        .record_approval_requests(entries)
        .await
        .map_err(unavailable)?;
    let events: Vec<_> = calls
        .iter()
        .map(|execution| infra.announcer.approval_event(execution))
        .collect();
    let taken = infra.publisher.publish(&events).await.unwrap_or_default();
    let changes: Vec<_> = changes
        .into_iter()
        .zip(taken)
        .filter_map(|(change, is_taken)| is_taken.then_some(change))
        .collect();
    steps::apply(&infra.store, &changes).await;
    Ok(())
}

pub(crate) enum ApprovalDecision<'a> {
    Approve,
    Reject(Option<&'a str>),
}

/// Approves or rejects a waiting call. If its maker has since lost the right to make it, an
/// approved call ends with that refusal.
pub(crate) async fn decide(
    coordinator: &Coordinator,
    approver: &Bearer,
    invocation_id: &str,
    decision: ApprovalDecision<'_>,
) -> Result<Execution, CallError> {
    let infra = &coordinator.infra;
    for _ in 0..MAX_DECISION_TRIES {
        let found =
            postgres::executions::by_invocation(&infra.store, &approver.tenant_id, invocation_id)
                .await
                .map_err(unavailable)?;
        let execution = found
            .ok_or_else(|| {
                CallError::for_field(Code::NOT_FOUND, "invocation_id", "names no execution")
            })?
            .execution;
        if execution.waiting_for() != Some(Wait::Approval) {
            let child = postgres::children::find_unapproved(&infra.store, execution.id);
            if let Some(child) = child.await.map_err(unavailable)? {
                let problem =
                    format!("names a call that waits for its call {child}: decide on that");
                return Err(CallError::for_field(
                    Code::ALREADY_FINISHED,
                    "invocation_id",
                    problem,
                ));
            }
            break;
        }
        let refusal = match decision {
            ApprovalDecision::Reject(reason) => {
                let because = reason
                    .map(|reason| format!(": {reason}"))
                    .unwrap_or_default();
                CallError::new(
                    Code::NOT_APPROVED,
                    format!("an approver rejected the call, and it did not run{because}"),
                )
            }
            ApprovalDecision::Approve if is_own_call(approver, &execution) => {
                let message = "nobody may approve their own call: it takes another key, \
                    of another agent and user";
                return Err(CallError::new(Code::NOT_ALLOWED, message));
            }
            ApprovalDecision::Approve => match approve(coordinator, &execution).await {
                Ok(true) => return Ok(execution),
                Ok(false) => continue,
                Err(error) if error.retryable => return Err(error),
                Err(refusal) => refusal,
            },
        };
        if coordinator.finish(execution.clone(), refusal.into()).await {
            return Ok(execution);
        }
    }
    Err(CallError::for_field(
        Code::ALREADY_FINISHED,
        "invocation_id",
        "names a call that does not wait for approval",
    ))
}

/// Returns false if the row has changed meanwhile, and must be read again.
async fn approve(coordinator: &Coordinator, execution: &Execution) -> Result<bool, CallError> {
    if Box::pin(reconciler::move_to_successor(coordinator, execution)).await? {
        return Ok(false);
    }
    let checked = admission::recheck_stored_call(
        coordinator,
        execution,
        &execution.tool_id,
        execution.tool_version.as_deref(),
    )
    .await?;
    if Some(checked.tool.id) != execution.tool_ref {
        return Err(CallError::new(
            Code::NOT_APPROVED,
            "another tool has taken this name since the call was made: call again",
        ));
    }
    let columns = AdmittedColumns {
        wait: checked.wait_once_approved(),
        ..checked.to_columns(&coordinator.infra.vault, execution.id)
    };
    let is_approved = readmit(
        &coordinator.infra.store,
        Readmission::Approved,
        execution,
        &checked.tool,
        &columns,
    )
    .await
    .map_err(unavailable)?;
    coordinator.dispatcher.release_poll.wake();
    coordinator.reconciler_poll.wake();
    Ok(is_approved)
}

fn is_own_call(approver: &Bearer, execution: &Execution) -> bool {
    let is_same =
        |own: Option<&String>, theirs: &Option<String>| own.is_some() && own == theirs.as_ref();
    approver.key_id() == execution.key_id
        || is_same(approver.agent_did(), &execution.agent_did)
        || is_same(approver.user_id(), &execution.user_id)
}
