//! Shares one process's memory and CPU among its tenants, so that no tenant's input can exhaust
//! them.
//!
//! There are three rules. Memory is reserved from a [`FairPool`] before it is used. Our own long
//! computations move off the async threads. Anything that a library computes from a tenant's text
//! runs in the [`Evaluator`].
//!
//! To avoid deadlock, a task that needs several of these resources takes them in the order of
//! [`Budget`]'s fields, and each only once.

pub mod evaluator;
mod pool;

use std::pin::pin;

pub use evaluator::Evaluator;
pub use pool::{FairPool, Reservation};
use tokio::task::block_in_place;
use toolbus_schemas::TenantId;
use toolbus_schemas::size::JsonSize;

/// JSON that takes less memory than this is parsed without a reservation of its own, so a request's
/// reservation must cover it.
pub const SMALL_WEIGHT: usize = 128 << 10;
/// How many long computations may run at once. One tenant gets at most half of them.
const COMPUTE_CONCURRENCY: usize = 4;

pub struct Budget {
    bytes: usize,
    /// Memory for requests, replies and running workflows.
    pub requests: FairPool,
    /// Memory for parsed JSON.
    pub parsing: FairPool,
    compute_slots: FairPool,
    pub evaluator: Evaluator,
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        Self {
            bytes,
            requests: FairPool::new(bytes / 2),
            parsing: FairPool::new(bytes / 4),
            compute_slots: FairPool::new(COMPUTE_CONCURRENCY),
            evaluator: Evaluator::default(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns the memory set aside for compiled tool definitions.
    pub fn catalog_bytes(&self) -> usize {
        self.bytes / 16 * 3
    }

    /// Returns the memory set aside for messages that have been prefetched from the broker and are
    /// waiting for their tenant's share.
    pub fn prefetch_bytes(&self) -> usize {
        self.bytes / 16
    }

    /// Runs `work` once there is memory for it. `work` may parse JSON of this size and copy it
    /// once.
    pub async fn with_parse_memory<T>(
        &self,
        tenant_id: &TenantId,
        size: JsonSize,
        work: impl Future<Output = T>,
    ) -> T {
        if size.weight() <= SMALL_WEIGHT {
            return work.await;
        }
        let _reservation = self.parsing.reserve(tenant_id, 2 * size.weight()).await;
        run_blocking(work).await
    }

    /// Runs `work` in one of the tenant's compute slots. `work` may be slow, but must bound its own
    /// time and memory.
    pub async fn run_cpu_bound<T>(&self, tenant_id: &TenantId, work: impl FnOnce() -> T) -> T {
        let _slot = self.compute_slots.reserve(tenant_id, 1).await;
        block_in_place(work)
    }

    pub fn report_metrics(&self) {
        metrics::gauge!("toolbus_memory_budget_bytes").set(self.bytes as f64);
        for (name, pool) in [("requests", &self.requests), ("parsing", &self.parsing)] {
            metrics::gauge!("toolbus_memory_reserved_bytes", "pool" => name)
                .set(pool.held() as f64);
        }
    }
}

/// Runs a future that blocks its thread. Each time it is polled, the thread's other tasks move to
/// another thread.
pub async fn run_blocking<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    std::future::poll_fn(|context| block_in_place(|| work.as_mut().poll(context))).await
}
