//! Artifacts' rows, and their content when it is not in a bucket.

use std::time::Duration;

use chrono::{DateTime, Utc};
use toolbus_schemas::TenantId;
use uuid::Uuid;

use super::{Execution, Store, StoreError, StoredCall};

/// One stored copy of an artifact.
#[derive(Clone, Debug, sqlx_macros::FromRow)]
pub struct StoredArtifact {
    pub copy: Uuid,
    pub tenant_id: TenantId,
    pub id: String,
    pub bytes: i64,
    pub media_type: String,
    pub in_bucket: bool,
    /// The call whose readers may read this copy. Without one, the whole tenant may.
    pub execution_id: Option<Uuid>,
    pub holds_result: bool,
    pub is_sensitive: bool,
    pub expires_at: DateTime<Utc>,
    /// Whether the copy is open to the whole tenant, or comes from a call of the [`ArtifactReader`]
    /// that it was found for.
    #[sqlx(default)]
    pub is_usable: bool,
}

/// The identity of whoever asks for an artifact.
#[derive(Clone, Copy)]
pub struct ArtifactReader<'a> {
    pub tenant_id: &'a TenantId,
    pub key_id: Option<Uuid>,
    /// A reader with a token sees only the calls of its own agent and user, and not all the calls
    /// of its key.
    pub has_token: bool,
    pub agent_did: Option<&'a str>,
    pub user_id: Option<&'a str>,
}

impl<'a> ArtifactReader<'a> {
    /// A reader in the tenant who has no key, agent or user.
    pub(crate) fn anonymous(tenant_id: &'a TenantId) -> Self {
        Self {
            tenant_id,
            key_id: None,
            has_token: false,
            agent_did: None,
            user_id: None,
        }
    }

    pub fn caller_of(execution: &'a Execution, call: &StoredCall) -> Self {
        Self {
            tenant_id: &execution.tenant_id,
            key_id: execution.key_id,
            has_token: call.token.is_some(),
            agent_did: execution.agent_did.as_deref(),
            user_id: execution.user_id.as_deref(),
        }
    }
}

macro_rules! columns {
    () => {
        "copy, tenant_id, id, bytes, media_type, in_bucket, execution_id, holds_result,
        is_sensitive, expires_at"
    };
}

/// Returns, for each of `ids` that exists, the copy that `reader` is most likely to be allowed to
/// read.
pub(crate) async fn find(
    store: &Store,
    reader: ArtifactReader<'_>,
    ids: &[&str],
) -> Result<Vec<StoredArtifact>, StoreError> {
    const FIND: &str = concat!(
        "SELECT DISTINCT ON (id) ",
        columns!(),
        ",
            execution_id IS NULL
                OR has_key AND (has_agent AND has_user OR $3 IS NOT NULL AND NOT $4) AS is_usable
        FROM artifacts a
        -- Compares the reader with the caller of the call that the copy belongs to.
        LEFT JOIN LATERAL (
            SELECT e.key_id IS NOT DISTINCT FROM $3::uuid AS has_key,
                e.agent_did IS NOT DISTINCT FROM $5::text AS has_agent,
                e.user_id IS NOT DISTINCT FROM $6::text AS has_user
            FROM executions e
            WHERE e.id = a.execution_id
            OFFSET 0
        ) made ON true
        WHERE tenant_id = $1 AND id = ANY($2) AND is_whole
            AND (holds_result OR expires_at > now())
            -- A copy whose call has been deleted is not found.
            AND (execution_id IS NULL OR has_key IS NOT NULL)
        ORDER BY id, is_usable DESC, has_agent DESC, has_user DESC, is_sensitive, copy DESC"
    );
    let query = sqlx::query_as(FIND)
        .bind(reader.tenant_id)
        .bind(ids)
        .bind(reader.key_id)
        .bind(reader.has_token);
    store
        .fetch_all(query.bind(reader.agent_did).bind(reader.user_id))
        .await
}

