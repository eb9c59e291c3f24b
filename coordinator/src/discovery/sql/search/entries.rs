//! Keeps each tool's search entry, and the relations that its manifest declares, in step with the
//! registry.

use serde::Serialize;
use sqlx::types::Json;
use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::manifest::SideEffects;
use toolbus_schemas::{Name, TenantId};
use uuid::Uuid;

pub(crate) const BATCH_SIZE: usize = 200;

#[derive(Debug, Serialize, sqlx_macros::FromRow)]
pub(crate) struct StaleEntry {
    pub owner: TenantId,
    pub tool_id: String,
    mark: Uuid,
}

#[derive(Debug, Serialize)]
pub(crate) struct SearchEntry {
    pub is_callable: bool,
    pub side_effects: SideEffects,
    pub category: Option<String>,
    pub tags: Vec<String>,
    pub names: Vec<String>,
    pub text: String,
    pub replaces: Vec<Name>,
    pub requires: Vec<Name>,
}

/// Returns a batch of the tools whose entries are out of date, ordered by owner. With `tenant_id`,
/// it returns only the tools that the tenant sees.
pub(crate) async fn stale(
    store: &Store,
    tenant_id: Option<&TenantId>,
) -> Result<Vec<StaleEntry>, StoreError> {
    const STALE: &str = "
        SELECT *
        FROM search_stale
        WHERE $1::text IS NULL OR owner IN ($1, '')
        ORDER BY owner
        LIMIT $2";
    store
        .fetch_all_reporting(
            sqlx::query_as(STALE)
                .bind(tenant_id)
                .bind(BATCH_SIZE as i64),
        )
        .await
}

/// Writes each tool's entry, or removes it if the entry is `None`. It skips a tool that has changed
/// again.
pub(crate) async fn refresh(
    store: &Store,
    tools: &[(&StaleEntry, Option<SearchEntry>)],
) -> Result<(), StoreError> {
    const REFRESH: &str = r#"
        WITH given AS (
            SELECT s.*, e.*
            FROM jsonb_array_elements($1) AS pair,
                jsonb_to_record(pair -> 0) AS s(
                    owner text COLLATE "C", tool_id text COLLATE "C", mark uuid
                ),
                jsonb_to_record(coalesce(nullif(pair -> 1, 'null'), '{}')) AS e(
                    is_callable bool, side_effects text, category text,
                    tags text[],
                    names text[],
                    text text,
                    replaces text[],
                    requires text[]
                )
        ),
        locked AS (
            SELECT s.*
            FROM search_stale s
            JOIN given USING (owner, tool_id, mark)
            ORDER BY owner, tool_id
            FOR UPDATE OF s
        ),
        taken AS (
            DELETE FROM search_stale s
            USING locked l
            WHERE (s.owner, s.tool_id) = (l.owner, l.tool_id)
            RETURNING s.*
        ),
        fresh AS (SELECT g.* FROM given g JOIN taken USING (owner, tool_id)),
        removed AS (
            DELETE FROM search_entries e
            USING fresh f
            WHERE (e.owner, e.tool_id) = (f.owner, f.tool_id) AND f.text IS NULL
        ),
        forgotten AS (
            DELETE FROM search_vectors v
            USING fresh f
            WHERE (v.owner, v.tool_id) = (f.owner, f.tool_id) AND f.text IS NULL
        ),
        unlearned AS (
            DELETE FROM learned_vectors v
            USING fresh f
            WHERE (v.tenant_id, v.tool_id) = (f.owner, f.tool_id) AND f.text IS NULL
        ),
        untaught AS (
            DELETE FROM intents i
            USING fresh f
            WHERE (i.tenant_id, i.tool_id) = (f.owner, f.tool_id) AND f.text IS NULL
        ),
        declared AS (
            SELECT owner, 'replaces' AS kind, tool_id, unnest(replaces) COLLATE "C" AS target
            FROM fresh
            UNION
            SELECT owner, 'requires', tool_id, unnest(requires) COLLATE "C"
            FROM fresh
        ),
        withdrawn AS (
            UPDATE edges e
            SET weight = 0, weighed_at = now(), revision = revision + 1, mirror = 0
            FROM fresh f
            WHERE e.tenant_id = f.owner
                AND e.kind IN ('replaces', 'requires')
                AND e.source = f.tool_id
                AND e.weight > 0
                AND (e.tenant_id, e.kind, e.source, e.target) NOT IN (SELECT * FROM declared)
        ),
        related AS (
            INSERT INTO edges AS e (tenant_id, kind, source, target, weight)
            SELECT *, 1
            FROM declared
            ON CONFLICT (tenant_id, kind, source, target)
            DO UPDATE SET weight = 1, revision = e.revision + 1, mirror = 0
        )
        INSERT INTO search_entries AS e (
            owner, tool_id, is_callable, side_effects, category, tags, names, text, words
        )
        SELECT owner, tool_id, is_callable, side_effects, category, tags, names, text,
            to_tsvector('english', text)
        FROM fresh
        WHERE text IS NOT NULL
        ON CONFLICT (owner, tool_id)
        DO UPDATE SET is_callable = excluded.is_callable,
            side_effects = excluded.side_effects,
            category = excluded.category,
            tags = excluded.tags,
            names = excluded.names,
            text = excluded.text,
            words = excluded.words,
            tried_model = CASE WHEN e.text = excluded.text THEN e.tried_model ELSE 0 END"#;
    store
        .execute_reporting(sqlx::query_as(REFRESH).bind(Json(tools)))
        .await
}

