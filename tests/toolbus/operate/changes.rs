//! `apply`, `export`, rollouts, and features that are switched while running.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use toolbus_client::Code;

use crate::support::{Stack, code};

impl Stack {
    fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.dir.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    async fn applied(&self, arguments: &[&str]) -> Value {
        self.command_json(&[&["apply"], arguments].concat()).await["changes"].take()
    }

    async fn version_for(&self, tool_id: &str, more: Value) -> String {
        self.call_as(&self.key, tool_id, more)
            .await
            .tool_version
            .unwrap()
    }
}

#[tokio::test]
async fn a_tenant_follows_a_folder_and_an_export_reproduces_it() {
    let stack = Stack::start().await;
    let tool = |version: &str, word: &str| {
        format!(
            "tool_id: t\nversion: {version}\ndescription: '{word}: no'\n\
             run: {{kind: process, command: [sh, main.sh], files: {{.hidden: x}}}}\n"
        )
    };
    stack.write("git/tools/t/tool.yaml", tool("1.0.0", "One"));
    stack.write("git/tools/t/main.sh", "cat");
    stack.write("git/tools/t/data/raw", [0, 255]);
    stack.write(
        "git/projects/p.YML",
        "\u{feff}tools: [t, 'echo@^1']\r\nagents: [ann]\r\ndaily_quota: 50\r\n\
         features: {learning: false}\r\n",
    );
    stack.write("git/projects/odd.yaml", "project_id: ../é");
    stack.write(
        "git/policies/small.rego",
        "package toolbus\r\ndeny contains \"big\" if input.parameters.n > 9\r\n",
    );
    stack.add_described_tools(&[("stray", "Not in git.")]).await;
    let all = json!([
        "set policy small",
        "register tool t@1.0.0",
        "set project ../é",
        "set project p"
    ]);
    assert_eq!(stack.applied(&["git", "--dry-run"]).await, all);
    assert_eq!(
        code(&stack.call("t", json!({})).await),
        Code::TOOL_NOT_FOUND
    );
    assert_eq!(stack.applied(&["git"]).await, all);
    assert_eq!(stack.applied(&["git"]).await, json!([]));
    assert_eq!(
        code(&stack.call("t", json!({"n": 10})).await),
        Code::NOT_ALLOWED
    );
    assert_eq!(
        stack.applied(&["git", "--prune"]).await,
        json!(["make tool stray disabled"])
    );

    stack.command_json(&["export", "copy"]).await;
    assert!(
        stack
            .command_stdout(&["export", "copy"])
            .await
            .contains("--replace")
    );
    assert_eq!(stack.applied(&["copy", "--prune"]).await, json!([]));
    let other = stack
        .new_key(json!({"tenant_id": "other", "role": "admin"}))
        .await;
    assert_eq!(
        stack
            .applied(&["copy", "--key", &other])
            .await
            .as_array()
            .unwrap()
            .len(),
        4
    );
    assert_eq!(
        stack.applied(&["git", "--key", &other, "--prune"]).await,
        json!([])
    );

    stack.write("git/projects/p.YML", "tools: [echo]");
    for (path, content, expected_text) in [
        (
            "git/tools/t/tool.yaml",
            tool("1.0.0", "Two"),
            "raise `version`",
        ),
        (
            "git/policies/z.rego",
            "package toolbus\ndeny contains".to_owned(),
            "policies/z.rego",
        ),
        ("git/projects/z.yaml", "tool: [a]".to_owned(), "z.yaml"),
    ] {
        stack.write(path, content);
        assert!(
            stack
                .command_stdout(&["apply", "git"])
                .await
                .contains(expected_text),
            "{expected_text}"
        );
        std::fs::remove_file(stack.dir.path().join(path)).unwrap();
        stack.write("git/tools/t/tool.yaml", tool("1.1.0", "Two"));
    }
    assert_eq!(
        stack.applied(&["git"]).await,
        json!(["register tool t@1.1.0", "set project p"])
    );
    assert_eq!(stack.applied(&["git"]).await, json!([]));
    assert_eq!(
        stack.applied(&["copy"]).await,
        json!(["make tool t@1.1.0 deprecated", "set project p"])
    );
    assert!(
        stack
            .command_stdout(&["apply", "git"])
            .await
            .contains("make tool t@1.1.0 active again")
    );
    assert_eq!(stack.version_for("t", json!({})).await, "1.0.0");
    stack.applied(&["git", "--reactivate"]).await;
    assert_eq!(stack.version_for("t", json!({})).await, "1.1.0");
}

