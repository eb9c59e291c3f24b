//! Limits each tenant's concurrent searches, so that one tenant cannot monopolize the embedding
//! model or the database.

use std::sync::Arc;
use std::time::Duration;

use moka::sync::Cache;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use toolbus_schemas::{CallError, Code, TenantId};

const CONCURRENCY_PER_TENANT: usize = 3;
const WAIT_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) struct SearchLimiter(Cache<TenantId, Arc<Semaphore>>);

impl Default for SearchLimiter {
    fn default() -> Self {
        Self(Cache::builder().time_to_idle(4 * WAIT_TIMEOUT).build())
    }
}

impl SearchLimiter {
    pub(super) async fn acquire(
        &self,
        tenant_id: &TenantId,
    ) -> Result<OwnedSemaphorePermit, CallError> {
        let permits = self
            .0
            .get_with_by_ref(tenant_id, || Semaphore::new(CONCURRENCY_PER_TENANT).into());
        let permit = tokio::time::timeout(WAIT_TIMEOUT, permits.acquire_owned())
            .await
            .ok()
            .and_then(Result::ok);
        permit.ok_or_else(|| {
            CallError::new(
                Code::TOO_MANY_CALLS,
                "the tenant has too many searches under way: ask again later",
            )
        })
    }
}
