//! Runs one claimed call with its kind's module, and checks what comes back.

mod api;
mod mcp;
mod sandboxed;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;
use toolbus_core::http_tool::ApiPlan;
use toolbus_core::lifecycle::{self, AttemptEnd};
use toolbus_core::resource_limits::{ResolvedLimits, resolve_limits};
use toolbus_infra::catalog::Definition;
use toolbus_infra::postgres::{Execution, StoredCall};
use toolbus_infra::redis::guards::BreakerVerdict;
use toolbus_infra::telemetry::traces::{Span, TraceParent};
use toolbus_schemas::limits::MAX_RESULT_BYTES;
use toolbus_schemas::manifest::{Api, Builtin, Program, Run};
use toolbus_schemas::resources::Bounds;
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{CallError, Code, Outcome, Status, event};
use tracing::Instrument;

use crate::attempt::masking::OutputMasker;
use crate::attempt::{artifacts, telemetry};
use crate::claim::ClaimedCall;
use crate::report::{self, EndedAttempt};
use crate::sandbox::{self, StagedTool, StopSignal};
use crate::{Worker, staged_tools};

/// A run that ends sooner than this has its `started` event sent together with its outcome.
const STARTED_EVENT_DELAY: Duration = Duration::from_millis(20);
/// The same delay, for a program that must queue for its turn to start.
const STARTED_EVENT_DELAY_WHEN_SATURATED: Duration = Duration::from_millis(200);

/// A stored call larger than this is unpacked as blocking work, so that it holds up no other task.
const MAX_INLINE_UNPACK_BYTES: usize = 256 << 10;

/// A tool that is ready to start.
pub(crate) enum PreparedTool<'a> {
    Echo,
    Sandboxed(&'a Program, Arc<StagedTool>),
    Api(&'a Api, &'a ApiPlan),
    Mcp(mcp::PreparedServer),
}

/// What every kind of tool is given.
pub(crate) struct AttemptInput<'a> {
    pub execution: &'a Execution,
    pub call: &'a StoredCall,
    pub grant: ResolvedLimits,
    pub fencing_token: Option<i64>,
    /// The span of this attempt.
    pub trace: Option<TraceParent>,
}

/// Does what a tool needs before any call of it is claimed, so that none of it counts against a
/// lease or a timeout. Returns `None` if that is taking longer than a call should hold a slot.
pub(crate) async fn prepare<'a>(
    worker: &Arc<Worker>,
    tool: &'a Arc<Definition>,
) -> Option<Result<PreparedTool<'a>, CallError>> {
    match &tool.manifest.run {
        Run::Builtin(Builtin::Echo) => Some(Ok(PreparedTool::Echo)),
        Run::Builtin(Builtin::Workflow | Builtin::Batch | Builtin::SearchTools)
        | Run::Workflow(_) => Some(Err(CallError::new(
            Code::INVALID_WORKFLOW,
            "only a coordinator runs this tool",
        ))),
        Run::Api(api) => tool
            .compiled
            .api_plan
            .as_ref()
            .map(|plan| Ok(PreparedTool::Api(api, plan))),
        Run::Server(_) | Run::Mcp(_) => Some(
            mcp::PreparedServer::prepare(worker, tool)
                .await?
                .map(PreparedTool::Mcp),
        ),
        Run::Sandboxed(program) => Some(
            staged_tools::get(worker, tool, program)
                .await?
                .map(|stage| PreparedTool::Sandboxed(program, stage)),
        ),
    }
}

