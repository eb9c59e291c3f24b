//! Documents and mirrored checkpoints, with the official servers.

use std::fs;

use futures::future::join_all;
use serde_json::{Value, json};
use toolbus_client::{Code, Request};

use crate::mcp::official::official_package;
use crate::support::{add_python_tool, code, eventually, python_stack_builder, result};

/// A Python tool that reads documents. With the parameter `flaky`, its first attempt fails once the
/// gate opens.
const DOCUMENT_READER: &str = r#"
import os, time
def run(parameters, context):
    found = context.documents + (context.read(query=parameters["query"]) if "query" in parameters else [])
    context.save(1)
    if parameters.get("flaky") and context.attempt == 1:
        open(os.environ["DIR"] + "/log", "w").write("read\n")
        while not os.path.exists(os.environ["DIR"] + "/gate"):
            time.sleep(0.05)
        raise RuntimeError("once")
    return [each["text"] for each in found]
"#;

#[tokio::test]
async fn documents_come_from_the_filesystem_server_and_stay_as_they_were_read() {
    let stack = python_stack_builder()
        .await
        .set("TOOLBUS_CONCURRENCY", 2)
        .start()
        .await;
    let dir = stack.effects.path().display().to_string();
    let write = |name: &str, text: &str| fs::write(format!("{dir}/{name}"), text).unwrap();
    write("a.md", "first");
    write("b.txt", "found");
    stack
        .command_json(&[
            "mcp",
            "add",
            "files",
            "--mount",
            &dir,
            "--",
            "npx",
            "-y",
            &official_package("filesystem"),
            &dir,
        ])
        .await;
    let text = "${result.structuredContent.content}";
    let get = json!({
        "tool_id": "files__read_text_file",
        "parameters": {"path": "${ref}"},
        "result": text,
    });
    let refs = "${lines(result.structuredContent.content)[?starts_with(@, '/')]}";
    let search = json!({
        "tool_id": "files__search_files",
        "parameters": {"path": dir, "pattern": "${query}"},
        "result": refs,
    });
    stack
        .admin_request(
            "PUT",
            "/v1/tenant",
            json!({"documents": {"get": get, "search": search}}),
        )
        .await;
    add_python_tool(
        &stack,
        "reader",
        DOCUMENT_READER,
        json!({
            "side_effects": "read",
            "cache": {"ttl_seconds": 600, "scope": "tenant"},
            "retry": {"max_retries": 1},
        }),
    )
    .await;
    let a = format!("{dir}/a.md");
    let read = async |key: &str, context: Value| {
        stack
            .call_as(key, "reader", json!({"document_context": context}))
            .await
    };

    let request = json!({
        "tool_id": "reader",
        "parameters": {"flaky": true, "query": "*.txt"},
        "document_context": {"document_refs": [a]},
    });
    let id = stack
        .submit(Request::read(request.to_string().as_bytes()).unwrap())
        .await;
    stack.wait_for_effects(1).await;
    write("a.md", "second");
    write("b.txt", "changed");
    stack.open_gate();
    let response = stack.wait_for_outcome(&id).await;
    assert_eq!(result(&response), json!(["first", "found"]));
    assert_eq!(response.attempts, 2);
    assert_eq!(
        Vec::from_iter(
            response
                .sources
                .iter()
                .map(|source| source.url.clone().unwrap())
        ),
        [a.clone(), format!("{dir}/b.txt")]
    );
    assert_eq!(
        result(
            &stack
                .call_as(&stack.key, "reader", json!({"resume_from": id}))
                .await
        ),
        json!(["first"])
    );

    // There are more readers than the worker has slots.
    for fresh in join_all((0..6).map(|_| read(&stack.key, json!({"document_refs": [a]})))).await {
        assert_eq!(result(&fresh), json!(["second"]));
    }
    let pinned = json!({"document_refs": [a], "version_pinning": {&a: response.sources[0].sha256}});
    assert_eq!(
        code(&read(&stack.key, pinned).await),
        Code::DOCUMENT_CHANGED
    );
    assert_eq!(
        code(
            &read(
                &stack.key,
                json!({"document_refs": [format!("{dir}/none.md")]})
            )
            .await
        ),
        Code::DOCUMENT_NOT_FOUND
    );
    let narrow = stack
        .new_key(json!({"role": "agent", "tools": ["reader"]}))
        .await;
    assert_eq!(
        code(&read(&narrow, json!({"document_refs": [a]})).await),
        Code::DOCUMENT_DENIED
    );
    let query = json!({"parameters": {"query": "*.txt"}});
    assert_eq!(
        result(&stack.call_as(&stack.key, "reader", query.clone()).await),
        json!(["changed"])
    );
    assert!(
        stack
            .call_as(&narrow, "reader", query)
            .await
            .error
            .unwrap()
            .message
            .contains(&Code::DOCUMENT_DENIED.to_string())
    );
    stack
        .admin_request("POST", "/v1/tools/files__read_text_file/disable", json!({}))
        .await;
    let unavailable = read(&stack.key, json!({"document_refs": [a]})).await;
    assert_eq!(code(&unavailable), Code::DOCUMENTS_UNAVAILABLE);
    assert!(unavailable.error.unwrap().retryable);
    stack
        .put_policy(
            "secret",
            r#"deny contains "no" if endswith(input.parameters.path, ".md")"#,
        )
        .await;
    stack
        .admin_request("POST", "/v1/tools/files__read_text_file/enable", json!({}))
        .await;
    assert_eq!(
        code(
            &stack
                .call_as(&stack.key, "reader", json!({"resume_from": id}))
                .await
        ),
        Code::DOCUMENT_DENIED
    );
}

