//! The rows of a tenant's hooks.

use chrono::{DateTime, Utc};
use sqlx::types::Json;
use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::TenantId;
use toolbus_schemas::api::HookDefinition;
use uuid::Uuid;

pub(crate) const MAX_HOOKS: i64 = 32;

#[derive(Clone, Debug, sqlx_macros::FromRow)]
pub(crate) struct Hook {
    pub name: String,
    #[sqlx(json)]
    pub definition: HookDefinition,
    /// The key that stored the hook, with whose rights its tool is called.
    pub key_id: Uuid,
    pub updated_at: DateTime<Utc>,
}

/// Returns a tenant's hooks, ordered by name.
pub(crate) async fn list(store: &Store, tenant_id: &TenantId) -> Result<Vec<Hook>, StoreError> {
    const LIST: &str = "
        SELECT name, definition, key_id, updated_at
        FROM hooks
        WHERE tenant_id = $1
        ORDER BY name";
    store.fetch_all(sqlx::query_as(LIST).bind(tenant_id)).await
}

/// Stores a hook. Returns `None` if the tenant already has [`MAX_HOOKS`] others.
pub(super) async fn put(
    store: &Store,
    tenant_id: &TenantId,
    name: &str,
    definition: &HookDefinition,
    key_id: Uuid,
) -> Result<Option<Hook>, StoreError> {
    const PUT: &str = "
        INSERT INTO hooks (tenant_id, name, definition, key_id)
        SELECT $1, $2, $3, $4
        WHERE (SELECT count(*) FROM hooks WHERE tenant_id = $1 AND name <> $2) < $5
        ON CONFLICT (tenant_id, name)
        DO UPDATE SET definition = $3, key_id = $4, updated_at = now()
        RETURNING name, definition, key_id, updated_at";
    let query = sqlx::query_as(PUT)
        .bind(tenant_id)
        .bind(name)
        .bind(Json(definition))
        .bind(key_id)
        .bind(MAX_HOOKS);
    store.fetch_optional(query).await
}

/// Returns false if there was no such hook.
pub(super) async fn remove(
    store: &Store,
    tenant_id: &TenantId,
    name: &str,
) -> Result<bool, StoreError> {
    const REMOVE: &str = "DELETE FROM hooks WHERE tenant_id = $1 AND name = $2 RETURNING 1";
    let query = sqlx::query_as(REMOVE).bind(tenant_id).bind(name);
    Ok(store.fetch_optional::<()>(query).await?.is_some())
}
