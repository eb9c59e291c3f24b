//! Every route that the coordinator has, against every kind of key and against another tenant.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{Value, json};
use toolbus_client::Request;

use crate::support::{OPERATOR_KEY, Stack, tool_listing};

/// Who may use each route: (o)perator, (a)gent, (t)oken, (v)iewer, a(p)prover, ad(m)in, (-) no key.
/// Then what another tenant's admin gets for the first tenant's thing, where `own` means that the
/// route acts on the asker's own tenant.
const RULES: &str = "
    POST   /v1/keys                           om      own
    GET    /v1/keys                           om      own
    DELETE /v1/keys/{id}                      om      404
    POST   /v1/tokens                         am      own
    DELETE /v1/tokens/{id}                    m       404
    GET    /v1/issuers                        m       own
    PUT    /v1/issuers/{name}                 m       own
    DELETE /v1/issuers/{name}                 m       404
    GET    /v1/tenant                         vpm     own
    PUT    /v1/tenant                         m       own
    POST   /v1/tools                          om      own
    POST   /v1/bundles                        om      own
    GET    /v1/tools                          oatvpm  own
    GET    /v1/tools/{id}                     oatvpm  404
    DELETE /v1/tools/{id}                     om      404
    POST   /v1/tools/{id}/deprecate           om      404
    POST   /v1/tools/{id}/disable             om      404
    POST   /v1/tools/{id}/enable              om      404
    DELETE /v1/tools/{id}/cache               m       404
    GET    /v1/cache                          vpm     own
    POST   /v1/tools/search                   atvpm   own
    GET    /v1/tools/search                   oatvpm  404
    DELETE /v1/tools/search                   om      404
    GET    /v1/search                         vpm     own
    DELETE /v1/search/intents                 m       own
    GET    /v1/recommendations                atvpm   own
    GET    /v1/tools/{id}/usage               vpm     404
    GET    /v1/advice                         vpm     own
    GET    /v1/projects/{id}/experiment       vpm     404
    PUT    /v1/projects/{id}/experiment       m       404
    DELETE /v1/projects/{id}/experiment       m       404
    GET    /v1/jobs                           o       403
    POST   /v1/jobs/{name}/run                o       403
    POST   /v1/mcp-servers                    m       own
    GET    /v1/mcp-servers                    m       own
    GET    /v1/mcp-servers/{name}             m       404
    POST   /v1/mcp-servers/{name}/accept      m       404
    DELETE /v1/mcp-servers/{name}             m       404
    POST   /mcp                               atm     own
    POST   /v1/tool-calls                     atm     own
    GET    /v1/agent-calls/{key}              atm     404
    POST   /v1/agent-calls/{key}              atm     own
    POST   /v1/executions                     atm     404
    GET    /v1/executions                     atvpm   own
    GET    /v1/executions/{id}                atvpm   404
    GET    /v1/executions/{id}/response       atvpm   404
    GET    /v1/executions/{id}/status         atvpm   404
    GET    /v1/executions/{id}/checkpoints    atvpm   404
    DELETE /v1/executions/{id}/checkpoints    atm     404
    POST   /v1/executions/{id}/cancel         atm     404
    POST   /v1/executions/{id}/approve        pm      404
    POST   /v1/executions/{id}/reject         pm      404
    GET    /v1/approvals                      pm      own
    POST   /v1/artifacts                      atm     own
    GET    /v1/artifacts/{id}                 atvpm   404
    GET    /v1/projects                       vpm     own
    GET    /v1/projects/{id}                  vpm     404
    PUT    /v1/projects/{id}                  m       own
    DELETE /v1/projects/{id}                  m       404
    GET    /v1/projects/{id}/tools            vpm     404
    POST   /v1/projects/{id}/tools            m       404
    DELETE /v1/projects/{id}/tools/{tool_id}  m       404
    DELETE /v1/projects/{id}/tools/usage      m       404
    GET    /v1/projects/{id}/tools/usage      vpm     404
    GET    /v1/projects/{id}/members          vpm     404
    POST   /v1/projects/{id}/members          m       404
    DELETE /v1/projects/{id}/members          m       404
    GET    /v1/policies                       vpm     own
    GET    /v1/policies/{name}                vpm     404
    PUT    /v1/policies/{name}                m       own
    DELETE /v1/policies/{name}                m       404
    GET    /v1/hooks                          vpm     own
    GET    /v1/hooks/{name}                   vpm     404
    PUT    /v1/hooks/{name}                   m       own
    DELETE /v1/hooks/{name}                   m       404
    GET    /v1/triggers                       vpm     own
    GET    /v1/triggers/{name}                vpm     404
    PUT    /v1/triggers/{name}                m       own
    DELETE /v1/triggers/{name}                m       404
    POST   /v1/dry-run                        m       own
    GET    /v1/credentials                    m       own
    PUT    /v1/credentials/{name}             m       own
    DELETE /v1/credentials/{name}             m       404
    POST   /v1/credentials/{name}/consent     m       404
    DELETE /v1/credentials/{name}/consent     m       404
    GET    /v1/oauth/callback                 -oatvpm open
    POST   /v1/callbacks/{id}                 -oatvpm open
    GET    /v1/me                             oatvpm  own
    GET    /v1/overview                       ovpm    own
    GET    /v1/events                         atvpm   own
    GET    /v1/breakers                       vpm     own
    DELETE /v1/breakers/{name}                m       404
    GET    /v1/dead                           o       403
    POST   /v1/dead/{id}/replay               o       403
    DELETE /v1/dead/{id}                      o       403
    POST   /v1/executions/{id}/rerun          m       404
    GET    /v1/tools/{id}/manifest            om      404
    GET    /v1/rollouts                       vpm     own
    PUT    /v1/tools/{id}/rollout             m       404
    DELETE /v1/tools/{id}/rollout             m       404
    POST   /v1/tools/{id}/rollback            m       404
    POST   /v1/console/links                  ovpm    own
    POST   /v1/console/sign-in                -oatvpm open
    GET    /openapi.json                      -oatvpm open
    GET    /v1/audit                          ovpm    own
    GET    /v1/audit/export                   ovpm    own
    GET    /v1/audit/verify                   ovpm    own";

