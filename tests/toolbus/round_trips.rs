//! Numbers and text reach an API as they were sent, by every way that a request has, and come back
//! the same.

use serde_json::json;
use toolbus_client::Request;

use crate::support::{MockUpstream, RecordedRequest, http_response, json_ok, result};

const ROUNDS: usize = 40;
const PIECES: [&str; 20] = [
    "a", " ", "&", "=", "+", "%41", "#", "?", "/", "\"", "\\", "\r\n", "\n", "\0", "--", "${x}",
    "é", "日", "😀", "\u{2028}",
];

/// Returns a random value as JSON, and as the text that an API should receive.
fn random_value(random: &mut fastrand::Rng) -> (String, String) {
    if random.bool() {
        let text: String = (0..random.usize(1..8))
            .map(|_| *random.choice(&PIECES).unwrap())
            .collect();
        return (json!(text).to_string(), text);
    }
    let ending = random
        .choice(["", ".10", ".000000000000000000001", "e400", "E-7"])
        .unwrap();
    let digits = format!("{}{ending}", random.i128(..));
    (digits.clone(), digits)
}

/// Returns the content of a multipart body's only part.
fn only_part(seen: &RecordedRequest) -> String {
    let (_, boundary) = seen.header("content-type").split_once("boundary=").unwrap();
    let (_, content) = std::str::from_utf8(&seen.body)
        .unwrap()
        .split_once("\r\n\r\n")
        .unwrap();
    content
        .strip_suffix(&format!("\r\n--{boundary}--\r\n"))
        .unwrap()
        .to_owned()
}

#[tokio::test]
async fn any_number_or_text_reaches_an_api_and_comes_back_unchanged() {
    let api = MockUpstream::start(|seen| {
        let is_json = seen.header("content-type") == "application/json";
        if is_json {
            http_response(
                200,
                &[("content-type", "application/json")],
                seen.body.clone(),
            )
        } else {
            json_ok(json!({}))
        }
    })
    .await;
    let stack = api.stack_builder().start().await;
    for (encoding, body) in [
        ("json", "${parameters}"),
        ("form", "${parameters}"),
        ("multipart", "${parameters}"),
        ("raw", "${parameters.v}"),
    ] {
        let run = json!({"encoding": encoding, "body": body, "query": "${parameters}"});
        stack
            .add_http_tool(encoding, &api.url, run, json!({}))
            .await;
    }

    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..ROUNDS {
        let (json, text) = random_value(&mut random);
        let parameters = format!(r#"{{"v":{json}}}"#);
        let call = async |tool_id| {
            let request = Request {
                parameters: Some(parameters.parse().unwrap()),
                ..Request::new(tool_id, json!({}))
            };
            let response = stack.send(request).await;
            assert_eq!(response.error, None, "{parameters}");
            let seen = api.take_only_request();
            assert_eq!(seen.query()["v"], text);
            (response, seen)
        };
        let (response, seen) = call("json").await;
        assert_eq!(&seen.body[..], parameters.as_bytes());
        assert_eq!(response.result.unwrap().as_str(), &*parameters);
        assert_eq!(call("form").await.1.form()["v"], text);
        assert_eq!(only_part(&call("multipart").await.1), text);
        assert_eq!(call("raw").await.1.body, text);
    }
}

#[tokio::test]
async fn an_integer_that_was_written_with_a_fraction_is_an_integer_in_a_url() {
    let api = MockUpstream::start(|_| json_ok(json!({}))).await;
    let stack = api.stack_builder().start().await;
    let schema = json!({"parameters_schema": {"properties": {"id": {"type": "integer"}}}});
    stack
        .add_http_tool(
            "t",
            &format!("{}/items/${{parameters.id}}", api.url),
            json!({}),
            schema,
        )
        .await;
    let response = stack.call("t", json!({"id": 4.0})).await;
    assert_eq!(result(&response), json!({}));
    assert_eq!(response.execution_metadata.repaired, vec!["/id".to_owned()]);
    assert_eq!(api.take_only_request().uri.path(), "/items/4");
}
