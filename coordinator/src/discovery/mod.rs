//! Finds tools: search, the usage graph and recommendations. No call and no registration waits for any of it.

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

pub(crate) use embedding_index::Meaning;
pub(crate) use learning::LearnedCache;
pub(crate) use search_limiter::Turns;

pub(crate) const SEARCH_TOOLS: &str = include_str!("search_tools.yaml");
const USUAL_LIMIT: u32 = 5;
const MOST_LIMIT: u32 = 100;

pub(crate) async fn keep_up(coordinator: &Coordinator) -> Infallible {
    let loops = [
        index::keep_indexing(coordinator).boxed(),
        embedding_index::keep_embedding(coordinator).boxed(),
        usage_counter::keep_counting(coordinator).boxed(),
        neo4j_mirror::keep_mirroring(coordinator).boxed(),
        jobs::keep_running(coordinator, Job::Relate, Duration::from_mins(5), || graph_maintenance::relate(coordinator))
            .boxed(),
        jobs::keep_running(coordinator, Job::Decay, Duration::from_hours(1), || graph_maintenance::decay(coordinator))
            .boxed(),
        jobs::keep_running(coordinator, Job::Advise, Duration::from_mins(15), || advice::renew(coordinator)).boxed(),
    ];
    futures::future::select_all(loops).await.0
}

fn limit(asked: Option<u32>) -> Result<u32, CallError> {
    match asked.unwrap_or(USUAL_LIMIT) {
        0 => Err(CallError::at(Code::MALFORMED, "limit", format!("must be from 1 to {MOST_LIMIT}"))),
        asked => Ok(asked.min(MOST_LIMIT)),
    }
}

fn failed(error: StoreError) -> CallError {
    if matches!(error, StoreError::Away) {
        return CallError::unavailable("PostgreSQL");
    }
    tracing::warn!(%error, "a search failed");
    CallError::new(Code::SEARCH_FAILED, "the search failed: try again, or list the tools")
}

/// Rounds a score to four decimal places.
fn rounded(score: f64) -> f64 {
    (score * 1e4).round() / 1e4
}
