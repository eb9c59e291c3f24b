//! Gives an alias to each property key that a model API rejects, such as `$top`, and restores the
//! original keys in a model's arguments.
//!
//! The aliases are derived from the schema alone, so nothing is stored between listing a tool and
//! calling it.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde_json::{Map, Value};
use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::MAX_JSON_DEPTH;
use toolbus_schemas::model_api::Format;
use toolbus_schemas::{CallError, Code, Json, excerpt};

use super::schema::{
    add_to_description, includes_type, keyword_items, resolve, subschemas,
    targets_outside_definitions, visit_mut,
};

const MAX_KEY_BYTES: usize = 64;
/// Leaves room for a number that tells two aliases apart.
const MAX_STEM_BYTES: usize = 56;
/// Keywords whose value is an object with a property's key as each key.
const KEYED_BY_PROPERTY: [&str; 4] = [
    "properties",
    "dependentRequired",
    "dependentSchemas",
    "dependencies",
];

/// The aliases of one schema. Each differs from every other key that the schema declares anywhere.
#[derive(Default)]
pub(super) struct Aliases {
    by_key: HashMap<String, String>,
    by_alias: HashMap<String, String>,
}

impl Aliases {
    pub(super) fn of(schema: &Value, format: Format) -> Self {
        let parts =
            std::iter::once(schema).chain(targets_outside_definitions(schema).into_values());
        let keys: BTreeSet<_> = parts.flat_map(subschemas).flat_map(declared_keys).collect();
        let mut aliases = Self::default();
        let mut uses_of_stem = HashMap::<String, usize>::new();
        for key in keys.iter().filter(|key| !is_accepted(key, format)) {
            let stem = alias_stem(key, format);
            let uses = uses_of_stem.entry(stem.clone()).or_default();
            let alias = loop {
                *uses += 1;
                let alias = if *uses == 1 {
                    stem.clone()
                } else {
                    format!("{stem}_{uses}")
                };
                if !keys.contains(alias.as_str()) && !aliases.by_alias.contains_key(&alias) {
                    break alias;
                }
            };
            aliases.by_key.insert((*key).to_owned(), alias.clone());
            aliases.by_alias.insert(alias, (*key).to_owned());
        }
        aliases
    }

    /// Puts the aliases into the schema. Errors name the original keys, so each description
    /// mentions the original too.
    pub(super) fn apply(&self, schema: &mut Value) {
        if self.by_key.is_empty() {
            return;
        }
        visit_mut(schema, &mut |keywords| {
            if let Some(required) = keywords.get_mut("required") {
                self.rename_keys_in_list(required);
            }
            for keyword in KEYED_BY_PROPERTY {
                if let Some(Value::Object(fields)) = keywords.get_mut(keyword) {
                    *fields = self.rename_fields(std::mem::take(fields));
                }
            }
        });
    }

    fn rename_fields(&self, fields: Map<String, Value>) -> Map<String, Value> {
        let mut renamed = Map::new();
        for (key, mut field) in fields {
            self.rename_keys_in_list(&mut field);
            let alias = self.by_key.get(&key);
            if let (Some(_), Value::Object(keywords)) = (alias, &mut field) {
                add_to_description(keywords, &format!("The tool calls this `{key}`."));
            }
            renamed.insert(alias.cloned().unwrap_or(key), field);
        }
        renamed
    }

    fn rename_keys_in_list(&self, keys: &mut Value) {
        for key in keys.as_array_mut().into_iter().flatten() {
            if let Some(alias) = key.as_str().and_then(|key| self.by_key.get(key)) {
                *key = alias.as_str().into();
            }
        }
    }

    /// Replaces aliases with the original keys, but only where the schema declares the key, so a
    /// free-form object is left alone.
    pub(super) fn restore(&self, schema: &Value, arguments: &Json) -> Result<Json, CallError> {
        if self.by_alias.is_empty() {
            return Ok(arguments.clone());
        }
        // Admission rejects arguments that cannot be parsed, and says why.
        let Ok(mut tree) = arguments.tree() else {
            return Ok(arguments.clone());
        };
        let has_name = |part: &&Value| {
            ["$id", "$anchor", "$dynamicAnchor"]
                .iter()
                .any(|word| part.get(word).is_some())
        };
        let named = subschemas(schema).into_iter().filter(has_name).collect();
        Restorer {
            aliases: self,
            root: schema,
            named,
        }
        .restore(vec![schema], &mut tree, 0)?;
        Ok(tree.to_json())
    }
}

fn declared_keys(schema: &Value) -> impl Iterator<Item = &str> {
    let properties = schema["properties"]
        .as_object()
        .into_iter()
        .flat_map(Map::keys)
        .map(String::as_str);
    properties.chain(
        keyword_items(schema, "required")
            .iter()
            .filter_map(Value::as_str),
    )
}

/// OpenAI has no rule for keys, but OpenAI-compatible gateways also serve Anthropic's models, so
/// Anthropic's rule is applied.
fn is_accepted_letter(letter: char, format: Format) -> bool {
    letter.is_ascii_alphanumeric()
        || letter == '_'
        || (format != Format::Gemini && ".-".contains(letter))
}

