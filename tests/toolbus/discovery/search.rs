//! Search, with the real model, with a mock of Ollama, and with none.

use serde_json::json;
use toolbus_client::{Code, Status};

use super::{echoing, embeddings, ids, with_ollama};
use crate::support::{
    McpClient, OPERATOR_KEY, Stack, code_or_status, eventually, http_response, result,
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
    let tools = json!({"forecast": "Tells the weather in a city.", "Pay & Go": "Transfers money between bank accounts.", "zq": "Does task 41."});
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
    assert_eq!(
        (&report["model"], &report["learned"]["at_1"]),
        (&json!(name), &json!(1.0)),
        "{report}"
    );
    assert!(report["cold"]["at_1"].as_f64().unwrap() > 0.6, "{report}");

    stack
        .describe(&[("forecast", "Tells the weather in a city.")])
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
    stack.until_indexed().await;
    let found = stack
        .command_json(&["tool", "search", "is", "it", "raining"])
        .await;
    assert_eq!(
        (ids(&found)[0], &found["mode"]),
        ("forecast", &json!("semantic"))
    );
}

#[tokio::test]
async fn without_its_model_it_goes_by_words_says_so_and_gives_only_what_the_caller_may_call() {
    let stack = Stack::builder()
        .set("TOOLBUS_EMBEDDING_MODEL", "/no/such/folder")
        .start()
        .await;
    stack
        .describe(&[
            ("mail", "Posts a letter."),
            ("mail_merge", "Mail merge: mails many mails."),
            ("off", "Sends mail."),
            ("old", "Old mail."),
        ])
        .await;
    stack
        .register(echoing(
            "inbox",
            "Reads mail.\0",
            json!({"tool_name": "My Post-Box", "category": "comms", "tags": ["a", "b"], "side_effects": "read"}),
        ))
        .await;
    stack
        .register(echoing(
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
            echoing("mail", "A shared one that is hidden.", json!({})),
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
    assert_eq!(
        (ids(&found).len(), &found["items"][0]["description"]),
        (8, &json!("Posts a letter.")),
        "{found}"
    );
    assert!(
        !ids(&found).contains(&"off")
            && ids(&found)[1..4]
                .iter()
                .all(|id| ["inbox", "mail_merge", "old"].contains(id))
    );
    assert_eq!(
        ids(&stack.search(&stack.key, "my postbox", json!({})).await)[0],
        "inbox"
    );
    for filter in [
        json!({"category": "comms"}),
        json!({"tags": ["b", "a"]}),
        json!({"tag": "a", "side_effects": "read"}),
    ] {
        assert_eq!(
            ids(&stack.search(&stack.key, "anything", filter).await),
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
            ids(&stack.search(&stack.key, odd, json!({})).await).len(),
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
    assert_eq!(
        (ids(&found), &found["items"][0]["version"]),
        (vec!["old", "mail_merge", "search_tools"], &json!("1.0.0"))
    );
    assert_eq!(
        ids(&stack.search(&narrow, "old", json!({"tag": "new"})).await),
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
        ids(&stack.search(&in_project, "mail", json!({})).await),
        ["mail_merge"]
    );

    stack
        .admin_request("DELETE", "/v1/tools/mail", json!({}))
        .await;
    assert_eq!(
        stack.search(&stack.key, "mail", json!({})).await["items"][0]["description"],
        "A shared one that is hidden."
    );
    assert_eq!(
        code_or_status(&stack.call("inbox", json!({})).await),
        Ok(Status::Success)
    );
    assert!(stack.coordinator.log().contains("cannot load a BERT model"));
}

#[tokio::test]
async fn two_tools_stand_for_the_catalogue_over_mcp() {
    let (stack, _ollama) = with_ollama().await;
    stack
        .describe(&[("send", "Sends mail."), ("hidden", "More mail.")])
        .await;
    stack.until_indexed().await;
    let http = stack.http_as(&stack.new_key(json!({"tools": ["send"]})).await);
    for session in [None, Some("s")] {
        let speaker = McpClient {
            query: vec![("tools", "search".into())],
            session,
            ..McpClient::new(&http)
        };
        let listed = speaker.request("tools/list", json!({})).await;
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
            ids(&speaker
                .call("search_tools", json!({"query": "mail", "limit": "3"}))
                .await["structuredContent"]),
            ["send"]
        );
        let called = speaker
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
            let refused = speaker.call(tool, arguments).await;
            assert!(
                refused["isError"] == true && refused.to_string().contains(&expected),
                "{refused}"
            );
        }
    }
    stack.until_indexed().await;
    assert_eq!(stack.http.search_status().await.unwrap().intents, 1);
}

#[tokio::test]
async fn tools_far_from_the_query_are_found_behind_thousands_of_near_ones() {
    let (stack, _ollama) = with_ollama().await;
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
                echoing(tool_id, "A clock.", json!({"tags": ["far"]})),
            )
            .await;
        stack
            .register(echoing(tool_id, "A clock.", json!({"tags": ["far"]})))
            .await;
    }
    stack.describe(&[("near", "Sends mail.")]).await;
    stack.execute_sql("INSERT INTO tools (id, owner, tool_id, version, definition, files, files_hash)
        SELECT gen_random_uuid(), owner, 'near' || n, version, replace(definition, '\"near\"', '\"near' || n || '\"'), files, files_hash
        FROM tools, generate_series(1, 2000) n WHERE tool_id = 'near'").await;
    stack.until_indexed().await;
    let nearest = stack.search(&stack.key, "email", json!({})).await;
    assert!(!ids(&nearest).is_empty());
    assert!(ids(&nearest).iter().all(|id| id.starts_with("near")));
    let narrow = stack.new_key(json!({"tools": ["c*"]})).await;
    for (key, filter) in [
        (&other, json!({"tags": "far"})),
        (&stack.key, json!({"tags": "far"})),
        (&narrow, json!({})),
    ] {
        let found = stack.search(key, "email", filter).await;
        assert_eq!(
            (ids(&found), &found["mode"]),
            (far.to_vec(), &json!("semantic"))
        );
    }
    assert_eq!(
        ids(&stack.search(&other, "email", json!({"limit": 100})).await).len(),
        9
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
    let (stack, ollama) = with_ollama().await;
    ollama.answer_with(|seen| {
        if seen.json().to_string().contains("poison") {
            http_response(500, &[], "")
        } else {
            embeddings(seen, 8)
        }
    });
    stack
        .describe(&[
            ("zero", "Says nothing."),
            ("nan", "Is broken."),
            ("refused", "Is poison."),
            ("send", "Sends mail."),
            ("pay", "Moves money."),
        ])
        .await;
    stack.until_indexed().await;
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
    assert_eq!(
        (ids(&found).len(), ids(&found)[0], &found["mode"]),
        (9, "send", &json!("semantic"))
    );
    let found = stack.search(&stack.key, "says nothing", json!({})).await;
    assert_eq!((ids(&found)[0], &found["mode"]), ("zero", &json!("text")));

    ollama.answer_with(|seen| embeddings(seen, 4));
    ollama.hold_responses(true);
    stack.describe(&[("late", "Plays music.")]).await;
    assert_eq!(
        code_or_status(&stack.call("late", json!({})).await),
        Ok(Status::Success)
    );
    let found = stack.search(&stack.key, "plays", json!({})).await;
    assert_eq!((ids(&found)[0], &found["mode"]), ("late", &json!("text")));
    ollama.hold_responses(false);
    let is_back = async || {
        let found = stack.search(&stack.key, "email", json!({})).await;
        assert_eq!(ids(&found).len(), 5);
        found["mode"] == "semantic" && ids(&found)[0] == "send"
    };
    eventually("the new model is in use", is_back).await;
    stack.until_indexed().await;
    let sizes = "SELECT array_agg(DISTINCT dimensions) FROM search_vectors";
    assert_eq!(
        sqlx::query_scalar::<_, Vec<i32>>(sizes)
            .fetch_one(&mut stack.database().await)
            .await
            .unwrap(),
        [4]
    );
}

#[tokio::test]
async fn intents_teach_only_their_tenant_within_bounds_until_it_is_switched_off_or_reset() {
    let (stack, ollama) = with_ollama().await;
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
                echoing(tool_id, description, json!({})),
            )
            .await;
    }
    stack.add_shell_tool("fails", "exit 1", json!({})).await;
    stack.until_indexed().await;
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
    stack.until_indexed().await;
    assert_eq!(stack.http.search_status().await.unwrap().intents, 51);
    assert!(score(&stack.key, "photo", "pay").await > cold + 0.2);
    assert_eq!(
        (
            score(&other, "photo", "pay").await,
            score(&stack.key, "photo", "fails").await
        ),
        (cold, cold_failure)
    );
    assert_eq!(
        ids(&stack.search(&stack.key, "email", json!({})).await)[0],
        "send"
    );
    assert!(
        !ollama
            .take_requests()
            .iter()
            .any(|seen| seen.json().to_string().contains("ada@"))
    );
    let readable = "SELECT array_agg(table_name::text) FROM information_schema.columns WHERE udt_name = 'vector'";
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
    stack.until_indexed().await;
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
    stack.until_indexed().await;
    stack
        .execute_sql("UPDATE intents SET at = at - interval '91 d'")
        .await;
    stack.run_job("decay").await;
    assert_eq!(score(&stack.key, "photo", "pay").await, cold);
}

#[tokio::test]
async fn one_caller_who_teaches_every_other_tool_the_same_intent_does_not_bury_the_right_one() {
    let (stack, _ollama) = with_ollama().await;
    stack.describe(&[("right", "Sends mail.")]).await;
    for tool_id in (0..70).map(|number| format!("t{number}")) {
        stack.describe(&[(&tool_id, "Plays music by mail.")]).await;
        stack
            .call_as(&stack.key, &tool_id, json!({"intent": "email"}))
            .await;
    }
    stack.until_indexed().await;
    assert!(ids(&stack.search(&stack.key, "email", json!({"limit": 3})).await).contains(&"right"));
}
