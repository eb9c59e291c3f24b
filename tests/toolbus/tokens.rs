//! Capability tokens, from an issuer and minted from a key.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use rcgen::KeyPair;
use serde_json::{Value, json};
use toolbus_client::{Code, Request, Status};

use crate::support::{
    Stack, TlsEchoServer, assert_success, code, code_or_status, eventually, merge, result,
};

struct Signer(Algorithm, KeyPair);

impl Signer {
    fn new(algorithm: Algorithm) -> Self {
        let kind = match algorithm {
            Algorithm::RS256 => &rcgen::PKCS_RSA_SHA256,
            Algorithm::ES256 => &rcgen::PKCS_ECDSA_P256_SHA256,
            _ => &rcgen::PKCS_ED25519,
        };
        Self(algorithm, KeyPair::generate_for(kind).unwrap())
    }

    fn key(&self) -> EncodingKey {
        let read = match self.0 {
            Algorithm::RS256 => EncodingKey::from_rsa_pem,
            Algorithm::ES256 => EncodingKey::from_ec_pem,
            _ => EncodingKey::from_ed_pem,
        };
        read(self.1.serialize_pem().as_bytes()).unwrap()
    }

    fn sign(&self, kid: Option<&str>, more: Value) -> String {
        jsonwebtoken::encode(
            &Header {
                kid: kid.map(Into::into),
                ..Header::new(self.0)
            },
            &claims(more),
            &self.key(),
        )
        .unwrap()
    }

    fn jwk(&self, kid: &str) -> Value {
        merge(
            json!(jsonwebtoken::jwk::Jwk::from_encoding_key(&self.key(), self.0).unwrap()),
            json!({"kid": kid}),
        )
    }

    async fn register(&self, stack: &Stack) {
        std::fs::write(stack.dir.path().join("key.pem"), self.1.public_key_pem()).unwrap();
        stack
            .command_json(&[
                "issuer",
                "set",
                "login",
                "--issuer",
                "https://login.example",
                "--public-key",
                "key.pem",
            ])
            .await;
    }
}

fn claims(more: Value) -> Value {
    let exp = chrono::Utc::now().timestamp() + 3600;
    merge(
        json!({
            "iss": "https://login.example",
            "aud": "toolbus:acme",
            "sub": "agent:1",
            "exp": exp,
            "tools": ["*"],
        }),
        more,
    )
}

#[tokio::test]
async fn an_issuers_token_is_checked_for_signature_audience_expiry_and_revocation() {
    let stack = Stack::start().await;
    stack.new_key(json!({"tenant_id": "other"})).await;
    let outcome =
        async |token: &str| code_or_status(&stack.call_as(token, "echo", json!({})).await);
    for algorithm in [Algorithm::RS256, Algorithm::ES256, Algorithm::EdDSA] {
        let signer = Signer::new(algorithm);
        signer.register(&stack).await;
        for (more, expected) in [
            (json!({}), Ok(Status::Success)),
            (
                json!({"aud": ["another", "toolbus:acme"], "exp": 4e9, "unknown": 1}),
                Ok(Status::Success),
            ),
            (
                json!({"aud": "another", "tenant_id": "acme"}),
                Err(Code::INVALID_TOKEN),
            ),
            (
                json!({"aud": null, "tenant_id": "acme"}),
                Err(Code::INVALID_TOKEN),
            ),
            (json!({"aud": "toolbus:other"}), Err(Code::INVALID_TOKEN)),
            (
                json!({"iss": "https://another.example"}),
                Err(Code::INVALID_TOKEN),
            ),
            (json!({"nbf": 4_000_000_000_u64}), Err(Code::INVALID_TOKEN)),
            (json!({"exp": null}), Err(Code::INVALID_TOKEN)),
            (json!({"sub": "a\0"}), Err(Code::INVALID_TOKEN)),
            (json!({"projectId": "billing"}), Err(Code::INVALID_TOKEN)),
            (
                json!({"limit": {"memory_mb": 64}}),
                Err(Code::INVALID_TOKEN),
            ),
            (json!({"exp": 1}), Err(Code::EXPIRED_TOKEN)),
            (json!({"tools": []}), Err(Code::NOT_ALLOWED)),
        ] {
            assert_eq!(
                outcome(&signer.sign(None, more.clone())).await,
                expected,
                "{algorithm:?} {more}"
            );
        }
        let as_secret = EncodingKey::from_secret(signer.1.public_key_pem().as_bytes()).unwrap();
        let confused = jsonwebtoken::encode(
            &Header {
                kid: Some("0".into()),
                ..Header::default()
            },
            &claims(json!({})),
            &as_secret,
        );
        let unsigned = [json!({"alg": "none"}), claims(json!({}))]
            .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()) + ".");
        for forged in [
            Signer::new(algorithm).sign(None, json!({})),
            confused.unwrap(),
            unsigned.concat(),
            "a.b.c".into(),
        ] {
            assert_eq!(outcome(&forged).await, Err(Code::INVALID_TOKEN));
        }
    }

    let signer = Signer::new(Algorithm::EdDSA);
    let second = stack.add_node("coordinator", &[]).await;
    signer.register(&stack).await;
    let [one, two] = ["one", "two"].map(|id| signer.sign(None, json!({"jti": id})));
    let works_there = async |token: &str| {
        toolbus_client::Http::new(&second.url, token)
            .unwrap()
            .tools()
            .await
            .is_ok()
    };
    eventually("the other coordinator takes both", async || {
        works_there(&one).await && works_there(&two).await
    })
    .await;
    assert_eq!(
        stack.command_json(&["token", "revoke", "token:one"]).await["checked"],
        false
    );
    assert_eq!(
        stack
            .http_request(&stack.key, "DELETE", "/v1/tokens/minted-7c1e", "")
            .await
            .0,
        404
    );
    eventually("it is refused there", async || !works_there(&one).await).await;
    assert!(works_there(&two).await);
    stack.command_json(&["issuer", "remove", "login"]).await;
    eventually("the issuer's other token ends", async || {
        !works_there(&two).await
    })
    .await;
}

