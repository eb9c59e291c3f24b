//! `/v1/events`, and the commands that say how things stand.

use serde_json::json;
use tokio::time::timeout;
use toolbus_client::{Code, EventStreamItem, Events, Request};

use crate::support::{Stack, TEST_TIMEOUT, assert_success, eventually, http_client};

/// Returns the invocation id of each of the next `count` final events, with `gap` in place of a
/// gap.
async fn next_final_events(events: &mut Events, count: usize) -> Vec<String> {
    let mut received = Vec::new();
    while received.len() < count {
        match timeout(TEST_TIMEOUT, events.next()).await.unwrap().unwrap() {
            EventStreamItem::Gap => received.push("gap".to_owned()),
            EventStreamItem::Event(event) => {
                received.extend(event.data.status.is_final().then_some(event.subject))
            }
        }
    }
    received
}

#[tokio::test]
async fn a_reader_resumes_on_any_coordinator_and_sees_only_what_it_may() {
    let stack = Stack::start().await;
    let agent = stack.new_key(json!({})).await;
    let other = stack.new_key(json!({"tenant_id": "other"})).await;
    let mut all = stack.http.events(None).await.unwrap();
    let mut own = stack.http_as(&agent).events(None).await.unwrap();
    let call = async |key: &str, id: &str| {
        drop(
            stack
                .call_as(key, "echo", json!({"invocation_id": id}))
                .await,
        )
    };
    call(&other, "theirs").await;
    call(&stack.key, "a").await;
    assert_eq!(next_final_events(&mut all, 1).await, ["a"]);
    let last = all.last_id().map(str::to_owned);
    drop(all);
    call(&agent, "b").await;
    assert_eq!(next_final_events(&mut own, 1).await, ["b"]);
    call(&stack.key, "c").await;

    let second = stack.add_node("coordinator", &[]).await;
    let http = toolbus_client::Http::new(&second.url, &stack.key).unwrap();
    let mut resumed = http.events(last.clone()).await.unwrap();
    assert_eq!(next_final_events(&mut resumed, 2).await, ["b", "c"]);
    assert_eq!(
        next_final_events(&mut http.events(Some("1-5".to_owned())).await.unwrap(), 2).await,
        ["gap", "a"]
    );
    for id in ["x", "1-9223372036854775807", "1--4"] {
        assert!(
            http.events(Some(id.to_owned()))
                .await
                .is_err_and(|error| error.to_string().contains(&Code::MALFORMED.to_string())),
            "{id}"
        );
    }
    second.signal(rustix::process::Signal::TERM);
    assert!(
        second.wait_for_exit().await.success() && !second.log().contains("deadline has passed")
    );

    let id = stack
        .http
        .keys()
        .await
        .unwrap()
        .into_iter()
        .find(|key| key.role.as_str() == "agent")
        .unwrap()
        .id;
    stack.http.revoke_key(&id).await.unwrap();
    assert!(
        timeout(TEST_TIMEOUT, own.next())
            .await
            .unwrap()
            .is_err_and(|error| error.to_string().contains(&Code::INVALID_TOKEN.to_string()))
    );
    eventually("no reader is left", async || {
        stack.coordinator.metric("toolbus_event_readers").await == 0.0
    })
    .await;
    stack
        .execute_sql("UPDATE event_streams SET read_at = now() - interval '2 d'")
        .await;
    stack.run_job("retire").await;
    let mut reconnected = stack.http.events(last).await.unwrap();
    call(&stack.key, "d").await;
    assert_eq!(next_final_events(&mut reconnected, 2).await, ["gap", "d"]);
}

#[tokio::test]
async fn a_stalled_event_reader_delays_nobody_and_loses_nothing() {
    let stack = Stack::start().await;
    let mut stalled = stack.http.events(None).await.unwrap();
    let mut fast_reader = stack.http.events(None).await.unwrap();
    let mut calls = json!({
        "agent_context": {
            "session_id": "s".repeat(250),
            "agent_did": "a".repeat(250),
            "project_id": "p".repeat(250),
        },
    });
    calls["parameters"] = json!({"calls": vec![json!({"tool_id": "echo"}); 1000]});
    for _ in 0..3 {
        assert_success(&stack.call_as(&stack.key, "batch", calls.clone()).await);
    }
    let received = next_final_events(&mut fast_reader, 3003).await;
    assert_eq!(next_final_events(&mut stalled, 3003).await, received);
    assert!(!received.contains(&"gap".to_owned()));
}

