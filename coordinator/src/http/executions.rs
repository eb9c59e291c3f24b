//! Routes that call tools and follow the calls.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout};
use toolbus_backplane::state::status;
use toolbus_backplane::store::executions::{self, Filter, Found};
use toolbus_backplane::store::keys::Key;
use toolbus_backplane::store::workers;
use toolbus_schemas::api::{Execution, ExecutionSummary, History, Page, Role, StatusOnly};
use toolbus_schemas::limits::REQUEST_BYTES;
use toolbus_schemas::machine::Wait;
use toolbus_schemas::{AgentContext, CallError, Code, Request, Response, Status};
use uuid::Uuid;

use super::extract::{Id, Member, Query, read_body};
use super::{Answer, App, page, page_size, refusal};
use crate::access::sees;
use crate::admission::{self, Submission};
use crate::intake::{Recorded, unrecorded};

const DEFAULT_WAIT_SECONDS: f64 = 30.0;
const LONGEST_WAIT_SECONDS: f64 = 3600.0;
const RECORD_DEADLINE: Duration = Duration::from_secs(15);
const CANCEL_WAIT: Duration = Duration::from_secs(2);
const CANCEL_POLL: Duration = Duration::from_millis(50);

#[derive(Deserialize)]
pub(super) struct WaitQuery {
    wait: Option<f64>,
}

pub(super) async fn submit(
    State(app): State<App>,
    Member(key): Member,
    Query(query): Query<WaitQuery>,
    body: Body,
) -> Answer<axum::response::Response> {
    let wait = Duration::try_from_secs_f64(query.wait.unwrap_or(DEFAULT_WAIT_SECONDS).min(LONGEST_WAIT_SECONDS));
    let wait = wait.map_err(|_| CallError::at(Code::MALFORMED, "wait", "must be a number of seconds, 0 or more"))?;
    let (coordinator, store) = (&app.coordinator, &app.coordinator.backplane.store);
    let body = match read_body(body, REQUEST_BYTES).await {
        Ok(body) => body,
        Err(error) => return Ok(answer(unrecorded(None, error))),
    };
    let mut request = match Request::read(&body) {
        Ok(request) => request,
        Err(malformed) => return Ok(answer(unrecorded(malformed.invocation_id, malformed.error))),
    };
    // Made here, so that a caller who is told to send the id again knows it.
    let invocation_id = request.invocation_id.get_or_insert_with(|| Uuid::now_v7().to_string()).clone();
    let mut waiter = coordinator.waiters.register(&coordinator.backplane);
    let (reply_to, bytes, bearer) = (waiter.reply_to.clone(), body.len(), Some(key));
    let submission =
        Submission { request, bytes, bearer, reply_to, delivery_hash: None, is_redelivered: false, doom: None };

    let away = || CallError::unavailable("PostgreSQL");
    let record = async {
        let admitted = admission::admit(coordinator, &submission).await?;
        let so_far = admitted.row.execution.response(None);
        let recorded = if store.is_up() { app.recorder.submit(vec![admitted]).await.pop() } else { None };
        Ok((recorded.ok_or_else(away)?, Response { status: Status::Pending, ..so_far }))
    };
    let (id, so_far) = match timeout(RECORD_DEADLINE, record).await.unwrap_or_else(|_| Err(away())) {
        Ok((Recorded::Pending(id), so_far)) => (id, so_far),
        Ok((Recorded::Announced(response) | Recorded::Answer(response), _)) => return Ok(answer(*response)),
        Err(error) => return Ok(answer(unrecorded(Some(invocation_id), error))),
    };
    drop((submission, body));
    if wait.is_zero() {
        return Ok(answer(so_far));
    }
    Ok(answer(match coordinator.hurry.run_until_cancelled(timeout(wait, waiter.outcome(store, id))).await {
        Some(Ok(response)) => response,
        _ => executions::by_id(store, id).await.ok().flatten().map_or(so_far, |found| found.response()),
    }))
}

