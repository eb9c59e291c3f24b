//! Writes lists and objects as the text of a path, a header, a query or a form. A value that would
//! be ambiguous in its style is rejected, so that the server never reads it as a different value.

use std::collections::{BTreeMap, HashMap};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use toolbus_schemas::json::Tree;
use toolbus_schemas::manifest::Style;
use toolbus_schemas::{CallError, Code, excerpt};

use crate::validation::Side;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
pub(super) const MAX_URL_BYTES: usize = 32 * 1024;
const MAX_FORM_BYTES: usize = 16 * toolbus_schemas::limits::MIB;
const MAX_FIELDS: usize = 100_000;

const NULL_ITEM_PROBLEM: &str = "a list may not hold null, which only JSON can express";
const NESTED_VALUE_PROBLEM: &str =
    "its style has no way to write a list or an object within another";
const SEPARATOR_PROBLEM: &str = "an item holds the character that separates the items";
const EMPTY_VALUE_PROBLEM: &str =
    "its style has no way to write null, an empty list or an empty object; leave it out";
const BRACKET_IN_KEY_PROBLEM: &str = "a key may not be empty or hold a square bracket";

/// Where a value is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RequestLocation {
    Path,
    Header,
    Query,
    Form,
    Multipart,
}

impl RequestLocation {
    pub(super) fn supports(self, style: Style) -> bool {
        match style {
            Style::Json | Style::Comma | Style::Space | Style::Pipe => true,
            Style::Tab => self != Self::Header,
            Style::Pairs => matches!(self, Self::Path | Self::Header),
            Style::Label | Style::LabelExploded | Style::Matrix | Style::MatrixExploded => {
                self == Self::Path
            }
            Style::Repeat | Style::DeepObject | Style::Explode | Style::JsonObjects => {
                matches!(self, Self::Query | Self::Form | Self::Multipart)
            }
        }
    }

    fn max_bytes(self) -> usize {
        if self == Self::Query {
            MAX_URL_BYTES
        } else {
            MAX_FORM_BYTES
        }
    }

    fn too_large(self) -> CallError {
        let problem = format!(
            "make a query or a form of over {} bytes or {MAX_FIELDS} fields",
            self.max_bytes()
        );
        CallError::for_field(Code::TOO_LARGE, "parameters", problem)
    }
}

pub(super) fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

pub(super) fn is_artifact(value: &Tree) -> bool {
    value.get("$artifact").as_str().is_some()
}

/// The message names the field and quotes no value, which could be a secret.
pub(super) fn unsendable_error(name: &str, problem: &str) -> CallError {
    CallError::for_field(
        Code::SCHEMA_VIOLATION,
        &excerpt(name, 256),
        format!("cannot be sent: {problem}"),
    )
    .with_detail("side", Side::Parameters.as_str())
}

/// Writes a value as a single text, for the styles that produce one. `encode` is applied to
/// everything except the style's punctuation.
pub(super) fn to_styled_text(
    name: &str,
    value: &Tree,
    style: Style,
    encode: fn(&str) -> String,
) -> Result<String, &'static str> {
    let join = |between, within| join(value, between, within, encode);
    let name = encode(name);
    Ok(match style {
        Style::Json => encode(value.to_json().as_str()),
        Style::Space => join(' ', ' ')?.replace(' ', &encode(" ")),
        Style::Pipe => join('|', '|')?.replace('|', &encode("|")),
        Style::Tab => join('\t', '\t')?.replace('\t', &encode("\t")),
        Style::Pairs => join(',', '=')?,
        Style::Label => format!(".{}", join(',', ',')?),
        Style::LabelExploded => format!(".{}", join('.', '=')?),
        Style::Matrix => format!(";{name}={}", join(',', ',')?),
        Style::MatrixExploded if matches!(value, Tree::Object(_)) => {
            format!(";{}", join(';', '=')?)
        }
        Style::MatrixExploded => join(';', '=')?
            .split(';')
            .map(|item| format!(";{name}={item}"))
            .collect(),
        Style::Comma | Style::Repeat | Style::DeepObject | Style::Explode | Style::JsonObjects => {
            join(',', ',')?
        }
    })
}

