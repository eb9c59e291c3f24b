//! Durable tools: what a replay repeats, and what it does not.

use std::collections::HashSet;

use rustix::process::Signal;
use serde_json::{Value, json};
use toolbus_client::{Code, Status};

use super::{approve_next, error_of, evaluator, may_have_acted, run, start};
use crate::support::{SHORT_LEASE_SECONDS, Stack, code, eventually, merge, result};

/// Parameters that differ in each run, unless the run fixes what they are made of.
const CHANCE: &str = "def chance(n): return {'n': n, 'at': [time.time(), str(datetime.datetime.now())], \
    'random': [random.random(), str(uuid.uuid4()), list(set('abcdefgh'))]}\n";

async fn stack() -> Stack {
    let stack = start(|builder| builder.set("TOOLBUS_LEASE_SECONDS", SHORT_LEASE_SECONDS)).await;
    stack
        .register(evaluator("t", json!({"durable": true})))
        .await;
    stack
}

fn effects(stack: &Stack) -> Vec<Value> {
    let effects = stack.effects().into_iter();
    effects.map(|line| line.parse().unwrap()).collect()
}

#[tokio::test]
async fn a_run_whose_worker_dies_goes_on_elsewhere_and_repeats_no_write() {
    let stack = stack().await;
    let more = json!({"side_effects": "read"});
    stack.add_gated_tool("slow", more).await;
    let code = format!(
        "{CHANCE}result = [call('write', chance(0)), *context.gather([('write', chance(1))] * 2)]\n\
         call('slow')\nresult.append(call('write', chance(2)))"
    );
    let id = stack.submit(run("t", &code)).await;
    stack.wait_for_effects(4).await;
    stack.workers[0].kill().await;
    stack.open_gate();
    let _successor = stack.add_node("worker", &[]).await;

    let response = stack.wait_for_outcome(&id).await;
    assert!(response.attempts > 1);
    let mut writes = effects(&stack);
    writes.retain(|effect| effect.get("n").is_some());
    assert_eq!(result(&response), json!(writes));
}

#[tokio::test]
async fn a_run_that_waits_for_approval_or_sleeps_is_held_by_no_worker_and_keeps_its_versions() {
    let stack = stack().await;
    let code = format!(
        "{CHANCE}first = call('write', chance(0))\ncall('refund', chance(1))\n\
         before = time.time()\ntime.sleep(3.5)\n\
         result = [round(time.time() - before, 3), call('write', {{'n': 2}})]"
    );
    let id = stack.submit(run("t", &code)).await;
    let is_suspended = async || {
        let condition = "state = 'delayed' AND wait = 'child_calls'";
        stack.count_executions(condition).await == 1
    };
    eventually("the run is suspended", is_suspended).await;
    let waiting = stack.http.execution(&id).await.unwrap();
    assert_eq!(waiting.response.status, Status::Running);
    stack
        .add_shell_tool("write", "echo '\"new\"'", json!({}))
        .await;
    approve_next(&stack).await;
    stack.wait_until_waiting_for(&id, "sleep").await;

    let response = stack.wait_for_outcome(&id).await;
    assert_eq!(result(&response), json!([3.5, {"n": 2}]));
    assert_eq!(stack.effects().len(), 3);
    let other = stack
        .send(run("t", "result = [random.random(), call('write')]"))
        .await;
    assert_ne!(result(&other)[0], effects(&stack)[0]["random"][0]);
    assert_eq!(result(&other)[1], "new");
}

#[tokio::test]
async fn a_replay_that_diverges_is_stopped_before_its_second_write() {
    let stack = stack().await;
    let unfixed = "coin = open('/dev/urandom', 'rb').read(8).hex()\n";
    let catching = "try: call('write', {'coin': coin})\nexcept BaseException: pass\ncall('refund')";
    let id = stack
        .submit(run("t", &format!("{unfixed}{catching}")))
        .await;
    stack.wait_until_waiting_for(&id, "child_calls").await;
    approve_next(&stack).await;
    let response = stack.wait_for_outcome(&id).await;
    assert_eq!(code(&response), Code::REPLAY_DIVERGED);
    assert!(may_have_acted(&response));
    assert_eq!(stack.effects().len(), 2);

    // This run finds the gate open when it is replayed, and so leaves out its write.
    let gate = stack.effects.path().join("gate");
    let permissions = json!({"tools": ["*"], "filesystem": [{"path": stack.effects.path()}]});
    let more = json!({"durable": true, "permissions": permissions});
    stack.register(evaluator("peeking", more)).await;
    let skipping = format!("if not os.path.exists({gate:?}): call('refund')");
    let id = stack.submit(run("peeking", &skipping)).await;
    stack.wait_until_waiting_for(&id, "child_calls").await;
    stack.open_gate();
    approve_next(&stack).await;
    let response = stack.wait_for_outcome(&id).await;
    assert_eq!(code(&response), Code::REPLAY_DIVERGED);
}

