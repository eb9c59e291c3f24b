//! APIs that lose replies, limit calls, stall or fail.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use chrono::Utc;
use futures::future::join_all;
use serde_json::json;
use toolbus_client::{Code, Request};
use toolbus_devstack::Port;

use crate::support::{MockUpstream, Stack, code, eventually, http_response, json_ok, result};

#[tokio::test]
async fn a_write_whose_reply_is_lost_is_not_sent_again() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let counter = Arc::new(AtomicUsize::new(0));
    let host = listener.local_addr().unwrap();
    let counted = Arc::clone(&counter);
    // This server reads each request and hangs up without a reply.
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            counted.fetch_add(
                stream.read(&mut [0; 4096]).unwrap().min(1),
                Ordering::SeqCst,
            );
        }
    });
    let closed = Port::reserve().unwrap();
    let closed_host = format!("127.0.0.1:{}", closed.number());
    let stack = Stack::builder()
        .set("TOOLBUS_ALLOW_PRIVATE", format!("{host},{closed_host}"))
        .start()
        .await;
    let url = format!("http://{host}/");
    let retry = json!({"max_retries": 2, "backoff_base": 0.01});
    stack
        .add_http_tool(
            "pay",
            &url,
            json!({"method": "POST"}),
            json!({"retry": retry}),
        )
        .await;
    let response = stack.call("pay", json!({})).await;
    assert_eq!(code(&response), Code::OUTCOME_UNKNOWN);
    assert_eq!(counter.swap(0, Ordering::SeqCst), 1);
    assert!(
        response
            .error
            .unwrap()
            .message
            .contains("outcome is unknown")
    );

    stack
        .add_http_tool(
            "read",
            &url,
            json!({}),
            json!({"retry": retry, "side_effects": "read"}),
        )
        .await;
    assert_eq!(
        code(&stack.call("read", json!({})).await),
        Code::CONNECTION_FAILED
    );
    assert_eq!(counter.load(Ordering::SeqCst), 3);

    stack
        .add_http_tool(
            "unsent",
            &format!("http://{closed_host}/"),
            json!({"method": "POST"}),
            json!({"retry": retry}),
        )
        .await;
    let response = stack.call("unsent", json!({})).await;
    assert_eq!(code(&response), Code::CONNECTION_FAILED);
    assert_eq!(response.attempts, 3);
}

#[tokio::test]
async fn a_failed_write_is_retried_only_where_it_is_idempotent_and_under_one_key() {
    let api = MockUpstream::start(|_| http_response(503, &[], "later")).await;
    let stack = api.stack_builder().start().await;
    let run = json!({"method": "POST", "idempotency_header": "Idempotency-Key"});
    let retry = json!({"backoff_base": 0.01});
    stack
        .add_http_tool("once", &api.url, run.clone(), json!({"retry": retry}))
        .await;
    assert_eq!(
        code(&stack.call("once", json!({})).await),
        Code::UPSTREAM_ERROR
    );
    let first = api.take_only_request();

    stack
        .add_http_tool(
            "keyed",
            &api.url,
            run,
            json!({"retry": retry, "idempotent": true}),
        )
        .await;
    assert_eq!(
        code(&stack.call("keyed", json!({})).await),
        Code::UPSTREAM_ERROR
    );
    let keys: Vec<_> = api
        .take_requests()
        .iter()
        .map(|seen| seen.header("idempotency-key").to_owned())
        .collect();
    assert!(
        keys == [&*keys[0]; 3] && !["", first.header("idempotency-key")].contains(&&*keys[0]),
        "{keys:?}"
    );
}

#[tokio::test]
async fn a_silent_api_ends_in_a_timeout_or_a_cancel() {
    let api = MockUpstream::start(|_| json_ok(json!({}))).await;
    let stack = api.stack_builder().start().await;
    api.hold_responses(true);
    stack
        .add_http_tool("patient", &api.url, json!({}), json!({}))
        .await;
    let id = stack.submit(Request::new("patient", json!({}))).await;
    eventually("it is sent", async || api.request_count() == 1).await;
    stack.http.cancel(&id).await.unwrap();
    assert_eq!(
        stack.wait_for_outcome(&id).await.status.as_str(),
        "cancelled"
    );
    stack
        .add_http_tool(
            "hasty",
            &api.url,
            json!({}),
            json!({"limits": {"timeout_seconds": 0.3}}),
        )
        .await;
    assert_eq!(
        code(&stack.call("hasty", json!({})).await),
        Code::UPSTREAM_TIMEOUT
    );
}

/// Makes the API answer 429 with this `Retry-After` header from now on.
fn limit_calls(api: &MockUpstream, retry_after: impl ToString) {
    let retry_after = retry_after.to_string();
    api.answer_with(move |_| http_response(429, &[("retry-after", &retry_after)], ()));
}

