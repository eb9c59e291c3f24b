//! OAuth against a real provider, and against mocks of the ways that providers go wrong.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use serde_json::{Value, json};
use toolbus_client::{Code, Response};

use crate::support::{
    MockUpstream, Stack, ThirdPartyServer, code, eventually, http_response, json_ok, merge, result,
};

/// Starts a stack and a real provider. The tool `t` asks the provider's `path` who is calling.
async fn start_with_provider(path: &str, more: Value) -> (Stack, ThirdPartyServer) {
    let mut provider = ThirdPartyServer::reserve();
    let stack = Stack::builder()
        .set("TOOLBUS_ALLOW_PRIVATE", &provider.host)
        .workers(2)
        .start()
        .await;
    provider
        .start(
            "provider.mjs",
            &format!("{}/v1/oauth/callback", stack.coordinator.url),
        )
        .await;
    let mut client = json!({
        "kind": "oauth2", "token_url": format!("{}/token", provider.url), "token_request": "basic",
        "client_id": "toolbus", "client_secret": "a secret: of the +client",
    });
    if more.get("scope").is_some() {
        client["authorize_url"] = format!("{}/auth", provider.url).into();
    }
    stack
        .put_api_credential(&provider.host, merge(client, more))
        .await;
    let run = json!({"credential": "api"});
    stack
        .add_http_tool(
            "t",
            &format!("{}{path}", provider.url),
            run,
            json!({"side_effects": "read"}),
        )
        .await;
    (stack, provider)
}

#[track_caller]
fn consent_url(response: &Response) -> String {
    assert_eq!(code(response), Code::CREDENTIAL_MISSING, "{response:?}");
    response.error.as_ref().unwrap().details["consent_url"]
        .as_str()
        .unwrap()
        .to_owned()
}

