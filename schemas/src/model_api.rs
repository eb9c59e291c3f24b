//! Tools, tool calls and their results in the shapes of the model APIs.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::json::Tree;
use crate::mcp::{Presented, input_schema};
use crate::{CallError, Code, Json, Manifest, Status, words};

const MOST_CALLS: usize = 128;
const MOST_BRANCHES: usize = 100;
const ANTHROPIC_IMAGES: [&str; 4] = ["image/jpeg", "image/png", "image/gif", "image/webp"];

words! {
    Format {
        /// Chat Completions.
        Openai = "openai",
        OpenaiResponses = "openai_responses",
        Anthropic = "anthropic",
    }
}

/// The tool calls of one reply of a model.
#[derive(Debug)]
pub struct Reply {
    pub format: Format,
    /// What tells it from other replies, where it has an id.
    pub identity: Option<String>,
    pub calls: Vec<ToolCall>,
}

#[derive(Debug)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// The error is for the model.
    pub arguments: Result<Json, String>,
}

/// What `POST /v1/tool-calls` answers.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ToolResults {
    pub format: Format,
    /// To append after the model's own reply. Empty until every call has ended.
    pub messages: Vec<Value>,
    pub calls: Vec<CallStatus>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CallStatus {
    pub call_id: String,
    /// Null where the arguments could not be read.
    pub invocation_id: Option<String>,
    pub status: Status,
}

impl Format {
    /// `None` for a tool that takes no object.
    pub fn definition(self, manifest: &Manifest) -> Option<Value> {
        let (name, description, schema) = (&manifest.tool_id, &manifest.description, flatten(input_schema(manifest)?));
        Some(match self {
            Self::Openai => {
                json!({"type": "function", "function": {"name": name, "description": description, "parameters": schema}})
            }
            // Strict is its default, which refuses any schema with an optional field.
            Self::OpenaiResponses => {
                json!({"type": "function", "name": name, "description": description, "parameters": schema, "strict": false})
            }
            Self::Anthropic => json!({"name": name, "description": description, "input_schema": schema}),
        })
    }

    /// `results` are by call id, in the order of the calls.
    pub fn messages<'a>(self, results: impl Iterator<Item = (&'a str, Presented)>) -> Vec<Value> {
        let each = results.map(|(id, result)| match self {
            Self::Openai => json!({"role": "tool", "tool_call_id": id, "content": result.text()}),
            Self::OpenaiResponses => json!({"type": "function_call_output", "call_id": id, "output": result.text()}),
            Self::Anthropic => {
                let content: Vec<_> = result.content.iter().filter_map(anthropic_block).collect();
                json!({"type": "tool_result", "tool_use_id": id, "content": content, "is_error": result.is_error})
            }
        });
        match each.collect::<Vec<_>>() {
            each if self == Self::Anthropic && !each.is_empty() => vec![json!({"role": "user", "content": each})],
            each => each,
        }
    }
}

/// The APIs refuse a root that combines schemas. Its branches' fields are shown, and the whole is still enforced.
fn flatten(mut schema: Value) -> Value {
    let Some(root) = schema.as_object_mut() else { return schema };
    let mut fields = root.get("properties").and_then(Value::as_object).cloned().unwrap_or_default();
    let removed: Vec<_> =
        ["allOf", "anyOf", "oneOf", "not", "enum"].into_iter().filter_map(|word| root.shift_remove(word)).collect();
    let mut variants = IndexMap::<&String, Vec<&Value>>::new();
    for branch in removed.iter().filter_map(Value::as_array).flatten().take(MOST_BRANCHES) {
        let named = branch["$ref"].as_str().and_then(|reference| schema.pointer(reference.strip_prefix('#')?));
        for (name, field) in named.unwrap_or(branch)["properties"].as_object().into_iter().flatten() {
            let known = variants.entry(name).or_default();
            known.extend((!known.contains(&field)).then_some(field));
        }
    }
    for (name, known) in variants {
        fields
            .entry(name)
            .or_insert_with(|| if let [only] = known[..] { only.clone() } else { json!({"anyOf": known}) });
    }
    schema["properties"] = fields.into();
    schema
}

