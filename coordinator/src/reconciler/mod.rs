//! The reconciler acts on rows that are due: expired leases, unclaimed work, retries, waits,
//! expiry, cancels, and unannounced outcomes. Messages only make these happen sooner, so this loop
//! is what guarantees that every call ends.

mod duplicates;
mod fallback;
pub(crate) mod new_version;
mod parents;
mod retention;
mod run_at;
pub(crate) mod sql;
mod storage;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use toolbus_budget::FairPool;
use toolbus_core::lifecycle::{self, DueState, FailurePolicy, NextStep};
use toolbus_infra::announce;
use toolbus_infra::postgres::transitions::callback;
use toolbus_infra::postgres::transitions::steps::{self, ExecutionChange};
use toolbus_infra::postgres::{self, Execution, StoreError, internal_calls, replies};
use toolbus_infra::redis::guards::{BreakerVerdict, Guards};
use toolbus_schemas::state::{State, Wait};
use toolbus_schemas::{CallError, Code, TenantId};
use uuid::Uuid;

use crate::scan_pacer::DueScans;
use crate::{Coordinator, approvals};
use sql::DueExecution;

pub(crate) use new_version::move_to_successor;
pub(crate) use retention::{run_retention_job, run_sweeper};
pub(crate) use storage::run_storage_meter;

const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A call that shares another's outcome is woken when that one finishes, and also polls at this
/// interval.
const LEADER_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// The most bytes of outcomes in one statement or one publish.
const MAX_BATCH_BYTES: usize = 16 << 20;
/// The number of tasks that admit calls again. One tenant gets at most half.
const READMISSION_CONCURRENCY: usize = 32;

pub(crate) async fn run_reconciler(coordinator: &Arc<Coordinator>) -> Infallible {
    let readmissions = FairPool::new(READMISSION_CONCURRENCY);
    let mut scans = DueScans::default();
    loop {
        coordinator.infra.store.until_up().await;
        let passes = tokio::join!(
            reconcile_due(coordinator, &readmissions, &mut scans),
            duplicates::answer_duplicates(coordinator)
        );
        // A row that a failed pass has taken is due again shortly.
        let rows = passes.0.unwrap_or(0);
        let replies = passes.1.unwrap_or(0);
        if rows < sql::BATCH_SIZE && replies < replies::BATCH_SIZE {
            coordinator
                .reconciler_poll
                .wait(rows + replies > 0, MAX_POLL_INTERVAL)
                .await;
            coordinator.outstanding.sleep_while_idle().await;
        }
    }
}

/// Makes one pass over the due rows, and returns how many it took.
async fn reconcile_due(
    coordinator: &Arc<Coordinator>,
    readmissions: &FairPool,
    scans: &mut DueScans,
) -> Result<usize, StoreError> {
    let infra = &coordinator.infra;
    let lease = coordinator.config.lease;
    let may_reap = infra.store.has_been_up_for(lease);
    let may_announce = infra.publisher.is_ready();
    let scan = scans.begin(Instant::now());
    let taken = sql::take(&infra.store, may_reap, may_announce, lease, scan.lookback).await?;
    let count = taken.len();
    // A batch also ends at a limit on its bytes, as they are stored.
    let bytes: usize = taken.iter().map(|row| row.record.response_bytes()).sum();
    let is_whole = count < sql::BATCH_SIZE && bytes < MAX_BATCH_BYTES / 2;
    let is_drained = may_reap && may_announce && is_whole;
    scans.finish(scan, is_drained, Instant::now());
    // Admission may have to wait for its tenant's share, which must hold up no other row.
    let needs_admission = |row: &DueExecution| {
        let execution = &row.record.execution;
        execution.state == State::Delayed
            && matches!(
                execution.waiting_for(),
                Some(Wait::Fallback | Wait::NewVersion | Wait::RunAt)
            )
    };
    let (to_admit, others): (Vec<_>, Vec<_>) = taken.into_iter().partition(needs_admission);
    let mut by_tenant: HashMap<TenantId, Vec<DueExecution>> = HashMap::new();
    for row in to_admit {
        by_tenant
            .entry(row.record.execution.tenant_id.clone())
            .or_default()
            .push(row);
    }
    for (tenant_id, rows) in by_tenant {
        // Rows that get no permit, or whose task fails, are due again shortly.
        if let Some(permit) = readmissions.try_reserve(&tenant_id, 1) {
            let coordinator = Arc::clone(coordinator);
            tokio::spawn(async move {
                let _permit = permit;
                let _ = act_on(&coordinator, rows).await;
                coordinator.reconciler_poll.wake();
            });
        }
    }
    act_on(coordinator, others).await.map(|()| count)
}

