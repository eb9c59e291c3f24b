//! Tools and tool calls in the shapes of the model APIs, and the examples that use them.

use serde_json::{Value, json};
use toolbus_client::Code;

use crate::support::{MockUpstream, RecordedRequest, Stack, json_ok, python_with_wheels};

/// Builds a chat completion that holds one tool call for each name and its arguments.
fn chat_completion(id: &str, calls: &[(&str, &str)]) -> Value {
    let call = |(index, (name, arguments))| {
        json!({
            "id": format!("call_{index}"),
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        })
    };
    let message = json!({
        "role": "assistant",
        "content": null,
        "tool_calls": calls.iter().copied().enumerate().map(call).collect::<Value>(),
    });
    json!({
        "id": id,
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [{"index": 0, "finish_reason": "tool_calls", "message": message}],
    })
}

#[tokio::test]
async fn calls_run_in_parallel_a_resend_runs_nothing_and_a_reused_call_id_runs_again() {
    let stack = Stack::start().await;
    stack.add_gated_tool("slow", json!({})).await;
    let calls = [
        ("slow", r#"{"n": 18446744073709551617}"#),
        ("slow", ""),
        ("slow", r#"{"n": "#),
        ("sloww", "{}"),
    ];
    let (status, waiting) = stack
        .http_request(
            &stack.key,
            "POST",
            "/v1/tool-calls?wait=0",
            chat_completion("first", &calls),
        )
        .await;
    assert_eq!((status, &waiting["messages"]), (202, &json!([])));
    stack.wait_for_effects(2).await;
    stack.open_gate();
    let ran = stack
        .admin_request("POST", "/v1/tool-calls", chat_completion("first", &calls))
        .await;
    for (index, begins) in [
        r#"{"n":18446744073709551617}"#,
        "{}",
        &format!("{}: the arguments are not JSON", Code::MALFORMED),
        &Code::TOOL_NOT_FOUND.to_string(),
    ]
    .into_iter()
    .enumerate()
    {
        let message = &ran["messages"][index];
        assert_eq!(message["role"], json!("tool"));
        assert_eq!(message["tool_call_id"], json!(format!("call_{index}")));
        assert!(
            message["content"].as_str().unwrap().starts_with(begins),
            "{message}"
        );
    }
    assert_eq!(
        stack
            .admin_request("POST", "/v1/tool-calls", chat_completion("first", &calls))
            .await,
        ran
    );
    assert_eq!(stack.effects().len(), 2);
    stack
        .admin_request("POST", "/v1/tool-calls", chat_completion("second", &calls))
        .await;
    assert_eq!(stack.effects().len(), 4);

    let bare = &chat_completion("", &calls)["choices"][0]["message"];
    for (query, body, status) in [
        ("", bare, 400),
        ("", &json!({"a": 1}), 400),
        ("?reply_id=r", bare, 200),
        ("?reply_id=r", bare, 200),
    ] {
        assert_eq!(
            stack
                .http_request(&stack.key, "POST", &format!("/v1/tool-calls{query}"), body)
                .await
                .0,
            status
        );
    }
    assert_eq!(stack.effects().len(), 6);
}

#[tokio::test]
async fn each_api_has_its_own_shapes() {
    let stack = Stack::start().await;
    let schema = json!({"type": "object", "properties": {}});
    let description = "Returns its parameters unchanged.";
    for (format, tool) in [
        (
            "openai",
            json!({
                "type": "function",
                "function": {"name": "echo", "description": description, "parameters": schema},
            }),
        ),
        (
            "openai_responses",
            json!({
                "type": "function",
                "name": "echo",
                "description": description,
                "parameters": schema,
                "strict": false,
            }),
        ),
        (
            "anthropic",
            json!({"name": "echo", "description": description, "input_schema": schema}),
        ),
        (
            "gemini",
            json!({"name": "echo", "description": description, "parametersJsonSchema": schema}),
        ),
    ] {
        assert_eq!(
            stack
                .admin_request("GET", &format!("/v1/tools?format={format}"), json!({}))
                .await["items"][1],
            tool
        );
    }
    let reply = json!({
        "id": "r",
        "output": [
            {"type": "reasoning"},
            {"type": "function_call", "call_id": "c", "name": "echo", "arguments": "{}"},
        ],
    });
    assert_eq!(
        stack.admin_request("POST", "/v1/tool-calls", reply).await["messages"],
        json!([{"type": "function_call_output", "call_id": "c", "output": "{}"}])
    );
    let reply = json!({
        "id": "m",
        "content": [{"type": "tool_use", "id": "u", "name": "absent", "input": {}}],
    });
    let result =
        stack.admin_request("POST", "/v1/tool-calls", reply).await["messages"][0]["content"][0]
            .clone();
    assert_eq!(result["tool_use_id"], json!("u"));
    assert_eq!(result["is_error"], json!(true));

    let message =
        json!({"role": "assistant", "function_call": {"name": "echo", "arguments": r#"{"a": 1}"#}});
    let reply =
        json!({"id": "f", "choices": [{"finish_reason": "function_call", "message": message}]});
    assert_eq!(
        stack.admin_request("POST", "/v1/tool-calls", reply).await["messages"],
        json!([{"role": "function", "name": "echo", "content": r#"{"a":1}"#}])
    );

    let parts = json!([
        {"functionCall": {"name": "echo", "args": {"a": 1}}},
        {"functionCall": {"id": "g", "name": "absent"}},
    ]);
    let reply = json!({
        "responseId": "g",
        "candidates": [{"finishReason": "STOP", "content": {"parts": parts}}],
    });
    let parts =
        stack.admin_request("POST", "/v1/tool-calls", reply).await["messages"][0]["parts"].take();
    assert_eq!(
        parts[0],
        json!({"functionResponse": {"name": "echo", "response": {"output": r#"{"a":1}"#}}})
    );
    assert_eq!(parts[1]["functionResponse"]["id"], "g");
    assert!(
        parts[1]["functionResponse"]["response"]["error"]
            .as_str()
            .unwrap()
            .starts_with(&Code::TOOL_NOT_FOUND.to_string())
    );
}

#[tokio::test]
async fn a_half_written_call_does_not_run_and_an_unknown_shape_is_refused() {
    let stack = Stack::start().await;
    stack.add_logging_tool("save", json!({})).await;
    let call = |id, input| json!({"type": "tool_use", "id": id, "name": "save", "input": input});
    let content = [
        call("whole", json!({"path": "a", "text": "b"})),
        call("half", json!({"path": "c"})),
    ];
    let ran = stack
        .admin_request(
            "POST",
            "/v1/tool-calls",
            json!({"id": "m", "stop_reason": "max_tokens", "content": content}),
        )
        .await;
    let told = &ran["messages"][0]["content"][1];
    assert!(
        told["is_error"] == true
            && told["content"][0]["text"]
                .as_str()
                .unwrap()
                .contains("cut off"),
        "{told}"
    );
    assert_eq!(
        ran["calls"][1],
        json!({"call_id": "half", "invocation_id": null, "status": "error"})
    );

    let content = [
        call("known", json!({})),
        json!({"toolUse": {"name": "save", "input": {}}}),
    ];
    let (status, _) = stack
        .http_request(
            &stack.key,
            "POST",
            "/v1/tool-calls",
            json!({"id": "n", "content": content}),
        )
        .await;
    assert_eq!(status, 400);
    assert_eq!(stack.effects(), [r#"{"path":"a","text":"b"}"#]);
}

#[tokio::test]
async fn keys_that_an_api_refuses_are_renamed_and_mapped_back() {
    let stack = Stack::start().await;
    let schema = json!({
        "required": ["$top"],
        "properties": {
            "$top": {"type": "integer"},
            "rows": {"items": {"$ref": "#/$defs/row"}},
            "labels": {"type": "object"},
        },
        "$defs": {"row": {"properties": {"filter[id]": {"type": "array"}}}},
    });
    stack
        .add_logging_tool("a_list", json!({"parameters_schema": schema}))
        .await;
    let listed = stack
        .admin_request("GET", "/v1/tools?format=openai", json!({}))
        .await;
    let shown = &listed["items"][0]["function"]["parameters"];
    assert_eq!(shown["required"], json!(["top"]));
    assert_eq!(
        shown["$defs"]["row"]["properties"]["filter_id"]["items"],
        json!({})
    );

    let arguments = concat!(
        r#"{"top": 18446744073709551617, "rows": [{"filter_id": [1.10]}], "#,
        r#""labels": {"top": "top"}}"#
    );
    stack
        .admin_request(
            "POST",
            "/v1/tool-calls",
            chat_completion("r", &[("a_list", arguments)]),
        )
        .await;
    assert_eq!(
        stack.effects(),
        [r#"{"$top":18446744073709551617,"rows":[{"filter[id]":[1.10]}],"labels":{"top":"top"}}"#]
    );
}

#[tokio::test]
async fn a_catalogue_too_long_for_an_api_is_offered_as_search_and_call() {
    let stack = Stack::start().await;
    let key = stack
        .new_key(json!({"tools": ["shelf_*", "call_tool"]}))
        .await;
    let names = async |query: &str| -> Vec<String> {
        let (status, page) = stack
            .http_request(&key, "GET", &format!("/v1/tools?{query}"), "")
            .await;
        assert_eq!(status, 200, "{page}");
        assert_eq!(page["next_cursor"], Value::Null, "{page}");
        let name = |tool: &Value| {
            tool.get("function").unwrap_or(tool)["name"]
                .as_str()
                .unwrap()
                .to_owned()
        };
        page["items"].as_array().unwrap().iter().map(name).collect()
    };
    for number in 0..128 {
        stack
            .add_logging_tool(&format!("shelf_{number}"), json!({}))
            .await;
    }
    assert_eq!(names("format=openai").await.len(), 128);
    stack.add_logging_tool("shelf_of_atlases", json!({})).await;
    assert_eq!(names("format=openai").await, ["call_tool", "search_tools"]);
    assert_eq!(
        names("format=anthropic&tools=search").await,
        ["call_tool", "search_tools"]
    );
    assert_eq!(names("format=openai&tools=all").await.len(), 129);
    assert_eq!(names("format=anthropic").await.len(), 129);

    let calls = [
        (
            "search_tools",
            r#"{"query": "shelf_of_atlases", "limit": 1}"#,
        ),
        (
            "call_tool",
            r#"{"tool_id": "shelf_of_atlases", "parameters": {"n": 1.10}}"#,
        ),
        ("call_tool", r#"{"tool_id": "echo"}"#),
    ];
    let (_, ran) = stack
        .http_request(&key, "POST", "/v1/tool-calls", chat_completion("r", &calls))
        .await;
    let told = |place: usize| ran["messages"][place]["content"].as_str().unwrap();
    assert!(told(0).contains(r#""tool_id":"shelf_of_atlases""#), "{ran}");
    assert_eq!(told(1), r#"{"n":1.10}"#);
    assert_eq!(ran["calls"][2]["status"], json!("permission_denied"));

    stack.add_logging_tool("call_tool", json!({})).await;
    assert_eq!(names("format=openai").await, ["call_tool_", "search_tools"]);
    let calls = [
        ("call_tool", r#"{"own": 1}"#),
        ("call_tool_", r#"{"tool_id": "shelf_0"}"#),
    ];
    let (_, ran) = stack
        .http_request(&key, "POST", "/v1/tool-calls", chat_completion("s", &calls))
        .await;
    assert_eq!(
        [
            &ran["messages"][0]["content"],
            &ran["messages"][1]["content"]
        ],
        [r#"{"own":1}"#, "{}"]
    );
}

#[tokio::test]
async fn a_model_gets_an_mcp_tools_data_and_not_only_its_summary() {
    let stack = Stack::start().await;
    stack.add_simple_server(json!({})).await;
    let result = json!({
        "content": [{"type": "text", "text": "Found 1 order."}],
        "structuredContent": {"id": 7},
    });
    let arguments = json!({"steps": [["result", result]]}).to_string();
    let ran = stack
        .admin_request(
            "POST",
            "/v1/tool-calls",
            chat_completion("r", &[("s__t", &arguments)]),
        )
        .await;
    assert_eq!(ran["messages"][0]["content"], "Found 1 order.\n{\"id\":7}");
}

/// Responds like [`mock_model`], in Gemini's format.
fn mock_gemini(request: &Value) -> axum::response::Response {
    let declarations = request["tools"][0]["functionDeclarations"]
        .as_array()
        .unwrap();
    assert!(declarations.iter().any(|tool| tool["name"] == "echo"));
    let part = match request["contents"].as_array().unwrap().get(2) {
        Some(last) => {
            let output = &last["parts"][0]["functionResponse"]["response"]["output"];
            json!({"text": format!("heard {output}")})
        }
        None => {
            json!({
                "functionCall": {"name": "echo", "args": {"city": "Oslo"}},
                "thoughtSignature": "c2ln",
            })
        }
    };
    let candidate = json!({"finishReason": "STOP", "content": {"role": "model", "parts": [part]}});
    json_ok(json!({"responseId": uuid::Uuid::new_v4(), "candidates": [candidate]}))
}

/// Plays a model that calls `echo` if it was offered, and then repeats what the last message held.
fn mock_model(seen: &RecordedRequest) -> axum::response::Response {
    let request = seen.json();
    if seen.uri.path().ends_with(":generateContent") {
        return mock_gemini(&request);
    }
    let messages = request["messages"].as_array().unwrap();
    let name = "echo";
    assert!(
        request["tools"]
            .as_array()
            .unwrap()
            .iter()
            .any(|tool| tool["name"] == name || tool["function"]["name"] == name)
    );
    let heard =
        (messages.len() > 1).then(|| format!("heard {}", messages[messages.len() - 1]["content"]));
    let mut reply = chat_completion(
        &uuid::Uuid::new_v4().to_string(),
        &[(name, r#"{"city": "Oslo"}"#)],
    );
    if seen.uri.path().ends_with("/messages") {
        let call = json!({"type": "tool_use", "id": "u", "name": name, "input": {"city": "Oslo"}});
        let (block, stop_reason) = heard.map_or((call, "tool_use"), |text| {
            (json!({"type": "text", "text": text}), "end_turn")
        });
        reply = json!({
            "id": reply["id"],
            "type": "message",
            "role": "assistant",
            "model": "m",
            "content": [block],
            "stop_reason": stop_reason,
            "usage": {"input_tokens": 1, "output_tokens": 1},
        });
    } else if let Some(text) = heard {
        reply["choices"][0] = json!({
            "index": 0,
            "finish_reason": "stop",
            "message": {"role": "assistant", "content": text},
        });
    }
    json_ok(reply)
}

#[tokio::test]
async fn loops_on_the_vendors_own_packages_work() {
    let stack = Stack::start().await;
    let vendor = MockUpstream::start(mock_model).await;
    let wheels = [
        "openai==3.76.1",
        "anthropic==2.25.0",
        "google-genai==3.12.0",
        "httpx",
    ];
    for example in ["openai_loop", "anthropic_loop", "gemini_loop"] {
        let mut python = python_with_wheels(&wheels).await;
        python
            .args([&format!("tests/partners/{example}.py"), "m", "Where?"])
            .env("TOOLBUS_URL", &stack.coordinator.url)
            .env("TOOLBUS_KEY", &stack.key);
        for name in ["OPENAI", "ANTHROPIC"] {
            python
                .env(format!("{name}_BASE_URL"), &vendor.url)
                .env(format!("{name}_API_KEY"), "unused");
        }
        python
            .env("GOOGLE_GEMINI_BASE_URL", &vendor.url)
            .env("GEMINI_API_KEY", "unused");
        let output = python.output().await.unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(
            printed.starts_with("heard") && printed.contains("Oslo"),
            "{example}: {output:?}"
        );
    }
    assert_eq!(stack.count_executions("status = 'success'").await, 3);
}