/// In everything that the first tenant stores.
const MARK: &str = "of-the-first-tenant";

/// What these answer changes by itself, or is not a tenant's.
const MOVING: [&str; 6] = [
    "audit",
    "callback",
    "/v1/search",
    "jobs",
    "overview",
    "dead",
];

fn rules() -> Vec<[&'static str; 4]> {
    RULES
        .trim()
        .lines()
        .map(|line| {
            line.split_whitespace()
                .collect::<Vec<_>>()
                .try_into()
                .unwrap()
        })
        .collect()
}

#[test]
fn every_route_has_a_rule_here() {
    let served: BTreeSet<_> = toolbus_coordinator::routes()
        .into_iter()
        .map(|route| (route.method.to_string(), route.path))
        .collect();
    assert_eq!(
        served,
        rules()
            .into_iter()
            .map(|[method, path, ..]| (method.to_owned(), path))
            .collect()
    );
}

fn body(method: &str, path: &str, mark: &str) -> Value {
    match (
        method,
        path.split('/').nth(2).unwrap_or_default(),
        path.rsplit('/').next().unwrap(),
    ) {
        ("POST", "keys", _) => json!({"role": "viewer", "agent_did": mark}),
        ("PUT", "issuers", _) => {
            let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
            json!({
                "issuer": mark,
                "public_key": key.public_key_pem(),
            })
        }
        ("POST", "tools", "tools") => {
            json!({
                "tool_id": "more",
                "description": mark,
                "run": {"kind": "builtin", "name": "echo"},
            })
        }
        ("POST", "bundles", _) => json!({"tools": [body("POST", "/v1/tools", mark)]}),
        ("POST", "executions", "executions") | ("POST", "projects", "tools") => {
            json!({"tool_id": "thing"})
        }
        ("POST", "projects", "members") => json!({"agent_did": "thing"}),
        ("PUT", "policies", _) => {
            json!({"rego": format!("package toolbus\ndeny contains \"{mark}\" if false")})
        }
        ("PUT", "hooks", _) => {
            json!({"tools": [format!("{mark}_*")], "when": "after", "tool_id": "echo"})
        }
        ("PUT", "triggers", _) => {
            json!({"tool_id": "echo", "events": ["failed"], "tools": [format!("{mark}_*")]})
        }
        ("POST", "mcp-servers", "accept") => json!({"tool_id": "thing__t", "digest": ""}),
        ("POST", "", _) => json!({"jsonrpc": "2.0", "id": 1, "method": "tools/list"}),
        ("POST", "tool-calls", _) => {
            json!({"id": "r", "content": [{"type": "tool_use", "id": "u", "name": "thing"}]})
        }
        ("POST", "agent-calls", _) => json!({"name": "thing", "arguments": {}}),
        ("POST", "tools", "search") => json!({"query": "thing of the first tenant"}),
        ("PUT", "projects", "experiment") => json!({"rankings": ["fast", "reliable"]}),
        ("PUT", "tools", "rollout") => json!({"version": "9.0.0", "projects": [mark]}),
        ("POST", "dry-run", _) => json!({"request": {"tool_id": "thing"}}),
        ("PUT", "credentials", _) => {
            json!({"kind": "bearer", "token": "a value", "hosts": [format!("{mark}.example")]})
        }
        _ => json!({}),
    }
}

