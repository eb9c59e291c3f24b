//! Checks parameters and results against a tool's JSON Schemas. No message quotes a value, which
//! could be a secret.
//!
//! Only the error report is bounded here, and not the validation itself. A process that serves
//! several tenants must run a [`Schema`] in its evaluator process, unless
//! [`SchemaCheck::accept_quickly`] accepts the value.

mod check;
mod metered;
mod repair;

pub use repair::MAX_REPAIRS_LISTED;

pub use check::{CheckOptions, SchemaCheck};
use jsonschema::error::ValidationErrorKind;
use jsonschema::{PatternOptions, ValidationError, Validator};
use serde_json::{Value, json};
use toolbus_schemas::json::Tree;
use toolbus_schemas::{CallError, Code, excerpt, words};

use self::metered::Metered;

const MAX_PROBLEMS_SHOWN: usize = 20;
const MAX_BACKTRACK_STEPS: usize = 100_000;

words! {
    Side {
        Parameters = "parameters",
        Result = "result",
    }
}

/// A compiled schema.
#[derive(Debug)]
pub struct Schema {
    source: Value,
    validator: Validator<Metered>,
}

impl Schema {
    /// Compiles without touching the network or the disk, so a `$ref` must stay within the schema.
    pub fn compile(source: &Value) -> Result<Self, String> {
        let validator = jsonschema::options_for::<Metered>()
            .offline()
            .with_pattern_options(
                PatternOptions::fancy_regex().backtrack_limit(MAX_BACKTRACK_STEPS),
            )
            .build(source)
            .map_err(|error| {
                let cause = excerpt(&error.to_string(), 400).into_owned();
                match error.kind() {
                    ValidationErrorKind::Referencing(_) => {
                        format!(
                            "has a `$ref` that does not point within the schema, and none is \
                            fetched: {cause}"
                        )
                    }
                    _ => format!(
                        "is not a valid JSON Schema at `#{}`: {cause}",
                        error.instance_path()
                    ),
                }
            })?;
        Ok(Self {
            source: source.clone(),
            validator,
        })
    }

    pub fn check(&self, side: Side, value: Tree) -> Result<(), CallError> {
        let value = value.into_approximate();
        if self.validator.is_valid(&value) {
            return Ok(());
        }
        Err(mismatch_error(side, &self.problems(&value)))
    }

    /// The validator builds every error before it yields the first. A large value can have
    /// millions, and so can a small one under a recursive `anyOf`, since each branch is explained
    /// at each level.
    fn problems(&self, value: &Value) -> Vec<(String, String)> {
        let all = || {
            self.validator
                .iter_errors(value)
                .take(MAX_PROBLEMS_SHOWN)
                .map(describe)
                .collect()
        };
        let first = || {
            self.validator
                .validate(value)
                .err()
                .into_iter()
                .map(describe)
                .collect()
        };
        metered::with_error_limit(all)
            .or_else(|_| metered::with_error_limit(first))
            .unwrap_or_else(|overrun| {
                let pointer = excerpt(&overrun.deepest_pointer(value), 256).into_owned();
                vec![(
                    pointer,
                    "the value is not valid under any of the schemas that could apply to it"
                        .to_owned(),
                )]
            })
    }

    /// Repairs what a model typed, where the schema leaves no doubt. Returns a pointer to each
    /// repair.
    pub fn repair(&self, value: &mut Tree) -> Vec<String> {
        repair::repair(&self.source, value)
    }
}

/// Builds the error for a value that has these problems, each of which starts with a JSON Pointer.
pub fn mismatch_error(side: Side, problems: &[(String, String)]) -> CallError {
    let problems = &problems[..problems.len().min(MAX_PROBLEMS_SHOWN)];
    let listed: Vec<_> = problems
        .iter()
        .map(|(pointer, text)| format!("{side}{pointer}: {text}"))
        .collect();
    let errors: Vec<_> = problems
        .iter()
        .map(|(pointer, text)| json!({"pointer": pointer, "message": text}))
        .collect();
    let lead = match side {
        Side::Parameters => "correct the parameters and call again",
        Side::Result => "the tool's result does not match its own schema",
    };
    let message = format!("{lead}: {}", listed.join("; "));
    CallError::new(Code::SCHEMA_VIOLATION, message)
        .with_detail("side", side.as_str())
        .with_detail("errors", errors)
}

