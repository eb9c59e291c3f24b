//! The packages that a program needs, which are not quite those that its manifest lists.

use toolbus_schemas::manifest::{Language, Program};
use toolbus_schemas::{CallError, Code};

use crate::prefix;

/// The worker gives each `python` and `node` tool its own copy of this package. A registry may have
/// a stranger's package of the same name.
pub(crate) const SDK_NAME: &str = "toolbus";
/// It runs TypeScript, of which Node itself runs only a part.
const TYPESCRIPT_LOADER: &str = "npm:tsx@4";
const TYPESCRIPT_EXTENSIONS: [&str; 4] = [".ts", ".mts", ".cts", ".tsx"];

/// Leaves out the package `toolbus`, and adds what runs a `node` tool.
pub fn required_packages(program: &Program) -> Result<Vec<String>, CallError> {
    let mut packages = program.packages.clone();
    packages.retain(|entry| package_name(entry).as_deref() != Some(SDK_NAME));
    let Some(handler) = program.handler() else {
        if packages.len() < program.packages.len() {
            let problem = "names toolbus, which only the kinds `python` and `node` can have";
            return Err(CallError::for_field(
                Code::INVALID_MANIFEST,
                "run.packages",
                problem,
            ));
        }
        return Ok(packages);
    };
    let is_typescript = |file: &str| TYPESCRIPT_EXTENSIONS.iter().any(|end| file.ends_with(end));
    let mut defaults = Vec::new();
    match handler.language {
        // The list may have named nothing but toolbus.
        Language::Python if packages.is_empty() && !program.packages.is_empty() => {
            defaults.push(prefix::DEFAULT_PYTHON);
        }
        Language::Python => {}
        Language::Node => {
            defaults.push(prefix::NODE);
            if handler.project_files().any(is_typescript) {
                defaults.push(TYPESCRIPT_LOADER);
            }
        }
    }
    for default in defaults {
        if !packages
            .iter()
            .any(|entry| package_name(entry) == package_name(default))
        {
            packages.push(default.to_owned());
        }
    }
    Ok(packages)
}

/// Returns the normalised name in an entry of `packages`, whichever registry it is from.
pub fn package_name(entry: &str) -> Option<String> {
    prefix::name_in(entry.trim())
}
