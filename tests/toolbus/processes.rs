//! Sandboxed programs, as a call meets them. The sandbox's own tests are with the runner.

use serde_json::{Value, json};
use toolbus_client::{Code, Request, Status};

use crate::support::{
    LOG_CALL, Stack, assert_success, code, code_or_status, count_processes_with, eventually,
    python_prefix, result,
};

#[tokio::test]
async fn a_tool_sees_nothing_of_the_worker_and_has_no_network() {
    let stack = Stack::builder()
        .set("TOOLBUS_RUNTIME_DIRS", python_prefix().await.display())
        .start()
        .await;
    let mock = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let marker = stack.dir.path().join("marker");
    std::fs::write(&marker, "").unwrap();
    let script = "import json, os, socket, sys
call = json.load(sys.stdin)
scratch = os.listdir(os.environ['TMPDIR'])
open(os.environ['TMPDIR'] + '/left', 'w').close()
print(json.dumps({'connects': socket.socket().connect_ex(('127.0.0.1', call['port'])) == 0, \
    'scratch': scratch,
    'sees': os.path.exists(call['marker']), 'writes': os.access('.', os.W_OK), 'own': \
        open('data/a.txt').read(),
    'env': [name for name in os.environ if name.endswith(('_KEY', '_URL'))]}))";
    let run = json!({
        "kind": "process",
        "command": ["python3", "main.py"],
        "files": {"main.py": script, "data/a.txt": "mine"},
    });
    stack
        .register(json!({"tool_id": "look", "description": "Looks around.", "run": run}))
        .await;
    for _ in 0..2 {
        let seen = result(
            &stack
                .call(
                    "look",
                    json!({"port": mock.local_addr().unwrap().port(), "marker": marker}),
                )
                .await,
        );
        assert_eq!(
            seen,
            json!({
                "connects": false,
                "scratch": [],
                "sees": false,
                "writes": false,
                "own": "mine",
                "env": [],
            })
        );
    }
}

#[tokio::test]
async fn a_mount_must_lie_beneath_the_allowed_paths_once_links_are_resolved() {
    let stack = Stack::start().await;
    let inside = stack.effects.path();
    let link = stack.effects.path().join("link");
    std::os::unix::fs::symlink(stack.dir.path(), &link).unwrap();
    for (path, mode, expected) in [
        (inside, "rw", Ok(Status::Success)),
        (inside, "ro", Err(Code::TOOL_FAILED)),
        (stack.dir.path(), "ro", Err(Code::FILESYSTEM_DENIED)),
        (&link, "ro", Err(Code::FILESYSTEM_DENIED)),
    ] {
        stack
            .add_shell_tool(
                "t",
                r#"touch "$DIR/made""#,
                json!({"permissions": {"filesystem": [{"path": path, "mode": mode}]}}),
            )
            .await;
        assert_eq!(
            code_or_status(&stack.call("t", json!({})).await),
            expected,
            "{}",
            path.display()
        );
    }
}

#[tokio::test]
async fn each_way_of_failing_has_its_code() {
    let stack = Stack::start().await;
    for (script, more, expected, expected_text) in [
        (
            "sleep 300",
            json!({"limits": {"timeout_seconds": 0.2}}),
            Code::TIMEOUT,
            "within 0.2 s",
        ),
        ("kill -SEGV $$", json!({}), Code::SIGNALLED, "signal 11"),
        ("echo hello", json!({}), Code::TOOL_FAILED, "not JSON"),
        (
            "head -c 204800 /dev/zero | tr '\\0' x >&2; echo end >&2; exit 2",
            json!({}),
            Code::TOOL_FAILED,
            "xxend",
        ),
        (
            "",
            json!({"run": {"kind": "process", "command": ["no-such-program"]}}),
            Code::TOOL_FAILED,
            "no-such-program",
        ),
    ] {
        stack.add_shell_tool("t", script, more).await;
        let error = stack.call("t", json!({})).await.error.unwrap();
        assert_eq!((error.code, error.retryable), (expected, false), "{error}");
        assert!(
            error.message.contains(expected_text) && error.message.len() < 10_000,
            "{error}"
        );
    }
}

