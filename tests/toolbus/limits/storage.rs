//! The quotas on a tenant's artifacts, checkpoints and tool files.

use futures::future::join_all;
use serde_json::json;
use toolbus_client::{Code, Error};

use crate::support::{OPERATOR_KEY, add_python_tool, eventually, python_stack_builder};

#[tokio::test]
async fn each_kind_of_storage_has_a_quota_for_each_tenant() {
    let mut builder = python_stack_builder()
        .await
        .resource_limited()
        .set("TOOLBUS_METRICS_KEY", OPERATOR_KEY);
    for quota in [
        "TOOLBUS_ARTIFACT_QUOTA_MB",
        "TOOLBUS_CHECKPOINT_QUOTA_MB",
        "TOOLBUS_TOOL_FILES_QUOTA_MB",
    ] {
        builder = builder.set(quota, "1,large=100");
    }
    let stack = builder.start().await;
    let content = |byte| vec![byte; 400_000];
    let uploads = join_all((0..8).map(|byte| stack.http.upload(None, "a/b", content(byte)))).await;
    let stored_count = uploads.iter().filter(|upload| upload.is_ok()).count();
    assert!(stored_count <= 2);
    for byte in (10..12).skip(stored_count) {
        stack.http.upload(None, "a/b", content(byte)).await.unwrap();
    }
    let Err(Error::Refused(error)) = stack.http.upload(None, "a/b", content(20)).await else {
        panic!("it was stored")
    };
    assert_eq!(error.code, Code::OVER_STORAGE_QUOTA);
    assert!(!error.retryable);
    assert_eq!(error.details["limit"], json!("artifact_quota"));
    let large = stack.http_as(&stack.new_key(json!({"tenant_id": "large"})).await);
    large.upload(None, "a/b", vec![0; 2 << 20]).await.unwrap();

    stack
        .add_shell_tool(
            "leaves",
            r#"head -c 400000 /dev/urandom > "$TOOLBUS_OUT/a""#,
            json!({}),
        )
        .await;
    let error = stack.call("leaves", json!({})).await.error.unwrap();
    assert_eq!(error.code, Code::OVER_STORAGE_QUOTA);
    assert_eq!(error.details["may_have_acted"], json!(true));

    let source = concat!(
        "import os\n",
        "def run(context):\n",
        "    for name in 'abcd':\n",
        "        context.save(os.urandom(300_000).hex(), name=name)\n"
    );
    add_python_tool(&stack, "saves", source, json!({})).await;
    let error = stack.call("saves", json!({})).await.error.unwrap();
    assert!(
        error.message.contains("TOOLBUS_CHECKPOINT_QUOTA_MB"),
        "{error}"
    );

    let with_file = |tool_id: &str| {
        let mut manifest = stack.shell_manifest(tool_id, "true", json!({}));
        manifest["run"]["files"] = json!({"data": format!("{tool_id:600}").repeat(1000)});
        manifest
    };
    stack
        .admin_request("POST", "/v1/tools", with_file("first"))
        .await;
    let (status, answer) = stack
        .http_request(&stack.key, "POST", "/v1/tools", with_file("second"))
        .await;
    assert_eq!(status, 413);
    assert_eq!(
        answer["error"]["details"]["limit"],
        json!("tool_files_quota")
    );
    stack
        .admin_request("DELETE", "/v1/tools/first", json!({}))
        .await;
    stack
        .admin_request("POST", "/v1/tools", with_file("second"))
        .await;

    let used = json!({
        "tenant_id": "acme",
        "kind": "artifacts",
        "used_bytes": 800_000,
        "quota_bytes": 1 << 20,
    });
    assert_eq!(stack.command_json(&["status"]).await["storage"][0], used);
    let series = r#"toolbus_tenant_storage_bytes{tenant="acme",kind="artifacts"} 800000"#;
    let is_reported = async || {
        stack
            .http_request(OPERATOR_KEY, "GET", "/metrics", "")
            .await
            .1
            .as_str()
            .unwrap()
            .contains(series)
    };
    eventually("the metric shows it", is_reported).await;
    assert!(!stack.coordinator.get("/metrics").await.contains("acme"));
    stack.execute_sql("DELETE FROM artifacts").await;
    stack.http.upload(None, "a/b", content(20)).await.unwrap();
}
