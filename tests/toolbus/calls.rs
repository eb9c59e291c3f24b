//! A call from end to end, over the bus and over HTTP.

use futures::StreamExt;
use lapin::BasicProperties;
use serde_json::{Value, json};
use toolbus_client::{Code, Request, Status};

use crate::support::{
    Stack, TEST_TIMEOUT, assert_success, code, code_or_status, eventually, merge, result,
};

/// The routing key of requests, as outside publishers write it.
const REQUEST_KEY: &str = "tool.execute.request";

fn assert_matches_schema(name: &str, message: &str) {
    let schema = std::fs::read_to_string(format!(
        "{}/schemas/json/{name}.schema.json",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap();
    let schema =
        toolbus_core::validation::Schema::compile(&serde_json::from_str(&schema).unwrap()).unwrap();
    let message = message
        .parse::<toolbus_schemas::Json>()
        .unwrap()
        .tree()
        .unwrap();
    schema
        .check(toolbus_core::validation::Side::Result, message)
        .unwrap();
}

#[tokio::test]
async fn a_request_runs_in_a_sandbox_and_is_answered_with_its_events() {
    let stack = Stack::start().await;
    stack
        .add_shell_tool("context", r#"cat "$TOOLBUS_CONTEXT""#, json!({}))
        .await;
    let inbox = stack.amqp.reply_queue().await;
    let request = json!({
        "invocation_id": "one",
        "tool_id": "context",
        "tool_version": "^1",
        "parameters": {"canary": "private"},
        "agent_context": {
            "capability_token": stack.key,
            "agent_did": "agent:1",
            "session_id": "s",
            "project_id": "p",
        },
        "resource_limits": {"timeout_seconds": 99.5},
        "tool_context": {"locale": "de"},
        "metadata": {"order": 881},
    });
    stack
        .amqp
        .publish(
            REQUEST_KEY,
            &request,
            inbox.reply_properties().with_correlation_id("c-1".into()),
        )
        .await;

    let (properties, body) = inbox.messages(1).await.remove(0);
    assert_eq!(
        properties.correlation_id().as_ref().unwrap().as_str(),
        "c-1"
    );
    assert_eq!(*properties.delivery_mode(), Some(2));
    let response: Value = serde_json::from_str(&body).unwrap();
    let expected = json!({
        "invocation_id": "one",
        "tenant_id": "acme",
        "tool_id": "context",
        "tool_version": "1.0.0",
        "status": "success",
        "error": null,
        "cached": false,
        "attempts": 1,
        "artifacts": [],
        "metadata": {"order": 881},
    });
    assert_eq!(merge(response.clone(), expected), response);
    assert_eq!(response["execution_metadata"]["isolation"], "namespaces");
    let context = json!({
        "invocation_id": "one",
        "agent_did": "agent:1",
        "attempt": 1,
        "tool_context": {"locale": "de"},
    });
    assert_eq!(
        merge(response["result"].clone(), context),
        response["result"]
    );

    stack
        .events
        .assert_event_kinds("one", &["started", "completed"])
        .await;
    let data = stack
        .events
        .wait_for_event("tool.execution.completed", "one")
        .await["data"]
        .clone();
    let expected = json!({
        "tenant_id": "acme",
        "agent_did": "agent:1",
        "session_id": "s",
        "project_id": "p",
        "tool_id": "context",
        "tool_version": "1.0.0",
        "attempt": 1,
        "status": "success",
        "cached": false,
    });
    assert_eq!(merge(data.clone(), expected), data);
    for (properties, event) in stack.events.messages(2).await {
        assert_eq!(
            properties.content_type().as_ref().unwrap().as_str(),
            "application/cloudevents+json"
        );
        assert!(
            !event.contains("private") && !event.contains(&stack.key),
            "{event}"
        );
        assert_matches_schema("event", &event);
    }
    assert_matches_schema("request", &request.to_string());
    assert_matches_schema("response", &body);
    eventually("the announcement is marked", async || {
        stack.count_executions("due_at IS NOT NULL").await == 0
    })
    .await;
}

#[tokio::test]
async fn without_reply_to_the_response_goes_to_the_exchange_and_to_its_tenant_alone() {
    let stack = Stack::start().await;
    let record_responses = async |key| {
        stack
            .amqp
            .record_exchange(&stack.topology.responses_exchange, key)
            .await
    };
    let all = record_responses("#").await;
    let plain = record_responses("tool.execute.response").await;
    let sandboxed = record_responses("sandbox.execute.response").await;
    let own = record_responses("tenant.acme.#").await;
    let other = record_responses("tenant.other.#").await;
    let mut own_events = stack.bus.events(Some("acme")).await.unwrap();
    stack.add_logging_tool("quick", json!({})).await;
    let request =
        |tool_id| json!({"tool_id": tool_id, "agent_context": {"capability_token": stack.key}});

    stack
        .amqp
        .publish(REQUEST_KEY, request("echo"), BasicProperties::default())
        .await;
    assert_eq!(result(&plain.responses(1).await[0]), json!({}));
    assert_eq!(own_events.next().await.unwrap().data.tenant_id, "acme");
    for tool_id in ["echo", "quick"] {
        stack
            .amqp
            .publish(
                "sandbox.execute.tool",
                request(tool_id),
                BasicProperties::default(),
            )
            .await;
    }
    let mut outcomes: Vec<_> = sandboxed
        .responses(2)
        .await
        .iter()
        .map(code_or_status)
        .collect();
    outcomes.sort_by_key(Result::is_ok);
    assert_eq!(outcomes, [Err(Code::NO_SANDBOX), Ok(Status::Success)]);
    assert_eq!(
        [
            all.responses(3).await.len(),
            own.responses(3).await.len(),
            other.responses(0).await.len()
        ],
        [3, 3, 0]
    );
}

#[tokio::test]
async fn with_broker_auth_existing_publishers_forms_need_no_token() {
    let stack = Stack::builder()
        .set("TOOLBUS_BUS_AUTH", "broker")
        .set("TOOLBUS_DEFAULT_TENANT", "home")
        .start()
        .await;
    let camel_case_request = json!({
        "requestId": "r1",
        "toolId": "echo",
        "agentId": "a",
        "tenantId": "acme",
        "parameters": {"x": 1.5},
    });
    let event = json!({
        "specversion": "1.0",
        "id": "envelope",
        "type": REQUEST_KEY,
        "data": {"toolId": "echo"},
    });
    let response = stack
        .amqp
        .request(
            REQUEST_KEY,
            json!({"type": REQUEST_KEY, "data": camel_case_request}),
        )
        .await;
    assert_eq!(result(&response), json!({"x": 1.5}));
    assert_eq!(response.invocation_id, Some("r1".into()));
    assert_eq!(response.tenant_id, Some("acme".into()));
    let response = stack.amqp.request(REQUEST_KEY, event).await;
    assert_success(&response);
    assert_eq!(response.tenant_id, Some("home".into()));
    assert_ne!(response.invocation_id.unwrap(), "envelope");
    assert_eq!(
        code(
            &stack
                .amqp
                .request(REQUEST_KEY, json!({"toolId": "echo", "tenantId": "a.#"}))
                .await
        ),
        Code::INVALID_TOKEN
    );
}

#[tokio::test]
async fn http_answers_200_202_or_the_refusal() {
    let stack = Stack::start().await;
    stack.add_gated_tool("gated", json!({})).await;
    stack
        .add_shell_tool("failing", "echo 'no such order' >&2; exit 3", json!({}))
        .await;
    let post = async |query: &str, body: Value| {
        stack
            .http_request(&stack.key, "POST", &format!("/v1/executions{query}"), body)
            .await
    };
    let get = async |path: &str| {
        stack
            .http_request(&stack.key, "GET", &format!("/v1/executions{path}"), "")
            .await
    };

    let (status, failed) = post("", json!({"tool_id": "failing"})).await;
    assert_eq!(status, 200);
    assert_eq!(failed["error"]["code"], json!(Code::TOOL_FAILED));
    assert_eq!(failed["error"]["details"]["exit_code"], json!(3));
    assert!(
        failed["error"]["message"]
            .as_str()
            .unwrap()
            .ends_with("no such order")
    );
    for (query, body, status, code) in [
        ("", json!({"tool_id": "ecko"}), 404, Code::TOOL_NOT_FOUND),
        (
            "",
            json!({"tool_id": "echo", "parameters": []}),
            422,
            Code::SCHEMA_VIOLATION,
        ),
        (
            "",
            json!({"tool_id": "echo", "resource_limits": {"memory_mb": 9999}}),
            422,
            Code::RESOURCE_LIMIT,
        ),
        ("", json!({"parameters": {}}), 400, Code::MALFORMED),
        ("?wait=-1", json!({"tool_id": "echo"}), 400, Code::MALFORMED),
        (
            "",
            json!({"tool_id": "echo", "parameters": {"a": "x".repeat(9 << 20)}}),
            413,
            Code::TOO_LARGE,
        ),
    ] {
        let (given, body) = post(query, body).await;
        assert_eq!((given, &body["error"]["code"]), (status, &json!(code)));
    }

    assert_eq!(
        post(
            "?wait=0.1",
            json!({"tool_id": "gated", "invocation_id": "a/b c"})
        )
        .await
        .0,
        202
    );
    stack.wait_for_effects(1).await;
    assert_eq!(get("/a%2Fb%20c/status").await.1["status"], "running");
    stack.open_gate();
    let again = stack
        .http
        .invoke(
            Request::new("gated", json!({})).with_id("a/b c"),
            TEST_TIMEOUT,
        )
        .await
        .unwrap();
    assert_eq!((again.status, stack.effects().len()), (Status::Success, 1));
    eventually("the status moves on", async || {
        get("/a%2Fb%20c/status").await.1["status"] == "success"
    })
    .await;
    eventually("Redis has it", async || {
        stack.redis_keys("status:acme:a/b").await.len() == 1
    })
    .await;
    let timeline = stack
        .http
        .execution("a/b c")
        .await
        .unwrap()
        .history
        .timeline;
    assert_eq!(
        timeline
            .iter()
            .map(|moment| &moment.event)
            .collect::<Vec<_>>(),
        ["admitted", "started", "finished"]
    );

    let first = get("?limit=3").await.1;
    let rest = get(&format!(
        "?cursor={}",
        first["next_cursor"].as_str().unwrap()
    ))
    .await
    .1;
    assert_eq!(first["items"][0]["invocation_id"], json!("a/b c"));
    assert_eq!(rest["items"][1]["tool_id"], json!("failing"));
    assert_eq!(rest["next_cursor"], Value::Null);
    assert_eq!(
        get("?status=success").await.1["items"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    assert_eq!(get("/none").await.0, 404);
    assert_eq!(get("/%00").await.0, 400);
    assert_eq!(get("?tool_id=%00").await.0, 400);
}

#[tokio::test]
async fn a_flood_of_unknown_tools_adds_no_metric_series() {
    let stack = Stack::start().await;
    let flood =
        async |numbers: std::ops::Range<u32>| {
            let calls = futures::stream::iter(numbers)
                .map(async |n| code(&stack.call(&format!("unknown_{n}"), json!({})).await));
            assert!(
                calls
                    .buffer_unordered(200)
                    .all(async |code| code == Code::TOOL_NOT_FOUND)
                    .await
            );
            let metrics = stack.coordinator.get("/metrics").await;
            assert!(metrics.lines().all(|line| line.is_empty()
                || line.starts_with('#')
                || line.starts_with("toolbus_")));
            metrics
        };
    let before = flood(0..10).await;
    let after = flood(10..5000).await;
    // Background loops add series of their own whenever they first run.
    let call_series = |metrics: &str| {
        metrics
            .lines()
            .filter(|line| line.starts_with("toolbus_call"))
            .count()
    };
    assert!(
        !after.contains("unknown_") && call_series(&after) == call_series(&before),
        "{before}{after}"
    );
    assert!(after.lines().count() < 500, "{after}");
    assert_eq!(
        stack
            .coordinator
            .metric(r#"toolbus_calls_total{status="error",cached="false"}"#)
            .await,
        5000.0
    );
}

#[tokio::test]
async fn another_worker_is_more_capacity_with_nothing_to_configure() {
    let stack = Stack::builder().set("TOOLBUS_CONCURRENCY", 2).start().await;
    stack.add_gated_tool("gated", json!({})).await;
    for _ in 0..10 {
        stack.submit(Request::new("gated", json!({}))).await;
    }
    stack.wait_for_effects(2).await;
    let backlog = async |calls| {
        stack
            .coordinator
            .metric(r#"toolbus_backlog{pool="default"}"#)
            .await
            == calls
    };
    eventually("eight wait", async || backlog(8.0).await).await;
    let _second = stack.add_node("worker", &[]).await;
    eventually("six wait", async || backlog(6.0).await).await;
    stack.wait_for_effects(4).await;
    assert_eq!(stack.effects().len(), 4);
    stack.open_gate();
    eventually("all succeed", async || {
        stack.count_executions("status = 'success'").await == 10
    })
    .await;
}
