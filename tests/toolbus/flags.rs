//! The flags of a response reach every entrance, also through the cache and a workflow.

use serde_json::{Value, json};
use toolbus_client::Request;

use crate::support::{McpClient, MockUpstream, TEST_TIMEOUT, http_response, result};

#[tokio::test]
async fn masked_and_truncated_reach_every_entrance() {
    let page = |_: &_| {
        http_response(
            200,
            &[("link", "</people?page=2>; rel=next")],
            axum::Json(json!(["someone@example.org"])),
        )
    };
    let api = MockUpstream::start(page).await;
    let stack = api.stack_builder().start().await;
    let more = json!({"side_effects": "read", "mask_results": true, "cache": {}});
    stack
        .add_http_tool("people", &format!("{}/people", api.url), json!({}), more)
        .await;
    let assert_flagged = |flags: &Value| {
        assert_eq!(flags["masked"], json!(true), "{flags}");
        assert_eq!(flags["truncated"], json!(true), "{flags}");
        assert!(
            flags["next"].as_str().unwrap().contains("page=2"),
            "{flags}"
        );
    };
    let assert_told = |text: &str| {
        assert!(
            ["were masked", "is truncated", "page=2"]
                .iter()
                .all(|words| text.contains(words)),
            "{text}"
        );
    };

    let on_the_bus = stack.call("people", json!({})).await;
    let over_http = stack
        .http
        .invoke(Request::new("people", json!({})), TEST_TIMEOUT)
        .await
        .unwrap();
    assert_eq!(result(&on_the_bus), json!(["[email]"]));
    assert!(!on_the_bus.cached);
    assert!(over_http.cached);
    assert_flagged(&json!(on_the_bus.execution_metadata));
    assert_flagged(&json!(over_http.execution_metadata));

    assert_flagged(&stack.command_json(&["invoke", "people"]).await["execution_metadata"]);
    assert_told(&String::from_utf8(stack.command(&["invoke", "people"]).await.stderr).unwrap());
    let shown = stack
        .command(&["executions", "show", &over_http.invocation_id.unwrap()])
        .await;
    assert_told(&String::from_utf8(shown.stdout).unwrap());

    let call = json!({"type": "tool_use", "id": "t", "name": "people", "input": {}});
    let reply =
        json!({"id": "m", "role": "assistant", "stop_reason": "tool_use", "content": [call]});
    assert_told(
        &stack.admin_request("POST", "/v1/tool-calls", reply).await["messages"].to_string(),
    );
    let over_mcp = McpClient::new(&stack.http).call("people", json!({})).await;
    assert_told(&over_mcp["content"].to_string());
    let meta = &over_mcp["_meta"];
    assert_flagged(&json!({
        "masked": meta["toolbus/masked"],
        "truncated": meta["toolbus/truncated"],
        "next": meta["toolbus/next"],
    }));

    let steps = json!({"a": {"tool_id": "people"}, "b": {"tool_id": "echo"}});
    let workflow = stack.call("workflow", json!({"steps": steps})).await;
    assert!(workflow.execution_metadata.masked && workflow.execution_metadata.truncated);
    assert!(workflow.steps["a"].truncated);
    assert!(!workflow.steps["b"].truncated);
}
