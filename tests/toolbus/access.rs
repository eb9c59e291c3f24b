//! Keys, roles and tenants.

use std::sync::Arc;

use futures::StreamExt;
use serde_json::json;
use toolbus_client::{Bus, Code, Request};

use crate::support::{
    Amqp, OPERATOR_KEY, Stack, TEST_TIMEOUT, assert_success, blocking, code, code_or_status,
    eventually, merge,
};

#[tokio::test]
async fn a_request_without_a_valid_identity_is_refused_and_claims_no_id() {
    let stack = Stack::start().await;
    let bound = stack
        .new_key(json!({"agent_did": "agent:1", "project_id": "p"}))
        .await;
    stack.command_json(&["project", "set", "p"]).await;
    stack.command_json(&["project", "allow", "p", "echo"]).await;
    let ask = async |context| {
        stack
            .amqp
            .request(
                "tool.execute.request",
                json!({"invocation_id": "x", "tool_id": "echo", "agent_context": context}),
            )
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
        assert_eq!(code(&response), Code::INVALID_TOKEN);
        assert_eq!(response.status.as_str(), "permission_denied");
        assert!(!response.recorded);
    }
    assert_success(&ask(json!({"capability_token": bound})).await);
    assert_eq!(
        stack
            .events
            .wait_for_event("tool.execution.completed", "x")
            .await["data"]["agent_did"],
        "agent:1"
    );

    let short_lived_key = stack.new_key(json!({"expires_in_seconds": 1})).await;
    eventually("the key expires", async || {
        code_or_status(&ask(json!({"capability_token": short_lived_key})).await)
            == Err(Code::EXPIRED_TOKEN)
    })
    .await;
}

#[tokio::test]
async fn a_key_calls_only_its_tools_and_a_role_only_its_routes() {
    let stack = Stack::start().await;
    stack.add_logging_tool("crm_read", json!({})).await;
    let narrow = stack.new_key(json!({"tools": ["crm_*"]})).await;
    let viewer = stack.new_key(json!({"role": "viewer"})).await;
    let call = |tool_id: &str| json!({"tool_id": tool_id});
    let manifest = stack.shell_manifest("t", "true", json!({}));
    for (key, method, path, body, status) in [
        (
            narrow.as_str(),
            "POST",
            "/v1/executions",
            call("crm_read"),
            200,
        ),
        (&narrow, "POST", "/v1/executions", call("echo"), 403),
        (&narrow, "GET", "/v1/tools/echo", json!(null), 403),
        (&narrow, "POST", "/v1/tools", manifest.clone(), 403),
        (&narrow, "POST", "/v1/keys", json!({"role": "admin"}), 403),
        (&viewer, "POST", "/v1/executions", call("echo"), 403),
        (&viewer, "POST", "/v1/executions/x/cancel", json!(null), 403),
        (&viewer, "GET", "/v1/executions", json!(null), 200),
        (
            &stack.key,
            "POST",
            "/v1/keys",
            json!({"role": "agent"}),
            201,
        ),
        (
            &stack.key,
            "POST",
            "/v1/keys",
            json!({"role": "agent", "tenant_id": "other"}),
            403,
        ),
        (&stack.key, "POST", "/v1/keys", json!({"role": "king"}), 400),
        (
            &stack.key,
            "POST",
            "/v1/tools/echo/disable",
            json!(null),
            403,
        ),
        (OPERATOR_KEY, "POST", "/v1/executions", call("echo"), 403),
        ("wrong", "GET", "/v1/tools", json!(null), 401),
    ] {
        let (given, answer) = stack.http_request(key, method, path, body).await;
        assert_eq!(given, status, "{method} {path}: {answer}");
        assert_eq!(answer["error"]["code"].is_string(), status >= 400);
    }
    let listed = stack.http_as(&narrow).tools().await.unwrap();
    assert_eq!(
        listed.iter().map(|tool| &tool.tool_id).collect::<Vec<_>>(),
        ["crm_read"]
    );
    assert_eq!(
        stack
            .http_request(&narrow, "GET", "/v1/tools/crm_read", "")
            .await
            .1["run"],
        json!({"kind": "process"})
    );
}

