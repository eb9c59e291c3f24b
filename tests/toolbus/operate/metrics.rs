//! Who may read the metrics that name tenants' tools.

use serde_json::json;

use crate::support::{Node, OPERATOR_KEY, Stack, assert_success, http_client};

pub(super) const METRICS_KEY: &str = "the key of the operator's Prometheus";

pub(super) async fn scrape(node: &Node, key: &str) -> String {
    let response = http_client()
        .get(format!("{}/metrics", node.url))
        .bearer_auth(key)
        .send()
        .await
        .unwrap();
    response.error_for_status().unwrap().text().await.unwrap()
}

#[tokio::test]
async fn only_a_reader_with_the_metrics_key_sees_the_names_of_tools() {
    // An empty key is what Compose passes for one that is not set.
    let stack = Stack::builder()
        .set("TOOLBUS_METRICS_KEY", "")
        .start()
        .await;
    let keyed = stack
        .add_node(
            "worker",
            &[
                ("TOOLBUS_METRICS_KEY", METRICS_KEY),
                ("TOOLBUS_POOLS", "other"),
            ],
        )
        .await;
    for (tool_id, pool) in [("merger_plans", "default"), ("merger_terms", "other")] {
        stack.add_logging_tool(tool_id, json!({"pool": pool})).await;
        assert_success(&stack.call(tool_id, json!({})).await);
    }
    for node in [&stack.coordinator, &stack.workers[0], &keyed] {
        let mut pages = vec![node.get("/metrics").await];
        for key in ["", &stack.key, OPERATOR_KEY] {
            pages.push(scrape(node, key).await);
        }
        for page in pages {
            assert!(
                page.contains("toolbus_ready") && !page.contains("merger"),
                "{page}"
            );
        }
    }
    assert!(
        !scrape(&stack.workers[0], METRICS_KEY)
            .await
            .contains("merger")
    );
    assert!(
        scrape(&keyed, METRICS_KEY)
            .await
            .contains(r#"toolbus_tool_attempts_total{tool="merger_terms""#)
    );
}
