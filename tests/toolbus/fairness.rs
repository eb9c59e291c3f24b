//! Tenants, priorities and pools. These check order; `toolbus chaos flood` measures time.

use futures::future::join_all;
use serde_json::json;
use toolbus_client::{Code, Request};

use crate::support::{LOG_CALL, OPERATOR_KEY, Stack, WAIT_FOR_GATE, assert_success, eventually};

/// Registers the gated tool `t` for every tenant.
async fn add_shared_tool(stack: &Stack) {
    let script = format!("{LOG_CALL} sleep 0.1; {WAIT_FOR_GATE}");
    assert_eq!(
        stack
            .http_request(
                OPERATOR_KEY,
                "POST",
                "/v1/tools",
                stack.shell_manifest("t", &script, json!({}))
            )
            .await
            .0,
        201
    );
}

async fn flood(stack: &Stack, tenant_id: &str, calls: usize) {
    let key = stack.new_key(json!({"tenant_id": tenant_id})).await;
    let http = stack.http_as(&key);
    let request = Request::new("t", json!({"from": tenant_id}));
    for _ in 0..calls {
        http.submit(&request, std::time::Duration::ZERO)
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn a_flood_uses_every_slot_and_another_tenant_goes_ahead_of_it() {
    let stack = Stack::builder().set("TOOLBUS_CONCURRENCY", 4).start().await;
    add_shared_tool(&stack).await;
    flood(&stack, "noisy", 200).await;
    stack.wait_for_effects(4).await;
    flood(&stack, "quiet", 1).await;
    stack.open_gate();
    eventually("the quiet tenant's call runs", async || {
        stack.effects().iter().any(|call| call.contains("quiet"))
    })
    .await;
    let place = stack
        .effects()
        .iter()
        .position(|call| call.contains("quiet"))
        .unwrap();
    assert!(place < 16, "it ran after {place} calls of the flood");
}

#[tokio::test]
async fn two_floods_share_the_slots_whichever_came_first() {
    let stack = Stack::builder().set("TOOLBUS_CONCURRENCY", 4).start().await;
    add_shared_tool(&stack).await;
    flood(&stack, "early", 150).await;
    flood(&stack, "late", 150).await;
    stack.open_gate();
    stack.wait_for_effects(100).await;
    let late = stack.effects()[..100]
        .iter()
        .filter(|call| call.contains("late"))
        .count();
    assert!(
        (35..=65).contains(&late),
        "the later flood had {late} of the first 100"
    );
}

#[tokio::test]
async fn priority_orders_a_tenants_calls_and_age_outweighs_it() {
    let stack = Stack::builder().workers(0).start().await;
    stack
        .add_shell_tool("t", &format!("{LOG_CALL} sleep 0.3"), json!({}))
        .await;
    for (id, priority) in [
        ("low", 1),
        ("usual", 5),
        ("high", 10),
        ("old", 1),
        ("usual too", 5),
    ] {
        stack
            .submit(Request {
                priority: Some(priority),
                ..Request::new("t", json!({"id": id})).with_id(id)
            })
            .await;
    }
    let age = "UPDATE executions SET rank_at = rank_at - interval '5 min', written_by = DEFAULT
        WHERE invocation_id = 'old'";
    sqlx::query(age)
        .execute(&mut stack.database().await)
        .await
        .unwrap();
    let _worker = stack
        .add_node("worker", &[("TOOLBUS_CONCURRENCY", "1")])
        .await;
    stack.wait_for_effects(5).await;
    assert_eq!(
        stack.effects(),
        ["old", "high", "usual", "usual too", "low"].map(|id| json!({"id": id}).to_string())
    );
}

#[tokio::test]
async fn a_full_pool_holds_up_no_other() {
    let stack = Stack::builder()
        .set("TOOLBUS_POOLS", "default,slow")
        .set("TOOLBUS_CONCURRENCY", 1)
        .start()
        .await;
    stack.add_gated_tool("slow", json!({"pool": "slow"})).await;
    stack
        .add_logging_tool("nowhere", json!({"pool": "unserved"}))
        .await;
    join_all(
        ["slow", "slow", "slow", "nowhere"]
            .map(|tool_id| stack.submit(Request::new(tool_id, json!({})))),
    )
    .await;
    stack.wait_for_effects(1).await;
    assert_success(&stack.call("echo", json!({})).await);
    assert_eq!(stack.effects().len(), 1);
    let stuck = stack
        .command(&["invoke", "nowhere", "--wait", "6", "--id", "stuck"])
        .await;
    assert!(
        String::from_utf8_lossy(&stuck.stderr).contains("no worker serves the pool `unserved`"),
        "{stuck:?}"
    );
    let backlog = async |pool: &str| {
        stack
            .coordinator
            .metric(&format!(r#"toolbus_backlog{{pool="{pool}"}}"#))
            .await
    };
    eventually("each pool has its backlog", async || {
        [backlog("slow").await, backlog("unserved").await] == [2.0, 2.0]
    })
    .await;
}

#[tokio::test]
async fn a_tenant_at_its_limit_of_unfinished_calls_is_refused_and_others_are_not() {
    let stack = Stack::builder()
        .set("TOOLBUS_MAX_OUTSTANDING", 3)
        .start()
        .await;
    add_shared_tool(&stack).await;
    let mut ids = Vec::new();
    for _ in 0..3 {
        ids.push(stack.submit(Request::new("t", json!({}))).await);
    }
    // The limit is checked against a count that may be a moment behind.
    eventually("they are counted", async || {
        stack
            .coordinator
            .metric(r#"toolbus_running{pool="default"}"#)
            .await
            == 3.0
    })
    .await;
    let (status, refused) = stack
        .http_request(
            &stack.key,
            "POST",
            "/v1/executions",
            json!({"tool_id": "echo"}),
        )
        .await;
    assert_eq!(status, 429);
    assert_eq!(refused["error"]["code"], json!(Code::TOO_MANY_CALLS));
    assert_eq!(refused["error"]["retryable"], json!(true));
    stack
        .submit(Request::new("t", json!({})).with_id(&ids[0]))
        .await;
    let other = stack.new_key(json!({"tenant_id": "other"})).await;
    assert_eq!(
        stack
            .http_request(&other, "POST", "/v1/executions", json!({"tool_id": "echo"}))
            .await
            .0,
        200
    );
    stack.open_gate();
    eventually("there is room again", async || {
        stack.call("echo", json!({})).await.error.is_none()
    })
    .await;
}
