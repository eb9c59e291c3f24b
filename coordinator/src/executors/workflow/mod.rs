//! Runs workflows and batches. A run's whole state is its child calls in PostgreSQL, and the
//! coordinator that holds its lease keeps a copy in memory. One that resumes it rebuilds that copy.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use toolbus_core::manifest::inline_plan;
use toolbus_core::redaction::masking;
use toolbus_core::workflow::{MayStart, StepCall, WorkflowRun};
use toolbus_core::{expression, lifecycle};
use toolbus_infra::catalog::Definition;
use toolbus_infra::memory;
use toolbus_infra::postgres::transitions::claims;
use toolbus_infra::postgres::{StoredCall, children};
use toolbus_schemas::json::Tree;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{CallError, Code, Outcome, Response};

use super::attempt::ToolCall;
use super::children::{ChildCalls, Secrecy};
use super::memory_share::MemoryAllowance;
use crate::access::unavailable;

/// Where slots or memory are scarce, a workflow that has had no news for this long is suspended.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long compensations may go on after a cancel or the workflow's timeout.
const COMPENSATION_TIMEOUT: Duration = Duration::from_mins(15);

/// The memory that a workflow needs for its parameters and its plan.
pub(super) fn plan_bytes(tool: &Definition, call: &StoredCall) -> usize {
    let text = call.parameters.as_str();
    match tool.compiled.workflow {
        Some(_) => JsonSize::of(text).weight(),
        // An inline plan is a second copy of the parameters, with its expressions compiled.
        None => 2 * JsonSize::of(text).weight() + expression::compiled_weight(text),
    }
}

/// Runs steps until the workflow has an outcome. Returns `None` if it gives way to other calls
/// first. Fails only in an outage, or if the tenant's workflows have used up their memory.
pub(super) async fn run(
    tool_call: &ToolCall<'_>,
    memory: &mut MemoryAllowance<'_>,
) -> Result<Option<Outcome>, CallError> {
    let ToolCall {
        coordinator,
        attempt,
        tool,
        call,
        ..
    } = tool_call;
    let read = || {
        let parameters = call.parameters.tree().unwrap_or(Tree::Null);
        (inline_plan(&tool.manifest.run, &parameters), parameters)
    };
    let (inline, mut parameters) = match memory.compute(read).await {
        (Ok(inline), parameters) => (inline, parameters),
        (Err(error), _) => return Ok(Some(error.into())),
    };
    let Some(plan) = inline.as_ref().or(tool.compiled.workflow.as_ref()) else {
        let error = CallError::new(Code::INVALID_WORKFLOW, "the tool has no steps");
        return Ok(Some(error.into()));
    };

    let mut children = ChildCalls::new(coordinator, &attempt.execution, call, "");
    children.trace = tool_call.trace;
    // An inline plan can hold a value anywhere, so if it was given a secret, all of it is treated
    // as secret.
    let hides_all = inline.is_some() && call.relations.inherited.inherits_secrets;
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
    let run = WorkflowRun::new(plan, children.prefix.clone(), parameters, sensitive);
    let driver = Driver {
        tool_call,
        memory,
        run,
        children,
        is_known_cancelled: false,
    };
    let Some(mut outcome) = driver.drive().await? else {
        return Ok(None);
    };

    if inline.is_none() || hides_all {
        masking::mask_diagnostics(&mut outcome, &call.mask());
    }
    check_result(tool_call, outcome).await.map(Some)
}

/// Makes an error of a result that does not match the tool's schema.
async fn check_result(
    tool_call: &ToolCall<'_>,
    mut outcome: Outcome,
) -> Result<Outcome, CallError> {
    let (Some(check), Some(result)) = (&tool_call.tool.compiled.result, &outcome.result) else {
        return Ok(outcome);
    };
    let evaluator = &tool_call.coordinator.infra.budget.evaluator;
    let tenant_id = &tool_call.attempt.execution.tenant_id;
    match evaluator.check_result(tenant_id, check, result).await {
        Ok(()) => {}
        Err(outage) if outage.code == Code::UNAVAILABLE => return Err(outage),
        Err(mut error) => {
            let mask = tool_call.call.mask();
            outcome.execution_metadata.masked |= masking::mask_error(&mut error, &mask);
            outcome.result = None;
            outcome.error = Some(error.mark_may_have_acted());
        }
    }
    Ok(outcome)
}

