//! What each release stored must open in this one. `tests/stored/` has a database and queued
//! messages of each.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use lapin::BasicProperties;
use lapin::options::BasicGetOptions;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::process::Command;
use toolbus_client::{Code, Request, Topology};

use super::{repository_path, stdout_of};
use crate::support::{OPERATOR_KEY, Stack, StackBuilder, TEST_TIMEOUT, code, eventually, result};

/// What a release stored besides its database. The keys are valid only for that database.
#[derive(Serialize, Deserialize)]
struct StoredRelease {
    master_key: String,
    key: String,
    artifact: String,
    audit_head: Option<String>,
    /// The queued messages, by the queue's name without the namespace.
    messages: BTreeMap<String, Vec<u8>>,
}

fn builder_with_long_retention() -> StackBuilder {
    let settings = [
        "TOOLBUS_RETENTION_DAYS",
        "TOOLBUS_AUDIT_DAYS",
        "TOOLBUS_ARTIFACT_DAYS",
    ];
    settings
        .into_iter()
        .fold(Stack::builder(), |builder, name| {
            builder.set(name, u16::MAX)
        })
}

async fn store_release(folder: &Path) {
    let stack = builder_with_long_retention()
        .set("TOOLBUS_LEASE_SECONDS", 300)
        .start()
        .await;
    let tool = |tool_id: &str, needs_approval: bool| {
        let run =
            json!({"kind": "process", "command": ["sh", "main.sh"], "files": {"main.sh": "cat"}});
        json!({
            "tool_id": tool_id,
            "description": "Repeats.",
            "requires_approval": needs_approval,
            "run": run,
        })
    };
    stack.register(tool("repeats", false)).await;
    stack.register(tool("asks", true)).await;
    stack
        .admin_request(
            "PUT",
            "/v1/credentials/c",
            json!({"kind": "bearer", "token": "a-token", "hosts": ["example.com"]}),
        )
        .await;
    stack
        .admin_request("PUT", "/v1/projects/p", json!({"daily_quota": 5}))
        .await;
    stack
        .put_policy(
            "rules",
            r#"deny contains "no" if input.parameters.forbidden"#,
        )
        .await;
    let artifact = stack
        .http_request(&stack.key, "POST", "/v1/artifacts?name=a.txt", "Köln")
        .await
        .1;
    result(
        &stack
            .send(Request::new("repeats", json!({"was": "done"})).with_id("done"))
            .await,
    );
    let steps = json!({
        "a": {"tool_id": "echo"},
        "b": {"tool_id": "asks", "depends_on": "a", "parameters": {"step": 2}},
    });
    stack
        .submit(Request::new("workflow", json!({"steps": steps})).with_id("workflow"))
        .await;
    eventually("its second step waits", async || {
        stack.count_executions("wait = 'approval'").await == 1
    })
    .await;
    stack
        .amqp
        .request("tool.execute.request", "unreadable")
        .await;
    stack.workers[0].kill().await;
    stack
        .submit(Request::new("repeats", json!({"was": "queued"})).with_id("queued"))
        .await;
    let audit_head = stack.http.verify_audit(None).await.unwrap().head;
    stack.coordinator.kill().await;
    let request = json!({
        "invocation_id": "sent",
        "tool_id": "repeats",
        "parameters": {"was": "sent"},
        "agent_context": {"capability_token": stack.key},
    });
    stack
        .amqp
        .publish("tool.execute.request", request, BasicProperties::default())
        .await;

    let topology = &stack.topology;
    let channel = stack.amqp.channel().await;
    let mut messages = BTreeMap::new();
    for queue in [
        topology.requests_queue(),
        topology.work_queue("default", true),
        topology.dead_queue(),
    ] {
        let name = queue.strip_prefix(&topology.namespace).unwrap();
        let take = async || {
            let got = channel
                .basic_get(queue.as_str().into(), BasicGetOptions { no_ack: true })
                .await
                .unwrap();
            // The request that was unreadable may come back first, if its acknowledgement died with
            // the coordinator.
            let got = got.filter(|got| got.delivery.data != b"unreadable");
            got.map(|got| messages.insert(name.to_owned(), got.delivery.data))
                .is_some()
        };
        eventually(&format!("{name} gives its message"), take).await;
    }
    // The dump will be opened beside another broker, which must not make it count as a restore.
    stack
        .execute_sql("UPDATE high_water_mark SET mark = 0")
        .await;
    let mut dump = Command::new(stack.services.bin_dir().join("pg_dump"));
    let dump = stdout_of(dump.args(["--no-owner", "--dbname", &stack.postgres_url])).await;
    let statements = dump
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with("--"));
    let master_key = stack.env["TOOLBUS_MASTER_KEY"].clone();
    let artifact = artifact["$artifact"].as_str().unwrap().to_owned();
    let stored = StoredRelease {
        master_key,
        key: stack.key.clone(),
        artifact,
        audit_head,
        messages,
    };
    fs::create_dir_all(folder).unwrap();
    fs::write(
        folder.join("database.sql"),
        String::from_iter(statements.map(|line| format!("{line}\n"))),
    )
    .unwrap();
    fs::write(
        folder.join("rest.json"),
        serde_json::to_vec(&stored).unwrap(),
    )
    .unwrap();
}

