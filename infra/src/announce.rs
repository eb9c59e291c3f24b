//! Publishes executions' responses and events, and caches their status in Redis.
//!
//! A response and a final event are built from the execution's row alone, so any process that
//! repeats an announcement sends the same messages.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use tokio::sync::Notify;
use toolbus_core::lifecycle::NextStep;
use toolbus_schemas::event::{self, EventData, EventError};
use toolbus_schemas::topology::Topology;
use toolbus_schemas::{Code, Event, Outcome, Response, Status};
use uuid::Uuid;

use crate::amqp::{BusError, Message, Publisher, ReplyTo};
use crate::batch::Batcher;
use crate::health::HealthCheck;
use crate::postgres::announcements::{self, SentMessages};
use crate::postgres::{Execution, Store, replies};
use crate::redis::RedisClient;
use crate::redis::status::{self, StatusEntry};

/// The pause after each background write, which lets the next batch grow. No caller waits for these
/// writes.
const BACKGROUND_WRITE_PAUSE: Duration = Duration::from_millis(50);
/// A final event that a queue refuses is retried for this long, which covers a leader election in
/// the broker. Each retry also reaches the queues that had accepted the event, so one queue that
/// stays full must not cause retries for ever.
const REFUSED_EVENT_RETRY_PERIOD: TimeDelta = TimeDelta::seconds(8);
/// The `events` health check passes again once no event has been refused for this long.
const REFUSAL_REPORT_PERIOD: Duration = Duration::from_secs(60);

/// Tells callers and event subscribers what has happened to executions.
#[derive(Clone)]
pub struct Announcer {
    topology: Topology,
    publisher: Publisher,
    store: Store,
    event_refused: Arc<Notify>,
    announced_writer: Batcher<Uuid, ()>,
    status_writer: Batcher<StatusEntry, ()>,
}

impl Announcer {
    pub(crate) fn new(
        topology: &Topology,
        publisher: Publisher,
        store: Store,
        redis: RedisClient,
    ) -> Self {
        // Both writes may be lost. A lost `announced` mark only repeats an announcement, and a
        // status that Redis lacks is read from PostgreSQL.
        let marked = store.clone();
        let write_announced = move |ids: Vec<Uuid>| {
            let store = marked.clone();
            async move {
                if let Ok(ids_with_duplicates) = announcements::mark_announced(&store, &ids).await {
                    let _ = replies::wake_waiters(&store, &ids_with_duplicates).await;
                }
                tokio::time::sleep(BACKGROUND_WRITE_PAUSE).await;
                Vec::new()
            }
        };
        let write_statuses = move |entries: Vec<StatusEntry>| {
            let redis = redis.clone();
            async move {
                let _ = status::put(&redis, &entries).await;
                tokio::time::sleep(BACKGROUND_WRITE_PAUSE).await;
                Vec::new()
            }
        };
        let marks = Batcher::new(1, |_| 0, write_announced);
        let statuses = Batcher::new(1, |_| 0, write_statuses);
        Self {
            topology: topology.clone(),
            publisher,
            store,
            event_refused: Arc::default(),
            announced_writer: marks,
            status_writer: statuses,
        }
    }

    /// Publishes `preceding_events`, then each finished execution's response and final event, and
    /// marks as announced the executions whose messages the broker confirmed. The others stay due,
    /// and the reconciler announces them.
    pub async fn announce_finished(
        &self,
        preceding_events: &[Message],
        finished: &[(Execution, Outcome)],
    ) -> Result<(), BusError> {
        self.announce_unsent(preceding_events, finished, &[]).await
    }

    /// Like [`Self::announce_finished`], but skips the messages that have been sent already.
    /// `sent[i]` describes `finished[i]`; an execution without an entry has had nothing sent.
    pub async fn announce_unsent(
        &self,
        first: &[Message],
        finished: &[(Execution, Outcome)],
        sent: &[SentMessages],
    ) -> Result<(), BusError> {
        self.status_writer.submit_best_effort(
            finished
                .iter()
                .map(|(execution, outcome)| StatusEntry::new(execution, outcome.status()))
                .collect(),
        );
        let sent_before = |at: usize| sent.get(at).copied().unwrap_or_default();
        let mut messages = first.to_vec();
        for (at, (execution, outcome)) in finished.iter().enumerate() {
            if !sent_before(at).is_response_sent {
                messages.push(self.response_message(
                    &execution.reply_to(),
                    &execution.response(Some(outcome.clone())),
                ));
            }
            if !sent_before(at).is_event_sent {
                messages.push(Message::event(
                    &self.topology,
                    &final_event(execution, outcome),
                ));
            }
        }
        let mut confirms = self
            .publisher
            .publish(&messages)
            .await?
            .into_iter()
            .skip(first.len());
        let mut announced = Vec::new();
        let mut partly_announced = Vec::new();
        for (at, (execution, _)) in finished.iter().enumerate() {
            let is_response_sent =
                sent_before(at).is_response_sent || confirms.next() == Some(true);
            let mut is_event_done = sent_before(at).is_event_sent || confirms.next() == Some(true);
            if !is_event_done {
                metrics::counter!("toolbus_events_refused_total").increment(1);
                self.event_refused.notify_one();
                is_event_done = execution
                    .finished_at
                    .is_some_and(|at| Utc::now() - at > REFUSED_EVENT_RETRY_PERIOD);
            }
            match (is_response_sent, is_event_done) {
                (true, true) => announced.push(execution.id),
                (false, false) => {}
                _ => partly_announced.push((
                    execution.id,
                    SentMessages {
                        is_response_sent,
                        is_event_sent: is_event_done,
                    },
                )),
            }
        }
        self.announced_writer.submit_best_effort(announced);
        if !partly_announced.is_empty() {
            // A lost mark only repeats an announcement.
            let _ = announcements::mark_partly_announced(&self.store, &partly_announced).await;
        }
        Ok(())
    }

