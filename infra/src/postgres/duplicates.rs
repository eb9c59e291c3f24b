//! Finds which execution holds an idempotency key, or the hash of a request that had no id.

use super::execution::columns;
use super::executions::ExecutionRecord;
use super::transitions::insert::NewExecution;
use super::{Store, StoreError};
use crate::crypto::vault::Hash;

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
        "UPDATE executions e
        SET twin = CASE WHEN $2 THEN e.twin ELSE coalesce(e.twin, $3) END,
            delivery_hash = CASE
                -- This is a redelivery, and the earlier call is recent.
                WHEN $2 AND (e.finished_at IS NULL OR e.finished_at > now() - interval '24 h')
                    THEN e.delivery_hash
                -- The earlier call was made from a redelivery, and this is its first delivery.
                WHEN e.expects_twin AND coalesce(e.twin, $3) = $3
                    AND e.created_at > now() - interval '1 h' THEN e.delivery_hash
            END
        WHERE e.delivery_hash = $1
        RETURNING ",
        columns!(),
        ", e.fingerprint, e.outcome, e.token_id, e.delivery_hash IS NOT NULL AS is_twin"
    );
    #[derive(sqlx_macros::FromRow)]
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
