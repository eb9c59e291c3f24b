//! Merges admitted calls into batches for recording. Large rows are batched separately, so that no
//! small one waits for them.

use std::sync::Arc;

use toolbus_budget::run_blocking;
use toolbus_infra::batch::Batcher;

use super::{Recorded, record, row_bytes};
use crate::Coordinator;
use crate::admission::Admitted;
use crate::memory::SMALL_BYTES;

#[derive(Clone)]
pub(crate) struct Recorder {
    small: Batcher<Admitted, Recorded>,
    large: Batcher<Admitted, Recorded>,
}

impl Recorder {
    pub(crate) fn new(coordinator: &Arc<Coordinator>) -> Self {
        let coordinator = Arc::clone(coordinator);
        let write = move |batch| {
            let coordinator = Arc::clone(&coordinator);
            async move { record(&coordinator, batch).await }
        };
        let size = |admitted: &Admitted| row_bytes(&admitted.row);
        Self {
            small: Batcher::new(2, size, write.clone()),
            large: Batcher::new(1, size, move |batch| run_blocking(write(batch))),
        }
    }

    /// Gives one answer for each call, in order.
    pub(crate) async fn record(&self, calls: Vec<Admitted>) -> Vec<Recorded> {
        let has_large = calls
            .iter()
            .any(|admitted| row_bytes(&admitted.row) > SMALL_BYTES);
        if has_large { &self.large } else { &self.small }
            .submit(calls)
            .await
    }
}
