//! Runs one tool call of an agent framework, under an id that a resumed agent arrives at again.
//!
//! The id is `agent-KEY-PLACE-CALL`, and each part is a hash: of the caller and the adapter's key,
//! of the reply's place in its conversation, and of the tool's name and arguments. An adapter that
//! has lost the place can therefore still find the call. A call that runs anew has a fourth part.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Serialize;
use toolbus_core::model_api::{self, ToolCall};
use toolbus_schemas::api::ExecutionSummary;
use toolbus_schemas::api::endpoints::{self, AgentCallQuery, PlaceQuery};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::model_api::{AgentCall, AgentCallResult, Format};
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{AgentContext, CallError, Code, Request, Response, Status};

use super::http::body::{CALL_BODY, UnreadBody};
use super::http::call::{self, SubmittedCall};
use super::http::extract::{CallerContext, PathId, Query, RequestOrigin, TenantMember, parse};
use super::http::handler::{HandledBy, RouteHandler};
use super::http::{ApiResult, App};
use super::model_api::{ModelAction, call_maker, interpret, written_arguments};
use super::presenter::Presenter;
use super::search_and_call;
use crate::access::{Caller, unavailable};
use crate::admission::{self, ProposedCall};
use crate::executions::own::{self, OwnCall};
use crate::executions::routes::history;
use crate::executions::sql::{self, ExecutionFilter};

const DEFAULT_WAIT_SECONDS: f64 = 30.0;
const HASH_BYTES: usize = 12;
/// How many of the newest calls with one key are compared with a new one.
const MAX_CANDIDATES: u32 = 100;
/// Most calls end within this time, and are never asked whether a step waits for approval.
const FIRST_APPROVAL_CHECK: Duration = Duration::from_millis(500);

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::RunAgentCall::handled_by(run),
        endpoints::GetAgentCall::handled_by(show),
    ]
}

/// The calls that one caller has made with one key.
struct KeyedCalls<'a> {
    app: &'a App,
    caller: &'a Caller,
    /// The start of their ids, which includes the place if that is known.
    prefix: String,
}

async fn show(
    State(app): State<App>,
    TenantMember(bearer): TenantMember,
    CallerContext(context): CallerContext,
    PathId(key): PathId,
    Query(PlaceQuery { place }): Query<PlaceQuery>,
) -> ApiResult<Json<ExecutionSummary>> {
    let caller = app
        .coordinator
        .access
        .identify(&context, Some(&bearer))
        .await?;
    let calls = KeyedCalls::new(&app, &caller, &context, &key, place.as_deref());
    let newest = calls.newest_first(1).await?.pop();
    let newest = newest.filter(|call| bearer.can_see_calls_of(&call.tool_id));
    Ok(Json(newest.ok_or_else(history::not_found)?))
}

async fn run(
    State(app): State<App>,
    TenantMember(bearer): TenantMember,
    origin: RequestOrigin,
    CallerContext(context): CallerContext,
    PathId(key): PathId,
    Query(query): Query<AgentCallQuery>,
    body: UnreadBody,
) -> ApiResult<(StatusCode, Json<AgentCallResult>)> {
    let coordinator = &app.coordinator;
    let wait = call::wait_duration(query.wait, DEFAULT_WAIT_SECONDS)?;
    let caller = coordinator.access.identify(&context, Some(&bearer)).await?;
    let body = body.read_and_reserve_for_parsing(CALL_BODY).await?;
    let given: AgentCall = parse(&body.bytes)?;
    let tool_call = ToolCall {
        id: None,
        name: given.name,
        arguments: model_api::read_arguments(given.arguments.as_str()),
    };
    if let Ok(arguments) = &tool_call.arguments {
        JsonSize::of(arguments.as_str()).check_value_count("the arguments")?;
    }
    let attempt =
        (given.attempt_id.as_ref()).map(|id| serde_json::json!({"attempt_id": id}).into());
    let calls = KeyedCalls::new(&app, &caller, &context, &key, query.place.as_deref());
    let call_hash = hash(&app, &(&tool_call.name, written_arguments(&tool_call)));
    let mut id = format!("{}{call_hash}", calls.prefix);
    let mut earlier = calls.find_newest(&call_hash).await?;
    let is_of_another_attempt =
        |earlier: &OwnCall| attempt.is_some() && earlier.record.response().metadata != attempt;
    if let Some(found) = earlier
        .as_ref()
        .filter(|found| is_of_another_attempt(found))
        && let Some(reason) = reason_to_run_anew(&app, found).await?
    {
        let salt = match reason {
            RunAnew::OnlyReads => hash(&app, &given.attempt_id),
            // Two attempts that find the same failure must agree on the call that follows it.
            RunAnew::DidNothing => hash(&app, &found.record.execution.id),
        };
        id = format!("{id}-{salt}");
        earlier = None;
    }

    let submitted = match &earlier {
        Some(earlier) => Ok(app.watch(&earlier.record).await),
        None => match interpret(coordinator, &caller, Format::Openai, &tool_call).await {
            Ok(ModelAction::Call(target)) => {
                let request = Request {
                    metadata: attempt.clone(),
                    ..target.into_request(context.clone())
                };
                if given.only_for_approval && !needs_approval(&app, &caller, &request).await? {
                    Err(Response::new(None))
                } else {
                    let request = request.with_id(id);
                    Ok(app.submit_request(&bearer, request, 0, origin).await)
                }
            }
            Ok(ModelAction::Search(_)) if given.only_for_approval => Err(Response::new(None)),
            Ok(ModelAction::Search(query)) => {
                Err(search_and_call::search(coordinator, &caller, Some(&query)).await)
            }
            Err(error) => Err(Response::unrecorded(None, error)),
        },
    };
    let (response, approval_id) = match submitted {
        Ok(submitted) if given.only_for_approval => {
            let approval_id = app.find_unapproved(submitted.execution()).await;
            (submitted.response_so_far, approval_id)
        }
        Ok(submitted) => wait_unless_unapproved(&app, submitted, wait).await,
        Err(response) => (response, None),
    };
    // The adapter sends such a request again. A model would make a new call.
    let is_transient = |error: &&CallError| {
        [Code::UNAVAILABLE, Code::TOO_MANY_CALLS].contains(&error.code) && !response.recorded
    };
    if let Some(error) = response.error.as_ref().filter(is_transient) {
        return Err(error.clone().into());
    }

    let mut content = Vec::new();
    if response.status.is_final() && !given.only_for_approval {
        let mut shown = Presenter::new(coordinator, &bearer)
            .present(&response)
            .await;
        if let Some(earlier) = earlier.filter(is_of_another_attempt) {
            shown.add_text(&format!(
                "This is the recorded outcome of the call made at {}, which was not repeated.",
                earlier.record.execution.created_at.format("%F %T UTC")
            ));
        }
        content = shown.parts(query.images.unwrap_or(true));
    }
    let result = AgentCallResult {
        invocation_id: response.invocation_id,
        status: (approval_id.as_ref()).map_or(response.status, |_| Status::PendingApproval),
        approval_id,
        content,
        artifacts: response.artifacts,
    };
    Ok((call::status_of_wait(result.status), Json(result)))
}

