//! HTTP clients that send too much, stall, or never read their replies.

use futures::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use toolbus_client::Request;

use super::{LARGE_BYTES, MAX_PEAK_MEGABYTES, assert_unharmed, start_resource_limited};
use crate::support::{Stack, TEST_TIMEOUT, eventually, http_client};

#[tokio::test]
async fn large_bodies_past_a_tenants_share_are_refused_before_they_are_read() {
    let stack = start_resource_limited().await;
    // The senders send nothing after their headers, so each keeps its reservation for as long as
    // the test needs.
    let mut senders = Vec::new();
    for _ in 0..200 {
        let mut socket = connect(&stack).await;
        socket
            .write_all(request_head(&stack, "POST /v1/executions", LARGE_BYTES).as_bytes())
            .await
            .unwrap();
        senders.push(socket);
    }
    let refused = async || {
        stack
            .coordinator
            .metric(r#"toolbus_limits_reached_total{limit="memory_share"}"#)
            .await
            >= 180.0
    };
    eventually("most are refused", refused).await;
    let mut latecomer = connect(&stack).await;
    latecomer
        .write_all(request_head(&stack, "POST /v1/executions", LARGE_BYTES).as_bytes())
        .await
        .unwrap();
    let mut answer = vec![0; 2000];
    let length = latecomer.read(&mut answer).await.unwrap();
    let answer = String::from_utf8_lossy(&answer[..length]);
    for expected_text in [
        "HTTP/1.1 429",
        "retry-after: 1",
        r#""limit":"memory_share""#,
        r#""retryable":true"#,
    ] {
        assert!(answer.contains(expected_text), "{answer}");
    }
    // The tenant's small HTTP requests and its large bus messages still go through.
    assert_eq!(
        stack
            .http
            .submit(&Request::new("echo", json!({})), TEST_TIMEOUT)
            .await
            .unwrap()
            .error,
        None
    );
    assert_eq!(
        stack
            .call("echo", json!({"text": "x".repeat(100_000)}))
            .await
            .error,
        None
    );
    assert_unharmed(&stack).await;
}

#[tokio::test]
async fn a_client_that_sends_its_whole_body_before_it_reads_gets_any_refusal() {
    let stack = Stack::builder().workers(0).start().await;
    // This is more than the kernel buffers, so the write ends only if the coordinator reads.
    let body = vec![b' '; 64 << 20];
    let head = |request_line| request_head(&stack, request_line, body.len());
    let with_wrong_key = head("POST /v1/executions").replace(&stack.key, "wrong");
    for (head, expected_status) in [
        (with_wrong_key, 401),
        (head("POST /v1/executions?wiat=1"), 400),
        (head("POST /v1/no_such_route"), 404),
        (head("POST /v1/executions"), 413),
    ] {
        let mut socket = connect(&stack).await;
        socket.write_all(head.as_bytes()).await.unwrap();
        socket.write_all(&body).await.unwrap();
        let mut status_line = [0; 12];
        socket.read_exact(&mut status_line).await.unwrap();
        assert_eq!(
            String::from_utf8_lossy(&status_line),
            format!("HTTP/1.1 {expected_status}")
        );
    }
}

#[tokio::test]
async fn a_flood_of_large_requests_over_http_is_recorded_or_refused() {
    let stack = Stack::builder().resource_limited().workers(0).start().await;
    let body = axum::body::Bytes::from(
        json!({"tool_id": "echo", "parameters": {"text": "x".repeat(LARGE_BYTES)}}).to_string(),
    );
    let client = http_client();
    let url = format!("{}/v1/executions?wait=0", stack.coordinator.url);
    let posts = (0..200).map(|_| {
        client
            .post(&url)
            .bearer_auth(&stack.key)
            .body(body.clone())
            .send()
    });
    let statuses: Vec<_> = join_all(posts)
        .await
        .into_iter()
        .map(|answer| answer.unwrap().status().as_u16())
        .collect();
    assert!(
        statuses
            .iter()
            .all(|status| [202, 429, 503].contains(status)),
        "{statuses:?}"
    );
    let accepted = statuses.iter().filter(|status| **status == 202).count() as i64;
    assert!(accepted > 0 && stack.count_executions("true").await >= accepted);
    assert!(stack.coordinator.peak_megabytes() < MAX_PEAK_MEGABYTES);
}

#[tokio::test]
async fn stuck_connections_are_closed_and_keep_nobody_out() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    )
    .unwrap();
    let stack = start_resource_limited().await;
    let half_body = request_head(&stack, "POST /v1/executions", 100) + "{";
    let mut stuck = Vec::new();
    for sent in ["", "GET /readyz HTTP/1.1\r\nHo", &half_body]
        .into_iter()
        .cycle()
        .take(1050)
    {
        let mut socket = connect(&stack).await;
        socket.write_all(sent.as_bytes()).await.unwrap();
        stuck.push(socket);
    }
    stack.coordinator.wait_until_ready().await;
    assert!(
        stack
            .coordinator
            .metric(r#"toolbus_limits_reached_total{limit="connections"}"#)
            .await
            > 0.0
    );
    assert_unharmed(&stack).await;
    const { assert!(toolbus_infra::http_server::PROGRESS_TIMEOUT.as_secs() < 30) };
    // A connection that is reset counts as closed too.
    let closed = stuck
        .iter_mut()
        .map(async |socket| socket.read_to_end(&mut Vec::new()).await.is_ok());
    tokio::time::timeout(TEST_TIMEOUT, join_all(closed))
        .await
        .expect("all are closed");
}

#[tokio::test]
async fn replies_that_nobody_reads_stay_within_their_share_and_are_cut_off() {
    let stack = start_resource_limited().await;
    let id = stack
        .call("echo", json!({"text": "x".repeat(4_000_000)}))
        .await
        .invocation_id
        .unwrap();
    let mut readers = Vec::new();
    for _ in 0..200 {
        let mut socket = connect(&stack).await;
        socket
            .write_all(request_head(&stack, &format!("GET /v1/executions/{id}"), 0).as_bytes())
            .await
            .unwrap();
        readers.push(socket);
    }
    // The request for the metrics counts itself, so 0 would mean that the metric was not read.
    eventually("they are all closed", async || {
        let open = stack.coordinator.metric("toolbus_http_connections").await;
        (1.0..5.0).contains(&open)
    })
    .await;
    assert_unharmed(&stack).await;
}

async fn connect(stack: &Stack) -> TcpStream {
    TcpStream::connect(stack.coordinator.url.trim_start_matches("http://"))
        .await
        .unwrap()
}

/// Builds the request line and the headers of an HTTP request.
fn request_head(stack: &Stack, line: &str, body_bytes: usize) -> String {
    format!(
        "{line} HTTP/1.1\r\nHost: t\r\nAuthorization: Bearer {}\r\n\
         Content-Length: {body_bytes}\r\n\r\n",
        stack.key
    )
}
