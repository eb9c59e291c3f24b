//! Checks and applies the mappings through which a tenant's tools serve documents and checkpoints.

use serde_json::{Value, json};
use toolbus_schemas::bridge::{DocumentBridge, Mapping, StateBridge};
use toolbus_schemas::json::Tree;
use toolbus_schemas::{CallError, Code, Json};

use crate::expression::JsonTemplate;

pub fn check_documents(bridge: &DocumentBridge) -> Result<(), CallError> {
    if bridge.server.is_some() == bridge.get.is_some() {
        return Err(CallError::for_field(
            Code::MALFORMED,
            "documents",
            "takes either a `server` or a `get`",
        ));
    }
    check_mapping(&get_mapping(bridge)?, "documents.get", &["ref"])?;
    bridge
        .search
        .iter()
        .try_for_each(|search| check_mapping(search, "documents.search", &["query"]))
}

/// Returns the call that fetches a document. For an MCP server, that is a call to the server's own
/// hidden tool, which reads its resources.
pub fn get_mapping(bridge: &DocumentBridge) -> Result<Mapping, CallError> {
    let resources = || {
        let tool_id = toolbus_schemas::mcp::server_id(bridge.server.as_deref()?);
        let text = "${result.contents[0].text}";
        serde_json::from_value(
            json!({"tool_id": tool_id, "parameters": {"uri": "${ref}"}, "result": text}),
        )
        .ok()
    };
    let unusable = || {
        CallError::for_field(
            Code::MALFORMED,
            "documents.server",
            "is not the name of a server",
        )
    };
    bridge.get.clone().or_else(resources).ok_or_else(unusable)
}

pub fn check_state(bridge: &StateBridge) -> Result<(), CallError> {
    check_mapping(&bridge.save, "state.save", &["key", "number", "state"])?;
    check_mapping(&bridge.restore, "state.restore", &["key"])
}

fn check_mapping(mapping: &Mapping, field: &str, names: &[&str]) -> Result<(), CallError> {
    let result = mapping
        .result
        .iter()
        .map(|result| JsonTemplate::compile(result, &["result"]));
    let mut shapes = result.chain([JsonTemplate::compile(&mapping.parameters, names)]);
    shapes
        .try_for_each(|shape| shape.map(drop))
        .map_err(|problem| CallError::for_field(Code::MALFORMED, field, problem))
}

pub fn render_parameters(mapping: &Mapping, scope: &Tree) -> Result<Tree, CallError> {
    render(&mapping.parameters, scope)
}

pub fn render_result(mapping: &Mapping, result: Option<&Json>) -> Result<Tree, CallError> {
    let result = result
        .and_then(|result| result.lenient_tree().ok())
        .unwrap_or(Tree::Null);
    match &mapping.result {
        Some(shape) => render(shape, &Tree::object([("result", result)])),
        None => Ok(result),
    }
}

fn render(source: &Value, scope: &Tree) -> Result<Tree, CallError> {
    let names: Vec<_> = scope.fields().map(|(name, _)| name.as_str()).collect();
    let shape = JsonTemplate::compile(source, &names)
        .map_err(|problem| CallError::for_field(Code::MALFORMED, "mapping", problem))?;
    Ok(shape.value(scope)?)
}
