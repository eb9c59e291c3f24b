//! One attempt's checkpoints: the state that it starts from, and those that it saves.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::timeout;
use toolbus_core::channel::CheckpointRequest;
use toolbus_infra::delta::DeltaChain;
use toolbus_infra::postgres::{ResumePoint, StoreError, checkpoints};
use toolbus_schemas::api::StorageKind;
use toolbus_schemas::{CallError, Code, Json};
use uuid::Uuid;

use super::AttemptInput;
use super::bridges;
use crate::Worker;

const MAX_NAMES: usize = 32;
const DEFAULT_LIFETIME_SECONDS: f64 = 7.0 * 86_400.0;
const MAX_LIFETIME_SECONDS: f64 = 366.0 * 86_400.0;
/// A tool waits this long for PostgreSQL to come back.
const SAVE_TIMEOUT: Duration = Duration::from_secs(20);

/// Returns the call's own last checkpoint, or else the one that it resumes from.
pub(crate) async fn restore(
    worker: &Arc<Worker>,
    AttemptInput {
        execution, call, ..
    }: &AttemptInput<'_>,
) -> Result<Option<Json>, CallError> {
    let store = &worker.infra.store;
    let failed = |error: StoreError| CallError::new(Code::RESTORE_FAILED, error.to_string());
    let load = async |id: Uuid, name: Option<&str>| match store
        .retry_until_available(|| checkpoints::find(store, id, &execution.tool_id, name))
        .await
        .map_err(failed)?
    {
        Some(number) => store
            .retry_until_available(|| checkpoints::restore(store, id, number))
            .await
            .map_err(failed)?
            .map(Some),
        None => Ok(None),
    };
    if execution.attempts > 1
        && let Some(state) = load(execution.id, None).await?
    {
        return Ok(Some(state));
    }
    // A fallback is another tool, so the first tool's state is not passed to it.
    let Some(ResumePoint {
        execution_id, name, ..
    }) = call
        .relations
        .context
        .resume
        .as_ref()
        .filter(|_| call.fallback_from.is_none())
    else {
        return Ok(None);
    };
    if let Some(id) = execution_id
        && let Some(state) = load(*id, name.as_deref()).await?
    {
        return Ok(Some(state));
    }
    if name.is_some() {
        return Err(CallError::for_field(
            Code::CHECKPOINT_NOT_FOUND,
            "resume_from",
            "names a checkpoint that has expired",
        ));
    }
    bridges::restore_mirrored(worker, execution).await.map(Some)
}

pub(crate) struct CheckpointSaver<'a> {
    worker: &'a Worker,
    input: &'a AttemptInput<'a>,
    chain: DeltaChain,
    names: HashSet<String>,
    /// The internal call that was last made to mirror a checkpoint.
    last_mirror: Option<Uuid>,
}

impl<'a> CheckpointSaver<'a> {
    pub(crate) fn new(worker: &'a Worker, input: &'a AttemptInput<'a>) -> Self {
        Self {
            worker,
            input,
            chain: DeltaChain::new(input.execution.attempts),
            names: HashSet::new(),
            last_mirror: None,
        }
    }

    /// Returns once the checkpoint is durable.
    pub(crate) async fn save(
        &mut self,
        CheckpointRequest {
            state,
            name,
            expires_in_seconds,
        }: CheckpointRequest,
    ) -> Result<(), CallError> {
        let store = &self.worker.infra.store;
        let AttemptInput {
            execution, call, ..
        } = self.input;
        let not_saved = |why: &str| {
            CallError::new(
                Code::CHECKPOINT_NOT_SAVED,
                format!("the checkpoint was not saved: {why}"),
            )
        };
        let name = name.as_deref();
        if name.is_some_and(|name| !self.names.contains(name)) && self.names.len() >= MAX_NAMES {
            return Err(CallError::new(
                Code::TOO_LARGE,
                format!("an attempt may use {MAX_NAMES} names for checkpoints"),
            ));
        }
        self.names.extend(name.map(str::to_owned));
        let lifetime = expires_in_seconds
            .unwrap_or(DEFAULT_LIFETIME_SECONDS)
            .clamp(0.0, MAX_LIFETIME_SECONDS);
        let link = block_in_place(|| self.chain.push(state.as_str().into()))
            .map_err(|error| not_saved(&error.to_string()))?;
        let quotas = &self.worker.infra.quotas;
        let put = || async {
            match quotas
                .check(
                    &execution.tenant_id,
                    StorageKind::Checkpoints,
                    link.content.len(),
                )
                .await?
            {
                Ok(()) => checkpoints::put(store, execution, &link, name, lifetime)
                    .await
                    .map(Ok),
                Err(refusal) => Ok(Err(refusal)),
            }
        };
        let written = timeout(SAVE_TIMEOUT, store.retry_until_available(put)).await;
        let refusal = match written {
            Ok(Ok(Ok(true))) => None,
            Ok(Ok(Ok(false))) => Some(not_saved("this attempt no longer holds the call")),
            Ok(Ok(Err(over_quota))) => Some(over_quota),
            Ok(Err(_)) | Err(_) => Some(not_saved("PostgreSQL did not take it")),
        };
        if let Some(refusal) = refusal {
            self.chain.restart();
            return Err(refusal);
        }
        metrics::counter!("toolbus_checkpoints_total").increment(1);
        if call.relations.context.is_mirrored && !call.is_sensitive() {
            // If this fails, the next checkpoint asks again.
            self.last_mirror = bridges::request_mirror(store, execution, self.last_mirror)
                .await
                .ok();
        }
        Ok(())
    }
}
