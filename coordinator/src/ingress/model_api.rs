//! Lists a caller's tools for a model API, runs the tool calls of one reply, and gives the messages
//! to append.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures::future::join_all;
use serde::Serialize;
use serde_json::Value;
use toolbus_core::model_api;
use toolbus_core::model_api::{CallResult, ModelReply, ToolCall};
use toolbus_infra::catalog::Definition;
use toolbus_infra::memory::SMALL_BYTES;
use toolbus_schemas::api::Page;
use toolbus_schemas::api::endpoints::{self, ListingMode, ToolCallsQuery, ToolListQuery};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::model_api::{Format, ToolResults};
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{AgentContext, CallError, Code, Name, Response};

use super::http::body::{CALL_BODY, UnreadBody};
use super::http::extract::{CallerContext, Query, RequestOrigin, TenantMember, parse};
use super::http::{ApiResult, App, MAX_PAGE_SIZE, call, page_size};
use super::presenter::Presenter;
use super::search_and_call::{self, CallTarget};
use crate::Coordinator;
use crate::access::Caller;
use crate::admission::callable_tools::CallableTools;
use crate::executions::own::is_get_result;
use crate::ingress::http::handler::{HandledBy, RouteHandler};

const DEFAULT_WAIT_SECONDS: f64 = 50.0;
/// The limit for all the results of one reply together. It is more than any model can read.
const MAX_RESULT_BYTES: usize = 8 << 20;

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![endpoints::RunToolCalls::handled_by(run)]
}

/// Lists the caller's tools in a model API's format. If there are too many for one request, it
/// lists only `search_tools` and `call_tool`, unless the caller asks for pages.
pub(crate) async fn list(
    callable_tools: &CallableTools<'_>,
    format: Format,
    query: &ToolListQuery,
) -> Result<Page<Value>, CallError> {
    let ToolListQuery {
        tools: listing,
        ref cursor,
        limit,
        ..
    } = *query;
    // No reply of a model API tells a model an id to wait for, so it has no use for `get_result`.
    let is_wanted = |tool: &&Arc<Definition>| {
        !is_get_result(&tool.manifest)
            && (query.may_need_approval != Some(true) || callable_tools.may_need_approval(tool))
    };
    let max_tools = model_api::max_tools(format).unwrap_or(MAX_PAGE_SIZE);
    let wants_pages = listing == Some(ListingMode::All)
        || !cursor.is_empty()
        || limit.is_some_and(|limit| limit <= max_tools);
    if listing != Some(ListingMode::Search) {
        let size = if wants_pages {
            page_size(limit.or(Some(MAX_PAGE_SIZE)))
        } else {
            max_tools
        };
        let Page { items, next_cursor } = callable_tools.page(cursor, size).await?;
        // A cursor may lead only to tools that this caller cannot call.
        let fits = match &next_cursor {
            Some(cursor) if !wants_pages => callable_tools
                .page(cursor, max_tools)
                .await?
                .items
                .is_empty(),
            _ => true,
        };
        if fits {
            let items = items
                .iter()
                .filter(is_wanted)
                .filter_map(|tool| model_api::definition(format, &tool.manifest))
                .collect();
            return Ok(Page {
                items,
                next_cursor: next_cursor.filter(|_| wants_pages),
            });
        }
    }
    let mut items = Vec::new();
    for mut tool in search_and_call::list()? {
        let mut name = tool["name"].as_str().unwrap_or_default().to_owned();
        // The tenant's own tool of this name would take the calls, so another name is chosen.
        while callable_tool(callable_tools, &name)
            .await?
            .is_some_and(|own| own.manifest.run.kind() != "builtin")
        {
            name.push('_');
        }
        let schema = tool["inputSchema"].take();
        items.push(model_api::build_definition(
            format,
            &name,
            tool["description"].as_str().unwrap_or_default(),
            schema,
        ));
    }
    Ok(Page {
        items,
        next_cursor: None,
    })
}

