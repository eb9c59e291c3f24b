//! `toolbus dev`, and the README and the tutorial against it.

use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use toolbus_client::Topology;
use toolbus_devstack::Cache;

use crate::agents::examples::{mock_model, vendor_variables};
use crate::support::{
    Amqp, BINARY, MockUpstream, Stack, TEST_TIMEOUT, client_tools_prefix, eventually,
    python_prefix, python_with_sdk,
};

type Variables = HashMap<String, String>;

const README: &str = include_str!("../../README.md");

/// Returns the language and the text of each code block of a Markdown page.
fn code_blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .map(|block| block.split_once('\n').unwrap())
}

/// Returns the README's Python program that its first line names as `file`.
fn readme_program(file: &str) -> &'static str {
    let mut programs = code_blocks(README).map(|(_, text)| text);
    let first_line = format!("# {file}\n");
    programs.find(|text| text.starts_with(&first_line)).unwrap()
}

/// Starts `toolbus dev` in `dir`, and returns the process and the variables that it wrote.
async fn start_dev(dir: &Path, env: &Variables) -> (Child, Variables) {
    let mut command = Command::new(BINARY);
    command
        .args(["dev", "--listen", "127.0.0.1:0", "--dir"])
        .arg(dir)
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    command
        .env_remove("AMQP_URL")
        .env_remove("POSTGRES_URL")
        .env_remove("REDIS_URL")
        .env("TOOLBUS_EMBEDDING_MODEL", "none");
    let mut dev = command.envs(env).spawn().unwrap();
    let first_line = BufReader::new(dev.stdout.take().unwrap())
        .lines()
        .next_line()
        .await
        .unwrap();
    assert!(first_line.is_some_and(|line| line.starts_with("ready")));
    let env = std::fs::read_to_string(dir.join("env")).unwrap();
    (
        dev,
        env.lines()
            .map(|line| line.split_once('=').unwrap())
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
    )
}

async fn wait_until_all_have_stopped(env: &Variables) {
    for name in ["AMQP_URL", "POSTGRES_URL", "REDIS_URL", "TOOLBUS_URL"] {
        let address = env[name]
            .split(['@', '/'])
            .find(|part| part.starts_with("127.0.0.1:"))
            .unwrap();
        eventually(&format!("{name} closes"), async || {
            std::net::TcpStream::connect(address).is_err()
        })
        .await;
    }
}

