//! Takes the executions whose due time has come, and deletes those that are past their retention.

use std::time::Duration;

use toolbus_infra::postgres::announcements::SentMessages;
use toolbus_infra::postgres::execution::columns;
use toolbus_infra::postgres::executions::ExecutionRecord;
use toolbus_infra::postgres::{Store, StoreError};
use uuid::{Builder, Uuid};

pub(crate) const BATCH_SIZE: usize = 256;

#[derive(Debug, sqlx_macros::FromRow)]
pub(crate) struct DueExecution {
    #[sqlx(flatten)]
    pub record: ExecutionRecord,
    pub claim: Option<Uuid>,
    pub waits_on: Option<Vec<u8>>,
    pub is_restored: bool,
    #[sqlx(flatten)]
    pub sent: SentMessages,
    pub is_expired: bool,
    pub has_wait_timed_out: bool,
    pub is_run_by_coordinator: bool,
}

/// Takes due executions for this coordinator alone.
///
/// Taking raises the revision, so a worker whose lease has expired can write nothing more. It also
/// sets a new due time in case this coordinator dies. That time grows for an announcement that the
/// broker keeps refusing.
///
/// Expired leases are taken only if `may_reap`, and only once the database has been committing for
/// `lease`: before that, their workers could not have renewed them. Finished executions are taken
/// only if `may_announce`. Rows that have been due for longer than `lookback` are skipped.
pub(crate) async fn take(
    store: &Store,
    may_reap: bool,
    may_announce: bool,
    lease: Duration,
    lookback: Option<Duration>,
) -> Result<Vec<DueExecution>, StoreError> {
    const TAKE: &str = concat!(
        "WITH due AS (
            SELECT id, due_at,
                coalesce(octet_length(outcome), 0) + coalesce(octet_length(metadata), 0) AS bytes
            FROM executions
            WHERE due_at <= now() AND (status IS NULL OR $4)
                AND due_at >= coalesce(now() - $5 * interval '1 s', '-infinity')
                -- A coordinator's call is only suspended when its lease lapses, which is safe.
                AND (claim IS NULL OR pool = '' OR $1 AND (
                    SELECT beat_at > now() - interval '3 s'
                        AND greatest(steady_since, pg_postmaster_start_time())
                            + $2 * interval '1 s' <= now()
                    FROM heartbeat))
            ORDER BY due_at LIMIT $3 FOR UPDATE SKIP LOCKED
        )
        UPDATE executions e
        SET revision = e.revision + 1,
            due_at = now() + least(
                greatest(interval '5 s', now() - e.finished_at), interval '10 min')
        -- The batch ends once it holds 16 MiB.
        WHERE e.id = ANY(ARRAY(
            SELECT id
            FROM (SELECT id, sum(bytes) OVER (ORDER BY due_at, id) - bytes AS before FROM due) sized
            WHERE before < 16 * 1024 * 1024))
        RETURNING ",
        columns!(),
        ", e.fingerprint, e.outcome, e.claim, e.waits_on, e.is_restored,
            e.is_response_sent, e.is_event_sent,
            e.pool = '' AS is_run_by_coordinator,
            coalesce(e.expires_at <= now(), false) AS is_expired,
            coalesce(e.wait_until <= now(), false) AS has_wait_timed_out"
    );
    let query = sqlx::query_as(TAKE)
        .bind(may_reap)
        .bind(lease.as_secs_f64())
        .bind(BATCH_SIZE as i64)
        .bind(may_announce)
        .bind(lookback.map(|span| span.as_secs_f64()));
    let taken: Vec<DueExecution> = store.fetch_all(query).await?;
    Ok(taken
        .into_iter()
        .map(|row| DueExecution {
            record: row.record.decrypted(store),
            ..row
        })
        .collect())
}

/// Deletes one batch of executions that finished more than `retention` ago, along with old cancels,
/// old MCP sessions and the rows of dead workers. No execution is deleted while audit sealing is
/// behind. Returns how many executions it deleted.
pub(crate) async fn delete_past_retention(
    store: &Store,
    retention: Duration,
) -> Result<i64, StoreError> {
    const SWEEP: &str = "
        WITH workers AS (DELETE FROM worker_pools WHERE alive_until < now() - interval '1 h'),
        cancels AS (DELETE FROM cancellations WHERE created_at < now() - interval '24 h'),
        sessions AS (DELETE FROM mcp_sessions WHERE used_at < now() - interval '7 d'),
        gone AS (
            DELETE FROM executions WHERE id = ANY(ARRAY(
                SELECT id FROM executions
                WHERE id < $1 AND due_at IS NULL AND finished_at < now() - $2 * interval '1 s'
                    -- An unfinished parent is rebuilt from its children.
                    AND NOT EXISTS (SELECT FROM executions p
                        WHERE p.id = executions.parent_id AND p.status IS NULL)
                    AND NOT EXISTS (SELECT FROM audit_pending
                        WHERE ready_at < now() - interval '1 h')
                ORDER BY id LIMIT 5000 FOR UPDATE SKIP LOCKED))
            RETURNING id
        ),
        artifacts AS (
            UPDATE artifacts SET expires_at = least(expires_at, now())
            WHERE execution_id = ANY(ARRAY(SELECT id FROM gone))
        ),
        pins AS (DELETE FROM pins WHERE execution_id = ANY(ARRAY(SELECT id FROM gone))),
        checkpoints AS (
            DELETE FROM checkpoints WHERE execution_id = ANY(ARRAY(SELECT id FROM gone))
        )
        SELECT count(*) FROM gone";
    // An id begins with its creation time, so the primary key also finds the old rows.
    let cutoff_ms = chrono::Utc::now()
        .timestamp_millis()
        .unsigned_abs()
        .saturating_sub(retention.as_millis() as u64);
    let youngest: Uuid = Builder::from_unix_timestamp_millis(cutoff_ms, &[0; 10]).into_uuid();
    let gone = store
        .fetch_optional(
            sqlx::query_as(SWEEP)
                .bind(youngest)
                .bind(retention.as_secs_f64()),
        )
        .await?;
    Ok(gone.map_or(0, |(count,)| count))
}
