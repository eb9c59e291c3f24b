//! JSON that keeps every digit of its numbers.
//!
//! `serde_json::Value` rounds large numbers, so payloads travel as text ([`Json`]) and are only
//! ever inspected or rewritten through a [`Tree`].

use std::borrow::Cow;

use indexmap::IndexMap;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::excerpt;
use crate::limits::MAX_JSON_DEPTH;

/// Any JSON value, kept as the text that it arrived in.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Json(Box<RawValue>);

impl Json {
    pub fn of(value: &impl Serialize) -> serde_json::Result<Self> {
        serde_json::value::to_raw_value(value).map(Self)
    }

    pub fn empty_object() -> Self {
        Tree::Object(IndexMap::new()).to_json()
    }

    pub fn as_str(&self) -> &str {
        self.0.get()
    }

    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_str(self.as_str())
    }

    /// Parses the text, and refuses duplicate keys, lone surrogates and excessive depth.
    pub fn tree(&self) -> Result<Tree, TreeError> {
        Reader {
            text: self.as_str(),
            position: 0,
            mode: Mode::Strict,
        }
        .value(0)
    }

    /// Returns the error that [`Self::tree`] would, without allocating a tree.
    pub fn check(&self) -> Result<(), TreeError> {
        Reader {
            text: self.as_str(),
            position: 0,
            mode: Mode::Discarding,
        }
        .value(0)
        .map(drop)
    }

    /// Parses text that cannot be sent back for correction. A repeated key keeps its last value,
    /// and a lone surrogate is replaced.
    pub fn lenient_tree(&self) -> Result<Tree, TreeError> {
        Reader {
            text: self.as_str(),
            position: 0,
            mode: Mode::Lenient,
        }
        .value(0)
    }
}

impl std::str::FromStr for Json {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> serde_json::Result<Self> {
        serde_json::from_str(text)
    }
}

impl From<&RawValue> for Json {
    fn from(raw: &RawValue) -> Self {
        Self(raw.to_owned())
    }
}

impl From<Value> for Json {
    fn from(value: Value) -> Self {
        Self::of(&value).expect("a Value always serialises")
    }
}

impl PartialEq for Json {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl JsonSchema for Json {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Json".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        true.into()
    }
}

/// Serialises one of our own types. They all have string keys, so this cannot fail.
pub fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    // Most messages fit in this, so the buffer need not grow.
    let mut bytes = Vec::with_capacity(512);
    serde_json::to_writer(&mut bytes, value).expect("messages have only string keys");
    bytes
}

/// A parsed JSON value whose numbers are still text.
#[derive(Clone, Debug, PartialEq)]
pub enum Tree {
    Null,
    Bool(bool),
    Number(String),
    String(String),
    Array(Vec<Tree>),
    Object(IndexMap<String, Tree>),
}

/// Well-formed JSON that two readers could understand differently, or that is too deep to walk.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TreeError {
    #[error("is nested more than {MAX_JSON_DEPTH} deep")]
    TooDeep,
    #[error("has the key {0:?} twice in one object")]
    DuplicateKey(String),
    #[error("has a string with half of a surrogate pair")]
    LoneSurrogate,
}

impl From<&Value> for Tree {
    fn from(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(flag) => Self::Bool(*flag),
            Value::Number(number) => Self::Number(number.to_string()),
            Value::String(text) => Self::String(text.clone()),
            Value::Array(items) => Self::Array(items.iter().map(Self::from).collect()),
            Value::Object(fields) => Self::Object(
                fields
                    .iter()
                    .map(|(key, field)| (key.clone(), field.into()))
                    .collect(),
            ),
        }
    }
}

