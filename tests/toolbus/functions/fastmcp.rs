//! The same functions and values through toolbus and through FastMCP.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Value, json};
use toolbus_client::Json;

use super::{CHECKOUT, add, call_with_text};
use crate::support::{Stack, python_with_wheels, result};

#[derive(Deserialize)]
struct FastMcpOutcome {
    tool_id: String,
    parameters: Json,
    /// Why toolbus is meant to answer otherwise.
    difference: Option<String>,
    properties: Vec<String>,
    required: Value,
    result: Option<Value>,
}

#[tokio::test]
async fn both_accept_and_refuse_the_same_values_and_give_the_same_results() {
    let stack = Stack::start().await;
    let folder = format!("{CHECKOUT}/tests/data/signatures");
    let mut python = python_with_wheels(&["fastmcp==4.2.12"]).await;
    let python = python.arg(format!("{folder}/run_fastmcp.py"));
    let output = python
        .env("PYTHONPATH", "sdk/python")
        .output()
        .await
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let cases: Vec<FastMcpOutcome> = serde_json::from_slice(&output.stdout).unwrap();
    let names = add(&stack, format!("{folder}/signatures.py")).await;
    let with_cases: HashSet<_> = cases.iter().map(|case| &case.tool_id).collect();
    assert!(names.len() >= 40 && names.len() == with_cases.len());

    let tools = stack.http.tools().await.unwrap();
    let mut surprises = Vec::new();
    for case in &cases {
        let tool = tools
            .iter()
            .find(|tool| tool.tool_id == case.tool_id)
            .unwrap();
        let schema = &tool.parameters_schema;
        let properties = Vec::from_iter(schema["properties"].as_object().unwrap().keys());
        assert_eq!(
            json!([properties, schema["required"]]),
            json!([case.properties, case.required]),
            "{}",
            case.tool_id
        );
        let parameters = case.parameters.as_str();
        let response = call_with_text(&stack, &case.tool_id, parameters).await;
        let ours = response.error.is_none().then(|| result(&response));
        if (ours == case.result) == case.difference.is_some() {
            surprises.push(format!(
                "{} {parameters}: {ours:?} {:?}, and FastMCP {:?}",
                case.tool_id, response.error, case.result
            ));
        }
    }
    assert!(surprises.is_empty(), "{}", surprises.join("\n"));
}
