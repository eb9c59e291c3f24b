//! The routes for MCP servers, for `/mcp` and for the model APIs.

use std::time::Duration;

use reqwest::Method;
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use serde_json::Value;
use toolbus_schemas::api::Removed;
use toolbus_schemas::mcp::{Acceptance, NewServer, ServerInfo};
use toolbus_schemas::model_api::{Format, ToolResults};

use super::{Http, REGISTRATION_TIMEOUT, send};
use crate::{Error, Json};

/// Longer than a coordinator lets a call wait.
const MCP_TIMEOUT: Duration = Duration::from_secs(3700);

impl Http {
    pub async fn add_mcp_server(&self, server: &NewServer) -> Result<ServerInfo, Error> {
        send(
            self.request(Method::POST, &["v1", "mcp-servers"])
                .timeout(2 * REGISTRATION_TIMEOUT)
                .json(server),
        )
        .await
    }

    pub async fn mcp_servers(&self) -> Result<Vec<ServerInfo>, Error> {
        self.fetch_all_pages(&["mcp-servers"], &()).await
    }

    pub async fn mcp_server(&self, name: &str) -> Result<ServerInfo, Error> {
        send(self.request(Method::GET, &["v1", "mcp-servers", name])).await
    }

    pub async fn accept_change(
        &self,
        server: &str,
        acceptance: &Acceptance,
    ) -> Result<ServerInfo, Error> {
        send(
            self.request(Method::POST, &["v1", "mcp-servers", server, "accept"])
                .json(acceptance),
        )
        .await
    }

    pub async fn remove_mcp_server(&self, name: &str) -> Result<Removed, Error> {
        send(self.request(Method::DELETE, &["v1", "mcp-servers", name])).await
    }

    /// Sends one message to `/mcp`. The answer is JSON or a stream of events, whatever its status.
    pub async fn post_mcp(
        &self,
        query: &[(&str, String)],
        headers: &[(String, String)],
        message: String,
    ) -> Result<reqwest::Response, Error> {
        let post = self
            .request(Method::POST, &["mcp"])
            .query(query)
            .timeout(MCP_TIMEOUT)
            .body(message);
        let post = post
            .header(CONTENT_TYPE, "application/json")
            .header(ACCEPT, "application/json, text/event-stream");
        headers
            .iter()
            .fold(post, |post, (name, value)| post.header(name, value))
            .send()
            .await
            .map_err(Error::Http)
    }

    /// Returns the tools that this key may call, in the form of a model request's `tools`.
    pub async fn tools_for_model(&self, format: Format) -> Result<Vec<Value>, Error> {
        self.fetch_all_pages(&["tools"], &[("format", format)])
            .await
    }

    /// Runs the tool calls in a model's whole `reply`. If the answer has calls and no messages,
    /// send the same reply again.
    pub async fn run_tool_calls(&self, reply: &Json) -> Result<ToolResults, Error> {
        send(
            self.request(Method::POST, &["v1", "tool-calls"])
                .json(reply),
        )
        .await
    }
}
