//! Workers and coordinators that die, freeze or drain.

use rustix::process::Signal;
use serde_json::json;
use toolbus_client::{Code, Request, Status};
use toolbus_devstack::Service;

use crate::support::{
    SHORT_LEASE_SECONDS, Stack, WAIT_FOR_GATE, assert_success, code, code_or_status, eventually,
    result,
};

#[tokio::test]
async fn after_its_worker_dies_a_repeatable_call_runs_again_and_any_other_does_not() {
    let stack = Stack::builder()
        .set("TOOLBUS_LEASE_SECONDS", SHORT_LEASE_SECONDS)
        .start()
        .await;
    stack
        .add_gated_tool("read", json!({"side_effects": "read"}))
        .await;
    stack
        .add_gated_tool("pay", json!({"retry": {}, "fallback": "echo"}))
        .await;
    for tool_id in ["read", "pay"] {
        stack
            .submit(Request::new(tool_id, json!({"tool": tool_id})).with_id(tool_id))
            .await;
        stack
            .events
            .wait_for_event("tool.execution.started", tool_id)
            .await;
    }
    stack.wait_for_effects(2).await;
    stack.workers[0].kill().await;
    stack.wait_until_no_tool_runs().await;
    stack.open_gate();
    let _replacement = stack.add_node("worker", &[]).await;

    let read = stack.wait_for_outcome("read").await;
    let pay = stack.wait_for_outcome("pay").await;
    assert_success(&read);
    assert_eq!(read.attempts, 2);
    assert_eq!(code(&pay), Code::OUTCOME_UNKNOWN);
    assert!(!pay.error.unwrap().retryable);
    assert_eq!(
        stack
            .effects()
            .iter()
            .filter(|call| call.contains("pay"))
            .count(),
        1
    );
    stack
        .events
        .assert_event_kinds("pay", &["started", "failed"])
        .await;
    stack
        .events
        .assert_event_kinds("read", &["started", "retrying", "started", "completed"])
        .await;
}

#[tokio::test]
async fn a_call_that_keeps_killing_its_worker_fails_once_and_the_next_runs() {
    let stack = Stack::builder()
        .set("TOOLBUS_LEASE_SECONDS", SHORT_LEASE_SECONDS)
        .workers(0)
        .start()
        .await;
    stack
        .add_gated_tool("deadly", json!({"side_effects": "pure"}))
        .await;
    let id = stack.submit(Request::new("deadly", json!({}))).await;
    for attempt in 1..=6 {
        let worker = stack.add_node("worker", &[]).await;
        stack.wait_for_effects(attempt).await;
        worker.kill().await;
    }
    let response = stack.wait_for_outcome(&id).await;
    assert_eq!(code(&response), Code::LOST_TOO_OFTEN);
    assert_eq!(response.attempts, 6);
    let _worker = stack.add_node("worker", &[]).await;
    assert_success(&stack.call("echo", json!({})).await);
    assert_eq!(
        stack
            .events
            .distinct_events()
            .iter()
            .filter(|event| event["type"] == "tool.execution.failed")
            .count(),
        1
    );
}