async fn run(
    State(app): State<App>,
    TenantMember(bearer): TenantMember,
    origin: RequestOrigin,
    CallerContext(context): CallerContext,
    Query(query): Query<ToolCallsQuery>,
    body: UnreadBody,
) -> ApiResult<(StatusCode, Json<ToolResults>)> {
    let coordinator = &app.coordinator;
    let wait = call::wait_duration(query.wait, DEFAULT_WAIT_SECONDS)?;
    let caller = coordinator.access.identify(&context, Some(&bearer)).await?;
    let body = body.read_and_reserve_for_parsing(CALL_BODY).await?;
    let ModelReply {
        format,
        identity,
        calls,
    } = ModelReply::read(&parse(&body.bytes)?)?;
    // Some APIs put the arguments in a string, so measuring the body did not count their values.
    let arguments = calls.iter().filter_map(|call| call.arguments.as_ref().ok());
    arguments
        .map(|json| JsonSize::of(json.as_str()))
        .sum::<JsonSize>()
        .check_value_count("the reply")?;
    let identity = query.reply_id.filter(|id| !id.is_empty()).or(identity);
    if identity.is_none() && !calls.is_empty() {
        let problem = "is required where the body has no `id`, since call ids alone do not tell \
            a resend from a new reply";
        return Err(CallError::for_field(Code::MALFORMED, "reply_id", problem).into());
    }
    let maker = call_maker(&caller, &context);
    let result_bytes = AtomicUsize::new(0);
    let respond = async |position: usize| -> Response {
        let call = &calls[position];
        let target = match interpret(coordinator, &caller, format, call).await {
            Ok(ModelAction::Call(target)) => target,
            Ok(ModelAction::Search(query)) => {
                return search_and_call::search(coordinator, &caller, Some(&query)).await;
            }
            Err(error) => return Response::unrecorded(None, error),
        };
        let written = written_arguments(call);
        let which = to_bytes(&(&maker, &identity, position, &call.id, &call.name));
        let hash = coordinator
            .infra
            .vault
            .hash("tool call", &[&which, &written]);
        let request = target.into_request(context.clone());
        let request = request.with_id(format!("call-{}", hex::encode(hash)));
        let response = app
            .submit_request(&bearer, request, 0, origin)
            .await
            .wait(wait)
            .await;
        let bytes = response
            .result
            .as_ref()
            .map_or(0, |result| result.as_str().len());
        let is_too_much =
            result_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes > MAX_RESULT_BYTES;
        if is_too_much && bytes > SMALL_BYTES {
            without_result(response)
        } else {
            response
        }
    };
    let running: Vec<_> = (0..calls.len()).map(&respond).collect();
    let responses = join_all(running).await;
    let mut refusals = responses
        .iter()
        .filter(|response| !response.recorded)
        .filter_map(|each| each.error.as_ref());
    if let Some(error) = refusals.find(|error| error.code == Code::UNAVAILABLE) {
        return Err(error.clone().into());
    }
    let statuses: Vec<_> = calls
        .iter()
        .zip(&responses)
        .map(|(call, response)| toolbus_core::model_api::call_status(call, response))
        .collect();
    if statuses.iter().any(|call| !call.status.is_final()) {
        return Ok((
            StatusCode::ACCEPTED,
            Json(ToolResults {
                format,
                messages: Vec::new(),
                calls: statuses,
            }),
        ));
    }
    let mut presenter = Presenter::new(coordinator, &bearer);
    let mut results = Vec::new();
    for (call, response) in calls.iter().zip(&responses) {
        let shown = presenter.present(response).await;
        results.push(CallResult {
            call,
            parts: shown.parts(model_api::image_types(Some(format), query.images)),
            is_error: shown.is_error,
        });
    }
    let messages = model_api::messages(format, &results);
    Ok((
        StatusCode::OK,
        Json(ToolResults {
            format,
            messages,
            calls: statuses,
        }),
    ))
}

/// The part of a call's id that says who made it. The token is left out, because it may be renewed
/// between a send and its resend.
pub(super) fn call_maker<'a>(caller: &'a Caller, context: &'a AgentContext) -> impl Serialize + 'a {
    let key = caller.key().filter(|_| caller.agent_did.is_none());
    (
        key.map(|key| key.id),
        caller.identity(),
        &caller.project_id,
        &context.session_id,
    )
}

/// A call's id hashes the arguments as the model wrote them, since a new version of the tool may
/// read their keys differently.
pub(super) fn written_arguments(call: &ToolCall) -> Vec<u8> {
    let arguments = call.arguments.as_ref().ok();
    let tree = arguments.and_then(|json| json.lenient_tree().ok());
    tree.map(|tree| tree.canonical()).unwrap_or_default()
}

fn without_result(response: Response) -> Response {
    let message = format!(
        "the call succeeded, but the results of this reply's calls are over {} MiB together: \
         read its result by its id",
        MAX_RESULT_BYTES >> 20
    );
    let error = CallError::new(Code::TOO_LARGE, message)
        .with_detail("limit", "reply_results")
        .mark_may_have_acted();
    Response {
        status: error.code.status(),
        result: None,
        error: Some(error),
        ..response
    }
}

/// What a model's call asks for.
pub(super) enum ModelAction {
    Call(CallTarget),
    /// A search with these parameters, by a caller whose tools do not include `search_tools`.
    Search(toolbus_schemas::Json),
}

pub(super) async fn interpret(
    coordinator: &Coordinator,
    caller: &Caller,
    format: Format,
    call: &ToolCall,
) -> Result<ModelAction, CallError> {
    let arguments = call.arguments.clone()?;
    let tool_id = model_api::tool_id(format, &call.name);
    check_name(tool_id)?;
    let tool = match CallableTools::for_caller(coordinator, caller).await {
        Ok(callable_tools) => callable_tool(&callable_tools, tool_id).await?,
        Err(error) if error.code == Code::UNAVAILABLE => return Err(error),
        // Admission refuses the call for the same reason, and records that.
        Err(_) => None,
    };
    let parameters = match (tool, tool_id.trim_end_matches('_')) {
        (Some(tool), _) => model_api::restore_parameters(format, &tool.manifest, &arguments)?,
        (None, search_and_call::SEARCH) => return Ok(ModelAction::Search(arguments)),
        (None, search_and_call::CALL) => {
            // A search shows a tool's own keys, so there are no aliases to turn back.
            let target = CallTarget::from_call_tool_arguments(Some(&arguments))?;
            check_name(&target.tool_id)?;
            return Ok(ModelAction::Call(target));
        }
        (None, _) => arguments,
    };
    Ok(ModelAction::Call(CallTarget {
        tool_id: tool_id.to_owned(),
        parameters: Some(parameters),
        intent: None,
    }))
}

fn check_name(tool_id: &str) -> Result<(), CallError> {
    if Name::is_valid(tool_id) {
        Ok(())
    } else {
        Err(CallError::new(
            Code::TOOL_NOT_FOUND,
            "there is no tool of that name",
        ))
    }
}

/// The version of the tool that this caller's list shows and its call gets.
async fn callable_tool(
    callable_tools: &CallableTools<'_>,
    tool_id: &str,
) -> Result<Option<Arc<Definition>>, CallError> {
    let found = callable_tools
        .first_callable(vec![tool_id.to_owned()], |tool_id| tool_id, |_| true, 1)
        .await?;
    Ok(found.into_iter().next().map(|(_, tool)| tool))
}
