//! Feeds finished executions to the graph, and their intents to the search.

use std::convert::Infallible;
use std::time::Duration;

use toolbus_core::redaction::masking;
use toolbus_infra::postgres::{StoreError, StoredCall};
use toolbus_schemas::json::Tree;
use toolbus_schemas::workflow::StepStatus;
use toolbus_schemas::{Outcome, excerpt};

use super::sql::graph::count::{self, Dependency, Told};
use super::sql::intents::{self, Intent};
use crate::executors::workflow;
use crate::{Coordinator, jobs};

const LOOK_EVERY: Duration = Duration::from_millis(500);
const CALLS_READ_AT_ONCE: usize = 64;
const LEARNED_BYTES: usize = 1024;
/// The limit for one batch. A single workflow can have a hundred thousand dependencies.
const MOST_DEPENDENCIES: usize = 50_000;

pub(super) async fn keep_counting(coordinator: &Coordinator) -> Infallible {
    loop {
        if !jobs::was_busy("counting calls", count_oldest(coordinator).await) {
            tokio::time::sleep(LOOK_EVERY).await;
            coordinator.outstanding.rest_in_a_lull().await;
        }
    }
}

async fn count_oldest(coordinator: &Coordinator) -> Result<bool, StoreError> {
    let store = &coordinator.backplane.store;
    let batch = count::oldest(store).await?;
    metrics::gauge!("toolbus_graph_lag_seconds").set(batch.as_ref().map_or(0.0, |batch| batch.age_seconds));
    let Some(batch) = batch else { return Ok(false) };
    let (mut taught, mut dependencies) = (Vec::new(), Vec::new());
    for ids in batch.telling.chunks(CALLS_READ_AT_ONCE) {
        for mut told in count::read(store, ids).await? {
            let Some((call, outcome)) = told.open(store) else { continue };
            if let Some(outcome) = outcome {
                dependencies.extend(dependencies_of(coordinator, &told, &call, &outcome).await?);
                dependencies.truncate(MOST_DEPENDENCIES);
            }
            taught.extend(intent_of(told, &call));
        }
    }
    if !taught.is_empty() {
        intents::add(store, &taught).await?;
        coordinator.meaning.rhythm.nudge();
    }
    count::apply(store, &batch, &dependencies).await.map(|()| true)
}

/// Returns the call's intent, masked because it may be sent to Ollama.
fn intent_of(told: Told, call: &StoredCall) -> Option<Intent> {
    let text = masking::keys(&masking::clean(&call.mask()(call.intent.as_ref().filter(|_| told.teaches)?)));
    let Told { tenant_id, tool_id, caller, created_at, .. } = told;
    Some(Intent { tenant_id, tool_id, caller, text: excerpt(text.trim(), LEARNED_BYTES).into_owned(), at: created_at })
}

async fn dependencies_of(
    coordinator: &Coordinator,
    told: &Told,
    call: &StoredCall,
    outcome: &Outcome,
) -> Result<Vec<Dependency>, StoreError> {
    let Ok(tool) = coordinator.backplane.catalog.get(told.tool_ref).await? else { return Ok(Vec::new()) };
    let inline =
        workflow::inline_plan(&tool.manifest.run, &call.parameters.tree().unwrap_or(Tree::Null)).ok().flatten();
    let ran = |step: &str| outcome.steps.get(step).is_some_and(|report| report.status == StepStatus::Success);
    let pairs = inline.iter().chain(&tool.compiled.workflow).flat_map(|plan| plan.dependencies(ran));
    let dependency = |(tool_id, needed): (&str, &str)| Dependency {
        tenant_id: told.tenant_id.clone(),
        tool_id: tool_id.into(),
        needed: needed.into(),
    };
    Ok(pairs.map(dependency).collect())
}