pub(crate) async fn attempt<'a>(
    worker: &'a Arc<Worker>,
    tool: &Definition,
    program: &Result<PreparedTool<'_>, CallError>,
    call: ClaimedCall<'a>,
) -> EndedAttempt<'a> {
    let ClaimedCall {
        claim,
        claimed,
        leased_at,
        permit: mut pass,
    } = call;
    let execution = claimed.execution;
    let announcer = &worker.infra.announcer;
    let is_large = claimed.call.len() > MAX_INLINE_UNPACK_BYTES;
    let unpack = || StoredCall::open(&worker.infra.vault, execution.id, claimed.call);
    let stored = if is_large {
        tokio::task::block_in_place(unpack)
    } else {
        unpack()
    };
    let waited = execution
        .started_at
        .and_then(|at| (at - execution.created_at).to_std().ok())
        .unwrap_or_default();
    let about = |metadata| ExecutionMetadata {
        queued_ms: waited.as_millis() as u64,
        deprecated: claimed.tool_status == ToolStatus::Deprecated,
        ..match &stored {
            Ok(stored) => stored.annotate(metadata),
            Err(_) => metadata,
        }
    };
    let ready = claimed
        .tool_status
        .check_callable(&tool.manifest.tool_id, &tool.version)
        .and_then(|()| {
            let stored = stored.as_ref().map_err(Clone::clone)?;
            let agent = [&stored.agent_bounds, &stored.token_bounds()];
            let grant = resolve_limits(
                &worker.sandbox.config.bounds,
                agent,
                &tool.manifest,
                &stored.request_bounds,
            )?;
            Ok((program.as_ref().map_err(Clone::clone)?, stored, grant))
        });
    let ready = match (ready, pass.early_ending.take()) {
        _ if claimed.is_restored && !tool.manifest.is_repeatable() => Err(AttemptEnd::Rejected(
            lifecycle::restored_from_backup_error().into(),
        )),
        _ if execution.cancel_requested => Err(AttemptEnd::HandedBack),
        (Err(error), _) => Err(AttemptEnd::NotStarted(error.into())),
        (Ok(_), Some(settled)) => Err(*settled),
        (Ok(ready), None) => api::ending_if_paused(worker, tool, ready.1, &ready.2)
            .await
            .map_or(Ok(ready), Err),
    };
    let (program, call, grant) = match ready {
        Ok(ready) => ready,
        Err(ending) => {
            let ending = annotate(ending, about);
            return EndedAttempt {
                execution,
                permit: pass,
                ending,
                verdict: BreakerVerdict::Unused,
                was_attempt: false,
                started_event: None,
                lease: None,
            };
        }
    };

    let span = Span::for_attempt(call.trace, &execution);
    let input = AttemptInput {
        execution: &execution,
        call,
        grant,
        fencing_token: claimed.fencing_token,
        trace: span.context,
    };
    let mut started = Some(announcer.attempt_event(
        event::STARTED,
        &execution,
        execution.event_data(Status::Running),
    ));
    let begun = CancellationToken::new();
    let begin = || begun.cancel();
    if !matches!(program, PreparedTool::Mcp(_)) {
        begin();
    }
    let mut lease = None;
    let began = Instant::now();
    let ending = match program {
        PreparedTool::Echo => {
            let ending = check_result(
                worker,
                tool,
                &input,
                sandbox::accept_result(call.parameters.clone()),
            )
            .await;
            let ran = OutputMasker::new(call, &[]).apply(ending.into());
            if call.parameters.as_str().len() <= MAX_RESULT_BYTES {
                ran.ending
            } else {
                lease = Some(worker.leases.hold(&claim, leased_at, &execution));
                Box::pin(artifacts::store_outputs(worker, &input, ran)).await
            }
        }
        PreparedTool::Sandboxed(..) | PreparedTool::Api(..) | PreparedTool::Mcp(_) => {
            let standing = lease
                .insert(worker.leases.hold(&claim, leased_at, &execution))
                .state
                .clone();
            let done = CancellationToken::new();
            let run = async {
                let _ends_the_renewals = done.clone().drop_guard();
                let leash = StopSignal {
                    lease_state: standing,
                    interrupt: worker.interrupt.clone(),
                };
                match program {
                    PreparedTool::Sandboxed(program, stage) => {
                        Box::pin(sandboxed::run(
                            worker,
                            tool,
                            (program, stage),
                            &input,
                            leash,
                        ))
                        .await
                    }
                    PreparedTool::Api(api, plan) => {
                        Box::pin(api::run(worker, tool, (api, plan), &input, leash)).await
                    }
                    PreparedTool::Mcp(server) => {
                        Box::pin(mcp::run(worker, tool, server, &input, leash, &begin)).await
                    }
                    PreparedTool::Echo => AttemptEnd::HandedBack,
                }
            };
            let announce = async {
                begun.cancelled().await;
                tokio::time::sleep(STARTED_EVENT_DELAY).await;
                if matches!(program, PreparedTool::Sandboxed(..))
                    && worker.sandbox.start_limiter.is_saturated()
                {
                    tokio::time::sleep(STARTED_EVENT_DELAY_WHEN_SATURATED - STARTED_EVENT_DELAY)
                        .await;
                }
                report::publish_in_background(worker, started.take().into_iter().collect());
                announcer.cache_status(&execution, Status::Running);
            };
            tokio::join!(
                run.instrument(telemetry::log_span(&input)),
                pass.renew_until_done(worker, &done),
                done.run_until_cancelled(announce)
            )
            .0
        }
    };
    let took = began.elapsed();

    let mut ending = annotate(ending, |metadata| ExecutionMetadata {
        duration_ms: took.as_millis() as u64,
        ..about(metadata)
    });
    telemetry::record_attempt(tool, &input, span, [waited, took], &mut ending);
    let has_own_pace = |bounds: &Bounds| {
        bounds.limits.timeout_seconds.is_some() || bounds.limits.cpu_millicores.is_some()
    };
    let verdict = breaker_verdict(
        &ending,
        [
            &call.request_bounds,
            &call.agent_bounds,
            &call.token_bounds(),
        ]
        .into_iter()
        .any(has_own_pace),
    );
    let was_attempt = begun.is_cancelled();
    EndedAttempt {
        execution,
        permit: pass,
        ending,
        verdict,
        was_attempt,
        started_event: started.filter(|_| was_attempt),
        lease,
    }
}