impl<'a> KeyedCalls<'a> {
    fn new(
        app: &'a App,
        caller: &'a Caller,
        context: &AgentContext,
        key: &str,
        place: Option<&str>,
    ) -> Self {
        let mut prefix = format!("agent-{}-", hash(app, &(call_maker(caller, context), key)));
        prefix.extend(place.map(|place| format!("{}-", hash(app, &place))));
        Self {
            app,
            caller,
            prefix,
        }
    }

    async fn find_newest(&self, call_hash: &str) -> Result<Option<OwnCall>, CallError> {
        let store = &self.app.coordinator.infra.store;
        let mut candidates = self.newest_first(MAX_CANDIDATES).await?.into_iter();
        match candidates.find(|call| call.invocation_id.contains(call_hash)) {
            Some(newest) => own::find(store, self.caller, &newest.invocation_id).await,
            None => Ok(None),
        }
    }

    async fn newest_first(&self, limit: u32) -> Result<Vec<ExecutionSummary>, CallError> {
        let bearer = self.caller.bearer.as_ref();
        let filter = ExecutionFilter {
            id_prefix: Some(self.prefix.clone()),
            key_id: bearer.and_then(|bearer| bearer.visibility().key_id),
            agent_did: self.caller.agent_did.clone(),
            user_id: Some(self.caller.user_id.clone().unwrap_or_default()),
            ..ExecutionFilter::default()
        };
        let store = &self.app.coordinator.infra.store;
        let rows = sql::list(store, &self.caller.tenant_id, &filter, None, limit).await;
        let rows = rows.map_err(unavailable)?;
        Ok(rows.into_iter().map(|(_, call)| call).collect())
    }
}

fn hash(app: &App, value: &impl Serialize) -> String {
    let vault = &app.coordinator.infra.vault;
    hex::encode(&vault.hash("agent call", &[&to_bytes(value)])[..HASH_BYTES])
}

/// Why another attempt makes a call of its own, and does not get the earlier one's outcome.
enum RunAnew {
    OnlyReads,
    DidNothing,
}

/// A call that an approver was asked about is never made anew.
async fn reason_to_run_anew(app: &App, earlier: &OwnCall) -> Result<Option<RunAnew>, CallError> {
    let execution = &earlier.record.execution;
    let call = earlier.call.as_ref();
    if call.is_some_and(|call| !call.approval_reasons.is_empty()) {
        return Ok(None);
    }
    let catalog = &app.coordinator.infra.catalog;
    let tool = catalog.get(execution.tool_ref.unwrap_or_default()).await;
    let only_reads = tool.map_err(unavailable)?.is_ok_and(|tool| {
        tool.manifest.side_effects.only_reads() && !tool.manifest.run.profile().makes_child_calls
    });
    let error = earlier.record.outcome().and_then(|outcome| outcome.error);
    let did_nothing = error.is_some_and(|error| error.retryable || execution.attempts == 0);
    Ok((only_reads.then_some(RunAnew::OnlyReads)).or(did_nothing.then_some(RunAnew::DidNothing)))
}

/// Makes admission's checks, and records nothing. A call that they refuse needs no approval.
async fn needs_approval(app: &App, caller: &Caller, request: &Request) -> Result<bool, CallError> {
    let check = async {
        let proposal = ProposedCall::from_request(request, admission::read_parameters(request)?);
        admission::check(&app.coordinator, caller, proposal).await
    };
    match check.await {
        Ok(checked) => Ok(!checked.call.approval_reasons.is_empty()),
        Err(failed) if failed.error.code == Code::UNAVAILABLE => Err(failed.error),
        Err(_) => Ok(false),
    }
}

/// Waits for the outcome, or until an approver is needed, whose id to decide on it then returns.
async fn wait_unless_unapproved(
    app: &App,
    submitted: SubmittedCall<'_>,
    wait: Duration,
) -> (Response, Option<String>) {
    let so_far = submitted.response_so_far.clone();
    let execution = submitted.execution();
    if so_far.status == Status::PendingApproval
        && let Some(approval_id) = app.find_unapproved(execution).await
    {
        return (so_far, Some(approval_id));
    }
    tokio::select! {
        biased;
        response = submitted.wait(wait) => (response, None),
        id = app.until_unapproved(execution, FIRST_APPROVAL_CHECK) => (so_far, Some(id)),
    }
}
