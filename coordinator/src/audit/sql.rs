//! The audit trail's rows: entries that wait to be sealed, each tenant's hash chain, and the
//! chains' heads.
//!
//! A chain is stored in blocks of consecutive entries, and read through the view `audit_entries`.
//! Only `first_seq` is indexed, so each read also bounds that.

use std::time::Duration;

use chrono::{DateTime, NaiveDate, Utc};
use serde::Serialize;
use serde_json::Value;
use sqlx::types::Json;
use toolbus_infra::crypto::vault::Hash;
use toolbus_infra::postgres::execution::{open_outcome, parse_outcome};
use toolbus_infra::postgres::{Execution, Store, StoreError, column};
use toolbus_schemas::audit::AuditEntry;
use toolbus_schemas::{CallError, Outcome, TenantId};
use uuid::Uuid;

use super::trigger_events::{hand_on_events, listening_triggers};

pub(crate) const BATCH_SIZE: usize = 1000;
/// The most entries in one block. Reads rely on it, so it must never be lowered.
const MAX_BLOCK_ENTRIES: i64 = 250;

/// Queues entries for the next sealing, which adds them to their tenants' chains.
pub(crate) async fn enqueue(
    store: &Store,
    entries: &[(TenantId, AuditEntry)],
) -> Result<(), StoreError> {
    let entries: Vec<_> = entries.iter().collect();
    let query = sqlx::query_as(
        "INSERT INTO audit_pending (tenant_id, entry)
        SELECT *
        FROM unnest($1::text[], $2::jsonb[])",
    );
    store
        .execute(
            query
                .bind(column(&entries, |each| each.0.as_str()))
                .bind(column(&entries, |each| Json(&each.1))),
        )
        .await
}

/// Queues the entries of calls that have begun to wait for approval, and hands their events to the
/// triggers.
pub(crate) async fn enqueue_approval_requests(
    store: &Store,
    entries: &[(&Execution, AuditEntry)],
) -> Result<(), StoreError> {
    const ENQUEUE: &str = concat!(
        "WITH ",
        listening_triggers!("$1"),
        ",
        happened AS (
            SELECT *, 'tool.execution.approval_required' AS kind, now() AS at
            FROM unnest(
                $1::text[], $3::uuid[], $4::text[], $5::text[], $6::int[], $7::int[], $8::text[]
            ) AS n(tenant_id, execution_id, tool_id, tool_version, attempts, fallbacks, purpose)
            WHERE purpose IN ('call', 'preset')
        ),
        ",
        hand_on_events!(),
        "
        INSERT INTO audit_pending (tenant_id, entry)
        SELECT *
        FROM unnest($1::text[], $2::jsonb[])"
    );
    let entries: Vec<_> = entries.iter().collect();
    let calls = column(&entries, |each| each.0);
    let query = sqlx::query_as(ENQUEUE)
        .bind(column(&calls, |call| call.tenant_id.as_str()))
        .bind(column(&entries, |each| Json(&each.1)))
        .bind(column(&calls, |call| call.id))
        .bind(column(&calls, |call| call.tool_id.as_str()))
        .bind(column(&calls, |call| call.tool_version.as_deref()))
        .bind(column(&calls, |call| call.attempts))
        .bind(column(&calls, |call| call.fallbacks))
        .bind(column(&calls, |call| call.purpose.as_str()));
    store.execute(query).await
}

/// Queues an entry for a change that is about to be made, and returns its id. The entry is sealed
/// as it stands unless [`replace_provisional`] replaces it within `grace`.
pub(crate) async fn enqueue_provisional(
    store: &Store,
    tenant_id: &TenantId,
    entry: &AuditEntry,
    timeout: Duration,
) -> Result<i64, StoreError> {
    const FORETELL: &str = "
        INSERT INTO audit_pending (tenant_id, entry, ready_at)
        VALUES ($1, $2, now() + $3 * interval '1 s')
        RETURNING id";
    let query = sqlx::query_as(FORETELL)
        .bind(tenant_id)
        .bind(Json(entry))
        .bind(timeout.as_secs_f64());
    Ok(store
        .fetch_optional::<(i64,)>(query)
        .await?
        .ok_or(sqlx::Error::RowNotFound)?
        .0)
}

/// Replaces a provisional entry with the final one.
pub(crate) async fn replace_provisional(
    store: &Store,
    change_id: i64,
    tenant_id: &TenantId,
    entry: &AuditEntry,
) -> Result<(), StoreError> {
    const CONCLUDE: &str = "WITH replaced AS (DELETE FROM audit_pending WHERE id = $1)
        INSERT INTO audit_pending (tenant_id, entry) VALUES ($2, $3)";
    store
        .execute(
            sqlx::query_as(CONCLUDE)
                .bind(change_id)
                .bind(tenant_id)
                .bind(Json(entry)),
        )
        .await
}

