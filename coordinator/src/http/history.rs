//! Routes that read executions. Only a call's own maker sees its outcome as it was given.

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use toolbus_backplane::state::status;
use toolbus_backplane::store::executions::{self, Filter, Found};
use toolbus_backplane::store::workers;
use toolbus_schemas::api::{Execution, ExecutionSummary, History, Page, Role, StatusOnly};
use toolbus_schemas::machine::Wait;
use toolbus_schemas::{CallError, Code, Outcome, Response, Status, masking};
use uuid::Uuid;

use super::extract::{Id, Member, Query};
use super::{Answer, App, page, page_size, turn, whole};
use crate::access::Bearer;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ListQuery {
    tool_id: Option<String>,
    status: Option<Status>,
    agent_did: Option<String>,
    cursor: Option<Uuid>,
    limit: Option<u32>,
}

pub(super) async fn list(
    State(app): State<App>,
    Member(reader): Member,
    Query(ListQuery { tool_id, status, agent_did, cursor, limit }): Query<ListQuery>,
) -> Answer<Json<Page<ExecutionSummary>>> {
    let (sight, size) = (reader.sight(), page_size(limit));
    if sight.agent_did.zip(agent_did.as_deref()).is_some_and(|(own, asked)| own != asked) {
        return Ok(whole([]));
    }
    let (agent_did, user_id) = (agent_did.or(sight.agent_did.map(Into::into)), sight.user_id.map(Into::into));
    let filter = Filter { agent_did, user_id, key_id: sight.key_id, tool_id, status, before: cursor };
    let _turn = turn(&app.listings).await?;
    let rows = executions::list(&app.coordinator.backplane.store, &reader.tenant_id, &filter, size + 1).await?;
    let Page { items, next_cursor } = page(rows, size, |(id, _)| id.to_string());
    let items = items.into_iter().map(|(_, summary)| summary).filter(|summary| reader.sees_calls_of(&summary.tool_id));
    Ok(Json(Page { items: items.collect(), next_cursor }))
}

pub(super) async fn show(State(app): State<App>, Member(reader): Member, Id(id): Id) -> Answer<Json<Execution>> {
    let (backplane, found) = (&app.coordinator.backplane, find(&app, &reader, &id).await?);
    let (execution, response) = (&found.execution, response_for(&app, &reader, &found).await?);
    let (pool, is_served) = workers::pool_of(&backplane.store, execution.id).await?;
    let lacks_worker = response.status == Status::Pending && !is_served;
    let call = executions::call(&backplane.store, execution.id).await?;
    let mut parameters = call.as_ref().map(|call| call.shown_parameters());
    if response.status != Status::PendingApproval || reader.role() == Role::Viewer {
        parameters.iter_mut().for_each(|json| tokio::task::block_in_place(|| masking::json(json, &masking::clean)));
    }
    let history = History {
        agent_did: execution.agent_did.clone(),
        pool,
        waiting_for: execution.waiting_for().map(Wait::as_str).or(lacks_worker.then_some("worker")).map(str::to_owned),
        timeline: found.timeline(),
        progress: match response.status {
            Status::Running => status::progress(&backplane.state, &backplane.vault, execution).await,
            _ => None,
        },
        log: found.outcome().and_then(|outcome| outcome.log),
        parameters,
        approval_reasons: call
            .iter()
            .flat_map(|call| &call.approval_reasons)
            .map(|reason| masking::clean(reason).into())
            .collect(),
    };
    Ok(Json(Execution { response, history }))
}

/// For anybody but the call's maker personal data is masked, and the result of a sensitive call is withheld.
pub(super) async fn response_for(app: &App, reader: &Bearer, found: &Found) -> Answer<Response> {
    let (backplane, execution) = (&app.coordinator.backplane, &found.execution);
    if !reader.sees(execution) {
        let outcome = found.outcome().map(|outcome| Outcome { error: outcome.error, ..Outcome::default() });
        return Ok(Response { metadata: None, ..execution.response(outcome) });
    }
    if reader.role() == Role::Agent || reader.key_id() == execution.key_id {
        return Ok(found.response());
    }
    let mut outcome = found.outcome();
    if let Some(outcome) = &mut outcome {
        let is_sensitive = match executions::call(&backplane.store, execution.id).await? {
            Some(call) => !call.sensitive.is_empty(),
            None => backplane
                .catalog
                .get(execution.tool_ref.unwrap_or_default())
                .await?
                .is_ok_and(|tool| tool.compiled.is_sensitive),
        };
        if is_sensitive {
            let withheld = toolbus_schemas::Json::of(&masking::SECRET).ok().filter(|_| outcome.error.is_none());
            (outcome.result, outcome.artifacts, outcome.sources) = (withheld, Vec::new(), Vec::new());
        }
        tokio::task::block_in_place(|| masking::outcome(outcome, &masking::clean));
    }
    let mut response = execution.response(outcome);
    let repeated = response.artifacts.iter_mut().map(|artifact| &mut artifact.metadata);
    repeated.chain([&mut response.metadata]).flatten().for_each(|json| masking::json(json, &masking::clean));
    Ok(response)
}

/// For callers that poll: Redis answers where it knows enough of the call to say who may see it.
pub(super) async fn status(State(app): State<App>, Member(reader): Member, Id(id): Id) -> Answer<Json<StatusOnly>> {
    let sight = reader.sight();
    let status = match status::get(&app.coordinator.backplane.state, &reader.tenant_id, &id).await {
        Ok(Some((status, made_with, agent)))
            if sight.user_id.is_none() && sight.takes_in(made_with, agent.as_deref()) =>
        {
            status
        }
        _ => find(&app, &reader, &id).await?.response().status,
    };
    Ok(Json(StatusOnly { invocation_id: id, status }))
}

pub(super) async fn find(app: &App, reader: &Bearer, id: &str) -> Answer<Found> {
    let found = executions::by_invocation(&app.coordinator.backplane.store, &reader.tenant_id, id).await?;
    Ok(found.filter(|found| reader.sees(&found.execution)).ok_or_else(not_found)?)
}

pub(super) fn not_found() -> CallError {
    CallError::at(Code::NOT_FOUND, "invocation_id", "names no execution that this key can see")
}