async fn run_client_command(dir: &Path, arguments: &[&str]) -> Value {
    let output = Command::new(BINARY)
        .args(arguments)
        .arg("--json")
        .env("TOOLBUS_DIR", dir)
        .output()
        .await
        .unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

#[tokio::test]
async fn the_readmes_example_works_and_the_data_outlives_ctrl_c_and_kill() {
    let parent = tempfile::tempdir().unwrap();
    let dir = parent.path().join("dev folder");
    let (mut dev, env) = start_dev(&dir, &Variables::new()).await;
    assert_eq!(
        std::fs::metadata(dir.join("env"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );

    let events = Amqp::new(&env["AMQP_URL"], &Topology::default())
        .record_exchange("toolbus.events", "tool.execution.*")
        .await;
    let example = readme_program("call.py");
    std::fs::write(
        parent.path().join("sheet.csv"),
        "\u{feff}name;city\r\nZoë;\"Köln\r\nSüd\"\r\n",
    )
    .unwrap();
    let mut script = Command::new(python_prefix().await.join("bin/python3"));
    let printed = script
        .args(["-c", example, "sheet.csv"])
        .current_dir(parent.path())
        .envs(&env)
        .output()
        .await
        .unwrap();
    let response: Value =
        serde_json::from_slice(&printed.stdout).unwrap_or_else(|_| panic!("{printed:?}"));
    assert_eq!(
        response["result"]["rows"],
        json!([{"name": "Zoë", "city": "Köln\r\nSüd"}])
    );
    assert_eq!(response["execution_metadata"]["isolation"], "namespaces");
    let id = response["invocation_id"].as_str().unwrap();
    events
        .assert_event_kinds(id, &["started", "completed"])
        .await;

    kill_process(
        Pid::from_raw(dev.id().unwrap().cast_signed()).unwrap(),
        Signal::INT,
    )
    .unwrap();
    assert!(dev.wait().await.unwrap().success());
    wait_until_all_have_stopped(&env).await;
    // The second run is from a shell that has read the folder's own variables.
    for inherited in [Variables::new(), env.clone()] {
        let (mut dev, again) = start_dev(&dir, &inherited).await;
        assert_eq!(again["TOOLBUS_KEY"], env["TOOLBUS_KEY"]);
        assert_eq!(
            run_client_command(&dir, &["executions", "show", id]).await["result"],
            response["result"]
        );
        let stats = run_client_command(&dir, &["invoke", "text_stats", "text=a b"]).await;
        assert_eq!(stats["result"]["words"], 2);
        dev.kill().await.unwrap();
        wait_until_all_have_stopped(&again).await;
    }
}

#[tokio::test]
async fn with_the_three_urls_it_uses_those_services() {
    let stack = Stack::builder().workers(0).start().await;
    let dir = stack.dir.path().join("dev");
    let (_dev, env) = start_dev(&dir, &stack.env.clone().into_iter().collect()).await;
    // The paths that `dev` prints lead to this copy, which outlasts a cache or a build folder.
    let version = Command::new(dir.join("bin/toolbus"))
        .arg("--version")
        .output()
        .await;
    assert!(version.unwrap().stdout.starts_with(b"toolbus 0."));
    assert!(env["POSTGRES_URL"] == stack.env["POSTGRES_URL"] && !dir.join("services").exists());
    assert_eq!(
        run_client_command(&dir, &["invoke", "csv_parser", "text=a\n1"]).await["result"]["rows"],
        json!([{"a": "1"}])
    );
    assert_eq!(
        stack
            .count_executions("tenant_id = 'dev' AND status = 'success'")
            .await,
        1
    );
}

/// `tool add` installs a project's packages, for which a machine may need these variables.
fn is_for_downloads(variable: &str) -> bool {
    let name = variable.to_uppercase();
    name.starts_with("UV_") || name.starts_with("SSL_") || name.ends_with("_PROXY")
}

/// Each page's commands run in one shell. A `text` block is part of what the commands before it
/// print.
#[tokio::test]
async fn the_commands_of_the_readme_and_the_tutorial_work() {
    const BLOCK_SEPARATOR: &str = "--- next block";
    let home = tempfile::tempdir().unwrap();
    let _dev = start_dev(
        &home.path().join(".local/share/toolbus/dev"),
        &Variables::new(),
    )
    .await;
    for file in ["tools.py", "agent.py", "call.py"] {
        std::fs::write(home.path().join(file), readme_program(file)).unwrap();
    }
    let first_screen = [readme_program("tools.py"), readme_program("agent.py")].concat();
    assert!(first_screen.lines().count() < 20);
    let vendor = MockUpstream::start(mock_model("due_date", json!({"sent": "2026-05-01"}))).await;
    let python = python_with_sdk().await;
    let python = python.as_std();
    std::fs::write(home.path().join("sheet.csv"), "a\n1\n").unwrap();
    let folders = [
        Path::new(python.get_program()).with_file_name(""),
        client_tools_prefix().await.join("bin"),
        Path::new(BINARY).with_file_name(""),
    ];
    let path = std::env::join_paths(
        folders
            .into_iter()
            .chain(["/usr/bin".into(), "/bin".into()]),
    )
    .unwrap();
    for page in [README, include_str!("../../docs/tutorial.md")] {
        let mut script = String::new();
        let mut expected = Vec::new();
        let installs = |text: &str| text.starts_with("cargo ") || text.starts_with("pip ");
        for (language, text) in code_blocks(page).filter(|(_, text)| !installs(text)) {
            match language {
                "sh" => {
                    // `set -e` alone passes over a failure before `&&`.
                    script += &format!("{}echo '{BLOCK_SEPARATOR}'\n", text.replace(" && ", "; "));
                    expected.push("");
                }
                "text" => *expected.last_mut().unwrap() = text.trim(),
                _ => {}
            }
        }
        let mut shell = Command::new("bash");
        shell
            .args(["-ec", &format!("exec 2>&1\n{script}")])
            .current_dir(home.path())
            .kill_on_drop(true);
        let ran = shell
            .env_clear()
            .envs(std::env::vars().filter(|(name, _)| is_for_downloads(name)))
            .env("TOOLBUS_CACHE_DIR", Cache::per_user().path())
            .envs(
                python
                    .get_envs()
                    .filter_map(|(name, value)| Some((name, value?))),
            )
            .envs(vendor_variables(&vendor))
            .env("HOME", home.path())
            .env("PATH", &path)
            .output();
        let output = tokio::time::timeout(TEST_TIMEOUT * 2, ran)
            .await
            .unwrap()
            .unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && expected.len() > 1, "{printed}");
        for (printed, expected) in printed.split(BLOCK_SEPARATOR).zip(expected) {
            assert!(printed.contains(expected), "{expected} is not in {printed}");
        }
    }
    let answer = vendor.take_requests().pop().unwrap().json();
    assert_eq!(answer["input"][2]["output"], "2026-05-31");
}
