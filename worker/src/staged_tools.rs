//! Copies each tool from the database to this worker's disk once, and removes the tools that are no
//! longer used.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;

use moka::sync::Cache;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use toolbus_infra::catalog::Definition;
use toolbus_infra::crypto::vault::Hash;
use toolbus_infra::postgres::tools;
use toolbus_packages::PinnedEnvironment;
use toolbus_schemas::manifest::{Language, Program};
use toolbus_schemas::{CallError, Code};
use uuid::Uuid;

use crate::Worker;
use crate::sandbox::{StagedBundle, StagedTool};

const MAX_DISK_BYTES: u64 = 1 << 30;
const IDLE_TIMEOUT: Duration = Duration::from_hours(1);
/// How long calls hold their slots while their tool is being installed. After that they wait in the
/// database.
const SLOT_HOLD_TIMEOUT: Duration = Duration::from_millis(500);
const INSTALL_TIMEOUT: Duration = Duration::from_mins(30);
/// How long a failed install is remembered, so that every call that waited for it learns of the
/// failure.
const FAILURE_RETENTION: Duration = Duration::from_secs(10);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);
const CLEANUPS_PER_EVICTION: u64 = 60;

type StagingResult = Result<Arc<StagedTool>, CallError>;
/// When the staging began, and the channel that will carry its result.
type PendingStaging = (Instant, watch::Receiver<Option<StagingResult>>);

/// A bundle while any tool has it. Whoever stages the bundle holds the lock.
type SharedBundle = Arc<tokio::sync::Mutex<Weak<StagedBundle>>>;

/// Tools that agree on this share one copy on disk.
#[derive(PartialEq, Eq, Hash)]
struct BundleKey {
    /// The owner of the files, and their hash.
    files: (String, Hash),
    environment: Option<String>,
    language: Option<Language>,
}

pub(crate) struct StagedTools {
    bundles: Mutex<HashMap<BundleKey, SharedBundle>>,
    ready: Cache<Uuid, Arc<StagedTool>>,
    pending: Mutex<HashMap<Uuid, PendingStaging>>,
    /// Limits concurrent staging, which holds a tool's files in memory. The first is for tools that
    /// need no install, and the second for those that do.
    staging_slots: [Semaphore; 2],
}

impl Default for StagedTools {
    fn default() -> Self {
        let ready = Cache::builder()
            .max_capacity(MAX_DISK_BYTES)
            .weigher(|_, staged_tool: &Arc<StagedTool>| staged_tool.bundle.bytes);
        Self {
            ready: ready.time_to_idle(IDLE_TIMEOUT).build(),
            bundles: Mutex::default(),
            pending: Mutex::default(),
            staging_slots: [Semaphore::new(1), Semaphore::new(4)],
        }
    }
}

/// Returns the staged tool, or `None` while its packages or image are being installed.
pub(crate) async fn get(
    worker: &Arc<Worker>,
    tool: &Arc<Definition>,
    program: &Program,
) -> Option<StagingResult> {
    let staged_tools = &worker.staged_tools;
    if let Some(staged_tool) = staged_tools
        .ready
        .get(&tool.id)
        .filter(|staged_tool| staged_tool.bundle.is_intact())
    {
        return Some(Ok(staged_tool));
    }
    if let Err(refusal) = worker.sandbox.tiers.choose(tool.manifest.isolation) {
        return Some(Err(refusal));
    }
    let (began, mut result_receiver) = staged_tools
        .pending
        .lock()
        .entry(tool.id)
        .or_insert_with(|| spawn_staging(worker, tool, program))
        .clone();
    let max_wait = if program.has_environment() {
        SLOT_HOLD_TIMEOUT
    } else {
        INSTALL_TIMEOUT
    };
    timeout_at(began + max_wait, result_receiver.wait_for(Option::is_some))
        .await
        .ok()?
        .ok()?
        .clone()
}