/// A call that was refused gets the status of its code. One that ran, or waited and ended, gets 200 however it ended.
fn answer(response: Response) -> axum::response::Response {
    let never_ran = response.attempts == 0 && response.execution_metadata.isolation.is_none();
    let refused = response.error.as_ref().map(|error| error.code).filter(|code| never_ran && code.is_refusal());
    match refused {
        Some(code) => refusal(code, Json(response)),
        None if response.status.is_final() => Json(response).into_response(),
        None => (StatusCode::ACCEPTED, Json(response)).into_response(),
    }
}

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
    Member(key): Member,
    Query(query): Query<ListQuery>,
) -> Answer<Json<Page<ExecutionSummary>>> {
    let ListQuery { tool_id, status, agent_did, cursor, limit } = query;
    let mut filter = Filter { agent_did, key_id: None, tool_id, status, before: cursor };
    match (key.role, &key.agent_did) {
        (Role::Agent, Some(own)) if filter.agent_did.get_or_insert_with(|| own.clone()) != own => {
            return Ok(Json(Page { items: Vec::new(), next_cursor: None }));
        }
        (Role::Agent, None) => filter.key_id = Some(key.id),
        _ => {}
    }
    let size = page_size(limit);
    let _turn =
        timeout(RECORD_DEADLINE, app.listings.acquire()).await.map_err(|_| CallError::unavailable("the list"))?;
    let rows = executions::list(&app.coordinator.backplane.store, &key.tenant_id, &filter, size + 1).await?;
    let Page { items, next_cursor } = page(rows, size, |(id, _)| id.to_string());
    Ok(Json(Page { items: items.into_iter().map(|(_, summary)| summary).collect(), next_cursor }))
}

pub(super) async fn show(State(app): State<App>, Member(key): Member, Id(id): Id) -> Answer<Json<Execution>> {
    let found = find(&app, &key, &id).await?;
    let (execution, response) = (&found.execution, found.response());
    let (pool, is_served) = workers::pool_of(&app.coordinator.backplane.store, execution.id).await?;
    let lacks_worker = response.status == Status::Pending && !is_served;
    let waiting_for = execution.waiting_for().map(Wait::as_str).or(lacks_worker.then_some("worker")).map(str::to_owned);
    let backplane = &app.coordinator.backplane;
    let progress = match response.status {
        Status::Running => status::progress(&backplane.state, &backplane.vault, execution).await,
        _ => None,
    };
    let (timeline, log) = (found.timeline(), found.outcome().and_then(|outcome| outcome.log));
    let history = History { agent_did: execution.agent_did.clone(), pool, waiting_for, timeline, progress, log };
    Ok(Json(Execution { response, history }))
}

/// For callers that poll: Redis answers where it can.
pub(super) async fn status(State(app): State<App>, Member(key): Member, Id(id): Id) -> Answer<Json<StatusOnly>> {
    let status = match status::get(&app.coordinator.backplane.state, &key.tenant_id, &id).await {
        Ok(Some((status, made_with, agent_did))) if sees(&key, made_with, agent_did.as_deref()) => status,
        _ => find(&app, &key, &id).await?.response().status,
    };
    Ok(Json(StatusOnly { invocation_id: id, status }))
}

/// Whom a cancel binds, if it comes before its request.
#[derive(Deserialize)]
pub(super) struct CallerQuery {
    agent_did: Option<String>,
    user_id: Option<String>,
}

pub(super) async fn cancel(
    State(app): State<App>,
    Member(key): Member,
    Id(id): Id,
    Query(query): Query<CallerQuery>,
) -> Answer<axum::response::Response> {
    let coordinator = &app.coordinator;
    let is_short = |text: &Option<String>| text.as_ref().is_none_or(|text| text.len() <= 512);
    if !toolbus_schemas::request::is_invocation_id(&id) || !is_short(&query.agent_did) || !is_short(&query.user_id) {
        return Err(not_found().into());
    }
    let context = AgentContext { agent_did: query.agent_did, user_id: query.user_id, ..AgentContext::default() };
    let caller = coordinator.access.identify(&context, Some(&key)).await?;
    let is_own = |call: &toolbus_backplane::store::Execution| sees(&key, call.key_id, call.agent_did.as_deref());
    let execution = crate::cancel::request(coordinator, &caller, &id, is_own).await?;
    let deadline = Instant::now() + CANCEL_WAIT;
    loop {
        sleep(CANCEL_POLL).await;
        let found = executions::by_id(&coordinator.backplane.store, execution).await?.ok_or_else(not_found)?;
        let mut response = found.response();
        if !is_own(&found.execution) {
            (response.result, response.metadata, response.artifacts, response.sources) = Default::default();
        }
        if response.status.is_final() || Instant::now() >= deadline {
            return Ok(answer(response));
        }
    }
}

async fn find(app: &App, key: &Key, id: &str) -> Answer<Found> {
    let found = executions::by_invocation(&app.coordinator.backplane.store, &key.tenant_id, id).await?;
    Ok(found
        .filter(|found| sees(key, found.execution.key_id, found.execution.agent_did.as_deref()))
        .ok_or_else(not_found)?)
}

fn not_found() -> CallError {
    CallError::at(Code::NOT_FOUND, "invocation_id", "names no execution that this key can see")
}
