//! What search learns from the intents that callers state.

use serde_json::json;

use super::{echo_manifest, start_with_ollama, tool_ids};
use crate::support::OPERATOR_KEY;

#[tokio::test]
async fn intents_are_learned_for_each_tenant_within_bounds_until_switched_off_or_reset() {
    let (stack, ollama) = start_with_ollama().await;
    let other = stack
        .new_key(json!({"tenant_id": "b", "role": "admin"}))
        .await;
    for (tool_id, description) in [
        ("send", "Sends mail."),
        ("pay", "Moves money."),
        ("play", "Plays music."),
    ] {
        stack
            .http_request(
                OPERATOR_KEY,
                "POST",
                "/v1/tools",
                echo_manifest(tool_id, description, json!({})),
            )
            .await;
    }
    stack.add_shell_tool("fails", "exit 1", json!({})).await;
    stack.wait_until_indexed().await;
    let score = async |key: &str, query: &str, tool_id: &str| {
        let found = stack.search(key, query, json!({"limit": 100})).await;
        found["items"]
            .as_array()
            .unwrap()
            .iter()
            .find(|item| item["tool_id"] == tool_id)
            .unwrap()["score"]
            .as_f64()
            .unwrap()
    };
    let cold = score(&stack.key, "photo", "pay").await;
    let cold_failure = score(&stack.key, "photo", "fails").await;
    for tool_id in ["pay", "fails"] {
        stack
            .call_as(
                &stack.key,
                tool_id,
                json!({"intent": "buy a photo for ada@example.com"}),
            )
            .await;
    }
    for number in 0..60 {
        let context = json!({"agent_did": format!("agent:{number}")});
        stack
            .call_as(
                &stack.key,
                "play",
                json!({"intent": format!("mail {number}"), "agent_context": context}),
            )
            .await;
    }
    stack.wait_until_indexed().await;
    assert_eq!(stack.http.search_status().await.unwrap().intents, 51);
    assert!(score(&stack.key, "photo", "pay").await > cold + 0.2);
    assert_eq!(score(&other, "photo", "pay").await, cold);
    assert_eq!(score(&stack.key, "photo", "fails").await, cold_failure);
    assert_eq!(
        tool_ids(&stack.search(&stack.key, "email", json!({})).await)[0],
        "send"
    );
    assert!(
        !ollama
            .take_requests()
            .iter()
            .any(|seen| seen.json().to_string().contains("ada@"))
    );
    let readable = "SELECT array_agg(table_name::text) FROM information_schema.columns \
        WHERE udt_name = 'vector'";
    let readable: Vec<String> = sqlx::query_scalar(readable)
        .fetch_one(&mut stack.database().await)
        .await
        .unwrap();
    assert_eq!(
        readable,
        ["search_vectors"],
        "only the tools' own texts have vectors in the clear"
    );
    let of_a_tenant =
        sqlx::query_scalar::<_, String>("SELECT tool_id FROM search_vectors WHERE owner = 'acme'");
    assert_eq!(
        of_a_tenant
            .fetch_all(&mut stack.database().await)
            .await
            .unwrap(),
        ["fails"]
    );

    stack.command_json(&["tenant", "--off", "learning"]).await;
    assert_eq!(score(&stack.key, "photo", "pay").await, cold);
    stack
        .call_as(&stack.key, "send", json!({"intent": "a map"}))
        .await;
    stack.command_json(&["tenant", "--unset", "learning"]).await;
    stack.wait_until_indexed().await;
    assert_eq!(
        stack.command_json(&["tool", "forget", "play"]).await["removed"],
        50
    );
    assert!(score(&stack.key, "photo", "pay").await > cold + 0.2);
    assert_eq!(stack.command_json(&["tool", "forget"]).await["removed"], 1);
    assert_eq!(score(&stack.key, "photo", "pay").await, cold);

    stack
        .call_as(&stack.key, "pay", json!({"intent": "a photo"}))
        .await;
    stack.wait_until_indexed().await;
    stack
        .execute_sql("UPDATE intents SET at = at - interval '91 d'")
        .await;
    stack.run_job("decay").await;
    assert_eq!(score(&stack.key, "photo", "pay").await, cold);
}

#[tokio::test]
async fn one_callers_intent_on_every_other_tool_does_not_outrank_the_right_tool() {
    let (stack, _ollama) = start_with_ollama().await;
    stack.add_described_tools(&[("right", "Sends mail.")]).await;
    for tool_id in (0..70).map(|number| format!("t{number}")) {
        stack
            .add_described_tools(&[(&tool_id, "Plays music by mail.")])
            .await;
        stack
            .call_as(&stack.key, &tool_id, json!({"intent": "email"}))
            .await;
    }
    stack.wait_until_indexed().await;
    assert!(
        tool_ids(&stack.search(&stack.key, "email", json!({"limit": 3})).await).contains(&"right")
    );
}