#[tokio::test]
async fn tenants_and_agents_see_only_their_own() {
    let stack = Stack::start().await;
    stack.add_logging_tool("private", json!({})).await;
    let other = stack
        .new_key(json!({"tenant_id": "other", "role": "admin"}))
        .await;
    let [one, two] = [
        stack.new_key(json!({"agent_did": "one"})).await,
        stack.new_key(json!({"agent_did": "two"})).await,
    ];
    let call = async |key: &str, tool_id: &str, more| {
        stack
            .http_request(
                key,
                "POST",
                "/v1/executions",
                merge(json!({"invocation_id": "x", "tool_id": tool_id}), more),
            )
            .await
    };
    assert_eq!(call(&one, "private", json!({})).await.0, 200);
    for (key, status, listed) in [
        (&one, 200, 1),
        (&stack.key, 200, 1),
        (&two, 404, 0),
        (&other, 404, 0),
    ] {
        assert_eq!(
            stack
                .http_request(key, "GET", "/v1/executions/x", "")
                .await
                .0,
            status
        );
        assert_eq!(
            stack
                .http_request(key, "GET", "/v1/executions/x/status", "")
                .await
                .0,
            status
        );
        assert_eq!(
            stack
                .http_as(key)
                .executions(&[])
                .await
                .unwrap()
                .items
                .len(),
            listed
        );
    }
    assert_eq!(
        call(&two, "private", json!({})).await.1["error"]["code"],
        json!(Code::ID_REUSED)
    );
    assert_eq!(
        call(&other, "echo", json!({"parameters": {"mine": 1}}))
            .await
            .1["result"],
        json!({"mine": 1})
    );
    assert_eq!(
        call(&other, "private", json!({"invocation_id": "y"}))
            .await
            .1["error"]["code"],
        json!(Code::TOOL_NOT_FOUND)
    );
    assert_eq!(
        stack
            .http_request(&other, "GET", "/v1/tools/private", "")
            .await
            .0,
        404
    );

    let lesser_key = stack
        .new_key(json!({"agent_did": "one", "tools": ["echo"]}))
        .await;
    let ranged = stack
        .new_key(json!({"agent_did": "one", "tools": ["private@^9"]}))
        .await;
    for (more, refusal) in [
        (json!({}), Code::NOT_ALLOWED),
        (json!({"tool_version": "99"}), Code::ID_REUSED),
    ] {
        let hidden = call(&ranged, "private", more).await.1;
        assert_eq!(
            json!([hidden["error"]["code"], hidden["result"]]),
            json!([refusal, null])
        );
    }
    assert_eq!(
        call(&one, "private", json!({"tool_version": "^1"})).await.1["status"],
        "success"
    );
    let for_user = json!({"invocation_id": "theirs", "user_id": "u7", "agent_did": "one"});
    assert_eq!(
        call(
            &stack.new_key(json!({"act_for_users": true})).await,
            "private",
            for_user.clone()
        )
        .await
        .0,
        200
    );
    assert_eq!(
        call(&one, "private", for_user).await.1["error"]["code"],
        json!(Code::ID_REUSED)
    );
    let (status, denied) = call(&lesser_key, "private", json!({})).await;
    assert_eq!(status, 403);
    assert_eq!(denied["recorded"], json!(false));
    assert_eq!(denied["result"], json!(null));
}

#[tokio::test]
async fn the_documented_broker_permissions_allow_each_job_and_no_other() {
    let stack = Stack::start().await;
    let namespace = &stack.topology.namespace;
    let manual =
        include_str!("../../docs/security.md").replace("toolbus\\.", &format!("{namespace}\\."));
    for line in manual
        .replace(" toolbus.", &format!(" {namespace}."))
        .lines()
        .filter_map(|line| line.strip_prefix("rabbitmqctl "))
    {
        let words = line.replace('\'', "").replace("PASSWORD", "secret");
        let services = Arc::clone(&stack.services);
        blocking(move || {
            services
                .rabbitmqctl(&words.split_whitespace().collect::<Vec<_>>())
                .unwrap()
        })
        .await;
    }
    let url = |user: &str| {
        format!(
            "amqp://{user}:secret@{}",
            stack.amqp.url.split_once('@').unwrap().1
        )
    };
    let bus = |user| {
        Bus::new(&url(user), stack.topology.clone())
            .unwrap()
            .with_key(&stack.key)
    };
    let channel = async |user| Amqp::new(&url(user), &stack.topology).channel().await;
    let may_publish = async |user, exchange: &str, key: &str| {
        let body = json!({"invocation_id": user, "tool_id": "echo", "capability_token": stack.key})
            .to_string();
        let channel = channel(user).await;
        let sent = channel.basic_publish(
            exchange.into(),
            key.into(),
            Default::default(),
            body.as_bytes(),
            Default::default(),
        );
        async { sent.await?.await }
            .await
            .is_ok_and(|confirm| confirm.is_ack())
    };

    let dashboard = bus("dashboard");
    let mut events = Box::pin(dashboard.events(Some("acme")).await.unwrap());
    let other = stack.new_key(json!({"tenant_id": "other"})).await;
    assert_success(&stack.call_as(&other, "echo", json!({})).await);
    assert!(
        may_publish(
            "publisher",
            &stack.topology.requests_exchange,
            "tool.execute.request"
        )
        .await
    );
    assert_success(
        &bus("caller")
            .invoke(Request::new("echo", json!({})), TEST_TIMEOUT)
            .await
            .unwrap(),
    );
    for _ in 0..4 {
        assert_eq!(events.next().await.unwrap().data.tenant_id, "acme");
    }

    assert!(
        !may_publish(
            "dashboard",
            &stack.topology.requests_exchange,
            "tool.execute.request"
        )
        .await
    );
    for (user, tenant) in [
        ("dashboard", None),
        ("dashboard", Some("other")),
        ("dashboard", Some("*")),
        ("caller", Some("acme")),
    ] {
        assert!(
            bus(user).events(tenant).await.is_err(),
            "{user} follows {tenant:?}"
        );
    }
    for user in ["publisher", "caller", "dashboard"] {
        let topology = &stack.topology;
        for exchange in [
            "",
            &topology.events_exchange,
            &topology.responses_exchange,
            &topology.work_exchange(),
        ] {
            assert!(
                !may_publish(user, exchange, "x").await,
                "{user} publishes to {exchange:?}"
            );
        }
        for queue in [
            topology.requests_queue(),
            topology.dead_queue(),
            topology.work_queue("default", true),
        ] {
            assert!(
                channel(user)
                    .await
                    .basic_get(queue.as_str().into(), Default::default())
                    .await
                    .is_err(),
                "{user} reads {queue}"
            );
        }
    }
}

#[tokio::test]
async fn a_process_with_another_master_key_stops() {
    let stack = Stack::builder().workers(0).start().await;
    let worker = stack.spawn_node(
        "worker",
        &[(
            "TOOLBUS_MASTER_KEY",
            &toolbus_infra::crypto::vault::new_master_key(),
        )],
    );
    assert!(!worker.wait_for_exit().await.success());
    assert!(worker.log().contains("TOOLBUS_MASTER_KEY is not the key"));
}
