//! Requests to cancel. They only set a flag: the reconciler ends a waiting call, and the worker
//! ends a running one.

use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::TenantId;
use uuid::Uuid;

/// Keeps a cancel for a day, in case it overtook this caller's request. Both the insert and the
/// claim of an execution look for it, so it takes effect however the two race.
pub(crate) async fn record_early_cancel(
    store: &Store,
    tenant_id: &TenantId,
    invocation_id: &str,
    (agent_did, user_id): (Option<&str>, Option<&str>),
) -> Result<(), StoreError> {
    const REMEMBER: &str =
        "INSERT INTO cancellations (tenant_id, invocation_id, agent_did, user_id)
        VALUES ($1, $2, coalesce($3, ''), coalesce($4, '')) ON CONFLICT DO NOTHING";
    store
        .execute(
            sqlx::query_as(REMEMBER)
                .bind(tenant_id)
                .bind(invocation_id)
                .bind(agent_did)
                .bind(user_id),
        )
        .await
}

/// Flags an execution for cancellation. Returns false if it had already finished.
pub(crate) async fn request(store: &Store, id: Uuid) -> Result<bool, StoreError> {
    const REQUEST: &str = "
        UPDATE executions SET cancel_requested = true, due_at = CASE WHEN claim IS NULL THEN now() ELSE due_at END
        WHERE id = $1 AND status IS NULL RETURNING id";
    Ok(store
        .fetch_optional::<(Uuid,)>(sqlx::query_as(REQUEST).bind(id))
        .await?
        .is_some())
}
