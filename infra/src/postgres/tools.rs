//! The registry's rows: one for each version of a tool.

use semver::Version;
use toolbus_schemas::TenantId;
use toolbus_schemas::manifest::Files;
use toolbus_schemas::version::ToolStatus;
use uuid::Uuid;

use super::{Store, StoreError};
use crate::crypto::vault::Hash;

/// The owner of a tool that every tenant has.
pub const SHARED_OWNER: &TenantId = &TenantId::none();

#[derive(Clone, Debug)]
pub struct ToolVersion {
    pub id: Uuid,
    pub tool_id: String,
    pub is_shared: bool,
    pub version: Version,
    pub status: ToolStatus,
    pub files_hash: Hash,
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
        SELECT id, owner, tool_id, version, status, files_hash FROM tools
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
    const VERSIONS: &str = "SELECT id, owner, tool_id, version, status, files_hash FROM tools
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
        SELECT id, owner, tool_id, version, status, files_hash FROM tools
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

pub struct NewVersion<'a> {
    pub id: Uuid,
    pub owner: &'a TenantId,
    pub tool_id: &'a str,
    pub version: &'a Version,
    pub definition: &'a str,
    pub files: &'a [u8],
    pub files_hash: &'a Hash,
    pub pinned: Option<&'a str>,
    pub server: Option<&'a str>,
}

/// Inserts a version. Returns false if that version was registered meanwhile.
pub async fn insert(store: &Store, new: &NewVersion<'_>) -> Result<bool, StoreError> {
    const INSERT: &str = "
        INSERT INTO tools
            (id, owner, tool_id, version, definition, files, files_hash, pinned, server)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
        ON CONFLICT DO NOTHING
        RETURNING pg_notify('toolbus_changes', '')::text";
    let query = sqlx::query_as(INSERT)
        .bind(new.id)
        .bind(new.owner)
        .bind(new.tool_id)
        .bind(new.version.to_string());
    Ok(store
        .fetch_optional::<()>(
            query
                .bind(new.definition)
                .bind(new.files)
                .bind(new.files_hash)
                .bind(new.pinned)
                .bind(new.server),
        )
        .await?
        .is_some())
}

/// Sets the versions' status. A removed version loses its files, and stays removed.
pub async fn set_status(store: &Store, ids: &[Uuid], status: ToolStatus) -> Result<(), StoreError> {
    const SET: &str = "
        UPDATE tools SET status = $2, files = CASE WHEN $2 = 'removed' THEN '{}' ELSE files END
        WHERE id = ANY($1) AND status <> 'removed'
        RETURNING pg_notify('toolbus_changes', '')::text";
    store
        .execute(sqlx::query_as(SET).bind(ids).bind(status.as_str()))
        .await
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
    let query =
        sqlx::query_as("SELECT files FROM tools WHERE id = $1 AND status <> 'removed'").bind(id);
    Ok(store
        .fetch_optional::<(Vec<u8>,)>(query)
        .await?
        .and_then(|(bytes,)| serde_json::from_slice(&bytes).ok()))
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
    let query = sqlx::query_as("SELECT octet_length(files) FROM tools WHERE id = $1").bind(id);
    Ok(store
        .fetch_optional::<(i32,)>(query)
        .await?
        .map_or(0, |(bytes,)| bytes as usize))
}
