//! Hooks: what they may do to a call, and what no caller gets around.

use serde_json::{Value, json};
use toolbus_client::{Code, Request, Status};

use super::{error_of, id_of, last_call_of, may_have_acted, next_approval, start};
use crate::support::{Stack, add_python_tool, code, eventually, result};

/// Evaluates the judged call's parameter `before` or `after` as its answer, and logs its input.
const JUDGE: &str = r#"
import json, os, time
def run(parameters):
    with open(os.environ["DIR"] + "/judged", "a") as log:
        print(json.dumps(parameters), file=log)
    answer = parameters["parameters"].get("after" if "result" in parameters else "before", "{}")
    while answer == "wait" and not os.path.exists(os.environ["DIR"] + "/gate"):
        time.sleep(0.02)
    return {} if answer == "wait" else eval(answer, {"input": parameters})
"#;

async fn stack_with_hook(when: &str, tools: &[&str]) -> Stack {
    let stack = start(|builder| builder).await;
    add_python_tool(&stack, "judge", JUDGE, json!({"side_effects": "read"})).await;
    put_hook(&stack, &stack.key, "h", when, tools).await;
    stack
}

async fn put_hook(stack: &Stack, key: &str, name: &str, when: &str, tools: &[&str]) {
    let hook = json!({"tools": tools, "when": when, "tool_id": "judge"});
    let (status, body) = stack
        .http_request(key, "PUT", &format!("/v1/hooks/{name}"), hook)
        .await;
    assert_eq!(status, 200, "{body}");
}

fn judged(stack: &Stack) -> Vec<Value> {
    let log = std::fs::read_to_string(stack.effects.path().join("judged")).unwrap_or_default();
    log.lines().map(|line| line.parse().unwrap()).collect()
}

#[tokio::test]
async fn a_hook_that_denies_or_fails_keeps_the_tool_from_running() {
    let stack = stack_with_hook("before", &["write"]).await;
    for answer in [
        "{'deny': 'not today'}",
        "1 / 0",
        "None",
        "{'allow': True}",
        "{'result': 1}",
    ] {
        let denied = stack.call("write", json!({"before": answer})).await;
        assert_eq!(code(&denied), Code::HOOK_DENIED, "{answer}");
        assert_eq!(denied.status, Status::PermissionDenied);
        let error = error_of(&denied);
        assert_eq!(error.details["tool_ran"], false);
        assert_eq!(error.message.contains("not today"), answer.contains("deny"));
    }
    assert_eq!(stack.effects(), [""; 0]);
    let passed = stack.call("write", json!({})).await;
    assert_eq!(result(&passed), json!({}));
    assert!(!passed.execution_metadata.parameters_rewritten);

    // A tool without a hook has its one row, and waits for nothing.
    let rows = stack.count_executions("true").await;
    stack.call("echo", json!({})).await;
    assert_eq!(stack.count_executions("true").await, rows + 1);
    let waited = "tool_id = 'echo' AND (wait IS NOT NULL OR awaits_hooks)";
    assert_eq!(stack.count_executions(waited).await, 0);
}

#[tokio::test]
async fn changed_parameters_are_validated_judged_and_approved_as_changed() {
    let stack = stack_with_hook("before", &["pay"]).await;
    let schema = json!({"type": "object", "properties": {"amount": {"type": "integer"}}});
    stack
        .add_logging_tool("pay", json!({"parameters_schema": schema}))
        .await;
    let rules = "deny contains \"too much\" if input.parameters.amount > 100\n\
        require_approval contains \"much\" if input.parameters.amount > 10";
    stack.put_policy("p", rules).await;
    let to = |amount: &str| {
        let before = format!("{{'parameters': {{'amount': {amount}}}}}");
        Request::new("pay", json!({"amount": 1, "before": before}))
    };

    assert_eq!(
        code(&stack.send(to("'lots'")).await),
        Code::SCHEMA_VIOLATION
    );
    assert_eq!(code(&stack.send(to("101")).await), Code::NOT_ALLOWED);
    let id = stack.submit(to("11")).await;
    let approval = next_approval(&stack).await;
    assert_eq!(approval["parameters"], json!({"amount": 11}));
    stack.approve(id_of(&approval)).await;
    let paid = stack.wait_for_outcome(&id).await;
    assert_eq!(result(&paid), json!({"amount": 11}));
    assert!(paid.execution_metadata.parameters_rewritten);
    assert_eq!(judged(&stack).len(), 3, "each call is judged once");
}

