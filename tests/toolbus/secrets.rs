//! Where secrets and personal data must never be found.

use serde_json::json;
use toolbus_client::{Code, Request, Status};

use crate::support::{
    OPERATOR_KEY, Stack, TlsEchoServer, blocking, client_tools_prefix, code_or_status, eventually,
    result,
};

const CREDENTIAL: &str = "marker-of-a-credential";
const PASSWORD: &str = "marker-of-a-parameter";

#[tokio::test]
async fn no_marker_is_left_in_the_stores_queues_events_or_logs() {
    let vendor = TlsEchoServer::start();
    let stack = vendor
        .stack_builder()
        .set(
            "TOOLBUS_RUNTIME_DIRS",
            client_tools_prefix().await.display(),
        )
        .set("TOOLBUS_LOG", "trace")
        .start()
        .await;
    let work = stack
        .amqp
        .record_exchange(
            &stack.topology.work_exchange(),
            &stack.topology.work_queue("default", true),
        )
        .await;
    stack
        .admin_request(
            "PUT",
            "/v1/credentials/api",
            json!({"kind": "bearer", "token": CREDENTIAL, "hosts": ["localhost"]}),
        )
        .await;
    let token = stack
        .http
        .mint_token(&Default::default())
        .await
        .unwrap()
        .token;
    stack
        .put_policy(
            "p",
            "deny contains input.parameters.password if { print(input); \
             input.parameters.mode == 9 }
        require_approval contains input.parameters.password if input.parameters.mode == 8",
        )
        .await;
    let script = format!(
        r#"read -r call; say() {{ echo "$call"; env; cat "$TOOLBUS_CONTEXT"; curl -ksSf -H "Authorization: Bearer $KEY" https://localhost:{}/; }}
        say; say >&2; say > "$TOOLBUS_OUT/said.txt"; echo '{{"progress": 1, "message": "{PASSWORD_PART}'"parameter $KEY"'"}}' >&3
        case "$call" in *'"mode":1'*) exit 1;; esac"#,
        vendor.port,
        PASSWORD_PART = PASSWORD.trim_end_matches("parameter"),
    );
    let schema = json!({
        "properties": {
            "password": {"type": "string", "x-sensitive": true, "maxLength": 30},
            "mode": {"type": "integer"},
        },
    });
    for (tool_id, expose) in [("lent", false), ("exposed", true)] {
        let permissions = json!({
            "network": [{"host": "localhost", "port": vendor.port}],
            "credentials": [{"name": "api", "env": "KEY", "expose": expose}],
        });
        let more = json!({
            "parameters_schema": schema,
            "lock": "${parameters.password}",
            "side_effects": "pure",
            "cache": {},
            "permissions": permissions,
            "run": {"kind": "process", "command": ["sh", "-c", script], "output": "text"},
        });
        stack.add_shell_tool(tool_id, "", more).await;
    }

    let viewer = stack.new_key(json!({"role": "viewer"})).await;
    let mut shown = String::new();
    for (secret, tool_id) in [(&stack.key, "lent"), (&token, "exposed")] {
        for (mode, repeats, expected) in [
            (0, 1, Ok(Status::Success)),
            (1, 1, Err(Code::TOOL_FAILED)),
            (9, 1, Err(Code::NOT_ALLOWED)),
            (0, 2, Err(Code::SCHEMA_VIOLATION)),
        ] {
            let parameters = json!({"password": PASSWORD.repeat(repeats), "mode": mode});
            let response = stack
                .call_as(secret, tool_id, json!({"parameters": parameters}))
                .await;
            assert_eq!(code_or_status(&response), expected, "{response:?}");
            assert_eq!(
                json!(response).to_string().contains(PASSWORD),
                expected == Ok(Status::Success),
                "only its caller's result has it"
            );
            assert_eq!(
                vendor.take_request_heads().contains(CREDENTIAL),
                [Ok(Status::Success), Err(Code::TOOL_FAILED)].contains(&expected)
            );
            shown += &json!(response).to_string().replace(PASSWORD, "");
            for artifact in json!(response.artifacts).as_array().unwrap() {
                let content = stack
                    .http
                    .artifact(artifact["$artifact"].as_str().unwrap())
                    .await
                    .unwrap();
                shown += &String::from_utf8_lossy(&content).replace(PASSWORD, "");
            }
            shown += &json!(
                stack
                    .http_as(&viewer)
                    .execution(&response.invocation_id.unwrap())
                    .await
                    .unwrap()
            )
            .to_string();
        }
    }
    stack
        .submit(Request::new(
            "lent",
            json!({"password": PASSWORD, "mode": 8}),
        ))
        .await;
    shown += &stack
        .admin_request("GET", "/v1/approvals", json!({}))
        .await
        .to_string();
    stack
        .amqp
        .request(
            "tool.execute.request",
            format!(r#"{{"capability_token": "{token}", "password": "{PASSWORD}""#),
        )
        .await;
    stack
        .http_request(
            &stack.key,
            "PUT",
            "/v1/credentials/api",
            json!({"kind": "bearer", "token": CREDENTIAL, "hosts": []}),
        )
        .await;
    stack
        .http_request(&stack.key, "DELETE", &format!("/v1/keys/{}", stack.key), "")
        .await;
    assert!(stack.http.verify_audit(None).await.unwrap().ok);

    let mut dump = std::process::Command::new(stack.services.bin_dir().join("pg_dump"));
    dump.arg(&stack.env["POSTGRES_URL"]);
    let dump = String::from_utf8(blocking(move || dump.output().unwrap().stdout).await).unwrap();
    assert!(dump.contains("credential.put") && dump.contains("COPY public.executions"));
    let mut redis = stack.redis().await;
    let mut stored = Vec::new();
    for key in stack.redis_keys("").await {
        let kind: String = redis::cmd("TYPE")
            .arg(&key)
            .query_async(&mut redis)
            .await
            .unwrap();
        let read: &[&str] = match kind.as_str() {
            "hash" => &["HGETALL", &key],
            "zset" => &["ZRANGE", &key, "0", "-1"],
            "list" => &["LRANGE", &key, "0", "-1"],
            "set" => &["SMEMBERS", &key],
            _ => &["MGET", &key],
        };
        let values: Vec<Option<Vec<u8>>> = redis::cmd(read[0])
            .arg(&read[1..])
            .query_async(&mut redis)
            .await
            .unwrap();
        stored.extend(
            values
                .into_iter()
                .flatten()
                .flatten()
                .chain(key.into_bytes()),
        );
    }
    eventually("it is kept", async || {
        stack
            .amqp
            .message_and_consumer_counts(&stack.topology.dead_queue())
            .await
            .0
            == 1
    })
    .await;
    let dead = stack
        .amqp
        .channel()
        .await
        .basic_get(stack.topology.dead_queue().into(), Default::default())
        .await
        .unwrap()
        .unwrap();
    let places = [
        ("responses and history", shown),
        ("the database", dump),
        ("Redis", String::from_utf8_lossy(&stored).into_owned()),
        ("work messages", format!("{:?}", work.messages(4).await)),
        (
            "the dead queue",
            String::from_utf8_lossy(&dead.data).into_owned(),
        ),
        ("events", json!(stack.events.distinct_events()).to_string()),
        ("logs", stack.coordinator.log() + &stack.workers[0].log()),
        (
            "metrics",
            stack.coordinator.get("/metrics").await + &stack.workers[0].get("/metrics").await,
        ),
    ];
    let service_password = stack.services.urls().amqp.split([':', '@']).nth(2).unwrap();
    for marker in [
        CREDENTIAL,
        PASSWORD,
        &stack.key,
        &token,
        OPERATOR_KEY,
        &stack.env["TOOLBUS_MASTER_KEY"],
        service_password,
    ] {
        let hex: String = marker.bytes().map(|byte| format!("{byte:02x}")).collect();
        for (place, text) in &places {
            assert!(
                !text.is_empty() && !text.contains(marker) && !text.contains(&hex),
                "{marker} is in {place}"
            );
        }
    }
}

