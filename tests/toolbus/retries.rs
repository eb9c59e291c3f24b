//! Retries, fallbacks and expiry.

use serde_json::json;
use toolbus_client::{Code, Request};

use crate::support::{LOG_CALL, Stack, TEST_TIMEOUT, assert_success, code, result};

const SUCCEED_ON_THIRD_RUN: &str = r#"[ "$(wc -l < "$DIR/log")" -ge 3 ] && echo 1"#;

#[tokio::test]
async fn a_repeatable_failure_is_retried_with_events_and_a_timeline() {
    let stack = Stack::start().await;
    let retried =
        |times| json!({"idempotent": true, "retry": {"max_retries": times, "backoff_base": 0.05}});
    stack
        .add_shell_tool(
            "flaky",
            &format!("{LOG_CALL} {SUCCEED_ON_THIRD_RUN}"),
            retried(5),
        )
        .await;
    let response = stack
        .send(Request::new("flaky", json!({})).with_id("x"))
        .await;
    assert_eq!((result(&response), response.attempts), (json!(1), 3));
    stack
        .events
        .assert_event_kinds(
            "x",
            &[
                "started",
                "retrying",
                "started",
                "retrying",
                "started",
                "completed",
            ],
        )
        .await;
    assert_eq!(
        stack
            .events
            .wait_for_event("tool.execution.retrying", "x")
            .await["data"]["error"]["code"],
        json!(Code::TOOL_FAILED)
    );
    let timeline: Vec<_> = stack
        .http
        .execution("x")
        .await
        .unwrap()
        .history
        .timeline
        .into_iter()
        .map(|moment| moment.event)
        .collect();
    assert_eq!(
        timeline,
        [
            "admitted", "started", "retrying", "started", "retrying", "started", "finished"
        ]
    );

    for (script, attempts) in [("exit 1", 3), ("exit 64", 1)] {
        stack.add_shell_tool("hopeless", script, retried(2)).await;
        let response = stack.call("hopeless", json!({})).await;
        assert_eq!(code(&response), Code::TOOL_FAILED);
        assert_eq!(response.attempts, attempts);
    }
}

#[tokio::test]
async fn a_tool_that_may_have_acted_gets_neither_retry_nor_fallback() {
    let stack = Stack::start().await;
    let more =
        json!({"retry": {"backoff_base": 0}, "fallback": "echo", "limits": {"timeout_seconds": 2}});
    for (script, expected) in [("exit 1", Code::TOOL_FAILED), ("sleep 300", Code::TIMEOUT)] {
        stack.add_shell_tool("pay", script, more.clone()).await;
        let response = stack.call("pay", json!({})).await;
        assert_eq!(code(&response), expected);
        assert_eq!(response.attempts, 1);
        assert!(!response.error.unwrap().retryable);
    }
}

#[tokio::test]
async fn a_short_retry_does_not_wait_behind_a_long_one_and_neither_holds_a_slot() {
    let stack = Stack::builder().set("TOOLBUS_CONCURRENCY", 1).start().await;
    let after = |seconds: f64| {
        json!({
            "idempotent": true,
            "retry": {"max_retries": 1, "backoff_base": seconds, "max_backoff": 3600},
        })
    };
    stack.add_shell_tool("long", "exit 1", after(3600.0)).await;
    stack.add_shell_tool("short", "exit 1", after(1.0)).await;
    let long = stack.submit(Request::new("long", json!({}))).await;
    stack.wait_until_waiting_for(&long, "retry").await;
    let short = stack.call("short", json!({})).await;
    assert!(
        short.attempts == 2 && short.execution_metadata.queued_ms >= 750,
        "{short:?}"
    );
    stack.http.cancel(&long).await.unwrap();
    assert_eq!(code(&stack.wait_for_outcome(&long).await), Code::CANCELLED);
}

#[tokio::test]
async fn a_fallback_answers_only_with_the_callers_own_rights() {
    let stack = Stack::start().await;
    stack
        .add_shell_tool(
            "first",
            "exit 1",
            json!({"side_effects": "read", "fallback": "second"}),
        )
        .await;
    stack
        .add_logging_tool(
            "second",
            json!({"parameters_schema": {"properties": {"n": {"type": "integer"}}}}),
        )
        .await;
    let response = stack
        .send(Request::new("first", json!({"n": "7"})).with_id("x"))
        .await;
    assert_eq!(result(&response), json!({"n": 7}));
    assert_eq!(response.tool_id.as_deref(), Some("second"));
    assert_eq!(response.attempts, 2);
    assert_eq!(
        response.execution_metadata.fallback_from.as_deref(),
        Some("first")
    );
    stack
        .events
        .assert_event_kinds("x", &["started", "retrying", "started", "completed"])
        .await;

    let narrow = stack.http_as(&stack.new_key(json!({"tools": ["first"]})).await);
    let error = narrow
        .invoke(Request::new("first", json!({})), TEST_TIMEOUT)
        .await
        .unwrap()
        .error
        .unwrap();
    assert!(
        error.code == Code::TOOL_FAILED
            && error.details["fallback_refused"]
                .as_str()
                .unwrap()
                .starts_with(&Code::NOT_ALLOWED.to_string())
    );
    assert_eq!(stack.effects().len(), 1);

    stack
        .add_shell_tool(
            "second",
            "exit 1",
            json!({"side_effects": "read", "fallback": "first"}),
        )
        .await;
    assert_eq!(
        stack.call("first", json!({})).await.attempts,
        4,
        "a ring of fallbacks ends"
    );
}

#[tokio::test]
async fn a_call_that_has_not_started_in_time_expires_and_one_that_has_does_not() {
    let stack = Stack::builder().set("TOOLBUS_CONCURRENCY", 1).start().await;
    stack.add_gated_tool("t", json!({})).await;
    let expiring_in = |seconds| Request {
        expires_in_seconds: Some(seconds),
        ..Request::new("t", json!({}))
    };
    let running = stack.submit(expiring_in(4.0)).await;
    stack.wait_for_effects(1).await;
    let waiting = [
        stack.submit(expiring_in(4.0)).await,
        stack.submit(expiring_in(0.2)).await,
    ];
    for id in waiting {
        let error = stack.wait_for_outcome(&id).await.error.unwrap();
        assert_eq!((error.code, error.retryable), (Code::EXPIRED, true));
    }
    stack.open_gate();
    assert_success(&stack.wait_for_outcome(&running).await);
    assert_eq!(stack.effects().len(), 1);
}
