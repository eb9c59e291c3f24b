//! A reply arrives as the API sent it, or the call fails, or the response says what is missing.

use serde_json::json;
use toolbus_client::Code;

use crate::support::{
    MockUpstream, Stack, code, http_response, json_ok, merge, python_prefix, result,
};

#[tokio::test]
async fn a_reply_is_read_as_its_type_declares_and_a_login_page_is_no_answer() {
    let api = MockUpstream::start(|_| json_ok(json!({}))).await;
    let stack = api.stack_builder().start().await;
    stack
        .add_http_tool("whole", &api.url, json!({}), json!({}))
        .await;
    stack
        .add_http_tool(
            "titles",
            &api.url,
            json!({"result": "body.items[].title"}),
            json!({}),
        )
        .await;
    stack
        .add_http_tool("each", &api.url, json!({"result": "body[].id"}), json!({}))
        .await;
    let call = async |tool_id, content_type: &'static str, body: &'static [u8]| {
        api.answer_with(move |_| http_response(200, &[("content-type", content_type)], body));
        stack.call(tool_id, json!({})).await
    };

    assert_eq!(
        result(
            &call(
                "whole",
                "text/plain; charset=Shift_JIS",
                b"\x93\xfa\x96\x7b"
            )
            .await
        ),
        "日本"
    );
    let titles = call(
        "titles",
        "application/json; charset=windows-1252",
        b"{\"items\": [{\"title\": \"\x805\"}]}",
    )
    .await;
    assert_eq!(result(&titles), json!(["€5"]));
    let undeclared = call("whole", "text/csv", b"caf\xe9").await;
    assert_eq!(
        stack
            .http
            .artifact(result(&undeclared)["$artifact"].as_str().unwrap())
            .await
            .unwrap(),
        &b"caf\xe9"[..]
    );

    assert_eq!(
        result(&call("whole", "application/x-ndjson", b"{\"id\":1}\n").await),
        "{\"id\":1}\n"
    );
    let ids = call(
        "each",
        "application/x-ndjson",
        b"{\"id\":18446744073709551617}\n",
    )
    .await;
    assert_eq!(ids.result.unwrap().as_str(), "[18446744073709551617]");

    let login = call(
        "titles",
        "text/html",
        b"<html><title>Sign in</title></html>",
    )
    .await;
    assert_eq!(code(&login), Code::UPSTREAM_ERROR);
    assert!(login.error.unwrap().message.ends_with("Sign in"));
    assert_eq!(
        code(&call("titles", "application/json", b"{\"error\": \"no\"}").await),
        Code::UPSTREAM_ERROR
    );
    assert_eq!(
        code(&call("whole", "application/json", b"{\"items\": [").await),
        Code::UPSTREAM_ERROR
    );

    assert!(
        call("whole", "application/json", br#"{"a": 1, "a": 2}"#)
            .await
            .execution_metadata
            .result_repaired
    );
    assert!(!titles.execution_metadata.result_repaired);
}

#[tokio::test]
async fn a_request_names_only_a_verified_user_as_its_user() {
    let api = MockUpstream::start(|_| json_ok(json!({}))).await;
    let stack = api.stack_builder().start().await;
    let body = json!({"user": "${context.user_id}", "claimed": "${context.claimed_user_id}"});
    stack
        .add_http_tool("t", &api.url, json!({"body": body}), json!({}))
        .await;

    let plain = stack.new_key(json!({})).await;
    result(&stack.call_as(&plain, "t", json!({"user_id": "u7"})).await);
    assert_eq!(api.take_only_request().json(), json!({"claimed": "u7"}));

    stack
        .add_http_tool(
            "mine",
            &api.url,
            json!({"query": {"owner": "${context.user_id}"}}),
            json!({}),
        )
        .await;
    assert_eq!(
        code(
            &stack
                .call_as(&plain, "mine", json!({"user_id": "u7"}))
                .await
        ),
        Code::NOT_ALLOWED
    );
    assert_eq!(api.request_count(), 0);

    let bound = stack.new_key(json!({"user_id": "u7"})).await;
    result(&stack.call_as(&bound, "mine", json!({})).await);
    assert_eq!(api.take_only_request().query(), json!({"owner": "u7"}));
    result(&stack.call_as(&bound, "t", json!({})).await);
    assert_eq!(
        api.take_only_request().json(),
        json!({"user": "u7", "claimed": "u7"})
    );
}

#[tokio::test]
async fn a_sandboxed_tools_output_is_never_changed_to_make_it_text() {
    let stack = Stack::builder()
        .set("TOOLBUS_RUNTIME_DIRS", python_prefix().await.display())
        .start()
        .await;
    let printing = |script| {
        json!({
            "run": {"kind": "process", "command": ["sh", "-c", script], "output": "text"},
        })
    };
    stack
        .add_shell_tool("text", "", printing(r"printf 'caf\303\251'"))
        .await;
    assert_eq!(result(&stack.call("text", json!({})).await), "café");

    let latin = printing(r#"echo other > "$TOOLBUS_OUT/z.txt"; printf 'caf\351'"#);
    stack.add_shell_tool("bytes", "", latin.clone()).await;
    let response = stack.call("bytes", json!({})).await;
    assert_eq!(response.artifacts.len(), 2);
    assert_eq!(
        stack
            .http
            .artifact(result(&response)["$artifact"].as_str().unwrap())
            .await
            .unwrap(),
        &b"caf\xe9"[..]
    );

    stack
        .add_shell_tool(
            "checked",
            "",
            merge(latin, json!({"result_schema": {"type": "string"}})),
        )
        .await;
    assert_eq!(
        code(&stack.call("checked", json!({})).await),
        Code::TOOL_FAILED
    );

    let files = json!({"main.py": "def run(parameters):\n    return eval(parameters['value'])\n"});
    stack
        .add_shell_tool(
            "gives",
            "",
            json!({"run": {"kind": "python", "handler": "main.py:run", "files": files}}),
        )
        .await;
    for (value, cause) in [
        ("'caf' + chr(0xDCE9)", "half of a surrogate pair"),
        ("[1.5, float('inf')]", "an infinity"),
        ("{1: {'a set'}, '1': 2}", "two keys"),
    ] {
        let error = stack
            .call("gives", json!({"value": value}))
            .await
            .error
            .unwrap();
        assert!(error.message.contains(cause), "{error:?}");
    }
}
