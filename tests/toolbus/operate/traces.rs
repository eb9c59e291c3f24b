//! Traces, as a collector receives them.

use lapin::types::{AMQPValue, FieldTable};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use serde_json::{Value, json};

use crate::support::{
    MockUpstream, Stack, assert_success, eventually, http_client, http_response, json_ok,
};

const TRACE_ID: &str = "0af7651916cd43dd8448eb211c80319c";
const PUBLISHER_SPAN_ID: &str = "b7ad6b7169203331";

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Waits for `count` spans. Returns them in the order of their starts, and the text of all that the
/// collector received.
async fn wait_for_spans(collector: &MockUpstream, count: usize) -> (Vec<Span>, String) {
    let mut spans = Vec::new();
    let mut text = String::new();
    let has_all = async || {
        for seen in collector.take_requests() {
            assert_eq!(seen.uri.path(), "/v1/traces");
            text.push_str(&String::from_utf8_lossy(&seen.body));
            let sent = ExportTraceServiceRequest::decode(seen.body)
                .unwrap()
                .resource_spans;
            spans.extend(
                sent.into_iter()
                    .flat_map(|each| each.scope_spans)
                    .flat_map(|each| each.spans),
            );
        }
        spans.len() >= count
    };
    eventually("the spans arrive", has_all).await;
    spans.sort_by_key(|span| span.start_time_unix_nano);
    (spans, text)
}

/// Returns each span's name and the index of its parent, which is `None` if the parent is the
/// publisher's span.
fn span_tree(spans: &[Span]) -> Vec<(&str, Option<usize>)> {
    assert!(
        spans.iter().all(|span| hex(&span.trace_id) == TRACE_ID),
        "{spans:#?}"
    );
    let parent = |span: &Span| {
        spans
            .iter()
            .position(|each| each.span_id == span.parent_span_id)
    };
    assert!(
        spans
            .iter()
            .all(|span| parent(span).is_some() || hex(&span.parent_span_id) == PUBLISHER_SPAN_ID)
    );
    spans
        .iter()
        .map(|span| (span.name.as_str(), parent(span)))
        .collect()
}

#[tokio::test]
async fn one_trace_crosses_the_bus_a_retry_and_an_upstream_and_holds_no_parameter() {
    let collector = MockUpstream::start(|_| http_response(200, &[], "")).await;
    let mut answers = 0;
    let api = MockUpstream::start(move |_| {
        answers += 1;
        if answers == 1 {
            http_response(503, &[], "the-reply")
        } else {
            json_ok(json!({"said": "the-reply"}))
        }
    })
    .await;
    let stack = api
        .stack_builder()
        .set("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
        .set("OTEL_BSP_SCHEDULE_DELAY", 50)
        .start()
        .await;
    let more = json!({"side_effects": "read", "retry": {"max_retries": 1, "backoff_base": 0.01}});
    stack
        .add_http_tool(
            "lookup",
            &format!("{}/${{parameters.word}}", api.url),
            json!({"method": "GET", "query": {"q": "${parameters.word}"}}),
            more,
        )
        .await;

    let inbox = stack.amqp.reply_queue().await;
    let header = format!("00-{TRACE_ID}-{PUBLISHER_SPAN_ID}-01");
    let mut headers = FieldTable::default();
    headers.insert(
        "traceparent".into(),
        AMQPValue::LongString(header.as_str().into()),
    );
    let request = json!({
        "invocation_id": "i",
        "tool_id": "lookup",
        "parameters": {"word": "the-parameter"},
        "capability_token": stack.key,
    });
    stack
        .amqp
        .publish(
            "tool.execute.request",
            request,
            inbox.reply_properties().with_headers(headers),
        )
        .await;
    assert_success(&inbox.responses(1).await[0]);
    let (spans, text) = wait_for_spans(&collector, 5).await;
    let process = format!(
        "process {}:tool.execute.request",
        stack.topology.requests_exchange
    );
    let attempt = ("execute_tool lookup", Some(0));
    assert_eq!(
        span_tree(&spans),
        [
            (&*process, None),
            attempt,
            ("GET", Some(1)),
            attempt,
            ("GET", Some(3))
        ]
    );
    assert_eq!(
        Vec::from_iter(
            spans
                .iter()
                .map(|span| span.attributes.iter().any(|each| each.key == "error.type"))
        ),
        [false, true, true, false, false]
    );
    let sent: Vec<_> = api
        .take_requests()
        .iter()
        .map(|seen| seen.header("traceparent").to_owned())
        .collect();
    assert_eq!(
        sent,
        [2, 4].map(|at| format!("00-{TRACE_ID}-{}-01", hex(&spans[at].span_id)))
    );
    assert!(
        ["toolbus-worker", "gen_ai.tool.call.id", "messaging.system"]
            .iter()
            .all(|word| text.contains(word))
    );
    assert!(
        !["the-parameter", "the-reply", &stack.key]
            .iter()
            .any(|secret| text.contains(secret))
    );
    let log = stack.workers[0].log();
    let line: Value = serde_json::from_str(
        log.lines()
            .find(|line| line.contains("an attempt failed"))
            .unwrap(),
    )
    .unwrap();
    assert_eq!(line["trace_id"], json!(TRACE_ID));
    assert_eq!(line["invocation_id"], json!("i"));
    assert_eq!(
        stack
            .http
            .execution("i")
            .await
            .unwrap()
            .history
            .trace_id
            .as_deref(),
        Some(TRACE_ID)
    );

    let workflow =
        json!({"tool_id": "workflow", "parameters": {"steps": {"a": {"tool_id": "echo"}}}});
    let post = http_client()
        .post(format!("{}/v1/executions", stack.coordinator.url))
        .bearer_auth(&stack.key);
    post.header("traceparent", &header)
        .json(&workflow)
        .send()
        .await
        .unwrap();
    let (spans, _) = wait_for_spans(&collector, 3).await;
    assert_eq!(
        span_tree(&spans),
        [
            ("POST /v1/executions", None),
            ("execute_tool workflow", Some(0)),
            ("execute_tool echo", Some(1))
        ]
    );
}

#[tokio::test]
async fn with_no_collector_a_trace_still_reaches_the_tool() {
    let stack = Stack::start().await;
    let header = format!("00-{TRACE_ID}-{PUBLISHER_SPAN_ID}-01");
    stack
        .add_shell_tool("t", r#"cat "$TOOLBUS_CONTEXT""#, json!({}))
        .await;
    for (sent, expected) in [(&*header, json!(header)), ("nonsense", Value::Null)] {
        let post = http_client()
            .post(format!("{}/v1/executions", stack.coordinator.url))
            .bearer_auth(&stack.key)
            .header("traceparent", sent);
        let response: Value = post
            .json(&json!({"tool_id": "t"}))
            .send()
            .await
            .unwrap()
            .json()
            .await
            .unwrap();
        assert_eq!(response["status"], json!("success"));
        assert_eq!(response["result"]["traceparent"], expected);
    }
}