async fn act_on(coordinator: &Coordinator, taken: Vec<DueExecution>) -> Result<(), StoreError> {
    let infra = &coordinator.infra;
    let count = taken.len();
    let mut bytes_left = MAX_BATCH_BYTES;
    let mut finished = Vec::new();
    let mut changed = Vec::new();
    let mut changes = Vec::new();
    let mut needing_approval = Vec::new();
    let mut sent = Vec::new();
    let mut finished_internal = Vec::new();
    for row in taken {
        let execution = &row.record.execution;
        if execution.purpose.is_internal() && execution.state == State::Finished {
            finished_internal.push(execution.id);
        } else if let Some(outcome) = row.record.outcome() {
            metrics::counter!("toolbus_announcements_repeated_total").increment(1);
            finished.push((row.record.execution, outcome));
            sent.push(row.sent);
        } else if let Some(mut step) = decide(coordinator, &row, &mut bytes_left).await? {
            if matches!(
                step,
                NextStep::Wait {
                    reason: Wait::Approval,
                    ..
                }
            ) {
                needing_approval.push(row.record.execution);
                continue;
            }
            parents::stop_children(infra, &row.record.execution, &mut step).await?;
            changes.push(ExecutionChange::for_execution(&row.record.execution, step));
            let worker_claim = row.claim.filter(|_| !row.is_run_by_coordinator);
            changed.push((row.record.execution, worker_claim));
        }
    }
    let applied = steps::apply(&infra.store, &changes).await;
    let mut events = Vec::new();
    for (((execution, claim), change), applied) in changed.into_iter().zip(changes).zip(applied) {
        let Some(execution) = applied.map(|applied| applied.merge_into(execution)) else {
            continue;
        };
        parents::watch_child(infra, &change.step).await;
        if let Some(claim) = claim {
            free_guards(coordinator, &execution, claim).await;
            events.extend(
                infra
                    .announcer
                    .cache_pending_and_build_retry_event(&execution, &change.step),
            );
        }
        if let NextStep::Finish(outcome) = change.step
            && !execution.purpose.is_internal()
        {
            announce::record_outcome_metrics(&outcome);
            finished.push((execution, outcome));
        }
    }
    if count > 0 {
        coordinator.dispatcher.release_poll.wake();
    }
    // What the broker does not take stays due.
    let _ = infra
        .announcer
        .announce_unsent(&events, &finished, &sent)
        .await;
    approvals::request_approvals(coordinator, &needing_approval).await;
    if !finished_internal.is_empty() {
        internal_calls::delete_unread(&infra.store, &finished_internal).await?;
    }
    Ok(())
}

