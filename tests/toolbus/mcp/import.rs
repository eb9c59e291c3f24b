//! The settings files of MCP clients, as people have them.

use serde_json::{Value, json};

use super::pins::field_of_each;
use super::stdio::structured_content;
use crate::support::{Stack, tool_listing};

const SECRETS: [&str; 5] = [
    "first-secret-value",
    "second-secret-value",
    "third-secret-value",
    "fourth-secret-value",
    "fifth-secret-value",
];

#[tokio::test]
async fn each_clients_file_is_read_and_its_secrets_become_credentials() {
    let stack = Stack::builder()
        .set("TOOLBUS_INPUT_API_TOKEN", SECRETS[2])
        .start()
        .await;
    let text = r#"{
      // This file is in the form that VS Code writes.
      "inputs": [{"id": "api-token", "password": true}],
      "servers": {
        "GitHub Tools": {"command": "npx", "args": ["-y", "@scope/server-github"], "env": {"GITHUB_TOKEN": "first-secret-value", "LOG": 1,},},
        "time": {"command": "uvx", "args": ["mcp-server-time@1.0", "--api-key", "second-secret-value"]}, /* pinned */
        "docs": {"type": "http", "url": "https://docs.example/mcp", "headers": {"Authorization": "Bearer ${input:api-token}"}},
        "bridged": {"command": "npx", "args": ["mcp-remote", "https://far.example/mcp?apiKey=fourth-secret-value&v=2"]},
        "off": {"command": "x", "disabled": true},
        "old": {"type": "sse", "url": "https://old.example/sse"},
        "boxed": {"command": "docker", "args": ["run", "x"]},
        "unset": {"command": "x", "env": {"A": "${env:NOT_SET_ANYWHERE}"}},
      },
    }"#;
    let utf16: Vec<_> = "\u{feff}"
        .encode_utf16()
        .chain(
            text.replace('\n', "\r\n")
                .replace("servers", "mcpServers")
                .encode_utf16(),
        )
        .flat_map(u16::to_le_bytes)
        .collect();
    for bytes in [text.as_bytes(), &utf16] {
        std::fs::write(stack.dir.path().join("mcp.json"), bytes).unwrap();
        let output = stack
            .command(&["mcp", "import", "mcp.json", "--dry-run", "--json"])
            .await;
        assert!(
            !output.status.success()
                && !SECRETS
                    .iter()
                    .any(|secret| format!("{output:?}").contains(secret))
        );
        let read: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(
            field_of_each(&read["errors"], "name"),
            json!(["old", "boxed", "unset"])
        );
        assert_eq!(
            field_of_each(&read["items"], "packages"),
            json!([
                ["npm:@scope/server-github"],
                ["pip:mcp-server-time==1.0"],
                null,
                null
            ])
        );
        assert!([2, 3].iter().all(|remote| {
            read["items"][remote]["credential"]
                .as_str()
                .unwrap()
                .starts_with("mcp_")
        }));
        assert_eq!(
            field_of_each(&read["items"][0]["permissions"]["credentials"], "env"),
            json!(["GITHUB_TOKEN", "LOG"])
        );
        assert_eq!(read["items"][3]["url"], "https://far.example/mcp?v=2");
        assert_eq!(
            read["items"][0]["permissions"]["network"][0]["host"],
            "api.github.com"
        );
    }
    assert!(stack.http.credentials().await.unwrap().is_empty());

    stack.set_listed_tools(&[tool_listing("t", json!({}))]);
    let dir = stack.effects.path();
    std::fs::write(
        dir.join("server.py"),
        include_str!("../../partners/scripted.py"),
    )
    .unwrap();
    let arguments = json!([
        "--with",
        "six",
        "--from",
        "six",
        "python3",
        dir.join("server.py"),
        dir,
        "$(exit 1)",
        format!("--token={}", SECRETS[1])
    ]);
    let settings = json!({
        "mcpServers": {
            "mine": {
                "command": "uvx",
                "args": arguments,
                "env": {"DIR": dir, "API_KEY": SECRETS[4]},
            },
        },
    });
    std::fs::write(stack.dir.path().join("mcp.json"), settings.to_string()).unwrap();
    stack.command_json(&["mcp", "import", "mcp.json"]).await;
    let before = json!(stack.http.credentials().await.unwrap());
    std::fs::write(
        stack.dir.path().join("bad.json"),
        settings.to_string().replace("python3", "absent"),
    )
    .unwrap();
    assert!(
        !stack
            .command(&["mcp", "import", "bad.json", "--replace"])
            .await
            .status
            .success()
    );
    assert!(
        !stack
            .command(&["mcp", "import", "mcp.json"])
            .await
            .status
            .success()
    );
    assert_eq!(json!(stack.http.credentials().await.unwrap()), before);
    let answer = structured_content(
        &stack
            .call("mine__t", json!({"steps": [["env", "API_KEY"]]}))
            .await,
    );
    assert!(answer["length"] == SECRETS[4].len() && answer["env"] != SECRETS[4]);
    assert_eq!(stack.http.credentials().await.unwrap().len(), 3);
    let stored: Vec<String> = sqlx::query_scalar("SELECT definition FROM tools")
        .fetch_all(&mut stack.database().await)
        .await
        .unwrap();
    assert!(
        !SECRETS
            .iter()
            .any(|secret| stored.concat().contains(secret))
    );
}

