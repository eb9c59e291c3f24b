//! The client side of MCP's streamable HTTP: decodes server-sent events, and builds request
//! headers. Both keep bytes and digits exactly as they were sent.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;
use toolbus_schemas::json::Tree;

/// Extracts server-sent events from a body, however it is split into chunks.
#[derive(Default)]
pub struct SseDecoder {
    line: Vec<u8>,
    data: Vec<u8>,
    follows_carriage_return: bool,
}

impl SseDecoder {
    /// Returns the data of each event that `chunk` completes.
    pub fn feed(&mut self, chunk: &[u8]) -> Vec<Vec<u8>> {
        let mut events = Vec::new();
        for piece in chunk.split_inclusive(|byte| b"\r\n".contains(byte)) {
            let follows_return =
                std::mem::replace(&mut self.follows_carriage_return, piece.ends_with(b"\r"));
            match piece {
                b"\n" if follows_return => {}
                [rest @ .., b'\r' | b'\n'] => {
                    self.line.extend(rest);
                    events.extend(self.end_line());
                }
                _ => self.line.extend(piece),
            }
        }
        events
    }

    fn end_line(&mut self) -> Option<Vec<u8>> {
        let line = std::mem::take(&mut self.line);
        if let Some(value) = line
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(&line)
            .strip_prefix(b"data:")
        {
            self.data.extend(value.strip_prefix(b" ").unwrap_or(value));
            self.data.push(b'\n');
        }
        let mut data = line.is_empty().then(|| std::mem::take(&mut self.data))?;
        data.pop();
        Some(data).filter(|data| !data.is_empty())
    }

    /// Returns the size of the unfinished event. The caller must enforce a limit on it.
    pub fn buffered_bytes(&self) -> usize {
        self.line.len() + self.data.len()
    }
}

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
    schema
        .into_iter()
        .for_each(|schema| mirror_arguments(schema, params.get("arguments"), &mut headers));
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
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::tree;

    proptest! {
        #![proptest_config(crate::testing::seeded_config(300))]

        #[test]
        fn events_survive_any_line_ending_and_any_cut(
            events in prop::collection::vec("[ a-zé:]{1,8}(\n[ a-z]{0,8}){0,2}", 0..5),
            ending in "\n|\r|\r\n",
            size in 1..20_usize,
        ) {
            let write = |event: &String| format!(": note\nid: 1\ndata: {}\n\n", event.replace('\n', "\ndata: "));
            let body = events.iter().map(write).collect::<String>().replace('\n', &ending);
            let mut reader = SseDecoder::default();
            let read: Vec<_> = body.as_bytes().chunks(size).flat_map(|chunk| reader.feed(chunk)).collect();
            prop_assert_eq!(read, events.into_iter().map(String::into_bytes).collect::<Vec<_>>());
            prop_assert_eq!(reader.buffered_bytes(), 0);
        }
    }

    #[test]
    fn an_argument_stays_text_in_its_header() {
        let schema = json!({"properties": {"a": {"x-mcp-header": "A"}, "b": {"properties": {"c": {"x-mcp-header": "C"}}}}});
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
