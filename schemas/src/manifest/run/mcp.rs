//! The `run` of an MCP server, and of each of its tools.

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use uuid::Uuid;

use super::program::Program;
use crate::{Name, words};

/// Manifest fields to override, keyed by the server's name for a tool, or by `*` for all tools.
pub type ToolSettings = BTreeMap<String, Map<String, Value>>;

/// An MCP server. The registry stores it as the hidden tool `NAME__`, and calling that tool lists
/// the server's tools. Its files, packages and versions therefore work as a tool's do, and only a
/// worker ever starts it.
#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    /// Exactly one of `program` and `remote` is set.
    pub program: Option<Program>,
    pub remote: Option<Remote>,
    pub stateful: bool,
    pub trust_annotations: bool,
    pub may_ask: bool,
    pub only: Vec<String>,
    pub tools: ToolSettings,
}

impl Server {
    /// Whether the tool of this name is to be registered.
    pub fn includes_tool(&self, tool: &str) -> bool {
        let enabled = [tool, "*"]
            .into_iter()
            .find_map(|name| self.tools.get(name)?.get("enabled")?.as_bool());
        enabled.unwrap_or(true)
            && (self.only.is_empty() || self.only.iter().any(|name| name == tool))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Remote {
    pub url: String,
    pub credential: Option<Name>,
}

/// One tool of an MCP server. It copies the server's settings that admission needs.
#[derive(Clone, Debug, PartialEq)]
pub struct McpTool {
    pub server: Name,
    /// The server's own name for the tool.
    pub tool: String,
    /// The version of the server that listed this tool.
    pub server_ref: Uuid,
    pub remote: Option<Remote>,
    pub stateful: bool,
    pub trust_annotations: bool,
    pub annotations: Option<Value>,
}

words! {
    #[derive(Default)]
    McpTasks {
        Never = "never",
        /// Returns a task after a few seconds, or at once if the call is waiting for approval.
        #[default]
        WhenSlow = "when_slow",
        Always = "always",
        /// Always returns a task, and refuses clients that do not support tasks.
        Required = "required",
    }
}
