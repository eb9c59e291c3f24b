//! Limits each tenant's concurrent searches, so that one tenant cannot monopolize the embedding model or the database.

use std::sync::Arc;
use std::time::Duration;

use moka::sync::Cache;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use toolbus_schemas::{CallError, Code};

const AT_ONCE: usize = 3;
const PATIENCE: Duration = Duration::from_secs(15);

pub(crate) struct Turns(Cache<String, Arc<Semaphore>>);

impl Default for Turns {
    fn default() -> Self {
        Self(Cache::builder().time_to_idle(4 * PATIENCE).build())
    }
}

impl Turns {
    pub(super) async fn take(&self, tenant_id: &str) -> Result<OwnedSemaphorePermit, CallError> {
        let turns = self.0.get_with_by_ref(tenant_id, || Semaphore::new(AT_ONCE).into());
        let turn = tokio::time::timeout(PATIENCE, turns.acquire_owned()).await.ok().and_then(Result::ok);
        turn.ok_or_else(|| {
            CallError::new(Code::TOO_MANY_CALLS, "the tenant has too many searches under way: ask again later")
        })
    }
}
