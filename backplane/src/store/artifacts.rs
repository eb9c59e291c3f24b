//! Artifacts' rows, and their content where no bucket holds it.

use std::time::Duration;

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::{Store, StoreError};

/// One stored copy of an artifact.
#[derive(Clone, Debug, sqlx::FromRow)]
pub struct Stored {
    pub copy: Uuid,
    pub tenant_id: String,
    pub id: String,
    pub bytes: i64,
    pub media_type: String,
    pub in_bucket: bool,
    pub is_sealed: bool,
    pub expires_at: DateTime<Utc>,
}

macro_rules! columns {
    () => {
        "copy, tenant_id, id, bytes, media_type, in_bucket, is_sealed, expires_at"
    };
}

pub(crate) async fn find(store: &Store, tenant_id: &str, id: &str) -> Result<Option<Stored>, StoreError> {
    const FIND: &str = concat!(
        "SELECT ",
        columns!(),
        " FROM artifacts WHERE tenant_id = $1 AND id = $2 AND is_whole AND expires_at > now()"
    );
    store.first(sqlx::query_as(FIND).bind(tenant_id).bind(id)).await
}

/// Keeps those of `ids` that exist for at least `lifetime` more, and returns them.
pub(crate) async fn prolong(
    store: &Store,
    tenant_id: &str,
    ids: &[&str],
    lifetime: Duration,
) -> Result<Vec<Stored>, StoreError> {
    const PROLONG: &str = concat!(
        "UPDATE artifacts SET expires_at = greatest(expires_at, now() + $3 * interval '1 s')
        WHERE copy = ANY(ARRAY(SELECT copy FROM artifacts
            WHERE tenant_id = $1 AND id = ANY($2) AND is_whole AND expires_at > now() ORDER BY copy FOR NO KEY UPDATE))
        RETURNING ",
        columns!()
    );
    store.all(sqlx::query_as(PROLONG).bind(tenant_id).bind(ids).bind(lifetime.as_secs_f64())).await
}

/// A copy that is never finished is swept an hour later.
pub(crate) async fn begin(store: &Store, new: &Stored) -> Result<(), StoreError> {
    const BEGIN: &str =
        concat!("INSERT INTO artifacts (", columns!(), ") VALUES ($1, $2, $3, $4, $5, $6, $7, now() + interval '1 h')");
    let query = sqlx::query_as(BEGIN).bind(new.copy).bind(&new.tenant_id).bind(&new.id).bind(new.bytes);
    store.run(query.bind(&new.media_type).bind(new.in_bucket).bind(new.is_sealed)).await
}

pub(crate) async fn finish(store: &Store, copy: Uuid, lifetime: Duration) -> Result<Stored, StoreError> {
    const FINISH: &str = concat!(
        "UPDATE artifacts SET is_whole = true, expires_at = now() + $2 * interval '1 s' WHERE copy = $1 RETURNING ",
        columns!()
    );
    store
        .first(sqlx::query_as(FINISH).bind(copy).bind(lifetime.as_secs_f64()))
        .await?
        .ok_or(sqlx::Error::RowNotFound.into())
}

pub(crate) async fn put_part(store: &Store, copy: Uuid, number: i32, content: &[u8]) -> Result<(), StoreError> {
    store
        .run(sqlx::query_as("INSERT INTO artifact_parts VALUES ($1, $2, $3)").bind(copy).bind(number).bind(content))
        .await
}

pub(crate) async fn part(store: &Store, copy: Uuid, number: i32) -> Result<Vec<u8>, StoreError> {
    let query =
        sqlx::query_as("SELECT content FROM artifact_parts WHERE copy = $1 AND number = $2").bind(copy).bind(number);
    store.first(query).await?.map(|(content,)| content).ok_or(sqlx::Error::RowNotFound.into())
}

/// Some copies that expired long enough ago for any download to have ended.
pub(crate) async fn expired(store: &Store, with_bucket: bool) -> Result<Vec<Stored>, StoreError> {
    const EXPIRED: &str = concat!(
        "SELECT ",
        columns!(),
        " FROM artifacts WHERE expires_at < now() - interval '10 min' AND ($1 OR NOT in_bucket)
        ORDER BY expires_at LIMIT 100"
    );
    store.all(sqlx::query_as(EXPIRED).bind(with_bucket)).await
}

pub(crate) async fn delete(store: &Store, copy: Uuid) -> Result<(), StoreError> {
    store.run(sqlx::query_as("DELETE FROM artifacts WHERE copy = $1").bind(copy)).await
}
