//! Calls a tool that its server runs only as a task, and waits for the task's result.
//!
//! Under revision 2025-11-25 the listing says so, and one request waits for the result. Since
//! 2026-07-28 the server refuses a call that does not declare the extension, and is then polled.

use std::collections::HashSet;
use std::mem::replace;
use std::sync::Arc;
use std::time::Duration;

use rmcp::model::TASKS_EXTENSION_ID;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use toolbus_schemas::artifact::Progress;
use toolbus_schemas::json::Tree;
use toolbus_schemas::manifest::McpTool;
use toolbus_schemas::{CallError, Code, Json};

use super::McpCall;
use crate::attempt::masking::OutputMasker;
use crate::mcp::{Connection, FailureKind, RequestFailure, RequestState};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(5);
const MAX_READ_RETRIES: usize = 5;
const READ_RETRY_DELAY: Duration = Duration::from_secs(1);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);
/// A task is kept for this much longer than its call may take.
const TTL_MARGIN_SECONDS: f64 = 60.0;

/// A result, and whether it had to be repaired.
type Answered = Result<(Tree, bool), RequestFailure>;

/// A task on a server. Dropping it before it has ended cancels it.
struct Task {
    connection: Arc<Connection>,
    id: String,
    capabilities: Option<Tree>,
    has_ended: bool,
}

impl McpCall<'_> {
    /// Calls the tool, as a task if it must be one. `entry` is its entry in the server's listing.
    pub(super) async fn call_tool(
        &self,
        connection: &Arc<Connection>,
        (tool, entry): (&McpTool, &Json),
        request: Arc<RequestState>,
        masker: &OutputMasker<'_>,
    ) -> Answered {
        let entry: Value = entry.parse().unwrap_or_default();
        if entry["execution"]["taskSupport"] == "required" {
            return self.call_as_task_of_2025(connection, tool, request).await;
        }
        let call = |request| self.call_with_input_rounds(connection, tool, request, masker);
        match call(Arc::clone(&request)).await {
            Err(RequestFailure(FailureKind::Rejected, error)) if asks_for_tasks(&error) => {}
            answered => return answered,
        }
        let mut capabilities = request.capabilities.clone().unwrap_or(Tree::object([]));
        capabilities.set("extensions", Tree::from(&json!({TASKS_EXTENSION_ID: {}})));
        let declared = RequestState::new(
            request.raw_params.clone(),
            Some(capabilities.clone()),
            request.schema.clone(),
            request.progress.clone(),
        );
        let (created, was_repaired) = call(declared).await?;
        match Task::of(connection, &created, Some(capabilities)) {
            Some(task) => self.poll(task, &request, masker).await,
            None => Ok((created, was_repaired)),
        }
    }

    async fn call_as_task_of_2025(
        &self,
        connection: &Arc<Connection>,
        tool: &McpTool,
        request: Arc<RequestState>,
    ) -> Answered {
        let ttl_ms = (self.input.limits.timeout_seconds + TTL_MARGIN_SECONDS) as u64 * 1000;
        let params = json!({"name": tool.tool, "task": {"ttl": ttl_ms}});
        let (created, was_repaired) = connection.request("tools/call", params, request).await?;
        let Some(mut task) = Task::of(connection, created.get("task"), None) else {
            return Ok((created, was_repaired));
        };
        let answered = task.read("tasks/result").await?;
        task.has_ended = true;
        Ok(answered)
    }

    async fn poll(
        &self,
        mut task: Task,
        call: &RequestState,
        masker: &OutputMasker<'_>,
    ) -> Answered {
        let mut asked = HashSet::new();
        let mut answered = HashSet::new();
        loop {
            let (state, was_repaired) = task.read("tasks/get").await?;
            match state.get("status").as_str().unwrap_or_default() {
                "working" => {
                    let message = state.get("statusMessage").as_str().map(str::to_owned);
                    let report = message.is_some().then_some(Progress {
                        progress: 0.0,
                        message,
                    });
                    (call.progress)
                        .send_if_modified(|last| replace(last, report.clone()) != report);
                }
                "input_required" => {
                    let questions = state.get("inputRequests").fields();
                    let new = questions.filter(|(key, _)| answered.insert((*key).clone()));
                    let new = Tree::object(new.map(|(key, value)| (key.as_str(), value.clone())));
                    if new.fields().next().is_some() {
                        let answers = self.relay_questions(&new, &mut asked, masker).await?;
                        let params = vec![("inputResponses", answers)];
                        task.request("tasks/update", params).await?;
                    }
                }
                status => {
                    task.has_ended = true;
                    return match state.get("result") {
                        result @ Tree::Object(_) => Ok((result.clone(), was_repaired)),
                        _ => Err(ended_without_result(status, &state)),
                    };
                }
            }
            let interval = state.get("pollIntervalMs").text().parse();
            let interval = interval.map_or(MIN_POLL_INTERVAL, Duration::from_millis);
            sleep(interval.clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
        }
    }
}

impl Task {
    /// Returns `None` if `created` describes no task.
    fn of(
        connection: &Arc<Connection>,
        created: &Tree,
        capabilities: Option<Tree>,
    ) -> Option<Self> {
        Some(Self {
            connection: Arc::clone(connection),
            id: created.get("taskId").as_str()?.to_owned(),
            capabilities,
            has_ended: false,
        })
    }

    /// Sends a request that changes nothing. It is sent again if it fails on its way to or from a
    /// remote server, since giving up would cancel work that may be half done.
    async fn read(&self, method: &'static str) -> Answered {
        for _ in 0..MAX_READ_RETRIES {
            match self.request(method, Vec::new()).await {
                Err(RequestFailure(_, error))
                    if self.connection.process().is_none()
                        && !error.details.contains_key("rpc_code") =>
                {
                    sleep(error.retry_after().unwrap_or(READ_RETRY_DELAY)).await;
                }
                answered => return answered,
            }
        }
        self.request(method, Vec::new()).await
    }

    /// The task may have acted, whatever becomes of a request about it.
    fn request(
        &self,
        method: &'static str,
        params: Vec<(&'static str, Tree)>,
    ) -> impl Future<Output = Answered> + use<> {
        let connection = Arc::clone(&self.connection);
        let state = RequestState::new(params, self.capabilities.clone(), None, Default::default());
        let params = json!({"taskId": self.id});
        async move {
            let answered = connection.request(method, params, state).await;
            answered.map_err(|failure| RequestFailure(FailureKind::OutcomeUnknown, failure.1))
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if !self.has_ended {
            let cancel = self.request("tasks/cancel", Vec::new());
            tokio::spawn(timeout(CANCEL_TIMEOUT, cancel));
        }
    }
}

fn asks_for_tasks(error: &CallError) -> bool {
    let needed = error.details.get("required_capabilities");
    needed.is_some_and(|needed| needed["extensions"].get(TASKS_EXTENSION_ID).is_some())
}

fn ended_without_result(status: &str, state: &Tree) -> RequestFailure {
    let reasons = [
        state.get("error").get("message"),
        state.get("statusMessage"),
    ];
    let reason = reasons.into_iter().find_map(Tree::as_str);
    let message = format!(
        "the server's task ended as {status:?}: {}",
        reason.unwrap_or("it gave no reason")
    );
    RequestFailure(
        FailureKind::OutcomeUnknown,
        CallError::new(Code::UPSTREAM_ERROR, message),
    )
}
