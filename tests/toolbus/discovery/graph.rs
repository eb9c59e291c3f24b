//! The usage graph, recommendations, experiments and the scheduled jobs.

use lapin::BasicProperties;
use serde_json::{Value, json};
use toolbus_client::Code;

use super::{echo_manifest, start_with_ollama, tool_ids};
use crate::support::{Stack, assert_success, code};

impl Stack {
    /// Returns a tool's edges, each written as `SOURCE KIND TARGET CALLS`.
    async fn edges(&self, tool_id: &str) -> Vec<String> {
        let edges = self.http.tool_usage(tool_id).await.unwrap().edges;
        edges
            .iter()
            .map(|edge| {
                format!(
                    "{} {} {} {}",
                    edge.source, edge.kind, edge.target, edge.calls
                )
            })
            .collect()
    }

    async fn recommendations(&self, key: &str, query: &str) -> Value {
        self.http_request(key, "GET", &format!("/v1/recommendations?{query}"), "")
            .await
            .1
    }
}

#[tokio::test]
async fn each_call_counts_once_whatever_is_replayed_and_whoever_counts() {
    let stack = Stack::start().await;
    let second = stack.add_node("coordinator", &[]).await;
    stack
        .add_described_tools(&[("a", "First."), ("b", "Second.")])
        .await;
    stack
        .call_in_session("ann", "s1", &["a", "b", "b", "a"])
        .await;
    stack.wait_until_counted().await;
    stack.call_in_session("ann", "s1", &["b"]).await;
    stack.call_in_session("bob", "s2", &["b"]).await;
    let steps = json!({
        "x": {"tool_id": "a"},
        "y": {"tool_id": "b", "depends_on": "x"},
        "z": {"tool_id": "echo", "depends_on": "y", "when": false},
    });
    let workflow = json!({
        "invocation_id": "w",
        "parameters": {"steps": steps},
        "agent_context": {"session_id": "s3"},
    });
    assert_success(
        &stack
            .call_as(&stack.key, "workflow", workflow.clone())
            .await,
    );
    assert_eq!(
        code(&stack.call("b", json!(7)).await),
        Code::SCHEMA_VIOLATION
    );
    stack
        .add_shell_tool(
            "fails",
            "exit 1",
            json!({"side_effects": "pure", "fallback": "echo"}),
        )
        .await;
    for id in ["first", "second"] {
        let repeated = json!({"invocation_id": id, "idempotency_key": "k"});
        assert_success(&stack.call_as(&stack.key, "fails", repeated).await);
    }
    stack.wait_until_counted().await;
    assert_eq!(
        stack.edges("b").await,
        [
            "ann uses b 3",
            "bob uses b 1",
            "b followed_by a 1",
            "a followed_by b 2",
            "b depends_on a 1"
        ]
    );
    for (tool_id, expected) in [("fails", [1, 1]), ("echo", [1, 0])] {
        let days = stack.http.tool_usage(tool_id).await.unwrap().days;
        assert_eq!(
            Vec::from_iter(days.iter().flat_map(|day| [day.calls, day.failures])),
            expected,
            "{tool_id}"
        );
    }
    let before = stack.http.tool_usage("b").await.unwrap();
    assert_eq!(before.days.iter().map(|day| day.calls).sum::<i64>(), 5);

    for event in stack.events.distinct_events() {
        let key = event["type"].as_str().unwrap();
        let body = event.to_string();
        stack
            .amqp
            .publish_to(
                &stack.topology.events_exchange,
                key,
                body.as_bytes(),
                BasicProperties::default(),
            )
            .await;
    }
    stack.call_as(&stack.key, "workflow", workflow).await;
    stack
        .execute_sql("UPDATE executions SET due_at = now()")
        .await;
    crate::support::eventually("announcing again", async || {
        stack.count_executions("due_at IS NOT NULL").await == 0
    })
    .await;
    second.kill().await;
    stack.wait_until_counted().await;
    assert_eq!(stack.http.tool_usage("b").await.unwrap(), before);
}

