//! The statistics from which advice is derived, and each tenant's latest advice.

use sqlx::types::Json;
use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::TenantId;
use toolbus_schemas::api::Advice;
use uuid::Uuid;

pub(crate) const UNUSED_DAYS: i32 = 30;

/// Statistics of one tool version's runs among a tenant's last 5,000 calls.
#[derive(Debug, Default, sqlx_macros::FromRow)]
pub(crate) struct VersionSample {
    pub tool_ref: Uuid,
    pub runs: i64,
    /// The successful calls that had the same caller and parameters as an earlier one.
    pub repeats: i64,
    pub timeouts: i64,
    /// The 95th percentile of the successful runs' durations.
    pub p95_seconds: Option<f64>,
}

pub(crate) async fn samples(
    store: &Store,
    tenant_id: &TenantId,
) -> Result<Vec<VersionSample>, StoreError> {
    const SAMPLES: &str = "
        SELECT tool_ref,
            count(*) AS runs,
            count(*) FILTER (WHERE status = 'timeout') AS timeouts,
            count(*) FILTER (
                WHERE status = 'success'
            ) - count(DISTINCT fingerprint) FILTER (WHERE status = 'success') AS repeats,
            percentile_cont(0.95) WITHIN GROUP (
                ORDER BY extract(epoch FROM finished_at - started_at)
            ) FILTER (WHERE status = 'success') AS p95_seconds
        FROM (
            SELECT tool_ref, status, attempts, fingerprint, started_at, finished_at
            FROM executions
            WHERE tenant_id = $1 AND due_at IS NULL
            ORDER BY id_period(id) DESC
            LIMIT 5000
        ) recent
        WHERE attempts > 0 AND status IS NOT NULL AND tool_ref IS NOT NULL
        GROUP BY tool_ref
        ORDER BY runs DESC
        LIMIT 200";
    store
        .fetch_all_reporting(sqlx::query_as(SAMPLES).bind(tenant_id))
        .await
}

/// Returns the first 100 of the tenant's own tools that have existed for [`UNUSED_DAYS`] without a
/// call.
pub(crate) async fn unused_tools(
    store: &Store,
    tenant_id: &TenantId,
) -> Result<Vec<String>, StoreError> {
    const UNUSED: &str = "
        SELECT tool_id
        FROM search_entries e
        WHERE owner = $1
            AND is_callable
            AND since < now() - $2 * interval '1 d'
            AND NOT EXISTS (
                SELECT
                FROM tool_days d
                WHERE tenant_id = $1 AND d.tool_id = e.tool_id AND day >= current_date - $2
            )
        ORDER BY tool_id
        LIMIT 100";
    Ok(store
        .fetch_all_reporting(sqlx::query_as(UNUSED).bind(tenant_id).bind(UNUSED_DAYS))
        .await?
        .into_iter()
        .map(|(id,)| id)
        .collect())
}

pub(crate) async fn put(
    store: &Store,
    tenant_id: &TenantId,
    advice: &[Advice],
) -> Result<(), StoreError> {
    const PUT: &str =
        "INSERT INTO advice VALUES ($1, $2) ON CONFLICT (tenant_id) DO UPDATE SET items = $2";
    store
        .execute_reporting(sqlx::query_as(PUT).bind(tenant_id).bind(Json(advice)))
        .await
}

pub(crate) async fn get(store: &Store, tenant_id: &TenantId) -> Result<Vec<Advice>, StoreError> {
    let query = sqlx::query_as("SELECT items FROM advice WHERE tenant_id = $1").bind(tenant_id);
    Ok(store
        .fetch_all_reporting(query)
        .await?
        .pop()
        .map(|(Json(items),)| items)
        .unwrap_or_default())
}