#[tokio::test]
async fn every_value_is_sealed_only_secrets_are_masked_and_switched_off_tools_stay_out() {
    let stack = Stack::start().await;
    stack.set_listed_tools(&["t", "drop", "other"].map(|name| tool_listing(name, json!({}))));
    let dir = stack.effects.path();
    std::fs::write(
        dir.join("server.py"),
        include_str!("../../partners/scripted.py"),
    )
    .unwrap();
    let dotenv =
        "\u{feff}MODE=read-only-mode # or write\r\nexport PEM=\"line one\r\nline two\"\r\n";
    std::fs::write(stack.dir.path().join(".env"), dotenv).unwrap();
    let entry = json!({
        "command": "uvx",
        "args": ["--from", "six", "python3", dir.join("server.py"), dir],
        "envFile": ".env",
        "env": {
            "DIR": dir,
            "MAX_TOKENS": 4096,
            "API": "VERSION",
            "DB_PW": "open-sesame",
            "ROOT_PW": "admin",
            "EMPTY": "",
        },
        "disabledTools": ["drop", "long_gone"],
        "includeTools": ["t", "drop"],
    });
    let settings = json!({"mcpServers": {"mine": entry}})
        .to_string()
        .replace(r#""VERSION""#, "1.10");
    std::fs::write(stack.dir.path().join("mcp.json"), settings).unwrap();
    let imported = stack.command_json(&["mcp", "import", "mcp.json"]).await;
    assert_eq!(
        field_of_each(&imported["items"][0]["tools"], "tool"),
        json!(["t"])
    );

    for (variable, expected) in [
        ("MODE", "read-only-mode"),
        ("PEM", "line one\nline two"),
        ("MAX_TOKENS", "4096"),
        ("API", "1.10"),
        ("EMPTY", ""),
        ("DIR", dir.to_str().unwrap()),
        ("ROOT_PW", "admin"),
        ("DB_PW", "[secret]"),
    ] {
        let response = stack
            .call("mine__t", json!({"steps": [["env", variable]]}))
            .await;
        assert_eq!(structured_content(&response)["env"], expected, "{variable}");
        assert_eq!(
            response.execution_metadata.masked,
            expected == "[secret]",
            "{variable}"
        );
    }
    let stored: Vec<String> = sqlx::query_scalar("SELECT definition FROM tools")
        .fetch_all(&mut stack.database().await)
        .await
        .unwrap();
    for value in [
        "read-only-mode",
        "line one",
        "open-sesame",
        r#""admin""#,
        r#""4096""#,
    ] {
        assert!(!stored.concat().contains(value), "{value}");
    }
}

#[tokio::test]
async fn whatever_narrows_a_server_is_honoured_or_the_server_is_refused() {
    let stack = Stack::start().await;
    let bridge = |more: &[&str]| {
        json!({
            "command": "npx",
            "args": ([&["mcp-remote", "https://a.example/mcp"], more].concat()),
        })
    };
    let settings = json!({
        "mcp": {"excluded": ["excluded"]},
        "permissions": {"deny": ["mcp__denied__wipe", "Bash(rm:*)"]},
        "servers": {"denied": {"command": "x", "autoApprove": ["read"]}},
        "mcpServers": {
            "bridged": bridge(&["--ignore-tool", "wipe"]),
            "snake": {"command": "x", "disabled_tools": ["wipe"], "tools": ["*"], "env": null},
            "excluded": {"command": "x"},
            "quoted": {"command": "x", "disabled": "true"},
            "pattern": bridge(&["--ignore-tool", "wipe*"]),
            "none": {"command": "x", "enabledTools": []},
            "unknown": {"command": "x", "readOnly": true},
            "misspelt": {"command": "x", "environment": {"READ_ONLY": "1"}},
            "bare": {"command": "x", "env": {"KEY": "$API_KEY"}},
        },
    });
    let import = async |text: String| {
        std::fs::write(stack.dir.path().join("mcp.json"), text).unwrap();
        stack
            .command(&["mcp", "import", "mcp.json", "--dry-run", "--json"])
            .await
    };
    let read: Value = serde_json::from_slice(&import(settings.to_string()).await.stdout).unwrap();
    assert_eq!(
        field_of_each(&read["items"], "name"),
        json!(["bridged", "snake", "denied"])
    );
    assert_eq!(
        field_of_each(&read["items"], "tools"),
        json!(vec![json!({"wipe": {"enabled": false}}); 3])
    );
    assert_eq!(
        field_of_each(&read["errors"], "name"),
        json!(["pattern", "none", "unknown", "misspelt", "bare"])
    );

    let twice = import(
        r#"{"mcpServers": {"a": {"command": "x", "args": ["--read-only"], "args": []}}}"#
            .to_owned(),
    )
    .await;
    assert!(
        String::from_utf8_lossy(&twice.stderr).contains(r#"line 1: "args" is given twice"#),
        "{twice:?}"
    );
}
