//! Matches the messages from one MCP server with the requests that wait for them, and skips whatever is not JSON-RPC.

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
use toolbus_schemas::limits::{ARTIFACT_BYTES, MIB};
use toolbus_schemas::{CallError, Code, Json, excerpt};

/// The largest message that a server may send.
pub(super) const MOST_BYTES: usize = ARTIFACT_BYTES;
/// Parsing more than this on one of the runtime's own threads could hold up the renewal of leases.
pub(super) const QUICK_BYTES: usize = 256 * 1024;
/// The largest answer to a handshake, and the largest request from the server.
const SMALL_BYTES: usize = MIB;
/// The most requests from the server that may be waiting for our answer to be sent.
const MOST_OWED: usize = 32;
/// Room for an answer to each call that a worker can run, and for the server's own requests.
const INBOX: usize = u16::MAX as usize + MOST_OWED;
const WARNINGS: usize = 3;
/// Reading unsolicited messages uses the worker's CPU, which none of the server's limits covers, so it pauses after this many.
const UNASKED_PER_PAUSE: usize = 100;
const PAUSE: Duration = Duration::from_millis(10);

/// How far a failed request got, which decides whether it may be sent again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reach {
    /// The connection had already ended, so the request may be sent on a new one.
    Stale,
    /// The server provably did nothing.
    Unheard,
    /// The server said that the request is wrong.
    Refused,
    /// The server may have done anything.
    Broken,
}

#[derive(Clone, Debug)]
pub(crate) struct Fault(pub Reach, pub CallError);

impl Fault {
    pub(super) fn too_large() -> Self {
        let message = format!("the server sent a message of over {} MiB: ask it for less", MOST_BYTES / MIB);
        Self(Reach::Refused, CallError::new(Code::TOO_LARGE, message).with("side", "result"))
    }

    fn of_rpc(error: &Json) -> Self {
        let error = error.lenient_tree().unwrap_or(Tree::Null);
        let code = error.get("code").text().parse().unwrap_or(-32603_i32);
        let message = format!("the server answered with error {code}: {}", error.get("message").text());
        let reach = if [-32600, -32601, -32602, -32021].contains(&code) { Reach::Refused } else { Reach::Broken };
        let mut refusal = CallError::new(Code::UPSTREAM_ERROR, message).with("rpc_code", code);
        let needed = error.get("data").get("requiredCapabilities");
        if code == -32021 && needed.text().len() <= 1024 {
            refusal = refusal.with("required_capabilities", serde_json::json!(needed));
        }
        Self(reach, refusal)
    }
}

/// A request's result, and whether invalid bytes in it were replaced.
pub(super) type Answer = Result<(Json, bool), Fault>;

