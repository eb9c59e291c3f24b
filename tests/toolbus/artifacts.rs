//! Files that go into and out of a tool, and the progress that it reports while it runs.

use std::path::Path;

use serde_json::{Value, json};
use toolbus_client::{Code, Error, Request};
use toolbus_devstack::{Cache, Port, Progress, SupervisedProcess};

use crate::support::{BINARY, LOG_CALL, Stack, WAIT_FOR_GATE, code, eventually, result};

/// A shell script that writes its input file in upper case, and checks that the input is read-only.
const UPPERCASE_SCRIPT: &str =
    r#"file=$(cut -d'"' -f4); tr a-z A-Z < "$file" > "$TOOLBUS_OUT/loud.csv"; ! touch "$file""#;

/// Passes a file through a tool, and returns the artifact ids of the input and the output.
async fn pass_a_file_through_a_tool(stack: &Stack) -> [String; 2] {
    stack
        .add_shell_tool("shout", UPPERCASE_SCRIPT, json!({}))
        .await;
    let content = "a,b\n".repeat(1 << 20);
    std::fs::write(stack.dir.path().join("quiet.csv"), &content).unwrap();
    let reference = stack.command_json(&["artifact", "put", "quiet.csv"]).await;
    let mut request = Request::new("shout", json!({"file": reference}));
    request.metadata = Some(json!({"step": 1}).into());
    let response = stack.send(request).await;
    assert_eq!(result(&response), Value::Null);
    let [made] = &response.artifacts[..] else {
        panic!("{response:?}")
    };
    assert_eq!(made.name.as_deref(), Some("loud.csv"));
    assert_eq!(made.media_type.as_str(), "text/csv");
    assert_eq!(made.bytes, 4 << 20);
    assert!(
        made.preview.as_ref().unwrap().starts_with("A,B\n") && made.metadata == response.metadata
    );
    assert!(
        stack.command(&["artifact", "get", &made.id]).await.stdout
            == content.to_uppercase().as_bytes()
    );
    [
        reference["$artifact"].as_str().unwrap().to_owned(),
        made.id.clone(),
    ]
}

/// Expires every artifact. A coordinator sweeps expired artifacts when it starts.
async fn expire_all_artifacts(stack: &Stack) {
    sqlx::query("UPDATE artifacts SET expires_at = now() - interval '1 day'")
        .execute(&mut stack.database().await)
        .await
        .unwrap();
    let _sweeper = stack.add_node("coordinator", &[]).await;
    eventually("the artifacts are deleted", async || {
        count_rows(stack, "artifacts").await == 0
    })
    .await;
}

async fn count_rows(stack: &Stack, table: &str) -> i64 {
    let query = sqlx::AssertSqlSafe(format!("SELECT count(*) FROM {table}"));
    sqlx::query_scalar(query)
        .fetch_one(&mut stack.database().await)
        .await
        .unwrap()
}

#[tokio::test]
async fn artifacts_stay_within_their_tenant_and_expire() {
    let stack = Stack::start().await;
    let [input, output] = pass_a_file_through_a_tool(&stack).await;
    assert_eq!(
        pass_a_file_through_a_tool(&stack).await,
        [input.clone(), output.clone()]
    );
    assert_eq!(count_rows(&stack, "artifacts").await, 2);
    let stranger = stack.http_as(&stack.new_key(json!({"tenant_id": "other"})).await);
    assert!(matches!(
        stranger.artifact(&output).await,
        Err(Error::Refused(error)) if error.code == Code::ARTIFACT_NOT_FOUND
    ));
    expire_all_artifacts(&stack).await;
    assert_eq!(count_rows(&stack, "artifact_parts").await, 0);
    assert_eq!(
        code(
            &stack
                .call("shout", json!({"file": {"$artifact": input}}))
                .await
        ),
        Code::ARTIFACT_NOT_FOUND
    );
}