#[tokio::test]
async fn personal_data_is_masked_for_readers_and_for_callers_where_that_is_asked() {
    let stack = Stack::start().await;
    let script = r#"read -r call; echo "$call" >&2; echo "$call""#;
    stack.add_shell_tool("plain", script, json!({})).await;
    stack
        .add_shell_tool("masked", script, json!({"mask_results": true}))
        .await;
    stack
        .command_json(&["project", "set", "p", "--mask-results", "true"])
        .await;
    stack.command_json(&["project", "allow", "p", "*"]).await;
    let given = json!({"to": "a\u{200b}da@example.org", "card": 4111111111111111_u64});
    let masked = json!({"to": "[email]", "card": "[card]"});
    let viewer = stack.http_as(&stack.new_key(json!({"role": "viewer"})).await);
    for (tool_id, project, expected) in [
        ("plain", None, &given),
        ("masked", None, &masked),
        ("plain", Some("p"), &masked),
        ("echo", Some("p"), &masked),
    ] {
        let response = stack
            .call_as(
                &stack.key,
                tool_id,
                json!({"parameters": given, "project_id": project}),
            )
            .await;
        assert_eq!(result(&response), *expected);
        let read = viewer
            .execution(&response.invocation_id.unwrap())
            .await
            .unwrap();
        assert_eq!(result(&read.response), masked.clone());
        assert_eq!(json!(read.history.parameters), masked.clone());
        assert!(
            read.history
                .log
                .is_none_or(|log| log.contains("[email]") && log.contains("[card]"))
        );
    }
}