#[tokio::test]
async fn each_route_serves_its_roles_and_no_other_tenant() {
    let stack = Stack::start().await;
    stack.set_listed_tools(&[tool_listing(MARK, json!({}))]);
    stack
        .add_server(stack.scripted_server("thing", json!({})))
        .await;
    stack.set_listed_tools(&[]);
    stack
        .register(json!({
            "tool_id": "thing",
            "description": MARK,
            "requires_approval": true,
            "run": {"kind": "builtin", "name": "echo"},
        }))
        .await;
    for path in [
        "issuers/thing",
        "projects/thing",
        "policies/thing",
        "hooks/thing",
        "triggers/thing",
        "credentials/thing",
        "projects/thing/experiment",
        "tools/thing/rollout",
    ]
    .map(|path| format!("/v1/{path}"))
    {
        stack
            .admin_request("PUT", &path, body("PUT", &path, MARK))
            .await;
    }
    stack
        .register(json!({
            "tool_id": "search",
            "description": MARK,
            "run": {"kind": "builtin", "name": "echo"},
        }))
        .await;
    stack
        .admin_request(
            "POST",
            "/v1/projects/thing/members",
            json!({"agent_did": "thing"}),
        )
        .await;
    for tool_id in ["thing", "usage", MARK] {
        stack
            .admin_request(
                "POST",
                "/v1/projects/thing/tools",
                json!({"tool_id": tool_id}),
            )
            .await;
    }
    stack
        .http
        .submit(
            &Request::new("thing", json!({"a": MARK})).with_id("thing"),
            Duration::ZERO,
        )
        .await
        .unwrap();
    // A call that ran would change the recommendations at some later time.
    let call = json!({"name": MARK, "arguments": {}});
    stack
        .admin_request("POST", "/v1/agent-calls/thing", call)
        .await;
    let artifact = json!(
        stack
            .http
            .upload(None, "text/plain", MARK.into())
            .await
            .unwrap()
    )["$artifact"]
        .clone();
    let key = stack
        .admin_request("POST", "/v1/keys", body("POST", "/v1/keys", MARK))
        .await["id"]
        .clone();
    let token_id = json!(stack.http.mint_token(&Default::default()).await.unwrap().id);
    let fill = |path: &str, name: &str| {
        let own = [
            ("/v1/keys", &key),
            ("/v1/tokens", &token_id),
            ("/v1/artifacts", &artifact),
        ]
        .into_iter()
        .find(|(start, _)| path.starts_with(start));
        let id = own
            .filter(|_| name == "thing")
            .map_or(name, |(_, id)| id.as_str().unwrap());
        let query = if path.ends_with("members") {
            "?agent_did=thing"
        } else {
            ""
        };
        path.replace("{id}", id)
            .replace("{name}", name)
            .replace("{key}", name)
            .replace("{tool_id}", name)
            + query
    };

    let snapshot = async || {
        let mut seen = Vec::new();
        for [_, path, ..] in rules().into_iter().filter(|[method, path, ..]| {
            *method == "GET" && !MOVING.iter().any(|part| path.contains(part))
        }) {
            let (status, answer) = stack
                .http_request(&stack.key, "GET", &fill(path, "thing"), "")
                .await;
            assert_eq!(status, 200, "{path}: {answer}");
            seen.push(answer);
        }
        seen
    };
    let before = snapshot().await;
    let other = stack
        .new_key(json!({"tenant_id": "other", "role": "admin"}))
        .await;
    let mut ordered = rules();
    ordered.retain(|[.., expected]| *expected != "open");
    ordered.sort_by_key(|[method, .., expected]| *method == "PUT" && *expected == "own");
    for [method, path, _, expected] in ordered {
        let body = if path == "/v1/mcp-servers" {
            stack.scripted_server("more", json!({}))
        } else {
            body(method, path, "other")
        };
        let (status, answer) = stack
            .http_request(&other, method, &fill(path, "thing"), body)
            .await;
        assert!(
            if expected == "own" {
                status < 300
            } else {
                status.to_string() == expected
            },
            "{method} {path}: {status} {answer}"
        );
        assert!(
            ![MARK, "acme"]
                .iter()
                .any(|mark| answer.to_string().contains(mark)),
            "{method} {path}: {answer}"
        );
    }
    assert_eq!(snapshot().await, before);

    let mut keys = vec![
        ('o', OPERATOR_KEY.to_owned()),
        ('-', "tbk_unknown".to_owned()),
        ('-', String::new()),
    ];
    keys.push((
        't',
        stack
            .http
            .mint_token(&Default::default())
            .await
            .unwrap()
            .token,
    ));
    for (letter, role) in [
        ('a', "agent"),
        ('v', "viewer"),
        ('p', "approver"),
        ('m', "admin"),
    ] {
        keys.push((letter, stack.new_key(json!({"role": role})).await));
    }
    for [method, path, allowed, _] in rules() {
        for (letter, key) in &keys {
            let (status, answer) = stack
                .http_request(key, method, &fill(path, "absent"), "{}")
                .await;
            let refusal =
                Some(status).filter(|status| [401, 403].contains(status) || *status >= 500);
            let expected =
                (!allowed.contains(*letter)).then_some(if *letter == '-' { 401 } else { 403 });
            assert_eq!(refusal, expected, "{letter}: {method} {path}: {answer}");
        }
    }
}
