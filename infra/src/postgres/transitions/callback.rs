//! The outcome that a webhook's receiver has sent back. It may arrive while the worker still holds
//! the call.

use toolbus_schemas::Outcome;
use uuid::Uuid;

use crate::postgres::execution::{open_outcome, parse_outcome, seal_outcome};
use crate::postgres::{Store, StoreError};

/// Stores a callback's outcome. Returns false unless it is the first callback and the call is
/// unfinished.
///
/// The call becomes due at once, at a new revision. That voids anything decided without knowing of
/// the callback, such as a longer wait or a failed delivery.
pub async fn put(store: &Store, execution: Uuid, outcome: &Outcome) -> Result<bool, StoreError> {
    const PUT: &str = "
        UPDATE executions
        SET callback = $2, revision = revision + 1, state = 'delayed', wait = 'callback',
            claim = NULL, due_at = now()
        WHERE id = $1 AND callback IS NULL AND status IS NULL RETURNING 1";
    Ok(store
        .fetch_optional::<()>(sqlx::query_as(PUT).bind(execution).bind(seal_outcome(
            &store.vault,
            execution,
            outcome,
        )))
        .await?
        .is_some())
}

pub async fn get(store: &Store, execution: Uuid) -> Result<Option<Outcome>, StoreError> {
    let query =
        sqlx::query_as("SELECT callback FROM executions WHERE id = $1 AND callback IS NOT NULL")
            .bind(execution);
    Ok(store
        .fetch_optional(query)
        .await?
        .map(|(sealed,)| parse_outcome(&open_outcome(&store.vault, execution, sealed))))
}
