//! Writes the state machine's steps. Each takes effect only if the row is still at the revision
//! that the step was decided on.

use chrono::{DateTime, Utc};
use toolbus_core::lifecycle::{self, NextStep, StateChange};
use toolbus_schemas::state::{State, Wait};
use toolbus_schemas::{Code, Outcome};
use uuid::Uuid;

use crate::amqp::work::Ticket;
use crate::postgres::execution::seal_outcome;
use crate::postgres::{Execution, Store, StoreError, column};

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
    /// Every success is written through this, so none can go around the call's hooks. What follows
    /// the write must go by the change's `step`, which may differ from the one given.
    pub fn for_execution(execution: &Execution, step: NextStep) -> Self {
        let step = if execution.awaits_hooks {
            step.with_after_hooks()
        } else {
            step
        };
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
        if let NextStep::Finish(outcome) | NextStep::FallBack(outcome) | NextStep::Judge(outcome) =
            &self.step
        {
            Some(outcome)
        } else {
            None
        }
    }

    pub fn result_bytes(&self) -> usize {
        self.outcome()
            .and_then(|outcome| outcome.result.as_ref())
            .map_or(0, |result| result.as_str().len())
    }

    fn final_outcome(&self) -> Option<&Outcome> {
        self.outcome()
            .filter(|_| matches!(self.step, NextStep::Finish(_)))
    }

    fn wait(&self) -> Option<(Wait, f64)> {
        match &self.step {
            NextStep::Retry { after, .. } => Some((Wait::Retry, after.as_secs_f64())),
            NextStep::FallBack(_) => Some((Wait::Fallback, 0.0)),
            NextStep::Judge(_) => Some((Wait::AfterHooks, 0.0)),
            NextStep::Suspend { after } => Some((Wait::Coordinator, after.as_secs_f64())),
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
            NextStep::Finish(_)
            | NextStep::Requeue
            | NextStep::Judge(_)
            | NextStep::Wait { .. }
            | NextStep::Suspend { .. } => None,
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
#[derive(Clone, Debug, sqlx_macros::FromRow)]
pub struct AppliedChange {
    id: Uuid,
    revision: i32,
    state: State,
    attempts: i32,
    wait: Option<String>,
    finished_at: Option<DateTime<Utc>>,
}

impl AppliedChange {
    pub fn merge_into(self, execution: Execution) -> Execution {
        let Self {
            revision,
            state,
            attempts,
            wait,
            finished_at,
            ..
        } = self;
        Execution {
            revision,
            state,
            attempts,
            wait,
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
                        let execution = change[0].id;
                        tracing::error!(%execution, %error, "the database refused a change");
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
    const APPLY: &str = "
        WITH applied AS (
            UPDATE executions e
            SET state = c.state, revision = e.revision + 1, claim = NULL, written_by = DEFAULT,
                attempts = e.attempts - c.never_started::int,
                retries = e.retries + (c.event IS NOT DISTINCT FROM 'retrying')::int,
                losses = e.losses + (c.event IS NOT DISTINCT FROM 'worker_lost')::int,
                waits = e.waits + (c.waits_on IS NOT NULL)::int,
                wait = coalesce(c.wait, e.wait),
                waits_on = c.waits_on,
                wait_until = coalesce(e.wait_until, now() + c.wait_limit * interval '1 s'),
                outcome = c.outcome,
                status = c.status,
                error_code = CASE WHEN c.state = 'finished' THEN c.code END,
                -- A retryable failure frees its idempotency key for the next try.
                idempotency_hash = CASE WHEN NOT c.is_retryable THEN e.idempotency_hash END,
                -- Only the last attempt and a suspended one keep their start.
                started_at = CASE
                    WHEN (c.state = 'finished' OR c.wait = 'after_hooks') AND NOT c.never_started
                        THEN e.started_at
                    WHEN c.is_suspension THEN e.started_at
                END,
                first_started_at = CASE WHEN c.state <> 'finished' THEN coalesce(
                    e.first_started_at, CASE WHEN NOT c.never_started THEN e.started_at END) END,
                finished_at = CASE WHEN c.state = 'finished' THEN now() END,
                history = CASE WHEN c.event IS NULL THEN e.history ELSE
                    coalesce(e.history, '[]')
                    || CASE WHEN c.never_started THEN '[]' ELSE jsonb_build_object(
                        'at', e.started_at, 'event', 'started', 'attempt', e.attempts) END
                    || jsonb_build_object('at', now(), 'event', c.event, 'error_code', c.code)
                END,
                due_at = CASE
                    -- A finished row stays due, in case its writer dies before announcing it.
                    WHEN c.state = 'finished' THEN now() + interval '5 s'
                    WHEN e.cancel_requested AND NOT c.is_suspension THEN now()
                    ELSE least(
                        'infinity',
                        now() + c.delay * interval '1 s',
                        CASE WHEN e.attempts = c.never_started::int THEN e.expires_at END,
                        CASE WHEN c.wait_limit IS NOT NULL
                            THEN coalesce(e.wait_until, now() + c.wait_limit * interval '1 s') END)
                END
            FROM unnest($1::uuid[], $2::int[], $3::text[], $4::bool[], $5::text[], $6::text[],
                    $7::float8[], $8::bytea[], $9::float8[], $10::bytea[], $11::text[], $12::text[],
                    $13::bool[], $14::bool[])
                AS c(id, revision, state, never_started, event, wait,
                    delay, waits_on, wait_limit, outcome, status, code,
                    is_retryable, is_suspension)
            WHERE e.id = ANY($1) AND e.id = c.id AND e.revision = c.revision
            RETURNING e.id, e.revision, e.state, e.attempts, e.wait, e.finished_at, e.is_internal
        ),
        audited AS (
            INSERT INTO audit_pending (execution_id)
            SELECT id FROM applied WHERE state = 'finished' AND NOT is_internal
        )
        SELECT * FROM applied";
    let next = |change: &ExecutionChange| {
        lifecycle::transition(change.from, StateChange::Apply(&change.step))
    };
    let is_legal = |change: &&ExecutionChange| {
        // The row stays due, so the reconciler still brings the call to an end.
        next(change)
            .inspect_err(|error| tracing::error!(execution = %change.id, %error, "illegal step"))
            .is_ok()
    };
    let mut changes: Vec<_> = changes.iter().filter(is_legal).collect();
    if changes.is_empty() {
        return Ok(Vec::new());
    }
    changes.sort_by_key(|change| change.id);
    let query = sqlx::query_as(APPLY)
        .bind(column(&changes, |change| change.id))
        .bind(column(&changes, |change| change.revision))
        .bind(column(&changes, |change| {
            next(change).ok().map(State::as_str)
        }))
        .bind(column(&changes, |change| change.never_started))
        .bind(column(&changes, ExecutionChange::timeline_event))
        .bind(column(&changes, |change| {
            change.wait().map(|(reason, _)| reason.as_str())
        }))
        .bind(column(&changes, |change| {
            change.wait().map(|(_, seconds)| seconds)
        }))
        .bind(column(&changes, |change| {
            if let NextStep::Wait { wake_key, .. } = &change.step {
                wake_key.as_deref()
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
        }))
        .bind(column(&changes, |change| {
            matches!(change.step, NextStep::Suspend { .. })
        }));
    store.fetch_all_on(&store.hot_path_pool, query).await
}
