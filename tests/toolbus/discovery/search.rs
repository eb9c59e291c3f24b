//! Search, with the real model, with a mock of Ollama, and with none.

use serde_json::json;
use toolbus_client::Code;

use super::{echo_manifest, embeddings, start_with_ollama, tool_ids};
use crate::support::{
    McpClient, OPERATOR_KEY, Stack, assert_success, eventually, http_response, result,
};

#[tokio::test]
async fn the_default_model_finds_by_meaning_and_is_read_from_a_folder_too() {
    let name = "sentence-transformers/all-MiniLM-L6-v2";
    let folder = toolbus_packages::Cache::per_user()
        .path()
        .join("models")
        .join(name);
    let mut stack = Stack::builder()
        .set("TOOLBUS_EMBEDDING_MODEL", name)
        .start()
        .await;
    let tools = json!({
        "forecast": "Tells the weather in a city.",
        "Pay & Go": "Transfers money between bank accounts.",
        "zq": "Does task 41.",
    });
    let lines = |pairs: &[(&str, &str)]| {
        pairs
            .iter()
            .map(|(query, tool)| format!("{}\r\n", json!({"query": query, "tool": tool})))
            .collect::<String>()
    };
    let queries = lines(&[
        ("will I need an umbrella?", "forecast"),
        ("wire 20 euros to my landlord", "Pay & Go"),
        ("bake a sourdough loaf", "zq"),
    ]);
    for (file, text) in [
        ("t", format!("\u{feff}{tools}")),
        ("q", queries),
        (
            "u",
            lines(&[("baking rye bread", "zq"), ("how to bake a loaf", "zq")]),
        ),
    ] {
        std::fs::write(stack.dir.path().join(file), text).unwrap();
    }
    let report = stack
        .command_json(&[
            "bench",
            "search",
            "--tools",
            "t",
            "--queries",
            "q",
            "--usage",
            "u",
        ])
        .await;
    assert_eq!(report["model"], json!(name), "{report}");
    assert_eq!(report["learned"]["at_1"], json!(1.0), "{report}");
    assert!(report["cold"]["at_1"].as_f64().unwrap() > 0.6, "{report}");

    stack
        .add_described_tools(&[("forecast", "Tells the weather in a city.")])
        .await;
    stack.coordinator.signal(rustix::process::Signal::TERM);
    stack.coordinator.wait_for_exit().await;
    stack.coordinator = stack
        .add_node(
            "coordinator",
            &[
                ("TOOLBUS_EMBEDDING_MODEL", folder.to_str().unwrap()),
                ("HF_ENDPOINT", "http://127.0.0.1:1"),
            ],
        )
        .await;
    stack.http = stack.http_as(&stack.key);
    stack.wait_until_indexed().await;
    let found = stack
        .command_json(&["tool", "search", "is", "it", "raining"])
        .await;
    assert_eq!(tool_ids(&found)[0], "forecast");
    assert_eq!(found["mode"], json!("semantic"));
}

