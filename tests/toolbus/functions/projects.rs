//! A project as one bundle: what goes into it, what its tools share, and what is refused.

use std::fs;

use serde_json::{Value, json};
use toolbus_client::Code;

use super::{add, count, message_of, refusal_of, start_of, write_files};
use crate::support::{MockUpstream, Stack, json_ok, result};

const PYPROJECT: &str = "[project]\nname = 'rota'\ndependencies = ['PyJWT>=2', 'toolbus']\n";
/// `IMPORT` is the same for calls that were forked from one parent.
const SHARED: &str = "from pathlib import Path
from time import perf_counter_ns
IMPORT = perf_counter_ns()
TEAM = Path(__file__).with_name('team.txt').read_text()";
const SHIFTS: &str = "import os, jwt
from toolbus import tool
from .shared import IMPORT, TEAM
@tool
def team(): return TEAM
@tool(limits={'timeout_seconds': 60})
def sign(name: str) -> str: return jwt.encode({'sub': name}, 'k' * 32)
@tool
def files(): return sorted(os.path.join(top, name) for top, _, names in os.walk('.') for name in names)
@tool
def shifts_import(): return IMPORT";
const LEAVE: &str = "import toolbus
from ..shared import IMPORT
from rota.shifts import team
@toolbus.tool(name='leave-import', limits={'timeout_seconds': 99})
def leave_import(): return IMPORT
@toolbus.tool
def shout(): return team().upper()";
const TOOLS: [&str; 6] = [
    "files",
    "leave-import",
    "shifts_import",
    "shout",
    "sign",
    "team",
];

fn write_rota(stack: &Stack) {
    let files = [
        ("pyproject.toml", PYPROJECT),
        ("src/rota/__init__.py", ""),
        ("src/rota/shared.py", SHARED),
        ("src/rota/shifts.py", SHIFTS),
        ("src/rota/admin/leave.py", LEAVE),
        ("src/rota/team.txt", "night"),
        (
            "tests/test_rota.py",
            "import pytest\nfrom toolbus import tool",
        ),
        (".gitignore", "*.log\n/private/"),
        (".env", "KEY=secret"),
        ("debug.log", ""),
        ("private/key.pem", ""),
        ("env/pyvenv.cfg", ""),
        ("env/lib/big.py", "@tool"),
        ("node_modules/a/index.js", ""),
    ];
    write_files(stack, "rota", &files);
}

#[tokio::test]
async fn one_command_registers_a_package_whose_tools_share_their_files_and_their_parent() {
    let stack = Stack::start().await;
    write_rota(&stack);
    assert_eq!(add(&stack, "rota").await, TOOLS);
    let call = async |tool_id| stack.call(tool_id, json!({})).await;
    assert_eq!(result(&call("shout").await), "NIGHT");
    let token = result(&stack.call("sign", json!({"name": "a"})).await);
    assert!(token.as_str().unwrap().starts_with("eyJ"));
    let uploaded = [
        "./pyproject.toml",
        "./src/rota/__init__.py",
        "./src/rota/admin/leave.py",
        "./src/rota/shared.py",
        "./src/rota/shifts.py",
        "./src/rota/team.txt",
        "./tests/test_rota.py",
    ];
    assert_eq!(result(&call("files").await), json!(uploaded));
    let (one, other) = (call("shifts_import").await, call("leave-import").await);
    assert_eq!((result(&one), start_of(&one)), (result(&other), "warm"));
    let locked = stack
        .admin_request("GET", "/v1/tools/sign", Value::Null)
        .await["locked"]
        .to_string();
    assert!(
        locked.contains("pip:pyjwt==") && !locked.contains("toolbus"),
        "{locked}"
    );

    let stored_files = async || count(&stack, "tool_files WHERE owner = 'acme'").await;
    let used_bytes =
        "storage_use WHERE tenant_id = 'acme' AND kind = 'tool_files' HAVING sum(bytes) = 0";
    // A package within the project stands for the project too.
    let again = stack.command_json(&["tool", "add", "rota/src/rota"]).await;
    assert!(
        again["items"]
            .as_array()
            .unwrap()
            .iter()
            .all(|item| item["created"] == false)
    );
    for tool_id in TOOLS {
        assert_eq!(stored_files().await, 1);
        stack.command_json(&["tool", "remove", tool_id]).await;
    }
    assert_eq!(stored_files().await, 0);
    assert!(count(&stack, used_bytes).await > 0);
}