async fn open_release(folder: &Path) {
    // These statements make the dump count as an upgrade and not a restore, move its deadlines into
    // the future, and ensure that only the stored message can start the queued call.
    const PREPARE_DUMP: &str = "SET search_path = public;
        UPDATE provenance SET relation = tableoid, written_by = pg_current_xact_id()::xid;
        UPDATE executions SET wait_until = wait_until + (now() - created_at),
            started_at = started_at + (now() - created_at), created_at = now()
            WHERE status IS NULL;
        UPDATE executions SET due_at = CASE WHEN state = 'queued' THEN 'infinity' ELSE now() END
            WHERE state = 'queued' OR tool_id = 'workflow'";
    // This is how release 0.1.0 noted a checkpoint that it had yet to mirror.
    const ADD_PENDING_MIRROR: &str = "INSERT INTO asks (id, execution_id, question)
        SELECT id, id, '' FROM executions WHERE invocation_id = 'done'";
    let has_pending_mirror = folder.ends_with("0.1.0");
    let stored: StoredRelease =
        serde_json::from_slice(&fs::read(folder.join("rest.json")).unwrap()).unwrap();
    let mut stack = builder_with_long_retention().workers(0).start().await;
    let url = stack.create_database().await;
    let topology = Topology::new(&format!("{}-2", stack.topology.namespace));
    let mut psql = Command::new(stack.services.bin_dir().join("psql"));
    psql.args([
        "--no-psqlrc",
        "--set",
        "ON_ERROR_STOP=1",
        "--single-transaction",
        "--dbname",
        &url,
        "--file",
    ]);
    psql.arg(folder.join("database.sql"))
        .args(["--command", PREPARE_DUMP]);
    if has_pending_mirror {
        psql.args(["--command", ADD_PENDING_MIRROR]);
    }
    stdout_of(&mut psql).await;
    let settings = [
        ("POSTGRES_URL", url),
        ("TOOLBUS_NAMESPACE", topology.namespace.clone()),
    ];
    stack
        .env
        .extend(settings.map(|(name, value)| (name.to_owned(), value)));
    stack
        .env
        .insert("TOOLBUS_MASTER_KEY".to_owned(), stored.master_key);
    stack.coordinator = stack.add_node("coordinator", &[]).await;
    let _worker = stack.add_node("worker", &[]).await;
    stack.http = stack.http_as(&stored.key);
    stack.operator = stack.http_as(OPERATOR_KEY);
    stack.key = stored.key;
    for (queue, body) in &stored.messages {
        stack
            .amqp
            .publish_to(
                "",
                &format!("{}{queue}", topology.namespace),
                body,
                BasicProperties::default(),
            )
            .await;
    }

    for id in ["done", "queued", "sent"] {
        assert_eq!(
            result(&stack.wait_for_outcome(id).await),
            json!({"was": id})
        );
    }
    if has_pending_mirror {
        let mirrors = r#"toolbus_checkpoints_mirrored_total{result="saved"}"#;
        eventually("the pending mirror has run", async || {
            stack.coordinator.metric(mirrors).await == 1.0
        })
        .await;
    }
    let waiting = stack.admin_request("GET", "/v1/approvals", json!({})).await;
    let approver = stack.http_as(&stack.new_key(json!({"role": "approver"})).await);
    approver
        .approve(
            waiting["items"][0]["invocation_id"].as_str().unwrap(),
            &Default::default(),
        )
        .await
        .unwrap();
    assert!(
        result(&stack.wait_for_outcome("workflow").await)
            .to_string()
            .contains(r#"{"step":2}"#)
    );
    let forbidden = stack
        .http
        .invoke(
            Request::new("repeats", json!({"forbidden": true})),
            TEST_TIMEOUT,
        )
        .await
        .unwrap();
    assert_eq!(code(&forbidden), Code::NOT_ALLOWED);
    assert_eq!(
        stack
            .admin_request("GET", "/v1/projects/p", json!({}))
            .await["daily_quota"],
        5
    );
    assert_eq!(
        stack
            .admin_request("GET", "/v1/credentials", json!({}))
            .await["items"][0]["name"],
        "c"
    );
    assert_eq!(
        stack
            .admin_request(
                "GET",
                &format!("/v1/artifacts/{}", stored.artifact),
                json!({})
            )
            .await,
        "Köln"
    );
    let letter = stack.command_json(&["dead", "list"]).await["items"][0]["id"].take();
    assert!(
        stack
            .command_stdout(&["dead", "show", letter.as_str().unwrap(), "--reveal"])
            .await
            .contains("unreadable")
    );
    // A call that the release recorded is still found by its id.
    let resent = Request::new("repeats", json!({"was": "done"})).with_id("done");
    assert_eq!(
        result(&stack.http.invoke(resent, TEST_TIMEOUT).await.unwrap()),
        json!({"was": "done"})
    );
    assert!(
        stack
            .http
            .verify_audit(stored.audit_head.as_deref())
            .await
            .unwrap()
            .ok
    );
}

#[tokio::test]
async fn the_data_that_each_release_stored_still_opens() {
    let own = repository_path(concat!("tests/stored/", env!("CARGO_PKG_VERSION")));
    if std::env::var_os("STORE_RELEASE").is_some() && !own.exists() {
        store_release(&own).await;
    }
    for release in fs::read_dir(repository_path("tests/stored")).unwrap() {
        open_release(&release.unwrap().path()).await;
    }
}
