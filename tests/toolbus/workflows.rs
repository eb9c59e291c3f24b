//! Workflows and batches.

use serde_json::{Value, json};
use toolbus_client::{Code, Request, Response, Status};

use crate::support::{Stack, code, eventually, result};

fn step_statuses(response: &Response) -> Value {
    response
        .steps
        .iter()
        .map(|(name, step)| (name.clone(), Value::from(step.status.as_str())))
        .collect()
}

fn workflow_manifest(tool_id: &str, steps: Value) -> Value {
    json!({
        "tool_id": tool_id,
        "description": "For a test.",
        "run": {"kind": "workflow", "steps": steps},
    })
}

fn step_id(response: &Response, name: &str) -> String {
    response.steps[name].invocation_id.clone().unwrap()
}

#[tokio::test]
async fn branches_conditions_loops_and_nesting_give_one_result() {
    let stack = Stack::start().await;
    stack
        .register(workflow_manifest(
            "inner",
            json!({"e": {"tool_id": "echo", "parameters": {"n": "${parameters.n}"}}}),
        ))
        .await;
    let workflow = json!({
        "steps": {
            "join": {
                "tool_id": "echo",
                "parameters": {
                    "all": "${steps.each.result[*].e.n}",
                    "other": "${steps.never.status}",
                },
            },
            "list": {
                "tool_id": "echo",
                "parameters": {"items": [3, 1, 2], "text": "${parameters.text}"},
            },
            "each": {
                "tool_id": "inner",
                "for_each": "${steps.list.result.items}",
                "parameters": {"n": "${item}"},
            },
            "none": {"tool_id": "missing", "for_each": []},
            "never": {"tool_id": "missing", "when": "length(steps.list.result.items) > `3`"},
        },
        "result": {"joined": "${steps.join.result}", "text": "${steps.list.result.text}"},
        "parameters": {"text": "${steps}"},
    });
    let response = stack
        .send(Request::new("workflow", workflow).with_id("w"))
        .await;
    assert_eq!(
        result(&response),
        json!({"joined": {"all": [3, 1, 2], "other": "skipped"}, "text": "${steps}"})
    );
    assert_eq!(
        step_statuses(&response),
        json!({
            "join": "success",
            "list": "success",
            "each": "success",
            "none": "success",
            "never": "skipped",
        })
    );
    stack
        .events
        .assert_event_kinds("w", &["started", "completed"])
        .await;
    let id = step_id(&response, "list");
    stack
        .events
        .assert_event_kinds(&id, &["started", "completed"])
        .await;
    assert_eq!(
        result(
            &stack
                .wait_for_outcome(&format!("{}.1", step_id(&response, "each")))
                .await
        ),
        json!({"e": {"n": 1}})
    );
    let claimed = stack
        .send(Request::new("echo", json!({})).with_id(id + ".x"))
        .await;
    assert_eq!((code(&claimed), claimed.recorded), (Code::MALFORMED, false));

    let digits =
        r#"{"steps": {"a": {"tool_id": "echo", "parameters": {"n": 18446744073709551617.10}}}}"#;
    let response = stack
        .send(Request::new(
            "workflow",
            digits.parse::<toolbus_client::Json>().unwrap(),
        ))
        .await;
    assert_eq!(
        response.result.unwrap().as_str(),
        r#"{"a":{"n":18446744073709551617.10}}"#
    );
}

#[tokio::test]
async fn an_invalid_workflow_is_refused_before_anything_runs_and_nesting_ends() {
    let stack = Stack::start().await;
    stack.add_logging_tool("act", json!({})).await;
    for bad in [
        json!({"tool_id": "echo", "depends_on": ["b"]}),
        json!({"tool_id": "echo", "parameters": "${steps.z}"}),
        json!({"tool_id": "echo", "when": "=="}),
    ] {
        let steps = json!({"a": {"tool_id": "act"}, "b": bad});
        assert_eq!(
            code(&stack.call("workflow", json!({"steps": steps})).await),
            Code::INVALID_WORKFLOW
        );
        let (status, body) = stack
            .http_request(
                &stack.key,
                "POST",
                "/v1/tools",
                workflow_manifest("w", steps),
            )
            .await;
        assert_eq!(status, 422);
        assert_eq!(body["error"]["code"], json!(Code::INVALID_WORKFLOW));
    }
    assert!(stack.effects().is_empty());
    stack
        .register(workflow_manifest(
            "again",
            json!({"a": {"tool_id": "again"}}),
        ))
        .await;
    let response = stack.call("again", json!({})).await;
    assert!(
        code(&response) == Code::STEP_FAILED
            && response.error.unwrap().message.contains("nested 5 deep")
    );
    assert_eq!(stack.count_executions("tool_id = 'again'").await, 6);
}

