//! `toolbus tool init` and `toolbus tool test`, which need no service, and the tiers and images
//! that they can use.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;
use toolbus_client::Code;

use crate::support::{BINARY, python_prefix};

/// A temporary folder in which a tool's author runs commands.
struct AuthorFolder(TempDir);

impl AuthorFolder {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("t")).unwrap();
        Self(dir)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    /// Runs a command, and returns whether it succeeded and what it printed.
    fn toolbus(&self, arguments: &[&str]) -> (bool, Value) {
        let output = Command::new(BINARY)
            .args(arguments)
            .arg("--json")
            .current_dir(&self.0)
            .output()
            .unwrap();
        (
            output.status.success(),
            serde_json::from_slice(&output.stdout).unwrap(),
        )
    }

    fn write_manifest(&self, more: Value) {
        let usual =
            json!({"tool_id": "t", "description": "For a test.", "examples": [{"parameters": {}}]});
        self.write(
            "t/tool.yaml",
            &crate::support::merge(usual, more).to_string(),
        );
    }
}

#[tokio::test]
async fn init_reads_a_function_and_test_runs_its_examples() {
    let author = AuthorFolder::new();
    let runtime = python_prefix().await;
    let source = r#"from typing import Literal, Optional
def run(city: str, days: int = 3, unit: Literal["C", "F"] = "C", tags: Optional[list[str]] = None, *, context):
    """Forecasts the "weather".

    Args:
        city: Where,
            by name.
        days (int): How far ahead.
    """
    return {"city": city, "days": days}
"#;
    author.write("t/main.py", source);
    assert!(
        !author.toolbus(&["tool", "init", "t/main.py:absent"]).0
            && author.toolbus(&["tool", "init", "t/main.py:run"]).0
    );
    let text = fs::read_to_string(author.0.path().join("t/tool.yaml")).unwrap();
    let manifest = toolbus_core::manifest::read(text.as_bytes()).unwrap();
    let properties = json!({
        "city": {"type": "string", "description": "Where, by name."},
        "days": {"type": "integer", "default": 3, "description": "How far ahead."},
        "unit": {"enum": ["C", "F"], "default": "C", "type": "string"},
        "tags": {"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "null"}], "default": null},
    });
    assert_eq!(manifest.description.as_str(), r#"Forecasts the "weather"."#);
    assert_eq!(manifest.parameters_schema["properties"], properties);

    let examples = format!(
        r#"examples: [{{parameters: {{city: Oslo, days: "2"}}, result: {{days: 2}}}},
  {{parameters: {{}}, error: {}}},
  {{parameters: {{city: Oslo}}, result: {{days: 4}}}}, "#,
        Code::SCHEMA_VIOLATION
    );
    author.write("t/tool.yaml", &text.replace("examples: [", &examples));
    let (ok, report) = author.toolbus(&[
        "tool",
        "test",
        "t",
        "--runtime-dirs",
        runtime.to_str().unwrap(),
    ]);
    let passed: Vec<_> = report["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|trial| trial["ok"].clone())
        .collect();
    assert!(!ok && passed == [true, true, false, true], "{report}");
    assert_eq!(report["items"][0]["cached"], false);
}

#[test]
fn the_template_and_the_examples_pass_their_own_tests() {
    let author = AuthorFolder::new();
    assert!(author.toolbus(&["tool", "init", "new"]).0);
    for folder in [
        "new",
        concat!(env!("CARGO_MANIFEST_DIR"), "/tools/examples"),
    ] {
        let (ok, report) = author.toolbus(&["tool", "test", folder]);
        assert!(ok, "{report}");
    }
}

/// Builds an image that holds the host's shell with its libraries, and one file that the host
/// lacks.
fn pack_image(folder: &Path) {
    let script = r#"mkdir root; cp -L --parents /bin/sh $(ldd /bin/sh | grep -o '/[^ ]*') root; echo inside > root/only-here
        tar -C root -cf layer.tar .
        printf '{"architecture": "%s", "os": "linux", "config": {"Env": ["FROM=image"]}, "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' \
            "$0" "$(sha256sum < layer.tar | cut -d' ' -f1)" > config.json
        echo '[{"Config": "config.json", "RepoTags": ["t:1"], "Layers": ["layer.tar"]}]' > manifest.json
        tar -cf image.tar manifest.json config.json layer.tar"#;
    let architecture = if cfg!(target_arch = "x86_64") {
        "amd64"
    } else {
        "arm64"
    };
    assert!(
        Command::new("sh")
            .args(["-ec", script, architecture])
            .current_dir(folder)
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn an_image_is_the_read_only_root() {
    let author = AuthorFolder::new();
    pack_image(author.0.path());
    let script =
        "read word < /only-here; test ! -e /usr/bin/env && ! (: > /only-here) && echo $word $FROM";
    let run = json!({
        "kind": "process",
        "command": ["sh", "-c", script],
        "output": "text",
        "image": author.0.path().join("image.tar"),
    });
    author.write_manifest(json!({"run": run}));
    assert_eq!(
        author.toolbus(&["tool", "test", "t"]).1["error"]["code"],
        json!(Code::FILESYSTEM_DENIED)
    );
    let (_, report) = author.toolbus(&[
        "tool",
        "test",
        "t",
        "--allow-paths",
        author.0.path().to_str().unwrap(),
    ]);
    assert_eq!(report["items"][0]["result"], "inside image\n", "{report}");
}

#[cfg(feature = "system-tests")]
#[tokio::test]
async fn a_manifest_can_ask_for_gvisor() {
    let author = AuthorFolder::new();
    let runtime = python_prefix().await;
    author.write(
        "t/main.py",
        "import os\ndef run(): return os.uname().release",
    );
    author.write_manifest(
        json!({"isolation": "gvisor", "run": {"kind": "python", "handler": "main.py:run"}}),
    );
    let (ok, report) = author.toolbus(&[
        "tool",
        "test",
        "t",
        "--runtime-dirs",
        runtime.to_str().unwrap(),
    ]);
    assert!(
        ok && report["items"][0]["execution_metadata"]["isolation"] == "gvisor",
        "{report}"
    );
    assert_ne!(
        report["items"][0]["result"],
        fs::read_to_string("/proc/sys/kernel/osrelease")
            .unwrap()
            .trim()
    );
}

#[test]
fn a_host_without_user_namespaces_gets_landlock_and_is_told_what_it_lacks() {
    use seccompiler::{
        BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
        SeccompRule,
    };
    // A seccomp filter applies only to its own thread, and to the processes that this thread
    // starts.
    let filtered = std::thread::spawn(|| {
        let flag = libc::CLONE_NEWUSER as u64;
        let new_user = SeccompCondition::new(
            0,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::MaskedEq(flag),
            flag,
        )
        .unwrap();
        for (call, rules, errno) in [
            (
                libc::SYS_clone,
                vec![SeccompRule::new(vec![new_user]).unwrap()],
                libc::EPERM,
            ),
            (libc::SYS_clone3, vec![], libc::ENOSYS),
        ] {
            let refuse = SeccompAction::Errno(errno as u32);
            let arch = std::env::consts::ARCH.try_into().unwrap();
            let filter =
                SeccompFilter::new([(call, rules)].into(), SeccompAction::Allow, refuse, arch)
                    .unwrap();
            seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        }
        let author = AuthorFolder::new();
        let run = json!({"kind": "process", "command": ["true"]});
        author.write_manifest(json!({"run": run}));
        assert_eq!(
            author.toolbus(&["tool", "test", "t"]).1["items"][0]["execution_metadata"]["isolation"],
            "landlock"
        );
        // A project has packages, which the tool's user must be able to reach.
        assert!(author.toolbus(&["tool", "init", "project"]).0);
        let (ok, report) = author.toolbus(&["tool", "test", "project"]);
        assert!(ok, "{report}");
        let refusal = author
            .toolbus(&["tool", "test", "t", "--min-isolation", "namespaces"])
            .1["error"]
            .clone();
        assert!(
            refusal["code"] == json!(Code::NO_SANDBOX)
                && refusal["details"]["remedy"]
                    .to_string()
                    .contains("seccomp.json"),
            "{refusal}"
        );
        author.write_manifest(
            json!({"run": run, "permissions": {"network": [{"host": "a.invalid"}]}}),
        );
        assert_eq!(
            author.toolbus(&["tool", "test", "t"]).1["items"][0]["error"]["code"],
            json!(Code::NO_SANDBOX)
        );
    });
    filtered.join().unwrap();
}
