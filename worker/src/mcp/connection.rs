//! One live session with an MCP server: its handshake, its requests and its list of tools.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rmcp::RoleClient;
use rmcp::model::{
    ClientCapabilities, ClientRequest, CustomRequest, Implementation, InitializeRequestParams, ProtocolVersion,
};
use rmcp::service::{
    ClientLifecycleMode, PeerRequestOptions, RequestHandle, RunningService, serve_client_with_lifecycle,
};
use serde_json::{Value, json};
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, Semaphore, oneshot};
use tokio::time::timeout;
use toolbus_core::mcp::{Listed, Listing};
use toolbus_core::redaction::masking::{self, Secrets};
use toolbus_schemas::json::{Tree, TreeError};
use toolbus_schemas::limits::{MIB, RESULT_BYTES};
use toolbus_schemas::manifest::Isolation;
use toolbus_schemas::size::Size;
use toolbus_schemas::{CallError, Code, Json, excerpt};
use uuid::Uuid;

use super::http::Remote;
use super::pending_requests::{Board, Closure, Errand, Fault, QUICK_BYTES, Reach};
use super::stdio::Process;
use super::transport::{Way, Wire};
use crate::sandbox::{Lent, Resident};

const START_DEADLINE: Duration = Duration::from_secs(60);
const CANCEL_DEADLINE: Duration = Duration::from_secs(10);
const MOST_PAGES: usize = 200;
const MOST_TOOLS: usize = 2000;
/// A listing must fit in an inline result.
const LISTING_BYTES: usize = RESULT_BYTES - MIB / 16;
/// How long a listing is trusted, since not every server says when its tools change.
const LISTING_LIFETIME: Duration = Duration::from_secs(5);

pub(crate) enum Opening {
    Stdio((Resident, pipe::Sender, pipe::Receiver)),
    Http(Arc<Remote>),
}

/// A connection to an MCP server. Dropping it ends the server's process or its session.
pub(crate) struct Connection {
    pub id: Uuid,
    /// The credentials that the connection was opened with. They are masked in whatever the server says later.
    pub first_lent: Vec<Lent>,
    /// Limits how many calls use the connection at once.
    pub turns: Semaphore,
    /// Whether the database records this connection as its session's.
    pub is_bound: AtomicBool,
    opened: Instant,
    session: RunningService<RoleClient, InitializeRequestParams>,
    way: Way,
    board: Arc<Board>,
    known: Mutex<Option<Arc<Known>>>,
}

/// The tools that the server last listed, by name.
pub(crate) struct Known {
    pub at: Instant,
    pub is_complete: bool,
    pub tools: HashMap<String, (Json, Option<Listed>)>,
}

impl Connection {
    /// Connects and shakes hands. A failure means that no tool has been called.
    pub(crate) async fn open(
        name: String,
        opening: Opening,
        may_ask: bool,
        lent: Vec<Lent>,
        turns: usize,
        is_shared: bool,
    ) -> Result<Arc<Self>, CallError> {
        let board = Board::new(&name);
        let way = match opening {
            Opening::Stdio(parts) => Way::Stdio(Process::attach(parts, Arc::clone(&board))),
            Opening::Http(remote) => {
                remote.lend(&lent);
                Way::Http(remote)
            }
        };
        let greeted = timeout(START_DEADLINE, greet(&way, &board, may_ask)).await;
        let result = if matches!(greeted, Ok(Ok(_))) { "started" } else { "failed" };
        metrics::counter!("toolbus_mcp_connections_total", "result" => result).increment(1);
        let Ok(greeted) = greeted else {
            let mut message =
                format!("the server did not answer the MCP handshake within {} s", START_DEADLINE.as_secs());
            if let Way::Stdio(process) = &way {
                message = format!("{message}. {}", process.resident.autopsy().await.1);
            }
            return Err(CallError::new(Code::CONNECTION_FAILED, message));
        };
        let session = greeted?;
        if let Way::Stdio(process) = &way {
            process.is_shared.store(is_shared, Ordering::Relaxed);
        }
        let (id, turns, known) = (Uuid::new_v4(), Semaphore::new(turns), Mutex::default());
        Ok(Self {
            id,
            first_lent: lent,
            turns,
            is_bound: false.into(),
            opened: Instant::now(),
            session,
            way,
            board,
            known,
        }
        .into())
    }

