//! Finds the candidate tools for a search, with the scores that rank them.

use pgvector::Vector;
use sqlx::AssertSqlSafe;
use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::TenantId;
use toolbus_schemas::api::Search;
use toolbus_schemas::capability::ToolNameSet;

use super::models::MAX_INDEXED_DIMENSIONS;

#[derive(Clone, Copy)]
pub(crate) struct MatchQuery<'a> {
    pub tenant_id: &'a TenantId,
    pub allowed_tools: &'a ToolNameSet,
    /// The search's text and filters.
    pub search: &'a Search,
    /// The search's text, normalised in the same way as an entry's `names`.
    pub name: &'a str,
    /// The model's id, and its vector of the search's text.
    pub embedding: Option<(i32, &'a [f32])>,
    /// The tools that have learned from intents, those nearest to the query first.
    pub nearest_by_intent: &'a [&'a str],
    /// Whether to use the vector index. The index cannot apply filters, so it may return too few
    /// tools.
    pub is_approximate: bool,
    /// How many candidates to take from each method of matching.
    pub candidates_per_method: u32,
}

/// One candidate tool. Each similarity is a cosine.
#[derive(Clone, Debug, Default, sqlx_macros::FromRow)]
pub(crate) struct Match {
    pub tool_id: String,
    /// The tool's own text is among the nearest to the query.
    pub is_near: bool,
    pub is_named: bool,
    /// The word stems that the tool shares with the query.
    pub words: Vec<String>,
    /// The similarity between the query and the tool's own text.
    pub described: Option<f64>,
    /// The vector of the tool's own text, present only if the tool has also learned from intents.
    pub embedding: Option<Vec<f32>>,
    /// [`find`] leaves this empty for its caller to fill in.
    #[sqlx(skip)]
    pub learning: Option<IntentSimilarity>,
}

/// How a tool's intents bear on a query.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IntentSimilarity {
    /// The similarity between the query and the tool's intents.
    pub similarity: f64,
    /// The similarity between the tool's own text and its intents.
    pub agreement: f64,
    /// The weight of the intents, where the tool's own text weighs 1.
    pub weight: f64,
}

/// Returns at least `candidates_per_method` tools, if the filters leave that many.
pub(crate) async fn find(store: &Store, wanted: MatchQuery<'_>) -> Result<Vec<Match>, StoreError> {
    let (model, vector) = wanted
        .embedding
        .map_or((i32::MAX, None), |(model, vector)| (model, Some(vector)));
    let size = vector.map_or(0, <[f32]>::len);
    // Written this way, the planner expects the test of the owner to pass nearly every row, and so
    // uses the vector index.
    let uses_index = wanted.is_approximate && (1..=MAX_INDEXED_DIMENSIONS).contains(&size);
    let (vectors, order) = if uses_index {
        let nearest = format!(
            "(
                SELECT *
                FROM search_vectors
                WHERE dimensions = {size} AND array_position(ARRAY[$1, ''], owner) IS NOT NULL
                ORDER BY embedding::vector({size}) <#> $10
                LIMIT $12
            )"
        );
        (nearest, "")
    } else {
        (
            "search_vectors".to_owned(),
            "ORDER BY v.embedding <#> $10 LIMIT $12",
        )
    };
    // Each method of matching has its own candidates, so that no number of intents can crowd a tool
    // out.
    let statement = format!(
        "WITH allowed AS NOT MATERIALIZED (
            SELECT owner, tool_id, names, words, vector_model
            FROM search_entries e
            WHERE owner IN ($1, '')
                AND is_callable
                AND (tool_id = ANY($2) OR tool_id ^@ ANY($3))
                AND ($4::text IS NULL OR category = $4)
                AND (cardinality($5::text[]) = 0 OR tags @> $5)
                AND (cardinality($6::text[]) = 0 OR side_effects = ANY($6))
                AND (
                    owner = $1
                    OR (
                        SELECT true
                        FROM search_entries
                        WHERE owner = $1 AND tool_id = e.tool_id
                    ) IS NULL
                )
        ),
        asked AS (
            SELECT tsvector_to_array(to_tsvector('english', $7)) AS words,
                replace(plainto_tsquery('english', $7)::text, ' & ', ' | ')::tsquery AS any_word
        ),
        found AS (
            SELECT owner, tool_id, bool_or(is_near) AS is_near
            FROM (
                (
                    SELECT a.owner, a.tool_id, true AS is_near
                    FROM {vectors} v
                    JOIN allowed a USING (tool_id)
                    WHERE v.owner IN ($1, '')
                        AND v.owner = a.owner
                        AND v.model = $9
                        AND $10::vector IS NOT NULL {order}
                )
                UNION ALL (
                    SELECT a.owner, a.tool_id, false
                    FROM unnest($11::text[]) AS taught(id),
                        LATERAL (SELECT * FROM allowed WHERE tool_id = taught.id OFFSET 0) a
                    LIMIT $12
                )
                UNION ALL (
                    SELECT owner, tool_id, false
                    FROM (SELECT * FROM allowed WHERE names @> ARRAY[$8::text] OFFSET 0) named
                    LIMIT $12
                )
                UNION ALL (
                    SELECT owner, tool_id, false
                    FROM (
                        SELECT *
                        FROM allowed
                        WHERE words @@ plainto_tsquery('english', $7) OFFSET 0
                    ) worded
                    LIMIT $12 / 4
                )
                UNION ALL (
                    SELECT owner, tool_id, false
                    FROM allowed
                    WHERE vector_model < $9 AND words @@ (SELECT any_word FROM asked)
                    ORDER BY ts_rank(words, (SELECT any_word FROM asked)) DESC
                    LIMIT $12 * 2
                )
                UNION ALL (
                    SELECT owner, tool_id, false
                    FROM allowed
                    WHERE vector_model < $9
                    LIMIT $12
                )
            ) ways
            GROUP BY owner, tool_id
        )
        SELECT f.tool_id, f.is_near,
            $8 = ANY(e.names) AS is_named,
            ARRAY(
                SELECT word
                FROM unnest(tsvector_to_array(e.words)) word
                WHERE word = ANY(asked.words)
            ) AS words,
            -(d.embedding <#> $10) AS described,
            (
                SELECT d.embedding::real[]
                FROM learned_vectors l
                WHERE (l.tenant_id, l.tool_id) = ($1, f.tool_id) AND cardinality($11) > 0
            ) AS embedding
        FROM found f
        CROSS JOIN asked
        CROSS JOIN LATERAL (
            SELECT names, words
            FROM search_entries
            WHERE (owner, tool_id) = (f.owner, f.tool_id) OFFSET 0
        ) e
        LEFT JOIN LATERAL (
            SELECT embedding
            FROM search_vectors
            WHERE (owner, tool_id) = (f.owner, f.tool_id) AND model = $9 OFFSET 0
        ) d ON true"
    );
    let Search {
        query,
        category,
        tags,
        side_effects,
        ..
    } = wanted.search;
    let statement = sqlx::query_as(AssertSqlSafe(statement))
        .bind(wanted.tenant_id)
        .bind(&wanted.allowed_tools.names)
        .bind(&wanted.allowed_tools.prefixes)
        .bind(category)
        .bind(tags)
        .bind(Vec::from_iter(
            side_effects.iter().map(|each| each.as_str()),
        ))
        .bind(query)
        .bind(wanted.name)
        .bind(model)
        .bind(vector.map(|vector| Vector::from(vector.to_vec())))
        .bind(wanted.nearest_by_intent)
        .bind(i64::from(wanted.candidates_per_method));
    store.fetch_all_reporting(statement).await
}