#[tokio::test]
async fn without_a_model_search_matches_words_says_so_and_finds_only_allowed_tools() {
    let stack = Stack::builder()
        .set("TOOLBUS_EMBEDDING_MODEL", "/no/such/folder")
        .start()
        .await;
    stack
        .add_described_tools(&[
            ("mail", "Posts a letter."),
            ("mail_merge", "Mail merge: mails many mails."),
            ("off", "Sends mail."),
            ("old", "Old mail."),
        ])
        .await;
    stack
        .register(echo_manifest(
            "inbox",
            "Reads mail.\0",
            json!({
                "tool_name": "My Post-Box",
                "category": "comms",
                "tags": ["a", "b"],
                "side_effects": "read",
            }),
        ))
        .await;
    stack
        .register(echo_manifest(
            "old",
            &format!("New mail. {}", "Ⱥ".repeat(700)),
            json!({"version": "2.0.0", "tags": ["new"]}),
        ))
        .await;
    stack
        .http_request(
            OPERATOR_KEY,
            "POST",
            "/v1/tools",
            echo_manifest("mail", "A shared one that is hidden.", json!({})),
        )
        .await;
    stack
        .admin_request("POST", "/v1/tools/off/disable", json!({}))
        .await;

    let found = stack
        .search(&stack.key, "mail", json!({"limit": 100}))
        .await;
    assert!(
        found["mode"] == "text" && found["notice"].as_str().unwrap().contains("words alone"),
        "{found}"
    );
    assert_eq!(tool_ids(&found).len(), 9, "{found}");
    assert_eq!(
        found["items"][0]["description"],
        json!("Posts a letter."),
        "{found}"
    );
    assert!(
        !tool_ids(&found).contains(&"off")
            && tool_ids(&found)[1..4]
                .iter()
                .all(|id| ["inbox", "mail_merge", "old"].contains(id))
    );
    assert_eq!(
        tool_ids(&stack.search(&stack.key, "my postbox", json!({})).await)[0],
        "inbox"
    );
    for filter in [
        json!({"category": "comms"}),
        json!({"tags": ["b", "a"]}),
        json!({"tag": "a", "side_effects": "read"}),
    ] {
        assert_eq!(
            tool_ids(&stack.search(&stack.key, "anything", filter).await),
            ["inbox"]
        );
    }
    for odd in [
        "the",
        "a' & !b:* \\ \0 | (",
        &"x".repeat(100_000),
        "http://a.example/b?c='d'&e",
    ] {
        assert_eq!(
            tool_ids(&stack.search(&stack.key, odd, json!({})).await).len(),
            5
        );
    }
    for (query, more) in [
        (" ", json!({})),
        ("a", json!({"limit": 0})),
        ("a", json!({"side_effects": "x"})),
        ("a", json!({"lmit": 1})),
    ] {
        assert_eq!(
            stack.search(&stack.key, query, more).await["error"]["code"],
            json!(Code::MALFORMED)
        );
    }

    let narrow = stack
        .new_key(json!({"tools": ["mail_*", "old@^1", "inbox@^9", "search_tools"]}))
        .await;
    let found = result(
        &stack
            .call_as(
                &narrow,
                "search_tools",
                json!({"parameters": {"query": "old", "limit": "9"}}),
            )
            .await,
    );
    assert_eq!(tool_ids(&found), vec!["old", "mail_merge", "search_tools"]);
    assert_eq!(found["items"][0]["version"], json!("1.0.0"));
    assert_eq!(
        tool_ids(&stack.search(&narrow, "old", json!({"tag": "new"})).await),
        [""; 0]
    );
    stack
        .admin_request("PUT", "/v1/projects/p", json!({}))
        .await;
    stack
        .admin_request("POST", "/v1/projects/p/tools", json!({"tool_id": "ma*"}))
        .await;
    let in_project = stack
        .new_key(json!({"tools": ["mail_*", "old"], "project_id": "p"}))
        .await;
    assert_eq!(
        tool_ids(&stack.search(&in_project, "mail", json!({})).await),
        ["mail_merge"]
    );

    stack
        .admin_request("DELETE", "/v1/tools/mail", json!({}))
        .await;
    assert_eq!(
        stack.search(&stack.key, "mail", json!({})).await["items"][0]["description"],
        "A shared one that is hidden."
    );
    assert_success(&stack.call("inbox", json!({})).await);
    assert!(stack.coordinator.log().contains("cannot load a BERT model"));
}