#[tokio::test]
async fn a_version_goes_to_some_callers_first_and_is_rolled_back_in_one_command() {
    let stack = Stack::start().await;
    stack.add_described_tools(&[("t", "Works.")]).await;
    assert!(
        stack
            .command_stdout(&["rollout", "back", "t"])
            .await
            .contains("no active version before")
    );
    let broken = json!({
        "tool_id": "t",
        "version": "2.0.0",
        "description": "Fails.",
        "result_schema": {"type": "string"},
        "run": {"kind": "builtin", "name": "echo"},
    });
    stack.write("t.json", broken.to_string());
    stack
        .command_json(&["rollout", "start", "t.json", "--project", "canary"])
        .await;
    for (more, expected) in [
        (json!({}), "1.0.0"),
        (json!({"project_id": "canary"}), "2.0.0"),
        (json!({"tool_version": "^2"}), "2.0.0"),
    ] {
        assert_eq!(stack.version_for("t", more).await, expected);
    }
    assert_eq!(
        stack
            .admin_request("POST", "/v1/tools/search", json!({"query": "t"}))
            .await["items"][0]["version"],
        "1.0.0"
    );
    let mut reached = Vec::new();
    for percent in ["20", "60"] {
        stack
            .command_json(&["rollout", "start", "t@2.0.0", "--percent", percent])
            .await;
        let mut agents = BTreeSet::new();
        for agent in 0..50 {
            if stack
                .version_for(
                    "t",
                    json!({"agent_context": {"agent_did": format!("agent:{agent}")}}),
                )
                .await
                == "2.0.0"
            {
                agents.insert(agent);
            }
        }
        reached.push(agents);
    }
    assert!(
        (4..=16).contains(&reached[0].len())
            && (22..=38).contains(&reached[1].len())
            && reached[0].is_subset(&reached[1]),
        "{reached:?}"
    );
    assert!(
        stack
            .command_stdout(&["rollout", "start", "t@3.0.0", "--percent", "1"])
            .await
            .contains(&Code::VERSION_EXISTS.to_string())
    );
    stack.wait_until_counted().await;
    let versions = stack.command_json(&["rollout"]).await["items"][0]["versions"].take();
    assert_eq!(
        json!([0, 1].map(|at| [&versions[at]["version"], &versions[at]["error_rate"]])),
        json!([["2.0.0", 1.0], ["1.0.0", 0.0]])
    );

    assert_eq!(
        stack.command_json(&["rollout", "back", "t"]).await["version"],
        "1.0.0"
    );
    assert_eq!(
        stack
            .version_for("t", json!({"project_id": "canary"}))
            .await,
        "1.0.0"
    );
    stack
        .command_json(&["rollout", "start", "t@2.0.1", "--percent", "0"])
        .await;
    stack.add_described_tools(&[("t", "Works better.")]).await;
    assert_eq!(stack.version_for("t", json!({})).await, "1.0.0");
    stack.command_json(&["rollout", "finish", "t"]).await;
    assert_eq!(stack.version_for("t", json!({})).await, "2.0.1");

    stack.write("t.json", broken.to_string().replace("2.0.0", "2.0.1"));
    assert!(
        stack
            .command_stdout(&["rollout", "start", "t.json", "--percent", "0"])
            .await
            .contains(&Code::VERSION_EXISTS.to_string())
    );
    assert_eq!(stack.version_for("t", json!({})).await, "2.0.1");
    stack.write("t.json", broken.to_string().replace("2.0.0", "3.0.0-rc.1"));
    stack
        .command_json(&["rollout", "start", "t.json", "--percent", "100"])
        .await;
    assert_eq!(stack.version_for("t", json!({})).await, "3.0.0-rc.1");
}

#[tokio::test]
async fn a_project_overrides_its_tenants_features() {
    let stack = Stack::start().await;
    stack
        .add_logging_tool(
            "t",
            json!({"side_effects": "pure", "cache": {"ttl_seconds": 600, "scope": "tenant"}}),
        )
        .await;
    stack
        .command_json(&["project", "set", "p", "--on", "result_cache"])
        .await;
    stack.command_json(&["project", "allow", "p", "t"]).await;
    let is_cached = async |more: Value| stack.call_as(&stack.key, "t", more).await.cached;
    assert_eq!(
        [is_cached(json!({})).await, is_cached(json!({})).await],
        [false, true]
    );
    stack
        .command_json(&["tenant", "--off", "result_cache"])
        .await;
    assert_eq!(
        [
            is_cached(json!({})).await,
            is_cached(json!({"project_id": "p"})).await
        ],
        [false, true]
    );
}

#[tokio::test]
async fn a_preset_is_applied_after_its_tool_and_again_when_that_changes() {
    let stack = Stack::start().await;
    let tool = |field: &str| {
        format!(
            "tool_id: z\ndescription: Z.\nparameters_schema: {{properties: {{n: {{}}, {field}: {{}}}}}}\n\
             run: {{kind: builtin, name: echo}}\n"
        )
    };
    let preset = "tool_id: a\ndescription: A.\nrun: {kind: preset, tool_id: z, parameters: {n: 1}}";
    stack.write("git/tools/a/tool.yaml", preset);
    let both = json!(["register tool z", "register tool a"]);
    for field in ["first", "second"] {
        stack.write("git/tools/z/tool.yaml", tool(field));
        assert_eq!(stack.applied(&["git"]).await, both);
        assert_eq!(stack.applied(&["git"]).await, json!([]));
        let shown = stack.admin_request("GET", "/v1/tools/a", json!({})).await;
        assert_eq!(shown["parameters_schema"]["properties"], json!({field: {}}));
    }
    stack.command_json(&["export", "copy"]).await;
    assert_eq!(stack.applied(&["copy"]).await, json!([]));
}
