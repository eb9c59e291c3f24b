//! A sandboxed server over stdio: its noise, its failures, and what they do to calls.

use rustix::process::Signal;
use serde_json::{Value, json};
use toolbus_client::{Code, Request, Response};

use crate::support::{Stack, code, eventually, result, tool_listing};

#[track_caller]
pub(super) fn structured_content(response: &Response) -> Value {
    result(response)["structuredContent"].clone()
}

#[tokio::test]
async fn noise_floods_long_lines_and_the_servers_own_requests_fail_no_call() {
    let stack = Stack::start().await;
    stack.add_simple_server(json!({})).await;
    let noise = json!(["latin1", "booting\n\n{\"level\":\"info\"}\n".repeat(50)]);
    let first = stack
        .call_scripted_tool(json!([
            noise,
            ["stderr", 1 << 20],
            ["long", 2 << 20],
            ["ask", "ping"],
            ["ask", "no/such"]
        ]))
        .await;
    assert_eq!(
        first.execution_metadata.isolation.as_deref(),
        Some("namespaces")
    );
    let first = structured_content(&first);
    assert_eq!(first["long"].as_str().unwrap().len(), 2 << 20);
    assert_eq!(first["ping"], json!({}));
    assert_eq!(first["no/such"]["code"], json!(-32601));
    // The process that listed the tools caused two of these lines, and this call's process caused
    // three.
    assert_eq!(
        stack.workers[0].log().matches("not JSON-RPC").count(),
        2 + 3
    );

    for (text, repaired) in [
        (r"half \ud83c", "half \u{fffd}"),
        ("caf\u{e9}", "caf\u{fffd}"),
    ] {
        let line = format!(
            "{{\"jsonrpc\":\"2.0\",\"id\":ID,\
             \"result\":{{\"content\":[{{\"type\":\"text\",\"text\":\"{text}\"}}]}}}}\n"
        );
        let response = stack
            .call_scripted_tool(json!([["latin1", line], ["return"]]))
            .await;
        assert!(
            result(&response)["content"][0]["text"]
                .as_str()
                .unwrap()
                .starts_with(repaired)
        );
        assert!(response.execution_metadata.result_repaired);
    }
    let digits = stack
        .send(Request::new(
            "s__t",
            r#"{"n": 18446744073709551617}"#.parse::<toolbus_client::Json>().unwrap(),
        ))
        .await;
    assert!(
        digits
            .result
            .as_ref()
            .unwrap()
            .as_str()
            .contains("18446744073709551617")
    );
    assert_eq!(structured_content(&digits)["process"], first["process"]);

    let large = stack.call_scripted_tool(json!([["long", 5 << 20]])).await;
    assert_eq!(result(&large)["$artifact"], json!(large.artifacts[0].id));
    assert_eq!(
        code(&stack.call_scripted_tool(json!([["endless"]])).await),
        Code::TOO_LARGE
    );
    assert_ne!(
        structured_content(&stack.call_scripted_tool(json!([])).await)["process"],
        first["process"]
    );
}

#[tokio::test]
async fn a_server_that_closes_its_stdout_fails_its_calls_and_is_replaced() {
    let stack = Stack::start().await;
    stack.add_simple_server(json!({})).await;
    let before = structured_content(&stack.call_scripted_tool(json!([])).await);
    let waiting = stack
        .submit(Request::new(
            "s__t",
            json!({"steps": [["log", "waiting"], ["gate"]]}),
        ))
        .await;
    stack.wait_for_effects(1).await;
    for response in [
        stack.call_scripted_tool(json!([["close"]])).await,
        stack.wait_for_outcome(&waiting).await,
    ] {
        assert_eq!(code(&response), Code::OUTCOME_UNKNOWN);
        assert_eq!(response.attempts, 1);
        assert!(!response.error.unwrap().retryable);
    }
    stack.wait_until_no_tool_runs().await;
    let after = structured_content(&stack.call_scripted_tool(json!([])).await);
    assert!(after["process"] != before["process"] && after["calls"] == 1);
    assert!(
        stack
            .call_scripted_tool(json!([["exit"]]))
            .await
            .error
            .unwrap()
            .message
            .contains("exited with code 3")
    );
    assert_eq!(stack.effects(), ["waiting"]);
}

