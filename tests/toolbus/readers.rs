//! Who may read what of a call. Its caller reads all of it. Others read only what they may see, and
//! a flag tells them that something was left out.

use serde_json::{Value, json};
use toolbus_client::{Code, Error, Request};

use crate::support::{MockUpstream, Stack, code, eventually, http_response, result};

fn with_a_sensitive_pin() -> Value {
    json!({"parameters_schema": {"properties": {"pin": {"x-sensitive": true}}}})
}

#[tokio::test]
async fn a_caller_reads_its_call_unmasked_and_others_are_told_of_each_mask() {
    let stack = Stack::start().await;
    stack
        .add_shell_tool(
            "logs",
            r#"read -r call; printf %s "$call" >&2; printf %s "$call""#,
            json!({}),
        )
        .await;
    let agent_key = stack.new_key(json!({})).await;
    let agent = stack.http_as(&agent_key);
    for (parameters, is_masked) in [
        (json!({"url": "git@example.org:o/r.git"}), true),
        (json!({"text": "a\0b"}), true),
        (json!({"n": 1}), false),
    ] {
        let response = stack
            .call_as(&agent_key, "logs", json!({"parameters": parameters}))
            .await;
        assert!(!response.execution_metadata.masked);
        let id = response.invocation_id.unwrap();
        let own = agent.execution(&id).await.unwrap();
        assert_eq!(json!(own.history.parameters), parameters.clone());
        assert_eq!(result(&own.response), parameters.clone());
        assert_eq!(own.history.log, Some(parameters.to_string()));
        assert!(!own.response.execution_metadata.masked);
        let others = stack.http.execution(&id).await.unwrap();
        assert_eq!(others.response.execution_metadata.masked, is_masked);
        assert_eq!(json!(others.history.parameters) != parameters, is_masked);
    }
}

#[tokio::test]
async fn a_tool_and_an_approver_are_given_only_a_verified_user() {
    let stack = Stack::start().await;
    stack
        .add_shell_tool(
            "who",
            r#"cat "$TOOLBUS_CONTEXT""#,
            json!({"side_effects": "read", "cache": {}}),
        )
        .await;
    let plain = stack.new_key(json!({})).await;
    let bound = stack.new_key(json!({"user_id": "u7"})).await;
    // The verified user's call comes first, so that its cached result would show.
    for (key, user_id) in [(&bound, json!("u7")), (&plain, Value::Null)] {
        let context = result(&stack.call_as(key, "who", json!({"user_id": "u7"})).await);
        assert_eq!(context["user_id"], user_id);
        assert_eq!(context["claimed_user_id"], json!("u7"));
    }

    stack
        .add_logging_tool("asks", json!({"requires_approval": true}))
        .await;
    stack
        .http_request(
            &plain,
            "POST",
            "/v1/executions?wait=0",
            json!({"tool_id": "asks", "user_id": "u7"}),
        )
        .await;
    let waiting = stack.admin_request("GET", "/v1/approvals", json!({})).await["items"][0].take();
    assert_eq!(waiting["user_id"], Value::Null);
    assert_eq!(waiting["claimed_user_id"], json!("u7"));
}

