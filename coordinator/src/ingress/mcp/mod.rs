//! `/mcp`: the caller's tools as an MCP server. `rmcp` handles the protocol's revisions. No session
//! state is kept in memory, so any coordinator can serve any request.
//!
//! `rmcp` rounds large numbers, so arguments are parsed separately, and a structured result is
//! spliced into its response afterwards.

mod call;
mod handler;
mod progress;
mod questions;
mod resources;
mod result;
mod rpc;
mod tasks;
mod waiting;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, Request, State};
use axum::http::HeaderValue;
use axum::http::header::CONTENT_TYPE;
use axum::response::Response;
use futures::TryStreamExt;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use serde::Deserialize;
use serde_json::{Value, json};
use toolbus_budget::Reservation;
use toolbus_infra::catalog::Definition;
use toolbus_infra::crypto::vault::Hash;
use toolbus_infra::redis::notes;
use toolbus_schemas::api::endpoints::{self, ListingMode, McpMessages, McpQuery};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::limits::MAX_REQUEST_BYTES;
use toolbus_schemas::mcp::SESSION_HEADER;
use toolbus_schemas::sse::SseDecoder;
use toolbus_schemas::{AgentContext, CallError, Json, check_id};
use uuid::Uuid;

use super::http::body::{CALL_BODY, ReceivedBody, UnreadBody};
use super::http::extract::{CallerContext, Query, RequestOrigin, TenantMember};
use super::http::{ApiResult, App};
use super::search_and_call::{self, CallTarget};
use crate::access::{Bearer, Caller};
use crate::ingress::http::handler::{HandledBy, RawReply, RouteHandler};

const LOCAL_HOSTS: [&str; 3] = ["localhost", "127.0.0.1", "[::1]"];
const SESSION_NOTE_TTL: Duration = Duration::from_hours(24);
/// The key of the session note that holds the log level. It cannot equal any request's id.
const LOG_LEVEL_NOTE: Value = Value::Bool(true);

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![endpoints::SpeakMcp::handled_by(serve)]
}

/// Handles one request.
#[derive(Clone)]
struct Handler(Arc<McpRequest>);

