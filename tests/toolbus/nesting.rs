//! Limits and permissions nest from operator to agent, tool and request. Each level can only narrow
//! the one around it.

use serde_json::{Value, json};
use toolbus_client::Code;

use crate::support::{Stack, code, merge, result};

#[tokio::test]
async fn asking_for_more_than_an_outer_level_allows_names_both_values() {
    let stack = Stack::builder()
        .set("TOOLBUS_MAX_MEMORY_MB", 512)
        .set("TOOLBUS_ALLOW_HOSTS", "*.example")
        .start()
        .await;
    let none = || json!({});
    let memory = |mb| json!({"limits": {"memory_mb": mb}});
    let host = |host| json!({"permissions": {"network": [{"host": host}]}});
    let folder = |mode| {
        json!({
            "permissions": {"filesystem": [{"path": stack.effects.path(), "mode": mode}]},
        })
    };
    for (key, tool, request, expected, expected_text) in [
        (
            none(),
            memory(600),
            none(),
            Code::RESOURCE_LIMIT,
            "600, and the worker allows 512",
        ),
        (
            memory(100),
            memory(200),
            none(),
            Code::RESOURCE_LIMIT,
            "200, and the caller's key allows 100",
        ),
        (
            none(),
            memory(200),
            json!({"resource_limits": {"memory_mb": 300}}),
            Code::RESOURCE_LIMIT,
            "300, and the tool allows 200",
        ),
        (
            none(),
            host("a.test"),
            none(),
            Code::NETWORK_DENIED,
            "a.test, and the worker allows only *.example",
        ),
        (
            host("a.example"),
            host("b.example"),
            none(),
            Code::NETWORK_DENIED,
            "b.example, and the caller's key allows only a.example",
        ),
        (
            folder("ro"),
            folder("rw"),
            none(),
            Code::FILESYSTEM_DENIED,
            "(rw), and the caller's key allows only",
        ),
        (
            none(),
            folder("ro"),
            folder("rw"),
            Code::FILESYSTEM_DENIED,
            "(rw), and the tool allows only",
        ),
        (
            none(),
            folder("rw"),
            folder("ro"),
            Code::TOOL_FAILED,
            "Read-only file system",
        ),
    ] {
        stack
            .add_shell_tool("t", r#"echo >> "$DIR/log""#, tool)
            .await;
        let request = merge(
            json!({"tool_id": "t", "parameters": {}, "capability_token": stack.new_key(key).await}),
            request,
        );
        let response = stack.amqp.request("tool.execute.request", request).await;
        assert!(
            code(&response) == expected
                && response
                    .error
                    .as_ref()
                    .unwrap()
                    .message
                    .contains(expected_text),
            "{expected_text}: {response:?}"
        );
    }
    assert_eq!(stack.effects().len(), 0);
}

#[tokio::test]
async fn each_limit_ends_the_call_with_its_own_reason() {
    let stack = Stack::builder()
        .set("TOOLBUS_MAX_MEMORY_MB", 64)
        .start()
        .await;
    for (script, limits, limit) in [
        ("head -c 400M /dev/zero | tail", json!({}), "memory_mb"),
        (
            "for i in $(seq 100); do sleep 60 & done; wait",
            json!({"processes": 8}),
            "processes",
        ),
        (
            "head -c 9M /dev/zero > $TMPDIR/a",
            json!({"scratch_mb": 1}),
            "scratch_mb",
        ),
    ] {
        stack
            .add_shell_tool("t", script, json!({"limits": limits}))
            .await;
        let response = stack.call("t", json!({})).await;
        assert_eq!(code(&response), Code::RESOURCE_LIMIT);
        assert_eq!(response.error.unwrap().details["limit"], json!(limit));
    }
    stack
        .add_shell_tool(
            "t",
            "head -c 20M /dev/zero | tail | sha256sum > /dev/null",
            json!({}),
        )
        .await;
    let response = stack.call("t", json!({})).await;
    let used = &response.execution_metadata;
    assert!(
        result(&response) == Value::Null && used.cpu_ms > 0 && used.memory_peak_mb >= 20,
        "{used:?}"
    );
}
