//! Finds tools: search, the usage graph and recommendations. No call and no registration waits for
//! any of it.

mod advice;
pub(crate) mod embedding_index;
pub(crate) mod experiments;
pub(crate) mod graph_maintenance;
mod index;
mod learning;
pub(crate) mod neo4j;
pub(crate) mod neo4j_mirror;
mod rank;
pub(crate) mod recommend;
pub(crate) mod routes;
pub(crate) mod search;
pub(crate) mod search_limiter;
pub(crate) mod sql;
pub(crate) mod usage_counter;

use std::convert::Infallible;
use std::time::Duration;

use futures::FutureExt;
use toolbus_infra::postgres::StoreError;
use toolbus_schemas::api::Job;
use toolbus_schemas::{CallError, Code};

use crate::{Coordinator, jobs};

pub(crate) use embedding_index::EmbeddingIndex;
pub(crate) use learning::LearnedCache;
pub(crate) use search_limiter::SearchLimiter;

pub(crate) const SEARCH_TOOLS: &str = include_str!("search_tools.yaml");
const DEFAULT_LIMIT: u32 = 5;
const MAX_LIMIT: u32 = 100;

pub(crate) async fn run_background_loops(coordinator: &Coordinator) -> Infallible {
    let loops = [
        index::run_indexer(coordinator).boxed(),
        embedding_index::run_embedder(coordinator).boxed(),
        usage_counter::run_usage_counter(coordinator).boxed(),
        neo4j_mirror::run_neo4j_mirror(coordinator).boxed(),
        jobs::run_periodically(coordinator, Job::Relate, Duration::from_mins(5), || {
            graph_maintenance::link_similar_tools(coordinator)
        })
        .boxed(),
        jobs::run_periodically(coordinator, Job::Decay, Duration::from_hours(1), || {
            graph_maintenance::decay(&coordinator.infra.store)
        })
        .boxed(),
        jobs::run_periodically(coordinator, Job::Advise, Duration::from_mins(15), || {
            advice::refresh(&coordinator.infra, &coordinator.registry)
        })
        .boxed(),
    ];
    futures::future::select_all(loops).await.0
}

fn limit(asked: Option<u32>) -> Result<u32, CallError> {
    match asked.unwrap_or(DEFAULT_LIMIT) {
        0 => Err(CallError::for_field(
            Code::MALFORMED,
            "limit",
            format!("must be from 1 to {MAX_LIMIT}"),
        )),
        asked => Ok(asked.min(MAX_LIMIT)),
    }
}

fn search_error(error: StoreError) -> CallError {
    if matches!(error, StoreError::Unavailable) {
        return CallError::unavailable("PostgreSQL");
    }
    tracing::warn!(%error, "a search failed");
    CallError::new(
        Code::SEARCH_FAILED,
        "the search failed: try again, or list the tools",
    )
}

/// Rounds a score to four decimal places.
fn rounded(score: f64) -> f64 {
    (score * 1e4).round() / 1e4
}
