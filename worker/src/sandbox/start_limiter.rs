//! Limits how many programs start at once to one for each core.
//!
//! Building a sandbox is CPU-bound, and many builds at once only evict each other's caches. While
//! calls queue here the cores are full, so database writes can be delayed at no cost, and share a
//! commit.

use std::fs::read_to_string;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::timeout;

/// A program that is still running after this long gives its permit to the next, unless the cores
/// are full.
const TIME_SLICE: Duration = Duration::from_millis(8);
const MAX_TIME_SLICES: u32 = 5;
/// After waiting this long a program starts without a permit, since the queue may be another pool's
/// or tenant's.
const MAX_WAIT: Duration = Duration::from_millis(250);
/// Putting more writes than this in one commit saves little.
const FULL_BATCH_SIZE: usize = 12;

#[derive(Clone)]
pub(crate) struct StartLimiter {
    permits: Arc<Semaphore>,
    waiting: Arc<AtomicUsize>,
    concurrency: usize,
}

struct WaitingGuard<'a>(&'a AtomicUsize);

impl Drop for WaitingGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl StartLimiter {
    pub(super) fn for_this_machine() -> Self {
        Self::new(std::thread::available_parallelism().map_or(1, usize::from))
    }

    fn new(concurrency: usize) -> Self {
        Self {
            permits: Semaphore::new(concurrency).into(),
            waiting: Arc::default(),
            concurrency,
        }
    }

    pub(super) async fn run_limited<T>(&self, run: impl Future<Output = T>) -> T {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let waiting = WaitingGuard(&self.waiting);
        let permit = timeout(MAX_WAIT, self.permits.acquire()).await;
        drop(waiting);
        let mut run = pin!(run);
        for _ in 0..MAX_TIME_SLICES {
            match timeout(TIME_SLICE, &mut run).await {
                Ok(ended) => return ended,
                Err(_) if cores_are_full() == Some(true) => {}
                Err(_) => break,
            }
        }
        drop(permit);
        run.await
    }

    /// Returns whether the queue is long enough to keep the cores full for a while.
    pub(crate) fn is_saturated(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > self.concurrency
    }

    /// Returns a function that tells a batcher how long to wait, given the size of its batch:
    /// `longest` while this limiter is saturated and the batch is small, and otherwise zero.
    pub(crate) fn batch_delay(
        &self,
        max_delay: Duration,
    ) -> impl Fn(usize) -> Duration + Clone + use<> {
        let limiter = self.clone();
        move |gathered| {
            if limiter.is_saturated() && gathered < FULL_BATCH_SIZE {
                max_delay
            } else {
                Duration::ZERO
            }
        }
    }
}

/// Returns whether the whole machine has more runnable tasks than cores at this moment. Only Linux
/// reports that.
fn cores_are_full() -> Option<bool> {
    static CORES: LazyLock<Option<usize>> = LazyLock::new(|| {
        Some(
            read_to_string("/proc/stat")
                .ok()?
                .lines()
                .skip(1)
                .filter(|line| line.starts_with("cpu"))
                .count(),
        )
    });
    let runnable: usize = read_to_string("/proc/loadavg")
        .ok()?
        .split([' ', '/'])
        .nth(3)?
        .parse()
        .ok()?;
    Some(runnable > (*CORES)?)
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn writes_wait_only_behind_a_line_and_no_program_keeps_its_turn() {
        let limiter = StartLimiter::new(1);
        let batch_delay = limiter.batch_delay(TIME_SLICE);
        let mut endless = Vec::new();
        for expected in [Duration::ZERO, Duration::ZERO, TIME_SLICE] {
            let mut run = Box::pin(limiter.run_limited(pending::<()>()));
            assert_eq!((&mut run).now_or_never(), None);
            endless.push(run);
            assert_eq!(
                (batch_delay(1), batch_delay(FULL_BATCH_SIZE)),
                (expected, Duration::ZERO)
            );
        }
        endless.pop();
        assert_eq!(
            batch_delay(1),
            Duration::ZERO,
            "one that gave up has left the line"
        );
        let freed = async {
            tokio::select! {
                _ = futures::future::join_all(endless) => false,
                permit = limiter.permits.acquire() => permit.is_ok(),
            }
        };
        assert_eq!(timeout(Duration::from_mins(1), freed).await, Ok(true));
        let _kept = limiter.permits.acquire().await;
        assert_eq!(
            timeout(Duration::from_mins(1), limiter.run_limited(async {})).await,
            Ok(()),
            "nobody waits for ever"
        );
        assert_eq!(cores_are_full().is_some(), cfg!(target_os = "linux"));
    }
}
