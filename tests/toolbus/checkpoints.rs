//! Tools that save their state and resume from it.

use rustix::process::Signal;
use serde_json::{Value, json};
use toolbus_client::{Code, Request};

use crate::support::{
    SHORT_LEASE_SECONDS, WAIT_FOR_GATE, add_python_tool, code, eventually, python_stack_builder,
    result,
};

/// A Python tool that logs each of 100 steps, and waits at the 80th until the gate opens.
const COUNTING_TOOL: &str = r#"
import os, time
def run(parameters, context):
    folder = os.environ["DIR"]
    for step in range((context.checkpoint or 0) + 1, 101):
        with open(folder + "/log", "a") as log:
            print(step, file=log)
        while step == 80 and not os.path.exists(folder + "/gate"):
            time.sleep(0.05)
        context.save(step, name="half" if step == 50 else None)
    return context.checkpoint
"#;

#[tokio::test]
async fn after_its_worker_dies_at_step_80_a_tool_does_21_more_and_a_new_call_can_resume() {
    let stack = python_stack_builder()
        .await
        .set("TOOLBUS_LEASE_SECONDS", SHORT_LEASE_SECONDS)
        .start()
        .await;
    add_python_tool(&stack, "count", COUNTING_TOOL, json!({"idempotent": true})).await;
    let id = stack.submit(Request::new("count", json!({}))).await;
    stack.wait_for_effects(80).await;
    stack.workers[0].kill().await;
    let _replacement = stack.add_node("worker", &[]).await;
    stack.wait_for_effects(81).await;
    stack.open_gate();
    assert_eq!(result(&stack.wait_for_outcome(&id).await), json!(79));
    assert_eq!(stack.effects().len(), 80 + 21);

    let path = format!("/v1/executions/{id}/checkpoints");
    let listed = stack.admin_request("GET", &path, json!({})).await;
    assert_eq!(
        Vec::from_iter(
            listed["items"]
                .as_array()
                .unwrap()
                .iter()
                .map(|each| each["name"].as_str())
        ),
        [Some("half"), None]
    );
    let resume = async |key: &str, from: Value| {
        stack
            .call_as(key, "count", json!({"resume_from": from}))
            .await
    };
    let half = json!({"invocation_id": id, "name": "half"});
    assert_eq!(
        stack
            .command_json(&[
                "invoke",
                "count",
                "--resume-from",
                &id,
                "--checkpoint",
                "half"
            ])
            .await["result"],
        50
    );
    assert_eq!(
        code(&resume(&stack.new_key(json!({"role": "agent"})).await, json!(id)).await),
        Code::CHECKPOINT_NOT_FOUND
    );
    assert_eq!(
        code(&resume(&stack.key, json!("unknown")).await),
        Code::CHECKPOINT_NOT_FOUND
    );
    stack
        .admin_request("DELETE", &format!("{path}?name=half"), json!({}))
        .await;
    assert_eq!(
        code(&resume(&stack.key, half).await),
        Code::CHECKPOINT_NOT_FOUND
    );
    assert_eq!(result(&resume(&stack.key, json!(id)).await), 100);
    stack
        .execute_sql("UPDATE checkpoints SET content = 'damaged'")
        .await;
    assert_eq!(
        code(&resume(&stack.key, json!(id)).await),
        Code::RESTORE_FAILED
    );
}

#[tokio::test]
async fn a_drain_moves_a_tool_that_has_a_checkpoint() {
    let stack = python_stack_builder()
        .await
        .set("TOOLBUS_DRAIN_SECONDS", 3600)
        .start()
        .await;
    add_python_tool(&stack, "count", COUNTING_TOOL, json!({"idempotent": true})).await;
    let id = stack.submit(Request::new("count", json!({}))).await;
    stack.wait_for_effects(80).await;
    stack.workers[0].signal(Signal::TERM);
    assert!(stack.workers[0].wait_for_exit().await.success());
    stack.open_gate();
    let _replacement = stack.add_node("worker", &[]).await;
    assert_eq!(result(&stack.wait_for_outcome(&id).await), 79);
}

#[tokio::test]
async fn a_stale_attempts_checkpoint_is_refused() {
    let stack = python_stack_builder()
        .await
        .set("TOOLBUS_LEASE_SECONDS", 3600)
        .start()
        .await;
    let save = r#"echo '{"checkpoint": 1}' >&3; read -r answer <&3; echo "$answer" >> "$DIR/log";"#;
    stack
        .add_shell_tool(
            "t",
            &format!("{save} {WAIT_FOR_GATE}; {save}"),
            json!({"idempotent": true}),
        )
        .await;
    stack.submit(Request::new("t", json!({}))).await;
    stack.wait_for_effects(1).await;
    // This is what the reconciler does when it takes a call away from its worker.
    stack
        .execute_sql("UPDATE executions SET revision = revision + 1")
        .await;
    stack.open_gate();
    eventually("it is refused", async || {
        stack
            .effects()
            .last()
            .is_some_and(|answer| answer.contains(&Code::CHECKPOINT_NOT_SAVED.to_string()))
    })
    .await;
    assert_eq!(
        stack
            .count_executions("(SELECT count(*) FROM checkpoints) = 1")
            .await,
        1
    );
}

#[tokio::test]
async fn a_large_state_comes_back_exactly_on_a_retry() {
    let stack = python_stack_builder().await.start().await;
    let source = r#"
import hashlib, os
def run(context):
    digest = lambda state: hashlib.sha256("".join(state).encode()).hexdigest()
    if context.checkpoint:
        return digest(context.checkpoint[1:]) == context.checkpoint[0]
    state = [os.urandom(50_000).hex() for _ in range(100)]
    for step in range(3):
        state[step] = os.urandom(50_000).hex()
        context.save([digest(state), *state])
    raise RuntimeError("once")
"#;
    add_python_tool(
        &stack,
        "large",
        source,
        json!({"idempotent": true, "retry": {"max_retries": 1}}),
    )
    .await;
    let response = stack.call("large", json!({})).await;
    assert_eq!(result(&response), true);
    let last = stack
        .admin_request(
            "GET",
            &format!(
                "/v1/executions/{}/checkpoints",
                response.invocation_id.unwrap()
            ),
            json!({}),
        )
        .await["items"][0]
        .take();
    assert!(
        last["bytes"].as_u64() > Some(10_000_000) && last["stored_bytes"].as_u64() < Some(200_000),
        "{last}"
    );
}
