//! A tenant's settings and policies.

use chrono::{DateTime, Utc};
use sqlx::types::Json;
use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::TenantId;
use toolbus_schemas::api::{PolicyInfo, TenantChange, TenantSettings};

/// Returns a tenant's settings, or the defaults if it has no row, as a tenant that only the broker
/// authenticates may not.
pub(crate) async fn settings(
    store: &Store,
    tenant_id: &TenantId,
) -> Result<TenantSettings, StoreError> {
    let query = sqlx::query_as("SELECT settings FROM tenants WHERE id = $1").bind(tenant_id);
    Ok(store
        .fetch_optional(query)
        .await?
        .map(|(Json(settings),)| settings)
        .unwrap_or_default())
}

/// Merges `change` into the settings, and returns the result. It is one statement, so that
/// concurrent changes to different fields both take effect.
pub(crate) async fn change(
    store: &Store,
    tenant_id: &TenantId,
    change: &TenantChange,
) -> Result<TenantSettings, StoreError> {
    const CHANGE: &str = "
        UPDATE tenants
        SET settings = merge_settings(settings, $2)
        WHERE id = $1
        RETURNING settings";
    let query = sqlx::query_as(CHANGE).bind(tenant_id).bind(Json(change));
    let (Json(settings),) = store
        .fetch_optional(query)
        .await?
        .ok_or(sqlx::Error::RowNotFound)?;
    Ok(settings)
}

/// Returns the next batch of tenant ids after `after`.
pub(crate) async fn ids(store: &Store, after: &TenantId) -> Result<Vec<TenantId>, StoreError> {
    let query =
        sqlx::query_as("SELECT id FROM tenants WHERE id > $1 ORDER BY id LIMIT 100").bind(after);
    Ok(store
        .fetch_all_reporting(query)
        .await?
        .into_iter()
        .map(|(id,)| id)
        .collect())
}

pub(crate) async fn policies(
    store: &Store,
    tenant_id: &TenantId,
) -> Result<Vec<PolicyInfo>, StoreError> {
    let query = sqlx::query_as(
        "SELECT name, rego, updated_at FROM policies WHERE tenant_id = $1 ORDER BY name",
    );
    let rows = store.fetch_all(query.bind(tenant_id)).await?;
    Ok(rows
        .into_iter()
        .map(|(name, rego, updated_at)| PolicyInfo {
            name,
            rego,
            updated_at,
        })
        .collect())
}

/// Stores a policy, and returns its update time. Returns `None` if the tenant already has
/// `max_policies` others.
pub(crate) async fn put_policy(
    store: &Store,
    tenant_id: &TenantId,
    (name, rego): (&str, &str),
    max_policies: i64,
) -> Result<Option<DateTime<Utc>>, StoreError> {
    const PUT: &str = "
        INSERT INTO policies (tenant_id, name, rego)
        SELECT $1, $2, $3
        WHERE (SELECT count(*) FROM policies WHERE tenant_id = $1 AND name <> $2) < $4
        ON CONFLICT (tenant_id, name)
        DO UPDATE SET rego = $3, updated_at = now()
        RETURNING updated_at";
    Ok(store
        .fetch_optional(
            sqlx::query_as(PUT)
                .bind(tenant_id)
                .bind(name)
                .bind(rego)
                .bind(max_policies),
        )
        .await?
        .map(|(at,)| at))
}

pub(crate) async fn remove_policy(
    store: &Store,
    tenant_id: &TenantId,
    name: &str,
) -> Result<bool, StoreError> {
    let query =
        sqlx::query_as("DELETE FROM policies WHERE tenant_id = $1 AND name = $2 RETURNING 1");
    Ok(store
        .fetch_optional::<()>(query.bind(tenant_id).bind(name))
        .await?
        .is_some())
}
