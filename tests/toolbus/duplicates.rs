//! The same call, sent or delivered more than once.

use futures::future::join_all;
use lapin::options::{BasicGetOptions, BasicRejectOptions};
use serde_json::json;
use toolbus_client::Request;

use crate::support::{PATIENCE, Stack, code, eventually, result};

const REQUEST: &str = "tool.execute.request";

#[tokio::test]
async fn one_id_sent_five_times_to_two_coordinators_and_two_workers_runs_once() {
    let stack = Stack::with().workers(2).start().await;
    let second = stack.add("coordinator", &[]).await;
    stack.gated_tool("pay", json!({})).await;
    let body =
        json!({"invocation_id": "same", "tool_id": "pay", "parameters": {"sum": 5}, "capability_token": stack.key});
    let over_http = async |url: &str| {
        let request = Request::new("pay", json!({"sum": 5})).with_id("same");
        toolbus_client::Http::new(url, &stack.key).unwrap().invoke(request, PATIENCE).await.unwrap()
    };
    let release = async {
        let waiting = async || {
            sqlx::query_scalar::<_, i64>("SELECT count(*) FROM replies").fetch_one(&mut stack.database().await).await
        };
        eventually("four duplicates wait", async || waiting().await.unwrap() >= 4).await;
        stack.open_gate();
    };
    let on_the_bus = join_all((0..3).map(|_| stack.amqp.ask(REQUEST, &body)));
    let (mut responses, first, other, ()) =
        tokio::join!(on_the_bus, over_http(&stack.coordinator.url), over_http(&second.url), release);
    responses.extend([first, other, stack.amqp.ask(REQUEST, &body).await]);

    assert!(responses.iter().all(|response| *response == responses[0]), "{responses:#?}");
    assert_eq!((result(&responses[0]), responses[0].attempts, stack.effects().len()), (json!({"sum": 5}), 1, 1));
    stack.events.expect("same", &["started", "completed"]).await;
}

#[tokio::test]
async fn a_repeated_work_message_changes_nothing_during_the_run_or_after_it() {
    let stack = Stack::with().workers(2).start().await;
    stack.gated_tool("pay", json!({})).await;
    let (exchange, queue) = (stack.topology.work_exchange(), stack.topology.work_queue("default", true));
    let tap = stack.amqp.tap(&exchange, &queue).await;
    let id = stack.begin(Request::new("pay", json!({}))).await;
    let (properties, work) = tap.messages(1).await.remove(0);
    let repeat = async || {
        for _ in 0..2 {
            stack.amqp.publish_to(&exchange, &queue, work.as_bytes(), properties.clone()).await;
        }
        // Each worker has then taken its copy.
        join_all((0..4).map(|_| stack.call("echo", json!({})))).await;
    };
    stack.until_effects(1).await;
    repeat().await;
    stack.open_gate();
    let outcome = stack.outcome(&id).await;
    repeat().await;
    assert_eq!((code(&outcome), stack.effects().len()), ("success".into(), 1));
    assert_eq!(stack.outcome(&id).await, outcome);
    stack.events.expect(&id, &["started", "completed"]).await;
}

#[tokio::test]
async fn an_id_reused_for_another_call_is_refused_and_leaves_the_first() {
    let stack = Stack::start().await;
    let first = stack.send(Request::new("echo", json!({"a": 1, "b": 2})).with_id("x")).await;
    let mut as_another = Request::new("echo", json!({"a": 1, "b": 2}));
    as_another.agent_context.user_id = Some("u2".into());
    for other in [Request::new("echo", json!({"a": 2})), Request::new("none", json!({"a": 1, "b": 2})), as_another] {
        let refused = stack.send(other.with_id("x")).await;
        assert_eq!((code(&refused), refused.recorded), ("E3406".into(), false));
    }
    assert_eq!(stack.send(Request::new("echo", json!({"b": 2, "a": 1})).with_id("x")).await, first);
    stack.events.expect("x", &["started", "completed"]).await;
}

