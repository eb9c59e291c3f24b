//! What the readers of event streams share: a broker connection, and the limits on their number.

use std::sync::Arc;

use moka::sync::Cache;
use tokio::sync::{Mutex, Semaphore};
use toolbus_infra::amqp::BrokerConnection;
use toolbus_schemas::TenantId;

pub(super) const MAX_READERS: usize = 1024;
pub(super) const MAX_READERS_PER_TENANT: usize = 64;
const MAX_TRACKED_TENANTS: u64 = 10_000;

pub(crate) struct EventReaders {
    pub(super) link: Mutex<Option<BrokerConnection>>,
    pub(super) slots: Arc<Semaphore>,
    /// Limits the database lookups for readers that may see only their own calls.
    pub(super) lookups: Semaphore,
    pub(super) tenant_slots: Cache<TenantId, Arc<Semaphore>>,
}

impl Default for EventReaders {
    fn default() -> Self {
        Self {
            link: Mutex::default(),
            slots: Semaphore::new(MAX_READERS).into(),
            lookups: Semaphore::new(1),
            tenant_slots: Cache::new(MAX_TRACKED_TENANTS),
        }
    }
}