#[tokio::test]
async fn a_tools_own_error_fails_the_call_and_is_neither_validated_nor_cached() {
    let stack = Stack::start().await;
    stack.set_listed_tools(&[tool_listing(
        "t",
        json!({"outputSchema": {"type": "object", "required": ["process"]}}),
    )]);
    stack
        .add_server(stack.scripted_server(
            "s",
            json!({"tools": {"t": {"side_effects": "read", "cache": {}}}}),
        ))
        .await;
    for _ in 0..2 {
        let failure =
            json!({"isError": true, "content": [{"type": "text", "text": "no such order"}]});
        let response = stack
            .call_scripted_tool(json!([["log", "ran"], ["result", failure]]))
            .await;
        assert_eq!(code(&response), Code::TOOL_FAILED);
        assert_eq!(response.error.unwrap().message.as_str(), "no such order");
        stack
            .events
            .assert_event_kinds(&response.invocation_id.unwrap(), &["started", "failed"])
            .await;
    }
    assert_eq!(stack.effects().len(), 2);
    assert_eq!(
        code(
            &stack
                .call_scripted_tool(json!([["result", {"content": [], "structuredContent": {}}]]))
                .await
        ),
        Code::SCHEMA_VIOLATION
    );
    assert_eq!(
        [
            stack.call_scripted_tool(json!([])).await.cached,
            stack.call_scripted_tool(json!([])).await.cached
        ],
        [false, true]
    );
}

#[tokio::test]
async fn progress_and_cancels_pass_through_and_a_timeout_replaces_the_process() {
    let stack = Stack::start().await;
    stack.add_simple_server(json!({})).await;
    let before = structured_content(&stack.call_scripted_tool(json!([])).await);
    let id = stack
        .submit(Request::new(
            "s__t",
            json!({"steps": [["progress", 1], ["gate"]]}),
        ))
        .await;
    let progress = async || json!(stack.http.execution(&id).await.unwrap().history.progress);
    eventually("progress shows", async || {
        progress().await == json!({"progress": 25.0, "message": "step 1"})
    })
    .await;
    stack.http.cancel(&id).await.unwrap();
    assert_eq!(code(&stack.wait_for_outcome(&id).await), Code::CANCELLED);
    eventually("the server is told", async || {
        stack.effects() == ["cancelled"]
    })
    .await;
    assert_eq!(
        structured_content(&stack.call_scripted_tool(json!([])).await)["process"],
        before["process"]
    );

    let short_timeout =
        json!({"parameters": {"steps": [["gate"]]}, "resource_limits": {"timeout_seconds": 1}});
    assert_eq!(
        code(&stack.call_as(&stack.key, "s__t", short_timeout).await),
        Code::TIMEOUT
    );
    assert_ne!(
        structured_content(&stack.call_scripted_tool(json!([])).await)["process"],
        before["process"]
    );
}

#[tokio::test]
async fn a_frozen_workers_server_is_stopped_and_its_call_is_not_run_again() {
    let stack = Stack::builder()
        .set("TOOLBUS_LEASE_SECONDS", 5)
        .start()
        .await;
    stack.add_simple_server(json!({})).await;
    let id = stack
        .submit(Request::new(
            "s__t",
            json!({"steps": [["log", "once"], ["gate"]]}),
        ))
        .await;
    stack.wait_for_effects(1).await;
    stack.workers[0].signal(Signal::STOP);
    stack.wait_until_no_tool_runs().await;
    assert_eq!(
        code(&stack.wait_for_outcome(&id).await),
        Code::OUTCOME_UNKNOWN
    );
    stack.workers[0].signal(Signal::CONT);
    assert_eq!(
        structured_content(&stack.call_scripted_tool(json!([])).await)["calls"],
        1
    );
    assert_eq!(stack.effects(), ["once"]);
}

#[cfg(feature = "system-tests")]
#[tokio::test]
async fn a_server_runs_under_gvisor() {
    let stack = Stack::start().await;
    stack
        .add_simple_server(json!({"isolation": "gvisor"}))
        .await;
    assert_eq!(
        stack
            .call_scripted_tool(json!([]))
            .await
            .execution_metadata
            .isolation
            .as_deref(),
        Some("gvisor")
    );
}
