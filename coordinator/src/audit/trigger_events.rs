//! The parts of a statement that hand events to the triggers that listen for them. An event is
//! handed on by a statement that writes its audit entry, so that neither exists without the other.

/// The CTE `listening`: the triggers on events of the tenants in the array `$tenants`.
macro_rules! listening_triggers {
    ($tenants:literal) => {
        concat!(
            "listening AS MATERIALIZED (
                SELECT id, tenant_id, events, tool_names, tool_prefixes, created_at,
                    (SELECT count(*) FROM trigger_events WHERE trigger_id = t.id) AS backlog
                FROM triggers t
                WHERE tenant_id = ANY(",
            $tenants,
            ") AND schedule IS NULL AND due_at IS NOT NULL
            )"
        )
    };
}

/// The CTEs that give each row of `happened` to those of `listening` that match it. `happened` has
/// `tenant_id`, `at`, and the columns of `trigger_events` that describe an event.
macro_rules! hand_on_events {
    () => {
        "matched AS (
            SELECT t.id AS trigger_id, h.*,
                -- This is the most events that may wait for one trigger.
                t.backlog + row_number() OVER (PARTITION BY t.id ORDER BY h.at) <= 10000 AS fits
            FROM listening t
            JOIN happened h ON h.tenant_id = t.tenant_id AND h.at >= t.created_at
                AND h.kind = ANY(t.events)
                AND (h.tool_id = ANY(t.tool_names) OR h.tool_id ^@ ANY(t.tool_prefixes))
        ),
        handed_on AS (
            INSERT INTO trigger_events (
                trigger_id, kind, execution_id, tool_id, tool_version, attempts, fallbacks
            )
            SELECT trigger_id, kind, execution_id, tool_id, tool_version, attempts, fallbacks
            FROM matched
            WHERE fits
            ORDER BY at
        ),
        dropped AS (
            UPDATE triggers t
            SET dropped_events = t.dropped_events
                + (SELECT count(*) FROM matched WHERE trigger_id = t.id AND NOT fits)
            WHERE t.id = ANY(ARRAY(SELECT DISTINCT trigger_id FROM matched WHERE NOT fits))
        )"
    };
}

pub(super) use {hand_on_events, listening_triggers};
