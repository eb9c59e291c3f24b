use crate::testing::any_tree;
use proptest::prelude::*;
use serde_json::{Value, json};
use toolbus_schemas::json::Tree;

use super::*;

fn read(body: &Value) -> Result<ModelReply, CallError> {
    ModelReply::read(&body.clone().into())
}

/// A reply with two calls, which stopped for this reason.
fn with_two_calls(format: Format, reason: &str) -> Value {
    let twice = |call: Value| json!([call, call]);
    match format {
        Format::Openai => {
            let calls = twice(
                json!({"id": "c", "type": "function", "function": {"name": "t", "arguments": ""}}),
            );
            json!({"choices": [{"finish_reason": reason, "message": {"tool_calls": calls}}]})
        }
        Format::OpenaiResponses => {
            let calls = twice(
                json!({"type": "function_call", "call_id": "c", "name": "t", "arguments": "{}"}),
            );
            json!({"status": reason, "output": calls})
        }
        Format::Anthropic => {
            json!({"stop_reason": reason, "content": twice(json!({
                "type": "tool_use",
                "id": "c",
                "name": "t",
                "input": {},
            }))})
        }
        Format::Gemini => {
            let parts = twice(json!({"functionCall": {"name": "t"}}));
            json!({"candidates": [{"finishReason": reason, "content": {"parts": parts}}]})
        }
    }
}

fn which_run(body: &Value) -> Vec<bool> {
    read(body)
        .unwrap()
        .calls
        .iter()
        .map(|call| call.arguments.is_ok())
        .collect()
}

#[test]
fn a_call_that_the_model_did_not_finish_does_not_run() {
    for (format, finished, cut_off, stopped) in [
        (Format::Openai, "tool_calls", "length", "content_filter"),
        (Format::OpenaiResponses, "completed", "incomplete", "failed"),
        (Format::Anthropic, "tool_use", "max_tokens", "refusal"),
        (
            Format::Anthropic,
            "end_turn",
            "model_context_window_exceeded",
            "schema_enforcement_failed",
        ),
        (Format::Gemini, "STOP", "MAX_TOKENS", "SAFETY"),
    ] {
        assert_eq!(
            which_run(&with_two_calls(format, finished)),
            [true, true],
            "{finished}"
        );
        assert_eq!(
            which_run(&with_two_calls(format, cut_off)),
            [true, false],
            "{cut_off}"
        );
        assert_eq!(
            which_run(&with_two_calls(format, stopped)),
            [false, false],
            "{stopped}"
        );
    }

    let mut cut_in_text = with_two_calls(Format::Anthropic, "max_tokens");
    cut_in_text["content"][1] = json!({"type": "text", "text": "And then"});
    assert_eq!(which_run(&cut_in_text), [true]);

    let mut output = with_two_calls(Format::OpenaiResponses, "")["output"].take();
    output[1]["status"] = "incomplete".into();
    assert_eq!(which_run(&output), [true, false]);
    assert_eq!(
        which_run(&json!([{"functionCall": {"name": "t", "willContinue": true}}])),
        [false]
    );
}

#[test]
fn a_call_that_cannot_be_answered_refuses_the_reply() {
    let chat_message = with_two_calls(Format::Openai, "")["choices"][0]["message"].take();
    let anthropic_content = with_two_calls(Format::Anthropic, "")["content"].take();
    for body in [
        json!({
            "role": "assistant",
            "content": [{"toolUse": {"toolUseId": "c", "name": "t", "input": {}}}],
        }),
        json!({
            "role": "assistant",
            "content": [{"type": "tool-call", "toolName": "t", "input": {}}],
        }),
        json!({"content": "", "tool_calls": [{"id": "c", "name": "t", "args": {}}]}),
        json!({
            "tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "t", "input": "x"}}],
        }),
        json!({"tool_calls": [{"id": "c", "function": {"name": "t", "parameters": {"a": 1}}}]}),
        json!({"role": "assistant", "tool_calls": {"id": "c"}}),
        json!({
            "output": [{"type": "custom_tool_call", "call_id": "c", "name": "t", "input": "x"}],
        }),
        json!({"output": [{"type": "computer_call", "call_id": "c"}]}),
        json!({"status": "in_progress", "output": []}),
        json!({"choices": [{"delta": chat_message}]}),
        json!({"choices": [{"message": {"content": "No."}}, {"message": chat_message}]}),
        json!({
            "choices": [{"finish_reason": "tool_calls", "message": {"content": "<tool_call>"}}],
        }),
        json!({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}),
        json!([chat_message]),
        json!([{"role": "assistant", "content": anthropic_content}]),
        json!([{"name": "t", "args": {}}]),
    ] {
        assert_eq!(
            read(&body).err().map(|error| error.code),
            Some(Code::MALFORMED),
            "{body}"
        );
    }
}