    /// Sets the credentials that the connection uses from now on.
    pub(crate) fn lend(&self, lent: &[Lent]) {
        match &self.way {
            Way::Stdio(process) => process.resident.lend(lent),
            Way::Http(remote) => remote.lend(lent),
        }
    }

    /// Returns how often the proxy has scrubbed a credential from a response to the server's process.
    pub(crate) fn overwrites(&self) -> u64 {
        if let Way::Stdio(process) = &self.way { process.resident.overwrites() } else { 0 }
    }

    pub(crate) fn isolation(&self) -> Option<Isolation> {
        if let Way::Stdio(process) = &self.way { Some(process.resident.isolation) } else { None }
    }

    pub(super) fn is_unused_and_new(&self) -> bool {
        self.opened.elapsed() < LISTING_LIFETIME && self.known.try_lock().is_ok_and(|known| known.is_none())
    }

    pub(super) fn closure(&self) -> Option<Closure> {
        self.board.closure.lock().clone()
    }

    /// Stops the connection from being given new calls. It ends when its current calls have.
    pub(crate) fn retire(&self) {
        self.board.retire();
    }

    pub(crate) fn kill(&self) {
        if let Way::Stdio(process) = &self.way {
            process.resident.kill();
        }
    }

    /// Sends a request. Returns the result, and whether it had to be repaired. Dropping the future cancels the request.
    pub(crate) async fn ask(&self, method: &str, params: Value, errand: Arc<Errand>) -> Result<(Tree, bool), Fault> {
        let (mut request, (sender, answer)) = (CustomRequest::new(method, Some(params)), oneshot::channel());
        *errand.answer.lock() = Some(sender);
        request.extensions.insert(Arc::clone(&errand));
        let mut asking = Asking { board: &self.board, errand, unanswered: None };
        let sent = self
            .session
            .send_request_with_option(ClientRequest::CustomRequest(request), PeerRequestOptions::no_options());
        let over = |reach| {
            self.retire();
            Fault(reach, CallError::new(Code::CONNECTION_FAILED, "the session with the server has ended"))
        };
        asking.unanswered = Some(sent.await.map_err(|_| over(Reach::Stale))?);
        let answer = answer.await.map_err(|_| over(Reach::Broken))?;
        asking.unanswered = None;
        let (result, was_repaired) = answer?;
        Size::of(result.as_str()).check("the server's result").map_err(|error| Fault(Reach::Refused, error))?;
        let read = || match result.tree() {
            Err(error) if error != TreeError::TooDeep => {
                Ok((result.lenient_tree()?, was_repaired || error == TreeError::LoneSurrogate))
            }
            tree => tree.map(|tree| (tree, was_repaired)),
        };
        let read = if result.as_str().len() > QUICK_BYTES { tokio::task::block_in_place(read) } else { read() };
        read.map_err(|error| {
            Fault(Reach::Refused, CallError::new(Code::TOO_LARGE, format!("the server's result {error}")))
        })
    }

