//! Records admission's decisions in batches, then dispatches or announces them. A request is
//! acknowledged only after that.

pub(crate) mod duplicates;
mod recorder;

use std::collections::{HashMap, HashSet};

use futures::StreamExt;
use toolbus_infra::amqp::work::Ticket;
use toolbus_infra::announce;
use toolbus_infra::postgres::Execution;
use toolbus_infra::postgres::lanes::{LaneId, QueuedCall};
use toolbus_infra::postgres::transitions::insert::{self, Inserted, NewExecution};
use toolbus_infra::telemetry::traces::{self, KeyValue, Span, TraceParent};
use toolbus_schemas::state::{State, Wait};
use toolbus_schemas::{CallError, Outcome, Response};
use uuid::Uuid;

use self::duplicates::Resolution;
use crate::admission::{self, Decision, PendingRow};
use crate::{Coordinator, approvals};

pub(crate) use self::recorder::Recorder;

const DUPLICATE_LOOKUP_CONCURRENCY: usize = 4;

pub(crate) enum Recorded {
    /// The outcome of this execution will go to the sender's reply address.
    Pending(Uuid),
    /// The call ended at admission, and its response has been announced or will be.
    Finished(Box<Response>),
    /// The receiver of the request must send this answer itself: a stored outcome, or a refusal
    /// that is not recorded.
    MustReply(Box<Response>),
}

/// Records the batch, and returns one answer for each decision. It retries through any outage of
/// PostgreSQL with the same rows, so that a write whose reply was lost is found again.
pub(crate) async fn record(coordinator: &Coordinator, batch: Vec<Decision>) -> Vec<Recorded> {
    if batch.is_empty() {
        return Vec::new();
    }
    let mut rows = Vec::new();
    let mut charged_projects = Vec::new();
    let mut reservations = Vec::new();
    for pending in admission::apply_shared_limits(coordinator, batch).await {
        let PendingRow {
            row,
            charged_project,
            reservation,
        } = pending;
        rows.push(row);
        charged_projects.push(charged_project);
        reservations.push(reservation);
    }
    choose_initial_states(coordinator, &mut rows);
    let mut inserted = insert_all(coordinator, &rows).await;
    let resolutions: Vec<_> = futures::stream::iter(rows)
        .map(|row| duplicates::resolve(coordinator, inserted.remove(&row.execution.id), row))
        .buffered(DUPLICATE_LOOKUP_CONCURRENCY)
        .collect()
        .await;

    let mut follow_up = FollowUp::default();
    let mut to_refund = Vec::new();
    let mut answers = Vec::new();
    for (resolution, charged_project) in resolutions.into_iter().zip(charged_projects) {
        let is_new_call = matches!(&resolution, Resolution::New(row, _) if row.call.is_some());
        if !is_new_call {
            to_refund.extend(charged_project);
        }
        answers.push(match resolution {
            Resolution::New(row, inserted) => follow_up.add(coordinator, *row, inserted),
            Resolution::Answer(response) => Recorded::MustReply(response),
            Resolution::Joined {
                id,
                resend: redispatch,
            } => {
                follow_up.to_dispatch.extend(redispatch);
                Recorded::Pending(id)
            }
        });
    }
    follow_up.publish(coordinator).await;
    admission::refund_quota(&coordinator.infra.store, to_refund).await;
    answers
}

/// What is to be published for a batch once its rows are committed.
#[derive(Default)]
struct FollowUp {
    to_dispatch: Vec<QueuedCall>,
    to_announce: Vec<(Execution, Outcome)>,
    needing_approval: Vec<Execution>,
}

impl FollowUp {
    fn add(
        &mut self,
        coordinator: &Coordinator,
        row: NewExecution,
        inserted: Inserted,
    ) -> Recorded {
        let Inserted {
            id,
            state,
            created_at,
        } = inserted;
        if state == State::Queued {
            self.to_dispatch
                .extend(queued_call_for(&row, &row.execution));
        }
        let mut execution = Execution {
            created_at,
            ..row.execution
        };
        match (state, execution.waiting_for(), row.outcome) {
            (State::Finished, _, Some(outcome)) => {
                execution.finished_at = Some(created_at);
                let response = execution.response(Some(outcome.clone()));
                announce::record_outcome_metrics(&outcome);
                self.to_announce.push((execution, outcome));
                return Recorded::Finished(response.into());
            }
            (State::Delayed, Some(Wait::Coordinator | Wait::BeforeHooks), _) => {
                coordinator.executors.submit(execution)
            }
            (State::Delayed, wait, _) => {
                coordinator.reconciler_poll.wake();
                if wait == Some(Wait::Approval) {
                    self.needing_approval.push(execution);
                }
            }
            // A cancel came first, so the reconciler ends the call.
            _ if state != execution.state => coordinator.reconciler_poll.wake(),
            _ => {}
        }
        Recorded::Pending(id)
    }

