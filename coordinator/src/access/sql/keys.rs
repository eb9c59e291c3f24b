//! Tenants and their API keys. A key itself is never stored, only its hash.

use chrono::{DateTime, Utc};
use toolbus_infra::crypto::vault::Hash;
use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::api::{KeyInfo, NewKey, Role};
use toolbus_schemas::capability::ToolRule;
use toolbus_schemas::resources::Bounds;
use toolbus_schemas::{CallError, Code, TenantId};
use uuid::Uuid;

macro_rules! columns {
    () => {
        "id, tenant_id, role, agent_did, project_id, user_id, act_for_users,
        to_jsonb(tools) AS tools, bounds, created_at, expires_at, revoked_at"
    };
}

#[derive(Clone, Debug, sqlx_macros::FromRow)]
pub(crate) struct ApiKey {
    pub id: Uuid,
    pub tenant_id: TenantId,
    pub role: Role,
    pub agent_did: Option<String>,
    pub project_id: Option<String>,
    pub user_id: Option<String>,
    pub act_for_users: bool,
    #[sqlx(json(nullable))]
    pub tools: Option<Vec<ToolRule>>,
    #[sqlx(json)]
    pub bounds: Bounds,
    pub created_at: DateTime<Utc>,
    pub expires_at: Option<DateTime<Utc>>,
    pub revoked_at: Option<DateTime<Utc>>,
}

impl From<ApiKey> for KeyInfo {
    fn from(key: ApiKey) -> Self {
        let ApiKey {
            id,
            tenant_id,
            role,
            agent_did,
            project_id,
            tools,
            bounds,
            created_at,
            expires_at,
            revoked_at,
            ..
        } = key;
        Self {
            id: id.to_string(),
            key: None,
            tenant_id: tenant_id.into(),
            role,
            agent_did,
            project_id,
            user_id: key.user_id,
            act_for_users: key.act_for_users,
            tools: tools.map(|rules| rules.into_iter().map(Into::into).collect()),
            limits: bounds.limits,
            permissions: bounds.permissions,
            created_at,
            expires_at,
            revoked_at,
        }
    }
}

/// Says why a hook or a trigger can no longer act with the rights of its key.
pub(crate) fn why_unusable(key: Option<&ApiKey>) -> Option<CallError> {
    let (code, message) = match key {
        None => (Code::INVALID_TOKEN, "its key is not known"),
        Some(key) if key.revoked_at.is_some() => (Code::INVALID_TOKEN, "its key has been revoked"),
        Some(key) if key.expires_at? <= Utc::now() => (Code::EXPIRED_TOKEN, "its key has expired"),
        Some(_) => return None,
    };
    Some(CallError::new(code, message))
}

/// Creates a key, and its tenant if that is new.
pub(crate) async fn create(
    store: &Store,
    tenant_id: &TenantId,
    hash: &Hash,
    key: &NewKey,
) -> Result<ApiKey, StoreError> {
    const CREATE: &str = concat!(
        "WITH tenant AS (INSERT INTO tenants (id) VALUES ($2) ON CONFLICT DO NOTHING)
        INSERT INTO keys (
            id, tenant_id, hash, role, agent_did, project_id, tools, expires_at, bounds,
            user_id, act_for_users
        )
        VALUES ($1, $2, $3, $4, $5, $6, $7, now() + $8 * interval '1 s', $9, $10, $11)
        RETURNING ",
        columns!()
    );
    let query = sqlx::query_as(CREATE)
        .bind(Uuid::now_v7())
        .bind(tenant_id)
        .bind(hash)
        .bind(key.role.as_str());
    let query = query
        .bind(&key.agent_did)
        .bind(&key.project_id)
        .bind(&key.tools);
    let bounds = Bounds {
        limits: key.limits.unwrap_or_default(),
        permissions: key.permissions.clone().unwrap_or_default(),
    };
    let query = query
        .bind(key.expires_in_seconds.map(f64::from))
        .bind(sqlx::types::Json(bounds));
    store
        .fetch_optional(query.bind(&key.user_id).bind(key.act_for_users))
        .await?
        .ok_or(sqlx::Error::RowNotFound.into())
}

pub(crate) async fn by_hash(store: &Store, hash: &Hash) -> Result<Option<ApiKey>, StoreError> {
    store
        .fetch_optional(
            sqlx::query_as(concat!("SELECT ", columns!(), " FROM keys WHERE hash = $1")).bind(hash),
        )
        .await
}

pub(crate) async fn by_id(store: &Store, id: Uuid) -> Result<Option<ApiKey>, StoreError> {
    store
        .fetch_optional(
            sqlx::query_as(concat!("SELECT ", columns!(), " FROM keys WHERE id = $1")).bind(id),
        )
        .await
}

/// Lists keys, oldest first. Without a tenant, it lists every tenant's.
pub(crate) async fn list(
    store: &Store,
    tenant_id: Option<&TenantId>,
    after: Option<Uuid>,
    limit: u32,
) -> Result<Vec<ApiKey>, StoreError> {
    const LIST: &str = concat!(
        "SELECT ",
        columns!(),
        " FROM keys WHERE ($1::text IS NULL OR tenant_id = $1) AND id > $2 ORDER BY id LIMIT $3"
    );
    store
        .fetch_all(
            sqlx::query_as(LIST)
                .bind(tenant_id)
                .bind(after.unwrap_or_default())
                .bind(i64::from(limit)),
        )
        .await
}

pub(crate) async fn revoke(
    store: &Store,
    tenant_id: Option<&TenantId>,
    id: Uuid,
) -> Result<Option<ApiKey>, StoreError> {
    const REVOKE: &str = concat!(
        "UPDATE keys
        SET revoked_at = coalesce(revoked_at, now())
        WHERE ($1::text IS NULL OR tenant_id = $1) AND id = $2
        RETURNING ",
        columns!(),
        ", pg_notify('toolbus_changes', '')::text"
    );
    store
        .fetch_optional(sqlx::query_as(REVOKE).bind(tenant_id).bind(id))
        .await
}
