//! Counts the errors that the validator builds, and stops it at a bound.
//!
//! The library has no such setting. It does read values through a trait, and asks a value for
//! `to_value` only to put it in an error. So this is `serde_json::Value` under another name, whose
//! `to_value` counts.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use jsonschema::JsonType;
use jsonschema::json::{Array, Json, Node, NodeIdentity, Object, SerdeJson};
use serde_json::{Map, Number, Value};
use toolbus_schemas::json::escape_pointer;

const MAX_ERRORS: usize = 2000;

thread_local! {
    /// The address of each value that an error has been built for, while [`with_error_limit`] runs.
    static FAILED_VALUES: RefCell<Option<Vec<usize>>> = const { RefCell::new(None) };
}

/// The values that had errors when the validator was stopped.
pub(super) struct TooManyErrors(HashSet<usize>);

pub(super) fn with_error_limit<T>(validate: impl FnOnce() -> T) -> Result<T, TooManyErrors> {
    FAILED_VALUES.set(Some(Vec::new()));
    let validated = catch_unwind(AssertUnwindSafe(validate));
    FAILED_VALUES.set(None);
    validated.map_err(|cause| {
        *cause
            .downcast()
            .unwrap_or_else(|panic| resume_unwind(panic))
    })
}

fn record_failure(value: &Value) {
    let overrun = FAILED_VALUES.with_borrow_mut(|failed_values| {
        let failed_values = failed_values.as_mut()?;
        failed_values.push(address(value));
        (failed_values.len() > MAX_ERRORS)
            .then(|| TooManyErrors(failed_values.iter().copied().collect()))
    });
    if let Some(overrun) = overrun {
        resume_unwind(Box::new(overrun));
    }
}

fn address(value: &Value) -> usize {
    std::ptr::from_ref(value).addr()
}

impl TooManyErrors {
    /// Points at the deepest part of `root` that had an error, which is most likely the cause of
    /// those above it.
    pub(super) fn deepest_pointer(&self, root: &Value) -> String {
        self.deepest(root)
            .map(|(_, pointer)| pointer)
            .unwrap_or_default()
    }

    fn deepest(&self, value: &Value) -> Option<(usize, String)> {
        let items = value.as_array().into_iter().flatten().enumerate();
        let in_items =
            items.filter_map(|(index, item)| Some((self.deepest(item)?, index.to_string())));
        let fields = value.as_object().into_iter().flatten();
        let in_fields =
            fields.filter_map(|(key, field)| Some((self.deepest(field)?, escape_pointer(key))));
        match in_items
            .chain(in_fields)
            .min_by_key(|((depth, _), _)| std::cmp::Reverse(*depth))
        {
            Some(((depth, rest), step)) => Some((depth + 1, format!("/{step}{rest}"))),
            None => self.0.contains(&address(value)).then(|| (0, String::new())),
        }
    }
}

#[derive(Debug)]
pub(super) struct Metered;

impl Json for Metered {
    type Node<'a> = &'a Value;
    type PreparedKey = String;
    type StringBuffer = ();

    const ACYCLIC: bool = true;

    fn prepare_key(key: &str) -> String {
        key.to_owned()
    }

    fn with_string_node<T>(buffer: &mut (), string: &str, read: impl FnOnce(&Value) -> T) -> T {
        SerdeJson::with_string_node(buffer, string, read)
    }
}

impl<'a> Node<'a, Metered> for &'a Value {
    type Object = &'a Map<String, Value>;
    type Array = &'a [Value];
    type Number = &'a Number;

    fn to_value(&self) -> Cow<'a, Value> {
        record_failure(self);
        Cow::Borrowed(self)
    }

    fn as_object(&self) -> Option<Self::Object> {
        Value::as_object(self)
    }

    fn as_array(&self) -> Option<Self::Array> {
        Value::as_array(self).map(Vec::as_slice)
    }

    fn as_string(&self) -> Option<Cow<'a, str>> {
        Value::as_str(self).map(Cow::Borrowed)
    }

    fn as_number(&self) -> Option<Self::Number> {
        Value::as_number(self)
    }

    fn as_boolean(&self) -> Option<bool> {
        Value::as_bool(self)
    }

    fn is_null(&self) -> bool {
        Value::is_null(self)
    }

    fn json_type(&self) -> JsonType {
        Node::<SerdeJson>::json_type(self)
    }

    fn equals_value(&self, expected: &Value) -> bool {
        Node::<SerdeJson>::equals_value(self, expected)
    }

    fn identity(&self) -> Option<NodeIdentity> {
        Node::<SerdeJson>::identity(self)
    }
}

impl<'a> Object<'a, Metered> for &'a Map<String, Value> {
    type Node = &'a Value;
    type MemberName = &'a str;
    type MembersIter = <Self as Object<'a, SerdeJson>>::MembersIter;

    fn len(&self) -> usize {
        Map::len(self)
    }

    fn get(&self, key: &String) -> Option<&'a Value> {
        Map::get(self, key)
    }

    fn members(&self) -> Self::MembersIter {
        Object::<SerdeJson>::members(self)
    }
}

impl<'a> Array<'a, Metered> for &'a [Value] {
    type Node = &'a Value;
    type ElementsIter = std::slice::Iter<'a, Value>;

    fn len(&self) -> usize {
        <[Value]>::len(self)
    }

    fn elements(&self) -> Self::ElementsIter {
        <[Value]>::iter(self)
    }

    fn is_unique(&self) -> bool {
        Array::<SerdeJson>::is_unique(self)
    }
}
