//! The official Python and TypeScript MCP clients, in both revisions, with nothing of ours added.

use std::process::Stdio;

use futures::future::join_all;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};

use super::{PNG, add_chart_tool, text_of};
use crate::support::{Stack, eventually, partner_script, python_with_wheels};

/// Each client's script, and the revision that it speaks.
pub const CLIENTS: [(&str, &str); 4] = [
    ("stock_client.py", "legacy"),
    ("stock_client.py", "auto"),
    ("stock_client.mjs", "legacy"),
    ("stock_client.mjs", "auto"),
];

/// A client in a process of its own, which is killed when this is dropped.
pub struct StockClient {
    process: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl StockClient {
    pub async fn start(stack: &Stack, key: &str, (script, revision): (&str, &str)) -> Self {
        let mut command = if script.ends_with(".py") {
            let mut python = python_with_wheels(&["mcp==2.4.1"]).await;
            python.arg(format!("tests/partners/{script}"));
            python
        } else {
            partner_script(script).await
        };
        command.arg(revision).envs(stack.client_variables(key));
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(process.stdout.take().unwrap()).lines();
        Self { process, lines }
    }

    async fn send(&mut self, order: Value) {
        let stdin = self.process.stdin.as_mut().unwrap();
        stdin
            .write_all(format!("{order}\n").as_bytes())
            .await
            .unwrap();
    }

    async fn perform(&mut self, order: Value) -> Value {
        self.send(order).await;
        let line = self.lines.next_line().await.unwrap();
        serde_json::from_str(&line.expect("the client has failed")).unwrap()
    }

    pub async fn call(&mut self, name: &str, arguments: Value) -> Value {
        self.perform(json!({"name": name, "arguments": arguments}))
            .await
    }

    /// Follows the last link of a result, and returns the resource.
    pub async fn follow_link(&mut self, result: &Value) -> Value {
        let mut blocks = result["content"].as_array().unwrap().iter();
        let link = blocks
            .rfind(|block| block["type"] == "resource_link")
            .unwrap();
        self.perform(json!({"read": link["uri"]})).await["contents"][0].take()
    }

    /// Asks for a call's outcome for as long as it waits, as a model is told to.
    async fn get_result(&mut self, id: &Value) -> Value {
        loop {
            let answer = self.call("get_result", json!({"invocation_id": id})).await;
            if answer["_meta"]["toolbus/status"].is_null() {
                return answer;
            }
        }
    }
}

async fn add_refund_tool(stack: &Stack) {
    let schema = json!({"type": "object", "required": ["by"]});
    let more = json!({"requires_approval": true, "result_schema": schema});
    stack.add_logging_tool("refund", more).await;
}

#[tokio::test]
async fn a_uri_reaches_a_tool_as_a_file_and_its_chart_reaches_the_client_as_an_image() {
    let stack = Stack::start().await;
    add_chart_tool(&stack).await;
    let sheet = stack
        .http
        .upload(None, "text/csv", b"a\n1\n2\n".into())
        .await
        .unwrap();
    let arguments = json!({"sheet": format!("toolbus://artifacts/{}", sheet.id)});
    for kind in CLIENTS {
        let mut client = StockClient::start(&stack, &stack.key, kind).await;
        let chart = client.call("chart", arguments.clone()).await;
        assert_eq!(text_of(&chart), "3");
        let image = json!({"type": "image", "data": PNG, "mimeType": "image/png"});
        assert_eq!(chart["content"][2], image);
        assert_eq!(client.follow_link(&chart).await["blob"], PNG);
    }
    let flagged = stack.call("chart", arguments).await;
    assert_eq!(flagged.execution_metadata.repaired, ["/sheet"]);
}

#[tokio::test]
async fn a_client_that_sends_its_id_again_after_a_crash_gets_the_first_outcome() {
    let stack = Stack::start().await;
    stack.add_gated_tool("refund", json!({})).await;
    let order = |kind: (&str, &str)| {
        let meta = json!({"toolbus/invocation_id": format!("{kind:?}")});
        json!({"name": "refund", "arguments": {"by": kind}, "_meta": meta})
    };
    for (count, kind) in (1..).zip(CLIENTS) {
        let mut crashing = StockClient::start(&stack, &stack.key, kind).await;
        crashing.send(order(kind)).await;
        stack.wait_for_effects(count).await;
        crashing.process.kill().await.unwrap();
    }
    stack.open_gate();
    for kind in CLIENTS {
        let mut resumed = StockClient::start(&stack, &stack.key, kind).await;
        let refund = resumed.perform(order(kind)).await;
        assert_eq!(refund["structuredContent"], json!({"by": kind}));
    }
    assert_eq!(stack.effects().len(), CLIENTS.len());
}

#[tokio::test]
async fn a_slow_approval_gives_an_id_to_come_back_with_even_after_the_token_has_expired() {
    let stack = Stack::start().await;
    add_refund_tool(&stack).await;
    // The clients are installed first, so that the tokens' short lives are not spent on that.
    join_all(CLIENTS.map(|kind| StockClient::start(&stack, &stack.key, kind))).await;
    let mint = async |seconds: u32| {
        let claims =
            json!({"agent_did": "clerk", "tools": ["refund"], "expires_in_seconds": seconds});
        let minted = stack.admin_request("POST", "/v1/tokens", claims).await;
        minted["token"].as_str().unwrap().to_owned()
    };
    let come_back_later = async |kind: (&str, &str)| {
        let token = mint(30).await;
        let mut client = StockClient::start(&stack, &token, kind).await;
        let listed = client.perform(json!({"list": true})).await;
        assert_eq!(listed["tools"][1]["name"], "get_result");
        let waiting = client.call("refund", json!({"by": kind})).await;
        let id = &waiting["_meta"]["toolbus/invocation_id"];
        let advice = format!(r#"call the tool get_result with {{"invocation_id":{id}}}"#);
        assert!(text_of(&waiting).contains(&advice), "{waiting}");
        drop(client);
        let has_expired = async || stack.http_request(&token, "GET", "/v1/me", "").await.0 == 401;
        eventually("the token expires", has_expired).await;

        stack.approve(id.as_str().unwrap()).await;
        let mut renewed = StockClient::start(&stack, &mint(900).await, kind).await;
        let refund = renewed.get_result(id).await;
        assert_eq!(refund["structuredContent"], json!({"by": kind}));
    };
    join_all(CLIENTS.map(come_back_later)).await;
    assert_eq!(stack.effects().len(), CLIENTS.len());
}

#[tokio::test]
async fn a_call_that_waits_for_approval_outlives_its_client() {
    let stack = Stack::start().await;
    add_refund_tool(&stack).await;
    let waiting = async || stack.admin_request("GET", "/v1/approvals", json!({})).await;
    for kind in CLIENTS {
        let mut leaving = StockClient::start(&stack, &stack.key, kind).await;
        leaving
            .send(json!({"name": "refund", "arguments": {"by": kind}}))
            .await;
        eventually("the call waits", async || {
            waiting().await["items"] != json!([])
        })
        .await;
        let id = waiting().await["items"][0]["invocation_id"].clone();
        leaving.process.kill().await.unwrap();

        let mut client = StockClient::start(&stack, &stack.key, kind).await;
        client.perform(json!({"list": true})).await;
        stack.approve(id.as_str().unwrap()).await;
        let refund = client.get_result(&id).await;
        assert_eq!(refund["structuredContent"], json!({"by": kind}));
    }
}

#[tokio::test]
async fn a_large_or_masked_result_arrives_or_is_linked_and_never_breaks_its_schema() {
    let stack = Stack::start().await;
    let script = r#"printf '{"text":"'; head -c "$(tr -dc 0-9)" /dev/zero | tr '\0' x; echo '"}'"#;
    let schema = json!({"type": "object", "required": ["text"]});
    stack
        .add_shell_tool("long", script, json!({"result_schema": schema}))
        .await;
    let schema = json!({"type": "object", "properties": {"to": {"pattern": "@"}}});
    let more = json!({"result_schema": schema, "mask_results": true});
    stack.add_logging_tool("masked", more).await;
    for kind in CLIENTS {
        let mut client = StockClient::start(&stack, &stack.key, kind).await;
        let masked = client
            .call("masked", json!({"to": "zoe@example.com"}))
            .await;
        assert_eq!(masked["structuredContent"], json!({"to": "[email]"}));
        // A client that asks for progress gets a stream of events.
        for (bytes, progress, is_structured, is_text_whole) in [
            (600_000, false, true, true),
            (600_000, true, true, false),
            (2_000_000, false, true, true),
            (2_000_000, true, false, false),
            (5_000_000, false, false, false),
        ] {
            let whole = json!({"text": "x".repeat(bytes)});
            let order = json!({"name": "long", "arguments": {"n": bytes}, "progress": progress});
            let shown = client.perform(order).await;
            let case = format!("{kind:?} {bytes} {progress}");
            assert_eq!(shown["structuredContent"] == whole, is_structured, "{case}");
            assert_eq!(shown["isError"] != true, is_structured, "{case}");
            assert_eq!(
                text_of(&shown).contains("the call succeeded"),
                !is_structured
            );
            assert!(text_of(&shown).contains("xxxx"), "{case}");
            let text = match is_text_whole {
                true => text_of(&shown).into(),
                false => client.follow_link(&shown).await["text"].take(),
            };
            let expected = whole.to_string();
            assert!(text == expected, "{case}");
        }
    }
}
