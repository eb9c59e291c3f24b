//! Runs one claimed call with its tool's executor. It does what is the same for every kind of tool:
//! the last checks, the lease, the `started` event, and the verdict for the circuit breaker.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;
use toolbus_core::lifecycle::{self, AttemptEnd};
use toolbus_core::resource_limits::{ResolvedLimits, resolve_limits};
use toolbus_infra::catalog::Definition;
use toolbus_infra::leases::BootInstant;
use toolbus_infra::load;
use toolbus_infra::postgres::StoredCall;
use toolbus_infra::postgres::transitions::claims::{Claim, ClaimedExecution};
use toolbus_infra::redis::guards::BreakerVerdict;
use toolbus_infra::telemetry::traces::Span;
use toolbus_schemas::resources::Bounds;
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{CallError, Code, Status, event};
use tracing::Instrument;

use crate::Worker;
use crate::attempt::{Attempt, AttemptInput, Executor, telemetry};
use crate::executors::{self, Prepared};
use crate::guards::GuardPermit;
use crate::report::{self, EndedAttempt};
use crate::sandbox::StopSignal;
use crate::slot::Slot;

/// A run that ends sooner than this has its `started` event sent together with its outcome.
const STARTED_EVENT_DELAY: Duration = Duration::from_millis(20);
const STARTED_EVENT_DELAY_WHEN_OVERLOADED: Duration = Duration::from_millis(200);
/// A stored call larger than this is opened as blocking work, so that it holds up no other task.
const MAX_INLINE_DECRYPT_BYTES: usize = 256 << 10;

/// A call that this worker has claimed.
pub(crate) struct ClaimedCall<'a> {
    pub claim: Claim,
    pub claimed: ClaimedExecution,
    /// When the claim was sent, on a clock that runs on while the host sleeps. The database began
    /// the lease later than this, so our deadline never falls after its own.
    pub leased_at: BootInstant,
    pub permit: GuardPermit<'a>,
}

/// A call that has passed its last checks.
struct Runnable<'a> {
    executor: &'a dyn Executor,
    call: &'a StoredCall,
    limits: ResolvedLimits,
}

pub(crate) async fn run_attempt<'a>(
    worker: &'a Arc<Worker>,
    tool: &Definition,
    prepared: &Prepared<'_>,
    call: ClaimedCall<'a>,
    slot: Option<&mut Slot>,
) -> EndedAttempt<'a> {
    let ClaimedCall {
        claim,
        mut claimed,
        leased_at,
        mut permit,
    } = call;
    let stored = decrypt_call(worker, &mut claimed);
    let runnable = check_runnable(worker, tool, prepared, &claimed, &stored, &mut permit).await;
    let execution = claimed.execution;
    let queued_for = execution
        .started_at
        .and_then(|at| (at - execution.created_at).to_std().ok())
        .unwrap_or_default();
    let add_call_metadata = |metadata| ExecutionMetadata {
        queued_ms: queued_for.as_millis() as u64,
        deprecated: claimed.tool_status == ToolStatus::Deprecated,
        ..match &stored {
            Ok(stored) => stored.add_call_metadata(metadata),
            Err(_) => metadata,
        }
    };
    let Runnable {
        executor,
        call,
        limits,
    } = match runnable {
        Ok(runnable) => runnable,
        Err(ending) => {
            return EndedAttempt {
                execution,
                permit,
                ending: annotate(*ending, add_call_metadata),
                verdict: BreakerVerdict::NotRun,
                did_start: false,
                started_event: None,
                lease: None,
            };
        }
    };

    let announcer = &worker.infra.announcer;
    let span = Span::for_attempt(call.trace, &execution);
    let input = AttemptInput {
        execution: &execution,
        call,
        limits,
        fencing_token: claimed.fencing_token,
        trace: span.context,
    };
    let running = execution.event_data(Status::Running);
    let mut started_event = Some(announcer.attempt_event(event::STARTED, &execution, running));
    // These two tokens serve as flags that can be awaited: cancelling one sets it.
    let has_started = CancellationToken::new();
    let announce_start = || has_started.cancel();
    if !executor.announces_its_start() {
        announce_start();
    }
    // The worker's renewal loop renews the lease for as long as this is held.
    let lease = worker.leases.hold(&claim, leased_at, &execution);
    let stop_signal = StopSignal {
        lease_state: lease.state.clone(),
        interrupt: worker.interrupt.clone(),
    };
    let began = Instant::now();
    let has_ended = CancellationToken::new();
    let run = async {
        let _end_guard = has_ended.clone().drop_guard();
        executor
            .run(Attempt {
                worker,
                tool,
                input: &input,
                stop_signal,
                announce_start: &announce_start,
                slot,
            })
            .await
    };
    let publish_start = async {
        has_started.cancelled().await;
        tokio::time::sleep(STARTED_EVENT_DELAY).await;
        if load::is_overloaded(worker.leases.count()) {
            tokio::time::sleep(STARTED_EVENT_DELAY_WHEN_OVERLOADED - STARTED_EVENT_DELAY).await;
        }
        report::publish_in_background(worker, Vec::from_iter(started_event.take()));
        announcer.cache_status(&execution, Status::Running);
    };
    let (ending, ..) = tokio::join!(
        run.instrument(telemetry::log_span(&input)),
        permit.renew_guards_until(worker, &has_ended),
        has_ended.run_until_cancelled(publish_start)
    );
    let ran_for = began.elapsed();

    let mut ending = annotate(ending, |metadata| ExecutionMetadata {
        duration_ms: ran_for.as_millis() as u64,
        ..add_call_metadata(metadata)
    });
    telemetry::record_attempt(tool, &input, span, [queued_for, ran_for], &mut ending);
    let verdict = breaker_verdict(&ending, has_caller_limits(call));
    let was_attempt = has_started.is_cancelled();
    EndedAttempt {
        execution,
        permit,
        ending,
        verdict,
        did_start: was_attempt,
        started_event: started_event.filter(|_| was_attempt),
        lease: Some(lease),
    }
}

