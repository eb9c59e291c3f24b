//! The documents that a call has read through the document bridge, pinned so that it reads the same
//! text again.

use toolbus_infra::crypto::vault::Hash;
use toolbus_infra::postgres::{Store, StoreError};
use uuid::Uuid;

pub(super) async fn get(
    store: &Store,
    execution_id: Uuid,
    key: &Hash,
) -> Result<Option<String>, StoreError> {
    let query = sqlx::query_as("SELECT content FROM pins WHERE execution_id = $1 AND key = $2");
    let stored = store
        .fetch_optional::<(Vec<u8>,)>(query.bind(execution_id).bind(key))
        .await?;
    Ok(stored.and_then(|(stored,)| open(store, key, stored)))
}

/// Pins `text`, and returns the text that is in effect: the first that was pinned under this key.
pub(super) async fn put(
    store: &Store,
    execution_id: Uuid,
    key: &Hash,
    text: String,
) -> Result<String, StoreError> {
    const PUT: &str = "INSERT INTO pins VALUES ($1, $2, $3) ON CONFLICT DO NOTHING RETURNING 1";
    let content = store.vault.seal(key, text.clone().into_bytes());
    match store
        .fetch_optional::<()>(
            sqlx::query_as(PUT)
                .bind(execution_id)
                .bind(key)
                .bind(content),
        )
        .await?
    {
        Some(()) => Ok(text),
        None => Ok(get(store, execution_id, key).await?.unwrap_or(text)),
    }
}

/// Copies the pins of the call `from` to the call that resumes it.
pub(super) async fn inherit(store: &Store, heir: Uuid, from: Uuid) -> Result<(), StoreError> {
    const COPY: &str = "INSERT INTO pins SELECT $1, key, content FROM pins WHERE execution_id = $2
        AND NOT EXISTS (SELECT FROM pins WHERE execution_id = $1) ON CONFLICT DO NOTHING";
    store
        .execute(sqlx::query_as(COPY).bind(heir).bind(from))
        .await
}

fn open(store: &Store, key: &Hash, stored: Vec<u8>) -> Option<String> {
    String::from_utf8(store.vault.open(key, stored).ok()?).ok()
}
