//! Webhooks and their callbacks, against the reference library of Standard Webhooks.

use serde_json::{Value, json};
use toolbus_client::{Code, Request};

use crate::support::{
    MockUpstream, Stack, ThirdPartyServer, code, eventually, http_client, http_response, result,
};

const SECRET: &str = "whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";

async fn start() -> (Stack, ThirdPartyServer) {
    let mut receiver = ThirdPartyServer::reserve();
    receiver.start("receiver.mjs", SECRET).await;
    let stack = Stack::builder()
        .set("TOOLBUS_ALLOW_PRIVATE", &receiver.host)
        .start()
        .await;
    stack
        .put_api_credential(&receiver.host, json!({"kind": "webhook", "value": SECRET}))
        .await;
    (stack, receiver)
}

/// Sends `body` as a callback, with the signature that `signed` got `age` seconds ago, and returns
/// the status.
async fn send_callback(
    receiver: &ThirdPartyServer,
    url: &Value,
    (signed, age): (&str, u32),
    body: &'static str,
) -> u16 {
    let mut request = http_client().post(url.as_str().unwrap()).body(body);
    for (name, value) in receiver
        .get(&format!("/sign/{signed}/{age}"))
        .await
        .as_object()
        .unwrap()
    {
        request = request.header(name, value.as_str().unwrap());
    }
    request.send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn a_webhook_verifies_under_its_own_secret_alone() {
    let (stack, receiver) = start().await;
    stack
        .add_http_tool(
            "hook",
            &receiver.url,
            json!({"kind": "webhook", "credential": "api"}),
            json!({}),
        )
        .await;
    assert_eq!(
        result(&stack.call("hook", json!({"text": "é"})).await),
        json!({"received": true})
    );
    let payload = &receiver.get("/verified").await[0];
    assert_eq!(payload["type"], json!("hook"));
    assert_eq!(payload["data"], json!({"text": "é"}));
    stack
        .put_api_credential(
            &receiver.host,
            json!({"kind": "webhook", "value": SECRET.replace("AAEC", "BBBB")}),
        )
        .await;
    assert_eq!(
        code(&stack.call("hook", json!({})).await),
        Code::CREDENTIAL_REFUSED
    );
}

#[tokio::test]
async fn a_call_waits_without_a_worker_for_one_signed_callback_or_its_deadline() {
    let (stack, receiver) = start().await;
    let run = json!({"kind": "webhook", "credential": "api", "await_callback": true});
    stack
        .add_http_tool("hook", &receiver.url, run.clone(), json!({}))
        .await;
    stack
        .add_http_tool(
            "hasty",
            &receiver.url,
            run,
            json!({"limits": {"timeout_seconds": 2}}),
        )
        .await;
    let mut ids = Vec::new();
    for _ in 0..2 {
        ids.push(stack.submit(Request::new("hook", json!({}))).await);
        stack
            .wait_until_waiting_for(ids.last().unwrap(), "callback")
            .await;
    }
    assert_eq!(
        code(&stack.call("hasty", json!({})).await),
        Code::UPSTREAM_TIMEOUT
    );
    stack.workers[0].kill().await;

    let sent = receiver.get("/verified").await;
    let url = &sent[0]["callback_url"];
    let cancelled_callback_url = &sent[1]["callback_url"];
    assert_eq!(send_callback(&receiver, url, ("1", 0), "2").await, 401);
    assert_eq!(send_callback(&receiver, url, ("1", 3600), "1").await, 401);
    assert_eq!(send_callback(&receiver, url, ("x", 0), "x").await, 400);
    assert_eq!(
        send_callback(
            &receiver,
            &json!(format!("{}0", url.as_str().unwrap())),
            ("1", 0),
            "1"
        )
        .await,
        404
    );
    assert_eq!(send_callback(&receiver, url, ("42", 0), "42").await, 200);
    assert_eq!(send_callback(&receiver, url, ("43", 0), "43").await, 409);
    assert_eq!(result(&stack.wait_for_outcome(&ids[0]).await), 42);
    stack
        .events
        .wait_for_event("tool.execution.completed", &ids[0])
        .await;

    stack.http.cancel(&ids[1]).await.unwrap();
    assert_eq!(
        send_callback(&receiver, cancelled_callback_url, ("1", 0), "1").await,
        409
    );
}

#[tokio::test]
async fn a_callback_holds_although_its_delivery_then_fails() {
    let api = MockUpstream::start(|_| http_response(502, &[], ())).await;
    let mut signer = ThirdPartyServer::reserve();
    signer.start("receiver.mjs", SECRET).await;
    let stack = api.stack_builder().start().await;
    stack
        .put_api_credential(&api.host, json!({"kind": "webhook", "value": SECRET}))
        .await;
    let run = json!({"kind": "webhook", "credential": "api", "await_callback": true});
    stack
        .add_http_tool(
            "hook",
            &api.url,
            run,
            json!({"idempotent": true, "retry": {}}),
        )
        .await;
    api.hold_responses(true);
    let id = stack.submit(Request::new("hook", json!({}))).await;
    eventually("it is delivered", async || api.request_count() == 1).await;
    assert_eq!(
        send_callback(
            &signer,
            &api.take_only_request().json()["callback_url"],
            ("42", 0),
            "42"
        )
        .await,
        200
    );
    api.hold_responses(false);
    assert_eq!(result(&stack.wait_for_outcome(&id).await), json!(42));
    assert_eq!(api.request_count(), 0);
}
