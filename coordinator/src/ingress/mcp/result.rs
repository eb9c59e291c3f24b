//! Converts a final response to the result of a `tools/call`.

use rmcp::model::{CallToolResult, ContentBlock};
use serde_json::{Map, Value};
use toolbus_core::mcp::ModelContent;
use toolbus_schemas::json::Tree;
use toolbus_schemas::mcp::INVOCATION_KEY;
use toolbus_schemas::{Code, Json, Response};

use super::McpRequest;
use super::handler::output_schema;
use super::resources::result_uri;
use super::rpc::from_json;
use crate::ingress::presenter::Presenter;

/// The official Python client refuses an event of over 1 MiB. This leaves room for the rest of the
/// message.
const MAX_STREAMED_BYTES: usize = 1_000_000;

impl McpRequest {
    pub(super) async fn result(&self, response: &Response) -> CallToolResult {
        let mut presenter = Presenter::new(&self.app.coordinator, &self.bearer);
        let mut shown = presenter.present(response).await;
        let uri = result_uri(response.invocation_id.as_deref().unwrap_or_default());
        let is_shortened = self.is_streamed && shown.shorten(MAX_STREAMED_BYTES, &uri);
        let is_only_linked =
            response.result_artifact().is_some() || is_shortened && shown.structured.is_none();
        if is_only_linked
            && let Some(tool) = presenter.tool_of(response).await
            && output_schema(&tool).is_some()
        {
            // A client rejects a success that lacks the structured result which it was promised.
            shown.structured = None;
            shown.is_error = true;
            shown.add_text(&format!(
                "{}: the call succeeded, so do not make it again. Only its result is too large \
                 for this reply: read it through the link.",
                Code::TOO_LARGE
            ));
        }
        // A block that this revision does not know is still something that a model can read.
        let block = |block: &Tree| {
            let known = block.to_json().parse();
            known.unwrap_or_else(|_| ContentBlock::text(ModelContent::text_of(block)))
        };
        let blocks = shown.content.iter().map(block).collect();
        let mut result = if shown.is_error {
            CallToolResult::error(blocks)
        } else {
            CallToolResult::success(blocks)
        };
        result.structured_content = (shown.structured)
            .and_then(|json| self.structured.set(json).ok())
            .map(|()| self.marker.clone());
        result.meta = meta(response, is_shortened).and_then(|meta| from_json(meta).ok());
        result
    }
}

/// Builds the result's `_meta`: the call's id, and those of the response's flags that are set.
fn meta(response: &Response, is_shortened: bool) -> Option<Value> {
    let flags = &response.execution_metadata;
    let fields = [
        (
            INVOCATION_KEY,
            response.invocation_id.as_deref().map(Value::from),
        ),
        ("toolbus/masked", flags.masked.then_some(Value::Bool(true))),
        (
            "toolbus/truncated",
            (flags.truncated || is_shortened).then_some(Value::Bool(true)),
        ),
        ("toolbus/next", flags.next.as_ref().map(exact_value)),
        (
            "toolbus/merged_with",
            flags.merged_with.as_deref().map(Value::from),
        ),
    ];
    let fields: Map<_, _> = fields
        .into_iter()
        .filter_map(|(key, value)| Some((key.to_owned(), value?)))
        .collect();
    (!fields.is_empty()).then(|| fields.into())
}

/// `rmcp` would round a long number, so such a value is given as its JSON text.
fn exact_value(json: &Json) -> Value {
    let value = json
        .parse::<Value>()
        .ok()
        .filter(|value| json.tree() == Ok(Tree::from(value)));
    value.unwrap_or_else(|| json.as_str().into())
}