    /// Lists the server's tools. Only a failure on the first page is an error: a later one gives an incomplete listing.
    pub(crate) async fn list(&self) -> Result<Listing, Fault> {
        let secrets: Secrets = self.first_lent.iter().flat_map(|each| each.credential.spellings()).collect();
        let (mut listing, mut params) = (Listing::default(), json!({}));
        let (mut names, mut cursors, mut bytes) = (HashSet::new(), HashSet::new(), 0);
        for number in 0..MOST_PAGES {
            let page = match self.ask("tools/list", params, Arc::default()).await {
                Ok((page, _)) if matches!(page.get("tools"), Tree::Array(_)) => page,
                Ok(_) if number == 0 => {
                    return Err(Fault(
                        Reach::Refused,
                        CallError::new(Code::UPSTREAM_ERROR, "the server's list has no `tools`"),
                    ));
                }
                Err(fault) if number == 0 => return Err(fault),
                Ok(_) | Err(_) => break,
            };
            for tool in page.get("tools").items().iter().filter(|tool| names.insert(tool.get("name").text())) {
                let mut tool = tool.to_json();
                if !secrets.is_empty() {
                    masking::json(&mut tool, &|text| secrets.hide(text));
                }
                bytes += tool.as_str().len();
                if bytes > LISTING_BYTES || listing.tools.len() == MOST_TOOLS {
                    return Ok(listing);
                }
                listing.tools.push(tool);
            }
            match page.get("nextCursor") {
                Tree::String(cursor) if cursor.len() <= QUICK_BYTES && cursors.insert(cursor.clone()) => {
                    params = json!({"cursor": cursor})
                }
                other => return Ok(Listing { is_complete: *other == Tree::Null, ..listing }),
            }
        }
        Ok(listing)
    }

    /// Returns the cached listing, and fetches a new one if it is stale or older than `since`.
    pub(crate) async fn known(&self, since: Option<Instant>) -> Result<Arc<Known>, Fault> {
        let mut kept = self.known.lock().await;
        let has_changed = self.board.has_new_tools.swap(false, Ordering::Relaxed);
        kept.take_if(|known| {
            has_changed || known.at.elapsed() > LISTING_LIFETIME || since.is_some_and(|since| known.at < since)
        });
        if let Some(known) = &*kept {
            return Ok(Arc::clone(known));
        }
        let at = Instant::now();
        let Listing { tools, is_complete } = self.list().await?;
        let tools = tools
            .into_iter()
            .filter_map(|tool| Some((Listed::name_of(&tool)?, (tool.clone(), Listed::read(&tool).ok()))));
        Ok(Arc::clone(kept.insert(Known { at, is_complete, tools: tools.collect() }.into())))
    }
}

/// Cancels a request that is dropped before its answer arrives.
struct Asking<'a> {
    board: &'a Board,
    errand: Arc<Errand>,
    unanswered: Option<RequestHandle<RoleClient>>,
}

impl Drop for Asking<'_> {
    fn drop(&mut self) {
        self.errand.was_sent();
        self.errand.over.cancel();
        if let Some(handle) = self.unanswered.take() {
            self.board.forget(&handle.id);
            tokio::spawn(timeout(CANCEL_DEADLINE, handle.cancel(Some("the call was cancelled or timed out".into()))));
        }
    }
}

/// Tries both handshakes: `initialize`, and the newer discovery. A local program gets `initialize` first, since some old servers crash on a request that they do not know, unless it needs the newer protocol to ask for input.
async fn greet(
    way: &Way,
    board: &Arc<Board>,
    may_ask: bool,
) -> Result<RunningService<RoleClient, InitializeRequestParams>, CallError> {
    let mut us = InitializeRequestParams::new(
        ClientCapabilities::default(),
        Implementation::new("toolbus", env!("CARGO_PKG_VERSION")),
    );
    us.protocol_version = ProtocolVersion::V_2025_11_25;
    let mut eras = [
        ClientLifecycleMode::Initialize,
        ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::V_2026_07_28] },
    ];
    if may_ask || matches!(way, Way::Http(_)) {
        eras.reverse();
    }
    let mut problems = Vec::new();
    for era in eras {
        let wire = Wire { way: way.clone(), board: Arc::clone(board), inbox: board.inbox() };
        let refusal = match serve_client_with_lifecycle(us.clone(), wire, era).await {
            Ok(session) => return Ok(session),
            Err(refusal) => refusal,
        };
        let has_ended = board.closure.lock().is_some();
        match board.handshake_fault.lock().take() {
            Some(Fault(reach, error)) if has_ended || reach == Reach::Unheard => return Err(error),
            Some(Fault(_, error)) => problems.push(error.message),
            None => problems.push(excerpt(&refusal.to_string(), 500).into_owned()),
        }
    }
    problems.dedup();
    Err(CallError::new(Code::UPSTREAM_ERROR, format!("the MCP handshake failed: {}", problems.join("; "))))
}
