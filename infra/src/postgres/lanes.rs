//! A lane is one tenant's calls in one pool. This module counts the calls in each lane.

use toolbus_schemas::TenantId;
use uuid::Uuid;

use super::{Store, StoreError};
use crate::amqp::work::Ticket;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, sqlx_macros::FromRow)]
pub struct LaneId {
    pub pool: String,
    pub tenant_id: TenantId,
}

#[derive(Clone, Debug, PartialEq, sqlx_macros::FromRow)]
pub struct LaneLoad {
    #[sqlx(flatten)]
    pub lane: LaneId,
    /// The number of calls that are queued or running.
    pub active: i64,
    pub has_held: bool,
    /// The total slots of the pool's live workers.
    pub slots: i64,
}

/// Returns every lane with a call that is active or held. Of a pool without workers, it returns
/// only the first lane with held calls. Its cost does not grow with the number of held calls.
pub async fn survey(store: &Store) -> Result<Vec<LaneLoad>, StoreError> {
    const SURVEY: &str = "
        WITH RECURSIVE served AS (
            SELECT pool, sum(slots) AS slots FROM worker_pools
            WHERE alive_until > now() GROUP BY pool
        ),
        -- This skips from lane to lane in the index. `~` sorts after every tenant's name.
        held AS (
            (SELECT pool, tenant_id FROM executions
                WHERE state = 'held' ORDER BY pool, tenant_id LIMIT 1)
            UNION ALL
            SELECT next.* FROM held, LATERAL (
                SELECT pool, tenant_id FROM executions
                WHERE state = 'held' AND (pool, tenant_id) > (held.pool,
                    CASE WHEN held.pool IN (SELECT pool FROM served)
                        THEN held.tenant_id ELSE '~' END)
                ORDER BY pool, tenant_id LIMIT 1
            ) next
        )
        SELECT pool, tenant_id, sum(active)::bigint AS active, bool_or(has_held) AS has_held,
            coalesce((SELECT slots FROM served WHERE served.pool = lanes.pool), 0) AS slots
        FROM (
            -- The coordinators' pool has the empty name, and no window.
            SELECT pool, tenant_id, 1 AS active, false AS has_held FROM executions
            WHERE state IN ('queued', 'running') AND pool > ''
            UNION ALL
            SELECT pool, tenant_id, 0, true FROM held WHERE pool > ''
        ) lanes
        GROUP BY pool, tenant_id ORDER BY pool, tenant_id";
    store.fetch_all(sqlx::query_as(SURVEY)).await
}

/// A queued execution, with the facts needed to build its work message.
#[derive(Clone, Debug, sqlx_macros::FromRow)]
pub struct QueuedCall {
    #[sqlx(flatten)]
    pub lane: LaneId,
    pub tool_ref: Uuid,
    #[sqlx(flatten)]
    pub ticket: Ticket,
    pub bytes: i32,
}

#[derive(Clone, Debug, sqlx_macros::FromRow)]
pub struct LaneBacklog {
    #[sqlx(flatten)]
    pub lane: LaneId,
    pub waiting: i64,
    pub running: i64,
    /// The calls that wait for approval, which no number of workers would start.
    pub undecided: i64,
    /// The age of the oldest call that lacks only a worker for its first attempt.
    pub oldest_seconds: f64,
}

/// Counts every unfinished call, so its cost grows with the backlog.
pub async fn count_unfinished(store: &Store) -> Result<Vec<LaneBacklog>, StoreError> {
    const COUNT: &str = "
        SELECT pool, tenant_id,
            count(*) - count(claim) - count(undecided) AS waiting,
            count(claim) AS running,
            count(undecided) AS undecided,
            coalesce(extract(epoch FROM now() - min(in_line_since)), 0)::float8 AS oldest_seconds
        FROM (
            SELECT pool, tenant_id, claim,
                CASE WHEN wait = 'approval' THEN true END AS undecided,
                CASE WHEN state IN ('held', 'queued') AND wait IS NULL AND attempts = 0
                    THEN created_at END AS in_line_since
            FROM executions WHERE due_at IS NOT NULL AND status IS NULL AND NOT is_internal
            OFFSET 0
        ) e
        GROUP BY pool, tenant_id";
    store.fetch_all(sqlx::query_as(COUNT)).await
}
