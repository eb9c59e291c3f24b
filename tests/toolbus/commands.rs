//! The command line.

use std::fs;

use serde_json::{Value, json};
use toolbus_client::Code;

use crate::support::{BINARY, Stack, python_prefix};

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

#[tokio::test]
async fn a_new_tool_goes_from_init_to_invoke_and_on_to_retirement() {
    let stack = Stack::builder()
        .set("TOOLBUS_RUNTIME_DIRS", python_prefix().await.display())
        .start()
        .await;
    stack.command_json(&["tool", "init", "greet"]).await;
    assert!(
        !stack
            .command(&["tool", "init", "greet"])
            .await
            .status
            .success()
    );
    assert_eq!(
        text(&stack.command(&["tool", "add", "greet"]).await.stdout),
        "registered greet 1.0.0\n"
    );
    let invoked = stack
        .command(&["invoke", "greet", "name=Zoë", "--id", "x"])
        .await;
    assert_eq!(
        serde_json::from_slice::<Value>(&invoked.stdout).unwrap(),
        json!({"greeting": "Hello, Zoë!"})
    );
    let refused = stack.command(&["invoke", "greet"]).await;
    assert!(
        !refused.status.success()
            && text(&refused.stderr).contains(&format!(
                "{}: correct the parameters",
                Code::SCHEMA_VIOLATION
            ))
    );

    assert!(text(&stack.command(&["tool", "list"]).await.stdout).contains("Greets somebody"));
    assert!(
        text(&stack.command(&["executions"]).await.stdout)
            .contains(&Code::SCHEMA_VIOLATION.to_string())
    );
    assert!(
        text(&stack.command(&["executions", "show", "x"]).await.stdout).contains("Hello, Zoë!")
    );
    for (action, status) in [
        ("deprecate", "deprecated"),
        ("disable", "disabled"),
        ("enable", "active"),
        ("remove", "removed"),
    ] {
        stack.command_json(&["tool", action, "greet@1.0.0"]).await;
        assert_eq!(
            stack.command_json(&["tool", "show", "greet"]).await["status"],
            status
        );
    }
}

#[tokio::test]
async fn a_newcomers_mistakes_are_told_what_to_do_next() {
    let stack = Stack::start().await;
    fs::create_dir(stack.dir.path().join("bare")).unwrap();
    stack
        .command_json(&["invoke", "echo", "--id", "used"])
        .await;
    for (command, advice) in [
        ("invoke echo --text a", "name=value"),
        ("invoke echo --id used", "A new call needs a new --id"),
        ("tool add bare", "toolbus tool init"),
        (
            "tool import openapi http://127.0.0.1/api.json",
            "download it",
        ),
    ] {
        let printed = text(
            &stack
                .command(&Vec::from_iter(command.split(' ')))
                .await
                .stderr,
        );
        assert!(printed.contains(advice), "{command}: {printed}");
    }
}

#[tokio::test]
async fn a_folder_of_tools_registers_as_people_save_it_and_a_bad_one_gets_its_line() {
    let stack = Stack::start().await;
    let write = |path: &str, content: &[u8]| {
        let path = stack.dir.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    };
    let manifest = concat!(
        "\u{feff}tool_id: files\r\n",
        "version: 1.0\r\n",
        "description: Lists.\r\n",
        "run:\r\n",
        "  kind: process\r\n",
        "  command: [./run.sh]\r\n",
        "  output: text\r\n"
    );
    write("tools/files/tool.yml", manifest.as_bytes());
    write(
        "tools/files/run.sh",
        b"#!/bin/sh\nfind . -type f | sort; od -An -tx1 data/blob",
    );
    write("tools/files/data/blob", &[0, 0xE9]);
    write("tools/files/.env", b"SECRET=1");
    write("outside", b"");
    std::os::unix::fs::symlink(
        stack.dir.path().join("outside"),
        stack.dir.path().join("tools/files/link"),
    )
    .unwrap();
    write(
        "tools/plain.json",
        br#"{"tool_id": "plain", "description": "Echoes.", "run": {"kind": "builtin", "name": "echo"}}"#,
    );
    write("tools/bad.yaml", b"tool_id: bad\ndescripton: Oops.\n");

    let added = stack.command(&["tool", "add", "tools"]).await;
    assert!(!added.status.success());
    assert_eq!(
        text(&added.stdout).as_str(),
        "registered files 1.0.0\nregistered plain 1.0.0\n"
    );
    let complaint = text(&added.stderr);
    assert!(
        complaint.contains(&format!("bad.yaml: {}: line 2", Code::INVALID_MANIFEST))
            && complaint.contains("did you mean `description`?"),
        "{complaint}"
    );
    assert_eq!(
        stack.command_json(&["invoke", "files"]).await["result"],
        "./data/blob\n./run.sh\n 00 e9\n"
    );
    assert_eq!(
        stack.command_json(&["tool", "add", "tools/files"]).await["items"][0]["created"],
        false
    );

    write("sheet.csv", "\u{feff}a;b\r\n".as_bytes());
    let echoed = stack
        .command_json(&["invoke", "plain", "text=@sheet.csv", "n:=1.5", "s=a=b"])
        .await;
    assert_eq!(
        echoed["result"],
        json!({"text": "a;b\r\n", "n": 1.5, "s": "a=b"})
    );
}

