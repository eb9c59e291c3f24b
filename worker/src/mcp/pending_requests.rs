//! Matches the messages from one MCP server with the requests that wait for them, and skips
//! whatever is not JSON-RPC.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rmcp::model::{CustomResult, ErrorData, RequestId, ServerJsonRpcMessage, ServerResult};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use toolbus_schemas::artifact::Progress;
use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::{MAX_ARTIFACT_BYTES, MIB};
use toolbus_schemas::{CallError, Code, Json, excerpt};

/// The largest message that a server may send.
pub(super) const MAX_MESSAGE_BYTES: usize = MAX_ARTIFACT_BYTES;
/// Parsing more than this on one of the runtime's own threads could hold up the renewal of leases.
pub(super) const MAX_INLINE_PARSE_BYTES: usize = 256 * 1024;
/// The largest answer to a handshake, and the largest request from the server.
const MAX_CONTROL_MESSAGE_BYTES: usize = MIB;
/// The most requests from the server that may be waiting for our answer to be sent.
const MAX_OPEN_SERVER_REQUESTS: usize = 32;
/// Room for an answer to each call that a worker can run, and for the server's own requests.
const INBOX_CAPACITY: usize = u16::MAX as usize + MAX_OPEN_SERVER_REQUESTS;
const MAX_SKIP_WARNINGS: usize = 3;
/// Reading unsolicited messages uses the worker's CPU, which none of the server's limits covers, so
/// it pauses after this many.
const UNSOLICITED_PER_PAUSE: usize = 100;
const THROTTLE_PAUSE: Duration = Duration::from_millis(10);

/// How far a failed request got, which decides whether it may be sent again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FailureKind {
    /// The connection had already ended, so the request may be sent on a new one.
    StaleConnection,
    /// The server provably did nothing.
    NotProcessed,
    /// The server said that the request is wrong.
    Rejected,
    /// The server may have done anything.
    OutcomeUnknown,
}

#[derive(Clone, Debug)]
pub(crate) struct RequestFailure(pub FailureKind, pub CallError);

impl RequestFailure {
    pub(super) fn too_large() -> Self {
        let message = format!(
            "the server sent a message of over {} MiB: ask it for less",
            MAX_MESSAGE_BYTES / MIB
        );
        Self(
            FailureKind::Rejected,
            CallError::new(Code::TOO_LARGE, message).with_detail("side", "result"),
        )
    }

    /// Adjusts the failure of a request that followed one which the server has processed. No such
    /// failure proves that the tool did nothing.
    pub(crate) fn after_processing(self) -> Self {
        match self {
            Self(FailureKind::Rejected, _) => self,
            Self(_, error) => Self(FailureKind::OutcomeUnknown, error),
        }
    }

    fn from_rpc_error(error: &Json) -> Self {
        let error = error.lenient_tree().unwrap_or(Tree::Null);
        let code = error.get("code").text().parse().unwrap_or(-32603_i32);
        let message = format!(
            "the server answered with error {code}: {}",
            error.get("message").text()
        );
        let kind = if [-32600, -32601, -32602, -32021].contains(&code) {
            FailureKind::Rejected
        } else {
            FailureKind::OutcomeUnknown
        };
        let mut refusal =
            CallError::new(Code::UPSTREAM_ERROR, message).with_detail("rpc_code", code);
        let needed = error.get("data").get("requiredCapabilities");
        if code == -32021 && needed.text().len() <= 1024 {
            refusal = refusal.with_detail("required_capabilities", serde_json::json!(needed));
        }
        Self(kind, refusal)
    }
}

/// A request's result, and whether invalid bytes in it were replaced.
pub(super) type Answer = Result<(Json, bool), RequestFailure>;

