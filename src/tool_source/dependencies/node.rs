//! Dependencies from `package.json`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::{Dependencies, TextFile};
use crate::tool_source::Problem;

#[derive(Default, Deserialize)]
#[serde(default)]
struct PackageJson {
    name: Option<String>,
    dependencies: BTreeMap<String, String>,
    toolbus: OwnSettings,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct OwnSettings {
    packages: Vec<String>,
}

pub(super) fn read(root: &Path) -> Result<Dependencies, Problem> {
    let path = root.join("package.json");
    if !path.is_file() {
        return Ok(Dependencies::default());
    }
    let file = TextFile::read(&path)?;
    let package: PackageJson =
        serde_json::from_str(&file.text).map_err(|error| file.line(error.line()).problem(error))?;
    let place_of = |text: &str| {
        let start = file.text.find("\"dependencies\"").unwrap_or_default();
        let quoted = format!("\"{text}\"");
        let later = file.text[start..]
            .find(&quoted)
            .map(|offset| start + offset);
        file.place_at(later.or(file.text.find(&quoted)).unwrap_or_default())
    };
    let mut entries = Vec::new();
    for entry in package.toolbus.packages {
        entries.push((entry.clone(), place_of(&entry)));
    }
    for (name, range) in &package.dependencies {
        if name == "toolbus" {
            continue;
        }
        let range = if range.is_empty() { "*" } else { range };
        entries.push((format!("npm:{name}@{range}"), place_of(name)));
        let converter = schema_converter(name, range);
        if let Some(converter) = converter.filter(|name| !package.dependencies.contains_key(*name))
        {
            entries.push((format!("npm:{converter}"), place_of(name)));
        }
    }
    Ok(Dependencies {
        project_name: package.name,
        entries,
    })
}

/// Returns the package that writes JSON Schemas for a library that cannot write them itself.
fn schema_converter(library: &str, range: &str) -> Option<&'static str> {
    match library {
        "valibot" => Some("@valibot/to-json-schema"),
        "zod" if range.trim_start_matches(['^', '~', '=']).starts_with('3') => {
            Some("zod-to-json-schema")
        }
        _ => None,
    }
}
