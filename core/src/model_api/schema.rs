//! Rewrites a tool's schema into the part of JSON Schema that every model API accepts.
//!
//! The result is only shown to a model. It may allow more than the tool's own schema, which is the
//! one enforced.

use indexmap::{IndexMap, IndexSet};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

/// Bounds the branches read at a root, which a `$ref` cycle would make endless.
const MAX_BRANCHES: usize = 256;
/// Keywords whose value is a schema, or a list of them.
const SUBSCHEMA_KEYWORDS: [&str; 15] = [
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "then",
    "else",
    "items",
    "prefixItems",
    "additionalItems",
    "unevaluatedItems",
    "contains",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
];
/// Keywords whose value is an object of schemas.
const SCHEMA_MAP_KEYWORDS: [&str; 6] = [
    "properties",
    "patternProperties",
    "dependentSchemas",
    "dependencies",
    "$defs",
    "definitions",
];
const REFUSED_AT_ROOT: [&str; 7] = ["$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const"];

/// Rewrites a schema so that every model API accepts it. The root of `schema` must be an object.
pub(super) fn to_common_subset(mut schema: Value) -> Value {
    gather_definitions(&mut schema);
    flatten_root(&mut schema);
    visit_mut(&mut schema, &mut |keywords| {
        // Anthropic accepts only draft 2020-12, so the keywords of earlier drafts are rewritten
        // below.
        keywords.shift_remove("$schema");
        rewrite_bounds(keywords);
        rewrite_items(keywords);
        rewrite_patterns(keywords);
    });
    schema
}

/// The schema itself and every schema within it.
pub(super) fn subschemas(schema: &Value) -> Vec<&Value> {
    let mut found = Vec::new();
    let mut pending = vec![schema];
    while let Some(next) = pending.pop() {
        match next {
            Value::Array(schemas) => pending.extend(schemas),
            Value::Object(keywords) => {
                found.push(next);
                pending.extend(
                    SUBSCHEMA_KEYWORDS
                        .iter()
                        .filter_map(|keyword| keywords.get(*keyword)),
                );
                let named = SCHEMA_MAP_KEYWORDS
                    .iter()
                    .filter_map(|keyword| keywords.get(*keyword)?.as_object());
                pending.extend(named.flat_map(Map::values));
            }
            _ => {}
        }
    }
    found
}

/// Visits the keywords of the schema itself and of every schema within it.
pub(super) fn visit_mut(schema: &mut Value, visit: &mut impl FnMut(&mut Map<String, Value>)) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(|each| visit_mut(each, visit)),
        Value::Object(keywords) => {
            visit(keywords);
            for (keyword, inner) in keywords {
                if SUBSCHEMA_KEYWORDS.contains(&keyword.as_str()) {
                    visit_mut(inner, visit);
                } else if SCHEMA_MAP_KEYWORDS.contains(&keyword.as_str())
                    && let Value::Object(named) = inner
                {
                    named.values_mut().for_each(|each| visit_mut(each, visit));
                }
            }
        }
        _ => {}
    }
}

/// Returns the target of a `$ref` that is a JSON Pointer.
pub(super) fn resolve<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    root.pointer(
        &percent_decode_str(reference.strip_prefix('#')?)
            .decode_utf8()
            .ok()?,
    )
}

/// Maps each reference that does not point at a definition to its target. Such a target may lie
/// under a non-standard keyword, such as `components`.
pub(super) fn targets_outside_definitions(root: &Value) -> IndexMap<&str, &Value> {
    let mut targets = IndexMap::new();
    let mut pending = vec![root];
    while let Some(next) = pending.pop() {
        for reference in subschemas(next)
            .into_iter()
            .filter_map(|schema| schema["$ref"].as_str())
        {
            let name = reference
                .strip_prefix("#/$defs/")
                .or(reference.strip_prefix("#/definitions/"));
            if reference != "#"
                && name.is_none_or(|name| name.contains('/'))
                && let Some(target) = resolve(root, reference)
                && targets.insert(reference, target).is_none()
            {
                pending.push(target);
            }
        }
    }
    targets
}

