//! The console in headless Chromium. `tests/partners/console.mjs` drives it, and leaves pictures in
//! `target/tmp/console`.

use std::time::Duration;

use lapin::BasicProperties;
use serde_json::json;
use toolbus_client::Request;

use super::stdout_of;
use crate::support::{OPERATOR_KEY, Stack, eventually, node_command, npm_packages_dir};

const MARKUP: &str =
    "<img src=x onerror=\"document.title='taken'\"><script>document.title='taken'</script>";

async fn browse(stack: &Stack, part: &str) {
    let link = stack
        .http
        .sign_in_link(Some(OPERATOR_KEY.to_owned()))
        .await
        .unwrap()
        .url;
    let viewer = stack.new_key(json!({"role": "viewer"})).await;
    let agent = stack.new_key(json!({})).await;
    let pictures = concat!(env!("CARGO_TARGET_TMPDIR"), "/console");
    let given = json!({
        "url": stack.coordinator.url,
        "link": link,
        "key": stack.key,
        "viewer": viewer,
        "agent": agent,
        "markup": MARKUP,
        "pictures": pictures,
    });
    stdout_of(
        node_command("node")
            .await
            .arg(npm_packages_dir().await.join("console.mjs"))
            .args([part, &given.to_string()]),
    )
    .await;
}

#[tokio::test]
async fn every_page_works_empty_and_full() {
    let mut stack = Stack::builder().workers(0).start().await;
    browse(&stack, "empty").await;

    stack.workers.push(stack.add_node("worker", &[]).await);
    let properties = json!({
        "amount": {"type": "integer", "description": "In cents."},
        "reason": {"enum": ["damaged", "late"]},
        "note": {"type": "string"},
        "urgent": {"type": "boolean"},
        "lines": {"type": "array"},
    });
    let schema = json!({"type": "object", "required": ["amount"], "properties": properties});
    stack
        .add_logging_tool(
            "quote",
            json!({
                "description": "Prices a refund.",
                "side_effects": "pure",
                "tags": ["billing"],
                "cache": {"ttl_seconds": 600},
                "parameters_schema": schema,
            }),
        )
        .await;
    stack
        .add_logging_tool(
            "refund",
            json!({
                "description": "Pays money back.",
                "requires_approval": true,
                "requires": ["quote"],
            }),
        )
        .await;
    stack.add_gated_tool("slow", json!({})).await;
    let script = r#"printf '%s' "$TEXT" | tee "$TOOLBUS_OUT/page.html" >&2; cat"#;
    let mut marked = stack.shell_manifest(
        "marked",
        script,
        json!({
            "tool_name": MARKUP,
            "description": MARKUP,
            "tags": [MARKUP],
            "parameters_schema": {"properties": {MARKUP: {"enum": [MARKUP]}}},
        }),
    );
    marked["run"]["env"]["TEXT"] = MARKUP.into();
    stack.register(marked).await;
    let breaker = json!({"min_calls": 2, "window": 2, "open_seconds": 600});
    stack
        .add_shell_tool(
            "flaky",
            "echo 'the ledger is away' >&2; exit 1",
            json!({
                "side_effects": "read",
                "circuit_breaker": breaker,
                "retry": {"max_retries": 1, "backoff_base": 0.05},
            }),
        )
        .await;
    stack
        .admin_request(
            "PUT",
            "/v1/projects/billing",
            json!({"daily_quota": 5000, "rate_limit": {"calls": 600, "per_seconds": 60}}),
        )
        .await;
    stack
        .admin_request(
            "POST",
            "/v1/projects/billing/tools",
            json!({"tool_id": "*"}),
        )
        .await;
    let steps = json!({
        "price": {"tool_id": "quote", "parameters": {"amount": 1}},
        "note": {"tool_id": "echo", "depends_on": "price"},
        "each": {"tool_id": "echo", "for_each": [1, 2], "depends_on": "price"},
        "end": {"tool_id": "echo", "depends_on": ["note", "each"]},
    });
    for (id, tool_id, parameters) in [
        ("q1", "quote", json!({"amount": 5})),
        ("q2", "quote", json!({"amount": 5})),
        ("failed", "flaky", json!({})),
        ("flow", "workflow", json!({"steps": steps})),
    ] {
        let context =
            json!({"agent_did": "agent:support", "session_id": "s", "project_id": "billing"});
        stack
            .call_as(
                &stack.key,
                tool_id,
                json!({"invocation_id": id, "parameters": parameters, "agent_context": context}),
            )
            .await;
    }
    stack
        .call_as(
            &stack.key,
            "marked",
            json!({
                "invocation_id": "<b>/id",
                "parameters": {"text": MARKUP},
                "agent_context": {"agent_did": MARKUP},
            }),
        )
        .await;
    let agent = stack.http_as(&stack.new_key(json!({})).await);
    for (id, tool_id) in [("asks", "refund"), ("runs", "slow")] {
        agent
            .submit(
                &Request::new(tool_id, json!({"amount": 1200})).with_id(id),
                Duration::ZERO,
            )
            .await
            .unwrap();
    }
    stack
        .amqp
        .publish(
            "tool.execute.request",
            format!("{MARKUP} {}", stack.key),
            BasicProperties::default(),
        )
        .await;
    eventually("it is dead", async || {
        stack
            .amqp
            .message_and_consumer_counts(&stack.topology.dead_queue())
            .await
            .0
            == 1
    })
    .await;
    stack.wait_until_counted().await;
    browse(&stack, "full").await;
    assert!(
        stack
            .effects()
            .iter()
            .any(|call| call == r#"{"amount":18446744073709551615,"reason":"late","urgent":true}"#),
        "{:?}",
        stack.effects()
    );
}
