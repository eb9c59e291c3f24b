//! The faults drill: a steady load, with the faults spread evenly through it.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::{JoinSet, block_in_place};
use tokio::time::sleep;
use toolbus_cli_support::output::{Printer, exit_code, note};

use super::Args;
use super::faults::{self, Fault};
use super::judge::{self, InjectedFault};
use super::load::Workload;
use super::response_recorder::{Observations, ResponseRecorder};
use super::stack::Stack;

const MAX_IN_FLIGHT: usize = 200;
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Unanswered calls count as lost when no response has arrived for this long plus three leases.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// How long to keep listening after the last response. It is long enough for the coordinator to
/// republish an outcome that it did not mark as published.
const LATE_DUPLICATE_WAIT: Duration = Duration::from_secs(6);

pub(super) async fn run(
    stack: &mut Stack,
    args: &Args,
    printer: Printer,
) -> anyhow::Result<ExitCode> {
    let mut random = fastrand::Rng::with_seed(args.seed);
    let calls = args.calls as usize;
    let load = Workload::prepare(stack, args.calls, &mut random).await?;
    let plan = faults::plan(args, &mut random);
    let witness = ResponseRecorder::start(&stack.amqp_url, calls).await?;
    if !args.cluster {
        block_in_place(|| stack.services.flush_queue_names())?;
    }

    let patience = STALL_TIMEOUT + 3 * args.lease_seconds;
    let pace = Arc::new(Pacing {
        sent: AtomicUsize::new(0),
        allowed: AtomicUsize::new(0),
        patience,
    });
    let began = Instant::now();
    let mut sender = JoinSet::new();
    sender.spawn(send_calls(
        Arc::clone(&load),
        Arc::clone(&witness.ledger),
        Arc::clone(&pace),
    ));
    let struck = inject_faults(stack, &load, &plan, &pace).await?;
    sender.join_all().await;
    let seconds = began.elapsed().as_secs_f64();
    sleep(LATE_DUPLICATE_WAIT).await;

    let effects = std::fs::read_to_string(stack.effects_log()).unwrap_or_default();
    let verdict = judge::judge(
        &load.kinds,
        &witness.ledger.lock().calls,
        &effects,
        &struck,
        args.seed,
        seconds,
    );
    printer.show(&verdict, judge::Verdict::print)?;
    Ok(exit_code(verdict.violations == 0))
}

/// Keeps the load and the faults in step, so that every fault meets traffic however fast the
/// machine is.
struct Pacing {
    sent: AtomicUsize,
    /// The sender may send up to this many calls, and then waits until the current fault is over.
    allowed: AtomicUsize,
    patience: Duration,
}

async fn inject_faults(
    stack: &mut Stack,
    load: &Workload,
    plan: &[(Fault, Duration)],
    pace: &Pacing,
) -> anyhow::Result<Vec<InjectedFault>> {
    let calls = load.kinds.len();
    let mut struck = Vec::new();
    let mark = |half_steps: usize| calls * half_steps / (2 * plan.len()).max(1);
    for (index, (fault, length)) in plan.iter().enumerate() {
        pace.allowed.store(mark(2 * index + 2), Relaxed);
        while pace.sent.load(Relaxed) < mark(2 * index + 1) {
            sleep(POLL_INTERVAL).await;
        }
        note!(
            "fault {} of {}, after {} calls: {fault}",
            index + 1,
            plan.len(),
            pace.sent.load(Relaxed)
        );
        let began = Instant::now();
        fault
            .inject(*length, stack, load, pace.sent.load(Relaxed))
            .await?;
        let is_harmless = matches!(
            fault,
            Fault::DuplicateMessages
                | Fault::FlushRedis
                | Fault::Restart(toolbus_devstack::Service::Redis)
        );
        struck.push(InjectedFault {
            began,
            healed: Instant::now(),
            is_harmless,
        });
        stack.wait_until_ready().await?;
    }
    pace.allowed.store(calls, Relaxed);
    Ok(struck)
}

/// Sends all the calls. This must run in its own task, since healing a fault blocks the task that
/// injects it.
async fn send_calls(load: Arc<Workload>, ledger: Arc<Mutex<Observations>>, pace: Arc<Pacing>) {
    let calls = load.kinds.len();
    let mut sending = JoinSet::new();
    let mut answered = 0;
    let mut last_progress = Instant::now();
    let mut written_off = 0;
    loop {
        while sending.try_join_next().is_some() {}
        {
            let mut ledger = ledger.lock();
            let sent = pace.sent.load(Relaxed);
            if ledger.answered > answered {
                answered = ledger.answered;
                last_progress = Instant::now();
            }
            let is_stuck = last_progress.elapsed() > pace.patience;
            if sent == calls
                && (is_stuck
                    || (answered == calls && ledger.calls.iter().all(|seen| seen.is_complete())))
            {
                return;
            }
            if is_stuck {
                written_off = sent.saturating_sub(answered);
                last_progress = Instant::now();
            }
            for number in
                sent..(answered + written_off + MAX_IN_FLIGHT).min(pace.allowed.load(Relaxed))
            {
                ledger.calls[number].sent_at = Some(Instant::now());
                let load = Arc::clone(&load);
                sending.spawn(async move { load.send(number).await });
                pace.sent.store(number + 1, Relaxed);
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}
