//! The registry's rows that belong to MCP servers.

use toolbus_schemas::{Json, TenantId};
use uuid::Uuid;

use super::tools::ToolVersion;
use super::{Store, StoreError};

#[derive(Debug, sqlx_macros::FromRow)]
pub struct ServerToolVersion {
    #[sqlx(flatten)]
    pub version: ToolVersion,
    /// What the server listed for the tool when this version was last held.
    pub upstream: Option<String>,
}

/// Returns the first `limit` server names that follow `after`.
pub async fn names(
    store: &Store,
    owner: &TenantId,
    after: &str,
    limit: u32,
) -> Result<Vec<String>, StoreError> {
    const NAMES: &str = "SELECT DISTINCT server FROM tools
        WHERE owner = $1 AND server > $2 AND status <> 'removed' ORDER BY server LIMIT $3";
    let names = store
        .fetch_all(
            sqlx::query_as(NAMES)
                .bind(owner)
                .bind(after)
                .bind(i64::from(limit)),
        )
        .await?;
    Ok(names.into_iter().map(|(name,)| name).collect())
}

/// Returns every version of the server and of its tools that has not been removed, ordered by tool
/// id.
pub async fn tool_versions(
    store: &Store,
    owner: &TenantId,
    server: &str,
) -> Result<Vec<ServerToolVersion>, StoreError> {
    const PARTS: &str =
        "SELECT id, owner, tool_id, version, status, files_hash, is_draft, upstream FROM tools
        WHERE owner = $1 AND server = $2 AND status <> 'removed' ORDER BY tool_id";
    store
        .fetch_all(sqlx::query_as(PARTS).bind(owner).bind(server))
        .await
}

/// If the version `id` is disabled, returns the latest callable version of its tool that was
/// registered after it.
pub(crate) async fn replacement(store: &Store, id: Uuid) -> Result<Option<Uuid>, StoreError> {
    const REPLACEMENT: &str = "
        SELECT later.id FROM tools own JOIN tools later USING (owner, tool_id, server)
        WHERE own.id = $1 AND own.status = 'disabled'
            AND later.created_at > own.created_at AND later.status IN ('active', 'deprecated')
        ORDER BY later.created_at DESC LIMIT 1";
    Ok(store
        .fetch_optional(sqlx::query_as(REPLACEMENT).bind(id))
        .await?
        .map(|(id,)| id))
}

/// Holds a version because its server has changed the tool. `listed` is what the server now says
/// about the tool. A disabled version stays disabled.
pub async fn mark_held(store: &Store, id: Uuid, listed: Option<&Json>) -> Result<(), StoreError> {
    const HOLD: &str = "
        UPDATE tools SET status = 'held', upstream = $2
        WHERE id = $1 AND status IN ('active', 'deprecated', 'held')
        RETURNING pg_notify('toolbus_changes', '')::text";
    store
        .execute(
            sqlx::query_as(HOLD)
                .bind(id)
                .bind(listed.map_or("null", Json::as_str)),
        )
        .await
}
