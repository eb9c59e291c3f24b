//! Records which tenants have an event stream in the broker, and when each was last read.

use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::TenantId;

/// Notes that the tenant's stream is being read, and returns its epoch.
pub(crate) async fn touch(store: &Store, tenant_id: &TenantId) -> Result<i64, StoreError> {
    const TOUCH: &str = "
        INSERT INTO event_streams (tenant_id, epoch) VALUES ($1, 1000 * date_part('epoch', now()))
        ON CONFLICT (tenant_id) DO UPDATE SET read_at = now() RETURNING epoch";
    store
        .fetch_number_reporting(sqlx::query_as(TOUCH).bind(tenant_id))
        .await
}

/// Returns the tenant and epoch of a batch of streams that nobody has read for a day.
pub(crate) async fn idle(store: &Store) -> Result<Vec<(TenantId, i64)>, StoreError> {
    store
        .fetch_all_reporting(sqlx::query_as(
            "SELECT tenant_id, epoch
            FROM event_streams
            WHERE read_at < now() - interval '1 d'
            LIMIT 100",
        ))
        .await
}

pub(crate) async fn forget(
    store: &Store,
    tenant_id: &TenantId,
    epoch: i64,
) -> Result<(), StoreError> {
    store
        .execute_reporting(
            sqlx::query_as("DELETE FROM event_streams WHERE tenant_id = $1 AND epoch = $2")
                .bind(tenant_id)
                .bind(epoch),
        )
        .await
}