#[tokio::test]
async fn a_file_imports_its_own_neighbours_and_never_those_of_another_folder() {
    let stack = Stack::start().await;
    let base =
        "from toolbus import tool\ndef pure(function): return tool(function, side_effects='pure')";
    let source = |name: &str, import: &str| {
        format!("from base import pure\n{import}\n@pure\ndef {name}(): return util.NAME")
    };
    let files = [
        ("base.py", base),
        ("a/email.py", ""),
        ("a/util.py", "NAME = 'a'"),
        ("a/main.py", &source("first", "import util")),
    ];
    assert_eq!(
        add(&stack, write_files(&stack, "p", &files)).await,
        ["first"]
    );
    assert_eq!(result(&stack.call("first", json!({})).await), "a");

    let second = source("second", "from . import util");
    write_files(
        &stack,
        "p",
        &[("b/util.py", "NAME = 'b'"), ("b/main.py", &second)],
    );
    assert!(
        refusal_of(&stack, "p")
            .await
            .contains("p/a/main.py:2: `util` is a module both in a and in b")
    );
    write_files(
        &stack,
        "p",
        &[("a/main.py", &source("first", "from . import util"))],
    );
    add(&stack, "p").await;
    assert_eq!(result(&stack.call("second", json!({})).await), "b");
}

#[tokio::test]
async fn a_function_with_a_manifest_leaves_out_what_git_ignores_too() {
    let stack = Stack::start().await;
    let manifest = "{tool_id: t, description: A., run: {kind: python, handler: 'main.py:run'}}";
    let files = [
        ("tool.yaml", manifest),
        ("main.py", "def run(): pass"),
        (".gitignore", "*.pem"),
        ("key.pem", ""),
    ];
    add(&stack, write_files(&stack, "p", &files)).await;
    let mut stored = stack.http.manifest("t", None).await.unwrap();
    let stored_files = stored.run.files_mut().unwrap();
    assert_eq!(Vec::from_iter(stored_files.keys()), ["main.py"]);

    // A version that was stored with such a file is still exported whole.
    stored_files.insert("env/pyvenv.cfg".to_owned(), Vec::new().into());
    stored.version = None;
    stack.http.register(&stored).await.unwrap();
    stack.command_json(&["export", "config"]).await;
    assert_eq!(
        stack.command_json(&["apply", "config"]).await["changes"],
        json!([])
    );
}

#[tokio::test]
async fn a_program_leaves_out_what_git_ignores_and_says_if_its_command_needs_it() {
    let stack = Stack::start().await;
    let manifest = "{tool_id: t, description: A., run: {kind: process, command: [sh, built.sh]}}";
    let files = [
        ("tool.yaml", manifest),
        (".gitignore", "*.pem\n*.sh"),
        ("built.sh", ""),
        ("key.pem", ""),
        ("node_modules/a.js", ""),
    ];
    write_files(&stack, "p", &files);
    assert!(
        refusal_of(&stack, "p")
            .await
            .contains("add `!built.sh` to a .gitignore")
    );
    add(
        &stack,
        write_files(&stack, "p", &[(".gitignore", "*.pem\n*.sh\n!built.sh")]),
    )
    .await;
    let mut stored = stack.http.manifest("t", None).await.unwrap();
    let names = Vec::from_iter(stored.run.files_mut().unwrap().keys());
    assert_eq!(names, ["built.sh", "node_modules/a.js"]);
}

#[tokio::test]
async fn a_script_brings_its_own_dependencies_and_nothing_beside_it() {
    let stack = Stack::start().await;
    let script = "# /// script
# requires-python = '>=3.10,<3.11'
# dependencies = ['six', 'pydantic==2.7.4', 'pywin32; sys_platform == \"win32\"']
# ///
import datetime, os, sys, six
from toolbus import tool
@tool
def look(day: datetime.date) -> tuple[int, list[str], datetime.date]:
    return sys.version_info.minor, os.listdir(), day";
    let script = format!("\u{feff}{}", script.replace('\n', "\r\n"));
    write_files(
        &stack,
        "my files",
        &[("my script.py", &script), ("diary.txt", "")],
    );
    assert_eq!(add(&stack, "my files/my script.py").await, ["look"]);
    let response = stack.call("look", json!({"day": "2026-05-01"})).await;
    assert_eq!(
        result(&response),
        json!([10, ["my script.py"], "2026-05-01"])
    );
}

