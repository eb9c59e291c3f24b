//! Moves waiting calls towards a worker: from `delayed` to `held`, and from `held` to `queued`.

use std::time::Duration;

use crate::postgres::lanes::{LaneId, LaneSurvey, QueuedCall};
use crate::postgres::{Store, StoreError, column};

#[derive(sqlx_macros::FromRow)]
pub struct ReleasedCall {
    #[sqlx(flatten)]
    pub call: QueuedCall,
    /// The lane had room for more calls than it held, so it holds none now.
    pub has_drained_lane: bool,
}

/// Queues each lane's first held calls, until the lane has as many active calls as its window. The
/// statement counts the active calls itself, so that several coordinators do not each fill the
/// window.
pub async fn release(
    store: &Store,
    survey: &LaneSurvey,
    windows: &[(LaneId, u32)],
    dispatch_timeout: Duration,
) -> Result<Vec<ReleasedCall>, StoreError> {
    const RELEASE: &str = "
        WITH lanes AS (
            SELECT pool, tenant_id, sum(room) AS room, min(first_rank) AS first_rank
            FROM (
                SELECT * FROM unnest($1::text[], $2::text[], $3::bigint[], $5::timestamptz[])
                    AS l(pool, tenant_id, room, first_rank)
                UNION ALL
                SELECT pool, tenant_id, -1, NULL FROM executions
                WHERE state IN ('queued', 'running') AND written_by >= $6
                    AND (claim IS NULL OR wait IS NULL)
            ) windows_and_calls
            GROUP BY pool, tenant_id
            HAVING sum(room) > 0
        ),
        picked AS (
            SELECT first.id,
                count(*) OVER (PARTITION BY l.pool, l.tenant_id) < l.room AS has_drained_lane
            FROM lanes l,
            LATERAL (
                SELECT id FROM executions
                WHERE state = 'held' AND pool = l.pool AND tenant_id = l.tenant_id
                    AND rank_at >= l.first_rank
                    AND NOT cancel_requested
                    AND (attempts > 0 OR expires_at IS NULL OR expires_at > now())
                ORDER BY rank_at, id
                LIMIT l.room
                FOR UPDATE SKIP LOCKED
            ) first
        ),
        released AS (
            UPDATE executions
            SET state = 'queued', revision = revision + 1, written_by = DEFAULT,
                due_at = least(
                    now() + $4 * interval '1 s', CASE WHEN attempts = 0 THEN expires_at END)
            WHERE id = ANY(ARRAY(SELECT id FROM picked))
            RETURNING pool, tenant_id, tool_ref, id, revision, lock_key, cache_key, share, waits,
                rank_at, wait IS NOT DISTINCT FROM 'rate_limit' AS has_waited_for_rate_limit,
                coalesce(octet_length(call), 0) + coalesce(octet_length(metadata), 0) AS bytes
        )
        SELECT *, id IN (SELECT id FROM picked WHERE has_drained_lane) AS has_drained_lane
        FROM released
        ORDER BY rank_at, id";
    let windows: Vec<_> = windows.iter().collect();
    let query = sqlx::query_as(RELEASE)
        .bind(column(&windows, |(lane, _)| lane.pool.as_str()))
        .bind(column(&windows, |(lane, _)| &lane.tenant_id))
        .bind(column(&windows, |(_, window)| i64::from(*window)))
        .bind(dispatch_timeout.as_secs_f64())
        .bind(column(&windows, |(lane, _)| survey.first_held_rank(lane)))
        .bind(survey.active_since());
    store.fetch_all(query).await
}

/// Makes the first `max_calls` calls that wait on `key` ready to be dispatched again.
pub async fn wake_waiters(store: &Store, key: &[u8], max_calls: u32) -> Result<(), StoreError> {
    // Only a delayed call has `waits_on`.
    const WAKE: &str = "
        UPDATE executions
        SET state = 'held', revision = revision + 1, waits_on = NULL, written_by = DEFAULT,
            due_at = least('infinity', CASE WHEN attempts = 0 THEN expires_at END)
        WHERE id = ANY(ARRAY(
            SELECT id FROM executions WHERE waits_on = $1 AND NOT cancel_requested
            ORDER BY rank_at LIMIT $2 FOR UPDATE SKIP LOCKED))";
    store
        .execute(sqlx::query_as(WAKE).bind(key).bind(i64::from(max_calls)))
        .await
}
