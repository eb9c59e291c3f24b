//! Routes that call tools, wait for the calls and cancel them.

use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::{Extension, Json};
use tokio::time::{Instant, sleep};
use toolbus_infra::postgres::{CallRelations, executions};
use toolbus_schemas::api::endpoints::{self, CancelQuery, WaitQuery};
use toolbus_schemas::state::Purpose;
use toolbus_schemas::{AgentContext, CallError, Code, Request, Response, artifact};

use super::history::{self, not_found};
use crate::access::TokenExpiry;
use crate::admission::{ChildOrigin, Submission};
use crate::ingress::http::authorize::AuditDetails;
use crate::ingress::http::body::{CALL_BODY, UnreadBody};
use crate::ingress::http::extract::{PathId, Query, RequestOrigin, TenantMember};
use crate::ingress::http::handler::{HandledBy, RawReply, RouteHandler};
use crate::ingress::http::{ApiResult, App, call, error_response};
use crate::intake::unrecorded_refusal;

const DEFAULT_WAIT_SECONDS: f64 = 30.0;
const IDEMPOTENCY_HEADERS: [&str; 2] = ["idempotency-key", "x-idempotency-key"];
const CANCEL_WAIT: Duration = Duration::from_secs(2);
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::CallTool::handled_by(submit),
        endpoints::GetResponse::handled_by(wait_for_response),
        endpoints::CancelExecution::handled_by(cancel),
        endpoints::RerunExecution::handled_by(rerun),
    ]
}

async fn submit(
    State(app): State<App>,
    TenantMember(key): TenantMember,
    Query(query): Query<WaitQuery>,
    origin: RequestOrigin,
    headers: HeaderMap,
    body: UnreadBody,
) -> ApiResult<RawReply<Response>> {
    let wait = call::wait_duration(query.wait, DEFAULT_WAIT_SECONDS)?;
    let body = match body.read(CALL_BODY).await {
        Ok(body) => body,
        Err(error) => return Ok(http_response(unrecorded_refusal(None, error))),
    };
    let mut request = match Request::read(&body.bytes) {
        Ok(request) => request,
        Err(malformed) => {
            return Ok(http_response(unrecorded_refusal(
                malformed.invocation_id,
                malformed.error,
            )));
        }
    };
    if let Err(error) = take_idempotency_key(&mut request, &headers) {
        return Ok(http_response(unrecorded_refusal(
            request.invocation_id,
            error,
        )));
    }
    let bytes = body.bytes.len();
    let submission = Submission {
        bearer: Some(key),
        reservation: body.into_reservation(),
        ..Submission::new(request, bytes)
    };
    Ok(http_response(
        app.submit(submission, origin).await.wait(wait).await,
    ))
}

async fn wait_for_response(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
    PathId(id): PathId,
    Query(query): Query<WaitQuery>,
) -> ApiResult<Json<Response>> {
    let infra = &app.coordinator.infra;
    let wait = call::wait_duration(query.wait, 0.0)?;
    let mut found = history::find(&infra.store, &reader, &id).await?;
    if found.execution.finished_at.is_none() && !wait.is_zero() {
        app.watch(&found).await.wait(wait).await;
        // The response that ended the wait is the maker's, which this reader may not be.
        found = history::find(&infra.store, &reader, &id).await?;
    }
    Ok(Json(history::response_for(infra, &reader, &found).await?))
}

fn take_idempotency_key(request: &mut Request, headers: &HeaderMap) -> Result<(), CallError> {
    let mut values = IDEMPOTENCY_HEADERS
        .iter()
        .flat_map(|name| headers.get_all(*name));
    values.try_for_each(|value| request.apply_idempotency_header(value.as_bytes()))
}

