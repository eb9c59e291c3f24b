//! TLS to each service, by the service's own listener.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::json;
use toolbus_client::{Http, Request};
use toolbus_devstack::{Port, Service};

use crate::support::{Stack, TEST_TIMEOUT, assert_success, blocking};

#[tokio::test]
async fn every_service_is_reached_over_tls_and_only_with_a_trusted_certificate() {
    let stack = Stack::builder().own_services().workers(0).start().await;
    stack.add_logging_tool("locked", json!({"lock": "l"})).await;
    stack.coordinator.kill().await;
    let mut authority = CertificateParams::new([]).unwrap();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority
        .distinguished_name
        .push(rcgen::DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new(["127.0.0.1".to_owned()])
        .unwrap()
        .signed_by(&key, &authority)
        .unwrap()
        .pem();
    let [roots, certificate_file, key_file] = [
        ("ca", authority.pem()),
        ("crt", certificate.clone()),
        ("key", key.serialize_pem()),
    ]
    .map(|(name, pem)| {
        std::fs::write(stack.dir.path().join(name), pem).unwrap();
        stack.dir.path().join(name).display().to_string()
    });

    // PostgreSQL must own its key, so it writes the files itself.
    for (name, pem) in [
        ("server.crt", certificate),
        ("server.key", key.serialize_pem()),
    ] {
        stack
            .execute_sql(&format!(
                "COPY (SELECT string_to_table('{pem}', E'\\n')) \
                 TO PROGRAM 'umask 077; /bin/cat > {name}'"
            ))
            .await;
    }
    stack.execute_sql("ALTER SYSTEM SET ssl = on").await;
    stack.execute_sql("SELECT pg_reload_conf()").await;
    let [redis_port, amqp_port] = [(); 2].map(|()| Port::reserve().unwrap());
    let settings = [
        "tls-cert-file",
        &certificate_file,
        "tls-key-file",
        &key_file,
        "tls-auth-clients",
        "no",
        "tls-port",
    ];
    redis::cmd("CONFIG")
        .arg("SET")
        .arg(&settings)
        .arg(redis_port.number())
        .exec_async(&mut stack.redis().await)
        .await
        .unwrap();
    let listen = format!(
        r#"application:set_env(rabbit, ssl_options, [{{certfile, "{certificate_file}"}}, {{keyfile, "{key_file}"}}]),
        rabbit_networking:start_ssl_listener({{"127.0.0.1", {}}}, rabbit_networking:ensure_ssl(), 1)."#,
        amqp_port.number()
    );
    let services = Arc::clone(&stack.services);
    blocking(move || services.rabbitmqctl(&["eval", &listen]).unwrap()).await;

    let secure = |url: &str, service, port: &Port| {
        url.replacen("://", "s://", 1).replace(
            &format!("1:{}", stack.services.port(service)),
            &format!("1:{}", port.number()),
        )
    };
    let amqp = secure(&stack.services.urls().amqp, Service::RabbitMq, &amqp_port);
    let redis = secure(&stack.services.urls().redis, Service::Redis, &redis_port);
    let postgres = format!("{}?sslmode=verify-full", stack.postgres_url);
    let settings = [
        ("AMQP_URL", &*amqp),
        ("POSTGRES_URL", &postgres),
        ("REDIS_URL", &redis),
        ("TOOLBUS_CA_FILE", &roots),
    ];
    let coordinator = stack.add_node("coordinator", &settings).await;
    let _worker = stack.add_node("worker", &settings).await;
    let http = Http::new(&coordinator.url, &stack.key).unwrap();
    assert_success(
        &http
            .invoke(Request::new("locked", json!({})), TEST_TIMEOUT)
            .await
            .unwrap(),
    );

    let untrusting = stack.spawn_node("worker", &settings[..3]);
    for check in ["postgres", "redis", "publishing"] {
        let is_refused = async || {
            let readiness = Http::new(&untrusting.url, "").unwrap().readiness().await;
            readiness.is_ok_and(|readiness| {
                readiness.checks[check]
                    .to_lowercase()
                    .contains("certificate")
            })
        };
        crate::support::eventually(
            &format!("{check} is refused for its certificate"),
            is_refused,
        )
        .await;
    }
}
