//! Runs the internal calls by which workers read documents, and mirror and restore checkpoints.
//!
//! It does so by calling the tools that the tenant has mapped for these. Those are ordinary child
//! calls of the call that the worker runs, with its rights.

mod checkpoint_mirror;
mod documents;
mod pins;

use std::time::Duration;

use futures::FutureExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use toolbus_core::bridge::{render_parameters, render_result};
use toolbus_core::lifecycle::{self, NextStep};
use toolbus_core::workflow::StepCall;
use toolbus_infra::memory;
use toolbus_infra::postgres::{Execution, StoredCall, executions, internal_calls};
use toolbus_schemas::api::TenantSettings;
use toolbus_schemas::bridge::Mapping;
use toolbus_schemas::json::Tree;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::state::Purpose;
use toolbus_schemas::workflow::URGENT_PRIORITY;
use toolbus_schemas::{CallError, Code, Json, Outcome};

use super::attempt::Attempt;
use super::children::ChildCalls;
use crate::Coordinator;
use crate::access::unavailable;

const READ_CONCURRENCY: usize = 64;
const MIRROR_CONCURRENCY: usize = 16;
/// How long a call waits for a permit. It is shorter than the time until the call is due again.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_MIRROR_RETRIES: i32 = 4;
const MIRROR_RETRY_DELAY: Duration = Duration::from_secs(35);

/// Bounds the internal calls that run at once, since each may hold megabytes. Mirrors have their
/// own, so that a slow store holds up no call that waits.
pub(super) struct Permits {
    reads: Semaphore,
    mirrors: Semaphore,
}

impl Permits {
    pub(super) fn new() -> Self {
        Self {
            reads: Semaphore::new(READ_CONCURRENCY),
            mirrors: Semaphore::new(MIRROR_CONCURRENCY),
        }
    }

    pub(super) async fn acquire(&self, purpose: Purpose) -> Result<SemaphorePermit<'_>, CallError> {
        let permits = if purpose == Purpose::MirrorCheckpoint {
            &self.mirrors
        } else {
            &self.reads
        };
        match timeout(PERMIT_TIMEOUT, permits.acquire()).await {
            Ok(Ok(permit)) => Ok(permit),
            Ok(Err(_)) | Err(_) => Err(CallError::unavailable("a slot for the bridge")),
        }
    }
}

/// One internal call at work. `execution` and `call` are those of its parent.
struct BridgeTask<'a> {
    coordinator: &'a Coordinator,
    execution: &'a Execution,
    call: &'a StoredCall,
    settings: &'a TenantSettings,
    children: ChildCalls<'a>,
}

pub(super) async fn run(
    coordinator: &Coordinator,
    attempt: Attempt,
) -> Result<NextStep, CallError> {
    let result = if attempt.is_cancelled() {
        Err(lifecycle::cancelled_error())
    } else {
        serve(coordinator, &attempt).await
    };
    let internal = &attempt.execution;
    let is_mirror = internal.purpose == Purpose::MirrorCheckpoint;
    match result {
        Err(outage) if outage.code == Code::UNAVAILABLE => Err(outage),
        Err(error) if is_mirror && internal.retries < MAX_MIRROR_RETRIES => {
            tracing::warn!(execution = %internal.id, code = %error.code, "a mirror will be retried");
            Ok(NextStep::Retry {
                after: MIRROR_RETRY_DELAY,
                code: error.code,
            })
        }
        result => {
            if is_mirror {
                let label = if result.is_ok() { "saved" } else { "failed" };
                metrics::counter!("toolbus_checkpoints_mirrored_total", "result" => label)
                    .increment(1);
            }
            Ok(NextStep::Finish(
                result.map_or_else(Outcome::from, Outcome::success),
            ))
        }
    }
}

