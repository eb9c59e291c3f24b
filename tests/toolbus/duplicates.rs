//! The same call, sent or delivered more than once.

use futures::future::join_all;
use lapin::options::{BasicGetOptions, BasicRejectOptions};
use serde_json::json;
use toolbus_client::{Code, Request, Response, Status};

use crate::support::{
    Stack, TEST_TIMEOUT, assert_success, code, code_or_status, eventually, merge, result,
};

/// The routing key of requests, as outside publishers write it.
const REQUEST_KEY: &str = "tool.execute.request";

#[tokio::test]
async fn one_id_sent_five_times_to_two_coordinators_and_two_workers_runs_once() {
    let stack = Stack::builder().workers(2).start().await;
    let second = stack.add_node("coordinator", &[]).await;
    stack.add_gated_tool("pay", json!({})).await;
    let body = json!({
        "invocation_id": "same",
        "tool_id": "pay",
        "parameters": {"sum": 5},
        "capability_token": stack.key,
    });
    let over_http = async |url: &str| {
        let request = Request::new("pay", json!({"sum": 5})).with_id("same");
        toolbus_client::Http::new(url, &stack.key)
            .unwrap()
            .invoke(request, TEST_TIMEOUT)
            .await
            .unwrap()
    };
    let release = async {
        let waiting = async || {
            sqlx::query_scalar::<_, i64>("SELECT count(*) FROM replies")
                .fetch_one(&mut stack.database().await)
                .await
        };
        eventually("four duplicates wait", async || {
            waiting().await.unwrap() >= 4
        })
        .await;
        stack.open_gate();
    };
    let on_the_bus = join_all((0..3).map(|_| stack.amqp.request(REQUEST_KEY, &body)));
    let (mut responses, first, other, ()) = tokio::join!(
        on_the_bus,
        over_http(&stack.coordinator.url),
        over_http(&second.url),
        release
    );
    responses.extend([first, other, stack.amqp.request(REQUEST_KEY, &body).await]);

    assert!(
        responses.iter().all(|response| *response == responses[0]),
        "{responses:#?}"
    );
    assert_eq!(result(&responses[0]), json!({"sum": 5}));
    assert_eq!(responses[0].attempts, 1);
    assert_eq!(stack.effects().len(), 1);
    stack
        .events
        .assert_event_kinds("same", &["started", "completed"])
        .await;
}

#[tokio::test]
async fn a_repeated_work_message_changes_nothing_during_the_run_or_after_it() {
    let stack = Stack::builder().workers(2).start().await;
    stack.add_gated_tool("pay", json!({})).await;
    let exchange = stack.topology.work_exchange();
    let queue = stack.topology.work_queue("default", true);
    let recorder = stack.amqp.record_exchange(&exchange, &queue).await;
    let id = stack.submit(Request::new("pay", json!({}))).await;
    let (properties, work) = recorder.messages(1).await.remove(0);
    let repeat = async || {
        for _ in 0..2 {
            stack
                .amqp
                .publish_to(&exchange, &queue, work.as_bytes(), properties.clone())
                .await;
        }
        // Once this holds, each worker has taken its copy.
        join_all((0..4).map(|_| stack.call("echo", json!({})))).await;
    };
    stack.wait_for_effects(1).await;
    repeat().await;
    stack.open_gate();
    let outcome = stack.wait_for_outcome(&id).await;
    repeat().await;
    assert_success(&outcome);
    assert_eq!(stack.effects().len(), 1);
    assert_eq!(stack.wait_for_outcome(&id).await, outcome);
    stack
        .events
        .assert_event_kinds(&id, &["started", "completed"])
        .await;
}

#[tokio::test]
async fn an_id_reused_for_another_call_is_refused_and_leaves_the_first() {
    let stack = Stack::start().await;
    let first = stack
        .send(Request::new("echo", json!({"a": 1, "b": 2})).with_id("x"))
        .await;
    let mut as_another = Request::new("echo", json!({"a": 1, "b": 2}));
    as_another.agent_context.user_id = Some("u2".into());
    for other in [
        Request::new("echo", json!({"a": 2})),
        Request::new("none", json!({"a": 1, "b": 2})),
        as_another,
    ] {
        let refused = stack.send(other.with_id("x")).await;
        assert_eq!((code(&refused), refused.recorded), (Code::ID_REUSED, false));
    }
    assert_eq!(
        stack
            .send(Request::new("echo", json!({"b": 2, "a": 1})).with_id("x"))
            .await,
        first
    );
    stack
        .events
        .assert_event_kinds("x", &["started", "completed"])
        .await;
}