fn has_valid_start(key: &str, format: Format) -> bool {
    format != Format::Gemini || !key.starts_with(|letter: char| letter.is_ascii_digit())
}

fn is_accepted(key: &str, format: Format) -> bool {
    (1..=MAX_KEY_BYTES).contains(&key.len())
        && key.chars().all(|letter| is_accepted_letter(letter, format))
        && has_valid_start(key, format)
}

/// The key's words, joined by `_`. A comparison is spelled out, since it alone tells `Sent<` from
/// `Sent>`.
fn alias_stem(key: &str, format: Format) -> String {
    let spelled = key
        .replace('<', " lt ")
        .replace('>', " gt ")
        .replace('!', " not ")
        .replace('=', " eq ");
    let words = spelled
        .split(|letter| !is_accepted_letter(letter, format))
        .filter(|word| !word.is_empty());
    let mut stem = words.collect::<Vec<_>>().join("_");
    if stem.is_empty() || !has_valid_start(&stem, format) {
        stem.insert_str(0, "field");
    }
    stem.truncate(MAX_STEM_BYTES);
    stem
}

struct Restorer<'a> {
    aliases: &'a Aliases,
    root: &'a Value,
    /// The subschemas that have an `$id` or an anchor, by which a reference can reach them.
    named: Vec<&'a Value>,
}

impl<'a> Restorer<'a> {
    fn restore(
        &self,
        schemas: Vec<&'a Value>,
        value: &mut Tree,
        depth: usize,
    ) -> Result<(), CallError> {
        if schemas.is_empty() || depth > MAX_JSON_DEPTH {
            return Ok(());
        }
        match value {
            Tree::Object(fields) => {
                let schemas = self.with_branches(schemas);
                for (given, mut field) in std::mem::take(fields) {
                    let is_declared = |key: &&String| {
                        schemas
                            .iter()
                            .any(|schema| declared_keys(schema).any(|each| each == *key))
                    };
                    let key = self
                        .aliases
                        .by_alias
                        .get(&given)
                        .filter(is_declared)
                        .cloned()
                        .unwrap_or(given);
                    let inner = schemas
                        .iter()
                        .flat_map(|schema| field_schemas(schema, &key))
                        .collect();
                    self.restore(inner, &mut field, depth + 1)?;
                    if fields.contains_key(&key) {
                        let problem =
                            format!("give {:?} under two names: give it once", excerpt(&key, 80));
                        return Err(CallError::for_field(
                            Code::SCHEMA_VIOLATION,
                            "parameters",
                            problem,
                        ));
                    }
                    fields.insert(key, field);
                }
            }
            Tree::Array(items) => {
                let schemas = self.with_branches(schemas);
                for (index, item) in items.iter_mut().enumerate() {
                    let inner = schemas
                        .iter()
                        .flat_map(|schema| item_schemas(schema, index))
                        .collect();
                    self.restore(inner, item, depth + 1)?;
                }
            }
            // A model may write an object as text, which admission repairs. So its keys must be the
            // tool's own too.
            Tree::String(text) if text.trim_start().starts_with(['{', '[']) => {
                let schemas = self.with_branches(schemas);
                let allows = |name| {
                    schemas
                        .iter()
                        .any(|schema| includes_type(&schema["type"], name))
                };
                if !allows("string")
                    && (allows("object") || allows("array"))
                    && let Some(written) =
                        text.parse::<Json>().ok().and_then(|json| json.tree().ok())
                {
                    let mut restored = written.clone();
                    self.restore(schemas, &mut restored, depth + 1)?;
                    if restored != written {
                        *text = restored.to_json().as_str().to_owned();
                    }
                }
            }
            Tree::Null | Tree::Bool(_) | Tree::Number(_) | Tree::String(_) => {}
        }
        Ok(())
    }

    /// Returns these schemas, and every other that may describe the same value.
    fn with_branches(&self, mut pending: Vec<&'a Value>) -> Vec<&'a Value> {
        let mut found = Vec::new();
        let mut seen = HashSet::new();
        while let Some(schema) = pending.pop() {
            if !seen.insert(std::ptr::from_ref(schema)) {
                continue;
            }
            found.push(schema);
            for reference in ["$ref", "$dynamicRef"]
                .iter()
                .filter_map(|keyword| schema[keyword].as_str())
            {
                match resolve(self.root, reference) {
                    Some(target) => pending.push(target),
                    None => pending.extend(&self.named),
                }
            }
            pending.extend(crate::schema_marks::branches(schema));
        }
        found
    }
}

fn field_schemas<'a>(schema: &'a Value, key: &str) -> Vec<&'a Value> {
    if let Some(declared) = schema["properties"].get(key) {
        return vec![declared];
    }
    let by_pattern = schema["patternProperties"]
        .as_object()
        .into_iter()
        .flat_map(Map::values);
    by_pattern
        .chain(schema.get("additionalProperties"))
        .chain(schema.get("unevaluatedProperties"))
        .collect()
}

