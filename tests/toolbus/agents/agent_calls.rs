//! The routes that run a model's calls: `/v1/agent-calls`, and the images of `/v1/tool-calls`.

use serde_json::{Value, json};

use super::{PNG, add_chart_tool, png_bytes, text_of};
use crate::support::{Stack, eventually};

async fn run(stack: &Stack, name: &str, attempt_id: &str) -> Value {
    let call = json!({"name": name, "arguments": {}, "attempt_id": attempt_id});
    stack
        .admin_request("POST", "/v1/agent-calls/k?place=1", call)
        .await
}

#[tokio::test]
async fn another_attempt_reads_anew_and_is_told_that_a_write_was_not_repeated() {
    let stack = Stack::start().await;
    stack
        .add_logging_tool("read", json!({"side_effects": "read"}))
        .await;
    for attempt_id in ["a", "a", "b", "b"] {
        assert_eq!(text_of(&run(&stack, "read", attempt_id).await), "{}");
    }
    assert_eq!(stack.effects().len(), 2);

    stack.add_logging_tool("write", json!({})).await;
    assert_eq!(text_of(&run(&stack, "write", "b").await), "{}");
    assert!(text_of(&run(&stack, "write", "c").await).ends_with("which was not repeated."));
    assert_eq!(stack.effects().len(), 3);

    // Another caller with the same key has a call of its own, and cannot find this one.
    let other = stack.new_key(json!({})).await;
    assert_eq!(
        stack
            .http_request(&other, "GET", "/v1/agent-calls/k", "")
            .await
            .0,
        404
    );
    let call = json!({"name": "write", "arguments": "{}"});
    stack
        .http_request(&other, "POST", "/v1/agent-calls/k?place=1", call)
        .await;
    assert_eq!(stack.effects().len(), 4);
}

#[tokio::test]
async fn asking_for_approval_runs_nothing_else_and_a_waiting_step_is_named() {
    let stack = Stack::start().await;
    stack.add_logging_tool("write", json!({})).await;
    stack
        .add_logging_tool("refund", json!({"requires_approval": true}))
        .await;
    let call = json!({"name": "write", "arguments": {}, "only_for_approval": true});
    let asked = stack.admin_request("POST", "/v1/agent-calls/k", call).await;
    assert_eq!(asked["invocation_id"], Value::Null);
    assert_eq!(stack.count_executions("true").await, 0);

    let call = json!({"name": "batch", "arguments": {"calls": [{"tool_id": "refund"}]}});
    let send = async || {
        stack
            .admin_request("POST", "/v1/agent-calls/k", call.clone())
            .await
    };
    let waiting = send().await;
    assert_eq!(waiting["status"], "pending_approval");
    assert_ne!(waiting["approval_id"], waiting["invocation_id"]);
    stack
        .approve(waiting["approval_id"].as_str().unwrap())
        .await;
    eventually("the batch ends", async || {
        send().await["status"] == "success"
    })
    .await;
    assert_eq!(stack.effects().len(), 1);
}

#[tokio::test]
async fn a_chart_reaches_each_model_api_as_an_image() {
    let stack = Stack::start().await;
    add_chart_tool(&stack).await;
    let sheet = stack
        .http
        .upload(None, "text/csv", b"a\n".into())
        .await
        .unwrap();
    let input = json!({"sheet": format!("toolbus://artifacts/{}", sheet.id)});
    let text = input.to_string();
    let url = format!("data:image/png;base64,{PNG}");
    let function = json!({"name": "chart", "arguments": text});
    let item = json!({"type": "function_call", "call_id": "c", "name": "chart", "arguments": text});
    for (reply, pointer, image) in [
        (
            json!([{"id": "c", "type": "function", "function": function}]),
            "/1/content/1/image_url/url",
            url.as_str(),
        ),
        (json!({"output": [item]}), "/0/output/2/image_url", &url),
        (
            json!({"content": [{"type": "tool_use", "id": "c", "name": "chart", "input": input}]}),
            "/0/content/0/content/2/source/data",
            PNG,
        ),
        (
            json!({"parts": [{"functionCall": {"name": "chart", "args": input}}]}),
            "/0/parts/2/inlineData/data",
            PNG,
        ),
    ] {
        let path = "/v1/tool-calls?reply_id=r";
        let messages = &stack.admin_request("POST", path, reply.clone()).await["messages"];
        assert_eq!(messages.pointer(pointer), Some(&image.into()), "{messages}");
        let without = stack
            .admin_request("POST", &format!("{path}&images=false"), reply)
            .await;
        assert!(!without.to_string().contains(PNG));
    }
}

#[tokio::test]
async fn an_image_that_a_model_would_refuse_is_only_linked() {
    let stack = Stack::start().await;
    let large = [png_bytes(), vec![0; 3 << 20]].concat();
    for (name, content) in [
        ("large.png", large),
        ("text.png", b"oops".into()),
        ("png.jpg", png_bytes()),
    ] {
        std::fs::write(stack.effects.path().join(name), content).unwrap();
    }
    let script = r#"cp "$DIR"/*.png "$DIR"/*.jpg "$TOOLBUS_OUT"; echo 1"#;
    stack.add_shell_tool("draw", script, json!({})).await;
    let shown = run(&stack, "draw", "a").await;
    let parts = shown["content"].as_array().unwrap().iter();
    let images: Vec<_> = parts.filter(|part| part["type"] == "image").collect();
    assert_eq!(
        images,
        [&json!({"type": "image", "media_type": "image/png", "data": PNG})]
    );
    assert!(text_of(&shown).contains("The image large.png is too large"));
}
