//! The functions of JMESPath, and a few more that requests and replies need. Each keeps every digit
//! of a number.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bigdecimal::{BigDecimal, RoundingMode};
use jmespath::ast::Ast;
use toolbus_schemas::json::Tree;

use super::EvaluationError;
use super::budget::Budget;
use super::compare::{equal, parse_number, sort_keys};
use crate::{adf, number};

const UNARY_FUNCTIONS: &[&str] = &[
    "abs",
    "adf_to_markdown",
    "avg",
    "base64",
    "ceil",
    "floor",
    "from_base64",
    "keys",
    "length",
    "lines",
    "markdown_to_adf",
    "max",
    "min",
    "reverse",
    "sort",
    "sum",
    "to_array",
    "to_number",
    "to_string",
    "type",
    "values",
];
const BINARY_FUNCTIONS: &[&str] = &[
    "contains",
    "descendants",
    "ends_with",
    "join",
    "split",
    "starts_with",
];
const VARIADIC_FUNCTIONS: &[&str] = &["merge", "not_null"];
/// An inexact average has this many more digits than its sum.
const AVERAGE_DIGITS: u64 = 16;
/// The most indentation that enclosing lists and quotes can add to one line of Markdown.
const MAX_INDENT_BYTES: usize = 128;
/// The approximate memory of the ADF node that one Markdown syntax character may start.
const ADF_NODE_BYTES: usize = 512;

pub(super) fn check(name: &str, arguments: usize) -> Result<(), String> {
    let is_known = match arguments {
        0 => false,
        1 => UNARY_FUNCTIONS.contains(&name) || VARIADIC_FUNCTIONS.contains(&name),
        2 => BINARY_FUNCTIONS.contains(&name) || VARIADIC_FUNCTIONS.contains(&name),
        _ => VARIADIC_FUNCTIONS.contains(&name),
    };
    match name {
        _ if is_known => Ok(()),
        "map" => Err("must call `map` like `map(&name, list)`".to_owned()),
        "sort_by" | "min_by" | "max_by" => {
            Err(format!("must call `{name}` like `{name}(list, &name)`"))
        }
        _ => Err(format!(
            "calls `{name}`, and no such function takes {arguments} arguments"
        )),
    }
}

/// If the function applies an expression to each item of a list, returns that list and that
/// expression.
pub(super) fn keyed_call<'a>(name: &str, arguments: &'a [Ast]) -> Option<(&'a Ast, &'a Ast)> {
    match (name, arguments) {
        ("map", [Ast::Expref { ast, .. }, items]) => Some((items, ast)),
        ("sort_by" | "min_by" | "max_by", [items, Ast::Expref { ast, .. }]) => Some((items, ast)),
        _ => None,
    }
}

/// Sorts `items`, or picks the first with the least or the greatest key. `keys` has one for each
/// item.
pub(super) fn sort_or_pick_by_keys(
    name: &str,
    items: &[Tree],
    keys: &[Tree],
) -> Result<Tree, EvaluationError> {
    let mut keyed: Vec<_> = sort_keys(keys)?.into_iter().zip(items).collect();
    let picked = match name {
        "min" | "min_by" => keyed.iter().min_by(|a, b| a.0.cmp(&b.0)),
        "max" | "max_by" => keyed.iter().min_by(|a, b| b.0.cmp(&a.0)),
        _ => {
            keyed.sort_by(|a, b| a.0.cmp(&b.0));
            return Ok(Tree::Array(
                keyed.into_iter().map(|(_, item)| item.clone()).collect(),
            ));
        }
    };
    Ok(picked.map_or(Tree::Null, |(_, item)| (*item).clone()))
}

