//! Services that restart, stall, block or fail over.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use toolbus_client::{Code, Request, Status};
use toolbus_devstack::{ExtraRedis, Service};

use crate::support::{
    SHORT_LEASE_SECONDS, Stack, assert_success, blocking, code_or_status, eventually, redis_at,
};

async fn restart(stack: &Stack, service: Service, check: &str) {
    let to_kill = Arc::clone(&stack.services);
    let to_revive = Arc::clone(&stack.services);
    blocking(move || to_kill.kill(service)).await;
    stack.coordinator.wait_for_failing_check(check).await;
    stack.workers[0].wait_for_failing_check(check).await;
    blocking(move || to_revive.revive(service).unwrap()).await;
    stack.wait_until_ready().await;
}

#[tokio::test]
async fn every_service_can_be_killed_under_a_running_call() {
    let stack = Stack::builder().own_services().start().await;
    let services = Arc::clone(&stack.services);
    blocking(move || services.flush_queue_names().unwrap()).await;
    stack
        .add_gated_tool("pay", json!({"lease_seconds": 600, "lock": "one"}))
        .await;
    let id = stack.submit(Request::new("pay", json!({}))).await;
    stack.wait_for_effects(1).await;
    let broker = (Service::RabbitMq, "RabbitMQ");
    for (service, check) in [
        broker,
        (Service::Postgres, "PostgreSQL"),
        broker,
        (Service::Redis, "Redis"),
        broker,
    ] {
        restart(&stack, service, check).await;
        assert_success(&stack.call("echo", json!({})).await);
        for queue in [
            stack.topology.requests_queue(),
            stack.topology.work_queue("default", true),
        ] {
            eventually("exactly one consumer", async || {
                stack.amqp.message_and_consumer_counts(&queue).await.1 == 1
            })
            .await;
        }
    }
    stack.open_gate();
    assert_success(&stack.wait_for_outcome(&id).await);
    assert_eq!(stack.effects().len(), 1);
}

#[tokio::test]
async fn a_memory_alarm_delays_the_announcement_and_a_short_ack_timeout_repeats_nothing() {
    let stack = Stack::builder().own_services().workers(0).start().await;
    let timeouts = "application:set_env(rabbit, consumer_timeout, 2000), \
        application:set_env(rabbit, channel_tick_interval, 200).";
    let services = Arc::clone(&stack.services);
    blocking(move || services.rabbitmqctl(&["eval", timeouts]).unwrap()).await;
    let worker = stack
        .add_node("worker", &[("TOOLBUS_CONCURRENCY", "1")])
        .await;
    stack.add_gated_tool("pay", json!({})).await;
    for id in ["first", "second"] {
        stack
            .submit(Request::new("pay", json!({})).with_id(id))
            .await;
        stack
            .events
            .wait_for_event("tool.execution.started", "first")
            .await;
    }
    // The tool outlasts the acknowledgement timeout, with the second call waiting behind it.
    tokio::time::sleep(Duration::from_secs(4)).await;
    assert!(!worker.log().contains("timed out"), "{}", worker.log());

    stack
        .rabbitmqctl(&["set_vm_memory_high_watermark", "0.0000001"])
        .await;
    stack.open_gate();
    worker.wait_for_failing_check("blocked").await;
    assert_success(&stack.wait_for_outcome("first").await);
    stack
        .rabbitmqctl(&["set_vm_memory_high_watermark", "0.6"])
        .await;
    for id in ["first", "second"] {
        stack
            .events
            .assert_event_kinds(id, &["started", "completed"])
            .await;
    }
    assert_eq!(stack.effects().len(), 2);
    worker.wait_until_ready().await;
}

