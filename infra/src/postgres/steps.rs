//! Writes the state machine's steps. Each takes effect only if the row is still at the revision
//! that the step was decided on.

use chrono::{DateTime, Utc};
use toolbus_core::lifecycle::{self, NextStep, StateChange};
use toolbus_schemas::capability::AgentShare;
use toolbus_schemas::state::{State, Wait};
use toolbus_schemas::{Code, Outcome};
use uuid::Uuid;

use super::execution::seal_outcome;
use super::{Execution, Store, StoreError, column};
use crate::amqp::work::Ticket;
use crate::catalog::Definition;
use crate::crypto::vault::Hash;

/// One step to apply to one execution.
#[derive(Clone, Debug)]
pub struct ExecutionChange {
    pub id: Uuid,
    pub revision: i32,
    pub from: State,
    pub step: NextStep,
    /// The claim that this change ends never started the tool, so it does not count as an attempt.
    pub never_started: bool,
}

impl ExecutionChange {
    pub fn for_execution(execution: &Execution, step: NextStep) -> Self {
        Self {
            id: execution.id,
            revision: execution.revision,
            from: execution.state,
            step,
            never_started: false,
        }
    }

    pub fn for_ticket(ticket: &Ticket, step: NextStep) -> Self {
        Self {
            id: ticket.id,
            revision: ticket.revision,
            from: State::Queued,
            step,
            never_started: false,
        }
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        if let NextStep::Finish(outcome) | NextStep::FallBack(outcome) = &self.step {
            Some(outcome)
        } else {
            None
        }
    }

    fn final_outcome(&self) -> Option<&Outcome> {
        self.outcome()
            .filter(|_| matches!(self.step, NextStep::Finish(_)))
    }

    fn wait(&self) -> Option<(Wait, f64)> {
        match &self.step {
            NextStep::Retry { after, .. } => Some((Wait::Retry, after.as_secs_f64())),
            NextStep::FallBack(_) => Some((Wait::Fallback, 0.0)),
            NextStep::Wait { reason, after, .. } => Some((*reason, after.as_secs_f64())),
            NextStep::Finish(_) | NextStep::Requeue | NextStep::Recover => None,
        }
    }

    /// Returns the timeline's event for a step that ends an attempt but not the call.
    fn timeline_event(&self) -> Option<&'static str> {
        match self.step {
            NextStep::Recover => Some("worker_lost"),
            NextStep::Retry { .. } => Some("retrying"),
            NextStep::FallBack(_) => Some("fell_back"),
            NextStep::Requeue if self.from == State::Running && !self.never_started => {
                Some("handed_back")
            }
            NextStep::Finish(_) | NextStep::Requeue | NextStep::Wait { .. } => None,
        }
    }

    fn error_code(&self) -> Option<Code> {
        if let NextStep::Retry { code, .. } = self.step {
            Some(code)
        } else {
            Some(self.outcome()?.error.as_ref()?.code)
        }
    }
}

/// A row just after a change.
#[derive(Clone, Debug, sqlx::FromRow)]
pub struct AppliedChange {
    id: Uuid,
    revision: i32,
    #[sqlx(try_from = "String")]
    state: State,
    attempts: i32,
    finished_at: Option<DateTime<Utc>>,
}

impl AppliedChange {
    pub fn merge_into(self, execution: Execution) -> Execution {
        let Self {
            revision,
            state,
            attempts,
            finished_at,
            ..
        } = self;
        Execution {
            revision,
            state,
            attempts,
            finished_at,
            ..execution
        }
    }
}

/// Applies the changes, retrying through any outage. Returns for each the resulting row, or `None`
/// if it lost a race. A change that the database refuses does not fail the others.
pub async fn apply(store: &Store, changes: &[ExecutionChange]) -> Vec<Option<AppliedChange>> {
    let mut applied = Vec::new();
    match store.retry_until_available(|| write(store, changes)).await {
        Ok(rows) => applied = rows,
        Err(_) => {
            for change in changes.chunks(1) {
                match store.retry_until_available(|| write(store, change)).await {
                    Ok(rows) => applied.extend(rows),
                    Err(error) => {
                        tracing::error!(execution = %change[0].id, %error, "the record refused a change")
                    }
                }
            }
        }
    }
    let mut applied: std::collections::HashMap<_, _> = applied
        .into_iter()
        .map(|row| ((row.id, row.revision - 1), row))
        .collect();
    changes
        .iter()
        .map(|change| applied.remove(&(change.id, change.revision)))
        .collect()
}

