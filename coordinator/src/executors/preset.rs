//! Runs a preset: one child call of another tool, with the fixed parameters added. The right to call
//! the preset covers that call, and every other check is made as for any.

use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::{sleep, sleep_until};
use toolbus_core::lifecycle;
use toolbus_core::redaction::masking::{self, Mask};
use toolbus_core::redaction::sensitive;
use toolbus_core::workflow::StepCall;
use toolbus_infra::artifacts::{ArtifactError, ArtifactOrigin, ArtifactReader};
use toolbus_infra::memory;
use toolbus_schemas::artifact::{self, Artifact};
use toolbus_schemas::json::Tree;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::state::Purpose;
use toolbus_schemas::{CallError, Code, Outcome, Response};

use super::attempt::ToolCall;
use super::children::{ChildCalls, Secrecy};
use super::memory_share::MemoryAllowance;
use crate::access::TokenExpiry;
use crate::registry::presets::FixedValues;

const KEY: &str = "preset";
/// How often a preset that only waits looks whether others need its slot or its memory.
const GIVE_WAY_INTERVAL: Duration = Duration::from_secs(1);

/// Returns `None` if it gives way to other calls first.
pub(super) async fn run(
    tool_call: &ToolCall<'_>,
    memory: &mut MemoryAllowance<'_>,
) -> Result<Option<Outcome>, CallError> {
    let ToolCall {
        coordinator,
        attempt,
        tool,
        call,
        ..
    } = tool_call;
    let execution = &attempt.execution;
    let preset = tool
        .manifest
        .run
        .preset()
        .expect("the profile chose this executor");
    let fixed = match FixedValues::open(&coordinator.infra.vault, &execution.tenant_id, preset) {
        Ok(fixed) => fixed,
        Err(error) => return Ok(Some(error.into())),
    };
    let mut children = ChildCalls::new(coordinator, execution, call, "");
    children.trace = tool_call.trace;
    children.secrecy = Secrecy::Marked;
    children.purpose = execution.purpose.of_child(Purpose::Preset);
    children.relations.granted_tool = Some(preset.tool_id.to_string());
    children.relations.needs_valid_token =
        TokenExpiry::of(execution, call) == TokenExpiry::Enforced;
    children.relations.inherited.inherits_secrets = call.is_sensitive();
    if attempt.is_resumed() {
        children.find_earlier().await?;
    }
    if attempt.is_cancelled() && !children.was_made_earlier(KEY) {
        return Ok(Some(lifecycle::cancelled_error().into()));
    }

    memory.grow_to(memory::for_request(call.parameters.as_str().len()))?;
    let merge = || {
        let mut parameters = call.parameters.tree().unwrap_or(Tree::Null);
        for (name, value) in fixed.parameters.fields() {
            parameters.set(name, value.clone());
        }
        parameters.to_json()
    };
    let inner_call = StepCall {
        key: KEY.to_owned(),
        tool_id: preset.tool_id.to_string(),
        tool_version: preset.tool_version.clone(),
        parameters: memory.compute(merge).await,
        sensitive: [&call.sensitive[..], &fixed.sensitive].concat(),
        is_compensation: false,
    };
    children.launch(vec![inner_call]).await?;
    let Some(mut response) = wait(tool_call, memory, &mut children).await? else {
        return Ok(None);
    };

    // The tool may echo a sealed value, even in a result that it has stored as a file.
    if let Some(artifact) = response.result_artifact().cloned() {
        memory.grow_to(memory::for_reply(artifact.bytes as usize))?;
        match children.read_result(&artifact).await? {
            Ok(result) => response.result = Some(result),
            Err(error) => return Ok(Some(error.mark_may_have_acted().into())),
        }
        response.artifacts.pop();
    }
    let mut outcome = outcome_of(response);
    if !fixed.sensitive.is_empty() {
        let result = outcome.result.as_ref().map_or("", |result| result.as_str());
        memory.grow_to(JsonSize::of(result).weight())?;
        let mask = sensitive::mask(fixed.parameters, &fixed.sensitive);
        block_in_place(|| masking::mask_outcome(&mut outcome, &mask));
        for file in &outcome.artifacts {
            memory.grow_to(memory::for_reply(file.bytes as usize))?;
            if let Err(error) = take_over_file(tool_call, file, &mask).await? {
                return Ok(Some(error.mark_may_have_acted().into()));
            }
        }
    }
    Ok(Some(outcome))
}

/// Stores a file of the inner call as the preset's own, which its caller may read, unless it holds a
/// sealed value. The outer error is an outage.
async fn take_over_file(
    tool_call: &ToolCall<'_>,
    file: &Artifact,
    mask: &impl Mask,
) -> Result<Result<(), CallError>, CallError> {
    let artifacts = &tool_call.coordinator.infra.artifacts;
    let execution = &tool_call.attempt.execution;
    let reader = ArtifactReader::caller_of(execution, &tool_call.call);
    let Some((media_type, content)) = artifacts.read_whole(reader, &file.id).await? else {
        return Ok(Err(artifact::not_found(&file.id)));
    };
    if block_in_place(|| masking::mask_text(&mut String::from_utf8_lossy(&content).into(), mask)) {
        let message = "the tool wrote one of the preset's sensitive values into a file, so its \
            result is withheld";
        return Ok(Err(CallError::new(Code::TOOL_FAILED, message)));
    }
    let mut call = tool_call.call.clone();
    call.relations.inherited.inherits_secrets = true;
    let origin = ArtifactOrigin::File(execution, &call);
    match artifacts.put(origin, &media_type, content.into()).await {
        Ok(_) => Ok(Ok(())),
        Err(outage @ ArtifactError::Store(_)) => Err(outage.into()),
        Err(error) => Ok(Err(error.into())),
    }
}

/// Waits for the inner call, and cancels it if the preset is cancelled or times out.
async fn wait(
    tool_call: &ToolCall<'_>,
    memory: &MemoryAllowance<'_>,
    children: &mut ChildCalls<'_>,
) -> Result<Option<Response>, CallError> {
    let mut is_stopping = false;
    loop {
        let mut ended = Vec::new();
        let mut must_stop = false;
        tokio::select! {
            biased;
            () = tool_call.attempt.until_cancelled(), if !is_stopping => must_stop = true,
            () = sleep_until(tool_call.deadline()), if !is_stopping => must_stop = true,
            more = children.next_ended() => ended = more?,
            () = sleep(GIVE_WAY_INTERVAL) => {}
        }
        if let Some((_, mut response)) = ended.pop() {
            if let Some(error) = &mut response.error
                && error.code == Code::CANCELLED
                && tool_call.overdue().is_some()
            {
                error.code = Code::TIMEOUT;
                error.message = "the preset did not end within its timeout".to_owned();
            }
            return Ok(Some(response));
        }
        if must_stop {
            is_stopping = true;
            children.cancel_all().await?;
        } else if tool_call.coordinator.executors.is_crowded() || memory.is_needed_by_others() {
            return Ok(None);
        }
    }
}

fn outcome_of(response: Response) -> Outcome {
    Outcome {
        result: response.result,
        may_quote_secrets: response.execution_metadata.sensitive,
        error: response.error,
        cached: response.cached,
        artifacts: response.artifacts,
        sources: response.sources,
        execution_metadata: response.execution_metadata,
        steps: response.steps.into(),
        ..Outcome::default()
    }
}