#[tokio::test]
async fn an_idempotency_key_shares_one_run_across_ids() {
    let stack = Stack::start().await;
    let keyed = |id: &str, key: &str, parameters| Request {
        idempotency_key: Some(key.into()),
        ..Request::new("pay", parameters).with_id(id)
    };
    assert_eq!(
        code(&stack.send(keyed("early", "k", json!({}))).await),
        Code::TOOL_NOT_FOUND
    );
    stack
        .add_gated_tool("pay", json!({"side_effects": "read"}))
        .await;

    let short_timeout = toolbus_schemas::request::ResourceLimits {
        timeout_seconds: Some(0.05),
        ..Default::default()
    };
    let timed_out = stack
        .send(Request {
            resource_limits: Some(short_timeout),
            ..keyed("hurried", "k", json!({"n": 1}))
        })
        .await;
    assert_eq!(code(&timed_out), Code::TIMEOUT);
    assert!(timed_out.error.unwrap().retryable);

    stack.submit(keyed("a", "k", json!({"n": 2}))).await;
    stack.submit(keyed("b", "k", json!({"n": 2}))).await;
    stack.wait_until_waiting_for("b", "idempotency_key").await;
    assert_eq!(
        code(&stack.send(keyed("c", "k", json!({"n": 3}))).await),
        Code::ID_REUSED
    );
    stack.open_gate();
    for id in ["a", "b", "c"] {
        let response = stack.send(keyed(id, "k", json!({"n": 2}))).await;
        assert_eq!(result(&response), json!({"n": 2}));
        assert_eq!(response.invocation_id, Some(id.into()));
    }
    let runs = || {
        stack
            .effects()
            .iter()
            .filter(|call| call.contains('2'))
            .count()
    };
    assert_eq!(runs(), 1);
    stack.events.assert_event_kinds("b", &["completed"]).await;

    let age = "UPDATE executions SET finished_at = finished_at - interval '25 h'";
    sqlx::query(age)
        .execute(&mut stack.database().await)
        .await
        .unwrap();
    assert_success(&stack.send(keyed("d", "k", json!({"n": 2}))).await);
    assert_eq!(runs(), 2);
}

#[tokio::test]
async fn an_id_or_a_key_with_another_context_version_or_project_is_refused() {
    let stack = Stack::start().await;
    for version in ["1.0.0", "2.0.0"] {
        stack
            .add_logging_tool("pay", json!({"version": version}))
            .await;
    }
    for name in ["invocation_id", "idempotency_key"] {
        let first = json!({
            name: name,
            "tool_version": "1.0.0",
            "tool_context": {"a": 1, "b": 2},
            "project_id": "p",
        });
        let send = async |change| {
            code_or_status(
                &stack
                    .call_as(&stack.key, "pay", merge(first.clone(), change))
                    .await,
            )
        };
        for same in [
            json!({}),
            json!({"tool_context": {"b": 2, "a": 1}}),
            json!({"tool_version": "^1"}),
        ] {
            assert_eq!(send(same).await, Ok(Status::Success));
        }
        for other in [
            json!({"tool_context": {"a": 2, "b": 2}}),
            json!({"tool_context": null}),
            json!({"tool_version": "2.0.0"}),
            json!({"tool_version": null}),
            json!({"project_id": "q"}),
        ] {
            assert_eq!(
                send(other.clone()).await,
                Err(Code::ID_REUSED),
                "{name}: {other}"
            );
        }
    }
    // A retry that spans a deployment is still the same call.
    let keyed = async || {
        stack
            .call_as(&stack.key, "pay", json!({"idempotency_key": "newest"}))
            .await
            .tool_version
    };
    let before = keyed().await;
    stack
        .add_logging_tool("pay", json!({"version": "3.0.0"}))
        .await;
    assert_eq!((keyed().await, stack.effects().len()), (before, 3));
}

