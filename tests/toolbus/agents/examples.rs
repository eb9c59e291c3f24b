//! The agents of `examples/agents/`, with their providers' packages and a mock of OpenAI's API.

use axum::response::Response;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::support::{
    CHECKOUT, MockUpstream, RecordedRequest, Stack, eventually, json_ok, node_command,
    npm_packages_dir, python_with_sdk, stdout_of,
};

/// Plays a model behind the Responses API, which makes one call and then repeats its result.
pub fn mock_model(name: &'static str, arguments: Value) -> impl Fn(&RecordedRequest) -> Response {
    move |seen| {
        let request = seen.json();
        let mut tools = request["tools"].as_array().unwrap().iter();
        assert!(tools.any(|tool| tool["name"] == name), "{request}");
        let last = request["input"].as_array().unwrap().last().unwrap();
        let id = uuid::Uuid::new_v4().simple();
        let item = match last["output"].as_str() {
            Some(output) => json!({
                "type": "message",
                "id": format!("msg_{id}"),
                "role": "assistant",
                "status": "completed",
                "content": [{"type": "output_text", "text": output, "annotations": []}],
            }),
            None => json!({
                "type": "function_call",
                "id": format!("fc_{id}"),
                "call_id": format!("call_{id}"),
                "name": name,
                "arguments": arguments.to_string(),
                "status": "completed",
            }),
        };
        json_ok(json!({
            "id": format!("resp_{id}"),
            "object": "response",
            "created_at": 1,
            "model": "m",
            "status": "completed",
            "output": [item],
        }))
    }
}

pub fn vendor_variables(vendor: &MockUpstream) -> [(&'static str, &str); 2] {
    [
        ("OPENAI_BASE_URL", &vendor.url),
        ("OPENAI_API_KEY", "unused"),
    ]
}

async fn example(file: &str) -> Command {
    let path = format!("{CHECKOUT}/examples/agents/{file}");
    if file.ends_with(".py") {
        let mut python = python_with_sdk().await;
        python.arg(path);
        return python;
    }
    let beside_packages = npm_packages_dir().await.join(file);
    std::fs::copy(path, &beside_packages).unwrap();
    let mut node = node_command("node").await;
    node.arg(beside_packages);
    node
}

#[tokio::test]
async fn each_example_waits_for_an_approver_and_then_answers() {
    let stack = Stack::start().await;
    stack
        .add_logging_tool("refund", json!({"requires_approval": true}))
        .await;
    let vendor = MockUpstream::start(mock_model("refund", json!({"order": "A-1"}))).await;
    for (file, model) in [
        ("pydantic_ai_agent.py", "openai:m"),
        // LangChain chooses the Responses API by the model's name.
        ("langchain_agent.py", "openai:gpt-5-pro"),
        ("openai_agents_agent.py", "m"),
        ("ai_sdk_agent.mts", "m"),
    ] {
        let mut agent = example(file).await;
        agent
            .args([model, "Refund A-1."])
            .envs(vendor_variables(&vendor));
        agent.envs(stack.client_variables(&stack.key));
        let approve = async {
            let waiting = async || stack.admin_request("GET", "/v1/approvals", json!({})).await;
            eventually("the call waits", async || {
                waiting().await["items"] != json!([])
            })
            .await;
            let id = waiting().await["items"][0]["invocation_id"].clone();
            stack.approve(id.as_str().unwrap()).await;
        };
        let (printed, ()) = tokio::join!(stdout_of(&mut agent), approve);
        assert!(
            printed.starts_with(r#"{"order":"A-1"}"#),
            "{file}: {printed}"
        );
    }
    assert_eq!(stack.effects().len(), 4);
}
