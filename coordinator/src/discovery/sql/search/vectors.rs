//! The vectors of the tools' own texts.

use pgvector::Vector;
use toolbus_infra::postgres::{Store, StoreError, column};
use toolbus_schemas::TenantId;

#[derive(Debug, sqlx_macros::FromRow)]
pub(crate) struct UnembeddedTool {
    pub owner: TenantId,
    pub tool_id: String,
    pub text: String,
}

/// Returns tools that `model` has not embedded. Owners take turns, so that one owner's large import
/// does not hold up another's single tool.
pub(crate) async fn unembedded(
    store: &Store,
    model: i32,
    limit: i64,
) -> Result<Vec<UnembeddedTool>, StoreError> {
    const DUE: &str = "
        SELECT owner, tool_id, text
        FROM (
            SELECT owner, tool_id
            FROM search_entries
            WHERE tried_model < $1
            ORDER BY row_number() OVER (PARTITION BY owner)
            LIMIT $2
        ) due
        JOIN search_entries USING (owner, tool_id)";
    store
        .fetch_all_reporting(sqlx::query_as(DUE).bind(model).bind(limit))
        .await
}

/// Stores the tools' vectors. A tool for which the model gave no usable vector is found by its
/// words alone. A tool whose text has changed meanwhile stays due.
pub(crate) async fn put(
    store: &Store,
    model: i32,
    tools: &[UnembeddedTool],
    vectors: Vec<Option<Vec<f32>>>,
) -> Result<(), StoreError> {
    const PUT: &str = "
        WITH marked AS (
            UPDATE search_entries e
            SET tried_model = $1,
                is_related = false,
                vector_model = CASE WHEN n.embedding IS NULL THEN 0 ELSE $1 END
            FROM unnest(
                $2::text[], $3::text[], $4::text[], $5::vector[]
            ) AS n(owner, tool_id, text, embedding)
            WHERE (e.owner, e.tool_id) = (n.owner, n.tool_id)
                AND e.text = n.text
                AND e.tried_model < $1
            RETURNING e.owner, e.tool_id, n.embedding
        ),
        dropped AS (
            DELETE FROM search_vectors v
            USING marked m
            WHERE (v.owner, v.tool_id) = (m.owner, m.tool_id) AND m.embedding IS NULL
        )
        INSERT INTO search_vectors (owner, tool_id, model, dimensions, embedding)
        SELECT owner, tool_id, $1, vector_dims(embedding), embedding
        FROM marked
        WHERE embedding IS NOT NULL
        ON CONFLICT (owner, tool_id)
        DO UPDATE SET model = $1,
            dimensions = excluded.dimensions,
            embedding = excluded.embedding";
    let tools: Vec<_> = tools.iter().collect();
    let query = sqlx::query_as(PUT)
        .bind(model)
        .bind(column(&tools, |tool| tool.owner.as_str()));
    let query = query
        .bind(column(&tools, |tool| tool.tool_id.as_str()))
        .bind(column(&tools, |tool| tool.text.as_str()));
    store
        .execute_reporting(query.bind(Vec::from_iter(
            vectors.into_iter().map(|vector| vector.map(Vector::from)),
        )))
        .await
}

/// Returns the next batch of tools, after the owner and id in `after`, whose similar tools have not
/// been computed.
pub(crate) async fn without_similar_tools(
    store: &Store,
    model: i32,
    after: &(TenantId, String),
) -> Result<Vec<(TenantId, String)>, StoreError> {
    const UNRELATED: &str = "
        SELECT owner, tool_id
        FROM search_entries
        WHERE (owner, tool_id) > ($2, $3) AND vector_model = $1 AND NOT is_related
        ORDER BY owner, tool_id
        LIMIT 100";
    store
        .fetch_all_reporting(
            sqlx::query_as(UNRELATED)
                .bind(model)
                .bind(&after.0)
                .bind(&after.1),
        )
        .await
}
