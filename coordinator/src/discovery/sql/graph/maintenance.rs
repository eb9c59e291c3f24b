//! The writes of the graph's scheduled jobs: similar tools, decay, and the removal of stale rows.
//! Each statement does a bounded amount of work.

use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::TenantId;

/// Replaces the `similar_to` edges of one tool.
pub(crate) async fn replace_similar_tools(
    store: &Store,
    owner: &TenantId,
    tool_id: &str,
    similar: &[(String, f64)],
) -> Result<(), StoreError> {
    const RELATE: &str = "
        WITH marked AS (
            UPDATE search_entries
            SET is_related = true
            WHERE owner = $1 AND tool_id = $2
        ),
        withdrawn AS (
            UPDATE edges
            SET weight = 0, weighed_at = now(), revision = revision + 1, mirror = 0
            WHERE tenant_id = $1
                AND kind = 'similar_to'
                AND source = $2
                AND weight > 0
                AND target <> ALL($3)
        )
        INSERT INTO edges AS e (tenant_id, kind, source, target, weight)
        SELECT $1, 'similar_to', $2, n.*
        FROM unnest($3::text[], $4::float8[]) n
        WHERE (SELECT set_config('synchronous_commit', 'off', true)) IS NOT NULL
        ON CONFLICT (tenant_id, kind, source, target)
        DO UPDATE SET weight = excluded.weight,
            weighed_at = now(),
            revision = e.revision + 1,
            mirror = 0";
    let (targets, weights): (Vec<_>, Vec<_>) = similar.iter().cloned().unzip();
    store
        .execute_reporting(
            sqlx::query_as(RELATE)
                .bind(owner)
                .bind(tool_id)
                .bind(targets)
                .bind(weights),
        )
        .await
}

/// Updates the weights of a batch of edges that have not been updated for a day, and returns how
/// many.
///
/// The weight of a counted edge halves every 14 days, and becomes zero once it is under a twentieth
/// of a call. An edge that no manifest declares also gets zero when either of its tools is removed.
pub(crate) async fn decay(store: &Store) -> Result<i64, StoreError> {
    const DECAY: &str = "
        WITH due AS (
            SELECT ctid AS place,
                CASE
                    WHEN kind IN ('replaces', 'requires') THEN weight
                    WHEN EXISTS (
                        SELECT
                        FROM unnest(ARRAY[
                            target, CASE WHEN kind = 'uses' THEN target ELSE source END
                        ]) AS tool
                        WHERE NOT EXISTS (
                            SELECT
                            FROM tools
                            WHERE owner IN (tenant_id, '')
                                AND tool_id = tool
                                AND status <> 'removed'
                        )
                    ) THEN 0
                    WHEN kind = 'similar_to' THEN weight
                    ELSE weight * 0.5 ^ least(
                        100, extract(epoch FROM now() - weighed_at) / (14 * 86400)
                    )
                END AS weight
            FROM edges
            WHERE weighed_at < now() - interval '1 d' AND weight > 0
            LIMIT 2000
            FOR UPDATE SKIP LOCKED
        ),
        weighed AS (
            UPDATE edges e
            SET weighed_at = now(),
                revision = revision + 1,
                mirror = CASE WHEN d.weight = e.weight THEN mirror ELSE 0 END,
                weight = CASE WHEN d.weight < 0.05 THEN 0 ELSE d.weight END,
                calls = calls * (d.weight >= 0.05)::int,
                failures = failures * (d.weight >= 0.05)::int,
                duration_ms = duration_ms * (d.weight >= 0.05)::int
            FROM due d
            WHERE e.ctid = d.place
            RETURNING 1
        )
        SELECT count(*)
        FROM weighed";
    store.fetch_number_reporting(sqlx::query_as(DECAY)).await
}

/// Deletes one batch of rows that nothing reads any more, and returns how many. If Neo4j has ever
/// been used, an edge of weight zero is kept for up to 30 days, until Neo4j has been told.
pub(crate) async fn prune(store: &Store) -> Result<i64, StoreError> {
    const PRUNE: &str = "
        WITH ended AS (
            DELETE FROM edges
            WHERE ctid = ANY(ARRAY(
                SELECT ctid
                FROM edges
                WHERE weight = 0
                    AND (
                        mirror >= (SELECT mirror FROM installation)
                        OR weighed_at < now() - interval '30 d'
                    )
                LIMIT 5000
                FOR UPDATE SKIP LOCKED
            ))
            RETURNING 1
        ),
        tails AS (
            DELETE FROM session_tails
            WHERE ctid = ANY(ARRAY(
                SELECT ctid
                FROM session_tails
                WHERE at < now() - interval '1 d'
                LIMIT 5000
                FOR UPDATE SKIP LOCKED
            ))
            RETURNING 1
        ),
        offered AS (
            DELETE FROM offers
            WHERE ctid = ANY(ARRAY(
                SELECT ctid
                FROM offers
                WHERE at < now() - interval '1 d'
                LIMIT 5000
                FOR UPDATE SKIP LOCKED
            ))
            RETURNING 1
        ),
        days AS (
            DELETE FROM tool_days
            WHERE ctid = ANY(ARRAY(
                SELECT ctid
                FROM tool_days
                WHERE day < current_date - 90
                LIMIT 5000
                FOR UPDATE SKIP LOCKED
            ))
            RETURNING 1
        )
        SELECT count(*)
        FROM (
            TABLE ended
            UNION ALL TABLE tails
            UNION ALL TABLE offered
            UNION ALL TABLE days
        ) gone";
    store.fetch_number_reporting(sqlx::query_as(PRUNE)).await
}
