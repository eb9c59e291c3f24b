//! Who shares a server's process, how long it lives, and what its failure costs the others.

use std::collections::HashSet;

use futures::future::join_all;
use serde_json::json;
use toolbus_client::{Code, Request};

use super::stdio::structured_content;
use crate::support::{Stack, assert_success, code, count_processes_with, eventually, merge};

#[tokio::test]
async fn a_session_stays_with_one_process_across_three_workers_and_its_loss_is_reported_once() {
    let stack = Stack::builder()
        .workers(3)
        .set("TOOLBUS_LEASE_SECONDS", 6)
        .start()
        .await;
    stack.add_simple_server(json!({"stateful": true})).await;
    let call = async |session: &str, steps| {
        stack
            .call_as(
                &stack.key,
                "s__t",
                json!({"session_id": session, "parameters": {"steps": steps}}),
            )
            .await
    };
    let mut processes = HashSet::new();
    for session in ["one", "two"] {
        let answers: Vec<_> = join_all((0..12).map(|_| call(session, json!([]))))
            .await
            .iter()
            .map(structured_content)
            .collect();
        processes.extend(answers.iter().map(|answer| answer["process"].to_string()));
        assert_eq!(
            structured_content(&call(session, json!([])).await)["calls"],
            13
        );
    }
    assert_eq!(processes.len(), 2);

    assert_eq!(
        code(&call("one", json!([["exit"]])).await),
        Code::OUTCOME_UNKNOWN
    );
    let lost = call("one", json!([])).await;
    assert_eq!((code(&lost), lost.attempts), (Code::SESSION_LOST, 0));
    assert_eq!(
        structured_content(&call("one", json!([])).await)["calls"],
        1
    );
    assert_eq!(
        structured_content(&call("two", json!([])).await)["calls"],
        14
    );

    join_all(stack.workers.iter().map(|worker| worker.kill())).await;
    let _successor = stack.add_node("worker", &[]).await;
    assert_eq!(code(&call("two", json!([])).await), Code::SESSION_LOST);
    assert_eq!(
        structured_content(&call("two", json!([])).await)["calls"],
        1
    );
}

#[tokio::test]
async fn each_users_credential_has_its_own_process_and_is_never_shown() {
    let stack = Stack::start().await;
    for (user_id, token) in [(None, "the tenant's"), (Some("u1"), "the first user's own")] {
        stack
            .put_api_credential("api.example", json!({"token": token, "user_id": user_id}))
            .await;
    }
    let mut server = stack.scripted_server("s", json!({}));
    server["permissions"]["credentials"] = json!([{"name": "api", "env": "TOKEN", "expose": true}]);
    stack.add_simple_server(server).await;
    let key = stack.new_key(json!({"act_for_users": true})).await;
    let mut seen = Vec::new();
    for user_id in ["u1", "u2", "u3"] {
        let answer = structured_content(
            &stack
                .call_as(
                    &key,
                    "s__t",
                    json!({"user_id": user_id, "parameters": {"steps": [["env", "TOKEN"]]}}),
                )
                .await,
        );
        assert!(
            !answer["env"].as_str().unwrap().contains("the "),
            "{answer}"
        );
        seen.push((answer["length"].clone(), answer["calls"].clone()));
    }
    assert_eq!(json!(seen), json!([[20, 1], [12, 1], [12, 2]]));
}

#[tokio::test]
async fn processes_are_bounded_never_shared_between_tenants_and_stopped_when_idle() {
    let mut stack = Stack::builder().set("TOOLBUS_MCP_SERVERS", 1).start().await;
    stack.add_simple_server(json!({})).await;
    let other = stack
        .new_key(json!({"tenant_id": "other", "role": "admin"}))
        .await;
    stack
        .http_as(&other)
        .add_mcp_server(&serde_json::from_value(stack.scripted_server("s", json!({}))).unwrap())
        .await
        .unwrap();
    for key in [&stack.key, &other, &stack.key] {
        assert_eq!(
            structured_content(&stack.call_as(key, "s__t", json!({})).await)["calls"],
            1
        );
        eventually("one process is left", async || {
            count_processes_with(&stack.process_marker()) == 1
        })
        .await;
    }
    stack.workers[0].signal(rustix::process::Signal::TERM);
    stack.wait_until_no_tool_runs().await;
    stack.workers[0] = stack
        .add_node("worker", &[("TOOLBUS_MCP_IDLE_SECONDS", "1")])
        .await;
    assert_success(&stack.call_scripted_tool(json!([])).await);
    stack.wait_until_no_tool_runs().await;
}

#[tokio::test]
async fn a_server_that_hangs_or_cannot_start_holds_up_no_other() {
    let stack = Stack::builder().set("TOOLBUS_CONCURRENCY", 2).start().await;
    stack.add_simple_server(json!({})).await;
    let mut hanging = stack.scripted_server("hanging", json!({}));
    hanging["env"] = merge(hanging["env"].take(), json!({"MAY_HANG": "1"}));
    stack.add_server(hanging).await;
    stack.touch("hang");
    let waiting =
        join_all((0..3).map(|_| stack.submit(Request::new("hanging__t", json!({}))))).await;
    stack.wait_until_waiting_for(&waiting[0], "upstream").await;
    assert_success(&stack.call_scripted_tool(json!([])).await);
    assert_eq!(stack.http.tools().await.unwrap().len(), 7);
    std::fs::remove_file(stack.effects.path().join("hang")).unwrap();
    for id in &waiting {
        assert_eq!(stack.wait_for_outcome(id).await.attempts, 1);
        stack
            .events
            .assert_event_kinds(id, &["started", "completed"])
            .await;
    }

    let broken =
        json!({"name": "broken", "command": ["sh", "-c", "echo no token was given >&2; exit 2"]});
    let (status, refusal) = stack
        .http_request(&stack.key, "POST", "/v1/mcp-servers", broken)
        .await;
    assert!(
        status == 502
            && refusal["error"]["message"]
                .as_str()
                .unwrap()
                .ends_with("code 2: no token was given"),
        "{refusal}"
    );
    assert_eq!(
        stack.command_json(&["mcp", "list"]).await["items"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[tokio::test]
async fn a_session_is_neither_entered_by_naming_its_user_nor_crowded_out_by_another_tenant() {
    let stack = Stack::builder().set("TOOLBUS_MCP_SERVERS", 4).start().await;
    stack.add_simple_server(json!({"stateful": true})).await;
    let verified = stack.new_key(json!({"user_id": "u"})).await;
    let other = stack
        .new_key(json!({"tenant_id": "other", "role": "admin"}))
        .await;
    stack
        .http_as(&other)
        .add_mcp_server(
            &serde_json::from_value(stack.scripted_server("s", json!({"stateful": true}))).unwrap(),
        )
        .await
        .unwrap();
    for calls in 1..=2 {
        for key in [&verified, &stack.key] {
            let response = stack.call_as(key, "s__t", json!({"user_id": "u"})).await;
            assert_eq!(structured_content(&response)["calls"], calls);
        }
        for session in 0..4 {
            structured_content(
                &stack
                    .call_as(
                        &other,
                        "s__t",
                        json!({"session_id": format!("{calls}-{session}")}),
                    )
                    .await,
            );
        }
    }
}
