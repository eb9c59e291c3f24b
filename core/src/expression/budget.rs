//! Limits the memory and the work of one expression, or of all the expressions that build one
//! value. Both limits grow with the size of the scope, so that a small input cannot demand much and
//! a large one can still be copied and sorted.

use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::MIB;

use super::EvaluationError;

/// Work is counted in bytes that are read or built, and one step of an expression counts as this
/// many.
pub(super) const STEP_COST: usize = 32;
const BASE_MEMORY: usize = 16 * MIB;
const BASE_WORK: usize = 64 * MIB;

pub(super) struct Budget<'s> {
    pub scope: &'s Tree,
    /// Computed only once a base limit is exceeded, since it requires walking the whole scope.
    scope_weight: Option<usize>,
    /// The size of the values that have been built and are still in use.
    live_bytes: usize,
    work_bytes: usize,
}

impl<'s> Budget<'s> {
    pub(super) fn new(scope: &'s Tree) -> Self {
        Self {
            scope,
            scope_weight: None,
            live_bytes: 0,
            work_bytes: 0,
        }
    }

    /// Charges for bytes that are about to be allocated, or that may be.
    pub(super) fn spend(&mut self, bytes: usize) -> Result<(), EvaluationError> {
        self.live_bytes = self.live_bytes.saturating_add(bytes);
        self.work_bytes = self.work_bytes.saturating_add(bytes);
        if self.live_bytes <= BASE_MEMORY && self.work_bytes <= BASE_WORK {
            return Ok(());
        }
        let scope_bytes = *self.scope_weight.get_or_insert_with(|| self.scope.weight());
        let max_memory = (BASE_MEMORY + 16 * scope_bytes).min(4 * BASE_MEMORY + 2 * scope_bytes);
        if self.live_bytes > max_memory {
            let limit = max_memory / MIB;
            return Err(EvaluationError::Invalid(format!(
                "it builds too much: the limit for what it reads is {limit} MiB"
            )));
        }
        if self.work_bytes > BASE_WORK + (64 * scope_bytes).min(2048 * MIB) {
            return Err(EvaluationError::Invalid(
                "it takes too many steps for what it reads".to_owned(),
            ));
        }
        Ok(())
    }

    pub(super) fn copy(&mut self, value: &Tree) -> Result<Tree, EvaluationError> {
        self.spend(value.weight()).map(|()| value.clone())
    }

    pub(super) fn live_bytes(&self) -> usize {
        self.live_bytes
    }

    /// Releases everything built since [`Self::live_bytes`] returned `before`, except `kept`.
    pub(super) fn release_except(
        &mut self,
        before: usize,
        kept: Option<&Tree>,
    ) -> Result<(), EvaluationError> {
        self.live_bytes = before;
        // A boolean is not counted, since the result of a comparison is usually dropped at once.
        self.spend(
            kept.filter(|kept| !matches!(kept, Tree::Bool(_)))
                .map_or(0, Tree::weight),
        )
    }
}
