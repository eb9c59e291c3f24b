//! Routes that call tools and cancel the calls.

use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout};
use toolbus_backplane::store::executions;
use toolbus_schemas::limits::REQUEST_BYTES;
use toolbus_schemas::{AgentContext, CallError, Code, Request, Response, Status};
use uuid::Uuid;

use super::extract::{Id, Member, Query, read_body};
use super::guard::Change;
use super::history::{self, not_found};
use super::{Answer, App, refusal};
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
        let (so_far, is_undecided) = (admitted.row.execution.response(None), admitted.row.execution.wait.is_some());
        let recorded = if store.is_up() { app.recorder.submit(vec![admitted]).await.pop() } else { None };
        Ok((recorded.ok_or_else(away)?, Response { status: Status::Pending, ..so_far }, is_undecided))
    };
    let (id, so_far, is_undecided) = match timeout(RECORD_DEADLINE, record).await.unwrap_or_else(|_| Err(away())) {
        Ok((Recorded::Pending(id), so_far, is_undecided)) => (id, so_far, is_undecided),
        Ok((Recorded::Announced(response) | Recorded::Answer(response), ..)) => return Ok(answer(*response)),
        Err(error) => return Ok(answer(unrecorded(Some(invocation_id), error))),
    };
    drop((submission, body));
    if wait.is_zero() && !is_undecided {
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