impl From<&str> for Tree {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

impl Tree {
    pub fn object<'a>(fields: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        Self::Object(
            fields
                .into_iter()
                .map(|(key, field)| (key.to_owned(), field))
                .collect(),
        )
    }

    /// Returns the field, or null if there is no such field.
    pub fn get(&self, key: &str) -> &Self {
        if let Self::Object(fields) = self {
            fields.get(key).unwrap_or(&Self::Null)
        } else {
            &Self::Null
        }
    }

    /// Sets a field. A value that is not an object first becomes an empty object.
    pub fn set(&mut self, key: &str, field: Self) {
        match self {
            Self::Object(fields) => drop(fields.insert(key.to_owned(), field)),
            _ => *self = Self::object([(key, field)]),
        }
    }

    /// Returns an object's fields. Any other value has none.
    pub fn fields(&self) -> impl Iterator<Item = (&String, &Self)> {
        if let Self::Object(fields) = self {
            Some(fields)
        } else {
            None
        }
        .into_iter()
        .flatten()
    }

    /// Returns an array's items. Any other value has none.
    pub fn items(&self) -> &[Self] {
        if let Self::Array(items) = self {
            items
        } else {
            &[]
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self {
            Some(text)
        } else {
            None
        }
    }

    /// Returns a string's content, or the JSON text of any other value.
    pub fn text(&self) -> String {
        if let Self::String(text) = self {
            text.clone()
        } else {
            self.to_json().as_str().to_owned()
        }
    }

    pub fn to_json(&self) -> Json {
        let mut text = Vec::new();
        self.write(&mut text, false);
        serde_json::from_slice(&text).expect("a tree writes valid JSON")
    }

    /// Serialises to a canonical form: no spaces, sorted keys and uniform escapes. Numbers stay as
    /// they were written.
    pub fn canonical(&self) -> Vec<u8> {
        let mut text = Vec::new();
        self.write(&mut text, true);
        text
    }

    /// Returns the part that a JSON Pointer names.
    pub fn at_mut(&mut self, pointer: &str) -> Option<&mut Self> {
        pointer
            .split('/')
            .skip(1)
            .try_fold(self, |tree, step| match tree {
                Self::Object(fields) => fields.get_mut(&step.replace("~1", "/").replace("~0", "~")),
                Self::Array(items) => items.get_mut(step.parse::<usize>().ok()?),
                _ => None,
            })
    }

    /// Converts to a `Value` for a validator, rounding the numbers. The result must never be sent
    /// anywhere.
    pub fn into_approximate(self) -> Value {
        match self {
            Self::Null => Value::Null,
            Self::Bool(flag) => Value::Bool(flag),
            Self::Number(digits) => digits.parse().map_or_else(
                |_| Value::from(digits.parse().unwrap_or(f64::MAX).clamp(f64::MIN, f64::MAX)),
                Value::Number,
            ),
            Self::String(text) => Value::String(text),
            Self::Array(items) => items.into_iter().map(Self::into_approximate).collect(),
            Self::Object(fields) => fields
                .into_iter()
                .map(|(key, value)| (key, value.into_approximate()))
                .collect(),
        }
    }

    fn write(&self, out: &mut Vec<u8>, sorted: bool) {
        let quote = |out: &mut Vec<u8>, text: &str| {
            serde_json::to_writer(out, text).expect("a Vec accepts any write")
        };
        match self {
            Self::Null => out.extend(b"null"),
            Self::Bool(flag) => out.extend(if *flag { "true" } else { "false" }.bytes()),
            Self::Number(digits) => out.extend(digits.bytes()),
            Self::String(text) => quote(out, text),
            Self::Array(items) => {
                out.push(b'[');
                for (index, item) in items.iter().enumerate() {
                    out.extend((index > 0).then_some(b','));
                    item.write(out, sorted);
                }
                out.push(b']');
            }
            Self::Object(fields) => {
                let mut fields: Vec<_> = fields.iter().collect();
                if sorted {
                    fields.sort_unstable_by_key(|(key, _)| *key);
                }
                out.push(b'{');
                for (index, (key, value)) in fields.into_iter().enumerate() {
                    out.extend((index > 0).then_some(b','));
                    quote(out, key);
                    out.push(b':');
                    value.write(out, sorted);
                }
                out.push(b'}');
            }
        }
    }
}

/// Lets `serde_json` lay a tree out, for instance with indentation.
impl Serialize for Tree {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => serializer.serialize_unit(),
            Self::Bool(flag) => serializer.serialize_bool(*flag),
            Self::Number(digits) => digits
                .parse::<Json>()
                .map_err(serde::ser::Error::custom)?
                .serialize(serializer),
            Self::String(text) => serializer.serialize_str(text),
            Self::Array(items) => serializer.collect_seq(items),
            Self::Object(fields) => serializer.collect_map(fields),
        }
    }
}

/// Walks text that `serde_json` has already found well-formed, so it looks for no syntax errors.
struct Reader<'a> {
    text: &'a str,
    position: usize,
    mode: Mode,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Strict,
    Lenient,
    /// Makes the checks of `Strict`, but discards items and field values.
    Discarding,
}

