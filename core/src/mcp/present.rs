//! Presents tools and responses to a model, over MCP or through a model API.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use toolbus_schemas::artifact::{ARTIFACT_URI, Artifact};
use toolbus_schemas::json::Tree;
use toolbus_schemas::model_api::ModelPart;
use toolbus_schemas::{Code, Json, Manifest, Response};

/// The kinds of image that model APIs take, and the bytes at the start of each.
const IMAGE_SIGNATURES: [(&str, &[u8]); 4] = [
    ("image/png", b"\x89PNG"),
    ("image/jpeg", b"\xff\xd8\xff"),
    ("image/gif", b"GIF8"),
    ("image/webp", b"RIFF"),
];

/// A response as MCP's content blocks.
#[derive(Debug)]
pub struct ModelContent {
    pub content: Vec<Tree>,
    /// Set only for an object, since the MCP revisions of 2025 accept nothing else.
    pub structured: Option<Json>,
    pub is_error: bool,
}

impl ModelContent {
    /// Converts a final response. If it was masked, truncated or merged, the last block says so in
    /// words.
    pub fn of(response: &Response, is_mcp: bool) -> Self {
        let mut presented = match &response.error {
            Some(error) => {
                let message = text_block(&format!("{error}{}", retry_advice(error)));
                Self {
                    content: vec![message],
                    structured: None,
                    is_error: true,
                }
            }
            None => Self::success(response, is_mcp),
        };
        let notices = response.execution_metadata.notices();
        if !notices.is_empty() {
            presented.content.push(text_block(&notices.join(" ")));
        }
        presented
    }

    /// The result of an MCP tool already consists of content blocks, which are passed on.
    fn success(response: &Response, is_mcp: bool) -> Self {
        let json = response
            .result
            .clone()
            .unwrap_or_else(|| Tree::Null.to_json());
        let (mut content, structured) = match json.tree() {
            Ok(result) if is_mcp && matches!(result.get("content"), Tree::Array(_)) => (
                Self::blocks_of(&result),
                result.get("structuredContent").clone(),
            ),
            Ok(result) => (vec![text_block(&result.text())], result),
            // Parsing this JSON would change it, so it is shown as the tool wrote it.
            Err(_) => (vec![text_block(json.as_str())], Tree::Null),
        };
        for artifact in &response.artifacts {
            link_to_artifact(&mut content, artifact);
        }
        if response.result_artifact().is_some() {
            content.push(text_block(
                "The result is too large to show, so it is in the linked file. Its beginning is \
                 in `preview`.",
            ));
        }
        let structured = matches!(structured, Tree::Object(_)).then(|| structured.to_json());
        Self {
            content,
            structured,
            is_error: false,
        }
    }

    /// Returns the content blocks of an MCP tool's result. Many clients show a model nothing else,
    /// and a server may put only a summary there, so `structuredContent` is appended unless a block
    /// already holds it.
    pub fn blocks_of(result: &Tree) -> Vec<Tree> {
        let mut blocks = result.get("content").items().to_vec();
        let structured = result.get("structuredContent");
        if *structured != Tree::Null && !is_in_text_content(structured, result.get("content")) {
            blocks.push(text_block(&structured.text()));
        }
        blocks
    }

    /// Adds an image, unless its bytes are of no kind that a model takes. An API refuses the whole
    /// conversation over one such image, or over one whose declared type is wrong.
    pub fn add_image(&mut self, bytes: &[u8]) {
        let mut kinds = IMAGE_SIGNATURES.iter();
        if let Some((media_type, _)) = kinds.find(|(_, start)| bytes.starts_with(start)) {
            self.content.push(Tree::object([
                ("type", "image".into()),
                ("data", Tree::String(BASE64_STANDARD.encode(bytes))),
                ("mimeType", (*media_type).into()),
            ]));
        }
    }

    pub fn add_text(&mut self, text: &str) {
        self.content.push(text_block(text));
    }

    /// Converts the blocks to the parts that a model API takes. An image that is not of one of
    /// `image_types` is only named.
    pub fn parts(&self, image_types: &[&str]) -> Vec<ModelPart> {
        let part = |block: &Tree| {
            let media_type = block.get("mimeType").as_str();
            let media_type = media_type.filter(|kind| image_types.contains(kind));
            match media_type.zip(block.get("data").as_str()) {
                Some((media_type, data)) => ModelPart::Image {
                    media_type: media_type.to_owned(),
                    data: data.to_owned(),
                },
                None => ModelPart::Text {
                    text: Self::text_of(block),
                },
            }
        };
        self.content.iter().map(part).collect()
    }

    /// Joins the blocks into one text.
    pub fn text(&self) -> String {
        self.content
            .iter()
            .map(Self::text_of)
            .collect::<Vec<_>>()
            .join("\n")
    }

    /// Converts one block to text. Base64 data would only fill a model's context, so it is
    /// described and left out.
    pub fn text_of(block: &Tree) -> String {
        match (
            block
                .get("text")
                .as_str()
                .or(block.get("resource").get("text").as_str()),
            block.get("type").as_str(),
        ) {
            (Some(text), _) => text.to_owned(),
            (None, Some(kind @ ("image" | "audio"))) => {
                format!(
                    "[{kind} of type {}, not shown]",
                    block.get("mimeType").text()
                )
            }
            (None, Some("resource")) => {
                format!(
                    "[the binary resource {}, not shown]",
                    block.get("resource").get("uri").text()
                )
            }
            (None, _) => block.text(),
        }
    }
}

