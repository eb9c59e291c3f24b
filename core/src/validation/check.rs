//! One of a tool's schemas, together with the manifest's settings for repair and validation.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use toolbus_schemas::json::Tree;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{CallError, Code};
use uuid::Uuid;

use super::{Schema, Side};

/// Without these keywords, each part of a schema is applied to each part of a value once at most,
/// and runs no regular expression. An older `$schema` turns the checks of formats on.
const COSTLY_KEYWORDS: [&str; 10] = [
    "$ref",
    "$dynamicRef",
    "$recursiveRef",
    "$schema",
    "pattern",
    "patternProperties",
    "unevaluatedItems",
    "unevaluatedProperties",
    "contentEncoding",
    "contentMediaType",
];
/// The size limits for the fast path: for the schema or the value alone, and for the product of
/// their sizes.
const MAX_QUICK_WEIGHT: usize = 128 << 10;
const MAX_QUICK_PRODUCT: usize = 1 << 30;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CheckOptions {
    pub side: Side,
    pub repairs: bool,
    pub validates: bool,
    /// The schema is for the value's `structuredContent`, as that of an MCP tool's result is.
    pub is_structured_content: bool,
}

#[derive(Debug)]
pub struct SchemaCheck {
    /// Identifies the compiled schema in an evaluator process.
    pub id: Uuid,
    pub source: String,
    pub options: CheckOptions,
    /// The compiled schema and its weight, where it is small and has no costly keyword.
    cheap_schema: Option<(Schema, usize)>,
}

impl SchemaCheck {
    /// Only a small schema without costly keywords is compiled here, so only such a schema can be
    /// rejected as invalid.
    pub(crate) fn new(schema: &Value, options: CheckOptions) -> Result<Self, String> {
        let source = schema.to_string();
        let weight = JsonSize::of(&source).weight();
        let is_plain = weight <= MAX_QUICK_WEIGHT && !has_costly_keyword(schema);
        let plain = if is_plain {
            Some((Schema::compile(schema)?, weight))
        } else {
            None
        };
        Ok(Self {
            id: Uuid::new_v4(),
            source,
            options,
            cheap_schema: plain,
        })
    }

    /// The fast path: accepts a small, valid value under a cheap schema, which takes a bounded
    /// amount of work, and returns a pointer to each repair. `None` means that the value is
    /// unchanged and still needs the full check.
    pub fn accept_quickly(&self, value: &mut Tree) -> Option<Vec<String>> {
        if !self.options.repairs && !self.options.validates {
            return Some(Vec::new());
        }
        let (schema, schema_weight) = self.cheap_schema.as_ref()?;
        let is_small = |value: &Tree| {
            value.weight() <= MAX_QUICK_WEIGHT.min(MAX_QUICK_PRODUCT / schema_weight)
        };
        let mut repaired_value = is_small(value).then(|| value.clone())?;
        let repaired = self.options.repair(schema, &mut repaired_value);
        // Repair may have turned a string into many values.
        let kept = (!repaired.is_empty()).then(|| repaired_value.clone());
        if kept.as_ref().is_some_and(|kept| !is_small(kept)) {
            return None;
        }
        if self.options.validates
            && !schema.validator.is_valid(
                &self
                    .options
                    .validated_part(repaired_value)
                    .into_approximate(),
            )
        {
            return None;
        }
        if let Some(kept) = kept {
            *value = kept;
        }
        Some(repaired)
    }

    /// Repairs and validates in this process, with no limit on the work. Use it only for a schema
    /// that is ours or the local user's own.
    pub fn accept(&self, value: &mut Tree) -> Result<Vec<String>, CallError> {
        let schema = Schema::read(&self.source)?;
        let repaired = self.options.repair(&schema, value);
        self.options
            .validate(&schema, value.clone())
            .map(|()| repaired)
    }
}

impl Schema {
    /// Compiles the source of a [`SchemaCheck`].
    pub fn read(source: &str) -> Result<Self, CallError> {
        let compiled = serde_json::from_str(source)
            .map_err(|error| error.to_string())
            .and_then(|it| Self::compile(&it));
        compiled.map_err(|problem| {
            CallError::new(
                Code::INVALID_MANIFEST,
                format!("the tool's schema {problem}"),
            )
        })
    }
}

impl CheckOptions {
    /// Repairs the value if repair is enabled. Returns a pointer to each repair.
    pub fn repair(self, schema: &Schema, value: &mut Tree) -> Vec<String> {
        if self.repairs {
            schema.repair(value)
        } else {
            Vec::new()
        }
    }

    pub fn validate(self, schema: &Schema, value: Tree) -> Result<(), CallError> {
        if self.validates {
            schema.check(self.side, self.validated_part(value))
        } else {
            Ok(())
        }
    }

    fn validated_part(self, mut value: Tree) -> Tree {
        if !self.is_structured_content {
            return value;
        }
        value
            .at_mut("/structuredContent")
            .map_or(Tree::Null, |part| std::mem::replace(part, Tree::Null))
    }
}

/// A property that merely has the name of a costly keyword counts too.
fn has_costly_keyword(schema: &Value) -> bool {
    match schema {
        Value::Array(items) => items.iter().any(has_costly_keyword),
        Value::Object(fields) => fields.iter().any(|(key, field)| {
            COSTLY_KEYWORDS.contains(&key.as_str()) || has_costly_keyword(field)
        }),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::{any_tree, tree};

    fn check(schema: Value) -> SchemaCheck {
        let options = CheckOptions {
            side: Side::Parameters,
            repairs: true,
            validates: true,
            is_structured_content: false,
        };
        SchemaCheck::new(&schema, options).unwrap()
    }

    #[test]
    fn only_a_small_value_under_a_plain_schema_is_accepted_quickly() {
        let list = check(json!({"type": "array"}));
        assert_eq!(
            list.accept_quickly(&mut tree(r#""[1]""#)),
            Some(vec![String::new()])
        );
        let long = json!(vec![0; 10_000]);
        assert_eq!(list.accept_quickly(&mut Tree::from(&long)), None);
        assert_eq!(
            list.accept_quickly(&mut Tree::String(long.to_string())),
            None
        );
        assert_eq!(
            check(json!({"items": {"pattern": "a"}})).accept_quickly(&mut tree("[]")),
            None
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_config(200))]

        #[test]
        fn the_quick_way_agrees_with_the_full_one(given in any_tree(), is_quoted in any::<bool>()) {
            let check = check(json!({
                "type": ["object", "array", "integer"],
                "items": {"type": ["number", "string"]},
            }));
            let given = if is_quoted {
                Tree::String(given.to_json().as_str().to_owned())
            } else {
                given
            };
            let mut quickly = given.clone();
            let mut fully = given.clone();
            let repaired = check.accept_quickly(&mut quickly);
            prop_assert_eq!(&repaired, &check.accept(&mut fully).ok());
            prop_assert_eq!(quickly, if repaired.is_some() { fully } else { given });
        }
    }
}