/// Most servers undo the escapes before they split, so escaping a separator within an item would
/// not keep it whole.
fn join(
    value: &Tree,
    between: char,
    within: char,
    encode: fn(&str) -> String,
) -> Result<String, &'static str> {
    let item = |item: &Tree| match item {
        Tree::Null => Err(NULL_ITEM_PROBLEM),
        Tree::Array(_) | Tree::Object(_) => Err(NESTED_VALUE_PROBLEM),
        Tree::String(text) if text.contains(between) => Err(SEPARATOR_PROBLEM),
        scalar => Ok(encode(&scalar.text())),
    };
    let pair = |(key, field): (&String, &Tree)| match key.contains([between, within]) {
        true => Err(SEPARATOR_PROBLEM),
        false => Ok(format!("{}{within}{}", encode(key), item(field)?)),
    };
    let items: Vec<String> = match value {
        Tree::Array(items) => items.iter().map(item).collect::<Result<_, _>>()?,
        Tree::Object(_) => non_null_fields(value).map(pair).collect::<Result<_, _>>()?,
        scalar => return Ok(encode(&scalar.text())),
    };
    Ok(items.join(&between.to_string()))
}

/// Outside JSON, a field that is null is one that was not given.
pub(super) fn non_null_fields(object: &Tree) -> impl Iterator<Item = (&String, &Tree)> {
    object.fields().filter(|(_, field)| **field != Tree::Null)
}

pub(super) fn is_empty(value: &Tree) -> bool {
    match value {
        Tree::Array(items) => items.is_empty(),
        Tree::Object(fields) => fields.is_empty(),
        _ => false,
    }
}

/// One `name=value` of a query or a form, or one part of a multipart body.
pub(super) struct Field {
    pub name: String,
    pub value: Tree,
    pub style: Style,
}

/// Builds the text of a query or a form. `reserved` are the names that other parameters are sent
/// under.
pub(super) fn url_encoded(
    object: &Tree,
    styles: &BTreeMap<String, Style>,
    location: RequestLocation,
    reserved: &[String],
) -> Result<String, CallError> {
    let mut text = String::new();
    for Field { name, value, style } in fields(object, styles, location, reserved)? {
        let mut escaped = escape(&value.text());
        if style == Style::Comma {
            escaped = escaped.replace("%2C", ",");
        }
        text.extend([
            if text.is_empty() { "" } else { "&" },
            &escape(&name),
            "=",
            &escaped,
        ]);
        if text.len() > location.max_bytes() {
            return Err(location.too_large());
        }
    }
    Ok(text)
}

/// Flattens an object into fields. A list can repeat a long name, so the fields can be far larger
/// than `object`.
pub(super) fn fields(
    object: &Tree,
    styles: &BTreeMap<String, Style>,
    location: RequestLocation,
    reserved: &[String],
) -> Result<Vec<Field>, CallError> {
    if !matches!(object, Tree::Null | Tree::Object(_)) {
        let name = if location == RequestLocation::Query {
            "run.query"
        } else {
            "run.body"
        };
        return Err(unsendable_error(
            name,
            "a query or a form is made from an object",
        ));
    }
    let default_style = if location == RequestLocation::Multipart {
        Style::JsonObjects
    } else {
        Style::Repeat
    };
    let mut writer = FieldWriter {
        location,
        style: default_style,
        name: String::new(),
        fields: Vec::new(),
        bytes: 0,
    };
    let given = object.fields().map(|(name, _)| name);
    let mut owners: HashMap<&String, &String> =
        given.chain(reserved).map(|name| (name, name)).collect();
    for (name, value) in object.fields() {
        writer.style = styles
            .get(name)
            .or(styles.get("*"))
            .copied()
            .unwrap_or(default_style);
        writer.name.clone_from(name);
        if writer.style == Style::Explode && !writer.is_single(value) {
            for (key, _) in non_null_fields(value) {
                if *owners.entry(key).or_insert(name) != name {
                    return Err(unsendable_error(
                        name,
                        "one of its keys is the name of another field",
                    ));
                }
            }
        }
        writer.write(value).map_err(|error| match error {
            WriteError::TooLarge => location.too_large(),
            WriteError::Unrepresentable(problem) => unsendable_error(name, problem),
        })?;
    }
    Ok(writer.fields)
}