/// Returns the time `seconds` from now, as HTTP writes it.
fn http_date_in(seconds: i64) -> String {
    (Utc::now() + chrono::Duration::seconds(seconds))
        .format("%a, %d %b %Y %H:%M:%S GMT")
        .to_string()
}

#[tokio::test]
async fn retry_after_is_obeyed_in_both_forms_and_junk_gives_the_usual_wait() {
    let api = MockUpstream::start(|_| json_ok(json!({}))).await;
    let stack = api.stack_builder().start().await;
    let post = json!({"method": "POST"});
    let retry = json!({"retry": {"backoff_base": 0.01}});
    stack
        .add_http_tool("t", &api.url, post.clone(), retry)
        .await;
    stack
        .add_http_tool("no_retry", &api.url, post, json!({}))
        .await;

    // A tool that does not retry reports the exact wait that was read from the header.
    let past = http_date_in(-3600);
    for (header, seconds) in [("2", 2), ("-1", 1), ("2.5", 1), (past.as_str(), 0)] {
        limit_calls(&api, header);
        let error = stack.call("no_retry", json!({})).await.error.unwrap();
        assert_eq!(error.code, Code::RATE_LIMITED, "{header}");
        assert_eq!(
            error.retry_after(),
            Some(Duration::from_secs(seconds)),
            "{header}"
        );
        api.take_only_request();
    }

    // A tool that retries waits at least that long.
    for (header, min_seconds) in [
        ("ahead", 2.0),
        ("2", 2.0),
        ("past", 0.0),
        ("-1", 1.0),
        ("2.5", 1.0),
    ] {
        let mut is_first = true;
        api.answer_with(move |_| match (std::mem::take(&mut is_first), header) {
            (true, "ahead") => http_response(429, &[("retry-after", &http_date_in(3))], ()),
            (true, "past") => http_response(429, &[("retry-after", &http_date_in(-3600))], ()),
            (true, _) => http_response(429, &[("retry-after", header)], ()),
            (false, _) => json_ok(json!("done")),
        });
        assert_eq!(result(&stack.call("t", json!({})).await), "done");
        let [refused, done] = api.take_requests().try_into().unwrap();
        assert!(
            (done.at - refused.at).as_secs_f64() >= min_seconds,
            "{header}"
        );
    }

    // A wait that is longer than the tool's timeout is left to the caller.
    limit_calls(&api, 999_999_999);
    let error = stack.call("t", json!({})).await.error.unwrap();
    assert_eq!(error.code, Code::RATE_LIMITED);
    assert_eq!(error.retry_after(), Some(Duration::from_secs(999_999_999)));
    assert_eq!(api.request_count(), 1);
}

#[tokio::test]
async fn a_rate_limit_pauses_every_tool_of_its_credential_on_every_worker() {
    let api = MockUpstream::start(|_| json_ok(json!({}))).await;
    let stack = api.stack_builder().workers(2).start().await;
    stack
        .put_api_credential(&api.host, json!({"value": "the-token"}))
        .await;
    let other_credential = json!({"kind": "bearer", "value": "another", "hosts": [api.host]});
    stack
        .admin_request("PUT", "/v1/credentials/own", other_credential)
        .await;
    for (tool_id, credential) in [("first", "api"), ("second", "api"), ("apart", "own")] {
        let run = json!({"credential": credential});
        stack.add_http_tool(tool_id, &api.url, run, json!({})).await;
    }
    let assert_rate_limited = async |tool_id: &str| {
        let response = stack.call(tool_id, json!({})).await;
        assert_eq!(code(&response), Code::RATE_LIMITED, "{tool_id}");
    };

    // Calls run once a short pause is over, and waiting for it uses up no attempt.
    limit_calls(&api, 3);
    assert_rate_limited("first").await;
    let refused = api.take_only_request();
    api.answer_with(|_| json_ok(json!("done")));
    for response in join_all((0..6).map(|_| stack.call("second", json!({})))).await {
        assert_eq!((result(&response), response.attempts), (json!("done"), 1));
    }
    let requests = api.take_requests();
    assert_eq!(requests.len(), 6);
    for request in requests {
        assert!(request.at - refused.at >= Duration::from_secs(3));
    }

    // A pause that is longer than the tools' timeout refuses calls without sending them, even on a
    // worker that never saw the API's response.
    limit_calls(&api, 3000);
    assert_rate_limited("first").await;
    assert_rate_limited("second").await;
    for worker in &stack.workers {
        worker.kill().await;
    }
    let _replacement = stack.add_node("worker", &[]).await;
    assert_rate_limited("second").await;
    api.take_only_request();

    // A tool with another credential is not paused.
    api.answer_with(|_| json_ok(json!("done")));
    assert_eq!(result(&stack.call("apart", json!({})).await), "done");
    api.take_only_request();

    // A pause within the timeout makes a call wait unsent. This one outlasts the test's deadline,
    // so a slow machine cannot miss it.
    limit_calls(&api, 200);
    assert_rate_limited("apart").await;
    let paused = stack.submit(Request::new("apart", json!({}))).await;
    stack.wait_until_waiting_for(&paused, "upstream").await;
    api.take_only_request();
}

