//! Internal calls: the child calls by which a worker has the coordinators read documents, or mirror
//! and restore checkpoints. Only a coordinator can admit the calls of tools that this takes.
//!
//! They are claimed, leased and finished like any call, but are never announced or audited. The
//! row is deleted once its outcome has been read.

use std::time::Duration;

use toolbus_schemas::Outcome;
use toolbus_schemas::bridge::DocumentContext;
use toolbus_schemas::json::to_bytes;
use uuid::Uuid;

use super::execution::{open_outcome, parse_outcome};
use super::{Store, StoreError};
use crate::crypto::vault::Vault;

/// A coordinator has this long for one internal call.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// Seals which documents the internal call `id` is to read.
pub fn seal_request(vault: &Vault, id: Uuid, wanted: &DocumentContext) -> Vec<u8> {
    vault.seal(id.as_bytes(), to_bytes(wanted))
}

pub fn open_request(vault: &Vault, id: Uuid, sealed: Vec<u8>) -> Option<DocumentContext> {
    serde_json::from_slice(&vault.open(id.as_bytes(), sealed).ok()?).ok()
}

/// Returns the call's outcome and deletes the call, once it has finished.
pub async fn take_outcome(store: &Store, id: Uuid) -> Result<Option<Outcome>, StoreError> {
    const TAKE: &str = "
        DELETE FROM executions WHERE id = $1 AND is_internal AND status IS NOT NULL
        RETURNING outcome";
    let row = store
        .fetch_optional::<(Vec<u8>,)>(sqlx::query_as(TAKE).bind(id))
        .await?;
    Ok(row.map(|(sealed,)| parse_outcome(&open_outcome(&store.vault, id, sealed))))
}

/// Whether the call has yet to be claimed, for the first time or again.
pub async fn is_waiting(store: &Store, id: Uuid) -> Result<bool, StoreError> {
    const FIND: &str = "SELECT 1 FROM executions WHERE id = $1 AND state = 'delayed'";
    Ok(store
        .fetch_optional::<()>(sqlx::query_as(FIND).bind(id))
        .await?
        .is_some())
}

/// Deletes those of `ids` whose outcome no worker will read: a mirror's, and any other that has
/// lain there for longer than a worker waits.
pub async fn delete_unread(store: &Store, ids: &[Uuid]) -> Result<(), StoreError> {
    const DELETE: &str = "
        DELETE FROM executions
        WHERE id = ANY($1) AND is_internal AND status IS NOT NULL
            AND (purpose = 'mirror_checkpoint' OR finished_at < now() - interval '2 min')";
    store.execute(sqlx::query_as(DELETE).bind(ids)).await
}
