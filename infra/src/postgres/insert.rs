//! Inserts new executions, and finds which execution holds an idempotency key, or the hash of a
//! request that had no id.

use std::collections::BTreeSet;
use std::time::Duration;

use chrono::{DateTime, Utc};
use toolbus_schemas::state::State;
use toolbus_schemas::{Name, Outcome};
use uuid::Uuid;

use super::execution::{columns, seal_outcome};
use super::executions::ExecutionRecord;
use super::{Execution, Store, StoreError, column};
use crate::crypto::vault::Hash;

/// One step of priority is worth this much waiting, so that no priority starves.
const SECONDS_PER_PRIORITY: f64 = 30.0;
const DEFAULT_PRIORITY: u8 = 5;

#[derive(Clone, Debug)]
pub struct NewExecution {
    pub execution: Execution,
    pub token_id: Option<String>,
    pub pool: String,
    pub priority: u8,
    pub expires_in_seconds: Option<f64>,
    pub fingerprint: Hash,
    /// The hash of the request's `tool_context`, or empty if it has none.
    pub context_hash: Hash,
    /// The version or the range that the request named.
    pub asked_version: Option<String>,
    pub idempotency_hash: Option<Hash>,
    pub delivery_hash: Option<Hash>,
    pub is_redelivered: bool,
    /// The request passed every check, though it may since have been refused for lack of capacity.
    pub passed_checks: bool,
    /// The call has an intent that the search may learn from.
    pub has_learnable_intent: bool,
    /// The call undoes a step of its parent, and so runs even though the parent has been cancelled.
    pub is_compensation: bool,
    /// The execution whose outcome this one shares.
    pub leader: Option<Uuid>,
    pub call: Option<Vec<u8>>,
    pub outcome: Option<Outcome>,
}

impl NewExecution {
    /// Creates a row that has passed no checks, in the default pool and with the default priority.
    pub fn new(execution: Execution, fingerprint: Hash) -> Self {
        Self {
            execution,
            token_id: None,
            pool: Name::default_pool().to_string(),
            priority: DEFAULT_PRIORITY,
            expires_in_seconds: None,
            fingerprint,
            context_hash: Hash::new(),
            asked_version: None,
            idempotency_hash: None,
            delivery_hash: None,
            is_redelivered: false,
            passed_checks: false,
            has_learnable_intent: false,
            is_compensation: false,
            leader: None,
            call: None,
            outcome: None,
        }
    }
}

#[derive(Debug, sqlx::FromRow)]
pub struct Inserted {
    pub id: Uuid,
    /// This is `held` if a cancel arrived first, whatever state was asked for. The reconciler then
    /// ends the call.
    #[sqlx(try_from = "String")]
    pub state: State,
    pub created_at: DateTime<Utc>,
}

