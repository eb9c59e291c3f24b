//! Mistakes in a request or a setting. Each is refused by name or does what was meant, and none
//! switches a guard off.

use serde_json::{Value, json};
use toolbus_client::{Code, Status};

use crate::support::{Stack, assert_success, code, code_or_status, http_client, merge};

#[tokio::test]
async fn a_misspelt_field_is_refused_at_each_entrance_and_the_idempotency_header_is_honoured() {
    let stack = Stack::start().await;
    stack.add_logging_tool("pays", json!({})).await;
    let request = |more: Value| {
        merge(
            json!({"tool_id": "pays", "capability_token": stack.key}),
            more,
        )
    };
    for (more, meant) in [
        (json!({"arguments": {"amount": 5}}), "parameters"),
        (json!({"idempotency_kye": "k"}), "idempotency_key"),
        (
            json!({"agent_context": {"projetc_id": "p"}}),
            "agent_context.project_id",
        ),
    ] {
        let (status, answer) = stack
            .http_request(&stack.key, "POST", "/v1/executions", request(more.clone()))
            .await;
        assert_eq!(status, 400);
        assert_eq!(answer["error"]["details"]["field"], json!(meant));
        let response = stack
            .amqp
            .request("tool.execute.request", request(more))
            .await;
        assert_eq!(json!(response.error), answer["error"]);
    }

    let post = async |key: &str, more: Value| {
        let post = http_client()
            .post(format!("{}/v1/executions", stack.coordinator.url))
            .bearer_auth(&stack.key);
        let response = post
            .header("Idempotency-Key", key)
            .json(&request(more))
            .send()
            .await
            .unwrap();
        code_or_status(&response.json().await.unwrap())
    };
    assert_eq!(
        post("order-7", json!({"trace_id": "foreign"})).await,
        Ok(Status::Success)
    );
    assert_eq!(post(r#""order-7""#, json!({})).await, Ok(Status::Success));
    assert_success(
        &stack
            .call_as(&stack.key, "pays", json!({"idempotency_key": "order-7"}))
            .await,
    );
    assert_eq!(
        post("order-8", json!({"idempotency_key": "order-9"})).await,
        Err(Code::MALFORMED)
    );
    assert_eq!(stack.effects(), ["{}"]);
}

#[tokio::test]
async fn a_change_of_settings_keeps_what_is_absent_and_clears_what_is_null() {
    let stack = Stack::builder().workers(0).start().await;
    let put = async |path: &str, body: Value| stack.admin_request("PUT", path, body).await;

    let documents =
        json!({"get": {"tool_id": "echo", "parameters": {"path": "${ref}", "revision": null}}});
    put(
        "/v1/tenant",
        json!({"require_project": true, "features": {"learning": false}}),
    )
    .await;
    put(
        "/v1/tenant",
        json!({"documents": documents, "features": {"result_cache": false}}),
    )
    .await;
    assert_eq!(
        stack
            .command_json(&["tenant", "--approval-seconds", "60", "--unset", "learning"])
            .await,
        json!({
            "require_project": true,
            "approval_seconds": 60,
            "documents": documents,
            "features": {"result_cache": false},
        })
    );
    assert_eq!(
        put(
            "/v1/tenant",
            json!({"approval_seconds": null, "documents": null, "features": null})
        )
        .await,
        json!({"require_project": true, "approval_seconds": 86_400})
    );
    assert_eq!(
        stack
            .http
            .put_tenant_settings(&Default::default())
            .await
            .unwrap(),
        Default::default()
    );

    let guards = json!({
        "project_id": "p",
        "rate_limit": {"calls": 1, "per_seconds": 3600.0},
        "daily_quota": null,
        "mask_results": true,
        "members_only": false,
        "features": {"learning": false},
    });
    put(
        "/v1/projects/p",
        json!({
            "rate_limit": guards["rate_limit"],
            "mask_results": true,
            "features": guards["features"],
        }),
    )
    .await;
    stack
        .admin_request("POST", "/v1/projects/p/tools", json!({"tool_id": "echo"}))
        .await;
    let call = json!({"tool_id": "echo", "project_id": "p"});
    assert_eq!(
        stack
            .http_request(&stack.key, "POST", "/v1/executions?wait=0", &call)
            .await
            .0,
        202
    );
    assert_eq!(
        put("/v1/projects/p", json!({"daily_quota": 9})).await,
        merge(guards.clone(), json!({"daily_quota": 9}))
    );
    assert_eq!(
        stack
            .http_request(&stack.key, "POST", "/v1/executions?wait=0", &call)
            .await
            .0,
        429,
        "the window goes on"
    );
    assert_eq!(
        put("/v1/projects/p", json!({"daily_quota": null})).await,
        guards
    );
    assert_eq!(
        stack
            .http_request(
                &stack.key,
                "PUT",
                "/v1/projects/p",
                json!({"mask_result": false})
            )
            .await
            .0,
        400
    );

    // A project's file replaces all of its settings.
    let folder = stack.dir.path().join("config/projects");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("p.yaml"), "daily_quota: 3").unwrap();
    stack.command_json(&["apply", "config"]).await;
    assert_eq!(
        stack
            .admin_request("GET", "/v1/projects/p", json!({}))
            .await,
        json!({
            "project_id": "p",
            "rate_limit": null,
            "daily_quota": 3,
            "mask_results": false,
            "members_only": false,
        })
    );

    let rollout = async |flags: &[&str]| {
        let started = stack
            .command_json(&[&["rollout", "start", "echo@2.0.0"], flags].concat())
            .await;
        json!([
            started["rollout"]["percent"],
            started["rollout"]["projects"]
        ])
    };
    assert_eq!(rollout(&["--project", "p"]).await, json!([0, ["p"]]));
    assert_eq!(rollout(&["--percent", "20"]).await, json!([20, ["p"]]));
    assert_eq!(rollout(&["--no-projects"]).await, json!([20, []]));
}

#[tokio::test]
async fn an_admins_mistake_is_refused_and_not_reported_as_done() {
    let stack = Stack::start().await;
    let status =
        async |method: &str, path: &str| stack.http_request(&stack.key, method, path, "").await.0;

    let minted = stack.http.mint_token(&Default::default()).await.unwrap();
    let mistyped = minted.id.replacen("-0", "-1", 1);
    for id in [&*mistyped, &minted.id[..minted.id.len() - 1], "7c1e"] {
        assert_eq!(
            status("DELETE", &format!("/v1/tokens/{id}")).await,
            404,
            "{id}"
        );
    }
    assert_success(&stack.call_as(&minted.token, "echo", json!({})).await);
    assert!(
        stack
            .http
            .revoke_token(&format!("token:{}", minted.id))
            .await
            .unwrap()
            .checked
    );
    assert_eq!(
        code(&stack.call_as(&minted.token, "echo", json!({})).await),
        Code::INVALID_TOKEN
    );

    assert_eq!(
        status("DELETE", "/v1/search/intents?tool_id=ecoh").await,
        404
    );
    assert_eq!(
        status("DELETE", "/v1/search/intents?tool_id=echo").await,
        200
    );

    stack.add_logging_tool("kept", json!({})).await;
    for (method, path, field) in [
        ("DELETE", "/v1/tools/kept?verison=2.0.0", "version"),
        ("POST", "/v1/tools/kept/disable?v=2.0.0", "v"),
        ("POST", "/mcp?project=billing", "project_id"),
        ("POST", "/v1/tool-calls?projectId=billing", "project_id"),
    ] {
        let (refused, answer) = stack.http_request(&stack.key, method, path, "").await;
        assert_eq!(refused, 400, "{path}");
        assert_eq!(answer["error"]["details"]["field"], json!(field), "{path}");
    }
    assert_eq!(status("GET", "/v1/tools/kept?_=1").await, 200);
    assert_success(&stack.call("kept", json!({})).await);

    let rego = "package toolbus\ndeny if false\nrequires_approval if true";
    let (refused, answer) = stack
        .http_request(&stack.key, "PUT", "/v1/policies/p", json!({"rego": rego}))
        .await;
    assert_eq!(refused, 400);
    assert_eq!(answer["error"]["details"]["line"], json!(3));
}
