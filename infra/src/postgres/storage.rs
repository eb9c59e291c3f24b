//! How much each tenant stores. Triggers keep the count.

use toolbus_schemas::TenantId;
use toolbus_schemas::api::StorageKind;

use super::{Store, StoreError};

pub(crate) async fn used_bytes(
    store: &Store,
    tenant_id: &TenantId,
    kind: StorageKind,
) -> Result<u64, StoreError> {
    const USED: &str = "
        SELECT coalesce(sum(bytes), 0)::bigint FROM storage_use
        WHERE tenant_id = $1 AND kind = $2";
    let used = store
        .fetch_optional::<(i64,)>(sqlx::query_as(USED).bind(tenant_id).bind(kind.as_str()))
        .await?;
    Ok(used.map_or(0, |(bytes,)| bytes.max(0).unsigned_abs()))
}

/// Returns the tenant, the kind and the bytes, for every tenant that stores anything.
pub(crate) async fn used_by_all_tenants(
    store: &Store,
) -> Result<Vec<(TenantId, String, i64)>, StoreError> {
    const ALL: &str = "
        SELECT tenant_id, kind, sum(bytes)::bigint FROM storage_use
        WHERE tenant_id <> ''
        GROUP BY 1, 2";
    store.fetch_all_reporting(sqlx::query_as(ALL)).await
}

/// Sums the triggers' rows into one for each tenant and kind. Only one coordinator does so at a
/// time.
pub async fn compact(store: &Store) -> Result<(), StoreError> {
    const MERGE: &str = "
        WITH merged AS (
            DELETE FROM storage_use
            WHERE (SELECT pg_try_advisory_xact_lock('storage_use'::regclass::oid::bigint))
                AND (tenant_id, kind) IN (
                    SELECT tenant_id, kind FROM storage_use GROUP BY 1, 2 HAVING count(*) > 1)
            RETURNING tenant_id, kind, bytes
        )
        INSERT INTO storage_use (tenant_id, kind, bytes)
        SELECT tenant_id, kind, sum(bytes) FROM merged GROUP BY 1, 2";
    store.execute_reporting(sqlx::query_as(MERGE)).await
}