#[tokio::test]
async fn a_database_outage_pauses_consuming_and_uses_up_no_deliveries() {
    let stack = Stack::start().await;
    let inbox = stack.amqp.reply_queue().await;
    let queue = stack.topology.requests_queue();
    stack.fault_proxy(Service::Postgres).cut();
    let body = json!({"invocation_id": "x", "tool_id": "echo", "capability_token": stack.key});
    stack
        .amqp
        .publish("tool.execute.request", &body, inbox.reply_properties())
        .await;
    stack.coordinator.wait_until_unready("paused").await;
    let (status, refusal) = stack
        .http_request(
            &stack.key,
            "POST",
            "/v1/executions",
            json!({"tool_id": "echo"}),
        )
        .await;
    assert_eq!(status, 503);
    assert_eq!(refusal["error"]["code"], json!(Code::UNAVAILABLE));
    assert_eq!(refusal["error"]["retryable"], json!(true));
    eventually("the request is back in its queue", async || {
        stack.amqp.message_and_consumer_counts(&queue).await == (1, 0)
    })
    .await;

    // A consumer that requeued the request at each try would use up its deliveries in this time.
    tokio::time::sleep(Duration::from_secs(3)).await;
    let channel = stack.amqp.channel().await;
    let message = channel
        .basic_get(queue.as_str().into(), Default::default())
        .await
        .unwrap()
        .unwrap();
    assert!(toolbus_infra::amqp::delivery_count(&message) <= 1);
    message
        .reject(lapin::options::BasicRejectOptions { requeue: true })
        .await
        .unwrap();
    stack.fault_proxy(Service::Postgres).restore();
    assert_success(&inbox.responses(1).await[0]);
}

#[tokio::test]
async fn processes_start_in_any_order_and_before_their_services() {
    let stack = Stack::builder().workers(0).start().await;
    stack.coordinator.kill().await;
    let wipe = "DROP SCHEMA public CASCADE; CREATE SCHEMA public";
    sqlx::raw_sql(wipe)
        .execute(&mut stack.database().await)
        .await
        .unwrap();
    Service::ALL
        .iter()
        .for_each(|service| stack.fault_proxy(*service).cut());
    let worker = stack.spawn_node("worker", &[]);
    worker.wait_until_unready("PostgreSQL").await;
    assert!(worker.get("/healthz").await.contains("ok"));
    Service::ALL
        .iter()
        .for_each(|service| stack.fault_proxy(*service).restore());
    worker.wait_until_unready("waiting for a coordinator").await;
    let coordinators =
        [(); 2].map(|()| stack.spawn_node("coordinator", &[("TOOLBUS_BUS_AUTH", "broker")]));
    for node in coordinators.iter().chain([&worker]) {
        node.wait_until_ready().await;
    }
    assert_success(
        &stack
            .amqp
            .request("tool.execute.request", json!({"tool_id": "echo"}))
            .await,
    );
}

#[tokio::test]
async fn a_silent_stall_of_each_service_is_noticed_and_survived() {
    let stack = Stack::start().await;
    stack.add_logging_tool("pay", json!({"lock": "one"})).await;
    for (service, check) in [
        (Service::Redis, "Redis"),
        (Service::Postgres, "PostgreSQL"),
        (Service::RabbitMq, "RabbitMQ"),
    ] {
        stack.fault_proxy(service).stall();
        let heal = async {
            stack.coordinator.wait_for_failing_check(check).await;
            stack.workers[0].wait_for_failing_check(check).await;
            stack.fault_proxy(service).restore();
        };
        assert_success(&tokio::join!(stack.call("pay", json!({})), heal).0);
        stack.wait_until_ready().await;
    }
    assert_eq!(stack.effects().len(), 3);
}

#[tokio::test]
async fn a_result_is_kept_through_a_database_outage_longer_than_the_lease() {
    let stack = Stack::builder()
        .set("TOOLBUS_LEASE_SECONDS", SHORT_LEASE_SECONDS)
        .start()
        .await;
    stack.add_gated_tool("pay", json!({})).await;
    let id = stack.submit(Request::new("pay", json!({}))).await;
    stack.wait_for_effects(1).await;
    stack.fault_proxy(Service::Postgres).cut();
    stack.open_gate();
    eventually("the lease lapses", async || {
        stack
            .count_executions("state = 'running' AND due_at < now()")
            .await
            == 1
    })
    .await;
    stack.fault_proxy(Service::Postgres).restore();
    assert_success(&stack.wait_for_outcome(&id).await);
}

#[tokio::test]
async fn a_caller_that_hangs_up_mid_statement_leaves_no_transaction_open() {
    let stack = Stack::builder().workers(0).start().await;
    stack
        .fault_proxy(Service::Postgres)
        .set_delay(Duration::from_millis(200));
    let new = serde_json::from_value(json!({"tenant_id": "late", "role": "agent"})).unwrap();
    for deadline in (1..=12).map(|steps| Duration::from_millis(50 * steps)) {
        let _ = tokio::time::timeout(deadline, stack.operator.create_key(&new)).await;
    }
    let id = stack.operator.create_key(&new).await.unwrap().id;
    let seen = "SELECT (SELECT count(*) FROM keys WHERE id::text = $1),
        (SELECT count(*) FROM pg_stat_activity \
            WHERE datname = current_database() AND state LIKE 'idle in%')";
    let seen: (i64, i64) = sqlx::query_as(seen)
        .bind(id)
        .fetch_one(&mut stack.database().await)
        .await
        .unwrap();
    assert_eq!(seen, (1, 0));
}

