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
use super::response_recorder::{LATE_DUPLICATE_WAIT, Observations, ResponseRecorder};
use super::stack::Stack;
use super::workload::Workload;

const MAX_IN_FLIGHT: usize = 200;
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Unanswered calls count as lost when no response has arrived for this long plus three leases.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) async fn run(
    stack: &mut Stack,
    args: &Args,
    printer: Printer,
) -> anyhow::Result<ExitCode> {
    let mut random = fastrand::Rng::with_seed(args.seed);
    let workload = Workload::prepare(stack, args.calls(), &mut random).await?;
    let calls = workload.kinds.len();
    let plan = faults::plan(args, &mut random);
    let recorder = ResponseRecorder::start(&stack.amqp_url, calls).await?;
    if !args.cluster {
        block_in_place(|| stack.services.flush_queue_names())?;
    }

    let stall_timeout = STALL_TIMEOUT + 3 * args.lease_seconds;
    let pacing = Arc::new(Pacing {
        sent: AtomicUsize::new(0),
        allowed: AtomicUsize::new(0),
        stall_timeout,
    });
    let began = Instant::now();
    let mut sender = JoinSet::new();
    sender.spawn(send_calls(
        Arc::clone(&workload),
        Arc::clone(&recorder.observations),
        Arc::clone(&pacing),
    ));
    let injected = inject_faults(stack, &workload, &plan, &pacing).await?;
    sender.join_all().await;
    let seconds = began.elapsed().as_secs_f64();
    sleep(LATE_DUPLICATE_WAIT).await;

    let effects = stack.read_effects();
    let verdict = judge::judge(
        &workload.kinds,
        &recorder.observations.lock().calls,
        &effects,
        &injected,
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
    stall_timeout: Duration,
}

async fn inject_faults(
    stack: &mut Stack,
    workload: &Workload,
    plan: &[(Fault, Duration)],
    pacing: &Pacing,
) -> anyhow::Result<Vec<InjectedFault>> {
    let calls = workload.kinds.len();
    let mut injected = Vec::new();
    let calls_at = |half_steps: usize| calls * half_steps / (2 * plan.len()).max(1);
    for (index, (fault, duration)) in plan.iter().enumerate() {
        pacing.allowed.store(calls_at(2 * index + 2), Relaxed);
        while pacing.sent.load(Relaxed) < calls_at(2 * index + 1) {
            sleep(POLL_INTERVAL).await;
        }
        note!(
            "fault {} of {}, after {} calls: {fault}",
            index + 1,
            plan.len(),
            pacing.sent.load(Relaxed)
        );
        let began = Instant::now();
        fault
            .inject(*duration, stack, workload, pacing.sent.load(Relaxed))
            .await?;
        let is_harmless = matches!(
            fault,
            Fault::DuplicateMessages
                | Fault::FlushRedis
                | Fault::Restart(toolbus_devstack::Service::Redis)
        );
        injected.push(InjectedFault {
            began,
            healed: Instant::now(),
            is_harmless,
        });
        stack.wait_until_ready().await?;
    }
    pacing.allowed.store(calls, Relaxed);
    Ok(injected)
}

/// Sends all the calls. This must run in its own task, since healing a fault blocks the task that
/// injects it.
async fn send_calls(
    workload: Arc<Workload>,
    observations: Arc<Mutex<Observations>>,
    pacing: Arc<Pacing>,
) {
    let calls = workload.kinds.len();
    let mut sending = JoinSet::new();
    let mut answered = 0;
    let mut last_progress = Instant::now();
    let mut presumed_lost = 0;
    loop {
        while sending.try_join_next().is_some() {}
        {
            let mut observations = observations.lock();
            let sent = pacing.sent.load(Relaxed);
            if observations.answered > answered {
                answered = observations.answered;
                last_progress = Instant::now();
            }
            let is_stuck = last_progress.elapsed() > pacing.stall_timeout;
            if sent == calls
                && (is_stuck
                    || (answered == calls
                        && observations
                            .calls
                            .iter()
                            .all(|observed| observed.is_complete())))
            {
                return;
            }
            if is_stuck {
                presumed_lost = sent.saturating_sub(answered);
                last_progress = Instant::now();
            }
            for number in
                sent..(answered + presumed_lost + MAX_IN_FLIGHT).min(pacing.allowed.load(Relaxed))
            {
                observations.calls[number].sent_at = Some(Instant::now());
                let workload = Arc::clone(&workload);
                sending.spawn(async move { workload.send(number).await });
                pacing.sent.store(number + 1, Relaxed);
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}
