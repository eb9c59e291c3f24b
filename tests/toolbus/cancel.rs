//! Cancelling a call that waits, runs, or has not arrived.

use serde_json::json;
use toolbus_client::{AgentContext, Code, Request, Status};

use crate::support::{Stack, assert_success, code, code_or_status, eventually};

fn as_agent(agent: &str) -> AgentContext {
    AgentContext {
        agent_did: Some(agent.to_owned()),
        ..AgentContext::default()
    }
}

#[tokio::test]
async fn a_waiting_or_running_call_is_cancelled_from_every_entrance() {
    let stack = Stack::builder().set("TOOLBUS_CONCURRENCY", 1).start().await;
    stack.add_gated_tool("t", json!({})).await;
    for (round, entrance) in ["bus", "http", "command"].into_iter().enumerate() {
        let running = stack.submit(Request::new("t", json!({}))).await;
        stack.wait_for_effects(round + 1).await;
        let queued = stack.submit(Request::new("t", json!({}))).await;
        let held = stack.submit(Request::new("t", json!({}))).await;
        for (id, events) in [
            (&held, &["failed"][..]),
            (&queued, &["failed"]),
            (&running, &["started", "failed"]),
        ] {
            match entrance {
                "bus" => stack.bus.cancel(id, AgentContext::default()).await.unwrap(),
                "http" => drop(stack.http.cancel(id).await.unwrap()),
                _ => drop(stack.command_json(&["executions", "cancel", id]).await),
            }
            let response = stack.wait_for_outcome(id).await;
            assert_eq!(response.status, Status::Cancelled);
            assert_eq!(code(&response), Code::CANCELLED);
            assert_eq!(
                response
                    .error
                    .unwrap()
                    .details
                    .contains_key("may_have_acted"),
                id == &running
            );
            stack.events.assert_event_kinds(id, events).await;
        }
        stack.wait_until_no_tool_runs().await;
        assert_eq!(
            stack
                .http_request(
                    &stack.key,
                    "POST",
                    &format!("/v1/executions/{running}/cancel"),
                    ""
                )
                .await
                .1["error"]["code"],
            json!(Code::ALREADY_FINISHED)
        );
    }
    assert_eq!(stack.effects().len(), 3);
}

#[tokio::test]
async fn a_cancel_that_overtakes_its_request_binds_only_the_same_caller() {
    let stack = Stack::start().await;
    stack
        .add_logging_tool(
            "t",
            json!({"side_effects": "pure", "cache": {"scope": "tenant"}}),
        )
        .await;
    for id in ["mine", "theirs", "cached"] {
        stack.bus.cancel(id, as_agent("a")).await.unwrap();
    }
    let kept = async || {
        sqlx::query_scalar::<_, i64>("SELECT count(*) FROM cancellations")
            .fetch_one(&mut stack.database().await)
            .await
    };
    eventually("the cancels are kept", async || kept().await.unwrap() == 3).await;
    for (id, agent, expected) in [
        ("mine", "a", Err(Code::CANCELLED)),
        ("theirs", "b", Ok(Status::Success)),
        ("cached", "a", Err(Code::CANCELLED)),
    ] {
        let response = stack
            .send(Request {
                agent_context: as_agent(agent),
                ..Request::new("t", json!({})).with_id(id)
            })
            .await;
        assert_eq!(code_or_status(&response), expected, "{id}");
    }
    assert_eq!(stack.effects().len(), 1);
}

#[tokio::test]
async fn an_agent_cannot_cancel_anothers_call() {
    let stack = Stack::start().await;
    stack.add_gated_tool("t", json!({})).await;
    let id = stack
        .submit(Request {
            agent_context: as_agent("a"),
            ..Request::new("t", json!({}))
        })
        .await;
    for key in [
        stack.new_key(json!({"agent_did": "b"})).await,
        stack
            .new_key(json!({"tenant_id": "other", "role": "admin"}))
            .await,
    ] {
        assert_eq!(
            stack
                .http_request(&key, "POST", &format!("/v1/executions/{id}/cancel"), "")
                .await
                .0,
            404
        );
    }
    let refused = stack
        .amqp
        .request("tool.execute.cancel", json!({"invocation_id": id}))
        .await;
    assert_eq!(code(&refused), Code::INVALID_TOKEN);
    assert!(!refused.recorded);
    stack.open_gate();
    assert_success(&stack.wait_for_outcome(&id).await);
}
