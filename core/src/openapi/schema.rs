//! Makes a description's schemas into one JSON Schema of what a request may hold. What they refer
//! to goes under `$defs`, so nothing is inlined and recursion survives.

use std::collections::{BTreeSet, HashSet};

use indexmap::IndexMap;
use serde_json::{Map, Value, json};
use toolbus_schemas::excerpt;

use super::ApiDescription;
use super::outline::{Applicability, is_file};
use super::references::{entries, items};
use crate::validation::Schema;

const MAX_DEFINITIONS: usize = 5000;
/// The keywords that hold a single subschema.
const SINGLE_SCHEMA_KEYWORDS: [&str; 12] = [
    "items",
    "additionalItems",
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
const SCHEMA_LIST_KEYWORDS: [&str; 4] = ["allOf", "anyOf", "oneOf", "prefixItems"];
const SCHEMA_MAP_KEYWORDS: [&str; 4] = [
    "properties",
    "patternProperties",
    "dependentSchemas",
    "dependencies",
];
/// These keywords do not constrain a request's value. Every `$` keyword except `$ref` is dropped
/// too, since references are already resolved.
const DROPPED_KEYWORDS: [&str; 8] = [
    "nullable",
    "discriminator",
    "xml",
    "externalDocs",
    "example",
    "examples",
    "definitions",
    "id",
];

/// Where a value stands in a request, which decides whether it can be a file.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) enum ValuePosition {
    #[default]
    Data,
    Multipart,
    Part,
}

/// What a subschema must know of the schemas around it.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Context {
    position: ValuePosition,
    /// The properties of this object that only replies hold.
    read_only: BTreeSet<String>,
}

impl Context {
    /// The context of the subschemas under a keyword.
    fn under(&self, keyword: &str) -> Self {
        match (keyword, self.position) {
            ("allOf" | "anyOf" | "oneOf" | "then" | "else", _) => self.clone(),
            (
                "properties" | "patternProperties" | "additionalProperties",
                ValuePosition::Multipart,
            )
            | ("items", ValuePosition::Part) => Self {
                position: ValuePosition::Part,
                ..Self::default()
            },
            _ => Self::default(),
        }
    }
}

pub(super) struct SchemaConverter<'d> {
    description: &'d ApiDescription<'d>,
    /// Each reference seen so far, with its name under `$defs`.
    definition_names: IndexMap<(String, Context), String>,
    taken_names: HashSet<String>,
    pub notes: BTreeSet<String>,
}

pub(super) fn artifact_schema() -> Value {
    json!({
        "type": "object",
        "description": "A file, as an artifact's reference.",
        "required": ["$artifact"],
    })
}

impl<'d> SchemaConverter<'d> {
    pub(super) fn new(description: &'d ApiDescription<'d>) -> Self {
        Self {
            description,
            definition_names: IndexMap::new(),
            taken_names: HashSet::new(),
            notes: BTreeSet::new(),
        }
    }

    pub(super) fn convert(
        &mut self,
        source: &Value,
        position: ValuePosition,
    ) -> Result<Value, String> {
        self.convert_subschema(
            source,
            &Context {
                position,
                ..Context::default()
            },
        )
    }

    /// The `$defs` for everything converted so far.
    pub(super) fn definitions(&mut self) -> Result<Map<String, Value>, String> {
        let documents = &self.description.documents;
        let mut definitions = Map::new();
        while let Some((key, name)) = self.definition_names.get_index(definitions.len()) {
            if definitions.len() == MAX_DEFINITIONS {
                return Err(format!("it refers to over {MAX_DEFINITIONS} schemas"));
            }
            let name = name.clone();
            let (reference, context) = key.clone();
            let target = documents.target(&reference)?;
            documents.resolve(target)?;
            definitions.insert(name, self.convert_subschema(target, &context)?);
        }
        Ok(definitions)
    }

