//! Calls that start later.

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::json;
use toolbus_client::{Code, Request, Status};

use super::{approve_next, mint, start, wait_until_expired};
use crate::support::{Stack, code, result};

fn at(run_at: DateTime<Utc>, tool_id: &str, id: &str) -> Request {
    Request {
        run_at: Some(run_at),
        ..Request::new(tool_id, json!({"id": id})).with_id(id)
    }
}

/// Brings every waiting call's `run_at` forward to now.
async fn let_the_time_come(stack: &Stack) {
    let statement = "UPDATE executions SET due_at = now(), wait_until = now() WHERE wait = 'run_at'
        AND status IS NULL";
    stack.execute_sql(statement).await;
}

#[tokio::test]
async fn a_call_starts_at_its_time_and_its_expiry_counts_from_then() {
    let stack = start(|builder| builder).await;
    let soon = Utc::now() + TimeDelta::seconds(2);
    let request = Request {
        expires_in_seconds: Some(60.0),
        ..at(soon, "write", "soon")
    };
    assert_eq!(result(&stack.send(request).await), json!({"id": "soon"}));
    let on_time = format!(
        "started_at >= '{soon}'::timestamptz - interval '1 ms' AND expires_at > created_at + interval '60 s'"
    );
    assert_eq!(stack.count_executions(&on_time).await, 1);
    let moved = stack
        .send(at(soon + TimeDelta::hours(1), "write", "soon"))
        .await;
    assert_eq!(code(&moved), Code::ID_REUSED);
    let past = stack
        .send(at(soon - TimeDelta::days(1), "write", "past"))
        .await;
    assert_eq!(past.error, None);

    let later = stack
        .submit(at(soon + TimeDelta::days(30), "write", "later"))
        .await;
    stack.wait_until_waiting_for(&later, "run_at").await;
    stack
        .admin_request("POST", "/v1/executions/later/cancel", json!({}))
        .await;
    assert_eq!(
        stack.wait_for_outcome(&later).await.status,
        Status::Cancelled
    );
    for bad in ["2030-05-01T09:00:00", "tomorrow", "2999-01-01T00:00:00Z"] {
        let request = json!({"tool_id": "write", "run_at": bad});
        let (_, refusal) = stack
            .http_request(&stack.key, "POST", "/v1/executions", request)
            .await;
        assert_eq!(refusal["error"]["details"]["field"], "run_at", "{bad}");
    }
    assert_eq!(stack.effects().len(), 2);
}

#[tokio::test]
async fn every_check_is_made_again_when_the_time_comes() {
    let stack = start(|builder| builder).await;
    let later = Utc::now() + TimeDelta::hours(1);
    let claims = json!({"agent_did": "a", "expires_in_seconds": 3});
    let token = mint(&stack, &stack.key, claims).await;
    for (tool_id, id) in [("write", "expired"), ("refund", "expired and unapproved")] {
        let request = at(later, tool_id, id);
        stack
            .http_as(&token)
            .submit(&request, Default::default())
            .await
            .unwrap();
    }
    for (tool_id, id) in [("write", "denied"), ("refund", "approved")] {
        stack.submit(at(later, tool_id, id)).await;
    }
    stack
        .put_policy(
            "p",
            r#"deny contains "no" if input.parameters.id == "denied""#,
        )
        .await;
    wait_until_expired(&stack, &token).await;
    let_the_time_come(&stack).await;

    for id in ["expired", "expired and unapproved"] {
        assert_eq!(code(&stack.wait_for_outcome(id).await), Code::EXPIRED_TOKEN);
    }
    assert_eq!(
        code(&stack.wait_for_outcome("denied").await),
        Code::NOT_ALLOWED
    );
    approve_next(&stack).await;
    assert_eq!(stack.wait_for_outcome("approved").await.error, None);
    assert_eq!(stack.effects().len(), 1);
}
