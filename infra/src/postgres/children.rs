//! Child calls: those that are made on another call's behalf.

use std::time::Duration;

use toolbus_schemas::TenantId;
use toolbus_schemas::workflow::{CHILD_ID_PREFIX, child_prefix};
use uuid::Uuid;

use super::lanes::QueuedCall;
use super::{Execution, Store, StoreError};

/// Returns the half-open range of the invocation ids that begin with `prefix`.
fn prefix_range(prefix: String) -> (String, String) {
    let end = format!("{prefix}~");
    (prefix, end)
}

/// Returns the invocation id and the execution id of each call whose invocation id begins with
/// `prefix`.
pub async fn list(
    store: &Store,
    tenant_id: &TenantId,
    prefix: &str,
) -> Result<Vec<(String, Uuid)>, StoreError> {
    const LIST: &str = "SELECT invocation_id, id FROM executions
        WHERE (tenant_id, invocation_id) >= ($1, $2) AND (tenant_id, invocation_id) < ($1, $3)
            AND NOT is_internal";
    let (first, end) = prefix_range(prefix.to_owned());
    store
        .fetch_all(sqlx::query_as(LIST).bind(tenant_id).bind(first).bind(end))
        .await
}

/// Returns the invocation id of a call that waits for approval: this one, or one that was made on
/// its behalf at any depth.
pub async fn find_unapproved(store: &Store, id: Uuid) -> Result<Option<String>, StoreError> {
    const FIND: &str = "
        WITH RECURSIVE family AS (
            SELECT id, tenant_id, invocation_id, state, wait FROM executions
            WHERE id = $1 AND status IS NULL
            UNION ALL
            SELECT child.* FROM family parent
            CROSS JOIN concat($2, replace(parent.id::text, '-', ''), '.') prefix
            -- A child is found by the prefix of its id, since `parent_id` has no index.
            CROSS JOIN LATERAL (
                SELECT id, tenant_id, invocation_id, state, wait FROM (SELECT * FROM executions
                    WHERE (tenant_id, invocation_id) >= (parent.tenant_id, prefix)
                        AND (tenant_id, invocation_id) < (parent.tenant_id, prefix || '~')
                    OFFSET 0) e
                WHERE status IS NULL
            ) child
        )
        SELECT invocation_id FROM family WHERE state = 'delayed' AND wait = 'approval' LIMIT 1";
    let query = sqlx::query_as(FIND).bind(id).bind(CHILD_ID_PREFIX);
    Ok(store.fetch_optional(query).await?.map(|(id,)| id))
}

/// Requests cancellation of those of `ids` that have not finished. With `spare_started`, it cancels
/// only those that never started.
pub async fn cancel(store: &Store, ids: &[Uuid], spare_started: bool) -> Result<(), StoreError> {
    const CANCEL: &str = "
        UPDATE executions SET cancel_requested = true,
            due_at = CASE WHEN claim IS NULL THEN now() ELSE due_at END
        WHERE id = ANY(ARRAY(SELECT id FROM executions
            WHERE id = ANY($1) AND status IS NULL AND NOT cancel_requested
                AND (attempts = 0 OR NOT $2)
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
) -> Result<Option<QueuedCall>, StoreError> {
    const WAITING: &str = "
        SELECT pool, tenant_id, tool_ref, id, revision, lock_key, cache_key, share, waits,
            0 AS bytes, wait IS NOT DISTINCT FROM 'rate_limit' AS has_waited_for_rate_limit
        FROM (SELECT * FROM executions
            WHERE (tenant_id, invocation_id) >= ($1, $2)
                AND (tenant_id, invocation_id) < ($1, $3) OFFSET 0) e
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

/// Records that a parent has begun to stop its children, unless that is recorded already, and
/// returns how long ago it began. A coordinator that takes the parent over thus keeps the same
/// deadline for its compensations.
pub async fn record_stopping(store: &Store, parent: &Execution) -> Result<Duration, StoreError> {
    const RECORD: &str = "
        UPDATE executions SET wait_until = least(wait_until, now())
        WHERE id = $1 AND revision = $2
        RETURNING date_part('epoch', now() - wait_until)";
    let query = sqlx::query_as(RECORD).bind(parent.id).bind(parent.revision);
    let seconds = store
        .fetch_optional::<(f64,)>(query)
        .await?
        .map_or(0.0, |(seconds,)| seconds);
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}