#[tokio::test]
async fn a_bucket_holds_them_when_one_is_set() {
    let rclone = Cache::per_user()
        .ensure(&["rclone"], Progress::Silent)
        .await
        .unwrap()
        .join("bin/rclone");
    let dir = tempfile::tempdir().unwrap();
    let port = Port::reserve().unwrap();
    let address = format!("127.0.0.1:{}", port.number());
    let tenant_dir = dir.path().join("bucket/kept/acme");
    std::fs::create_dir(dir.path().join("bucket")).unwrap();
    let arguments = [
        "serve",
        "s3",
        "--addr",
        &address,
        "--auth-key",
        "test-id,secret",
        dir.path().to_str().unwrap(),
    ]
    .map(String::from);
    let _server = SupervisedProcess::spawn(
        Path::new(BINARY),
        &rclone,
        &arguments,
        &[],
        &dir.path().join("log"),
    )
    .unwrap();
    eventually("the server listens", async || {
        std::net::TcpStream::connect(&address).is_ok()
    })
    .await;
    let builder = Stack::builder()
        .set("TOOLBUS_ARTIFACT_URL", "s3://bucket/kept")
        .set("AWS_ENDPOINT", format!("http://{address}"));
    let stack = builder
        .set("AWS_ALLOW_HTTP", true)
        .set("AWS_ACCESS_KEY_ID", "test-id")
        .set("AWS_SECRET_ACCESS_KEY", "secret")
        .start()
        .await;
    pass_a_file_through_a_tool(&stack).await;
    let objects = || std::fs::read_dir(&tenant_dir).map_or(0, Iterator::count);
    assert_eq!(objects(), 2);
    assert_eq!(count_rows(&stack, "artifact_parts").await, 0);
    expire_all_artifacts(&stack).await;
    assert_eq!(objects(), 0);
}

#[tokio::test]
async fn a_result_past_the_inline_limit_is_a_reference_and_is_never_cached() {
    let stack = Stack::start().await;
    let script =
        r#"read -r bytes; printf '["'; head -c "$bytes" /dev/zero | tr '\0' x; printf '"]'"#;
    let more = json!({
        "side_effects": "pure",
        "cache": {"ttl_seconds": 600},
        "parameters_schema": {"type": "object"},
    });
    stack
        .add_shell_tool("big", &format!("tr -dc 0-9 | {{ {script}; }}"), more)
        .await;
    for _ in 0..2 {
        let response = stack.call("big", json!({"bytes": 5 << 20})).await;
        let reference = result(&response);
        assert!(!response.cached && reference["preview"].as_str().unwrap().starts_with("[\"xxx"));
        assert_eq!(
            stack
                .http
                .artifact(reference["$artifact"].as_str().unwrap())
                .await
                .unwrap()
                .len(),
            (5 << 20) + 4
        );
    }
    assert_eq!(
        code(&stack.call("big", json!({"bytes": 51 << 20})).await),
        Code::TOO_LARGE
    );
    stack
        .add_shell_tool("many", "cd $TOOLBUS_OUT; seq 101 | xargs touch", json!({}))
        .await;
    assert_eq!(code(&stack.call("many", json!({})).await), Code::TOO_LARGE);
}

#[tokio::test]
async fn progress_sources_context_and_log_reach_the_caller() {
    let stack = Stack::start().await;
    let script = r#"say() { echo "$1" >&3; read -r answer <&3; echo "$answer" >&2; }
        say '{"progress": 40, "message": "reading"}'; say '{"source": {"title": "Atlas"}}'; say '{"progress": 140}'
        say "$(head -c 50000 /dev/zero | tr '\0' x)"; seq 5000 | sed 's/.*/{"progress": 40, "message": "reading"}/' >&3"#;
    stack
        .add_shell_tool(
            "t",
            &format!(r#"{LOG_CALL} {script}; call=$(cat "$TOOLBUS_CONTEXT"); {WAIT_FOR_GATE}"#),
            json!({}),
        )
        .await;
    let id = stack.submit(Request::new("t", json!({}))).await;
    assert_eq!(
        stack
            .events
            .wait_for_event("tool.execution.progress", &id)
            .await["data"]["progress"],
        40.0
    );
    assert_eq!(
        stack
            .http
            .execution(&id)
            .await
            .unwrap()
            .history
            .progress
            .unwrap()
            .message
            .unwrap(),
        "reading"
    );
    stack.open_gate();
    let response = stack.wait_for_outcome(&id).await;
    assert_eq!(result(&response)["invocation_id"], json!(id));
    assert_eq!(response.sources[0].title.as_deref(), Some("Atlas"));
    let log = stack
        .http
        .execution(&id)
        .await
        .unwrap()
        .history
        .log
        .unwrap();
    let answers: Vec<_> = log
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["ok"].clone())
        .collect();
    assert_eq!(answers, [true, true, false, false]);
}
