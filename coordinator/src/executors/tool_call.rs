//! What is the same for every tool that a coordinator runs: its stored call, its timeout, its
//! `started` event, and the last changes to its outcome.

use std::sync::Arc;
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use tokio::task::block_in_place;
use tokio::time::Instant;
use toolbus_core::lifecycle::{self, NextStep};
use toolbus_core::redaction::masking;
use toolbus_core::resource_limits::resolve_limits;
use toolbus_infra::Infra;
use toolbus_infra::artifacts::{ArtifactError, ArtifactOrigin, ResultFile};
use toolbus_infra::catalog::Definition;
use toolbus_infra::postgres::{Execution, StoredCall, executions};
use toolbus_infra::telemetry::traces::Span;
use toolbus_schemas::artifact::Artifact;
use toolbus_schemas::manifest::{CoordinatorExecutor, Executor};
use toolbus_schemas::resources::Bounds;
use toolbus_schemas::{CallError, Code, Outcome, Status, event};

use super::attempt::{Attempt, ToolCall};
use super::memory_share::MemoryAllowance;
use crate::Coordinator;
use crate::access::unavailable;

/// A call that has been read, and that has the memory to start.
pub(super) struct PreparedCall<'a> {
    tool: Arc<Definition>,
    call: StoredCall,
    memory: MemoryAllowance<'a>,
}

/// Does what a call needs before it is claimed, so that none of it counts against its timeout.
/// Returns `None` if the call or its tool cannot be read.
pub(super) async fn prepare<'a>(
    coordinator: &'a Coordinator,
    due: &Execution,
) -> Result<Option<PreparedCall<'a>>, CallError> {
    let infra = &coordinator.infra;
    let mut memory = MemoryAllowance::reserve(coordinator, due).await?;
    let tool = infra
        .catalog
        .get(due.tool_ref.unwrap_or_default())
        .await
        .map_err(unavailable)?;
    let call = executions::stored_call(&infra.store, due.id)
        .await
        .map_err(unavailable)?;
    let (Ok(tool), Some(call)) = (tool, call) else {
        return Ok(None);
    };
    if tool.manifest.run.profile().is_composite {
        memory.base_bytes += super::workflow::plan_bytes(&tool, &call);
        memory.grow_to(0)?;
    }
    Ok(Some(PreparedCall { tool, call, memory }))
}

pub(super) async fn run(
    coordinator: &Coordinator,
    attempt: Attempt,
    prepared: Option<PreparedCall<'_>>,
) -> Result<NextStep, CallError> {
    let infra = &coordinator.infra;
    let claimed_at = Instant::now();
    let execution = attempt.execution.clone();
    let Some(PreparedCall {
        tool,
        call,
        mut memory,
    }) = prepared
    else {
        let error = CallError::new(Code::OUTCOME_UNKNOWN, "the stored call cannot be read");
        return Ok(NextStep::Finish(error.mark_may_have_acted().into()));
    };
    if attempt.is_restored && tool.manifest.run.profile().is_composite {
        return Ok(NextStep::Finish(
            lifecycle::restored_from_backup_error().into(),
        ));
    }
    let agent = [&call.agent_bounds, &call.token_bounds()];
    let timeout = match resolve_limits(
        &Bounds::default(),
        agent,
        &tool.manifest,
        &tool.compiled.hosts,
        &call.request_bounds,
    ) {
        Ok(limits) => Duration::from_secs_f64(limits.timeout_seconds),
        Err(error) => return Ok(NextStep::Finish(error.into())),
    };

    let mut span = Span::for_attempt(call.trace, &execution);
    let is_resumed = attempt.is_resumed();
    let mut tool_call = ToolCall {
        coordinator,
        attempt,
        tool,
        call,
        trace: span.context,
        timeout,
        claimed_at,
    };
    let announce = async {
        if !is_resumed {
            announce_start(infra, &execution).await;
        }
    };
    let (outcome, ()) = tokio::join!(Box::pin(dispatch(&tool_call, &mut memory)), announce);
    let Some(outcome) = outcome? else {
        return Ok(NextStep::Suspend {
            after: super::SUSPENSION,
        });
    };
    // A child call's sensitive result makes this call's own sensitive.
    tool_call.call.relations.inherited.inherits_secrets |= outcome.execution_metadata.sensitive;
    let mut outcome = Box::pin(finalize(infra, &execution, &tool_call.call, outcome)).await?;
    add_durations(&execution, &mut outcome);
    if let Some(error) = &outcome.error {
        span.set_error(error.code);
    }
    Ok(NextStep::Finish(outcome))
}

/// Returns `None` if the executor gives way to other calls before it has an outcome.
async fn dispatch(
    call: &ToolCall<'_>,
    memory: &mut MemoryAllowance<'_>,
) -> Result<Option<Outcome>, CallError> {
    let Executor::Coordinator(executor) = call.tool.manifest.run.profile().executor else {
        let error = CallError::new(Code::INVALID_MANIFEST, "only a worker runs this tool");
        return Ok(Some(error.into()));
    };
    match executor {
        CoordinatorExecutor::Workflow => super::workflow::run(call, memory).await,
        CoordinatorExecutor::Preset => super::preset::run(call, memory).await,
        CoordinatorExecutor::SearchTools => super::lookups::search_tools(call).await.map(Some),
        CoordinatorExecutor::GetResult => super::lookups::get_result(call).await.map(Some),
    }
}

async fn announce_start(infra: &Infra, execution: &Execution) {
    let data = execution.event_data(Status::Running);
    let started = infra
        .announcer
        .attempt_event(event::STARTED, execution, data);
    infra.announcer.cache_status(execution, Status::Running);
    let _ = infra.publisher.publish(&[started]).await;
}

/// Adds the outcome's metadata, masks it where that is asked for, and stores a result that is too
/// large for a response.
pub(super) async fn finalize(
    infra: &Infra,
    execution: &Execution,
    call: &StoredCall,
    mut outcome: Outcome,
) -> Result<Outcome, CallError> {
    outcome.execution_metadata = call.add_call_metadata(outcome.execution_metadata);
    if call.masks_results {
        block_in_place(|| masking::mask_outcome(&mut outcome, &masking::sanitize));
    }
    if let Some(result) = outcome.take_large_result() {
        let file = ResultFile::from_result(&result);
        let origin = ArtifactOrigin::Result(execution, call);
        match infra
            .artifacts
            .put(origin, file.media_type, file.content.into())
            .await
        {
            Ok(stored) => outcome.set_result_artifact(Artifact {
                name: Some(file.name.to_owned()),
                ..stored
            }),
            Err(error @ ArtifactError::Store(_)) => return Err(error.into()),
            Err(error) => outcome.error = Some(CallError::from(error).mark_may_have_acted()),
        }
    }
    Ok(outcome)
}

fn add_durations(execution: &Execution, outcome: &mut Outcome) {
    let started_at = execution.started_at.unwrap_or(execution.created_at);
    let milliseconds = |time: TimeDelta| time.num_milliseconds().max(0).unsigned_abs();
    outcome.execution_metadata.duration_ms = milliseconds(Utc::now() - started_at);
    outcome.execution_metadata.queued_ms = milliseconds(started_at - execution.created_at);
}
