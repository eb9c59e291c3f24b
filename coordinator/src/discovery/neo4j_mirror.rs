//! Keeps a copy of the usage graph in Neo4j. Changes that Neo4j misses in an outage stay due in
//! PostgreSQL.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;
use toolbus_schemas::api::Job;

use super::neo4j::{Neo4j, Neo4jConfig};
use super::sql::graph::mirror;
use crate::{Coordinator, jobs};

const POLL_INTERVAL: Duration = Duration::from_secs(2);
const EDGE_BATCH_SIZE: usize = 500;

pub(super) async fn run_neo4j_mirror(coordinator: &Coordinator) -> Infallible {
    let Some(address) = &coordinator.config.neo4j else {
        return std::future::pending().await;
    };
    let mut was_working = true;
    loop {
        let Err(error) = mirror(coordinator, address, &mut was_working).await;
        metrics::gauge!("toolbus_neo4j_failing").set(1);
        if std::mem::take(&mut was_working) {
            tracing::warn!(%error, "Neo4j is behind, and will catch up");
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn mirror(
    coordinator: &Coordinator,
    address: &Neo4jConfig,
    is_working: &mut bool,
) -> anyhow::Result<Infallible> {
    let store = &coordinator.infra.store;
    let neo4j = Neo4j::new(address)?;
    loop {
        store.until_up().await;
        let mut sent = 0;
        if jobs::acquire_lease(coordinator, Job::Mirror).await {
            let mut number = mirror::current(store).await?;
            if !neo4j.has_mirror(number).await? {
                tracing::info!("Neo4j does not hold the graph; sending all of it");
                number = mirror::start_new(store).await?;
                neo4j.start_mirror(number).await?;
            }
            let changed = mirror::unsent_edges(store, number, EDGE_BATCH_SIZE).await?;
            neo4j.write(&changed).await?;
            mirror::mark_sent(store, number, &changed).await?;
            sent = changed.len();
        }
        *is_working = true;
        metrics::gauge!("toolbus_neo4j_failing").set(0);
        if sent < EDGE_BATCH_SIZE {
            sleep(POLL_INTERVAL).await;
        }
    }
}
