//! Third-party software from npm and PyPI, which the tests install and run against toolbus.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use toolbus_devstack::Port;
use toolbus_packages::{Cache, DialRule, EnvironmentSpec};

use super::{CHECKOUT, client_tools_prefix, eventually};

/// This leaves room for an install of packages.
const PROGRAM_TIMEOUT: Duration = Duration::from_secs(240);
const NPM_PACKAGES: [&str; 9] = [
    "@ai-sdk/openai@4.0.145",
    "@modelcontextprotocol/client@2.6.0",
    "@modelcontextprotocol/conformance@0.2.0-alpha.12",
    "@modelcontextprotocol/sdk@1.32.3",
    "@octokit/openapi@24.0.0",
    "ai@7.1.5",
    "oidc-provider@9.16.1",
    "playwright-core@1.64.1",
    "standardwebhooks@1.4.2",
];

pub async fn node_command(program: &str) -> Command {
    let bin = client_tools_prefix().await.join("bin");
    let mut command = Command::new(bin.join(program));
    command
        .env(
            "PATH",
            format!("{}:{}", bin.display(), std::env::var("PATH").unwrap()),
        )
        .kill_on_drop(true);
    command
}

/// Installs the npm packages, and returns their folder. It also holds the package `toolbus` as
/// `npm pack` gives it, and a copy of the scripts that import them.
pub async fn npm_packages_dir() -> &'static Path {
    static DIR: tokio::sync::OnceCell<PathBuf> = tokio::sync::OnceCell::const_new();
    let install = async || {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("partners");
        let receipt = dir.join("installed");
        if std::fs::read_to_string(&receipt).ok() != Some(NPM_PACKAGES.join(" ")) {
            std::fs::create_dir_all(&dir).unwrap();
            let mut npm = node_command("npm").await;
            npm.args([
                "install",
                "--no-save",
                "--no-audit",
                "--ignore-scripts",
                "--prefix",
            ])
            .arg(&dir)
            .args(NPM_PACKAGES);
            stdout_of(&mut npm).await;
            std::fs::write(receipt, NPM_PACKAGES.join(" ")).unwrap();
        }
        unpack_own_package(&dir).await;
        let scripts = std::fs::read_dir(format!("{CHECKOUT}/tests/partners")).unwrap();
        for script in scripts.flatten().filter(|entry| entry.path().is_file()) {
            std::fs::copy(script.path(), dir.join(script.file_name())).unwrap();
        }
        dir
    };
    DIR.get_or_init(install).await
}

async fn unpack_own_package(dir: &Path) {
    let mut pack = node_command("npm").await;
    pack.args(["pack", "--silent", &format!("{CHECKOUT}/sdk/typescript")]);
    let archive = stdout_of(pack.current_dir(dir)).await;
    let package = dir.join("node_modules/toolbus");
    let _ = std::fs::remove_dir_all(&package);
    std::fs::create_dir(&package).unwrap();
    let mut tar = Command::new("tar");
    tar.args(["--strip-components=1", "-xzf"]);
    stdout_of(tar.arg(dir.join(archive.trim())).current_dir(package)).await;
}

/// Runs a command, asserts that it succeeded, and returns its stdout.
pub async fn stdout_of(command: &mut Command) -> String {
    let output = timeout(PROGRAM_TIMEOUT, command.kill_on_drop(true).output()).await;
    let output = output.expect("the program must end").unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{stdout}{stderr}");
    stdout.into_owned()
}

/// Returns a command for a Python that has the package `toolbus` with all of its extras.
pub async fn python_with_sdk() -> Command {
    let mut python = python_with_wheels(&[
        "aio-pika==10.2.1",
        "httpx==0.29.0",
        "langchain==1.7.1",
        "langchain-openai",
        "langgraph==1.3.6",
        "langgraph-checkpoint-sqlite==3.2.0",
        "openai-agents==0.30.0",
        "pika",
        "pydantic-ai-slim[openai]==2.85.0",
        "pytest",
    ])
    .await;
    // Without cached bytecode, importing a framework takes several times as long.
    let bytecode = Path::new(env!("CARGO_TARGET_TMPDIR")).join("bytecode");
    python
        .env("PYTHONPATH", format!("{CHECKOUT}/sdk/python"))
        .env("PYTHONDONTWRITEBYTECODE", "")
        .env("PYTHONPYCACHEPREFIX", bytecode)
        .env("OPENAI_AGENTS_DISABLE_TRACING", "true");
    python
}

/// Returns a command that runs a script of `tests/partners/`, which may import `toolbus`.
pub async fn partner_script(name: &str) -> Command {
    let mut command = match name.ends_with(".py") {
        true => python_with_sdk().await,
        false => node_command("node").await,
    };
    command.arg(npm_packages_dir().await.join(name));
    command
}

/// Returns a command for a Python with these wheels, installed in the same way as a tool's
/// packages.
pub async fn python_with_wheels(wheels: &[&str]) -> Command {
    let cache = Cache::per_user();
    let may_dial = Arc::new(|_: &str, _| false) as DialRule;
    let entries: Vec<_> = wheels.iter().map(|wheel| format!("pip:{wheel}")).collect();
    let pinned = cache
        .pin_environment(EnvironmentSpec::Packages(&entries), &may_dial)
        .await
        .unwrap();
    let mut command = Command::new(
        cache
            .ensure_environment(&pinned, &may_dial)
            .await
            .unwrap()
            .path
            .join("bin/python3"),
    );
    command
        .env_clear()
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .current_dir(CHECKOUT)
        .kill_on_drop(true);
    command
}

pub async fn github_openapi_path() -> PathBuf {
    npm_packages_dir()
        .await
        .join("node_modules/@octokit/openapi/generated/api.github.com.json")
}

/// A server on loopback, run from a script of `tests/partners/`. Its address is reserved before it
/// starts.
pub struct ThirdPartyServer {
    pub host: String,
    pub url: String,
    port: Port,
    process: Option<Child>,
}

impl ThirdPartyServer {
    pub fn reserve() -> Self {
        let port = Port::reserve().unwrap();
        let host = format!("127.0.0.1:{}", port.number());
        Self {
            url: format!("http://{host}"),
            host,
            port,
            process: None,
        }
    }

    pub async fn start(&mut self, script: &str, argument: &str) {
        let mut command = node_command("node").await;
        command
            .arg(npm_packages_dir().await.join(script))
            .args([&self.port.number().to_string(), argument]);
        self.process = Some(command.stdout(std::process::Stdio::null()).spawn().unwrap());
        eventually("the partner listens", async || {
            tokio::net::TcpStream::connect(&self.host).await.is_ok()
        })
        .await;
    }

    pub async fn get(&self, path: &str) -> Value {
        super::http_client()
            .get(format!("{}{path}", self.url))
            .send()
            .await
            .unwrap()
            .json()
            .await
            .unwrap()
    }
}