async fn write(
    store: &Store,
    changes: &[ExecutionChange],
) -> Result<Vec<AppliedChange>, StoreError> {
    // A finished row stays due for a moment, in case its writer dies before announcing it.
    const APPLY: &str = "
        WITH applied AS (UPDATE executions e SET state = c.state, revision = e.revision + 1, claim = NULL,
            attempts = e.attempts - c.never_started::int,
            retries = e.retries + (c.event IS NOT DISTINCT FROM 'retrying')::int,
            losses = e.losses + (c.event IS NOT DISTINCT FROM 'worker_lost')::int,
            waits = e.waits + (c.waits_on IS NOT NULL)::int,
            wait = coalesce(c.wait, e.wait), waits_on = c.waits_on,
            wait_until = coalesce(e.wait_until, now() + c.wait_limit * interval '1 s'),
            outcome = c.outcome, status = c.status, error_code = CASE WHEN c.state = 'finished' THEN c.code END,
            idempotency_hash = CASE WHEN NOT c.is_retryable THEN e.idempotency_hash END,
            started_at = CASE WHEN c.state = 'finished' AND NOT c.never_started THEN e.started_at END,
            finished_at = CASE WHEN c.state = 'finished' THEN now() END,
            history = CASE WHEN c.event IS NULL THEN e.history ELSE coalesce(e.history, '[]')
                || CASE WHEN c.never_started THEN '[]'
                    ELSE jsonb_build_object('at', e.started_at, 'event', 'started', 'attempt', e.attempts) END
                || jsonb_build_object('at', now(), 'event', c.event, 'error_code', c.code) END,
            due_at = CASE WHEN c.state = 'finished' THEN now() + interval '5 s' WHEN e.cancel_requested THEN now()
                ELSE least('infinity', now() + c.delay * interval '1 s',
                    CASE WHEN e.attempts = c.never_started::int THEN e.expires_at END,
                    CASE WHEN c.wait_limit IS NOT NULL
                        THEN coalesce(e.wait_until, now() + c.wait_limit * interval '1 s') END) END
        FROM unnest($1::uuid[], $2::int[], $3::text[], $4::bool[], $5::text[], $6::text[], $7::float8[], $8::bytea[],
            $9::float8[], $10::bytea[], $11::text[], $12::text[], $13::bool[])
            AS c(id, revision, state, never_started, event, wait, delay, waits_on,
            wait_limit, outcome, status, code, is_retryable)
        WHERE e.id = ANY($1) AND e.id = c.id AND e.revision = c.revision
        RETURNING e.id, e.revision, e.state, e.attempts, e.finished_at),
        audited AS (INSERT INTO audit_pending (execution_id) SELECT id FROM applied WHERE state = 'finished')
        SELECT * FROM applied";
    let next = |change: &ExecutionChange| {
        lifecycle::transition(change.from, StateChange::Apply(&change.step)).ok()
    };
    let mut changes: Vec<_> = changes
        .iter()
        .filter(|change| next(change).is_some())
        .collect();
    if changes.is_empty() {
        return Ok(Vec::new());
    }
    changes.sort_by_key(|change| change.id);
    let query = sqlx::query_as(APPLY)
        .bind(column(&changes, |change| change.id))
        .bind(column(&changes, |change| change.revision))
        .bind(column(&changes, |change| next(change).map(State::as_str)))
        .bind(column(&changes, |change| change.never_started))
        .bind(column(&changes, ExecutionChange::timeline_event))
        .bind(column(&changes, |change| {
            change.wait().map(|(reason, _)| reason.as_str())
        }))
        .bind(column(&changes, |change| {
            change.wait().map(|(_, seconds)| seconds)
        }))
        .bind(column(&changes, |change| {
            if let NextStep::Wait { wake_key: on, .. } = &change.step {
                on.as_deref()
            } else {
                None
            }
        }))
        .bind(column(&changes, |change| match change.step {
            NextStep::Wait { limit, .. } => limit.map(|limit| limit.as_secs_f64()),
            _ => None,
        }))
        .bind(column(&changes, |change| {
            Some(seal_outcome(&store.vault, change.id, change.outcome()?))
        }))
        .bind(column(&changes, |change| {
            change
                .final_outcome()
                .map(|outcome| outcome.status().as_str())
        }))
        .bind(column(&changes, |change| {
            change.error_code().map(String::from)
        }))
        .bind(column(&changes, |change| {
            change
                .final_outcome()
                .and_then(|outcome| outcome.error.as_ref())
                .is_some_and(|error| error.retryable)
        }));
    store.fetch_all_on(&store.hot_path_pool, query).await
}

/// What admission has decided about a call, in the form that is stored.
pub struct AdmissionTerms {
    pub call: Vec<u8>,
    pub lock_key: Option<Hash>,
    pub cache_key: Option<Hash>,
    pub share: Option<AgentShare>,
    /// What the call must wait for before it can be given to a worker.
    pub wait: Option<Wait>,
}

