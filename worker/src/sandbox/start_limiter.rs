//! Limits how many programs start at once to one for each core.
//!
//! Building a sandbox is CPU-bound, and many builds at once only evict each other's caches.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::timeout;
use toolbus_infra::load::{USABLE_CORES, cores_are_full};

/// A program that is still running after this long gives its permit to the next, unless the cores
/// are full.
const TIME_SLICE: Duration = Duration::from_millis(8);
const MAX_TIME_SLICES: u32 = 5;
/// After waiting this long a program starts without a permit, since the queue may be another pool's
/// or tenant's.
const MAX_WAIT: Duration = Duration::from_millis(250);

pub(super) struct StartLimiter {
    permits: Semaphore,
}

impl StartLimiter {
    pub(super) fn for_this_machine() -> Self {
        Self::new(*USABLE_CORES)
    }

    fn new(concurrency: usize) -> Self {
        Self {
            permits: Semaphore::new(concurrency),
        }
    }

    pub(super) async fn run_limited<T>(&self, run: impl Future<Output = T>) -> T {
        let permit = timeout(MAX_WAIT, self.permits.acquire()).await;
        let mut run = pin!(run);
        for _ in 0..MAX_TIME_SLICES {
            match timeout(TIME_SLICE, &mut run).await {
                Ok(ended) => return ended,
                Err(_) if cores_are_full() => {}
                Err(_) => break,
            }
        }
        drop(permit);
        run.await
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn no_program_keeps_its_permit_and_none_waits_for_ever() {
        let limiter = StartLimiter::new(1);
        let mut endless = Vec::new();
        for _ in 0..2 {
            let mut run = Box::pin(limiter.run_limited(pending::<()>()));
            assert_eq!((&mut run).now_or_never(), None);
            endless.push(run);
        }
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
    }
}
