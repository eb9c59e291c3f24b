//! Calls that share a work message.

use lapin::BasicProperties;
use serde_json::{Value, json};
use toolbus_client::Request;

use crate::support::{LOG_CALL, Stack, WAIT_FOR_GATE, assert_success};

/// Records calls in a pool without workers, where they stay held, and offers them all to the
/// default pool's workers in one message. Returns their invocation ids.
async fn offer_together(stack: &Stack, calls: &[Value]) -> Vec<String> {
    let script = format!(
        r#"{LOG_CALL} case $call in *slow*) {WAIT_FOR_GATE};; *) printf '%s' "$call";; esac"#
    );
    stack
        .add_shell_tool("t", &script, json!({"pool": "unserved"}))
        .await;
    let mut ids = Vec::new();
    for parameters in calls {
        ids.push(stack.submit(Request::new("t", parameters.clone())).await);
    }
    const MESSAGE: &str = "
        SELECT json_build_object('tenant_id', tenant_id, 'tool_ref', tool_ref, 'tickets', json_agg(
            json_build_object('id', id, 'revision', revision, 'waits', 0) ORDER BY id))::text
        FROM executions GROUP BY tenant_id, tool_ref";
    let message: String = sqlx::query_scalar(MESSAGE)
        .fetch_one(&mut stack.database().await)
        .await
        .unwrap();
    let exchange = stack.topology.work_exchange();
    let queue = stack.topology.work_queue("default", false);
    stack
        .amqp
        .publish_to(
            &exchange,
            &queue,
            message.as_bytes(),
            BasicProperties::default(),
        )
        .await;
    ids
}

#[tokio::test]
async fn a_slow_call_holds_up_none_that_came_with_it() {
    let stack = Stack::builder().set("TOOLBUS_CONCURRENCY", 2).start().await;
    let calls = ["slow", "quick", "quick", "quick"].map(|pace| json!({"pace": pace}));
    let ids = offer_together(&stack, &calls).await;
    for quick in &ids[1..] {
        assert_success(&stack.wait_for_outcome(quick).await);
    }
    assert_eq!(stack.count_executions("status IS NULL").await, 1);
    stack.open_gate();
    assert_success(&stack.wait_for_outcome(&ids[0]).await);
    assert_eq!(stack.effects().len(), 4);
}

#[tokio::test]
async fn calls_beyond_a_workers_slots_go_to_another_worker() {
    let stack = Stack::builder()
        .set("TOOLBUS_CONCURRENCY", 2)
        .workers(2)
        .start()
        .await;
    let ids = offer_together(&stack, &vec![json!({"pace": "slow"}); 4]).await;
    stack.wait_for_effects(4).await;
    let running = "SELECT count(*) FROM executions WHERE state = 'running' GROUP BY worker_id";
    let by_worker: Vec<i64> = sqlx::query_scalar(running)
        .fetch_all(&mut stack.database().await)
        .await
        .unwrap();
    assert_eq!(by_worker, [2, 2]);
    stack.open_gate();
    for id in &ids {
        assert_eq!(stack.wait_for_outcome(id).await.attempts, 1);
    }
}
