//! The reconciler acts on rows that are due: expired leases, unclaimed work, retries, waits,
//! expiry, cancels, and unannounced outcomes. Messages only make these happen sooner, so this loop
//! is what guarantees that every call ends.

mod fallback;
pub(crate) mod new_version;
mod retention;
pub(crate) mod sql;
mod storage;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use toolbus_budget::FairPool;
use toolbus_core::lifecycle::{self, DueState, FailurePolicy, NextStep};
use toolbus_infra::announce;
use toolbus_infra::postgres::steps::{self, ExecutionChange};
use toolbus_infra::postgres::{self, Execution, StoreError, replies};
use toolbus_infra::redis::guards::{BreakerVerdict, Guards};
use toolbus_schemas::state::{State, Wait};
use toolbus_schemas::{CallError, Code};
use uuid::Uuid;

use crate::{Coordinator, approvals, callbacks};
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
    loop {
        coordinator.infra.store.until_up().await;
        let passes = tokio::join!(
            reconcile_due(coordinator, &readmissions),
            answer_duplicates(coordinator)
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
) -> Result<usize, StoreError> {
    let backplane = &coordinator.infra;
    let lease = coordinator.config.lease;
    let may_reap = backplane.store.has_been_up_for(lease);
    let may_announce = backplane.publisher.is_ready();
    let taken = sql::take(&backplane.store, may_reap, may_announce, lease).await?;
    let count = taken.len();
    // Admission may have to wait for its tenant's share, which must hold up no other row.
    let needs_admission = |row: &DueExecution| {
        let execution = &row.found.execution;
        execution.state == State::Delayed
            && matches!(
                execution.waiting_for(),
                Some(Wait::Fallback | Wait::NewVersion)
            )
    };
    let (to_admit, others): (Vec<_>, Vec<_>) = taken.into_iter().partition(needs_admission);
    let mut by_tenant: HashMap<String, Vec<DueExecution>> = HashMap::new();
    for row in to_admit {
        by_tenant
            .entry(row.found.execution.tenant_id.clone())
            .or_default()
            .push(row);
    }
    for (tenant_id, rows) in by_tenant {
        // Rows that get no permit, or whose task fails, are due again shortly.
        if let Some(turn) = readmissions.try_reserve(&tenant_id, 1) {
            let coordinator = Arc::clone(coordinator);
            tokio::spawn(async move {
                let _turn = turn;
                let _ = act_on(&coordinator, rows).await;
                coordinator.reconciler_poll.wake();
            });
        }
    }
    act_on(coordinator, others).await.map(|()| count)
}

async fn act_on(coordinator: &Coordinator, taken: Vec<DueExecution>) -> Result<(), StoreError> {
    let backplane = &coordinator.infra;
    let count = taken.len();
    let mut room = MAX_BATCH_BYTES;
    let mut finished = Vec::new();
    let mut changed = Vec::new();
    let mut changes = Vec::new();
    let mut undecided = Vec::new();
    let mut sent = Vec::new();
    for row in taken {
        if let Some(outcome) = row.found.outcome() {
            metrics::counter!("toolbus_announcements_repeated_total").increment(1);
            finished.push((row.found.execution, outcome));
            sent.push(row.sent);
        } else if let Some(step) = decide(coordinator, &row, &mut room).await? {
            if matches!(
                step,
                NextStep::Wait {
                    reason: Wait::Approval,
                    ..
                }
            ) {
                undecided.push(row.found.execution);
                continue;
            }
            changes.push(ExecutionChange::for_execution(&row.found.execution, step));
            changed.push((row.found.execution, row.claim));
        }
    }
    let applied = steps::apply(&backplane.store, &changes).await;
    let mut events = Vec::new();
    for (((execution, claim), change), applied) in changed.into_iter().zip(changes).zip(applied) {
        let Some(execution) = applied.map(|applied| applied.merge_into(execution)) else {
            continue;
        };
        if let Some(claim) = claim {
            free_guards(coordinator, &execution, claim).await;
            events.extend(
                backplane
                    .announcer
                    .note_unfinished_attempt(&execution, &change.step),
            );
        }
        if let NextStep::Finish(outcome) = change.step {
            announce::record_outcome_metrics(&outcome);
            finished.push((execution, outcome));
        }
    }
    if count > 0 {
        coordinator.dispatcher.poll_interval.wake();
    }
    // What the broker does not take stays due.
    let _ = backplane
        .announcer
        .announce_unsent(&events, &finished, &sent)
        .await;
    approvals::request_approvals(coordinator, &undecided).await;
    Ok(())
}

/// Decides the next step for a due row. Returns `None` if the row has already been dealt with.
async fn decide(
    coordinator: &Coordinator,
    row: &DueExecution,
    room: &mut usize,
) -> Result<Option<NextStep>, StoreError> {
    let execution = &row.found.execution;
    let wait = execution.waiting_for();
    // A call that shares another's outcome never runs, and one whose callback is in has its
    // outcome.
    if row.is_restored && wait != Some(Wait::IdempotencyKey) {
        let backplane = &coordinator.infra;
        let tool = backplane
            .catalog
            .get(execution.tool_ref.unwrap_or_default())
            .await?;
        // A workflow is never rerun after a restore, even if it is repeatable: the steps that it
        // made after the backup have no rows.
        if !tool.is_ok_and(|tool| {
            tool.manifest.is_repeatable() && !tool.manifest.run.profile().makes_child_calls
        }) {
            let called_back = callbacks::sql::get(&backplane.store, execution.id).await?;
            return Ok(Some(NextStep::Finish(called_back.unwrap_or_else(|| {
                lifecycle::restored_from_backup_error().into()
            }))));
        }
    }
    // Only its lease holder can end a workflow that has started, since its steps must end first.
    if wait == Some(Wait::Steps)
        && (execution.started_at.is_some()
            || !(execution.cancel_requested || row.is_expired && execution.attempts == 0))
    {
        coordinator.workflows.try_enqueue(execution.clone());
        return Ok(None);
    }
    match wait.filter(|_| !execution.cancel_requested) {
        Some(Wait::IdempotencyKey) => return follow_leader(coordinator, row, room).await.map(Some),
        Some(Wait::Callback)
            if let Some(outcome) =
                callbacks::sql::get(&coordinator.infra.store, execution.id).await? =>
        {
            return Ok(Some(NextStep::Finish(outcome)));
        }
        Some(Wait::Fallback) => return fallback::hand_over(coordinator, &row.found).await,
        Some(Wait::NewVersion) => {
            return Box::pin(new_version::decide(coordinator, execution)).await;
        }
        _ => {}
    }
    // A tool whose manifest cannot be read is taken to be unrepeatable.
    let mut rules = FailurePolicy::default();
    if let (Some(_), Some(tool_ref)) = (row.claim, execution.tool_ref) {
        rules = coordinator
            .infra
            .catalog
            .get(tool_ref)
            .await?
            .map_or(rules, |tool| FailurePolicy::from(&tool.manifest));
    }
    let due = DueState {
        state: execution.state,
        wait,
        is_expired: row.is_expired,
        has_wait_timed_out: row.is_out_of_patience,
    };
    Ok(Some(lifecycle::when_due(due, rules, execution.progress())))
}

/// Copies the leader's outcome, if the pass has `room` for more bytes.
async fn follow_leader(
    coordinator: &Coordinator,
    row: &DueExecution,
    room: &mut usize,
) -> Result<NextStep, StoreError> {
    let look_again = |after| NextStep::Wait {
        reason: Wait::IdempotencyKey,
        after,
        wake_key: row.waits_on.clone(),
        limit: None,
    };
    if *room == 0 {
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
    *room = room.saturating_sub(leader.response_bytes());
    Ok(leader
        .outcome()
        .map_or_else(|| look_again(LEADER_POLL_INTERVAL), NextStep::Finish))
}

/// Releases the locks and slots that a lost worker held, so that the next call need not wait for
/// them to expire.
async fn free_guards(coordinator: &Coordinator, execution: &Execution, claim: Uuid) {
    let backplane = &coordinator.infra;
    tracing::warn!(
        invocation_id = execution.invocation_id,
        tenant = execution.tenant_id,
        attempt = execution.attempts,
        "a lease has lapsed"
    );
    metrics::counter!("toolbus_leases_reaped_total").increment(1);
    let Ok(Ok(tool)) = backplane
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
            .release(&backplane.redis, claim, BreakerVerdict::Neutral)
            .await
            .is_ok()
    {
        guards.wake_waiters(&backplane.store).await;
    }
}

/// Sends finished calls' outcomes to the senders of duplicate requests. Returns how many replies it
/// took.
async fn answer_duplicates(coordinator: &Coordinator) -> Result<usize, StoreError> {
    let backplane = &coordinator.infra;
    let store = &coordinator.infra.store;
    let due = replies::take_due(store).await?;
    let mut left = due.iter().peekable();
    while left.peek().is_some() {
        let mut gone = Vec::new();
        let mut answered = Vec::new();
        let mut messages = Vec::new();
        let mut bytes = 0;
        while let Some(reply) = left.next_if(|_| bytes < MAX_BATCH_BYTES) {
            match postgres::executions::by_id(store, reply.execution_id).await? {
                None => gone.push(reply.id),
                Some(found) if found.execution.finished_at.is_some() => {
                    bytes += found.response_bytes();
                    answered.push(reply.id);
                    let sender = reply.reply_to();
                    messages.push(
                        backplane
                            .announcer
                            .response_message(&sender, &found.response_to(&sender)),
                    );
                }
                Some(_) => {}
            }
        }
        let taken = backplane
            .publisher
            .publish(&messages)
            .await
            .unwrap_or_default();
        gone.extend(
            answered
                .into_iter()
                .zip(taken)
                .filter_map(|(id, is_taken)| is_taken.then_some(id)),
        );
        if !gone.is_empty() {
            replies::remove(store, &gone).await?;
        }
    }
    Ok(due.len())
}
