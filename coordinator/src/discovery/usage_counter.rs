//! Feeds finished executions to the graph, and their intents to the search.

use std::convert::Infallible;
use std::time::Duration;

use toolbus_core::redaction::masking;
use toolbus_infra::Infra;
use toolbus_infra::postgres::{StoreError, StoredCall};
use toolbus_schemas::json::Tree;
use toolbus_schemas::workflow::StepStatus;
use toolbus_schemas::{Outcome, excerpt};

use super::sql::graph::count::{self, Dependency, LearnableCall};
use super::sql::intents::{self, Intent};
use crate::{Coordinator, jobs};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const READ_BATCH_SIZE: usize = 64;
const MAX_INTENT_BYTES: usize = 1024;
/// The limit for one batch. A single workflow can have a hundred thousand dependencies.
const MAX_DEPENDENCIES: usize = 50_000;

pub(super) async fn run_usage_counter(coordinator: &Coordinator) -> Infallible {
    loop {
        if !jobs::was_busy("counting calls", count_oldest(coordinator).await) {
            tokio::time::sleep(POLL_INTERVAL).await;
            coordinator.outstanding.sleep_while_idle().await;
        }
    }
}

async fn count_oldest(coordinator: &Coordinator) -> Result<bool, StoreError> {
    let store = &coordinator.infra.store;
    let batch = count::oldest_batch(store).await?;
    metrics::gauge!("toolbus_graph_lag_seconds")
        .set(batch.as_ref().map_or(0.0, |batch| batch.age_seconds));
    let Some(batch) = batch else { return Ok(false) };
    let mut new_intents = Vec::new();
    let mut dependencies = Vec::new();
    for ids in batch.learnable.chunks(READ_BATCH_SIZE) {
        for mut finished in count::read_learnable_calls(store, ids).await? {
            let Some((call, outcome)) = finished.open(store) else {
                continue;
            };
            if let Some(outcome) = outcome {
                dependencies
                    .extend(dependencies_of(&coordinator.infra, &finished, &call, &outcome).await?);
                dependencies.truncate(MAX_DEPENDENCIES);
            }
            new_intents.extend(intent_of(finished, &call));
        }
    }
    if !new_intents.is_empty() {
        intents::add(store, &new_intents).await?;
        coordinator.embeddings.poll_interval.wake();
    }
    count::count_batch(store, &batch, &dependencies)
        .await
        .map(|()| true)
}

/// Returns the call's intent, masked because it may be sent to Ollama.
fn intent_of(finished: LearnableCall, call: &StoredCall) -> Option<Intent> {
    let text = masking::mask_api_keys(&masking::sanitize(&call.mask()(
        call.intent.as_ref().filter(|_| finished.teaches)?,
    )));
    let LearnableCall {
        tenant_id,
        tool_id,
        caller,
        created_at,
        ..
    } = finished;
    Some(Intent {
        tenant_id,
        tool_id,
        caller,
        text: excerpt(text.trim(), MAX_INTENT_BYTES).into_owned(),
        at: created_at,
    })
}

async fn dependencies_of(
    infra: &Infra,
    finished: &LearnableCall,
    call: &StoredCall,
    outcome: &Outcome,
) -> Result<Vec<Dependency>, StoreError> {
    let Ok(tool) = infra.catalog.get(finished.tool_ref).await? else {
        return Ok(Vec::new());
    };
    let inline = toolbus_core::manifest::inline_plan(
        &tool.manifest.run,
        &call.parameters.tree().unwrap_or(Tree::Null),
    )
    .ok()
    .flatten();
    let ran = |step: &str| {
        outcome
            .steps
            .get(step)
            .is_some_and(|report| report.status == StepStatus::Success)
    };
    let pairs = inline
        .iter()
        .chain(&tool.compiled.workflow)
        .flat_map(|plan| plan.tool_dependencies(ran));
    let dependency = |(tool_id, needed): (&str, &str)| Dependency {
        tenant_id: finished.tenant_id.clone(),
        tool_id: tool_id.into(),
        depends_on: needed.into(),
    };
    Ok(pairs.map(dependency).collect())
}
