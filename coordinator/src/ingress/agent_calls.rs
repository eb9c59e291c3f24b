//! Runs one tool call of an agent framework, under an id that a resumed agent arrives at again.
//!
//! The id is `agent-KEY-PLACE-CALL`, and each part is a hash: of the caller and the adapter's key,
//! of the reply's place in its conversation, and of the tool's name and arguments. An adapter that
//! has lost the place can therefore still find the call. A call that runs anew has a fourth part.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Serialize;
use serde_json::json;
use toolbus_core::model_api::{self, ToolCall};
use toolbus_schemas::api::endpoints::{self, AgentCallQuery};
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
use crate::access::{Bearer, Caller, unavailable};
use crate::admission::{self, ProposedCall};
use crate::executions::own::{self, OwnCall};
use crate::executions::routes::history;
use crate::executions::sql;

const DEFAULT_WAIT_SECONDS: f64 = 30.0;
const HASH_BYTES: usize = 12;
/// Most calls end within this time, and are never asked whether a step waits for approval.
const FIRST_APPROVAL_CHECK: Duration = Duration::from_millis(500);

type Reply = (StatusCode, Json<AgentCallResult>);

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::RunAgentCall::handled_by(run),
        endpoints::GetAgentCall::handled_by(show),
    ]
}

/// A request about the calls that one caller has made with one key.
struct AgentRequest<'a> {
    app: &'a App,
    bearer: Arc<Bearer>,
    caller: Caller,
    /// The start of those calls' ids, which includes the place if that is known.
    prefix: String,
    images: Option<bool>,
}

/// What has become of a call after a wait.
struct Waited {
    response: Response,
    approval_id: Option<String>,
    needed_approval: bool,
}

async fn show(
    State(app): State<App>,
    TenantMember(bearer): TenantMember,
    CallerContext(context): CallerContext,
    PathId(key): PathId,
    Query(query): Query<AgentCallQuery>,
) -> ApiResult<Reply> {
    let wait = call::wait_duration(query.wait, 0.0)?;
    let request = AgentRequest::new(&app, bearer, &context, &key, &query).await?;
    let found = request.find_newest("").await?;
    let found = found.ok_or_else(history::not_found)?;
    let waited = request.wait_for_earlier(&found, wait).await;
    request.reply(waited, None).await
}

async fn run(
    State(app): State<App>,
    TenantMember(bearer): TenantMember,
    origin: RequestOrigin,
    CallerContext(context): CallerContext,
    PathId(key): PathId,
    Query(query): Query<AgentCallQuery>,
    body: UnreadBody,
) -> ApiResult<Reply> {
    let request = AgentRequest::new(&app, bearer, &context, &key, &query).await?;
    let body = body.read_and_reserve_for_parsing(CALL_BODY).await?;
    let given: AgentCall = parse(&body.bytes)?;
    let wait = match given.only_for_approval {
        true => Duration::ZERO,
        false => call::wait_duration(query.wait, DEFAULT_WAIT_SECONDS)?,
    };
    let tool_call = ToolCall {
        id: None,
        name: given.name,
        arguments: model_api::read_arguments(given.arguments.as_str()),
    };
    if let Ok(arguments) = &tool_call.arguments {
        JsonSize::of(arguments.as_str()).check_value_count("the arguments")?;
    }
    let attempt = (given.attempt_id.as_ref()).map(|id| json!({"attempt_id": id}).into());
    let call_hash = hash(&app, &(&tool_call.name, written_arguments(&tool_call)));
    let mut id = format!("{}{call_hash}", request.prefix);

    if let Some(earlier) = request.find_newest(&call_hash).await? {
        let metadata = earlier.record.execution.response(None).metadata;
        let is_of_another_attempt = attempt.is_some() && metadata != attempt;
        if !is_of_another_attempt || !may_run_anew(&app, &earlier).await? {
            let waited = request.wait_for_earlier(&earlier, wait).await;
            let notice = format!(
                "This is the recorded outcome of the call made at {}, which was not repeated.",
                earlier.record.execution.created_at.format("%F %T UTC")
            );
            return request
                .reply(waited, is_of_another_attempt.then_some(notice))
                .await;
        }
        id = format!("{id}-{}", hash(&app, &given.attempt_id));
    }

    let caller = &request.caller;
    let not_made = || Response::new(None).into();
    let waited = match interpret(&app.coordinator, caller, Format::Openai, &tool_call).await {
        Ok(ModelAction::Call(target)) => {
            let new = Request {
                metadata: attempt,
                ..target.into_request(context).with_id(id)
            };
            if given.only_for_approval && !needs_approval(&app, caller, &new).await? {
                not_made()
            } else {
                let submitted = app.submit_request(&request.bearer, new, 0, origin).await;
                request.wait(submitted, wait).await
            }
        }
        Ok(ModelAction::Search(_)) if given.only_for_approval => not_made(),
        Ok(ModelAction::Search(query)) => {
            let found = search_and_call::search(&app.coordinator, caller, Some(&query));
            found.await.into()
        }
        Err(error) => Response::unrecorded(None, error).into(),
    };
    request.reply(waited, None).await
}

