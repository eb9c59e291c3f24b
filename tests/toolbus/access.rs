//! Keys, roles and tenants.

use serde_json::json;
use toolbus_client::{AgentContext, Request};

use crate::support::{OPERATOR_KEY, Stack, code, eventually, merge};

#[tokio::test]
async fn a_request_without_a_valid_identity_is_refused_and_claims_no_id() {
    let stack = Stack::start().await;
    let bound = stack.new_key(json!({"agent_did": "agent:1", "project_id": "p"})).await;
    let ask = async |context| {
        stack
            .amqp
            .ask("tool.execute.request", json!({"invocation_id": "x", "tool_id": "echo", "agent_context": context}))
            .await
    };
    for context in [
        json!({"tenant_id": "acme"}),
        json!({"capability_token": "tbk_wrong"}),
        json!({"capability_token": OPERATOR_KEY}),
        json!({"capability_token": bound, "tenant_id": "other"}),
        json!({"capability_token": bound, "agent_did": "agent:2"}),
        json!({"capability_token": bound, "project_id": "q"}),
    ] {
        let response = ask(context).await;
        assert_eq!(
            (code(&response), response.status.as_str(), response.recorded),
            ("E3201".into(), "permission_denied", false)
        );
    }
    assert_eq!(code(&ask(json!({"capability_token": bound})).await), "success");
    assert_eq!(stack.events.until("tool.execution.completed", "x").await["data"]["agent_did"], "agent:1");

    let brief = stack.new_key(json!({"expires_in_seconds": 1})).await;
    eventually("the key expires", async || code(&ask(json!({"capability_token": brief})).await) == "E3202").await;
}

#[tokio::test]
async fn a_key_calls_only_its_tools_and_a_role_only_its_routes() {
    let stack = Stack::start().await;
    stack.quick_tool("crm_read", json!({})).await;
    let (narrow, viewer) =
        (stack.new_key(json!({"tools": ["crm_*"]})).await, stack.new_key(json!({"role": "viewer"})).await);
    let call = |tool_id: &str| json!({"tool_id": tool_id});
    let manifest = stack.manifest("t", "true", json!({}));
    for (key, method, path, body, status) in [
        (narrow.as_str(), "POST", "/v1/executions", call("crm_read"), 200),
        (&narrow, "POST", "/v1/executions", call("echo"), 403),
        (&narrow, "GET", "/v1/tools/echo", json!(null), 403),
        (&narrow, "POST", "/v1/tools", manifest.clone(), 403),
        (&narrow, "POST", "/v1/keys", json!({"role": "admin"}), 403),
        (&viewer, "POST", "/v1/executions", call("echo"), 403),
        (&viewer, "POST", "/v1/executions/x/cancel", json!(null), 403),
        (&viewer, "GET", "/v1/executions", json!(null), 200),
        (&stack.key, "POST", "/v1/keys", json!({"role": "agent"}), 201),
        (&stack.key, "POST", "/v1/keys", json!({"role": "agent", "tenant_id": "other"}), 403),
        (&stack.key, "POST", "/v1/keys", json!({"role": "king"}), 400),
        (&stack.key, "POST", "/v1/tools/echo/disable", json!(null), 403),
        (OPERATOR_KEY, "POST", "/v1/executions", call("echo"), 403),
        ("wrong", "GET", "/v1/tools", json!(null), 401),
    ] {
        let (given, answer) = stack.route(key, method, path, body).await;
        assert_eq!(given, status, "{method} {path}: {answer}");
        assert_eq!(answer["error"]["code"].is_string(), status >= 400);
    }
    let listed = stack.http_as(&narrow).tools().await.unwrap();
    assert_eq!(listed.iter().map(|tool| &tool.tool_id).collect::<Vec<_>>(), ["crm_read"]);
    assert_eq!(stack.route(&narrow, "GET", "/v1/tools/crm_read", "").await.1["run"], json!({"kind": "process"}));
}

