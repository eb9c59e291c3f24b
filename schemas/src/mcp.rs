//! The bodies of the routes for MCP servers, and the names that MCP uses on the wire.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use semver::Version;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Name;
use crate::manifest::{Files, Isolation, Permissions, SideEffects, ToolSettings, is_default};
use crate::resources::Limits;
use crate::version::ToolStatus;

/// The body of `POST /v1/mcp-servers`. It has either a `command` or a `url`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct NewServer {
    /// Its tools become `NAME__TOOL`.
    pub name: String,
    /// A program that speaks MCP on stdin and stdout. It runs in a sandbox.
    #[serde(skip_serializing_if = "is_default")]
    pub command: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub files: Files,
    #[serde(skip_serializing_if = "is_default")]
    pub packages: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub image: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    /// A server that speaks streamable HTTP.
    #[serde(skip_serializing_if = "is_default")]
    pub url: Option<String>,
    /// The credential that is sent to `url`.
    #[serde(skip_serializing_if = "is_default")]
    pub credential: Option<Name>,
    #[serde(skip_serializing_if = "is_default")]
    pub permissions: Permissions,
    /// The timeout applies to each call. The other limits apply to the server's process.
    #[serde(skip_serializing_if = "is_default")]
    pub limits: Limits,
    #[serde(skip_serializing_if = "is_default")]
    pub pool: Option<Name>,
    #[serde(skip_serializing_if = "is_default")]
    pub isolation: Option<Isolation>,
    /// Each session of each caller gets a process of its own, on one worker.
    #[serde(skip_serializing_if = "is_default")]
    pub stateful: bool,
    /// Lets the server's annotations decide each tool's `side_effects` and `idempotent`.
    #[serde(skip_serializing_if = "is_default")]
    pub trust_annotations: bool,
    /// Passes the server's questions for a person or a model to the `/mcp` client that made the
    /// call.
    #[serde(skip_serializing_if = "is_default")]
    pub may_ask: bool,
    /// The tools to register, by the server's names. All when absent.
    #[serde(skip_serializing_if = "is_default")]
    pub only: Vec<String>,
    /// Manifest fields for a tool, by the server's name for it, or by `*` for all. `enabled: false`
    /// leaves it out.
    #[serde(skip_serializing_if = "is_default")]
    pub tools: ToolSettings,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ServerInfo {
    pub name: String,
    /// `stdio` or `http`.
    pub transport: String,
    pub stateful: bool,
    pub tools: Vec<ServerTool>,
    /// The server's settings as they were registered, without its files.
    pub settings: Value,
    /// The tools that this registration left out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub skipped: Vec<Skipped>,
    /// Set where this registration could not read the server's whole list.
    #[serde(default, skip_serializing_if = "is_default")]
    pub partial_listing: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ServerTool {
    pub tool_id: String,
    /// As the server names it.
    pub tool: String,
    pub version: Version,
    pub status: ToolStatus,
    pub side_effects: SideEffects,
    pub requires_approval: bool,
    /// What the server's annotations claim.
    pub suggested_side_effects: SideEffects,
    /// The change to the tool's definition that has caused it to be held.
    pub change: Option<Change>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    /// Identifies exactly this change, so that a later one cannot be accepted in its place.
    pub digest: String,
    pub differences: Vec<Difference>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Skipped {
    pub tool: String,
    pub reason: String,
}

/// The body of `POST /v1/mcp-servers/{name}/accept`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Acceptance {
    pub tool_id: String,
    pub digest: String,
}

/// The id under which the registry keeps a server.
pub fn server_id(name: &str) -> String {
    format!("{name}__")
}

/// One difference in a tool's definition. `pinned` or `now` is null if that version has no value
/// there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Difference {
    /// A JSON Pointer. It is empty for a tool that is no longer listed.
    pub at: String,
    pub pinned: Value,
    pub now: Value,
}

/// The field of `tool_context` that says which questions a call's client can answer.
pub const CLIENT_CAPABILITIES: &str = "mcp_client_capabilities";

/// The `_meta` key that holds the call's id, which makes it safe to send a request again.
pub const INVOCATION_KEY: &str = "toolbus/invocation_id";

pub const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";

pub const SESSION_HEADER: &str = "mcp-session-id";

pub const VERSION_HEADER: &str = "mcp-protocol-version";
