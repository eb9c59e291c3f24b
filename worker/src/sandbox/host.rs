//! The host of a `python` or `node` tool: the program in `worker/hosts/` that imports and calls its
//! function. The host and the package `toolbus` are embedded, and are staged beside each tool.

use std::path::Path;

use include_dir::{Dir, DirEntry, include_dir};
use serde::Deserialize;
use serde_json::{Value, json};
use toolbus_schemas::Manifest;
use toolbus_schemas::manifest::{Files, Handler, Language};

static PYTHON_HOST: Dir = include_dir!("$CARGO_MANIFEST_DIR/hosts/python");
static PYTHON_SDK: Dir = include_dir!("$CARGO_MANIFEST_DIR/../sdk/python/toolbus");
static NODE_HOST: Dir = include_dir!("$CARGO_MANIFEST_DIR/hosts/node");
static NODE_SDK: Dir = include_dir!("$CARGO_MANIFEST_DIR/../sdk/typescript/src");
const NODE_SDK_MANIFEST: &[u8] = include_bytes!("../../../sdk/typescript/package.json");

/// Node cannot move a descriptor, so a shell makes stdout the log, and moves the worker's pipes.
const NODE_LAUNCHER: &str = r#"exec node "$@" 4>&1 1>&2 5<&0 </dev/null"#;
const MAX_PROPERTY_NAMES: usize = 256;

/// What a host writes in place of the result when its call fails.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum HostFailure {
    /// The exception's own words.
    Message(String),
    /// The error of a script that the caller sent, with its source lines and its output so far.
    Script(String),
    /// A JSON Pointer to each parameter that its type refuses, with the reason.
    Parameters(Vec<(String, String)>),
}

pub(super) fn files(language: Language) -> Files {
    let mut files = Files::new();
    match language {
        Language::Python => {
            add_sources(&mut files, "", &PYTHON_HOST);
            add_sources(&mut files, "toolbus/", &PYTHON_SDK);
        }
        Language::Node => add_sources(&mut files, "", &NODE_HOST),
    }
    files
}

/// Adds the package `toolbus` to a `node` tool's own files, since Node looks for it only there.
pub(super) fn add_node_sdk(files: &mut Files) {
    add_sources(files, "node_modules/toolbus/src/", &NODE_SDK);
    let manifest = NODE_SDK_MANIFEST.to_vec().into();
    files.insert("node_modules/toolbus/package.json".to_owned(), manifest);
}

fn add_sources(files: &mut Files, prefix: &str, folder: &Dir) {
    for entry in folder.entries() {
        match entry {
            DirEntry::Dir(inner) if inner.path().ends_with("__pycache__") => {}
            DirEntry::Dir(inner) => add_sources(files, prefix, inner),
            DirEntry::File(file) => {
                let name = format!("{prefix}{}", file.path().display());
                files.insert(name, file.contents().to_vec().into());
            }
        }
    }
}

/// Returns the command that runs one of the host's modules, such as `cold` or `describe`.
pub(super) fn command(
    folder: &Path,
    language: Language,
    module: &str,
    settings: &Value,
) -> Vec<String> {
    let (interpreter, script): (&[&str], _) = match language {
        Language::Python => (&["python3", "-u", "-B"], "start.py"),
        Language::Node => (&["/bin/sh", "-c", NODE_LAUNCHER, "sh"], "start.mjs"),
    };
    let script = folder.join(script).display().to_string();
    let interpreter = interpreter.iter().map(ToString::to_string);
    interpreter
        .chain([script, module.to_owned(), settings.to_string()])
        .collect()
}

/// Returns what a host must know to import a tool. It is the same for all the tools of a project.
pub(super) fn import_settings(handler: &Handler, manifest: &Manifest) -> Value {
    if handler.project.is_empty() {
        json!({"handlers": [handler.function], "properties": property_names(manifest)})
    } else {
        json!({"handlers": handler.project, "properties": null})
    }
}

pub fn property_names(manifest: &Manifest) -> Vec<&String> {
    let properties = manifest.parameters_schema["properties"].as_object();
    let names = properties
        .into_iter()
        .flat_map(|properties| properties.keys());
    names.take(MAX_PROPERTY_NAMES).collect()
}
