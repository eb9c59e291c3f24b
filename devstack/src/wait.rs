//! Waiting for a condition, with a deadline.

use std::thread;
use std::time::{Duration, Instant};

const MAX_POLL_INTERVAL: Duration = Duration::from_millis(25);

/// Polls `check` at least once, and until it returns a value or `limit` has passed.
pub(crate) fn for_value<T>(limit: Duration, mut check: impl FnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    let mut pause = Duration::from_millis(1);
    loop {
        let value = check();
        if value.is_some() || began.elapsed() >= limit {
            return value;
        }
        thread::sleep(pause);
        pause = MAX_POLL_INTERVAL.min(pause * 2);
    }
}

pub(crate) fn until(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    for_value(limit, || holds().then_some(())).is_some()
}
