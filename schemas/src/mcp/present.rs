//! Tools and responses as a model gets them, over MCP or through a model API.

use serde_json::{Value, json};

use crate::artifact::Artifact;
use crate::json::Tree;
use crate::{Code, Manifest, Response};

/// What an artifact's id follows in a resource link.
pub const ARTIFACT_URI: &str = "toolbus://artifacts/";

/// A response as MCP's content blocks.
#[derive(Debug)]
pub struct Presented {
    pub content: Vec<Tree>,
    /// Only an object, since the revisions of 2025 take nothing else.
    pub structured: Option<Tree>,
    pub is_error: bool,
}

impl Presented {
    /// Of a final response. An MCP tool's result has this form already.
    pub fn of(response: &Response, is_mcp: bool) -> Self {
        if let Some(error) = &response.error {
            return Self::failure(&format!("{error}{}", advice(error)));
        }
        let result = response.result.as_ref().and_then(|json| json.lenient_tree().ok()).unwrap_or(Tree::Null);
        let (mut content, structured) = match result.get("content") {
            Tree::Array(blocks) if is_mcp => (blocks.clone(), result.get("structuredContent").clone()),
            _ => (vec![text(&result.text())], result),
        };
        if content.is_empty() && structured != Tree::Null {
            content.push(text(&structured.text()));
        }
        content.extend(response.artifacts.iter().map(link));
        Self { content, structured: Some(structured).filter(|tree| matches!(tree, Tree::Object(_))), is_error: false }
    }

    pub fn failure(message: &str) -> Self {
        Self { content: vec![text(message)], structured: None, is_error: true }
    }

    /// For an API that takes only text.
    pub fn text(&self) -> String {
        self.content.iter().map(Self::text_of).collect::<Vec<_>>().join("\n")
    }

    /// Bytes in base64 would only fill a model's context, so they are named and left out.
    pub fn text_of(block: &Tree) -> String {
        match (block.get("text").as_str().or(block.get("resource").get("text").as_str()), block.get("type").as_str()) {
            (Some(text), _) => text.to_owned(),
            (None, Some(kind @ ("image" | "audio"))) => {
                format!("[{kind} of type {}, not shown]", block.get("mimeType").text())
            }
            (None, Some("resource")) => {
                format!("[the binary resource {}, not shown]", block.get("resource").get("uri").text())
            }
            (None, _) => block.text(),
        }
    }
}

fn advice(error: &crate::CallError) -> &'static str {
    match error.retryable {
        true => " (Calling again may succeed.)",
        false if [Code::TOOL_FAILED, Code::OUTCOME_UNKNOWN].contains(&error.code) => "",
        false if error.details.contains_key("may_have_acted") => " (The tool may have acted.)",
        false => "",
    }
}

fn text(text: &str) -> Tree {
    Tree::object([("type", "text".into()), ("text", text.into())])
}

fn link(artifact: &Artifact) -> Tree {
    let Artifact { id, name, media_type, bytes, .. } = artifact;
    Tree::from(&json!({
        "type": "resource_link", "uri": format!("{ARTIFACT_URI}{id}"), "name": name.as_ref().unwrap_or(id),
        "mimeType": media_type, "size": bytes,
    }))
}

/// The tool's schema with the root that MCP and the model APIs demand. `None` where it takes no object.
pub fn input_schema(manifest: &Manifest) -> Option<Value> {
    let mut schema = match &manifest.parameters_schema {
        Value::Bool(true) => json!({}),
        schema => Value::Object(schema.as_object()?.clone()),
    };
    let types = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    types.iter().find(|kind| kind.is_null() || *kind == "object")?;
    schema["type"] = "object".into();
    Some(schema)
}