#[tokio::test]
async fn a_servers_resources_are_documents() {
    let stack = python_stack_builder().await.start().await;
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
        .admin_request(
            "PUT",
            "/v1/tenant",
            json!({"documents": {"server": "everything"}}),
        )
        .await;
    add_python_tool(&stack, "reader", DOCUMENT_READER, json!({})).await;
    let read = async |key: &str, uri| {
        stack
            .call_as(
                key,
                "reader",
                json!({"document_context": {"document_refs": [uri]}}),
            )
            .await
    };
    let uri = "demo://resource/dynamic/text/7";
    let key = stack
        .new_key(json!({"role": "agent", "tools": ["reader", "everything__*"]}))
        .await;
    assert!(
        result(&read(&key, uri).await)[0]
            .as_str()
            .unwrap()
            .starts_with("Resource 7")
    );
    assert_eq!(
        code(&read(&key, "demo://none").await),
        Code::DOCUMENT_NOT_FOUND
    );
    assert_eq!(
        code(
            &read(
                &stack
                    .new_key(json!({"role": "agent", "tools": ["reader"]}))
                    .await,
                uri
            )
            .await
        ),
        Code::DOCUMENT_DENIED
    );

    // The internal calls that fetched the documents have left no row, event or audit entry.
    assert_eq!(stack.count_executions("is_internal").await, 0);
    let names_no_tool = |event: &Value| event["data"]["tool_id"] == "";
    assert!(!stack.events.distinct_events().iter().any(names_no_tool));
    let audit = stack.admin_request("GET", "/v1/audit", json!({})).await;
    let entries = audit["items"].as_array().unwrap();
    assert!(!entries.is_empty());
    assert!(entries.iter().all(|entry| entry["subject"] != ""));
}

#[tokio::test]
async fn checkpoints_are_mirrored_to_the_memory_server_and_restored_from_it() {
    let stack = python_stack_builder().await.start().await;
    let dir = stack.effects.path().display().to_string();
    let mount = format!("{dir}:rw");
    let file = format!("MEMORY_FILE_PATH={dir}/memory.jsonl");
    stack
        .command_json(&[
            "mcp",
            "add",
            "memory",
            "--mount",
            &mount,
            "--env",
            &file,
            "--",
            "npx",
            &official_package("memory"),
        ])
        .await;
    let entity =
        json!({"name": "${key} ${number}", "entityType": "${key}", "observations": ["${state}"]});
    let save = json!({"tool_id": "memory__create_entities", "parameters": {"entities": [entity]}});
    let last = "${result.structuredContent.entities[-1].observations[0]}";
    let restore = json!({
        "tool_id": "memory__search_nodes",
        "parameters": {"query": "${key}"},
        "result": last,
    });
    stack
        .admin_request(
            "PUT",
            "/v1/tenant",
            json!({"state": {"save": save, "restore": restore}}),
        )
        .await;
    let source = concat!(
        "def run(steps, context):\n",
        "    for step in steps:\n",
        "        context.save({'at': step})\n",
        "    return context.checkpoint"
    );
    add_python_tool(
        &stack,
        "t",
        source,
        json!({"parameters_schema": {"properties": {"steps": {}}}}),
    )
    .await;
    result(
        &stack
            .send(Request::new("t", json!({"steps": ["one", "two", "three"]})).with_id("first"))
            .await,
    );
    let mirrored = || fs::read_to_string(format!("{dir}/memory.jsonl")).unwrap_or_default();
    eventually("the last is mirrored", async || {
        mirrored().contains("three")
    })
    .await;
    let listed = stack
        .admin_request("GET", "/v1/executions", json!({}))
        .await;
    for call in listed["items"].as_array().unwrap() {
        assert_ne!(call["tool_id"], "", "an internal call is listed");
    }
    eventually("the mirrors' rows are deleted", async || {
        stack.count_executions("is_internal").await == 0
    })
    .await;

    stack
        .execute_sql(
            "DELETE FROM checkpoints; DELETE FROM executions WHERE invocation_id = 'first'",
        )
        .await;
    let resume = async |key: &str, id| {
        stack
            .call_as(
                key,
                "t",
                json!({"parameters": {"steps": []}, "resume_from": id}),
            )
            .await
    };
    assert_eq!(
        result(&resume(&stack.key, "first").await),
        json!({"at": "three"})
    );
    assert_eq!(
        code(&resume(&stack.key, "other").await),
        Code::CHECKPOINT_NOT_FOUND
    );
    assert_eq!(
        code(&resume(&stack.new_key(json!({"role": "agent"})).await, "first").await),
        Code::CHECKPOINT_NOT_FOUND
    );
    stack
        .admin_request("POST", "/v1/tools/memory__search_nodes/disable", json!({}))
        .await;
    assert_eq!(
        code(&resume(&stack.key, "first").await),
        Code::RESTORE_FAILED
    );
}
