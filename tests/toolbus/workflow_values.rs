//! A step gets the value that its expression names, or the workflow fails and says why.

use serde_json::{Value, json};
use toolbus_client::{Code, Request, Response};

use crate::support::{LOG_CALL, Stack, WAIT_FOR_GATE, eventually, result};

async fn run(stack: &Stack, workflow: Value) -> Response {
    stack.call("workflow", workflow).await
}

#[track_caller]
fn assert_fails(response: &Response, code: Code, words: &str) {
    let error = response
        .error
        .as_ref()
        .unwrap_or_else(|| panic!("{response:?}"));
    assert!(
        error.code == code && error.message.contains(words),
        "{error}"
    );
}

#[tokio::test]
async fn a_path_that_finds_nothing_fails_its_step_unless_it_may_be_absent() {
    let stack = Stack::start().await;
    stack.add_logging_tool("act", json!({})).await;
    let with = |step: Value| {
        json!({
            "steps": {
                "a": {"tool_id": "echo", "parameters": {"id": 7, "note": null}},
                "skipped": {"tool_id": "echo", "when": "steps.a.result.absent"},
                "failed": {"tool_id": "missing", "on_error": "continue"},
                "b": step,
            },
        })
    };
    let passing =
        |expression: &str| with(json!({"tool_id": "act", "parameters": {"id": expression}}));

    assert_fails(
        &run(&stack, passing("${steps.a.reslt.id}")).await,
        Code::INVALID_WORKFLOW,
        "`reslt`",
    );
    assert_eq!(stack.count_executions("tool_id = 'echo'").await, 0);
    assert_fails(
        &run(&stack, passing("${steps.a.result.di}")).await,
        Code::STEP_FAILED,
        "there is no `di`",
    );
    assert_fails(
        &run(&stack, passing("${steps.failed.result.id}")).await,
        Code::STEP_FAILED,
        "there is no `id`",
    );
    let misspelt_condition = with(json!({"tool_id": "act", "when": "steps.a.result.di == `7`"}));
    assert_fails(
        &run(&stack, misspelt_condition).await,
        Code::STEP_FAILED,
        "there is no `di`",
    );
    let misspelt_result =
        json!({"steps": {"a": {"tool_id": "echo"}}, "result": {"id": "${steps.a.result.di}"}});
    assert_fails(
        &run(&stack, misspelt_result).await,
        Code::STEP_FAILED,
        "there is no `di`",
    );
    assert!(stack.effects().is_empty());

    let parameters = json!({
        "default": "${steps.a.result.di || `0`}",
        "null": "${steps.a.result.note}",
        "optional": "${parameters.absent}",
        "skipped": "${steps.skipped.result.id}",
        "failed": "${steps.failed.result}",
        "no_error": "${steps.a.error.code}",
    });
    let response = run(
        &stack,
        with(json!({"tool_id": "act", "parameters": parameters})),
    )
    .await;
    assert_eq!(result(&response)["b"], json!({"default": 0, "null": null}));
}

#[tokio::test]
async fn a_condition_orders_dates_and_refuses_text_against_a_number() {
    let stack = Stack::start().await;
    let when = |condition: &str| {
        let steps = json!({"a": {"tool_id": "echo", "when": condition}});
        json!({
            "parameters": {"due": "2031-01-05", "stock": "12"},
            "steps": steps,
            "result": "${steps.a.status}",
        })
    };
    assert_eq!(
        result(&run(&stack, when("parameters.due < '2031-02-01'")).await),
        "success"
    );
    assert_eq!(
        result(&run(&stack, when("to_number(parameters.stock) > `3`")).await),
        "success"
    );
    assert_fails(
        &run(&stack, when("parameters.stock > `3`")).await,
        Code::STEP_FAILED,
        "`to_number`",
    );
}