#[tokio::test]
async fn without_the_isolation_that_the_operator_demands_nothing_runs() {
    let stack = Stack::builder()
        .set("TOOLBUS_MIN_ISOLATION", "gvisor")
        .set("TOOLBUS_RUNSC", "/absent")
        .start()
        .await;
    stack.add_logging_tool("t", json!({})).await;
    let error = stack.call("t", json!({})).await.error.unwrap();
    assert_eq!(error.code, Code::NO_SANDBOX);
    assert!(error.details["remedy"].is_string());
    assert_eq!(stack.effects().len(), 0);
    assert_success(&stack.call("echo", json!({})).await);
}

#[tokio::test]
async fn large_input_goes_on_stdin_whether_or_not_the_tool_reads_it() {
    let stack = Stack::start().await;
    stack.add_shell_tool("copy", "cat", json!({})).await;
    stack.add_shell_tool("deaf", "echo 1", json!({})).await;
    let large = json!({"text": "x".repeat(200 * 1024)});
    assert_eq!(result(&stack.call("copy", large.clone()).await), large);
    assert_eq!(result(&stack.call("deaf", large).await), 1);
    let (status, body) = stack
        .http_request(
            &stack.key,
            "POST",
            "/v1/tools",
            stack.shell_manifest("long", &"x".repeat(200 * 1024), json!({})),
        )
        .await;
    assert_eq!(status, 422);
    assert_eq!(body["error"]["details"]["field"], json!("run.command"));
    assert_eq!(body["error"]["retryable"], json!(false));
}

#[tokio::test]
async fn a_cancel_ends_the_whole_tree_even_where_it_ignores_sigterm() {
    let stack = Stack::start().await;
    let child = format!("86400.{}", fastrand::u32(..));
    stack
        .add_shell_tool(
            "wrapper",
            &format!("(trap '' TERM; setsid sleep {child} & {LOG_CALL} wait) & wait"),
            json!({}),
        )
        .await;
    let id = stack.submit(Request::new("wrapper", json!({}))).await;
    eventually("the child runs", async || {
        count_processes_with(&format!("sleep\0{child}")) == 1
    })
    .await;
    stack.http.cancel(&id).await.unwrap();
    assert_eq!(code(&stack.wait_for_outcome(&id).await), Code::CANCELLED);
    assert_eq!(count_processes_with(&child), 0);
}

/// The runtime retires a thread after ten idle seconds, and a parent-death signal armed from one
/// would then fire.
#[tokio::test]
async fn a_tool_outlives_idle_threads_and_dies_with_its_worker() {
    let stack = Stack::builder()
        .set("TOOLBUS_LEASE_SECONDS", 600)
        .start()
        .await;
    stack
        .add_shell_tool("slow", "sleep 12; echo 1", json!({}))
        .await;
    assert_eq!(result(&stack.call("slow", json!({})).await), 1);
    stack.add_gated_tool("gated", json!({})).await;
    stack.submit(Request::new("gated", json!({}))).await;
    stack.wait_for_effects(1).await;
    stack.workers[0].kill().await;
    stack.wait_until_no_tool_runs().await;
}

#[tokio::test]
async fn the_examples_work_and_csv_parser_reads_what_spreadsheets_write() {
    let stack = Stack::builder()
        .set("TOOLBUS_RUNTIME_DIRS", python_prefix().await.display())
        .start()
        .await;
    stack
        .command_json(&[
            "tool",
            "add",
            concat!(env!("CARGO_MANIFEST_DIR"), "/tools/examples"),
        ])
        .await;
    let cases: Vec<Value> = serde_json::from_str(include_str!("../data/csv_parser.json")).unwrap();
    for case in cases {
        let response = stack.call("csv_parser", case["parameters"].clone()).await;
        match case["error_contains"].as_str() {
            Some(text) => assert!(
                response
                    .error
                    .as_ref()
                    .is_some_and(|error| error.message.contains(text)),
                "{}: {response:?}",
                case["name"]
            ),
            None => {
                for field in ["rows", "above_header", "footer", "notes"]
                    .into_iter()
                    .filter(|field| case.get(field).is_some())
                {
                    assert_eq!(result(&response)[field], case[field], "{}", case["name"]);
                }
            }
        }
    }
    assert_eq!(
        result(&stack.call("text_stats", json!({"text": "a b"})).await)["words"],
        2
    );
    assert!(
        stack
            .call("text_stats", json!({"text": "a b"}))
            .await
            .cached
    );
    assert_eq!(
        result(&stack.call("sleep", json!({"seconds": "0.1"})).await)["slept_seconds"],
        0.1
    );
    assert_eq!(
        code(&stack.call("fail", json!({})).await),
        Code::TOOL_FAILED
    );
}
