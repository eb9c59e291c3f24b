//! Presets: what their right covers, and what they keep from their callers.

use serde_json::{Value, json};
use toolbus_client::{Code, Request, Status};

use super::{approve_next, evaluator, id_of, last_call_of, next_approval, run_as, start};
use crate::support::{Stack, code, result};

fn preset(tool_id: &str, inner: &str, parameters: Value) -> Value {
    let run = json!({"kind": "preset", "tool_id": inner, "parameters": parameters});
    json!({"tool_id": tool_id, "description": "For a test.", "run": run})
}

async fn add_post(stack: &Stack) {
    let properties = json!({
        "channel": {"type": "string"},
        "password": {"type": "string", "x-sensitive": true},
        "count": {"type": "integer"},
    });
    let schema =
        json!({"type": "object", "properties": properties, "required": ["channel", "count"]});
    stack
        .add_logging_tool("post", json!({"parameters_schema": schema}))
        .await;
}

#[tokio::test]
async fn the_caller_needs_only_the_preset_and_cannot_send_what_it_fixes() {
    let stack = start(|builder| builder).await;
    add_post(&stack).await;
    stack
        .register(preset("to_ops", "post", json!({"channel": "ops"})))
        .await;
    let key = stack.new_key(json!({"tools": ["to_ops"]})).await;
    let call = async |tool_id, parameters| {
        stack
            .call_as(&key, tool_id, json!({"parameters": parameters}))
            .await
    };

    let posted = call("to_ops", json!({"count": "2"})).await;
    assert_eq!(result(&posted), json!({"count": 2, "channel": "ops"}));
    assert_eq!(posted.execution_metadata.repaired, ["/count"]);
    for bad in [json!({"count": 1, "channel": "all"}), json!({}), json!([1])] {
        assert_eq!(code(&call("to_ops", bad).await), Code::SCHEMA_VIOLATION);
    }
    assert_eq!(code(&call("post", json!({})).await), Code::NOT_ALLOWED);
    assert_eq!(stack.effects().len(), 1);
    let (_, shown) = stack.http_request(&key, "GET", "/v1/tools", "").await;
    let schema = &shown["items"][0]["parameters_schema"];
    assert_eq!(schema["required"], json!(["count"]));
    assert_eq!(schema["properties"].get("channel"), None);
}

#[tokio::test]
async fn a_presets_right_covers_neither_the_inner_calls_children_nor_its_fallback() {
    let stack = start(|builder| builder).await;
    stack.register(evaluator("caller", json!({}))).await;
    let more = json!({"side_effects": "read", "fallback": "write"});
    stack.add_shell_tool("failing", "exit 1", more).await;
    stack
        .register(preset("p_caller", "caller", json!({})))
        .await;
    stack
        .register(preset("p_failing", "failing", json!({})))
        .await;
    let key = stack.new_key(json!({"tools": ["p_*"]})).await;

    let children = "result = [code_of('write'), code_of('caller', {'code': ''})]";
    let called = run_as(&stack, &key, "p_caller", children).await;
    assert_eq!(result(&called), json!(["E3209", "E3209"]));
    let failed = stack.call_as(&key, "p_failing", json!({})).await;
    let refusal = &failed.error.unwrap().details["fallback_refused"];
    assert!(refusal.as_str().unwrap().starts_with("E3209"), "{refusal}");
    assert_eq!(stack.effects(), [""; 0]);
}

#[tokio::test]
async fn the_inner_tools_policies_approval_and_hooks_apply_and_a_cancel_reaches_it() {
    let stack = start(|builder| builder).await;
    stack
        .register(preset("small", "refund", json!({"limit": 5})))
        .await;
    let rule = r#"deny contains "no" if { input.tool.tool_id == "refund"; input.parameters.bad }"#;
    stack.put_policy("p", rule).await;
    let script = r#"echo '{"parameters": {"hooked": true}}'"#;
    stack.add_shell_tool("rewrite", script, json!({})).await;
    let hook = json!({"tools": ["refund"], "when": "before", "tool_id": "rewrite"});
    stack.admin_request("PUT", "/v1/hooks/h", hook).await;
    let key = stack.new_key(json!({"tools": ["small"]})).await;

    let denied = stack
        .call_as(&key, "small", json!({"parameters": {"bad": true}}))
        .await;
    assert_eq!(code(&denied), Code::NOT_ALLOWED);
    let (approved, ()) = tokio::join!(
        stack.call_as(&key, "small", json!({})),
        approve_next(&stack)
    );
    assert_eq!(result(&approved), json!({"hooked": true}));
    assert!(approved.execution_metadata.parameters_rewritten);

    let id = stack.submit(Request::new("small", json!({}))).await;
    let approval = next_approval(&stack).await;
    stack
        .admin_request("POST", &format!("/v1/executions/{id}/cancel"), json!({}))
        .await;
    for id in [&id, id_of(&approval)] {
        assert_eq!(stack.wait_for_outcome(id).await.status, Status::Cancelled);
    }
}

