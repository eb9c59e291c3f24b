//! Records admitted calls in batches, then dispatches or announces them. A request is acknowledged
//! only after that.

pub(crate) mod duplicates;
mod recorder;

use std::collections::{HashMap, HashSet};

use futures::StreamExt;
use toolbus_infra::amqp::work::Ticket;
use toolbus_infra::announce;
use toolbus_infra::postgres::Execution;
use toolbus_infra::postgres::insert::{self, Inserted, NewExecution};
use toolbus_infra::postgres::lanes::{LaneId, ReleasedCall};
use toolbus_infra::telemetry::traces::{self, KeyValue, Span, TraceParent};
use toolbus_schemas::state::{State, Wait};
use toolbus_schemas::{CallError, Response};
use uuid::Uuid;

use self::duplicates::Resolution;
use crate::admission::{self, Admitted, project_quota};
use crate::{Coordinator, approvals};

pub(crate) use self::recorder::Recorder;

const CONFLICT_CONCURRENCY: usize = 4;

pub(crate) enum Recorded {
    /// The outcome of this execution will go to the sender's reply address.
    Pending(Uuid),
    /// The call ended at admission, and its response has been announced or will be.
    Announced(Box<Response>),
    /// The receiver of the request must send this answer itself: a stored outcome, or a refusal
    /// that is not recorded.
    Answer(Box<Response>),
}

/// Records the batch. It retries through any outage of PostgreSQL with the same rows, so that a
/// write whose reply was lost is found again.
pub(crate) async fn record(coordinator: &Coordinator, mut batch: Vec<Admitted>) -> Vec<Recorded> {
    if batch.is_empty() {
        return Vec::new();
    }
    let store = &coordinator.infra.store;
    let _rooms: Vec<_> = batch
        .iter_mut()
        .map(|admitted| admitted.reservation.take())
        .collect();
    project_quota::enforce(store, &mut batch).await;
    let metered: Vec<_> = batch
        .iter_mut()
        .map(|admitted| admitted.metered_project.take())
        .collect();
    admission::answer_from_cache(coordinator, &mut batch).await;
    coordinator.outstanding.enforce(store, &mut batch).await;
    let rows = choose_initial_states(coordinator, batch);
    let mut inserted = insert_all(coordinator, &rows).await;
    let settling: Vec<_> = rows
        .into_iter()
        .map(|row| duplicates::resolve(coordinator, inserted.remove(&row.execution.id), row))
        .collect();
    let settled: Vec<_> = futures::stream::iter(settling)
        .buffered(CONFLICT_CONCURRENCY)
        .collect()
        .await;

    let mut queued = Vec::new();
    let mut finished = Vec::new();
    let mut recorded = Vec::new();
    let mut undecided = Vec::new();
    let mut copies = Vec::new();
    for (settled, metered) in settled.into_iter().zip(metered) {
        copies.extend(
            metered.filter(|_| !matches!(&settled, Resolution::New(row, _) if row.call.is_some())),
        );
        recorded.push(match settled {
            Resolution::Answer(response) => Recorded::Answer(response),
            Resolution::Joined { id, resend } => {
                queued.extend(resend);
                Recorded::Pending(id)
            }
            Resolution::New(
                row,
                Inserted {
                    id,
                    state,
                    created_at,
                },
            ) => {
                queued.extend(
                    (state == State::Queued)
                        .then(|| work_for(&row, &row.execution))
                        .flatten(),
                );
                if state == State::Delayed && row.execution.waiting_for() == Some(Wait::Steps) {
                    coordinator.workflows.try_enqueue(Execution {
                        created_at,
                        ..row.execution.clone()
                    });
                } else if state == State::Delayed || state != row.execution.state {
                    coordinator.reconciler_poll.wake();
                }
                if state == State::Delayed && row.execution.waiting_for() == Some(Wait::Approval) {
                    undecided.push(Execution {
                        created_at,
                        ..row.execution.clone()
                    });
                }
                match row.outcome.filter(|_| state == State::Finished) {
                    None => Recorded::Pending(id),
                    Some(outcome) => {
                        let execution = Execution {
                            created_at,
                            finished_at: Some(created_at),
                            ..row.execution
                        };
                        let response = execution.response(Some(outcome.clone()));
                        announce::record_outcome_metrics(&outcome);
                        finished.push((execution, outcome));
                        Recorded::Announced(response.into())
                    }
                }
            }
        });
    }
    coordinator.dispatcher.poll_interval.wake();
    // Whatever the broker does not take stays due in PostgreSQL.
    let _ = tokio::join!(
        coordinator.dispatcher.send(queued),
        coordinator
            .infra
            .announcer
            .announce_finished(&[], &finished)
    );
    approvals::request_approvals(coordinator, &undecided).await;
    project_quota::refund(store, copies).await;
    recorded
}

/// Decides which calls are queued at once, and which are held.
fn choose_initial_states(coordinator: &Coordinator, batch: Vec<Admitted>) -> Vec<NewExecution> {
    let mut hashes = HashSet::new();
    let place = |Admitted { mut row, .. }| {
        if row.execution.state == State::Held && coordinator.dispatcher.has_room(&lane(&row)) {
            row.execution.state = State::Queued;
        }
        // Identical first deliveries are separate calls, and one of them is enough for a redelivery
        // to find.
        row.delivery_hash
            .take_if(|hash| !row.is_redelivered && !hashes.insert(hash.clone()));
        row
    };
    batch.into_iter().map(place).collect()
}

/// Inserts the rows and returns those that went in. Conflicting rows are left out. So is the whole
/// batch if one row is bad, and each is then tried alone.
async fn insert_all(coordinator: &Coordinator, rows: &[NewExecution]) -> HashMap<Uuid, Inserted> {
    let store = &coordinator.infra.store;
    let rows = rows.iter().collect::<Vec<_>>();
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
fn work_for(row: &NewExecution, execution: &Execution) -> Option<ReleasedCall> {
    let Execution { id, revision, .. } = *execution;
    let lock_key = execution.lock_key.clone();
    let cache_key = execution.cache_key.clone();
    Some(ReleasedCall {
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
            had_turn: false,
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
pub(crate) fn trace_admission(span: &mut Span, admitted: &Result<Admitted, CallError>) {
    let row = match admitted {
        Ok(Admitted { row, .. }) => row,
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
    code.into_iter().for_each(|code| span.set_error(code));
    let invocation_id = &execution.invocation_id;
    let tenant = &execution.tenant_id;
    tracing::debug!(
        invocation_id,
        trace_id = span.context.map(TraceParent::trace_id),
        tenant,
        code = code.map(String::from),
        "a call came"
    );
}

/// Builds and counts a refusal that is not recorded, and so is not the outcome of the id that it
/// names.
pub(crate) fn unrecorded(invocation_id: Option<String>, error: CallError) -> Response {
    metrics::counter!("toolbus_requests_refused_total", "code" => error.code.to_string())
        .increment(1);
    Response::unrecorded(invocation_id, error)
}
