//! The calls that a tool's own code makes.

use futures::future::join_all;
use serde_json::{Value, json};
use toolbus_client::{Code, Request, Status};

use super::{
    approve_next, evaluator, id_of, last_call_of, mint, next_approval, run, run_as, start,
    wait_until_expired,
};
use crate::support::{Stack, code, eventually, result};

#[tokio::test]
async fn python_typescript_and_descriptor_3_call_tools_and_events_name_the_parent() {
    let stack = start(|builder| builder).await;
    stack.register(evaluator("python", json!({}))).await;
    let source = "export const run = (_, context) =>
        Promise.all([1, 2].map((n) => context.call('echo', { n })));";
    let node = json!({"kind": "node", "handler": "main.mjs:run", "files": {"main.mjs": source}});
    stack
        .register(evaluator("node", json!({"run": node})))
        .await;
    let script =
        r#"echo '{"call": {"tool_id": "echo", "parameters": {"n": 1e400}}}' >&3; head -n 1 <&3"#;
    let more = json!({"permissions": {"tools": ["echo"]}});
    stack.add_shell_tool("shell", script, more).await;

    let code = "result = [call('write', {'n': 2 ** 70}) == {'n': 2 ** 70}, \
        len(call('echo', {'text': 'x' * 5_000_000})['text'])]";
    let python = stack.send(run("python", code).with_id("parent")).await;
    assert_eq!(result(&python), json!([true, 5_000_000]));
    let child = last_call_of(&stack, "write").await;
    let event = stack
        .events
        .wait_for_event("tool.execution.completed", &child)
        .await;
    assert_eq!(event["data"]["parent_id"], "parent");
    let is_audited = async || {
        let trail = stack.admin_request("GET", "/v1/audit", json!({})).await;
        trail.to_string().contains(&child)
    };
    eventually("the child is audited", is_audited).await;

    let node = stack.call("node", json!({})).await;
    assert_eq!(result(&node), json!([{"n": 1}, {"n": 2}]));
    let shell = stack.call("shell", json!({})).await.result.unwrap();
    assert!(
        shell.as_str().contains(r#""result":{"n":1e400}"#),
        "{shell:?}"
    );
}

#[tokio::test]
async fn a_child_has_its_callers_rights_narrowed_by_every_tool_above_it() {
    let stack = start(|builder| builder).await;
    stack.register(evaluator("wide", json!({}))).await;
    let narrow = json!({"permissions": {"tools": ["echo", "wide", "batch"]}});
    stack.register(evaluator("narrow", narrow)).await;
    let none = json!({"permissions": {}});
    stack.register(evaluator("none", none)).await;
    stack
        .put_policy("p", r#"deny contains "no" if input.parameters.bad"#)
        .await;
    let key = stack.new_key(json!({"tools": ["wide", "echo"]})).await;

    let both = "result = [code_of('echo'), code_of('write'), code_of('echo', {'bad': True})]";
    let expected = json!([null, "E3209", "E3209"]);
    assert_eq!(result(&run_as(&stack, &key, "wide", both).await), expected);
    assert_eq!(result(&stack.send(run("narrow", both)).await), expected);
    let nested = format!("result = call('wide', {{'code': {both:?}}})");
    assert_eq!(result(&stack.send(run("narrow", &nested)).await), expected);
    let batch =
        "result = call('batch', {'calls': [{'tool_id': 'write'}]})['items'][0]['error']['code']";
    assert_eq!(result(&stack.send(run("narrow", batch)).await), "E3209");
    let unlisted = stack.send(run("none", "result = code_of('echo')")).await;
    assert_eq!(result(&unlisted), "E3209");
    assert_eq!(stack.effects(), [""; 0]);
}

#[tokio::test]
async fn a_repeatable_tool_that_is_not_durable_may_call_only_repeatable_tools() {
    let stack = start(|builder| builder).await;
    let reads = json!({"side_effects": "read"});
    stack.register(evaluator("reader", reads)).await;
    let durable = json!({"side_effects": "read", "durable": true});
    stack.register(evaluator("durable", durable)).await;
    let more = json!({"side_effects": "read", "fallback": "write"});
    stack.add_shell_tool("failing", "exit 1", more).await;

    let code = "result = [code_of('echo'), code_of('write'), code_of('failing'), \
        call('durable', {'code': 'result = code_of(\"write\")'})]";
    let refused = stack.send(run("reader", code)).await;
    assert_eq!(result(&refused), json!([null, "E3209", "E3108", "E3209"]));
    assert_eq!(stack.effects(), [""; 0]);
    let allowed = stack
        .send(run("durable", "result = code_of('write')"))
        .await;
    assert_eq!(result(&allowed), Value::Null);
}

#[tokio::test]
async fn depth_and_number_are_bounded() {
    let stack = start(|builder| builder).await;
    stack
        .register(evaluator("t", json!({"durable": true})))
        .await;
    let recurse = "try:\n result = 1 + call('t', {'code': code})\n\
        except ToolError as error:\n assert error.code == 'E3701'\n result = 1";
    assert_eq!(result(&stack.send(run("t", recurse)).await), 5);
    let many = "for _ in range(10_000): time.sleep(1e-6)\nresult = code_of('echo')";
    assert_eq!(result(&stack.send(run("t", many)).await), "E3102");
}

#[tokio::test]
async fn on_a_worker_of_one_slot_the_calls_of_many_waiting_tools_still_run() {
    let stack = start(|builder| builder.set("TOOLBUS_CONCURRENCY", 1)).await;
    stack.register(evaluator("plain", json!({}))).await;
    stack
        .register(evaluator("durable", json!({"durable": true})))
        .await;
    let inner =
        "result = call('batch', {'calls': [{'tool_id': 'write'}] * 2})['items'][1]['status']";
    let code = format!("result = context.gather([('plain', {{'code': {inner:?}}})] * 6)");
    let calls = ["plain", "durable", "plain", "durable"].map(|tool| stack.send(run(tool, &code)));
    for response in join_all(calls).await {
        assert_eq!(result(&response), json!(vec!["success"; 6]));
    }
    assert_eq!(stack.effects().len(), 4 * 6 * 2);
}

async fn assert_cancelled(stack: &Stack, id: &str) {
    assert_eq!(stack.wait_for_outcome(id).await.status, Status::Cancelled);
}

#[tokio::test]
async fn a_cancel_or_a_deadline_reaches_a_running_child_and_one_that_waits_for_approval() {
    let stack = start(|builder| builder).await;
    stack.add_gated_tool("slow", json!({})).await;
    stack.register(evaluator("plain", json!({}))).await;
    stack
        .register(evaluator("durable", json!({"durable": true})))
        .await;
    let code_ = "context.gather([('slow', {}), ('refund', {})])";
    for (round, tool) in ["plain", "durable"].into_iter().enumerate() {
        let parent = stack.submit(run(tool, code_)).await;
        let approval = next_approval(&stack).await;
        stack.wait_for_effects(round + 1).await;
        let path = format!("/v1/executions/{parent}/cancel");
        stack.admin_request("POST", &path, json!({})).await;
        assert_cancelled(&stack, &parent).await;
        assert_cancelled(&stack, id_of(&approval)).await;
        assert_cancelled(&stack, &last_call_of(&stack, "slow").await).await;
    }
    for tool in ["plain", "durable"] {
        let request = json!({
            "tool_id": tool,
            "parameters": {"code": "call('refund')"},
            "resource_limits": {"timeout_seconds": 4},
        });
        let request = Request::read(request.to_string().as_bytes()).unwrap();
        assert_eq!(code(&stack.send(request).await), Code::TIMEOUT);
        assert_cancelled(&stack, &last_call_of(&stack, "refund").await).await;
    }
    stack.wait_until_no_tool_runs().await;
}

#[tokio::test]
async fn once_a_token_has_expired_only_its_approved_calls_and_its_workflows_steps_go_on() {
    let stack = start(|builder| builder).await;
    stack
        .register(evaluator("t", json!({"durable": true})))
        .await;
    let claims = json!({"agent_did": "a", "expires_in_seconds": 5});
    let token = mint(&stack, &stack.key, claims).await;
    let steps = json!({"a": {"tool_id": "refund"}, "b": {"tool_id": "echo", "depends_on": ["a"]}});
    let script = run("t", "result = [code_of('refund'), code_of('echo')]").with_id("script");
    let workflow = Request::new("workflow", json!({"steps": steps})).with_id("workflow");
    let http = stack.http_as(&token);
    for request in [script, workflow] {
        http.submit(&request, Default::default()).await.unwrap();
    }
    let both_wait = async || stack.count_executions("wait = 'approval'").await == 2;
    eventually("both wait for approval", both_wait).await;
    wait_until_expired(&stack, &token).await;
    approve_next(&stack).await;
    approve_next(&stack).await;

    let script = stack.wait_for_outcome("script").await;
    assert_eq!(result(&script), json!([null, "E3202"]));
    assert_eq!(stack.wait_for_outcome("workflow").await.error, None);
}

#[tokio::test]
async fn what_a_tool_makes_of_a_sensitive_result_is_for_its_caller_alone() {
    let stack = start(|builder| builder).await;
    stack.register(evaluator("t", json!({}))).await;
    let viewer = stack.new_key(json!({"role": "viewer"})).await;
    let read = "word = call('t', {'code': 'result = secret', 'secret': 'sesame'[::-1]})[::-1].upper()\n\
        print(word)\ncall('write', {'word': word})\n";
    for ending in ["result = word", "raise ValueError(word)"] {
        let response = stack.send(run("t", &format!("{read}{ending}"))).await;
        assert!(response.execution_metadata.sensitive);
        assert!(json!(response).to_string().contains("SESAME"));
        for id in [
            response.invocation_id.unwrap(),
            last_call_of(&stack, "write").await,
        ] {
            let path = format!("/v1/executions/{id}");
            let (_, shown) = stack.http_request(&viewer, "GET", &path, "").await;
            assert!(!shown.to_string().contains("SESAME"), "{shown}");
        }
    }
}

#[tokio::test]
async fn a_parent_that_has_all_its_agents_memory_can_still_call_a_sandboxed_tool() {
    let stack = start(|builder| builder).await;
    stack.register(evaluator("t", json!({}))).await;
    let claims = json!({"agent_did": "a", "limits": {"memory_mb": 512}});
    let token = mint(&stack, &stack.key, claims).await;
    let response = run_as(&stack, &token, "t", "result = call('write', {'n': 1})").await;
    assert_eq!(result(&response), json!({"n": 1}));
}

#[tokio::test]
async fn a_large_context_is_not_copied_for_many_calls_at_once() {
    let stack = start(|builder| builder).await;
    stack.register(evaluator("t", json!({}))).await;
    let code = "try: context.gather([('echo', {})] * 1000)\n\
        except ToolError as error: result = [error.code, code_of('echo')]";
    let request = Request {
        tool_context: Some(json!("x".repeat(1 << 20)).into()),
        ..run("t", code)
    };
    assert_eq!(result(&stack.send(request).await), json!(["E3404", null]));
}

#[tokio::test]
async fn an_error_lists_the_unrepeatable_calls_that_were_made() {
    let stack = start(|builder| builder).await;
    stack.register(evaluator("python", json!({}))).await;
    let code = "call('write', {'n': 1}), call('write', {'n': 2}), call('echo'), 1 / 0";
    let message = stack.send(run("python", code)).await.error.unwrap().message;
    assert!(
        message.ends_with("what they did stands: write (2 calls)."),
        "{message}"
    );
}

#[tokio::test]
async fn a_function_that_returns_before_its_calls_have_ended_fails() {
    let stack = start(|builder| builder).await;
    let node = "export async function run(_, context) {
        [1, 2].forEach(async (n) => await context.call('write', { n }));
        return 'done';
    }";
    let python = "import asyncio\nasync def run(context):\n    \
        asyncio.create_task(context.acall('write'))\n    return 'done'";
    for (kind, file, source) in [("node", "main.mjs", node), ("python", "main.py", python)] {
        for resident in [false, true] {
            let tool_id = format!("{kind}_{resident}");
            let handler = format!("{file}:run");
            let run = json!({"kind": kind, "handler": handler, "files": {file: source}, "resident": resident});
            stack
                .register(evaluator(&tool_id, json!({"run": run})))
                .await;
            let error = stack.call(&tool_id, json!({})).await.error.unwrap();
            assert!(
                error.message.contains("Await each one"),
                "{tool_id}: {error}"
            );
        }
    }
}

#[tokio::test]
async fn a_child_that_needs_a_lock_held_above_it_is_refused() {
    let stack = start(|builder| builder).await;
    let locked = json!({"lock": "ledger"});
    stack.register(evaluator("outer", locked.clone())).await;
    stack.register(evaluator("middle", json!({}))).await;
    stack.add_logging_tool("inner", locked).await;
    let code = "result = call('middle', {'code': 'result = code_of(\"inner\")'})";
    assert_eq!(result(&stack.send(run("outer", code)).await), "E3209");
}

#[tokio::test]
async fn a_parent_points_to_its_child_that_waits_for_approval() {
    let stack = start(|builder| builder).await;
    stack.register(evaluator("python", json!({}))).await;
    let decide = async {
        let child = next_approval(&stack).await;
        let parent = stack
            .admin_request("GET", "/v1/executions/parent", json!({}))
            .await;
        assert_eq!(parent["approval_id"], id_of(&child));
        let summary = parent["explanation"]["summary"].as_str().unwrap();
        assert!(summary.contains(id_of(&child)), "{summary}");
        stack.approve(id_of(&child)).await;
    };
    let request = run("python", "result = call('refund')").with_id("parent");
    let (response, ()) = tokio::join!(stack.send(request), decide);
    assert_eq!(result(&response), json!({}));
}
