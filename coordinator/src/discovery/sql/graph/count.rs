//! Adds finished executions to the usage statistics. The statement that counts a batch also deletes
//! it, so each execution counts once.

use chrono::{DateTime, Utc};
use toolbus_infra::postgres::execution::{open_outcome, parse_outcome};
use toolbus_infra::postgres::{Store, StoreError, StoredCall, column};
use toolbus_schemas::{Outcome, TenantId};
use uuid::Uuid;

/// A larger call or outcome is counted, but nothing is learned from its content.
const MAX_READ_BYTES: i32 = 256 * 1024;

#[derive(Debug, sqlx_macros::FromRow)]
pub(crate) struct Batch {
    id: i64,
    pub age_seconds: f64,
    /// The executions to learn from: workflows, and successful calls with an intent.
    pub learnable: Vec<Uuid>,
}

pub(crate) async fn oldest_batch(store: &Store) -> Result<Option<Batch>, StoreError> {
    const OLDEST: &str = "
        -- Workflows run in the coordinators' pool, whose name is empty.
        SELECT id, extract(epoch FROM now() - at)::float8 AS age_seconds,
            ARRAY(SELECT id FROM executions WHERE id = ANY(p.executions) AND call IS NOT NULL
            AND (teaches AND status = 'success' OR pool = '' AND attempts > 0)) AS learnable
        FROM graph_pending p ORDER BY id LIMIT 1";
    Ok(store.fetch_all(sqlx::query_as(OLDEST)).await?.pop())
}

/// Returns the age of the oldest finished call that has not been counted, whether or not it is in a
/// batch yet.
pub(crate) async fn lag_seconds(store: &Store) -> Result<f64, StoreError> {
    const LAG: &str = "
        SELECT coalesce(
            extract(
                epoch FROM clock_timestamp() - least(
                    (SELECT at FROM graph_pending ORDER BY id LIMIT 1),
                    (
                        SELECT ready_at
                        FROM audit_pending
                        WHERE execution_id IS NOT NULL
                        ORDER BY id
                        LIMIT 1
                    )
                )
            ),
            0
        )::float8";
    Ok(store
        .fetch_all_reporting(sqlx::query_as(LAG))
        .await?
        .pop()
        .map_or(0.0, |(seconds,)| seconds))
}

/// A finished call whose intent or workflow steps can be learned from.
#[derive(sqlx_macros::FromRow)]
pub(crate) struct LearnableCall {
    id: Uuid,
    pub tenant_id: TenantId,
    pub tool_id: String,
    pub tool_ref: Uuid,
    /// The caller's key id if there is one, and otherwise its agent. The key comes first because
    /// its holder may name any agent.
    pub caller: String,
    pub created_at: DateTime<Utc>,
    pub teaches: bool,
    call: Vec<u8>,
    /// Selected only for a workflow.
    outcome: Option<Vec<u8>>,
}

impl LearnableCall {
    pub fn open(&mut self, store: &Store) -> Option<(StoredCall, Option<Outcome>)> {
        let call = StoredCall::open(&store.vault, self.id, std::mem::take(&mut self.call)).ok()?;
        Some((
            call,
            self.outcome
                .take()
                .map(|stored| parse_outcome(&open_outcome(&store.vault, self.id, stored))),
        ))
    }
}

pub(crate) async fn read_learnable_calls(
    store: &Store,
    ids: &[Uuid],
) -> Result<Vec<LearnableCall>, StoreError> {
    const READ: &str = "
        SELECT id, tenant_id, tool_id, tool_ref,
            coalesce(key_id::text, agent_did, '') AS caller,
            created_at, call,
            teaches AND status = 'success' AS teaches,
            CASE WHEN pool = '' AND octet_length(outcome) <= $2 THEN outcome END AS outcome
        FROM executions
        WHERE id = ANY($1) AND tool_ref IS NOT NULL AND octet_length(call) <= $2";
    store
        .fetch_all_reporting(sqlx::query_as(READ).bind(ids).bind(MAX_READ_BYTES))
        .await
}