pub(super) fn call(
    budget: &mut Budget,
    name: &str,
    arguments: &[&Tree],
) -> Result<Tree, EvaluationError> {
    budget.spend(arguments.iter().map(|argument| argument.weight()).sum())?;
    Ok(match (name, arguments) {
        ("type", [value]) => type_name(value).into(),
        ("to_string", [value]) => Tree::String(value.text()),
        ("to_array", [Tree::Array(items)]) => Tree::Array(items.clone()),
        ("to_array", [value]) => Tree::Array(vec![(*value).clone()]),
        ("to_number", [value @ (Tree::Number(_) | Tree::Null)]) => (*value).clone(),
        ("to_number", [value]) => {
            let spelled = value.as_str().and_then(parse_number);
            spelled.ok_or(EvaluationError::Conversion(
                "`to_number` was given a value that spells no number",
            ))?
        }

        ("abs", [Tree::Number(digits)]) => Tree::Number(digits.trim_start_matches('-').to_owned()),
        ("ceil", [Tree::Number(digits)]) => {
            number_to_tree(&number::exact(digits)?.with_scale_round(0, RoundingMode::Ceiling))
        }
        ("floor", [Tree::Number(digits)]) => {
            number_to_tree(&number::exact(digits)?.with_scale_round(0, RoundingMode::Floor))
        }
        ("sum", [Tree::Array(items)]) => number_to_tree(&sum(name, items)?),
        ("avg", [Tree::Array(items)]) if items.is_empty() => Tree::Null,
        ("avg", [Tree::Array(items)]) => number_to_tree(&average(sum(name, items)?, items.len())),

        ("length", [Tree::String(text)]) => Tree::Number(text.chars().count().to_string()),
        ("length", [Tree::Array(items)]) => Tree::Number(items.len().to_string()),
        ("length", [Tree::Object(fields)]) => Tree::Number(fields.len().to_string()),
        ("reverse", [Tree::String(text)]) => Tree::String(text.chars().rev().collect()),
        ("reverse", [Tree::Array(items)]) => Tree::Array(items.iter().rev().cloned().collect()),
        ("sort" | "min" | "max", [Tree::Array(items)]) => sort_or_pick_by_keys(name, items, items)?,
        ("contains", [Tree::Array(items), sought]) => Tree::Bool(contains(items, sought)?),

        ("contains", [Tree::String(text), Tree::String(part)]) => Tree::Bool(text.contains(part)),
        ("starts_with", [Tree::String(text), Tree::String(part)]) => {
            Tree::Bool(text.starts_with(part))
        }
        ("ends_with", [Tree::String(text), Tree::String(part)]) => Tree::Bool(text.ends_with(part)),
        ("lines", [Tree::String(text)]) => string_array(budget, text.lines())?,
        ("split", [Tree::String(text), Tree::String(separator)]) if !separator.is_empty() => {
            string_array(budget, text.split(separator.as_str()))?
        }
        ("join", [Tree::String(separator), Tree::Array(items)]) => {
            budget.spend(separator.len().saturating_mul(items.len()))?;
            let parts = items
                .iter()
                .map(|item| item.as_str().ok_or_else(|| wrong_item(name, item)));
            Tree::String(parts.collect::<Result<Vec<_>, _>>()?.join(separator))
        }
        ("base64", [Tree::String(text)]) => Tree::String(BASE64_STANDARD.encode(text)),
        ("from_base64", [Tree::String(text)]) => {
            let bytes = BASE64_STANDARD
                .decode(text.split_ascii_whitespace().collect::<String>())
                .ok();
            let decoded = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
            Tree::String(decoded.ok_or(EvaluationError::Conversion(
                "`from_base64` was not given UTF-8 text in base64",
            ))?)
        }

        ("adf_to_markdown", [document]) => {
            budget.spend(count_line_breaks(document) * MAX_INDENT_BYTES)?;
            Tree::String(adf::to_markdown(document).map_err(EvaluationError::Invalid)?)
        }
        ("markdown_to_adf", [Tree::String(text)]) => {
            let marks = text
                .bytes()
                .filter(|byte| b"\n\r*_~`[<|>#&\\".contains(byte))
                .count();
            budget.spend(marks * ADF_NODE_BYTES)?;
            adf::from_markdown(text).map_err(EvaluationError::Invalid)?
        }

        ("keys", [Tree::Object(fields)]) => {
            string_array(budget, fields.keys().map(String::as_str))?
        }
        ("values", [Tree::Object(fields)]) => Tree::Array(fields.values().cloned().collect()),
        ("merge", _)
            if arguments
                .iter()
                .all(|value| matches!(value, Tree::Object(_))) =>
        {
            let fields = arguments.iter().flat_map(|value| value.fields());
            Tree::Object(
                fields
                    .map(|(key, field)| (key.clone(), field.clone()))
                    .collect(),
            )
        }
        ("descendants", [value, Tree::String(key)]) => {
            let mut found = Vec::new();
            collect_descendants(value, key, &mut found);
            Tree::Array(found)
        }
        _ => return Err(wrong_arguments(name, arguments)),
    })
}

