//! Search, the usage graph and recommendations.

mod graph;
mod intents;
mod neo4j;
mod search;

use serde_json::{Value, json};

use crate::support::{
    MockUpstream, OPERATOR_KEY, RecordedRequest, Stack, eventually, json_ok, merge,
};

/// The dimensions of the mock's vectors. A text scores 1 in each dimension whose word it contains.
const TOPICS: [&str; 8] = [
    "mail", "weather", "money", "file", "music", "map", "photo", "clock",
];

/// Builds Ollama's response, with vectors over the first `size` topics.
fn embeddings(seen: &RecordedRequest, size: usize) -> axum::response::Response {
    assert_eq!(seen.uri.path(), "/api/embed");
    let vector = |text: &Value| {
        let text = text.as_str().unwrap();
        let part = |topic: &&str| match text {
            _ if text.contains("nothing") => json!(0),
            _ if text.contains("broken") => Value::Null,
            _ => json!(
                f64::from(u8::from(text.contains(topic))) + 0.01 + (text.len() % 7) as f64 / 1000.0
            ),
        };
        TOPICS[..size].iter().map(part).collect::<Value>()
    };
    let body = seen.json();
    let texts = body["input"].as_array().unwrap();
    json_ok(json!({"embeddings": texts.iter().map(vector).collect::<Value>()}))
}

async fn start_with_ollama() -> (Stack, MockUpstream) {
    let ollama = MockUpstream::start(|seen| embeddings(seen, 8)).await;
    (
        Stack::builder()
            .set("OLLAMA_URL", &ollama.url)
            .set("TOOLBUS_OLLAMA_MODEL", "topics")
            .start()
            .await,
        ollama,
    )
}

fn tool_ids(answer: &Value) -> Vec<&str> {
    answer["items"]
        .as_array()
        .unwrap_or_else(|| panic!("{answer}"))
        .iter()
        .map(|item| item["tool_id"].as_str().unwrap())
        .collect()
}

fn echo_manifest(tool_id: &str, description: &str, more: Value) -> Value {
    merge(
        json!({
            "tool_id": tool_id,
            "description": description,
            "run": {"kind": "builtin", "name": "echo"},
        }),
        more,
    )
}

impl Stack {
    /// Registers an echo tool for each id and description.
    pub async fn add_described_tools(&self, tools: &[(&str, &str)]) {
        for (tool_id, description) in tools {
            self.register(echo_manifest(tool_id, description, json!({})))
                .await;
        }
    }

    async fn search(&self, key: &str, query: &str, more: Value) -> Value {
        self.http_request(
            key,
            "POST",
            "/v1/tools/search",
            merge(json!({"query": query}), more),
        )
        .await
        .1
    }

    /// Waits until every finished call has been counted in the usage graph.
    pub async fn wait_until_counted(&self) {
        eventually("counting", async || {
            self.http.search_status().await.unwrap().lag_seconds == 0.0
        })
        .await;
    }

    async fn wait_until_indexed(&self) {
        let is_done = async || {
            let status = self.http.search_status().await.unwrap();
            status.model.is_some() && status.pending == 0 && status.lag_seconds == 0.0
        };
        eventually("indexing", is_done).await;
    }

    /// Calls `tools` one after another, as `agent` in `session`.
    pub async fn call_in_session(&self, agent: &str, session: &str, tools: &[&str]) {
        for tool_id in tools {
            let response = self
                .call_as(
                    &self.key,
                    tool_id,
                    json!({"agent_context": {"agent_did": agent, "session_id": session}}),
                )
                .await;
            assert!(response.attempts > 0, "{response:?}");
        }
    }

    /// Asks for a run of a job, and returns once a run that began after the request has ended.
    pub async fn run_job(&self, name: &str) {
        let (_, asked) = self
            .http_request(OPERATOR_KEY, "POST", &format!("/v1/jobs/{name}/run"), "")
            .await;
        let wanted = asked["runs"].as_i64().unwrap() + 1;
        let has_run = async || {
            let (_, jobs) = self.http_request(OPERATOR_KEY, "GET", "/v1/jobs", "").await;
            let job = jobs["items"]
                .as_array()
                .unwrap()
                .iter()
                .find(|job| job["name"] == name)
                .unwrap()
                .clone();
            let due_at: chrono::DateTime<chrono::Utc> =
                job["due_at"].as_str().unwrap().parse().unwrap();
            job["runs"].as_i64().unwrap() >= wanted
                && due_at > chrono::Utc::now() + chrono::TimeDelta::minutes(1)
        };
        eventually(name, has_run).await;
    }
}