/// A row that waits to be sealed: either a complete `entry`, or the facts of a finished call.
#[derive(Debug, sqlx_macros::FromRow)]
pub(crate) struct PendingAuditEntry {
    pub id: i64,
    pub tenant_id: TenantId,
    #[sqlx(json(nullable))]
    pub entry: Option<AuditEntry>,
    pub at: DateTime<Utc>,
    execution_id: Option<Uuid>,
    pub invocation_id: Option<String>,
    pub key_id: Option<Uuid>,
    pub token_id: Option<String>,
    pub agent_did: Option<String>,
    pub user_id: Option<String>,
    pub project_id: Option<String>,
    pub tool_id: Option<String>,
    pub tool_version: Option<String>,
    pub status: Option<String>,
    pub error_code: Option<String>,
    pub was_admitted: bool,
    pub duration_ms: i64,
    /// The outcome, only for a call that failed without running. Any other error may quote a tool's
    /// output.
    outcome: Option<Vec<u8>>,
}

impl PendingAuditEntry {
    pub fn take_refusal(&mut self, store: &Store) -> Option<CallError> {
        let Outcome { error, .. } = parse_outcome(&open_outcome(
            &store.vault,
            self.execution_id?,
            self.outcome.take()?,
        ));
        error
    }
}

/// Returns the oldest entries that are ready, except those that have been so for longer than
/// `lookback`.
pub(crate) async fn pending(
    store: &Store,
    lookback: Option<Duration>,
) -> Result<Vec<PendingAuditEntry>, StoreError> {
    const PENDING: &str = "
        SELECT p.id,
            coalesce(p.tenant_id, e.tenant_id, '') AS tenant_id,
            p.entry,
            p.ready_at AS at,
            p.execution_id, e.invocation_id, e.key_id, e.token_id, e.agent_did, e.user_id,
            e.project_id, e.tool_id, e.tool_version, e.status, e.error_code,
            e.call IS NOT NULL AS was_admitted,
            coalesce(
                1000 * extract(epoch FROM e.finished_at - e.started_at), 0
            )::bigint AS duration_ms,
            CASE
                WHEN e.error_code IS NOT NULL
                    AND e.attempts = 0
                    AND e.wait IS DISTINCT FROM 'idempotency_key'
                THEN e.outcome
            END AS outcome
        FROM (
            SELECT * FROM audit_pending
            WHERE ready_at BETWEEN coalesce(now() - $2 * interval '1 s', '-infinity') AND now()
            ORDER BY ready_at, id
            LIMIT $1
        ) p
        LEFT JOIN executions e ON e.id = p.execution_id
        ORDER BY p.ready_at, p.id";
    let query = sqlx::query_as(PENDING)
        .bind(BATCH_SIZE as i64)
        .bind(lookback.map(|span| span.as_secs_f64()));
    store.fetch_all(query).await
}

/// The end of a tenant's chain. A new chain ends at 0, with an empty link.
#[derive(Clone, Debug, PartialEq, sqlx_macros::FromRow)]
pub(crate) struct ChainHead {
    pub tenant_id: TenantId,
    pub seq: i64,
    pub link: Hash,
}

/// Returns the tenants' heads. If somebody has moved a head back, `seq` still follows the last
/// entry, so that sealing goes on and verification fails.
pub(crate) async fn heads(
    store: &Store,
    tenants: &[&TenantId],
) -> Result<Vec<ChainHead>, StoreError> {
    const HEADS: &str = "
        SELECT t AS tenant_id,
            coalesce(h.link, '') AS link,
            greatest(0, h.seq, (
                SELECT first_seq + length(hashes) / 20 - 1 FROM audit
                WHERE tenant_id = t ORDER BY first_seq DESC LIMIT 1
            )) AS seq
        FROM unnest($1::text[]) t
        LEFT JOIN audit_heads h ON h.tenant_id = t";
    store.fetch_all(sqlx::query_as(HEADS).bind(tenants)).await
}

/// The start of a tenant's chain: it begins after `seq`, with `link`. `mark` proves that a
/// coordinator set it.
#[derive(Clone, Debug, Default, sqlx_macros::FromRow)]
pub(crate) struct ChainFloor {
    pub seq: i64,
    pub link: Hash,
    pub mark: Hash,
}