/// The state of one request, which travels with it through `rmcp` as an extension.
#[derive(Default)]
pub(crate) struct Errand {
    /// Fields that are put into `params` exactly as written, and the `traceparent` for its `_meta`.
    pub raw: Vec<(&'static str, Tree)>,
    /// The client capabilities of this request's caller, for protocol revisions in which each request declares its own.
    pub capabilities: Option<Tree>,
    /// The tool's parameter schema, which says which arguments are mirrored into HTTP headers.
    pub schema: Option<Value>,
    pub progress: watch::Sender<Option<Progress>>,
    /// Whether the request was sent. It is set once, by whichever comes first: sending the request or giving up on it.
    sent: OnceLock<bool>,
    pub(super) answer: Mutex<Option<oneshot::Sender<Answer>>>,
    pub(super) over: CancellationToken,
}

impl Errand {
    pub(crate) fn new(
        raw: Vec<(&'static str, Tree)>,
        capabilities: Option<Tree>,
        schema: Option<Value>,
        progress: watch::Sender<Option<Progress>>,
    ) -> Arc<Self> {
        Self { raw, capabilities, schema, progress, ..Self::default() }.into()
    }

    pub(super) fn may_send(&self) -> bool {
        *self.sent.get_or_init(|| true)
    }

    /// Returns whether the request was sent. If it was not, calling this ensures that it never will be.
    pub(crate) fn was_sent(&self) -> bool {
        *self.sent.get_or_init(|| false)
    }

    fn conclude(&self, answer: Answer) {
        // The caller may have just stopped waiting.
        let _ = self.answer.lock().take().map(|sender| sender.send(answer));
    }
}

pub(super) struct Waiting {
    /// `None` for a handshake.
    pub errand: Option<Arc<Errand>>,
    pub progress_token: Tree,
}

/// Why and when a connection stopped taking requests.
#[derive(Clone)]
pub(super) struct Closure {
    pub at: Instant,
    /// `None` if the connection was retired and did not fail.
    pub fault: Option<Fault>,
}

pub(super) struct Board {
    server: String,
    waiting: Mutex<HashMap<RequestId, Waiting>>,
    /// Sends to the `rmcp` session that currently uses this connection.
    to_session: Mutex<Option<mpsc::Sender<ServerJsonRpcMessage>>>,
    pub closure: Mutex<Option<Closure>>,
    pub handshake_fault: Mutex<Option<Fault>>,
    pub has_new_tools: AtomicBool,
    pub owed: AtomicUsize,
    unasked: AtomicUsize,
    skipped: AtomicUsize,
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

impl Board {
    pub(super) fn new(server: &str) -> Arc<Self> {
        Arc::new(Self {
            server: server.to_owned(),
            waiting: Mutex::default(),
            to_session: Mutex::default(),
            closure: Mutex::default(),
            handshake_fault: Mutex::default(),
            has_new_tools: false.into(),
            owed: 0.into(),
            unasked: 0.into(),
            skipped: 0.into(),
        })
    }

    pub(super) fn inbox(&self) -> mpsc::Receiver<ServerJsonRpcMessage> {
        let (sender, inbox) = mpsc::channel(INBOX);
        *self.to_session.lock() = Some(sender);
        inbox
    }

    fn tell_session(&self, message: ServerJsonRpcMessage) {
        let _ = self.to_session.lock().as_ref().map(|session| session.try_send(message).is_ok());
    }

    /// Starts waiting for a request's answer. Returns false if the request must not be sent.
    pub(super) fn expect(&self, id: &RequestId, waiting: Waiting) -> bool {
        let errand = waiting.errand.clone();
        self.waiting.lock().insert(id.clone(), waiting);
        let fault = self.closure.lock().as_ref().and_then(|closure| closure.fault.clone());
        let is_over = errand.is_some_and(|errand| errand.over.is_cancelled());
        match fault {
            Some(fault) => self.fail(id, Fault(Reach::Stale, fault.1)),
            None if is_over => self.forget(id),
            None => return true,
        }
        false
    }

    pub(super) fn forget(&self, id: &RequestId) {
        self.waiting.lock().remove(id);
    }

    pub(super) fn awaits(&self, id: &RequestId) -> bool {
        self.waiting.lock().contains_key(id)
    }

    /// Fails one request, unless it has already been answered.
    pub(super) fn fail(&self, id: &RequestId, fault: Fault) {
        let Some(waiting) = self.waiting.lock().remove(id) else { return };
        match waiting.errand {
            Some(errand) if errand.was_sent() => errand.conclude(Err(fault)),
            Some(errand) => errand.conclude(Err(Fault(Reach::Stale, fault.1))),
            None => *self.handshake_fault.lock() = Some(fault),
        }
        self.tell_session(ServerJsonRpcMessage::error(ErrorData::internal_error("no answer", None), Some(id.clone())));
    }

    /// Stops the connection from being given new calls. Requests under way go on.
    pub(super) fn retire(&self) {
        self.closure.lock().get_or_insert(Closure { at: Instant::now(), fault: None });
    }

    pub(super) fn close(&self, fault: &Fault) {
        *self.closure.lock() = Some(Closure { at: Instant::now(), fault: Some(fault.clone()) });
        let ids: Vec<_> = self.waiting.lock().keys().cloned().collect();
        // With several requests under way, none is known to be the cause, so none counts as rejected.
        let shared = Fault(Reach::Broken, CallError::new(Code::CONNECTION_FAILED, &fault.1.message));
        let fault = if ids.len() > 1 && fault.0 == Reach::Refused { &shared } else { fault };
        ids.iter().for_each(|id| self.fail(id, fault.clone()));
    }

