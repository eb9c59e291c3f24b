//! An MCP server whose behaviour a test scripts, and a minimal client of `/mcp`.

use serde_json::{Value, json};
use toolbus_client::schemas::json::Tree;
use toolbus_client::schemas::sse::SseDecoder;
use toolbus_client::{Http, Response};
use toolbus_core::mcp::mirrored_headers;

use super::{Stack, merge};

/// Builds an entry of `tools/list`, with the fields of `more` overriding the defaults.
pub fn tool_listing(name: &str, more: Value) -> Value {
    merge(
        json!({"name": name, "description": "For a test.", "inputSchema": {"type": "object"}}),
        more,
    )
}

impl Stack {
    /// Sets the tools that every scripted server of this stack lists from now on.
    pub fn set_listed_tools(&self, tools: &[Value]) {
        let fresh = self.effects.path().join("fresh");
        let path = self.effects.path().join("tools.json");
        std::fs::write(&fresh, json!(tools).to_string())
            .and_then(|()| std::fs::rename(fresh, path))
            .unwrap();
    }

    /// Builds the definition of a server that runs `tests/partners/scripted.py`.
    pub fn scripted_server(&self, name: &str, more: Value) -> Value {
        let dir = self.effects.path();
        let usual = json!({
            "name": name,
            "command": ["python3", "server.py", self.process_marker()],
            "packages": ["python=3.12"],
            "env": {"DIR": dir},
            "files": {"server.py": include_str!("../../partners/scripted.py")},
            "permissions": {"filesystem": [{"path": dir, "mode": "rw"}]},
            "limits": {"timeout_seconds": 300},
        });
        merge(usual, more)
    }

    /// Registers a server. This uses the real client, since installing packages may outlast the
    /// timeout of a plain request.
    pub async fn add_server(&self, server: Value) -> Value {
        json!(
            self.http
                .add_mcp_server(&serde_json::from_value(server).unwrap())
                .await
                .unwrap()
        )
    }

    /// Registers the scripted server `s`, with the single tool `s__t`.
    pub async fn add_simple_server(&self, more: Value) {
        self.set_listed_tools(&[tool_listing("t", json!({}))]);
        self.add_server(self.scripted_server("s", more)).await;
    }

    /// Calls the tool `s__t`, whose server then performs `steps`.
    pub async fn call_scripted_tool(&self, steps: Value) -> Response {
        self.call("s__t", json!({"steps": steps})).await
    }
}

/// A minimal MCP client. It speaks revision 2026-07-28, or the previous revision if `session` is
/// set.
#[derive(Clone)]
pub struct McpClient {
    pub http: Http,
    pub capabilities: Value,
    pub session: Option<&'static str>,
    pub query: Vec<(&'static str, String)>,
}

impl McpClient {
    pub fn new(http: &Http) -> Self {
        Self {
            http: http.clone(),
            capabilities: json!({}),
            session: None,
            query: Vec::new(),
        }
    }

    pub async fn post(&self, method: &str, mut params: Value) -> reqwest::Response {
        let mut headers = vec![(
            "mcp-protocol-version".to_owned(),
            self.session
                .map_or("2026-07-28", |_| "2025-11-25")
                .to_owned(),
        )];
        headers.extend(
            self.session
                .map(|session| ("mcp-session-id".to_owned(), session.to_owned())),
        );
        if self.session.is_none() {
            params["_meta"]["io.modelcontextprotocol/protocolVersion"] = "2026-07-28".into();
            params["_meta"]["io.modelcontextprotocol/clientCapabilities"] =
                self.capabilities.clone();
            headers.extend(mirrored_headers(method, &Tree::from(&params), None));
        }
        let mut message = json!({"jsonrpc": "2.0", "method": method, "params": params});
        if !method.starts_with("notifications/") {
            message["id"] = 1.into();
        }
        // A `Value` cannot hold this number, so tests write `"HUGE"` for it.
        self.http
            .post_mcp(
                &self.query,
                &headers,
                message
                    .to_string()
                    .replace(r#""HUGE""#, "18446744073709551617"),
            )
            .await
            .unwrap()
    }

    /// Sends a request, and returns the response's `result`, or else its `error`.
    pub async fn request(&self, method: &str, params: Value) -> Value {
        let text = self.post(method, params).await.text().await.unwrap();
        let events = SseDecoder::default().feed_data(text.as_bytes());
        let last = events.last().map_or(text.as_bytes(), Vec::as_slice);
        let message: Value = serde_json::from_slice(last).unwrap_or_else(|_| panic!("{text}"));
        message.get("result").unwrap_or(&message["error"]).clone()
    }

    pub async fn call(&self, name: &str, arguments: Value) -> Value {
        self.request("tools/call", json!({"name": name, "arguments": arguments}))
            .await
    }
}