/// The state of the entries that one tenant sees. Each count stops at the `max_counted` that was
/// asked for.
#[derive(Debug, sqlx_macros::FromRow)]
pub(crate) struct IndexStatus {
    pub has_stale: bool,
    pub tools: i64,
    pub without_vector: i64,
    /// Some vectors still come from an earlier model.
    pub is_changing: bool,
}

pub(crate) async fn index_status(
    store: &Store,
    tenant_id: &TenantId,
    model: i32,
    max_counted: i64,
) -> Result<IndexStatus, StoreError> {
    const SURVEY: &str = "
        WITH seen AS NOT MATERIALIZED (
            SELECT vector_model FROM search_entries WHERE owner IN ($1, '')
        )
        SELECT EXISTS (SELECT FROM search_stale WHERE owner IN ($1, '')) AS has_stale,
            (SELECT count(*) FROM (SELECT FROM seen LIMIT $3) counted) AS tools,
            (
                SELECT count(*)
                FROM (SELECT FROM seen WHERE vector_model < $2 LIMIT $3) counted
            ) AS without_vector,
            EXISTS (
                SELECT FROM seen WHERE vector_model > 0 AND vector_model < $2
            ) AS is_changing";
    let found = store
        .fetch_all_reporting(
            sqlx::query_as(SURVEY)
                .bind(tenant_id)
                .bind(model)
                .bind(max_counted),
        )
        .await?
        .pop();
    Ok(found.ok_or(sqlx::Error::RowNotFound)?)
}

/// Returns how many tools the tenant has, how many intents, and how many of either `model` has yet
/// to embed.
pub(crate) async fn embedding_progress(
    store: &Store,
    tenant_id: &TenantId,
    model: i32,
) -> Result<(i64, i64, i64), StoreError> {
    const PROGRESS: &str = "
        SELECT e.total, i.total,
            e.pending + i.pending + (SELECT count(*) FROM search_stale WHERE owner IN ($1, ''))
        FROM (
            SELECT count(*) AS total, count(*) FILTER (WHERE tried_model < $2) AS pending
            FROM search_entries
            WHERE owner IN ($1, '')
        ) e,
            (
                SELECT count(*) AS total, count(*) FILTER (WHERE model < $2) AS pending
                FROM intents
                WHERE tenant_id = $1
            ) i";
    Ok(store
        .fetch_all_reporting(sqlx::query_as(PROGRESS).bind(tenant_id).bind(model))
        .await?
        .pop()
        .unwrap_or_default())
}

/// Returns the text of the tool that the tenant sees under this name, and its vector if it has one
/// from `model`.
pub(crate) async fn get(
    store: &Store,
    tenant_id: &TenantId,
    tool_id: &str,
    model: i32,
) -> Result<Option<(String, Option<Vec<f32>>)>, StoreError> {
    const GET: &str = "
        SELECT text, (SELECT embedding::real[] FROM search_vectors v
            WHERE (v.owner, v.tool_id) = (e.owner, e.tool_id) AND model = $3)
        FROM search_entries e WHERE owner IN ($1, '') AND tool_id = $2 ORDER BY owner DESC LIMIT 1";
    Ok(store
        .fetch_all_reporting(
            sqlx::query_as(GET)
                .bind(tenant_id)
                .bind(tool_id)
                .bind(model),
        )
        .await?
        .pop())
}