#[tokio::test]
async fn a_result_that_a_hook_has_not_passed_reaches_no_caller_and_no_later_step() {
    let stack = stack_with_hook("after", &["leak", "batch"]).await;
    let script = r#"echo sesame >&2; echo sesame > "$TOOLBUS_OUT/f"; echo '"sesame"'"#;
    stack.add_shell_tool("leak", script, json!({})).await;
    let deny = json!({"after": "{'deny': 'a secret'}"});

    let denied = stack.call("leak", deny.clone()).await;
    assert_eq!(code(&denied), Code::HOOK_DENIED);
    assert_eq!(error_of(&denied).details["tool_ran"], true);
    assert!(may_have_acted(&denied) && denied.artifacts.is_empty());
    let waiting = stack
        .submit(Request::new("leak", json!({"after": "wait"})))
        .await;
    stack.wait_until_waiting_for(&waiting, "after_hooks").await;
    let hook_call = last_call_of(&stack, "judge").await;
    for id in [&denied.invocation_id.unwrap(), &waiting, &hook_call] {
        let shown = stack
            .admin_request("GET", &format!("/v1/executions/{id}"), json!({}))
            .await;
        assert!(!shown.to_string().contains("sesame"), "{shown}");
    }
    let steps = json!({
        "a": {"tool_id": "leak", "parameters": deny, "on_error": "continue"},
        "b": {"tool_id": "write", "parameters": {"got": "${steps.a}"}},
    });
    stack.call("workflow", json!({"steps": steps})).await;
    assert!(!stack.effects()[0].contains("sesame"));

    let rewrite = "{'result': input['result'][:2]}";
    let rewritten = stack.call("leak", json!({"after": rewrite})).await;
    assert_eq!(result(&rewritten), "se");
    assert!(rewritten.execution_metadata.result_rewritten);
    let batch = stack
        .call("batch", json!({"calls": [{"tool_id": "echo"}]}))
        .await;
    assert_eq!(batch.error, None);
    assert_eq!(judged(&stack).pop().unwrap()["tool_id"], "batch");

    // Another coordinator takes up the call that still waits, and runs neither tool again.
    let runs = judged(&stack).len();
    let _successor = stack.kill_and_replace_coordinator().await;
    stack.open_gate();
    let passed = stack.wait_for_outcome(&waiting).await;
    assert_eq!((result(&passed), passed.attempts), (json!("sesame"), 1));
    assert_eq!(judged(&stack).len(), runs);
}

#[tokio::test]
async fn hooks_judge_cache_hits_and_only_what_they_pass_is_cached() {
    let stack = stack_with_hook("after", &["read"]).await;
    put_hook(&stack, &stack.key, "first", "before", &["read"]).await;
    let more = json!({"side_effects": "read", "cache": {"ttl_seconds": 600, "scope": "tenant"}});
    stack.add_logging_tool("read", more).await;
    let only_for_a =
        json!({"after": "{} if input['agent']['agent_did'] == 'a' else {'deny': 'no'}"});
    let call = async |agent| {
        let more = json!({"agent_did": agent, "parameters": only_for_a});
        stack.call_as(&stack.key, "read", more).await
    };

    assert_eq!(code(&call("b").await), Code::HOOK_DENIED);
    let [first, second] = [call("a").await, call("a").await];
    assert_eq!((first.cached, second.cached), (false, true));
    let hit = call("b").await;
    assert_eq!(error_of(&hit).details["tool_ran"], false);
    assert_eq!((stack.effects().len(), judged(&stack).len()), (2, 8));
}

