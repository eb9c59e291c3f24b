//! Inputs that could exhaust a process. Each test's processes run under a cap on memory, and must
//! outlive it.

use futures::future::join_all;
use lapin::BasicProperties;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use toolbus_client::{Code, Error, Request, Response};
use toolbus_schemas::topology::REQUEST_KEY;

use crate::support::{
    OPERATOR_KEY, RESOURCE_LIMITED_LAUNCHER, Stack, TEST_TIMEOUT, add_python_tool, eventually,
    http_client, python_stack_builder, result,
};

const LARGE_BYTES: usize = 7_000_000;
const MAX_PEAK_MEGABYTES: u64 = 600;

async fn start_resource_limited() -> Stack {
    Stack::builder().resource_limited().start().await
}

/// Registers the tool `t` with this parameter schema. It is a workflow, so that only the schema can
/// use much memory.
async fn register_schema(stack: &Stack, schema: Value) {
    let run = json!({"kind": "workflow", "steps": {"only": {"tool_id": "echo", "parameters": {}}}});
    stack
        .register(json!({
            "tool_id": "t",
            "description": "For a test.",
            "parameters_schema": schema,
            "run": run,
        }))
        .await;
}

async fn call_over_http_and_bus(stack: &Stack, tool_id: &str, parameters: Value) -> [Response; 2] {
    let request = Request::new(tool_id, parameters);
    [
        stack.http.submit(&request, TEST_TIMEOUT).await.unwrap(),
        stack.send(request).await,
    ]
}

/// Asserts that the coordinator has stayed within its memory budget, still serves another tenant,
/// and has set no message aside as a suspect.
async fn assert_unharmed(stack: &Stack) {
    let other = stack.new_key(json!({"tenant_id": "other"})).await;
    assert_eq!(
        result(
            &stack
                .call_as(&other, "echo", json!({"parameters": {"n": 1}}))
                .await
        ),
        json!({"n": 1})
    );
    let peak = stack.coordinator.peak_megabytes();
    assert!(
        peak < MAX_PEAK_MEGABYTES,
        "the coordinator's peak was {peak} MB"
    );
    assert_eq!(
        stack
            .amqp
            .message_and_consumer_counts(&stack.topology.suspects_queue())
            .await
            .0,
        0
    );
}

async fn connect(stack: &Stack) -> TcpStream {
    TcpStream::connect(stack.coordinator.url.trim_start_matches("http://"))
        .await
        .unwrap()
}

/// Builds the request line and the headers of an HTTP request.
fn request_head(stack: &Stack, line: &str, body_bytes: usize) -> String {
    format!(
        "{line} HTTP/1.1\r\nHost: t\r\nAuthorization: Bearer {}\r\n\
         Content-Length: {body_bytes}\r\n\r\n",
        stack.key
    )
}

#[tokio::test]
async fn a_mistake_at_the_bottom_of_a_recursive_choice_is_pointed_at() {
    let stack = start_resource_limited().await;
    let part = json!({"$ref": "#/$defs/part"});
    let choices = ["and", "or", "not"].map(|name| {
        json!({
            "type": "object",
            "properties": {"op": {"const": name}, "of": {"items": part}},
        })
    });
    let choices = json!([choices[0], choices[1], choices[2], {"type": "string"}]);
    register_schema(
        &stack,
        json!({"properties": {"where": part}, "$defs": {"part": {"anyOf": choices}}}),
    )
    .await;
    let nested = |bottom| {
        json!({
            "where": (0..13).fold(bottom, |inner, _| json!({"op": "not", "of": [inner]})),
        })
    };
    for response in call_over_http_and_bus(&stack, "t", nested(json!(7))).await {
        let error = response.error.unwrap();
        assert_eq!(error.code, Code::SCHEMA_VIOLATION);
        assert_eq!(
            error.details["errors"][0]["pointer"],
            format!("/where{}", "/of/0".repeat(13))
        );
    }
    assert_eq!(stack.call("t", nested(json!("a term"))).await.error, None);
    assert_unharmed(&stack).await;
}

