//! Estimates how much memory JSON will take once parsed, without parsing it. That estimate is
//! called its weight.

use crate::json::Tree;
use crate::limits::MAX_JSON_VALUES;
use crate::{CallError, Code};

/// The memory that one parsed value takes, excluding its text.
const NODE_BYTES: usize = 80;
/// The extra memory that a value takes when it is a field of an object.
const FIELD_BYTES: usize = 64;

/// The length of a JSON text, and the number of values in it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct JsonSize {
    pub bytes: usize,
    /// An empty array or object counts twice.
    pub values: usize,
}

impl JsonSize {
    /// Measures a JSON text, which need not be well formed.
    pub fn of(text: impl AsRef<[u8]>) -> Self {
        let text = text.as_ref();
        let mut values = 1;
        let mut rest = text;
        while let [first, after @ ..] = rest {
            rest = after;
            match first {
                b',' | b'[' | b'{' => values += 1,
                b'"' => rest = skip_string(rest),
                _ => {}
            }
        }
        Self {
            bytes: text.len(),
            values,
        }
    }

    /// Returns the largest size that a text of this length can have and still be admitted.
    pub fn upper_bound_for(bytes: usize) -> Self {
        Self {
            bytes,
            values: (bytes / 2 + 1).min(MAX_JSON_VALUES),
        }
    }

    /// Returns an upper bound on the memory that the parsed value takes, in bytes.
    pub fn weight(self) -> usize {
        self.bytes + self.values * (NODE_BYTES + FIELD_BYTES)
    }

    /// Refuses a text with too many values. `subject` names the text in the error.
    pub fn check_value_count(self, subject: &str) -> Result<Self, CallError> {
        if self.values <= MAX_JSON_VALUES {
            return Ok(self);
        }
        let message = format!(
            "{subject} holds over {MAX_JSON_VALUES} JSON values: \
             pass the data as an artifact or as text"
        );
        Err(CallError::new(Code::TOO_LARGE, message)
            .with_detail("limit", "json_values")
            .with_detail("value", MAX_JSON_VALUES))
    }
}

impl std::iter::Sum for JsonSize {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::default(), |sum, size| Self {
            bytes: sum.bytes + size.bytes,
            values: sum.values + size.values,
        })
    }
}

/// Returns what follows the end of a string. `text` starts just after the string's opening quote.
pub fn skip_string(mut text: &[u8]) -> &[u8] {
    while let Some(at) = memchr::memchr2(b'"', b'\\', text) {
        if text[at] == b'"' {
            return &text[at + 1..];
        }
        text = text.get(at + 2..).unwrap_or_default();
    }
    &[]
}

impl Tree {
    /// Estimates the memory that the tree takes, in bytes.
    pub fn weight(&self) -> usize {
        NODE_BYTES
            + match self {
                Self::Null | Self::Bool(_) => 0,
                Self::String(text) | Self::Number(text) => text.len(),
                Self::Array(items) => items.iter().map(Self::weight).sum(),
                Self::Object(fields) => fields
                    .iter()
                    .map(|(key, field)| FIELD_BYTES + key.len() + field.weight())
                    .sum(),
            }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::any_tree;

    #[test]
    fn only_what_stands_outside_strings_is_counted() {
        assert_eq!(JsonSize::of(r#"{"a,[": ["\",{\\", 1, 2]}"#).values, 5);
        assert_eq!(JsonSize::of(r#"["unended, \"#).values, 2);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_config(300))]

        #[test]
        fn the_weight_of_a_text_is_never_below_that_of_its_tree(tree in any_tree()) {
            prop_assert!(JsonSize::of(tree.to_json().as_str()).weight() >= tree.weight());
        }
    }
}
