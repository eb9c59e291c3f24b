//! `toolbus tool add --watch`, and its drafts.

use std::fs;
use std::process::Stdio;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;
use toolbus_client::Request;

use super::{add, count, write_files};
use crate::support::{Stack, TEST_TIMEOUT, eventually, result};

#[tokio::test]
async fn each_save_is_a_draft_that_the_next_one_replaces() {
    let stack = Stack::start().await;
    let folder = write_files(&stack, "p", &[("requirements.txt", "")]);
    // The file appears whole, as when an editor saves it, so that each save is one change.
    let save = |functions: &str| {
        let source = format!("from toolbus import tool\n{functions}\n");
        fs::write(folder.join(".main.py"), source).unwrap();
        fs::rename(folder.join(".main.py"), folder.join("main.py")).unwrap();
    };
    save("@tool\ndef f(): return 0");
    add(&stack, "p").await;
    let mut watcher = stack.new_command(&["tool", "add", "--watch", "p"]);
    let mut watcher = watcher
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(watcher.stderr.take().unwrap()).lines();
    let mut printed_until_idle = async || {
        let mut printed = String::new();
        while !printed.ends_with("watching for changes") {
            printed += &timeout(TEST_TIMEOUT, lines.next_line())
                .await
                .unwrap()
                .unwrap()
                .unwrap();
        }
        printed
    };
    printed_until_idle().await;
    assert_eq!(count(&stack, "tools WHERE is_draft").await, 0);

    save("@tool\ndef f(n: int): return n + 1\n@tool(pool='later')\ndef g(): return 'first'");
    printed_until_idle().await;
    assert_eq!(result(&stack.call("f", json!({"n": 1})).await), 2);
    let waiting = stack.submit(Request::new("g", json!({}))).await;

    save("@tool\ndef f(n: int) return n");
    assert!(
        printed_until_idle()
            .await
            .contains("p/main.py:3: SyntaxError")
    );
    assert_eq!(result(&stack.call("f", json!({"n": 1})).await), 2);

    save(
        "@tool\ndef f(n: int): return n + 2\n@tool\ndef g(): return 'second'\n@tool\ndef h(): pass",
    );
    printed_until_idle().await;
    save("@tool\ndef f(text: str): return text\n@tool\ndef g(): return 'third'");
    printed_until_idle().await;
    assert_eq!(result(&stack.call("f", json!({"text": "a"})).await), "a");
    let listed = stack.http.tools().await.unwrap();
    assert!(listed.iter().all(|tool| tool.tool_id != "h"));
    watcher.kill().await.unwrap();

    add(&stack, "p").await;
    assert_eq!(
        stack
            .call("f", json!({"text": "a"}))
            .await
            .tool_version
            .as_deref(),
        Some("1.0.1")
    );
    // A coordinator sweeps when it starts. Only the draft for which a call still waits is kept.
    stack
        .execute_sql("UPDATE tools SET replaced_at = replaced_at - interval '1 h'")
        .await;
    let _sweeper = stack.add_node("coordinator", &[]).await;
    eventually("the drafts are deleted", async || {
        count(&stack, "tools WHERE is_draft").await == 1
    })
    .await;
    assert_eq!(count(&stack, "tools WHERE owner = 'acme'").await, 4);
    assert_eq!(count(&stack, "tool_files WHERE owner = 'acme'").await, 3);
    let _worker = stack
        .add_node("worker", &[("TOOLBUS_POOLS", "later")])
        .await;
    assert_eq!(result(&stack.wait_for_outcome(&waiting).await), "first");
}
