//! Tools that are written as ordinary functions, in Python and in TypeScript.

mod examples;
mod fastmcp;
mod node;
mod projects;
mod python_values;
mod watch;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use toolbus_client::{Code, Response};

use crate::support::{CHECKOUT, Stack, code};

/// Writes files beneath the folder in which the stack's commands run.
fn write_files(stack: &Stack, folder: &str, files: &[(&str, &str)]) -> PathBuf {
    let folder = stack.dir.path().join(folder);
    for (name, text) in files {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    folder
}

/// Registers the tools at `path`, and returns their names.
async fn add(stack: &Stack, path: impl AsRef<Path>) -> Vec<String> {
    let path = path.as_ref().to_str().unwrap();
    let report = stack.command_json(&["tool", "add", path]).await;
    let name = |item: &Value| item["tool_id"].as_str().unwrap().to_owned();
    let mut names = Vec::from_iter(report["items"].as_array().unwrap().iter().map(name));
    names.sort();
    names
}

/// Asserts that `tool add` fails and registers nothing, and returns what it printed.
async fn refusal_of(stack: &Stack, path: &str) -> String {
    let before = count(stack, "tools").await;
    let output = stack.command(&["tool", "add", path]).await;
    let printed = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success(), "{printed}");
    assert_eq!(count(stack, "tools").await, before, "{printed}");
    printed
}

/// Counts the rows of a table, which may be followed by a condition.
async fn count(stack: &Stack, rows: &str) -> i64 {
    let query = sqlx::AssertSqlSafe(format!("SELECT count(*) FROM {rows}"));
    let mut database = stack.database().await;
    sqlx::query_scalar(query)
        .fetch_one(&mut database)
        .await
        .unwrap()
}

/// Asserts that the call failed with `expected`, and returns the message.
#[track_caller]
fn message_of(response: &Response, expected: Code) -> &str {
    assert_eq!(code(response), expected, "{response:?}");
    &response.error.as_ref().unwrap().message
}

async fn log_of(stack: &Stack, response: &Response) -> String {
    let id = response.invocation_id.as_ref().unwrap();
    let execution = stack.http.execution(id).await.unwrap();
    execution.history.log.unwrap_or_default()
}

fn start_of(response: &Response) -> &str {
    response
        .execution_metadata
        .start
        .as_deref()
        .unwrap_or_default()
}

async fn artifact_content(stack: &Stack, reference: &Value) -> Vec<u8> {
    let id = reference["$artifact"].as_str().unwrap();
    stack.command(&["artifact", "get", id]).await.stdout
}

/// Calls a tool with parameters that keep every digit of their numbers.
async fn call_with_text(stack: &Stack, tool_id: &str, parameters: &str) -> Response {
    let request = format!(r#"{{"tool_id": "{tool_id}", "parameters": {parameters}}}"#);
    stack
        .send(toolbus_client::Request::read(request.as_bytes()).unwrap())
        .await
}