#[tokio::test]
async fn a_redelivered_request_without_an_id_is_merged_and_flagged_unless_it_is_repeatable() {
    let stack = Stack::start().await;
    stack.add_logging_tool("pay", json!({})).await;
    stack.add_gated_tool("slow", json!({})).await;
    let inbox = stack.amqp.reply_queue().await;
    let body = |tool_id, n| {
        json!({
            "tool_id": tool_id,
            "parameters": {"n": n},
            "capability_token": stack.key,
        })
    };
    for (count, (tool_id, n)) in (1..).zip([("pay", 1), ("pay", 1), ("echo", 3)]) {
        stack
            .amqp
            .publish(REQUEST_KEY, body(tool_id, n), inbox.reply_properties())
            .await;
        inbox.responses(count).await;
    }
    stack
        .amqp
        .publish(REQUEST_KEY, body("slow", 4), inbox.reply_properties())
        .await;
    stack.wait_for_effects(3).await;

    // The first copy of each is taken and handed back, as by a coordinator that died.
    stack.coordinator.kill().await;
    eventually("its consumer is gone", async || {
        stack
            .amqp
            .message_and_consumer_counts(&stack.topology.requests_queue())
            .await
            .1
            == 0
    })
    .await;
    let channel = stack.amqp.channel().await;
    let mut taken = Vec::new();
    for (count, (tool_id, n)) in (1..).zip([("pay", 1), ("pay", 2), ("echo", 3), ("slow", 4)]) {
        stack
            .amqp
            .publish(REQUEST_KEY, body(tool_id, n), inbox.reply_properties())
            .await;
        let get = async || {
            channel
                .basic_get(
                    stack.topology.requests_queue().into(),
                    BasicGetOptions::default(),
                )
                .await
                .unwrap()
        };
        eventually("the request is taken", async || {
            taken.extend(get().await.filter(|message| !message.redelivered));
            taken.len() == count
        })
        .await;
    }
    for message in taken {
        message
            .reject(BasicRejectOptions { requeue: true })
            .await
            .unwrap();
    }
    let _coordinator = stack.add_node("coordinator", &[]).await;
    let until_merged = async |n: u32| {
        let is_merged = |response: &Response| {
            result(response)["n"] == n
                && response.execution_metadata.merged_with == response.invocation_id
        };
        eventually(&format!("{n} is merged"), async || {
            inbox.responses(0).await.iter().any(is_merged)
        })
        .await;
    };
    until_merged(1).await;
    eventually("the repeatable call runs again", async || {
        stack
            .count_executions("tool_id = 'echo' AND status = 'success'")
            .await
            == 2
    })
    .await;
    eventually("the copy of the running call waits", async || {
        stack.count_executions("tool_id = 'slow' AND awaited").await == 1
    })
    .await;
    stack.open_gate();
    until_merged(4).await;
    stack.wait_for_effects(4).await;

    stack
        .amqp
        .publish(REQUEST_KEY, body("pay", 2), inbox.reply_properties())
        .await;
    until_merged(2).await;
    assert_eq!(
        stack.effects().len(),
        4,
        "neither a copy runs, nor a first delivery that comes after its copy"
    );
}

#[tokio::test]
async fn many_senders_of_one_large_outcome_are_all_answered() {
    let stack = Stack::start().await;
    stack
        .add_shell_tool(
            "large",
            r#"printf '"'; head -c 1000000 /dev/zero | tr '\0' x; printf '"'"#,
            json!({}),
        )
        .await;
    let keyed = |id: usize| Request {
        idempotency_key: Some("k".into()),
        ..Request::new("large", json!({})).with_id(id.to_string())
    };
    let first = stack.send(keyed(0)).await;
    let responses = join_all((0..40).map(|n| stack.send(keyed(n % 2 * n)))).await;
    assert!(
        responses
            .iter()
            .all(|response| response.error.is_none() && response.result == first.result)
    );
    assert_eq!(stack.count_executions("attempts > 0").await, 1);
    assert_eq!(stack.count_executions("status = 'success'").await, 21);
}
