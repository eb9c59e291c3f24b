//! Servers that speak streamable HTTP.

use axum::body::Body;
use axum::response::Response;
use futures::future::join_all;
use serde_json::{Value, json};
use toolbus_client::{Code, Status};

use super::pins::field_of_each;
use super::stdio::structured_content;
use crate::support::{
    MockUpstream, RecordedRequest, Stack, assert_success, code, code_or_status, http_response,
    json_ok, tool_listing,
};

const TOKEN: &str = "the remote server's token";
const EVENT_STREAM_HEADERS: [(&str, &str); 1] = [("content-type", "text/event-stream")];

fn rpc_response(seen: &RecordedRequest, result: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": seen.json()["id"], "result": result})
}

/// Returns the handler of a server of the 2025 revision. It knows one session, and serves `pages`
/// by their cursors.
fn server_of_2025(session: &'static str, pages: Value) -> impl FnMut(&RecordedRequest) -> Response {
    move |seen| {
        let method = seen.json()["method"].clone();
        let params = seen.json()["params"].clone();
        let greeting = json!({
            "protocolVersion": "2025-11-25",
            "capabilities": {},
            "serverInfo": {"name": "mock", "version": "1"},
        });
        match (
            method.as_str().unwrap_or_default(),
            seen.header("mcp-session-id"),
        ) {
            ("initialize", "") => http_response(
                200,
                &[("mcp-session-id", session)],
                axum::Json(rpc_response(seen, greeting)),
            ),
            (_, "") => http_response(400, &[], "no session"),
            (_, given) if given != session => http_response(404, &[], ""),
            _ if seen.header("mcp-protocol-version") != "2025-11-25" => {
                http_response(400, &[], "no version")
            }
            ("tools/list", _) => json_ok(rpc_response(
                seen,
                pages[params["cursor"].as_str().unwrap_or("first")].clone(),
            )),
            ("tools/call", _) => match params["arguments"]["status"].as_u64() {
                Some(200) => http_response(
                    200,
                    &EVENT_STREAM_HEADERS,
                    Body::from_stream(futures::stream::repeat_with(|| {
                        std::io::Result::Ok(vec![b'x'; 1 << 20])
                    })),
                ),
                Some(status) => http_response(status as u16, &[("retry-after", "600")], ""),
                None => {
                    let long =
                        "x".repeat(params["arguments"]["long"].as_u64().unwrap_or(0) as usize);
                    let result = json!({
                        "content": [],
                        "structuredContent": {"long": long, "key": seen.header("authorization")},
                    });
                    http_response(
                        200,
                        &EVENT_STREAM_HEADERS,
                        format!(
                            "id: 1\r\ndata:\r\n\r\ndata: {}\r\n\r\n",
                            rpc_response(seen, result)
                        ),
                    )
                }
            },
            _ => http_response(202, &[], ""),
        }
    }
}

fn page(names: &[&str], next: Option<&str>) -> Value {
    json!({
        "tools": names.iter().map(|name| tool_listing(name, json!({}))).collect::<Value>(),
        "nextCursor": next,
    })
}

async fn start_with_server_of_2025() -> (Stack, MockUpstream) {
    let upstream =
        MockUpstream::start(server_of_2025("one", json!({"first": page(&["t"], None)}))).await;
    let stack = upstream.stack_builder().start().await;
    stack
        .put_api_credential(&upstream.host, json!({"token": TOKEN}))
        .await;
    stack
        .command_json(&["mcp", "add", "r", &upstream.url, "--credential", "api"])
        .await;
    (stack, upstream)
}

