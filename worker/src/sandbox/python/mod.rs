//! The commands that host a `python` tool. The host's source travels as arguments, so it needs no
//! file in any image.

use serde_json::json;
use toolbus_schemas::Manifest;

const CONTEXT: [&str; 2] = ["toolbus_context", include_str!("toolbus_context.py")];
const CALL: [&str; 2] = ["toolbus_call", include_str!("toolbus_call.py")];
const PARENT: [&str; 2] = ["toolbus_parent", include_str!("toolbus_parent.py")];
const RESIDENT: [&str; 2] = ["toolbus_resident", include_str!("toolbus_resident.py")];
const RESIDENT_CALL: [&str; 2] = [
    "toolbus_resident_call",
    include_str!("toolbus_resident_call.py"),
];

pub(super) fn cold_command(handler: &str, manifest: &Manifest) -> Vec<String> {
    command(handler, manifest, &[CONTEXT, CALL].concat())
}

pub(super) fn parent_command(handler: &str, manifest: &Manifest) -> Vec<String> {
    command(handler, manifest, &[CONTEXT, CALL, PARENT].concat())
}

pub(super) fn resident_command(handler: &str, manifest: &Manifest) -> Vec<String> {
    command(
        handler,
        manifest,
        &[CONTEXT, CALL, RESIDENT_CALL, RESIDENT].concat(),
    )
}

fn command(handler: &str, manifest: &Manifest, modules: &[&str]) -> Vec<String> {
    let properties = manifest.parameters_schema["properties"].as_object();
    let names: Vec<_> = properties
        .into_iter()
        .flat_map(|properties| properties.keys())
        .take(256)
        .collect();
    let start = [
        "python3",
        "-u",
        "-B",
        "-c",
        include_str!("boot.py"),
        &json!([handler, names]).to_string(),
    ]
    .map(String::from);
    start
        .into_iter()
        .chain(modules.iter().map(ToString::to_string))
        .collect()
}