/// Inserts the rows that conflict with no existing row. A queued one is due again after
/// `dispatch_timeout`.
pub async fn insert_all(
    store: &Store,
    rows: &[&NewExecution],
    dispatch_timeout: Duration,
) -> Result<Vec<Inserted>, StoreError> {
    const INSERT: &str = "
        WITH inserted AS (INSERT INTO executions (id, tenant_id, invocation_id, key_id, agent_did, user_id, session_id, project_id,
            tool_id, tool_version, tool_ref, pool, fingerprint, idempotency_hash, delivery_hash, expects_twin, lock_key,
            cache_key, reply, call, metadata, wait, waits_on, rank_at, expires_at, cancel_requested, state, outcome,
            status, error_code, token_id, share, parent_id, teaches, context_hash, asked_version, is_compensation,
            finished_at, due_at)
        SELECT id, tenant_id, invocation_id, key_id, agent_did, user_id, session_id, project_id,
            tool_id, tool_version, tool_ref, pool, fingerprint, idempotency_hash, delivery_hash, expects_twin, lock_key,
            cache_key, reply, call, metadata, wait, waits_on, now() - head_start * interval '1 s', x.expires_at, x.cancel,
            CASE WHEN x.cancel THEN 'held' ELSE state END,
            CASE WHEN NOT x.cancel THEN outcome END,
            CASE WHEN NOT x.cancel THEN status END,
            error_code, token_id, share, parent_id, teaches, context_hash, asked_version, is_compensation,
            CASE WHEN NOT x.cancel AND state = 'finished' THEN now() END,
            CASE WHEN x.cancel THEN now()
                WHEN state = 'held' THEN coalesce(x.expires_at, 'infinity')
                WHEN state = 'queued' THEN least(x.expires_at, now() + $30 * interval '1 s')
                ELSE now() + interval '5 s' END
        FROM unnest($1::uuid[], $2::text[], $3::text[], $4::uuid[], $5::text[], $6::text[], $7::text[], $8::text[],
            $9::text[], $10::text[], $11::uuid[], $12::text[], $13::bytea[], $14::bytea[], $15::bytea[], $16::bool[],
            $17::bytea[], $18::bytea[], $19::bytea[], $20::bytea[], $21::bytea[], $22::text[], $23::bytea[],
            $24::float8[], $25::float8[], $26::text[], $27::bytea[], $28::text[], $29::text[], $32::text[], $33::jsonb[], $34::uuid[],
            $35::bool[], $36::bytea[], $37::text[], $38::bool[])
            AS n(id, tenant_id, invocation_id, key_id, agent_did, user_id, session_id, project_id,
            tool_id, tool_version, tool_ref, pool, fingerprint, idempotency_hash, delivery_hash, expects_twin,
            lock_key, cache_key, reply, call, metadata, wait, waits_on,
            head_start, expires_in, state, outcome, status, error_code, token_id, share, parent_id, teaches,
            context_hash, asked_version, is_compensation),
        LATERAL (SELECT now() + n.expires_in * interval '1 s' AS expires_at,
            n.error_code IS NULL AND (SELECT true FROM cancellations c
                WHERE (c.tenant_id, c.invocation_id, c.agent_did, c.user_id)
                    = (n.tenant_id, n.invocation_id, coalesce(n.agent_did, ''), coalesce(n.user_id, ''))
            ) IS NOT NULL AS cancel OFFSET 0) x
        WHERE (SELECT count(pg_advisory_xact_lock(hash)) FROM unnest($31::bigint[]) AS hash) >= 0
        ON CONFLICT DO NOTHING
        RETURNING id, state, created_at),
        audited AS (INSERT INTO audit_pending (execution_id) SELECT id FROM inserted WHERE state = 'finished')
        SELECT * FROM inserted";
    // Two batches that meet the same ids in opposite orders would deadlock.
    let mut rows = rows.to_vec();
    rows.sort_by_key(|row| (&row.execution.tenant_id, &row.execution.invocation_id));
    // Sorting the rows orders only one unique key, so the other two are locked first with advisory
    // locks, in their own order.
    let hashes = rows
        .iter()
        .flat_map(|row| [&row.idempotency_hash, &row.delivery_hash])
        .flatten();
    let hashes: BTreeSet<_> = hashes
        .filter_map(|hash| hash.first_chunk().copied().map(i64::from_le_bytes))
        .collect();
    let heads = column(&rows, |row| &row.execution);
    let query = sqlx::query_as(INSERT)
        .bind(column(&heads, |head| head.id))
        .bind(column(&heads, |head| head.tenant_id.as_str()))
        .bind(column(&heads, |head| head.invocation_id.as_str()))
        .bind(column(&heads, |head| head.key_id))
        .bind(column(&heads, |head| head.agent_did.as_deref()))
        .bind(column(&heads, |head| head.user_id.as_deref()))
        .bind(column(&heads, |head| head.session_id.as_deref()))
        .bind(column(&heads, |head| head.project_id.as_deref()))
        .bind(column(&heads, |head| head.tool_id.as_str()))
        .bind(column(&heads, |head| head.tool_version.as_deref()))
        .bind(column(&heads, |head| head.tool_ref))
        .bind(column(&rows, |row| row.pool.as_str()))
        .bind(column(&rows, |row| row.fingerprint.as_slice()))
        .bind(column(&rows, |row| row.idempotency_hash.as_deref()))
        .bind(column(&rows, |row| row.delivery_hash.as_deref()))
        .bind(column(&rows, |row| {
            row.is_redelivered && row.delivery_hash.is_some()
        }))
        .bind(column(&heads, |head| head.lock_key.as_deref()))
        .bind(column(&heads, |head| head.cache_key.as_deref()))
        .bind(column(&heads, |head| head.reply.as_slice()))
        .bind(column(&rows, |row| row.call.as_deref()))
        .bind(column(&heads, |head| head.sealed_metadata(&store.vault)))
        .bind(column(&heads, |head| head.wait.as_deref()))
        .bind(column(&rows, |row| {
            row.leader
                .as_ref()
                .map(|leader| leader.as_bytes().as_slice())
        }))
        .bind(column(&rows, |row| {
            f64::from(row.priority) * SECONDS_PER_PRIORITY
        }))
        .bind(column(&rows, |row| row.expires_in_seconds))
        .bind(column(&heads, |head| head.state.as_str()))
        .bind(column(&rows, |row| {
            Some(seal_outcome(
                &store.vault,
                row.execution.id,
                row.outcome.as_ref()?,
            ))
        }))
        .bind(column(&rows, |row| {
            row.outcome
                .as_ref()
                .map(|outcome| outcome.status().as_str())
        }))
        .bind(column(&rows, |row| {
            Some(row.outcome.as_ref()?.error.as_ref()?.code.to_string())
        }))
        .bind(dispatch_timeout.as_secs_f64())
        .bind(Vec::from_iter(hashes))
        .bind(column(&rows, |row| row.token_id.as_deref()))
        .bind(column(&heads, |head| {
            head.share.as_ref().map(sqlx::types::Json)
        }))
        .bind(column(&heads, |head| head.parent_id))
        .bind(column(&rows, |row| row.has_learnable_intent))
        .bind(column(&rows, |row| row.context_hash.as_slice()))
        .bind(column(&rows, |row| row.asked_version.as_deref()))
        .bind(column(&rows, |row| row.is_compensation));
    store.fetch_all_on(&store.hot_path_pool, query).await
}