enum WriteError {
    TooLarge,
    Unrepresentable(&'static str),
}

struct FieldWriter {
    location: RequestLocation,
    style: Style,
    /// The name of the value being written. It grows and shrinks as the writer enters and leaves
    /// objects.
    name: String,
    fields: Vec<Field>,
    bytes: usize,
}

impl FieldWriter {
    fn write(&mut self, value: &Tree) -> Result<(), WriteError> {
        let is_query = self.location == RequestLocation::Query;
        match self.style {
            // In such a body, null or an empty list asks to clear a value. Leaving it out would
            // keep the value.
            Style::DeepObject if !is_query => self.write_bracketed(value),
            _ if *value == Tree::Null => Ok(()),
            Style::Json => self.push(Tree::String(value.to_json().as_str().to_owned())),
            Style::JsonObjects => self.write_repeated(value),
            _ if is_query && is_empty(value) => Ok(()),
            _ if self.is_single(value) => self.push(value.clone()),
            Style::Repeat if is_empty(value) => Ok(()),
            Style::Repeat | Style::DeepObject => self.write_bracketed(value),
            Style::Explode if matches!(value, Tree::Array(_)) => self.write_repeated(value),
            Style::Explode => non_null_fields(value).try_for_each(|(key, field)| {
                self.name.clone_from(key);
                self.write_repeated(field)
            }),
            style => {
                let text = to_styled_text(&self.name, value, style, str::to_owned)
                    .map_err(WriteError::Unrepresentable)?;
                self.push(Tree::String(text))
            }
        }
    }

    fn is_single(&self, value: &Tree) -> bool {
        match value {
            Tree::Array(_) => false,
            Tree::Object(_) => self.location == RequestLocation::Multipart && is_artifact(value),
            _ => true,
        }
    }

    fn write_repeated(&mut self, value: &Tree) -> Result<(), WriteError> {
        let items = if let Tree::Array(items) = value {
            items
        } else {
            std::slice::from_ref(value)
        };
        items.iter().try_for_each(|item| match item {
            Tree::Null => Err(WriteError::Unrepresentable(NULL_ITEM_PROBLEM)),
            _ if self.is_single(item) || self.style == Style::JsonObjects => {
                self.push(item.clone())
            }
            _ => Err(WriteError::Unrepresentable(NESTED_VALUE_PROBLEM)),
        })
    }

    fn write_bracketed(&mut self, value: &Tree) -> Result<(), WriteError> {
        let is_deep = self.style == Style::DeepObject;
        match value {
            _ if *value == Tree::Null || is_empty(value) => {
                Err(WriteError::Unrepresentable(EMPTY_VALUE_PROBLEM))
            }
            _ if self.is_single(value) => self.push(value.clone()),
            Tree::Array(items) => {
                items
                    .iter()
                    .enumerate()
                    .try_for_each(|(index, item)| match item {
                        Tree::Null => Err(WriteError::Unrepresentable(NULL_ITEM_PROBLEM)),
                        _ if !is_deep && self.is_single(item) => self.push(item.clone()),
                        _ => self.write_under_key(&index.to_string(), item),
                    })
            }
            _ => {
                let keeps_null = is_deep && self.location != RequestLocation::Query;
                let mut fields = value
                    .fields()
                    .filter(|(_, field)| keeps_null || **field != Tree::Null);
                fields.try_for_each(|(key, field)| self.write_under_key(key, field))
            }
        }
    }

    fn write_under_key(&mut self, key: &str, value: &Tree) -> Result<(), WriteError> {
        if key.is_empty() || key.contains(['[', ']']) {
            return Err(WriteError::Unrepresentable(BRACKET_IN_KEY_PROBLEM));
        }
        let outer = self.name.len();
        self.name.extend(["[", key, "]"]);
        self.write_bracketed(value)?;
        self.name.truncate(outer);
        Ok(())
    }

