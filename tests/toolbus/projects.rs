//! Projects: their tools, members, limits and usage.

use serde_json::json;
use toolbus_client::{Code, Status};

use crate::support::{Stack, code, code_or_status, result};

#[tokio::test]
async fn a_project_allows_its_tools_to_its_members_before_the_cache() {
    let stack = Stack::start().await;
    let cached = json!({"side_effects": "pure", "cache": {"scope": "tenant"}});
    stack
        .add_shell_tool("github__whoami", r#"cat "$TOOLBUS_CONTEXT""#, cached)
        .await;
    let [key, acting] = [
        stack.new_key(json!({})).await,
        stack.new_key(json!({"act_for_users": true})).await,
    ];
    let bound = stack.new_key(json!({"project_id": "billing"})).await;
    let outcome =
        async |key: &str, more| code_or_status(&stack.call_as(key, "github__whoami", more).await);
    let billing = || json!({"project_id": "billing"});
    assert_eq!(
        outcome(&bound, json!({})).await,
        Err(Code::NOT_ALLOWED),
        "a key's project must exist"
    );
    assert_eq!(
        outcome(&key, billing()).await,
        Ok(Status::Success),
        "without any project, a name is a label"
    );
    stack.command_json(&["project", "set", "billing"]).await;
    assert_eq!(
        outcome(&key, json!({"project_id": "biling"})).await,
        Err(Code::NOT_ALLOWED),
        "a mistyped name escapes no rule"
    );
    assert_eq!(
        outcome(&key, billing()).await,
        Err(Code::NOT_ALLOWED),
        "a new project allows no tool"
    );
    stack
        .command_json(&["project", "allow", "billing", "github__*"])
        .await;
    assert_eq!(
        result(&stack.call_as(&key, "github__whoami", billing()).await)["project_id"],
        "billing"
    );
    assert_eq!(
        code(&stack.call_as(&key, "echo", billing()).await),
        Code::NOT_ALLOWED
    );

    stack
        .command_json(&["project", "add-member", "billing", "--agent", "clerk"])
        .await;
    stack
        .command_json(&["project", "add-member", "billing", "--user", "u7"])
        .await;
    let minted = stack
        .http_request(&key, "POST", "/v1/tokens", billing())
        .await
        .1;
    for (key, more, expected) in [
        (key.as_str(), billing(), Err(Code::NOT_ALLOWED)),
        (
            &key,
            json!({"project_id": "billing", "agent_did": "clerk"}),
            Ok(Status::Success),
        ),
        (
            &key,
            json!({"project_id": "billing", "user_id": "u7"}),
            Err(Code::NOT_ALLOWED),
        ),
        (
            &acting,
            json!({"project_id": "billing", "user_id": "u7"}),
            Ok(Status::Success),
        ),
        (&bound, json!({}), Ok(Status::Success)),
        (
            minted["token"].as_str().unwrap(),
            json!({}),
            Err(Code::NOT_ALLOWED),
        ),
        (&key, json!({}), Ok(Status::Success)),
    ] {
        assert_eq!(outcome(key, more.clone()).await, expected, "{more}");
    }
    stack
        .command_json(&["tenant", "--require-project", "true"])
        .await;
    assert_eq!(
        [
            outcome(&key, json!({})).await,
            outcome(&key, json!({"project_id": "a label"})).await
        ],
        [Err(Code::NOT_ALLOWED); 2]
    );
    stack
        .command_json(&["project", "disallow", "billing", "github__*"])
        .await;
    assert_eq!(outcome(&bound, json!({})).await, Err(Code::NOT_ALLOWED));
}

#[tokio::test]
async fn a_rate_limit_and_a_quota_hold_across_coordinators_and_usage_is_counted_once() {
    let stack = Stack::start().await;
    stack
        .command_json(&["project", "set", "p", "--rate-limit", "10/3600"])
        .await;
    stack.command_json(&["project", "allow", "p", "echo"]).await;
    let _second = stack.add_node("coordinator", &[]).await;
    let call = async |id: u32| {
        stack
            .call_as(
                &stack.key,
                "echo",
                json!({"invocation_id": id, "project_id": "p", "agent_did": "a"}),
            )
            .await
    };
    let answers = futures::future::join_all((0..30).map(call)).await;
    let refused: Vec<_> = answers
        .iter()
        .filter_map(|response| response.error.as_ref())
        .collect();
    assert_eq!(refused.len(), 20);
    assert_eq!(refused[0].code, Code::RATE_LIMITED);
    assert!(refused[0].retryable);
    assert!(refused[0].details["retry_after_ms"].as_u64().unwrap() > 3_000_000);
    let granted = answers
        .iter()
        .position(|response| response.error.is_none())
        .unwrap();
    assert_eq!(
        code_or_status(&call(granted as u32).await),
        Ok(Status::Success),
        "a repeat is no new call"
    );

    let usage = stack.command_json(&["project", "usage", "p"]).await;
    let calls: i64 = usage["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|day| day["calls"].as_i64().unwrap())
        .sum();
    assert_eq!(
        json!([
            calls,
            usage["items"][0]["tool_id"],
            usage["items"][0]["agent_did"]
        ]),
        json!([10, "echo", "a"])
    );

    stack
        .command_json(&[
            "project",
            "set",
            "p",
            "--rate-limit",
            "none",
            "--daily-quota",
            "0",
        ])
        .await;
    let (status, spent) = stack
        .http_request(
            &stack.key,
            "POST",
            "/v1/executions",
            json!({"tool_id": "echo", "project_id": "p"}),
        )
        .await;
    assert_eq!(status, 429);
    assert_eq!(spent["error"]["details"]["limit"], json!("daily_quota"));
}