/// Moves the execution to its fallback tool.
pub async fn move_to_fallback(
    store: &Store,
    execution: &Execution,
    tool: &Definition,
    terms: &AdmissionTerms,
) -> Result<(), StoreError> {
    const HAND_OVER: &str = "
        UPDATE executions SET revision = revision + 1, tool_id = $3, tool_version = $4, tool_ref = $5,
            handed_on_by = handed_on_by || (tool_id || '@' || tool_version),
            pool = $6, call = $7, lock_key = $8, cache_key = $9, share = $10, fallbacks = fallbacks + 1, retries = 0,
            losses = 0, outcome = NULL, fencing_token = NULL, wait_until = NULL,
            state = CASE WHEN $11::text IS NULL THEN 'held' ELSE 'delayed' END, wait = $11,
            due_at = CASE WHEN cancel_requested OR $11 IS NOT NULL THEN now()
                ELSE least('infinity', CASE WHEN attempts = 0 THEN expires_at END) END
        WHERE id = $1 AND revision = $2";
    let query = sqlx::query_as(HAND_OVER)
        .bind(execution.id)
        .bind(execution.revision);
    let query = query
        .bind(&*tool.manifest.tool_id)
        .bind(tool.version.to_string())
        .bind(tool.id)
        .bind(&*tool.manifest.pool);
    let query = query
        .bind(&terms.call)
        .bind(&terms.lock_key)
        .bind(&terms.cache_key);
    store
        .execute(
            query
                .bind(terms.share.as_ref().map(sqlx::types::Json))
                .bind(terms.wait.map(Wait::as_str)),
        )
        .await
}

/// Moves the execution to another version of its tool. One that waits for approval keeps its
/// deadline.
pub async fn move_to_version(
    store: &Store,
    execution: &Execution,
    tool: &Definition,
    terms: &AdmissionTerms,
) -> Result<(), StoreError> {
    const MOVE: &str = "
        UPDATE executions SET revision = revision + 1, tool_version = $3, tool_ref = $4, pool = $5, call = $6,
            lock_key = $7, cache_key = $8, share = $9, fencing_token = NULL,
            state = CASE WHEN $10::text IS NULL THEN 'held' ELSE 'delayed' END, wait = $10,
            wait_until = CASE WHEN wait = 'approval' THEN wait_until END,
            due_at = CASE WHEN wait = 'approval' THEN due_at
                WHEN cancel_requested OR $10 IS NOT NULL THEN now()
                ELSE least('infinity', CASE WHEN attempts = 0 THEN expires_at END) END
        WHERE id = $1 AND revision = $2";
    let query = sqlx::query_as(MOVE)
        .bind(execution.id)
        .bind(execution.revision)
        .bind(tool.version.to_string())
        .bind(tool.id)
        .bind(&*tool.manifest.pool)
        .bind(&terms.call)
        .bind(&terms.lock_key)
        .bind(&terms.cache_key)
        .bind(terms.share.as_ref().map(sqlx::types::Json))
        .bind(terms.wait.map(Wait::as_str));
    store.execute(query).await
}

/// Makes the first `max_calls` calls that wait on `key` ready to be dispatched again.
pub async fn wake_waiters(store: &Store, key: &[u8], most: u32) -> Result<(), StoreError> {
    const WAKE: &str = "
        UPDATE executions SET state = 'held', revision = revision + 1, waits_on = NULL,
            due_at = least('infinity', CASE WHEN attempts = 0 THEN expires_at END)
        WHERE id = ANY(ARRAY(SELECT id FROM executions WHERE waits_on = $1 AND NOT cancel_requested
            ORDER BY rank_at LIMIT $2 FOR UPDATE SKIP LOCKED))";
    store
        .execute(sqlx::query_as(WAKE).bind(key).bind(i64::from(most)))
        .await
}

/// Clears the due time of announced executions, and returns those that others wait for. The commit
/// does not wait for the disk: a lost mark only repeats the announcement.
pub async fn mark_announced(store: &Store, ids: &[Uuid]) -> Result<Vec<Uuid>, StoreError> {
    const MARK: &str = "
        WITH marked AS (UPDATE executions SET due_at = NULL
            WHERE id = ANY($1) AND (SELECT set_config('synchronous_commit', 'off', true)) IS NOT NULL
            RETURNING id, awaited)
        SELECT id FROM marked WHERE awaited";
    Ok(store
        .fetch_all_on(&store.hot_path_pool, sqlx::query_as(MARK).bind(ids))
        .await?
        .into_iter()
        .map(|(id,)| id)
        .collect())
}

/// Which of a finished call's two messages the broker has confirmed.
#[derive(Clone, Copy, Debug, Default, sqlx::FromRow)]
pub struct SentMessages {
    pub is_response_sent: bool,
    pub is_event_sent: bool,
}

/// Records which message was sent. The rows stay due, so that the other message is tried again.
pub async fn mark_partly_announced(
    store: &Store,
    rows: &[(Uuid, SentMessages)],
) -> Result<(), StoreError> {
    const MARK: &str = "
        UPDATE executions e SET is_response_sent = e.is_response_sent OR m.response, is_event_sent = e.is_event_sent OR m.event
        FROM unnest($1::uuid[], $2::bool[], $3::bool[]) AS m(id, response, event) WHERE e.id = ANY($1) AND e.id = m.id";
    let rows: Vec<_> = rows.iter().collect();
    let query = sqlx::query_as(MARK)
        .bind(column(&rows, |(id, _)| *id))
        .bind(column(&rows, |(_, sent)| sent.is_response_sent))
        .bind(column(&rows, |(_, sent)| sent.is_event_sent));
    store.execute(query).await
}
