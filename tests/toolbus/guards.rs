//! Locks, limits and breakers across a fleet.

use futures::future::join_all;
use serde_json::json;
use toolbus_client::{Code, Request};

use crate::support::{
    LOG_CALL, SHORT_LEASE_SECONDS, Stack, WAIT_FOR_GATE, assert_success, code, eventually, result,
};

#[tokio::test]
async fn calls_with_one_lock_name_run_one_at_a_time_with_rising_tokens() {
    let stack = Stack::builder().workers(2).start().await;
    sqlx::query("SELECT setval('fencing_tokens', 299999999)")
        .execute(&mut stack.database().await)
        .await
        .unwrap();
    let script = concat!(
        r#"mkdir "$DIR/inside" && sed 's/.*"fencing_token":\([^,}]*\).*/\1\n/' "#,
        r#""$TOOLBUS_CONTEXT" >> "$DIR/log" && sleep 0.02 && rmdir "$DIR/inside""#
    );
    for tool_id in ["deposit", "withdraw"] {
        stack
            .add_shell_tool(
                tool_id,
                script,
                json!({"lock": "account-${parameters.account}"}),
            )
            .await;
    }
    let calls = (0..20).map(|n| stack.call(["deposit", "withdraw"][n % 2], json!({"account": 7})));
    assert!(
        join_all(calls)
            .await
            .iter()
            .all(|response| response.error.is_none() && response.attempts == 1)
    );
    let tokens: Vec<u64> = stack
        .effects()
        .iter()
        .map(|token| token.parse().unwrap())
        .collect();
    assert!(
        tokens.len() == 20 && tokens[0] >= 300_000_000 && tokens.is_sorted_by(|a, b| a < b),
        "{tokens:?}"
    );
    assert_eq!(
        stack
            .call("deposit", json!({}))
            .await
            .error
            .unwrap()
            .details["field"],
        "parameters.account"
    );
}

#[tokio::test]
async fn a_call_that_waits_for_a_lock_holds_no_slot_and_gives_up_in_time() {
    let stack = Stack::builder().set("TOOLBUS_CONCURRENCY", 2).start().await;
    stack
        .add_gated_tool("patient", json!({"lock": "${parameters.name}"}))
        .await;
    stack
        .add_logging_tool(
            "hasty",
            json!({"lock": "${parameters.name}", "lock_wait_seconds": 0.3}),
        )
        .await;
    let submit = async || {
        stack
            .submit(Request::new("patient", json!({"name": "a"})))
            .await
    };
    submit().await;
    stack.wait_for_effects(1).await;
    let waiting = [submit().await, submit().await, submit().await];
    assert_success(&stack.call("hasty", json!({"name": "b"})).await);
    let error = stack
        .call("hasty", json!({"name": "a"}))
        .await
        .error
        .unwrap();
    assert_eq!(error.code, Code::LOCK_NOT_OBTAINED);
    assert!(error.retryable);

    // Once Redis has lost the lock, the database alone must keep a second holder out.
    redis::cmd("DEL")
        .arg(stack.redis_keys("lock:").await)
        .exec_async(&mut stack.redis().await)
        .await
        .unwrap();
    assert_eq!(
        code(&stack.call("hasty", json!({"name": "a"})).await),
        Code::LOCK_NOT_OBTAINED
    );
    assert_eq!(stack.effects().len(), 2);
    stack.open_gate();
    for id in waiting {
        assert_success(&stack.wait_for_outcome(&id).await);
    }
}

