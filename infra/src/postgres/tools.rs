//! The registry's rows: one for each version of a tool.

use semver::Version;
use toolbus_schemas::TenantId;
use toolbus_schemas::manifest::Files;
use toolbus_schemas::version::ToolStatus;
use uuid::Uuid;

use super::{Store, StoreError, column};
use crate::crypto::vault::Hash;

/// The owner of a tool that every tenant has.
pub const SHARED_OWNER: &TenantId = &TenantId::none();

const UNIQUE_VIOLATION: &str = "23505";

#[derive(Clone, Debug)]
pub struct ToolVersion {
    pub id: Uuid,
    pub tool_id: String,
    pub is_shared: bool,
    pub version: Version,
    pub status: ToolStatus,
    pub files_hash: Hash,
    pub is_draft: bool,
}

impl sqlx::FromRow<'_, sqlx::postgres::PgRow> for ToolVersion {
    fn from_row(row: &sqlx::postgres::PgRow) -> sqlx::Result<Self> {
        use sqlx::Row;
        Ok(Self {
            id: row.try_get("id")?,
            tool_id: row.try_get("tool_id")?,
            is_shared: row.try_get::<&str, _>("owner")? == SHARED_OWNER.as_str(),
            version: row
                .try_get::<&str, _>("version")?
                .parse()
                .map_err(sqlx::Error::decode)?,
            status: row
                .try_get::<&str, _>("status")?
                .parse()
                .map_err(sqlx::Error::decode)?,
            files_hash: row.try_get("files_hash")?,
            is_draft: row.try_get("is_draft")?,
        })
    }
}

/// Returns every version of a tool that `owner` has, and every shared version.
pub async fn versions(
    store: &Store,
    owner: &TenantId,
    tool_id: &str,
) -> Result<Vec<ToolVersion>, StoreError> {
    const VERSIONS: &str = "
        SELECT id, owner, tool_id, version, status, files_hash, is_draft FROM tools
        WHERE owner IN ($1, '') AND tool_id = $2";
    store
        .fetch_all(sqlx::query_as(VERSIONS).bind(owner).bind(tool_id))
        .await
}

/// Like [`versions`] for several tools, ordered by tool id.
pub async fn versions_of_many(
    store: &Store,
    owner: &TenantId,
    tool_ids: &[&str],
) -> Result<Vec<ToolVersion>, StoreError> {
    const VERSIONS: &str =
        "SELECT id, owner, tool_id, version, status, files_hash, is_draft FROM tools
        WHERE owner IN ($1, '') AND tool_id = ANY($2) ORDER BY tool_id";
    store
        .fetch_all_reporting(sqlx::query_as(VERSIONS).bind(owner).bind(tool_ids))
        .await
}

/// Returns every version of the first `limit` tools whose ids follow `after`, ordered by tool id.
/// The hidden tool that stands for an MCP server is left out.
pub async fn page(
    store: &Store,
    owner: &TenantId,
    after: &str,
    limit: u32,
) -> Result<Vec<ToolVersion>, StoreError> {
    const PAGE: &str = "
        SELECT id, owner, tool_id, version, status, files_hash, is_draft FROM tools
        WHERE owner IN ($1, '') AND tool_id = ANY(ARRAY(SELECT DISTINCT tool_id FROM tools
            WHERE owner IN ($1, '') AND tool_id > $2 AND status <> 'removed'
                AND tool_id IS DISTINCT FROM server || '__' ORDER BY tool_id LIMIT $3))
        ORDER BY tool_id";
    store
        .fetch_all(
            sqlx::query_as(PAGE)
                .bind(owner)
                .bind(after)
                .bind(i64::from(limit)),
        )
        .await
}

pub struct NewVersion {
    pub id: Uuid,
    pub tool_id: String,
    pub version: Version,
    pub definition: String,
    pub server: Option<String>,
}

/// Versions that share their files and their pinned packages or image.
pub struct Registration<'a> {
    pub owner: &'a TenantId,
    pub versions: &'a [NewVersion],
    pub files: &'a [u8],
    pub files_hash: &'a Hash,
    pub pinned: Option<&'a str>,
    pub is_draft: bool,
    /// The drafts whose place these versions take.
    pub replaced: &'a [Uuid],
}

/// Inserts all the versions, or none. Returns false if one of them was registered meanwhile.
pub async fn insert(store: &Store, new: &Registration<'_>) -> Result<bool, StoreError> {
    const INSERT: &str = "
        WITH files AS (
            INSERT INTO tool_files (owner, hash, content)
            SELECT $1, $2, $3 WHERE cardinality($7::uuid[]) > 0
            -- The update takes the lock for which `release_tool_files` waits.
            ON CONFLICT (owner, hash) DO UPDATE SET hash = excluded.hash
        ),
        replaced AS (
            UPDATE tools
            SET replaced_at = now(),
                status = CASE status WHEN 'active' THEN 'deprecated' ELSE status END
            WHERE id = ANY($6) AND is_draft AND replaced_at IS NULL
        ),
        inserted AS (
            INSERT INTO tools
                (owner, files_hash, pinned, is_draft, id, tool_id, version, definition, server)
            SELECT $1, $2, $4, $5, new.*
            FROM unnest($7::uuid[], $8::text[], $9::text[], $10::text[], $11::text[]) AS new
        )
        SELECT pg_notify('toolbus_changes', '')::text";
    let versions: Vec<_> = new.versions.iter().collect();
    let query = sqlx::query_as(INSERT)
        .bind(new.owner)
        .bind(new.files_hash)
        .bind(new.files)
        .bind(new.pinned)
        .bind(new.is_draft)
        .bind(new.replaced)
        .bind(column(&versions, |each| each.id))
        .bind(column(&versions, |each| each.tool_id.as_str()))
        .bind(column(&versions, |each| each.version.to_string()))
        .bind(column(&versions, |each| each.definition.as_str()))
        .bind(column(&versions, |each| each.server.as_deref()));
    match store.execute(query).await {
        Err(error) if error.sql_state().as_deref() == Some(UNIQUE_VIOLATION) => Ok(false),
        other => other.map(|()| true),
    }
}