pub(crate) async fn floor(store: &Store, tenant_id: &TenantId) -> Result<ChainFloor, StoreError> {
    const FLOOR: &str = "
        SELECT floor_seq AS seq, floor_link AS link, floor_mark AS mark
        FROM audit_heads
        WHERE tenant_id = $1";
    Ok(store
        .fetch_optional(sqlx::query_as(FLOOR).bind(tenant_id))
        .await?
        .unwrap_or_default())
}

/// Returns the tenants whose chain's first entry was sealed before `cutoff`.
pub(crate) async fn tenants_with_entries_before(
    store: &Store,
    cutoff: &str,
) -> Result<Vec<TenantId>, StoreError> {
    const OLDER: &str = r#"
        SELECT tenant_id
        FROM audit_heads h
        WHERE (
            SELECT entry ->> 'sealed_at'
            FROM audit_entries a
            WHERE a.tenant_id = h.tenant_id AND a.seq = h.floor_seq + 1
                AND a.first_seq BETWEEN h.floor_seq - $2 AND h.floor_seq + 1
            LIMIT 1
        ) COLLATE "C" < $1"#;
    Ok(store
        .fetch_all_reporting(sqlx::query_as(OLDER).bind(cutoff).bind(MAX_BLOCK_ENTRIES))
        .await?
        .into_iter()
        .map(|(id,)| id)
        .collect())
}

/// Moves the floor from `from` to `to` and deletes the blocks that are wholly beneath it, unless
/// another coordinator has moved it.
pub(crate) async fn raise_floor(
    store: &Store,
    tenant_id: &TenantId,
    from: i64,
    to: &ChainFloor,
) -> Result<(), StoreError> {
    const RAISE: &str = "
        WITH raised AS (
            UPDATE audit_heads
            SET floor_seq = $3, floor_link = $4, floor_mark = $5
            WHERE tenant_id = $1 AND floor_seq = $2
            RETURNING 1
        )
        DELETE FROM audit
        WHERE tenant_id = $1 AND first_seq BETWEEN $2 - $6 AND $3
            AND first_seq + length(hashes) / 20 - 1 <= $3
            AND EXISTS (SELECT FROM raised)";
    store
        .execute(
            sqlx::query_as(RAISE)
                .bind(tenant_id)
                .bind(from)
                .bind(to.seq)
                .bind(&to.link)
                .bind(&to.mark)
                .bind(MAX_BLOCK_ENTRIES),
        )
        .await
}

#[derive(Debug, sqlx_macros::FromRow)]
pub(crate) struct AuditRow {
    pub tenant_id: TenantId,
    pub seq: i64,
    pub hash: Hash,
    pub entry: Value,
}

#[derive(Debug, Serialize)]
pub(crate) struct ProjectUsageDelta {
    pub tenant_id: TenantId,
    pub project_id: String,
    pub day: NaiveDate,
    pub tool_id: String,
    pub agent_did: String,
    pub calls: i64,
    pub failed: i64,
    pub duration_ms: i64,
}