#[tokio::test]
async fn mcp_can_offer_search_and_call_in_place_of_the_catalogue() {
    let (stack, _ollama) = start_with_ollama().await;
    stack
        .add_described_tools(&[("send", "Sends mail."), ("hidden", "More mail.")])
        .await;
    stack.wait_until_indexed().await;
    let http = stack.http_as(&stack.new_key(json!({"tools": ["send"]})).await);
    for session in [None, Some("s")] {
        let client = McpClient {
            query: vec![("tools", "search".into())],
            session,
            ..McpClient::new(&http)
        };
        let listed = client.request("tools/list", json!({})).await;
        assert_eq!(
            Vec::from_iter(
                listed["tools"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|tool| &tool["name"])
            ),
            ["call_tool", "search_tools"]
        );
        assert_eq!(
            tool_ids(
                &client
                    .call("search_tools", json!({"query": "mail", "limit": "3"}))
                    .await["structuredContent"]
            ),
            ["send"]
        );
        let called = client
            .call(
                "call_tool",
                json!({"tool_id": "send", "parameters": r#"{"a": 1}"#, "intent": "photo"}),
            )
            .await;
        assert_eq!(called["structuredContent"], json!({"a": 1}), "{called}");
        for (tool, arguments, expected) in [
            (
                "call_tool",
                json!({"tool_id": "hidden"}),
                Code::NOT_ALLOWED.to_string(),
            ),
            (
                "call_tool",
                json!({"tool_id": "send", "a": 1}),
                "put \\\"a\\\" in".to_owned(),
            ),
            (
                "search_tools",
                json!({}),
                Code::SCHEMA_VIOLATION.to_string(),
            ),
        ] {
            let refused = client.call(tool, arguments).await;
            assert!(
                refused["isError"] == true && refused.to_string().contains(&expected),
                "{refused}"
            );
        }
    }
    stack.wait_until_indexed().await;
    assert_eq!(stack.http.search_status().await.unwrap().intents, 1);
}

#[tokio::test]
async fn tools_far_from_the_query_are_found_behind_thousands_of_near_ones() {
    let (stack, _ollama) = start_with_ollama().await;
    let far = ["c0", "c1", "c2", "c3", "c4"];
    let other = stack
        .new_key(json!({"tenant_id": "b", "role": "admin"}))
        .await;
    for tool_id in far {
        stack
            .http_request(
                &other,
                "POST",
                "/v1/tools",
                echo_manifest(tool_id, "A clock.", json!({"tags": ["far"]})),
            )
            .await;
        stack
            .register(echo_manifest(tool_id, "A clock.", json!({"tags": ["far"]})))
            .await;
    }
    stack.add_described_tools(&[("near", "Sends mail.")]).await;
    stack
        .execute_sql(
            "INSERT INTO tools (id, owner, tool_id, version, definition, files_hash)
        SELECT gen_random_uuid(), owner, 'near' || n, version, replace(definition, '\"near\"', \
            '\"near' || n || '\"'), files_hash
        FROM tools, generate_series(1, 2000) n WHERE tool_id = 'near'",
        )
        .await;
    stack.wait_until_indexed().await;
    let nearest = stack.search(&stack.key, "email", json!({})).await;
    assert!(!tool_ids(&nearest).is_empty());
    assert!(tool_ids(&nearest).iter().all(|id| id.starts_with("near")));
    let narrow = stack.new_key(json!({"tools": ["c*"]})).await;
    for (key, filter) in [
        (&other, json!({"tags": "far"})),
        (&stack.key, json!({"tags": "far"})),
        (&narrow, json!({})),
    ] {
        let found = stack.search(key, "email", filter).await;
        assert_eq!(tool_ids(&found), far.to_vec());
        assert_eq!(found["mode"], json!("semantic"));
    }
    assert_eq!(
        tool_ids(&stack.search(&other, "email", json!({"limit": 100})).await).len(),
        10
    );
    let uses = "SELECT idx_scan FROM pg_stat_user_indexes WHERE indexrelname = 'search_vectors_8'";
    let is_used = async || {
        stack.search(&stack.key, "email", json!({})).await;
        sqlx::query_scalar::<_, i64>(uses)
            .fetch_one(&mut stack.database().await)
            .await
            .unwrap()
            > 0
    };
    eventually("the index is used", is_used).await;
}

#[tokio::test]
async fn unusable_vectors_are_refused_and_a_changed_model_is_indexed_again() {
    let (stack, ollama) = start_with_ollama().await;
    ollama.answer_with(|seen| {
        if seen.json().to_string().contains("poison") {
            http_response(500, &[], "")
        } else {
            embeddings(seen, 8)
        }
    });
    stack
        .add_described_tools(&[
            ("zero", "Says nothing."),
            ("nan", "Is broken."),
            ("refused", "Is poison."),
            ("send", "Sends mail."),
            ("pay", "Moves money."),
        ])
        .await;
    stack.wait_until_indexed().await;
    assert_eq!(ollama.take_requests()[0].json()["model"], "topics");
    let found = stack.search(&stack.key, "email", json!({"limit": 9})).await;
    assert!(
        found["items"]
            .as_array()
            .unwrap()
            .iter()
            .all(|item| item["score"].is_f64()),
        "{found}"
    );
    assert_eq!(tool_ids(&found).len(), 9);
    assert_eq!(tool_ids(&found)[0], "send");
    assert_eq!(found["mode"], json!("semantic"));
    let found = stack.search(&stack.key, "says nothing", json!({})).await;
    assert_eq!(tool_ids(&found)[0], "zero");
    assert_eq!(found["mode"], json!("text"));

    ollama.answer_with(|seen| embeddings(seen, 4));
    ollama.hold_responses(true);
    stack.add_described_tools(&[("late", "Plays music.")]).await;
    assert_success(&stack.call("late", json!({})).await);
    let found = stack.search(&stack.key, "plays", json!({})).await;
    assert_eq!(tool_ids(&found)[0], "late");
    assert_eq!(found["mode"], json!("text"));
    ollama.hold_responses(false);
    let is_back = async || {
        let found = stack.search(&stack.key, "email", json!({})).await;
        assert_eq!(tool_ids(&found).len(), 5);
        found["mode"] == "semantic" && tool_ids(&found)[0] == "send"
    };
    eventually("the new model is in use", is_back).await;
    stack.wait_until_indexed().await;
    let sizes = "SELECT array_agg(DISTINCT dimensions) FROM search_vectors";
    assert_eq!(
        sqlx::query_scalar::<_, Vec<i32>>(sizes)
            .fetch_one(&mut stack.database().await)
            .await
            .unwrap(),
        [4]
    );
}