#[tokio::test]
async fn later_steps_read_a_result_that_was_too_large_for_its_response() {
    let stack = Stack::start().await;
    let script = concat!(
        r#"bytes=$(tr -dc 0-9); printf '{"id": 7, "text": "'; "#,
        r#"head -c "$bytes" /dev/zero | tr '\0' x; printf '"}'"#
    );
    stack.add_shell_tool("large", script, json!({})).await;
    stack
        .add_shell_tool("size", r#"wc -c < "$(cut -d'"' -f4)""#, json!({}))
        .await;
    let steps = |bytes: usize| {
        json!({
            "a": {"tool_id": "large", "parameters": {"bytes": bytes}},
            "b": {
                "tool_id": "echo",
                "parameters": {"id": "${steps.a.result.id}", "n": "${length(steps.a.result.text)}"},
            },
            "c": {"tool_id": "size", "parameters": {"file": "${steps.a.artifacts[-1]}"}},
        })
    };
    let response = run(&stack, json!({"steps": steps(5 << 20)})).await;
    let whole = stack
        .http
        .artifact(&response.result_artifact().unwrap().id)
        .await
        .unwrap();
    let whole: Value = serde_json::from_slice(&whole).unwrap();
    assert_eq!(whole["b"], json!({"id": 7, "n": 5 << 20}));
    assert_eq!(whole["c"], json!((5 << 20) + 21));

    assert_fails(
        &run(&stack, json!({"steps": steps(33 << 20)})).await,
        Code::TOO_LARGE,
        "32 MiB",
    );
    assert_eq!(stack.count_executions("tool_id = 'echo'").await, 1);
}

#[tokio::test]
async fn a_compensation_that_is_owed_outlasts_a_cancel_and_a_timeout_but_not_its_own_deadline() {
    let stack = Stack::start().await;
    stack.add_shell_tool("fails", "exit 3", json!({})).await;
    stack
        .add_logging_tool("undo", json!({"requires_approval": true}))
        .await;
    stack
        .add_shell_tool("slow", &format!("{LOG_CALL} {WAIT_FOR_GATE}"), json!({}))
        .await;
    let approver = stack.http_as(&stack.new_key(json!({"role": "approver"})).await);
    // The compensation has been made and waits, and another step is running.
    let begin = async |id: &str| {
        let effects = stack.effects().len();
        let steps = json!({
            "slow": {"tool_id": "slow"},
            "wait": {"tool_id": "until_slow_runs", "parameters": {"effects": effects}},
            "pay": {
                "tool_id": "fails",
                "depends_on": "wait",
                "on_error": {"tool_id": "undo", "parameters": {"of": id}},
            },
        });
        stack
            .submit(Request::new("workflow", json!({"steps": steps})).with_id(id))
            .await;
        let waiting = async || {
            let approvals = stack.admin_request("GET", "/v1/approvals", json!({})).await;
            approvals["items"][0]["invocation_id"].clone()
        };
        eventually("the compensation waits", async || {
            waiting().await.is_string()
        })
        .await;
        waiting().await.as_str().unwrap().to_owned()
    };
    let script = concat!(
        r#"n=$(tr -dc 0-9); until [ "$(cat "$DIR/log" 2>/dev/null | wc -l)" -gt "$n" ]; "#,
        "do sleep 0.05; done"
    );
    stack
        .add_shell_tool("until_slow_runs", script, json!({}))
        .await;
    let until_stopped = async || {
        eventually("the running step is cancelled", async || {
            stack
                .count_executions("tool_id = 'slow' AND status IS NULL")
                .await
                == 0
        })
        .await;
    };
    // The workflow started a day earlier, and its coordinator loses the lease, so that the next
    // claim finds the timeout past.
    let timed_out = async |id: &str, ago: &str| {
        stack
            .execute_sql(&format!(
                "UPDATE executions
                SET started_at = now() - interval '1 day' - interval '{ago}', due_at = now(),
                    claim = gen_random_uuid()
                WHERE invocation_id = '{id}'"
            ))
            .await;
    };

    for (id, code) in [("cancelled", Code::CANCELLED), ("late", Code::TIMEOUT)] {
        let undo = begin(id).await;
        match code {
            Code::CANCELLED => drop(
                stack
                    .admin_request("POST", &format!("/v1/executions/{id}/cancel"), json!({}))
                    .await,
            ),
            _ => timed_out(id, "1 s").await,
        }
        until_stopped().await;
        approver.approve(&undo, &Default::default()).await.unwrap();
        let response = stack.wait_for_outcome(id).await;
        assert_eq!(response.error.unwrap().code, code);
        assert_eq!(response.steps["pay"].compensated, Some(true));
        assert_eq!(
            stack.effects().last().unwrap(),
            &json!({"of": id}).to_string()
        );
    }

    begin("abandoned").await;
    timed_out("abandoned", "16 min").await;
    assert_eq!(
        stack.wait_for_outcome("abandoned").await.steps["pay"].compensated,
        Some(false)
    );
    assert_eq!(stack.count_executions("status IS NULL").await, 0);
}
