//! Records how an attempt ended, releases its guards, and publishes its events. A result is kept
//! until the database accepts or refuses it, and nothing is announced that the database has not
//! accepted.

use std::sync::Arc;
use std::time::Duration;

use toolbus_core::lifecycle::{self, AttemptEnd, FailurePolicy, NextStep};
use toolbus_infra::amqp::Message;
use toolbus_infra::catalog::Definition;
use toolbus_infra::leases::Lease;
use toolbus_infra::postgres::Execution;
use toolbus_infra::postgres::transitions::steps::ExecutionChange;
use toolbus_infra::redis::guards::{BreakerChange, BreakerVerdict};
use toolbus_infra::redis::results;
use toolbus_infra::{announce, child_calls};
use toolbus_schemas::response::CacheTerms;
use toolbus_schemas::{Outcome, Status, event};

use crate::Worker;
use crate::guards::GuardPermit;
use crate::slot::Slot;

/// How long an event that cannot be rebuilt from the database waits for the broker to come back.
const EVENT_PUBLISH_TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) struct EndedAttempt<'a> {
    pub execution: Execution,
    pub permit: GuardPermit<'a>,
    pub ending: AttemptEnd,
    pub verdict: BreakerVerdict,
    /// Whether the call got as far as a `started` event, and so counts as an attempt.
    pub did_start: bool,
    /// The `started` event, if the run was too short for it to be sent separately.
    pub started_event: Option<Message>,
    pub lease: Option<Lease<'a>>,
}

pub(crate) async fn record_attempt(
    worker: &Arc<Worker>,
    tool: &Definition,
    ended: EndedAttempt<'_>,
    mut slot: Option<Slot>,
) {
    let EndedAttempt {
        execution,
        permit,
        ending,
        verdict,
        did_start,
        started_event,
        lease,
    } = ended;
    let policy = FailurePolicy::from(&tool.manifest);
    let mut step = lifecycle::after_attempt(policy, execution.counters(), ending, fastrand::f64());
    if tool.manifest.calls_tools() {
        step = Box::pin(stop_children(worker, tool, &execution, step)).await;
    }
    let mut change = ExecutionChange {
        never_started: !did_start,
        ..ExecutionChange::for_execution(&execution, step)
    };
    if let NextStep::Judge(outcome) = &mut change.step {
        outcome.cache_terms = cache_terms(worker, &permit).map(Box::new);
    }
    // The next call could be one that waits for this one's guards, and would find them taken.
    if let Some(slot) = slot.as_mut().filter(|_| !permit.guards.can_block()) {
        slot.free_while_recording(change.result_bytes());
    }
    let mut applied = worker.change_writer.submit(vec![change.clone()]).await;
    let applied = applied.pop().flatten();
    drop(lease);
    if let (NextStep::Finish(outcome), Some(_)) = (&change.step, &applied) {
        cache_result(worker, &permit, outcome).await;
    }
    let breaker_change = permit.release(worker, verdict).await;
    drop(slot);

    let announcer = &worker.infra.announcer;
    let mut events = Vec::from_iter(started_event);
    events.extend(breaker_change.map(|change| breaker_event(worker, &execution, change)));
    let mut finished = None;
    match (applied, change.step) {
        (None, _) => note_lost_lease(tool, &execution),
        (Some(applied), NextStep::Finish(outcome)) => {
            announce::record_outcome_metrics(&outcome);
            finished = Some((applied.merge_into(execution), outcome));
        }
        (Some(applied), step) => {
            let execution = applied.merge_into(execution);
            events.extend(announcer.cache_pending_and_build_retry_event(&execution, &step));
        }
    }
    let announced = announcer.announce_finished(&events, finished.as_slice());
    if announced.await.is_err() {
        // The reconciler announces the outcome later, so only the other events are retried here.
        publish_in_background(worker, events);
    }
}

async fn stop_children(
    worker: &Worker,
    tool: &Definition,
    execution: &Execution,
    step: NextStep,
) -> NextStep {
    let infra = &worker.infra;
    let stop = || async {
        let mut step = step.clone();
        child_calls::stop_on_failure(infra, execution, &tool.manifest, &mut step).await?;
        Ok(step)
    };
    let stopped = infra.store.retry_until_available(stop).await;
    stopped.unwrap_or(step)
}

/// Notes that an attempt's write has lost a race. That is expected of a webhook, whose callback
/// often changes the row before the receiver has answered the request.
fn note_lost_lease(tool: &Definition, execution: &Execution) {
    if !tool.manifest.run.awaits_callback() {
        metrics::counter!("toolbus_leases_lost_total").increment(1);
        tracing::warn!(
            invocation_id = execution.invocation_id,
            tenant = execution.tenant_id.as_str(),
            "the lease was lost; dropping this attempt's outcome"
        );
    }
}

pub(crate) fn publish_in_background(worker: &Worker, events: Vec<Message>) {
    let publisher = worker.infra.publisher.clone();
    let interrupt = worker.interrupt.clone();
    worker.tasks.spawn(async move {
        let sending = tokio::time::timeout(
            EVENT_PUBLISH_TIMEOUT,
            publisher.publish_with_retries(&events),
        );
        if !matches!(interrupt.run_until_cancelled(sending).await, Some(Ok(_))) {
            tracing::warn!(
                events = events.len(),
                "gave up on events that the broker did not take"
            );
        }
    });
}

/// Returns `None` if the call's result is not to be cached.
fn cache_terms(worker: &Worker, permit: &GuardPermit<'_>) -> Option<CacheTerms> {
    Some(CacheTerms {
        ttl_seconds: permit.guards.tool.manifest.cache?.ttl_seconds,
        max_tenant_bytes: worker.config.cache_bytes_per_tenant,
        generation: permit.cache_generation()?.to_owned(),
    })
}

async fn cache_result(worker: &Worker, permit: &GuardPermit<'_>, outcome: &Outcome) {
    if let Some(cache_key) = permit.guards.result_cache_key()
        && let Some(terms) = cache_terms(worker, permit)
    {
        let infra = &worker.infra;
        // If this fails, the next call simply runs the tool again.
        let _ = results::put(&infra.redis, &infra.vault, cache_key, outcome, &terms).await;
    }
}

fn breaker_event(worker: &Worker, execution: &Execution, change: BreakerChange) -> Message {
    let (kind, status) = match change {
        BreakerChange::Opened => (event::BREAKER_OPENED, Status::Error),
        BreakerChange::Closed => (event::BREAKER_CLOSED, Status::Success),
    };
    tracing::warn!(
        tenant = execution.tenant_id.as_str(),
        tool = execution.tool_id,
        "{kind}"
    );
    metrics::counter!("toolbus_breaker_changes_total", "change" => kind).increment(1);
    worker
        .infra
        .announcer
        .attempt_event(kind, execution, execution.event_data(status))
}
