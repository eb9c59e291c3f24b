//! Serves workers' requests for documents and checkpoints, by calling the tools that the tenant has
//! mapped for them. Those are ordinary calls, with the rights of the call that they serve.

pub(crate) mod checkpoint_mirror;
mod documents;
pub(crate) mod sql;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::task::JoinSet;
use tokio::time::timeout;
use toolbus_core::bridge::{render_parameters, render_result};
use toolbus_core::workflow::StepCall;
use toolbus_infra::postgres::asks::{self, WorkerRequest, WorkerRequestKind};
use toolbus_infra::postgres::{self, Execution, StoredCall};
use toolbus_schemas::api::TenantSettings;
use toolbus_schemas::bridge::Mapping;
use toolbus_schemas::json::Tree;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{CallError, Code, Json};

use crate::access::unavailable;
use crate::executors::workflow::ChildCalls;
use crate::poll_interval::PollInterval;
use crate::{Coordinator, memory};

const REQUEST_CONCURRENCY: usize = 64;
const MIRROR_CONCURRENCY: usize = 16;
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_MIRROR_TRIES: i32 = 5;
/// A running call waits for these calls, so they go ahead of the tenant's others.
const PRIORITY: u8 = 10;

struct BridgeTask<'a> {
    coordinator: &'a Coordinator,
    execution: &'a Execution,
    call: &'a StoredCall,
    settings: &'a TenantSettings,
    children: ChildCalls<'a>,
}

pub(crate) async fn run_bridge_loop(coordinator: &Arc<Coordinator>) -> Infallible {
    let store = &coordinator.infra.store;
    let rhythm = PollInterval::default();
    let mut awaited = JoinSet::new();
    let mut mirrors = JoinSet::new();
    loop {
        store.until_up().await;
        while awaited
            .try_join_next()
            .or(mirrors.try_join_next())
            .is_some()
        {}
        for ask in asks::take_due(
            store,
            REQUEST_CONCURRENCY - awaited.len(),
            MIRROR_CONCURRENCY - mirrors.len(),
        )
        .await
        .unwrap_or_default()
        {
            let coordinator = Arc::clone(coordinator);
            let errands = if ask.id == ask.execution_id {
                &mut mirrors
            } else {
                &mut awaited
            };
            errands.spawn(async move {
                if let Err(error) = Box::pin(answer(&coordinator, &ask)).await {
                    tracing::warn!(execution = %ask.execution_id, code = %error.code, "a bridge will be tried again");
                }
            });
        }
        rhythm.wait(!awaited.is_empty(), MAX_POLL_INTERVAL).await;
        coordinator.outstanding.sleep_while_idle().await;
    }
}

/// Serves one request. After a failure the request stays stored, and becomes due again.
async fn answer(coordinator: &Coordinator, ask: &WorkerRequest) -> Result<(), CallError> {
    let store = &coordinator.infra.store;
    let found = postgres::executions::by_id(store, ask.execution_id)
        .await
        .map_err(unavailable)?;
    let call = postgres::executions::stored_call(store, ask.execution_id)
        .await
        .map_err(unavailable)?;
    let (Some(found), Some(call), Some(question)) = (found, call, &ask.question) else {
        return asks::remove_unless_repeated(store, ask)
            .await
            .map_err(unavailable);
    };
    let execution = &found.execution;
    let tenant = coordinator.rules.tenant(&found.execution.tenant_id).await?;
    let mut children = ChildCalls::new(
        coordinator,
        execution,
        &call,
        &format!("{}.{}.", ask.id.simple(), ask.tries),
    );
    children.ties.priority = Some(PRIORITY);
    let mut errand = BridgeTask {
        coordinator,
        execution,
        call: &call,
        settings: &tenant.settings,
        children,
    };
    let (run, code) = match question {
        WorkerRequestKind::Documents(wanted) => (
            errand.read_documents(wanted).boxed(),
            Code::DOCUMENTS_UNAVAILABLE,
        ),
        WorkerRequestKind::Restore => (errand.restore_checkpoint().boxed(), Code::RESTORE_FAILED),
        WorkerRequestKind::Mirror => (
            errand.mirror_checkpoint().boxed(),
            Code::CHECKPOINT_NOT_SAVED,
        ),
    };
    let late = || {
        CallError::new(
            code,
            format!(
                "the bridge did not answer within {} s",
                asks::ANSWER_TIMEOUT.as_secs()
            ),
        )
    };
    let answer: Result<Json, _> = timeout(asks::ANSWER_TIMEOUT, run)
        .await
        .unwrap_or_else(|_| Err(late()));
    if !errand.children.is_empty() {
        errand.children.cancel_all().await?;
    }
    match (question, answer) {
        (_, Err(error)) if error.code == Code::UNAVAILABLE => Err(error),
        (WorkerRequestKind::Mirror, Err(error)) if ask.tries < MAX_MIRROR_TRIES => Err(error),
        (WorkerRequestKind::Mirror, mirrored) => {
            let result = if mirrored.is_ok() { "saved" } else { "failed" };
            metrics::counter!("toolbus_checkpoints_mirrored_total", "result" => result)
                .increment(1);
            asks::remove_unless_repeated(store, ask)
                .await
                .map_err(unavailable)
        }
        (_, answer) => asks::answer(store, ask.id, &answer)
            .await
            .map_err(unavailable),
    }
}

fn launch(mapping: &Mapping, key: String, scope: &Tree) -> Result<StepCall, CallError> {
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
        let launch = match budget
            .compute(self.children.tenant_id(), || {
                launch(mapping, key.clone(), scope)
            })
            .await
        {
            Ok(launch) => launch,
            Err(error) => return Ok(Err(error)),
        };
        let response = self
            .children
            .launch_and_wait(vec![launch])
            .await?
            .remove(&key)
            .ok_or_else(|| CallError::unavailable("PostgreSQL"))?;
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
        let _room = budget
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
                .parse(
                    tenant_id,
                    size,
                    budget.compute(tenant_id, || render_result(mapping, result.as_ref())),
                )
                .await
        };
        Ok(read.await)
    }
}
