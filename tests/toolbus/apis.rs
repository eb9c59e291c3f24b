//! What `http` and `graphql` tools send, and what they make of the reply.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use serde_json::json;
use toolbus_client::Code;

use crate::support::{MockUpstream, Stack, TlsEchoServer, code, http_response, json_ok, result};

#[tokio::test]
async fn a_parameter_stays_text_in_the_path_the_query_the_headers_and_the_body() {
    let api = MockUpstream::start(|_| json_ok(json!({"id": 7, "noise": true}))).await;
    let stack = api.stack_builder().start().await;
    stack
        .put_api_credential(&api.host, json!({"value": "the-token"}))
        .await;
    let run = json!({
        "credential": "api",
        "query": {"q": "${parameters.text}", "absent": "${parameters.absent}"},
        "headers": {"X-Note": "${parameters.note}"},
        "body": {
            "text": "say ${parameters.text}",
            "count": "${parameters.count}",
            "absent": "${parameters.absent}",
        },
        "result": "{id: body.id, status: status}",
    });
    stack
        .add_http_tool(
            "t",
            &format!("{}/items/${{parameters.text}}/end", api.url),
            run,
            json!({}),
        )
        .await;
    let text = r#"../a?b=c&d#"é ${context}"#;
    for _ in 0..3 {
        let response = stack
            .call(
                "t",
                json!({"text": text, "note": "n", "count": 9007199254740993_u64}),
            )
            .await;
        assert_eq!(result(&response), json!({"id": 7, "status": 200}));
    }
    let all = api.take_requests();
    assert!(
        all.iter().all(|seen| seen.peer == all[0].peer),
        "one connection serves them all"
    );
    let seen = &all[0];
    assert_eq!(
        seen.uri.path(),
        "/items/..%2Fa%3Fb%3Dc%26d%23%22%C3%A9%20%24%7Bcontext%7D/end"
    );
    assert_eq!(seen.method.as_str(), "POST");
    assert_eq!(seen.query(), json!({"q": text}));
    assert_eq!(
        seen.json(),
        json!({"text": format!("say {text}"), "count": 9007199254740993_u64})
    );
    assert_eq!(
        [seen.header("authorization"), seen.header("x-note")],
        ["Bearer the-token", "n"]
    );

    for bad in [
        json!({"text": ".."}),
        json!({"text": ""}),
        json!({}),
        json!({"text": "a", "note": "a\r\nX-Evil: 1"}),
    ] {
        assert_eq!(
            code(&stack.call("t", bad.clone()).await),
            Code::SCHEMA_VIOLATION,
            "{bad}"
        );
    }
    assert_eq!(api.request_count(), 0);
}

#[tokio::test]
async fn forms_and_files_go_out_and_a_file_comes_back_as_an_artifact() {
    const PICTURE: &[u8] = b"\x89PNG\0\xff";
    let api =
        MockUpstream::start(|_| http_response(200, &[("content-type", "image/png")], PICTURE))
            .await;
    let stack = api.stack_builder().start().await;
    for encoding in ["form", "multipart"] {
        stack
            .add_http_tool(
                encoding,
                &api.url,
                json!({"encoding": encoding, "body": "${parameters}"}),
                json!({}),
            )
            .await;
    }
    assert_eq!(
        code(
            &stack
                .call("form", json!({" ".repeat(256): vec![0; 100_000]}))
                .await
        ),
        Code::TOO_LARGE
    );
    let response = stack.call("form", json!({"a": "1&b=2", "n": 3})).await;
    assert_eq!(
        api.take_only_request().form(),
        json!({"a": "1&b=2", "n": "3"})
    );
    let file = result(&response);
    let artifact = &response.artifacts[0];
    assert_eq!(file["$artifact"], json!(artifact.id));
    assert_eq!(artifact.media_type.as_str(), "image/png");
    assert_eq!(stack.http.artifact(&artifact.id).await.unwrap(), PICTURE);

    result(
        &stack
            .call("multipart", json!({"file": file, "no\"te": "hi"}))
            .await,
    );
    let seen = api.take_only_request();
    let boundary = seen
        .header("content-type")
        .strip_prefix("multipart/form-data; boundary=")
        .unwrap();
    let part = format!("--{boundary}\r\nContent-Disposition: form-data; name=");
    let head = format!("{part}\"file\"; filename=\"reply.png\"\r\nContent-Type: image/png\r\n\r\n");
    let tail = format!("\r\n{part}\"no%22te\"\r\n\r\nhi\r\n--{boundary}--\r\n");
    assert_eq!(
        seen.body,
        [head.as_bytes(), PICTURE, tail.as_bytes()].concat()
    );

    stack
        .add_http_tool(
            "raw",
            &api.url,
            json!({"encoding": "raw", "body": "${parameters.file}"}),
            json!({}),
        )
        .await;
    result(&stack.call("raw", json!({"file": file})).await);
    let seen = api.take_only_request();
    assert_eq!(seen.header("content-type"), "image/png");
    assert_eq!(&seen.body[..], PICTURE);
}

