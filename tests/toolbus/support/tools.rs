//! Sandboxed shell tools whose side effects a test can count, and which it can hold mid-run.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Stack, eventually};

/// Reads the parameters into `$call`, and logs them as its side effect.
pub const LOG: &str = r#"read -r call; printf '%s\n' "$call" >> "$DIR/log";"#;
/// Waits for [`Stack::open_gate`], and returns the parameters.
pub const GATE: &str = r#"until [ -e "$DIR/gate" ]; do sleep 0.05; done; printf '%s' "$call""#;

/// Anybody may write to it, since a root worker's tools run as another user.
pub(super) fn effects_dir() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    fs::set_permissions(dir.path(), Permissions::from_mode(0o777)).unwrap();
    dir
}

pub fn merge(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// How many processes of this machine have `marker` in their command line.
pub fn processes_named(marker: &str) -> usize {
    let lines = fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read(entry.ok()?.path().join("cmdline")).ok());
    lines.filter(|line| String::from_utf8_lossy(line).contains(marker)).count()
}

impl Stack {
    pub fn manifest(&self, tool_id: &str, script: &str, more: Value) -> Value {
        let dir = self.effects.path();
        let usual = json!({
            "tool_id": tool_id,
            "description": "For a test.",
            "limits": {"timeout_seconds": 300},
            "permissions": {"filesystem": [{"path": dir, "mode": "rw"}]},
            "run": {"kind": "process", "command": ["sh", "-c", script, self.marker()], "env": {"DIR": dir}},
        });
        merge(usual, more)
    }

    pub async fn register(&self, manifest: Value) {
        self.http.register(&toolbus_core::manifest::read(manifest.to_string().as_bytes()).unwrap()).await.unwrap();
    }

    /// Unrepeatable, unless `more` says otherwise.
    pub async fn tool(&self, tool_id: &str, script: &str, more: Value) {
        self.register(self.manifest(tool_id, script, more)).await;
    }

    /// A tool that logs its call and returns it.
    pub async fn quick_tool(&self, tool_id: &str, more: Value) {
        self.tool(tool_id, &format!(r#"{LOG} printf '%s' "$call""#), more).await;
    }

    /// The same, but it returns only once the gate is open.
    pub async fn gated_tool(&self, tool_id: &str, more: Value) {
        self.tool(tool_id, &format!("{LOG} {GATE}"), more).await;
    }

    pub fn open_gate(&self) {
        self.touch("gate");
    }

    pub fn touch(&self, name: &str) {
        fs::write(self.effects.path().join(name), "").unwrap();
    }

    pub fn effects(&self) -> Vec<String> {
        fs::read_to_string(self.effects.path().join("log")).unwrap_or_default().lines().map(str::to_owned).collect()
    }

    pub async fn until_effects(&self, count: usize) {
        eventually(&format!("{count} effects"), async || self.effects().len() >= count).await;
    }

    /// In the command line of each of this stack's tools.
    pub fn marker(&self) -> String {
        format!("tool-of-{}", self.topology.namespace)
    }

    pub async fn until_no_tool_runs(&self) {
        eventually("every tool is gone", async || processes_named(&self.marker()) == 0).await;
    }
}