/// Signs in and consents as a browser would, and returns the last page.
async fn consent(link: &str, login: &str) -> String {
    let browser = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .redirect(reqwest::redirect::Policy::none());
    let browser = browser.build().unwrap();
    let mut url = url::Url::parse(link).unwrap();
    let mut cookies = BTreeMap::new();
    let mut form = None;
    for _ in 0..20 {
        let request = match form.take() {
            Some(form) => browser
                .post(url.clone())
                .header("content-type", "application/x-www-form-urlencoded")
                .body(form),
            None => browser.get(url.clone()),
        };
        let jar: String = cookies
            .iter()
            .map(|(name, value)| format!("{name}={value}; "))
            .collect();
        let response = request.header("cookie", jar).send().await.unwrap();
        for cookie in response.headers().get_all("set-cookie") {
            let (name, value) = cookie
                .to_str()
                .unwrap()
                .split(';')
                .next()
                .unwrap()
                .split_once('=')
                .unwrap();
            cookies.insert(name.to_owned(), value.to_owned());
        }
        if let Some(location) = response.headers().get("location") {
            url = url.join(location.to_str().unwrap()).unwrap();
            continue;
        }
        let page = response.text().await.unwrap();
        match ["login", "consent"]
            .iter()
            .find(|prompt| page.contains(&format!(r#"name="prompt" value="{prompt}""#)))
        {
            Some(prompt) => form = Some(format!("prompt={prompt}&login={login}&password=any")),
            None => return page,
        }
    }
    panic!("the consent never ended");
}

#[tokio::test]
async fn a_client_gets_one_token_for_the_whole_fleet() {
    let (stack, provider) = start_with_provider("/client", json!({})).await;
    for response in join_all((0..10).map(|_| stack.call("t", json!({})))).await {
        assert_eq!(result(&response), "toolbus");
    }
    assert_eq!(provider.get("/grants").await, json!(["client_credentials"]));
}

#[tokio::test]
async fn a_tenant_consents_once_and_its_rotating_grant_is_kept_alive() {
    let (stack, provider) = start_with_provider("/me", json!({"scope": "openid"})).await;
    let link = consent_url(&stack.call("t", json!({})).await);
    assert!(consent(&link, "u-1").await.contains("`api` is connected"));
    assert!(consent(&link, "u-2").await.contains("expired or been used"));
    for _ in 0..3 {
        for response in join_all((0..10).map(|_| stack.call("t", json!({})))).await {
            assert_eq!(result(&response), json!({"sub": "u-1"}));
        }
        provider.get("/expire").await;
    }
    assert_eq!(
        provider.get("/grants").await,
        json!(["authorization_code", "refresh_token", "refresh_token"])
    );
    assert_eq!(
        stack
            .http_request("", "GET", "/v1/oauth/callback?code=a&state=forged", "")
            .await
            .0,
        400
    );
    stack
        .command_json(&["credential", "disconnect", "api"])
        .await;
    consent_url(&stack.call("t", json!({})).await);
}

#[tokio::test]
async fn each_user_consents_for_themselves() {
    let (stack, provider) =
        start_with_provider("/me", json!({"scope": "openid", "per_user": true})).await;
    let cached = json!({"side_effects": "read", "cache": {}});
    stack
        .add_http_tool(
            "t",
            &format!("{}/me", provider.url),
            json!({"credential": "api"}),
            cached,
        )
        .await;
    for user in ["u-1", "u-2"] {
        let key = stack.new_key(json!({"user_id": user})).await;
        consent(
            &consent_url(&stack.call_as(&key, "t", json!({})).await),
            user,
        )
        .await;
        assert_eq!(
            result(&stack.call_as(&key, "t", json!({})).await),
            json!({"sub": user})
        );
    }
    let unverified = stack
        .call_as(
            &stack.new_key(json!({})).await,
            "t",
            json!({"user_id": "u-1"}),
        )
        .await;
    assert_eq!(code(&unverified), Code::CREDENTIAL_MISSING);
}

/// Starts a stack with the tool `t`, and a grant that starts from the refresh token `refresh-0`.
async fn start_with_mock(api: &MockUpstream) -> Stack {
    let stack = api.stack_builder().workers(2).start().await;
    let client = json!({
        "kind": "oauth2", "token_url": format!("{}/token", api.url),
        "client_id": "id", "client_secret": "the-secret", "refresh_token": "refresh-0",
    });
    stack.put_api_credential(&api.host, client).await;
    stack
        .add_http_tool("t", &api.url, json!({"credential": "api"}), json!({}))
        .await;
    stack
}

fn take_refresh_tokens(api: &MockUpstream) -> Vec<Value> {
    api.take_requests()
        .iter()
        .filter(|seen| seen.uri == "/token")
        .map(|seen| seen.form()["refresh_token"].clone())
        .collect()
}

#[tokio::test]
async fn twenty_calls_spend_a_refresh_token_once_and_a_failed_refresh_loses_nothing() {
    let api = MockUpstream::start(|_| http_response(503, &[], "away")).await;
    let stack = start_with_mock(&api).await;
    assert_eq!(
        code(&stack.call("t", json!({})).await),
        Code::UPSTREAM_ERROR
    );
    assert_eq!(take_refresh_tokens(&api), ["refresh-0"]);

    let mut round = 0;
    let mut is_revoked = false;
    api.answer_with(move |seen| match seen.uri.path() {
        "/token" if !is_revoked && seen.form()["refresh_token"] == format!("refresh-{round}") => {
            round += 1;
            json_ok(json!({
                "access_token": format!("access-{round}"),
                "refresh_token": format!("refresh-{round}"),
            }))
        }
        "/token" => {
            is_revoked = true;
            http_response(400, &[], r#"{"error": "invalid_grant"}"#)
        }
        _ if is_revoked || seen.header("authorization") != format!("Bearer access-{round}") => {
            http_response(401, &[], ())
        }
        _ => json_ok(json!(round)),
    });
    api.hold_responses(true);
    let release = async {
        eventually("all run", async || {
            stack.count_executions("state = 'running'").await == 20 && api.request_count() > 0
        })
        .await;
        api.hold_responses(false);
    };
    let (responses, ()) = tokio::join!(
        join_all((0..20).map(|_| stack.call("t", json!({})))),
        release
    );
    assert!(responses.iter().all(|response| result(response) == 1));
    assert_eq!(take_refresh_tokens(&api), ["refresh-0"]);

    for worker in &stack.workers {
        worker.kill().await;
    }
    let _replacement = stack.add_node("worker", &[]).await;
    api.answer_with(|seen| {
        if seen.uri == "/token" {
            json_ok(json!({"access_token": "access-2"}))
        } else {
            http_response(401, &[], ())
        }
    });
    assert_eq!(
        code(&stack.call("t", json!({})).await),
        Code::CREDENTIAL_REFUSED
    );
    assert_eq!(
        take_refresh_tokens(&api),
        ["refresh-1"],
        "the rotated token outlives the worker that got it"
    );
}

#[tokio::test]
async fn a_refresh_that_brings_no_refresh_token_keeps_the_old_one() {
    let mut round = 0;
    let api = MockUpstream::start(move |seen| {
        round += usize::from(seen.uri == "/token");
        json_ok(if seen.uri == "/token" {
            json!({"access_token": format!("access-{round}"), "expires_in": 1})
        } else {
            json!(round)
        })
    })
    .await;
    let stack = start_with_mock(&api).await;
    for round in 1..=4 {
        assert_eq!(result(&stack.call("t", json!({})).await), round);
        // The access token expires after one second, so the next call must refresh it.
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    assert_eq!(take_refresh_tokens(&api), ["refresh-0"; 4]);
    stack
        .command_json(&["credential", "disconnect", "api"])
        .await;
    assert_eq!(
        code(&stack.call("t", json!({})).await),
        Code::CREDENTIAL_MISSING
    );
    assert_eq!(api.request_count(), 0);
}

/// Builds an OAuth credential for which a person must consent at the mock.
fn credential_needing_consent(api: &MockUpstream) -> Value {
    json!({
        "kind": "oauth2",
        "token_url": format!("{}/token", api.url),
        "authorize_url": format!("{}/authorize", api.url),
        "client_id": "id",
        "client_secret": "the-secret",
        "scope": "read",
    })
}

/// Returns from the provider with an authorization code, and returns the page that the person sees.
async fn return_from_provider(stack: &Stack, link: &str) -> String {
    let state = link.split_once("state=").unwrap().1;
    let browser = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .build()
        .unwrap();
    let page = browser
        .get(format!(
            "{}/v1/oauth/callback?code=c&state={state}",
            stack.coordinator.url
        ))
        .send();
    page.await.unwrap().text().await.unwrap()
}

/// Makes the token endpoint answer with `status` and `reply`, and the API accept only the access
/// token in `reply`.
fn revoke_and_answer(api: &MockUpstream, status: u16, reply: Value) {
    api.answer_with(move |seen| match seen.uri.path() {
        "/token" => http_response(status, &[], axum::Json(reply.clone())),
        _ if reply["access_token"]
            == seen.header("authorization").trim_start_matches("Bearer ") =>
        {
            json_ok(json!("done"))
        }
        _ => http_response(401, &[], ()),
    });
}

#[tokio::test]
async fn a_grant_outlives_a_new_secret_and_a_failed_renewal_names_its_cause() {
    let api = MockUpstream::start(|_| json_ok(json!({}))).await;
    let stack = api.stack_builder().start().await;
    stack
        .put_api_credential(&api.host, credential_needing_consent(&api))
        .await;
    stack
        .add_http_tool(
            "t",
            &api.url,
            json!({"credential": "api"}),
            json!({"side_effects": "read"}),
        )
        .await;
    revoke_and_answer(
        &api,
        200,
        json!({"access_token": "access-1", "refresh_token": "refresh-1"}),
    );
    let page = return_from_provider(&stack, &consent_url(&stack.call("t", json!({})).await)).await;
    assert_eq!(page, "`api` is connected. You can close this page.\n");

    for (status, error, expected) in [
        (
            200,
            "incorrect_client_credentials",
            Code::CREDENTIAL_REFUSED,
        ),
        (400, "unauthorized_client", Code::CREDENTIAL_REFUSED),
        (400, "invalid_scope", Code::CREDENTIAL_REFUSED),
        (400, "temporarily_unavailable", Code::UPSTREAM_ERROR),
        (200, "bad_refresh_token", Code::CREDENTIAL_MISSING),
        (400, "invalid_grant", Code::CREDENTIAL_MISSING),
    ] {
        revoke_and_answer(&api, status, json!({"error": error}));
        let response = stack.call("t", json!({})).await;
        assert_eq!(code(&response), expected, "{error}");
        assert!(response.error.unwrap().message.contains(error));
    }

    stack
        .put_api_credential(
            &api.host,
            merge(
                credential_needing_consent(&api),
                json!({"client_secret": "a-new-secret"}),
            ),
        )
        .await;
    revoke_and_answer(&api, 200, json!({"access_token": "access-2"}));
    api.take_requests();
    assert_eq!(result(&stack.call("t", json!({})).await), "done");
    let renewal = api
        .take_requests()
        .into_iter()
        .find(|seen| seen.uri == "/token")
        .unwrap()
        .form();
    assert_eq!(
        [&renewal["refresh_token"], &renewal["client_secret"]],
        ["refresh-1", "a-new-secret"]
    );

    for change in [
        json!({"client_id": "another"}),
        json!({"scope": "write"}),
        json!({"hosts": [api.host, "b.example"]}),
    ] {
        stack
            .put_api_credential(&api.host, merge(credential_needing_consent(&api), change))
            .await;
        consent_url(&stack.call("t", json!({})).await);
        stack
            .put_api_credential(&api.host, credential_needing_consent(&api))
            .await;
        return_from_provider(&stack, &consent_url(&stack.call("t", json!({})).await)).await;
        assert_eq!(result(&stack.call("t", json!({})).await), "done");
    }
}

#[tokio::test]
async fn a_person_is_told_that_a_grant_without_a_refresh_token_will_lapse() {
    let api = MockUpstream::start(|_| json_ok(json!({}))).await;
    let stack = api.stack_builder().start().await;
    stack
        .put_api_credential(&api.host, credential_needing_consent(&api))
        .await;
    stack
        .add_http_tool(
            "t",
            &api.url,
            json!({"credential": "api"}),
            json!({"side_effects": "read"}),
        )
        .await;
    revoke_and_answer(
        &api,
        200,
        json!({"access_token": "access-1", "expires_in": 3600}),
    );
    let page = return_from_provider(&stack, &consent_url(&stack.call("t", json!({})).await)).await;
    assert!(
        page.contains("will lapse in about 59 min, because the provider gave no refresh token"),
        "{page}"
    );
    assert_eq!(result(&stack.call("t", json!({})).await), "done");

    revoke_and_answer(&api, 400, json!({}));
    let response = stack.call("t", json!({})).await;
    consent_url(&response);
    assert!(
        response
            .error
            .unwrap()
            .message
            .contains("the provider gave no refresh token")
    );
}

#[tokio::test]
async fn a_refusal_under_200_renews_the_token_as_a_401_does() {
    let api = MockUpstream::start(
        |seen| match (seen.uri.path(), seen.header("authorization")) {
            ("/token", _) if seen.form()["refresh_token"] == "refresh-0" => {
                json_ok(json!({"access_token": "access-1", "refresh_token": "refresh-1"}))
            }
            ("/token", _) => json_ok(json!({"access_token": "access-2"})),
            (_, "Bearer access-2") => json_ok(json!({"ok": true})),
            _ => json_ok(json!({"ok": false, "error": "token_expired"})),
        },
    )
    .await;
    let stack = start_with_mock(&api).await;
    let run =
        json!({"credential": "api", "credential_refused_when": "body.error == 'token_expired'"});
    stack
        .add_http_tool("t", &api.url, run, json!({"side_effects": "read"}))
        .await;
    assert_eq!(
        result(&stack.call("t", json!({})).await),
        json!({"ok": true})
    );
    assert_eq!(take_refresh_tokens(&api), ["refresh-0", "refresh-1"]);
}
