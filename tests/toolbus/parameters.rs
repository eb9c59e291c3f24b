//! What parameters and results may hold, and how they are repaired and validated.

use futures::future::join_all;
use serde_json::json;
use toolbus_client::{Code, Json, Request, Status};

use crate::support::{Stack, code_or_status, result};

fn raw_request(tool_id: &str, parameters: &str) -> Request {
    Request::new(tool_id, parameters.parse::<Json>().unwrap())
}

#[tokio::test]
async fn numbers_keep_their_digits_through_tool_cache_and_history() {
    let stack = Stack::start().await;
    stack
        .add_logging_tool("copy", json!({"side_effects": "pure", "cache": {}}))
        .await;
    let with = |last_digit| {
        format!(
            "{{\"a\":9007199254740995,\"b\":1844674407370955161{last_digit},\"c\":0.1000,\
             \"d\":1e999,\"rows\":[]}}"
        )
    };
    for (digit, is_cached) in [(7, false), (8, false), (7, true)] {
        for tool_id in ["echo", "copy"] {
            let response = stack.send(raw_request(tool_id, &with(digit))).await;
            assert_eq!(response.result.as_ref().unwrap().as_str(), with(digit));
            assert_eq!(response.cached, is_cached && tool_id == "copy");
            assert_eq!(
                stack
                    .wait_for_outcome(response.invocation_id.as_ref().unwrap())
                    .await,
                response
            );
        }
    }
    assert_eq!(stack.effects(), [with(7), with(8)]);
    let printed = stack.command(&["invoke", "echo", &with(7)]).await.stdout;
    assert!(
        String::from_utf8(printed)
            .unwrap()
            .contains("18446744073709551617")
    );
}

#[tokio::test]
async fn nul_survives_in_keys_values_and_errors_and_harms_no_neighbour() {
    let stack = Stack::start().await;
    stack
        .add_logging_tool("copy", json!({"description": "Holds a \u{0}."}))
        .await;
    stack
        .add_shell_tool("noisy", r"printf 'bad\000byte \351' >&2; exit 1", json!({}))
        .await;
    let payloads = [
        json!({"a\u{0}": "b\u{0}"}),
        json!({"text": "\\u0000"}),
        json!({"plain": 1}),
    ];
    for tool_id in ["echo", "copy"] {
        let with_metadata = |payload: &serde_json::Value| Request {
            metadata: Some(payload.clone().into()),
            ..Request::new(tool_id, payload.clone())
        };
        let responses = join_all(
            payloads
                .iter()
                .map(|payload| stack.send(with_metadata(payload))),
        )
        .await;
        for (response, payload) in responses.iter().zip(&payloads) {
            assert_eq!(&result(response), payload);
            assert_eq!(response.metadata, Some(payload.clone().into()));
        }
    }
    let failed = stack
        .send(Request::new("noisy", json!({})).with_id("noisy"))
        .await;
    assert!(
        failed
            .error
            .unwrap()
            .message
            .ends_with("bad\0byte \u{fffd}")
    );
    stack
        .events
        .assert_event_kinds("noisy", &["started", "failed"])
        .await;
}

