//! Finds the parameters that a schema marks `"x-sensitive": true`. When in doubt, it treats a value
//! as sensitive.

use serde_json::Value;
use toolbus_schemas::Json;
use toolbus_schemas::json::{Tree, escape_pointer};

use crate::expression::{Expression, JsonTemplate};
use crate::redaction::masking::{self, SECRET_PLACEHOLDER, Secrets};
use crate::schema_marks::{self, Mark, Search, field_schemas, item_schemas};

/// The maximum number of secret values to search for in a tool's error and log.
const MAX_SECRET_VALUES: usize = 1024;

const SENSITIVE: Mark = Mark {
    is_on: is_marked,
    can_apply_to: |_| true,
};

pub(crate) fn is_marked_anywhere(schema: &Value) -> bool {
    SENSITIVE.is_anywhere_in(schema)
}

/// A JSON Pointer to each sensitive part of `value`.
pub fn pointers(schema: &Value, value: &Tree) -> Vec<String> {
    schema_marks::pointers(&SENSITIVE, schema, value)
}

/// Returns a JSON pointer to each parameter, for a call of which any may hold a secret.
pub fn all_pointers(parameters: &Json) -> Vec<String> {
    match parameters.tree() {
        Ok(Tree::Object(fields)) => {
            let pointer = |name: &String| format!("/{}", escape_pointer(name));
            fields.keys().map(pointer).collect()
        }
        _ => vec![String::new()],
    }
}

fn is_marked(schema: &Value) -> bool {
    // `"true"` or `1` is a mistake, but was surely meant as a mark.
    schema
        .get("x-sensitive")
        .is_some_and(|mark| *mark != false && !mark.is_null())
}

/// Returns a JSON Pointer to each part of the scope that one of `templates` would put in a
/// sensitive field. Only the `parameters` part of that scope is known at this point.
pub(crate) fn source_pointers<'s>(
    schema: &Value,
    templates: impl Iterator<Item = &'s JsonTemplate>,
    parameters: &Tree,
) -> Vec<String> {
    let mut search = Search::new(&SENSITIVE, schema);
    for shape in templates {
        search.visit_template(vec![schema], shape, parameters);
    }
    search.found
}

impl<'a> Search<'a> {
    fn visit_template(&mut self, schemas: Vec<&'a Value>, shape: &JsonTemplate, parameters: &Tree) {
        let read_pointers = || {
            shape
                .expressions()
                .into_iter()
                .flat_map(Expression::paths)
                .map(|path| path.pointer())
        };
        let Some(schemas) = self.expand_unless_marked(schemas, true) else {
            return self.found.extend(read_pointers());
        };
        match shape {
            JsonTemplate::Fixed(_) => {}
            JsonTemplate::Object(fields) => {
                for (key, field) in fields {
                    self.visit_template(
                        schemas
                            .iter()
                            .flat_map(|schema| field_schemas(schema, key))
                            .collect(),
                        field,
                        parameters,
                    );
                }
            }
            JsonTemplate::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.visit_template(
                        schemas
                            .iter()
                            .flat_map(|schema| item_schemas(schema, index))
                            .collect(),
                        item,
                        parameters,
                    );
                }
            }
            JsonTemplate::Template(template) => match template.as_plain_path() {
                Some(path) if path.names.first() == Some(&"parameters") => {
                    let value = path.names[1..]
                        .iter()
                        .fold(parameters, |value, name| value.get(name));
                    let found_before = self.found.len();
                    if self.visit(schemas, value, &path.pointer()).is_none() {
                        self.found.truncate(found_before);
                        self.found.push(path.pointer());
                    }
                }
                // The template's value is not known yet, and may turn out to hold a sensitive
                // field.
                _ if schemas.iter().copied().any(is_marked_anywhere) => {
                    self.found.extend(read_pointers())
                }
                _ => {}
            },
        }
    }
}

