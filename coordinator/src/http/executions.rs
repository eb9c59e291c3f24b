//! Routes that call tools and cancel the calls.

use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde::Deserialize;
use tokio::time::{Instant, sleep};
use toolbus_backplane::store::executions;
use toolbus_schemas::limits::REQUEST_BYTES;
use toolbus_schemas::{AgentContext, Request, Response};

use super::extract::{Id, Member, Query, read_body};
use super::guard::Change;
use super::history::{self, not_found};
use super::{Answer, App, calls, refusal};
use crate::intake::unrecorded;

const DEFAULT_WAIT_SECONDS: f64 = 30.0;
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
    let wait = calls::patience(query.wait, DEFAULT_WAIT_SECONDS)?;
    let body = match read_body(body, REQUEST_BYTES).await {
        Ok(body) => body,
        Err(error) => return Ok(answer(unrecorded(None, error))),
    };
    let request = match Request::read(&body) {
        Ok(request) => request,
        Err(malformed) => return Ok(answer(unrecorded(malformed.invocation_id, malformed.error))),
    };
    let begun = app.begin(&key, request, body.len(), false).await;
    drop(body);
    Ok(answer(begun.wait(wait).await))
}

/// A call that was refused gets the status of its code. One that ran, or waited and ended, gets 200 however it ended.
fn answer(response: Response) -> axum::response::Response {
    let never_ran = response.attempts == 0 && response.execution_metadata.isolation.is_none();
    let refused = response.error.clone().filter(|error| never_ran && error.code.is_refusal());
    match refused {
        Some(error) => refusal(&error, Json(response)),
        None if response.status.is_final() => Json(response).into_response(),
        None => (StatusCode::ACCEPTED, Json(response)).into_response(),
    }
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
    let execution = crate::cancel::request(coordinator, &caller, &id, |call| key.sees(call)).await?;
    let deadline = Instant::now() + CANCEL_WAIT;
    loop {
        sleep(CANCEL_POLL).await;
        let found = executions::by_id(&coordinator.backplane.store, execution).await?.ok_or_else(not_found)?;
        if found.execution.finished_at.is_some() || Instant::now() >= deadline {
            let change =
                Change { subject: Some(found.execution.tool_id.clone()), invocation_id: Some(id), ..Change::default() };
            return Ok((Extension(change), answer(history::response_for(&app, &key, &found).await?)).into_response());
        }
    }
}