#[tokio::test]
async fn an_idempotency_key_shares_one_run_across_ids() {
    let stack = Stack::start().await;
    let keyed = |id: &str, key: &str, parameters| Request {
        idempotency_key: Some(key.into()),
        ..Request::new("pay", parameters).with_id(id)
    };
    assert_eq!(code(&stack.send(keyed("early", "k", json!({}))).await), "E3001");
    stack.gated_tool("pay", json!({"side_effects": "read"})).await;

    let hurried = toolbus_schemas::request::ResourceLimits { timeout_seconds: Some(0.05), ..Default::default() };
    let timed_out =
        stack.send(Request { resource_limits: Some(hurried), ..keyed("hurried", "k", json!({"n": 1})) }).await;
    assert_eq!((code(&timed_out), timed_out.error.unwrap().retryable), ("E3103".into(), true));

    stack.begin(keyed("a", "k", json!({"n": 2}))).await;
    stack.begin(keyed("b", "k", json!({"n": 2}))).await;
    stack.until_waiting_for("b", "idempotency_key").await;
    assert_eq!(code(&stack.send(keyed("c", "k", json!({"n": 3}))).await), "E3406");
    stack.open_gate();
    for id in ["a", "b", "c"] {
        let response = stack.send(keyed(id, "k", json!({"n": 2}))).await;
        assert_eq!((result(&response), response.invocation_id), (json!({"n": 2}), Some(id.into())));
    }
    let runs = || stack.effects().iter().filter(|call| call.contains('2')).count();
    assert_eq!(runs(), 1);
    stack.events.expect("b", &["completed"]).await;

    let age = "UPDATE executions SET finished_at = finished_at - interval '25 h'";
    sqlx::query(age).execute(&mut stack.database().await).await.unwrap();
    assert_eq!((code(&stack.send(keyed("d", "k", json!({"n": 2}))).await), runs()), ("success".into(), 2));
}

#[tokio::test]
async fn identical_requests_without_ids_are_one_call_only_when_one_is_redelivered() {
    let stack = Stack::start().await;
    stack.quick_tool("pay", json!({})).await;
    let inbox = stack.amqp.inbox().await;
    let body = |n| json!({"tool_id": "pay", "parameters": {"n": n}, "capability_token": stack.key});
    for count in 1..=2 {
        stack.amqp.publish(REQUEST, body(1), inbox.address()).await;
        inbox.responses(count).await;
    }
    assert_eq!(stack.effects().len(), 2);

    // The first copy of each is taken and handed back, as by a coordinator that died.
    stack.coordinator.kill().await;
    eventually("its consumer is gone", async || stack.amqp.inspect(&stack.topology.requests_queue()).await.1 == 0)
        .await;
    let channel = stack.amqp.channel().await;
    let mut taken = Vec::new();
    for n in [1, 2] {
        stack.amqp.publish(REQUEST, body(n), inbox.address()).await;
        let get = async || {
            channel.basic_get(stack.topology.requests_queue().into(), BasicGetOptions::default()).await.unwrap()
        };
        eventually("the request is taken", async || {
            taken.extend(get().await.filter(|message| !message.redelivered));
            taken.len() == n
        })
        .await;
    }
    for message in taken {
        message.reject(BasicRejectOptions { requeue: true }).await.unwrap();
    }
    let _coordinator = stack.add("coordinator", &[]).await;
    let about =
        async |n, count| inbox.responses(count).await.iter().filter(|response| result(response)["n"] == n).count();
    eventually("the copies are answered", async || about(1, 0).await >= 3 && about(2, 0).await >= 1).await;
    assert_eq!(stack.effects().len(), 3, "the copy of a recorded request does not run");

    stack.amqp.publish(REQUEST, body(2), inbox.address()).await;
    eventually("the late first delivery is answered", async || about(2, 0).await >= 2).await;
    assert_eq!(stack.effects().len(), 3, "nor does a first delivery that comes after its copy");
}

#[tokio::test]
async fn many_senders_of_one_large_outcome_are_all_answered() {
    let stack = Stack::start().await;
    stack.tool("large", r#"printf '"'; head -c 1000000 /dev/zero | tr '\0' x; printf '"'"#, json!({})).await;
    let keyed = |id: usize| Request {
        idempotency_key: Some("k".into()),
        ..Request::new("large", json!({})).with_id(id.to_string())
    };
    let first = stack.send(keyed(0)).await;
    let responses = join_all((0..40).map(|n| stack.send(keyed(n % 2 * n)))).await;
    assert!(responses.iter().all(|response| response.error.is_none() && response.result == first.result));
    assert_eq!((stack.count("attempts > 0").await, stack.count("status = 'success'").await), (1, 21));
}
