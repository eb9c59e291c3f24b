//! The routes for MCP servers, for `/mcp` and for the model APIs.

use std::time::Duration;

use reqwest::header::{ACCEPT, CONTENT_TYPE};
use serde_json::Value;
use toolbus_schemas::api::Removed;
use toolbus_schemas::api::endpoints;
use toolbus_schemas::mcp::{Acceptance, NewServer, ServerInfo};
use toolbus_schemas::model_api::{Format, ToolResults};

use super::request::{fetch_all_pages, fetch_json};
use super::{Http, REGISTRATION_TIMEOUT};
use crate::{Error, Json};

/// Longer than a coordinator lets a call wait.
const MCP_TIMEOUT: Duration = Duration::from_secs(3700);

impl Http {
    pub async fn add_mcp_server(&self, server: &NewServer) -> Result<ServerInfo, Error> {
        self.request(endpoints::RegisterMcpServer)
            .timeout(2 * REGISTRATION_TIMEOUT)
            .body(server)
            .send()
            .await
    }

    pub async fn mcp_servers(&self) -> Result<Vec<ServerInfo>, Error> {
        self.request(endpoints::ListMcpServers).all_pages().await
    }

    pub async fn mcp_server(&self, name: &str) -> Result<ServerInfo, Error> {
        self.request(endpoints::GetMcpServer { name }).send().await
    }

    pub async fn accept_change(
        &self,
        server: &str,
        acceptance: &Acceptance,
    ) -> Result<ServerInfo, Error> {
        self.request(endpoints::AcceptChange { name: server })
            .body(acceptance)
            .send()
            .await
    }

    pub async fn remove_mcp_server(&self, name: &str) -> Result<Removed, Error> {
        self.request(endpoints::RemoveMcpServer { name })
            .send()
            .await
    }

    /// Sends one message to `/mcp`. The answer is JSON or a stream of events, whatever its status.
    pub async fn post_mcp(
        &self,
        query: &[(&str, String)],
        headers: &[(String, String)],
        message: String,
    ) -> Result<reqwest::Response, Error> {
        let post = self
            .request(endpoints::SpeakMcp)
            .query_pairs(query)
            .timeout(MCP_TIMEOUT)
            .untyped()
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
        let get = self
            .request(endpoints::ListTools)
            .query_pairs(&[("format", format)]);
        fetch_all_pages(get.untyped()).await
    }

    /// Runs the tool calls in a model's whole `reply`. If the answer has calls and no messages,
    /// send the same reply again.
    pub async fn run_tool_calls(&self, reply: &Json) -> Result<ToolResults, Error> {
        // The reply is sent as it is, since parsing it would round its numbers.
        fetch_json(self.request(endpoints::RunToolCalls).untyped().json(reply)).await
    }
}
