//! Repairs the types of parameters that a model wrote. A value changes only if the schema forbids
//! it as it is, allows the value that it represents (such as 7 for `"7"`), and nothing is lost.

use serde_json::Value;
use toolbus_schemas::json::{Tree, escape_pointer};
use toolbus_schemas::limits::MAX_JSON_DEPTH;
use toolbus_schemas::{Json, excerpt};

use crate::number;

pub const MAX_REPAIRS_LISTED: usize = 32;
/// Bounds the subschemas read for one value, which a `$ref` cycle would make endless.
const MAX_SUBSCHEMAS: usize = 64;

/// An integer is written out up to this many digits, or its own length, so that exponents cannot
/// inflate a request.
const MAX_INTEGER_DIGITS: usize = 20;

/// A set of JSON types, one bit each.
type TypeSet = u8;
const NULL: TypeSet = 1;
const BOOLEAN: TypeSet = 2;
const INTEGER: TypeSet = 4;
const FRACTION: TypeSet = 8;
const STRING: TypeSet = 16;
const ARRAY: TypeSet = 32;
const OBJECT: TypeSet = 64;
const ANY: TypeSet = 127;

pub(crate) fn repair(schema: &Value, value: &mut Tree) -> Vec<String> {
    let mut repairer = Repairer {
        root: schema,
        pointer: String::new(),
        repaired: Vec::new(),
    };
    repairer.visit(&[schema], value, 0);
    repairer.repaired
}

struct Repairer<'a> {
    root: &'a Value,
    pointer: String,
    repaired: Vec<String>,
}

impl<'a> Repairer<'a> {
    fn visit(&mut self, schemas: &[&'a Value], value: &mut Tree, depth: usize) {
        if schemas.is_empty() || depth >= MAX_JSON_DEPTH {
            return;
        }
        if [STRING, FRACTION].contains(&type_of(value)) {
            let Some(meant) = coerce(value, self.allowed_types(schemas)) else {
                return;
            };
            *value = meant;
            self.record_repair();
        }
        let mut applying = Vec::new();
        for schema in schemas {
            self.collect_applicable(schema, type_of(value), &mut applying);
        }
        let parent = self.pointer.len();
        match value {
            Tree::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    let inner: Vec<_> = applying
                        .iter()
                        .filter_map(|schema| item_schema(schema, index))
                        .collect();
                    self.pointer.push_str(&format!("/{index}"));
                    self.visit(&inner, item, depth + 1);
                    self.pointer.truncate(parent);
                }
            }
            Tree::Object(fields) => fields.retain(|key, field| {
                let inner: Vec<_> = applying
                    .iter()
                    .filter_map(|schema| field_schema(schema, key))
                    .collect();
                let is_required = || {
                    applying.iter().any(|schema| {
                        keyword_items(schema, "required")
                            .iter()
                            .any(|name| name == key)
                    })
                };
                let is_unset = *field == Tree::Null
                    && self.allowed_types(&inner) & NULL == 0
                    && !is_required();
                self.pointer.push_str(&format!("/{}", escape_pointer(key)));
                if is_unset {
                    self.record_repair()
                } else {
                    self.visit(&inner, field, depth + 1)
                }
                self.pointer.truncate(parent);
                !is_unset
            }),
            Tree::Null | Tree::Bool(_) | Tree::Number(_) | Tree::String(_) => {}
        }
    }

    fn record_repair(&mut self) {
        if self.repaired.len() < MAX_REPAIRS_LISTED {
            self.repaired.push(excerpt(&self.pointer, 256).into_owned());
        }
    }

    fn reference_target(&self, schema: &Value) -> Option<&'a Value> {
        self.root
            .pointer(schema.get("$ref")?.as_str()?.strip_prefix('#')?)
    }

    /// Collects the subschemas that certainly apply to a value of this type. An `anyOf` or `oneOf`
    /// counts only if exactly one branch allows the type.
    fn collect_applicable(&self, schema: &'a Value, actual: TypeSet, into: &mut Vec<&'a Value>) {
        if into.len() >= MAX_SUBSCHEMAS {
            return;
        }
        into.push(schema);
        for part in self
            .reference_target(schema)
            .into_iter()
            .chain(keyword_items(schema, "allOf"))
        {
            self.collect_applicable(part, actual, into);
        }
        for choice in ["anyOf", "oneOf"] {
            let mut fitting = keyword_items(schema, choice)
                .iter()
                .filter(|branch| self.allowed_types(&[branch]) & actual != 0);
            if let (Some(only), None) = (fitting.next(), fitting.next()) {
                self.collect_applicable(only, actual, into);
            }
        }
    }

    /// Returns the types that every one of `schemas` could accept. When in doubt it includes a
    /// type, which means fewer repairs.
    fn allowed_types(&self, schemas: &[&Value]) -> TypeSet {
        let mut budget = MAX_SUBSCHEMAS;
        schemas.iter().fold(ANY, |types, schema| {
            types & self.allowed_types_bounded(schema, &mut budget)
        })
    }

    fn allowed_types_bounded(&self, schema: &Value, budget: &mut usize) -> TypeSet {
        let Some(left) = budget.checked_sub(1) else {
            return ANY;
        };
        *budget = left;
        let mut types = match schema.get("type") {
            Some(Value::Array(names)) => names
                .iter()
                .fold(0, |types, name| types | types_for_name(name)),
            Some(name) => types_for_name(name),
            None => ANY,
        };
        let constants = schema
            .get("const")
            .map_or(keyword_items(schema, "enum"), std::slice::from_ref);
        if !constants.is_empty() {
            types &= constants
                .iter()
                .fold(0, |types, constant| types | type_of_constant(constant));
        }
        for part in self
            .reference_target(schema)
            .into_iter()
            .chain(keyword_items(schema, "allOf"))
        {
            types &= self.allowed_types_bounded(part, budget);
        }
        for branches in [
            keyword_items(schema, "anyOf"),
            keyword_items(schema, "oneOf"),
        ]
        .into_iter()
        .filter(|list| !list.is_empty())
        {
            types &= branches.iter().fold(0, |types, branch| {
                types | self.allowed_types_bounded(branch, budget)
            });
        }
        types
    }
}

