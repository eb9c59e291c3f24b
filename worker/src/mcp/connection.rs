//! One live session with an MCP server: its handshake, its requests and its list of tools.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rmcp::RoleClient;
use rmcp::model::{
    ClientCapabilities, ClientRequest, CustomRequest, Implementation, InitializeRequestParams,
    ProtocolVersion,
};
use rmcp::service::{
    ClientLifecycleMode, PeerRequestOptions, RequestHandle, RunningService,
    serve_client_with_lifecycle,
};
use serde_json::{Value, json};
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, Semaphore, oneshot};
use tokio::time::timeout;
use toolbus_core::mcp::{ListedTool, ToolListing};
use toolbus_core::redaction::masking::{self, Secrets};
use toolbus_schemas::json::{Tree, TreeError};
use toolbus_schemas::limits::{MAX_RESULT_BYTES, MIB};
use toolbus_schemas::manifest::Isolation;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{CallError, Code, Json, excerpt};
use uuid::Uuid;

use super::http::RemoteServer;
use super::pending_requests::{
    FailureKind, MAX_INLINE_PARSE_BYTES, PendingRequests, RequestFailure, RequestState,
};
use super::stdio::StdioServer;
use super::transport::{RmcpTransport, ServerLink};
use crate::sandbox::{CallCredential, ResidentProcess};
use crate::supervisor::{Closure, Supervised};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PAGES: usize = 200;
const MAX_TOOLS: usize = 2000;
/// A listing must fit in an inline result.
const MAX_LISTING_BYTES: usize = MAX_RESULT_BYTES - MIB / 16;
/// How long a listing is trusted, since not every server says when its tools change.
const LISTING_LIFETIME: Duration = Duration::from_secs(5);

pub(crate) enum Endpoint {
    Stdio((ResidentProcess, pipe::Sender, pipe::Receiver)),
    Http(Arc<RemoteServer>),
}

/// A connection to an MCP server. Dropping it ends the server's process or its session.
pub(crate) struct Connection {
    pub id: Uuid,
    /// The credentials that the connection was opened with. They are masked in whatever the server
    /// says later.
    pub initial_credentials: Vec<CallCredential>,
    /// Limits how many calls use the connection at once.
    pub call_slots: Semaphore,
    /// Whether the database records this connection as its session's.
    pub is_bound: AtomicBool,
    opened_at: Instant,
    session: RunningService<RoleClient, InitializeRequestParams>,
    link: ServerLink,
    pending: Arc<PendingRequests>,
    cached_listing: Mutex<Option<Arc<CachedListing>>>,
}

/// The tools that the server last listed, by name.
pub(crate) struct CachedListing {
    pub listed_at: Instant,
    pub is_complete: bool,
    pub tools: HashMap<String, (Json, Option<ListedTool>)>,
}

impl Supervised for Connection {
    const GAUGE: &str = "toolbus_mcp_connections";

    fn closure(&self) -> Option<Closure> {
        let reason = self.pending.close_reason.lock();
        reason.as_ref().map(|reason| Closure {
            at: reason.at,
            has_failed: reason.failure.is_some(),
        })
    }

    fn is_unused_and_new(&self) -> bool {
        self.opened_at.elapsed() < LISTING_LIFETIME
            && self
                .cached_listing
                .try_lock()
                .is_ok_and(|cached| cached.is_none())
    }
}

impl Connection {
    /// Connects and shakes hands. A failure means that no tool has been called.
    pub(crate) async fn open(
        name: String,
        endpoint: Endpoint,
        may_ask: bool,
        credentials: Vec<CallCredential>,
        call_slots: usize,
        is_shared: bool,
    ) -> Result<Arc<Self>, CallError> {
        let pending = PendingRequests::new(&name);
        let link = match endpoint {
            Endpoint::Stdio(parts) => {
                ServerLink::Stdio(StdioServer::attach(parts, Arc::clone(&pending)))
            }
            Endpoint::Http(remote) => {
                remote.set_credentials(&credentials);
                ServerLink::Http(remote)
            }
        };
        let handshake_result =
            timeout(HANDSHAKE_TIMEOUT, handshake(&link, &pending, may_ask)).await;
        let result = if matches!(handshake_result, Ok(Ok(_))) {
            "started"
        } else {
            "failed"
        };
        metrics::counter!("toolbus_mcp_connections_total", "result" => result).increment(1);
        let Ok(handshake_result) = handshake_result else {
            let mut message = format!(
                "the server did not answer the MCP handshake within {} s",
                HANDSHAKE_TIMEOUT.as_secs()
            );
            if let ServerLink::Stdio(process) = &link {
                message = format!("{message}. {}", process.resident.diagnose_exit().await.1);
            }
            return Err(CallError::new(Code::CONNECTION_FAILED, message));
        };
        let session = handshake_result?;
        if let ServerLink::Stdio(process) = &link {
            process.is_shared.store(is_shared, Ordering::Relaxed);
        }
        let id = Uuid::new_v4();
        let call_slots = Semaphore::new(call_slots);
        let cached = Mutex::default();
        Ok(Self {
            id,
            initial_credentials: credentials,
            call_slots,
            is_bound: false.into(),
            opened_at: Instant::now(),
            session,
            link,
            pending,
            cached_listing: cached,
        }
        .into())
    }

