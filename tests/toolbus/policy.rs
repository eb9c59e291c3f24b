//! Rego policies, at every entrance.

use serde_json::json;
use toolbus_client::Code;

use crate::support::{Stack, assert_success, code, code_or_status, eventually};

#[tokio::test]
async fn a_policy_holds_at_every_entrance_before_the_cache_and_can_be_tried_first() {
    let stack = Stack::start().await;
    let schema = json!({"properties": {"amount": {"type": "integer"}}});
    stack
        .add_logging_tool(
            "refund",
            json!({
                "parameters_schema": schema,
                "tags": ["money"],
                "side_effects": "read",
                "cache": {},
            }),
        )
        .await;
    stack
        .add_shell_tool(
            "broken",
            "exit 1",
            json!({"side_effects": "read", "fallback": "refund"}),
        )
        .await;
    let large = json!({"amount": "500"});
    assert_success(&stack.call("refund", large.clone()).await);

    let rego = concat!(
        "package toolbus\r\n",
        "\r\n",
        "deny contains sprintf(\"%d is too much\", [input.parameters.amount]) if {\r\n",
        "  \"money\" in input.tool.tags\r\n",
        "  input.parameters.amount > 100\r\n",
        "}\r\n"
    );
    std::fs::write(
        stack.dir.path().join("limits.rego"),
        format!("\u{feff}{rego}"),
    )
    .unwrap();
    let tried = stack
        .command_json(&[
            "policy",
            "test",
            "refund",
            "amount=500",
            "--with",
            "limits.rego",
            "--expect",
            "deny",
        ])
        .await;
    assert_eq!(tried["reasons"], json!(["500 is too much"]));
    assert_eq!(
        stack
            .command_json(&["policy", "test", "refund", "amount=500"])
            .await["decision"],
        "allow"
    );
    assert_eq!(
        stack.count_executions("true").await,
        1,
        "a dry run records nothing"
    );

    stack
        .command_json(&["policy", "set", "limits", "limits.rego"])
        .await;
    let denied = stack.call("refund", large.clone()).await;
    assert_eq!(code(&denied), Code::NOT_ALLOWED);
    assert_eq!(
        denied.error.unwrap().details["reasons"].clone(),
        json!(["500 is too much"])
    );
    let request = json!({"tool_id": "refund", "parameters": large, "capability_token": stack.key});
    assert_eq!(
        stack
            .http_request(&stack.key, "POST", "/v1/executions", &request)
            .await
            .0,
        403
    );
    assert_eq!(
        code(&stack.amqp.request("sandbox.execute.tool", &request).await),
        Code::NOT_ALLOWED
    );
    assert!(
        stack
            .call("broken", large)
            .await
            .error
            .unwrap()
            .message
            .contains(&format!("fallback was refused with {}", Code::NOT_ALLOWED))
    );
    assert_success(&stack.call("refund", json!({"amount": 5})).await);
    assert_eq!(stack.effects().len(), 2);

    let (status, wrong) = stack
        .http_request(
            &stack.key,
            "PUT",
            "/v1/policies/limits",
            json!({"rego": rego.replace("> 100", "> >")}),
        )
        .await;
    assert_eq!(status, 400);
    assert_eq!(wrong["error"]["details"]["line"], json!(5));
}

#[tokio::test]
async fn a_policy_that_fails_or_never_ends_denies_and_spares_other_tenants() {
    let stack = Stack::start().await;
    let other = stack.new_key(json!({"tenant_id": "other"})).await;
    stack
        .put_policy("p", "deny contains 1 if upper(input.parameters.n) == 1")
        .await;
    assert!(
        stack
            .call("echo", json!({"n": 1}))
            .await
            .error
            .unwrap()
            .message
            .contains("failed in line 2")
    );
    stack
        .put_policy(
            "p",
            "deny contains 1 if { r := numbers.range(1, 9000); some a in r; some b in r; \
             some c in r; a + b + c < 0 }",
        )
        .await;
    assert!(
        stack
            .call("echo", json!({}))
            .await
            .error
            .unwrap()
            .message
            .contains("took longer")
    );
    eventually("the tenant has used its share", async || {
        code_or_status(&stack.call("echo", json!({})).await) == Err(Code::TOO_MANY_CALLS)
    })
    .await;
    assert_success(&stack.call_as(&other, "echo", json!({})).await);
}