#[test]
fn what_the_vendor_ran_itself_is_no_call() {
    let hosted = json!([
        {"type": "web_search_call", "id": "w"},
        {"type": "mcp_call", "id": "m", "name": "t", "arguments": "{}"},
        {"type": "shell_call", "call_id": "s"},
        {"type": "shell_call_output", "call_id": "s"},
    ]);
    for (format, body) in [
        (
            Format::OpenaiResponses,
            json!({"status": "completed", "output": hosted}),
        ),
        (
            Format::Anthropic,
            json!({"content": [{"type": "server_tool_use", "id": "s", "name": "t", "input": {}}]}),
        ),
        (
            Format::Openai,
            json!({
                "choices": [
                    {"message": {"content": "Hi", "tool_calls": [], "function_call": null}},
                ],
            }),
        ),
        (
            Format::Gemini,
            json!({
                "candidates": [{"finish_reason": "STOP", "content": {"parts": [{"text": "Hi"}]}}],
            }),
        ),
    ] {
        let reply = read(&body).unwrap();
        assert_eq!((reply.format, reply.calls.len()), (format, 0), "{body}");
    }
}

#[test]
fn ambiguous_arguments_are_left_for_admission_to_refuse() {
    let input = r#"{"a": 1, "a": "\ud83c"}"#;
    let body = format!(
        r#"{{"content": [{{"type": "tool_use", "id": "c", "name": "t", "input": {input}}}]}}"#
    );
    let reply = ModelReply::read(&body.parse().unwrap()).unwrap();
    assert_eq!(reply.calls[0].arguments.as_ref().unwrap().as_str(), input);
}

proptest! {
    #![proptest_config(crate::testing::seeded_config(200))]

    #[test]
    fn every_shape_gives_the_same_arguments(value in any_tree(), noise in any_tree()) {
        let arguments = Tree::object([("value", value)]).to_json();
        let raw = arguments.as_str();
        let text = json!(arguments.as_str());
        for (format, inner, around) in [
            (
                Format::Openai,
                format!(
                    r#"[{{"id":"c","type":"function","function":{{"name":"t","arguments":{text}}}}}]"#
                ),
                r#"{"choices":[{"message":{"tool_calls":INNER}}]}"#,
            ),
            (
                Format::Openai,
                format!(r#"{{"function_call":{{"name":"t","arguments":{text}}}}}"#),
                r#"{"choices":[{"message":INNER}]}"#,
            ),
            (
                Format::OpenaiResponses,
                format!(
                    r#"[{{"type":"reasoning"}},{{"type":"function_call","call_id":"c","name":"t","arguments":{text}}}]"#
                ),
                r#"{"output":INNER}"#,
            ),
            (
                Format::Anthropic,
                format!(
                    r#"[{{"type":"text"}},{{"type":"tool_use","id":"c","name":"t","input":{raw}}}]"#
                ),
                r#"{"content":INNER}"#,
            ),
            (
                Format::Gemini,
                format!(r#"[{{"text":"a"}},{{"functionCall":{{"name":"t","args":{raw}}}}}]"#),
                r#"{"candidates":[{"content":{"parts":INNER}}]}"#,
            ),
            (
                Format::Gemini,
                format!(
                    r#"{{"parts":[{{"text":null,"function_call":{{"id":null,"name":"t","args":{raw}}}}}]}}"#
                ),
                r#"{"content":INNER}"#,
            ),
        ] {
            for body in [around.replace("INNER", &inner), inner] {
                let reply = ModelReply::read(&body.parse().unwrap()).unwrap();
                prop_assert_eq!((reply.format, reply.calls.len()), (format, 1));
                prop_assert_eq!(reply.calls[0].arguments.as_ref(), Ok(&arguments));
            }
        }
        prop_assert!(
            ModelReply::read(&noise.to_json()).map_or(true, |reply| reply.calls.is_empty())
        );
    }
}
