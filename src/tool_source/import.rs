//! Imports an author's code in the sandbox, and reads what its host reports.

use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use toolbus_schemas::json::Tree;
use toolbus_schemas::manifest::{EntryPoint, Output, Program, Run};
use toolbus_schemas::{CallError, Manifest};
use toolbus_worker::sandbox::StagedBundle;

use super::sandbox::LocalSandbox;
use super::{Place, Problem};

pub const PYDANTIC: &str = "pip:pydantic>=2.7";
/// What the Python host needs to describe a function.
pub const DESCRIBING_PACKAGES: [&str; 2] = [PYDANTIC, "pip:docstring-parser>=0.16"];
const IMPORT_MANIFEST: &str = "
tool_id: import
description: Imports a tool's code.
limits: {timeout_seconds: 120, memory_mb: 8192, cpu_millicores: 4000}
run: {kind: builtin, name: echo}
";

/// What the module `describe` of a host writes. Its files are relative to the tool's folder.
#[derive(Deserialize)]
pub struct Report {
    pub tools: Vec<DescribedTool>,
    pub problems: Vec<Problem>,
    #[serde(default)]
    pub needs_pydantic: bool,
    /// What the import does that a warm start could not repeat.
    pub cold_because: Option<String>,
}

#[derive(Deserialize)]
pub struct DescribedTool {
    pub handler: String,
    #[serde(flatten)]
    pub place: Place,
    /// Fields of its manifest, and the short forms `name` and `resident`.
    pub fields: Map<String, Value>,
}

/// With a manifest's `properties` the report only names the function's parameters. With null it
/// describes them.
pub async fn import_handler(
    sandbox: &mut LocalSandbox,
    program: &Program,
    folder: &Path,
    properties: &Value,
) -> anyhow::Result<Report> {
    let handler = program.handler().expect("only a handler is imported");
    let staged = sandbox.stage(program, program.files.clone()).await?;
    let settings =
        json!({"files": [handler.file()], "handler": handler.function, "properties": properties});
    run_import(sandbox, program, &staged, folder, &settings).await
}

pub(super) async fn run_import(
    sandbox: &mut LocalSandbox,
    program: &Program,
    staged: &Arc<StagedBundle>,
    folder: &Path,
    settings: &Value,
) -> anyhow::Result<Report> {
    let entry = EntryPoint::Command {
        command: staged.host_command("describe", settings),
        output: Output::Json,
    };
    let manifest = Manifest {
        run: Run::Sandboxed(Program {
            env: program.env.clone(),
            ..Program::new(entry)
        }),
        ..toolbus_core::manifest::read(IMPORT_MANIFEST.as_bytes())?
    };
    let staged = Arc::new(Arc::clone(staged).into());
    let outcome = sandbox
        .call(&manifest, &staged, Tree::object([]), &[])
        .await?
        .outcome;
    if let Some(error) = outcome.error {
        let message = format!("the import did not end well: {}", error.message);
        return Err(CallError { message, ..error }.into());
    }
    let report = outcome
        .result
        .and_then(|result| result.parse::<Report>().ok());
    let mut report = report.ok_or_else(|| anyhow::anyhow!("the import ended the process"))?;
    let of_tools = report.tools.iter_mut().map(|tool| &mut tool.place);
    for place in of_tools.chain(report.problems.iter_mut().map(|problem| &mut problem.place)) {
        place.file = folder.join(&place.file);
    }
    Ok(report)
}
