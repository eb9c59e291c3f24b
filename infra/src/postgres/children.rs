//! A coordinator's lease on a running workflow, and child calls: those that are made on another
//! call's behalf.

use std::time::Duration;

use chrono::{DateTime, Utc};
use toolbus_schemas::workflow::child_prefix;
use uuid::Uuid;

use super::lanes::ReleasedCall;
use super::{Execution, Store, StoreError};

/// A workflow's state when its lease is taken or renewed.
#[derive(Clone, Debug, sqlx::FromRow)]
pub struct WorkflowLease {
    pub attempts: i32,
    pub started_at: DateTime<Utc>,
    /// No coordinator has held the workflow before.
    pub is_first: bool,
    /// The workflow or its parent has been cancelled, or its parent has finished.
    pub is_cancelled: bool,
    /// The time until the workflow's timeout. A negative value is the time since the timeout or the
    /// cancel.
    pub seconds_left: f64,
}

/// Takes or renews the lease on a workflow. The first time, this starts the workflow and gives it
/// `timeout_seconds`. Returns `None` once another coordinator has taken it.
///
/// The commit does not wait for the disk, since recording the first step does.
pub async fn hold_workflow_lease(
    store: &Store,
    workflow: &Execution,
    lease: Duration,
    timeout_seconds: f64,
) -> Result<Option<WorkflowLease>, StoreError> {
    const HOLD: &str = "
        WITH stop AS (SELECT e.cancel_requested OR coalesce((SELECT p.cancel_requested AND NOT e.is_compensation
                OR p.status IS NOT NULL FROM executions p WHERE p.id = e.parent_id), false) AS is_cancelled
            FROM executions e WHERE e.id = $1)
        UPDATE executions SET due_at = now() + $3 * interval '1 s',
            attempts = attempts + (started_at IS NULL)::int, started_at = coalesce(started_at, now()),
            wait_until = least(coalesce(wait_until, now() + $4 * interval '1 s'), CASE WHEN is_cancelled THEN now() END)
        FROM stop
        WHERE id = $1 AND revision = $2 AND (SELECT set_config('synchronous_commit', 'off', true)) IS NOT NULL
        RETURNING attempts, started_at, started_at = now() AS is_first, is_cancelled,
            extract(epoch FROM wait_until - now())::float8 AS seconds_left";
    let query = sqlx::query_as(HOLD)
        .bind(workflow.id)
        .bind(workflow.revision);
    store
        .fetch_optional(query.bind(lease.as_secs_f64()).bind(timeout_seconds))
        .await
}

/// Returns the half-open range of the invocation ids that begin with `prefix`.
fn prefix_range(prefix: String) -> (String, String) {
    let end = format!("{prefix}~");
    (prefix, end)
}

/// Returns the invocation id and the execution id of each call whose invocation id begins with
/// `prefix`.
pub async fn list(
    store: &Store,
    tenant_id: &str,
    prefix: &str,
) -> Result<Vec<(String, Uuid)>, StoreError> {
    const LIST: &str = "SELECT invocation_id, id FROM executions
        WHERE (tenant_id, invocation_id) >= ($1, $2) AND (tenant_id, invocation_id) < ($1, $3)";
    let (first, end) = prefix_range(prefix.to_owned());
    store
        .fetch_all(sqlx::query_as(LIST).bind(tenant_id).bind(first).bind(end))
        .await
}

/// Requests cancellation of those of `ids` that have not finished. With `spare_started`, it cancels
/// only those that never started.
pub async fn cancel(store: &Store, ids: &[Uuid], spare_started: bool) -> Result<(), StoreError> {
    const CANCEL: &str = "
        UPDATE executions SET cancel_requested = true, due_at = CASE WHEN claim IS NULL THEN now() ELSE due_at END
        WHERE id = ANY(ARRAY(SELECT id FROM executions
            WHERE id = ANY($1) AND status IS NULL AND NOT cancel_requested AND (attempts = 0 OR NOT $2)
            ORDER BY id FOR UPDATE))";
    store
        .execute(sqlx::query_as(CANCEL).bind(ids).bind(spare_started))
        .await
}

/// Returns a child call of `parent` that waits for a worker of one of `pools`.
pub async fn next_waiting(
    store: &Store,
    parent: &Execution,
    pools: &[String],
) -> Result<Option<ReleasedCall>, StoreError> {
    const WAITING: &str = "
        SELECT pool, tenant_id, tool_ref, id, revision, lock_key, cache_key, share, waits, 0 AS bytes,
            wait IS NOT DISTINCT FROM 'rate_limit' AS had_turn
        FROM (SELECT * FROM executions
            WHERE (tenant_id, invocation_id) >= ($1, $2) AND (tenant_id, invocation_id) < ($1, $3) OFFSET 0) e
        WHERE state IN ('held', 'queued') AND parent_id IS NOT NULL AND pool = ANY($4) LIMIT 1";
    let (first, end) = prefix_range(child_prefix(parent.id));
    store
        .fetch_optional(
            sqlx::query_as(WAITING)
                .bind(&parent.tenant_id)
                .bind(first)
                .bind(end)
                .bind(pools),
        )
        .await
}
