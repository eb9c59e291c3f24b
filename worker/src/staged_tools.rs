//! Copies each tool from the database to this worker's disk once, and removes the tools that are no longer used.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use moka::sync::Cache;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use toolbus_infra::catalog::Definition;
use toolbus_infra::postgres::tools;
use toolbus_schemas::manifest::Program;
use toolbus_schemas::{CallError, Code};
use uuid::Uuid;

use crate::Worker;
use crate::sandbox::Stage;

const DISK_BYTES: u64 = 1 << 30;
const IDLE: Duration = Duration::from_hours(1);
/// How long calls hold their slots while their tool is being installed. After that they wait in the database.
const PATIENCE: Duration = Duration::from_millis(500);
const INSTALL_DEADLINE: Duration = Duration::from_mins(30);
/// How long a failed install is remembered, so that every call that waited for it learns of the failure.
const FAILURE_KEPT: Duration = Duration::from_secs(10);
const TIDY_EVERY: Duration = Duration::from_secs(60);
const TIDYINGS_PER_EVICTION: u64 = 60;

type Staged = Result<Arc<Stage>, CallError>;
/// When the staging began, and the channel that will carry its result.
type Pending = (Instant, watch::Receiver<Option<Staged>>);

pub(crate) struct Stages {
    ready: Cache<Uuid, Arc<Stage>>,
    pending: Mutex<HashMap<Uuid, Pending>>,
    /// Limits concurrent staging, which holds a tool's files in memory. The first is for tools that need no install, and the second for those that do.
    turns: [Semaphore; 2],
}

impl Default for Stages {
    fn default() -> Self {
        let ready = Cache::builder().max_capacity(DISK_BYTES).weigher(|_, stage: &Arc<Stage>| stage.bytes);
        Self {
            ready: ready.time_to_idle(IDLE).build(),
            pending: Mutex::default(),
            turns: [Semaphore::new(1), Semaphore::new(4)],
        }
    }
}

/// Returns the staged tool, or `None` while its packages or image are being installed.
pub(crate) async fn get(worker: &Arc<Worker>, tool: &Arc<Definition>, program: &Program) -> Option<Staged> {
    let stages = &worker.stages;
    if let Some(stage) = stages.ready.get(&tool.id).filter(|stage| stage.is_whole()) {
        return Some(Ok(stage));
    }
    if let Err(refusal) = worker.sandbox.tiers.choose(tool.manifest.isolation) {
        return Some(Err(refusal));
    }
    let (began, mut told) =
        stages.pending.lock().entry(tool.id).or_insert_with(|| begin(worker, tool, program)).clone();
    let patience = if needs_install(program) { PATIENCE } else { INSTALL_DEADLINE };
    timeout_at(began + patience, told.wait_for(Option::is_some)).await.ok()?.ok()?.clone()
}

fn needs_install(program: &Program) -> bool {
    program.image.is_some() || !program.packages.is_empty()
}

fn begin(worker: &Arc<Worker>, tool: &Definition, program: &Program) -> Pending {
    let (worker, id, program, (tell, told)) = (Arc::clone(worker), tool.id, program.clone(), watch::channel(None));
    tokio::spawn(async move {
        let late = |_| Err(CallError::new(Code::NO_SANDBOX, "the tool's packages or image took too long to install"));
        let staged = timeout(INSTALL_DEADLINE, fetch(&worker, id, &program)).await.unwrap_or_else(late);
        tell.send_replace(Some(staged.clone()));
        match staged {
            Ok(stage) => worker.stages.ready.insert(id, stage),
            Err(error) if needs_install(&program) => {
                tracing::warn!(%error, "a tool cannot be installed");
                sleep(FAILURE_KEPT).await;
            }
            Err(_) => {}
        }
        worker.stages.pending.lock().remove(&id);
    });
    (Instant::now(), told)
}

async fn fetch(worker: &Worker, id: Uuid, program: &Program) -> Staged {
    let (store, _turn) =
        (&worker.backplane.store, worker.stages.turns[usize::from(needs_install(program))].acquire().await);
    let files = store.persist(|| tools::files(store, id)).await.ok().flatten();
    let files = files.ok_or_else(|| CallError::new(Code::TOOL_REMOVED, "the tool has been removed"))?;
    let mut pinned = None;
    if needs_install(program) {
        let stored = store.persist(|| tools::pinned(store, id)).await.ok().flatten();
        let unreadable =
            || CallError::new(Code::NO_SANDBOX, "this worker cannot read what the tool was pinned to: upgrade it");
        pinned = Some(stored.ok_or_else(unreadable)?);
    }
    worker.sandbox.stage(program, files, pinned.as_ref()).await.map(Arc::new)
}

pub(crate) async fn keep_tidy(worker: &Worker) -> Infallible {
    let mut round = 0;
    loop {
        sleep(TIDY_EVERY).await;
        worker.sandbox.tidy();
        worker.stages.ready.run_pending_tasks();
        if round % TIDYINGS_PER_EVICTION == 0 {
            match worker.sandbox.environments.cache.evict(worker.config.evict_after).await {
                Ok(0) => {}
                Ok(evicted) => tracing::info!(evicted, "removed unused packages and images"),
                Err(error) => tracing::warn!(%error, "unused packages and images cannot be removed"),
            }
        }
        round += 1;
    }
}