#[tokio::test]
async fn recommendations_weigh_success_give_reasons_and_keep_to_the_callers_tools() {
    let (stack, _ollama) = start_with_ollama().await;
    stack
        .add_described_tools(&[
            ("open", "Opens a file."),
            ("good", "Sends mail."),
            ("twin", "Also sends mail."),
        ])
        .await;
    stack
        .register(echo_manifest(
            "close",
            "Stops the clock.",
            json!({"requires": ["open"]}),
        ))
        .await;
    stack.add_shell_tool("flaky", "exit 1", json!({})).await;
    for (number, next) in ["flaky", "flaky", "flaky", "good", "good"]
        .into_iter()
        .enumerate()
    {
        stack
            .call_in_session("ann", &format!("s{number}"), &["open", next])
            .await;
    }
    stack.wait_until_indexed().await;
    let after = stack
        .command_json(&["tool", "recommend", "--after", "open"])
        .await;
    assert_eq!(tool_ids(&after), ["close", "good", "flaky"], "{after}");
    let reasons: Vec<_> = after["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|item| &item["reason"])
        .collect();
    assert_eq!(
        reasons,
        [
            "requires open",
            "followed open 2 times in a session",
            "followed open 3 times in a session"
        ]
    );
    assert_eq!(after["items"][2]["success_rate"], 0.0);
    assert_eq!(
        tool_ids(
            &stack
                .recommendations(&stack.key, "after=open&ranking=relevant")
                .await
        )[0],
        "flaky"
    );
    assert_eq!(
        tool_ids(&stack.recommendations(&stack.key, "agent_did=ann").await)[0],
        "open"
    );
    assert_eq!(
        tool_ids(
            &stack
                .recommendations(&stack.key, "agent_did=new&limit=1")
                .await
        ),
        ["open"]
    );
    assert_eq!(
        tool_ids(&stack.recommendations(&stack.key, "similar_to=good").await)[0],
        "twin"
    );
    assert_eq!(
        tool_ids(
            &stack
                .recommendations(&stack.key, "context=which+file")
                .await
        )[0],
        "open"
    );

    stack
        .register(echo_manifest(
            "better",
            "Draws a map.",
            json!({"replaces": ["good"]}),
        ))
        .await;
    let similar = stack.recommendations(&stack.key, "similar_to=good").await;
    assert_eq!(tool_ids(&similar)[0], "better");
    assert_eq!(similar["items"][0]["reason"], json!("replaces good"));
    let narrow = stack
        .new_key(json!({"tools": ["open", "flaky", "better"], "agent_did": "bob"}))
        .await;
    assert_eq!(
        tool_ids(&stack.recommendations(&narrow, "after=open").await),
        ["flaky"]
    );
    for (query, expected) in [
        ("after=good", Code::TOOL_NOT_FOUND),
        ("after=absent", Code::TOOL_NOT_FOUND),
        ("agent_did=ann", Code::INVALID_TOKEN),
        ("limit=x", Code::MALFORMED),
    ] {
        assert_eq!(
            stack.recommendations(&narrow, query).await["error"]["code"],
            json!(expected),
            "{query}"
        );
    }

    stack.wait_until_indexed().await;
    stack.run_job("relate").await;
    assert!(
        stack
            .edges("twin")
            .await
            .contains(&"twin similar_to good 0".to_owned())
    );
    stack
        .register(echo_manifest("close", "Needs no other tool.", json!({})))
        .await;
    stack
        .admin_request("DELETE", "/v1/tools/twin", json!({}))
        .await;
    stack.wait_until_indexed().await;
    stack
        .execute_sql(
            "UPDATE edges SET weighed_at = now() - CASE \
             WHEN target = 'flaky' THEN interval '100 d' ELSE interval '14 d' END",
        )
        .await;
    stack.run_job("decay").await;
    let left = stack.http.tool_usage("good").await.unwrap().edges;
    assert_eq!(
        Vec::from_iter(
            left.iter()
                .map(|edge| (edge.source.as_str(), edge.weight.round()))
        ),
        [("ann", 1.0), ("open", 1.0), ("better", 1.0)]
    );
    assert_eq!(
        tool_ids(&stack.recommendations(&stack.key, "after=open").await),
        ["better", "good"]
    );
}

#[tokio::test]
async fn a_project_sees_which_of_two_rankings_is_followed_more() {
    let stack = Stack::start().await;
    stack
        .add_described_tools(&[("a", "First."), ("b", "Second.")])
        .await;
    stack.call_in_session("ann", "s", &["a", "b"]).await;
    stack.wait_until_counted().await;
    stack.command_json(&["project", "set", "p"]).await;
    stack.command_json(&["project", "allow", "p", "*"]).await;
    stack
        .command_json(&["project", "experiment", "p", "fast", "reliable"])
        .await;
    let mut expected = [[0, 0], [0, 0]];
    for agent in (0..200).map(|number| format!("agent-{number}")) {
        if expected.iter().all(|[offered, _]| *offered >= 20) {
            break;
        }
        let query = format!("after=a&project_id=p&agent_did={agent}");
        let ranking = stack.recommendations(&stack.key, &query).await["ranking"].clone();
        let arm = usize::from(ranking == "reliable");
        let context = json!({"agent_context": {"agent_did": agent, "project_id": "p"}});
        for _ in 0..2 {
            stack
                .call_as(&stack.key, ["echo", "b"][arm], context.clone())
                .await;
        }
        assert_eq!(
            stack.recommendations(&stack.key, &query).await["ranking"],
            ranking
        );
        expected[arm] = [expected[arm][0] + 2, expected[arm][1] + arm];
    }
    stack.wait_until_counted().await;
    let report = stack
        .command_json(&["project", "experiment", "p", "fast", "reliable"])
        .await;
    assert_eq!(
        json!([0, 1].map(|arm| [
            &report["arms"][arm]["offered"],
            &report["arms"][arm]["followed"]
        ])),
        json!(expected)
    );
    assert_eq!(report["leader"], "reliable");
    stack
        .command_json(&["project", "experiment", "p", "--end"])
        .await;
    assert_eq!(
        stack
            .recommendations(&stack.key, "project_id=p&agent_did=a")
            .await["ranking"],
        "balanced"
    );
    stack
        .command_json(&["project", "set", "p", "--off", "recommendations"])
        .await;
    assert_eq!(
        stack.recommendations(&stack.key, "project_id=p").await["error"]["code"],
        json!(Code::NOT_ALLOWED)
    );
}

#[tokio::test]
async fn one_coordinator_at_a_time_runs_the_advice_job() {
    let stack = Stack::start().await;
    let _second = stack.add_node("coordinator", &[]).await;
    stack
        .add_logging_tool("same", json!({"side_effects": "pure"}))
        .await;
    stack
        .add_shell_tool(
            "slow",
            "sleep 60",
            json!({"limits": {"timeout_seconds": 0.2}}),
        )
        .await;
    stack
        .add_described_tools(&[("idle", "Never called.")])
        .await;
    stack
        .call_in_session("ann", "s", &[&["same"; 10][..], &["slow"; 3]].concat())
        .await;
    stack.wait_until_counted().await;
    stack
        .execute_sql("UPDATE search_entries SET since = now() - interval '31 d'")
        .await;
    stack.run_job("advise").await;
    let advice = stack.command_json(&["tool", "advice"]).await;
    let kinds: Vec<_> = advice["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|item| &item["kind"])
        .collect();
    assert_eq!(tool_ids(&advice), vec!["same", "slow", "idle"]);
    assert_eq!(json!(kinds), json!(["cache", "timeout", "unused"]));

    let runs = async || -> i64 {
        sqlx::query_scalar("SELECT runs FROM jobs WHERE name = 'advise'")
            .fetch_one(&mut stack.database().await)
            .await
            .unwrap()
    };
    let before = runs().await;
    // This leaves the job as it would be if the coordinator that held it had died.
    stack
        .execute_sql(
            "UPDATE jobs SET holder = gen_random_uuid(), held_until = now() + interval \
             '1 s' WHERE name = 'advise'",
        )
        .await;
    stack.run_job("advise").await;
    assert_eq!(runs().await, before + 1);
}