    /// Sets the credentials that the connection uses from now on.
    pub(crate) fn set_credentials(&self, credentials: &[CallCredential]) {
        match &self.link {
            ServerLink::Stdio(process) => process.resident.set_credentials(credentials),
            ServerLink::Http(remote) => remote.set_credentials(credentials),
        }
    }

    /// Returns how often the proxy has scrubbed a credential from a response to the server's
    /// process.
    pub(crate) fn scrub_count(&self) -> u64 {
        self.process().map_or(0, ResidentProcess::scrub_count)
    }

    /// Returns the server's process, unless the server is remote.
    pub(crate) fn process(&self) -> Option<&ResidentProcess> {
        match &self.link {
            ServerLink::Stdio(process) => Some(&process.resident),
            ServerLink::Http(_) => None,
        }
    }

    pub(crate) fn isolation(&self) -> Option<Isolation> {
        self.process().map(|process| process.isolation)
    }

    /// Stops the connection from being given new calls. It ends when its current calls have.
    pub(crate) fn retire(&self) {
        self.pending.retire();
    }

    pub(crate) fn kill(&self) {
        if let Some(process) = self.process() {
            process.kill();
        }
    }

    /// Sends a request. Returns the result, and whether it had to be repaired. Dropping the future
    /// cancels the request.
    pub(crate) async fn request(
        &self,
        method: &str,
        params: Value,
        request_state: Arc<RequestState>,
    ) -> Result<(Tree, bool), RequestFailure> {
        let mut request = CustomRequest::new(method, Some(params));
        let (sender, answer) = oneshot::channel();
        *request_state.answer.lock() = Some(sender);
        request.extensions.insert(Arc::clone(&request_state));
        let mut cancel_on_drop = CancelOnDrop {
            pending: &self.pending,
            state: request_state,
            unanswered: None,
        };
        let sent = self.session.send_request_with_option(
            ClientRequest::CustomRequest(request),
            PeerRequestOptions::no_options(),
        );
        let session_ended = |kind| {
            self.retire();
            RequestFailure(
                kind,
                CallError::new(
                    Code::CONNECTION_FAILED,
                    "the session with the server has ended",
                ),
            )
        };
        cancel_on_drop.unanswered = Some(
            sent.await
                .map_err(|_| session_ended(FailureKind::StaleConnection))?,
        );
        let answer = answer
            .await
            .map_err(|_| session_ended(FailureKind::OutcomeUnknown))?;
        cancel_on_drop.unanswered = None;
        let (result, was_repaired) = answer?;
        JsonSize::of(result.as_str())
            .check_value_count("the server's result")
            .map_err(|error| RequestFailure(FailureKind::Rejected, error))?;
        let read = || match result.tree() {
            Err(error) if error != TreeError::TooDeep => Ok((
                result.lenient_tree()?,
                was_repaired || error == TreeError::LoneSurrogate,
            )),
            tree => tree.map(|tree| (tree, was_repaired)),
        };
        let read = if result.as_str().len() > MAX_INLINE_PARSE_BYTES {
            tokio::task::block_in_place(read)
        } else {
            read()
        };
        read.map_err(|error| {
            RequestFailure(
                FailureKind::Rejected,
                CallError::new(Code::TOO_LARGE, format!("the server's result {error}")),
            )
        })
    }

