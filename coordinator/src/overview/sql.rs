//! The last day's calls and backlog in steps of ten seconds, for the overview. The calls are
//! written when the usage graph counts them.

use chrono::{DateTime, Utc};
use toolbus_infra::postgres::lanes::LaneBacklog;
use toolbus_infra::postgres::{Store, StoreError, column};
use toolbus_schemas::TenantId;

#[derive(Clone, Debug, sqlx_macros::FromRow)]
pub(crate) struct LatencyBucket {
    pub at: DateTime<Utc>,
    /// The bucket's upper bound: no call in it took longer.
    pub most_ms: f64,
    pub calls: i64,
    pub failures: i64,
    pub cached: i64,
}

/// Returns the latency histogram of one tenant or of all, in steps that begin at `since`.
pub(crate) async fn latency_buckets(
    store: &Store,
    tenant_id: Option<&TenantId>,
    since: DateTime<Utc>,
    step_seconds: u32,
) -> Result<Vec<LatencyBucket>, StoreError> {
    const BANDS: &str = "
        SELECT date_bin($3 * interval '1 s', at, $2) AS at,
            2 ^ (band / 2.0)::float8 AS most_ms,
            sum(calls)::bigint AS calls,
            sum(failures)::bigint AS failures,
            sum(cached)::bigint AS cached
        FROM pulse
        WHERE ($1::text IS NULL OR tenant_id = $1) AND at >= $2
        GROUP BY 1, band";
    store
        .fetch_all_reporting(
            sqlx::query_as(BANDS)
                .bind(tenant_id)
                .bind(since)
                .bind(f64::from(step_seconds)),
        )
        .await
}

pub(crate) async fn backlogs(
    store: &Store,
    tenant_id: Option<&TenantId>,
    since: DateTime<Utc>,
) -> Result<Vec<(DateTime<Utc>, i64)>, StoreError> {
    const BACKLOGS: &str = "
        SELECT at, sum(waiting)::bigint
        FROM backlogs
        WHERE ($1::text IS NULL OR tenant_id = $1) AND at >= $2
        GROUP BY at";
    store
        .fetch_all_reporting(sqlx::query_as(BACKLOGS).bind(tenant_id).bind(since))
        .await
}

pub(crate) async fn record_backlog(
    store: &Store,
    census: &[LaneBacklog],
) -> Result<(), StoreError> {
    const NOTE: &str = "
        INSERT INTO backlogs AS b
        SELECT date_bin('10 s', now(), 'epoch'), tenant_id, sum(waiting)
        FROM unnest($1::text[], $2::bigint[]) AS n(tenant_id, waiting)
        WHERE (SELECT set_config('synchronous_commit', 'off', true)) IS NOT NULL
        GROUP BY tenant_id
        ORDER BY tenant_id
        ON CONFLICT (at, tenant_id)
        DO UPDATE SET waiting = excluded.waiting
        WHERE excluded.waiting > b.waiting";
    let lanes: Vec<_> = census.iter().filter(|lane| lane.waiting > 0).collect();
    if lanes.is_empty() {
        return Ok(());
    }
    store
        .execute(
            sqlx::query_as(NOTE)
                .bind(column(&lanes, |each| &each.lane.tenant_id))
                .bind(column(&lanes, |each| each.waiting)),
        )
        .await
}

/// Deletes one batch of steps that are over a day old, and of projects' daily counts that are over
/// 400 days old. Returns how many rows it deleted.
pub(crate) async fn delete_expired(store: &Store) -> Result<i64, StoreError> {
    const RETIRE: &str = "
        WITH calls AS (DELETE FROM pulse WHERE ctid = ANY(ARRAY(SELECT ctid FROM pulse
            WHERE at < now() - interval '25 h' LIMIT 5000)) RETURNING 1),
        waits AS (DELETE FROM backlogs WHERE ctid = ANY(ARRAY(SELECT ctid FROM backlogs
            WHERE at < now() - interval '25 h' LIMIT 5000)) RETURNING 1),
        days AS (DELETE FROM project_usage WHERE ctid = ANY(ARRAY(SELECT ctid FROM project_usage
            WHERE day < current_date - 400 LIMIT 5000)) RETURNING 1)
        SELECT count(*) FROM (TABLE calls UNION ALL TABLE waits UNION ALL TABLE days) gone";
    store.fetch_number_reporting(sqlx::query_as(RETIRE)).await
}
