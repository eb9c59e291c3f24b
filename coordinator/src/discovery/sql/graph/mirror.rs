//! Tracks which edges have yet to be sent to Neo4j. Each full copy of the graph, a mirror, has a
//! number, which Neo4j also stores for as long as it holds that copy.

use toolbus_infra::postgres::{Store, StoreError, column};
use toolbus_schemas::TenantId;
use toolbus_schemas::api::Edge;

use super::EdgeRow;

pub(crate) struct ChangedEdge {
    pub tenant_id: TenantId,
    pub edge: Edge,
    revision: i64,
}

/// Returns the current mirror's number, or 0 before the first.
pub(crate) async fn current(store: &Store) -> Result<i64, StoreError> {
    store
        .fetch_number_reporting(sqlx::query_as("SELECT mirror FROM installation"))
        .await
}

/// Starts a new mirror, which makes every edge unsent again, and returns its number.
pub(crate) async fn start_new(store: &Store) -> Result<i64, StoreError> {
    const START: &str = "
        UPDATE installation
        SET mirror = greatest(mirror + 1, (1000 * extract(epoch FROM now()))::bigint)
        RETURNING mirror";
    store.fetch_number_reporting(sqlx::query_as(START)).await
}

pub(crate) async fn unsent_edges(
    store: &Store,
    mirror: i64,
    limit: usize,
) -> Result<Vec<ChangedEdge>, StoreError> {
    #[derive(sqlx_macros::FromRow)]
    struct Due {
        tenant_id: TenantId,
        revision: i64,
        #[sqlx(flatten)]
        edge: EdgeRow,
    }
    let query = sqlx::query_as("SELECT * FROM edges WHERE mirror < $1 LIMIT $2")
        .bind(mirror)
        .bind(limit as i64);
    let changed = |Due {
                       tenant_id,
                       revision,
                       edge,
                   }| ChangedEdge {
        tenant_id,
        revision,
        edge: edge.into(),
    };
    Ok(store
        .fetch_all_reporting(query)
        .await?
        .into_iter()
        .map(changed)
        .collect())
}

/// Marks edges as sent. An edge that has changed since it was read stays unsent.
pub(crate) async fn mark_sent(
    store: &Store,
    mirror: i64,
    sent: &[ChangedEdge],
) -> Result<(), StoreError> {
    const MARK: &str = "
        UPDATE edges
        SET mirror = $1
        WHERE ctid = ANY(ARRAY(
            SELECT e.ctid
            FROM unnest(
                $2::text[], $3::text[], $4::text[], $5::text[], $6::bigint[]
            ) AS n(tenant_id, kind, source, target, revision)
            JOIN edges e USING (tenant_id, kind, source, target, revision)
            FOR UPDATE OF e SKIP LOCKED
        ))";
    let rows: Vec<_> = sent.iter().collect();
    let query = sqlx::query_as(MARK)
        .bind(mirror)
        .bind(column(&rows, |row| &row.tenant_id))
        .bind(column(&rows, |row| row.edge.kind.as_str()))
        .bind(column(&rows, |row| row.edge.source.as_str()))
        .bind(column(&rows, |row| row.edge.target.as_str()));
    store
        .execute_reporting(query.bind(column(&rows, |row| row.revision)))
        .await
}