#[tokio::test]
async fn a_compressed_reply_is_unpacked_within_a_bound() {
    let gzip = |plain: &[u8]| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    };
    let small = gzip(br#"{"a": 1}"#);
    let huge = gzip(&vec![b' '; 1 << 20]).repeat(1000);
    let api = MockUpstream::start(move |seen| {
        http_response(
            200,
            &[
                ("content-encoding", "gzip"),
                ("content-type", "application/json"),
            ],
            match seen.uri.path() {
                "/small" => small.clone(),
                "/huge" => huge.clone(),
                "/dense" => gzip(format!("[{}0]", "0,".repeat(4 << 20)).as_bytes()),
                "/odd" => gzip(br#"{"a": 1, "a": "cut \ud83d"}"#),
                _ => small[..12].to_vec(),
            },
        )
    })
    .await;
    let stack = api.stack_builder().start().await;
    stack
        .add_http_tool(
            "t",
            &format!("{}/${{parameters.p}}", api.url),
            json!({}),
            json!({"side_effects": "read"}),
        )
        .await;
    assert_eq!(
        result(&stack.call("t", json!({"p": "small"})).await),
        json!({"a": 1})
    );
    assert_eq!(
        result(&stack.call("t", json!({"p": "odd"})).await),
        json!({"a": "cut \u{fffd}\u{fffd}\u{fffd}"})
    );
    for path in ["huge", "dense"] {
        assert_eq!(
            code(&stack.call("t", json!({"p": path})).await),
            Code::TOO_LARGE
        );
    }
    assert_eq!(
        code(&stack.call("t", json!({"p": "cut"})).await),
        Code::CONNECTION_FAILED
    );
}

#[tokio::test]
async fn pages_are_joined_up_to_their_cap_and_never_loop() {
    let api = MockUpstream::start(|seen| {
        let at: usize = seen.query()["at"]
            .as_str()
            .map_or(0, |at| at.parse().unwrap());
        let items: Vec<_> = (at..5).take(2).collect();
        let next = if seen.uri.path() == "/round" {
            Some(2)
        } else {
            Some(at + 2).filter(|next| *next < 5)
        };
        let link = next.map_or(String::new(), |next| {
            format!(r#"</?a,b>; rel="first", <?at={next}>; rel="next""#)
        });
        http_response(
            200,
            &[("link", &link)],
            axum::Json(json!({"items": items, "next": next})),
        )
    })
    .await;
    let stack = api.stack_builder().start().await;
    for (path, paginate, count, truncated) in [
        ("", json!({"by": "link"}), 5, false),
        (
            "",
            json!({"by": "cursor", "next": "body.next", "parameter": "at"}),
            5,
            false,
        ),
        ("", json!({"by": "offset", "parameter": "at"}), 5, false),
        ("", json!({"by": "link", "max_pages": 2}), 4, true),
        ("", json!({"by": "link", "max_items": 3}), 3, true),
        ("round", json!({"by": "link"}), 4, true),
    ] {
        let paginate = crate::support::merge(json!({"items": "body.items"}), paginate);
        stack
            .add_http_tool(
                "t",
                &format!("{}/{path}", api.url),
                json!({"paginate": paginate}),
                json!({"side_effects": "read"}),
            )
            .await;
        let expected = json!({"items": Vec::from_iter(0..count), "truncated": truncated});
        assert_eq!(
            result(&stack.call("t", json!({})).await),
            expected,
            "{paginate}"
        );
    }
}

#[tokio::test]
async fn each_redirect_obeys_the_address_rules_and_leaves_the_credential_behind() {
    let other = MockUpstream::start(|_| json_ok(json!("other"))).await;
    let private = MockUpstream::start(|_| json_ok(json!(0))).await;
    let api = MockUpstream::start(|seen| match seen.query()["to"].as_str() {
        Some(to) => http_response(307, &[("location", to)], ()),
        None => json_ok(json!("own")),
    })
    .await;
    let stack = Stack::builder()
        .set(
            "TOOLBUS_ALLOW_PRIVATE",
            format!("{},{}", api.host, other.host),
        )
        .start()
        .await;
    stack
        .put_api_credential(
            "127.0.0.1",
            json!({"kind": "header", "name": "X-Key", "value": "the-key"}),
        )
        .await;
    let run = json!({"credential": "api", "query": "${parameters}", "headers": {"X-Own": "1"}});
    stack
        .add_http_tool(
            "closed",
            &api.url,
            run.clone(),
            json!({"side_effects": "read"}),
        )
        .await;
    let open = json!({"side_effects": "read", "permissions": {"network": [{"host": "127.0.0.1"}]}});
    stack.add_http_tool("open", &api.url, run, open).await;

    assert_eq!(
        result(&stack.call("closed", json!({"to": "/moved"})).await),
        "own"
    );
    assert!(
        api.take_requests()
            .iter()
            .map(|seen| seen.header("x-key"))
            .eq(["the-key"; 2])
    );
    assert_eq!(
        result(&stack.call("open", json!({"to": other.url})).await),
        "other"
    );
    let seen = other.take_only_request();
    assert_eq!(
        [
            seen.header("x-key"),
            seen.header("x-own"),
            seen.header("referer")
        ],
        [""; 3]
    );

    stack
        .add_http_tool("private", &private.url, json!({}), json!({}))
        .await;
    for (tool_id, to) in [
        ("closed", &*other.url),
        ("open", &private.url),
        ("open", "file:///nothing"),
        ("private", ""),
    ] {
        assert_eq!(
            code(&stack.call(tool_id, json!({"to": to})).await),
            Code::NETWORK_DENIED,
            "{tool_id} {to}"
        );
    }
    assert_eq!([other.request_count(), private.request_count()], [0, 0]);
    api.answer_with(|_| http_response(302, &[("location", "/again")], ()));
    assert!(
        stack
            .call("closed", json!({}))
            .await
            .error
            .unwrap()
            .message
            .contains("more than 5 times")
    );
}

#[tokio::test]
async fn a_credential_goes_over_tls_and_is_masked_where_the_api_repeats_it() {
    let vendor = TlsEchoServer::start();
    let stack = vendor.stack_builder().start().await;
    stack
        .put_api_credential("localhost", json!({"value": "the-token"}))
        .await;
    stack
        .add_http_tool(
            "t",
            &format!("https://localhost:{}/", vendor.port),
            json!({"credential": "api"}),
            json!({}),
        )
        .await;
    let response = stack.call("t", json!({})).await;
    let echoed = result(&response).to_string();
    assert!(response.execution_metadata.masked);
    assert!(
        vendor
            .take_request_heads()
            .contains("authorization: bearer the-token\n")
    );
    assert!(
        echoed.contains("authorization") && !echoed.contains("the-token"),
        "{echoed}"
    );

    stack
        .put_api_credential("elsewhere.example", json!({"value": "the-token"}))
        .await;
    assert_eq!(
        code(&stack.call("t", json!({})).await),
        Code::CREDENTIAL_DENIED
    );
    assert_eq!(vendor.take_request_heads(), String::new());
}

#[tokio::test]
async fn graphql_errors_fail_the_call_whatever_the_status() {
    let api =
        MockUpstream::start(
            |seen| match seen.json()["variables"]["case"].as_str().unwrap() {
                "whole" => json_ok(json!({"data": {"a": 1, "b": 2}})),
                "none" => json_ok(json!({"data": null, "errors": [{"message": "no such field"}]})),
                "partial" => json_ok(
                    json!({"data": {"a": 1, "b": null}, "errors": [{"message": "b is away"}]}),
                ),
                _ => http_response(
                    502,
                    &[],
                    axum::response::Html(
                        "<html><title>Bad Gateway</title><body>noise</body></html>",
                    ),
                ),
            },
        )
        .await;
    let stack = api.stack_builder().start().await;
    let run = json!({"kind": "graphql", "query": "query($case: String) { a b }"});
    stack
        .add_http_tool(
            "t",
            &api.url,
            run,
            json!({"side_effects": "read", "cache": {}}),
        )
        .await;
    for _ in 0..2 {
        assert_eq!(
            result(&stack.call("t", json!({"case": "whole"})).await),
            json!({"a": 1, "b": 2})
        );
    }
    assert_eq!(
        api.take_only_request().json()["query"],
        "query($case: String) { a b }"
    );
    for (case, expected_text, partial) in [
        ("none", "no such field", Some(json!(false))),
        ("partial", "b is away", Some(json!(true))),
        ("html", "answered 502: Bad Gateway", None),
    ] {
        for _ in 0..2 {
            let error = stack.call("t", json!({"case": case})).await.error.unwrap();
            assert!(
                error.code == Code::UPSTREAM_ERROR && error.message.ends_with(expected_text),
                "{error:?}"
            );
            assert_eq!(error.details.get("partial"), partial.as_ref());
        }
        assert_eq!(api.take_requests().len(), 2, "{case} is not cached");
    }
}