/// Returns the execution that holds an idempotency key. One that finished more than a day ago gives
/// the key up instead.
pub async fn idempotency_holder(
    store: &Store,
    hash: &Hash,
) -> Result<Option<ExecutionRecord>, StoreError> {
    const HOLDER: &str = concat!(
        "WITH lapsed AS (UPDATE executions SET idempotency_hash = NULL
            WHERE idempotency_hash = $1 AND finished_at < now() - interval '24 h' RETURNING id)
        SELECT ",
        columns!(),
        ", e.fingerprint, e.outcome, e.context_hash, e.asked_version FROM executions e
        WHERE e.idempotency_hash = $1 AND NOT EXISTS (SELECT FROM lapsed)"
    );
    Ok(store
        .fetch_optional::<ExecutionRecord>(sqlx::query_as(HOLDER).bind(hash))
        .await?
        .map(|found| found.decrypted(store)))
}

/// Returns the execution that a request without an id duplicates: one with the same hash, where
/// either delivery is marked as redelivered. If there is none, the hash is freed for the new call.
pub async fn find_redelivery_original(
    store: &Store,
    row: &NewExecution,
) -> Result<Option<ExecutionRecord>, StoreError> {
    const TWIN: &str = concat!(
        "UPDATE executions e SET twin = CASE WHEN $2 THEN e.twin ELSE coalesce(e.twin, $3) END,
            delivery_hash = CASE WHEN $2 AND (e.finished_at IS NULL OR e.finished_at > now() - interval '24 h')
                OR e.expects_twin AND coalesce(e.twin, $3) = $3 AND e.created_at > now() - interval '1 h'
                THEN e.delivery_hash END
        WHERE e.delivery_hash = $1
        RETURNING ",
        columns!(),
        ", e.fingerprint, e.outcome, e.token_id, e.delivery_hash IS NOT NULL AS is_twin"
    );
    #[derive(sqlx::FromRow)]
    struct Holder {
        #[sqlx(flatten)]
        found: ExecutionRecord,
        is_twin: bool,
    }
    let query = sqlx::query_as(TWIN)
        .bind(&row.delivery_hash)
        .bind(row.is_redelivered)
        .bind(row.execution.id);
    let holder: Option<Holder> = store.fetch_optional(query).await?;
    Ok(holder
        .filter(|holder| holder.is_twin)
        .map(|holder| holder.found.decrypted(store)))
}
