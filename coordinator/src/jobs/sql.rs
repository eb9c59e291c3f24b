//! Leases and due times for the scheduled jobs, each of which runs on one coordinator at a time.

use std::time::Duration;

use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::api::{Job, JobInfo};
use uuid::Uuid;

/// Takes a job that is due and free, or renews the holder's lease.
pub(crate) async fn acquire_lease(
    store: &Store,
    job: Job,
    holder: Uuid,
    lease: Duration,
) -> Result<bool, StoreError> {
    const HOLD: &str = "
        UPDATE jobs SET holder = $2, held_until = now() + $3 * interval '1 s',
            due_at = CASE WHEN holder = $2 THEN due_at ELSE '2000-01-01' END
        WHERE name = $1 AND due_at <= now() AND (holder = $2 OR held_until < now()) RETURNING 1";
    Ok(store
        .fetch_optional::<()>(
            sqlx::query_as(HOLD)
                .bind(job.as_str())
                .bind(holder)
                .bind(lease.as_secs_f64()),
        )
        .await?
        .is_some())
}

/// Ends a run. The job is due again after `interval`, or at once if somebody has asked for it since
/// it was taken.
pub(crate) async fn finish(
    store: &Store,
    job: Job,
    holder: Uuid,
    interval: Duration,
) -> Result<(), StoreError> {
    const FINISH: &str = "
        UPDATE jobs
        SET holder = NULL,
            held_until = '-infinity',
            runs = runs + 1,
            finished_at = now(),
            due_at = CASE
                WHEN due_at = '2000-01-01' THEN now() + $3 * interval '1 s'
                ELSE due_at
            END
        WHERE name = $1 AND holder = $2";
    store
        .execute(
            sqlx::query_as(FINISH)
                .bind(job.as_str())
                .bind(holder)
                .bind(interval.as_secs_f64()),
        )
        .await
}

/// Releases every job that `holder` has. They stay due.
pub(crate) async fn release_all(store: &Store, holder: Uuid) -> Result<(), StoreError> {
    store
        .execute(
            sqlx::query_as(
                "UPDATE jobs SET holder = NULL, held_until = '-infinity' WHERE holder = $1",
            )
            .bind(holder),
        )
        .await
}

pub(crate) async fn make_due(store: &Store, job: Job) -> Result<(), StoreError> {
    store
        .execute(
            sqlx::query_as("UPDATE jobs SET due_at = now() WHERE name = $1").bind(job.as_str()),
        )
        .await
}

pub(crate) async fn list(store: &Store) -> Result<Vec<JobInfo>, StoreError> {
    const LIST: &str = "
        SELECT name, held_until > now(), greatest(due_at, now()), runs, finished_at
        FROM jobs
        ORDER BY name";
    let info = |(name, is_running, due_at, runs, finished_at)| JobInfo {
        name,
        is_running,
        due_at,
        runs,
        finished_at,
    };
    Ok(store
        .fetch_all_reporting(sqlx::query_as(LIST))
        .await?
        .into_iter()
        .map(info)
        .collect())
}