    /// Lists the server's tools. Only a failure on the first page is an error: a later one gives an
    /// incomplete listing.
    pub(crate) async fn list(&self) -> Result<ToolListing, RequestFailure> {
        let secrets: Secrets = self
            .initial_credentials
            .iter()
            .flat_map(|each| each.credential.masked_spellings())
            .collect();
        let mut listing = ToolListing::default();
        let mut params = json!({});
        let mut names = HashSet::new();
        let mut cursors = HashSet::new();
        let mut bytes = 0;
        for number in 0..MAX_PAGES {
            let page = match self.request("tools/list", params, Arc::default()).await {
                Ok((page, _)) if matches!(page.get("tools"), Tree::Array(_)) => page,
                Ok(_) if number == 0 => {
                    return Err(RequestFailure(
                        FailureKind::Rejected,
                        CallError::new(Code::UPSTREAM_ERROR, "the server's list has no `tools`"),
                    ));
                }
                Err(failure) if number == 0 => return Err(failure),
                Ok(_) | Err(_) => break,
            };
            for tool in page
                .get("tools")
                .items()
                .iter()
                .filter(|tool| names.insert(tool.get("name").text()))
            {
                let mut tool = tool.to_json();
                if !secrets.is_empty() {
                    masking::mask_json(&mut tool, &|text| secrets.hide(text));
                }
                bytes += tool.as_str().len();
                if bytes > MAX_LISTING_BYTES || listing.tools.len() == MAX_TOOLS {
                    return Ok(listing);
                }
                listing.tools.push(tool);
            }
            match page.get("nextCursor") {
                Tree::String(cursor)
                    if cursor.len() <= MAX_INLINE_PARSE_BYTES && cursors.insert(cursor.clone()) =>
                {
                    params = json!({"cursor": cursor})
                }
                other => {
                    return Ok(ToolListing {
                        is_complete: *other == Tree::Null,
                        ..listing
                    });
                }
            }
        }
        Ok(listing)
    }

    /// Returns the cached listing, and fetches a new one if it is stale or older than `since`.
    pub(crate) async fn cached_listing(
        &self,
        since: Option<Instant>,
    ) -> Result<Arc<CachedListing>, RequestFailure> {
        let mut cache = self.cached_listing.lock().await;
        let has_changed = self.pending.has_new_tools.swap(false, Ordering::Relaxed);
        cache.take_if(|cached| {
            has_changed
                || cached.listed_at.elapsed() > LISTING_LIFETIME
                || since.is_some_and(|since| cached.listed_at < since)
        });
        if let Some(cached) = &*cache {
            return Ok(Arc::clone(cached));
        }
        let listed_at = Instant::now();
        let ToolListing { tools, is_complete } = self.list().await?;
        let tools = tools.into_iter().filter_map(|tool| {
            Some((
                ListedTool::name_of(&tool)?,
                (tool.clone(), ListedTool::read(&tool).ok()),
            ))
        });
        Ok(Arc::clone(
            cache.insert(
                CachedListing {
                    listed_at,
                    is_complete,
                    tools: tools.collect(),
                }
                .into(),
            ),
        ))
    }
}

/// Cancels a request that is dropped before its answer arrives.
struct CancelOnDrop<'a> {
    pending: &'a PendingRequests,
    state: Arc<RequestState>,
    unanswered: Option<RequestHandle<RoleClient>>,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        self.state.was_sent();
        self.state.finished.cancel();
        if let Some(handle) = self.unanswered.take() {
            self.pending.forget(&handle.id);
            tokio::spawn(timeout(
                CANCEL_TIMEOUT,
                handle.cancel(Some("the call was cancelled or timed out".into())),
            ));
        }
    }
}

/// Tries both handshakes: `initialize`, and the newer discovery. A local program gets `initialize`
/// first, since some old servers crash on a request that they do not know, unless it needs the
/// newer protocol to ask for input.
async fn handshake(
    link: &ServerLink,
    pending: &Arc<PendingRequests>,
    may_ask: bool,
) -> Result<RunningService<RoleClient, InitializeRequestParams>, CallError> {
    let mut client_info = InitializeRequestParams::new(
        ClientCapabilities::default(),
        Implementation::new("toolbus", env!("CARGO_PKG_VERSION")),
    );
    client_info.protocol_version = ProtocolVersion::V_2025_11_25;
    let mut lifecycles = [
        ClientLifecycleMode::Initialize,
        ClientLifecycleMode::Discover {
            preferred_versions: vec![ProtocolVersion::V_2026_07_28],
        },
    ];
    if may_ask || matches!(link, ServerLink::Http(_)) {
        lifecycles.reverse();
    }
    let mut problems = Vec::new();
    for lifecycle in lifecycles {
        let transport = RmcpTransport {
            link: link.clone(),
            pending: Arc::clone(pending),
            inbox: pending.open_inbox(),
        };
        let refusal =
            match serve_client_with_lifecycle(client_info.clone(), transport, lifecycle).await {
                Ok(session) => return Ok(session),
                Err(refusal) => refusal,
            };
        let has_ended = pending.close_reason.lock().is_some();
        match pending.handshake_failure.lock().take() {
            Some(RequestFailure(kind, error)) if has_ended || kind == FailureKind::NotProcessed => {
                return Err(error);
            }
            Some(RequestFailure(_, error)) => problems.push(error.message),
            None => problems.push(excerpt(&refusal.to_string(), 500).into_owned()),
        }
    }
    problems.dedup();
    Err(CallError::new(
        Code::UPSTREAM_ERROR,
        format!("the MCP handshake failed: {}", problems.join("; ")),
    ))
}
