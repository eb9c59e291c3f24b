//! What the body of a request or a reply can be: a JSON type, or one of the markers here.

use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

/// A body that the OpenAPI document can describe.
pub trait Content {
    /// Returns OpenAPI's `content` object, which maps each media type to its schema.
    fn describe(types: &mut SchemaGenerator) -> Value;
}

impl<T: JsonSchema> Content for T {
    fn describe(types: &mut SchemaGenerator) -> Value {
        json!({"application/json": {"schema": types.subschema_for::<T>()}})
    }
}

/// A JSON object in a format that is defined elsewhere.
pub type JsonObject = serde_json::Map<String, Value>;

/// A file of any media type.
pub enum FileContent {}

impl Content for FileContent {
    fn describe(_: &mut SchemaGenerator) -> Value {
        json!({"*/*": {}})
    }
}

/// Text for a person to read.
pub enum PlainText {}

impl Content for PlainText {
    fn describe(_: &mut SchemaGenerator) -> Value {
        json!({"text/plain": {"schema": {"type": "string"}}})
    }
}

/// A stream of JSON Lines, each of which is a `T`.
pub struct JsonLines<T>(pub std::marker::PhantomData<T>);

impl<T: JsonSchema> Content for JsonLines<T> {
    fn describe(types: &mut SchemaGenerator) -> Value {
        json!({"application/jsonl": stream_of::<T>(types)})
    }
}

/// A stream of server-sent events, whose `data` is a `T`.
pub struct EventStream<T>(pub std::marker::PhantomData<T>);

impl<T: JsonSchema> Content for EventStream<T> {
    fn describe(types: &mut SchemaGenerator) -> Value {
        json!({"text/event-stream": stream_of::<T>(types)})
    }
}

/// One JSON-RPC message, or a stream of them as server-sent events.
pub enum McpMessages {}

impl Content for McpMessages {
    fn describe(types: &mut SchemaGenerator) -> Value {
        json!({
            "application/json": {"schema": types.subschema_for::<JsonObject>()},
            "text/event-stream": stream_of::<JsonObject>(types),
        })
    }
}

/// OpenAPI 3.1 has no keyword for the items of a stream, so they go in an extension.
fn stream_of<T: JsonSchema>(types: &mut SchemaGenerator) -> Value {
    json!({"schema": {"type": "string"}, "x-itemSchema": types.subschema_for::<T>()})
}
