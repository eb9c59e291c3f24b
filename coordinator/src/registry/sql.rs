//! Rollouts: tool versions that only some of a tenant's callers get.

use chrono::{DateTime, Utc};
use sqlx::types::Json;
use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::TenantId;
use toolbus_schemas::api::{Rollout, RolloutChange};

pub(crate) const MAX_ROLLOUTS: i64 = 200;

#[derive(sqlx_macros::FromRow)]
pub(crate) struct StoredRollout {
    pub tool_id: String,
    #[sqlx(json)]
    pub definition: Rollout,
    pub started_at: DateTime<Utc>,
}

pub(crate) async fn list(
    store: &Store,
    tenant_id: &TenantId,
) -> Result<Vec<StoredRollout>, StoreError> {
    store
        .fetch_all(
            sqlx::query_as("SELECT * FROM rollouts WHERE tenant_id = $1 ORDER BY tool_id")
                .bind(tenant_id),
        )
        .await
}

/// Creates or changes a rollout. Returns false if the tool has a rollout of another version, or the
/// tenant has [`MAX_ROLLOUTS`] others.
pub(crate) async fn put(
    store: &Store,
    tenant_id: &TenantId,
    tool_id: &str,
    rollout: &RolloutChange,
) -> Result<bool, StoreError> {
    const PUT: &str = "
        INSERT INTO rollouts AS r (tenant_id, tool_id, definition)
        SELECT $1, $2, merge_settings('{}', $3)
        WHERE (SELECT count(*) FROM rollouts WHERE tenant_id = $1 AND tool_id <> $2) < $4
        ON CONFLICT (tenant_id, tool_id) DO UPDATE SET definition = merge_settings(r.definition, $3)
        WHERE r.definition -> 'version' = $3 -> 'version' RETURNING 1";
    Ok(store
        .fetch_optional::<()>(
            sqlx::query_as(PUT)
                .bind(tenant_id)
                .bind(tool_id)
                .bind(Json(rollout))
                .bind(MAX_ROLLOUTS),
        )
        .await?
        .is_some())
}

pub(crate) async fn remove(
    store: &Store,
    tenant_id: &TenantId,
    tool_id: &str,
) -> Result<bool, StoreError> {
    let query =
        sqlx::query_as("DELETE FROM rollouts WHERE tenant_id = $1 AND tool_id = $2 RETURNING 1");
    Ok(store
        .fetch_optional::<()>(query.bind(tenant_id).bind(tool_id))
        .await?
        .is_some())
}

/// Returns each version with its calls and failures, from the day of `since` on.
pub(crate) async fn version_stats(
    store: &Store,
    tenant_id: &TenantId,
    tool_id: &str,
    since: DateTime<Utc>,
) -> Result<Vec<(String, i64, i64)>, StoreError> {
    const RECORDS: &str = "SELECT version, sum(calls)::bigint, sum(failures)::bigint FROM tool_days
        WHERE tenant_id = $1 AND tool_id = $2 AND day >= $3 GROUP BY version";
    store
        .fetch_all_reporting(
            sqlx::query_as(RECORDS)
                .bind(tenant_id)
                .bind(tool_id)
                .bind(since.date_naive()),
        )
        .await
}