/// Replaces the value at each pointer with a placeholder. Returns the removed values, or `None` if
/// there are too many to search for in a text.
pub fn redact(value: &mut Tree, pointers: &[String]) -> Option<Secrets> {
    let mask = |pointer: &String| {
        Some(std::mem::replace(
            value.at_mut(pointer)?,
            Tree::String(SECRET_PLACEHOLDER.to_owned()),
        ))
    };
    let (mut pending, mut values): (Vec<_>, _) =
        (pointers.iter().filter_map(mask).collect(), Vec::new());
    while let Some(part) = pending.pop() {
        match part {
            Tree::String(text) | Tree::Number(text) => values.extend(masking::encoded_forms(&text)),
            Tree::Array(items) => pending.extend(items),
            Tree::Object(fields) => pending.extend(fields.into_values()),
            Tree::Null | Tree::Bool(_) => {}
        }
        (values.len() <= MAX_SECRET_VALUES).then_some(())?;
    }
    Some(values.into_iter().collect())
}

/// A mask for the sensitive values of `parameters`.
pub fn mask(mut parameters: Tree, pointers: &[String]) -> impl masking::Mask + use<> {
    let secrets = redact(&mut parameters, pointers);
    move |text| {
        secrets
            .as_ref()
            .map_or(SECRET_PLACEHOLDER.into(), |secrets| secrets.hide(text))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::{any_tree, tree};

    #[test]
    fn a_mark_is_found_through_references_branches_and_lists() {
        let secret = json!({"x-sensitive": true});
        let schema = json!({
            "$defs": {"secret": secret, "loop": {"$ref": "#/$defs/loop"}},
            "properties": {
                "a/b": {"$ref": "#/$defs/secret"},
                "list": {"items": {"anyOf": [{"type": "null"}, {"properties": {"pin": secret}}]}},
                "map": {"additionalProperties": secret, "properties": {"open": {}}},
                "anchored": {"$ref": "#elsewhere"},
                "plain": {"$ref": "#/$defs/loop"},
            },
        });
        let mut value = tree(
            r#"{"a/b":"first","list":[{"pin":12345,"n":1}],"map":{"open":1,"k":["second"]},"anchored":1,"plain":"p"}"#,
        );
        let found = pointers(&schema, &value);
        assert_eq!(found, ["/a~1b", "/list/0/pin", "/map/k", "/anchored"]);
        assert_eq!(
            redact(&mut value, &found)
                .unwrap()
                .hide("first 12345 second p"),
            "[secret] [secret] [secret] p"
        );
        assert_eq!(
            value.to_json().as_str().matches(SECRET_PLACEHOLDER).count(),
            4
        );
    }

    #[test]
    fn what_a_template_would_put_in_a_marked_field_is_found() {
        let secret = json!({"x-sensitive": true});
        let schema = json!({
            "properties": {"pin": secret, "card": {"properties": {"number": secret}}, "to": {}},
        });
        let parameters = tree(r#"{"pin": 1, "to": 2, "paying": {"number": 3, "name": 4}}"#);
        for (shape, expected) in [
            (json!("${parameters}"), &["/parameters/pin"][..]),
            (
                json!({"pin": "${base64(parameters.code)}", "to": "${parameters.to}"}),
                &["/parameters/code"],
            ),
            (
                json!({"card": "${parameters.paying}"}),
                &["/parameters/paying/number"],
            ),
            (
                json!({"card": "${merge(parameters.paying)}", "pin": 7}),
                &["/parameters/paying"],
            ),
            (json!({"to": "${parameters.pin}"}), &[]),
        ] {
            let shape = JsonTemplate::compile(&shape, &["parameters"]).unwrap();
            assert_eq!(
                source_pointers(&schema, std::iter::once(&shape), &parameters),
                expected
            );
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_config(300))]

        #[test]
        fn no_marked_value_survives(key in "(?s).{0,6}", secret in any_tree()) {
            let mut value = Tree::Object([(key.clone(), secret)].into());
            let found = pointers(
                &json!({"properties": {&key: {"x-sensitive": true}}}),
                &value,
            );
            redact(&mut value, &found);
            prop_assert_eq!(
                value,
                Tree::Object([(key, Tree::String(SECRET_PLACEHOLDER.into()))].into())
            );
        }
    }
}