/// Sets the versions' status. A removed version loses its files, and stays removed. A draft that is
/// removed counts as replaced.
pub async fn set_status(store: &Store, ids: &[Uuid], status: ToolStatus) -> Result<(), StoreError> {
    const SET: &str = "
        UPDATE tools
        SET status = $2,
            replaced_at = CASE WHEN is_draft AND $2 = 'removed' THEN now() ELSE replaced_at END
        WHERE id = ANY($1) AND status <> 'removed' AND (replaced_at IS NULL OR $2 <> 'active')
        RETURNING pg_notify('toolbus_changes', '')::text";
    store
        .execute(sqlx::query_as(SET).bind(ids).bind(status.as_str()))
        .await
}

/// Deletes the drafts that have been replaced, and that no call waits for or runs.
pub async fn delete_replaced_drafts(store: &Store) -> Result<(), StoreError> {
    const DELETE: &str = "
        WITH drafts AS MATERIALIZED (
            -- A call that was admitted just before the replacement may not be recorded yet.
            SELECT id FROM tools WHERE replaced_at < now() - interval '10 s'
        )
        DELETE FROM tools
        WHERE EXISTS (SELECT FROM drafts) AND id = ANY(ARRAY(
            SELECT id FROM drafts
            EXCEPT SELECT tool_ref FROM executions WHERE due_at IS NOT NULL))
        RETURNING pg_notify('toolbus_changes', '')::text";
    store.execute_reporting(sqlx::query_as(DELETE)).await
}

pub(crate) async fn definition(store: &Store, id: Uuid) -> Result<Option<String>, StoreError> {
    Ok(store
        .fetch_optional(sqlx::query_as("SELECT definition FROM tools WHERE id = $1").bind(id))
        .await?
        .map(|(text,)| text))
}

pub(crate) async fn recent_definitions(store: &Store) -> Result<Vec<(Uuid, String)>, StoreError> {
    const RECENT: &str = "SELECT id, definition FROM tools
        WHERE status = 'active' AND octet_length(definition) < 65536 ORDER BY id DESC LIMIT 500";
    store.fetch_all(sqlx::query_as(RECENT)).await
}

/// Returns a version's files, or `None` once it has been removed.
pub async fn files(store: &Store, id: Uuid) -> Result<Option<Files>, StoreError> {
    const FILES: &str = "
        SELECT content FROM tools t JOIN tool_files f ON (f.owner, f.hash) = (t.owner, t.files_hash)
        WHERE id = $1 AND status <> 'removed'";
    let query = sqlx::query_as(FILES).bind(id);
    Ok(store
        .fetch_optional::<(Vec<u8>,)>(query)
        .await?
        .and_then(|(bytes,)| serde_json::from_slice(&bytes).ok()))
}

/// Returns the owner and the hash under which a version's files are stored, or `None` once it has
/// been removed.
pub async fn files_key(store: &Store, id: Uuid) -> Result<Option<(String, Hash)>, StoreError> {
    const KEY: &str = "SELECT owner, files_hash FROM tools WHERE id = $1 AND status <> 'removed'";
    store.fetch_optional(sqlx::query_as(KEY).bind(id)).await
}

pub async fn has_files(store: &Store, owner: &TenantId, hash: &Hash) -> Result<bool, StoreError> {
    let query = sqlx::query_as("SELECT 1 FROM tool_files WHERE owner = $1 AND hash = $2");
    let found = store.fetch_optional::<()>(query.bind(owner).bind(hash));
    Ok(found.await?.is_some())
}

/// What the version's packages or image resolved to when it was registered, if this release can
/// read it.
pub async fn pinned<T: serde::de::DeserializeOwned>(
    store: &Store,
    id: Uuid,
) -> Result<Option<T>, StoreError> {
    let query = sqlx::query_as("SELECT pinned FROM tools WHERE id = $1").bind(id);
    let row = store.fetch_optional::<(Option<String>,)>(query).await?;
    Ok(row.and_then(|(pinned,)| serde_json::from_str(&pinned?).ok()))
}

pub async fn files_bytes(store: &Store, id: Uuid) -> Result<usize, StoreError> {
    const BYTES: &str = "
        SELECT octet_length(content)
        FROM tools t JOIN tool_files f ON (f.owner, f.hash) = (t.owner, t.files_hash)
        WHERE id = $1";
    let query = sqlx::query_as(BYTES).bind(id);
    Ok(store
        .fetch_optional::<(i32,)>(query)
        .await?
        .map_or(0, |(bytes,)| bytes as usize))
}

/// Stores what a version's packages have resolved to, unless another process has done so first.
pub async fn pin_once(store: &Store, id: Uuid, pinned: &str) -> Result<(), StoreError> {
    let query = sqlx::query_as("UPDATE tools SET pinned = $2 WHERE id = $1 AND pinned IS NULL");
    store.execute(query.bind(id).bind(pinned)).await
}
