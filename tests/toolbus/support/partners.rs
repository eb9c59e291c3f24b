//! Third-party software from npm and PyPI, which the tests install and run against toolbus.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;
use tokio::process::{Child, Command};
use toolbus_devstack::Port;
use toolbus_packages::{Cache, DialRule, EnvironmentSpec};

use super::{client_tools_prefix, eventually};

const NPM_PACKAGES: [&str; 7] = [
    "@modelcontextprotocol/client@2.6.0",
    "@modelcontextprotocol/conformance@0.2.0-alpha.12",
    "@modelcontextprotocol/sdk@1.32.3",
    "@octokit/openapi@24.0.0",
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

/// Installs the npm packages, and returns their folder. It also holds a copy of the scripts that
/// import them.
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
            let output = npm.output().await.unwrap();
            assert!(
                output.status.success(),
                "{}",
                String::from_utf8_lossy(&output.stderr)
            );
            std::fs::write(receipt, NPM_PACKAGES.join(" ")).unwrap();
        }
        for script in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/partners"))
            .unwrap()
            .flatten()
        {
            std::fs::copy(script.path(), dir.join(script.file_name())).unwrap();
        }
        dir
    };
    DIR.get_or_init(install).await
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
        .current_dir(env!("CARGO_MANIFEST_DIR"))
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
