//! Has a tool that waits give up its slot, its place in the window and at last its process.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_infra::postgres::transitions::claims;
use toolbus_schemas::state::Wait;
use toolbus_schemas::{CallError, Code};

use super::wait::{Standing, run_waiting_child_call};
use super::{ChildCaller, Unanswered};
use crate::attempt::durable::Clock;

/// A durable tool keeps its process for this much of a wait.
const SUSPEND_AFTER: Duration = Duration::from_secs(3);
/// After this much of a wait, a call gives up its place in the window too.
const LEAVE_WINDOW_AFTER: Duration = Duration::from_millis(200);

impl ChildCaller<'_> {
    /// Sleeps until the clock has gone on by `span`. A replay is past that already.
    pub(crate) async fn sleep(&mut self, span: Duration) -> Result<(), Unanswered> {
        self.count_steps(1)?;
        let Some(clock) = &mut self.clock else {
            let message = "only a `durable` tool has its worker sleep for it";
            return Err(CallError::new(Code::MALFORMED, message).into());
        };
        let left = clock.advance_by(span);
        if left.is_zero() {
            return Ok(());
        }
        let began = Instant::now();
        if left > SUSPEND_AFTER || !self.free_slot() {
            return Err(self.suspension(Wait::Sleep, left));
        }
        if left > LEAVE_WINDOW_AFTER {
            self.set_left_window(true).await;
        }
        sleep(left).await;
        self.resume(began).await
    }

    /// Gives up whatever the tool still holds and its calls, or others, may need.
    pub(super) async fn make_room(
        &mut self,
        standing: Standing,
        waited: Duration,
        has_freed_slot: bool,
    ) -> Result<(), Unanswered> {
        let should_suspend = standing.awaits_approval
            || !has_freed_slot
            || waited > SUSPEND_AFTER
            || self.worker.draining.is_cancelled();
        // A request that has no row would be refused once this attempt is over.
        if self.clock.is_some() && should_suspend && standing.are_all_recorded {
            return Err(self.suspension(Wait::Children, Duration::ZERO));
        }
        // A worker that is shutting down takes no messages, and may be the only one.
        if !has_freed_slot || self.worker.draining.is_cancelled() {
            // A call that belongs to another worker's session comes back unchanged.
            let mut last = None;
            while let Ok(tried) = run_waiting_child_call(self.worker, self.input.execution).await
                && tried.is_some()
                && tried != last
            {
                last = tried;
            }
        } else if waited > LEAVE_WINDOW_AFTER {
            self.set_left_window(true).await;
        }
        Ok(())
    }

    /// Takes a slot again after a wait. A durable tool is suspended if that takes too long.
    pub(super) async fn resume(&mut self, wait_began: Instant) -> Result<(), Unanswered> {
        self.set_left_window(false).await;
        let Some(slot) = &mut self.slot else {
            return Ok(());
        };
        if self.clock.is_none() {
            slot.take_back().await;
        } else if (timeout_at(wait_began + 2 * SUSPEND_AFTER, slot.take_back()).await).is_err() {
            return Err(self.suspension(Wait::Children, Duration::ZERO));
        }
        Ok(())
    }

    pub(super) fn free_slot(&mut self) -> bool {
        (self.slot.as_mut()).is_some_and(|slot| slot.free_while_waiting())
    }

    async fn set_left_window(&mut self, has_left: bool) {
        if self.has_left_window != has_left {
            let store = &self.worker.infra.store;
            let written = claims::set_waiting(store, self.input.execution, has_left).await;
            // If this has failed, the next poll tries again.
            self.has_left_window ^= written.is_ok();
        }
    }

    fn suspension(&self, reason: Wait, after: Duration) -> Unanswered {
        let time_left = self.clock.as_ref().map(Clock::time_left);
        Unanswered::from(AttemptEnd::Suspended {
            reason,
            after,
            time_left: time_left.unwrap_or_default(),
        })
    }
}