async fn serve(coordinator: &Coordinator, attempt: &Attempt) -> Result<Json, CallError> {
    let infra = &coordinator.infra;
    let internal = &attempt.execution;
    let failure_code = match internal.purpose {
        Purpose::MirrorCheckpoint => Code::CHECKPOINT_NOT_SAVED,
        Purpose::RestoreCheckpoint => Code::RESTORE_FAILED,
        _ => Code::DOCUMENTS_UNAVAILABLE,
    };
    let parent_id = internal.parent_id.unwrap_or_default();
    let parent = executions::by_id(&infra.store, parent_id)
        .await
        .map_err(unavailable)?;
    let call = executions::stored_call(&infra.store, parent_id)
        .await
        .map_err(unavailable)?;
    let (Some(parent), Some(call)) = (parent, call) else {
        let message = "the call that this one serves is no longer kept, or cannot be read";
        return Err(CallError::new(failure_code, message));
    };
    let tenant = coordinator.rules.tenant(&internal.tenant_id).await?;
    // Each claim makes its own child calls, so that it does not find an earlier claim's failure.
    let scope = format!("{}.{}.", internal.id.simple(), internal.revision);
    let mut children = ChildCalls::new(coordinator, &parent.execution, &call, &scope);
    children.relations.inherited.priority = Some(URGENT_PRIORITY);
    // The tenant has chosen a bridge's tools, and not the tool that they serve.
    children.relations.inherited.tool_lists.clear();
    children.relations.inherited.must_be_repeatable = false;
    let mut task = BridgeTask {
        coordinator,
        execution: &parent.execution,
        call: &call,
        settings: &tenant.settings,
        children,
    };

    let work = match internal.purpose {
        Purpose::MirrorCheckpoint => task.mirror_checkpoint().boxed(),
        Purpose::RestoreCheckpoint => task.restore_checkpoint().boxed(),
        Purpose::ReadDocuments => {
            let sealed = attempt.sealed_request.clone().unwrap_or_default();
            let unreadable = || CallError::new(failure_code, "the request cannot be read");
            let wanted = internal_calls::open_request(&infra.vault, internal.id, sealed)
                .ok_or_else(unreadable)?;
            task.read_documents(wanted).boxed()
        }
        Purpose::Call
        | Purpose::Preset
        | Purpose::Hook
        | Purpose::ListServerTools
        | Purpose::ReadServerResource => {
            return Err(CallError::new(
                Code::MALFORMED,
                "no bridge serves this call",
            ));
        }
    };
    let result = timeout(internal_calls::TIMEOUT, work)
        .await
        .unwrap_or_else(|_| {
            let seconds = internal_calls::TIMEOUT.as_secs();
            Err(CallError::new(
                failure_code,
                format!("the bridge did not answer within {seconds} s"),
            ))
        });
    if !task.children.is_empty() {
        task.children.cancel_all().await?;
    }
    result
}

fn mapped_call(mapping: &Mapping, key: String, scope: &Tree) -> Result<StepCall, CallError> {
    let parameters = render_parameters(mapping, scope)?.to_json();
    let tool_id = mapping.tool_id.to_string();
    Ok(StepCall {
        key,
        tool_id,
        tool_version: None,
        parameters,
        sensitive: Vec::new(),
        is_compensation: false,
    })
}

impl BridgeTask<'_> {
    /// Calls a mapped tool and reads its result. The inner error is that call's own; the outer one
    /// is an outage.
    async fn call_mapped_tool(
        &mut self,
        mapping: &Mapping,
        key: String,
        scope: &Tree,
    ) -> Result<Result<Tree, CallError>, CallError> {
        let budget = &self.coordinator.infra.budget;
        let call = match budget
            .run_cpu_bound(self.children.tenant_id(), || {
                mapped_call(mapping, key, scope)
            })
            .await
        {
            Ok(call) => call,
            Err(error) => return Ok(Err(error)),
        };
        let response = self.children.call_one(call).await?;
        if let Some(error) = response.error {
            return Ok(Err(error));
        }
        // A truncated result is an error, because the tool that receives the document or state
        // cannot see the flag.
        if response.execution_metadata.truncated {
            return Ok(Err(CallError::new(
                Code::TOO_LARGE,
                "the mapped tool gave only a part of its result",
            )));
        }
        let tenant_id = self.children.tenant_id();
        let account = memory::replies_account(tenant_id);
        let bytes = response.result_artifact().map_or(0, |file| file.bytes);
        let _reservation = budget
            .requests
            .reserve(&account, memory::for_reply(bytes as usize))
            .await;
        let result = match response.result_artifact() {
            Some(artifact) => self.children.read_result(artifact).await?.map(Some),
            None => Ok(response.result),
        };
        let read = async {
            let result = result?;
            let size = JsonSize::of(result.as_ref().map_or("", Json::as_str))
                .check_value_count("the mapped tool's result")?;
            budget
                .with_parse_memory(
                    tenant_id,
                    size,
                    budget.run_cpu_bound(tenant_id, || render_result(mapping, result.as_ref())),
                )
                .await
        };
        Ok(read.await)
    }
}