#[tokio::test]
async fn a_failed_step_ends_the_workflow_is_passed_over_or_is_compensated() {
    let stack = Stack::start().await;
    stack.add_logging_tool("act", json!({})).await;
    stack
        .add_shell_tool(
            "picky",
            r#"read -r call; case $call in *2*) exit 3;; esac; echo "$call""#,
            json!({}),
        )
        .await;
    let run = async |on_error: Value| {
        let each = json!({"items": [1, 2, 3], "concurrency": 1});
        let steps = json!({
            "each": {
                "tool_id": "picky",
                "for_each": each,
                "parameters": {"n": "${item}"},
                "on_error": on_error,
            },
            "after": {
                "tool_id": "act",
                "parameters": {"got": "${steps.each.result}", "why": "${steps.each.error.code}"},
            },
        });
        stack.call("workflow", json!({"steps": steps})).await
    };
    let failed = run(json!("fail")).await;
    assert_eq!(code(&failed), Code::STEP_FAILED);
    assert_eq!(
        step_statuses(&failed),
        json!({"each": "failed", "after": "not_run"})
    );
    assert_eq!(
        json!(failed.error.unwrap().details),
        json!({"step": "each", "cause": Code::TOOL_FAILED, "may_have_acted": true})
    );
    assert_eq!(stack.count_executions("tool_id = 'picky'").await, 2);
    assert_eq!(stack.effects().len(), 0);

    let undone =
        run(json!({"tool_id": "act", "parameters": {"undo": "${item}", "why": "${error.code}"}}))
            .await;
    assert_eq!(code(&undone), Code::STEP_FAILED);
    assert_eq!(undone.steps["each"].compensated, Some(true));
    assert_eq!(
        stack.effects(),
        [format!(r#"{{"undo":2,"why":"{}"}}"#, Code::TOOL_FAILED)]
    );

    let partial = run(json!("continue")).await;
    assert_eq!(
        result(&partial)["after"],
        json!({"got": [{"n": 1}, null, {"n": 3}], "why": Code::TOOL_FAILED})
    );
    assert_eq!(partial.steps["each"].failed_items, [1]);
}

#[tokio::test]
async fn steps_have_the_callers_rights_its_approvals_and_its_secrets() {
    let stack = Stack::start().await;
    stack
        .add_logging_tool("pay", json!({"requires_approval": true}))
        .await;
    let calls =
        json!([{"tool_id": "pay", "parameters": {"card": "no. ${parameters.pin}", "n": true}}]);
    let mut manifest = workflow_manifest(
        "order",
        json!({"all": {"tool_id": "batch", "parameters": {"calls": calls}}}),
    );
    manifest["parameters_schema"] = json!({"properties": {"pin": {"x-sensitive": true}}});
    manifest["requires_approval"] = true.into();
    stack.register(manifest).await;
    let narrow = stack
        .new_key(json!({"role": "agent", "tools": ["workflow"]}))
        .await;
    let denied = stack
        .call_as(
            &narrow,
            "workflow",
            json!({"parameters": {"steps": {"a": {"tool_id": "echo"}}}}),
        )
        .await;
    assert_eq!(
        denied.error.unwrap().details["cause"],
        json!(Code::NOT_ALLOWED)
    );

    let approver = stack.new_key(json!({"role": "approver"})).await;
    let id = stack
        .submit(Request::new("order", json!({"pin": "884122"})))
        .await;
    for expected in [
        json!({"pin": "[secret]"}),
        json!({"card": "[secret]", "n": "[secret]"}),
    ] {
        let waiting = async || {
            stack.admin_request("GET", "/v1/approvals", json!({})).await["items"][0].clone()
        };
        eventually("a call waits", async || {
            waiting().await["parameters"] == expected
        })
        .await;
        let path = format!(
            "/v1/executions/{}/approve",
            waiting().await["invocation_id"].as_str().unwrap()
        );
        assert_eq!(
            stack.http_request(&approver, "POST", &path, "").await.0,
            200
        );
    }
    assert_eq!(
        result(&stack.wait_for_outcome(&id).await)["all"]["items"][0]["result"],
        json!({"card": "no. 884122", "n": true})
    );
}

#[tokio::test]
async fn another_coordinator_goes_on_and_no_finished_step_runs_again() {
    let mut stack = Stack::start().await;
    stack.add_logging_tool("act", json!({})).await;
    stack.add_gated_tool("slow", json!({})).await;
    let steps = json!({
        "first": {"tool_id": "act", "for_each": [1, 2, 3], "parameters": {"n": "${item}"}},
        "second": {"tool_id": "slow", "parameters": {"n": "${steps.first.result[*].n}"}},
        "third": {"tool_id": "act", "parameters": {"last": "${steps.second.result.n}"}},
    });
    let id = stack
        .submit(Request::new(
            "workflow",
            json!({"steps": steps, "result": "${steps.third.result}"}),
        ))
        .await;
    stack.wait_for_effects(4).await;
    assert_eq!(
        stack
            .admin_request("GET", &format!("/v1/executions/{id}"), json!({}))
            .await["status"],
        Status::Running.as_str()
    );
    stack.coordinator.kill().await;
    stack.open_gate();
    stack.coordinator = stack.add_node("coordinator", &[]).await;
    stack.http = stack.http_as(&stack.key);
    assert_eq!(
        result(&stack.wait_for_outcome(&id).await),
        json!({"last": [1, 2, 3]})
    );
    assert_eq!(stack.effects().len(), 5);
}

#[tokio::test]
async fn a_cancel_and_the_deadline_reach_nested_steps() {
    let stack = Stack::start().await;
    stack.add_gated_tool("slow", json!({})).await;
    stack
        .register(workflow_manifest(
            "inner",
            json!({"a": {"tool_id": "slow"}}),
        ))
        .await;
    let workflow =
        json!({"steps": {"a": {"tool_id": "inner"}, "b": {"tool_id": "slow", "depends_on": "a"}}});
    let id = stack
        .submit(Request::new("workflow", workflow.clone()))
        .await;
    stack.wait_for_effects(1).await;
    stack
        .admin_request("POST", &format!("/v1/executions/{id}/cancel"), json!({}))
        .await;
    let cancelled = stack.wait_for_outcome(&id).await;
    assert_eq!(code(&cancelled), Code::CANCELLED);
    assert_eq!(
        step_statuses(&cancelled),
        json!({"a": "cancelled", "b": "not_run"})
    );
    let late = stack
        .call_as(
            &stack.key,
            "workflow",
            json!({"parameters": workflow, "resource_limits": {"timeout_seconds": 2}}),
        )
        .await;
    assert_eq!(code(&late), Code::TIMEOUT);
    assert_eq!(stack.count_executions("status IS NULL").await, 0);
    stack.wait_until_no_tool_runs().await;
}

#[tokio::test]
async fn a_batch_answers_each_call_in_order() {
    let stack = Stack::start().await;
    let mut calls: Vec<_> = (0..300)
        .map(|n| json!({"tool_id": "echo", "parameters": {"n": n, "text": "${n}"}}))
        .collect();
    calls[7] = json!({"tool_id": "missing"});
    let answer = result(&stack.call("batch", json!({"calls": calls})).await);
    assert_eq!(answer["items"].as_array().unwrap().len(), 300);
    for (n, item) in answer["items"]
        .as_array()
        .unwrap()
        .iter()
        .enumerate()
        .filter(|(n, _)| *n != 7)
    {
        assert_eq!(item["status"], json!("success"));
        assert_eq!(item["result"], json!({"n": n, "text": "${n}"}));
    }
    assert_eq!(
        answer["items"][7]["error"]["code"],
        json!(Code::TOOL_NOT_FOUND)
    );
}

#[tokio::test]
async fn a_workflows_timeout_follows_the_rule_of_any_tool() {
    let stack = Stack::start().await;
    stack.add_gated_tool("never_ends", json!({})).await;
    let asks = json!({"requires_approval": true, "limits": {"timeout_seconds": 1}});
    stack.add_logging_tool("asks", asks).await;
    let call = async |key: &str, tool_id: &str, limits: Value| {
        let steps = json!({"only": {"tool_id": tool_id}});
        let request = json!({"parameters": {"steps": steps}, "resource_limits": limits});
        stack.call_as(key, "workflow", request).await
    };

    let within_a_day = call(&stack.key, "echo", json!({"timeout_seconds": 300})).await;
    assert_eq!(within_a_day.status, Status::Success);
    let shortened = call(&stack.key, "never_ends", json!({"timeout_seconds": 0.5})).await;
    assert_eq!(code(&shortened), Code::TIMEOUT);

    // A step that waits for approval has no timeout running, so only the workflow's can end it.
    let limits = json!({"timeout_seconds": 1});
    let key = stack
        .new_key(json!({"role": "agent", "limits": limits}))
        .await;
    assert_eq!(code(&call(&key, "asks", json!({})).await), Code::TIMEOUT);
    let beyond_the_key = call(&key, "echo", json!({"timeout_seconds": 300})).await;
    assert_eq!(code(&beyond_the_key), Code::RESOURCE_LIMIT);
}

#[tokio::test]
async fn a_workflow_that_loses_its_lease_resumes_the_same_attempt() {
    let stack = Stack::start().await;
    stack.add_gated_tool("gated", json!({})).await;
    let steps = json!({"only": {"tool_id": "gated"}});
    let id = stack
        .submit(Request::new("workflow", json!({"steps": steps})))
        .await;
    stack.wait_for_effects(1).await;

    // This is more often than a worker's call may lose its lease.
    let is_claimed_anew = "tool_id = 'workflow' AND state = 'running' AND claim <> id";
    for _ in 0..7 {
        stack
            .execute_sql(
                "UPDATE executions SET claim = id, due_at = now() WHERE tool_id = 'workflow'",
            )
            .await;
        eventually("it is resumed", async || {
            stack.count_executions(is_claimed_anew).await == 1
        })
        .await;
    }
    stack.open_gate();

    let response = stack.wait_for_outcome(&id).await;
    assert_eq!(response.status, Status::Success);
    assert_eq!(response.attempts, 1);
    assert_eq!(stack.effects().len(), 1);
    stack
        .events
        .assert_event_kinds(&id, &["started", "completed"])
        .await;
}
