//! Runs one claimed call with its kind's module, and checks what comes back.

mod api;
mod mcp;
mod sandboxed;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;
use toolbus_core::http_tool::Plan;
use toolbus_core::lifecycle::{self, Ending};
use toolbus_core::resource_limits::{Grant, nest};
use toolbus_infra::catalog::Definition;
use toolbus_infra::postgres::{Execution, StoredCall};
use toolbus_infra::redis::guards::Verdict;
use toolbus_infra::telemetry::traces::{Parent, Span};
use toolbus_schemas::limits::RESULT_BYTES;
use toolbus_schemas::manifest::{Api, Builtin, Program, Run};
use toolbus_schemas::resources::Bounds;
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{CallError, Code, Outcome, Status, event};
use tracing::Instrument;

use crate::attempt::masking::Masks;
use crate::attempt::{artifacts, telemetry};
use crate::claim::Call;
use crate::report::{self, Ended};
use crate::sandbox::{self, Leash, Stage};
use crate::{Worker, staged_tools};

/// A run that ends sooner than this has its `started` event sent together with its outcome.
const QUICK: Duration = Duration::from_millis(20);
/// The same delay, for a program that must queue for its turn to start.
const QUICK_IN_A_CROWD: Duration = Duration::from_millis(200);

/// A stored call larger than this is unpacked as blocking work, so that it holds up no other task.
const QUICK_BYTES: usize = 256 << 10;

/// A tool that is ready to start.
pub(crate) enum Ready<'a> {
    Echo,
    Sandboxed(&'a Program, Arc<Stage>),
    Api(&'a Api, &'a Plan),
    Mcp(mcp::Server),
}

/// What every kind of tool is given.
pub(crate) struct Input<'a> {
    pub execution: &'a Execution,
    pub call: &'a StoredCall,
    pub grant: Grant,
    pub fencing_token: Option<i64>,
    /// The span of this attempt.
    pub trace: Option<Parent>,
}

/// Does what a tool needs before any call of it is claimed, so that none of it counts against a lease or a timeout. Returns `None` if that is taking longer than a call should hold a slot.
pub(crate) async fn prepare<'a>(
    worker: &Arc<Worker>,
    tool: &'a Arc<Definition>,
) -> Option<Result<Ready<'a>, CallError>> {
    match &tool.manifest.run {
        Run::Builtin(Builtin::Echo) => Some(Ok(Ready::Echo)),
        Run::Builtin(Builtin::Workflow | Builtin::Batch | Builtin::SearchTools) | Run::Workflow(_) => {
            Some(Err(CallError::new(Code::INVALID_WORKFLOW, "only a coordinator runs this tool")))
        }
        Run::Api(api) => tool.compiled.plan.as_ref().map(|plan| Ok(Ready::Api(api, plan))),
        Run::Server(_) | Run::Mcp(_) => Some(mcp::Server::of(worker, tool).await?.map(Ready::Mcp)),
        Run::Sandboxed(program) => {
            Some(staged_tools::get(worker, tool, program).await?.map(|stage| Ready::Sandboxed(program, stage)))
        }
    }
}