/// Moves `pending` into the chains, all or nothing. If another coordinator has taken one of those
/// entries or extended one of those chains, the statement violates a constraint and fails. It also
/// hands the finished calls to the usage graph and to the triggers.
pub(crate) async fn seal(
    store: &Store,
    pending: &[i64],
    rows: &[AuditRow],
    heads: &[ChainHead],
    usage: &[ProjectUsageDelta],
) -> Result<(), StoreError> {
    const SEAL: &str = concat!(
        "WITH taken AS (
            DELETE FROM audit_pending WHERE id = ANY($1) RETURNING id, execution_id, ready_at
        ),
        ",
        listening_triggers!("$6"),
        ",
        happened AS MATERIALIZED (
            SELECT e.tenant_id, e.id AS execution_id, e.tool_id, e.tool_version, e.attempts,
                e.fallbacks, taken.ready_at AS at,
                CASE WHEN e.error_code IS NULL
                    THEN 'tool.execution.completed' ELSE 'tool.execution.failed' END AS kind
            FROM taken, LATERAL (SELECT * FROM executions WHERE id = taken.execution_id OFFSET 0) e
            -- No call is read unless a trigger listens.
            WHERE EXISTS (SELECT FROM listening)
                AND coalesce(e.purpose, 'call') IN ('call', 'preset')
        ),
        ",
        hand_on_events!(),
        ",
        graphed AS (
            INSERT INTO graph_pending (executions)
            SELECT array_agg(execution_id)
            FROM taken
            WHERE execution_id IS NOT NULL
            HAVING count(*) > 0
        ),
        moved AS (
            INSERT INTO audit_heads
            SELECT *
            FROM unnest($6::text[], $7::bigint[], $8::bytea[])
            ON CONFLICT (tenant_id)
            DO UPDATE SET seq = excluded.seq, link = excluded.link
        ),
        counted AS (
            INSERT INTO project_usage AS u
            SELECT n.*
            FROM jsonb_populate_recordset(NULL::project_usage, $9) n
            WHERE (
                SELECT true
                FROM projects p
                WHERE p.tenant_id = n.tenant_id AND p.id = n.project_id
            )
            ON CONFLICT (tenant_id, project_id, day, tool_id, agent_did)
            DO UPDATE SET calls = u.calls + excluded.calls,
                failed = u.failed + excluded.failed,
                duration_ms = u.duration_ms + excluded.duration_ms
        )
        INSERT INTO audit
        SELECT tenant_id,
            CASE WHEN (SELECT count(*) FROM taken) = cardinality($1) THEN first_seq END,
            hashes, entries
        FROM unnest(
            $2::text[], $3::bigint[], $4::bytea[], $5::jsonb[]
        ) AS n(tenant_id, first_seq, hashes, entries)"
    );
    let mut rows: Vec<_> = rows.iter().collect();
    rows.sort_by_key(|row| (&row.tenant_id, row.seq));
    let blocks: Vec<_> = rows
        .chunk_by(|a, b| a.tenant_id == b.tenant_id)
        .flat_map(|chain| chain.chunks(MAX_BLOCK_ENTRIES as usize))
        .collect();
    let blocks: Vec<_> = blocks.iter().collect();
    let heads: Vec<_> = heads.iter().collect();
    let query = sqlx::query_as(SEAL)
        .bind(pending)
        .bind(column(&blocks, |block| &block[0].tenant_id))
        .bind(column(&blocks, |block| block[0].seq))
        .bind(column(&blocks, |block| {
            column(block, |row| row.hash.as_slice()).concat()
        }))
        .bind(column(&blocks, |block| {
            Json(column(block, |row| &row.entry))
        }))
        .bind(column(&heads, |head| &head.tenant_id))
        .bind(column(&heads, |head| head.seq))
        .bind(column(&heads, |head| head.link.as_slice()))
        .bind(Json(usage));
    store.execute(query).await
}

/// Returns a batch of the entries after `after`, up to and including `last`, oldest first.
pub(crate) async fn range(
    store: &Store,
    tenant_id: &TenantId,
    after: i64,
    last: i64,
) -> Result<Vec<AuditRow>, StoreError> {
    const RANGE: &str = "
        SELECT * FROM audit_entries
        WHERE tenant_id = $1 AND seq > $2 AND seq <= $3
            -- The batch is counted from the next block, so that it also gets past a gap.
            AND first_seq BETWEEN $2 - $4 AND $5 + coalesce((
                SELECT first_seq FROM audit WHERE tenant_id = $1 AND first_seq > $2
                ORDER BY first_seq LIMIT 1
            ), $2)
        ORDER BY seq";
    let query = sqlx::query_as(RANGE)
        .bind(tenant_id)
        .bind(after.clamp(0, last))
        .bind(last)
        .bind(MAX_BLOCK_ENTRIES)
        .bind(BATCH_SIZE as i64);
    store.fetch_all(query).await
}

#[derive(Debug)]
pub(crate) struct AuditFilter {
    /// A JSON object of the fields that an entry must have, with equal values.
    pub fields: Value,
    pub text: Option<String>,
    pub since: Option<String>,
    pub until: Option<String>,
}

/// Searches the entries in `seqs`, newest first.
pub(crate) async fn search(
    store: &Store,
    tenant_id: &TenantId,
    seqs: std::ops::Range<i64>,
    search: &AuditFilter,
    limit: u32,
) -> Result<Vec<AuditRow>, StoreError> {
    const SEARCH: &str = r#"
        SELECT * FROM audit_entries
        WHERE tenant_id = $1 AND first_seq > $2 - $9 AND first_seq < $3
            AND seq >= $2 AND seq < $3 AND entry @> $4
            AND ($5::text IS NULL OR strpos(lower(entry::text), lower($5)) > 0)
            AND ($6::text IS NULL OR (entry ->> 'at') COLLATE "C" >= $6)
            AND ($7::text IS NULL OR (entry ->> 'at') COLLATE "C" < $7)
        ORDER BY first_seq DESC, seq DESC LIMIT $8"#;
    let query = sqlx::query_as(SEARCH)
        .bind(tenant_id)
        .bind(seqs.start)
        .bind(seqs.end)
        .bind(&search.fields);
    store
        .fetch_all(
            query
                .bind(&search.text)
                .bind(&search.since)
                .bind(&search.until)
                .bind(i64::from(limit))
                .bind(MAX_BLOCK_ENTRIES),
        )
        .await
}