pub(super) fn wrong_arguments(name: &str, arguments: &[&Tree]) -> EvaluationError {
    let types: Vec<_> = arguments
        .iter()
        .map(|argument| type_name(argument))
        .collect();
    EvaluationError::Invalid(format!(
        "`{name}` was given a value of the wrong type ({})",
        types.join(", ")
    ))
}

fn wrong_item(name: &str, item: &Tree) -> EvaluationError {
    let conversion = if name == "join" {
        "to_string"
    } else {
        "to_number"
    };
    let kind = type_name(item);
    EvaluationError::Invalid(format!(
        "`{name}` was given an item of the type {kind}: convert the items with `{conversion}`"
    ))
}

fn type_name(value: &Tree) -> &'static str {
    match value {
        Tree::Null => "null",
        Tree::Bool(_) => "boolean",
        Tree::Number(_) => "number",
        Tree::String(_) => "string",
        Tree::Array(_) => "array",
        Tree::Object(_) => "object",
    }
}

fn number_to_tree(number: &BigDecimal) -> Tree {
    // Zero with an exponent would otherwise be written as several zeros, which is not JSON.
    Tree::Number(
        number
            .with_scale(number.fractional_digit_count().max(0))
            .to_plain_string(),
    )
}

fn sum(name: &str, items: &[Tree]) -> Result<BigDecimal, EvaluationError> {
    items
        .iter()
        .try_fold(BigDecimal::default(), |total, item| match item {
            Tree::Number(digits) => Ok(total + number::exact(digits)?),
            other => Err(wrong_item(name, other)),
        })
}

fn average(total: BigDecimal, count: usize) -> BigDecimal {
    let precision = total.digits() + AVERAGE_DIGITS;
    // The dividend is lengthened first, since the library's division stops once it has a hundred
    // digits.
    let lengthened = total.with_scale(total.fractional_digit_count() + 2 * AVERAGE_DIGITS as i64);
    (lengthened / BigDecimal::from(count as u64))
        .with_prec(precision)
        .normalized()
}

fn contains(items: &[Tree], sought: &Tree) -> Result<bool, EvaluationError> {
    let mut answer = Ok(false);
    for item in items {
        match equal(item, sought) {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            Err(fault) => answer = Err(fault),
        }
    }
    answer
}

fn string_array<'a>(
    budget: &mut Budget,
    parts: impl Iterator<Item = &'a str>,
) -> Result<Tree, EvaluationError> {
    parts
        .map(|part| budget.copy(&part.into()))
        .collect::<Result<_, _>>()
        .map(Tree::Array)
}

fn count_line_breaks(value: &Tree) -> usize {
    let parts = value
        .items()
        .iter()
        .chain(value.fields().map(|(_, field)| field));
    value.as_str().map_or(0, |text| text.matches('\n').count())
        + parts.map(count_line_breaks).sum::<usize>()
}

/// Collects each value under `key`, at any depth and in document order.
fn collect_descendants(value: &Tree, key: &str, found: &mut Vec<Tree>) {
    value
        .items()
        .iter()
        .for_each(|item| collect_descendants(item, key, found));
    for (name, field) in value.fields() {
        if name == key {
            found.push(field.clone())
        } else {
            collect_descendants(field, key, found)
        }
    }
}