pub(crate) async fn attempt<'a>(
    worker: &'a Arc<Worker>,
    tool: &Definition,
    program: &Result<Ready<'_>, CallError>,
    call: Call<'a>,
) -> Ended<'a> {
    let Call { claim, claimed, leased_at, mut pass } = call;
    let (execution, announcer) = (claimed.execution, &worker.backplane.announcer);
    let is_large = claimed.call.len() > QUICK_BYTES;
    let unpack = || StoredCall::unpack(&worker.backplane.vault, execution.id, claimed.call);
    let stored = if is_large { tokio::task::block_in_place(unpack) } else { unpack() };
    let waited = execution.started_at.and_then(|at| (at - execution.created_at).to_std().ok()).unwrap_or_default();
    let about = |metadata| ExecutionMetadata {
        queued_ms: waited.as_millis() as u64,
        deprecated: claimed.tool_status == ToolStatus::Deprecated,
        ..match &stored {
            Ok(stored) => stored.describe(metadata),
            Err(_) => metadata,
        }
    };
    let ready = claimed.tool_status.check(&tool.manifest.tool_id, &tool.version).and_then(|()| {
        let stored = stored.as_ref().map_err(Clone::clone)?;
        let agent = [&stored.agent_bounds, &stored.token_bounds()];
        let grant = nest(&worker.sandbox.config.bounds, agent, &tool.manifest, &stored.request_bounds)?;
        Ok((program.as_ref().map_err(Clone::clone)?, stored, grant))
    });
    let ready = match (ready, pass.settled.take()) {
        _ if claimed.is_restored && !tool.manifest.is_repeatable() => {
            Err(Ending::Rejected(lifecycle::restored().into()))
        }
        _ if execution.cancel_requested => Err(Ending::HandedBack),
        (Err(error), _) => Err(Ending::NotStarted(error.into())),
        (Ok(_), Some(settled)) => Err(*settled),
        (Ok(ready), None) => api::keep_pause(worker, tool, ready.1, &ready.2).await.map_or(Ok(ready), Err),
    };
    let (program, call, grant) = match ready {
        Ok(ready) => ready,
        Err(ending) => {
            let ending = annotate(ending, about);
            return Ended {
                execution,
                pass,
                ending,
                verdict: Verdict::Unused,
                was_attempt: false,
                started: None,
                lease: None,
            };
        }
    };

    let span = Span::of_attempt(call.trace, &execution);
    let input = Input { execution: &execution, call, grant, fencing_token: claimed.fencing_token, trace: span.context };
    let mut started = Some(announcer.attempt_event(event::STARTED, &execution, execution.event_data(Status::Running)));
    let begun = CancellationToken::new();
    let begin = || begun.cancel();
    if !matches!(program, Ready::Mcp(_)) {
        begin();
    }
    let (mut lease, began) = (None, Instant::now());
    let ending = match program {
        Ready::Echo => {
            let ending = check_result(worker, tool, &input, sandbox::accept(call.parameters.clone())).await;
            let ran = Masks::new(call, &[]).apply(ending.into());
            if call.parameters.as_str().len() <= RESULT_BYTES {
                ran.ending
            } else {
                lease = Some(worker.leases.hold(&claim, leased_at, &execution));
                Box::pin(artifacts::keep(worker, &input, ran)).await
            }
        }
        Ready::Sandboxed(..) | Ready::Api(..) | Ready::Mcp(_) => {
            let standing = lease.insert(worker.leases.hold(&claim, leased_at, &execution)).standing.clone();
            let done = CancellationToken::new();
            let run = async {
                let _ends_the_renewals = done.clone().drop_guard();
                let leash = Leash { standing, interrupt: worker.interrupt.clone() };
                match program {
                    Ready::Sandboxed(program, stage) => {
                        Box::pin(sandboxed::run(worker, tool, (program, stage), &input, leash)).await
                    }
                    Ready::Api(api, plan) => Box::pin(api::run(worker, tool, (api, plan), &input, leash)).await,
                    Ready::Mcp(server) => Box::pin(mcp::run(worker, tool, server, &input, leash, &begin)).await,
                    Ready::Echo => Ending::HandedBack,
                }
            };
            let announce = async {
                begun.cancelled().await;
                tokio::time::sleep(QUICK).await;
                if matches!(program, Ready::Sandboxed(..)) && worker.sandbox.turns.is_crowded() {
                    tokio::time::sleep(QUICK_IN_A_CROWD - QUICK).await;
                }
                report::send_patiently(worker, started.take().into_iter().collect());
                announcer.note_status(&execution, Status::Running);
            };
            tokio::join!(
                run.instrument(telemetry::log_span(&input)),
                pass.keep(worker, &done),
                done.run_until_cancelled(announce)
            )
            .0
        }
    };
    let took = began.elapsed();

    let mut ending =
        annotate(ending, |metadata| ExecutionMetadata { duration_ms: took.as_millis() as u64, ..about(metadata) });
    telemetry::attempt(tool, &input, span, [waited, took], &mut ending);
    let has_own_pace =
        |bounds: &Bounds| bounds.limits.timeout_seconds.is_some() || bounds.limits.cpu_millicores.is_some();
    let verdict = verdict(
        &ending,
        [&call.request_bounds, &call.agent_bounds, &call.token_bounds()].into_iter().any(has_own_pace),
    );
    let was_attempt = begun.is_cancelled();
    Ended { execution, pass, ending, verdict, was_attempt, started: started.filter(|_| was_attempt), lease }
}

/// A success whose result does not match the tool's schema becomes a fault.
async fn check_result(worker: &Worker, tool: &Definition, input: &Input<'_>, ending: Ending) -> Ending {
    let (Some(check), Ending::Succeeded(Outcome { result: Some(result), .. })) = (&tool.compiled.result, &ending)
    else {
        return ending;
    };
    let evaluator = &worker.backplane.budget.evaluator;
    match (Box::pin(evaluator.check_result(&input.execution.tenant_id, check, result)).await, ending) {
        (Err(error), Ending::Succeeded(outcome)) => {
            Ending::Faulted(Outcome { result: None, error: Some(error), artifacts: Vec::new(), ..outcome })
        }
        (_, ending) => ending,
    }
}

fn annotate(mut ending: Ending, change: impl FnOnce(ExecutionMetadata) -> ExecutionMetadata) -> Ending {
    if let Some(outcome) = ending.outcome_mut() {
        outcome.execution_metadata = change(std::mem::take(&mut outcome.execution_metadata));
    }
    ending
}

/// Says what an ending means for the circuit breaker. Nothing that one caller chooses, such as a short timeout, may open the breaker for the others.
fn verdict(ending: &Ending, was_hurried: bool) -> Verdict {
    match ending {
        Ending::Succeeded(_) | Ending::Delivered(_) => Verdict::Healthy,
        Ending::Unheard(outcome) if outcome.error.as_ref().is_some_and(|error| error.code == Code::RATE_LIMITED) => {
            Verdict::Neutral
        }
        Ending::Unheard(outcome) if was_hurried && outcome.status() == Status::Timeout => Verdict::Neutral,
        Ending::Faulted(outcome) if was_hurried && outcome.status() == Status::Timeout => Verdict::Neutral,
        Ending::Faulted(_) | Ending::Unheard(_) => Verdict::Faulty,
        Ending::Rejected(_) | Ending::Cancelled | Ending::Interrupted | Ending::Lost => Verdict::Neutral,
        Ending::NotStarted(_) | Ending::HandedBack | Ending::Deferred(_) => Verdict::Unused,
    }
}
