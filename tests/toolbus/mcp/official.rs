//! The official servers, from npm, in the sandbox.

use futures::future::join_all;
use serde_json::json;
use toolbus_client::Code;

use super::stdio::structured_content;
use crate::support::{Stack, code, result};

pub fn official_package(name: &str) -> String {
    format!("@modelcontextprotocol/server-{name}@2026.8.31")
}

#[tokio::test]
async fn everything_filesystem_and_memory_work_over_the_bus_with_three_workers() {
    let stack = Stack::builder()
        .workers(3)
        .set("WORKERS_OWN", "the worker's secret")
        .start()
        .await;
    let dir = stack.effects.path().display().to_string();
    let mount = format!("{dir}:rw");
    stack
        .command_json(&[
            "mcp",
            "add",
            "everything",
            "--",
            "npx",
            "-y",
            &official_package("everything"),
        ])
        .await;
    stack
        .command_json(&[
            "mcp",
            "add",
            "files",
            "--mount",
            &mount,
            "--",
            "npx",
            "-y",
            &official_package("filesystem"),
            &dir,
        ])
        .await;
    let file = "MEMORY_FILE_PATH=/tmp/memory.jsonl";
    stack
        .command_json(&[
            "mcp",
            "add",
            "memory",
            "--stateful",
            "--env",
            file,
            "--",
            "npx",
            &official_package("memory"),
        ])
        .await;

    let sums =
        join_all((0..30).map(|a| stack.call("everything__get-sum", json!({"a": a, "b": "1"}))))
            .await;
    for (a, sum) in sums.iter().enumerate() {
        assert!(
            result(sum)["content"][0]["text"]
                .as_str()
                .unwrap()
                .ends_with(&format!(" {}.", a + 1))
        );
    }
    assert!(
        structured_content(
            &stack
                .call(
                    "everything__get-structured-content",
                    json!({"location": "Chicago"})
                )
                .await
        )["temperature"]
            .is_number()
    );
    let env = result(&stack.call("everything__get-env", json!({})).await)["content"][0]["text"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(env.contains("TOOLBUS_CONTEXT"));
    for (name, value) in stack
        .env
        .iter()
        .filter(|(name, _)| !["TMPDIR", "TOOLBUS_DIR"].contains(&name.as_str()))
    {
        assert!(
            !env.contains(name) && !env.contains(value),
            "{name} is in {env}"
        );
    }

    let path = format!("{dir}/note.txt");
    result(
        &stack
            .call(
                "files__write_file",
                json!({"path": path, "content": "kept"}),
            )
            .await,
    );
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "kept");
    assert_eq!(
        structured_content(
            &stack
                .call("files__read_text_file", json!({"path": path}))
                .await
        )["content"],
        "kept"
    );
    assert_eq!(
        code(
            &stack
                .call("files__read_text_file", json!({"path": "/etc/passwd"}))
                .await
        ),
        Code::TOOL_FAILED
    );

    let call = async |session: &str, tool, parameters| {
        structured_content(
            &stack
                .call_as(
                    &stack.key,
                    tool,
                    json!({"session_id": session, "parameters": parameters}),
                )
                .await,
        )
    };
    for number in 0..6 {
        call(
            "one",
            "memory__create_entities",
            json!({
                "entities": [{"name": number.to_string(), "entityType": "n", "observations": []}],
            }),
        )
        .await;
    }
    for (session, entities) in [("one", 6), ("two", 0)] {
        assert_eq!(
            call(session, "memory__read_graph", json!({})).await["entities"]
                .as_array()
                .unwrap()
                .len(),
            entities
        );
    }
    for worker in &stack.workers {
        assert!(
            worker
                .metric(r#"toolbus_mcp_connections_total{result="started"}"#)
                .await
                > 0.0
        );
    }
}

#[tokio::test]
async fn a_tools_own_module_imports_from_npm_and_an_unknown_package_is_refused() {
    let stack = Stack::start().await;
    let tool = |package: &str| {
        let files = json!({"main.mjs": "import ms from 'ms'; console.log(ms('2s'))"});
        json!({
            "tool_id": "t",
            "description": "x",
            "run": {
                "kind": "process",
                "command": ["node", "main.mjs"],
                "files": files,
                "packages": [package],
            },
        })
    };
    stack.register(tool("npm:ms@2.1.3")).await;
    assert_eq!(result(&stack.call("t", json!({})).await), 2000);
    assert!(
        stack.admin_request("GET", "/v1/tools/t", json!({})).await["locked"]
            .as_array()
            .unwrap()
            .contains(&json!("npm:ms@2.1.3"))
    );
    for package in ["npm:ms@999", "npm:ms@github:a/b"] {
        assert_eq!(
            stack
                .http_request(&stack.key, "POST", "/v1/tools", tool(package))
                .await
                .0,
            422
        );
    }
}