/// Where only one of a choice's branches is meant for the value, the problem is in that branch. A
/// branch is not meant if it is for another type, as null is for an optional object, or if it has
/// another tag.
fn cause_of<'a>(error: &'a ValidationError<'a>) -> &'a ValidationError<'a> {
    let (ValidationErrorKind::AnyOf { context } | ValidationErrorKind::OneOfNotValid { context }) =
        error.kind()
    else {
        return error;
    };
    let own_path = error.instance_path().as_str();
    let rules_out = |inner: &ValidationError| {
        let path = inner.instance_path().as_str();
        match inner.kind() {
            ValidationErrorKind::Type { .. } => path == own_path,
            ValidationErrorKind::Constant { .. } => path
                .rsplit_once('/')
                .is_some_and(|(parent, _)| parent == own_path),
            _ => false,
        }
    };
    let mut meant = context
        .iter()
        .filter(|branch| !branch.iter().any(rules_out));
    match (meant.next().and_then(|only| only.first()), meant.next()) {
        (Some(inner), None) => cause_of(inner),
        _ => error,
    }
}

fn describe(error: ValidationError) -> (String, String) {
    let error = cause_of(&error);
    let pointer = excerpt(error.instance_path().as_str(), 256).into_owned();
    match error.kind() {
        ValidationErrorKind::Required {
            property: Value::String(name),
        } => (
            format!(
                "{pointer}/{}",
                toolbus_schemas::json::escape_pointer(&excerpt(name, 256))
            ),
            "is required".to_owned(),
        ),
        _ => (
            pointer,
            excerpt(&error.masked_with("the value").to_string(), 400).into_owned(),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::tree;

    #[test]
    fn a_refusal_points_at_each_field_and_quotes_no_value() {
        let source = json!({
            "required": ["a/b"],
            "properties": {"n": {"type": "integer"}, "k": {"maxLength": 2}},
        });
        let schema = Schema::compile(&source).unwrap();
        let error = schema
            .check(Side::Parameters, tree(r#"{"n": "canary", "k": "canary"}"#))
            .unwrap_err();
        let mut pointers: Vec<_> = error.details["errors"]
            .as_array()
            .unwrap()
            .iter()
            .map(|each| each["pointer"].as_str().unwrap())
            .collect();
        pointers.sort_unstable();
        assert_eq!(pointers, ["/a~1b", "/k", "/n"]);
        assert!(!format!("{error:?}").contains("canary"), "{error:?}");
    }

    #[test]
    fn a_refusal_points_into_the_branch_that_was_meant() {
        let tagged = |tag: &str| json!({"type": "object", "properties": {"kind": {"const": tag}}, "required": [tag]});
        let schema =
            Schema::compile(&json!({"oneOf": [tagged("a"), tagged("b"), {"type": "null"}]}))
                .unwrap();
        for (value, pointer) in [
            (r#"{"kind": "b"}"#, "/b"),
            (r#"{"kind": "c"}"#, ""),
            ("{}", ""),
        ] {
            let error = schema.check(Side::Parameters, tree(value)).unwrap_err();
            assert_eq!(error.details["errors"][0]["pointer"], pointer, "{value}");
        }
    }

    #[test]
    fn a_refusal_stays_small() {
        let schema =
            Schema::compile(&json!({"items": {"required": ["x".repeat(100_000)]}})).unwrap();
        for (items, problems) in [(50, MAX_PROBLEMS_SHOWN), (50_000, 1)] {
            let error = schema
                .check(
                    Side::Parameters,
                    tree(&json!(vec![json!({}); items]).to_string()),
                )
                .unwrap_err();
            assert_eq!(error.details["errors"].as_array().unwrap().len(), problems);
            assert!(json!(error).to_string().len() < 32 * 1024);
        }
    }

    #[test]
    fn a_mistake_deep_in_a_recursive_choice_is_found_without_explaining_every_branch() {
        let branch = |operator| {
            json!({
                "type": "object",
                "properties": {"op": {"const": operator}, "args": {"items": {"$ref": "#"}}},
            })
        };
        let source =
            json!({"anyOf": [branch("and"), branch("or"), branch("not"), {"type": "string"}]});
        let value = (0..30).fold(json!(7), |inner, _| json!({"op": "and", "args": [inner]}));
        let error = Schema::compile(&source)
            .unwrap()
            .check(Side::Parameters, Tree::from(&value))
            .unwrap_err();
        assert_eq!(error.code, Code::SCHEMA_VIOLATION);
        assert_eq!(error.details["errors"][0]["pointer"], "/args/0".repeat(30));
    }

    #[test]
    fn a_schema_that_refers_to_itself_without_end_does_not_crash() {
        for source in [
            json!({"$ref": "#"}),
            json!({"allOf": [{"$ref": "#"}, {"type": "string"}]}),
        ] {
            if let Ok(schema) = Schema::compile(&source) {
                assert!(schema.repair(&mut tree(r#""x""#)).is_empty());
                assert!(schema.check(Side::Parameters, tree(r#""x""#)).is_ok());
            }
        }
    }
}
