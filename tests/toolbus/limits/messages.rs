//! Bus messages, workflows and replies that are too large to hold in memory all at once.

use futures::future::join_all;
use lapin::BasicProperties;
use serde_json::json;
use toolbus_client::Request;
use toolbus_schemas::topology::REQUEST_KEY;

use super::{LARGE_BYTES, MAX_PEAK_MEGABYTES, assert_unharmed, start_resource_limited};
use crate::support::{RESOURCE_LIMITED_LAUNCHER, Stack, eventually, result};

#[tokio::test]
async fn every_message_of_a_large_backlog_is_recorded() {
    const MESSAGES: i64 = 160;
    let mut stack = Stack::builder().own_services().workers(0).start().await;
    stack.coordinator.kill().await;
    // Together the messages exceed the memory cap. No tool has this name, which keeps their
    // parameters out of the database.
    let large = json!({
        "tool_id": "absent",
        "capability_token": stack.key,
        "parameters": {"text": "x".repeat(LARGE_BYTES)},
    });
    let large = large.to_string();
    for _ in 0..MESSAGES {
        stack
            .amqp
            .publish(REQUEST_KEY, &large, BasicProperties::default())
            .await;
    }
    stack.coordinator =
        stack.spawn_node_with_launcher(RESOURCE_LIMITED_LAUNCHER, "coordinator", &[]);
    for recorded in (20..=MESSAGES).step_by(20) {
        eventually("more are recorded", async || {
            stack.count_executions("true").await >= recorded
        })
        .await;
    }
    assert_eq!(stack.count_executions("true").await, MESSAGES);
    assert!(stack.coordinator.peak_megabytes() < MAX_PEAK_MEGABYTES);
    assert_eq!(
        stack
            .amqp
            .message_and_consumer_counts(&stack.topology.suspects_queue())
            .await
            .0,
        0
    );
}

#[tokio::test]
async fn large_messages_that_wait_hold_up_no_other_tenant_and_arrive_whole() {
    let stack = start_resource_limited().await;
    // No call of the first tenant can be recorded while the test holds this lock.
    let mut holder = stack.database().await;
    sqlx::query("SELECT pg_advisory_lock(7)")
        .execute(&mut holder)
        .await
        .unwrap();
    stack
        .execute_sql(
            "
        CREATE FUNCTION wait() RETURNS trigger \
            LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(7); RETURN NEW; END';
        CREATE TRIGGER wait BEFORE INSERT ON executions FOR EACH ROW \
            WHEN (NEW.tenant_id = 'acme') EXECUTE FUNCTION wait()",
        )
        .await;
    // This is more than may wait in memory, so some messages wait on disk.
    let text = |number: usize| format!("{number}{}", "x".repeat(3_000_000));
    let inbox = stack.amqp.reply_queue().await;
    for number in 0..14 {
        let request = json!({
            "tool_id": "echo",
            "capability_token": stack.key,
            "parameters": {"text": text(number)},
        });
        stack
            .amqp
            .publish(
                REQUEST_KEY,
                request,
                inbox
                    .reply_properties()
                    .with_correlation_id(number.to_string().into()),
            )
            .await;
    }
    assert_unharmed(&stack).await;
    assert_eq!(stack.count_executions("tenant_id = 'acme'").await, 0);

    drop(holder);
    for (properties, body) in inbox.messages(14).await {
        let number = properties
            .correlation_id()
            .as_ref()
            .unwrap()
            .as_str()
            .parse()
            .unwrap();
        assert!(result(&serde_json::from_str(&body).unwrap())["text"] == text(number));
    }
}

#[tokio::test]
async fn a_request_of_too_many_values_is_refused_unparsed_by_every_entrance() {
    let stack = start_resource_limited().await;
    let zeros = format!(r#"{{"zeros": [{}0]}}"#, "0,".repeat(3_000_000));
    let request = format!(
        r#"{{"tool_id": "echo", "capability_token": "{}", "parameters": {zeros}}}"#,
        stack.key
    );
    assert_eq!(
        stack
            .amqp
            .request(REQUEST_KEY, &request)
            .await
            .error
            .unwrap()
            .details["limit"],
        "json_values"
    );
    let mcp = format!(
        "{{\"jsonrpc\": \"2.0\", \"id\": 1, \"method\": \"tools/call\", \"params\": {{\"name\": \
         \"echo\", \"arguments\": {zeros}}}}}"
    );
    for (path, body) in [
        ("/v1/executions", &request),
        ("/mcp", &mcp),
        ("/v1/tool-calls", &zeros),
        ("/v1/dry-run", &zeros),
    ] {
        let (status, answer) = stack.http_request(&stack.key, "POST", path, body).await;
        assert_eq!(status, 413, "{path}");
        assert_eq!(
            answer["error"]["details"]["limit"],
            json!("json_values"),
            "{path}"
        );
    }
    assert_unharmed(&stack).await;
}

#[tokio::test]
async fn a_large_context_is_not_copied_for_all_of_a_workflows_calls_at_once() {
    let stack = Stack::builder().resource_limited().workers(0).start().await;
    let step = json!({"tool_id": "echo", "for_each": {"items": vec![0; 100], "concurrency": 256}});
    let tool_context = Some(json!({"text": "x".repeat(4_000_000)}).into());
    stack
        .submit(Request {
            tool_context,
            ..Request::new("workflow", json!({"steps": {"each": step}}))
        })
        .await;
    eventually("every call is made", async || {
        stack.count_executions("tool_id = 'echo'").await == 100
    })
    .await;
    assert!(stack.coordinator.peak_megabytes() < 400);
}

#[tokio::test]
async fn workflows_that_together_exceed_their_tenants_memory_share_all_finish() {
    let stack = Stack::builder()
        .resource_limited()
        .set("TOOLBUS_COORDINATOR_MEMORY_MB", 128)
        .start()
        .await;
    let step = json!({"tool_id": "echo", "parameters": {"count": "${length(parameters.items)}"}});
    let plan = json!({"steps": {"only": step}, "parameters": {"items": vec![0; 60_000]}});
    for response in join_all((0..5).map(|_| stack.call("workflow", plan.clone()))).await {
        assert_eq!(result(&response), json!({"only": {"count": 60_000}}));
    }
}

#[tokio::test]
async fn the_results_of_one_reply_of_a_model_have_a_limit_together() {
    let stack = start_resource_limited().await;
    let run = json!({
        "kind": "process",
        "command": ["sh", "-c", "head -c 3000000 /dev/zero | tr '\\0' x"],
        "output": "text",
    });
    stack.add_shell_tool("long", "", json!({"run": run})).await;
    let calls =
        Vec::from_iter((0..4).map(
            |n| json!({"type": "tool_use", "id": format!("c{n}"), "name": "long", "input": {}}),
        ));
    let answer = stack
        .admin_request(
            "POST",
            "/v1/tool-calls",
            json!({"id": "r", "role": "assistant", "content": calls}),
        )
        .await;
    let results = answer["messages"][0]["content"].as_array().unwrap();
    let withheld = results
        .iter()
        .filter(|result| result.to_string().contains("the call succeeded, but"));
    assert_eq!((results.len(), withheld.count()), (4, 2));
}
