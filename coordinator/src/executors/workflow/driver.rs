//! Leases one workflow and drives it to its outcome.

use std::time::Duration;

use chrono::Utc;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use toolbus_core::redaction::masking;
use toolbus_core::workflow::{MayStart, WorkflowRun};
use toolbus_core::{expression, lifecycle};
use toolbus_infra::artifacts::{ArtifactError, ArtifactOrigin, ResultFile};
use toolbus_infra::catalog::Definition;
use toolbus_infra::postgres::children::{self, WorkflowLease};
use toolbus_infra::postgres::{self, Execution, StoredCall};
use toolbus_infra::telemetry::traces::{Span, TraceParent};
use toolbus_schemas::artifact::Artifact;
use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::MAX_RUN_SECONDS;
use toolbus_schemas::manifest::{Builtin, Run};
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{CallError, Code, Outcome, Response, Status, event};

use super::memory_share::MemoryAllowance;
use super::{ChildCalls, Secrecy};
use crate::access::unavailable;
use crate::discovery::search;
use crate::{Coordinator, memory};

/// After this long without a renewal, another coordinator takes the workflow.
const LEASE: Duration = Duration::from_secs(6);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
/// Where slots are scarce, a workflow that has had no news for this long releases its slot.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long compensations may go on after a cancel or the workflow's timeout.
const COMPENSATION_TIMEOUT: Duration = Duration::from_mins(15);

/// Runs the workflow. Fails only if a service is unavailable, or the tenant's workflows have used
/// up their share of the memory.
pub(super) async fn run(
    coordinator: &Coordinator,
    mut workflow: Execution,
) -> Result<(), CallError> {
    let backplane = &coordinator.infra;
    let store = &coordinator.infra.store;
    let mut allowance = MemoryAllowance::reserve(coordinator, &workflow).await?;
    let tool = backplane
        .catalog
        .get(workflow.tool_ref.unwrap_or_default())
        .await
        .map_err(unavailable)?;
    let (Ok(tool), Some(mut call)) = (
        tool,
        postgres::executions::stored_call(store, workflow.id)
            .await
            .map_err(unavailable)?,
    ) else {
        let unreadable =
            CallError::new(Code::OUTCOME_UNKNOWN, "the stored workflow cannot be read");
        coordinator
            .finish(workflow, unreadable.mark_may_have_acted().into())
            .await;
        return Ok(());
    };
    // An inline plan is a second copy of the parameters, with its expressions compiled.
    let text = call.parameters.as_str();
    allowance.base_bytes += match tool.compiled.workflow {
        Some(_) => JsonSize::of(text).weight(),
        None => 2 * JsonSize::of(text).weight() + expression::compiled_weight(text),
    };
    allowance.grow_to(0)?;
    let timeout = call
        .request_bounds
        .limits
        .timeout_seconds
        .or(tool.manifest.limits.timeout_seconds)
        .unwrap_or(MAX_RUN_SECONDS);
    let Some(first) = children::hold_workflow_lease(store, &workflow, LEASE, timeout)
        .await
        .map_err(unavailable)?
    else {
        return Ok(());
    };
    workflow.attempts = first.attempts;
    workflow.started_at = Some(first.started_at);
    let (standing, told) = watch::channel(first.clone());
    let renew = async {
        loop {
            let left = Duration::try_from_secs_f64(standing.borrow().seconds_left)
                .unwrap_or(RENEW_INTERVAL);
            sleep(left.min(RENEW_INTERVAL)).await;
            match children::hold_workflow_lease(store, &workflow, LEASE, timeout).await {
                Ok(Some(now)) => drop(standing.send_replace(now)),
                Ok(None) | Err(_) => return,
            }
        }
    };
    let announce = async {
        if first.is_first {
            let started = backplane.announcer.attempt_event(
                event::STARTED,
                &workflow,
                workflow.event_data(Status::Running),
            );
            backplane.announcer.cache_status(&workflow, Status::Running);
            let _ = backplane.publisher.publish(&[started]).await;
        }
    };
    let mut span = Span::for_attempt(call.trace, &workflow);
    let advance = async {
        let advance = Box::pin(advance(
            &mut allowance,
            &workflow,
            &tool,
            (&call, span.context),
            told,
        ));
        let Some(outcome) = tokio::join!(advance, announce).0? else {
            return Ok(None);
        };
        // A step's sensitive result makes the workflow's own sensitive.
        call.ties.inherits_secrets |= outcome.execution_metadata.sensitive;
        Box::pin(finalize_outcome(coordinator, &workflow, &call, outcome))
            .await
            .map(Some)
    };
    let ended = tokio::select! {
        ended = advance => ended?,
        () = renew => None,
    };
    let Some(mut outcome) = ended else {
        return Ok(());
    };
    outcome
        .error
        .iter()
        .for_each(|error| span.set_error(error.code));
    let milliseconds = |time: chrono::TimeDelta| time.num_milliseconds().max(0).unsigned_abs();
    let about = &mut outcome.execution_metadata;
    about.duration_ms = milliseconds(Utc::now() - first.started_at);
    about.queued_ms = milliseconds(first.started_at - workflow.created_at);
    coordinator.finish(workflow, outcome).await;
    Ok(())
}