#[tokio::test]
async fn a_mistake_is_refused_with_its_file_and_line_and_nothing_is_registered() {
    let stack = Stack::start().await;
    let good = "from toolbus import tool\n@tool(version='1.0.0')\ndef good(): pass\n";
    for (source, expected) in [
        ("def broken(:", "p/b.py:2: SyntaxError"),
        (
            "import jwt",
            "p/b.py:2: ModuleNotFoundError: No module named 'jwt'. If it is a library, list",
        ),
        (
            "import os\nos.environ['HOST_KEY']",
            "p/b.py:3: KeyError: 'HOST_KEY'. The import sees none",
        ),
        (
            "@tool\ndef good(): pass",
            "p/b.py:2: p/a.py:2 declares a tool called good too: rename",
        ),
        (
            "@tool\ndef twice(): pass\n@tool\ndef twice(): pass",
            "p/b.py:2: this tool cannot be reached",
        ),
        (
            "class Box:\n  @tool\n  def open(self): pass",
            "p/b.py:3: this tool cannot be reached",
        ),
        (
            "@tool(side_efects='read')\ndef f(): pass",
            "p/b.py:2: `side_efects` is wrong: unknown field `side_efects`; did you mean `side_effects`",
        ),
        (
            "@tool(cache={'ttl_seconds': 1})\ndef f(): pass",
            "p/b.py:2: `cache` needs `side_effects",
        ),
        (
            "@tool(permissions={'credentials': ['crm']})\ndef f(): pass",
            "p/b.py:2: the hosts of the credential `crm`",
        ),
    ] {
        let source = format!("from toolbus import tool\n{source}");
        write_files(&stack, "p", &[("a.py", good), ("b.py", &source)]);
        let printed = refusal_of(&stack, "p").await;
        assert!(printed.contains(expected), "{expected} in {printed}");
    }

    write_files(
        &stack,
        "p",
        &[
            ("b.py", ""),
            ("requirements.txt", "six\n\npandas==0.0.404\n"),
        ],
    );
    let printed = refusal_of(&stack, "p").await;
    assert!(
        printed.contains("p/requirements.txt:3: the dependencies cannot be resolved"),
        "{printed}"
    );

    // The coordinator refuses one tool, whose version is taken, and so does not take the other.
    write_files(&stack, "p", &[("requirements.txt", "")]);
    add(&stack, "p").await;
    write_files(
        &stack,
        "p",
        &[(
            "b.py",
            "from toolbus import tool\n@tool\ndef another(): pass",
        )],
    );
    let printed = refusal_of(&stack, "p").await;
    assert!(
        printed.contains("p/a.py:2: `version` 1.0.0 of good is taken"),
        "{printed}"
    );
}

