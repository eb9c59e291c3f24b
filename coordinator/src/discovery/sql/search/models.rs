//! Records which embedding model the vectors come from. A later model has a greater id.

use sqlx::AssertSqlSafe;
use toolbus_infra::postgres::{Store, StoreError};

/// pgvector cannot index longer vectors, so those are always compared one by one.
pub(crate) const MAX_INDEXED_DIMENSIONS: usize = 2000;

#[derive(Clone, Debug, sqlx_macros::FromRow)]
pub(crate) struct Model {
    pub id: i32,
    pub name: String,
    pub probe: Vec<f32>,
}

pub(crate) async fn current(store: &Store) -> Result<Option<Model>, StoreError> {
    Ok(store
        .fetch_all_reporting(sqlx::query_as(
            "SELECT * FROM search_models ORDER BY id DESC LIMIT 1",
        ))
        .await?
        .pop())
}

/// Makes this the current model, so that every tool and intent is due to be embedded again.
pub(crate) async fn switch_to(store: &Store, name: &str, probe: &[f32]) -> Result<(), StoreError> {
    const ADOPT: &str = "
        WITH old AS (DELETE FROM search_models)
        INSERT INTO search_models (name, probe)
        VALUES ($1, $2)";
    if let size @ ..=MAX_INDEXED_DIMENSIONS = probe.len() {
        let index = format!(
            "CREATE INDEX IF NOT EXISTS search_vectors_{size} ON search_vectors
            USING hnsw ((embedding::vector({size})) vector_ip_ops) WHERE dimensions = {size}"
        );
        store
            .execute_reporting(sqlx::query_as(AssertSqlSafe(index)))
            .await?;
    }
    store
        .execute_reporting(sqlx::query_as(ADOPT).bind(name).bind(probe))
        .await
}
