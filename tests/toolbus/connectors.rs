//! Every operation of the bundled connectors, against replies written from each vendor's
//! documentation.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::Deserialize;
use serde_json::{Value, json};
use toolbus_client::Code;

use crate::support::{
    MockUpstream, RecordedRequest, Stack, code, github_openapi_path, http_response, json_ok, result,
};

/// One entry of a file in `connectors/`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    call: String,
    with: Value,
    exchanges: VecDeque<Exchange>,
    /// The expected result. Its `truncated` and `next` must match those of the response.
    gives: Option<Value>,
    /// Whether the response is truncated, for a result that has no `truncated` field of its own.
    #[serde(default)]
    is_truncated: bool,
    /// The expected error's code, and part of its message.
    fails: Option<(Code, String)>,
}

/// A request that the mock expects, and its response.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Exchange {
    /// The method and the path.
    request: String,
    query: Option<Value>,
    sent: Option<Value>,
    status: Option<u16>,
    /// The response's headers, in which `HOST` stands for the mock's address.
    #[serde(default)]
    headers: BTreeMap<String, String>,
    reply: Option<Value>,
}

async fn connect(stack: &Stack, api: &MockUpstream, vendor: &str, flags: &[&str]) -> Value {
    std::fs::write(stack.dir.path().join("secret"), "the-token\n").unwrap();
    stack
        .command_json(
            &[
                &[
                    "connect",
                    vendor,
                    "--base-url",
                    &api.url,
                    "--file",
                    "secret",
                ],
                flags,
            ]
            .concat(),
        )
        .await
}