/// Keeps the copies for at least `lifetime` more, and returns them.
pub(crate) async fn extend_lifetime(
    store: &Store,
    copies: &[Uuid],
    lifetime: Duration,
) -> Result<Vec<StoredArtifact>, StoreError> {
    const EXTEND: &str = concat!(
        "UPDATE artifacts
        SET expires_at = greatest(expires_at, now() + $2 * interval '1 s')
        -- Locks the rows in a fixed order, so that two of these cannot deadlock.
        WHERE copy = ANY(ARRAY(
            SELECT copy FROM artifacts WHERE copy = ANY($1) ORDER BY copy FOR NO KEY UPDATE))
        RETURNING ",
        columns!()
    );
    store
        .fetch_all(
            sqlx::query_as(EXTEND)
                .bind(copies)
                .bind(lifetime.as_secs_f64()),
        )
        .await
}

/// Inserts the row of a copy whose content is about to be written. If it is never marked complete,
/// it expires an hour later.
pub(crate) async fn insert_incomplete(
    store: &Store,
    new: &StoredArtifact,
) -> Result<(), StoreError> {
    const INSERT: &str = concat!(
        "INSERT INTO artifacts (",
        columns!(),
        ") VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, now() + interval '1 h')"
    );
    let query = sqlx::query_as(INSERT)
        .bind(new.copy)
        .bind(&new.tenant_id)
        .bind(&new.id)
        .bind(new.bytes)
        .bind(&new.media_type)
        .bind(new.in_bucket)
        .bind(new.execution_id)
        .bind(new.holds_result)
        .bind(new.is_sensitive);
    store.execute(query).await
}

pub(crate) async fn mark_complete(
    store: &Store,
    copy: Uuid,
    lifetime: Duration,
) -> Result<StoredArtifact, StoreError> {
    const MARK_COMPLETE: &str = concat!(
        "UPDATE artifacts
        SET is_whole = true, expires_at = now() + $2 * interval '1 s'
        WHERE copy = $1
        RETURNING ",
        columns!()
    );
    store
        .fetch_optional(
            sqlx::query_as(MARK_COMPLETE)
                .bind(copy)
                .bind(lifetime.as_secs_f64()),
        )
        .await?
        .ok_or(sqlx::Error::RowNotFound.into())
}

pub(crate) async fn put_part(
    store: &Store,
    copy: Uuid,
    number: i32,
    content: &[u8],
) -> Result<(), StoreError> {
    store
        .execute(
            sqlx::query_as("INSERT INTO artifact_parts VALUES ($1, $2, $3)")
                .bind(copy)
                .bind(number)
                .bind(content),
        )
        .await
}

pub(crate) async fn get_part(
    store: &Store,
    copy: Uuid,
    number: i32,
) -> Result<Vec<u8>, StoreError> {
    let query =
        sqlx::query_as("SELECT content FROM artifact_parts WHERE copy = $1 AND number = $2")
            .bind(copy)
            .bind(number);
    store
        .fetch_optional(query)
        .await?
        .map(|(content,)| content)
        .ok_or(sqlx::Error::RowNotFound.into())
}

/// Returns a batch of copies that expired long enough ago for any download to have ended.
pub(crate) async fn expired(
    store: &Store,
    with_bucket: bool,
) -> Result<Vec<StoredArtifact>, StoreError> {
    const EXPIRED: &str = concat!(
        "SELECT ",
        columns!(),
        " FROM artifacts a
        WHERE expires_at < now() - interval '10 min'
            AND ($1 OR NOT in_bucket)
            -- A result is kept for as long as its call.
            AND NOT (holds_result AND is_whole
                AND EXISTS (SELECT FROM executions e WHERE e.id = a.execution_id))
        ORDER BY expires_at
        LIMIT 100"
    );
    store
        .fetch_all(sqlx::query_as(EXPIRED).bind(with_bucket))
        .await
}

pub(crate) async fn delete(store: &Store, copy: Uuid) -> Result<(), StoreError> {
    store
        .execute(sqlx::query_as("DELETE FROM artifacts WHERE copy = $1").bind(copy))
        .await
}