/// That API refuses an empty text.
fn anthropic_block(block: &Tree) -> Option<Value> {
    let media_type = block.get("mimeType").as_str().filter(|kind| ANTHROPIC_IMAGES.contains(kind));
    if let Some((media_type, data)) = media_type.zip(block.get("data").as_str()) {
        return Some(json!({"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}));
    }
    Some(Presented::text_of(block))
        .filter(|text| !text.trim().is_empty())
        .map(|text| json!({"type": "text", "text": text}))
}

impl Reply {
    /// A whole reply of any of the APIs, or the message, the output or the content within one.
    pub fn read(body: &Json) -> Result<Self, CallError> {
        let malformed = |problem: &str| CallError::new(Code::MALFORMED, problem);
        let whole = body.lenient_tree().map_err(|error| CallError::at(Code::TOO_LARGE, "the body", error))?;
        let message = whole.get("choices").items().first().map_or(&whole, |choice| choice.get("message"));
        let lists = [message.get("tool_calls"), message.get("output"), message.get("content"), message];
        let has_type = |item: &Tree, kind| item.get("type").as_str() == Some(kind);
        let has_any = |kind| message.items().iter().any(|item| has_type(item, kind));
        let (format, items) = match lists {
            [Tree::Array(items), ..] => (Format::Openai, &items[..]),
            [_, Tree::Array(items), ..] => (Format::OpenaiResponses, &items[..]),
            [_, _, Tree::Array(items), _] => (Format::Anthropic, &items[..]),
            [.., Tree::Array(items)] if has_any("function") => (Format::Openai, &items[..]),
            [.., Tree::Array(items)] if has_any("tool_use") => (Format::Anthropic, &items[..]),
            [.., Tree::Array(items)] => (Format::OpenaiResponses, &items[..]),
            _ if message.get("role").as_str() == Some("assistant") => (Format::Openai, &[][..]),
            _ => {
                return Err(malformed(
                    "send the model's reply as its API returned it: it has `choices`, `output` or `content`",
                ));
            }
        };
        let mut calls = Vec::new();
        for item in items {
            let (id, call, arguments) = match format {
                Format::Openai => ("id", item.get("function"), "arguments"),
                Format::OpenaiResponses if has_type(item, "function_call") => ("call_id", item, "arguments"),
                Format::Anthropic if has_type(item, "tool_use") => ("id", item, "input"),
                Format::OpenaiResponses | Format::Anthropic => continue,
            };
            let id = item.get(id).as_str().ok_or_else(|| malformed("a tool call has no id"))?.to_owned();
            let name = call.get("name").as_str().unwrap_or_default().to_owned();
            calls.push(ToolCall { id, name, arguments: read_arguments(call.get(arguments)) });
        }
        if calls.len() > MOST_CALLS {
            return Err(CallError::new(Code::TOO_LARGE, format!("a reply may hold {MOST_CALLS} tool calls")));
        }
        // Some providers draw their ids from few, so the time counts too.
        let identity = whole.get("id").as_str().filter(|id| !id.is_empty());
        let identity =
            identity.map(|id| format!("{id} {} {}", whole.get("created").text(), whole.get("created_at").text()));
        Ok(Self { format, identity, calls })
    }
}

fn read_arguments(given: &Tree) -> Result<Json, String> {
    match given {
        Tree::String(text) if !text.trim().is_empty() => text
            .parse()
            .map_err(|error| format!("{}: the arguments are not JSON ({error}): write them again", Code::MALFORMED)),
        Tree::String(_) | Tree::Null => Ok(Json::empty_object()),
        other => Ok(other.to_json()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::json::tests::any_tree;

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn every_shape_gives_the_same_arguments(value in any_tree(), noise in any_tree()) {
            let arguments = Tree::object([("value", value)]).to_json();
            let (raw, text) = (arguments.as_str(), json!(arguments.as_str()));
            for (format, list, around) in [
                (Format::Openai, format!(r#"[{{"id":"c","type":"function","function":{{"name":"t","arguments":{text}}}}}]"#), r#"{"choices":[{"message":{"tool_calls":LIST}}]}"#),
                (Format::OpenaiResponses, format!(r#"[{{"type":"reasoning"}},{{"type":"function_call","call_id":"c","name":"t","arguments":{text}}}]"#), r#"{"output":LIST}"#),
                (Format::Anthropic, format!(r#"[{{"type":"text"}},{{"type":"tool_use","id":"c","name":"t","input":{raw}}}]"#), r#"{"content":LIST}"#),
            ] {
                for body in [around.replace("LIST", &list), list] {
                    let reply = Reply::read(&body.parse().unwrap()).unwrap();
                    prop_assert_eq!((reply.format, reply.calls.len()), (format, 1));
                    prop_assert_eq!(reply.calls[0].arguments.as_ref(), Ok(&arguments));
                }
            }
            prop_assert!(Reply::read(&noise.to_json()).map_or(true, |reply| reply.calls.is_empty()));
        }
    }

    #[test]
    fn a_combined_root_shows_its_branches_fields() {
        let schema = json!({
            "oneOf": [{"properties": {"by": {"const": "id"}}}, {"$ref": "#/$defs/named"}],
            "$defs": {"named": {"properties": {"by": {"const": "name"}, "name": {}}}},
        });
        let flat = flatten(schema);
        assert_eq!(flat["properties"], json!({"by": {"anyOf": [{"const": "id"}, {"const": "name"}]}, "name": {}}));
        assert!(flat.get("oneOf").is_none());
    }
}