    fn convert_subschema(&mut self, source: &Value, outer: &Context) -> Result<Value, String> {
        match source {
            Value::Object(_) => {}
            Value::Null => return Ok(json!({})),
            Value::Bool(_) => return Ok(source.clone()),
            _ => {
                return Err(format!(
                    "it has {} where a schema belongs",
                    excerpt(&source.to_string(), 60)
                ));
            }
        }
        if outer.position == ValuePosition::Part && is_file(source) {
            return Ok(self.file_schema(source));
        }
        let mut context = outer.clone();
        if ["properties", "required", "allOf", "anyOf", "oneOf"]
            .iter()
            .any(|keyword| source.get(keyword).is_some())
        {
            context
                .read_only
                .extend(self.read_only_properties(source, Applicability::Certain));
        }
        let mut schema = json!({});
        for (keyword, value) in entries(source) {
            if let Some(value) = self.convert_keyword(keyword, value, source, &context)? {
                schema[modern_keyword(keyword, source)] = value;
            }
        }
        if source["format"] == "password" {
            schema["x-sensitive"] = true.into();
        }
        // OpenAPI 2.0 has no choices, so Kubernetes says this with a format.
        if source["format"] == "int-or-string" && source["type"] == "string" {
            schema["type"] = json!(["string", "integer"]);
        }
        let is_nullable = source["nullable"] == true || source["x-nullable"] == true;
        Ok(if is_nullable { or_null(schema) } else { schema })
    }

    /// Converts the value of one keyword of `source` to JSON Schema. Returns `None` if the keyword
    /// is dropped.
    fn convert_keyword(
        &mut self,
        keyword: &str,
        value: &Value,
        source: &Value,
        context: &Context,
    ) -> Result<Option<Value>, String> {
        let documents = &self.description.documents;
        Ok(match (keyword, value) {
            ("$ref", Value::String(reference)) => {
                Some(format!("#/$defs/{}", self.definition_name(reference, context)?).into())
            }
            ("const" | "default" | "x-sensitive", _) => Some(value.clone()),
            _ if value.is_null()
                || DROPPED_KEYWORDS.contains(&keyword)
                || keyword.starts_with('$')
                || keyword.starts_with("x-") =>
            {
                None
            }
            ("description" | "title", _) => documents.resolve_text(value).map(Value::from),
            _ if SCHEMA_LIST_KEYWORDS.contains(&keyword)
                || (keyword == "items" && value.is_array()) =>
            {
                let inner = context.under(keyword);
                let converted = documents
                    .resolve_list(value, keyword)?
                    .iter()
                    .map(|item| self.convert_subschema(item, &inner));
                Some(converted.collect::<Result<_, _>>()?)
            }
            _ if SINGLE_SCHEMA_KEYWORDS.contains(&keyword) => {
                Some(self.convert_subschema(value, &context.under(keyword))?)
            }
            _ if SCHEMA_MAP_KEYWORDS.contains(&keyword) => {
                let inner = context.under(keyword);
                let mut named = Map::new();
                for (name, each) in entries(documents.resolve(value)?) {
                    if keyword == "dependencies" && each.is_array() {
                        named.insert(name.clone(), each.clone());
                    } else if keyword != "properties" || !context.read_only.contains(name) {
                        named.insert(name.clone(), self.convert_subschema(each, &inner)?);
                    }
                }
                Some(named.into())
            }
            ("required", Value::Bool(_)) => None,
            ("required", _) => {
                let in_a_branch = self.read_only_properties(source, Applicability::Possible);
                let mut seen = HashSet::new();
                let names = documents
                    .resolve_list(value, keyword)?
                    .iter()
                    .filter_map(Value::as_str);
                let sent = names.filter(|name| {
                    !context.read_only.contains(*name) && !in_a_branch.contains(*name)
                });
                Some(sent.filter(|name| seen.insert(*name)).collect())
            }
            ("enum", _) => Some(documents.resolve_list(value, keyword)?.into()),
            ("exclusiveMinimum", Value::Bool(is_set)) => {
                source.get("minimum").filter(|_| *is_set).cloned()
            }
            ("exclusiveMaximum", Value::Bool(is_set)) => {
                source.get("maximum").filter(|_| *is_set).cloned()
            }
            ("minimum" | "maximum", Value::String(bound)) if bound.ends_with(".inf") => None,
            ("pattern", Value::String(pattern)) if !self.compiles(pattern) => {
                let shown = excerpt(pattern, 100);
                self.notes.insert(format!(
                    "the pattern `{shown}` does not compile, so only the API checks it"
                ));
                None
            }
            _ => Some(value.clone()),
        })
    }

