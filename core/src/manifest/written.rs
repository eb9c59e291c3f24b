//! Compares a manifest as it was written with what was read from it, and finds where the two mean
//! different things.
//!
//! A number in a free-form part is read as a double, and YAML gives `!`, `,` and `007` meanings
//! that few authors intend.

use std::collections::HashMap;

use indexmap::IndexMap;
use serde_json::Value;
use serde_saphyr::granit_parser::{Event, Parser, StructureStyle};
use toolbus_schemas::json::{Tree, TreeError};
use toolbus_schemas::{Json, excerpt};

use crate::number::exact;

const TEMPLATE_FIELDS: [&str; 5] = ["query", "headers", "body", "variables", "result"];

/// A place where the manifest would be read differently from how its author probably meant it.
pub(super) struct Misreading {
    pub line: Option<usize>,
    pub field: String,
    pub cause: String,
}

pub(super) fn json_as_written(text: &str) -> Result<Tree, Misreading> {
    match text.parse::<Json>().map(|json| json.tree()) {
        Ok(Ok(tree)) => Ok(tree),
        Ok(Err(error @ TreeError::DuplicateKey(_))) => Err(Misreading {
            line: None,
            field: String::new(),
            cause: format!("the text {error}"),
        }),
        Ok(Err(_)) | Err(_) => Ok(Tree::Null),
    }
}

/// A YAML list or mapping whose end has not been reached yet.
struct OpenCollection {
    tree: Tree,
    anchor: usize,
    is_in_braces: bool,
    /// The key of the value that comes next.
    key: Option<String>,
}

/// Parses YAML, keeping each scalar's text as written.
///
/// The YAML reader must already have accepted `text`, so that its aliases are within that reader's
/// budget. Every unquoted scalar becomes a [`Tree::Number`] of its text, since any of them may have
/// been read as a number.
pub(super) fn yaml_as_written(text: &str) -> Result<Tree, Misreading> {
    let mut open: Vec<OpenCollection> = Vec::new();
    let mut anchors = HashMap::<usize, Tree>::new();
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let doubt = |cause| Misreading {
            line: Some(span.start.line()),
            field: String::new(),
            cause,
        };
        if let Event::Scalar { tag: Some(tag), .. }
        | Event::SequenceStart { tag: Some(tag), .. }
        | Event::MappingStart { tag: Some(tag), .. } = &event
            && !tag.is_yaml_core_schema()
        {
            return Err(doubt(
                "a value begins with `!`, which YAML drops as a tag: put the value in quotes"
                    .to_owned(),
            ));
        }
        let (tree, anchor) = match event {
            Event::Scalar {
                value,
                style,
                anchor_id,
                ..
            } if style.is_plain() => {
                let is_absent = value == "~" && span.slice(text) != Some("~");
                if let Some(OpenCollection {
                    key: Some(key),
                    is_in_braces: true,
                    ..
                }) = open.last().filter(|_| is_absent)
                {
                    let key = excerpt(key, 64);
                    return Err(doubt(format!(
                        "`{key}` has no value. Within braces, put text that holds a comma in \
                         quotes, and a space after each colon"
                    )));
                }
                (Tree::Number(value.into_owned()), anchor_id)
            }
            Event::Scalar {
                value, anchor_id, ..
            } => (Tree::String(value.into_owned()), anchor_id),
            Event::Alias { anchor_id, .. } => {
                (anchors.get(&anchor_id).cloned().unwrap_or(Tree::Null), 0)
            }
            Event::SequenceStart { anchor_id, .. } => {
                open.push(OpenCollection {
                    tree: Tree::Array(Vec::new()),
                    anchor: anchor_id,
                    is_in_braces: false,
                    key: None,
                });
                continue;
            }
            Event::MappingStart {
                anchor_id, style, ..
            } => {
                let is_in_braces = matches!(style, StructureStyle::Flow);
                open.push(OpenCollection {
                    tree: Tree::Object(IndexMap::new()),
                    anchor: anchor_id,
                    is_in_braces,
                    key: None,
                });
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => match open.pop() {
                Some(ended) => (apply_merge_keys(ended.tree), ended.anchor),
                None => break,
            },
            _ => continue,
        };
        if anchor != 0 {
            anchors.insert(anchor, tree.clone());
        }
        match (open.last_mut(), tree) {
            (None, tree) => return Ok(tree),
            (
                Some(OpenCollection {
                    tree: Tree::Array(items),
                    ..
                }),
                tree,
            ) => items.push(tree),
            (
                Some(OpenCollection {
                    key: key @ None, ..
                }),
                Tree::Number(name) | Tree::String(name),
            ) => *key = Some(name),
            (
                Some(OpenCollection {
                    key: key @ None, ..
                }),
                _,
            ) => *key = Some(String::new()),
            (Some(mapping), tree) => mapping
                .tree
                .set(&mapping.key.take().unwrap_or_default(), tree),
        }
    }
    Ok(Tree::Null)
}

