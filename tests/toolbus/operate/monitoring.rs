//! A real Prometheus over a running fleet, with the rules and the dashboard that are shipped.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::process::Command;
use toolbus_devstack::Port;

use super::metrics::{METRICS_KEY, scrape};
use super::{repository_path, stdout_of};
use crate::support::{Stack, eventually, http_client};

#[tokio::test]
async fn prometheus_accepts_the_metrics_and_the_rules_and_answers_every_query_of_the_dashboard() {
    let folder = repository_path("deploy/prometheus");
    // The file with the key exists only under Compose.
    stdout_of(
        Command::new("promtool")
            .args(["check", "config", "--syntax-only", "prometheus.yml"])
            .current_dir(&folder),
    )
    .await;
    stdout_of(
        Command::new("promtool")
            .args(["test", "rules", "alerts.test.yml"])
            .current_dir(&folder),
    )
    .await;

    let stack = Stack::builder()
        .workers(2)
        .set("TOOLBUS_METRICS_KEY", METRICS_KEY)
        .start()
        .await;
    let port = Port::reserve().unwrap();
    stack
        .add_logging_tool(
            "cached",
            json!({"side_effects": "pure", "cache": {"ttl_seconds": 600}}),
        )
        .await;
    stack.add_shell_tool("fails", "exit 1", json!({})).await;
    let nodes: Vec<_> = stack.workers.iter().chain([&stack.coordinator]).collect();
    let config = json!({
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [folder.join("alerts.yml")],
        "scrape_configs": [
            {
                "job_name": "toolbus",
                "authorization": {"credentials": METRICS_KEY},
                "static_configs": [
                    {"targets": Vec::from_iter(nodes.iter().map(|node| &node.url[7..]))},
                ],
            },
        ],
    });
    std::fs::write(stack.dir.path().join("prometheus.yml"), config.to_string()).unwrap();
    let mut prometheus = Command::new("prometheus");
    prometheus.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address=127.0.0.1:{}", port.number()),
    ]);
    let _prometheus = prometheus
        .current_dir(stack.dir.path())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();

    let dashboard: Value = serde_json::from_slice(
        &std::fs::read(repository_path("deploy/grafana/dashboards/toolbus.json")).unwrap(),
    )
    .unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<_> = targets
        .map(|target| {
            target["expr"]
                .as_str()
                .unwrap()
                .replace("$__rate_interval", "1m")
        })
        .collect();
    assert!(queries.len() > 20);
    for query in queries {
        let has_data = async || {
            let ask = http_client()
                .get(format!("http://127.0.0.1:{}/api/v1/query", port.number()))
                .query(&[("query", &query)]);
            let answer = async { ask.send().await.ok()?.json::<Value>().await.ok() }
                .await
                .unwrap_or_default();
            let has_data = answer["data"]["result"]
                .as_array()
                .is_some_and(|series| series.iter().any(|each| each["value"][1] != "NaN"));
            if !has_data {
                for tool_id in ["cached", "fails", "search_tools"] {
                    stack.call(tool_id, json!({"query": "a"})).await;
                }
                stack
                    .admin_request("GET", "/v1/recommendations", json!({}))
                    .await;
            }
            has_data
        };
        eventually(&query, has_data).await;
    }
    for node in nodes {
        let file = stack.dir.path().join("metrics");
        std::fs::write(&file, scrape(node, METRICS_KEY).await).unwrap();
        stdout_of(
            Command::new("promtool")
                .args(["check", "metrics"])
                .stdin(std::fs::File::open(file).unwrap()),
        )
        .await;
    }
}