#[tokio::test]
async fn the_terminal_says_what_is_wrong_and_why() {
    let stack = Stack::start().await;
    stack
        .add_shell_tool("fails", "echo broken >&2; exit 3", json!({}))
        .await;
    stack
        .add_logging_tool("elsewhere", json!({"pool": "gpu"}))
        .await;
    let follow = stack.command_stdout(&[
        "--json", "events", "--type", "failed", "--tool", "fails", "--count", "1",
    ]);
    let fail = async {
        eventually("it follows", async || {
            stack.coordinator.metric("toolbus_event_readers").await == 1.0
        })
        .await;
        stack.call("absent", json!({})).await;
        stack
            .call_as(
                &stack.key,
                "fails",
                json!({"invocation_id": "f", "agent_context": {"session_id": "s"}}),
            )
            .await
    };
    let (printed, _) = tokio::join!(follow, fail);
    assert!(
        printed
            .lines()
            .next()
            .is_some_and(|line| line.contains(r#""subject":"f""#)
                && line.contains(&Code::TOOL_FAILED.to_string())),
        "{printed}"
    );
    assert!(
        stack
            .command_stdout(&["explain", "f"])
            .await
            .starts_with(&format!("It failed with {}", Code::TOOL_FAILED))
    );
    assert!(stack.command(&["status"]).await.status.success());

    let waiting = stack.submit(Request::new("elsewhere", json!({}))).await;
    assert!(
        stack
            .command_stdout(&["explain", &waiting])
            .await
            .contains("toolbus worker --pool gpu")
    );
    eventually("the status fails", async || {
        !stack.command(&["status", "--all"]).await.status.success()
    })
    .await;
    stack.wait_until_counted().await;
    assert!(
        stack
            .command_stdout(&["status"])
            .await
            .contains("2 calls, 2 failed")
    );
    for (filter, expected) in [
        (format!("error_code={}", Code::TOOL_FAILED).as_str(), "f"),
        ("session_id=s&status=error", "f"),
        ("id_prefix=f", "f"),
        ("status=pending", &waiting),
    ] {
        let found = stack
            .admin_request("GET", &format!("/v1/executions?{filter}"), json!({}))
            .await;
        assert_eq!(
            Vec::from_iter(
                found["items"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|item| &item["invocation_id"])
            ),
            [expected],
            "{filter}"
        );
    }
    assert!(
        stack
            .command_stdout(&["completions", "bash"])
            .await
            .contains("--dry-run")
    );
}

#[tokio::test]
async fn a_rerun_has_the_original_callers_rights_and_shows_no_more_than_before() {
    let stack = Stack::start().await;
    let schema =
        json!({"type": "object", "properties": {"pin": {"type": "string", "x-sensitive": true}}});
    stack
        .add_logging_tool("t", json!({"parameters_schema": schema}))
        .await;
    let agent = stack.new_key(json!({"agent_did": "ann"})).await;
    stack
        .call_as(
            &agent,
            "t",
            json!({"invocation_id": "first", "parameters": {"pin": "very-secret"}}),
        )
        .await;
    stack
        .add_described_tools(&[("t", "A later version, which logs nothing.")])
        .await;
    let again = stack.command_json(&["executions", "rerun", "first"]).await["invocation_id"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_success(&stack.wait_for_outcome(&again).await);
    let shown = stack
        .admin_request("GET", &format!("/v1/executions/{again}"), json!({}))
        .await;
    assert!(
        shown["agent_did"] == "ann" && !shown.to_string().contains("very-secret"),
        "{shown}"
    );
    assert_eq!(stack.effects(), [r#"{"pin":"very-secret"}"#; 2]);

    stack
        .call_as(&agent, "absent", json!({"invocation_id": "refused"}))
        .await;
    let id = stack
        .http
        .keys()
        .await
        .unwrap()
        .into_iter()
        .find(|key| key.agent_did.is_some())
        .unwrap()
        .id;
    stack.http.revoke_key(&id).await.unwrap();
    for (id, expected) in [
        ("refused", Code::ALREADY_FINISHED),
        ("first", Code::NOT_ALLOWED),
    ] {
        assert!(
            stack
                .http
                .rerun(id)
                .await
                .is_err_and(|error| error.to_string().contains(&expected.to_string())),
            "{id}"
        );
    }
}

#[tokio::test]
async fn a_sign_in_link_holds_no_key_and_works_once() {
    let stack = Stack::start().await;
    let url = stack.command_json(&["console"]).await["url"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(url.starts_with(&stack.coordinator.url) && !url.contains(&stack.key));
    let body = json!({"ticket": url.split_once("ticket=").unwrap().1});
    assert_eq!(
        stack
            .http_request("", "POST", "/v1/console/sign-in", &body)
            .await
            .1["key"],
        stack.key
    );
    assert_eq!(
        stack
            .http_request("", "POST", "/v1/console/sign-in", &body)
            .await
            .0,
        404
    );
    let page = http_client()
        .get(&stack.coordinator.url)
        .send()
        .await
        .unwrap();
    assert!(
        page.headers()["content-security-policy"]
            .to_str()
            .unwrap()
            .starts_with("default-src 'none'")
    );
}
