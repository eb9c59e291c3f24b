//! Inserts new executions, each in its first state.

use std::collections::BTreeSet;
use std::time::Duration;

use chrono::{DateTime, Utc};
use toolbus_schemas::state::{Purpose, State};
use toolbus_schemas::workflow::child_prefix;
use toolbus_schemas::{Name, Outcome};
use uuid::Uuid;

use crate::crypto::vault::Hash;
use crate::postgres::execution::seal_outcome;
use crate::postgres::{COORDINATOR_POOL, Execution, Store, StoreError, column};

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
    /// Set while the call waits for its `run_at`.
    pub run_at: Option<DateTime<Utc>>,
    /// The row is inserted only while its parent is at this revision, so that an attempt which has
    /// lost its lease makes no more calls.
    pub parent_revision: Option<i32>,
    /// The call's parent has a place in the window and only waits, so this call needs none.
    pub takes_parents_place: bool,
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
            run_at: None,
            parent_revision: None,
            takes_parents_place: false,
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

#[derive(Debug, sqlx_macros::FromRow)]
pub struct Inserted {
    pub id: Uuid,
    /// This is `held` if a cancel arrived first, whatever state was asked for. The reconciler then
    /// ends the call.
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
        WITH inserted AS (
            INSERT INTO executions (
                id, tenant_id, invocation_id, key_id, agent_did, user_id, session_id, project_id,
                tool_id, tool_version, tool_ref, pool, fingerprint, idempotency_hash, delivery_hash,
                expects_twin, lock_key, cache_key, reply, call, metadata, wait, waits_on,
                error_code, token_id, share, parent_id, teaches, context_hash, asked_version,
                is_compensation, purpose, awaits_hooks, wait_until,
                rank_at, expires_at, cancel_requested, state, outcome, status, finished_at, due_at
            )
            SELECT
                id, tenant_id, invocation_id, key_id, agent_did, user_id, session_id, project_id,
                tool_id, tool_version, tool_ref, pool, fingerprint, idempotency_hash, delivery_hash,
                expects_twin, lock_key, cache_key, reply, call, metadata, wait, waits_on,
                error_code, token_id, share, parent_id, teaches, context_hash, asked_version,
                is_compensation, nullif(purpose, 'call'), awaits_hooks, run_at,
                coalesce(run_at, now()) - head_start * interval '1 s',
                x.expires_at,
                x.is_cancelled,
                CASE WHEN x.is_cancelled THEN 'held' ELSE state END,
                CASE WHEN NOT x.is_cancelled THEN outcome END,
                CASE WHEN NOT x.is_cancelled THEN status END,
                CASE WHEN NOT x.is_cancelled AND state = 'finished' THEN now() END,
                CASE
                    WHEN x.is_cancelled THEN now()
                    WHEN state = 'held' THEN coalesce(x.expires_at, 'infinity')
                    WHEN state = 'queued' THEN least(x.expires_at, now() + $30 * interval '1 s')
                    ELSE coalesce(run_at, now() + interval '5 s')
                END
            FROM unnest(
                $1::uuid[], $2::text[], $3::text[], $4::uuid[], $5::text[], $6::text[],
                $7::text[], $8::text[], $9::text[], $10::text[], $11::uuid[], $12::text[],
                $13::bytea[], $14::bytea[], $15::bytea[], $16::bool[], $17::bytea[],
                $18::bytea[], $19::bytea[], $20::bytea[], $21::bytea[], $22::text[], $23::bytea[],
                $24::float8[], $25::float8[], $26::text[], $27::bytea[], $28::text[], $29::text[],
                $32::text[], $33::jsonb[], $34::uuid[], $35::bool[], $36::bytea[], $37::text[],
                $38::bool[], $39::text[], $40::bool[], $41::timestamptz[], $42::int[]
            ) AS n(
                id, tenant_id, invocation_id, key_id, agent_did, user_id,
                session_id, project_id, tool_id, tool_version, tool_ref, pool,
                fingerprint, idempotency_hash, delivery_hash, expects_twin, lock_key,
                cache_key, reply, call, metadata, wait, waits_on,
                head_start, expires_in, state, outcome, status, error_code,
                token_id, share, parent_id, teaches, context_hash, asked_version,
                is_compensation, purpose, awaits_hooks, run_at, parent_revision
            ),
            LATERAL (
                SELECT coalesce(n.run_at, now()) + n.expires_in * interval '1 s' AS expires_at,
                    -- A cancel can arrive before its request.
                    n.error_code IS NULL AND (
                        SELECT true FROM cancellations c
                        WHERE (c.tenant_id, c.invocation_id, c.agent_did, c.user_id) = (
                            n.tenant_id, n.invocation_id,
                            coalesce(n.agent_did, ''), coalesce(n.user_id, ''))
                    ) IS NOT NULL AS is_cancelled
                OFFSET 0
            ) x
            WHERE (SELECT count(pg_advisory_xact_lock(hash)) FROM unnest($31::bigint[]) hash) >= 0
                -- The lock orders this with the reaping of the parent's lease: either its next
                -- attempt finds this row, or the row is not inserted.
                AND (n.parent_revision IS NULL OR (
                    SELECT p.revision = n.parent_revision FROM executions p
                    WHERE p.id = n.parent_id FOR SHARE))
            ON CONFLICT DO NOTHING
            RETURNING id, state, created_at
        ),
        audited AS (
            INSERT INTO audit_pending (execution_id)
            SELECT id FROM inserted WHERE state = 'finished'
        )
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
    let executions = column(&rows, |row| &row.execution);
    let query = sqlx::query_as(INSERT)
        .bind(column(&executions, |execution| execution.id))
        .bind(column(&executions, |execution| &execution.tenant_id))
        .bind(column(&executions, |execution| {
            execution.invocation_id.as_str()
        }))
        .bind(column(&executions, |execution| execution.key_id))
        .bind(column(&executions, |execution| {
            execution.agent_did.as_deref()
        }))
        .bind(column(&executions, |execution| {
            execution.user_id.as_deref()
        }))
        .bind(column(&executions, |execution| {
            execution.session_id.as_deref()
        }))
        .bind(column(&executions, |execution| {
            execution.project_id.as_deref()
        }))
        .bind(column(&executions, |execution| execution.tool_id.as_str()))
        .bind(column(&executions, |execution| {
            execution.tool_version.as_deref()
        }))
        .bind(column(&executions, |execution| execution.tool_ref))
        .bind(column(&rows, |row| row.pool.as_str()))
        .bind(column(&rows, |row| row.fingerprint.as_slice()))
        .bind(column(&rows, |row| row.idempotency_hash.as_deref()))
        .bind(column(&rows, |row| row.delivery_hash.as_deref()))
        .bind(column(&rows, |row| {
            row.is_redelivered && row.delivery_hash.is_some()
        }))
        .bind(column(&executions, |execution| {
            execution.lock_key.as_deref()
        }))
        .bind(column(&executions, |execution| {
            execution.cache_key.as_deref()
        }))
        .bind(column(&executions, |execution| execution.reply.as_slice()))
        .bind(column(&rows, |row| row.call.as_deref()))
        .bind(column(&executions, |execution| {
            execution.sealed_metadata(&store.vault)
        }))
        .bind(column(&executions, |execution| execution.wait.as_deref()))
        .bind(column(&rows, |row| {
            row.leader
                .as_ref()
                .map(|leader| leader.as_bytes().as_slice())
        }))
        .bind(column(&rows, |row| {
            f64::from(row.priority) * SECONDS_PER_PRIORITY
        }))
        .bind(column(&rows, |row| row.expires_in_seconds))
        .bind(column(&executions, |execution| execution.state.as_str()))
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
        .bind(column(&executions, |execution| {
            execution.share.as_ref().map(sqlx::types::Json)
        }))
        .bind(column(&executions, |execution| execution.parent_id))
        .bind(column(&rows, |row| row.has_learnable_intent))
        .bind(column(&rows, |row| row.context_hash.as_slice()))
        .bind(column(&rows, |row| row.asked_version.as_deref()))
        .bind(column(&rows, |row| row.is_compensation))
        .bind(column(&executions, |execution| execution.purpose.as_str()))
        .bind(column(&executions, |execution| execution.awaits_hooks))
        .bind(column(&rows, |row| row.run_at))
        .bind(column(&rows, |row| row.parent_revision));
    store.fetch_all_on(&store.hot_path_pool, query).await
}