struct McpRequest {
    app: App,
    bearer: Arc<Bearer>,
    caller: Caller,
    context: AgentContext,
    /// The session id of a client from before 2026-07-28. It is only a name, and nothing is stored
    /// for it.
    session: Option<String>,
    bytes: usize,
    origin: RequestOrigin,
    listing: ListingMode,
    /// The tool and the arguments, if the request is a `tools/call`.
    target: Result<CallTarget, CallError>,
    /// The definition of the called tool, if the caller may call it.
    tool: Option<Arc<Definition>>,
    wants_logs: bool,
    /// Whether the reply is a stream of events, which it is only if there may be notifications.
    is_streamed: bool,
    /// A unique placeholder in the response, which is replaced with `structured`.
    marker: Value,
    structured: OnceLock<Json>,
    _reservation: Reservation,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PeekedMessage {
    method: String,
    params: PeekedParams,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PeekedParams {
    name: Option<String>,
    arguments: Option<Json>,
    request_id: Value,
    #[serde(rename = "_meta")]
    meta: Value,
}

async fn serve(
    State(app): State<App>,
    TenantMember(bearer): TenantMember,
    origin: RequestOrigin,
    CallerContext(mut context): CallerContext,
    Query(McpQuery { tools: listing }): Query<McpQuery>,
    request: Request,
) -> ApiResult<RawReply<McpMessages>> {
    let (parts, body) = request.into_parts();
    let unread = UnreadBody::from_request(Request::from_parts(parts.clone(), body), &app).await?;
    let ReceivedBody {
        bytes: body,
        reservation,
    } = unread.read_and_reserve_for_parsing(CALL_BODY).await?;
    let coordinator = Arc::clone(&app.coordinator);
    let PeekedMessage { method, params } = serde_json::from_slice(&body).unwrap_or_default();
    let session = parts
        .headers
        .get(SESSION_HEADER)
        .and_then(|value| value.to_str().ok())
        .map(str::to_owned);
    check_id("Mcp-Session-Id", session.as_deref())?;
    context.session_id = context.session_id.or(session.clone());
    let caller = coordinator.access.identify(&context, Some(&bearer)).await?;

    let target = match params.name.unwrap_or_default() {
        name if listing == ListingMode::Search && name == search_and_call::CALL => {
            CallTarget::from_call_tool_arguments(params.arguments.as_ref())
        }
        tool_id => Ok(CallTarget {
            tool_id,
            parameters: params.arguments,
            intent: None,
        }),
    };
    let mut tool = None;
    if let Ok(CallTarget { tool_id, .. }) = &target
        && method == "tools/call"
        && caller.may_call(tool_id).is_ok()
        && let Ok(version) = coordinator
            .registry
            .find(&caller.tenant_id, tool_id, None)
            .await
    {
        tool = coordinator.registry.definition(&version).await.ok();
    }
    let bytes = body.len();
    let marker = json!({"marker": Uuid::new_v4()});
    let mut mcp_request = McpRequest {
        app,
        bearer,
        caller,
        context,
        session,
        bytes,
        origin,
        listing,
        target,
        tool,
        wants_logs: false,
        is_streamed: false,
        marker,
        structured: OnceLock::new(),
        _reservation: reservation,
    };
    if method == "tools/call" {
        mcp_request.wants_logs = mcp_request.asks_for_logs(&params.meta).await;
        mcp_request.is_streamed = mcp_request.wants_logs || !params.meta["progressToken"].is_null();
    }
    let mcp_request = Arc::new(mcp_request);

    // Every request carries a key, so a page gains nothing by rebinding a name, and `Host` is left
    // to the proxies.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(method != "tools/call")
        .with_max_request_body_bytes(MAX_REQUEST_BYTES)
        .disable_allowed_hosts()
        .with_allowed_origins(allowed_origins(&coordinator.config.public_url));
    let handler = Handler(Arc::clone(&mcp_request));
    let service = StreamableHttpService::new(
        move || Ok(handler.clone()),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    let mut response = service
        .handle(Request::from_parts(parts, Body::from(body)))
        .await
        .map(Body::new);
    match method.as_str() {
        _ if !response.status().is_success() => {}
        "initialize" => drop(
            HeaderValue::try_from(Uuid::new_v4().to_string())
                .map(|id| response.headers_mut().insert(SESSION_HEADER, id)),
        ),
        "notifications/cancelled" => {
            if let Some(invocation_id) = mcp_request.get_session_note(&params.request_id).await {
                mcp_request.cancel(&invocation_id).await;
            }
        }
        "tools/call" | "tasks/get" => {
            if !mcp_request.is_streamed {
                response = as_plain_json(response);
            }
            response = response.map(|body| {
                Body::from_stream(
                    body.into_data_stream()
                        .map_ok(move |frame| mcp_request.splice_structured_result(frame)),
                )
            });
        }
        _ => {}
    }
    Ok(RawReply::new(response))
}

/// Converts a stream of one message to plain JSON, on which clients put no limit of size. Each of
/// the stream's keep-alives becomes a space, so a long wait still never looks idle.
fn as_plain_json(mut response: Response) -> Response {
    let headers = response.headers_mut();
    if headers
        .get(CONTENT_TYPE)
        .is_none_or(|kind| kind != "text/event-stream")
    {
        return response;
    }
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    let mut events = SseDecoder::default();
    let convert = move |frame: Bytes| events.feed_data(&frame).pop().unwrap_or(b" ".into());
    response.map(|body| Body::from_stream(body.into_data_stream().map_ok(convert)))
}

fn allowed_origins(public_url: &str) -> Vec<String> {
    let own = url::Url::parse(public_url).ok();
    let own = own.and_then(|url| {
        Some(format!(
            "{}://{}:{}",
            url.scheme(),
            url.host_str()?,
            url.port_or_known_default()?
        ))
    });
    LOCAL_HOSTS
        .iter()
        .map(|host| format!("http://{host}:*"))
        .chain(own)
        .collect()
}

impl McpRequest {
    /// Replaces the marker with the structured result. Each frame is one whole message, so the
    /// marker is never split.
    fn splice_structured_result(&self, frame: Bytes) -> Bytes {
        match self.structured.get().zip(std::str::from_utf8(&frame).ok()) {
            Some((structured, text)) => text
                .replacen(&self.marker.to_string(), structured.as_str(), 1)
                .into(),
            None => frame,
        }
    }

    fn session_note_key(&self, about: &Value) -> Option<Hash> {
        let whose = (
            &self.caller.tenant_id,
            self.bearer.key_id(),
            self.caller.identity(),
            self.session.as_ref()?,
        );
        Some(
            self.app
                .coordinator
                .infra
                .vault
                .hash("mcp", &[&to_bytes(&(whose, about))]),
        )
    }

    /// Stores a value in Redis for a later request of this session, on any coordinator.
    async fn put_session_note(&self, about: &Value, text: &str) {
        if let Some(key) = self.session_note_key(about) {
            notes::put(
                &self.app.coordinator.infra.redis,
                &key,
                text,
                SESSION_NOTE_TTL,
            )
            .await;
        }
    }

    async fn get_session_note(&self, about: &Value) -> Option<String> {
        notes::get(
            &self.app.coordinator.infra.redis,
            &self.session_note_key(about)?,
        )
        .await
    }
}