/// Makes every reference lead to a definition, since a path through a renamed key or a removed
/// branch leads nowhere.
fn gather_definitions(schema: &mut Value) {
    let mut free_names = (1..)
        .map(|number| format!("part_{number}"))
        .filter(|name| schema["$defs"].get(name).is_none());
    let mut names = IndexMap::new();
    let mut definitions = Map::new();
    for ((reference, target), name) in targets_outside_definitions(schema)
        .into_iter()
        .zip(&mut free_names)
    {
        names.insert(reference.to_owned(), format!("#/$defs/{name}"));
        definitions.insert(name, target.clone());
    }
    if definitions.is_empty() {
        return;
    }
    definitions.extend(schema["$defs"].as_object().cloned().unwrap_or_default());
    schema["$defs"] = definitions.into();
    visit_mut(schema, &mut |keywords| {
        if let Some(moved) = keywords
            .get("$ref")
            .and_then(|reference| names.get(reference.as_str()?))
        {
            keywords.insert("$ref".to_owned(), moved.as_str().into());
        }
    });
}

/// The APIs refuse a root that combines schemas, so the fields of its branches become its own.
fn flatten_root(schema: &mut Value) {
    let mut variants = IndexMap::<&String, Vec<&Value>>::new();
    let mut required = IndexSet::new();
    // Each branch is paired with whether it applies to every value.
    let mut branches = vec![(&*schema, true)];
    for place in 0..MAX_BRANCHES {
        let Some(&(branch, is_certain)) = branches.get(place) else {
            break;
        };
        for (name, field) in branch["properties"].as_object().into_iter().flatten() {
            let known = variants.entry(name).or_default();
            if !known.contains(&field) && (place == 0 || schema["properties"].get(name).is_none()) {
                known.push(field);
            }
        }
        if is_certain {
            required.extend(
                keyword_items(branch, "required")
                    .iter()
                    .filter_map(Value::as_str),
            );
        }
        let target = branch["$ref"]
            .as_str()
            .and_then(|reference| resolve(schema, reference));
        branches.extend(
            target
                .into_iter()
                .chain(keyword_items(branch, "allOf"))
                .map(|part| (part, is_certain)),
        );
        branches.extend(
            keyword_items(branch, "anyOf")
                .iter()
                .chain(keyword_items(branch, "oneOf"))
                .map(|choice| (choice, false)),
        );
    }
    let fields = variants.into_iter().map(|(name, known)| match known[..] {
        [only] => (name.clone(), only.clone()),
        _ => (name.clone(), json!({"anyOf": known})),
    });
    let fields: Map<_, _> = fields.collect();
    let required: Vec<_> = required.into_iter().map(Value::from).collect();
    let Some(root) = schema.as_object_mut() else {
        return;
    };
    root.retain(|keyword, _| !REFUSED_AT_ROOT.contains(&keyword.as_str()));
    root.insert("properties".to_owned(), fields.into());
    if !required.is_empty() {
        root.insert("required".to_owned(), required.into());
    }
}

/// In draft 4, `exclusiveMinimum` is a flag on `minimum`.
fn rewrite_bounds(keywords: &mut Map<String, Value>) {
    for (bound, exclusive) in [
        ("minimum", "exclusiveMinimum"),
        ("maximum", "exclusiveMaximum"),
    ] {
        if let Some(is_exclusive) = keywords.get(exclusive).and_then(Value::as_bool) {
            keywords.shift_remove(exclusive);
            if is_exclusive && let Some(limit) = keywords.shift_remove(bound) {
                keywords.insert(exclusive.to_owned(), limit);
            }
        }
    }
}

/// OpenAI rejects an array schema whose `items` is absent or is not an object.
fn rewrite_items(keywords: &mut Map<String, Value>) {
    if let Some(tuple) = keywords
        .get("items")
        .filter(|items| items.is_array())
        .cloned()
    {
        let others = keywords.shift_remove("additionalItems").unwrap_or_default();
        keywords.insert("prefixItems".to_owned(), tuple);
        keywords.insert("items".to_owned(), others);
    }
    let is_array = keywords
        .get("type")
        .is_some_and(|types| includes_type(types, "array"));
    if keywords
        .get("items")
        .map_or(is_array, |items| !items.is_object())
    {
        keywords.insert("items".to_owned(), json!({}));
    }
}