    /// Fails `check` for as long as some queue keeps refusing final events.
    pub(crate) async fn run_refusal_monitor(self, check: HealthCheck) -> Infallible {
        loop {
            check.pass();
            self.event_refused.notified().await;
            check.fail(format!(
                "a queue that is bound to `{}` refuses events, as a full one with `reject-publish` does, and misses them",
                self.topology.events_exchange
            ));
            while tokio::time::timeout(REFUSAL_REPORT_PERIOD, self.event_refused.notified())
                .await
                .is_ok()
            {}
        }
    }

    /// Caches the status of a call whose attempt ended without ending the call. Returns the
    /// `retrying` event if another attempt will follow.
    pub fn cache_pending_and_build_retry_event(
        &self,
        execution: &Execution,
        step: &NextStep,
    ) -> Option<Message> {
        self.cache_status(execution, execution.status().unwrap_or(Status::Pending));
        let (after, code) = match step {
            NextStep::Retry { after, code } => (*after, *code),
            NextStep::Recover => (Duration::ZERO, Code::OUTCOME_UNKNOWN),
            NextStep::FallBack(outcome) => (Duration::ZERO, outcome.error.as_ref()?.code),
            NextStep::Finish(_)
            | NextStep::Requeue
            | NextStep::Judge(_)
            | NextStep::Wait { .. }
            | NextStep::Suspend { .. } => return None,
        };
        let error = Some(EventError { code });
        let retry_in_ms = Some(after.as_millis() as u64);
        let data = EventData {
            error,
            retry_in_ms,
            ..execution.event_data(Status::Pending)
        };
        Some(self.attempt_event(event::RETRYING, execution, data))
    }

    /// Keeps an unfinished execution's status in Redis.
    pub fn cache_status(&self, execution: &Execution, status: Status) {
        self.status_writer
            .submit_best_effort(vec![StatusEntry::new(execution, status)]);
    }

    /// Writes the `announced` marks that are still queued, so that a clean exit repeats no
    /// announcement.
    pub async fn flush(&self) {
        self.announced_writer.flush().await;
    }

    pub fn response_message(&self, reply_to: &ReplyTo, response: &Response) -> Message {
        Message::response(&self.topology, reply_to, response)
    }

    /// Builds the event of type `kind` for the execution's current attempt.
    pub fn attempt_event(&self, kind: &str, execution: &Execution, data: EventData) -> Message {
        let id = format!(
            "{}.{}.{}",
            execution.id,
            kind.rsplit('.').next().unwrap_or(kind),
            execution.revision
        );
        let time = execution
            .started_at
            .filter(|_| kind == event::STARTED)
            .unwrap_or_else(Utc::now);
        self.event(kind, id, time, data)
    }

    pub fn approval_event(&self, execution: &Execution) -> Message {
        Message::event(&self.topology, &approval_required_event(execution))
    }

    /// Builds the `number`th progress event of the execution's current attempt.
    pub fn progress_event(&self, execution: &Execution, number: u64, progress: f64) -> Message {
        let data = EventData {
            progress: Some(progress),
            ..execution.event_data(Status::Running)
        };
        self.event(
            event::PROGRESS,
            format!("{}.progress.{}.{number}", execution.id, execution.revision),
            Utc::now(),
            data,
        )
    }

    fn event(&self, kind: &str, id: String, time: DateTime<Utc>, data: EventData) -> Message {
        Message::event(&self.topology, &Event::new(kind, id, time, data))
    }
}

/// Builds the `approval_required` event. Its id includes the number of fallbacks, because each
/// fallback tool may need an approval of its own.
pub fn approval_required_event(execution: &Execution) -> Event {
    let id = format!("{}.approval_required.{}", execution.id, execution.fallbacks);
    let data = execution.event_data(Status::PendingApproval);
    Event::new(event::APPROVAL_REQUIRED, id, execution.created_at, data)
}

/// Builds the `completed` or `failed` event.
pub fn final_event(execution: &Execution, outcome: &Outcome) -> Event {
    let data = EventData {
        duration_ms: Some(outcome.execution_metadata.duration_ms),
        cached: Some(outcome.cached),
        error: outcome
            .error
            .as_ref()
            .map(|error| EventError { code: error.code }),
        ..execution.event_data(outcome.status())
    };
    let kind = if outcome.error.is_none() {
        event::COMPLETED
    } else {
        event::FAILED
    };
    Event::new(
        kind,
        format!("{}.final", execution.id),
        execution.finished_at.unwrap_or(execution.created_at),
        data,
    )
}

/// Counts an outcome in the metrics. Only the process whose write finished the execution calls
/// this.
pub fn record_outcome_metrics(outcome: &Outcome) {
    let cached = if outcome.cached { "true" } else { "false" };
    metrics::counter!("toolbus_calls_total", "status" => outcome.status().as_str(), "cached" => cached).increment(1);
    if let Some(error) = &outcome.error {
        metrics::counter!("toolbus_call_errors_total", "code" => error.code.to_string())
            .increment(1);
    }
    if !outcome.cached
        && outcome
            .error
            .as_ref()
            .is_none_or(|error| !error.code.is_refusal())
    {
        let metadata = &outcome.execution_metadata;
        metrics::histogram!("toolbus_call_seconds").record(Duration::from_millis(
            metadata.queued_ms + metadata.duration_ms,
        ));
    }
}