#[tokio::test]
async fn a_frozen_worker_loses_its_tool_and_can_neither_commit_nor_release() {
    let stack = Stack::builder()
        .set("TOOLBUS_LEASE_SECONDS", SHORT_LEASE_SECONDS)
        .start()
        .await;
    let script =
        format!(r#"call=$(cat "$TOOLBUS_CONTEXT"); echo "$call" >> "$DIR/log"; {WAIT_FOR_GATE}"#);
    stack
        .add_shell_tool("t", &script, json!({"idempotent": true, "lock": "one"}))
        .await;
    let id = stack.submit(Request::new("t", json!({}))).await;
    let stale = &stack.workers[0];
    stack.wait_for_effects(1).await;
    stale.signal(Signal::STOP);
    stack.wait_until_no_tool_runs().await;
    let _replacement = stack.add_node("worker", &[]).await;
    stack.wait_for_effects(2).await;

    stale.signal(Signal::CONT);
    eventually("the stale worker finds out", async || {
        stale.metric("toolbus_leases_lost_total").await == 1.0
    })
    .await;
    assert_eq!(stack.redis_keys("lock:").await.len(), 1);
    let next = stack.submit(Request::new("t", json!({}))).await;
    stack.wait_until_waiting_for(&next, "lock").await;
    stack.open_gate();
    assert_eq!(result(&stack.wait_for_outcome(&id).await)["attempt"], 2);
    stack.wait_for_outcome(&next).await;
    let tokens = stack.effects().into_iter().map(|line| {
        serde_json::from_str::<serde_json::Value>(&line).unwrap()["fencing_token"].as_i64()
    });
    let tokens: Vec<_> = tokens.flatten().collect();
    assert!(
        tokens.len() == 3 && tokens.is_sorted_by(|a, b| a < b),
        "{tokens:?}"
    );
}

#[tokio::test]
async fn a_tool_longer_than_the_lease_keeps_it() {
    let stack = Stack::builder()
        .set("TOOLBUS_LEASE_SECONDS", SHORT_LEASE_SECONDS)
        .start()
        .await;
    stack
        .add_shell_tool(
            "slow",
            &format!("sleep {}; echo 1", 2 * SHORT_LEASE_SECONDS),
            json!({"lock": "one", "max_concurrency": 1}),
        )
        .await;
    assert_eq!(result(&stack.call("slow", json!({})).await), 1);
}

#[tokio::test]
async fn an_outcome_that_was_recorded_but_never_announced_is_announced() {
    let stack = Stack::start().await;
    stack.add_gated_tool("pay", json!({})).await;
    let inbox = stack.amqp.reply_queue().await;
    let body = json!({"invocation_id": "x", "tool_id": "pay", "capability_token": stack.key});
    stack
        .amqp
        .publish("tool.execute.request", body, inbox.reply_properties())
        .await;
    stack
        .events
        .wait_for_event("tool.execution.started", "x")
        .await;
    stack.fault_proxy(Service::RabbitMq).cut();
    stack.open_gate();
    stack.wait_for_outcome("x").await;
    stack.workers[0].kill().await;
    stack.coordinator.kill().await;
    assert!(inbox.messages(0).await.is_empty());

    stack.fault_proxy(Service::RabbitMq).restore();
    let _coordinator = stack.add_node("coordinator", &[]).await;
    assert_success(&inbox.responses(1).await[0]);
    assert_eq!(stack.effects().len(), 1);
    stack
        .events
        .assert_event_kinds("x", &["started", "completed"])
        .await;
}

#[tokio::test]
async fn a_draining_worker_finishes_what_runs_and_hands_back_the_rest() {
    let stack = Stack::builder()
        .set("TOOLBUS_CONCURRENCY", 2)
        .set("TOOLBUS_DRAIN_SECONDS", 300)
        .start()
        .await;
    stack.add_gated_tool("pay", json!({})).await;
    for _ in 0..6 {
        stack.submit(Request::new("pay", json!({}))).await;
    }
    stack.wait_for_effects(2).await;
    stack.workers[0].signal(Signal::TERM);
    stack.workers[0].wait_until_unready("shutting down").await;
    stack.open_gate();
    assert!(stack.workers[0].wait_for_exit().await.success());
    assert_eq!(stack.count_executions("status = 'success'").await, 2);
    assert_eq!(stack.effects().len(), 2);
    let _replacement = stack.add_node("worker", &[]).await;
    eventually("the rest succeed", async || {
        stack
            .count_executions("status = 'success' AND attempts = 1")
            .await
            == 6
    })
    .await;
}

#[tokio::test]
async fn at_the_drains_deadline_a_repeatable_call_moves_and_any_other_is_unknown() {
    let stack = Stack::builder()
        .set("TOOLBUS_DRAIN_SECONDS", 0.2)
        .set("TOOLBUS_LEASE_SECONDS", 600)
        .start()
        .await;
    stack
        .add_gated_tool("read", json!({"side_effects": "read"}))
        .await;
    stack.add_gated_tool("pay", json!({})).await;
    for tool_id in ["read", "pay"] {
        stack
            .submit(Request::new(tool_id, json!({})).with_id(tool_id))
            .await;
    }
    stack.wait_for_effects(2).await;
    stack.workers[0].signal(Signal::TERM);
    assert!(stack.workers[0].wait_for_exit().await.success());
    stack.open_gate();
    let _replacement = stack.add_node("worker", &[]).await;
    assert_eq!(
        [
            code_or_status(&stack.wait_for_outcome("read").await),
            code_or_status(&stack.wait_for_outcome("pay").await)
        ],
        [Ok(Status::Success), Err(Code::OUTCOME_UNKNOWN)]
    );
}

#[tokio::test]
async fn a_rolling_restart_under_load_fails_no_call() {
    let stack = Stack::start().await;
    stack.add_logging_tool("pay", json!({})).await;
    let is_rolling = std::cell::Cell::new(true);
    let caller = async || {
        let mut calls = 0;
        while is_rolling.get() {
            assert_success(&stack.call("pay", json!({})).await);
            calls += 1;
        }
        calls
    };
    let roll = async {
        let mut replacements = Vec::new();
        for (role, old) in [
            ("coordinator", &stack.coordinator),
            ("worker", &stack.workers[0]),
        ] {
            replacements.push(stack.add_node(role, &[]).await);
            stack.wait_for_effects(stack.effects().len() + 20).await;
            old.signal(Signal::TERM);
            assert!(old.wait_for_exit().await.success());
        }
        stack.wait_for_effects(stack.effects().len() + 20).await;
        is_rolling.set(false);
        replacements
    };
    let (calls, _replacements) =
        tokio::join!(futures::future::join_all((0..8).map(|_| caller())), roll);
    assert_eq!(stack.effects().len(), calls.iter().sum::<usize>());
}

#[tokio::test]
async fn a_finished_call_is_forgotten_after_the_retention() {
    let stack = Stack::start().await;
    for id in ["old", "new"] {
        stack
            .send(Request::new("echo", json!({})).with_id(id))
            .await;
    }
    eventually("both are announced", async || {
        stack.count_executions("due_at IS NULL").await == 2
    })
    .await;
    let age = "UPDATE executions SET finished_at = now() - interval '31 days', id = \
         '00000000-0000-7000-8000-000000000000'
        WHERE invocation_id = 'old'";
    sqlx::query(age)
        .execute(&mut stack.database().await)
        .await
        .unwrap();
    let _sweeper = stack.add_node("coordinator", &[]).await;
    eventually("the old one goes", async || {
        stack.count_executions("true").await == 1
    })
    .await;
    assert_success(&stack.wait_for_outcome("new").await);
}