#[tokio::test]
async fn keys_from_a_jwks_url_can_rotate_and_outlast_its_outage() {
    let vendor = TlsEchoServer::start();
    let stack = vendor.stack_builder().start().await;
    let [old, new] = [Algorithm::RS256, Algorithm::ES256].map(Signer::new);
    let register = async |url: String| {
        let issuer =
            json!({"issuer": "https://login.example", "audience": "tools", "jwks_url": url});
        stack
            .http_request(&stack.key, "PUT", "/v1/issuers/login", issuer)
            .await
    };
    let url = format!("https://localhost:{}/jwks", vendor.port);
    assert_eq!(
        register(url.clone()).await.1["error"]["details"]["field"],
        "jwks_url"
    );
    let unlisted = TlsEchoServer::start();
    assert!(
        register(format!("http://127.0.0.1:{}/jwks", unlisted.port))
            .await
            .1
            .to_string()
            .contains("TOOLBUS_ALLOW_PRIVATE")
    );
    assert_eq!(unlisted.take_request_heads(), "");
    *vendor.jwks.lock() = json!({"keys": [{"kty": "odd"}, old.jwk("old")]}).to_string();
    assert_eq!(register(url).await.0, 200);
    let outcome = async |signer: &Signer, kid| {
        code_or_status(
            &stack
                .call_as(
                    &signer.sign(Some(kid), json!({"aud": "tools", "tenant_id": "acme"})),
                    "echo",
                    json!({}),
                )
                .await,
        )
    };
    assert_eq!(outcome(&old, "old").await, Ok(Status::Success));
    *vendor.jwks.lock() = json!({"keys": [new.jwk("new")]}).to_string();
    eventually("the new key is fetched", async || {
        outcome(&new, "new").await == Ok(Status::Success)
    })
    .await;
    *vendor.jwks.lock() = "out of order".into();
    assert_eq!(
        [outcome(&old, "old").await, outcome(&new, "new").await],
        [Err(Code::INVALID_TOKEN), Ok(Status::Success)]
    );
}

