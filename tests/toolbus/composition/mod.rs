//! Tools that call tools: calls from code, durable replay, the code tools, presets, hooks, memory
//! and later starts.

mod calls;
mod code_tools;
mod durable;
mod hooks;
mod memory;
mod presets;
mod run_at;

use serde_json::{Value, json};
use toolbus_client::{CallError, Request, Response};

use crate::support::{Stack, StackBuilder, eventually, merge, python_stack_builder};

/// Runs the code that each call gives it, and returns that code's variable `result`.
const EVALUATE: &str = r#"
import datetime, os, random, time, uuid
from toolbus import ToolError
PROCESS = str(uuid.uuid4()) if "TOOLBUS_DURABLE" not in os.environ else None
def run(code, context, secret=None):
    def code_of(tool_id, parameters=None):
        try:
            context.call(tool_id, parameters)
        except ToolError as error:
            return error.code
    scope = {**globals(), **locals(), "call": context.call, "memory": context.memory}
    exec(code, scope)
    return scope.get("result")
"#;

/// Starts a stack that has the unrepeatable tools `write` and `refund`, which needs approval.
async fn start(configure: impl FnOnce(StackBuilder) -> StackBuilder) -> Stack {
    let stack = configure(python_stack_builder().await).start().await;
    stack.add_logging_tool("write", json!({})).await;
    let more = json!({"requires_approval": true});
    stack.add_logging_tool("refund", more).await;
    stack
}

/// Returns the manifest of a tool that evaluates code, and that may call any tool.
fn evaluator(tool_id: &str, more: Value) -> Value {
    let secret = json!({"x-sensitive": true});
    let usual = json!({
        "tool_id": tool_id,
        "description": "For a test.",
        "parameters_schema": {"type": "object", "properties": {"code": {}, "secret": secret}},
        "limits": {"timeout_seconds": 300},
        "permissions": {"tools": ["*"]},
        "run": {"kind": "python", "handler": "main.py:run", "files": {"main.py": EVALUATE}},
    });
    merge(usual, more)
}

fn run(tool_id: &str, code: &str) -> Request {
    Request::new(tool_id, json!({"code": code}))
}

async fn run_as(stack: &Stack, key: &str, tool_id: &str, code: &str) -> Response {
    let more = json!({"parameters": {"code": code}});
    stack.call_as(key, tool_id, more).await
}

async fn mint(stack: &Stack, key: &str, claims: Value) -> String {
    let (_, minted) = stack.http_request(key, "POST", "/v1/tokens", claims).await;
    minted["token"].as_str().unwrap().to_owned()
}

async fn wait_until_expired(stack: &Stack, token: &str) {
    let is_refused = async || stack.http_request(token, "GET", "/v1/tools", "").await.0 == 401;
    eventually("the token expires", is_refused).await;
}

/// Waits until one call waits for approval, and returns it.
async fn next_approval(stack: &Stack) -> Value {
    let mut found = Value::Null;
    eventually("a call waits for approval", async || {
        found = stack.admin_request("GET", "/v1/approvals", json!({})).await["items"][0].clone();
        !found.is_null()
    })
    .await;
    found
}

async fn approve_next(stack: &Stack) {
    let approval = next_approval(stack).await;
    stack.approve(id_of(&approval)).await;
}

fn id_of(call: &Value) -> &str {
    call["invocation_id"].as_str().unwrap()
}

/// Returns the id of the newest call of a tool.
async fn last_call_of(stack: &Stack, tool_id: &str) -> String {
    let query = "SELECT invocation_id FROM executions WHERE tool_id = $1 ORDER BY id DESC LIMIT 1";
    let query = sqlx::query_scalar(query).bind(tool_id);
    query.fetch_one(&mut stack.database().await).await.unwrap()
}

#[track_caller]
fn error_of(response: &Response) -> &CallError {
    response.error.as_ref().expect("the call has succeeded")
}

fn may_have_acted(response: &Response) -> bool {
    let error = error_of(response);
    error.details.contains_key("may_have_acted") && !error.retryable
}
