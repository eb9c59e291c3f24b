//! What a preset's callers see of the tool that it calls, and what they may send.

use serde_json::{Map, Value};
use toolbus_schemas::json::{Tree, escape_pointer};
use toolbus_schemas::manifest::Preset;
use toolbus_schemas::{CallError, Code};

use crate::validation::Side;

/// Removes the fixed fields from the schema of the tool's parameters.
pub fn remove_fixed_fields(schema: &mut Value, fixed: &Map<String, Value>) {
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        properties.retain(|name, _| !fixed.contains_key(name));
    }
    if let Some(Value::Array(required)) = schema.get_mut("required") {
        required.retain(|name| name.as_str().is_none_or(|name| !fixed.contains_key(name)));
    }
    for keyword in ["allOf", "anyOf", "oneOf"] {
        let branches = schema.get_mut(keyword).and_then(Value::as_array_mut);
        for branch in branches.into_iter().flatten() {
            remove_fixed_fields(branch, fixed);
        }
    }
}

/// Returns a fixed field that the schema has no place for. If it is a misspelling, the field that
/// was meant would stay open to callers.
pub fn find_unknown_field<'a>(schema: &Value, fixed: &'a Map<String, Value>) -> Option<&'a String> {
    let properties = schema["properties"].as_object()?;
    let open_keywords = ["$ref", "patternProperties", "allOf", "anyOf", "oneOf", "if"];
    let takes_others = open_keywords.iter().any(|each| schema.get(each).is_some())
        || (schema.get("additionalProperties"))
            .map_or(properties.is_empty(), |others| *others != false);
    let mut names = fixed.keys();
    names.find(|name| !takes_others && !properties.contains_key(*name))
}

/// Returns the first problem with a fixed value, given the error from validating those alone.
pub fn find_invalid_value(error: &CallError, fixed: &Map<String, Value>) -> Option<String> {
    let mut problems = error.details.get("errors")?.as_array()?.iter();
    problems.find_map(|problem| {
        let (pointer, message) = (problem["pointer"].as_str()?, problem["message"].as_str()?);
        let field = pointer.split('/').nth(1)?;
        let is_fixed = fixed.keys().any(|name| escape_pointer(name) == field);
        is_fixed.then(|| format!("{pointer}: {message}"))
    })
}

/// Refuses parameters that the fixed ones cannot be added to.
pub fn check_parameters(preset: &Preset, parameters: &Tree) -> Result<(), CallError> {
    let refuse = |field, problem| {
        let error = CallError::for_field(Code::SCHEMA_VIOLATION, field, problem);
        Err(error.with_detail("side", Side::Parameters.as_str()))
    };
    let Tree::Object(fields) = parameters else {
        return refuse("parameters", "must be an object");
    };
    let mut fixed = preset.parameters.keys();
    match fixed.find(|name| fields.contains_key(*name)) {
        Some(name) => refuse(name, "is fixed by this preset: leave it out"),
        None => Ok(()),
    }
}