#[tokio::test]
async fn sensitivity_follows_data_through_steps_items_and_functions() {
    let stack = Stack::start().await;
    stack
        .add_shell_tool(
            "login",
            r#"echo '{"sessions": ["session-of-a-user"]}'"#,
            with_a_sensitive_pin(),
        )
        .await;
    let steps = json!({
        "login": {"tool_id": "login", "parameters": {"pin": "884122"}},
        "read": {
            "tool_id": "echo",
            "parameters": {"auth": "${base64(steps.login.result.sessions[0])}", "page": 1},
        },
        "again": {"tool_id": "echo", "parameters": {"all": "${steps.read.result}"}},
        "each": {
            "tool_id": "echo",
            "for_each": "steps.login.result.sessions",
            "parameters": {"one": "${item}"},
        },
        "open": {"tool_id": "echo", "parameters": {"how": "${steps.login.status}"}},
    });
    stack
        .register(json!({
            "tool_id": "w",
            "description": "For a test.",
            "run": {"kind": "workflow", "steps": steps},
        }))
        .await;
    let response = stack.call("w", json!({})).await;
    assert_eq!(
        result(&response)["each"],
        json!([{"one": "session-of-a-user"}])
    );

    let viewer = stack.http_as(&stack.new_key(json!({"role": "viewer"})).await);
    let shown = async |id: String| {
        let found = viewer.execution(&id).await.unwrap();
        json!([
            found.history.parameters,
            result(&found.response),
            found.response.execution_metadata.masked
        ])
    };
    let step = |name: &str| response.steps[name].invocation_id.clone().unwrap();
    assert_eq!(
        shown(step("read")).await,
        json!([{"auth": "[secret]", "page": 1}, "[secret]", true])
    );
    assert_eq!(
        shown(step("again")).await,
        json!([{"all": "[secret]"}, "[secret]", true])
    );
    assert_eq!(
        shown(step("each") + ".0").await,
        json!([{"one": "[secret]"}, "[secret]", true])
    );
    assert_eq!(
        shown(step("open")).await,
        json!([{"how": "success"}, {"how": "success"}, false])
    );
    assert_eq!(
        shown(response.invocation_id.clone().unwrap()).await,
        json!([{}, "[secret]", true])
    );

    let steps = json!({"login": {"tool_id": "login", "parameters": {"pin": "${parameters.pin}"}}});
    let run = json!({"kind": "workflow", "steps": steps});
    stack
        .register(json!({"tool_id": "unmarked", "description": "For a test.", "run": run}))
        .await;
    let passed = stack
        .call("unmarked", json!({"pin": "884122", "n": 1}))
        .await;
    assert_eq!(
        shown(passed.invocation_id.unwrap()).await[0],
        json!({"pin": "[secret]", "n": 1})
    );
    let inline = stack
        .call(
            "workflow",
            json!({"steps": steps, "parameters": {"pin": "884122"}}),
        )
        .await;
    assert!(
        !shown(inline.invocation_id.unwrap())
            .await
            .to_string()
            .contains("884122")
    );
}

#[tokio::test]
async fn sensitivity_follows_a_file_into_a_step_and_into_an_upload() {
    let api = MockUpstream::start(|seen| {
        http_response(200, &[("content-type", "text/plain")], seen.body.clone())
    })
    .await;
    let stack = api.stack_builder().start().await;
    stack
        .add_shell_tool(
            "login",
            r#"printf session-of-a-user > "$TOOLBUS_OUT/session.txt""#,
            with_a_sensitive_pin(),
        )
        .await;
    stack
        .add_http_tool(
            "upload",
            &api.url,
            json!({"body": "${parameters.file}", "encoding": "raw"}),
            json!({}),
        )
        .await;
    let steps = json!({
        "login": {"tool_id": "login", "parameters": {"pin": "884122"}},
        "pass": {"tool_id": "echo", "parameters": {"file": "${steps.login.artifacts[0]}"}},
    });
    let response = stack.call("workflow", json!({"steps": steps})).await;
    let file = &result(&response)["pass"]["file"];
    assert_eq!(file["preview"], "session-of-a-user");
    let uploaded = stack
        .call("upload", json!({"file": {"$artifact": file["$artifact"]}}))
        .await;
    assert_eq!(result(&uploaded), "session-of-a-user");

    let viewer = stack.new_key(json!({"role": "viewer"})).await;
    for id in [
        &response.steps["pass"].invocation_id,
        &uploaded.invocation_id,
    ] {
        let (_, shown) = stack
            .http_request(
                &viewer,
                "GET",
                &format!("/v1/executions/{}", id.as_ref().unwrap()),
                "",
            )
            .await;
        assert!(
            shown["result"] == "[secret]" && !shown.to_string().contains("session-of"),
            "{shown}"
        );
    }
}

