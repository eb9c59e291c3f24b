//! Reads and checks several manifests that share their files.

use std::collections::HashSet;

use toolbus_schemas::api::Bundle;
use toolbus_schemas::limits::MAX_BUNDLE_TOOLS;
use toolbus_schemas::manifest::{Program, Run};
use toolbus_schemas::{CallError, Code};

use super::check::{check, check_files};
use super::read::{decode, parse};

/// Parses and checks a bundle. An error in one manifest has its name in the detail `tool_id`.
pub fn read_bundle(bytes: &[u8]) -> Result<Bundle, CallError> {
    let bundle: Bundle = parse(&decode(bytes)?)?;
    let refuse = |problem: String| CallError::for_field(Code::INVALID_MANIFEST, "tools", problem);
    if !(1..=MAX_BUNDLE_TOOLS).contains(&bundle.tools.len()) {
        return Err(refuse(format!(
            "must hold 1 to {MAX_BUNDLE_TOOLS} manifests"
        )));
    }
    let mut names = HashSet::new();
    for manifest in &bundle.tools {
        let tool_id = &manifest.tool_id;
        if !names.insert(tool_id) {
            return Err(refuse(format!("has two tools called {tool_id}")));
        }
        let is_alike = match (&manifest.run, &bundle.tools[0].run) {
            (Run::Sandboxed(own), Run::Sandboxed(first)) => {
                own.files.is_empty() && environment_of(own) == environment_of(first)
            }
            (other, _) => bundle.tools.len() == 1 && bundle.files.is_empty() && !other.is_mcp(),
        };
        if !is_alike {
            return Err(refuse(format!(
                "has {tool_id}, which must be a sandboxed tool with no `run.files`, and with the \
                 same `kind`, `project`, `packages` and `image` as the first"
            )));
        }
        check(manifest).map_err(|error| error.with_detail("tool_id", tool_id.as_str()))?;
    }
    check_files(&bundle.files)?;
    Ok(bundle)
}

fn environment_of(program: &Program) -> impl PartialEq {
    let handler = program.handler();
    let project = handler.map(|handler| (handler.language, &handler.project));
    (project, &program.packages, &program.image)
}
