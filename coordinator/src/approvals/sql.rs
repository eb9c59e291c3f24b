//! Calls that wait for approval.

use chrono::{DateTime, Utc};
use toolbus_infra::postgres::execution::columns;
use toolbus_infra::postgres::{Execution, Store, StoreError};
use toolbus_schemas::TenantId;
use uuid::Uuid;

#[derive(Debug, sqlx_macros::FromRow)]
pub(crate) struct PendingApproval {
    #[sqlx(flatten)]
    pub execution: Execution,
    pub expires_at: Option<DateTime<Utc>>,
}

/// Lists a tenant's calls that wait for approval, oldest first.
pub(crate) async fn list(
    store: &Store,
    tenant_id: &TenantId,
    after: Uuid,
    limit: u32,
) -> Result<Vec<PendingApproval>, StoreError> {
    const LIST: &str = concat!(
        "SELECT ",
        columns!(),
        ", least(e.wait_until, e.expires_at) AS expires_at FROM executions e
        WHERE e.state = 'delayed' AND e.wait = 'approval'
            AND e.tenant_id = $1 AND e.id > $2
        ORDER BY e.id LIMIT $3"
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
