//! Reads a reply one level at a time, so that the arguments within it stay exactly as they were
//! written.

use indexmap::IndexMap;
use serde_json::value::RawValue;

/// The non-null fields of one object. SDKs write either `finish_reason` or `finishReason`, so keys
/// are stored and looked up in lower case and without `_`.
#[derive(Default)]
pub(super) struct Fields<'a>(IndexMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    /// Anything but an object has no fields.
    pub(super) fn of(json: &'a str) -> Self {
        let fields: IndexMap<String, &RawValue> = serde_json::from_str(json).unwrap_or_default();
        let present = fields
            .into_iter()
            .filter(|(_, value)| value.get() != "null");
        Self(
            present
                .map(|(key, value)| (key.replace('_', "").to_lowercase(), value))
                .collect(),
        )
    }

    /// Returns the fields of each item, or `None` if `json` is not an array.
    pub(super) fn of_each(json: &'a str) -> Option<Vec<Self>> {
        let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
        Some(
            items
                .into_iter()
                .map(|item| Self::of(item.get()))
                .filter(|item| !item.0.is_empty())
                .collect(),
        )
    }

    pub(super) fn json(&self, key: &str) -> Option<&'a str> {
        self.0.get(key).map(|value| value.get())
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.json(key)
            .is_some_and(|json| !["[]", "{}", "false"].contains(&json))
    }

    pub(super) fn object(&self, key: &str) -> Self {
        self.json(key).map(Self::of).unwrap_or_default()
    }

    pub(super) fn list(&self, key: &str) -> Option<Vec<Self>> {
        Self::of_each(self.json(key)?)
    }

    pub(super) fn string(&self, key: &str) -> Option<String> {
        serde_json::from_str(self.json(key)?).ok()
    }

    pub(super) fn is(&self, key: &str, word: &str) -> bool {
        self.string(key).is_some_and(|given| given == word)
    }
}
