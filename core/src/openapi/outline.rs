//! Answers questions about a schema in an API description, however it is composed from `$ref`,
//! `allOf`, `anyOf` and `oneOf`. A broken reference is ignored here, and reported when the schema
//! is converted.

use indexmap::IndexMap;
use serde_json::Value;

use super::references::{Documents, entries, items};

/// Bounds the subschemas that are read for one answer, since references may form a cycle.
const MAX_SUBSCHEMAS: usize = 2000;
const MAX_DEPTH: usize = 32;

/// A set of JSON types, one bit each. Null is not among them.
pub(super) type TypeSet = u8;
pub(super) const TEXT: TypeSet = 1;
pub(super) const NUMBER: TypeSet = 2;
pub(super) const BOOLEAN: TypeSet = 4;
pub(super) const LIST: TypeSet = 8;
pub(super) const OBJECT: TypeSet = 16;
pub(super) const ANY: TypeSet = 31;

/// Each property's name, with every schema that describes it.
pub(super) type Properties<'a> = IndexMap<&'a str, Vec<&'a Value>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Applicability {
    /// The subschemas that apply to every value.
    Certain,
    /// Also the subschemas that apply in only one branch of an `anyOf` or `oneOf`.
    Possible,
}

impl Documents {
    /// Returns these schemas, and the others that describe the same value.
    pub(super) fn applicable_schemas<'a>(
        &'a self,
        schemas: &[&'a Value],
        reach: Applicability,
    ) -> Vec<&'a Value> {
        let mut parts = schemas.to_vec();
        let mut next = 0;
        while let Some(schema) = parts.get(next).copied().filter(|_| next < MAX_SUBSCHEMAS) {
            let choices = choice_branches(schema)
                .flatten()
                .filter(|_| reach == Applicability::Possible);
            for part in self.ref_and_all_of_schemas(schema).chain(choices) {
                if !parts.iter().any(|known| std::ptr::eq(*known, part)) {
                    parts.push(part);
                }
            }
            next += 1;
        }
        parts
    }

    pub(super) fn properties<'a>(
        &'a self,
        schemas: &[&'a Value],
        reach: Applicability,
    ) -> Properties<'a> {
        let mut properties = Properties::new();
        for part in self.applicable_schemas(schemas, reach) {
            for (name, schema) in self
                .resolve(&part["properties"])
                .into_iter()
                .flat_map(entries)
            {
                properties.entry(name.as_str()).or_default().push(schema);
            }
        }
        properties
    }

    /// The types that any of `schemas` allows.
    pub(super) fn allowed_types(&self, schemas: &[&Value]) -> TypeSet {
        let mut budget = MAX_SUBSCHEMAS;
        schemas.iter().fold(0, |types, schema| {
            types | self.allowed_types_bounded(schema, 0, &mut budget)
        })
    }

    pub(super) fn is_read_only(&self, schemas: &[&Value]) -> bool {
        let is_marked = |part: &&Value| part["readOnly"] == true;
        let is_marked_or_null = |branch: &Value| {
            branch["type"] == "null"
                || self
                    .applicable_schemas(&[branch], Applicability::Certain)
                    .iter()
                    .any(is_marked)
        };
        self.applicable_schemas(schemas, Applicability::Certain)
            .iter()
            .any(|part| {
                is_marked(part)
                    || choice_branches(part).any(|branches| branches.iter().all(is_marked_or_null))
            })
    }

    /// Whether the value may be a file, or a list of files.
    pub(super) fn may_hold_file(&self, schemas: &[&Value]) -> bool {
        let parts = self.applicable_schemas(schemas, Applicability::Possible);
        let of_items: Vec<_> = parts.iter().filter_map(|part| part.get("items")).collect();
        parts
            .into_iter()
            .chain(self.applicable_schemas(&of_items, Applicability::Possible))
            .any(is_file)
    }

    fn ref_and_all_of_schemas<'a>(&'a self, schema: &'a Value) -> impl Iterator<Item = &'a Value> {
        let target = schema["$ref"]
            .as_str()
            .and_then(|reference| self.target(reference).ok());
        target.into_iter().chain(items(&schema["allOf"]))
    }

    fn allowed_types_bounded(&self, schema: &Value, depth: usize, budget: &mut usize) -> TypeSet {
        if depth == MAX_DEPTH || *budget == 0 {
            return ANY;
        }
        *budget -= 1;
        let mut types = match &schema["type"] {
            Value::Array(names) => names
                .iter()
                .fold(0, |types, name| types | types_for_name(name)),
            Value::Null if schema.get("properties").is_some() => OBJECT,
            Value::Null if schema.get("items").is_some() => LIST,
            name => types_for_name(name),
        };
        for part in self.ref_and_all_of_schemas(schema) {
            types &= self.allowed_types_bounded(part, depth + 1, budget);
        }
        for branches in choice_branches(schema) {
            types &= branches.iter().fold(0, |types, branch| {
                types | self.allowed_types_bounded(branch, depth + 1, budget)
            });
        }
        types
    }
}

/// Whether this one schema describes a file's content, as Swagger 2.0, OpenAPI 3.0 or OpenAPI 3.1
/// says it.
pub(super) fn is_file(schema: &Value) -> bool {
    let has_media_type =
        schema["contentMediaType"].is_string() && schema["contentEncoding"].is_null();
    schema["type"] == "file" || schema["format"] == "binary" || has_media_type
}

/// Returns the branches of the schema's `anyOf` and of its `oneOf`.
fn choice_branches(schema: &Value) -> impl Iterator<Item = &[Value]> {
    [items(&schema["anyOf"]), items(&schema["oneOf"])]
        .into_iter()
        .filter(|branches| !branches.is_empty())
}

fn types_for_name(name: &Value) -> TypeSet {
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
