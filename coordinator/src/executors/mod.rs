//! Runs the calls that need a coordinator, because they make child calls or read the registry.
//!
//! A coordinator claims, leases and finishes such a call with the same statements as a worker. The
//! one difference is that its attempt can be suspended. All that an executor here has done is
//! recorded as child calls, so any coordinator can resume it.

mod attempt;
mod bridges;
mod children;
mod hooks;
mod lookups;
mod memory_share;
mod preset;
mod tool_call;
mod workflow;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore, mpsc};
use tokio::task::JoinSet;
use toolbus_budget::FairPool;
use toolbus_core::lifecycle::NextStep;
use toolbus_infra::leases::{LeaseState, Leases};
use toolbus_infra::postgres::Execution;
use toolbus_infra::postgres::transitions::steps::{self, ExecutionChange};
use toolbus_schemas::CallError;
use toolbus_schemas::state::Purpose;

use self::attempt::{Attempt, LEASE};
use self::memory_share::Shortages;
use crate::Coordinator;

/// How many calls of tools one coordinator holds at once.
const MAX_TOOL_CALLS: usize = 2048;
/// The same for each of the two kinds of internal call. Fewer of them run: see `bridges`.
const MAX_INTERNAL_CALLS: usize = 256;
/// The same for the calls that hooks are judging. One tenant gets at most half.
const MAX_JUDGED_CALLS: usize = 2048;
/// How long a call stays suspended after it has given way, or has met an outage.
const SUSPENSION: Duration = Duration::from_secs(5);

/// A call, and the slot that it holds until it is dropped.
type Submitted = (Execution, Box<dyn Send>);

pub(crate) struct Executors {
    tool_slots: Arc<Semaphore>,
    hook_slots: FairPool,
    read_slots: Arc<Semaphore>,
    mirror_slots: Arc<Semaphore>,
    sender: mpsc::Sender<Submitted>,
    receiver: Mutex<mpsc::Receiver<Submitted>>,
    leases: Leases,
    shortages: Shortages,
    bridge_permits: bridges::Permits,
}

impl Executors {
    pub(crate) fn new() -> Self {
        let (sender, receiver) =
            mpsc::channel(MAX_TOOL_CALLS + MAX_JUDGED_CALLS + 2 * MAX_INTERNAL_CALLS);
        Self {
            tool_slots: Semaphore::new(MAX_TOOL_CALLS).into(),
            hook_slots: FairPool::new(MAX_JUDGED_CALLS),
            read_slots: Semaphore::new(MAX_INTERNAL_CALLS).into(),
            mirror_slots: Semaphore::new(MAX_INTERNAL_CALLS).into(),
            sender,
            receiver: receiver.into(),
            leases: Leases::default(),
            shortages: Shortages::default(),
            bridge_permits: bridges::Permits::new(),
        }
    }

    /// Offers this coordinator a call to claim, as a work message does to a worker. If no slot is
    /// free, the call stays in PostgreSQL and is due again shortly.
    pub(crate) fn submit(&self, execution: Execution) {
        if let Some(slot) = self.take_slot(&execution) {
            let _ = self.sender.try_send((execution, slot));
        }
    }

    fn take_slot(&self, execution: &Execution) -> Option<Box<dyn Send>> {
        if hooks::stage_of(execution).is_some() {
            return Some(Box::new(
                self.hook_slots.try_reserve(&execution.tenant_id, 1)?,
            ));
        }
        let slots = match execution.purpose {
            Purpose::MirrorCheckpoint => &self.mirror_slots,
            purpose if purpose.is_internal() => &self.read_slots,
            _ => &self.tool_slots,
        };
        Some(Box::new(Arc::clone(slots).try_acquire_owned().ok()?))
    }

    /// Whether slots are scarce, in which case calls that only wait give theirs up.
    fn is_crowded(&self) -> bool {
        self.tool_slots.available_permits() < MAX_TOOL_CALLS / 8
    }
}

/// Runs each submitted call in a task of its own, and renews their leases.
pub(crate) async fn run_executors(coordinator: &Arc<Coordinator>) -> Infallible {
    let executors = &coordinator.executors;
    let spawn_calls = async {
        let mut submitted = executors.receiver.lock().await;
        let mut tasks = JoinSet::new();
        while let Some((execution, slot)) = submitted.recv().await {
            while tasks.try_join_next().is_some() {}
            let coordinator = Arc::clone(coordinator);
            tasks.spawn(async move {
                let _slot = slot;
                if let Err(error) = Box::pin(execute(&coordinator, &execution)).await {
                    tracing::warn!(execution = %execution.id, %error, "leaving a call for later");
                }
            });
        }
        std::future::pending().await
    };
    tokio::select! {
        never = spawn_calls => never,
        never = executors.leases.run_renewal_loop(&coordinator.infra.store, LEASE) => never,
    }
}

/// Reserves what the call needs, then claims and runs it. A call that gets no reservation has not
/// been claimed, and is due again shortly.
async fn execute(coordinator: &Coordinator, due: &Execution) -> Result<(), CallError> {
    if let Some(stage) = hooks::stage_of(due) {
        hooks::run(coordinator, due, stage).await
    } else if due.purpose.is_internal() {
        let _permit = coordinator
            .executors
            .bridge_permits
            .acquire(due.purpose)
            .await?;
        claim_and_run(coordinator, due, |attempt| {
            bridges::run(coordinator, attempt)
        })
        .await
    } else {
        let prepared = tool_call::prepare(coordinator, due).await?;
        claim_and_run(coordinator, due, |attempt| {
            tool_call::run(coordinator, attempt, prepared)
        })
        .await
    }
}

/// `executor` decides the call's next step. It fails only in an outage or for want of memory,
/// which suspends the attempt.
async fn claim_and_run<F>(
    coordinator: &Coordinator,
    due: &Execution,
    executor: impl FnOnce(Attempt) -> F,
) -> Result<(), CallError>
where
    F: Future<Output = Result<NextStep, CallError>>,
{
    let leases = &coordinator.executors.leases;
    let store = &coordinator.infra.store;
    let Some((attempt, mut lease)) = attempt::claim(store, leases, coordinator.id, due).await
    else {
        return Ok(());
    };
    let execution = attempt.execution.clone();
    let lease_lost = async {
        let _ = lease
            .state
            .wait_for(|state| *state == LeaseState::Lost)
            .await;
    };
    let decided = tokio::select! {
        decided = Box::pin(executor(attempt)) => decided,
        () = lease_lost => return Ok(()),
    };
    let (step, result) = match decided {
        Ok(step) => (step, Ok(())),
        Err(error) => (NextStep::Suspend { after: SUSPENSION }, Err(error)),
    };
    match step {
        NextStep::Finish(outcome) => {
            coordinator.finish(execution, outcome).await;
        }
        step => {
            steps::apply(store, &[ExecutionChange::for_execution(&execution, step)]).await;
        }
    }
    result
}
