//! Merges admitted calls into batches for recording. Large rows are batched separately, so that no
//! small one waits for them.

use std::sync::Arc;
use std::time::Duration;

use toolbus_budget::run_blocking;
use toolbus_infra::batch::Batcher;
use toolbus_infra::load;
use toolbus_infra::memory::SMALL_BYTES;

use super::{Recorded, record, row_bytes};
use crate::Coordinator;
use crate::admission::{Decision, row_of};

/// How long small calls may wait to share a commit, while earlier calls keep the cores full.
const MAX_WAIT: Duration = Duration::from_millis(30);

#[derive(Clone)]
pub(crate) struct Recorder {
    small: Batcher<Decision, Recorded>,
    large: Batcher<Decision, Recorded>,
}

impl Recorder {
    pub(crate) fn new(coordinator: &Arc<Coordinator>) -> Self {
        let owner = Arc::clone(coordinator);
        let should_wait =
            load::wait_while_overloaded(move || owner.dispatcher.active_calls(), MAX_WAIT);
        let coordinator = Arc::clone(coordinator);
        let write = move |batch| {
            let coordinator = Arc::clone(&coordinator);
            async move { record(&coordinator, batch).await }
        };
        let size = |decision: &Decision| row_bytes(row_of(decision));
        Self {
            small: Batcher::with_wait_rule(2, size, should_wait, write.clone()),
            large: Batcher::new(1, size, move |batch| run_blocking(write(batch))),
        }
    }

    /// Gives one answer for each call, in order.
    pub(crate) async fn record(&self, calls: Vec<Decision>) -> Vec<Recorded> {
        let has_large = calls
            .iter()
            .any(|decision| row_bytes(row_of(decision)) > SMALL_BYTES);
        if has_large { &self.large } else { &self.small }
            .submit(calls)
            .await
    }
}