/// Masks the outcome where that is asked for, and stores a result that is too large for a response.
async fn finalize_outcome(
    coordinator: &Coordinator,
    workflow: &Execution,
    call: &StoredCall,
    mut outcome: Outcome,
) -> Result<Outcome, CallError> {
    outcome.execution_metadata = call.annotate(outcome.execution_metadata);
    if call.masks_results {
        tokio::task::block_in_place(|| masking::mask_outcome(&mut outcome, &masking::sanitize));
    }
    let Some(result) = outcome.take_large_result() else {
        return Ok(outcome);
    };
    let ResultFile {
        name,
        media_type,
        content,
    } = ResultFile::from_result(&result);
    match coordinator
        .infra
        .artifacts
        .put(
            ArtifactOrigin::Result(workflow, call),
            media_type,
            content.into(),
        )
        .await
    {
        Ok(stored) => outcome.set_result_artifact(Artifact {
            name: Some(name.to_owned()),
            ..stored
        }),
        Err(error @ ArtifactError::Store(_)) => return Err(error.into()),
        Err(error) => outcome.error = Some(CallError::from(error).mark_may_have_acted()),
    }
    Ok(outcome)
}

/// Runs steps until the workflow has an outcome. Returns `None` if the run releases its slot first.
async fn advance(
    allowance: &mut MemoryAllowance<'_>,
    workflow: &Execution,
    tool: &Definition,
    (call, trace): (&StoredCall, Option<TraceParent>),
    mut told: watch::Receiver<WorkflowLease>,
) -> Result<Option<Outcome>, CallError> {
    let coordinator = allowance.coordinator;
    let run = &tool.manifest.run;
    if matches!(run, Run::Builtin(Builtin::SearchTools)) {
        let found = async {
            let caller = coordinator
                .access
                .caller_of(workflow, call.token.clone())
                .await?;
            search::run_search_tool(coordinator, &caller, &call.parameters).await
        };
        return match found.await {
            Err(error) if error.code == Code::UNAVAILABLE => Err(error),
            found => Ok(Some(found.map_or_else(Outcome::from, Outcome::success))),
        };
    }
    let read = || {
        let parameters = call.parameters.tree().unwrap_or(Tree::Null);
        (super::inline_plan(run, &parameters), parameters)
    };
    let (inline, mut parameters) = allowance.compute(read).await;
    let inline = match inline {
        Ok(inline) => inline,
        Err(error) => return Ok(Some(error.into())),
    };
    let Some(plan) = inline.as_ref().or(tool.compiled.workflow.as_ref()) else {
        return Ok(Some(
            CallError::new(Code::INVALID_WORKFLOW, "the tool has no steps").into(),
        ));
    };
    let mut children = ChildCalls::new(coordinator, workflow, call, "");
    children.trace = trace;
    // An inline plan can hold a value anywhere, so if it was given a secret, all of it is treated
    // as secret.
    let hides_all = inline.is_some() && call.ties.inherits_secrets;
    children.secrecy = if hides_all {
        Secrecy::All
    } else {
        Secrecy::Marked
    };
    let mut sensitive = &call.sensitive[..];
    if inline.is_some() {
        parameters = parameters.get("parameters").clone();
        sensitive = &[];
    }
    let mut flow = WorkflowRun::new(plan, children.prefix.clone(), parameters, sensitive);
    if !told.borrow().is_first {
        catch_up(allowance, &mut flow, &mut children).await?;
    }
    let mut stop = None;
    let mut has_halted = false;
    let mut last_heard = Instant::now();
    let mut may_start = MayStart::Anything;
    loop {
        let standing = told.borrow_and_update().clone();
        stop = stop.or_else(|| stop_reason(&standing));
        if stop.is_some() && may_start == MayStart::Anything {
            may_start = MayStart::Compensations;
            children.cancel(&flow.in_flight_step_calls(), false).await?;
        }
        if may_start == MayStart::Compensations
            && -standing.seconds_left > COMPENSATION_TIMEOUT.as_secs_f64()
        {
            may_start = MayStart::Nothing;
            children.cancel_all().await?;
        }
        let launches = allowance
            .next_launches(&mut flow, &children, may_start)
            .await?;
        if launches.is_empty() && children.is_empty() && !flow.has_more() {
            break;
        }
        children.launch(launches).await?;
        if let needless @ [_, ..] = &flow.calls_to_cancel()[..]
            && !std::mem::replace(&mut has_halted, true)
        {
            children.cancel(needless, true).await?;
        }
        if flow.has_more() {
            tokio::task::yield_now().await;
            continue;
        }
        let ended = tokio::select! {
            ended = children.next_ended() => ended?,
            _ = told.changed() => Vec::new(),
        };
        if !ended.is_empty() {
            last_heard = Instant::now();
        } else if last_heard.elapsed() > IDLE_TIMEOUT
            && (coordinator.workflows.is_crowded() || allowance.is_needed_by_others())
        {
            return Ok(None);
        }
        apply_responses(allowance, &mut flow, &children, ended).await?;
    }
    // A failure that left no row can hide later calls from a rebuilt run, so any that remain are
    // cancelled and awaited.
    if children.adopt_remaining() {
        children.cancel_all().await?;
        let ended = children.launch_and_wait(Vec::new()).await?;
        allowance
            .compute(|| {
                ended
                    .into_iter()
                    .for_each(|(key, response)| flow.record_response(&key, response))
            })
            .await;
    }
    let mut outcome = allowance.compute(|| flow.finish(stop)).await;
    if inline.is_none() || hides_all {
        masking::mask_diagnostics(&mut outcome, &call.mask());
    }
    let evaluator = &coordinator.infra.budget.evaluator;
    if let Some((check, result)) = tool.compiled.result.as_ref().zip(outcome.result.as_ref())
        && let Err(mut error) = evaluator
            .check_result(&workflow.tenant_id, check, result)
            .await
    {
        if error.code == Code::UNAVAILABLE {
            return Err(error);
        }
        outcome.execution_metadata.masked |= masking::mask_error(&mut error, &call.mask());
        outcome.result = None;
        outcome.error = Some(error.mark_may_have_acted());
    }
    Ok(Some(outcome))
}

