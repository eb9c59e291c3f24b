//! Loads a manifest that was written by hand, and checks its function against it.

use std::path::Path;

use serde_json::{Map, json};
use toolbus_cli_support::output::note;
use toolbus_schemas::Manifest;
use toolbus_schemas::manifest::Run;
use toolbus_worker::sandbox::property_names;

use super::import::{PYDANTIC, import_handler};
use super::manifest_file;
use super::sandbox::LocalSandbox;

/// Reads a manifest with its files, and checks its function if it has one.
pub async fn load_manifest(sandbox: &mut LocalSandbox, path: &Path) -> anyhow::Result<Manifest> {
    let mut manifest = manifest_file::read_with_files(path)?;
    check_handler(sandbox, path, &mut manifest).await;
    Ok(manifest)
}

/// Imports a manifest's function, and adds pydantic to its packages if its annotations need that.
/// Anything else that is wrong gets only a warning, since the import may need what only a worker
/// has, such as a mount or the network. A project's tools were checked when they were described.
async fn check_handler(sandbox: &mut LocalSandbox, source: &Path, manifest: &mut Manifest) {
    let properties = json!(property_names(manifest));
    let Run::Sandboxed(program) = &mut manifest.run else {
        return;
    };
    let Some(handler) = program
        .handler()
        .filter(|handler| program.image.is_none() && handler.project.is_empty())
        .cloned()
    else {
        return;
    };
    let folder = source.parent().unwrap_or(source);
    let mut report = import_handler(sandbox, program, folder, &properties).await;
    if report.as_ref().is_ok_and(|report| report.needs_pydantic) {
        note!(
            "adding pydantic to the packages of {}, whose annotations need it",
            manifest.tool_id
        );
        program.packages.push(PYDANTIC.to_owned());
        report = import_handler(sandbox, program, folder, &properties).await;
    }
    let report = match report {
        Ok(report) => report,
        Err(error) => {
            return note!(
                "warning: {} was not imported to check it: {error}",
                handler.function
            );
        }
    };
    for problem in report.problems {
        note!("warning: {problem}");
    }
    let schema = &manifest.parameters_schema;
    let taken = report
        .tools
        .first()
        .and_then(|tool| tool.fields["parameters_schema"]["properties"].as_object());
    let is_refused = |name: &&String| {
        schema["additionalProperties"] == false && schema["properties"].get(*name).is_none()
    };
    if let Some(name) = taken.into_iter().flat_map(Map::keys).find(is_refused) {
        note!(
            "warning: `{}` takes `{name}`, which {} refuses: add it to `parameters_schema`, or \
             replace the manifest with `@tool`, whose schema follows the signature",
            handler.function.rsplit(':').next().unwrap_or_default(),
            source.display()
        );
    }
}
