//! Versions, their statuses, and the caches of definitions.

use futures::future::join_all;
use serde_json::{Value, json};
use toolbus_client::schemas::version::ToolStatus;
use toolbus_client::{Code, Http, Request};

use crate::support::{OPERATOR_KEY, Stack, TEST_TIMEOUT, code, eventually, result};

async fn post_manifest(stack: &Stack, manifest: &Value) -> (u16, Value) {
    let (status, body) = stack
        .http_request(&stack.key, "POST", "/v1/tools", manifest)
        .await;
    (
        status,
        if status < 300 {
            body["version"].clone()
        } else {
            body["error"]["code"].clone()
        },
    )
}

#[tokio::test]
async fn a_version_never_changes() {
    let stack = Stack::start().await;
    let manifest = |script, more| stack.shell_manifest("t", script, more);
    let schema = |first: &str, second: &str| {
        json!({
            "parameters_schema": {"properties": {first: {}, second: {}}},
        })
    };
    assert_eq!(
        post_manifest(&stack, &manifest("echo 1", schema("zebra", "a"))).await,
        (201, json!("1.0.0"))
    );
    assert_eq!(
        post_manifest(&stack, &manifest("echo 1", schema("a", "zebra"))).await,
        (200, json!("1.0.0"))
    );
    let shown = stack
        .http_request(&stack.key, "GET", "/v1/tools/t", "")
        .await
        .1;
    assert_eq!(
        shown["parameters_schema"].to_string(),
        r#"{"properties":{"zebra":{},"a":{}}}"#
    );

    assert_eq!(
        post_manifest(&stack, &manifest("echo 2", json!({}))).await,
        (201, json!("1.0.1"))
    );
    assert_eq!(
        post_manifest(&stack, &manifest("echo 3", json!({"version": "1.0.1"}))).await,
        (409, json!(Code::VERSION_EXISTS))
    );
    assert_eq!(
        post_manifest(&stack, &manifest("echo 3", json!({"version": 2.0}))).await,
        (201, json!("2.0.0"))
    );
    let mut with_a_file = manifest("echo 3", json!({"version": "2.0.0"}));
    with_a_file["run"]["files"] = json!({"a": "b"});
    assert_eq!(
        post_manifest(&stack, &with_a_file).await,
        (409, json!(Code::VERSION_EXISTS))
    );

    let competing_manifests =
        ["echo 4", "echo 5", "echo 6"].map(|script| manifest(script, json!({})));
    let mut versions: Vec<_> = join_all(
        competing_manifests
            .iter()
            .map(|each| post_manifest(&stack, each)),
    )
    .await
    .iter()
    .map(|each| each.1.to_string())
    .collect();
    versions.sort();
    assert_eq!(versions, [r#""2.0.1""#, r#""2.0.2""#, r#""2.0.3""#]);
}

#[tokio::test]
async fn every_coordinator_follows_registration_and_retirement() {
    let stack = Stack::start().await;
    let second = stack.add_node("coordinator", &[]).await;
    let elsewhere = Http::new(&second.url, &stack.key).unwrap();
    let call = async |version: Option<&str>| {
        let request = Request {
            tool_version: version.map(Into::into),
            ..Request::new("t", json!({}))
        };
        let response = elsewhere.invoke(request, TEST_TIMEOUT).await.unwrap();
        match &response.error {
            Some(error) => Err(error.code),
            None => Ok(result(&response).as_u64().unwrap()),
        }
    };
    assert_eq!(call(None).await, Err(Code::TOOL_NOT_FOUND));
    stack
        .add_shell_tool("t", "echo 1", json!({"version": "1.0.0"}))
        .await;
    assert_eq!(
        [call(None).await, call(Some("^2")).await],
        [Ok(1), Err(Code::VERSION_NOT_FOUND)]
    );
    stack
        .add_shell_tool("t", "echo 2", json!({"version": "2.0.0"}))
        .await;
    assert_eq!(
        [
            call(Some("^2")).await,
            call(Some("^1")).await,
            call(None).await
        ],
        [Ok(2), Ok(1), Ok(2)]
    );

    for (version, status, expected) in [
        (Some("2.0.0"), ToolStatus::Deprecated, [Ok(1), Ok(2)]),
        (
            None,
            ToolStatus::Disabled,
            [Err(Code::TOOL_DISABLED), Err(Code::TOOL_DISABLED)],
        ),
        (None, ToolStatus::Active, [Ok(2), Ok(2)]),
        (
            Some("2.0.0"),
            ToolStatus::Removed,
            [Ok(1), Err(Code::TOOL_REMOVED)],
        ),
    ] {
        stack
            .http
            .set_tool_status("t", version, status)
            .await
            .unwrap();
        eventually(status.as_str(), async || {
            [call(None).await, call(Some("2.0.0")).await] == expected
        })
        .await;
    }
    assert!(
        stack
            .http
            .set_tool_status("t", Some("2.0.0"), ToolStatus::Active)
            .await
            .is_err()
    );
}

#[tokio::test]
async fn disabling_a_tool_stops_the_calls_that_wait_for_it() {
    let stack = Stack::builder().workers(0).start().await;
    stack.add_logging_tool("t", json!({})).await;
    let id = stack.submit(Request::new("t", json!({}))).await;
    stack
        .http
        .set_tool_status("t", None, ToolStatus::Disabled)
        .await
        .unwrap();
    let _worker = stack.add_node("worker", &[]).await;
    assert_eq!(
        code(&stack.wait_for_outcome(&id).await),
        Code::TOOL_DISABLED
    );
    assert_eq!(stack.effects().len(), 0);
    stack.events.assert_event_kinds(&id, &["failed"]).await;
}

#[tokio::test]
async fn a_shared_tool_serves_every_tenant_until_one_has_its_own() {
    let stack = Stack::start().await;
    assert_eq!(
        stack
            .http_request(
                OPERATOR_KEY,
                "POST",
                "/v1/tools",
                stack.shell_manifest("t", "echo 1", json!({}))
            )
            .await
            .0,
        201
    );
    let other = stack.http_as(&stack.new_key(json!({"tenant_id": "other"})).await);
    assert_eq!(result(&stack.call("t", json!({})).await), 1);
    stack.add_shell_tool("t", "echo 2", json!({})).await;
    assert_eq!(result(&stack.call("t", json!({})).await), 2);
    assert_eq!(
        result(
            &other
                .invoke(Request::new("t", json!({})), TEST_TIMEOUT)
                .await
                .unwrap()
        ),
        1
    );
    let listed = stack.http.tools().await.unwrap();
    assert_eq!(
        listed
            .iter()
            .map(|tool| (tool.tool_id.as_str(), tool.shared))
            .collect::<Vec<_>>(),
        [
            ("batch", true),
            ("echo", true),
            ("get_result", true),
            ("search_tools", true),
            ("t", false),
            ("workflow", true)
        ]
    );
    assert!(
        stack
            .call("ecko", json!({}))
            .await
            .error
            .unwrap()
            .message
            .ends_with("did you mean `echo`?")
    );
}

#[tokio::test]
async fn a_remote_reference_is_refused_and_never_fetched() {
    let stack = Stack::builder().workers(0).start().await;
    let mock = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    mock.set_nonblocking(true).unwrap();
    let url = format!("http://{}/schema.json", mock.local_addr().unwrap());
    let file = stack.dir.path().join("schema.json");
    std::fs::write(&file, "{}").unwrap();
    for schema in [
        json!({"$ref": url}),
        json!({"$schema": url}),
        json!({"$ref": format!("file://{}", file.display())}),
    ] {
        let manifest = stack.shell_manifest("t", "true", json!({"parameters_schema": schema}));
        let (status, body) = stack
            .http_request(&stack.key, "POST", "/v1/tools", manifest)
            .await;
        assert_eq!(status, 422, "{body}");
        assert_eq!(
            body["error"]["details"]["field"],
            json!("parameters_schema"),
            "{body}"
        );
    }
    assert_eq!(
        mock.accept().unwrap_err().kind(),
        std::io::ErrorKind::WouldBlock
    );
}

#[tokio::test]
async fn definitions_come_from_memory_then_redis_then_the_database() {
    let stack = Stack::start().await;
    let lookups = async |node: &crate::support::Node, source: &str| {
        node.metric(&format!(
            r#"toolbus_definition_lookups_total{{source="{source}"}}"#
        ))
        .await
    };
    for tool_id in ["one", "two"] {
        stack.add_logging_tool(tool_id, json!({})).await;
    }
    stack.call("one", json!({})).await;
    stack.call("one", json!({})).await;
    redis::cmd("DEL")
        .arg(stack.redis_keys("definition:").await)
        .exec_async(&mut stack.redis().await)
        .await
        .unwrap();
    stack.call("two", json!({})).await;
    let worker = &stack.workers[0];
    assert_eq!(
        [
            lookups(worker, "redis").await,
            lookups(worker, "memory").await,
            lookups(worker, "postgres").await
        ],
        [1.0; 3]
    );

    let warmed = stack.add_node("coordinator", &[]).await;
    Http::new(&warmed.url, &stack.key)
        .unwrap()
        .invoke(Request::new("one", json!({})), TEST_TIMEOUT)
        .await
        .unwrap();
    assert_eq!(lookups(&warmed, "postgres").await, 0.0);
    assert_eq!(stack.redis_keys("definition:").await.len(), 9);
}