/// Records an internal call of `parent`, which is due for a coordinator at once. Repeating this
/// with the same `id` changes nothing.
pub async fn insert_internal(
    store: &Store,
    id: Uuid,
    parent: &Execution,
    purpose: Purpose,
    sealed_request: Option<&[u8]>,
) -> Result<(), StoreError> {
    const INSERT: &str = "
        INSERT INTO executions (
            id, tenant_id, invocation_id, parent_id, purpose, call, lock_key, pool,
            is_internal, tool_id, fingerprint, reply, state, wait, rank_at, due_at
        )
        VALUES (
            $1, $2, $3, $4, $5, $6, $7, $8,
            true, '', '', '', 'delayed', 'coordinator', now(), now()
        )
        ON CONFLICT DO NOTHING";
    // The mirrors of one call share a lock, so that no earlier state overtakes a later one.
    let lock_key =
        (purpose == Purpose::MirrorCheckpoint).then_some(parent.id.as_bytes().as_slice());
    let query = sqlx::query_as(INSERT)
        .bind(id)
        .bind(&parent.tenant_id)
        .bind(format!("{}{}", child_prefix(parent.id), id.simple()))
        .bind(parent.id)
        .bind(purpose.as_str())
        .bind(sealed_request)
        .bind(lock_key)
        .bind(COORDINATOR_POOL);
    store.execute(query).await
}
