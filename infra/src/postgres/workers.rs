//! The live workers, whose slots decide how much work the broker holds.

use std::time::Duration;

use toolbus_schemas::api::WorkerLoad;
use toolbus_schemas::manifest::Isolation;
use uuid::Uuid;

use super::{Store, StoreError};

#[derive(PartialEq)]
pub struct WorkerPresence {
    pub worker_id: Uuid,
    pub pools: Vec<String>,
    /// The number of slots that the worker offers in each of its pools.
    pub slots: u16,
    pub isolation: Option<&'static str>,
    /// The weakest isolation tier in which the worker is known to be unable to run a tool.
    pub weakest_refused_tier: Option<Isolation>,
    /// Why the worker can run no sandboxed tool at all.
    pub problem: Option<String>,
    pub allow_paths: Vec<String>,
}

/// Counts the worker as alive for `lease`, which is also how long its calls stay active if it dies.
pub async fn heartbeat(
    store: &Store,
    presence: &WorkerPresence,
    lease: Duration,
) -> Result<(), StoreError> {
    const HEARTBEAT: &str = "
        INSERT INTO worker_pools
            (worker_id, pool, slots, isolation, alive_until, refuses_from, problem, allow_paths)
        SELECT $1, pool, $3, $4, now() + $5 * interval '1 s', $6, $7, $8
        FROM unnest($2::text[]) AS pool
        ON CONFLICT (worker_id, pool) DO UPDATE
        SET alive_until = excluded.alive_until, refuses_from = $6, problem = $7";
    let query = sqlx::query_as(HEARTBEAT)
        .bind(presence.worker_id)
        .bind(&presence.pools)
        .bind(i32::from(presence.slots));
    let query = query.bind(presence.isolation).bind(lease.as_secs_f64());
    store
        .execute(
            query
                .bind(presence.weakest_refused_tier.map(|tier| tier as i16))
                .bind(&presence.problem)
                .bind(&presence.allow_paths),
        )
        .await
}

/// Returns the folders beneath which each live worker of the pool allows mounts.
pub async fn allowed_paths(store: &Store, pool: &str) -> Result<Vec<(Vec<String>,)>, StoreError> {
    const PATHS: &str =
        "SELECT DISTINCT allow_paths FROM worker_pools WHERE pool = $1 AND alive_until > now()";
    store.fetch_all(sqlx::query_as(PATHS).bind(pool)).await
}

/// Returns whether another live worker of the pool may be able to run a tool in at least this tier.
pub async fn has_other_capable_worker(
    store: &Store,
    worker_id: Uuid,
    pool: &str,
    tier: Isolation,
) -> Result<bool, StoreError> {
    const FIND: &str = "
        SELECT 1 FROM worker_pools
        WHERE pool = $1 AND worker_id <> $2 AND alive_until > now()
            AND coalesce(refuses_from > $3, true)
        LIMIT 1";
    Ok(store
        .fetch_optional::<()>(
            sqlx::query_as(FIND)
                .bind(pool)
                .bind(worker_id)
                .bind(tier as i16),
        )
        .await?
        .is_some())
}

pub async fn deregister(store: &Store, worker_id: Uuid) -> Result<(), StoreError> {
    store
        .execute(sqlx::query_as("DELETE FROM worker_pools WHERE worker_id = $1").bind(worker_id))
        .await
}

#[derive(Debug, sqlx_macros::FromRow)]
pub struct PoolCapacity {
    pub pool: String,
    pub workers: i64,
    pub slots: i64,
}

/// Returns the capacity of each pool that has had a worker within the last hour.
pub async fn capacity(store: &Store) -> Result<Vec<PoolCapacity>, StoreError> {
    const CAPACITY: &str = "
        SELECT pool, count(*) FILTER (WHERE alive_until > now()) AS workers,
            coalesce(sum(slots) FILTER (WHERE alive_until > now()), 0) AS slots
        FROM worker_pools GROUP BY pool ORDER BY pool";
    store.fetch_all(sqlx::query_as(CAPACITY)).await
}

/// Returns the load of the first 1,000 live workers.
pub async fn loads(store: &Store) -> Result<Vec<WorkerLoad>, StoreError> {
    const LOADS: &str = "
        SELECT worker_id::text, pool, slots, coalesce(busy, 0), isolation, problem
        FROM worker_pools
        LEFT JOIN (
            SELECT worker_id, pool, count(claim) AS busy FROM executions
            WHERE state IN ('queued', 'running')
            GROUP BY 1, 2
        ) b USING (worker_id, pool)
        WHERE alive_until > now()
        ORDER BY pool, worker_id
        LIMIT 1000";
    let load = |(id, pool, slots, busy, isolation, problem)| WorkerLoad {
        id,
        pool,
        slots,
        busy,
        isolation,
        problem,
    };
    Ok(store
        .fetch_all_reporting(sqlx::query_as(LOADS))
        .await?
        .into_iter()
        .map(load)
        .collect())
}

/// Returns an execution's pool, and whether that pool has a live worker.
pub async fn pool_of(store: &Store, execution_id: Uuid) -> Result<(String, bool), StoreError> {
    const POOL: &str = "
        SELECT coalesce(nullif(pool, ''), 'coordinator'),
            (SELECT count(*) FROM worker_pools w WHERE w.pool = e.pool AND alive_until > now()) > 0
        FROM executions e
        WHERE id = $1";
    Ok(store
        .fetch_optional(sqlx::query_as(POOL).bind(execution_id))
        .await?
        .unwrap_or_default())
}
