//! The rules of toolbus, with no I/O: the lifecycle of a call, limits, expressions, workflows, HTTP
//! tools, validation, redaction, MCP and OpenAPI.

mod adf;
pub mod bridge;
pub mod channel;
pub mod credential;
pub mod delay;
pub mod expression;
pub mod file_parameters;
pub mod hook;
pub mod http_tool;
pub mod lifecycle;
pub mod manifest;
pub mod mcp;
pub mod model_api;
pub mod number;
pub mod openapi;
pub mod preset;
pub mod redaction;
pub mod replay;
pub mod resource_limits;
mod schema_marks;
#[cfg(test)]
#[path = "../../schemas/src/testing.rs"]
mod testing;
pub mod validation;
pub mod workflow;

#[cfg(test)]
use toolbus_schemas::json;