/// Converts a value of a forbidden type to an equivalent of an `allowed` type: `"7"` to 7, and
/// `4.0` to 4.
fn coerce(value: &Tree, allowed: TypeSet) -> Option<Tree> {
    let meant = match value {
        _ if allowed & type_of(value) != 0 => return None,
        Tree::String(text) => text
            .parse::<Json>()
            .ok()?
            .tree()
            .ok()
            .filter(|tree| type_of(tree) != STRING)?,
        Tree::Number(digits) if type_of(value) == FRACTION => Tree::Number(
            number::as_integer(digits)
                .filter(|whole| whole.len() <= digits.len().max(MAX_INTEGER_DIGITS))?,
        ),
        _ => return None,
    };
    if allowed & type_of(&meant) != 0 {
        Some(meant)
    } else {
        coerce(&meant, allowed)
    }
}

fn keyword_items<'a>(schema: &'a Value, keyword: &str) -> &'a [Value] {
    schema
        .get(keyword)
        .and_then(Value::as_array)
        .map_or(&[], Vec::as_slice)
}

fn item_schema(schema: &Value, index: usize) -> Option<&Value> {
    let by_position = keyword_items(schema, "prefixItems")
        .get(index)
        .or_else(|| keyword_items(schema, "items").get(index));
    by_position.or_else(|| schema.get("items").filter(|items| items.is_object()))
}

fn field_schema<'a>(schema: &'a Value, key: &str) -> Option<&'a Value> {
    let others = || {
        schema
            .get("additionalProperties")
            .filter(|_| schema.get("patternProperties").is_none())
    };
    schema
        .get("properties")
        .and_then(|properties| properties.get(key))
        .or_else(others)
}

fn types_for_name(name: &Value) -> TypeSet {
    match name.as_str() {
        Some("null") => NULL,
        Some("boolean") => BOOLEAN,
        Some("integer") => INTEGER,
        Some("number") => INTEGER | FRACTION,
        Some("string") => STRING,
        Some("array") => ARRAY,
        Some("object") => OBJECT,
        _ => ANY,
    }
}

fn type_of(value: &Tree) -> TypeSet {
    match value {
        Tree::Null => NULL,
        Tree::Bool(_) => BOOLEAN,
        Tree::Number(digits) if digits.contains(['.', 'e', 'E']) => FRACTION,
        Tree::Number(_) => INTEGER,
        Tree::String(_) => STRING,
        Tree::Array(_) => ARRAY,
        Tree::Object(_) => OBJECT,
    }
}

