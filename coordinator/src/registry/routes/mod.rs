//! The routes for tools, their rollouts and MCP servers.

pub(crate) mod mcp_servers;
pub(crate) mod rollouts;
pub(crate) mod tools;