impl Reader<'_> {
    fn value(&mut self, depth: usize) -> Result<Tree, TreeError> {
        match self.next_token() {
            b'[' | b'{' if depth == MAX_JSON_DEPTH => Err(TreeError::TooDeep),
            b'[' => {
                let mut items = Vec::new();
                self.position += 1;
                while self.next_token() != b']' {
                    items.extend(self.nested_value(depth)?);
                }
                items.shrink_to_fit();
                self.position += 1;
                Ok(Tree::Array(items))
            }
            b'{' => {
                let mut fields = IndexMap::new();
                self.position += 1;
                while self.next_token() != b'}' {
                    let key = self.string()?;
                    if self.mode != Mode::Lenient && fields.contains_key(&key) {
                        return Err(TreeError::DuplicateKey(excerpt(&key, 64).into_owned()));
                    }
                    fields.insert(key, self.nested_value(depth)?.unwrap_or(Tree::Null));
                }
                fields.shrink_to_fit();
                self.position += 1;
                Ok(Tree::Object(fields))
            }
            b'"' => self.string().map(Tree::String),
            _ => {
                let rest = &self.text[self.position..];
                let word = &rest[..rest
                    .find([',', ']', '}', ' ', '\t', '\r', '\n'])
                    .unwrap_or(rest.len())];
                self.position += word.len();
                Ok(match word {
                    "null" => Tree::Null,
                    "true" => Tree::Bool(true),
                    "false" => Tree::Bool(false),
                    digits => Tree::Number(digits.to_owned()),
                })
            }
        }
    }

    fn nested_value(&mut self, depth: usize) -> Result<Option<Tree>, TreeError> {
        Ok(Some(self.value(depth + 1)?).filter(|_| self.mode != Mode::Discarding))
    }

    fn next_token(&mut self) -> u8 {
        while b",: \t\r\n".contains(&self.text.as_bytes()[self.position]) {
            self.position += 1;
        }
        self.text.as_bytes()[self.position]
    }

    fn string(&mut self) -> Result<String, TreeError> {
        // Read as bytes, so that a lone surrogate is not an error yet.
        let mut strings = serde_json::Deserializer::from_str(&self.text[self.position..])
            .into_iter::<serde_bytes::ByteBuf>();
        let bytes = strings
            .next()
            .and_then(Result::ok)
            .ok_or(TreeError::LoneSurrogate)?;
        self.position += strings.byte_offset();
        String::from_utf8(bytes.into_vec()).or_else(|error| {
            (self.mode == Mode::Lenient)
                .then(|| String::from_utf8_lossy(error.as_bytes()).into_owned())
                .ok_or(TreeError::LoneSurrogate)
        })
    }
}

/// Escapes one key for a JSON Pointer.
pub fn escape_pointer(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{any_tree, tree};

    proptest! {
        #![proptest_config(crate::testing::seeded_config(300))]

        #[test]
        fn a_tree_survives_being_written_and_read(original in any_tree()) {
            prop_assert_eq!(&original.to_json().tree().unwrap(), &original);
            prop_assert_eq!(&tree(std::str::from_utf8(&original.canonical()).unwrap()), &original);
        }

        #[test]
        fn spacing_changes_nothing(original in any_tree()) {
            let value = original.clone().into_approximate();
            prop_assert_eq!(tree(&format!(" {value:#}\n")), tree(&value.to_string()));
        }
    }

    #[test]
    fn the_canonical_form_ignores_order_and_escapes_but_not_digits() {
        assert_eq!(
            tree(r#"{"b": "\u0041", "a": []}"#).canonical(),
            br#"{"a":[],"b":"A"}"#
        );
        assert_ne!(
            tree("18446744073709551617").canonical(),
            tree("18446744073709551618").canonical()
        );
    }

    #[test]
    fn ambiguous_or_deep_json_is_refused() {
        let error = |text: &str| text.parse::<Json>().unwrap().tree().err();
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert_eq!(
            error(r#"{"a":1,"\u0061":2}"#),
            Some(TreeError::DuplicateKey("a".into()))
        );
        assert_eq!(error(r#"["\ud83c"]"#), Some(TreeError::LoneSurrogate));
        assert_eq!(error(&nested(100)), None);
        assert_eq!(error(&nested(101)), Some(TreeError::TooDeep));
        assert_eq!(error(&nested(1_000_000)), Some(TreeError::TooDeep));
    }
}