#[tokio::test]
async fn a_request_from_an_attempt_that_has_lost_its_call_is_not_recorded() {
    let stack = stack().await;
    let permissions = json!({"tools": ["*"], "filesystem": [{"path": stack.effects.path()}]});
    let more = json!({"durable": true, "permissions": permissions, "lease_seconds": 600});
    stack.register(evaluator("peeking", more)).await;
    let gate = stack.effects.path().join("gate");
    let code = format!("call('write')\nwhile not os.path.exists({gate:?}): pass\ncall('write')");
    let id = stack.submit(run("peeking", &code)).await;
    stack.wait_for_effects(1).await;
    // This is what the reconciler does first with a lapsed lease.
    let reap = "UPDATE executions SET revision = revision + 1 WHERE tool_id = 'peeking'";
    stack.execute_sql(reap).await;
    stack.open_gate();
    let has_lost = async || stack.workers[0].metric("toolbus_leases_lost_total").await == 1.0;
    eventually("the attempt ends", has_lost).await;
    assert_eq!(stack.count_executions("tool_id = 'write'").await, 1);

    let lapse = "UPDATE executions SET due_at = now() WHERE tool_id = 'peeking'";
    stack.execute_sql(lapse).await;
    assert_eq!(stack.wait_for_outcome(&id).await.error, None);
    assert_eq!(stack.effects().len(), 2);
}

#[tokio::test]
async fn no_error_is_retryable_once_an_unrepeatable_child_has_started() {
    let stack = stack().await;
    let more = json!({"durable": true, "side_effects": "read", "limits": {"timeout_seconds": 4}});
    stack.register(evaluator("brief", more)).await;
    let (read, wrote) = tokio::join!(
        stack.send(run("brief", "call('echo')\ntime.sleep(60)")),
        stack.send(run("brief", "call('write')\ntime.sleep(60)"))
    );
    assert_eq!([code(&read), code(&wrote)], [Code::TIMEOUT; 2]);
    assert!(error_of(&read).retryable);
    assert!(may_have_acted(&wrote));

    let id = stack
        .submit(run("t", "call('write')\ntime.sleep(600)"))
        .await;
    stack.wait_until_waiting_for(&id, "sleep").await;
    let path = format!("/v1/executions/{id}/cancel");
    stack.admin_request("POST", &path, json!({})).await;
    assert!(may_have_acted(&stack.wait_for_outcome(&id).await));
}

#[tokio::test]
async fn a_worker_that_shuts_down_leaves_no_run_unfinished_or_repeated() {
    let stack = stack().await;
    let code = "result = [call('write', {'n': n})['n'] for n in range(60)]";
    let id = stack.submit(run("t", code)).await;
    stack.wait_for_effects(3).await;
    stack.workers[0].signal(Signal::TERM);
    assert!(stack.workers[0].wait_for_exit().await.success());
    let _successor = stack.add_node("worker", &[]).await;
    let response = stack.wait_for_outcome(&id).await;
    assert_eq!(result(&response), json!(Vec::from_iter(0..60)));
    let effects = stack.effects();
    assert_eq!(HashSet::<&String>::from_iter(&effects).len(), effects.len());
}

#[test]
fn durable_with_an_effect_of_its_own_is_refused() {
    let read = |more| {
        let manifest = evaluator("t", merge(json!({"durable": true}), more));
        toolbus_core::manifest::read(manifest.to_string().as_bytes())
    };
    let resident = merge(
        evaluator("t", json!({}))["run"].take(),
        json!({"resident": true}),
    );
    let exposed = json!([{"name": "crm", "expose": true}]);
    for (field, more) in [
        (
            "permissions.network",
            json!({"permissions": {"network": [{"host": "example.com", "port": 443}]}}),
        ),
        (
            "permissions.credentials",
            json!({"permissions": {"credentials": exposed}}),
        ),
        (
            "permissions.filesystem",
            json!({"permissions": {"filesystem": [{"path": "/data", "mode": "rw"}]}}),
        ),
        (
            "permissions.memory",
            json!({"permissions": {"memory": true}}),
        ),
        ("run.resident", json!({"run": resident})),
        (
            "durable",
            json!({"run": {"kind": "process", "command": ["true"]}}),
        ),
    ] {
        let error = read(more).unwrap_err();
        assert_eq!(error.code, Code::INVALID_MANIFEST);
        assert!(error.message.contains("durable"), "{error}");
        assert_eq!(error.details["field"], field, "{error}");
    }
    read(json!({"permissions": {"filesystem": [{"path": "/data"}]}})).unwrap();
}

#[tokio::test]
async fn what_a_library_draws_at_its_import_differs_between_calls_but_not_between_replays() {
    let stack = stack().await;
    let code = "import pathlib, sys\n\
        folder = os.environ['TMPDIR']\n\
        pathlib.Path(folder, 'library.py').write_text('import secrets; KEY = secrets.token_hex()')\n\
        sys.path.append(folder)\n\
        import library\n\
        call('write', {'key': library.KEY})\n\
        time.sleep(3.5)\n\
        result = {'key': library.KEY}";
    let (first, second) = tokio::join!(stack.send(run("t", code)), stack.send(run("t", code)));
    assert_ne!(result(&first), result(&second));
    let written = effects(&stack);
    assert_eq!(written.len(), 2);
    for response in [first, second] {
        assert!(response.attempts > 1 && written.contains(&result(&response)));
    }
}
