//! A worker's capacity for one call.

/// The capacity to run one work message in a pool. It is freed when this is dropped.
pub(crate) struct Slot {
    _permit: tokio::sync::OwnedSemaphorePermit,
    busy: metrics::Gauge,
}

impl Slot {
    pub(crate) fn new(permit: tokio::sync::OwnedSemaphorePermit, busy: metrics::Gauge) -> Self {
        busy.increment(1);
        Self {
            _permit: permit,
            busy,
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.busy.decrement(1);
    }
}
