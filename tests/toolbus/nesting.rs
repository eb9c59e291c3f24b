//! Operator, agent, tool and request: each can only narrow the one around it.

use serde_json::{Value, json};

use crate::support::{Stack, code_or_status, merge, result};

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
    let folder = |mode| json!({"permissions": {"filesystem": [{"path": stack.effects.path(), "mode": mode}]}});
    for (key, tool, request, expected, said) in [
        (
            none(),
            memory(600),
            none(),
            "E3102",
            "600, and the worker allows 512",
        ),
        (
            memory(100),
            memory(200),
            none(),
            "E3102",
            "200, and the caller's key allows 100",
        ),
        (
            none(),
            memory(200),
            json!({"resource_limits": {"memory_mb": 300}}),
            "E3102",
            "300, and the tool allows 200",
        ),
        (
            none(),
            host("a.test"),
            none(),
            "E3204",
            "a.test, and the worker allows only *.example",
        ),
        (
            host("a.example"),
            host("b.example"),
            none(),
            "E3204",
            "b.example, and the caller's key allows only a.example",
        ),
        (
            folder("ro"),
            folder("rw"),
            none(),
            "E3203",
            "(rw), and the caller's key allows only",
        ),
        (
            none(),
            folder("ro"),
            folder("rw"),
            "E3203",
            "(rw), and the tool allows only",
        ),
        (
            none(),
            folder("rw"),
            folder("ro"),
            "E3108",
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
            code_or_status(&response) == expected
                && response.error.as_ref().unwrap().message.contains(said),
            "{said}: {response:?}"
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
        assert_eq!(
            (
                code_or_status(&response),
                &response.error.unwrap().details["limit"]
            ),
            ("E3102".into(), &json!(limit))
        );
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