/// In one run of a workflow, `tool_id` waited for `depends_on`.
pub(crate) struct Dependency {
    pub tenant_id: TenantId,
    pub tool_id: String,
    pub depends_on: String,
}

/// Counts a batch and deletes it. A call that was refused, cancelled before it started, or given
/// another call's outcome does not count as a use of its tool.
pub(crate) async fn count_batch(
    store: &Store,
    batch: &Batch,
    dependencies: &[Dependency],
) -> Result<(), StoreError> {
    const COUNT: &str = r#"
        WITH taken AS (DELETE FROM graph_pending WHERE id = $1 RETURNING executions),
        finished AS (
            SELECT id, tenant_id, tool_id COLLATE "C", tool_version, agent_did COLLATE "C",
                session_id COLLATE "C", project_id COLLATE "C", parent_id, created_at,
                finished_at, status,
                attempts > 0 AS ran,
                status NOT IN ('success', 'cancelled') AS failed,
                coalesce(1000 * date_part('epoch', finished_at - started_at), 0) AS ms,
                handed_on_by,
                wait IS NOT DISTINCT FROM 'idempotency_key' AS is_repeat
            FROM executions
            WHERE id = ANY((SELECT executions FROM taken)::uuid[])
        ),
        -- The overview's series: calls in steps of ten seconds, by band of latency.
        pulsed AS (
            INSERT INTO pulse AS p
            SELECT tenant_id,
                date_bin('10 s', finished_at, 'epoch'),
                ceil(
                    2 * ln(
                        greatest(1, 1000 * date_part('epoch', finished_at - created_at))
                    ) / ln(2.0::float8)
                ),
                count(*),
                count(*) FILTER (WHERE failed),
                count(*) FILTER (WHERE status = 'success' AND NOT ran AND NOT is_repeat)
            FROM finished
            WHERE finished_at > now() - interval '1 d'
            GROUP BY 1, 2, 3
            ON CONFLICT (tenant_id, at, band)
            DO UPDATE SET calls = p.calls + excluded.calls,
                failures = p.failures + excluded.failures,
                cached = p.cached + excluded.cached
        ),
        calls AS (
            SELECT *
            FROM finished
            WHERE tool_version IS NOT NULL AND (ran OR status = 'success') AND NOT is_repeat
        ),
        -- A tool that handed a call to its fallback counts as one failed use.
        uses AS (
            SELECT tenant_id, tool_id, tool_version, agent_did, finished_at, ran, failed, ms
            FROM calls
            UNION ALL
            SELECT tenant_id,
                split_part(tool, '@', 1) COLLATE "C",
                split_part(tool, '@', 2),
                agent_did, finished_at, false, true, 0
            FROM finished, unnest(handed_on_by) AS tool
        ),
        by_day AS (
            INSERT INTO tool_days AS d
            SELECT tenant_id, tool_id,
                (finished_at AT TIME ZONE 'UTC')::date,
                tool_version,
                count(*),
                count(*) FILTER (WHERE failed),
                count(*) FILTER (WHERE ran),
                sum(ms)
            FROM uses
            GROUP BY 1, 2, 3, 4
            ON CONFLICT (tenant_id, tool_id, day, version)
            DO UPDATE SET calls = d.calls + excluded.calls,
                failures = d.failures + excluded.failures,
                runs = d.runs + excluded.runs,
                duration_ms = d.duration_ms + excluded.duration_ms
        ),
        in_sessions AS (
            SELECT tenant_id, session_id, tool_id, created_at AS at, id
            FROM calls
            WHERE session_id IS NOT NULL AND parent_id IS NULL AND tool_id <> 'search_tools'
        ),
        -- Each call with the one before it in its session, which may be from an earlier batch.
        pairs AS (
            SELECT tenant_id,
                lag(tool_id) OVER session AS source,
                tool_id,
                at - lag(at) OVER session AS gap
            FROM (
                SELECT *
                FROM in_sessions
                UNION ALL
                SELECT t.*, NULL
                FROM session_tails t
                WHERE (tenant_id, session_id) IN (SELECT tenant_id, session_id FROM in_sessions)
            ) known
            WINDOW session AS (
                PARTITION BY tenant_id, session_id ORDER BY id IS NOT NULL, at, id
            )
        ),
        -- The last call of each session, for the next batch's pairs.
        tails AS (
            INSERT INTO session_tails
            SELECT DISTINCT ON (tenant_id, session_id) tenant_id, session_id, tool_id, at
            FROM in_sessions
            ORDER BY tenant_id, session_id, at DESC, id DESC
            ON CONFLICT (tenant_id, session_id)
            DO UPDATE SET tool_id = excluded.tool_id, at = excluded.at
        ),
        -- A recommendation is followed if its agent calls one of its tools within ten minutes.
        followed AS (
            UPDATE offers
            SET is_followed = true
            WHERE NOT is_followed
                AND id = ANY(ARRAY(
                    SELECT o.id
                    FROM calls c,
                        LATERAL (
                            SELECT id, tools
                            FROM offers
                            WHERE (tenant_id, project_id, agent_did)
                                    = (c.tenant_id, c.project_id, c.agent_did)
                                AND at BETWEEN c.created_at - interval '10 min' AND c.created_at
                            ORDER BY at DESC
                            LIMIT 1
                        ) o
                    WHERE c.project_id IS NOT NULL
                        AND c.agent_did IS NOT NULL
                        AND c.tool_id = ANY(o.tools)
                ))
            RETURNING tenant_id, project_id, experiment, arm
        ),
        scored AS (
            UPDATE experiment_arms a
            SET followed = a.followed + f.count
            FROM (SELECT *, count(*) FROM followed GROUP BY 1, 2, 3, 4) f
            WHERE (a.tenant_id, a.project_id, a.experiment, a.arm)
                = (f.tenant_id, f.project_id, f.experiment, f.arm)
        )
        INSERT INTO edges AS e (
            tenant_id, kind, source, target, calls, failures, duration_ms, weight
        )
        SELECT tenant_id, kind, source, tool_id,
            count(*),
            count(*) FILTER (WHERE failed),
            sum(ms),
            count(*)
        FROM (
            SELECT tenant_id, 'uses' AS kind, '' COLLATE "C" AS source, tool_id, failed, ms
            FROM uses
            UNION ALL
            SELECT tenant_id, 'uses', agent_did, tool_id, failed, ms
            FROM uses
            WHERE agent_did <> ''
            UNION ALL
            SELECT tenant_id, 'followed_by', source, tool_id, false, 0
            FROM pairs
            WHERE source <> tool_id AND gap < interval '1 h'
            UNION ALL
            SELECT tenant_id, 'depends_on', tool_id, needed, false, 0
            FROM taken,
                unnest($2::text[], $3::text[], $4::text[]) AS d(tenant_id, tool_id, needed)
        ) seen
        GROUP BY 1, 2, 3, 4
        ORDER BY 1, 2, 3, 4
        ON CONFLICT (tenant_id, kind, source, target)
        DO UPDATE SET calls = e.calls + excluded.calls,
            failures = e.failures + excluded.failures,
            duration_ms = e.duration_ms + excluded.duration_ms,
            weight = e.weight + excluded.weight,
            weighed_at = CASE WHEN e.weight = 0 THEN now() ELSE e.weighed_at END,
            revision = e.revision + 1,
            mirror = 0"#;
    let rows: Vec<_> = dependencies.iter().collect();
    let query = sqlx::query_as(COUNT)
        .bind(batch.id)
        .bind(column(&rows, |row| &row.tenant_id));
    store
        .execute(
            query
                .bind(column(&rows, |row| row.tool_id.as_str()))
                .bind(column(&rows, |row| row.depends_on.as_str())),
        )
        .await
}
