//! Runs the jobs that only one coordinator may run at a time. A lease holder that freezes can
//! overlap with the next, so every job's writes are safe to repeat.

pub(crate) mod routes;
pub(crate) mod sql;

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;
use toolbus_infra::postgres::StoreError;
use toolbus_schemas::api::Job;

use crate::Coordinator;

const LEASE: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_secs(30);

/// Takes or renews the job's lease, and returns whether this coordinator holds it.
pub(crate) async fn acquire_lease(coordinator: &Coordinator, job: Job) -> bool {
    sql::acquire_lease(&coordinator.infra.store, job, coordinator.id, LEASE)
        .await
        .unwrap_or(false)
}

/// Runs `work` while renewing a lease that has just been taken. Returns `None` if the lease is lost
/// first.
pub(crate) async fn while_leased<T>(
    coordinator: &Coordinator,
    job: Job,
    work: impl Future<Output = T>,
) -> Option<T> {
    let renew = async {
        sleep(POLL_INTERVAL).await;
        while acquire_lease(coordinator, job).await {
            sleep(POLL_INTERVAL).await;
        }
    };
    tokio::select! {
        done = work => Some(done),
        () = renew => None,
    }
}

/// Does `work` whenever the job is due, which is `interval` after it last finished.
pub(crate) async fn run_periodically<F: Future<Output = Result<(), StoreError>>>(
    coordinator: &Coordinator,
    job: Job,
    interval: Duration,
    work: impl Fn() -> F,
) -> Infallible {
    loop {
        if acquire_lease(coordinator, job).await {
            let Some(done) = while_leased(coordinator, job, work()).await else {
                continue;
            };
            let result = if done.is_ok() { "done" } else { "failed" };
            metrics::counter!("toolbus_job_runs_total", "name" => job.as_str(), "result" => result)
                .increment(1);
            let interval = done
                .inspect_err(|error| tracing::warn!(%job, %error, "a job failed"))
                .map_or(RETRY_DELAY, |()| interval);
            // If this fails, the job runs again once its lease has expired.
            let _ = sql::finish(&coordinator.infra.store, job, coordinator.id, interval).await;
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Logs a background pass's failure, unless an outage explains it. Gives whether the pass had work.
pub(crate) fn was_busy(doing: &str, pass: Result<bool, StoreError>) -> bool {
    pass.unwrap_or_else(|error| {
        if !matches!(error, StoreError::Unavailable) {
            tracing::warn!(%error, "{doing} failed, and will be tried again");
        }
        false
    })
}
