//! The token issuers that each tenant trusts, and the tokens that it has revoked.

use std::time::Duration;

use sqlx::types::Json;
use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::TenantId;
use toolbus_schemas::api::NewIssuer;

#[derive(Clone, Debug, sqlx_macros::FromRow)]
pub(crate) struct Issuer {
    pub tenant_id: TenantId,
    pub name: String,
    #[sqlx(json)]
    pub definition: NewIssuer,
    pub jwks: Option<String>,
    pub seconds_since_fetch: f64,
    pub seconds_since_try: f64,
}

pub(crate) async fn list(store: &Store, tenant_id: &TenantId) -> Result<Vec<Issuer>, StoreError> {
    const ALL: &str = "SELECT tenant_id, name, definition, jwks,
            extract(epoch FROM now() - fetched_at)::float8 AS seconds_since_fetch,
            extract(epoch FROM now() - tried_at)::float8 AS seconds_since_try
        FROM issuers WHERE tenant_id = $1 ORDER BY name";
    store.fetch_all(sqlx::query_as(ALL).bind(tenant_id)).await
}

/// Stores an issuer. Returns false if the tenant already has `max_issuers` others.
pub(crate) async fn put(
    store: &Store,
    issuer: &Issuer,
    max_issuers: i64,
) -> Result<bool, StoreError> {
    const PUT: &str = "
        INSERT INTO issuers (tenant_id, name, definition, jwks, tried_at)
        SELECT $1, $2, $3, $4, now() - interval '1 h'
        WHERE (SELECT count(*) FROM issuers WHERE tenant_id = $1 AND name <> $2) < $5
        ON CONFLICT (tenant_id, name)
        DO UPDATE SET definition = $3, jwks = $4, fetched_at = now()
        RETURNING 1";
    let query = sqlx::query_as(PUT)
        .bind(&issuer.tenant_id)
        .bind(&issuer.name)
        .bind(Json(&issuer.definition));
    Ok(store
        .fetch_optional::<()>(query.bind(&issuer.jwks).bind(max_issuers))
        .await?
        .is_some())
}

pub(crate) async fn remove(
    store: &Store,
    tenant_id: &TenantId,
    name: &str,
) -> Result<bool, StoreError> {
    let query =
        sqlx::query_as("DELETE FROM issuers WHERE tenant_id = $1 AND name = $2 RETURNING 1");
    Ok(store
        .fetch_optional::<()>(query.bind(tenant_id).bind(name))
        .await?
        .is_some())
}

/// Returns true for one coordinator in each `min_interval`, which may then fetch the issuer's keys.
pub(crate) async fn claim_jwks_fetch(
    store: &Store,
    issuer: &Issuer,
    interval: Duration,
) -> Result<bool, StoreError> {
    const TAKE: &str = "UPDATE issuers SET tried_at = now()
        WHERE tenant_id = $1 AND name = $2 AND tried_at < now() - $3 * interval '1 s' RETURNING 1";
    let query = sqlx::query_as(TAKE)
        .bind(&issuer.tenant_id)
        .bind(&issuer.name)
        .bind(interval.as_secs_f64());
    Ok(store.fetch_optional::<()>(query).await?.is_some())
}

pub(crate) async fn put_jwks(store: &Store, issuer: &Issuer, jwks: &str) -> Result<(), StoreError> {
    const KEEP: &str = "
        UPDATE issuers
        SET jwks = $4, fetched_at = now()
        WHERE tenant_id = $1 AND name = $2 AND definition = $3";
    store
        .execute(
            sqlx::query_as(KEEP)
                .bind(&issuer.tenant_id)
                .bind(&issuer.name)
                .bind(Json(&issuer.definition))
                .bind(jwks),
        )
        .await
}

pub(crate) async fn revoke_token(
    store: &Store,
    tenant_id: &TenantId,
    id: &str,
) -> Result<(), StoreError> {
    let query = sqlx::query_as(
        "INSERT INTO revoked_tokens (tenant_id, id) VALUES ($1, $2) ON CONFLICT DO NOTHING",
    );
    store.execute(query.bind(tenant_id).bind(id)).await
}

pub(crate) async fn is_revoked(
    store: &Store,
    tenant_id: &TenantId,
    id: &str,
) -> Result<bool, StoreError> {
    let query = sqlx::query_as("SELECT FROM revoked_tokens WHERE tenant_id = $1 AND id = $2");
    Ok(store
        .fetch_optional::<()>(query.bind(tenant_id).bind(id))
        .await?
        .is_some())
}