#[tokio::test]
async fn every_page_is_read_a_cursor_loop_ends_and_a_partial_list_removes_nothing() {
    let (stack, upstream) = start_with_server_of_2025().await;
    for (name, pages, tools, is_partial) in [
        (
            "three",
            json!({
                "first": page(&["a"], Some("2")),
                "2": page(&["b", "a"], Some("3")),
                "3": page(&["c"], None),
            }),
            json!(["a", "b", "c"]),
            false,
        ),
        (
            "circle",
            json!({"first": page(&["a"], Some("x")), "x": page(&["b"], Some("x"))}),
            json!(["a", "b"]),
            true,
        ),
        (
            "empty",
            json!({"first": page(&["a"], Some("")), "": page(&["b"], None)}),
            json!(["a", "b"]),
            false,
        ),
        (
            "ever",
            json!({"first": page(&["a"], Some("")), "": page(&["a"], Some(""))}),
            json!(["a"]),
            true,
        ),
        (
            "three",
            json!({"first": page(&["a"], Some("broken"))}),
            json!(["a", "b", "c"]),
            true,
        ),
    ] {
        upstream.answer_with(server_of_2025("one", pages));
        let server = stack
            .add_server(json!({"name": name, "url": upstream.url}))
            .await;
        assert_eq!(field_of_each(&server["tools"], "tool"), tools, "{name}");
        assert_eq!(server["partial_listing"] == true, is_partial, "{name}");
        assert!(
            server["tools"]
                .as_array()
                .unwrap()
                .iter()
                .all(|tool| tool["status"] == "active")
        );
    }
}

#[tokio::test]
async fn an_expired_session_is_replaced_once_and_each_refused_call_is_sent_again() {
    let (stack, upstream) = start_with_server_of_2025().await;
    let first = structured_content(&stack.call("r__t", json!({})).await);
    assert!(
        first["key"]
            .as_str()
            .is_some_and(|key| key.starts_with("Bearer ") && !key.contains(TOKEN))
    );
    let requests = upstream.take_requests();
    assert!(!requests.is_empty());
    for request in requests {
        assert_eq!(request.header("authorization"), format!("Bearer {TOKEN}"));
    }

    upstream.answer_with(server_of_2025("two", json!({"first": page(&["t"], None)})));
    for response in join_all((0..10).map(|_| stack.call("r__t", json!({})))).await {
        assert_success(&response);
    }
    let seen = upstream.take_requests();
    let count = |method, session| {
        seen.iter()
            .filter(|seen| {
                seen.json()["method"] == method && seen.header("mcp-session-id") == session
            })
            .count()
    };
    assert_eq!(
        [
            count("initialize", ""),
            count("initialize", "one"),
            count("tools/call", "two")
        ],
        [1, 0, 10]
    );
}

#[tokio::test]
async fn a_long_event_is_read_an_endless_one_is_cut_and_each_status_has_its_code() {
    let (stack, upstream) = start_with_server_of_2025().await;
    assert_eq!(
        structured_content(&stack.call("r__t", json!({"long": 2 << 20})).await)["long"]
            .as_str()
            .unwrap()
            .len(),
        2 << 20
    );
    for (status, expected, may_have_acted) in [
        (200, Code::TOO_LARGE, true),
        (401, Code::CREDENTIAL_REFUSED, false),
        (500, Code::UPSTREAM_ERROR, true),
        (307, Code::UPSTREAM_ERROR, true),
        (429, Code::RATE_LIMITED, false),
    ] {
        upstream.take_requests();
        let error = stack
            .call("r__t", json!({"status": status}))
            .await
            .error
            .unwrap();
        assert_eq!(error.code, expected);
        assert_eq!(error.details.contains_key("may_have_acted"), may_have_acted);
        assert_eq!(
            upstream
                .take_requests()
                .iter()
                .filter(|seen| seen.json()["method"] == "tools/call")
                .count(),
            1
        );
    }
    assert_eq!(
        code(&stack.call("r__t", json!({})).await),
        Code::RATE_LIMITED
    );
    assert_eq!(upstream.request_count(), 0);
    assert_eq!(
        code(
            &stack
                .amqp
                .request(
                    "sandbox.execute.tool",
                    json!({"tool_id": "r__t", "capability_token": stack.key})
                )
                .await
        ),
        Code::NO_SANDBOX
    );

    let unlisted = MockUpstream::start(|_| http_response(200, &[], "")).await;
    let (status, refusal) = stack
        .http_request(
            &stack.key,
            "POST",
            "/v1/mcp-servers",
            json!({"name": "private", "url": unlisted.url}),
        )
        .await;
    assert_eq!(status, 403);
    assert_eq!(refusal["error"]["code"], json!(Code::NETWORK_DENIED));
    assert_eq!(unlisted.request_count(), 0);
}

