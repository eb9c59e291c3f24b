//! Records how attempts ended, releases their guards, and publishes their events. A result is kept
//! until the database accepts or refuses it, and nothing is announced that the database has not
//! accepted.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use toolbus_core::lifecycle::{self, AttemptEnd, FailurePolicy, NextStep};
use toolbus_infra::amqp::Message;
use toolbus_infra::announce;
use toolbus_infra::catalog::Definition;
use toolbus_infra::leases::Lease;
use toolbus_infra::postgres::Execution;
use toolbus_infra::postgres::transitions::steps::ExecutionChange;
use toolbus_infra::redis::guards::{BreakerChange, BreakerVerdict};
use toolbus_infra::redis::results::{self, CacheWriteOptions};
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

pub(crate) async fn record_attempts(
    worker: &Arc<Worker>,
    tool: &Definition,
    ended: Vec<EndedAttempt<'_>>,
    slot: Option<Slot>,
) {
    let policy = FailurePolicy::from(&tool.manifest);
    let decide = |ended: &EndedAttempt| {
        let jitter = fastrand::f64();
        let step = lifecycle::after_attempt(
            policy,
            ended.execution.counters(),
            ended.ending.clone(),
            jitter,
        );
        ExecutionChange {
            never_started: !ended.did_start,
            ..ExecutionChange::for_execution(&ended.execution, step)
        }
    };
    let changes: Vec<_> = ended.iter().map(decide).collect();
    let early_releases = join_all(
        ended
            .iter()
            .map(|ended| ended.permit.release_early(worker, ended.verdict)),
    );
    let (applied, released) =
        tokio::join!(worker.change_writer.submit(changes.clone()), early_releases);

    let announcer = &worker.infra.announcer;
    let mut events = Vec::new();
    let mut finished = Vec::new();
    for (((ended, change), applied), released) in
        ended.into_iter().zip(changes).zip(applied).zip(released)
    {
        let EndedAttempt {
            execution,
            permit,
            verdict,
            started_event,
            lease,
            ..
        } = ended;
        drop(lease);
        events.extend(started_event);
        if let (NextStep::Finish(outcome), Some(_)) = (&change.step, &applied) {
            cache_result(worker, &permit, outcome).await;
        }
        let breaker_change = match released {
            Some(change) => change,
            None => permit.release(worker, verdict).await,
        };
        events.extend(breaker_change.map(|change| breaker_event(worker, &execution, change)));
        let Some(applied) = applied else {
            // The write has lost a race. That is expected of a webhook, whose callback often
            // changes the row before the receiver has answered the request.
            if !tool
                .manifest
                .run
                .api()
                .is_some_and(|api| api.await_callback)
            {
                metrics::counter!("toolbus_leases_lost_total").increment(1);
                tracing::warn!(
                    invocation_id = execution.invocation_id,
                    tenant = execution.tenant_id.as_str(),
                    "the lease was lost; dropping this attempt's outcome"
                );
            }
            continue;
        };
        let execution = applied.merge_into(execution);
        if let NextStep::Finish(outcome) = change.step {
            announce::record_outcome_metrics(&outcome);

            finished.push((execution, outcome));
        } else {
            events.extend(announcer.cache_pending_and_build_retry_event(&execution, &change.step));
        }
    }
    drop(slot);
    if announcer
        .announce_finished(&events, &finished)
        .await
        .is_err()
    {
        // The reconciler announces the outcomes later, so only the other events are retried here.
        publish_in_background(worker, events);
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

async fn cache_result(worker: &Worker, permit: &GuardPermit<'_>, outcome: &Outcome) {
    let (Some(cache_key), Some(policy)) = (
        permit.guards.result_cache_key(),
        permit.guards.tool.manifest.cache,
    ) else {
        return;
    };
    let Some(generation) = &permit.cache_generation else {
        return;
    };
    let lifetime = Duration::from_secs_f64(policy.ttl_seconds);
    let options = CacheWriteOptions {
        lifetime,
        max_tenant_bytes: worker.config.cache_bytes_per_tenant,
        generation,
    };
    // If this fails, the next call simply runs the tool again.
    let _ = results::put(
        &worker.infra.redis,
        &worker.infra.vault,
        cache_key,
        outcome,
        options,
    )
    .await;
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