impl<'a> AgentRequest<'a> {
    async fn new(
        app: &'a App,
        bearer: Arc<Bearer>,
        context: &AgentContext,
        key: &str,
        query: &AgentCallQuery,
    ) -> Result<Self, CallError> {
        let caller = app
            .coordinator
            .access
            .identify(context, Some(&bearer))
            .await?;
        let mut prefix = format!("agent-{}-", hash(app, &(call_maker(&caller, context), key)));
        prefix.extend((query.place.as_ref()).map(|place| format!("{}-", hash(app, place))));
        Ok(Self {
            app,
            bearer,
            caller,
            prefix,
            images: query.images,
        })
    }

    async fn find_newest(&self, call_hash: &str) -> Result<Option<OwnCall>, CallError> {
        let store = &self.app.coordinator.infra.store;
        let id = sql::newest_id_with(store, &self.caller.tenant_id, &self.prefix, call_hash);
        match id.await.map_err(unavailable)? {
            Some(id) => own::find(store, &self.caller, &id).await,
            None => Ok(None),
        }
    }

    async fn wait_for_earlier(&self, earlier: &OwnCall, wait: Duration) -> Waited {
        Waited {
            needed_approval: needed_approval(earlier),
            ..self.wait(self.app.watch(&earlier.record).await, wait).await
        }
    }

    /// Waits for the outcome, or until an approver is needed.
    async fn wait(&self, submitted: SubmittedCall<'_>, wait: Duration) -> Waited {
        let so_far = submitted.response_so_far.clone();
        let execution = submitted.execution();
        let needed_approval = so_far.status == Status::PendingApproval;
        let mut approval_id = None;
        if needed_approval || wait.is_zero() {
            approval_id = self.app.find_unapproved(execution).await;
        }
        if approval_id.is_none() {
            approval_id = tokio::select! {
                biased;
                response = submitted.wait(wait) => return Waited { needed_approval, ..response.into() },
                id = self.app.until_unapproved(execution, FIRST_APPROVAL_CHECK) => Some(id),
            };
        }
        Waited {
            response: Response {
                status: Status::PendingApproval,
                ..so_far
            },
            approval_id,
            needed_approval,
        }
    }

    async fn reply(&self, waited: Waited, notice: Option<String>) -> ApiResult<Reply> {
        let Waited {
            response,
            approval_id,
            needed_approval,
        } = waited;
        // The adapter sends such a request again, where a model would make a new call.
        if let Some(error) = response.error.as_ref().filter(|_| !response.recorded)
            && [Code::UNAVAILABLE, Code::TOO_MANY_CALLS].contains(&error.code)
        {
            return Err(error.clone().into());
        }
        let mut content = Vec::new();
        if response.status.is_final() {
            let mut presenter = Presenter::new(&self.app.coordinator, &self.bearer);
            let mut shown = presenter.present(&response).await;
            notice.iter().for_each(|notice| shown.add_text(notice));
            content = shown.parts(model_api::image_types(None, self.images));
        }
        let result = AgentCallResult {
            invocation_id: response.invocation_id,
            status: response.status,
            approval_id,
            needed_approval,
            content,
            artifacts: response.artifacts,
        };
        Ok((call::status_of_wait(result.status), Json(result)))
    }
}

impl From<Response> for Waited {
    fn from(response: Response) -> Self {
        Self {
            response,
            approval_id: None,
            needed_approval: false,
        }
    }
}

fn hash(app: &App, value: &impl Serialize) -> String {
    let vault = &app.coordinator.infra.vault;
    hex::encode(&vault.hash("agent call", &[&to_bytes(value)])[..HASH_BYTES])
}

fn needed_approval(earlier: &OwnCall) -> bool {
    (earlier.call.as_ref()).is_some_and(|call| !call.approval_reasons.is_empty())
}

/// Whether another attempt makes a call of its own, because the earlier one only read, and nobody
/// was asked to approve it.
async fn may_run_anew(app: &App, earlier: &OwnCall) -> Result<bool, CallError> {
    let call = earlier.call.as_ref();
    if needed_approval(earlier) || call.is_some_and(|call| call.fallback_from.is_some()) {
        return Ok(false);
    }
    let tool_ref = earlier.record.execution.tool_ref.unwrap_or_default();
    let tool = app.coordinator.infra.catalog.get(tool_ref).await;
    Ok(tool.map_err(unavailable)?.is_ok_and(|tool| {
        let manifest = &tool.manifest;
        manifest.side_effects.only_reads() && manifest.is_wholly_repeatable()
    }))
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