#[tokio::test]
async fn an_artifact_that_holds_a_result_has_the_rights_and_the_lifetime_of_its_call() {
    let stack = Stack::start().await;
    let script =
        r#"printf '['; cat; printf ', "'; head -c 4200000 /dev/zero | tr '\0' x; printf '"]'"#;
    stack
        .add_shell_tool("large", script, with_a_sensitive_pin())
        .await;
    stack
        .add_shell_tool("head", r#"head -c 1 "$(cut -d'"' -f4)" | wc -c"#, json!({}))
        .await;
    let maker = stack.new_key(json!({})).await;
    let stranger = stack.new_key(json!({})).await;
    let viewer = stack.new_key(json!({"role": "viewer"})).await;
    let fetch = async |key: &str, id: &str| match stack.http_as(key).artifact(id).await {
        Err(Error::Refused(error)) => Some(error.code),
        fetched => fetched.map(|_| None).unwrap(),
    };
    let mut ids = Vec::new();
    for (parameters, for_a_viewer) in [
        (json!({"n": 1}), None),
        (
            json!({"to": "someone@example.org"}),
            Some(Code::NOT_ALLOWED),
        ),
        (json!({"pin": "884122"}), Some(Code::NOT_ALLOWED)),
    ] {
        let response = stack
            .call_as(&maker, "large", json!({"parameters": parameters}))
            .await;
        let id = response.result_artifact().unwrap().id.clone();
        let refusals = [
            fetch(&maker, &id).await,
            fetch(&viewer, &id).await,
            fetch(&stranger, &id).await,
        ];
        assert_eq!(
            refusals,
            [None, for_a_viewer, Some(Code::ARTIFACT_NOT_FOUND)]
        );
        let passed = json!({"parameters": {"file": {"$artifact": id}}});
        assert_eq!(
            code(&stack.call_as(&stranger, "head", passed.clone()).await),
            Code::ARTIFACT_NOT_FOUND
        );
        let read = stack.call_as(&maker, "head", passed).await;
        assert_eq!(result(&read), json!(1));
        assert_eq!(
            read.execution_metadata.sensitive,
            parameters.get("pin").is_some()
        );
        ids.push(id);
    }

    // A coordinator sweeps expired artifacts when it starts. The upload shows that it has done so.
    stack
        .http_request(&maker, "POST", "/v1/artifacts", "an upload")
        .await;
    stack
        .execute_sql("UPDATE artifacts SET expires_at = now() - interval '1 day'")
        .await;
    let count = async || {
        let query = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM artifacts");
        query.fetch_one(&mut stack.database().await).await.unwrap()
    };
    let _sweeper = stack.add_node("coordinator", &[]).await;
    eventually("the upload is deleted", async || count().await == 3).await;
    assert_eq!(fetch(&maker, &ids[0]).await, None);
    stack
        .execute_sql("DELETE FROM executions WHERE tool_id = 'large'")
        .await;
    assert_eq!(fetch(&maker, &ids[0]).await, Some(Code::ARTIFACT_NOT_FOUND));
    let _sweeper = stack.add_node("coordinator", &[]).await;
    eventually("the results are deleted", async || count().await == 0).await;
}

#[tokio::test]
async fn metadata_comes_back_and_is_not_stored_in_the_clear() {
    let stack = Stack::start().await;
    let metadata = json!({"note": "marker-of-metadata"});
    let request = Request {
        metadata: Some(metadata.clone().into()),
        ..Request::new("echo", json!({})).with_id("x")
    };
    for response in [
        stack.send(request.clone()).await,
        stack.send(request).await,
        stack.wait_for_outcome("x").await,
    ] {
        assert_eq!(json!(response.metadata), metadata);
    }
    assert_eq!(
        stack
            .count_executions("metadata IS NOT NULL AND position('marker' IN metadata) = 0")
            .await,
        1
    );
}
