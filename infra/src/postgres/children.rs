//! Child calls: those that are made on another call's behalf.

use std::time::Duration;

use toolbus_schemas::TenantId;
use toolbus_schemas::workflow::CHILD_ID_PREFIX;
use uuid::Uuid;

use super::execution::columns;
use super::executions::ExecutionRecord;
use super::lanes::QueuedCall;
use super::{Execution, Store, StoreError};

/// Returns the half-open range of the invocation ids that begin with `prefix`.
fn prefix_range(prefix: String) -> (String, String) {
    let end = format!("{prefix}~");
    (prefix, end)
}

/// A child call, without its parameters and its outcome.
#[derive(Debug, sqlx_macros::FromRow)]
pub struct ListedChild {
    pub id: Uuid,
    pub invocation_id: String,
    pub tool_id: String,
    pub tool_ref: Option<Uuid>,
    pub is_finished: bool,
    pub has_started: bool,
}

/// Returns each call whose invocation id begins with `prefix`.
pub async fn list(
    store: &Store,
    tenant_id: &TenantId,
    prefix: &str,
) -> Result<Vec<ListedChild>, StoreError> {
    const LIST: &str = "
        SELECT id, invocation_id, tool_id, tool_ref, status IS NOT NULL AS is_finished,
            attempts > 0 AS has_started
        FROM executions
        WHERE (tenant_id, invocation_id) >= ($1, $2) AND (tenant_id, invocation_id) < ($1, $3)
            AND NOT is_internal";
    let (first, end) = prefix_range(prefix.to_owned());
    store
        .fetch_all(sqlx::query_as(LIST).bind(tenant_id).bind(first).bind(end))
        .await
}

/// Returns the calls with these invocation ids, stopping after about 16 MiB of outcomes.
pub async fn find(
    store: &Store,
    tenant_id: &TenantId,
    invocation_ids: &[&str],
) -> Result<Vec<ExecutionRecord>, StoreError> {
    const FIND: &str = concat!(
        "SELECT ",
        columns!(),
        ", e.fingerprint, e.outcome
        FROM (
            SELECT found.*, sum(octet_length(outcome)) OVER (ORDER BY place) AS so_far
            FROM unnest($2::text[]) WITH ORDINALITY AS wanted(name, place),
            -- A row comparison can use only the unique index.
            LATERAL (
                SELECT * FROM executions WHERE (tenant_id, invocation_id) >= ($1, wanted.name)
                ORDER BY tenant_id, invocation_id LIMIT 1
            ) found
            WHERE found.tenant_id = $1 AND found.invocation_id = wanted.name
        ) e
        WHERE coalesce(so_far - octet_length(outcome), 0) < 16 * 1024 * 1024"
    );
    let query = sqlx::query_as(FIND).bind(tenant_id).bind(invocation_ids);
    let found: Vec<ExecutionRecord> = store.fetch_all_on(&store.hot_path_pool, query).await?;
    Ok(found.into_iter().map(|row| row.decrypted(store)).collect())
}

/// The start of a query that has the table `family`: the unfinished call `$1`, and the unfinished
/// calls that were made on its behalf at any depth. `$2` is [`CHILD_ID_PREFIX`].
macro_rules! with_family {
    () => {
        "WITH RECURSIVE family AS (
            SELECT * FROM executions WHERE id = $1 AND status IS NULL
            UNION ALL
            SELECT child.* FROM family parent
            CROSS JOIN concat($2, replace(parent.id::text, '-', ''), '.') prefix
            -- A child is found by the prefix of its id, since `parent_id` has no index.
            CROSS JOIN LATERAL (
                SELECT * FROM (SELECT * FROM executions
                    WHERE (tenant_id, invocation_id) >= (parent.tenant_id, prefix)
                        AND (tenant_id, invocation_id) < (parent.tenant_id, prefix || '~')
                    OFFSET 0) e
                WHERE status IS NULL
            ) child
        ) "
    };
}

/// Returns the invocation id of a call that waits for approval: this one, or one that was made on
/// its behalf at any depth.
pub async fn find_unapproved(store: &Store, id: Uuid) -> Result<Option<String>, StoreError> {
    const FIND: &str = concat!(
        with_family!(),
        "SELECT invocation_id FROM family
        WHERE state = 'delayed' AND wait = 'approval' AND purpose IS DISTINCT FROM 'hook' LIMIT 1"
    );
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

/// Returns a call that waits for a worker of one of `pools`, and that was made on behalf of `parent`
/// at any depth.
pub async fn next_waiting(
    store: &Store,
    parent: &Execution,
    pools: &[String],
) -> Result<Option<QueuedCall>, StoreError> {
    const WAITING: &str = concat!(
        with_family!(),
        "SELECT pool, tenant_id, tool_ref, id, revision, lock_key, cache_key, share, waits,
            0 AS bytes, wait IS NOT DISTINCT FROM 'rate_limit' AS has_waited_for_rate_limit
        FROM family
        WHERE state IN ('held', 'queued') AND id <> $1 AND parent_id IS NOT NULL
            AND pool = ANY($3)
        LIMIT 1"
    );
    let query = sqlx::query_as(WAITING).bind(parent.id);
    store
        .fetch_optional(query.bind(CHILD_ID_PREFIX).bind(pools))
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
