//! Equality and order of values. Numbers are compared by their exact values, and text by its code
//! points.

use std::cmp::Ordering;

use bigdecimal::BigDecimal;
use toolbus_schemas::Json;
use toolbus_schemas::json::Tree;

use super::EvaluationError;
use crate::number;

const TEXT_AGAINST_NUMBER: &str =
    "it compares text with a number: convert the text with `to_number`";

/// A value that can be ordered. Only two of the same variant may be compared.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SortKey<'a> {
    Number(BigDecimal),
    Text(&'a str),
}

/// The keys of values that are all numbers, or all text.
pub(super) fn sort_keys<'a>(
    values: impl IntoIterator<Item = &'a Tree>,
) -> Result<Vec<SortKey<'a>>, EvaluationError> {
    let mut keys: Vec<SortKey> = Vec::new();
    for value in values {
        let key = match value {
            Tree::Number(digits) => SortKey::Number(number::exact(digits)?),
            Tree::String(text) => SortKey::Text(text),
            _ => {
                return Err(EvaluationError::Invalid(
                    "only numbers and text have an order".to_owned(),
                ));
            }
        };
        if keys
            .first()
            .is_some_and(|first| std::mem::discriminant(first) != std::mem::discriminant(&key))
        {
            return Err(EvaluationError::Invalid(TEXT_AGAINST_NUMBER.to_owned()));
        }
        keys.push(key);
    }
    Ok(keys)
}

pub(super) fn order(left: &Tree, right: &Tree) -> Result<Ordering, EvaluationError> {
    let keys = sort_keys([left, right])?;
    Ok(keys[0].cmp(&keys[1]))
}

/// Comparing a number with a string that holds the same number, as in `7 == "7"`, is an error,
/// since either answer could be the intended one.
pub(super) fn equal(left: &Tree, right: &Tree) -> Result<bool, EvaluationError> {
    match (left, right) {
        (Tree::Number(left), Tree::Number(right)) => {
            Ok(left == right || number::exact(left)? == number::exact(right)?)
        }
        (Tree::String(text), number @ Tree::Number(_))
        | (number @ Tree::Number(_), Tree::String(text)) => match parse_number(text) {
            Some(spelled) if equal(&spelled, number)? => {
                Err(EvaluationError::Conversion(TEXT_AGAINST_NUMBER))
            }
            _ => Ok(false),
        },
        (Tree::Array(left), Tree::Array(right)) if left.len() == right.len() => {
            all_equal(left.iter().zip(right))
        }
        (Tree::Object(left), Tree::Object(right)) if left.len() == right.len() => {
            let pairs: Option<Vec<_>> = left
                .iter()
                .map(|(key, field)| Some((field, right.get(key)?)))
                .collect();
            pairs.map_or(Ok(false), all_equal)
        }
        _ => Ok(left == right),
    }
}

fn all_equal<'a>(
    pairs: impl IntoIterator<Item = (&'a Tree, &'a Tree)>,
) -> Result<bool, EvaluationError> {
    for (left, right) in pairs {
        if !equal(left, right)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Parses text as a JSON number.
pub(super) fn parse_number(text: &str) -> Option<Tree> {
    let json: Json = text.parse().ok()?;
    let is_number = json
        .as_str()
        .starts_with(|first: char| first == '-' || first.is_ascii_digit());
    is_number.then(|| Tree::Number(json.as_str().to_owned()))
}
