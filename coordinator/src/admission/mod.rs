//! Decides whether a request may run, and builds the row that records the decision.
//!
//! There are two stages. [`admit`] makes the checks that concern one call alone: who is calling,
//! their rights, the parameters and the policies. [`apply_shared_limits`] then takes a batch of
//! decisions through what calls compete for, or share: quotas, the result cache, and the tenant's
//! limit of unfinished calls.

pub(crate) mod callable_tools;
mod checks;
mod decision;
mod keys;
mod project_quota;
mod proposal;
mod recheck;
mod relations;
mod shared_limits;
mod submission;
mod versions;

use chrono::Utc;
use toolbus_infra::postgres::transitions::insert::NewExecution;
use toolbus_schemas::json::Tree;
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::state::{State, Wait};
use toolbus_schemas::workflow::is_child_id;
use toolbus_schemas::{CallError, Code};

use self::checks::{CheckedCall, FailedCheck};
use self::decision::{Admitted, Refused};
use crate::Coordinator;
use crate::access::Caller;

pub(crate) use checks::{check, find_sensitive};
pub(crate) use decision::{Decision, PendingRow, row_of};
pub(crate) use project_quota::refund as refund_quota;
pub(crate) use proposal::ProposedCall;
pub(crate) use recheck::{go_on, load_call, recheck_stored_call};
pub(crate) use shared_limits::apply_shared_limits;
pub(crate) use submission::{
    ChildOrigin, Parent, ParentAttempt, Submission, read_parameters, request_too_large,
};

/// Checks one request, and gives `Ok(Admitted)` or `Err(Refused)`. The caller records either one
/// under the request's id.
///
/// The outer error is a refusal that is not recorded, and so leaves the id free: the request has no
/// identity, its JSON cannot be read, or a service is unavailable.
pub(crate) async fn admit(
    coordinator: &Coordinator,
    submission: &Submission,
) -> Result<Decision, CallError> {
    let caller = identify(coordinator, submission).await?;
    let size = submission::measure_json(&submission.request, submission.bytes);
    let size_to_reserve = size.clone().unwrap_or_default();
    let decide = decide(coordinator, submission, &caller, size);
    coordinator
        .infra
        .budget
        .with_parse_memory(&caller.tenant_id, size_to_reserve, decide)
        .await
}

async fn identify(coordinator: &Coordinator, submission: &Submission) -> Result<Caller, CallError> {
    if let Some(origin) = &submission.child_origin {
        return Ok(origin.caller.clone());
    }
    let request = &submission.request;
    let caller = coordinator
        .access
        .identify(&request.agent_context, submission.bearer.as_ref())
        .await?;
    if request.invocation_id.as_deref().is_some_and(is_child_id) {
        let problem = "has the form that is kept for child calls and triggers";
        return Err(CallError::for_field(
            Code::MALFORMED,
            "invocation_id",
            problem,
        ));
    }
    Ok(caller)
}

async fn decide(
    coordinator: &Coordinator,
    submission: &Submission,
    caller: &Caller,
    size: Result<JsonSize, CallError>,
) -> Result<Decision, CallError> {
    let parameters = match size.and_then(|_| read_parameters(&submission.request)) {
        Err(error) if error.code == Code::MALFORMED => return Err(error),
        parameters => parameters,
    };
    let canonical = parameters.as_ref().map(Tree::canonical).unwrap_or_default();
    let vault = &coordinator.infra.vault;
    let row = submission::new_row(vault, submission, caller, &canonical, parameters.is_ok());
    drop(canonical);
    let mut pending = PendingRow::new(row, submission.reservation.clone());

    let checked = match (parameters, submission.poison_error.clone()) {
        (Err(error), _) | (_, Some(error)) => Err(error.into()),
        (Ok(parameters), None) => {
            check(
                coordinator,
                caller,
                ProposedCall::from_submission(submission, parameters),
            )
            .await
        }
    };
    match checked {
        Ok(checked) => {
            pending.set_tool(&checked.tool);
            fill_in_admitted_row(coordinator, submission, &checked, &mut pending.row);
            let metadata = ExecutionMetadata {
                deprecated: checked.is_deprecated,
                ..ExecutionMetadata::default()
            };
            Ok(Ok(Admitted {
                pending,
                cache_hit_metadata: checked.call.add_call_metadata(metadata),
                project_with_quota: checked.project_with_quota,
            }))
        }
        Err(FailedCheck { error, .. }) if error.code == Code::UNAVAILABLE => Err(error),
        Err(FailedCheck { error, .. }) if relations::is_divergence(submission, &error) => {
            let message = "the call is new and unrepeatable";
            Err(CallError::new(Code::REPLAY_DIVERGED, message))
        }
        Err(FailedCheck { error, tool }) => {
            if let Some(tool) = tool {
                pending.set_tool(&tool);
            }
            Ok(Err(Refused::new(pending, error)))
        }
    }
}

/// Gives the row what a call that has passed its checks needs in order to run.
fn fill_in_admitted_row(
    coordinator: &Coordinator,
    submission: &Submission,
    checked: &CheckedCall,
    row: &mut NewExecution,
) {
    let vault = &coordinator.infra.vault;
    let columns = checked.to_columns(vault, row.execution.id);
    row.passed_checks = true;
    row.pool = columns.pool(&checked.tool).to_owned();
    row.call = Some(columns.call);
    row.execution.lock_key = columns.lock_key;
    row.execution.share = columns.share;
    row.has_learnable_intent = checked.has_learnable_intent && submission.child_origin.is_none();
    row.execution.awaits_hooks = columns.awaits_hooks;
    row.run_at = submission.request.run_at.filter(|at| *at > Utc::now());
    if let Some(wait) = row.run_at.map(|_| Wait::RunAt).or(columns.wait) {
        row.execution.state = State::Delayed;
        row.execution.wait = Some(wait.to_string());
    } else {
        row.execution.cache_key = columns.cache_key;
    }
    if let Some(key) = &submission.request.idempotency_key {
        let parts = [row.execution.tenant_id.as_bytes(), key.as_bytes()];
        row.idempotency_hash = Some(vault.hash("idempotency", &parts));
    }
    // A redelivered request without an id may be a new call that only looks like an earlier one. If
    // it can safely run twice, it therefore runs, and is not given the earlier call's outcome.
    if checked.tool.manifest.is_wholly_repeatable() {
        row.delivery_hash = None;
    }
}
