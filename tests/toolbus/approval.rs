//! Calls that wait for a person.

use std::sync::Arc;

use serde_json::json;
use toolbus_client::{Code, Request, Status};
use toolbus_devstack::Service;

use crate::support::{Stack, assert_success, blocking, code, eventually, result};

const APPROVAL_REQUIRED_EVENT: &str = "tool.execution.approval_required";

#[tokio::test]
async fn a_call_waits_through_a_restart_of_everything_and_then_runs_once_as_approved() {
    let mut stack = Stack::builder().own_services().start().await;
    let schema =
        json!({"properties": {"amount": {"type": "integer"}, "pin": {"x-sensitive": true}}});
    stack
        .add_logging_tool(
            "pay",
            json!({"requires_approval": true, "parameters_schema": schema}),
        )
        .await;
    let approver = stack.new_key(json!({"role": "approver"})).await;
    let request = Request::new(
        "pay",
        json!({"amount": "7", "pin": "8841", "to": "a@example.org"}),
    )
    .with_id("x");
    assert_eq!(
        stack
            .http
            .submit(&request, Default::default())
            .await
            .unwrap()
            .status,
        Status::PendingApproval
    );
    assert_eq!(
        stack
            .events
            .wait_for_event(APPROVAL_REQUIRED_EVENT, "x")
            .await["data"]["status"],
        "pending_approval"
    );

    stack.coordinator.kill().await;
    stack.workers[0].kill().await;
    let services = Arc::clone(&stack.services);
    blocking(move || {
        services.flush_queue_names().unwrap();
        Service::ALL
            .into_iter()
            .for_each(|service| services.kill(service));
        Service::ALL
            .into_iter()
            .for_each(|service| services.revive(service).unwrap());
    })
    .await;
    stack.coordinator = stack.add_node("coordinator", &[]).await;
    stack.workers[0] = stack.add_node("worker", &[]).await;
    stack.http = stack.http_as(&stack.key);
    stack
        .add_shell_tool("pay", "echo '\"a newer version\"'", json!({}))
        .await;

    let waiting = stack.command_json(&["approvals", "--key", &approver]).await;
    assert_eq!(
        waiting["items"][0]["parameters"],
        json!({"amount": 7, "pin": "[secret]", "to": "a@example.org"})
    );
    assert_eq!(
        stack
            .http_request(&stack.key, "POST", "/v1/executions/x/approve", "")
            .await
            .0,
        403
    );
    assert!(stack.effects().is_empty());
    let approvals = futures::future::join_all(
        (0..4).map(|_| stack.http_request(&approver, "POST", "/v1/executions/x/approve", "")),
    )
    .await;
    let mut statuses: Vec<_> = approvals.iter().map(|(status, _)| *status).collect();
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 409, 409, 409]);
    assert_eq!(
        result(&stack.wait_for_outcome("x").await),
        json!({"amount": 7, "pin": "8841", "to": "a@example.org"})
    );
    assert_success(
        &stack
            .http
            .submit(&request, crate::support::TEST_TIMEOUT)
            .await
            .unwrap(),
    );
    assert_eq!(stack.effects().len(), 1);
}

#[tokio::test]
async fn a_call_that_is_rejected_expired_cancelled_or_no_longer_allowed_never_runs() {
    let stack = Stack::start().await;
    stack
        .add_logging_tool(
            "pay",
            json!({"side_effects": "read", "cache": {"scope": "tenant"}}),
        )
        .await;
    stack
        .add_shell_tool(
            "broken",
            "exit 1",
            json!({"side_effects": "read", "fallback": "pay"}),
        )
        .await;
    stack.call("pay", json!({})).await;
    stack
        .put_policy(
            "p",
            r#"require_approval contains "it pays" if input.tool.tool_id == "pay""#,
        )
        .await;
    let made = stack
        .admin_request(
            "POST",
            "/v1/keys",
            json!({"role": "agent", "agent_did": "clerk", "user_id": "u7"}),
        )
        .await;
    let clerk = stack.http_as(made["key"].as_str().unwrap());
    let begin = async |tool_id, id: &str| {
        clerk
            .submit(
                &Request::new(tool_id, json!({})).with_id(id),
                Default::default(),
            )
            .await
            .unwrap();
        stack
            .events
            .wait_for_event(APPROVAL_REQUIRED_EVENT, id)
            .await;
    };
    for id in ["rejected", "cancelled", "denied", "revoked"] {
        begin("pay", id).await;
    }
    begin("broken", "fallback").await;
    assert_eq!(
        stack
            .http
            .execution("fallback")
            .await
            .unwrap()
            .history
            .approval_reasons,
        ["it pays"]
    );
    eventually("they are counted apart", async || {
        stack
            .coordinator
            .metric(r#"toolbus_awaiting_approval{pool="default"}"#)
            .await
            == 5.0
    })
    .await;
    for same in [
        json!({"role": "approver", "agent_did": "clerk"}),
        json!({"role": "approver", "user_id": "u7"}),
    ] {
        assert_eq!(
            stack
                .http_request(
                    &stack.new_key(same).await,
                    "POST",
                    "/v1/executions/denied/approve",
                    ""
                )
                .await
                .0,
            403
        );
    }
    stack
        .command_json(&["approvals", "approve", "fallback"])
        .await;
    assert_eq!(
        stack
            .wait_for_outcome("fallback")
            .await
            .execution_metadata
            .fallback_from
            .as_deref(),
        Some("broken")
    );

    let rejected = stack
        .command_json(&["approvals", "reject", "rejected", "--reason", "not today"])
        .await;
    assert!(
        rejected["error"]["message"]
            .as_str()
            .unwrap()
            .ends_with("not today")
    );
    clerk.cancel("cancelled").await.unwrap();
    stack
        .command_json(&["tenant", "--approval-seconds", "1"])
        .await;
    begin("pay", "expired").await;
    stack
        .put_policy("p", "deny contains \"closed\" if true")
        .await;
    assert!(
        !stack
            .command(&["approvals", "approve", "denied"])
            .await
            .status
            .success()
    );
    stack
        .http
        .revoke_key(made["id"].as_str().unwrap())
        .await
        .unwrap();
    stack
        .admin_request("POST", "/v1/executions/revoked/approve", json!({}))
        .await;
    for (id, expected) in [
        ("rejected", Code::NOT_APPROVED),
        ("cancelled", Code::CANCELLED),
        ("expired", Code::NOT_APPROVED),
        ("denied", Code::NOT_ALLOWED),
        ("revoked", Code::INVALID_TOKEN),
    ] {
        assert_eq!(code(&stack.wait_for_outcome(id).await), expected, "{id}");
        stack
            .events
            .assert_event_kinds(id, &["approval_required", "failed"])
            .await;
    }
    assert_eq!(stack.effects().len(), 1);
}