#[tokio::test]
async fn a_server_of_2026_is_spoken_to_in_its_own_revision() {
    let remote_stack = Stack::start().await;
    let schema = json!({
        "type": "object",
        "properties": {"region": {"type": "string", "x-mcp-header": "Region"}},
    });
    remote_stack
        .register(json!({
            "tool_id": "routed",
            "description": "x",
            "parameters_schema": schema,
            "run": {"kind": "builtin", "name": "echo"},
        }))
        .await;
    let host = remote_stack.coordinator.url.trim_start_matches("http://");
    let near = Stack::builder()
        .set("TOOLBUS_ALLOW_PRIVATE", host)
        .start()
        .await;
    near.put_api_credential(host, json!({"token": remote_stack.key}))
        .await;
    near.add_server(json!({
        "name": "far",
        "url": format!("{}/mcp", remote_stack.coordinator.url),
        "credential": "api",
    }))
    .await;
    let parameters = json!({"region": " süd "});
    assert_eq!(
        structured_content(&near.call("far__routed", parameters.clone()).await),
        parameters
    );
    // A client of the 2025 revision would have opened a session.
    assert_eq!(remote_stack.count_executions("session_id IS NULL").await, 1);
}

#[tokio::test]
async fn a_users_narrower_list_holds_the_tool_for_nobody_else() {
    let (stack, upstream) = start_with_server_of_2025().await;
    stack
        .put_api_credential(
            &upstream.host,
            json!({"token": "a user's own token", "user_id": "u"}),
        )
        .await;
    let mut whole = server_of_2025("one", json!({"first": page(&["t"], None)}));
    let mut narrow = server_of_2025("one", json!({"first": page(&[], None)}));
    upstream.answer_with(move |seen| {
        if seen.header("authorization").ends_with(TOKEN) {
            whole(seen)
        } else {
            narrow(seen)
        }
    });
    let key = stack.new_key(json!({"user_id": "u"})).await;
    assert_eq!(
        [
            code_or_status(&stack.call_as(&key, "r__t", json!({})).await),
            code_or_status(&stack.call("r__t", json!({})).await)
        ],
        [Err(Code::UPSTREAM_CHANGED), Ok(Status::Success)]
    );
}

#[tokio::test]
async fn an_imported_server_gets_every_one_of_its_headers() {
    let upstream =
        MockUpstream::start(server_of_2025("one", json!({"first": page(&["t"], None)}))).await;
    let stack = upstream.stack_builder().start().await;
    let headers = json!({
        "Authorization": format!("Bearer {TOKEN}"),
        "X-MCP-Readonly": true,
        "X-Toolsets": "issues,repositories",
    });
    let settings = json!({"mcpServers": {"r": {"url": upstream.url, "headers": headers}}});
    std::fs::write(stack.dir.path().join("mcp.json"), settings.to_string()).unwrap();
    let imported = stack.command_json(&["mcp", "import", "mcp.json"]).await;
    assert!(
        !imported.to_string().contains("issues,repositories"),
        "{imported}"
    );
    assert_success(&stack.call("r__t", json!({})).await);
    let requests = upstream.take_requests();
    assert!(
        requests
            .iter()
            .any(|seen| seen.json()["method"] == "tools/call")
    );
    for seen in requests {
        let sent = ["authorization", "x-mcp-readonly", "x-toolsets"].map(|name| seen.header(name));
        assert_eq!(
            sent,
            [&format!("Bearer {TOKEN}"), "true", "issues,repositories"]
        );
    }
}