    async fn publish(self, coordinator: &Coordinator) {
        coordinator.dispatcher.release_poll.wake();
        let announcer = &coordinator.infra.announcer;
        // Whatever the broker does not take stays due in PostgreSQL.
        let _ = tokio::join!(
            coordinator.dispatcher.send(self.to_dispatch),
            announcer.announce_finished(&[], &self.to_announce)
        );
        approvals::request_approvals(coordinator, &self.needing_approval).await;
    }
}

/// A call that needs only a worker leaves admission as held. This queues those whose lane has room,
/// and the scheduler releases the others later.
fn choose_initial_states(coordinator: &Coordinator, rows: &mut [Box<NewExecution>]) {
    let mut delivery_hashes = HashSet::new();
    for row in rows {
        let has_place = row.takes_parents_place && coordinator.infra.publisher.is_ready();
        if row.execution.state == State::Held
            && (has_place || coordinator.dispatcher.try_enter_window(&lane(row)))
        {
            row.execution.state = State::Queued;
        }
        // Two identical requests without an id are separate calls, but their hash is unique in the
        // table. Only the first keeps it, and a later redelivery is matched with that one.
        if !row.is_redelivered {
            row.delivery_hash
                .take_if(|hash| !delivery_hashes.insert(hash.clone()));
        }
    }
}

/// Inserts the rows and returns those that went in. A row that conflicts with an existing one is
/// left out, and so is the whole batch if the database refuses one row. `duplicates::resolve` then
/// deals with each row that is left out.
async fn insert_all(
    coordinator: &Coordinator,
    rows: &[Box<NewExecution>],
) -> HashMap<Uuid, Inserted> {
    let store = &coordinator.infra.store;
    let rows = rows.iter().map(Box::as_ref).collect::<Vec<_>>();
    let inserted = store
        .retry_until_available(|| {
            insert::insert_all(store, &rows, coordinator.dispatcher.claim_timeout)
        })
        .await;
    inserted
        .unwrap_or_default()
        .into_iter()
        .map(|row| (row.id, row))
        .collect()
}

fn lane(row: &NewExecution) -> LaneId {
    LaneId {
        pool: row.pool.clone(),
        tenant_id: row.execution.tenant_id.clone(),
    }
}

/// Builds the work item for `execution`, which `row` created or duplicates.
fn queued_call_for(row: &NewExecution, execution: &Execution) -> Option<QueuedCall> {
    let Execution { id, revision, .. } = *execution;
    let lock_key = execution.lock_key.clone();
    let cache_key = execution.cache_key.clone();
    Some(QueuedCall {
        lane: lane(row),
        tool_ref: execution
            .tool_ref
            .filter(|_| execution.tool_ref == row.execution.tool_ref)?,
        ticket: Ticket {
            id,
            revision,
            lock_key,
            cache_key,
            share: execution.share.clone(),
            waits: 0,
            has_waited_for_rate_limit: false,
        },
        bytes: row_bytes(row) as i32,
    })
}

fn row_bytes(row: &NewExecution) -> usize {
    [&row.call, &row.execution.metadata]
        .into_iter()
        .flatten()
        .map(Vec::len)
        .sum()
}

/// Records the result of admission in the request's span and in the log.
pub(crate) fn trace_admission(span: &mut Span, decided: &Result<Decision, CallError>) {
    let row = match decided {
        Ok(decision) => admission::row_of(decision),
        Err(error) => return span.set_error(error.code),
    };
    let execution = &row.execution;
    let code = row
        .outcome
        .as_ref()
        .and_then(|outcome| Some(outcome.error.as_ref()?.code));
    span.set_attribute(|| {
        KeyValue::new(
            "gen_ai.tool.call.id",
            traces::masked(&execution.invocation_id),
        )
    });
    if let Some(code) = code {
        span.set_error(code);
    }
    let invocation_id = &execution.invocation_id;
    let tenant = execution.tenant_id.as_str();
    tracing::debug!(
        invocation_id,
        trace_id = span.context.map(TraceParent::trace_id),
        tenant,
        code = code.map(String::from),
        "admission has decided"
    );
}

/// Builds and counts a refusal that is not recorded. Its invocation id stays free for another
/// request.
pub(crate) fn unrecorded_refusal(invocation_id: Option<String>, error: CallError) -> Response {
    metrics::counter!("toolbus_requests_refused_total", "code" => error.code.to_string())
        .increment(1);
    Response::unrecorded(invocation_id, error)
}