#[tokio::test]
async fn a_schema_that_needs_too_much_ends_only_its_own_call() {
    let stack = start_resource_limited().await;
    // Each error would carry its own copy of the choices.
    let choices = Vec::from_iter((0..20_000).map(|number| format!("choice {number}")));
    register_schema(
        &stack,
        json!({"properties": {"picks": {"items": {"enum": choices}}}}),
    )
    .await;
    for response in call_over_http_and_bus(&stack, "t", json!({"picks": vec![0; 1000]})).await {
        let error = response.error.unwrap();
        assert!(
            [Code::RESOURCE_LIMIT, Code::SCHEMA_VIOLATION].contains(&error.code)
                && !error.retryable,
            "{error}"
        );
    }
    assert_eq!(
        stack.call("t", json!({"picks": ["choice 7"]})).await.error,
        None
    );

    let patterns = Vec::from_iter(
        (0..2000).map(|number| json!({"pattern": format!("\\p{{L}}{{100}}{number}")})),
    );
    let manifest = stack.shell_manifest(
        "patterns",
        "true",
        json!({"parameters_schema": {"allOf": patterns}}),
    );
    let (status, answer) = stack
        .http_request(&stack.key, "POST", "/v1/tools", manifest)
        .await;
    assert_eq!(status, 422, "{answer}");
    assert_eq!(
        answer["error"]["code"],
        json!(Code::RESOURCE_LIMIT),
        "{answer}"
    );
    let manifest = stack.shell_manifest(
        "parts",
        "true",
        json!({"parameters_schema": {"examples": vec![0; 180_000]}}),
    );
    let (status, answer) = stack
        .http_request(&stack.key, "POST", "/v1/tools", manifest)
        .await;
    assert!(
        [413, 422].contains(&status) && answer["error"]["details"]["limit"].is_string(),
        "{answer}"
    );
    assert_unharmed(&stack).await;
}

#[tokio::test]
async fn yaml_that_expands_is_refused() {
    let stack = start_resource_limited().await;
    let mut yaml = format!(
        "tool_id: t\ndescription: d\nrun: {{kind: builtin, name: echo}}\n\
         parameters_schema:\n  a0: &a0 {}\n",
        "x".repeat(100_000)
    );
    for level in 1..9 {
        yaml += &format!(
            "  a{level}: &a{level} [{}]\n",
            vec![format!("*a{}", level - 1); 9].join(", ")
        );
    }
    let (status, answer) = stack
        .http_request(&stack.key, "POST", "/v1/tools", yaml)
        .await;
    assert_eq!(status, 422, "{answer}");
    assert_eq!(answer["error"]["retryable"], json!(false), "{answer}");
    assert_unharmed(&stack).await;
}

