//! Builds a tool's entry in the `tools` list of each model API. An API rejects the whole request if
//! one tool breaks its rules.

use serde_json::{Value, json};
use toolbus_schemas::model_api::Format;
use toolbus_schemas::{CallError, Json, Manifest};

use super::keys::Aliases;
use super::schema;
use crate::mcp::input_schema;

const MAX_OPENAI_DESCRIPTION_BYTES: usize = 1024;
const CONTINUATION_NOTICE: &str = " (Continued in the description of the parameters.)";
/// Goes before an id that begins with a digit or `-`, which Gemini refuses. No tool's id holds a
/// dot.
const GEMINI_PREFIX: &str = "tool.";

/// How many tools one request may have, where the API sets a limit.
pub fn max_tools(format: Format) -> Option<u32> {
    match format {
        Format::Openai => Some(128),
        Format::Gemini => Some(512),
        Format::OpenaiResponses | Format::Anthropic => None,
    }
}

/// Returns the tool's definition, or `None` if the tool does not accept an object.
pub fn definition(format: Format, manifest: &Manifest) -> Option<Value> {
    Some(build_definition(
        format,
        &manifest.tool_id,
        &manifest.description,
        input_schema(manifest)?,
    ))
}

/// Builds a tool definition. The root of `parameters_schema` must have the type `object`.
pub fn build_definition(
    format: Format,
    tool_id: &str,
    description: &str,
    parameters_schema: Value,
) -> Value {
    let aliases = Aliases::of(&parameters_schema, format);
    let mut schema = schema::to_common_subset(parameters_schema);
    aliases.apply(&mut schema);
    match format {
        Format::Openai => {
            let description = fit_description(description, &mut schema);
            let function =
                json!({"name": tool_id, "description": description, "parameters": schema});
            json!({"type": "function", "function": function})
        }
        Format::OpenaiResponses => {
            let description = fit_description(description, &mut schema);
            // Strict is its default, which refuses any schema with an optional field.
            json!({
                "type": "function",
                "name": tool_id,
                "description": description,
                "parameters": schema,
                "strict": false,
            })
        }
        Format::Anthropic => {
            json!({"name": tool_id, "description": description, "input_schema": schema})
        }
        Format::Gemini => {
            let begins_well =
                tool_id.starts_with(|letter: char| letter.is_ascii_alphabetic() || letter == '_');
            let name = if begins_well {
                tool_id.to_owned()
            } else {
                format!("{GEMINI_PREFIX}{tool_id}")
            };
            json!({"name": name, "description": description, "parametersJsonSchema": schema})
        }
    }
}

/// Returns the id of the tool that a model calls by this name.
pub fn tool_id(format: Format, name: &str) -> &str {
    name.strip_prefix(GEMINI_PREFIX)
        .filter(|_| format == Format::Gemini)
        .unwrap_or(name)
}

/// Converts a model's arguments to the tool's parameters, by replacing key aliases with the
/// original keys.
pub fn restore_parameters(
    format: Format,
    manifest: &Manifest,
    arguments: &Json,
) -> Result<Json, CallError> {
    let schema = &manifest.parameters_schema;
    Aliases::of(schema, format).restore(schema, arguments)
}

/// Shortens a description to OpenAI's limit. The rest moves to the schema's description, which has
/// no limit, so the model still reads all of it.
fn fit_description(description: &str, schema: &mut Value) -> String {
    if description.len() <= MAX_OPENAI_DESCRIPTION_BYTES {
        return description.to_owned();
    }
    let room =
        description.floor_char_boundary(MAX_OPENAI_DESCRIPTION_BYTES - CONTINUATION_NOTICE.len());
    let (start, rest) = description.split_at(
        description[..room]
            .rfind(char::is_whitespace)
            .unwrap_or(room),
    );
    schema["description"] = match schema["description"].as_str() {
        Some(own) => format!("{}\n\n{own}", rest.trim_start()).into(),
        None => rest.trim_start().into(),
    };
    format!("{start}{CONTINUATION_NOTICE}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_description_fits_openai_and_loses_no_word() {
        let description = "Größe zählt. ".repeat(200);
        let tool = build_definition(Format::Openai, "t", &description, json!({"type": "object"}));
        let start = tool["function"]["description"].as_str().unwrap();
        let rest = tool["function"]["parameters"]["description"]
            .as_str()
            .unwrap();
        assert!(start.len() <= MAX_OPENAI_DESCRIPTION_BYTES);
        assert_eq!(
            format!(
                "{} {rest}",
                start.strip_suffix(CONTINUATION_NOTICE).unwrap()
            ),
            description
        );
        assert_eq!(
            build_definition(
                Format::Anthropic,
                "t",
                &description,
                json!({"type": "object"})
            )["description"],
            description
        );
    }

    #[test]
    fn a_name_that_gemini_refuses_is_changed_and_found_again() {
        for (tool_id, name) in [
            ("3d_print", "tool.3d_print"),
            ("-x", "tool.-x"),
            ("_a-b", "_a-b"),
        ] {
            assert_eq!(
                build_definition(
                    Format::Gemini,
                    tool_id,
                    "Prints.",
                    json!({"type": "object"})
                )["name"],
                name
            );
            assert_eq!(super::tool_id(Format::Gemini, name), tool_id);
        }
    }
}