#[tokio::test]
async fn a_tools_output_cannot_control_the_terminal() {
    let stack = Stack::start().await;
    stack
        .add_shell_tool("t", r"printf '\033[2J' >&2; exit 1", json!({}))
        .await;
    assert!(text(&stack.command(&["invoke", "t"]).await.stderr).contains(r"\u001b[2J"));
}

#[tokio::test]
async fn keys_are_made_listed_and_revoked() {
    let stack = Stack::start().await;
    let made = stack
        .command_json(&["key", "create", "--tenant", "new", "--tool", "echo"])
        .await;
    let id = made["id"].as_str().unwrap();
    let key = made["key"].as_str().unwrap();
    assert_eq!(
        stack.command_json(&["invoke", "echo", "--key", key]).await["tenant_id"],
        "new"
    );
    let listed = stack
        .command_json(&["key", "list", "--tenant", "new"])
        .await;
    assert!(listed["items"][0]["id"] == id && !listed.to_string().contains(key));
    assert!(
        !stack.command(&["key", "revoke", id]).await.status.success(),
        "it is another tenant's"
    );
    stack
        .command_json(&["key", "revoke", id, "--tenant", "new"])
        .await;
    assert!(
        text(
            &stack
                .command(&["invoke", "echo", "--key", key])
                .await
                .stderr
        )
        .contains("revoked")
    );
}

#[tokio::test]
async fn doctor_names_what_is_wrong_and_its_remedy() {
    let stack = Stack::start().await;
    let checks = stack.command_json(&["doctor"]).await["checks"].clone();
    let detail = |name| {
        checks
            .as_array()
            .unwrap()
            .iter()
            .find(|check| check["check"] == name)
            .unwrap()["detail"]
            .to_string()
    };
    assert!(
        detail("sandbox").contains("tier `namespaces`") && !detail("gvisor").is_empty(),
        "{checks}"
    );
    stack.fault_proxy(toolbus_devstack::Service::Redis).cut();
    let report = stack.command(&["doctor"]).await;
    assert!(
        !report.status.success()
            && text(&report.stdout).contains("FAIL  redis")
            && text(&report.stdout).contains("REDIS_URL")
    );
}

#[tokio::test]
async fn bench_drives_recorded_calls_beside_the_relay() {
    let stack = Stack::start().await;
    let report = stack
        .command_json(&[
            "bench",
            "--calls",
            "50",
            "--in-flight",
            "10",
            "--rounds",
            "1",
        ])
        .await;
    assert!(
        ["toolbus", "relay"]
            .iter()
            .all(|name| report[name]["calls_per_second"].as_f64() > Some(0.0)),
        "{report}"
    );
    assert_eq!(
        stack.count_executions("status = 'success'").await,
        1 + 3 * 50
    );
}

#[tokio::test]
async fn bench_drives_real_tools_over_the_bus_and_over_http() {
    let stack = crate::support::python_stack_builder()
        .await
        .set("TOOLBUS_ALLOW_PRIVATE", "127.0.0.1")
        .start()
        .await;
    for (suite, tool_id) in [("api", "bench_post"), ("resident", "bench_resident")] {
        let report = stack
            .command_json(&["bench", suite, "--calls", "20", "--rounds", "1"])
            .await;
        for entrance in ["bus", "http"] {
            assert!(
                report[entrance]["calls_per_second"].as_f64() > Some(0.0),
                "{report}"
            );
        }
        let succeeded = format!("status = 'success' AND tool_id = '{tool_id}'");
        assert_eq!(stack.count_executions(&succeeded).await, 1 + 5 * 20);
    }
}

#[test]
fn bad_settings_are_reported_together_and_never_quoted() {
    let mut command = std::process::Command::new(BINARY);
    command
        .arg("coordinator")
        .env_clear()
        .env("AMQP_URL", "http://user:canary@")
        .env("TOOLBUS_LEASE_SECOND", "5");
    let output = command.output().unwrap();
    let printed = text(&output.stderr);
    for expected in [
        "TOOLBUS_ADMIN_KEY",
        "TOOLBUS_MASTER_KEY",
        "AMQP_URL",
        "did you mean TOOLBUS_LEASE_SECONDS?",
    ] {
        assert!(printed.contains(expected), "{printed}");
    }
    assert!(!output.status.success() && !printed.contains("canary"));
}

#[test]
fn a_short_chaos_run_finds_no_violation() {
    let output = std::process::Command::new(BINARY)
        .args(["chaos", "--calls", "3000", "--faults", "11", "--json"])
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        text(&output.stderr),
        text(&output.stdout)
    );
    let verdict: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        verdict["succeeded"].as_u64().unwrap() + verdict["outcome_unknown"].as_u64().unwrap(),
        3000
    );
    assert_eq!(verdict["faults"], json!(11));
    assert_eq!(verdict["violations"], json!(0));
}