fn item_schemas(schema: &Value, index: usize) -> Vec<&Value> {
    if let Some(by_position) = keyword_items(schema, "prefixItems")
        .get(index)
        .or(keyword_items(schema, "items").get(index))
    {
        return vec![by_position];
    }
    let keywords = ["items", "additionalItems", "unevaluatedItems", "contains"];
    keywords
        .iter()
        .filter_map(|keyword| schema.get(keyword))
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::any_tree;

    fn restored(schema: &Value, arguments: &str) -> Result<String, Code> {
        let restored =
            Aliases::of(schema, Format::Anthropic).restore(schema, &arguments.parse().unwrap());
        restored
            .map(|json| json.as_str().to_owned())
            .map_err(|error| error.code)
    }

    #[test]
    fn an_alias_reads_like_its_key() {
        let keys = [
            "Sent",
            "Sent<",
            "Sent>",
            "$top",
            "top",
            "filter[id]",
            "a.b-c",
            "名前",
            "2fa",
        ];
        let schema = json!({"type": "object", "required": keys});
        for (format, pointer, expected) in [
            (
                Format::Anthropic,
                "/input_schema",
                "Sent Sent_lt Sent_gt top_2 top filter_id a.b-c field 2fa",
            ),
            (
                Format::Gemini,
                "/parametersJsonSchema",
                "Sent Sent_lt Sent_gt top_2 top filter_id a_b_c field field2fa",
            ),
        ] {
            let tool = crate::model_api::build_definition(format, "t", "Lists.", schema.clone());
            assert_eq!(
                tool.pointer(pointer).unwrap()["required"],
                json!(expected.split(' ').collect::<Vec<_>>())
            );
        }
    }

    #[test]
    fn an_alias_is_turned_back_only_where_the_schema_declares_its_key() {
        let schema = json!({
            "properties": {
                "$top": {},
                "labels": {"type": "object"},
                "note": {"type": "string"},
                "page": {"$ref": "#/components/page"},
                "anchored": {"$ref": "#node"},
                "by_name": {"additionalProperties": {"oneOf": [{"items": {"$ref": "#"}}]}},
            },
            "components": {"page": {"type": "object", "properties": {"$skip": {}}}},
            "$defs": {"node": {"$anchor": "node", "properties": {"@id": {}}}},
        });
        for (given, expected) in [
            (
                r#"{"top":1.10,"labels":{"top":"top"}}"#,
                r#"{"$top":1.10,"labels":{"top":"top"}}"#,
            ),
            (
                r#"{"by_name":{"top":[{"top":1e400}]}}"#,
                r#"{"by_name":{"top":[{"$top":1e400}]}}"#,
            ),
            (
                r#"{"$top":1,"page":{"skip":2},"anchored":{"id":3}}"#,
                r#"{"$top":1,"page":{"$skip":2},"anchored":{"@id":3}}"#,
            ),
            (
                r#"{"page":"{\"skip\":2}","note":"{\"top\":2}"}"#,
                r#"{"page":"{\"$skip\":2}","note":"{\"top\":2}"}"#,
            ),
        ] {
            assert_eq!(restored(&schema, given).as_deref(), Ok(expected));
        }
        assert_eq!(
            restored(&schema, r#"{"top":1,"$top":2}"#),
            Err(Code::SCHEMA_VIOLATION)
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_config(200))]

        #[test]
        fn any_keys_are_accepted_and_come_back_with_their_values(
            fields in prop::collection::btree_map(r"[a2_$<.\[é]{0,3}|x{60,70}", any_tree(), 0..8),
            is_gemini in any::<bool>(),
        ) {
            let properties: Map<_, _> = fields.keys().map(|key| (key.clone(), json!({}))).collect();
            let schema = json!({
                "type": "object",
                "properties": {"rows": {"items": {"$ref": "#/$defs/row"}}},
                "$defs": {"row": {"properties": properties}},
            });
            let (format, place, rule) = match is_gemini {
                true => (
                    Format::Gemini,
                    "parametersJsonSchema",
                    "^[A-Za-z_][A-Za-z0-9_]{0,63}$",
                ),
                false => (Format::Anthropic, "input_schema", "^[A-Za-z0-9_.-]{1,64}$"),
            };
            let tool = crate::model_api::build_definition(format, "t", "Lists.", schema.clone());
            let shown = tool[place]["$defs"]["row"]["properties"]
                .as_object()
                .unwrap();
            let rule = regex::Regex::new(rule).unwrap();
            prop_assert!(
                shown.len() == fields.len() && shown.keys().all(|key| rule.is_match(key)),
                "{shown:?}"
            );

            let with_keys = |keys: Vec<&String>| {
                let row = Tree::Object(
                    keys.into_iter()
                        .cloned()
                        .zip(fields.values().cloned())
                        .collect(),
                );
                Tree::object([("rows", Tree::Array(vec![row]))]).to_json()
            };
            let restored =
                Aliases::of(&schema, format).restore(&schema, &with_keys(shown.keys().collect()));
            prop_assert_eq!(restored.unwrap(), with_keys(fields.keys().collect()));
        }
    }
}
