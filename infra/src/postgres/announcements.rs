//! Records which of a finished call's messages the broker has confirmed.

use uuid::Uuid;

use super::{Store, StoreError, column};

/// Clears the due time of announced executions, and returns those that others wait for. The commit
/// does not wait for the disk: a lost mark only repeats the announcement.
pub async fn mark_announced(store: &Store, ids: &[Uuid]) -> Result<Vec<Uuid>, StoreError> {
    const MARK: &str = "
        WITH marked AS (
            -- The row is now history, so it drops what only served to run and answer the call. A
            -- failed call keeps its reply address, since it may be replayed.
            UPDATE executions
            SET due_at = NULL, written_by = NULL, rank_at = NULL, lock_key = NULL,
                cache_key = NULL, share = NULL,
                reply = CASE WHEN status = 'success' THEN '' ELSE reply END
            WHERE id = ANY($1)
                AND (SELECT set_config('synchronous_commit', 'off', true)) IS NOT NULL
            RETURNING id, awaited
        )
        SELECT id FROM marked WHERE awaited";
    Ok(store
        .fetch_all_on(&store.hot_path_pool, sqlx::query_as(MARK).bind(ids))
        .await?
        .into_iter()
        .map(|(id,)| id)
        .collect())
}

/// Which of a finished call's two messages the broker has confirmed.
#[derive(Clone, Copy, Debug, Default, sqlx_macros::FromRow)]
pub struct SentMessages {
    pub is_response_sent: bool,
    pub is_event_sent: bool,
}

/// Records which message was sent. The rows stay due, so that the other message is tried again.
pub async fn mark_partly_announced(
    store: &Store,
    rows: &[(Uuid, SentMessages)],
) -> Result<(), StoreError> {
    const MARK: &str = "
        UPDATE executions e
        SET is_response_sent = e.is_response_sent OR m.response,
            is_event_sent = e.is_event_sent OR m.event
        FROM unnest($1::uuid[], $2::bool[], $3::bool[]) AS m(id, response, event)
        WHERE e.id = ANY($1) AND e.id = m.id";
    let rows: Vec<_> = rows.iter().collect();
    let query = sqlx::query_as(MARK)
        .bind(column(&rows, |(id, _)| *id))
        .bind(column(&rows, |(_, sent)| sent.is_response_sent))
        .bind(column(&rows, |(_, sent)| sent.is_event_sent));
    store.execute(query).await
}