#[tokio::test]
async fn three_workers_open_one_breaker_and_send_one_probe() {
    let api = MockUpstream::start(|_| json_ok(json!({}))).await;
    let stack = api.stack_builder().workers(3).start().await;
    let burst = async |tool_id| join_all((0..12).map(|_| stack.call(tool_id, json!({})))).await;
    stack
        .add_http_tool("usual", &api.url, json!({}), json!({}))
        .await;
    assert!(
        burst("usual")
            .await
            .iter()
            .all(|response| response.error.is_none())
    );
    api.answer_with(|_| http_response(500, &[], ()));
    for tool_id in ["a", "b"] {
        let short_breaker = json!({"circuit_breaker": {"open_seconds": 2}});
        stack
            .add_http_tool(
                tool_id,
                &format!("{}/{tool_id}", api.url),
                json!({}),
                short_breaker,
            )
            .await;
    }
    // Every call is in flight before any fails, so the count does not depend on time.
    api.hold_responses(true);
    let release = async {
        eventually("all are sent", async || api.request_count() == 24).await;
        api.hold_responses(false);
    };
    tokio::join!(burst("a"), release);
    let opened = || {
        stack
            .events
            .distinct_events()
            .iter()
            .filter(|event| event.to_string().contains("tool.breaker.opened"))
            .count()
    };
    eventually("it opens", async || opened() > 0).await;
    api.take_requests();
    eventually("the breaker may be probed", async || {
        let breakers = stack.admin_request("GET", "/v1/breakers", json!({})).await;
        breakers["items"][0]["state"] == "half_open"
    })
    .await;

    api.answer_with(|_| json_ok(json!({})));
    api.hold_responses(true);
    let probe = stack.submit(Request::new("b", json!({}))).await;
    eventually("the probe is sent", async || api.request_count() == 1).await;
    for tool_id in ["a", "b", "usual"] {
        assert!(
            burst(tool_id)
                .await
                .iter()
                .all(|response| code(response) == Code::BREAKER_OPEN),
            "{tool_id}"
        );
    }
    assert_eq!((api.request_count(), opened()), (1, 1));
    api.hold_responses(false);
    stack
        .events
        .wait_for_event("tool.breaker.closed", &probe)
        .await;
    assert!(
        burst("a")
            .await
            .iter()
            .all(|response| response.error.is_none())
    );
    let workers = sqlx::query_scalar::<_, i64>("SELECT count(DISTINCT worker_id) FROM executions");
    assert_eq!(
        workers
            .fetch_one(&mut stack.database().await)
            .await
            .unwrap(),
        3
    );
}

#[tokio::test]
async fn a_key_in_the_query_is_in_no_error_event_log_or_row() {
    const CANARY: &str = "canary-123";
    let api = MockUpstream::start(|seen| http_response(400, &[], seen.uri.to_string())).await;
    let stopped = Port::reserve().unwrap();
    let stopped_host = format!("127.0.0.1:{}", stopped.number());
    let builder = Stack::builder().set(
        "TOOLBUS_ALLOW_PRIVATE",
        format!("{},{stopped_host}", api.host),
    );
    let stack = builder.set("TOOLBUS_LOG", "trace").start().await;
    stack
        .put_api_credential(
            "127.0.0.1",
            json!({"kind": "query", "name": "key", "value": CANARY}),
        )
        .await;
    let mut shown = String::new();
    for (host, expected) in [
        (&api.host, Code::UPSTREAM_ERROR),
        (&stopped_host, Code::CONNECTION_FAILED),
    ] {
        stack
            .add_http_tool(
                "t",
                &format!("http://{host}/"),
                json!({"credential": "api"}),
                json!({}),
            )
            .await;
        let response = stack.call("t", json!({})).await;
        assert_eq!(code(&response), expected);
        let id = response.invocation_id.as_ref().unwrap();
        stack
            .events
            .wait_for_event("tool.execution.failed", id)
            .await;
        shown += &json!([response, stack.http.execution(id).await.unwrap()]).to_string();
    }
    assert_eq!(api.take_only_request().query()["key"], CANARY);
    shown += &json!(stack.events.distinct_events()).to_string();
    for node in [&stack.coordinator, &stack.workers[0]] {
        let log = node.log();
        assert!(!log.is_empty(), "there is a log to search");
        shown += &log;
    }
    assert!(!shown.contains(CANARY));
    assert_eq!(
        stack
            .count_executions(&format!("executions::text LIKE '%{CANARY}%'"))
            .await,
        0
    );
}