    fn file_schema(&self, source: &Value) -> Value {
        let is_text = source["contentMediaType"]
            .as_str()
            .is_some_and(|kind| kind.starts_with("text/") || kind.ends_with("json"));
        let mut schema = if is_text {
            json!({"anyOf": [{"type": "string"}, artifact_schema()]})
        } else {
            artifact_schema()
        };
        if let Some(about) = self
            .description
            .documents
            .resolve_text(&source["description"])
        {
            schema["description"] =
                format!("{about}\n\nGive a file as an artifact's reference.").into();
        }
        schema
    }

    fn read_only_properties(&self, source: &Value, reach: Applicability) -> BTreeSet<String> {
        let documents = &self.description.documents;
        let properties = documents.properties(&[source], reach).into_iter();
        properties
            .filter(|(_, schemas)| documents.is_read_only(schemas))
            .map(|(name, _)| name.to_owned())
            .collect()
    }

    fn compiles(&self, pattern: &str) -> bool {
        let mut known = self.description.patterns.borrow_mut();
        *known
            .entry(pattern.to_owned())
            .or_insert_with(|| Schema::compile(&json!({"pattern": pattern})).is_ok())
    }

    /// Returns a reference's name under `$defs`. A schema gets a second definition only if its
    /// context changes it.
    fn definition_name(&mut self, reference: &str, context: &Context) -> Result<String, String> {
        let mut context = context.clone();
        if !context.read_only.is_empty() {
            let documents = &self.description.documents;
            let target = documents.target(reference)?;
            let own = self.read_only_properties(target, Applicability::Certain);
            let parts = documents.applicable_schemas(&[target], Applicability::Possible);
            let mentions = |part: &Value, name: &str| {
                part["properties"].get(name).is_some()
                    || items(&part["required"]).iter().any(|each| each == name)
            };
            context.read_only.retain(|name| {
                !own.contains(name) && parts.iter().any(|part| mentions(part, name))
            });
        }
        let key = (reference.to_owned(), context);
        if let Some(name) = self.definition_names.get(&key) {
            return Ok(name.clone());
        }
        let last = reference
            .trim_end_matches('#')
            .rsplit(['/', '#'])
            .next()
            .unwrap_or_default();
        let last = [".yaml", ".yml", ".json"]
            .iter()
            .find_map(|end| last.strip_suffix(end))
            .unwrap_or(last);
        let mut name = last.replace(
            |letter: char| !letter.is_ascii_alphanumeric() && letter != '-',
            "_",
        );
        while name.is_empty() || !self.taken_names.insert(name.clone()) {
            name.push('_');
        }
        self.definition_names.insert(key, name.clone());
        Ok(name)
    }
}

/// Returns the equivalent keyword of JSON Schema 2020-12.
fn modern_keyword<'w>(keyword: &'w str, source: &Value) -> &'w str {
    match keyword {
        "items" if source["items"].is_array() => "prefixItems",
        "additionalItems" if source["items"].is_array() => "items",
        // A discriminator picks the branch, so the branches may overlap, and in practice they do.
        "oneOf" if source.get("discriminator").is_some() && source.get("anyOf").is_none() => {
            "anyOf"
        }
        _ => keyword,
    }
}

fn or_null(mut schema: Value) -> Value {
    let is_simple = !["$ref", "allOf", "anyOf", "oneOf", "const"]
        .iter()
        .any(|keyword| schema.get(keyword).is_some());
    let Some(kind) = schema
        .get("type")
        .filter(|kind| kind.is_string() && is_simple)
        .cloned()
    else {
        return json!({"anyOf": [schema, {"type": "null"}]});
    };
    if kind != "null" {
        schema["type"] = json!([kind, "null"]);
    }
    if let Some(Value::Array(values)) = schema.get_mut("enum")
        && !values.contains(&Value::Null)
    {
        values.push(Value::Null);
    }
    schema
}
