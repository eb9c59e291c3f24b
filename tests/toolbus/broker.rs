//! Bad messages, and a broker whose queues are not as they should be.

use lapin::BasicProperties;
use lapin::options::QueueDeclareOptions;
use lapin::types::FieldTable;
use serde_json::json;
use toolbus_client::{Code, Request};

use crate::support::{Stack, assert_success, code, eventually, python_prefix, result};

/// The routing key of requests, as outside publishers write it.
const REQUEST_KEY: &str = "tool.execute.request";

#[tokio::test]
async fn a_malformed_message_is_kept_and_can_be_inspected_mended_and_replayed() {
    let stack = Stack::start().await;
    let inbox = stack.amqp.reply_queue().await;
    let broken = format!(r#"{{"capability_token": "{}", "tool":"#, stack.key);
    stack
        .amqp
        .publish(
            REQUEST_KEY,
            &broken,
            inbox.reply_properties().with_correlation_id("c".into()),
        )
        .await;
    let refusal = inbox.responses(1).await.remove(0);
    assert_eq!((code(&refusal), refusal.recorded), (Code::MALFORMED, false));
    stack
        .amqp
        .publish_to(
            &stack.topology.requests_exchange,
            REQUEST_KEY,
            &[0xE9; 200 * 1024],
            BasicProperties::default(),
        )
        .await;
    assert_success(&stack.call("echo", json!({})).await);

    let list = async || {
        stack.command_json(&["dead", "list"]).await["items"]
            .as_array()
            .unwrap()
            .clone()
    };
    eventually("both are kept", async || list().await.len() == 2).await;
    for _ in 0..22 {
        list().await;
    }
    let letters = list().await;
    let id = letters
        .iter()
        .find(|letter| letter["bytes"] == broken.len())
        .unwrap()["id"]
        .as_str()
        .unwrap();
    assert_eq!(
        stack.command_json(&["dead", "show", id]).await["body"],
        r#"{"capability_token": "[key]", "tool":"#
    );
    assert_eq!(
        stack.command_json(&["dead", "show", id, "--reveal"]).await["body"],
        broken
    );

    let mended =
        json!({"capability_token": stack.key, "tool_id": "echo", "parameters": {"mended": true}});
    std::fs::write(stack.dir.path().join("mended.json"), mended.to_string()).unwrap();
    assert_eq!(
        stack
            .command_json(&["dead", "replay", id, "--body", "mended.json"])
            .await["replayed"],
        1
    );
    assert_eq!(
        result(&inbox.responses(2).await[1]),
        json!({"mended": true})
    );
    assert_eq!(
        stack.command_json(&["dead", "replay", "--all"]).await["replayed"],
        1
    );
    eventually("it dies again", async || list().await.len() == 1).await;
    assert_eq!(
        stack.command_json(&["dead", "drop", "--all"]).await["dropped"],
        1
    );
    assert!(list().await.is_empty());
}

#[tokio::test]
async fn long_or_odd_ids_and_addresses_break_nothing() {
    let stack = Stack::start().await;
    let inbox = stack.amqp.reply_queue().await;
    let responses = stack
        .amqp
        .record_exchange(&stack.topology.responses_exchange, "#")
        .await;
    let body =
        |id: &str| json!({"invocation_id": id, "tool_id": "echo", "capability_token": stack.key});
    // This text is 384 bytes long, which no AMQP key or property could hold.
    let id = "€".repeat(128);
    let correlation_id = "c".repeat(255);
    stack
        .amqp
        .publish(
            REQUEST_KEY,
            body(&id),
            inbox
                .reply_properties()
                .with_correlation_id(correlation_id.as_str().into()),
        )
        .await;
    assert_eq!(
        inbox.messages(1).await[0]
            .0
            .correlation_id()
            .as_ref()
            .unwrap()
            .as_str(),
        correlation_id
    );
    stack
        .events
        .assert_event_kinds(&id, &["started", "completed"])
        .await;
    assert_eq!(
        stack
            .amqp
            .request(REQUEST_KEY, body(&"x".repeat(300)))
            .await
            .error
            .unwrap()
            .details["field"],
        "invocation_id"
    );

    let to = |queue: String| BasicProperties::default().with_reply_to(queue.into());
    stack
        .amqp
        .publish(
            REQUEST_KEY,
            body("loop"),
            to(stack.topology.requests_queue()),
        )
        .await;
    assert_eq!(
        responses.responses(1).await[0]
            .error
            .as_ref()
            .unwrap()
            .details["field"],
        "reply_to"
    );
    for (id, queue) in [
        ("gone", "a queue that has gone"),
        ("forged", "amq.rabbitmq.reply-to.g1h2AA.x"),
    ] {
        stack
            .amqp
            .publish(REQUEST_KEY, body(id), to(queue.into()))
            .await;
        stack
            .events
            .assert_event_kinds(id, &["started", "completed"])
            .await;
    }
    eventually("all are announced", async || {
        stack.count_executions("due_at IS NOT NULL").await == 0
    })
    .await;
    assert_success(&stack.amqp.request(REQUEST_KEY, body("gone")).await);
    assert_eq!(stack.count_executions("true").await, 3);
}

/// A correlation id that is not UTF-8 breaks the connection of whoever receives it.
#[tokio::test]
async fn a_message_that_breaks_its_consumer_is_set_aside_and_its_neighbours_run() {
    let stack = Stack::start().await;
    let inbox = stack.amqp.reply_queue().await;
    let script = "import pika, sys
url, exchange, queue, body = sys.argv[1:]
channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
channel.confirm_delivery()
for n, id in enumerate(['a', b'\\xff\\xfe', 'b', 'c', 'nul\\0']):
    properties = pika.BasicProperties(reply_to=queue, correlation_id=id)
    channel.basic_publish(exchange, 'tool.execute.request', body.replace('NUMBER', str(n)), \
        properties)";
    let body = json!({"invocation_id": "NUMBER", "tool_id": "echo", "capability_token": stack.key})
        .to_string();
    let mut publisher = tokio::process::Command::new(python_prefix().await.join("bin/python3"));
    publisher.args([
        "-c",
        script,
        &stack.amqp.url,
        &stack.topology.requests_exchange,
        &inbox.queue,
        &body,
    ]);
    assert!(publisher.status().await.unwrap().success());
    for id in ["0", "2", "3"] {
        stack
            .events
            .wait_for_event("tool.execution.completed", id)
            .await;
    }
    let refusal = async || {
        inbox
            .responses(0)
            .await
            .into_iter()
            .find_map(|response| response.error)
    };
    eventually("the id with a NUL is refused", async || {
        refusal().await.is_some()
    })
    .await;
    assert_eq!(refusal().await.unwrap().details["field"], "correlation_id");
    eventually("it is set aside", async || {
        stack
            .amqp
            .message_and_consumer_counts(&stack.topology.undecodable_queue())
            .await
            .0
            == 1
    })
    .await;
    stack.wait_until_ready().await;
    assert_success(&stack.call("echo", json!({})).await);
    stack.run_job("retire").await;
    assert_eq!(
        stack
            .amqp
            .message_and_consumer_counts(&stack.topology.undecodable_queue())
            .await
            .0,
        0,
        "it holds a key in the clear"
    );
}

#[tokio::test]
async fn a_request_that_is_delivered_again_and_again_ends_in_one_failed_event() {
    let stack = Stack::start().await;
    stack.coordinator.kill().await;
    let inbox = stack.amqp.reply_queue().await;
    let channel = stack.amqp.channel().await;
    let body = json!({"invocation_id": "poison", "tool_id": "echo", "capability_token": stack.key});
    stack
        .amqp
        .publish(REQUEST_KEY, body, inbox.reply_properties())
        .await;
    let mut deliveries_alone = 0;
    eventually("it has been taken alone twelve times", async || {
        for queue in [
            stack.topology.requests_queue(),
            stack.topology.suspects_queue(),
        ] {
            if let Some(message) = channel
                .basic_get(queue.as_str().into(), Default::default())
                .await
                .unwrap()
            {
                message
                    .reject(lapin::options::BasicRejectOptions { requeue: true })
                    .await
                    .unwrap();
                deliveries_alone += u32::from(queue == stack.topology.suspects_queue());
            }
        }
        deliveries_alone == 12
    })
    .await;
    let _coordinator = stack.add_node("coordinator", &[]).await;
    assert_eq!(code(&inbox.responses(1).await[0]), Code::LOST_TOO_OFTEN);
    stack.events.assert_event_kinds("poison", &["failed"]).await;
    eventually("it is in the dead queue", async || {
        stack
            .amqp
            .message_and_consumer_counts(&stack.topology.dead_queue())
            .await
            .0
            == 1
    })
    .await;
}

#[tokio::test]
async fn work_that_no_queue_takes_is_noticed_and_sent_again() {
    // This setting is far longer than the test waits, so only the returned message can explain a
    // second dispatch.
    let stack = Stack::builder()
        .set("TOOLBUS_LEASE_SECONDS", 600)
        .start()
        .await;
    stack.call("echo", json!({})).await;
    let channel = stack.amqp.channel().await;
    for queue in [true, false].map(|express| stack.topology.work_queue("default", express)) {
        let exchange = stack.topology.work_exchange().into();
        channel
            .queue_unbind(
                queue.as_str().into(),
                exchange,
                queue.as_str().into(),
                FieldTable::default(),
            )
            .await
            .unwrap();
    }
    assert_success(&stack.call("echo", json!({})).await);
    assert!(
        stack
            .coordinator
            .metric("toolbus_dispatch_failures_total")
            .await
            >= 1.0
    );
}

#[tokio::test]
async fn a_queue_deleted_under_its_consumer_comes_back_with_one_consumer() {
    let stack = Stack::start().await;
    let channel = stack.amqp.channel().await;
    for queue in [
        stack.topology.requests_queue(),
        stack.topology.work_queue("default", true),
    ] {
        channel
            .queue_delete(queue.as_str().into(), Default::default())
            .await
            .unwrap();
        eventually("it is consumed again", async || {
            stack.amqp.message_and_consumer_counts(&queue).await.1 == 1
        })
        .await;
        assert_success(&stack.call("echo", json!({})).await);
        assert_eq!(stack.amqp.message_and_consumer_counts(&queue).await.1, 1);
    }
}

#[tokio::test]
async fn no_setting_changes_a_queue_and_a_foreign_one_is_named_and_kept() {
    let stack = Stack::builder().workers(0).start().await;
    let settings = [
        ("TOOLBUS_LEASE_SECONDS", "7"),
        ("TOOLBUS_CONCURRENCY", "3"),
        ("TOOLBUS_RETENTION_DAYS", "2"),
    ];
    let _others = (
        stack.add_node("worker", &[]).await,
        stack.add_node("coordinator", &settings).await,
        stack.add_node("worker", &settings).await,
    );
    assert_success(&stack.send(Request::new("echo", json!({}))).await);

    let queue = stack.topology.work_queue("odd", true);
    let mut arguments = FieldTable::default();
    arguments.insert("x-message-ttl".into(), 600_000.into());
    let durable = QueueDeclareOptions {
        durable: true,
        ..Default::default()
    };
    stack
        .amqp
        .channel()
        .await
        .queue_declare(queue.as_str().into(), durable, arguments)
        .await
        .unwrap();
    stack
        .amqp
        .publish_to("", &queue, b"theirs", BasicProperties::default())
        .await;
    let worker = stack.spawn_node("worker", &[("TOOLBUS_POOLS", "odd")]);
    worker.wait_until_unready(&queue).await;
    worker.wait_until_unready("inequivalent arg 'x-").await;
    assert_eq!(stack.amqp.message_and_consumer_counts(&queue).await, (1, 0));
}
