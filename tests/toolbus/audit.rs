//! The audit trail, and how it reveals changes that the database's owner makes to it.

use serde_json::{Value, json};
use toolbus_client::{Code, Request};

use crate::support::{Stack, code, eventually};

#[tokio::test]
async fn calls_refusals_approvals_and_changes_are_each_audited_once() {
    let stack = Stack::start().await;
    let _second = stack.add_node("coordinator", &[]).await;
    let made = stack
        .admin_request(
            "POST",
            "/v1/keys",
            json!({"role": "agent", "agent_did": "clerk", "user_id": "ada@example.org"}),
        )
        .await;
    let key = made["key"].as_str().unwrap();
    futures::future::join_all(
        (0..100).map(|_| stack.call_as(key, "echo", json!({"parameters": {"a": "a parameter"}}))),
    )
    .await;
    stack
        .add_logging_tool("pay", json!({"requires_approval": true}))
        .await;
    stack
        .http_as(key)
        .submit(
            &Request::new("pay", json!({})).with_id("x"),
            Default::default(),
        )
        .await
        .unwrap();
    stack
        .admin_request(
            "POST",
            "/v1/executions/x/approve",
            json!({"reason": "it is owed"}),
        )
        .await;
    stack.wait_for_outcome("x").await;
    stack
        .http_request(key, "POST", "/v1/executions", json!({"tool_id": "absent"}))
        .await;
    stack
        .http_request(
            key,
            "POST",
            "/v1/executions",
            json!({"tool_id": "echo", "invocation_id": "x"}),
        )
        .await;
    stack
        .add_shell_tool("dies", "echo a parameter >&2; kill -9 $$", json!({}))
        .await;
    for _ in 0..2 {
        assert_eq!(
            code(
                &stack
                    .call_as(key, "dies", json!({"idempotency_key": "k"}))
                    .await
            ),
            Code::SIGNALLED
        );
    }
    stack.http_request(key, "PUT", "/v1/projects/p", "{}").await;
    stack
        .http
        .revoke_key(made["id"].as_str().unwrap())
        .await
        .unwrap();
    stack.http_request(key, "GET", "/v1/tools", "").await;
    stack
        .http_request("tbk_unknown", "GET", "/v1/tools", "")
        .await;

    let find = async |words: &str| {
        let arguments: Vec<_> = ["audit", "--limit", "1000"]
            .into_iter()
            .chain(words.split(' '))
            .collect();
        stack.command_json(&arguments).await["items"]
            .as_array()
            .unwrap()
            .clone()
    };
    for (words, count) in [
        ("--tool echo --outcome success --user ada@example.org", 100),
        ("--id x --outcome pending_approval --text requires", 1),
        ("--id x --action call.approve --text owed", 1),
        (
            "--id x --outcome success --agent clerk --since 2020-01-01",
            1,
        ),
        (
            format!("--code {} --text absent", Code::TOOL_NOT_FOUND).as_str(),
            1,
        ),
        (format!("--code {}", Code::ID_REUSED).as_str(), 1),
        ("--action project.put --outcome refused", 1),
        ("--action key.create --actor operator", 1),
        ("--action tool.register --subject pay", 1),
        ("--action key.revoke --outcome done", 1),
        ("--action authenticate --text revoked", 1),
        ("--operator --action authenticate", 1),
        ("--until 2020-01-01", 0),
    ] {
        eventually(words, async || find(words).await.len() >= count).await;
        assert_eq!(find(words).await.len(), count, "{words}");
    }
    let export = String::from_utf8(stack.command(&["audit", "export"]).await.stdout).unwrap();
    assert!(
        !export.contains("a parameter") && !export.contains("example.org") && !export.contains(key),
        "{export}"
    );
    let last: Value = serde_json::from_str(export.lines().last().unwrap()).unwrap();
    let verified = stack.command_json(&["audit", "verify"]).await;
    assert_eq!(
        verified["head"],
        format!(
            "{}:{}",
            export.lines().count(),
            last["hash"].as_str().unwrap()
        )
    );
}

