//! Answers questions about a schema in an API description, however it is composed from `$ref`, `allOf`, `anyOf` and `oneOf`. A broken reference is ignored here, and reported when the schema is converted.

use indexmap::IndexMap;
use serde_json::Value;

use super::references::{Documents, entries, items};

/// Bounds the subschemas that are read for one answer, since references may form a cycle.
const MAX_SUBSCHEMAS: usize = 2000;
const MAX_DEPTH: usize = 32;

/// A set of JSON types, one bit each. Null is not among them.
pub(super) type Types = u8;
pub(super) const TEXT: Types = 1;
pub(super) const NUMBER: Types = 2;
pub(super) const BOOLEAN: Types = 4;
pub(super) const LIST: Types = 8;
pub(super) const OBJECT: Types = 16;
pub(super) const ANY: Types = 31;

/// Each property's name, with every schema that describes it.
pub(super) type Properties<'a> = IndexMap<&'a str, Vec<&'a Value>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    /// The subschemas that apply to every value.
    Certain,
    /// Also the subschemas that apply in only one branch of an `anyOf` or `oneOf`.
    Possible,
}

impl Documents {
    /// Returns these schemas, and the others that describe the same value.
    pub(super) fn parts<'a>(&'a self, schemas: &[&'a Value], reach: Reach) -> Vec<&'a Value> {
        let mut parts = schemas.to_vec();
        let mut next = 0;
        while let Some(schema) = parts.get(next).copied().filter(|_| next < MAX_SUBSCHEMAS) {
            let choices = choices(schema).flatten().filter(|_| reach == Reach::Possible);
            for part in self.conjuncts(schema).chain(choices) {
                if !parts.iter().any(|known| std::ptr::eq(*known, part)) {
                    parts.push(part);
                }
            }
            next += 1;
        }
        parts
    }

    pub(super) fn properties<'a>(&'a self, schemas: &[&'a Value], reach: Reach) -> Properties<'a> {
        let mut properties = Properties::new();
        for part in self.parts(schemas, reach) {
            for (name, schema) in self.resolve(&part["properties"]).into_iter().flat_map(entries) {
                properties.entry(name.as_str()).or_default().push(schema);
            }
        }
        properties
    }

    /// The types that any of `schemas` allows.
    pub(super) fn types(&self, schemas: &[&Value]) -> Types {
        let mut budget = MAX_SUBSCHEMAS;
        schemas.iter().fold(0, |types, schema| types | self.types_within(schema, 0, &mut budget))
    }

    pub(super) fn is_read_only(&self, schemas: &[&Value]) -> bool {
        let is_marked = |part: &&Value| part["readOnly"] == true;
        let is_marked_or_null =
            |branch: &Value| branch["type"] == "null" || self.parts(&[branch], Reach::Certain).iter().any(is_marked);
        self.parts(schemas, Reach::Certain)
            .iter()
            .any(|part| is_marked(part) || choices(part).any(|branches| branches.iter().all(is_marked_or_null)))
    }

    /// Whether the value may be a file, or a list of files.
    pub(super) fn may_hold_file(&self, schemas: &[&Value]) -> bool {
        let parts = self.parts(schemas, Reach::Possible);
        let of_items: Vec<_> = parts.iter().filter_map(|part| part.get("items")).collect();
        parts.into_iter().chain(self.parts(&of_items, Reach::Possible)).any(is_file)
    }

    fn conjuncts<'a>(&'a self, schema: &'a Value) -> impl Iterator<Item = &'a Value> {
        let target = schema["$ref"].as_str().and_then(|reference| self.target(reference).ok());
        target.into_iter().chain(items(&schema["allOf"]))
    }

    fn types_within(&self, schema: &Value, depth: usize, budget: &mut usize) -> Types {
        if depth == MAX_DEPTH || *budget == 0 {
            return ANY;
        }
        *budget -= 1;
        let mut types = match &schema["type"] {
            Value::Array(names) => names.iter().fold(0, |types, name| types | named(name)),
            Value::Null if schema.get("properties").is_some() => OBJECT,
            Value::Null if schema.get("items").is_some() => LIST,
            name => named(name),
        };
        for part in self.conjuncts(schema) {
            types &= self.types_within(part, depth + 1, budget);
        }
        for branches in choices(schema) {
            types &= branches.iter().fold(0, |types, branch| types | self.types_within(branch, depth + 1, budget));
        }
        types
    }
}

/// Whether this one schema describes a file's content, as Swagger 2.0, OpenAPI 3.0 or OpenAPI 3.1 says it.
pub(super) fn is_file(schema: &Value) -> bool {
    let has_media_type = schema["contentMediaType"].is_string() && schema["contentEncoding"].is_null();
    schema["type"] == "file" || schema["format"] == "binary" || has_media_type
}

/// Returns the branches of the schema's `anyOf` and of its `oneOf`.
fn choices(schema: &Value) -> impl Iterator<Item = &[Value]> {
    [items(&schema["anyOf"]), items(&schema["oneOf"])].into_iter().filter(|branches| !branches.is_empty())
}

fn named(name: &Value) -> Types {
    match name.as_str() {
        Some("null") => 0,
        Some("string" | "file") => TEXT,
        Some("integer" | "number") => NUMBER,
        Some("boolean") => BOOLEAN,
        Some("array") => LIST,
        Some("object") => OBJECT,
        _ => ANY,
    }
}
