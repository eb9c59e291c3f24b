//! The built-in tool `get_result`, and the calls that outlive their token.

use serde_json::{Value, json};
use toolbus_client::{Code, Response, Status};

use super::text_of;
use crate::support::{McpClient, Stack, code, code_or_status, eventually, merge, result};

async fn mint(stack: &Stack, key: &str, claims: Value) -> Value {
    stack
        .http_request(key, "POST", "/v1/tokens", claims)
        .await
        .1
}

async fn start_call(stack: &Stack, secret: &str, request: Value) {
    let (status, body) = stack
        .http_request(secret, "POST", "/v1/executions?wait=0", request)
        .await;
    assert_eq!(status, 202, "{body}");
}

async fn get_result(stack: &Stack, secret: &str, id: &str, more: Value) -> Response {
    let request = merge(json!({"parameters": {"invocation_id": id}}), more);
    stack.call_as(secret, "get_result", request).await
}

#[tokio::test]
async fn it_answers_as_the_call_did_and_only_to_its_owner() {
    let stack = Stack::start().await;
    let schema = json!({"properties": {"card": {"type": "string", "x-sensitive": true}}});
    let more = json!({"requires_approval": true, "parameters_schema": schema});
    stack.add_logging_tool("refund", more).await;
    let service = stack.new_key(json!({"act_for_users": true})).await;
    let request =
        json!({"tool_id": "refund", "invocation_id": "r", "parameters": {"card": "4111"}});
    let maker = json!({"agent_did": "clerk", "user_id": "u1"});
    start_call(&stack, &service, merge(request, maker.clone())).await;
    let waiting = get_result(&stack, &service, "r", maker.clone()).await;
    assert_eq!(code(&waiting), Code::NO_OUTCOME_YET);

    stack.approve("r").await;
    stack.wait_for_outcome("r").await;
    let read = get_result(&stack, &service, "r", maker.clone()).await;
    assert_eq!(result(&read), json!({"card": "4111"}));
    let seen_by_admin = stack
        .wait_for_outcome(read.invocation_id.as_ref().unwrap())
        .await;
    assert_eq!(result(&seen_by_admin), "[secret]");

    let stranger = stack.new_key(json!({"act_for_users": true})).await;
    let same_agent = stack.new_key(json!({"agent_did": "clerk"})).await;
    for (secret, named) in [
        (&service, json!({"agent_did": "clerk", "user_id": "u2"})),
        (&service, json!({})),
        (&stranger, maker.clone()),
        (&same_agent, maker.clone()),
        (&stack.key, maker),
    ] {
        let refused = get_result(&stack, secret, "r", named.clone()).await;
        assert_eq!(code(&refused), Code::NOT_FOUND, "{named}");
    }
    assert_eq!(stack.effects().len(), 1);
}

#[tokio::test]
async fn at_mcp_it_is_listed_only_where_a_call_can_wait_and_yields_its_name() {
    let stack = Stack::start().await;
    let client = McpClient::new(&stack.http);
    let listed = async || {
        let tools = client.request("tools/list", json!({})).await["tools"].clone();
        let names = tools
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|tool| tool["name"].as_str());
        Vec::from_iter(
            names
                .filter(|name| name.starts_with("get_"))
                .map(str::to_owned),
        )
    };
    assert!(listed().await.is_empty());
    stack
        .put_policy(
            "p",
            r#"require_approval contains "why" if input.parameters.large"#,
        )
        .await;
    assert_eq!(listed().await, ["get_result"]);
    stack
        .add_shell_tool("get_result", "echo 7", json!({}))
        .await;
    assert_eq!(listed().await, ["get_result", "get_result_"]);
    let own = client.call("get_result", json!({})).await;
    let id = &own["_meta"]["toolbus/invocation_id"];
    let again = client
        .call("get_result_", json!({"invocation_id": id}))
        .await;
    assert_eq!([text_of(&own), text_of(&again)], ["7", "7"]);
}

#[tokio::test]
async fn a_workflows_steps_outlive_its_token_but_not_a_revocation_or_narrowed_rights() {
    let stack = Stack::start().await;
    stack
        .add_logging_tool("refund", json!({"requires_approval": true}))
        .await;
    stack.add_logging_tool("notify", json!({})).await;
    let steps = json!({
        "first": {"tool_id": "refund"},
        "second": {"tool_id": "notify", "parameters": {"after": "${steps.first.status}"}},
    });
    let mut tokens = Vec::new();
    for (id, tool_id, parameters) in [
        ("flow", "workflow", json!({"steps": steps})),
        ("revoked", "refund", json!({})),
        ("denied", "refund", json!({"large": true})),
    ] {
        let token = mint(&stack, &stack.key, json!({"expires_in_seconds": 10})).await;
        let request = json!({"invocation_id": id, "tool_id": tool_id, "parameters": parameters});
        start_call(&stack, token["token"].as_str().unwrap(), request).await;
        tokens.push(token);
    }
    let last = tokens[2]["token"].as_str().unwrap();
    let has_expired = async || stack.http_request(last, "GET", "/v1/me", "").await.0 == 401;
    eventually("the tokens expire", has_expired).await;
    let revoke = format!("/v1/tokens/{}", tokens[1]["id"].as_str().unwrap());
    stack.admin_request("DELETE", &revoke, json!({})).await;
    stack
        .put_policy("p", r#"deny contains "no" if input.parameters.large"#)
        .await;

    let waiting = async || stack.admin_request("GET", "/v1/approvals", json!({})).await;
    eventually("three wait", async || {
        waiting().await["items"][2].is_object()
    })
    .await;
    for call in waiting().await["items"].as_array().unwrap() {
        stack.approve(call["invocation_id"].as_str().unwrap()).await;
    }
    for (id, ending) in [
        ("flow", Ok(Status::Success)),
        ("revoked", Err(Code::INVALID_TOKEN)),
        ("denied", Err(Code::NOT_ALLOWED)),
    ] {
        assert_eq!(
            code_or_status(&stack.wait_for_outcome(id).await),
            ending,
            "{id}"
        );
    }
    assert_eq!(stack.effects().len(), 2);
}