/// Runs a vendor's cases against a mock, and returns every request that the mock received.
async fn run_cases(
    vendor: &str,
    cases: &str,
    flags: &[&str],
    authorization: &str,
) -> Vec<RecordedRequest> {
    let api = MockUpstream::start(|_| json_ok(json!({}))).await;
    let cases: Vec<Case> = serde_saphyr::from_str(cases).unwrap();
    let stack = api.stack_builder().start().await;
    let mut all = Vec::new();
    let tools = connect(&stack, &api, vendor, flags).await;
    let tools = tools["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|tool| tool["tool_id"].as_str().unwrap().to_owned());
    let succeeding = cases
        .iter()
        .filter(|case| case.gives.is_some())
        .map(|case| format!("{vendor}__{}", case.call));
    assert_eq!(BTreeSet::from_iter(tools), succeeding.collect());

    for Case {
        call,
        with,
        exchanges,
        gives,
        is_truncated,
        fails,
    } in cases
    {
        let mut script = exchanges.clone();
        api.answer_with(move |seen| {
            let Exchange {
                status,
                headers,
                reply,
                ..
            } = script.pop_front().unwrap();
            let values: Vec<_> = headers
                .values()
                .map(|value| value.replace("HOST", seen.header("host")))
                .collect();
            let headers: Vec<_> = headers
                .keys()
                .zip(&values)
                .map(|(name, value)| (&**name, &**value))
                .collect();
            http_response(
                status.unwrap_or(200),
                &headers,
                reply.map(axum::Json).ok_or(()),
            )
        });
        let response = stack.call(&format!("{vendor}__{call}"), with).await;
        let seen = api.take_requests();
        assert_eq!(seen.len(), exchanges.len(), "{call}: {response:?}");
        for (seen, expected) in seen.iter().zip(exchanges) {
            assert_eq!(
                format!("{} {}", seen.method, seen.uri.path()),
                expected.request
            );
            assert_eq!(seen.query(), expected.query.unwrap_or(json!({})), "{call}");
            assert_eq!(seen.json(), expected.sent.unwrap_or_default(), "{call}");
            assert_eq!(seen.header("authorization"), authorization);
            assert!(
                seen.body.is_empty() || seen.header("content-type").starts_with("application/json")
            );
        }
        match fails {
            Some((expected, expected_text)) => {
                assert_eq!(code(&response), expected, "{call}");
                assert!(
                    response
                        .error
                        .as_ref()
                        .unwrap()
                        .message
                        .contains(&expected_text),
                    "{response:?}"
                );
            }
            None => {
                let result = result(&response);
                let metadata = &response.execution_metadata;
                assert_eq!(
                    metadata.truncated,
                    is_truncated || result["truncated"] == true,
                    "{call}"
                );
                assert_eq!(json!(metadata.next), result["next"], "{call}");
                assert_eq!(Some(result), gives, "{call}");
            }
        }
        all.extend(seen);
    }
    all
}

const ATLASSIAN: (&[&str], &str) = (
    &["--email", "me@example.org"],
    "Basic bWVAZXhhbXBsZS5vcmc6dGhlLXRva2Vu",
);

#[tokio::test]
async fn the_jira_connector_passes_its_cases() {
    run_cases(
        "jira",
        include_str!("connectors/jira.yaml"),
        ATLASSIAN.0,
        ATLASSIAN.1,
    )
    .await;
}

#[tokio::test]
async fn the_confluence_connector_passes_its_cases() {
    run_cases(
        "confluence",
        include_str!("connectors/confluence.yaml"),
        ATLASSIAN.0,
        ATLASSIAN.1,
    )
    .await;
}

#[tokio::test]
async fn the_slack_connector_passes_its_cases() {
    run_cases(
        "slack",
        include_str!("connectors/slack.yaml"),
        &[],
        "Bearer the-token",
    )
    .await;
}

#[tokio::test]
async fn the_github_connector_passes_its_cases_and_fits_githubs_openapi_description() {
    let description: Value =
        serde_json::from_slice(&std::fs::read(github_openapi_path().await).unwrap()).unwrap();
    let resolve = |part: &Value| {
        part["$ref"]
            .as_str()
            .map_or(part, |to| description.pointer(&to[1..]).unwrap())
            .clone()
    };
    for seen in run_cases(
        "github",
        include_str!("connectors/github.yaml"),
        &[],
        "Bearer the-token",
    )
    .await
    {
        assert!(
            seen.header("user-agent").starts_with("toolbus")
                && seen.header("x-github-api-version") == "2022-11-28"
        );
        let mut paths = description["paths"]
            .as_object()
            .unwrap()
            .iter()
            .filter(|(path, _)| matches_template(path, seen.uri.path()));
        let operation = paths
            .find_map(|(_, item)| item.get(seen.method.as_str().to_lowercase()))
            .unwrap();
        let mut query = seen.query().as_object().unwrap().clone();
        for parameter in operation["parameters"]
            .as_array()
            .unwrap()
            .iter()
            .map(resolve)
            .filter(|one| one["in"] == "query")
        {
            match query.remove(parameter["name"].as_str().unwrap()) {
                Some(text) => {
                    let value = text
                        .as_str()
                        .unwrap()
                        .parse::<u64>()
                        .map_or(text.clone(), Value::from);
                    assert!(
                        jsonschema::draft4::is_valid(&parameter["schema"], &value),
                        "{parameter}"
                    );
                }
                None => assert_ne!(parameter["required"], true),
            }
        }
        assert!(query.is_empty(), "{query:?} is not described");
        let schema = &operation["requestBody"]["content"]["application/json"]["schema"];
        if seen.body.is_empty() {
            assert_ne!(operation["requestBody"]["required"], true);
        } else {
            let schema =
                crate::support::merge(schema.clone(), json!({"additionalProperties": false}));
            assert!(
                jsonschema::draft4::is_valid(&schema, &seen.json()),
                "{seen:?}"
            );
        }
    }
}

/// Returns whether `path` matches an OpenAPI path template. A file's path may hold slashes, and the
/// root's path is empty.
fn matches_template(template: &str, path: &str) -> bool {
    let path = if path.ends_with("/contents") {
        &format!("{path}/")
    } else {
        path
    };
    let (template, path): (Vec<_>, Vec<_>) =
        (template.split('/').collect(), path.split('/').collect());
    let has_matching_length = template.len() == path.len()
        || template.len() < path.len() && template.last() == Some(&"{path}");
    has_matching_length
        && template
            .iter()
            .zip(path)
            .all(|(expected, part)| expected.starts_with('{') || *expected == part)
}

#[tokio::test]
async fn each_connector_sets_up_oauth_in_its_vendors_way() {
    let api = MockUpstream::start(|seen| match seen.uri.path() {
        "/login/oauth/access_token" => {
            http_response(200, &[], "access_token=granted&token_type=bearer")
        }
        "/api/oauth.v2.access" => {
            json_ok(json!({"ok": true, "access_token": "granted", "authed_user": {"id": "U1"}}))
        }
        "/oauth/token" if seen.json()["code"] == "c" => {
            json_ok(json!({"access_token": "granted", "expires_in": 3600}))
        }
        _ => http_response(404, &[], ()),
    })
    .await;
    let stack = api.stack_builder().start().await;
    for (vendor, asks, tool, parameters) in [
        (
            "github",
            "/login/oauth/authorize?",
            "get_repo",
            json!({"owner": "o", "repo": "r"}),
        ),
        ("slack", "/oauth/v2/authorize?", "list_channels", json!({})),
        (
            "jira",
            "/authorize?audience=api.atlassian.com&prompt=consent&",
            "list_projects",
            json!({}),
        ),
        (
            "confluence",
            "/authorize?audience=api.atlassian.com&prompt=consent&",
            "list_spaces",
            json!({}),
        ),
    ] {
        let report = connect(
            &stack,
            &api,
            vendor,
            &["--client-id", "app", "--oauth-url", &api.url],
        )
        .await;
        let link = report["consent"]["consent_url"].as_str().unwrap();
        assert!(link.starts_with(&format!("{}{asks}", api.url)), "{link}");
        let back = format!(
            "/v1/oauth/callback?code=c&state={}",
            link.split_once("state=").unwrap().1
        );
        assert_eq!(
            stack.http_request("", "GET", &back, "").await.0,
            200,
            "{vendor}"
        );
        api.take_only_request();
        stack.call(&format!("{vendor}__{tool}"), parameters).await;
        assert_eq!(
            api.take_only_request().header("authorization"),
            "Bearer granted"
        );
    }
}

#[tokio::test]
async fn each_user_of_slack_gets_their_own_token_and_never_the_bots() {
    let api = MockUpstream::start(
        |seen| match (seen.uri.path(), seen.form()["code"].as_str()) {
            ("/api/oauth.v2.access", Some("bot")) => {
                json_ok(json!({"ok": true, "access_token": "the-bot", "authed_user": {"id": "U1"}}))
            }
            ("/api/oauth.v2.access", Some(_)) => {
                let user =
                    json!({"id": "U1", "access_token": "the-user", "refresh_token": "refresh-1"});
                json_ok(json!({"ok": true, "access_token": "the-bot", "authed_user": user}))
            }
            ("/api/oauth.v2.access", None) => {
                json_ok(json!({"ok": true, "access_token": "renewed", "token_type": "user"}))
            }
            _ if seen.header("authorization") == "Bearer renewed" => {
                json_ok(json!({"ok": true, "channels": []}))
            }
            _ => json_ok(json!({"ok": false, "error": "token_expired"})),
        },
    )
    .await;
    let stack = api.stack_builder().start().await;
    connect(
        &stack,
        &api,
        "slack",
        &["--client-id", "app", "--oauth-url", &api.url, "--per-user"],
    )
    .await;
    let key = stack.new_key(json!({"user_id": "u-1"})).await;
    let refusal = stack
        .call_as(&key, "slack__list_channels", json!({}))
        .await
        .error
        .unwrap();
    let link = url::Url::parse(refusal.details["consent_url"].as_str().unwrap()).unwrap();
    let asked: BTreeMap<_, _> = link.query_pairs().collect();
    assert!(
        asked["user_scope"].contains("search:read") && !asked.contains_key("scope"),
        "{link}"
    );

    for (code, status) in [("bot", 502), ("user", 200)] {
        let back = format!("/v1/oauth/callback?code={code}&state={}", asked["state"]);
        assert_eq!(stack.http_request("", "GET", &back, "").await.0, status);
    }
    api.take_requests();
    assert_eq!(
        result(&stack.call_as(&key, "slack__list_channels", json!({})).await)["channels"],
        json!([])
    );
    let sent: Vec<_> = api
        .take_requests()
        .iter()
        .map(|seen| seen.header("authorization").to_owned())
        .collect();
    assert_eq!(sent, ["Bearer the-user", "", "Bearer renewed"]);
}

#[tokio::test]
async fn paging_reaches_the_501st_github_issue() {
    let api = MockUpstream::start(|seen| {
        let page: u64 = seen.query()["after"]
            .as_str()
            .map_or(0, |page| page.parse().unwrap());
        let issue = |number: u64| {
            json!({
                "number": number,
                "pull_request": number.is_multiple_of(50).then_some(json!({"url": "u"})),
            })
        };
        let link = format!(
            r#"<http://{}/repositories/1/issues?after={}>; rel="next""#,
            seen.header("host"),
            page + 1
        );
        let issues: Vec<_> = (page * 100..page * 100 + 100).map(issue).collect();
        http_response(
            200,
            &[("link", if page < 6 { &link } else { "" })],
            axum::Json(issues),
        )
    })
    .await;
    let stack = api.stack_builder().start().await;
    connect(&stack, &api, "github", &[]).await;
    let mut parameters = json!({"owner": "o", "repo": "r", "limit": 500});
    let first = result(&stack.call("github__list_issues", parameters.clone()).await);
    parameters["cursor"] = first["next"].clone();
    let second = result(&stack.call("github__list_issues", parameters).await);
    assert_eq!([&first["truncated"], &second["truncated"]], [true, false]);
    let issues = [&first, &second]
        .into_iter()
        .flat_map(|part| part["issues"].as_array().unwrap());
    let numbers: Vec<_> = issues
        .map(|issue| issue["number"].as_u64().unwrap())
        .collect();
    assert_eq!(
        numbers,
        Vec::from_iter((0..700_u64).filter(|number| !number.is_multiple_of(50)))
    );
}

#[tokio::test]
async fn connecting_again_keeps_the_address() {
    let api = MockUpstream::start(|_| json_ok(json!({}))).await;
    let stack = api.stack_builder().workers(0).start().await;
    for (vendor, flags) in [
        ("github", &[][..]),
        ("jira", &["--email", "someone@example.org"]),
    ] {
        connect(&stack, &api, vendor, flags).await;
        let again = stack
            .command_json(&["connect", vendor, "--tools-only"])
            .await;
        let tools = again["items"].as_array().unwrap();
        assert!(!tools.is_empty());
        assert!(
            tools.iter().all(|tool| tool["version"] == "1.0.0"),
            "{again}"
        );
    }
    stack
        .command_json(&["connect", "github", "--file", "secret"])
        .await;
    let credentials = stack
        .admin_request("GET", "/v1/credentials", json!({}))
        .await;
    let github = &credentials["items"][0];
    assert_eq!(github["name"], json!("github"));
    assert_eq!(github["hosts"], json!([api.host]));
}
