//! Deletes data that is past its retention, in bounded steps.

use std::convert::Infallible;
use std::time::Duration;

use toolbus_infra::amqp::{BrokerConnection, dead_letters, stream};
use toolbus_infra::postgres::{StoreError, checkpoints, session_memory};
use toolbus_schemas::api::Job;

use super::sql;
use crate::{Coordinator, events, jobs, overview};

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const SWEEP_STEP_DELAY: Duration = Duration::from_millis(250);
const RETENTION_JOB_INTERVAL: Duration = Duration::from_mins(10);

/// Deletes old executions, drafts, checkpoints, memory and artifacts. All coordinators may do this
/// at the same time.
pub(crate) async fn run_sweeper(coordinator: &Coordinator) -> Infallible {
    let store = &coordinator.infra.store;
    loop {
        store.until_up().await;
        let has_more = sweep(coordinator).await;
        tokio::time::sleep(if has_more {
            SWEEP_STEP_DELAY
        } else {
            SWEEP_INTERVAL
        })
        .await;
    }
}

async fn sweep(coordinator: &Coordinator) -> bool {
    let store = &coordinator.infra.store;
    let calls_went = sql::delete_past_retention(store, coordinator.config.retention)
        .await
        .is_ok_and(|gone| gone > 0);
    // What is left now is deleted in the next sweep.
    let _ = toolbus_infra::postgres::tools::delete_replaced_drafts(store).await;
    let states_went = checkpoints::delete_expired(store)
        .await
        .is_ok_and(|gone| gone > 0);
    let memory_went = session_memory::delete_expired(store)
        .await
        .is_ok_and(|gone| gone > 0);
    coordinator
        .infra
        .artifacts
        .delete_expired()
        .await
        .is_ok_and(|gone| gone > 0)
        || calls_went
        || states_went
        || memory_went
}

/// Deletes old audit entries and overview counts, idle event streams, and undecodable messages. One
/// coordinator does this at a time.
pub(crate) async fn run_retention_job(coordinator: &Coordinator) -> Infallible {
    jobs::run_periodically(coordinator, Job::Retire, RETENTION_JOB_INTERVAL, || {
        apply_retention(coordinator)
    })
    .await
}

async fn apply_retention(coordinator: &Coordinator) -> Result<(), StoreError> {
    let backplane = &coordinator.infra;
    let store = &coordinator.infra.store;
    coordinator
        .auditor
        .delete_expired(chrono::Utc::now() - coordinator.config.audit_retention)
        .await?;
    while overview::sql::delete_expired(store).await? > 0 {}
    let idle = events::sql::idle(store).await?;
    // What the broker does not delete now is tried in the next run.
    if let Ok(link) = BrokerConnection::open(&backplane.broker, "retention").await {
        if let Ok(messages @ 1..) =
            dead_letters::purge_undecodable(&link, backplane.topology()).await
        {
            tracing::warn!(
                messages,
                "deleted requests whose AMQP properties are not UTF-8, and which never ran"
            );
        }
        for (tenant_id, epoch) in idle {
            if stream::delete(&link, backplane.topology(), (&tenant_id, epoch))
                .await
                .is_ok()
            {
                events::sql::forget(store, &tenant_id, epoch).await?;
            }
        }
        link.close().await;
    }
    Ok(())
}
