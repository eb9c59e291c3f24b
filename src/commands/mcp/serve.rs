//! `toolbus mcp serve`: passes each line of stdin to `/mcp`, and each message of the answer to
//! stdout.

use std::collections::HashMap;
use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::task::JoinSet;
use toolbus_client::{Error, Http};
use toolbus_core::mcp::mirrored_headers;
use toolbus_schemas::Json;
use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::MAX_REQUEST_BYTES;
use toolbus_schemas::mcp::{INVOCATION_KEY, SESSION_HEADER, VERSION_HEADER, VERSION_KEY};
use toolbus_schemas::sse::SseDecoder;
use uuid::Uuid;

const MAX_CONCURRENT_MESSAGES: usize = 256;
/// How long to keep retrying while no coordinator can be reached.
const COORDINATOR_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_DELAY: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// The agent that calls, where the key names none
    #[arg(long)]
    agent: Option<String>,
    #[arg(long)]
    user: Option<String>,
    #[arg(long)]
    project: Option<String>,
    /// [default: a new one for each start]
    #[arg(long)]
    session: Option<String>,
    /// List only `search_tools` and `call_tool`, however many tools there are
    #[arg(long)]
    search: bool,
}

struct StdioBridge {
    http: Http,
    query: Vec<(&'static str, String)>,
    /// The session id and protocol version that `initialize` negotiated, for the clients that send
    /// it.
    session_headers: Mutex<HashMap<String, String>>,
    /// Each tool's input schema, which says which arguments must be mirrored in HTTP headers.
    schemas: Mutex<HashMap<String, Value>>,
    /// The invocation id of each call in flight, by its JSON-RPC request id.
    calls: Mutex<HashMap<String, String>>,
}

pub(super) async fn run(args: Args, http: Http) -> anyhow::Result<ExitCode> {
    let session = args.session.or_else(|| Some(Uuid::new_v4().to_string()));
    let query = [
        ("agent_did", args.agent),
        ("user_id", args.user),
        ("project_id", args.project),
        ("session_id", session),
    ];
    let query = query
        .into_iter()
        .chain([("tools", args.search.then(|| "search".to_owned()))])
        .filter_map(|(name, value)| Some((name, value?)))
        .collect();
    let bridge = Arc::new(StdioBridge {
        http,
        query,
        session_headers: Mutex::default(),
        schemas: Mutex::default(),
        calls: Mutex::default(),
    });
    let mut stdin = BufReader::new(tokio::io::stdin());
    let mut line = Vec::new();
    let mut tasks = JoinSet::new();
    let mut is_too_long = false;
    while (&mut stdin)
        .take(MAX_REQUEST_BYTES as u64)
        .read_until(b'\n', &mut line)
        .await?
        > 0
    {
        let is_cut = line.len() == MAX_REQUEST_BYTES && !line.ends_with(b"\n");
        let message = serde_json::from_slice(&line)
            .ok()
            .and_then(|json: Json| json.lenient_tree().ok());
        match message.filter(|message| matches!(message, Tree::Object(_))) {
            _ if is_too_long => {}
            _ if is_cut => write_error(&Tree::Null, -32600, "E3404: the message is too large"),
            // Finish the handshake before reading on, since later messages need its session
            // headers.
            Some(message) if message.get("method").as_str() == Some("initialize") => {
                bridge.forward(message).await
            }
            Some(message) => {
                let bridge = Arc::clone(&bridge);
                tasks.spawn(async move { bridge.forward(message).await });
            }
            None if line.trim_ascii().is_empty() => {}
            None => write_error(&Tree::Null, -32700, "the line is not a JSON object"),
        }
        is_too_long = is_cut;
        line = Vec::new();
        while tasks.try_join_next().is_some()
            || tasks.len() >= MAX_CONCURRENT_MESSAGES && tasks.join_next().await.is_some()
        {}
    }
    // Wait for the responses, for a user who pipes requests in. The calls themselves continue even
    // if this process exits.
    let _ = tokio::time::timeout(COORDINATOR_TIMEOUT, tasks.join_all()).await;
    Ok(ExitCode::SUCCESS)
}

impl StdioBridge {
    /// Forwards one message to the coordinator, with retries. A call gets its invocation id here,
    /// so resending it after a coordinator restarts cannot run it twice.
    async fn forward(&self, mut message: Tree) {
        let id = message.get("id").clone();
        let method = message.get("method").text();
        if method == "notifications/cancelled" {
            let invocation_id = self
                .calls
                .lock()
                .remove(message.get("params").get("requestId").to_json().as_str());
            if let Some(invocation_id) = invocation_id {
                let _ = self.http.cancel_as(&invocation_id, &self.query).await;
            }
            return;
        }
        let key = id.to_json().as_str().to_owned();
        let is_call = method == "tools/call";
        if let Some(params) = message.at_mut("/params").filter(|_| is_call) {
            let mut meta = params.get("_meta").clone();
            // A request with a `requestState` answers an earlier call's questions, and must keep
            // that call's invocation id.
            let resumed = params
                .get("requestState")
                .as_str()
                .and_then(|state| Some(state.split_once(':')?.1));
            let invocation_id = resumed
                .or(meta.get(INVOCATION_KEY).as_str())
                .map_or_else(|| Uuid::now_v7().to_string(), str::to_owned);
            meta.set(INVOCATION_KEY, invocation_id.as_str().into());
            params.set("_meta", meta);
            self.calls.lock().insert(key.clone(), invocation_id);
        }
        let is_still_awaited = || {
            !is_call || self.calls.lock().contains_key(&key) || message.get("params") == &Tree::Null
        };
        let mut unreachable_since = None;
        while let Err((problem, was_reached)) = self.post_once(&message, &is_still_awaited).await {
            unreachable_since = unreachable_since
                .filter(|_| !was_reached)
                .or(Some(Instant::now()));
            if id == Tree::Null || !is_still_awaited() {
                break;
            } else if unreachable_since.is_some_and(|since| since.elapsed() > COORDINATOR_TIMEOUT) {
                write_error(
                    &id,
                    -32603,
                    &format!(
                        "E3901: no coordinator answers ({problem}): start `toolbus dev`, or set \
                         TOOLBUS_URL"
                    ),
                );
                break;
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
        self.calls.lock().remove(&key);
    }

    /// Posts the message once, and relays the reply. An error means that a retry may succeed, and
    /// says whether a coordinator had accepted the message.
    async fn post_once(
        &self,
        message: &Tree,
        is_still_awaited: &impl Fn() -> bool,
    ) -> Result<(), (String, bool)> {
        let id = message.get("id");
        let method = message.get("method").text();
        let params = message.get("params");
        let mut headers: Vec<_> = self
            .session_headers
            .lock()
            .clone()
            .into_iter()
            .filter(|_| method != "initialize")
            .collect();
        if let Some(version) = params.get("_meta").get(VERSION_KEY).as_str() {
            headers = mirrored_headers(
                &method,
                params,
                self.schemas.lock().get(&params.get("name").text()),
            );
            headers.push((VERSION_HEADER.to_owned(), version.to_owned()));
        }
        let sent = self
            .http
            .post_mcp(&self.query, &headers, message.to_json().as_str().to_owned())
            .await;
        let mut response = sent.map_err(|error: Error| (error.to_string(), false))?;
        let header = |name| {
            response
                .headers()
                .get(name)
                .and_then(|value| value.to_str().ok())
                .map(str::to_owned)
        };
        self.session_headers
            .lock()
            .extend(header(SESSION_HEADER).map(|session| (SESSION_HEADER.to_owned(), session)));
        let status = response.status();
        let is_stream =
            header("content-type").is_some_and(|kind| kind.starts_with("text/event-stream"));
        let mut events = SseDecoder::default();
        let mut body = Vec::new();
        let mut is_answered = false;
        while let Some(chunk) = response
            .chunk()
            .await
            .map_err(|error| (error.without_url().to_string(), true))?
        {
            if is_stream {
                is_answered |= events
                    .feed_data(&chunk)
                    .iter()
                    .filter(|event| is_still_awaited() && self.relay_to_client(event))
                    .count()
                    > 0;
            } else {
                body.extend(chunk);
            }
        }
        if is_answered || *id == Tree::Null || !is_still_awaited() || self.relay_to_client(&body) {
            return Ok(());
        }
        let refusal: Value = serde_json::from_slice(&body).unwrap_or_default();
        let problem = refusal["error"]["code"]
            .as_str()
            .zip(refusal["error"]["message"].as_str());
        let problem = problem.map_or_else(
            || format!("the coordinator answered {status}"),
            |(code, message)| format!("{code}: {message}"),
        );
        if !status.is_client_error() {
            return Err((problem, status.is_success()));
        }
        write_error(id, -32600, &problem);
        Ok(())
    }

    /// Writes one of the coordinator's messages to stdout, and returns whether it was a response.
    /// An error that asks for the call to be resent is not written, and does not count as a
    /// response.
    fn relay_to_client(&self, bytes: &[u8]) -> bool {
        let message = serde_json::from_slice(bytes)
            .ok()
            .and_then(|json: Json| json.lenient_tree().ok());
        let Some(message) = message.filter(|message| message.get("jsonrpc").as_str().is_some())
        else {
            return false;
        };
        if message.get("error").get("data").get(INVOCATION_KEY) != &Tree::Null {
            return false;
        }
        let result = message.get("result");
        self.session_headers.lock().extend(
            result
                .get("protocolVersion")
                .as_str()
                .map(|version| (VERSION_HEADER.to_owned(), version.to_owned())),
        );
        let schemas = result
            .get("tools")
            .items()
            .iter()
            .map(|tool| (tool.get("name").text(), json!(tool.get("inputSchema"))));
        self.schemas.lock().extend(schemas);
        write_message(&message);
        message.get("method") == &Tree::Null
    }
}

fn write_error(id: &Tree, code: i32, message: &str) {
    let error = Tree::from(&json!({"code": code, "message": message}));
    write_message(&Tree::object([
        ("jsonrpc", "2.0".into()),
        ("id", id.clone()),
        ("error", error),
    ]));
}

/// Writes a message to stdout. Errors are ignored, since a client that has exited also closes
/// stdin, which ends the main loop.
fn write_message(message: &Tree) {
    let _ = writeln!(std::io::stdout().lock(), "{}", message.to_json().as_str());
}