/// Why a workflow starts no more steps, and until when its compensations may run.
struct Stop {
    error: CallError,
    compensation_deadline: Instant,
}

/// Makes the child calls that a [`WorkflowRun`] decides on, and feeds it their responses.
struct Driver<'a, 'm> {
    tool_call: &'a ToolCall<'a>,
    memory: &'a mut MemoryAllowance<'m>,
    run: WorkflowRun<'a>,
    children: ChildCalls<'a>,
    /// A step has ended as cancelled, and PostgreSQL has confirmed that the workflow is too.
    is_known_cancelled: bool,
}

impl Driver<'_, '_> {
    async fn drive(mut self) -> Result<Option<Outcome>, CallError> {
        let attempt = &self.tool_call.attempt;
        if attempt.is_resumed() {
            self.catch_up().await?;
        }
        let mut stop: Option<Stop> = None;
        let mut may_start = MayStart::Anything;
        let mut has_cancelled_needless = false;
        let mut last_response_at = Instant::now();
        loop {
            if stop.is_none()
                && let Some(found) = self.find_stop().await?
            {
                stop = Some(found);
                may_start = MayStart::Compensations;
                self.children
                    .cancel(&self.run.in_flight_step_calls(), false)
                    .await?;
            }
            let is_past_compensating = stop
                .as_ref()
                .is_some_and(|stop| stop.compensation_deadline <= Instant::now());
            if may_start == MayStart::Compensations && is_past_compensating {
                may_start = MayStart::Nothing;
                self.children.cancel_all().await?;
            }

            let calls = self.next_calls(may_start).await?;
            if calls.is_empty() && self.children.is_empty() && !self.run.has_more() {
                break;
            }
            self.children.launch(calls).await?;
            let needless = self.run.calls_to_cancel();
            if !needless.is_empty() && !has_cancelled_needless {
                has_cancelled_needless = true;
                self.children.cancel(&needless, true).await?;
            }
            if self.run.has_more() {
                tokio::task::yield_now().await;
                continue;
            }

            let ended = tokio::select! {
                ended = self.children.next_ended() => ended?,
                () = attempt.until_cancelled(), if stop.is_none() => continue,
                () = sleep_until(self.tool_call.deadline()), if stop.is_none() => continue,
            };
            if !ended.is_empty() {
                last_response_at = Instant::now();
            } else if last_response_at.elapsed() > IDLE_TIMEOUT && self.should_give_way() {
                return Ok(None);
            }
            if stop.is_none() {
                self.check_for_cancel(&ended).await?;
            }
            self.apply_responses(ended).await?;
        }
        self.end_stray_calls().await?;
        let error = stop.map(|stop| stop.error);
        Ok(Some(self.memory.compute(|| self.run.finish(error)).await))
    }

    async fn find_stop(&self) -> Result<Option<Stop>, CallError> {
        let ToolCall {
            coordinator,
            attempt,
            ..
        } = self.tool_call;
        let overdue = self.tool_call.overdue();
        let (error, stopping_for) = if self.is_known_cancelled || attempt.is_cancelled() {
            let recorded = children::record_stopping(&coordinator.infra.store, &attempt.execution)
                .await
                .map_err(unavailable)?;
            (
                lifecycle::cancelled_error(),
                recorded.max(overdue.unwrap_or_default()),
            )
        } else if let Some(overdue) = overdue {
            let message = "the workflow did not end within its timeout";
            (CallError::new(Code::TIMEOUT, message), overdue)
        } else {
            return Ok(None);
        };
        let compensation_deadline =
            Instant::now() + COMPENSATION_TIMEOUT.saturating_sub(stopping_for);
        Ok(Some(Stop {
            error,
            compensation_deadline,
        }))
    }