#[tokio::test]
async fn verify_names_the_first_entry_that_was_changed_or_removed() {
    let stack = Stack::start().await;
    for _ in 0..5 {
        stack.call("echo", json!({})).await;
    }
    assert_eq!(stack.http.verify_audit(None).await.unwrap().entries, 6);
    stack
        .execute_sql("CREATE TABLE early AS TABLE audit_heads")
        .await;
    stack.call("echo", json!({})).await;
    let head = stack.http.verify_audit(None).await.unwrap().head.unwrap();
    stack.split_audit_blocks().await;
    stack
        .execute_sql("CREATE TABLE entries AS TABLE audit; CREATE TABLE heads AS TABLE audit_heads")
        .await;
    let go_back = "DELETE FROM audit WHERE first_seq = 7; DELETE FROM audit_heads; \
        INSERT INTO audit_heads TABLE early";
    for (tampering, given, first_bad) in [
        (
            r#"UPDATE audit SET entries = entries || '{"outcome": "error"}' WHERE first_seq = 3"#,
            None,
            Some(3),
        ),
        (
            r#"UPDATE audit SET entries = '[1]' WHERE first_seq = 2"#,
            None,
            Some(2),
        ),
        ("DELETE FROM audit WHERE first_seq = 4", None, Some(4)),
        ("DELETE FROM audit WHERE first_seq = 1", None, Some(1)),
        ("DELETE FROM audit WHERE first_seq = 7", None, Some(7)),
        (
            "DELETE FROM audit WHERE first_seq = 7; UPDATE audit_heads SET seq = 6",
            None,
            Some(7),
        ),
        (go_back, None, None),
        (go_back, Some(&*head), Some(7)),
        (
            "DELETE FROM audit; DELETE FROM audit_heads",
            Some(&head),
            Some(1),
        ),
        ("SELECT", Some(&head), None),
    ] {
        stack.execute_sql(tampering).await;
        let found = stack.http.verify_audit(given).await.unwrap();
        assert_eq!(found.ok, first_bad.is_none(), "{tampering}");
        assert_eq!(found.first_bad_seq, first_bad, "{tampering}");
        stack
            .execute_sql(
                "DELETE FROM audit; DELETE FROM audit_heads; \
                 INSERT INTO audit TABLE entries; INSERT INTO audit_heads TABLE heads",
            )
            .await;
    }
    stack
        .execute_sql("DELETE FROM audit WHERE first_seq = 4")
        .await;
    assert!(!stack.command(&["audit", "verify"]).await.status.success());
}

#[tokio::test]
async fn entries_that_are_sealed_together_share_blocks_and_are_still_told_apart() {
    let stack = Stack::start().await;
    let earlier = stack.http.verify_audit(None).await.unwrap().entries;
    stack
        .execute_sql(
            "INSERT INTO audit_pending (tenant_id, entry)
            SELECT 'acme', jsonb_build_object(
                'at', '2030-01-31T08:00:00.000Z', 'action', 'test', 'subject', 'n' || n)
            FROM generate_series(1, 1600) n",
        )
        .await;
    let verified = stack.http.verify_audit(None).await.unwrap();
    assert_eq!((verified.ok, verified.entries), (true, earlier + 1600));
    let blocks = "SELECT count(*) FROM audit WHERE entries -> 0 ->> 'action' = 'test'";
    let blocks: i64 = sqlx::query_scalar(blocks)
        .fetch_one(&mut stack.database().await)
        .await
        .unwrap();
    assert_eq!(blocks, 7);

    let found = stack
        .admin_request("GET", "/v1/audit?subject=n300", json!({}))
        .await;
    assert_eq!(found["items"][0]["seq"], earlier + 300);
    let after = format!("/v1/audit/export?after={}", earlier + 300);
    let exported = stack.admin_request("GET", &after, json!({})).await;
    let seq_of = |line| serde_json::from_str::<Value>(line).unwrap()["seq"].as_i64();
    let seqs = exported.as_str().unwrap().lines().flat_map(seq_of);
    assert!(seqs.eq(earlier + 301..=earlier + 1600));

    let first = earlier + 251;
    let remove_one = format!(
        "UPDATE audit SET entries = entries - 7 WHERE tenant_id = 'acme' AND first_seq = {first}"
    );
    stack.execute_sql(&remove_one).await;
    let verified = stack.http.verify_audit(None).await.unwrap();
    assert_eq!(verified.first_bad_seq, Some(first + 7));
}