fn spawn_staging(worker: &Arc<Worker>, tool: &Definition, program: &Program) -> PendingStaging {
    let worker = Arc::clone(worker);
    let id = tool.id;
    let program = program.clone();
    let (result_sender, result_receiver) = watch::channel(None);
    tokio::spawn(async move {
        let timed_out = |_| {
            Err(CallError::new(
                Code::NO_SANDBOX,
                "the tool's packages or image took too long to install",
            ))
        };
        let staged = timeout(INSTALL_TIMEOUT, fetch_and_stage(&worker, id, &program))
            .await
            .unwrap_or_else(timed_out);
        result_sender.send_replace(Some(staged.clone()));
        match staged {
            Ok(staged_tool) => worker.staged_tools.ready.insert(id, staged_tool),
            Err(error) if program.has_environment() => {
                tracing::warn!(%error, "a tool cannot be installed");
                sleep(FAILURE_RETENTION).await;
            }
            Err(_) => {}
        }
        worker.staged_tools.pending.lock().remove(&id);
    });
    (Instant::now(), result_receiver)
}

async fn fetch_and_stage(worker: &Worker, id: Uuid, program: &Program) -> StagingResult {
    let store = &worker.infra.store;
    let removed = || CallError::new(Code::TOOL_REMOVED, "the tool has been removed");
    let files_key = store.retry_until_available(|| tools::files_key(store, id));
    let files_key = files_key.await.ok().flatten().ok_or_else(removed)?;
    let mut pinned: Option<PinnedEnvironment> = None;
    if program.has_environment() {
        pinned = Some(find_or_pin(worker, id, program).await?);
    }
    let key = BundleKey {
        files: files_key,
        environment: pinned.as_ref().map(PinnedEnvironment::id),
        language: program.handler().map(|handler| handler.language),
    };
    let staged_tools = &worker.staged_tools;
    let shared = Arc::clone(staged_tools.bundles.lock().entry(key).or_default());
    let mut shared = shared.lock().await;
    if let Some(bundle) = shared.upgrade().filter(|bundle| bundle.is_intact()) {
        return Ok(Arc::new(bundle.into()));
    }
    let _permit = staged_tools.staging_slots[usize::from(program.has_environment())]
        .acquire()
        .await;
    let files = store.retry_until_available(|| tools::files(store, id));
    let files = files.await.ok().flatten().ok_or_else(removed)?;
    let bundle = worker
        .sandbox
        .stage(program, files, pinned.as_ref())
        .await?;
    *shared = Arc::downgrade(&bundle);
    Ok(Arc::new(bundle.into()))
}

/// The shared code tools are registered without their pins, and the first worker to run one stores
/// them for all.
async fn find_or_pin(
    worker: &Worker,
    id: Uuid,
    program: &Program,
) -> Result<PinnedEnvironment, CallError> {
    let store = &worker.infra.store;
    let find = || store.retry_until_available(|| tools::pinned(store, id));
    if let Ok(Some(pinned)) = find().await {
        return Ok(pinned);
    }
    let pinned = worker.sandbox.environments.pin(Some(program)).await?;
    let text = serde_json::json!(pinned).to_string();
    let _ = (store.retry_until_available(|| tools::pin_once(store, id, &text))).await;
    let unreadable = "this worker cannot read what the tool was pinned to: upgrade it";
    let stored = find().await.ok().flatten();
    stored.ok_or_else(|| CallError::new(Code::NO_SANDBOX, unreadable))
}

pub(crate) async fn run_cleanup_loop(worker: &Worker) -> Infallible {
    let mut round = 0;
    loop {
        sleep(CLEANUP_INTERVAL).await;
        worker.sandbox.evict_idle_parents();
        worker.staged_tools.ready.run_pending_tasks();
        worker.staged_tools.bundles.lock().retain(|_, shared| {
            let is_unused = shared
                .try_lock()
                .is_ok_and(|bundle| bundle.strong_count() == 0);
            !is_unused || Arc::strong_count(shared) > 1
        });
        if round % CLEANUPS_PER_EVICTION == 0 {
            match worker
                .sandbox
                .environments
                .cache
                .evict(worker.config.evict_after)
                .await
            {
                Ok(0) => {}
                Ok(evicted) => tracing::info!(evicted, "removed unused packages and images"),
                Err(error) => {
                    tracing::warn!(%error, "unused packages and images cannot be removed")
                }
            }
        }
        round += 1;
    }
}