/// OpenAI rejects a regular expression with a Unicode class or a named group, so such a pattern
/// moves to the description.
fn rewrite_patterns(keywords: &mut Map<String, Value>) {
    let is_refused = |pattern: &str| {
        let has_named_group = pattern
            .split("(?<")
            .skip(1)
            .any(|rest| !rest.starts_with(['=', '!']));
        has_named_group
            || [r"\p{", r"\P{", r"\u{"]
                .iter()
                .any(|escape| pattern.contains(escape))
    };
    if let Some(pattern) = keywords
        .get("pattern")
        .and_then(Value::as_str)
        .filter(|pattern| is_refused(pattern))
    {
        let sentence = format!("It must match the regular expression {pattern}");
        keywords.shift_remove("pattern");
        add_to_description(keywords, &sentence);
    }
    let patterns = keywords.get("patternProperties").and_then(Value::as_object);
    if patterns.is_some_and(|patterns| patterns.keys().any(|pattern| is_refused(pattern))) {
        keywords.shift_remove("patternProperties");
        keywords.shift_remove("additionalProperties");
    }
}

pub(super) fn add_to_description(keywords: &mut Map<String, Value>, sentence: &str) {
    let description = match keywords.get("description").and_then(Value::as_str) {
        Some(own) => format!("{own}\n{sentence}"),
        None => sentence.to_owned(),
    };
    keywords.insert("description".to_owned(), description.into());
}

/// Whether the value of a `type` keyword is this name, or lists it.
pub(super) fn includes_type(types: &Value, name: &str) -> bool {
    types == name
        || types
            .as_array()
            .is_some_and(|types| types.iter().any(|each| each == name))
}

pub(super) fn keyword_items<'a>(schema: &'a Value, keyword: &str) -> &'a [Value] {
    schema[keyword].as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_combined_root_shows_its_branches_fields() {
        let flat = to_common_subset(json!({
            "oneOf": [
                {"properties": {"by": {"const": "id"}}, "required": ["by"]},
                {"$ref": "#/$defs/named"},
            ],
            "allOf": [
                {"allOf": [{"properties": {"shop": {}}, "required": ["shop"]}, {"$ref": "#"}]},
            ],
            "$defs": {"named": {"properties": {"by": {"const": "name"}, "name": {}}}},
        }));
        let by = json!({"anyOf": [{"const": "id"}, {"const": "name"}]});
        assert_eq!(
            flat["properties"],
            json!({"by": by, "name": {}, "shop": {}})
        );
        assert_eq!(flat["required"], json!(["shop"]));
        assert!(flat.get("oneOf").is_none() && flat.get("allOf").is_none());
    }

    #[test]
    fn a_reference_into_a_removed_branch_still_leads_somewhere() {
        let flat = to_common_subset(json!({
            "anyOf": [
                {
                    "properties": {
                        "from": {"type": "array"},
                        "to": {"$ref": "#/anyOf/0/properties/from"},
                    },
                },
            ],
        }));
        let target = resolve(&flat, flat["properties"]["to"]["$ref"].as_str().unwrap());
        assert_eq!(target, Some(&json!({"type": "array", "items": {}})));
    }

    #[test]
    fn what_an_api_refuses_is_rewritten_at_any_depth() {
        for (given, expected) in [
            (
                json!({"type": ["array", "null"]}),
                json!({"type": ["array", "null"], "items": {}}),
            ),
            (
                json!({"type": "array", "items": true}),
                json!({"type": "array", "items": {}}),
            ),
            (
                json!({"items": [{"type": "array"}], "additionalItems": false}),
                json!({"prefixItems": [{"type": "array", "items": {}}], "items": {}}),
            ),
            (
                json!({"minimum": 1, "exclusiveMinimum": true}),
                json!({"exclusiveMinimum": 1}),
            ),
            (
                json!({"pattern": r"^\p{L}$"}),
                json!({"description": r"It must match the regular expression ^\p{L}$"}),
            ),
            (json!({"pattern": "(?<!a)b"}), json!({"pattern": "(?<!a)b"})),
            (
                json!({"default": {"type": "array"}}),
                json!({"default": {"type": "array"}}),
            ),
        ] {
            let schema = to_common_subset(
                json!({"$defs": {"deep": {"anyOf": [{"additionalProperties": given}]}}}),
            );
            assert_eq!(
                schema["$defs"]["deep"]["anyOf"][0]["additionalProperties"],
                expected
            );
        }
    }
}