fn type_of_constant(constant: &Value) -> TypeSet {
    match constant {
        Value::Null => NULL,
        Value::Bool(_) => BOOLEAN,
        Value::Number(number) if !number.is_f64() => INTEGER,
        Value::Number(_) => INTEGER | FRACTION,
        Value::String(_) => STRING,
        Value::Array(_) => ARRAY,
        Value::Object(_) => OBJECT,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::{any_tree, tree};
    use crate::validation::{Schema, Side};

    fn schema() -> Value {
        json!({
            "type": "object",
            "required": ["must"],
            "$defs": {"count": {"type": "integer"}},
            "properties": {
                "must": {"type": "integer"},
                "n": {"$ref": "#/$defs/count"},
                "flag": {"type": "boolean"},
                "zip": {"type": "string"},
                "either": {"type": ["string", "integer"]},
                "maybe": {
                    "anyOf": [{"type": "array", "items": {"type": "number"}}, {"type": "null"}],
                },
                "filter": {"type": "object", "additionalProperties": {"enum": [1, 2]}},
            },
        })
    }

    #[test]
    fn only_what_leaves_no_doubt_is_repaired() {
        for (typed, expected) in [
            (
                r#"{"n":"7","flag":"true","zip":"00123"}"#,
                r#"{"n":7,"flag":true,"zip":"00123"}"#,
            ),
            (
                r#"{"n":"18446744073709551617"}"#,
                r#"{"n":18446744073709551617}"#,
            ),
            (r#"{"filter":"{\"x\":\"1\"}"}"#, r#"{"filter":{"x":1}}"#),
            (
                r#"{"n":4.0,"must":"1e2","filter":{"x":2.00}}"#,
                r#"{"n":4,"must":100,"filter":{"x":2}}"#,
            ),
            (
                r#"{"n":18446744073709551617.0,"must":-0.0}"#,
                r#"{"n":18446744073709551617,"must":0}"#,
            ),
            (
                r#"{"n":4.5,"maybe":[4.0],"other":4.0}"#,
                r#"{"n":4.5,"maybe":[4.0],"other":4.0}"#,
            ),
            (r#"{"maybe":["1.50"]}"#, r#"{"maybe":[1.50]}"#),
            (r#""{\"n\":\"7\"}""#, r#"{"n":7}"#),
            (
                r#"{"n":null,"must":null,"maybe":null,"other":null}"#,
                r#"{"must":null,"maybe":null,"other":null}"#,
            ),
            (
                r#"{"n":"007","must":"7.5","either":"7","zip":123}"#,
                r#"{"n":"007","must":"7.5","either":"7","zip":123}"#,
            ),
        ] {
            let mut value = tree(typed);
            let repaired = repair(&schema(), &mut value);
            assert_eq!(value.to_json().as_str(), expected);
            assert_eq!(repaired.is_empty(), typed == expected);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_config(400))]

        #[test]
        fn repair_keeps_the_values_of_valid_parameters_and_settles_at_once(
            field in prop::sample::select(
                &["n", "flag", "zip", "either", "maybe", "filter", "other"][..],
            ),
            given in any_tree(),
            is_quoted in any::<bool>(),
        ) {
            let given = if is_quoted {
                Tree::String(given.to_json().as_str().to_owned())
            } else {
                given
            };
            let original = tree(&format!(
                r#"{{"must":1,"{field}":{}}}"#,
                given.to_json().as_str()
            ));
            let mut value = original.clone();
            repair(&schema(), &mut value);
            if Schema::compile(&schema())
                .unwrap()
                .check(Side::Parameters, original.clone())
                .is_ok()
            {
                match (value.get(field), original.get(field)) {
                    (Tree::Number(repaired), Tree::Number(given)) if repaired != given => {
                        prop_assert_eq!(
                            crate::number::exact(repaired).unwrap(),
                            crate::number::exact(given).unwrap()
                        );
                    }
                    _ => prop_assert_eq!(&value, &original),
                }
            }
            prop_assert!(repair(&schema(), &mut value).is_empty());
        }
    }
}