    /// A step can learn of its workflow's cancel sooner than the workflow's own lease does. Its
    /// response must then not be taken for the step's own failure.
    async fn check_for_cancel(&mut self, ended: &[(String, Response)]) -> Result<(), CallError> {
        let ToolCall {
            coordinator,
            attempt,
            ..
        } = self.tool_call;
        let mut errors = ended
            .iter()
            .filter_map(|(_, response)| response.error.as_ref());
        if errors.any(|error| error.code == Code::CANCELLED) {
            let ids = [attempt.execution.id];
            let cancelled = claims::cancel_requested(&coordinator.infra.store, &ids)
                .await
                .map_err(unavailable)?;
            self.is_known_cancelled = !cancelled.is_empty();
        }
        Ok(())
    }

    fn should_give_way(&self) -> bool {
        self.tool_call.coordinator.executors.is_crowded() || self.memory.is_needed_by_others()
    }

    /// Asks the run for its next calls, and reserves the memory that making them takes.
    async fn next_calls(&mut self, may_start: MayStart) -> Result<Vec<StepCall>, CallError> {
        let children = &self.children;
        let decide = || {
            self.run
                .next_calls(|key| children.was_made_earlier(key), may_start)
        };
        let calls = self.memory.compute(decide).await;
        let parameter_bytes: usize = calls
            .iter()
            .map(|call| call.parameters.as_str().len())
            .sum();
        let context_bytes = calls.len().min(children.batch_size()) * children.context_bytes();
        self.memory
            .grow_to(self.run.weight() + memory::for_request(parameter_bytes + context_bytes))?;
        Ok(calls)
    }

    /// Rebuilds the run from PostgreSQL, and starts nothing until it knows all that has happened.
    async fn catch_up(&mut self) -> Result<(), CallError> {
        self.children.find_earlier().await?;
        loop {
            let calls = self.next_calls(MayStart::Nothing).await?;
            let has_more = !calls.is_empty() || self.run.has_more();
            self.children.launch(calls).await?;
            self.children.poll().await?;
            let ended = self.children.take_ended();
            if ended.is_empty() && !has_more {
                return Ok(());
            }
            self.apply_responses(ended).await?;
        }
    }

    /// Gives the run each response, with its real result where that was stored as an artifact.
    async fn apply_responses(&mut self, ended: Vec<(String, Response)>) -> Result<(), CallError> {
        for (key, mut response) in ended {
            if let Some(artifact) = self.run.result_artifact_to_load(&response) {
                self.memory
                    .grow_to(self.run.weight() + memory::for_reply(artifact.bytes as usize))?;
                match Box::pin(self.children.read_result(artifact)).await? {
                    Ok(result) => response.result = Some(result),
                    Err(error) => self.run.abandon(error),
                }
            }
            let result = response.result.as_ref();
            let weight = result
                .map(|result| JsonSize::of(result.as_str()))
                .unwrap_or_default()
                .weight();
            self.memory.grow_to(self.run.weight() + weight)?;
            if weight <= toolbus_budget::SMALL_WEIGHT {
                self.run.record_response(&key, response);
            } else {
                self.memory
                    .compute(|| self.run.record_response(&key, response))
                    .await;
            }
        }
        Ok(())
    }

    /// A failure that left no row can hide later calls from a rebuilt run, so any that remain are
    /// cancelled and awaited.
    async fn end_stray_calls(&mut self) -> Result<(), CallError> {
        if self.children.adopt_remaining() {
            self.children.cancel_all().await?;
            let ended = self.children.launch_and_wait(Vec::new()).await?;
            let record = || {
                for (key, response) in ended {
                    self.run.record_response(&key, response);
                }
            };
            self.memory.compute(record).await;
        }
        Ok(())
    }
}