#[tokio::test]
async fn large_bodies_past_a_tenants_share_are_refused_before_they_are_read() {
    let stack = start_resource_limited().await;
    // The senders send nothing after their headers, so each keeps its reservation for as long as
    // the test needs.
    let mut senders = Vec::new();
    for _ in 0..200 {
        let mut socket = connect(&stack).await;
        socket
            .write_all(request_head(&stack, "POST /v1/executions", LARGE_BYTES).as_bytes())
            .await
            .unwrap();
        senders.push(socket);
    }
    let refused = async || {
        stack
            .coordinator
            .metric(r#"toolbus_limits_reached_total{limit="memory_share"}"#)
            .await
            >= 180.0
    };
    eventually("most are refused", refused).await;
    let mut latecomer = connect(&stack).await;
    latecomer
        .write_all(request_head(&stack, "POST /v1/executions", LARGE_BYTES).as_bytes())
        .await
        .unwrap();
    let mut answer = vec![0; 2000];
    let length = latecomer.read(&mut answer).await.unwrap();
    let answer = String::from_utf8_lossy(&answer[..length]);
    for expected_text in [
        "HTTP/1.1 429",
        "retry-after: 1",
        r#""limit":"memory_share""#,
        r#""retryable":true"#,
    ] {
        assert!(answer.contains(expected_text), "{answer}");
    }
    // The tenant's small HTTP requests and its large bus messages still go through.
    assert_eq!(
        stack
            .http
            .submit(&Request::new("echo", json!({})), TEST_TIMEOUT)
            .await
            .unwrap()
            .error,
        None
    );
    assert_eq!(
        stack
            .call("echo", json!({"text": "x".repeat(100_000)}))
            .await
            .error,
        None
    );
    assert_unharmed(&stack).await;
}

#[tokio::test]
async fn a_flood_of_large_requests_over_http_is_recorded_or_refused() {
    let stack = Stack::builder().resource_limited().workers(0).start().await;
    let body = axum::body::Bytes::from(
        json!({"tool_id": "echo", "parameters": {"text": "x".repeat(LARGE_BYTES)}}).to_string(),
    );
    let client = http_client();
    let url = format!("{}/v1/executions?wait=0", stack.coordinator.url);
    let posts = (0..200).map(|_| {
        client
            .post(&url)
            .bearer_auth(&stack.key)
            .body(body.clone())
            .send()
    });
    let statuses: Vec<_> = join_all(posts)
        .await
        .into_iter()
        .map(|answer| answer.unwrap().status().as_u16())
        .collect();
    assert!(
        statuses
            .iter()
            .all(|status| [202, 429, 503].contains(status)),
        "{statuses:?}"
    );
    let accepted = statuses.iter().filter(|status| **status == 202).count() as i64;
    assert!(accepted > 0 && stack.count_executions("true").await >= accepted);
    assert!(stack.coordinator.peak_megabytes() < MAX_PEAK_MEGABYTES);
}

#[tokio::test]
async fn every_message_of_a_large_backlog_is_recorded() {
    const MESSAGES: i64 = 160;
    let mut stack = Stack::builder().own_services().workers(0).start().await;
    stack.coordinator.kill().await;
    // Together the messages exceed the memory cap. No tool has this name, which keeps their
    // parameters out of the database.
    let large = json!({
        "tool_id": "absent",
        "capability_token": stack.key,
        "parameters": {"text": "x".repeat(LARGE_BYTES)},
    });
    let large = large.to_string();
    for _ in 0..MESSAGES {
        stack
            .amqp
            .publish(REQUEST_KEY, &large, BasicProperties::default())
            .await;
    }
    stack.coordinator =
        stack.spawn_node_with_launcher(RESOURCE_LIMITED_LAUNCHER, "coordinator", &[]);
    for recorded in (20..=MESSAGES).step_by(20) {
        eventually("more are recorded", async || {
            stack.count_executions("true").await >= recorded
        })
        .await;
    }
    assert_eq!(stack.count_executions("true").await, MESSAGES);
    assert!(stack.coordinator.peak_megabytes() < MAX_PEAK_MEGABYTES);
    assert_eq!(
        stack
            .amqp
            .message_and_consumer_counts(&stack.topology.suspects_queue())
            .await
            .0,
        0
    );
}

#[tokio::test]
async fn large_messages_that_wait_hold_up_no_other_tenant_and_arrive_whole() {
    let stack = start_resource_limited().await;
    // No call of the first tenant can be recorded while the test holds this lock.
    let mut holder = stack.database().await;
    sqlx::query("SELECT pg_advisory_lock(7)")
        .execute(&mut holder)
        .await
        .unwrap();
    stack
        .execute_sql(
            "
        CREATE FUNCTION wait() RETURNS trigger \
            LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(7); RETURN NEW; END';
        CREATE TRIGGER wait BEFORE INSERT ON executions FOR EACH ROW \
            WHEN (NEW.tenant_id = 'acme') EXECUTE FUNCTION wait()",
        )
        .await;
    // This is more than may wait in memory, so some messages wait on disk.
    let text = |number: usize| format!("{number}{}", "x".repeat(3_000_000));
    let inbox = stack.amqp.reply_queue().await;
    for number in 0..14 {
        let request = json!({
            "tool_id": "echo",
            "capability_token": stack.key,
            "parameters": {"text": text(number)},
        });
        stack
            .amqp
            .publish(
                REQUEST_KEY,
                request,
                inbox
                    .reply_properties()
                    .with_correlation_id(number.to_string().into()),
            )
            .await;
    }
    assert_unharmed(&stack).await;
    assert_eq!(stack.count_executions("tenant_id = 'acme'").await, 0);

    drop(holder);
    for (properties, body) in inbox.messages(14).await {
        let number = properties
            .correlation_id()
            .as_ref()
            .unwrap()
            .as_str()
            .parse()
            .unwrap();
        assert!(result(&serde_json::from_str(&body).unwrap())["text"] == text(number));
    }
}

#[tokio::test]
async fn a_request_of_too_many_values_is_refused_unparsed_by_every_entrance() {
    let stack = start_resource_limited().await;
    let zeros = format!(r#"{{"zeros": [{}0]}}"#, "0,".repeat(3_000_000));
    let request = format!(
        r#"{{"tool_id": "echo", "capability_token": "{}", "parameters": {zeros}}}"#,
        stack.key
    );
    assert_eq!(
        stack
            .amqp
            .request(REQUEST_KEY, &request)
            .await
            .error
            .unwrap()
            .details["limit"],
        "json_values"
    );
    let mcp = format!(
        "{{\"jsonrpc\": \"2.0\", \"id\": 1, \"method\": \"tools/call\", \"params\": {{\"name\": \
         \"echo\", \"arguments\": {zeros}}}}}"
    );
    for (path, body) in [
        ("/v1/executions", &request),
        ("/mcp", &mcp),
        ("/v1/tool-calls", &zeros),
        ("/v1/dry-run", &zeros),
    ] {
        let (status, answer) = stack.http_request(&stack.key, "POST", path, body).await;
        assert_eq!(status, 413, "{path}");
        assert_eq!(
            answer["error"]["details"]["limit"],
            json!("json_values"),
            "{path}"
        );
    }
    assert_unharmed(&stack).await;
}

#[tokio::test]
async fn a_policy_that_needs_too_much_memory_or_time_denies_the_call() {
    let stack = start_resource_limited().await;
    let nested: String = (1..=8)
        .map(|level| {
            format!(
                "a{level} := [{}]\n",
                vec![format!("a{}", level - 1); 8].join(", ")
            )
        })
        .collect();
    for (rules, expected_text) in [
        (
            r#"deny if count(replace(input.parameters.a, "x", input.parameters.a)) < 0"#.to_owned(),
            "MiB of memory",
        ),
        (
            format!(
                "deny if {{\na0 := input.parameters.a\n{nested}count(json.marshal(a8)) < 0\n}}"
            ),
            "evaluating the policies",
        ),
    ] {
        stack.put_policy("p", &rules).await;
        for response in
            call_over_http_and_bus(&stack, "echo", json!({"a": "x".repeat(60_000)})).await
        {
            let error = response.error.unwrap();
            assert!(
                error.code == Code::NOT_ALLOWED && error.message.contains(expected_text),
                "{error}"
            );
        }
    }
    stack
        .put_policy("p", "deny if input.parameters.a == 1")
        .await;
    assert_eq!(stack.call("echo", json!({"a": 2})).await.error, None);
    assert_unharmed(&stack).await;
}

#[tokio::test]
async fn an_expression_that_doubles_is_refused_within_a_small_budget() {
    let stack = start_resource_limited().await;
    let doubling = format!("${{parameters{}}}", "|[@,@]".repeat(30));
    let plan = json!({
        "steps": {"a": {"tool_id": "echo", "parameters": {"all": doubling}}},
        "parameters": {"a": 1},
    });
    let before = stack.coordinator.peak_megabytes();
    stack
        .add_logging_tool("locked", json!({"lock": doubling}))
        .await;
    for response in [
        stack.call("workflow", plan).await,
        stack.call("locked", json!({"a": 1})).await,
    ] {
        let error = response.error.unwrap();
        assert!(
            error
                .message
                .contains("the limit for what it reads is 16 MiB")
                && !error.retryable,
            "{error}"
        );
    }
    assert!(stack.coordinator.peak_megabytes() < before + 100);
    assert_unharmed(&stack).await;
}

#[tokio::test]
async fn a_large_context_is_not_copied_for_all_of_a_workflows_calls_at_once() {
    let stack = Stack::builder().resource_limited().workers(0).start().await;
    let step = json!({"tool_id": "echo", "for_each": {"items": vec![0; 100], "concurrency": 256}});
    let tool_context = Some(json!({"text": "x".repeat(4_000_000)}).into());
    stack
        .submit(Request {
            tool_context,
            ..Request::new("workflow", json!({"steps": {"each": step}}))
        })
        .await;
    eventually("every call is made", async || {
        stack.count_executions("tool_id = 'echo'").await == 100
    })
    .await;
    assert!(stack.coordinator.peak_megabytes() < 400);
}

#[tokio::test]
async fn workflows_that_together_exceed_their_tenants_memory_share_all_finish() {
    let stack = Stack::builder()
        .resource_limited()
        .set("TOOLBUS_COORDINATOR_MEMORY_MB", 128)
        .start()
        .await;
    let step = json!({"tool_id": "echo", "parameters": {"count": "${length(parameters.items)}"}});
    let plan = json!({"steps": {"only": step}, "parameters": {"items": vec![0; 60_000]}});
    for response in join_all((0..5).map(|_| stack.call("workflow", plan.clone()))).await {
        assert_eq!(result(&response), json!({"only": {"count": 60_000}}));
    }
}

#[tokio::test]
async fn the_results_of_one_reply_of_a_model_have_a_limit_together() {
    let stack = start_resource_limited().await;
    let run = json!({
        "kind": "process",
        "command": ["sh", "-c", "head -c 3000000 /dev/zero | tr '\\0' x"],
        "output": "text",
    });
    stack.add_shell_tool("long", "", json!({"run": run})).await;
    let calls =
        Vec::from_iter((0..4).map(
            |n| json!({"type": "tool_use", "id": format!("c{n}"), "name": "long", "input": {}}),
        ));
    let answer = stack
        .admin_request(
            "POST",
            "/v1/tool-calls",
            json!({"id": "r", "role": "assistant", "content": calls}),
        )
        .await;
    let results = answer["messages"][0]["content"].as_array().unwrap();
    let withheld = results
        .iter()
        .filter(|result| result.to_string().contains("the call succeeded, but"));
    assert_eq!((results.len(), withheld.count()), (4, 2));
}

#[tokio::test]
async fn stuck_connections_are_closed_and_keep_nobody_out() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    )
    .unwrap();
    let stack = start_resource_limited().await;
    let half_body = request_head(&stack, "POST /v1/executions", 100) + "{";
    let mut stuck = Vec::new();
    for sent in ["", "GET /readyz HTTP/1.1\r\nHo", &half_body]
        .into_iter()
        .cycle()
        .take(1050)
    {
        let mut socket = connect(&stack).await;
        socket.write_all(sent.as_bytes()).await.unwrap();
        stuck.push(socket);
    }
    stack.coordinator.wait_until_ready().await;
    assert!(
        stack
            .coordinator
            .metric(r#"toolbus_limits_reached_total{limit="connections"}"#)
            .await
            > 0.0
    );
    assert_unharmed(&stack).await;
    const { assert!(toolbus_infra::http_server::PROGRESS_TIMEOUT.as_secs() < 30) };
    // A connection that is reset counts as closed too.
    let closed = stuck
        .iter_mut()
        .map(async |socket| socket.read_to_end(&mut Vec::new()).await.is_ok());
    tokio::time::timeout(TEST_TIMEOUT, join_all(closed))
        .await
        .expect("all are closed");
}

#[tokio::test]
async fn replies_that_nobody_reads_stay_within_their_share_and_are_cut_off() {
    let stack = start_resource_limited().await;
    let id = stack
        .call("echo", json!({"text": "x".repeat(4_000_000)}))
        .await
        .invocation_id
        .unwrap();
    let mut readers = Vec::new();
    for _ in 0..200 {
        let mut socket = connect(&stack).await;
        socket
            .write_all(request_head(&stack, &format!("GET /v1/executions/{id}"), 0).as_bytes())
            .await
            .unwrap();
        readers.push(socket);
    }
    // The request for the metrics counts itself, so 0 would mean that the metric was not read.
    eventually("they are all closed", async || {
        let open = stack.coordinator.metric("toolbus_http_connections").await;
        (1.0..5.0).contains(&open)
    })
    .await;
    assert_unharmed(&stack).await;
}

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

    let with_file = |tool_id| {
        let mut manifest = stack.shell_manifest(tool_id, "true", json!({}));
        manifest["run"]["files"] = json!({"data": "x".repeat(600_000)});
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
