//! Waiters for another request's outcome: later senders of the same id, and calls with the same
//! idempotency key.

use toolbus_schemas::json::to_bytes;
use uuid::Uuid;

use super::{Store, StoreError};
use crate::amqp::ReplyTo;

pub const BATCH_SIZE: usize = 32;

/// Notes that somebody waits for the execution, and adds `reply_to` to the senders that it must
/// answer. The update is ordered with the write that finishes the execution, so the waiter is woken
/// whichever commits first.
pub async fn add_waiter(
    store: &Store,
    execution_id: Uuid,
    reply_to: Option<&ReplyTo>,
) -> Result<(), StoreError> {
    const WAIT: &str = "
        WITH awaited AS (
            UPDATE executions SET awaited = true WHERE id = $1
            RETURNING status IS NOT NULL AS is_over
        ),
        added AS (
            INSERT INTO replies (execution_id, reply, due_at)
            SELECT $1, $2, now() + interval '5 s' FROM awaited WHERE $2::bytea IS NOT NULL
        )
        SELECT is_over FROM awaited";
    let is_over = store
        .fetch_optional(
            sqlx::query_as(WAIT)
                .bind(execution_id)
                .bind(reply_to.map(to_bytes)),
        )
        .await?;
    if is_over == Some((true,)) {
        wake_waiters(store, &[execution_id]).await
    } else {
        Ok(())
    }
}

/// Makes everything that waits for these finished executions due now.
pub async fn wake_waiters(store: &Store, finished: &[Uuid]) -> Result<(), StoreError> {
    const WAKE: &str = "
        WITH senders AS (
            UPDATE replies SET due_at = now()
            WHERE id = ANY(ARRAY(
                SELECT id FROM replies WHERE execution_id = ANY($1) FOR UPDATE SKIP LOCKED))
        )
        UPDATE executions SET due_at = now()
        WHERE id = ANY(ARRAY(
            SELECT id FROM executions WHERE waits_on = ANY($2) FOR UPDATE SKIP LOCKED))";
    if finished.is_empty() {
        return Ok(());
    }
    let keys: Vec<_> = finished.iter().map(|id| id.as_bytes().as_slice()).collect();
    store
        .execute(sqlx::query_as(WAKE).bind(finished).bind(keys))
        .await
}

#[derive(Debug, sqlx_macros::FromRow)]
pub struct PendingReply {
    pub id: i64,
    pub execution_id: Uuid,
    reply: Vec<u8>,
}

impl PendingReply {
    pub fn reply_to(&self) -> ReplyTo {
        serde_json::from_slice(&self.reply).unwrap_or_default()
    }
}

/// Takes due replies, which become due again unless they are removed.
pub async fn take_due(store: &Store) -> Result<Vec<PendingReply>, StoreError> {
    const TAKE: &str = "
        UPDATE replies SET due_at = now() + interval '5 s'
        WHERE id = ANY(ARRAY(
            SELECT id FROM replies WHERE due_at <= now()
            ORDER BY due_at
            LIMIT $1
            FOR UPDATE SKIP LOCKED))
        RETURNING id, execution_id, reply";
    store
        .fetch_all(sqlx::query_as(TAKE).bind(BATCH_SIZE as i64))
        .await
}

pub async fn remove(store: &Store, ids: &[i64]) -> Result<(), StoreError> {
    store
        .execute(sqlx::query_as("DELETE FROM replies WHERE id = ANY($1)").bind(ids))
        .await
}
