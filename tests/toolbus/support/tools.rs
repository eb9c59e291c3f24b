//! Sandboxed shell tools whose side effects a test can count, and which it can hold mid-run.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Stack, eventually};

/// A shell fragment that reads the parameters into `$call`, and logs them as the tool's side
/// effect.
pub const LOG_CALL: &str = r#"read -r call; printf '%s\n' "$call" >> "$DIR/log";"#;
/// A shell fragment that waits for [`Stack::open_gate`], and then returns the parameters.
pub const WAIT_FOR_GATE: &str =
    r#"until [ -e "$DIR/gate" ]; do sleep 0.05; done; printf '%s' "$call""#;

/// Creates the folder for tools' side effects. It is world-writable, since a worker that runs as
/// root runs its tools as another user.
pub(super) fn effects_dir() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    fs::set_permissions(dir.path(), Permissions::from_mode(0o777)).unwrap();
    dir
}

/// Returns the object `base`, with the top-level fields of `more` added or replaced.
pub fn merge(mut base: Value, more: Value) -> Value {
    base.as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    base
}

/// Counts this machine's processes that have `marker` in their command line.
pub fn count_processes_with(marker: &str) -> usize {
    let lines = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| fs::read(entry.ok()?.path().join("cmdline")).ok());
    lines
        .filter(|line| String::from_utf8_lossy(line).contains(marker))
        .count()
}

impl Stack {
    pub fn shell_manifest(&self, tool_id: &str, script: &str, more: Value) -> Value {
        let dir = self.effects.path();
        let usual = json!({
            "tool_id": tool_id,
            "description": "For a test.",
            "limits": {"timeout_seconds": 300},
            "permissions": {"filesystem": [{"path": dir, "mode": "rw"}]},
            "run": {
                "kind": "process",
                "command": ["sh", "-c", script, self.process_marker()],
                "env": {"DIR": dir},
            },
        });
        merge(usual, more)
    }

    pub async fn register(&self, manifest: Value) {
        self.http
            .register(&toolbus_core::manifest::read(manifest.to_string().as_bytes()).unwrap())
            .await
            .unwrap();
    }

    /// Registers a tool that runs `script`. It is unrepeatable, unless `more` says otherwise.
    pub async fn add_shell_tool(&self, tool_id: &str, script: &str, more: Value) {
        self.register(self.shell_manifest(tool_id, script, more))
            .await;
    }

    /// Registers a tool that logs its parameters and returns them.
    pub async fn add_logging_tool(&self, tool_id: &str, more: Value) {
        self.add_shell_tool(tool_id, &format!(r#"{LOG_CALL} printf '%s' "$call""#), more)
            .await;
    }

    /// Registers a tool that logs its parameters, and returns them only once the gate is open.
    pub async fn add_gated_tool(&self, tool_id: &str, more: Value) {
        self.add_shell_tool(tool_id, &format!("{LOG_CALL} {WAIT_FOR_GATE}"), more)
            .await;
    }

    pub fn open_gate(&self) {
        self.touch("gate");
    }

    pub fn touch(&self, name: &str) {
        fs::write(self.effects.path().join(name), "").unwrap();
    }

    /// Returns the parameters that tools have logged so far, one entry for each run.
    pub fn effects(&self) -> Vec<String> {
        fs::read_to_string(self.effects.path().join("log"))
            .unwrap_or_default()
            .lines()
            .map(str::to_owned)
            .collect()
    }

    pub async fn wait_for_effects(&self, count: usize) {
        eventually(&format!("{count} effects"), async || {
            self.effects().len() >= count
        })
        .await;
    }

    /// Returns a unique string that is in the command line of each of this stack's tools.
    pub fn process_marker(&self) -> String {
        format!("tool-of-{}", self.topology.namespace)
    }

    pub async fn wait_until_no_tool_runs(&self) {
        eventually("every tool is gone", async || {
            count_processes_with(&self.process_marker()) == 0
        })
        .await;
    }
}
