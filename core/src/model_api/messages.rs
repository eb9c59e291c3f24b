//! The results of a reply's calls, as the messages that each API expects next.

use serde_json::{Value, json};
use toolbus_schemas::json::Tree;
use toolbus_schemas::model_api::Format;

use super::ToolCall;
use crate::mcp::ModelContent;

const ANTHROPIC_IMAGES: [&str; 4] = ["image/jpeg", "image/png", "image/gif", "image/webp"];

/// Builds the messages to send to the model next. `results` must be in the order of the calls.
pub fn messages<'a>(
    format: Format,
    results: impl Iterator<Item = (&'a ToolCall, ModelContent)>,
) -> Vec<Value> {
    let answers: Vec<_> = results
        .map(|(call, result)| tool_result(format, call, &result))
        .collect();
    match format {
        Format::Anthropic if !answers.is_empty() => {
            vec![json!({"role": "user", "content": answers})]
        }
        Format::Gemini if !answers.is_empty() => vec![json!({"role": "user", "parts": answers})],
        Format::Openai | Format::OpenaiResponses | Format::Anthropic | Format::Gemini => answers,
    }
}

fn tool_result(
    format: Format,
    ToolCall { id, name, .. }: &ToolCall,
    result: &ModelContent,
) -> Value {
    match format {
        // Only the legacy `function_call`, which preceded `tool_calls`, has no id.
        Format::Openai if id.is_none() => {
            json!({"role": "function", "name": name, "content": result.text()})
        }
        Format::Openai => json!({"role": "tool", "tool_call_id": id, "content": result.text()}),
        Format::OpenaiResponses => {
            json!({"type": "function_call_output", "call_id": id, "output": result.text()})
        }
        Format::Anthropic => {
            let content: Vec<_> = result.content.iter().filter_map(anthropic_block).collect();
            json!({
                "type": "tool_result",
                "tool_use_id": id,
                "content": content,
                "is_error": result.is_error,
            })
        }
        Format::Gemini => {
            // The result is sent as text, since Gemini would round a number in an object to a
            // double.
            let key = if result.is_error { "error" } else { "output" };
            let mut response = json!({"name": name, "response": {key: result.text()}});
            if let Some(id) = id {
                response["id"] = id.as_str().into();
            }
            json!({"functionResponse": response})
        }
    }
}

/// Returns `None` for an empty text, which Anthropic's API rejects.
fn anthropic_block(block: &Tree) -> Option<Value> {
    let media_type = block
        .get("mimeType")
        .as_str()
        .filter(|kind| ANTHROPIC_IMAGES.contains(kind));
    if let Some((media_type, data)) = media_type.zip(block.get("data").as_str()) {
        return Some(json!({
            "type": "image",
            "source": {"type": "base64", "media_type": media_type, "data": data},
        }));
    }
    Some(ModelContent::text_of(block))
        .filter(|text| !text.trim().is_empty())
        .map(|text| json!({"type": "text", "text": text}))
}
