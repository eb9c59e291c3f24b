//! Schemas, manifests, policies and expressions whose evaluation needs too much memory or time.

use serde_json::{Value, json};
use toolbus_client::{Code, Request, Response};

use super::{assert_unharmed, start_resource_limited};
use crate::support::{Stack, TEST_TIMEOUT};

#[tokio::test]
async fn a_mistake_at_the_bottom_of_a_recursive_choice_is_pointed_at() {
    let stack = start_resource_limited().await;
    let part = json!({"$ref": "#/$defs/part"});
    let choices = ["and", "or", "not"].map(|name| {
        json!({
            "type": "object",
            "properties": {"op": {"const": name}, "of": {"items": part}},
        })
    });
    let choices = json!([choices[0], choices[1], choices[2], {"type": "string"}]);
    register_schema(
        &stack,
        json!({"properties": {"where": part}, "$defs": {"part": {"anyOf": choices}}}),
    )
    .await;
    let nested = |bottom| {
        json!({
            "where": (0..13).fold(bottom, |inner, _| json!({"op": "not", "of": [inner]})),
        })
    };
    for response in call_over_http_and_bus(&stack, "t", nested(json!(7))).await {
        let error = response.error.unwrap();
        assert_eq!(error.code, Code::SCHEMA_VIOLATION);
        assert_eq!(
            error.details["errors"][0]["pointer"],
            format!("/where{}", "/of/0".repeat(13))
        );
    }
    assert_eq!(stack.call("t", nested(json!("a term"))).await.error, None);
    assert_unharmed(&stack).await;
}

#[tokio::test]
async fn a_schema_that_needs_too_much_ends_only_its_own_call() {
    let stack = start_resource_limited().await;
    // Each error would carry its own copy of the choices.
    let choices = Vec::from_iter((0..20_000).map(|number| format!("choice {number}")));
    register_schema(
        &stack,
        json!({"properties": {"picks": {"items": {"enum": choices}}}}),
    )
    .await;
    for response in call_over_http_and_bus(&stack, "t", json!({"picks": vec![0; 1000]})).await {
        let error = response.error.unwrap();
        assert!(
            [Code::RESOURCE_LIMIT, Code::SCHEMA_VIOLATION].contains(&error.code)
                && !error.retryable,
            "{error}"
        );
    }
    assert_eq!(
        stack.call("t", json!({"picks": ["choice 7"]})).await.error,
        None
    );

    let patterns = Vec::from_iter(
        (0..2000).map(|number| json!({"pattern": format!("\\p{{L}}{{100}}{number}")})),
    );
    let manifest = stack.shell_manifest(
        "patterns",
        "true",
        json!({"parameters_schema": {"allOf": patterns}}),
    );
    let (status, answer) = stack
        .http_request(&stack.key, "POST", "/v1/tools", manifest)
        .await;
    assert_eq!(status, 422, "{answer}");
    assert_eq!(
        answer["error"]["code"],
        json!(Code::RESOURCE_LIMIT),
        "{answer}"
    );
    let manifest = stack.shell_manifest(
        "parts",
        "true",
        json!({"parameters_schema": {"examples": vec![0; 180_000]}}),
    );
    let (status, answer) = stack
        .http_request(&stack.key, "POST", "/v1/tools", manifest)
        .await;
    assert!(
        [413, 422].contains(&status) && answer["error"]["details"]["limit"].is_string(),
        "{answer}"
    );
    assert_unharmed(&stack).await;
}

#[tokio::test]
async fn yaml_that_expands_is_refused() {
    let stack = start_resource_limited().await;
    let mut yaml = format!(
        "tool_id: t\ndescription: d\nrun: {{kind: builtin, name: echo}}\n\
         parameters_schema:\n  a0: &a0 {}\n",
        "x".repeat(100_000)
    );
    for level in 1..9 {
        yaml += &format!(
            "  a{level}: &a{level} [{}]\n",
            vec![format!("*a{}", level - 1); 9].join(", ")
        );
    }
    let (status, answer) = stack
        .http_request(&stack.key, "POST", "/v1/tools", yaml)
        .await;
    assert_eq!(status, 422, "{answer}");
    assert_eq!(answer["error"]["retryable"], json!(false), "{answer}");
    assert_unharmed(&stack).await;
}

#[tokio::test]
async fn a_policy_that_needs_too_much_memory_or_time_denies_the_call() {
    let stack = start_resource_limited().await;
    let nested: String = (1..=8)
        .map(|level| {
            format!(
                "a{level} := [{}]\n",
                vec![format!("a{}", level - 1); 8].join(", ")
            )
        })
        .collect();
    for (rules, expected_text) in [
        (
            r#"deny if count(replace(input.parameters.a, "x", input.parameters.a)) < 0"#.to_owned(),
            "MiB of memory",
        ),
        (
            format!(
                "deny if {{\na0 := input.parameters.a\n{nested}count(json.marshal(a8)) < 0\n}}"
            ),
            "evaluating the policies",
        ),
    ] {
        stack.put_policy("p", &rules).await;
        for response in
            call_over_http_and_bus(&stack, "echo", json!({"a": "x".repeat(60_000)})).await
        {
            let error = response.error.unwrap();
            assert!(
                error.code == Code::NOT_ALLOWED && error.message.contains(expected_text),
                "{error}"
            );
        }
    }
    stack
        .put_policy("p", "deny if input.parameters.a == 1")
        .await;
    assert_eq!(stack.call("echo", json!({"a": 2})).await.error, None);
    assert_unharmed(&stack).await;
}

#[tokio::test]
async fn an_expression_that_doubles_is_refused_within_a_small_budget() {
    let stack = start_resource_limited().await;
    let doubling = format!("${{parameters{}}}", "|[@,@]".repeat(30));
    let plan = json!({
        "steps": {"a": {"tool_id": "echo", "parameters": {"all": doubling}}},
        "parameters": {"a": 1},
    });
    let before = stack.coordinator.peak_megabytes();
    stack
        .add_logging_tool("locked", json!({"lock": doubling}))
        .await;
    for response in [
        stack.call("workflow", plan).await,
        stack.call("locked", json!({"a": 1})).await,
    ] {
        let error = response.error.unwrap();
        assert!(
            error
                .message
                .contains("the limit for what it reads is 16 MiB")
                && !error.retryable,
            "{error}"
        );
    }
    assert!(stack.coordinator.peak_megabytes() < before + 100);
    assert_unharmed(&stack).await;
}

/// Registers the tool `t` with this parameter schema. It is a workflow, so that only the schema can
/// use much memory.
async fn register_schema(stack: &Stack, schema: Value) {
    let run = json!({"kind": "workflow", "steps": {"only": {"tool_id": "echo", "parameters": {}}}});
    stack
        .register(json!({
            "tool_id": "t",
            "description": "For a test.",
            "parameters_schema": schema,
            "run": run,
        }))
        .await;
}

async fn call_over_http_and_bus(stack: &Stack, tool_id: &str, parameters: Value) -> [Response; 2] {
    let request = Request::new(tool_id, parameters);
    [
        stack.http.submit(&request, TEST_TIMEOUT).await.unwrap(),
        stack.send(request).await,
    ]
}
