//! Builds the headers of a request over MCP's streamable HTTP. Numbers keep their exact digits.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;
use toolbus_schemas::json::Tree;

/// Returns the headers that repeat parts of a request, as MCP requires since revision 2026-07-28.
/// `schema` is the input schema of the tool being called.
pub fn mirrored_headers(
    method: &str,
    params: &Tree,
    schema: Option<&Value>,
) -> Vec<(String, String)> {
    let key = match method {
        "tools/call" => "name",
        "resources/read" => "uri",
        _ => "taskId",
    };
    let mut headers = vec![("mcp-method".to_owned(), encode_header_value(method))];
    headers.extend(
        params
            .get(key)
            .as_str()
            .map(|name| ("mcp-name".to_owned(), encode_header_value(name))),
    );
    if let Some(schema) = schema {
        mirror_arguments(schema, params.get("arguments"), &mut headers);
    }
    headers
}

fn mirror_arguments(schema: &Value, arguments: &Tree, headers: &mut Vec<(String, String)>) {
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        match (property["x-mcp-header"].as_str(), arguments.get(name)) {
            (Some(header), value @ (Tree::String(_) | Tree::Number(_) | Tree::Bool(_))) => {
                headers.push((
                    format!("mcp-param-{header}"),
                    encode_header_value(&value.text()),
                ));
            }
            (_, within) => mirror_arguments(property, within, headers),
        }
    }
}

fn encode_header_value(text: &str) -> String {
    let is_plain = text.trim() == text && text.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    if is_plain && !text.starts_with("=?base64?") {
        text.to_owned()
    } else {
        format!("=?base64?{}?=", BASE64_STANDARD.encode(text))
    }
}

#[cfg(test)]
mod tests {

    use serde_json::json;

    use super::*;
    use crate::testing::tree;

    #[test]
    fn an_argument_stays_text_in_its_header() {
        let schema = json!({
            "properties": {
                "a": {"x-mcp-header": "A"},
                "b": {"properties": {"c": {"x-mcp-header": "C"}}},
            },
        });
        let params = tree(
            r#"{"name": "t", "arguments": {"a": "x\r\ny", "b": {"c": 18446744073709551617}}}"#,
        );
        let values: Vec<_> = mirrored_headers("tools/call", &params, Some(&schema))
            .into_iter()
            .map(|(_, value)| value)
            .collect();
        assert_eq!(
            values,
            [
                "tools/call",
                "t",
                "=?base64?eA0KeQ==?=",
                "18446744073709551617"
            ]
        );
    }
}