/// Runs a finished call again under a new id, with the rights that its maker has now. The admin who
/// asks sees no more of the new call than of the old.
async fn rerun(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathId(id): PathId,
    origin: RequestOrigin,
    headers: HeaderMap,
) -> ApiResult<RawReply<Response>> {
    let coordinator = &app.coordinator;
    let old = history::find(&app.coordinator.infra.store, &admin, &id)
        .await?
        .execution;
    let refuse = |problem| CallError::for_field(Code::ALREADY_FINISHED, "invocation_id", problem);
    if matches!(old.purpose, Purpose::Preset | Purpose::Hook) {
        return Err(refuse("names a preset's or a hook's call: replay its parent").into());
    }
    let call = executions::stored_call(&coordinator.infra.store, old.id).await?;
    let call = call.ok_or_else(|| {
        refuse(
            "names a call that was refused, or that shared another's outcome, so its \
            parameters were not kept",
        )
    })?;
    old.finished_at
        .ok_or_else(|| refuse("names a call that has not finished"))?;
    let restore = || {
        let mut parameters = call
            .parameters
            .tree()
            .map_err(|error| CallError::for_field(Code::TOO_LARGE, "parameters", error))?;
        artifact::restore_references(&mut parameters, &call.inputs);
        Ok::<_, CallError>(parameters.to_json())
    };
    let parameters = app
        .with_parse_budget(&old.tenant_id, &call, restore)
        .await?;
    let mut request = Request {
        // The parameters were made for this version. If the call fell back, the first tool's
        // version is no longer known.
        tool_version: old
            .tool_version
            .clone()
            .filter(|_| call.fallback_from.is_none()),
        agent_context: AgentContext {
            session_id: old.session_id.clone(),
            ..AgentContext::default()
        },
        resource_limits: Some(call.request_bounds.limits),
        permissions: Some(call.request_bounds.permissions),
        tool_context: call.tool_context,
        ..Request::new(
            call.fallback_from.unwrap_or(old.tool_id.clone()),
            parameters,
        )
    };
    take_idempotency_key(&mut request, &headers)?;
    let caller = coordinator
        .access
        .caller_of(&old, call.token, TokenExpiry::Enforced)
        .await;
    let mut relations = CallRelations::default();
    relations.context.documents = call.relations.context.documents;
    relations.inherited.inherits_secrets = call.relations.inherited.inherits_secrets;
    let caller = caller.map_err(|error| match error.code {
        Code::UNAVAILABLE => error,
        _ => CallError::new(
            Code::NOT_ALLOWED,
            format!("the call's maker may no longer call: {}", error.message),
        ),
    })?;
    let child_origin = Some(ChildOrigin {
        caller,
        parent: None,
        relations,
        sensitive: call.sensitive,
        is_compensation: false,
    });
    let submission = Submission {
        child_origin,
        reply_to: old.reply_to(),
        ..Submission::new(request, 0)
    };
    let new = app.submit(submission, origin).await.response_so_far;
    let Some(new_id) = new.invocation_id.as_ref().filter(|_| new.recorded) else {
        return Ok(http_response(new));
    };
    let change = AuditDetails {
        subject: Some(old.tool_id),
        invocation_id: Some(id),
        details: Some(new_id.clone()),
        ..AuditDetails::default()
    };
    let response = history::response_for(
        &app.coordinator.infra,
        &admin,
        &history::find(&app.coordinator.infra.store, &admin, new_id).await?,
    )
    .await?;
    Ok(RawReply::new((
        StatusCode::ACCEPTED,
        Extension(change),
        Json(response),
    )))
}

/// Chooses the HTTP status. A call that was refused at admission gets the status of its error code.
/// Any other gets 200 however it ended, or 202 while it is unfinished.
fn http_response(response: Response) -> RawReply<Response> {
    let never_ran = response.attempts == 0 && response.execution_metadata.isolation.is_none();
    let refused = response
        .error
        .clone()
        .filter(|error| never_ran && error.code.is_refusal());
    match refused {
        Some(error) => RawReply::new(error_response(&error, Json(response))),
        None => RawReply::new((call::status_of_wait(response.status), Json(response))),
    }
}

async fn cancel(
    State(app): State<App>,
    TenantMember(key): TenantMember,
    PathId(id): PathId,
    Query(query): Query<CancelQuery>,
) -> ApiResult<(Extension<AuditDetails>, RawReply<Response>)> {
    let coordinator = &app.coordinator;
    let is_short = |text: &Option<String>| text.as_ref().is_none_or(|text| text.len() <= 512);
    if !toolbus_schemas::request::is_invocation_id(&id)
        || !is_short(&query.agent_did)
        || !is_short(&query.user_id)
    {
        return Err(not_found().into());
    }
    let context = AgentContext {
        agent_did: query.agent_did,
        user_id: query.user_id,
        ..AgentContext::default()
    };
    let caller = coordinator.access.identify(&context, Some(&key)).await?;
    let execution =
        crate::executions::cancel::request(coordinator, &caller, &id, |call| key.can_see(call))
            .await?;
    let deadline = Instant::now() + CANCEL_WAIT;
    loop {
        sleep(CANCEL_POLL_INTERVAL).await;
        let found = executions::by_id(&coordinator.infra.store, execution)
            .await?
            .ok_or_else(not_found)?;
        if found.execution.finished_at.is_some() || Instant::now() >= deadline {
            let change = AuditDetails {
                subject: Some(found.execution.tool_id.clone()),
                invocation_id: Some(id),
                ..AuditDetails::default()
            };
            return Ok((
                Extension(change),
                http_response(history::response_for(&app.coordinator.infra, &key, &found).await?),
            ));
        }
    }
}
