//! Paces a background loop: quick while there is work, slow while there is none.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

const MIN_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct PollInterval {
    woken: Notify,
    last_interval: Mutex<Duration>,
}

impl PollInterval {
    /// Signals that there is work, which ends the current wait early.
    pub(crate) fn wake(&self) {
        self.woken.notify_one();
    }

    /// Waits for the next pass. After each idle pass it waits twice as long, up to `max_interval`.
    pub(crate) async fn wait(&self, was_busy: bool, max_interval: Duration) {
        let interval = if was_busy {
            MIN_INTERVAL
        } else {
            (*self.last_interval.lock() * 2).clamp(MIN_INTERVAL, max_interval)
        };
        sleep(MIN_INTERVAL).await;
        let was_woken = timeout(interval - MIN_INTERVAL, self.woken.notified())
            .await
            .is_ok();
        *self.last_interval.lock() = if was_woken { Duration::ZERO } else { interval };
    }
}