fn decrypt_call(worker: &Worker, claimed: &mut ClaimedExecution) -> Result<StoredCall, CallError> {
    let sealed = std::mem::take(&mut claimed.call);
    let is_large = sealed.len() > MAX_INLINE_DECRYPT_BYTES;
    let open = || StoredCall::open(&worker.infra.vault, claimed.execution.id, sealed);
    if is_large {
        block_in_place(open)
    } else {
        open()
    }
}

/// Makes the last checks before the tool starts. If one fails, the error says how the attempt ends.
async fn check_runnable<'a>(
    worker: &Worker,
    tool: &Definition,
    prepared: &'a Prepared<'_>,
    claimed: &ClaimedExecution,
    stored: &'a Result<StoredCall, CallError>,
    permit: &mut GuardPermit<'_>,
) -> Result<Runnable<'a>, Box<AttemptEnd>> {
    if claimed.is_restored && !tool.manifest.may_run_after_restore() {
        let error = lifecycle::restored_from_backup_error();
        return Err(AttemptEnd::FailedByCaller(error.into()).into());
    }
    if claimed.execution.cancel_requested {
        return Err(AttemptEnd::HandedBack.into());
    }
    let not_started = |error: &CallError| Box::new(AttemptEnd::NotStarted(error.clone().into()));
    claimed
        .tool_status
        .check_callable(&tool.manifest.tool_id, &tool.version)
        .map_err(|error| not_started(&error))?;
    let call = stored.as_ref().map_err(not_started)?;
    let operator_bounds = &worker.sandbox.config.bounds;
    let caller_bounds = [&call.agent_bounds, &call.token_bounds()];
    let limits = resolve_limits(
        operator_bounds,
        caller_bounds,
        &tool.manifest,
        &tool.compiled.hosts,
        &call.request_bounds,
    )
    .map_err(|error| not_started(&error))?;
    let executor = prepared.as_deref().map_err(not_started)?;
    // Both questions go to Redis in one round trip, with those of calls claimed beside this one.
    let (by_guards, by_pause) = tokio::join!(
        permit.early_ending(worker),
        executors::api::ending_if_paused(worker, tool, call, &limits)
    );
    if let Some(ending) = by_guards.or(by_pause.map(Box::new)) {
        return Err(ending);
    }
    Ok(Runnable {
        executor,
        call,
        limits,
    })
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

/// Whether the request, the key or the token sets a timeout or a CPU limit of its own.
fn has_caller_limits(call: &StoredCall) -> bool {
    let limits_time_or_cpu = |bounds: &Bounds| {
        bounds.limits.timeout_seconds.is_some() || bounds.limits.cpu_millicores.is_some()
    };
    [
        &call.request_bounds,
        &call.agent_bounds,
        &call.token_bounds(),
    ]
    .into_iter()
    .any(limits_time_or_cpu)
}

/// Says what an ending means for the circuit breaker. Nothing that one caller chooses, such as a
/// short timeout, may open the breaker for the others.
fn breaker_verdict(ending: &AttemptEnd, has_caller_limits: bool) -> BreakerVerdict {
    match ending {
        AttemptEnd::Succeeded(_) | AttemptEnd::AwaitingCallback(_) => BreakerVerdict::Healthy,
        AttemptEnd::FailedBeforeEffect(outcome)
            if outcome
                .error
                .as_ref()
                .is_some_and(|error| error.code == Code::RATE_LIMITED) =>
        {
            BreakerVerdict::Neutral
        }
        AttemptEnd::FailedBeforeEffect(outcome)
            if has_caller_limits && outcome.status() == Status::Timeout =>
        {
            BreakerVerdict::Neutral
        }
        AttemptEnd::FailedByTool(outcome)
            if has_caller_limits && outcome.status() == Status::Timeout =>
        {
            BreakerVerdict::Neutral
        }
        AttemptEnd::FailedByTool(_) | AttemptEnd::FailedBeforeEffect(_) => BreakerVerdict::Faulty,
        AttemptEnd::FailedByCaller(_)
        | AttemptEnd::Suspended { .. }
        | AttemptEnd::Cancelled
        | AttemptEnd::Interrupted
        | AttemptEnd::Lost => BreakerVerdict::Neutral,
        AttemptEnd::NotStarted(_) | AttemptEnd::HandedBack | AttemptEnd::PausedByUpstream(_) => {
            BreakerVerdict::NotRun
        }
    }
}
