//! Runs workflows and batches. A run's whole state is its child calls in PostgreSQL, so any
//! coordinator can take it over. The one that holds its lease keeps a copy in memory.

mod driver;
pub(crate) mod memory_share;

use std::convert::Infallible;
use std::sync::Arc;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;
use toolbus_core::workflow::WorkflowPlan;
use toolbus_infra::postgres::Execution;
use toolbus_schemas::CallError;
use toolbus_schemas::json::Tree;
use toolbus_schemas::manifest::{Builtin, Run};

use crate::Coordinator;

pub(crate) use super::children::{ChildCalls, Secrecy};

const MAX_ACTIVE_RUNS: usize = 2048;

type QueuedRun = (Execution, OwnedSemaphorePermit);

pub(crate) struct WorkflowRunner {
    slots: Arc<Semaphore>,
    sender: mpsc::Sender<QueuedRun>,
    receiver: Mutex<mpsc::Receiver<QueuedRun>>,
    shortages: memory_share::Shortages,
}

impl WorkflowRunner {
    pub(crate) fn new() -> Self {
        let (offers, offered) = mpsc::channel(MAX_ACTIVE_RUNS);
        Self {
            slots: Semaphore::new(MAX_ACTIVE_RUNS).into(),
            sender: offers,
            receiver: offered.into(),
            shortages: Default::default(),
        }
    }

    /// Queues the workflow if a slot is free. Otherwise it stays in PostgreSQL, and is due again
    /// shortly.
    pub(crate) fn try_enqueue(&self, workflow: Execution) {
        if let Ok(place) = Arc::clone(&self.slots).try_acquire_owned() {
            let _ = self.sender.try_send((workflow, place));
        }
    }

    /// Whether slots are scarce, in which case runs that only wait release theirs.
    fn is_crowded(&self) -> bool {
        self.slots.available_permits() < MAX_ACTIVE_RUNS / 8
    }
}

pub(crate) async fn run_workflow_loop(coordinator: &Arc<Coordinator>) -> Infallible {
    let mut offered = coordinator.workflows.receiver.lock().await;
    let mut runs = JoinSet::new();
    loop {
        let Some((workflow, place)) = offered.recv().await else {
            return std::future::pending().await;
        };
        while runs.try_join_next().is_some() {}
        let coordinator = Arc::clone(coordinator);
        runs.spawn(async move {
            let id = workflow.id;
            let _place = place;
            if let Err(error) = Box::pin(driver::run(&coordinator, workflow)).await {
                tracing::warn!(execution = %id, %error, "letting go of a workflow, which is due again shortly");
            }
        });
    }
}

/// Parses the plan of a built-in tool that takes it as its parameters. Returns `None` for any other
/// tool.
pub(crate) fn inline_plan(run: &Run, parameters: &Tree) -> Result<Option<WorkflowPlan>, CallError> {
    match run {
        Run::Builtin(Builtin::Workflow) => WorkflowPlan::compile_inline(parameters).map(Some),
        Run::Builtin(Builtin::Batch) => WorkflowPlan::compile_batch(parameters).map(Some),
        _ => Ok(None),
    }
}
