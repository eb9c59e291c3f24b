//! The endpoints for tools, their rollouts and MCP servers.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Access, PageQuery};
use crate::Manifest;
use crate::api::{
    Bundle, CacheCleared, CacheStats, Page, Registered, Removed, RolledBack, RolloutChange,
    RolloutStatus, StatusChanged, ToolDetails, ToolSummary,
};
use crate::mcp::{Acceptance, NewServer, ServerInfo};
use crate::model_api::Format;

endpoints! {
    /// Register a manifest.
    RegisterTool = POST "/v1/tools" {
        access: Access::ADMIN.or_operator(),
        audit_action: "tool.register",
        body: Manifest,
        reply: Registered,
    }

    /// Register several tools that share their files.
    RegisterBundle = POST "/v1/bundles" {
        access: Access::ADMIN.or_operator(),
        audit_action: "tool.register",
        body: Bundle,
        reply: Page<Registered>,
    }

    /// List the tools that this key may call, or give them in a model API's shape.
    ListTools = GET "/v1/tools" {
        access: Access::ANY_MEMBER.or_operator(),
        query: ToolListQuery,
        caller_fields: [agent_did, user_id, project_id],
        reply: Page<ToolSummary>,
    }

    /// Read a tool's manifest and versions.
    GetTool(id) = GET "/v1/tools/{id}" {
        access: Access::ANY_MEMBER.or_operator(),
        query: VersionQuery,
        reply: ToolDetails,
    }

    /// Read a tool's manifest with its files.
    GetManifest(id) = GET "/v1/tools/{id}/manifest" {
        access: Access::ADMIN.or_operator(),
        query: VersionQuery,
        reply: Manifest,
    }

    /// Remove a tool or a version for good.
    RemoveTool(id) = DELETE "/v1/tools/{id}" {
        access: Access::ADMIN.or_operator(),
        audit_action: "tool.remove",
        query: VersionQuery,
        reply: StatusChanged,
    }

    /// Deprecate a tool or a version.
    DeprecateTool(id) = POST "/v1/tools/{id}/deprecate" {
        access: Access::ADMIN.or_operator(),
        audit_action: "tool.deprecate",
        query: VersionQuery,
        reply: StatusChanged,
    }

    /// Refuse the calls of a tool or a version.
    DisableTool(id) = POST "/v1/tools/{id}/disable" {
        access: Access::ADMIN.or_operator(),
        audit_action: "tool.disable",
        query: VersionQuery,
        reply: StatusChanged,
    }

    /// Undo a deprecation or a disabling.
    EnableTool(id) = POST "/v1/tools/{id}/enable" {
        access: Access::ADMIN.or_operator(),
        audit_action: "tool.enable",
        query: VersionQuery,
        reply: StatusChanged,
    }

    /// Read the manifest of the tool called search.
    GetToolSearch = GET "/v1/tools/search" {
        access: Access::ANY_MEMBER.or_operator(),
        query: VersionQuery,
        reply: ToolDetails,
    }

    /// Remove the tool called search.
    RemoveToolSearch = DELETE "/v1/tools/search" {
        access: Access::ADMIN.or_operator(),
        audit_action: "tool.remove",
        query: VersionQuery,
        reply: StatusChanged,
    }

    /// Forget a tool's cached results.
    ClearCache(id) = DELETE "/v1/tools/{id}/cache" {
        access: Access::ADMIN,
        audit_action: "cache.clear",
        reply: CacheCleared,
    }

    /// Read the size and the hits of the result cache.
    GetCacheStats = GET "/v1/cache" {
        access: Access::READER,
        reply: CacheStats,
    }

    /// List the rollouts, with each version's error rate.
    ListRollouts = GET "/v1/rollouts" {
        access: Access::READER,
        reply: Page<RolloutStatus>,
    }

    /// Give a version to some callers only.
    PutRollout(id) = PUT "/v1/tools/{id}/rollout" {
        access: Access::ADMIN,
        audit_action: "rollout.put",
        body: RolloutChange,
        reply: RolloutStatus,
    }

    /// Give the newest version to every caller.
    FinishRollout(id) = DELETE "/v1/tools/{id}/rollout" {
        access: Access::ADMIN,
        audit_action: "rollout.finish",
        reply: Removed,
    }

    /// Go back to the version before.
    RollBack(id) = POST "/v1/tools/{id}/rollback" {
        access: Access::ADMIN,
        audit_action: "tool.roll_back",
        reply: RolledBack,
    }

    /// Register an MCP server and its tools.
    RegisterMcpServer = POST "/v1/mcp-servers" {
        access: Access::ADMIN,
        audit_action: "mcp_server.register",
        body: NewServer,
        reply: ServerInfo,
    }

    /// List the MCP servers.
    ListMcpServers = GET "/v1/mcp-servers" {
        access: Access::ADMIN,
        query: PageQuery,
        reply: Page<ServerInfo>,
    }

    /// Read an MCP server's tools, and the changes that hold any of them.
    GetMcpServer(name) = GET "/v1/mcp-servers/{name}" {
        access: Access::ADMIN,
        reply: ServerInfo,
    }

    /// Accept a held tool's change as a new version.
    AcceptChange(name) = POST "/v1/mcp-servers/{name}/accept" {
        access: Access::ADMIN,
        audit_action: "mcp_server.accept",
        body: Acceptance,
        reply: ServerInfo,
    }

    /// Remove an MCP server and its tools.
    RemoveMcpServer(name) = DELETE "/v1/mcp-servers/{name}" {
        access: Access::ADMIN,
        audit_action: "mcp_server.remove",
        reply: Removed,
    }
}

/// Whether a model is shown every tool, or only `search_tools` and `call_tool`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ListingMode {
    #[default]
    All,
    Search,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ToolListQuery {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cursor: String,
    pub limit: Option<u32>,
    /// Lists the tools in this model API's shape, and not as summaries.
    pub format: Option<Format>,
    pub tools: Option<ListingMode>,
    /// With `format`, true lists only the tools whose calls may have to wait for approval.
    pub may_need_approval: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct VersionQuery {
    pub version: Option<String>,
}