#[tokio::test]
async fn tenants_and_agents_see_only_their_own() {
    let stack = Stack::start().await;
    stack.quick_tool("private", json!({})).await;
    let other = stack.new_key(json!({"tenant_id": "other", "role": "admin"})).await;
    let [one, two] =
        [stack.new_key(json!({"agent_did": "one"})).await, stack.new_key(json!({"agent_did": "two"})).await];
    let call = async |key: &str, tool_id: &str, more| {
        stack.route(key, "POST", "/v1/executions", merge(json!({"invocation_id": "x", "tool_id": tool_id}), more)).await
    };
    assert_eq!(call(&one, "private", json!({})).await.0, 200);
    for (key, status, listed) in [(&one, 200, 1), (&stack.key, 200, 1), (&two, 404, 0), (&other, 404, 0)] {
        assert_eq!(stack.route(key, "GET", "/v1/executions/x", "").await.0, status);
        assert_eq!(stack.route(key, "GET", "/v1/executions/x/status", "").await.0, status);
        assert_eq!(stack.http_as(key).executions(&[]).await.unwrap().items.len(), listed);
    }
    assert_eq!(call(&two, "private", json!({})).await.1["error"]["code"], "E3406");
    assert_eq!(call(&other, "echo", json!({"parameters": {"mine": 1}})).await.1["result"], json!({"mine": 1}));
    assert_eq!(call(&other, "private", json!({"invocation_id": "y"})).await.1["error"]["code"], "E3001");
    assert_eq!(stack.route(&other, "GET", "/v1/tools/private", "").await.0, 404);

    let lesser = stack.new_key(json!({"agent_did": "one", "tools": ["echo"]})).await;
    let (status, denied) = call(&lesser, "private", json!({})).await;
    assert_eq!((status, &denied["recorded"], &denied["result"]), (403, &json!(false), &json!(null)));
}

#[tokio::test]
async fn no_key_or_sensitive_parameter_is_stored_or_logged_in_the_clear() {
    let stack = Stack::with().set("TOOLBUS_LOG", "debug").start().await;
    let schema = json!({"properties": {"password": {"type": "string", "x-sensitive": true}}});
    let more =
        json!({"parameters_schema": schema, "lock": "${parameters.password}", "side_effects": "pure", "cache": {}});
    stack.tool("login", "wc -c", more).await;
    let agent_context = AgentContext { capability_token: Some(stack.key.as_str().into()), ..Default::default() };
    let response =
        stack.send(Request { agent_context, ..Request::new("login", json!({"password": "canary-77"})) }).await;
    assert_eq!(code(&response), "success");
    stack.amqp.ask("tool.execute.request", format!(r#"{{"capability_token": "{}""#, stack.key)).await;

    let dump = "SELECT concat((SELECT string_agg(e::text, '') FROM executions e), (SELECT string_agg(k::text, '') FROM keys k))";
    let rows: String = sqlx::query_scalar(dump).fetch_one(&mut stack.database().await).await.unwrap();
    let dead = stack
        .amqp
        .channel()
        .await
        .basic_get(stack.topology.dead_queue().into(), Default::default())
        .await
        .unwrap()
        .unwrap();
    let seen = [rows, stack.redis_keys("").await.concat(), stack.coordinator.log(), stack.workers[0].log()].concat()
        + &String::from_utf8_lossy(&dead.data);
    let password = stack.services.urls().amqp.split([':', '@']).nth(2).unwrap();
    for secret in ["canary-77", &stack.key, OPERATOR_KEY, password] {
        let hex: String = secret.bytes().map(|byte| format!("{byte:02x}")).collect();
        assert!(!seen.contains(secret) && !seen.contains(&hex), "{secret} was found");
    }
}

#[tokio::test]
async fn a_process_with_another_master_key_stops() {
    let stack = Stack::with().workers(0).start().await;
    let worker = stack.spawn("worker", &[("TOOLBUS_MASTER_KEY", &toolbus_backplane::vault::new_master_key())]);
    assert!(!worker.exit().await.success());
    assert!(worker.log().contains("TOOLBUS_MASTER_KEY is not the key"));
}