/// Decides the next step for a due row. Returns `None` if the row has already been dealt with.
async fn decide(
    coordinator: &Coordinator,
    row: &DueExecution,
    bytes_left: &mut usize,
) -> Result<Option<NextStep>, StoreError> {
    let execution = &row.record.execution;
    let wait = execution.waiting_for();
    // A call that shares another's outcome never runs, and one that hooks are judging or whose
    // callback is in has its outcome.
    let is_past_running = matches!(wait, Some(Wait::IdempotencyKey | Wait::AfterHooks));
    if row.is_restored && !is_past_running && !execution.purpose.is_internal() {
        let infra = &coordinator.infra;
        let tool = infra
            .catalog
            .get(execution.tool_ref.unwrap_or_default())
            .await?;
        if !tool.is_ok_and(|tool| tool.manifest.may_run_after_restore()) {
            let called_back = callback::get(&infra.store, execution.id).await?;
            return Ok(Some(NextStep::Finish(called_back.unwrap_or_else(|| {
                lifecycle::restored_from_backup_error().into()
            }))));
        }
    }
    match wait.filter(|_| !execution.cancel_requested) {
        Some(Wait::IdempotencyKey) => {
            return follow_leader(coordinator, row, bytes_left).await.map(Some);
        }
        Some(Wait::Callback)
            if let Some(outcome) =
                callback::get(&coordinator.infra.store, execution.id).await? =>
        {
            return Ok(Some(NextStep::Finish(outcome)));
        }
        Some(Wait::Fallback) => return fallback::hand_over(coordinator, &row.record).await,
        Some(Wait::NewVersion) => {
            return Box::pin(new_version::decide(coordinator, execution)).await;
        }
        Some(Wait::RunAt) if row.has_wait_timed_out && !row.is_expired => {
            return Box::pin(run_at::start(coordinator, execution)).await;
        }
        Some(Wait::Children) if !row.has_wait_timed_out => {
            let step = parents::wait_or_replay(&coordinator.infra, execution);
            return step.await.map(Some);
        }
        _ => {}
    }
    // A tool whose manifest cannot be read is taken to be unrepeatable.
    let mut policy = FailurePolicy::default();
    if let (Some(_), Some(tool_ref)) = (row.claim, execution.tool_ref) {
        policy = coordinator
            .infra
            .catalog
            .get(tool_ref)
            .await?
            .map_or(policy, |tool| FailurePolicy::from(&tool.manifest));
    }
    let due = DueState {
        state: execution.state,
        wait,
        is_expired: row.is_expired,
        has_wait_timed_out: row.has_wait_timed_out,
        is_run_by_coordinator: row.is_run_by_coordinator,
        has_open_attempt: execution.started_at.is_some(),
    };
    match lifecycle::when_due(due, policy, execution.counters()) {
        // The coordinators' own calls do not go through the broker.
        NextStep::Requeue if row.is_run_by_coordinator => {
            coordinator.executors.submit(execution.clone());
            Ok(None)
        }
        NextStep::Wait {
            reason: Wait::BeforeHooks | Wait::AfterHooks,
            ..
        } => {
            coordinator.executors.submit(execution.clone());
            Ok(None)
        }
        step => Ok(Some(step)),
    }
}

/// Copies the leader's outcome, if the pass has any `bytes_left`.
async fn follow_leader(
    coordinator: &Coordinator,
    row: &DueExecution,
    bytes_left: &mut usize,
) -> Result<NextStep, StoreError> {
    let look_again = |after| NextStep::Wait {
        reason: Wait::IdempotencyKey,
        after,
        wake_key: row.waits_on.clone(),
        limit: None,
    };
    if *bytes_left == 0 {
        return Ok(look_again(Duration::ZERO));
    }
    let leader = row
        .waits_on
        .as_deref()
        .and_then(|id| Uuid::from_slice(id).ok())
        .unwrap_or_default();
    let Some(leader) = postgres::executions::by_id(&coordinator.infra.store, leader).await? else {
        let message = "the call with this idempotency key is no longer kept";
        return Ok(NextStep::Finish(
            CallError::new(Code::OUTCOME_UNKNOWN, message).into(),
        ));
    };
    *bytes_left = bytes_left.saturating_sub(leader.response_bytes());
    Ok(leader
        .outcome()
        .map_or_else(|| look_again(LEADER_POLL_INTERVAL), NextStep::Finish))
}

/// Releases the locks and slots that a lost worker held, so that the next call need not wait for
/// them to expire.
async fn free_guards(coordinator: &Coordinator, execution: &Execution, claim: Uuid) {
    let infra = &coordinator.infra;
    tracing::warn!(
        invocation_id = execution.invocation_id,
        tenant = execution.tenant_id.as_str(),
        attempt = execution.attempts,
        "a lease has lapsed"
    );
    metrics::counter!("toolbus_leases_reaped_total").increment(1);
    let Ok(Ok(tool)) = infra
        .catalog
        .get(execution.tool_ref.unwrap_or_default())
        .await
    else {
        return;
    };
    let lock_key = execution.lock_key.as_deref();
    let cache_key = execution.cache_key.as_deref();
    let guards = Guards {
        tenant_id: &execution.tenant_id,
        tool: &tool,
        lock_key,
        cache_key,
        share: execution.share.as_ref(),
    };
    if guards.has_any()
        && guards
            .release(&infra.redis, claim, BreakerVerdict::Neutral)
            .await
            .is_ok()
    {
        guards.wake_waiters(&infra.store).await;
    }
}