pub fn is_image_for_models(media_type: &str) -> bool {
    IMAGE_SIGNATURES.iter().any(|(kind, _)| *kind == media_type)
}

/// Whether the content blocks already show `structured`. The MCP SDKs wrap a value that is not an
/// object in an object with one field, and put the bare value in the content.
fn is_in_text_content(structured: &Tree, content: &Tree) -> bool {
    let only_field = structured
        .fields()
        .next()
        .filter(|_| structured.fields().count() == 1)
        .map(|(_, field)| field);
    let texts = || {
        content
            .items()
            .iter()
            .filter_map(|block| block.get("text").as_str())
    };
    let spells = |text: &str, value: &Tree| {
        value.as_str() == Some(text)
            || text
                .parse::<Json>()
                .is_ok_and(|json| json.tree().as_ref() == Ok(value))
    };
    let is_in_content = |value: &Tree| value == content || texts().any(|text| spells(text, value));
    is_in_content(structured) || only_field.is_some_and(is_in_content)
}

fn retry_advice(error: &toolbus_schemas::CallError) -> &'static str {
    match error.retryable {
        true => " (Calling again may succeed.)",
        false if [Code::TOOL_FAILED, Code::OUTCOME_UNKNOWN].contains(&error.code) => "",
        false if error.details.contains_key("may_have_acted") => " (The tool may have acted.)",
        false => "",
    }
}

pub(super) fn text_block(text: &str) -> Tree {
    Tree::object([("type", "text".into()), ("text", text.into())])
}

/// Adds a link to the artifact. If it is the copy of an MCP server's resource, its link replaces
/// the server's, which only that server could follow.
fn link_to_artifact(content: &mut Vec<Tree>, artifact: &Artifact) {
    let uri = format!("{ARTIFACT_URI}{}", artifact.id);
    let name = artifact.name.as_ref().unwrap_or(&artifact.id);
    let is_original = |block: &&mut Tree| {
        block.get("type").as_str() == Some("resource_link") && block.get("uri").text() == *name
    };
    let mut originals = content.iter_mut().filter(is_original).peekable();
    if originals.peek().is_none() {
        content.push(Tree::from(&json!({
            "type": "resource_link",
            "uri": uri,
            "name": name,
            "mimeType": artifact.media_type,
            "size": artifact.bytes,
        })));
        return;
    }
    for link in originals {
        let own = link.get("description").as_str().unwrap_or_default();
        let description = format!("{own} (A copy of {name})");
        link.set("description", description.trim_start().into());
        link.set("uri", uri.as_str().into());
    }
}

/// Returns the tool's parameter schema with the root type `object`, which MCP and the model APIs
/// require. Returns `None` if the tool does not accept an object.
pub fn input_schema(manifest: &Manifest) -> Option<Value> {
    let mut schema = match &manifest.parameters_schema {
        Value::Bool(true) => json!({}),
        schema => Value::Object(schema.as_object()?.clone()),
    };
    let types = schema["type"]
        .as_array()
        .map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    types
        .iter()
        .find(|kind| kind.is_null() || *kind == "object")?;
    schema["type"] = "object".into();
    Some(schema)
}

#[cfg(test)]
mod tests {
    use super::*;
    use toolbus_schemas::{CallError, Outcome};

    fn shown(outcome: Outcome, is_mcp: bool) -> String {
        ModelContent::of(&Response::new(Some(outcome)), is_mcp).text()
    }

    #[test]
    fn a_model_gets_the_structured_content_once() {
        for (summary, structured, expected) in [
            (
                "Found 1 order.",
                r#"{"id":18446744073709551617}"#,
                "Found 1 order.\n{\"id\":18446744073709551617}",
            ),
            ("Found 2.", "[1,2]", "Found 2.\n[1,2]"),
            (
                r#"{"b": 2, "a": 1}"#,
                r#"{"a":1,"b":2}"#,
                r#"{"b": 2, "a": 1}"#,
            ),
            (
                "A long file.",
                r#"{"result":"A long file."}"#,
                "A long file.",
            ),
        ] {
            let content = json!([{"type": "text", "text": summary}]);
            let result = format!(r#"{{"content":{content},"structuredContent":{structured}}}"#);
            assert_eq!(
                shown(Outcome::success(result.parse().unwrap()), true),
                expected
            );
        }
    }

    #[test]
    fn a_result_that_cannot_be_taken_apart_is_shown_as_it_was_written() {
        for result in [
            r#"{"a":1,"a":2}"#.to_owned(),
            "[".repeat(110) + &"]".repeat(110),
        ] {
            assert_eq!(
                shown(Outcome::success(result.parse().unwrap()), false),
                result
            );
        }
    }

    #[test]
    fn the_flags_are_said_in_words_after_a_result_or_a_failure() {
        for mut outcome in [
            Outcome::success(Json::empty_object()),
            CallError::new(Code::TOOL_FAILED, "no").into(),
        ] {
            let plain = shown(outcome.clone(), false);
            outcome.execution_metadata.masked = true;
            let notice = outcome.execution_metadata.notices().concat();
            assert_eq!(shown(outcome.clone(), false), format!("{plain}\n{notice}"));
            outcome.execution_metadata.merged_with = Some("earlier".to_owned());
            assert!(shown(outcome, false).ends_with("was taken for a repeat of the call earlier."));
        }
    }
}
