//! The audit trail's retention.

use serde_json::json;
use toolbus_infra::crypto::vault::Vault;
use toolbus_schemas::json::to_bytes;

use crate::support::Stack;

/// Makes the first `count` entries two years old, as if they had been sealed then.
async fn backdate_entries(stack: &Stack, count: i64) {
    let vault = Vault::new(&stack.env["TOOLBUS_MASTER_KEY"]).unwrap();
    stack.split_audit_blocks().await;
    let mut database = stack.database().await;
    let mut link = Vec::new();
    let rows = sqlx::query_as::<_, (i64, serde_json::Value)>(
        "SELECT seq, entry FROM audit_entries WHERE tenant_id = 'acme' ORDER BY seq",
    );
    for (seq, mut entry) in rows.fetch_all(&mut database).await.unwrap() {
        if seq <= count {
            entry["sealed_at"] =
                toolbus_schemas::audit::format_time(chrono::Utc::now() - chrono::Days::new(730))
                    .into();
        }
        entry.sort_all_objects();
        let hash = vault.hash(
            "audit",
            &[b"acme", &seq.to_be_bytes(), &link, &to_bytes(&entry)],
        );
        link = vault.hash("audit link", &[&hash]);
        let update = "WITH head AS (UPDATE audit_heads SET link = $4 WHERE tenant_id = 'acme')
            UPDATE audit SET entries = $2, hashes = $3 WHERE tenant_id = 'acme' AND first_seq = $1";
        sqlx::query(update)
            .bind(seq)
            .bind(entry)
            .bind(hash)
            .bind(&link)
            .execute(&mut database)
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn old_entries_go_and_the_rest_still_shows_tampering() {
    let stack = Stack::start().await;
    for _ in 0..9 {
        stack.call("echo", json!({})).await;
    }
    let verified = async || {
        stack
            .http
            .verify_audit(None)
            .await
            .map(|found| (found.ok, found.retired, found.entries))
            .unwrap()
    };
    assert_eq!(verified().await, (true, 0, 10));
    stack
        .execute_sql("UPDATE audit_heads SET floor_seq = 9")
        .await;
    assert_eq!(
        stack.admin_request("GET", "/v1/audit", json!({})).await["items"]
            .as_array()
            .unwrap()
            .len(),
        10
    );
    stack
        .execute_sql("UPDATE audit_heads SET floor_seq = 0")
        .await;
    backdate_entries(&stack, 4).await;
    stack
        .execute_sql(
            "UPDATE audit SET entries = entries || '{\"x\": 1}' WHERE tenant_id = 'acme' AND first_seq = 3",
        )
        .await;
    stack.run_job("retire").await;
    assert_eq!(verified().await, (false, 0, 2));
    stack
        .execute_sql(
            "UPDATE audit SET entries = entries - 'x'; UPDATE pulse SET at = at - interval '2 d'",
        )
        .await;
    stack.run_job("retire").await;
    stack.call("echo", json!({})).await;
    assert_eq!(verified().await, (true, 4, 7));
    assert_eq!(
        stack.admin_request("GET", "/v1/audit", json!({})).await["items"]
            .as_array()
            .unwrap()
            .len(),
        7
    );

    stack
        .execute_sql("DELETE FROM audit WHERE tenant_id = 'acme' AND first_seq = 5")
        .await;
    assert!(!verified().await.0);
    stack
        .execute_sql(
            "DELETE FROM audit WHERE tenant_id = 'acme'; UPDATE audit_heads \
             SET floor_seq = seq, floor_link = link",
        )
        .await;
    assert!(!verified().await.0);
}
