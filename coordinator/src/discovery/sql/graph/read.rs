//! Reads a tenant's part of the graph. The relations that shared tools declare are part of every
//! tenant's graph.

use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::TenantId;
use toolbus_schemas::api::{Edge, Relation, ToolDay, ToolUsage};
use toolbus_schemas::capability::ToolNameSet;

use super::EdgeRow;

/// The source of the `uses` edges that count the whole tenant's calls.
pub(crate) const WHOLE_TENANT: &str = "";

/// Returns the heaviest edges from `source` to a tool in `among`.
pub(crate) async fn outgoing_edges(
    store: &Store,
    (tenant_id, among): (&TenantId, &ToolNameSet),
    kind: Relation,
    source: &str,
    limit: u32,
) -> Result<Vec<Edge>, StoreError> {
    const LEAVING: &str = "
        SELECT * FROM edges WHERE tenant_id IN ($1, '') AND kind = $2 AND source = $3 AND weight > 0
            AND (target = ANY($4) OR target ^@ ANY($5)) ORDER BY weight DESC, target LIMIT $6";
    let query = sqlx::query_as(LEAVING)
        .bind(tenant_id)
        .bind(kind.as_str())
        .bind(source);
    let rows: Vec<EdgeRow> = store
        .fetch_all_reporting(
            query
                .bind(&among.names)
                .bind(&among.prefixes)
                .bind(i64::from(limit)),
        )
        .await?;
    Ok(rows.into_iter().map(Into::into).collect())
}

/// Returns the heaviest edges of `kinds` from a tool in `among` to one of `targets`.
pub(crate) async fn incoming_edges(
    store: &Store,
    (tenant_id, among): (&TenantId, &ToolNameSet),
    kinds: &[Relation],
    targets: &[&str],
    limit: u32,
) -> Result<Vec<Edge>, StoreError> {
    const REACHING: &str = "
        SELECT *
        FROM edges
        WHERE tenant_id IN ($1, '')
            AND kind = ANY($2)
            AND target = ANY($3)
            AND weight > 0
            AND (source = ANY($4) OR source ^@ ANY($5))
        ORDER BY weight DESC, source
        LIMIT $6";
    let query = sqlx::query_as(REACHING)
        .bind(tenant_id)
        .bind(Vec::from_iter(kinds.iter().map(|kind| kind.as_str())));
    let query = query
        .bind(targets)
        .bind(&among.names)
        .bind(&among.prefixes)
        .bind(i64::from(limit));
    Ok(store
        .fetch_all_reporting::<EdgeRow>(query)
        .await?
        .into_iter()
        .map(Into::into)
        .collect())
}

/// A tool's calls in the last 14 days.
#[derive(Clone, Debug, Default, sqlx_macros::FromRow)]
pub(crate) struct RecentToolStats {
    pub tool_id: String,
    pub calls: f64,
    pub failures: f64,
    pub mean_ms: Option<f64>,
}

pub(crate) async fn recent_stats(
    store: &Store,
    tenant_id: &TenantId,
    tool_ids: &[&str],
) -> Result<Vec<RecentToolStats>, StoreError> {
    const RECORDS: &str = "
        SELECT tool_id,
            sum(calls)::float8 AS calls,
            sum(failures)::float8 AS failures,
            (sum(duration_ms) / nullif(sum(runs), 0))::float8 AS mean_ms
        FROM tool_days
        WHERE tenant_id = $1 AND tool_id = ANY($2) AND day > current_date - 14
        GROUP BY tool_id";
    store
        .fetch_all_reporting(sqlx::query_as(RECORDS).bind(tenant_id).bind(tool_ids))
        .await
}

pub(crate) async fn usage(
    store: &Store,
    tenant_id: &TenantId,
    tool_id: &str,
) -> Result<ToolUsage, StoreError> {
    const DAYS: &str = "SELECT day, version, calls, failures, runs, duration_ms FROM tool_days
        WHERE tenant_id = $1 AND tool_id = $2 AND day > current_date - 30 ORDER BY day, version";
    const EDGES: &str = "
        SELECT e.*
        FROM unnest(ARRAY[
            'uses', 'followed_by', 'depends_on', 'similar_to', 'replaces', 'requires'
        ]) AS k,
            LATERAL (
                (
                    SELECT *
                    FROM edges
                    WHERE tenant_id IN ($1, '')
                        AND kind = k
                        AND source = $2
                        AND k <> 'uses'
                        AND weight > 0
                    ORDER BY weight DESC, target
                    LIMIT 20
                )
                UNION ALL (
                    SELECT *
                    FROM edges
                    WHERE tenant_id IN ($1, '')
                        AND kind = k
                        AND target = $2
                        AND source <> ''
                        AND weight > 0
                    ORDER BY weight DESC, source
                    LIMIT 20
                )
            ) e";
    let day = |(day, version, calls, failures, runs, duration_ms)| ToolDay {
        day,
        version,
        calls,
        failures,
        runs,
        duration_ms,
    };
    let days = store
        .fetch_all_reporting(sqlx::query_as(DAYS).bind(tenant_id).bind(tool_id))
        .await?
        .into_iter()
        .map(day)
        .collect();
    let edges: Vec<EdgeRow> = store
        .fetch_all_reporting(sqlx::query_as(EDGES).bind(tenant_id).bind(tool_id))
        .await?;
    Ok(ToolUsage {
        days,
        edges: edges.into_iter().map(Into::into).collect(),
    })
}