/// Rebuilds the run from PostgreSQL, and starts nothing until it knows all that has happened.
async fn catch_up(
    allowance: &mut MemoryAllowance<'_>,
    flow: &mut WorkflowRun<'_>,
    children: &mut ChildCalls<'_>,
) -> Result<(), CallError> {
    children.find_earlier().await?;
    loop {
        let launches = allowance
            .next_launches(flow, children, MayStart::Nothing)
            .await?;
        let has_more = !launches.is_empty() || flow.has_more();
        children.launch(launches).await?;
        children.poll().await?;
        let ended = children.take_ended();
        if ended.is_empty() && !has_more {
            return Ok(());
        }
        apply_responses(allowance, flow, children, ended).await?;
    }
}

/// Gives the run each response, with its real result where that was stored as an artifact.
async fn apply_responses(
    allowance: &mut MemoryAllowance<'_>,
    flow: &mut WorkflowRun<'_>,
    children: &ChildCalls<'_>,
    ended: Vec<(String, Response)>,
) -> Result<(), CallError> {
    for (key, mut response) in ended {
        if let Some(artifact) = flow.result_artifact_to_load(&response) {
            allowance.grow_to(flow.weight() + memory::for_reply(artifact.bytes as usize))?;
            match Box::pin(children.read_result(artifact)).await? {
                Ok(result) => response.result = Some(result),
                Err(error) => flow.abandon(error),
            }
        }
        let size = response
            .result
            .as_ref()
            .map(|result| JsonSize::of(result.as_str()))
            .unwrap_or_default();
        allowance.grow_to(flow.weight() + size.weight())?;
        if size.weight() <= toolbus_budget::SMALL_WEIGHT {
            flow.record_response(&key, response);
        } else {
            allowance
                .compute(|| flow.record_response(&key, response))
                .await;
        }
    }
    Ok(())
}

fn stop_reason(standing: &WorkflowLease) -> Option<CallError> {
    let cancelled = standing.is_cancelled.then(lifecycle::cancelled_error);
    cancelled.or((standing.seconds_left <= 0.0)
        .then(|| CallError::new(Code::TIMEOUT, "the workflow did not end within its timeout")))
}