    /// Handles one line, event or response body from the server.
    pub(super) async fn hear(&self, bytes: &[u8]) {
        let was_asked =
            if bytes.len() > QUICK_BYTES { tokio::task::block_in_place(|| self.take(bytes)) } else { self.take(bytes) };
        if !was_asked && (self.unasked.fetch_add(1, Ordering::Relaxed) + 1).is_multiple_of(UNASKED_PER_PAUSE) {
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Routes one message. Returns whether it answered a request.
    fn take(&self, bytes: &[u8]) -> bool {
        let text = String::from_utf8_lossy(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes));
        let whole = || serde_json::from_str(&text).ok().filter(|_| text.len() <= SMALL_BYTES);
        match serde_json::from_str(&text).ok().filter(|envelope: &Envelope| envelope.jsonrpc == "2.0") {
            Some(Envelope { method: None, id: Some(id), result, error, .. }) => {
                let answer = match error {
                    Some(error) => Err(Fault::of_rpc(&error)),
                    None => Ok((result.unwrap_or_else(Json::empty_object), matches!(text, Cow::Owned(_)))),
                };
                return self.answer(id, answer, whole);
            }
            // This is a request from the server. Its ids are independent of ours, and may equal them.
            Some(Envelope { id: Some(_), .. }) => {
                if let Some(request) = whole().filter(|_| self.owed.load(Ordering::Relaxed) < MOST_OWED) {
                    self.owed.fetch_add(1, Ordering::Relaxed);
                    self.tell_session(request);
                }
            }
            Some(Envelope { method, params, .. }) => match method.as_deref() {
                Some("notifications/tools/list_changed") => self.has_new_tools.store(true, Ordering::Relaxed),
                Some("notifications/progress") => {
                    params.and_then(|params| self.progress(&params.lenient_tree().ok()?)).unwrap_or(())
                }
                _ => {}
            },
            None => self.skip(bytes.trim_ascii().len()),
        }
        false
    }

    fn answer(&self, id: RequestId, answer: Answer, whole: impl Fn() -> Option<ServerJsonRpcMessage>) -> bool {
        let Some(errand) = self.waiting.lock().get(&id).map(|waiting| waiting.errand.clone()) else { return false };
        let message = match errand {
            Some(errand) => {
                errand.conclude(answer);
                Some(ServerJsonRpcMessage::response(ServerResult::CustomResult(CustomResult(Value::Null)), id.clone()))
            }
            None => whole(),
        };
        match message {
            Some(message) => {
                self.forget(&id);
                self.tell_session(message);
            }
            None => self.fail(
                &id,
                Fault(Reach::Refused, CallError::new(Code::UPSTREAM_ERROR, "the server's greeting cannot be read")),
            ),
        }
        true
    }

    fn progress(&self, params: &Tree) -> Option<()> {
        let number = |field| params.get(field).text().parse().ok().filter(|number: &f64| number.is_finite());
        let progress = (number("progress")? * 100.0 / number("total").filter(|total| *total > 0.0).unwrap_or(100.0))
            .clamp(0.0, 100.0);
        let message = params.get("message").as_str().map(|message| excerpt(message, QUICK_BYTES).into_owned());
        let all = self.waiting.lock();
        let waiting = all.values().find(|waiting| waiting.progress_token == *params.get("progressToken"))?;
        waiting.errand.as_ref()?.progress.send_replace(Some(Progress { progress, message }));
        Some(())
    }

    /// The line itself may hold a secret, so only its length is logged.
    fn skip(&self, bytes: usize) {
        if bytes > 0 && self.skipped.fetch_add(1, Ordering::Relaxed) < WARNINGS {
            tracing::warn!(server = self.server, bytes, "skipped a line of an MCP server that is not JSON-RPC");
        }
    }
}