#[tokio::test]
async fn without_redis_only_calls_that_need_a_lock_or_limit_wait() {
    let stack = Stack::start().await;
    stack
        .add_logging_tool("cached", json!({"side_effects": "pure", "cache": {}}))
        .await;
    stack
        .add_logging_tool("limited", json!({"max_concurrency": 5}))
        .await;
    stack
        .add_shell_tool(
            "failing",
            "exit 1",
            json!({"circuit_breaker": {"min_calls": 2, "open_seconds": 600}}),
        )
        .await;
    stack.fault_proxy(Service::Redis).cut();
    let limited = stack.submit(Request::new("limited", json!({}))).await;
    stack.wait_until_waiting_for(&limited, "redis").await;
    for (tool_id, expected) in [
        ("cached", Ok(Status::Success)),
        ("cached", Ok(Status::Success)),
        ("failing", Err(Code::TOOL_FAILED)),
        ("failing", Err(Code::TOOL_FAILED)),
        ("failing", Err(Code::BREAKER_OPEN)),
    ] {
        assert_eq!(
            code_or_status(&stack.call(tool_id, json!({})).await),
            expected
        );
    }
    assert_eq!(stack.effects().len(), 2);
    stack.fault_proxy(Service::Redis).restore();
    assert_success(&stack.wait_for_outcome(&limited).await);
}

#[tokio::test]
async fn after_a_redis_failover_the_new_primary_is_used() {
    let stack = Stack::builder().workers(0).start().await;
    let services = Arc::clone(&stack.services);
    let [old, new] =
        blocking(move || [(); 2].map(|()| ExtraRedis::start(&services).unwrap())).await;
    stack.fault_proxy(Service::Redis).set_targets(&[old.port()]);
    let _worker = stack.add_node("worker", &[]).await;
    stack
        .add_logging_tool("quick", json!({"lock": "one"}))
        .await;
    stack.add_gated_tool("gated", json!({"lock": "one"})).await;
    assert_success(&stack.call("quick", json!({})).await);

    let mut demoted = redis_at(&old.url()).await;
    let mut promoted = redis_at(&new.url()).await;
    redis::cmd("REPLICAOF")
        .arg("127.0.0.1")
        .arg(new.port())
        .exec_async(&mut demoted)
        .await
        .unwrap();
    let id = stack.submit(Request::new("gated", json!({}))).await;
    stack.wait_until_waiting_for(&id, "redis").await;
    assert_eq!(
        stack.effects().len(),
        1,
        "a lock that could not be written is not held"
    );
    stack.fault_proxy(Service::Redis).set_targets(&[new.port()]);
    stack.wait_for_effects(2).await;
    let locks: Vec<String> = redis::cmd("KEYS")
        .arg("*:lock:*")
        .query_async(&mut promoted)
        .await
        .unwrap();
    assert_eq!(locks.len(), 1);
}

#[tokio::test]
async fn a_slow_redis_still_grants_a_lock_and_a_write_that_timed_out_blocks_nobody_for_long() {
    let stack = Stack::builder()
        .set("TOOLBUS_LEASE_SECONDS", SHORT_LEASE_SECONDS)
        .start()
        .await;
    stack.add_logging_tool("pay", json!({"lock": "one"})).await;
    stack.call("pay", json!({})).await;
    // The delay applies in each direction, and the two together exceed the Redis client's default
    // deadline.
    stack
        .fault_proxy(Service::Redis)
        .set_delay(Duration::from_millis(300));
    assert_success(&stack.call("pay", json!({})).await);
    assert_eq!(
        stack.workers[0]
            .metric(r#"toolbus_guard_waits_total{guard="redis"}"#)
            .await,
        0.0
    );

    // The write is held back past its deadline, and then arrives.
    stack.fault_proxy(Service::Redis).stall();
    let id = stack.submit(Request::new("pay", json!({}))).await;
    stack.wait_until_waiting_for(&id, "redis").await;
    stack.fault_proxy(Service::Redis).restore();
    assert_success(&stack.wait_for_outcome(&id).await);
    assert_eq!(stack.effects().len(), 3);
}
