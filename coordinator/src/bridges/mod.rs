//! Serves workers' requests for documents and checkpoints, by calling the tools that the tenant has mapped for them. Those are ordinary calls, with the rights of the call that they serve.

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
use toolbus_core::workflow::Launch;
use toolbus_infra::postgres::asks::{self, Ask, Question};
use toolbus_infra::postgres::{self, Execution, StoredCall};
use toolbus_schemas::api::TenantSettings;
use toolbus_schemas::bridge::Mapping;
use toolbus_schemas::json::Tree;
use toolbus_schemas::size::Size;
use toolbus_schemas::{CallError, Code, Json};

use crate::access::unavailable;
use crate::executors::workflow::Children;
use crate::poll_interval::Rhythm;
use crate::{Coordinator, memory};

const ASKS_AT_ONCE: usize = 64;
const MIRRORS_AT_ONCE: usize = 16;
const SLOWEST: Duration = Duration::from_millis(250);
const MIRROR_TRIES: i32 = 5;
/// A running call waits for these calls, so they go ahead of the tenant's others.
const PRIORITY: u8 = 10;

struct Errand<'a> {
    coordinator: &'a Coordinator,
    execution: &'a Execution,
    call: &'a StoredCall,
    settings: &'a TenantSettings,
    children: Children<'a>,
}

pub(crate) async fn keep_answering(coordinator: &Arc<Coordinator>) -> Infallible {
    let (store, rhythm, mut awaited, mut mirrors) =
        (&coordinator.backplane.store, Rhythm::default(), JoinSet::new(), JoinSet::new());
    loop {
        store.until_up().await;
        while awaited.try_join_next().or(mirrors.try_join_next()).is_some() {}
        for ask in asks::take_due(store, ASKS_AT_ONCE - awaited.len(), MIRRORS_AT_ONCE - mirrors.len())
            .await
            .unwrap_or_default()
        {
            let coordinator = Arc::clone(coordinator);
            let errands = if ask.id == ask.execution_id { &mut mirrors } else { &mut awaited };
            errands.spawn(async move {
                if let Err(error) = Box::pin(answer(&coordinator, &ask)).await {
                    tracing::warn!(execution = %ask.execution_id, code = %error.code, "a bridge will be tried again");
                }
            });
        }
        rhythm.rest(!awaited.is_empty(), SLOWEST).await;
        coordinator.outstanding.rest_in_a_lull().await;
    }
}

/// Serves one request. After a failure the request stays stored, and becomes due again.
async fn answer(coordinator: &Coordinator, ask: &Ask) -> Result<(), CallError> {
    let store = &coordinator.backplane.store;
    let found = postgres::executions::by_id(store, ask.execution_id).await.map_err(unavailable)?;
    let call = postgres::executions::call(store, ask.execution_id).await.map_err(unavailable)?;
    let (Some(found), Some(call), Some(question)) = (found, call, &ask.question) else {
        return asks::close(store, ask).await.map_err(unavailable);
    };
    let (execution, tenant) = (&found.execution, coordinator.rules.tenant(&found.execution.tenant_id).await?);
    let mut children = Children::new(coordinator, execution, &call, &format!("{}.{}.", ask.id.simple(), ask.tries));
    children.ties.priority = Some(PRIORITY);
    let mut errand = Errand { coordinator, execution, call: &call, settings: &tenant.settings, children };
    let (run, code) = match question {
        Question::Documents(wanted) => (errand.documents(wanted).boxed(), Code::DOCUMENTS_UNAVAILABLE),
        Question::Restore => (errand.restore().boxed(), Code::RESTORE_FAILED),
        Question::Mirror => (errand.mirror().boxed(), Code::CHECKPOINT_NOT_SAVED),
    };
    let late = || CallError::new(code, format!("the bridge did not answer within {} s", asks::PATIENCE.as_secs()));
    let answer: Result<Json, _> = timeout(asks::PATIENCE, run).await.unwrap_or_else(|_| Err(late()));
    if !errand.children.is_empty() {
        errand.children.cancel_all().await?;
    }
    match (question, answer) {
        (_, Err(error)) if error.code == Code::UNAVAILABLE => Err(error),
        (Question::Mirror, Err(error)) if ask.tries < MIRROR_TRIES => Err(error),
        (Question::Mirror, mirrored) => {
            let result = if mirrored.is_ok() { "saved" } else { "failed" };
            metrics::counter!("toolbus_checkpoints_mirrored_total", "result" => result).increment(1);
            asks::close(store, ask).await.map_err(unavailable)
        }
        (_, answer) => asks::answer(store, ask.id, &answer).await.map_err(unavailable),
    }
}

fn launch(mapping: &Mapping, key: String, scope: &Tree) -> Result<Launch, CallError> {
    let parameters = render_parameters(mapping, scope)?.to_json();
    let tool_id = mapping.tool_id.to_string();
    Ok(Launch { key, tool_id, tool_version: None, parameters, sensitive: Vec::new(), is_compensation: false })
}

impl Errand<'_> {
    /// Calls a mapped tool and reads its result. The inner error is that call's own; the outer one is an outage.
    async fn call_one(
        &mut self,
        mapping: &Mapping,
        key: String,
        scope: &Tree,
    ) -> Result<Result<Tree, CallError>, CallError> {
        let budget = &self.coordinator.backplane.budget;
        let launch = match budget.compute(self.children.tenant_id(), || launch(mapping, key.clone(), scope)).await {
            Ok(launch) => launch,
            Err(error) => return Ok(Err(error)),
        };
        let response =
            self.children.all(vec![launch]).await?.remove(&key).ok_or_else(|| CallError::unavailable("PostgreSQL"))?;
        if let Some(error) = response.error {
            return Ok(Err(error));
        }
        // A truncated result is an error, because the tool that receives the document or state cannot see the flag.
        if response.execution_metadata.truncated {
            return Ok(Err(CallError::new(Code::TOO_LARGE, "the mapped tool gave only a part of its result")));
        }
        let tenant_id = self.children.tenant_id();
        let (account, bytes) =
            (memory::replies_account(tenant_id), response.result_artifact().map_or(0, |file| file.bytes));
        let _room = budget.requests.reserve(&account, memory::for_reply(bytes as usize)).await;
        let result = match response.result_artifact() {
            Some(artifact) => self.children.read_result(artifact).await?.map(Some),
            None => Ok(response.result),
        };
        let read = async {
            let result = result?;
            let size = Size::of(result.as_ref().map_or("", Json::as_str)).check("the mapped tool's result")?;
            budget.parse(tenant_id, size, budget.compute(tenant_id, || render_result(mapping, result.as_ref()))).await
        };
        Ok(read.await)
    }
}
