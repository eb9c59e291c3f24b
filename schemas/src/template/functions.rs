//! The functions of JMESPath but for those that sort by an expression, and a few that requests and replies need.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::evaluate::{Evaluation, weight};
use crate::json::Tree;

const OF_ONE: &str = "abs avg base64 ceil floor from_base64 keys length lines max min reverse sort sum to_array to_number to_string type values";
const OF_TWO: &str = "contains descendants ends_with join split starts_with";
const OF_SOME: &str = "merge not_null";

pub(super) fn check(name: &str, arguments: usize) -> Result<(), String> {
    let is_among = |names: &str| names.split(' ').any(|known| known == name);
    if arguments == 1 && is_among(OF_ONE) || arguments == 2 && is_among(OF_TWO) || arguments > 0 && is_among(OF_SOME) {
        return Ok(());
    }
    Err(format!("calls `{name}`, and no such function takes {arguments} arguments"))
}

pub(super) fn call(evaluation: &mut Evaluation, name: &str, arguments: &[&Tree]) -> Result<Tree, String> {
    evaluation.spend(arguments.iter().map(|argument| weight(argument)).sum())?;
    let texts = |parts: &mut dyn Iterator<Item = &str>, evaluation: &mut Evaluation| {
        parts.map(|part| evaluation.copy(&part.into())).collect::<Result<_, _>>().map(Tree::Array)
    };
    Ok(match (name, arguments) {
        ("not_null", _) => {
            arguments.iter().find(|value| ***value != Tree::Null).map_or(Tree::Null, |value| (*value).clone())
        }
        ("merge", _) if arguments.iter().all(|value| matches!(value, Tree::Object(_))) => Tree::Object(
            arguments
                .iter()
                .flat_map(|value| value.fields())
                .map(|(key, field)| (key.clone(), field.clone()))
                .collect(),
        ),
        ("keys", [Tree::Object(fields)]) => texts(&mut fields.keys().map(String::as_str), evaluation)?,
        ("values", [Tree::Object(fields)]) => Tree::Array(fields.values().cloned().collect()),
        ("reverse", [Tree::Array(items)]) => Tree::Array(items.iter().rev().cloned().collect()),
        ("to_array", [value]) => {
            if let Tree::Array(_) = value {
                (*value).clone()
            } else {
                Tree::Array(vec![(*value).clone()])
            }
        }
        ("to_string", [value]) => Tree::String(value.text()),
        ("to_number", [Tree::String(text) | Tree::Number(text)]) => text
            .parse::<crate::Json>()
            .ok()
            .and_then(|json| json.tree().ok())
            .filter(|value| matches!(value, Tree::Number(_)))
            .unwrap_or(Tree::Null),
        // The library's sum of integers is a float.
        ("sum", [Tree::Array(items)])
            if let Some(sum) =
                items.iter().try_fold(0_i128, |sum, item| sum.checked_add(item.to_json().as_str().parse().ok()?)) =>
        {
            Tree::Number(sum.to_string())
        }
        ("base64", [Tree::String(text)]) => Tree::String(BASE64_STANDARD.encode(text)),
        ("from_base64", [Tree::String(text)]) => {
            let bytes = BASE64_STANDARD.decode(text.split_ascii_whitespace().collect::<String>()).ok();
            bytes.and_then(|bytes| String::from_utf8(bytes).ok()).map_or(Tree::Null, Tree::String)
        }
        ("lines", [Tree::String(text)]) => texts(&mut text.lines(), evaluation)?,
        ("split", [Tree::String(text), Tree::String(separator)]) => {
            texts(&mut text.split(separator.as_str()), evaluation)?
        }
        ("descendants", [value, Tree::String(key)]) => {
            let mut found = Vec::new();
            gather(value, key, &mut found);
            Tree::Array(found)
        }
        _ => {
            if let ("join", [separator, Tree::Array(items)]) = (name, arguments) {
                evaluation.spend(weight(separator).saturating_mul(items.len()))?;
            }
            by_the_library(name, arguments).ok_or_else(|| format!("`{name}` was given a value of the wrong type"))?
        }
    })
}

/// Each value under `key`, at any depth and in the order of the text.
fn gather(value: &Tree, key: &str, found: &mut Vec<Tree>) {
    value.items().iter().for_each(|item| gather(item, key, found));
    for (name, field) in value.fields() {
        if name == key { found.push(field.clone()) } else { gather(field, key, found) }
    }
}

fn by_the_library(name: &str, arguments: &[&Tree]) -> Option<Tree> {
    let call = jmespath::compile(&format!("{name}({})", ["[0]", "[1]"].get(..arguments.len())?.join(", "))).ok()?;
    let found =
        call.search(arguments.iter().map(|argument| argument.approximate()).collect::<serde_json::Value>()).ok()?;
    Some((&serde_json::json!(found)).into())
}