#[tokio::test]
async fn a_file_parameter_takes_a_reference_or_a_uri_and_no_path() {
    let stack = Stack::start().await;
    let source = "from toolbus import File, tool
@tool
def read(sheets: list[File], cover: File | None = None): return [sheet.read_text() for sheet in sheets]";
    add(
        &stack,
        write_files(
            &stack,
            "p",
            &[("main.py", source), ("a.txt", "\u{feff}text")],
        ),
    )
    .await;
    let schema = stack
        .http
        .manifest("read", None)
        .await
        .unwrap()
        .parameters_schema;
    assert_eq!(
        schema["properties"]["sheets"]["items"],
        json!({"type": "string", "format": "toolbus-artifact"})
    );
    let reference = stack.command_json(&["artifact", "put", "p/a.txt"]).await;
    let uri = format!(
        "toolbus://artifacts/{}",
        reference["$artifact"].as_str().unwrap()
    );
    let response = stack
        .call("read", json!({"sheets": [reference, uri]}))
        .await;
    assert_eq!(result(&response), json!(["text", "text"]));
    for parameters in [
        json!({"sheets": ["main.py"]}),
        json!({"sheets": r#"["main.py"]"#}),
        json!({"sheets": [], "cover": "/tool/main.py"}),
    ] {
        let response = stack.call("read", parameters).await;
        assert!(message_of(&response, Code::SCHEMA_VIOLATION).contains("must be a file"));
    }
    let unknown = format!("toolbus://artifacts/{}", "0".repeat(64));
    message_of(
        &stack.call("read", json!({"sheets": [unknown]})).await,
        Code::ARTIFACT_NOT_FOUND,
    );
}

#[tokio::test]
async fn export_writes_a_project_once_and_apply_follows_its_source() {
    let stack = Stack::start().await;
    write_rota(&stack);
    add(&stack, "rota").await;
    let folder = stack.dir.path().join("config/tools");
    let export = async || {
        stack.command_json(&["export", "config", "--replace"]).await;
        let report = stack.command_json(&["apply", "config", "--prune"]).await;
        assert_eq!(report["changes"], json!([]));
        fs::read_dir(&folder).unwrap().count()
    };
    assert_eq!(export().await, 1);
    let changed = LEAVE.replace(
        "shout(): return team().upper()",
        "shout(times: int): return times",
    );
    fs::write(folder.join("rota/src/rota/admin/leave.py"), changed).unwrap();
    stack.command_json(&["apply", "config"]).await;
    assert_eq!(result(&stack.call("shout", json!({"times": 2})).await), 2);

    // The source would take this tool's approval away.
    let mut guarded = stack.http.manifest("shout", None).await.unwrap();
    guarded.version = None;
    guarded.requires_approval = true;
    stack.http.register(&guarded).await.unwrap();
    assert_eq!(export().await, 6);

    stack.command_json(&["rollout", "back", "shout"]).await;
    assert_eq!(export().await, 1);

    // The source would bring this tool back, so each of the others is written with a manifest.
    stack.command_json(&["tool", "remove", "team"]).await;
    assert_eq!(export().await, 5);
}

#[tokio::test]
async fn add_says_at_once_which_mount_to_allow() {
    let stack = Stack::start().await;
    let register = async |path: &str| {
        let source = format!(
            "from toolbus import tool\n@tool(permissions={{'filesystem': [{{'path': '{path}', 'mode': 'ro'}}]}})\ndef f(): pass"
        );
        write_files(&stack, "p", &[("main.py", &source)]);
        String::from_utf8(stack.command(&["tool", "add", "p"]).await.stderr).unwrap()
    };
    let printed = register("/srv/reports").await;
    assert!(
        printed.contains("`--allow-paths /srv/reports`"),
        "{printed}"
    );
    let printed = register(stack.effects.path().to_str().unwrap()).await;
    assert!(!printed.contains("warning"), "{printed}");
    assert_eq!(result(&stack.call("f", json!({})).await), Value::Null);
}

#[tokio::test]
async fn a_tool_with_a_credential_gets_its_hosts_and_can_be_tested() {
    let vendor = MockUpstream::start(|seen| json_ok(json!(seen.header("authorization")))).await;
    let stack = vendor.stack_builder().start().await;
    let source = format!(
        "import json, os, urllib.request as web
from toolbus import tool
@tool(permissions={{'credentials': ['api']}}, examples=[{{'parameters': {{}}}}])
def ask():
    headers = {{'Authorization': 'Bearer ' + os.environ['TOOLBUS_CREDENTIAL_API']}}
    return json.load(web.urlopen(web.Request('http://{}', headers=headers)))",
        vendor.host
    );
    let listed = source.replace(
        "['api']",
        &format!(
            "['api'], 'network': [{{'host': '127.0.0.1', 'port': {}}}]",
            vendor.host.split_once(':').unwrap().1
        ),
    );
    write_files(
        &stack,
        ".",
        &[
            ("ask.py", &source),
            ("listed.py", &listed),
            ("token", "a test's token\n"),
        ],
    );
    let output = stack.command(&["tool", "test", "listed.py"]).await;
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(
        !output.status.success() && printed.contains("--credential api=FILE"),
        "{printed}"
    );
    assert_eq!(vendor.request_count(), 0);
    for (file, option) in [
        ("listed.py", "api=token"),
        ("ask.py", &format!("api@{}=token", vendor.host)),
    ] {
        let report = stack
            .command_json(&["tool", "test", file, "--credential", option])
            .await;
        assert_eq!(
            vendor.take_only_request().header("authorization"),
            "Bearer a test's token"
        );
        assert!(!report.to_string().contains("a test's token"));
    }

    stack
        .put_api_credential(
            &vendor.host,
            json!({"kind": "bearer", "value": "the stored token"}),
        )
        .await;
    add(&stack, "ask.py").await;
    result(&stack.call("ask", json!({})).await);
    assert_eq!(
        vendor.take_only_request().header("authorization"),
        "Bearer the stored token"
    );
}
