//! Calls that wait for approval.

use chrono::{DateTime, Utc};
use toolbus_infra::postgres::execution::columns;
use toolbus_infra::postgres::steps::AdmissionTerms;
use toolbus_infra::postgres::{Execution, Store, StoreError};
use toolbus_schemas::state::Wait;
use uuid::Uuid;

#[derive(Debug, sqlx::FromRow)]
pub(crate) struct PendingApproval {
    #[sqlx(flatten)]
    pub execution: Execution,
    pub expires_at: Option<DateTime<Utc>>,
}

/// Lists a tenant's calls that wait for approval, oldest first.
pub(crate) async fn list(
    store: &Store,
    tenant_id: &str,
    after: Uuid,
    limit: u32,
) -> Result<Vec<PendingApproval>, StoreError> {
    const LIST: &str = concat!(
        "SELECT ",
        columns!(),
        ", least(e.wait_until, e.expires_at) AS expires_at FROM executions e
        WHERE e.state = 'delayed' AND e.wait = 'approval' AND e.tenant_id = $1 AND e.id > $2 ORDER BY e.id LIMIT $3"
    );
    store
        .fetch_all(
            sqlx::query_as(LIST)
                .bind(tenant_id)
                .bind(after)
                .bind(i64::from(limit)),
        )
        .await
}

/// Lets an approved call proceed. Returns false if the call has changed, been cancelled or expired
/// meanwhile.
pub(crate) async fn approve(
    store: &Store,
    execution: &Execution,
    terms: &AdmissionTerms,
) -> Result<bool, StoreError> {
    const APPROVE: &str = "
        UPDATE executions SET state = CASE WHEN $5::text IS NULL THEN 'held' ELSE 'delayed' END, wait = $5,
            revision = revision + 1, wait_until = NULL, call = $3, cache_key = $4,
            due_at = least('infinity', CASE WHEN $5 IS NOT NULL THEN now() WHEN attempts = 0 THEN expires_at END),
            history = coalesce(history, '[]') || jsonb_build_object('at', now(), 'event', 'approved')
        WHERE id = $1 AND revision = $2 AND NOT cancel_requested
            AND least('infinity', wait_until, CASE WHEN attempts = 0 THEN expires_at END) > now()
        RETURNING 1";
    let query = sqlx::query_as(APPROVE)
        .bind(execution.id)
        .bind(execution.revision);
    Ok(store
        .fetch_optional::<()>(
            query
                .bind(&terms.call)
                .bind(&terms.cache_key)
                .bind(terms.wait.map(Wait::as_str)),
        )
        .await?
        .is_some())
}