/// A success whose result does not match the tool's schema becomes a fault.
async fn check_result(
    worker: &Worker,
    tool: &Definition,
    input: &AttemptInput<'_>,
    ending: AttemptEnd,
) -> AttemptEnd {
    let (
        Some(check),
        AttemptEnd::Succeeded(Outcome {
            result: Some(result),
            ..
        }),
    ) = (&tool.compiled.result, &ending)
    else {
        return ending;
    };
    let evaluator = &worker.infra.budget.evaluator;
    match (
        Box::pin(evaluator.check_result(&input.execution.tenant_id, check, result)).await,
        ending,
    ) {
        (Err(error), AttemptEnd::Succeeded(outcome)) => AttemptEnd::Faulted(Outcome {
            result: None,
            error: Some(error),
            artifacts: Vec::new(),
            ..outcome
        }),
        (_, ending) => ending,
    }
}

fn annotate(
    mut ending: AttemptEnd,
    change: impl FnOnce(ExecutionMetadata) -> ExecutionMetadata,
) -> AttemptEnd {
    if let Some(outcome) = ending.outcome_mut() {
        outcome.execution_metadata = change(std::mem::take(&mut outcome.execution_metadata));
    }
    ending
}

/// Says what an ending means for the circuit breaker. Nothing that one caller chooses, such as a
/// short timeout, may open the breaker for the others.
fn breaker_verdict(ending: &AttemptEnd, was_hurried: bool) -> BreakerVerdict {
    match ending {
        AttemptEnd::Succeeded(_) | AttemptEnd::AwaitingCallback(_) => BreakerVerdict::Healthy,
        AttemptEnd::NoEffect(outcome)
            if outcome
                .error
                .as_ref()
                .is_some_and(|error| error.code == Code::RATE_LIMITED) =>
        {
            BreakerVerdict::Neutral
        }
        AttemptEnd::NoEffect(outcome) if was_hurried && outcome.status() == Status::Timeout => {
            BreakerVerdict::Neutral
        }
        AttemptEnd::Faulted(outcome) if was_hurried && outcome.status() == Status::Timeout => {
            BreakerVerdict::Neutral
        }
        AttemptEnd::Faulted(_) | AttemptEnd::NoEffect(_) => BreakerVerdict::Faulty,
        AttemptEnd::Rejected(_)
        | AttemptEnd::Cancelled
        | AttemptEnd::Interrupted
        | AttemptEnd::Lost => BreakerVerdict::Neutral,
        AttemptEnd::NotStarted(_) | AttemptEnd::HandedBack | AttemptEnd::Deferred(_) => {
            BreakerVerdict::Unused
        }
    }
}