#[tokio::test]
async fn a_fixed_sensitive_value_reaches_only_the_tool() {
    let stack = start(|builder| builder).await;
    add_post(&stack).await;
    let manifest = preset(
        "to_ops",
        "post",
        json!({"channel": "ops", "password": "hunter-two"}),
    );
    stack.register(manifest.clone()).await;
    let key = stack.new_key(json!({})).await;
    let posted = stack
        .call_as(&key, "to_ops", json!({"parameters": {"count": 1}}))
        .await;
    assert!(stack.effects()[0].contains("hunter-two"));
    assert!(posted.execution_metadata.masked);

    let inner = last_call_of(&stack, "post").await;
    let asked = json!({"parameters": {"invocation_id": inner}});
    let exported = stack
        .admin_request("GET", "/v1/tools/to_ops/manifest", json!({}))
        .await;
    let stored = sqlx::query_scalar("SELECT string_agg(definition, '') FROM tools");
    let stored: String = stored.fetch_one(&mut stack.database().await).await.unwrap();
    let seen = json!([
        posted,
        stack
            .http_request(&key, "GET", &format!("/v1/executions/{inner}"), "")
            .await,
        stack.call_as(&key, "get_result", asked).await,
        exported,
        stored,
    ]);
    assert!(!seen.to_string().contains("hunter-two"), "{seen}");

    // Neither the manifest as it was written nor as it was exported is a new version.
    for same in [manifest, exported.clone()] {
        let registered = stack.admin_request("POST", "/v1/tools", same).await;
        assert_eq!(registered["created"], false);
    }
    let mut redirected = exported;
    redirected["run"]["tool_id"] = "echo".into();
    let (_, refusal) = stack
        .http_request(&stack.key, "POST", "/v1/tools", redirected)
        .await;
    assert_eq!(refusal["error"]["details"]["field"], "run.sealed");
}

#[tokio::test]
async fn a_sealed_value_gets_out_neither_through_a_step_nor_in_a_file() {
    let stack = start(|builder| builder).await;
    stack.register(evaluator("caller", json!({}))).await;
    stack
        .register(preset("sealed", "caller", json!({"secret": "hunter-two"})))
        .await;
    let key = stack.new_key(json!({})).await;
    let passed_on = run_as(&stack, &key, "sealed", "call('echo', {'word': secret})").await;
    assert_eq!(passed_on.error, None);
    let path = format!("/v1/executions/{}", last_call_of(&stack, "echo").await);
    let (_, step) = stack.http_request(&key, "GET", &path, "").await;
    assert_eq!(
        (&step["status"], &step["result"]),
        (&json!("success"), &json!("[secret]"))
    );

    let write = |text| format!("open(os.environ['TOOLBUS_OUT'] + '/f.txt', 'w').write({text})");
    let leaking = run_as(&stack, &key, "sealed", &write("secret")).await;
    assert_eq!(
        (code(&leaking), leaking.artifacts.len()),
        (Code::TOOL_FAILED, 0)
    );
    let harmless = run_as(&stack, &key, "sealed", &write("'a report'")).await;
    let path = format!("/v1/artifacts/{}", harmless.artifacts[0].id);
    assert_eq!(
        stack.http_request(&key, "GET", &path, "").await.1,
        "a report"
    );
}

#[tokio::test]
async fn a_fixed_field_that_the_tool_would_not_take_is_refused_at_registration() {
    let stack = start(|builder| builder).await;
    add_post(&stack).await;
    for (fixed, named) in [
        (json!({"chanel": "ops"}), "chanel"),
        (json!({"count": "many"}), "/count"),
    ] {
        let manifest = preset("to_ops", "post", fixed);
        let (_, body) = stack
            .http_request(&stack.key, "POST", "/v1/tools", manifest)
            .await;
        assert_eq!(body["error"]["code"], "E3008", "{body}");
        assert!(
            body["error"]["message"].as_str().unwrap().contains(named),
            "{body}"
        );
    }
}
