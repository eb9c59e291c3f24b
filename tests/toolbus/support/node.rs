//! A running coordinator or worker: its readiness, metrics and log.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rustix::process::Signal;
use toolbus_client::schemas::api::Readiness;
use toolbus_devstack::{Port, SupervisedProcess};

use super::{BINARY, eventually, http_client};

/// A coordinator or a worker. Its log is printed if the test fails.
pub struct Node {
    pub url: String,
    pub process: SupervisedProcess,
    log: PathBuf,
    _port: Port,
}

impl Node {
    pub(super) fn start(
        role: &str,
        env: &BTreeMap<String, String>,
        dir: &Path,
        script: &str,
    ) -> Self {
        let port = Port::reserve().unwrap();
        let binary = Path::new(BINARY);
        let listen = format!("127.0.0.1:{}", port.number());
        let log = dir.join(format!("{role}-{}.log", uuid::Uuid::new_v4()));
        let arguments = ["-c", script, "sh", BINARY, role, "--listen", &listen].map(str::to_owned);
        let env = Vec::from_iter(env.clone());
        let process =
            SupervisedProcess::spawn(binary, Path::new("/bin/sh"), &arguments, &env, &log).unwrap();
        Self {
            url: format!("http://{listen}"),
            process,
            log,
            _port: port,
        }
    }

    pub fn signal(&self, signal: Signal) {
        self.process.signal(signal).unwrap();
    }

    pub async fn kill(&self) {
        self.signal(Signal::KILL);
        self.wait_for_exit().await;
    }

    pub async fn wait_for_exit(&self) -> std::process::ExitStatus {
        eventually("the process ends", async || {
            self.process.try_wait().is_some()
        })
        .await;
        self.process.try_wait().unwrap()
    }

    /// Returns the body of a route that needs no key, or an empty string if the process does not
    /// answer.
    pub async fn get(&self, path: &str) -> String {
        let Ok(response) = http_client()
            .get(format!("{}{path}", self.url))
            .send()
            .await
        else {
            return String::new();
        };
        response.text().await.unwrap_or_default()
    }

    /// Waits until the process is connected to all of its services. Checks of its own machine or of
    /// a service's settings may still be failing.
    pub async fn wait_until_ready(&self) {
        let is_connected = async || {
            let Ok(Readiness { ready, checks }) = serde_json::from_str(&self.get("/readyz").await)
            else {
                return false;
            };
            let may_keep_failing = ["sandbox", "scratch", "events", "redis_eviction"];
            ready
                && checks
                    .iter()
                    .all(|(name, state)| state == "ok" || may_keep_failing.contains(&name.as_str()))
        };
        eventually("ready", is_connected).await;
    }

    /// Waits until a failing check mentions `text`, and returns whether the process is ready in
    /// spite of it.
    pub async fn wait_for_failing_check(&self, text: &str) -> bool {
        let mut is_ready = false;
        let fails = async || {
            let Ok(Readiness { ready, checks }) = serde_json::from_str(&self.get("/readyz").await)
            else {
                return false;
            };
            is_ready = ready;
            let mut failing = checks
                .iter()
                .filter(|(_, state)| !["ok", "starting"].contains(&state.as_str()));
            failing.any(|(name, state)| format!("{name}: {state}").contains(text))
        };
        eventually(&format!("a check fails for {text}"), fails).await;
        is_ready
    }

    /// Returns the process's peak resident memory.
    pub fn peak_megabytes(&self) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.pid())).unwrap();
        let peak = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
        peak.unwrap().parse::<u64>().unwrap() * 1024 / 1_000_000
    }

    pub async fn wait_until_unready(&self, text: &str) {
        let is_unready = |body: String| body.contains(r#""ready":false"#) && body.contains(text);
        eventually(&format!("not ready for {text}"), async || {
            is_unready(self.get("/readyz").await)
        })
        .await;
    }

    /// Returns the value of one metric series, or 0 if it does not exist yet.
    pub async fn metric(&self, series: &str) -> f64 {
        let metrics = self.get("/metrics").await;
        metrics
            .lines()
            .find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
            .unwrap_or(0.0)
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap_or_default()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.log.display(), self.log());
        }
    }
}
