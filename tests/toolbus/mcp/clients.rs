//! The official clients, and the bridge that gives them `/mcp` over stdio.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use crate::support::{
    BINARY, Stack, eventually, node_command, npm_packages_dir, python_with_wheels,
};

#[tokio::test]
async fn the_python_and_typescript_clients_work_in_both_revisions_over_http_and_stdio() {
    let stack = Stack::start().await;
    stack.add_shell_tool("failing", "exit 1", json!({})).await;
    let mut typescript = node_command("node").await;
    let mut python = python_with_wheels(&["mcp==2.4.1"]).await;
    for client in [
        typescript.arg(npm_packages_dir().await.join("client.mjs")),
        python.arg("tests/partners/client.py"),
    ] {
        let output = client
            .arg(BINARY)
            .env("TOOLBUS_URL", &stack.coordinator.url)
            .env("TOOLBUS_KEY", &stack.key)
            .output()
            .await
            .unwrap();
        let lines: Vec<Value> = serde_json::Deserializer::from_slice(&output.stdout)
            .into_iter()
            .flatten()
            .collect();
        let expected = ["2025-11-25", "2025-11-25", "2026-07-28", "2026-07-28"].map(|version| {
            json!([
                version,
                ["batch", "echo", "failing", "search_tools", "workflow"],
                {"a": 1},
                true,
            ])
        });
        assert_eq!(
            lines,
            expected,
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
}

#[tokio::test]
async fn the_bridge_survives_a_coordinators_death_and_forwards_cancels() {
    let stack = Stack::start().await;
    stack.add_gated_tool("slow", json!({})).await;
    let mut command = Command::new(BINARY);
    command
        .args(["mcp", "serve"])
        .env("TOOLBUS_URL", &stack.coordinator.url)
        .env("TOOLBUS_KEY", &stack.key);
    let mut bridge = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut stdin = bridge.stdin.take().unwrap();
    let mut lines = BufReader::new(bridge.stdout.take().unwrap()).lines();
    let mut next =
        async || serde_json::from_str::<Value>(&lines.next_line().await.unwrap().unwrap()).unwrap();
    let call = |id| {
        json!({
            "jsonrpc": "2.0",
            "id": id,
            "method": "tools/call",
            "params": {"name": "slow", "arguments": {"n": id}},
        })
    };
    stdin
        .write_all(format!("not JSON\n{}\n{}\n", call(1), call(2)).as_bytes())
        .await
        .unwrap();
    assert_eq!(next().await["error"]["code"], -32700);
    stack.wait_for_effects(2).await;
    let cancel =
        json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}});
    stdin
        .write_all(format!("{cancel}\n").as_bytes())
        .await
        .unwrap();
    eventually("the cancel", async || {
        stack.count_executions("status = 'cancelled'").await == 1
    })
    .await;

    let _successor = stack.kill_and_replace_coordinator().await;
    stack.open_gate();
    assert_eq!(
        next().await["result"]["structuredContent"].clone(),
        json!({"n": 2})
    );
    assert_eq!(stack.effects().len(), 2);
    drop(stdin);
    assert!(bridge.wait().await.unwrap().success());
}
