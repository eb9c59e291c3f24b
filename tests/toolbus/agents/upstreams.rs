//! What the tools of other MCP servers need, seen through the official clients.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use futures::future::join_all;
use serde_json::{Value, json};
use toolbus_client::{Request, Status};

use super::stock_clients::{CLIENTS, StockClient};
use super::text_of;
use crate::mcp::official::official_package;
use crate::support::{
    MockUpstream, RecordedRequest, Stack, ThirdPartyServer, eventually, http_response, json_ok,
    result, tool_listing,
};

const TASKS_EXTENSION_ID: &str = "io.modelcontextprotocol/tasks";

#[tokio::test]
async fn a_link_leads_to_its_resource_and_a_tool_that_needs_a_task_runs() {
    let stack = Stack::start().await;
    let package = official_package("everything");
    stack
        .command_json(&["mcp", "add", "all", "--", "npx", "-y", &package])
        .await;
    let check = async |kind| {
        let mut client = StockClient::start(&stack, &stack.key, kind).await;
        let links = client
            .call("all__get-resource-links", json!({"count": 2}))
            .await;
        let resource = client.follow_link(&links).await;
        assert!(
            resource["text"].as_str().unwrap().starts_with("Resource 2"),
            "{resource}"
        );
        let report = client
            .call("all__simulate-research-query", json!({"topic": "tea"}))
            .await;
        assert!(
            text_of(&report).contains("Research Report: tea"),
            "{report}"
        );
    };
    join_all(CLIENTS.map(check)).await;

    // A program still gets the server's own links, and finds each copy by its name.
    let response = stack
        .call("all__get-resource-links", json!({"count": 1}))
        .await;
    assert_eq!(
        result(&response)["content"][1]["uri"],
        json!(response.artifacts[0].name)
    );
}

#[tokio::test]
async fn a_uri_reaches_a_stdio_server_as_a_file() {
    let stack = Stack::start().await;
    stack.add_simple_server(json!({})).await;
    let sheet = stack
        .http
        .upload(None, "text/csv", b"a\n1\n".into())
        .await
        .unwrap();
    let steps = json!({"steps": [["read", format!("toolbus://artifacts/{}", sheet.id)]]});
    for kind in CLIENTS {
        let mut client = StockClient::start(&stack, &stack.key, kind).await;
        let read = client.call("s__t", steps.clone()).await;
        assert_eq!(read["structuredContent"]["read"], json!([".csv", "a\n1\n"]));
    }
}

#[tokio::test]
async fn a_uri_is_sent_to_an_api_as_the_files_content() {
    let upstream = MockUpstream::start(|_| http_response(204, &[], "")).await;
    let stack = upstream.stack_builder().start().await;
    let run = json!({"method": "PUT", "encoding": "raw", "body": "${parameters.file}"});
    stack
        .add_http_tool("put", &upstream.url, run, json!({}))
        .await;
    let sheet = stack
        .http
        .upload(None, "text/csv", b"a\n1\n".into())
        .await
        .unwrap();
    stack
        .call(
            "put",
            json!({"file": format!("toolbus://artifacts/{}", sheet.id)}),
        )
        .await;
    assert_eq!(upstream.take_only_request().body, "a\n1\n");
}

/// What a server of 2026-07-28 with the one tool `t` answers. Any call gives `text`.
fn answer_of_server(request: &Value, text: &str) -> Value {
    let result = match request["method"].as_str().unwrap() {
        "server/discover" => json!({
            "resultType": "complete",
            "supportedVersions": ["2026-07-28"],
            "capabilities": {},
            "ttlMs": 0,
            "cacheScope": "private",
        }),
        "tools/list" => json!({"tools": [tool_listing("t", json!({}))]}),
        _ => json!({"content": [{"type": "text", "text": text}]}),
    };
    json!({"jsonrpc": "2.0", "id": request["id"], "result": result})
}

/// A server that compresses every reply, whatever its client has asked for.
fn compressing_server(seen: &RecordedRequest) -> axum::response::Response {
    let request = seen.json();
    let message = answer_of_server(&request, "unpacked");
    let (kind, body) = match request["params"]["arguments"]["as_stream"] {
        Value::Bool(true) => ("text/event-stream", format!("data: {message}\n\n")),
        _ => ("application/json", message.to_string()),
    };
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    packed.write_all(body.as_bytes()).unwrap();
    let headers = [("content-type", kind), ("content-encoding", "gzip")];
    http_response(200, &headers, packed.finish().unwrap())
}

