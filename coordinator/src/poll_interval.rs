//! Paces a background loop: quick while there is work, slow while there is none.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

const QUICKEST: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct Rhythm {
    nudged: Notify,
    last_rest: Mutex<Duration>,
}

impl Rhythm {
    /// Signals that there is work, which ends the current wait early.
    pub(crate) fn nudge(&self) {
        self.nudged.notify_one();
    }

    /// Waits for the next pass. After each idle pass it waits twice as long, up to `slowest`.
    pub(crate) async fn rest(&self, was_busy: bool, slowest: Duration) {
        let rest = if was_busy { QUICKEST } else { (*self.last_rest.lock() * 2).clamp(QUICKEST, slowest) };
        sleep(QUICKEST).await;
        let was_nudged = timeout(rest - QUICKEST, self.nudged.notified()).await.is_ok();
        *self.last_rest.lock() = if was_nudged { Duration::ZERO } else { rest };
    }
}
