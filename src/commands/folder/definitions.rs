//! The files of hooks and triggers, each of which holds the body of its `PUT` route.

use std::path::Path;

use anyhow::anyhow;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use toolbus_core::manifest;
use toolbus_schemas::Json;

/// Parses a file's text. Only a `.json` file may hold numbers of any length.
pub(super) fn parse<T: DeserializeOwned>(file: &Path, text: &str) -> anyhow::Result<T> {
    let extension = file.extension().unwrap_or_default();
    if extension.eq_ignore_ascii_case("json") {
        return Ok(serde_json::from_str(text)?);
    }
    Ok(serde_json::from_value(parse_yaml(text)?)?)
}

fn parse_yaml(text: &str) -> anyhow::Result<Value> {
    manifest::parse(text).map_err(|error| anyhow!(error.message))
}

/// Returns a file's extension and its text. That is YAML, unless reading it would change a value.
pub(super) fn to_text(definition: &impl Serialize) -> anyhow::Result<(&'static str, String)> {
    let json = Json::of(definition)?;
    let as_yaml = || {
        let yaml = serde_saphyr::to_string(&json.parse::<Value>().ok()?).ok()?;
        is_same(&parse_yaml(&yaml).ok()?, definition).then_some(yaml)
    };
    Ok(match as_yaml() {
        Some(yaml) => ("yaml", yaml),
        None => ("json", serde_json::to_string_pretty(definition)? + "\n"),
    })
}

/// Compares two values as JSON, whatever their spacing and the order of their fields.
pub(super) fn is_same(first: &impl Serialize, second: &impl Serialize) -> bool {
    let trees = [Json::of(first), Json::of(second)].map(|json| json.ok()?.tree().ok());
    trees[0].is_some() && trees[0] == trees[1]
}