#[tokio::test]
async fn a_stream_that_is_closed_for_polling_and_a_compressed_reply_give_their_results() {
    let compressing = MockUpstream::start(compressing_server).await;
    let mut polling = ThirdPartyServer::reserve();
    polling.start("polling_server.mjs", "").await;
    let hosts = format!("{},{}", compressing.host, polling.host);
    let stack = Stack::builder()
        .set("TOOLBUS_ALLOW_PRIVATE", hosts)
        .start()
        .await;
    stack
        .command_json(&["mcp", "add", "packed", &compressing.url])
        .await;
    stack
        .command_json(&["mcp", "add", "polled", &polling.url])
        .await;
    for (run, kind) in (1..).zip(CLIENTS) {
        let mut client = StockClient::start(&stack, &stack.key, kind).await;
        assert_eq!(
            text_of(&client.call("polled__slow", json!({})).await),
            format!("run {run}")
        );
        for as_stream in [false, true] {
            let unpacked = client
                .call("packed__t", json!({"as_stream": as_stream}))
                .await;
            assert_eq!(text_of(&unpacked), "unpacked");
        }
    }
}

#[tokio::test]
async fn a_task_of_the_newest_revision_is_polled_and_is_cancelled_with_its_call() {
    let inner = Stack::start().await;
    inner
        .add_gated_tool("slow", json!({"mcp_tasks": "required"}))
        .await;
    let host = inner.coordinator.url.trim_start_matches("http://");
    let stack = Stack::builder()
        .set("TOOLBUS_ALLOW_PRIVATE", host)
        .start()
        .await;
    stack
        .put_api_credential(host, json!({"token": inner.key}))
        .await;
    let url = format!("{}/mcp", inner.coordinator.url);
    stack
        .command_json(&["mcp", "add", "inner", &url, "--credential", "api"])
        .await;

    let id = stack
        .submit(Request::new("inner__slow", json!({"n": 1})))
        .await;
    inner.wait_for_effects(1).await;
    // The tool may start before the task's id has arrived, without which it cannot be cancelled.
    let path = format!("/v1/executions/{id}");
    let progress = async || stack.admin_request("GET", &path, json!({})).await["progress"].take();
    eventually("it polls", async || {
        progress().await["message"] == "running"
    })
    .await;
    stack
        .admin_request("POST", &format!("/v1/executions/{id}/cancel"), json!({}))
        .await;
    assert_eq!(stack.wait_for_outcome(&id).await.status, Status::Cancelled);
    let is_cancelled = async || inner.count_executions("status = 'cancelled'").await == 1;
    eventually("the task is cancelled", is_cancelled).await;

    inner.open_gate();
    let done = stack.call("inner__slow", json!({"n": 2})).await;
    assert_eq!(result(&done)["structuredContent"], json!({"n": 2}));
    assert_eq!(inner.effects().len(), 2);
}

#[tokio::test]
async fn a_task_goes_on_when_polls_fail_on_their_way() {
    let mut polls = 0;
    let server = MockUpstream::start(move |seen| {
        let request = seen.json();
        let mut answer = answer_of_server(&request, "finished");
        match request["method"].as_str().unwrap() {
            "tools/call" if request.to_string().contains(TASKS_EXTENSION_ID) => {
                answer["result"] = json!({"resultType": "task", "taskId": "one"});
            }
            "tools/call" => {
                let data =
                    json!({"requiredCapabilities": {"extensions": {TASKS_EXTENSION_ID: {}}}});
                let error = json!({"code": -32021, "message": "use a task", "data": data});
                answer = json!({"jsonrpc": "2.0", "id": request["id"], "error": error});
            }
            "tasks/get" if polls < 2 => {
                polls += 1;
                return http_response(502, &[], "");
            }
            "tasks/get" => {
                answer["result"] = json!({"status": "completed", "result": answer["result"]});
            }
            _ => {}
        }
        json_ok(answer)
    })
    .await;
    let stack = server.stack_builder().start().await;
    stack.command_json(&["mcp", "add", "s", &server.url]).await;

    let done = stack.call("s__t", json!({})).await;
    assert_eq!(text_of(&result(&done)), "finished");
    let requests = server.take_requests();
    let methods = requests.iter().map(|seen| seen.json()["method"].take());
    let about_call: Vec<_> = methods.skip_while(|name| name != "tools/call").collect();
    // The server has refused the first call, which did not declare the extension.
    let expected = [["tools/call"; 2].as_slice(), &["tasks/get"; 3]].concat();
    assert_eq!(about_call, expected);
}