/// Expands a mapping's `<<` merge key into the fields that it brings in.
fn apply_merge_keys(tree: Tree) -> Tree {
    let Tree::Object(mut fields) = tree else {
        return tree;
    };
    if let Some(sources) = fields.shift_remove("<<") {
        for (key, field) in sources
            .items()
            .iter()
            .chain([&sources])
            .flat_map(Tree::fields)
        {
            fields.entry(key.clone()).or_insert_with(|| field.clone());
        }
    }
    Tree::Object(fields)
}

/// Deals with numbers whose digits changed in parsing. In a template, such a number becomes an
/// expression that restores its digits. Elsewhere it is refused. Returns whether `read` was
/// modified.
pub(super) fn preserve_numbers(written: &Tree, read: &mut Value) -> Result<bool, Misreading> {
    compare(written, read, &mut Vec::new())
}

fn compare<'a>(
    written: &'a Tree,
    read: &mut Value,
    path: &mut Vec<&'a str>,
) -> Result<bool, Misreading> {
    let mut has_changed = false;
    match (written, &mut *read) {
        (Tree::Object(fields), Value::Object(read_fields)) => {
            for (key, field) in fields {
                if let Some(read_field) = read_fields.get_mut(key) {
                    path.push(key);
                    has_changed |= compare(field, read_field, path)?;
                    path.pop();
                }
            }
        }
        (Tree::Array(items), Value::Array(read_items)) => {
            for (item, read_item) in items.iter().zip(read_items) {
                has_changed |= compare(item, read_item, path)?;
            }
        }
        (Tree::Number(digits), Value::Number(number)) if *digits != number.to_string() => {
            let number = number.to_string();
            let is_json = digits.parse::<Json>().is_ok();
            let is_template = match path[..] {
                ["run", "steps", _, "parameters", ..] => true,
                ["run", field, ..] => TEMPLATE_FIELDS.contains(&field),
                _ => false,
            };
            if is_template && is_json {
                *read = format!("${{to_number('{digits}')}}").into();
                return Ok(true);
            }
            let is_misread = match path[..] {
                _ if is_template => true,
                ["run", "steps", ..] => true,
                ["parameters_schema" | "result_schema" | "examples", ..]
                | ["tools", _, "examples", ..] => {
                    let is_bound = path
                        .last()
                        .is_some_and(|key| key.starts_with("min") || key.starts_with("max"));
                    if is_json {
                        exact(digits).ok() != exact(&number).ok()
                    } else {
                        !is_bound
                    }
                }
                // A typed field accepts only a number, so the author cannot have meant text.
                _ => false,
            };
            if is_misread {
                let digits = excerpt(digits, 64);
                let cause = format!(
                    "{digits} would be read as {number}: put it in quotes if it is text, or \
                     write {number}"
                );
                return Err(Misreading {
                    line: None,
                    field: path.join("."),
                    cause,
                });
            }
        }
        _ => {}
    }
    Ok(has_changed)
}
