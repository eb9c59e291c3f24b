//! Tools and tool calls in the shapes of the model APIs, and the examples that use them.

use serde_json::{Value, json};

use crate::support::{Seen, Stack, Upstream, ok, python_with};

fn chat(id: &str, calls: &[(&str, &str)]) -> Value {
    let call = |(index, (name, arguments))| json!({"id": format!("call_{index}"), "type": "function", "function": {"name": name, "arguments": arguments}});
    let message = json!({"role": "assistant", "content": null, "tool_calls": calls.iter().copied().enumerate().map(call).collect::<Value>()});
    json!({"id": id, "object": "chat.completion", "created": 1, "model": "m", "choices": [{"index": 0, "finish_reason": "tool_calls", "message": message}]})
}

#[tokio::test]
async fn calls_run_in_parallel_a_resend_runs_nothing_and_a_reused_call_id_does() {
    let stack = Stack::start().await;
    stack.gated_tool("slow", json!({})).await;
    let calls = [("slow", r#"{"n": 18446744073709551617}"#), ("slow", ""), ("slow", r#"{"n": "#), ("sloww", "{}")];
    let (status, waiting) = stack.route(&stack.key, "POST", "/v1/tool-calls?wait=0", chat("first", &calls)).await;
    assert_eq!((status, &waiting["messages"]), (202, &json!([])));
    stack.until_effects(2).await;
    stack.open_gate();
    let ran = stack.admin("POST", "/v1/tool-calls", chat("first", &calls)).await;
    for (index, begins) in
        [r#"{"n":18446744073709551617}"#, "{}", "E3405: the arguments are not JSON", "E3001"].into_iter().enumerate()
    {
        let message = &ran["messages"][index];
        assert_eq!((&message["role"], &message["tool_call_id"]), (&json!("tool"), &json!(format!("call_{index}"))));
        assert!(message["content"].as_str().unwrap().starts_with(begins), "{message}");
    }
    assert_eq!((stack.admin("POST", "/v1/tool-calls", chat("first", &calls)).await, stack.effects().len()), (ran, 2));
    stack.admin("POST", "/v1/tool-calls", chat("second", &calls)).await;
    assert_eq!(stack.effects().len(), 4);

    let bare = &chat("", &calls)["choices"][0]["message"];
    for (query, body, status) in
        [("", bare, 400), ("", &json!({"a": 1}), 400), ("?reply_id=r", bare, 200), ("?reply_id=r", bare, 200)]
    {
        assert_eq!(stack.route(&stack.key, "POST", &format!("/v1/tool-calls{query}"), body).await.0, status);
    }
    assert_eq!(stack.effects().len(), 6);
}

#[tokio::test]
async fn each_api_has_its_own_shapes() {
    let stack = Stack::start().await;
    let (schema, description) = (json!({"type": "object", "properties": {}}), "Returns its parameters unchanged.");
    for (format, tool) in [
        (
            "openai",
            json!({"type": "function", "function": {"name": "echo", "description": description, "parameters": schema}}),
        ),
        (
            "openai_responses",
            json!({"type": "function", "name": "echo", "description": description, "parameters": schema, "strict": false}),
        ),
        ("anthropic", json!({"name": "echo", "description": description, "input_schema": schema})),
    ] {
        assert_eq!(stack.admin("GET", &format!("/v1/tools?format={format}"), json!({})).await["items"][1], tool);
    }
    let reply = json!({"id": "r", "output": [{"type": "reasoning"}, {"type": "function_call", "call_id": "c", "name": "echo", "arguments": "{}"}]});
    assert_eq!(
        stack.admin("POST", "/v1/tool-calls", reply).await["messages"],
        json!([{"type": "function_call_output", "call_id": "c", "output": "{}"}])
    );
    let reply = json!({"id": "m", "content": [{"type": "tool_use", "id": "u", "name": "absent", "input": {}}]});
    let result = stack.admin("POST", "/v1/tool-calls", reply).await["messages"][0]["content"][0].clone();
    assert_eq!((&result["tool_use_id"], &result["is_error"]), (&json!("u"), &json!(true)));
}

/// Calls `echo` if it was offered, and then says what the last message held.
fn model(seen: &Seen) -> axum::response::Response {
    let request = seen.json();
    let (messages, name) = (request["messages"].as_array().unwrap(), "echo");
    assert!(
        request["tools"]
            .as_array()
            .unwrap()
            .iter()
            .any(|tool| tool["name"] == name || tool["function"]["name"] == name)
    );
    let heard = (messages.len() > 1).then(|| format!("heard {}", messages[messages.len() - 1]["content"]));
    let mut reply = chat(&uuid::Uuid::new_v4().to_string(), &[(name, r#"{"city": "Oslo"}"#)]);
    if seen.uri.path().ends_with("/messages") {
        let call = json!({"type": "tool_use", "id": "u", "name": name, "input": {"city": "Oslo"}});
        let (block, stop_reason) =
            heard.map_or((call, "tool_use"), |text| (json!({"type": "text", "text": text}), "end_turn"));
        reply = json!({"id": reply["id"], "type": "message", "role": "assistant", "model": "m", "content": [block], "stop_reason": stop_reason, "usage": {"input_tokens": 1, "output_tokens": 1}});
    } else if let Some(text) = heard {
        reply["choices"][0] =
            json!({"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}});
    }
    ok(reply)
}

#[tokio::test]
async fn the_examples_run_their_loops() {
    let (stack, vendor) = (Stack::start().await, Upstream::start(model).await);
    let wheels = [
        "openai==3.76.1",
        "anthropic==2.25.0",
        "httpx",
        "langchain==1.7.1",
        "langchain-mcp-adapters==0.3.2",
        "langchain-openai",
    ];
    for (example, model) in [("openai_loop", "m"), ("anthropic_loop", "m"), ("langchain_agent", "openai:m")] {
        let mut python = python_with(&wheels).await;
        python
            .args([&format!("examples/{example}.py"), model, "Where?"])
            .env("TOOLBUS_URL", &stack.coordinator.url)
            .env("TOOLBUS_KEY", &stack.key);
        for name in ["OPENAI", "ANTHROPIC"] {
            python.env(format!("{name}_BASE_URL"), &vendor.url).env(format!("{name}_API_KEY"), "unused");
        }
        let output = python.output().await.unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(printed.starts_with("heard") && printed.contains("Oslo"), "{example}: {output:?}");
    }
    assert_eq!(stack.count("status = 'success'").await, 3);
}