#[tokio::test]
async fn a_minted_token_is_no_wider_than_its_key_and_ends_with_it() {
    let stack = Stack::start().await;
    for version in ["1.0.0", "2.0.0"] {
        stack
            .add_shell_tool(
                "whoami",
                r#"cat "$TOOLBUS_CONTEXT""#,
                json!({"version": version}),
            )
            .await;
    }
    let fields = json!({
        "role": "agent",
        "tools": ["whoami", "echo"],
        "limits": {"memory_mb": 256},
        "act_for_users": true,
    });
    let made = stack.admin_request("POST", "/v1/keys", fields).await;
    let key = made["key"].as_str().unwrap();
    let plain = stack.new_key(json!({"agent_did": "bound"})).await;
    for (key, asked, expected) in [
        (key, json!({"tools": ["*"]}), Code::NOT_ALLOWED),
        (
            key,
            json!({"limits": {"memory_mb": 512}}),
            Code::RESOURCE_LIMIT,
        ),
        (key, json!({"expires_in_seconds": 100_000}), Code::MALFORMED),
        (&plain, json!({"user_id": "u7"}), Code::NOT_ALLOWED),
        (&plain, json!({"agent_did": "another"}), Code::NOT_ALLOWED),
    ] {
        assert_eq!(
            stack
                .http_request(key, "POST", "/v1/tokens", &asked)
                .await
                .1["error"]["code"],
            json!(expected),
            "{asked}"
        );
    }
    let mint = [
        "token",
        "mint",
        "--key",
        key,
        "--agent",
        "sub",
        "--user",
        "u7",
        "--tool",
        "whoami@^1",
        "--limits",
        r#"{"memory_mb": 128}"#,
    ];
    let minted = stack.command_json(&mint).await;
    let token = minted["token"].as_str().unwrap();
    let context = result(
        &stack
            .call_as(token, "whoami", json!({"invocation_id": "own"}))
            .await,
    );
    assert_eq!(
        json!([
            context["agent_did"],
            context["user_id"],
            context["tool_version"]
        ]),
        json!(["sub", "u7", "1.0.0"])
    );
    for (tool_id, more, expected) in [
        ("echo", json!({}), Code::NOT_ALLOWED),
        ("whoami", json!({"tool_version": "2"}), Code::NOT_ALLOWED),
        ("whoami", json!({"user_id": "u8"}), Code::INVALID_TOKEN),
        (
            "whoami",
            json!({"resource_limits": {"memory_mb": 200}}),
            Code::RESOURCE_LIMIT,
        ),
    ] {
        assert_eq!(code(&stack.call_as(token, tool_id, more).await), expected);
    }
    stack
        .call_as(
            key,
            "echo",
            json!({"invocation_id": "parents", "agent_did": "sub", "user_id": "u7"}),
        )
        .await;
    stack
        .call_as(
            key,
            "whoami",
            json!({"invocation_id": "siblings", "agent_did": "sub", "user_id": "u8"}),
        )
        .await;
    for (id, status) in [("own", 200), ("parents", 404), ("siblings", 404)] {
        assert_eq!(
            stack
                .http_request(token, "GET", &format!("/v1/executions/{id}/status"), "")
                .await
                .0,
            status
        );
    }
    stack
        .http
        .revoke_key(made["id"].as_str().unwrap())
        .await
        .unwrap();
    assert_eq!(
        code(&stack.call_as(token, "whoami", json!({})).await),
        Code::INVALID_TOKEN
    );
}

#[tokio::test]
async fn an_agents_running_calls_share_its_memory() {
    let stack = Stack::builder().workers(2).start().await;
    stack
        .add_gated_tool(
            "hold",
            json!({"limits": {"timeout_seconds": 300, "memory_mb": 100}}),
        )
        .await;
    let mint = async |agent| {
        stack
            .admin_request(
                "POST",
                "/v1/tokens",
                json!({"agent_did": agent, "limits": {"memory_mb": 250, "cpu_millicores": 8000}}),
            )
            .await
    };
    for (number, (id, agent)) in [("a", "one"), ("b", "one"), ("another", "two"), ("c", "one")]
        .into_iter()
        .enumerate()
    {
        stack.wait_for_effects(number).await;
        let http = stack.http_as(mint(agent).await["token"].as_str().unwrap());
        http.submit(
            &Request::new("hold", json!({})).with_id(id),
            Default::default(),
        )
        .await
        .unwrap();
    }
    stack.wait_until_waiting_for("c", "agent_limits").await;
    assert_eq!(stack.effects().len(), 3);
    stack.open_gate();
    assert_success(&stack.wait_for_outcome("c").await);
}
