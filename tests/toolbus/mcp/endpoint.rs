//! `/mcp`, message by message.

use serde_json::{Value, json};
use toolbus_client::Code;

use super::pins::field_of_each;
use crate::support::{LOG_CALL, McpClient, Stack, WAIT_FOR_GATE, eventually, http_client};

async fn wait_for_task_status(client: &McpClient, task: &Value, status: &str) -> Value {
    let get = async || {
        client
            .request("tasks/get", json!({"taskId": task["taskId"]}))
            .await
    };
    eventually(status, async || get().await["status"] == status).await;
    get().await
}

#[tokio::test]
async fn a_caller_sees_only_what_it_may_call_and_reads_each_failure() {
    let stack = Stack::start().await;
    let schema = json!({"type": "object", "required": ["n"]});
    stack
        .add_logging_tool(
            "mine",
            json!({"side_effects": "read", "parameters_schema": schema, "result_schema": schema}),
        )
        .await;
    stack
        .add_shell_tool(
            "maker",
            r#"printf 'a,b' > "$TOOLBUS_OUT/sheet.csv"; echo '"made"'"#,
            json!({}),
        )
        .await;
    for tool_id in ["disabled", "unlisted", "outside"] {
        stack.add_logging_tool(tool_id, json!({})).await;
    }
    stack
        .admin_request("POST", "/v1/tools/disabled/disable", json!({}))
        .await;
    stack
        .admin_request("PUT", "/v1/projects/p", json!({}))
        .await;
    for tool_id in ["m*", "disabled", "unlisted"] {
        stack
            .admin_request("POST", "/v1/projects/p/tools", json!({"tool_id": tool_id}))
            .await;
    }
    let client = McpClient::new(
        &stack.http_as(
            &stack
                .new_key(json!({"project_id": "p", "tools": ["m*", "disabled", "outside"]}))
                .await,
        ),
    );
    let tools = client.request("tools/list", json!({})).await["tools"].clone();
    assert_eq!(field_of_each(&tools, "name"), json!(["maker", "mine"]));
    assert_eq!(field_of_each(&tools, "outputSchema"), json!([null, schema]));
    assert_eq!(
        field_of_each(&field_of_each(&tools, "annotations"), "readOnlyHint"),
        json!([false, true])
    );

    let text = client
        .post(
            "tools/call",
            json!({"name": "mine", "arguments": {"n": "HUGE"}}),
        )
        .await
        .text()
        .await
        .unwrap();
    assert!(
        text.contains(r#""structuredContent":{"n":18446744073709551617}"#),
        "{text}"
    );
    for (name, begins) in [
        (
            "mine",
            format!("{}: correct the parameters", Code::SCHEMA_VIOLATION),
        ),
        ("outside", Code::NOT_ALLOWED.to_string()),
        ("disabled", Code::TOOL_DISABLED.to_string()),
    ] {
        let failure = client.call(name, json!({})).await;
        assert!(
            failure["isError"] == true
                && failure["content"][0]["text"]
                    .as_str()
                    .unwrap()
                    .starts_with(&begins),
            "{failure}"
        );
    }
    assert_eq!(client.call("missing", json!({})).await["code"], -32602);

    let link = client.call("maker", json!({})).await["content"][1].clone();
    assert_eq!(link["type"], json!("resource_link"));
    assert_eq!(link["name"], json!("sheet.csv"));
    assert_eq!(
        client
            .request("resources/read", json!({"uri": link["uri"]}))
            .await["contents"][0]["text"],
        "a,b"
    );
    let stranger =
        McpClient::new(&stack.http_as(&stack.new_key(json!({"tenant_id": "other"})).await));
    assert!(
        stranger
            .request("resources/read", json!({"uri": link["uri"]}))
            .await["code"]
            .is_number()
    );
    let page = http_client()
        .post(format!("{}/mcp", stack.coordinator.url))
        .bearer_auth(&stack.key)
        .header("origin", "https://other.example");
    assert_eq!(page.send().await.unwrap().status(), 403);
}

#[tokio::test]
async fn a_task_begun_on_one_coordinator_is_read_from_another_after_the_first_is_killed() {
    let stack = Stack::start().await;
    stack.add_gated_tool("slow", json!({})).await;
    stack
        .add_logging_tool("guarded", json!({"requires_approval": true}))
        .await;
    let second = stack.add_node("coordinator", &[]).await;
    let key = stack.new_key(json!({})).await;
    let stranger = stack.new_key(json!({})).await;
    let at = |url: &str, key: &str| McpClient {
        capabilities: json!({"extensions": {"io.modelcontextprotocol/tasks": {}}}),
        ..McpClient::new(&toolbus_client::Http::new(url, key).unwrap())
    };
    let first = at(&stack.coordinator.url, &key);
    let (slow, guarded, unwanted) = tokio::join!(
        first.call("slow", json!({"n": 1})),
        first.call("guarded", json!({"n": 2})),
        first.call("guarded", json!({}))
    );
    assert_eq!(slow["resultType"], json!("task"));
    assert_eq!(guarded["statusMessage"], json!("waiting for approval"));
    stack.coordinator.kill().await;

    let client = at(&second.url, &key);
    assert_eq!(
        at(&second.url, &stranger)
            .request("tasks/get", json!({"taskId": slow["taskId"]}))
            .await["code"],
        -32602
    );
    client
        .request("tasks/cancel", json!({"taskId": unwanted["taskId"]}))
        .await;
    wait_for_task_status(&client, &unwanted, "cancelled").await;
    stack.open_gate();
    at(&second.url, &stack.key)
        .http
        .approve(guarded["taskId"].as_str().unwrap(), &Default::default())
        .await
        .unwrap();
    for (task, n) in [(slow, 1), (guarded, 2)] {
        assert_eq!(
            wait_for_task_status(&client, &task, "completed").await["result"]["structuredContent"],
            json!({"n": n})
        );
    }
    assert_eq!(stack.effects().len(), 2);
}

#[tokio::test]
async fn a_client_without_tasks_gets_progress_and_cancels_in_the_way_of_its_revision() {
    let stack = Stack::start().await;
    stack
        .add_shell_tool(
            "slow",
            &format!(
                r#"{LOG_CALL} echo '{{"progress": 40, "message": "going"}}' >&3; {WAIT_FOR_GATE}"#
            ),
            json!({}),
        )
        .await;
    stack
        .add_logging_tool("guarded", json!({"requires_approval": true}))
        .await;
    let second = stack.add_node("coordinator", &[]).await;
    let begin = async |client: &McpClient, name: &str, word: &str| {
        let mut stream = client
            .post(
                "tools/call",
                json!({"name": name, "_meta": {"progressToken": "p"}}),
            )
            .await;
        while !String::from_utf8_lossy(&stream.chunk().await.unwrap().unwrap()).contains(word) {}
        stream
    };
    let until_cancelled = async |count| {
        eventually("the cancel", async || {
            stack.count_executions("status = 'cancelled'").await == count
        })
        .await
    };
    drop(begin(&McpClient::new(&stack.http), "slow", "going").await);
    until_cancelled(1).await;

    let older = McpClient {
        session: Some("s"),
        ..McpClient::new(&stack.http)
    };
    let stream = begin(&older, "guarded", "waiting for approval").await;
    let elsewhere = McpClient {
        http: toolbus_client::Http::new(&second.url, &stack.key).unwrap(),
        ..older.clone()
    };
    assert_eq!(
        elsewhere
            .post("notifications/cancelled", json!({"requestId": 1}))
            .await
            .status(),
        202
    );
    assert!(
        stream
            .text()
            .await
            .unwrap()
            .contains(&Code::CANCELLED.to_string())
    );

    drop(begin(&older, "slow", "going").await);
    stack.open_gate();
    eventually("a lost stream was no cancel", async || {
        stack.count_executions("status = 'success'").await == 1
    })
    .await;
    until_cancelled(2).await;
}

#[tokio::test]
async fn a_servers_questions_reach_only_the_calls_own_client_and_only_where_it_may_ask() {
    let stack = Stack::start().await;
    let mut server = stack.scripted_server("s", json!({}));
    server["env"]["IS_MODERN"] = "1".into();
    stack.add_simple_server(server.clone()).await;
    let able = |key: &str| McpClient {
        capabilities: json!({"elicitation": {}}),
        ..McpClient::new(&stack.http_as(key))
    };
    let own = able(&stack.new_key(json!({})).await);
    let arguments = json!({"steps": [["need", {"who": "elicitation"}]]});
    assert!(
        own.call("s__t", arguments.clone()).await["content"][0]["text"]
            .as_str()
            .unwrap()
            .contains("may_ask")
    );

    server["may_ask"] = true.into();
    stack.add_server(server).await;
    assert_eq!(
        McpClient::new(&stack.http)
            .call("s__t", arguments.clone())
            .await["isError"],
        true
    );
    let asked = own.call("s__t", arguments.clone()).await;
    assert_eq!(asked["inputRequests"]["who"]["params"]["message"], "Who?");
    let again = json!({
        "name": "s__t",
        "arguments": arguments,
        "requestState": asked["requestState"],
        "inputResponses": {"who": {"action": "accept", "content": {"name": "Canary"}}},
    });
    let admin = McpClient {
        capabilities: json!({"extensions": {"io.modelcontextprotocol/tasks": {}}}),
        ..McpClient::new(&stack.http)
    };
    let task_id = asked["requestState"]
        .as_str()
        .unwrap()
        .split_once(':')
        .unwrap()
        .1;
    admin
        .request(
            "tasks/update",
            json!({"taskId": task_id, "inputResponses": {"who": {"action": "decline"}}}),
        )
        .await;
    assert_eq!(
        admin.request("tasks/get", json!({"taskId": task_id})).await["status"],
        "working"
    );
    assert_eq!(
        own.request("tools/call", again).await["structuredContent"]["heard"],
        json!({"who": {"action": "accept", "content": {"name": "Canary"}}})
    );
    let noted = stack
        .admin_request("GET", "/v1/audit?action=call.answer", json!({}))
        .await["items"]
        .take();
    assert_eq!(
        json!([noted[0]["invocation_id"], noted[0]["outcome"], noted[1]]),
        json!([task_id, "done", null])
    );
    assert_eq!(
        serde_json::from_str::<Value>(noted[0]["details"].as_str().unwrap()).unwrap(),
        json!({"question": "who", "method": "elicitation/create", "action": "accept", "bytes": 47})
    );
    assert!(
        !stack
            .admin_request("GET", "/v1/audit", json!({}))
            .await
            .to_string()
            .contains("Canary")
    );
}
