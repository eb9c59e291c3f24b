//! The rules of MCP, without I/O: server registration, pinned tool definitions, HTTP headers, and
//! results as a model reads them.

mod headers;
mod pin;
mod present;
mod server;
mod shorten;

pub use headers::mirrored_headers;
pub use pin::{ListedTool, ToolListing, differences, pin_of, suggested_side_effects};
pub use present::{ModelContent, input_schema, is_image_for_models};
pub use server::{read_server, server_manifest, tool_manifest};
