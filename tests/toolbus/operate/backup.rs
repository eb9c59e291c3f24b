//! A dump, restored onto empty services.

use std::time::Duration;

use serde_json::json;
use tokio::process::Command;
use toolbus_client::{Code, Request, Status};

use super::stdout_of;
use crate::support::{
    MockUpstream, OPERATOR_KEY, TEST_TIMEOUT, assert_success, code_or_status, json_ok, result,
};

#[tokio::test]
async fn a_restore_brings_everything_back_and_repeats_no_side_effect() {
    let api = MockUpstream::start(|seen| {
        json_ok(json!({"is_signed_in": seen.header("authorization").starts_with("Bearer ")}))
    })
    .await;
    let mut stack = api
        .stack_builder()
        .set("TOOLBUS_LEASE_SECONDS", 3)
        .start()
        .await;
    stack
        .admin_request(
            "PUT",
            "/v1/credentials/c",
            json!({
                "kind": "bearer",
                "token": "a-token-of-ours",
                "hosts": [api.host],
                "allow_http": true,
            }),
        )
        .await;
    stack
        .add_http_tool(
            "api",
            &api.url,
            json!({"method": "GET", "credential": "c"}),
            json!({}),
        )
        .await;
    stack.add_gated_tool("writes", json!({})).await;
    stack
        .add_gated_tool("reads", json!({"side_effects": "read"}))
        .await;
    stack
        .add_logging_tool("waits", json!({"pool": "later"}))
        .await;
    stack
        .add_logging_tool("asks", json!({"requires_approval": true}))
        .await;
    stack
        .send(Request::new("echo", json!({"a": 1})).with_id("done"))
        .await;
    let steps = json!({
        "steps": {"a": {"tool_id": "waits"}, "b": {"tool_id": "writes", "depends_on": "a"}},
    });
    for (tool_id, parameters) in [
        ("writes", json!({})),
        ("reads", json!({"is": "read"})),
        ("waits", json!({})),
        ("asks", json!({})),
        ("workflow", steps),
    ] {
        stack
            .submit(Request::new(tool_id, parameters).with_id(tool_id))
            .await;
    }
    stack.wait_for_effects(2).await;
    let head = stack.http.verify_audit(None).await.unwrap().head;
    let file = stack.dir.path().join("dump");
    let bin = stack.services.bin_dir();
    stdout_of(
        Command::new(bin.join("pg_dump"))
            .args(["--format=custom", "--dbname", &stack.postgres_url, "--file"])
            .arg(&file),
    )
    .await;
    stack.open_gate();
    for id in ["writes", "reads"] {
        assert_success(&stack.wait_for_outcome(id).await);
    }
    stack.workers.clear();
    stack.coordinator.kill().await;

    let url = stack.create_database().await;
    let namespace = format!("{}-2", stack.topology.namespace);
    stdout_of(
        Command::new(bin.join("pg_restore"))
            .args(["--no-owner", "--single-transaction", "--dbname", &url])
            .arg(&file),
    )
    .await;
    let settings = [
        ("POSTGRES_URL", &*url),
        ("TOOLBUS_NAMESPACE", &namespace),
        ("TOOLBUS_POOLS", "default,later"),
    ];
    stack
        .workers
        .push(stack.add_node("worker", &settings).await);
    stack.coordinator = stack.add_node("coordinator", &settings[..2]).await;
    stack.http = stack.http_as(&stack.key);
    stack.operator = stack.http_as(OPERATOR_KEY);
    for (id, expected) in [
        ("writes", Err(Code::OUTCOME_UNKNOWN)),
        ("waits", Err(Code::OUTCOME_UNKNOWN)),
        ("asks", Err(Code::OUTCOME_UNKNOWN)),
        ("workflow", Err(Code::OUTCOME_UNKNOWN)),
        ("reads", Ok(Status::Success)),
        ("done", Ok(Status::Success)),
    ] {
        assert_eq!(
            code_or_status(&stack.wait_for_outcome(id).await),
            expected,
            "{id}"
        );
    }
    let mut effects = stack.effects();
    effects.sort();
    assert_eq!(effects, [r#"{"is":"read"}"#, r#"{"is":"read"}"#, "{}"]);
    assert_eq!(
        result(&stack.wait_for_outcome("done").await),
        json!({"a": 1})
    );
    assert_eq!(
        result(
            &stack
                .http
                .invoke(Request::new("api", json!({})), TEST_TIMEOUT)
                .await
                .unwrap()
        ),
        json!({"is_signed_in": true})
    );
    assert!(stack.http.verify_audit(head.as_deref()).await.unwrap().ok);

    // The next start must not be taken for a restore.
    stack
        .http
        .submit(
            &Request::new("asks", json!({})).with_id("later"),
            Duration::ZERO,
        )
        .await
        .unwrap();
    let _second = stack.add_node("coordinator", &settings[..2]).await;
    let approver = stack.new_key(json!({"role": "approver"})).await;
    stack
        .http_as(&approver)
        .approve("later", &Default::default())
        .await
        .unwrap();
    assert_success(&stack.wait_for_outcome("later").await);
}