#[tokio::test]
async fn what_a_model_typed_is_repaired_before_the_cache_sees_it() {
    let stack = Stack::start().await;
    let schema = json!({
        "type": "object",
        "properties": {
            "n": {"type": "integer"},
            "filter": {"type": "object"},
            "zip": {"type": "string"},
            "limit": {"type": "integer"},
        },
    });
    stack
        .add_logging_tool(
            "find",
            json!({"parameters_schema": schema, "side_effects": "pure", "cache": {}}),
        )
        .await;
    stack
        .add_logging_tool(
            "strict",
            json!({"parameters_schema": schema, "coerce": false}),
        )
        .await;
    let typed = json!({"n": "7", "filter": "{\"x\":1}", "zip": "00123", "limit": null});
    let meant = json!({"n": 7, "filter": {"x": 1}, "zip": "00123"});

    let repaired = stack.call("find", typed.clone()).await;
    assert_eq!(result(&repaired), meant);
    assert_eq!(
        repaired.execution_metadata.repaired,
        ["/n", "/filter", "/limit"]
    );
    assert!(stack.call("find", meant).await.cached);
    let error = stack.call("strict", typed).await.error.unwrap();
    assert_eq!(error.code, Code::SCHEMA_VIOLATION);
    assert_eq!(error.details["side"], json!("parameters"));
    assert!(
        error
            .message
            .contains(r#"parameters/n: the value is not of type "integer""#),
        "{error}"
    );

    for empty in [
        json!({}),
        json!({"parameters": null}),
        json!({"parameters": {}}),
    ] {
        let body = crate::support::merge(
            json!({"tool_id": "strict", "capability_token": stack.key}),
            empty,
        );
        assert_eq!(
            result(&stack.amqp.request("tool.execute.request", body).await),
            json!({})
        );
    }
}

#[tokio::test]
async fn validate_chooses_the_sides_that_are_checked() {
    let stack = Stack::start().await;
    let schemas =
        json!({"parameters_schema": {"required": ["in"]}, "result_schema": {"required": ["out"]}});
    for (validate, without_in, without_out) in [
        ("both", "parameters", "result"),
        ("in", "parameters", ""),
        ("out", "", "result"),
        ("none", "", ""),
    ] {
        stack
            .add_logging_tool(
                validate,
                crate::support::merge(schemas.clone(), json!({"validate": validate})),
            )
            .await;
        for (parameters, side) in [
            (json!({"out": 1}), without_in),
            (json!({"in": 1}), without_out),
        ] {
            let error = stack.call(validate, parameters).await.error;
            assert_eq!(
                error.map_or(json!(""), |error| error.details["side"].clone()),
                side,
                "{validate}"
            );
        }
    }
}

#[tokio::test]
async fn local_and_recursive_references_validate_and_are_served_whole() {
    let stack = Stack::start().await;
    let schema = json!({
        "$defs": {
            "tree": {
                "type": "object",
                "properties": {
                    "size": {"type": "integer"},
                    "kids": {"items": {"$ref": "#/$defs/tree"}},
                },
            },
        },
        "properties": {
            "root": {"$ref": "#/$defs/tree"},
            "from": {"type": "string"},
            "to": {"$ref": "#/properties/from"},
        },
    });
    stack
        .add_logging_tool("walk", json!({"parameters_schema": schema}))
        .await;
    assert_eq!(
        stack
            .http_request(&stack.key, "GET", "/v1/tools/walk", "")
            .await
            .1["parameters_schema"]
            .to_string(),
        schema.to_string()
    );
    let deep = |size| json!({"root": {"kids": [{"kids": [{"size": size}]}]}, "to": "b"});
    assert_eq!(
        result(&stack.call("walk", deep(json!("2"))).await),
        deep(json!(2))
    );
    for (parameters, pointer) in [
        (deep(json!("big")), "/root/kids/0/kids/0/size"),
        (json!({"to": 1}), "/to"),
    ] {
        assert_eq!(
            stack.call("walk", parameters).await.error.unwrap().details["errors"][0]["pointer"],
            pointer
        );
    }
}

#[tokio::test]
async fn what_is_too_large_is_refused_once_and_others_go_on() {
    let stack = Stack::start().await;
    let retried = json!({"side_effects": "pure", "retry": {}});
    stack
        .add_shell_tool(
            "huge",
            "head -c 53000000 /dev/zero | tr '\\0' 7",
            retried.clone(),
        )
        .await;
    let mut swelling = stack.shell_manifest(
        "swelling",
        "head -c 9000000 /dev/zero | tr '\\0' '\\1'",
        retried,
    );
    swelling["run"]["output"] = json!("text");
    stack.register(swelling).await;
    let nested = |depth: usize| format!("{}1{}", r#"{"a":"#.repeat(depth), "}".repeat(depth));
    for (request, expected, attempts) in [
        (raw_request("huge", "{}"), Err(Code::TOO_LARGE), 1),
        (raw_request("swelling", "{}"), Err(Code::TOO_LARGE), 1),
        (
            Request::new("echo", json!({"a": "x".repeat(9 << 20)})),
            Err(Code::TOO_LARGE),
            0,
        ),
        (
            Request::new("echo", json!({"a": "x".repeat(5 << 20)})),
            Ok(Status::Success),
            1,
        ),
        (
            Request::new("echo", json!({"a": "x".repeat(3 << 20)})),
            Ok(Status::Success),
            1,
        ),
        (raw_request("echo", &nested(101)), Err(Code::TOO_LARGE), 0),
        (
            raw_request("echo", &nested(100_000)),
            Err(Code::TOO_LARGE),
            0,
        ),
        (raw_request("echo", &nested(100)), Ok(Status::Success), 1),
        (
            raw_request("echo", r#"{"a":1,"a":2}"#),
            Err(Code::MALFORMED),
            0,
        ),
    ] {
        let response = stack.send(request).await;
        assert_eq!(code_or_status(&response), expected);
        assert_eq!(response.attempts, attempts);
        assert!(!response.error.is_some_and(|error| error.retryable));
    }
}
