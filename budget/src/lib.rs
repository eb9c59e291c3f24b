//! Shares the memory and the CPU of one process among its tenants, so that no tenant's input can exhaust it.
//!
//! There are three rules. Memory is reserved from a [`Pool`] before it is used. Our own long computations leave the
//! threads that serve others. What a library computes from a tenant's text runs in the [`Evaluator`].
//!
//! Whoever needs several of these takes them in the order of [`Budget`]'s fields, and each only once, so no two
//! tasks can wait for each other.

pub mod evaluator;
mod pool;

use std::pin::pin;

pub use evaluator::Evaluator;
pub use pool::{Pool, Reservation};
use tokio::task::block_in_place;
use toolbus_schemas::size::Size;

/// Parsing less than this takes no reservation of its own, so the reservation for a request must cover it.
pub const SMALL_WEIGHT: usize = 128 << 10;
/// One tenant gets half of them.
const TURNS: usize = 4;

pub struct Budget {
    bytes: usize,
    /// For requests, replies and running workflows.
    pub requests: Pool,
    /// For JSON in its parsed form.
    pub parsing: Pool,
    turns: Pool,
    pub evaluator: Evaluator,
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        Self {
            bytes,
            requests: Pool::new(bytes / 2),
            parsing: Pool::new(bytes / 4),
            turns: Pool::new(TURNS),
            evaluator: Evaluator::default(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// For the compiled definitions of tools.
    pub fn catalog_bytes(&self) -> usize {
        self.bytes / 16 * 3
    }

    /// For messages that have come from the broker and wait for their tenant's share.
    pub fn prefetch_bytes(&self) -> usize {
        self.bytes / 16
    }

    /// Runs `work`, which parses JSON of this size and may copy it once, when there is memory for that.
    pub async fn parse<T>(&self, tenant_id: &str, size: Size, work: impl Future<Output = T>) -> T {
        if size.weight() <= SMALL_WEIGHT {
            return work.await;
        }
        let _room = self.parsing.reserve(tenant_id, 2 * size.weight()).await;
        off_thread(work).await
    }

    /// Runs `work`, which bounds itself but may take long, in one of the tenant's turns.
    pub async fn compute<T>(&self, tenant_id: &str, work: impl FnOnce() -> T) -> T {
        let _turn = self.turns.reserve(tenant_id, 1).await;
        block_in_place(work)
    }

    pub fn report_metrics(&self) {
        metrics::gauge!("toolbus_memory_budget_bytes").set(self.bytes as f64);
        for (name, pool) in [("requests", &self.requests), ("parsing", &self.parsing)] {
            metrics::gauge!("toolbus_memory_reserved_bytes", "pool" => name).set(pool.held() as f64);
        }
    }
}

/// Whenever `work` has something to do, the other tasks of its thread move to another.
pub async fn off_thread<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    std::future::poll_fn(|context| block_in_place(|| work.as_mut().poll(context))).await
}