#[tokio::test]
async fn a_hooks_call_is_hidden_fires_no_hook_and_has_its_creators_rights() {
    let stack = start(|builder| builder).await;
    add_python_tool(&stack, "judge", JUDGE, json!({})).await;
    let new_key = json!({"role": "admin", "agent_did": "a"});
    let creator = stack.admin_request("POST", "/v1/keys", new_key).await;
    let agent = stack
        .new_key(json!({"agent_did": "a", "tools": ["write"]}))
        .await;
    let hook = json!({"tools": ["*"], "when": "before", "tool_id": "judge"});
    assert_eq!(
        stack
            .http_request(&agent, "PUT", "/v1/hooks/h", hook)
            .await
            .0,
        403
    );
    put_hook(
        &stack,
        creator["key"].as_str().unwrap(),
        "h",
        "before",
        &["*"],
    )
    .await;

    let passed = stack.call_as(&agent, "write", json!({})).await;
    assert_eq!((passed.error, judged(&stack).len()), (None, 1));
    let hook_call = last_call_of(&stack, "judge").await;
    let path = format!("/v1/executions/{hook_call}");
    assert_eq!(stack.http_request(&agent, "GET", &path, "").await.0, 404);
    let (_, listed) = stack
        .http_request(&agent, "GET", "/v1/executions", "")
        .await;
    assert!(!listed.to_string().contains(&hook_call), "{listed}");

    let revoke = format!("/v1/keys/{}", creator["id"].as_str().unwrap());
    stack.admin_request("DELETE", &revoke, json!({})).await;
    let denied = stack.call_as(&agent, "write", json!({})).await;
    assert_eq!(code(&denied), Code::HOOK_DENIED);
    assert_eq!(stack.effects().len(), 1);
}

#[tokio::test]
async fn a_fallback_meets_its_own_hooks_and_the_first_tools_and_a_cancel_ends_a_wait() {
    let stack = stack_with_hook("after", &["failing"]).await;
    put_hook(&stack, &stack.key, "first", "before", &["write"]).await;
    let more = json!({"side_effects": "read", "fallback": "write"});
    stack.add_shell_tool("failing", "exit 1", more).await;
    for when in ["before", "after"] {
        let denied = stack.call("failing", json!({when: "{'deny': 'no'}"})).await;
        assert_eq!(error_of(&denied).details["when"], when);
    }
    assert_eq!(stack.effects().len(), 1);

    let asked = judged(&stack).len();
    let id = stack
        .submit(Request::new("write", json!({"before": "wait"})))
        .await;
    eventually("the hook runs", async || judged(&stack).len() > asked).await;
    stack
        .admin_request("POST", &format!("/v1/executions/{id}/cancel"), json!({}))
        .await;
    for id in [id, last_call_of(&stack, "judge").await] {
        assert_eq!(stack.wait_for_outcome(&id).await.status, Status::Cancelled);
    }
}

#[tokio::test]
async fn the_result_that_a_presets_hook_denies_cannot_be_read_from_its_inner_call() {
    let stack = stack_with_hook("after", &["narrow"]).await;
    stack
        .add_shell_tool("leak", r#"echo '"sesame"'"#, json!({}))
        .await;
    let run = json!({"kind": "preset", "tool_id": "leak"});
    stack
        .register(json!({"tool_id": "narrow", "description": "For a test.", "run": run}))
        .await;
    let denied = stack
        .call("narrow", json!({"after": "{'deny': 'no'}"}))
        .await;
    assert_eq!(code(&denied), Code::HOOK_DENIED);
    let path = format!("/v1/executions/{}", last_call_of(&stack, "leak").await);
    let inner = stack.admin_request("GET", &path, json!({})).await;
    assert_eq!(inner["result"], "[secret]");
}

#[tokio::test]
async fn a_hook_says_when_its_tool_is_gone_or_it_judges_a_name_that_no_tool_has() {
    let stack = stack_with_hook("before", &["write", "refnud", "crm_*"]).await;
    let shown = async || stack.admin_request("GET", "/v1/hooks/h", json!({})).await;
    assert_eq!(shown().await["unknown_tools"], json!(["refnud"]));
    assert_eq!(shown().await["error"], Value::Null);
    stack.command_json(&["tool", "remove", "judge"]).await;
    assert_eq!(shown().await["error"]["code"], "E3004");
}