/// The state of one request, which travels with it through `rmcp` as an extension.
#[derive(Default)]
pub(crate) struct RequestState {
    /// Fields that are put into `params` exactly as written, and the `traceparent` for its `_meta`.
    pub raw_params: Vec<(&'static str, Tree)>,
    /// The client capabilities of this request's caller, for protocol revisions in which each
    /// request declares its own.
    pub capabilities: Option<Tree>,
    /// The tool's parameter schema, which says which arguments are mirrored into HTTP headers.
    pub schema: Option<Value>,
    pub progress: watch::Sender<Option<Progress>>,
    /// Whether the request was sent. It is set once, by whichever comes first: sending the request
    /// or giving up on it.
    sent: OnceLock<bool>,
    pub(super) answer: Mutex<Option<oneshot::Sender<Answer>>>,
    pub(super) finished: CancellationToken,
}

impl RequestState {
    pub(crate) fn new(
        raw_params: Vec<(&'static str, Tree)>,
        capabilities: Option<Tree>,
        schema: Option<Value>,
        progress: watch::Sender<Option<Progress>>,
    ) -> Arc<Self> {
        Self {
            raw_params,
            capabilities,
            schema,
            progress,
            ..Self::default()
        }
        .into()
    }

    pub(super) fn may_send(&self) -> bool {
        *self.sent.get_or_init(|| true)
    }

    /// Returns whether the request was sent. If it was not, calling this ensures that it never will
    /// be.
    pub(crate) fn was_sent(&self) -> bool {
        *self.sent.get_or_init(|| false)
    }

    fn complete(&self, answer: Answer) {
        // The caller may have just stopped waiting.
        let _ = self.answer.lock().take().map(|sender| sender.send(answer));
    }
}

/// A message on its way to the server.
pub(super) struct Outgoing {
    pub message: Tree,
    /// Set if the message is a request.
    pub id: Option<RequestId>,
    pub state: Option<Arc<RequestState>>,
}

impl Outgoing {
    pub(super) fn may_send(&self) -> bool {
        self.state
            .as_ref()
            .is_none_or(|request_state| request_state.may_send())
    }
}

pub(super) struct PendingRequest {
    /// `None` for a handshake.
    pub state: Option<Arc<RequestState>>,
    pub progress_token: Tree,
}

/// Why and when a connection stopped taking requests.
#[derive(Clone)]
pub(super) struct CloseReason {
    pub at: Instant,
    /// `None` if the connection was retired and did not fail.
    pub failure: Option<RequestFailure>,
}

pub(super) struct PendingRequests {
    server: String,
    requests: Mutex<HashMap<RequestId, PendingRequest>>,
    /// Sends to the `rmcp` session that currently uses this connection.
    to_session: Mutex<Option<mpsc::Sender<ServerJsonRpcMessage>>>,
    pub close_reason: Mutex<Option<CloseReason>>,
    pub handshake_failure: Mutex<Option<RequestFailure>>,
    pub has_new_tools: AtomicBool,
    pub open_server_requests: AtomicUsize,
    unsolicited_messages: AtomicUsize,
    skipped_lines: AtomicUsize,
}

#[derive(Deserialize)]
struct Envelope {
    jsonrpc: String,
    id: Option<RequestId>,
    method: Option<String>,
    params: Option<Json>,
    result: Option<Json>,
    error: Option<Json>,
}

impl PendingRequests {
    pub(super) fn new(server: &str) -> Arc<Self> {
        Arc::new(Self {
            server: server.to_owned(),
            requests: Mutex::default(),
            to_session: Mutex::default(),
            close_reason: Mutex::default(),
            handshake_failure: Mutex::default(),
            has_new_tools: false.into(),
            open_server_requests: 0.into(),
            unsolicited_messages: 0.into(),
            skipped_lines: 0.into(),
        })
    }

    pub(super) fn open_inbox(&self) -> mpsc::Receiver<ServerJsonRpcMessage> {
        let (sender, inbox) = mpsc::channel(INBOX_CAPACITY);
        *self.to_session.lock() = Some(sender);
        inbox
    }

    fn send_to_session(&self, message: ServerJsonRpcMessage) {
        let _ = self
            .to_session
            .lock()
            .as_ref()
            .map(|session| session.try_send(message).is_ok());
    }

    /// Starts waiting for a request's answer. Returns false if the request must not be sent.
    pub(super) fn register(&self, id: &RequestId, waiting: PendingRequest) -> bool {
        let request_state = waiting.state.clone();
        self.requests.lock().insert(id.clone(), waiting);
        let failure = self
            .close_reason
            .lock()
            .as_ref()
            .and_then(|close_reason| close_reason.failure.clone());
        let is_over =
            request_state.is_some_and(|request_state| request_state.finished.is_cancelled());
        match failure {
            Some(failure) => self.fail(id, RequestFailure(FailureKind::StaleConnection, failure.1)),
            None if is_over => self.forget(id),
            None => return true,
        }
        false
    }

    pub(super) fn forget(&self, id: &RequestId) {
        self.requests.lock().remove(id);
    }

    pub(super) fn is_pending(&self, id: &RequestId) -> bool {
        self.requests.lock().contains_key(id)
    }

    /// Fails one request, unless it has already been answered.
    pub(super) fn fail(&self, id: &RequestId, failure: RequestFailure) {
        let Some(waiting) = self.requests.lock().remove(id) else {
            return;
        };
        match waiting.state {
            Some(request_state) if request_state.was_sent() => request_state.complete(Err(failure)),
            Some(request_state) => {
                request_state.complete(Err(RequestFailure(FailureKind::StaleConnection, failure.1)))
            }
            None => *self.handshake_failure.lock() = Some(failure),
        }
        self.send_to_session(ServerJsonRpcMessage::error(
            ErrorData::internal_error("no answer", None),
            Some(id.clone()),
        ));
    }

    /// Stops the connection from being given new calls. Requests under way go on.
    pub(super) fn retire(&self) {
        self.close_reason.lock().get_or_insert(CloseReason {
            at: Instant::now(),
            failure: None,
        });
    }

