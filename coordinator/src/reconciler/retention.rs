//! Deletes data that is past its retention, in bounded steps.

use std::convert::Infallible;
use std::time::Duration;

use toolbus_infra::amqp::{Link, dead_letters, stream};
use toolbus_infra::postgres::{StoreError, checkpoints};
use toolbus_schemas::api::Job;

use super::sql;
use crate::{Coordinator, events, jobs, overview};

const SWEEP_EVERY: Duration = Duration::from_secs(60);
const BETWEEN_STEPS: Duration = Duration::from_millis(250);
const RETIRE_EVERY: Duration = Duration::from_mins(10);

/// Deletes old executions, checkpoints and artifacts. All coordinators may do this at the same time.
pub(crate) async fn keep_sweeping(coordinator: &Coordinator) -> Infallible {
    let store = &coordinator.backplane.store;
    loop {
        store.until_up().await;
        let has_more = sweep(coordinator).await;
        tokio::time::sleep(if has_more { BETWEEN_STEPS } else { SWEEP_EVERY }).await;
    }
}

async fn sweep(coordinator: &Coordinator) -> bool {
    let store = &coordinator.backplane.store;
    let calls_went = sql::sweep(store, coordinator.config.retention).await.is_ok_and(|gone| gone > 0);
    let states_went = checkpoints::sweep(store).await.is_ok_and(|gone| gone > 0);
    coordinator.backplane.artifacts.sweep().await.is_ok_and(|gone| gone > 0) || calls_went || states_went
}

/// Deletes old audit entries and overview counts, idle event streams, and undecodable messages. One coordinator does this at a time.
pub(crate) async fn keep_retiring(coordinator: &Coordinator) -> Infallible {
    jobs::keep_running(coordinator, Job::Retire, RETIRE_EVERY, || retire(coordinator)).await
}

async fn retire(coordinator: &Coordinator) -> Result<(), StoreError> {
    let (backplane, store) = (&coordinator.backplane, &coordinator.backplane.store);
    coordinator.auditor.retire(chrono::Utc::now() - coordinator.config.audit_retention).await?;
    while overview::sql::retire(store).await? > 0 {}
    let idle = events::sql::idle(store).await?;
    // What the broker does not delete now is tried in the next run.
    if let Ok(link) = Link::open(&backplane.broker, "retention").await {
        if let Ok(messages @ 1..) = dead_letters::purge_undecodable(&link, backplane.topology()).await {
            tracing::warn!(messages, "deleted requests whose AMQP properties are not UTF-8, and which never ran");
        }
        for (tenant_id, epoch) in idle {
            if stream::delete(&link, backplane.topology(), (&tenant_id, epoch)).await.is_ok() {
                events::sql::forget(store, &tenant_id, epoch).await?;
            }
        }
        link.close().await;
    }
    Ok(())
}
