//! Makes a description's schemas into one JSON Schema that stands alone. What they refer to goes under `$defs`, so
//! nothing is inlined and recursion survives.

use indexmap::IndexMap;
use serde_json::{Map, Value, json};

use super::Description;

const OF_ONE: [&str; 11] = [
    "items",
    "additionalProperties",
    "not",
    "if",
    "then",
    "else",
    "contains",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
    "contentSchema",
];
const OF_A_LIST: [&str; 4] = ["allOf", "anyOf", "oneOf", "prefixItems"];
const OF_NAMED: [&str; 3] = ["properties", "patternProperties", "dependentSchemas"];
/// They say nothing about a value, or would change what a reference means.
const DROPPED: [&str; 9] =
    ["nullable", "discriminator", "xml", "externalDocs", "example", "examples", "$id", "$schema", "$defs"];

pub(super) struct Schemas<'d, 'a> {
    pub description: &'d Description<'a>,
    /// Each reference that has been met, with its name under `$defs`.
    met: IndexMap<&'a str, String>,
}

pub(super) fn artifact() -> Value {
    json!({"type": "object", "description": "A file, as an artifact's reference.", "required": ["$artifact"]})
}

impl<'d, 'a> Schemas<'d, 'a> {
    pub(super) fn new(description: &'d Description<'a>) -> Self {
        Self { description, met: IndexMap::new() }
    }

    /// The `$defs` for everything converted so far.
    pub(super) fn finish(mut self) -> Result<Map<String, Value>, String> {
        let mut definitions = Map::new();
        while let Some((reference, name)) =
            self.met.get_index(definitions.len()).map(|(reference, name)| (*reference, name.clone()))
        {
            definitions.insert(name, self.convert(self.description.target(reference)?)?);
        }
        Ok(definitions)
    }

    pub(super) fn convert(&mut self, source: &'a Value) -> Result<Value, String> {
        let Some(fields) = source.as_object() else {
            return Ok(if source.is_boolean() { source.clone() } else { json!({}) });
        };
        let is_text = |kind: &str| kind.starts_with("text/") || kind.ends_with("json");
        let is_file = source["contentMediaType"].as_str().is_some_and(|kind| !is_text(kind))
            && source["contentEncoding"].is_null();
        if is_file || source["format"] == "binary" {
            return Ok(artifact());
        }
        let mut schema = json!({});
        for (word, value) in fields.iter().filter(|(word, _)| {
            !DROPPED.contains(&word.as_str()) && (!word.starts_with("x-") || *word == "x-sensitive")
        }) {
            schema[word] = match (word.as_str(), value) {
                ("$ref", Value::String(reference)) => format!("#/$defs/{}", self.name(reference)).into(),
                (word, _) if OF_ONE.contains(&word) => self.convert(value)?,
                (word, Value::Array(items)) if OF_A_LIST.contains(&word) => {
                    items.iter().map(|item| self.convert(item)).collect::<Result<_, _>>()?
                }
                (word, Value::Object(named)) if OF_NAMED.contains(&word) => named
                    .iter()
                    .map(|(name, each)| Ok((name.clone(), self.convert(each)?)))
                    .collect::<Result<_, String>>()?,
                // A request need not hold what only replies do.
                ("required", Value::Array(names)) => {
                    let is_sent = |name: &&Value| {
                        self.description
                            .resolve(&source["properties"][name.as_str().unwrap_or_default()])
                            .is_ok_and(|field| field["readOnly"] != true)
                    };
                    names.iter().filter(is_sent).cloned().collect()
                }
                ("required", _) | ("exclusiveMinimum" | "exclusiveMaximum", Value::Bool(false)) => continue,
                ("exclusiveMinimum" | "exclusiveMaximum", Value::Bool(true)) => {
                    let Some(bound) = source.get(word.replace("exclusiveM", "m")) else { continue };
                    bound.clone()
                }
                _ => value.clone(),
            };
        }
        if source["format"] == "password" {
            schema["x-sensitive"] = true.into();
        }
        Ok(if source["nullable"] == true { or_null(schema) } else { schema })
    }

    fn name(&mut self, reference: &'a str) -> String {
        if let Some(name) = self.met.get(reference) {
            return name.clone();
        }
        let last = reference.rsplit('/').next().unwrap_or_default();
        let mut name = last.replace(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-', "_");
        while self.met.values().any(|taken| *taken == name) {
            name.push('_');
        }
        self.met.insert(reference, name.clone());
        name
    }
}

fn or_null(mut schema: Value) -> Value {
    let is_simple = !["$ref", "allOf", "anyOf", "oneOf"].iter().any(|word| schema.get(word).is_some());
    let Some(kind) = schema.get("type").filter(|kind| kind.is_string() && is_simple).cloned() else {
        return json!({"anyOf": [schema, {"type": "null"}]});
    };
    schema["type"] = json!([kind, "null"]);
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.extend((!values.contains(&Value::Null)).then_some(Value::Null));
    }
    schema
}