    fn push(&mut self, value: Tree) -> Result<(), WriteError> {
        self.bytes += self.name.len() + value.text().len();
        if self.bytes > self.location.max_bytes() || self.fields.len() == MAX_FIELDS {
            return Err(WriteError::TooLarge);
        }
        self.fields.push(Field {
            name: self.name.clone(),
            value,
            style: self.style,
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::tree;

    /// The field `f`, with the escapes undone.
    fn written(value: &str, style: Style, location: RequestLocation) -> Result<String, CallError> {
        let styles = BTreeMap::from([("f".to_owned(), style)]);
        let text = url_encoded(
            &Tree::object([("f", tree(value))]),
            &styles,
            location,
            &["limit".to_owned()],
        )?;
        Ok(percent_encoding::percent_decode_str(&text)
            .decode_utf8()
            .unwrap()
            .into_owned())
    }

    #[test]
    fn each_style_of_a_query_writes_lists_and_objects() {
        for (style, list, object) in [
            (Style::Repeat, "f=1&f=2.50", "f[a]=1&f[b]=x"),
            (Style::DeepObject, "f[0]=1&f[1]=2.50", "f[a]=1&f[b]=x"),
            (Style::Explode, "f=1&f=2.50", "a=1&b=x"),
            (
                Style::JsonObjects,
                "f=1&f=2.50",
                r#"f={"a":1,"b":"x","c":null}"#,
            ),
            (Style::Json, "f=[1,2.50]", r#"f={"a":1,"b":"x","c":null}"#),
            (Style::Comma, "f=1,2.50", "f=a,1,b,x"),
            (Style::Space, "f=1 2.50", "f=a 1 b x"),
            (Style::Pipe, "f=1|2.50", "f=a|1|b|x"),
            (Style::Tab, "f=1\t2.50", "f=a\t1\tb\tx"),
        ] {
            assert_eq!(
                written("[1, 2.50]", style, RequestLocation::Query).unwrap(),
                list
            );
            assert_eq!(
                written(
                    r#"{"a": 1, "b": "x", "c": null}"#,
                    style,
                    RequestLocation::Query
                )
                .unwrap(),
                object
            );
            assert_eq!(written("null", style, RequestLocation::Query).unwrap(), "");
        }
        let nested = r#"[{"tags": ["a"], "at": {"x": 1}}]"#;
        assert_eq!(
            written(nested, Style::DeepObject, RequestLocation::Form).unwrap(),
            "f[0][tags][0]=a&f[0][at][x]=1"
        );
        assert_eq!(
            written(nested, Style::Repeat, RequestLocation::Form).unwrap(),
            "f[0][tags]=a&f[0][at][x]=1"
        );
    }

    #[test]
    fn each_style_of_a_path_writes_lists_and_objects() {
        for (style, expected) in [
            (Style::Comma, ["x%2F", "1,2", "a,1,b,2"]),
            (Style::Pairs, ["x%2F", "1,2", "a=1,b=2"]),
            (Style::Pipe, ["x%2F", "1%7C2", "a%7C1%7Cb%7C2"]),
            (Style::Label, [".x%2F", ".1,2", ".a,1,b,2"]),
            (Style::LabelExploded, [".x%2F", ".1.2", ".a=1.b=2"]),
            (Style::Matrix, [";f=x%2F", ";f=1,2", ";f=a,1,b,2"]),
            (Style::MatrixExploded, [";f=x%2F", ";f=1;f=2", ";a=1;b=2"]),
        ] {
            let values = [r#""x/""#, "[1, 2]", r#"{"a": 1, "b": 2}"#];
            assert_eq!(
                values.map(|value| to_styled_text("f", &tree(value), style, escape).unwrap()),
                expected
            );
        }
    }

    #[test]
    fn what_would_arrive_as_another_value_is_refused() {
        for (value, style, cause) in [
            (r#"["a,b", "c"]"#, Style::Comma, SEPARATOR_PROBLEM),
            (r#"["a b"]"#, Style::Space, SEPARATOR_PROBLEM),
            ("[[1], [2]]", Style::Pipe, NESTED_VALUE_PROBLEM),
            (r#"{"a": {"b": 1}}"#, Style::Explode, NESTED_VALUE_PROBLEM),
            (
                r#"{"limit": 1}"#,
                Style::Explode,
                "the name of another field",
            ),
            ("[1, null]", Style::Repeat, NULL_ITEM_PROBLEM),
            (r#"{"a][b": 1}"#, Style::Repeat, BRACKET_IN_KEY_PROBLEM),
            ("[]", Style::DeepObject, EMPTY_VALUE_PROBLEM),
            (r#"{"a": null}"#, Style::DeepObject, EMPTY_VALUE_PROBLEM),
            (r#"[{}, {"a": 1}]"#, Style::Repeat, EMPTY_VALUE_PROBLEM),
        ] {
            let error = written(value, style, RequestLocation::Form).unwrap_err();
            assert_eq!(error.code, Code::SCHEMA_VIOLATION);
            assert!(error.message.contains(cause), "{value}: {error}");
        }
    }

    #[test]
    fn a_long_name_is_sent_whole() {
        let key = "k".repeat(1000);
        assert_eq!(
            written(
                &format!(r#"{{"{key}": 1}}"#),
                Style::Repeat,
                RequestLocation::Form
            )
            .unwrap(),
            format!("f[{key}]=1")
        );
    }
}
