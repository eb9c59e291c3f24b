//! Runs the jobs that only one coordinator may run at a time. A lease holder that freezes can overlap with the next, so every job's writes are safe to repeat.

pub(crate) mod routes;
pub(crate) mod sql;

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;
use toolbus_infra::postgres::StoreError;
use toolbus_schemas::api::Job;

use crate::Coordinator;

const LEASE: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_secs(2);
const AFTER_A_FAILURE: Duration = Duration::from_secs(30);

/// Takes or renews the job's lease, and returns whether this coordinator holds it.
pub(crate) async fn hold(coordinator: &Coordinator, job: Job) -> bool {
    sql::hold(&coordinator.backplane.store, job, coordinator.id, LEASE).await.unwrap_or(false)
}

/// Runs `work` while renewing a lease that has just been taken. Returns `None` if the lease is lost first.
pub(crate) async fn while_held<T>(coordinator: &Coordinator, job: Job, work: impl Future<Output = T>) -> Option<T> {
    let renew = async {
        sleep(LOOK_EVERY).await;
        while hold(coordinator, job).await {
            sleep(LOOK_EVERY).await;
        }
    };
    tokio::select! {
        done = work => Some(done),
        () = renew => None,
    }
}

/// Does `work` whenever the job is due, which is `rest` after it last finished.
pub(crate) async fn keep_running<F: Future<Output = Result<(), StoreError>>>(
    coordinator: &Coordinator,
    job: Job,
    rest: Duration,
    work: impl Fn() -> F,
) -> Infallible {
    loop {
        if hold(coordinator, job).await {
            let Some(done) = while_held(coordinator, job, work()).await else { continue };
            let result = if done.is_ok() { "done" } else { "failed" };
            metrics::counter!("toolbus_job_runs_total", "name" => job.as_str(), "result" => result).increment(1);
            let rest = done
                .inspect_err(|error| tracing::warn!(%job, %error, "a job failed"))
                .map_or(AFTER_A_FAILURE, |()| rest);
            // If this fails, the job runs again once its lease has expired.
            let _ = sql::finish(&coordinator.backplane.store, job, coordinator.id, rest).await;
        }
        sleep(LOOK_EVERY).await;
    }
}

/// Logs a background pass's failure, unless an outage explains it. Gives whether the pass had work.
pub(crate) fn was_busy(doing: &str, pass: Result<bool, StoreError>) -> bool {
    pass.unwrap_or_else(|error| {
        if !matches!(error, StoreError::Away) {
            tracing::warn!(%error, "{doing} failed, and will be tried again");
        }
        false
    })
}