    pub(super) fn close(&self, failure: &RequestFailure) {
        *self.close_reason.lock() = Some(CloseReason {
            at: Instant::now(),
            failure: Some(failure.clone()),
        });
        let ids: Vec<_> = self.requests.lock().keys().cloned().collect();
        // With several requests under way, none is known to be the cause, so none counts as
        // rejected.
        let shared = RequestFailure(
            FailureKind::OutcomeUnknown,
            CallError::new(Code::CONNECTION_FAILED, &failure.1.message),
        );
        let failure = if ids.len() > 1 && failure.0 == FailureKind::Rejected {
            &shared
        } else {
            failure
        };
        for id in &ids {
            self.fail(id, failure.clone());
        }
    }

    /// Handles one line, event or response body from the server.
    pub(super) async fn receive(&self, bytes: &[u8]) {
        let was_answer = if bytes.len() > MAX_INLINE_PARSE_BYTES {
            tokio::task::block_in_place(|| self.dispatch(bytes))
        } else {
            self.dispatch(bytes)
        };
        if !was_answer
            && (self.unsolicited_messages.fetch_add(1, Ordering::Relaxed) + 1)
                .is_multiple_of(UNSOLICITED_PER_PAUSE)
        {
            tokio::time::sleep(THROTTLE_PAUSE).await;
        }
    }

    /// Routes one message. Returns whether it answered a request.
    fn dispatch(&self, bytes: &[u8]) -> bool {
        let text =
            String::from_utf8_lossy(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes));
        let parse_message = || {
            serde_json::from_str(&text)
                .ok()
                .filter(|_| text.len() <= MAX_CONTROL_MESSAGE_BYTES)
        };
        match serde_json::from_str(&text)
            .ok()
            .filter(|envelope: &Envelope| envelope.jsonrpc == "2.0")
        {
            Some(Envelope {
                method: None,
                id: Some(id),
                result,
                error,
                ..
            }) => {
                let answer = match error {
                    Some(error) => Err(RequestFailure::from_rpc_error(&error)),
                    None => Ok((
                        result.unwrap_or_else(Json::empty_object),
                        matches!(text, Cow::Owned(_)),
                    )),
                };
                return self.deliver_answer(id, answer, parse_message);
            }
            // This is a request from the server. Its ids are independent of ours, and may equal
            // them.
            Some(Envelope { id: Some(_), .. }) => {
                if let Some(request) = parse_message().filter(|_| {
                    self.open_server_requests.load(Ordering::Relaxed) < MAX_OPEN_SERVER_REQUESTS
                }) {
                    self.open_server_requests.fetch_add(1, Ordering::Relaxed);
                    self.send_to_session(request);
                }
            }
            Some(Envelope { method, params, .. }) => match method.as_deref() {
                Some("notifications/tools/list_changed") => {
                    self.has_new_tools.store(true, Ordering::Relaxed)
                }
                Some("notifications/progress") => params
                    .and_then(|params| self.report_progress(&params.lenient_tree().ok()?))
                    .unwrap_or(()),
                _ => {}
            },
            None => self.log_skipped_line(bytes.trim_ascii().len()),
        }
        false
    }

    fn deliver_answer(
        &self,
        id: RequestId,
        answer: Answer,
        parse_message: impl Fn() -> Option<ServerJsonRpcMessage>,
    ) -> bool {
        let Some(request_state) = self
            .requests
            .lock()
            .get(&id)
            .map(|waiting| waiting.state.clone())
        else {
            return false;
        };
        let message = match request_state {
            Some(request_state) => {
                request_state.complete(answer);
                Some(ServerJsonRpcMessage::response(
                    ServerResult::CustomResult(CustomResult(Value::Null)),
                    id.clone(),
                ))
            }
            None => parse_message(),
        };
        match message {
            Some(message) => {
                self.forget(&id);
                self.send_to_session(message);
            }
            None => self.fail(
                &id,
                RequestFailure(
                    FailureKind::Rejected,
                    CallError::new(Code::UPSTREAM_ERROR, "the server's greeting cannot be read"),
                ),
            ),
        }
        true
    }

    fn report_progress(&self, params: &Tree) -> Option<()> {
        let number = |field| {
            params
                .get(field)
                .text()
                .parse()
                .ok()
                .filter(|number: &f64| number.is_finite())
        };
        let progress = (number("progress")? * 100.0
            / number("total")
                .filter(|total| *total > 0.0)
                .unwrap_or(100.0))
        .clamp(0.0, 100.0);
        let message = params
            .get("message")
            .as_str()
            .map(|message| excerpt(message, MAX_INLINE_PARSE_BYTES).into_owned());
        let all = self.requests.lock();
        let waiting = all
            .values()
            .find(|waiting| waiting.progress_token == *params.get("progressToken"))?;
        waiting
            .state
            .as_ref()?
            .progress
            .send_replace(Some(Progress { progress, message }));
        Some(())
    }

    /// The line itself may hold a secret, so only its length is logged.
    fn log_skipped_line(&self, bytes: usize) {
        if bytes > 0 && self.skipped_lines.fetch_add(1, Ordering::Relaxed) < MAX_SKIP_WARNINGS {
            tracing::warn!(
                server = self.server,
                bytes,
                "skipped a line of an MCP server that is not JSON-RPC"
            );
        }
    }
}
