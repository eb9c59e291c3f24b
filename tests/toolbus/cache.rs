//! The result cache.

use serde_json::{Value, json};
use toolbus_client::{Code, Json, Request};

use crate::support::{Stack, TEST_TIMEOUT, code, eventually, result};

fn cacheable(policy: Value) -> Value {
    json!({"side_effects": "pure", "cache": policy})
}

#[tokio::test]
async fn a_result_is_shared_only_within_its_scope_and_only_with_permission() {
    let stack = Stack::start().await;
    let whoami = r#"sed 's/.*"agent_did":\("[^"]*"\).*/\1/' "$TOOLBUS_CONTEXT""#;
    for (tool_id, scope) in [("whoami", "caller"), ("common", "tenant")] {
        let manifest = stack.shell_manifest(tool_id, whoami, cacheable(json!({"scope": scope})));
        stack
            .http_request(crate::support::OPERATOR_KEY, "POST", "/v1/tools", manifest)
            .await;
    }
    let key = async |tenant_id, agent| {
        stack.http_as(
            &stack
                .new_key(json!({"tenant_id": tenant_id, "agent_did": agent}))
                .await,
        )
    };
    let (a, b, outsider) = (
        key("acme", "a").await,
        key("acme", "b").await,
        key("other", "a").await,
    );
    for (caller, tool_id, expected, is_cached) in [
        (&a, "whoami", "a", false),
        (&b, "whoami", "b", false),
        (&a, "whoami", "a", true),
        (&outsider, "whoami", "a", false),
        (&b, "common", "b", false),
        (&a, "common", "b", true),
        (&outsider, "common", "a", false),
    ] {
        let response = caller
            .invoke(Request::new(tool_id, json!({})), TEST_TIMEOUT)
            .await
            .unwrap();
        assert_eq!(result(&response), json!(expected));
        assert_eq!(response.cached, is_cached);
    }

    let unlisted = stack.http_as(
        &stack
            .new_key(json!({"agent_did": "a", "tools": ["echo"]}))
            .await,
    );
    assert_eq!(
        code(
            &unlisted
                .invoke(Request::new("whoami", json!({})), TEST_TIMEOUT)
                .await
                .unwrap()
        ),
        Code::NOT_ALLOWED
    );
    let keys = stack.http.keys().await.unwrap();
    stack
        .http
        .revoke_key(
            &keys
                .iter()
                .find(|key| key.agent_did.as_deref() == Some("a"))
                .unwrap()
                .id,
        )
        .await
        .unwrap();
    assert_eq!(
        code(
            &a.invoke(Request::new("whoami", json!({})), TEST_TIMEOUT)
                .await
                .unwrap()
        ),
        Code::INVALID_TOKEN
    );
}

#[tokio::test]
async fn the_cache_ignores_key_order_and_misses_after_a_new_version_or_a_clearing() {
    let stack = Stack::start().await;
    stack.add_logging_tool("t", cacheable(json!({}))).await;
    let is_cached = async |id: &str, text: &str| {
        stack
            .send(Request::new("t", text.parse::<Json>().unwrap()).with_id(id))
            .await
            .cached
    };
    assert_eq!(
        [
            is_cached("1", r#"{"zebra":1,"a":2}"#).await,
            is_cached("2", r#"{"a": 2, "zebra": 1}"#).await
        ],
        [false, true]
    );
    stack.events.assert_event_kinds("2", &["completed"]).await;
    let stats = stack.command_json(&["cache", "stats"]).await;
    assert_eq!(stats["entries"], json!(1));
    assert_eq!(stats["hits"], json!(1));
    assert_eq!(stats["misses"], json!(1));

    assert_eq!(
        stack.command_json(&["cache", "clear", "t"]).await["removed"],
        1
    );
    assert_eq!(stack.http.cache_stats().await.unwrap().bytes, 0);
    assert_eq!(
        [is_cached("3", "{}").await, is_cached("4", "{}").await],
        [false, true]
    );
    stack
        .add_logging_tool("t", cacheable(json!({"ttl_seconds": 0.5})))
        .await;
    assert!(!is_cached("5", "{}").await);
    eventually("the entry lapses", async || {
        !stack.call("t", json!({})).await.cached
    })
    .await;
}

#[tokio::test]
async fn a_run_that_began_before_a_clearing_is_not_cached() {
    let stack = Stack::start().await;
    stack.add_gated_tool("t", cacheable(json!({}))).await;
    let id = stack.submit(Request::new("t", json!({}))).await;
    stack.wait_for_effects(1).await;
    stack.http.clear_cache("t").await.unwrap();
    stack.open_gate();
    stack
        .events
        .assert_event_kinds(&id, &["started", "completed"])
        .await;
    assert!(!stack.call("t", json!({})).await.cached);
}

#[tokio::test]
async fn a_tenants_cache_stays_within_its_budget() {
    let stack = Stack::builder().set("TOOLBUS_CACHE_MB", 1).start().await;
    stack.add_shell_tool("t", "cat", cacheable(json!({}))).await;
    let call = async |n| {
        stack
            .call("t", json!({"n": n, "padding": "x".repeat(300_000)}))
            .await
            .cached
    };
    for n in 0..5 {
        assert!(!call(n).await);
    }
    let stats = stack.http.cache_stats().await.unwrap();
    assert!(
        stats.bytes <= 1 << 20 && (stats.entries, stats.evictions) == (3, 2),
        "{stats:?}"
    );
    assert_eq!([call(4).await, call(0).await], [true, false]);
}

#[tokio::test]
async fn identical_calls_share_one_run_and_outlive_the_first_callers_cancel() {
    let stack = Stack::builder().workers(2).start().await;
    stack.add_gated_tool("t", cacheable(json!({}))).await;
    let begin = async |n: usize| {
        stack
            .submit(Request::new("t", json!({"q": 1})).with_id(n.to_string()))
            .await
    };
    begin(0).await;
    stack.wait_for_effects(1).await;
    for n in 1..30 {
        begin(n).await;
    }
    stack.wait_until_waiting_for("29", "identical_call").await;
    assert_eq!(stack.effects().len(), 1);
    stack.http.cancel("0").await.unwrap();
    assert_eq!(code(&stack.wait_for_outcome("0").await), Code::CANCELLED);
    stack.wait_for_effects(2).await;
    stack.open_gate();

    let mut runs = 0;
    for id in (1..30).map(|n| n.to_string()) {
        let response = stack.wait_for_outcome(&id).await;
        assert_eq!(result(&response), json!({"q": 1}));
        runs += usize::from(!response.cached);
        stack
            .events
            .assert_event_kinds(
                &id,
                if response.cached {
                    &["completed"]
                } else {
                    &["started", "completed"]
                },
            )
            .await;
    }
    assert_eq!((runs, stack.effects().len()), (1, 2));
}