#[tokio::test]
async fn max_concurrency_holds_across_workers_and_a_dead_workers_slots_come_back() {
    let stack = Stack::builder()
        .set("TOOLBUS_LEASE_SECONDS", SHORT_LEASE_SECONDS)
        .start()
        .await;
    stack
        .add_gated_tool("t", json!({"max_concurrency": 2}))
        .await;
    let submit = async || stack.submit(Request::new("t", json!({}))).await;
    join_all([submit(), submit()]).await;
    stack.wait_for_effects(2).await;
    let _second = stack.add_node("worker", &[]).await;
    for id in join_all((0..4).map(|_| submit())).await {
        stack.wait_until_waiting_for(&id, "max_concurrency").await;
    }
    assert_eq!(stack.effects().len(), 2);

    // Calls keep arriving, since steady traffic must not keep the dead worker's slots alive.
    stack.workers[0].kill().await;
    eventually("both slots are used again, under traffic", async || {
        submit().await;
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        stack.effects().len() >= 4
    })
    .await;
    let one_too_many = submit().await;
    stack
        .wait_until_waiting_for(&one_too_many, "max_concurrency")
        .await;
    assert_eq!(stack.effects().len(), 4);
    stack.open_gate();
    eventually("all end", async || {
        stack.count_executions("status IS NULL").await == 0
    })
    .await;
    assert_eq!(stack.count_executions("status <> 'success'").await, 2);
}

#[tokio::test]
async fn calls_over_the_rate_limit_wait_for_a_later_window() {
    let stack = Stack::builder().workers(2).start().await;
    stack
        .add_logging_tool("t", json!({"rate_limit": {"calls": 3, "per_seconds": 1}}))
        .await;
    stack
        .add_logging_tool(
            "hourly",
            json!({"rate_limit": {"calls": 2, "per_seconds": 3600}}),
        )
        .await;
    let began = std::time::Instant::now();
    assert!(
        join_all((0..10).map(|_| stack.call("t", json!({}))))
            .await
            .iter()
            .all(|response| response.attempts == 1)
    );
    assert!(
        began.elapsed().as_secs_f64() >= 2.99,
        "ten calls at three a second need four windows"
    );

    join_all((0..5).map(|_| stack.submit(Request::new("hourly", json!({}))))).await;
    eventually("three wait", async || {
        stack
            .count_executions("state = 'delayed' AND wait = 'rate_limit'")
            .await
            == 3
    })
    .await;
    stack.wait_for_effects(12).await;
    assert_eq!(stack.effects().len(), 12);
}

#[tokio::test]
async fn a_call_that_never_starts_gives_its_place_in_the_rate_limit_back() {
    let stack = Stack::start().await;
    let manifest = json!({
        "rate_limit": {"calls": 1, "per_seconds": 3600},
        "run": {"kind": "process", "command": ["no-such-program"]},
    });
    stack.add_shell_tool("t", "", manifest).await;
    for _ in 0..2 {
        assert_eq!(code(&stack.call("t", json!({})).await), Code::TOOL_FAILED);
    }
}

#[tokio::test]
async fn calls_that_expire_at_the_rate_limit_delay_no_later_call() {
    let stack = Stack::start().await;
    stack
        .add_logging_tool("t", json!({"rate_limit": {"calls": 1, "per_seconds": 2}}))
        .await;
    let expiring_request = || Request {
        expires_in_seconds: Some(3.0),
        ..Request::new("t", json!({}))
    };
    join_all((0..200).map(|_| stack.send(expiring_request()))).await;
    eventually(
        "the last start has left the rate limit's window",
        async || stack.redis_keys("starts:").await.is_empty(),
    )
    .await;
    // If the expired calls kept their places in line, this call would wait for minutes.
    assert_eq!(stack.call("t", json!({})).await.error, None);
}

/// Registers the tool `t`, which fails until the file `healed` exists. A call's parameters can make
/// it hang, or exit with the status for a caller's mistake.
async fn add_tool_with_breaker(stack: &Stack, open_seconds: f64) {
    let script = format!(
        "{LOG_CALL} case $call in *hang*) {WAIT_FOR_GATE};; *bad*) exit 64;; esac; \
         [ -e \"$DIR/healed\" ]"
    );
    stack
        .add_shell_tool(
            "t",
            &script,
            json!({"circuit_breaker": {"window": 4, "min_calls": 4, "open_seconds": open_seconds}}),
        )
        .await;
}

/// Opens the breaker of `t` with four failing calls.
async fn trip_breaker(stack: &Stack) {
    for n in 0..4 {
        assert_eq!(
            code(
                &stack
                    .send(Request::new("t", json!({})).with_id(format!("trip-{n}")))
                    .await
            ),
            Code::TOOL_FAILED
        );
    }
    stack
        .events
        .wait_for_event("tool.breaker.opened", "trip-3")
        .await;
}

#[tokio::test]
async fn an_open_breaker_refuses_on_every_worker_and_leads_to_the_fallback() {
    let stack = Stack::builder().workers(2).start().await;
    add_tool_with_breaker(&stack, 3600.0).await;
    trip_breaker(&stack).await;
    for _ in 0..4 {
        let refused = stack.call("t", json!({})).await;
        let error = refused.error.unwrap();
        assert!(
            error.code == Code::BREAKER_OPEN
                && error.retryable
                && error.details["retry_after_ms"].as_u64() > Some(0)
        );
        assert_eq!(refused.attempts, 0);
    }
    assert_eq!(stack.effects().len(), 4);

    stack
        .add_shell_tool(
            "pay",
            "exit 1",
            json!({"circuit_breaker": {"window": 1, "open_seconds": 3600}, "fallback": "echo"}),
        )
        .await;
    assert_eq!(code(&stack.call("pay", json!({})).await), Code::TOOL_FAILED);
    assert_eq!(
        result(&stack.call("pay", json!({"n": 1})).await),
        json!({"n": 1})
    );
}

#[tokio::test]
async fn the_one_probe_is_released_however_it_ends() {
    let stack = Stack::builder()
        .set("TOOLBUS_LEASE_SECONDS", SHORT_LEASE_SECONDS)
        .start()
        .await;
    add_tool_with_breaker(&stack, 0.001).await;
    trip_breaker(&stack).await;
    let hanging_probe = async |effects| {
        let id = stack.submit(Request::new("t", json!({"hang": 1}))).await;
        stack.wait_for_effects(effects).await;
        assert_eq!(
            code(&stack.call("t", json!({})).await),
            Code::BREAKER_OPEN,
            "there is one probe at a time"
        );
        id
    };
    let cancelled = hanging_probe(5).await;
    stack.http.cancel(&cancelled).await.unwrap();
    stack
        .events
        .wait_for_event("tool.execution.failed", &cancelled)
        .await;
    assert_eq!(
        code(&stack.call("t", json!({"bad": 1})).await),
        Code::TOOL_FAILED
    );

    let lost = hanging_probe(7).await;
    stack.workers[0].kill().await;
    let _replacement = stack.add_node("worker", &[]).await;
    stack
        .events
        .wait_for_event("tool.execution.failed", &lost)
        .await;
    stack.touch("healed");
    assert_success(
        &stack
            .send(Request::new("t", json!({})).with_id("healer"))
            .await,
    );
    stack
        .events
        .wait_for_event("tool.breaker.closed", "healer")
        .await;
    assert!(
        join_all((0..4).map(|_| stack.call("t", json!({}))))
            .await
            .iter()
            .all(|response| response.error.is_none())
    );
}

#[tokio::test]
async fn a_callers_own_mistakes_do_not_open_the_breaker() {
    let stack = Stack::start().await;
    add_tool_with_breaker(&stack, 3600.0).await;
    stack.touch("healed");
    let short_timeout = toolbus_schemas::request::ResourceLimits {
        timeout_seconds: Some(0.05),
        ..Default::default()
    };
    for _ in 0..10 {
        assert_eq!(
            code(&stack.call("t", json!({"bad": 1})).await),
            Code::TOOL_FAILED
        );
        assert_eq!(
            code(
                &stack
                    .send(Request {
                        resource_limits: Some(short_timeout),
                        ..Request::new("t", json!({"hang": 1}))
                    })
                    .await
            ),
            Code::TIMEOUT
        );
    }
    assert_success(&stack.call("t", json!({})).await);
}
