//! Reads the fields of one JSON object in a request. An error names the field and never quotes its
//! value, which could be a key.

use std::fmt;

use indexmap::IndexMap;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::names::Field;
use crate::limits::MAX_ID_BYTES;
use crate::{CallError, Code, Json, excerpt};

/// Only this many unknown names are checked for misspellings, so that a huge object costs no more
/// to check than to parse.
const MAX_UNKNOWN_NAMES: usize = 256;
/// Many messages have a `version` of their own, so this name is refused only when its value looks
/// like a tool's version.
const VERSION: &str = "version";

/// The fields of one JSON object. Each accessor accepts any spelling of a field, and treats null as
/// absent.
#[derive(Default)]
pub(super) struct Fields<'a> {
    values: IndexMap<String, &'a RawValue>,
    /// The object's dotted path within the request. Empty for the request itself.
    path: String,
}

impl<'a> Fields<'a> {
    pub fn read(body: &'a [u8]) -> Result<Self, CallError> {
        let members: Members = serde_json::from_slice(body).map_err(|error| {
            let cause = if error.is_data() {
                "it is another kind of value".to_owned()
            } else {
                error.to_string()
            };
            CallError::new(
                Code::MALFORMED,
                format!("the message must be one JSON object in UTF-8: {cause}"),
            )
        })?;
        members.into_fields(String::new())
    }

    /// Reads a nested object. Returns `None` if the value is not an object.
    pub fn nested(raw: &'a RawValue, path: String) -> Result<Option<Self>, CallError> {
        serde_json::from_str::<Members>(raw.get())
            .ok()
            .map(|members| members.into_fields(path))
            .transpose()
    }

    pub fn has(&self, name: &str) -> bool {
        self.values.contains_key(name)
    }

    pub fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() {
            name.to_owned()
        } else {
            format!("{}.{name}", self.path)
        }
    }

    fn refuse(&self, field: &Field, problem: &str) -> CallError {
        CallError::for_field(Code::MALFORMED, &self.path_of(field.name()), problem)
    }

    pub fn raw(&self, field: &Field) -> Result<Option<&'a RawValue>, CallError> {
        let values = field
            .spellings
            .iter()
            .filter_map(|name| self.values.get(*name).copied());
        let mut given = values.filter(|raw| raw.get() != "null");
        let first = given.next();
        if given.any(|other| Some(other.get()) != first.map(RawValue::get)) {
            return Err(self.refuse(
                field,
                "is given under two spellings with different values: give it once",
            ));
        }
        Ok(first)
    }

    pub fn json(&self, field: &Field) -> Result<Option<Json>, CallError> {
        Ok(self.raw(field)?.map(Json::from))
    }

    /// Reads a field that holds an object. An absent object reads as an empty one.
    pub fn object(&self, field: &Field) -> Result<Self, CallError> {
        let path = self.path_of(field.name());
        match self.raw(field)? {
            Some(raw) => {
                Self::nested(raw, path)?.ok_or_else(|| self.refuse(field, "must be an object"))
            }
            None => Ok(Self {
                path,
                ..Self::default()
            }),
        }
    }

    /// Reads a string, or a number as it was written, since many publishers use numbers as request
    /// and user ids.
    pub fn text(&self, field: &Field) -> Result<Option<String>, CallError> {
        let Some(raw) = self.raw(field)? else {
            return Ok(None);
        };
        if raw
            .get()
            .starts_with(|first: char| first == '-' || first.is_ascii_digit())
        {
            return Ok(Some(raw.get().to_owned()));
        }
        serde_json::from_str(raw.get()).map_err(|_| self.refuse(field, "must be a string"))
    }

    pub fn id(&self, field: &Field) -> Result<Option<String>, CallError> {
        self.bounded_text(field, MAX_ID_BYTES)
    }

    pub fn bounded_text(&self, field: &Field, bytes: usize) -> Result<Option<String>, CallError> {
        let text = self.text(field)?.filter(|text| !text.is_empty());
        if text
            .as_ref()
            .is_some_and(|text| text.len() > bytes || text.contains(char::is_control))
        {
            return Err(self.refuse(
                field,
                &format!("must be at most {bytes} bytes with no control character"),
            ));
        }
        Ok(text)
    }

    fn number(
        &self,
        field: &Field,
        wanted: &str,
        fits: impl Fn(f64) -> bool,
    ) -> Result<Option<f64>, CallError> {
        let Some(raw) = self.raw(field)? else {
            return Ok(None);
        };
        match raw.get().trim_matches('"').parse::<f64>() {
            Ok(number) if number.is_finite() && fits(number) => Ok(Some(number)),
            _ => Err(self.refuse(field, &format!("must be {wanted}"))),
        }
    }

    pub fn positive_number(&self, field: &Field) -> Result<Option<f64>, CallError> {
        self.number(field, "a number above 0", |number| number > 0.0)
    }

    pub fn whole_number(&self, field: &Field, max: u32) -> Result<Option<u32>, CallError> {
        let fits = |number: f64| number.fract() == 0.0 && (1.0..=f64::from(max)).contains(&number);
        Ok(self
            .number(field, &format!("a whole number from 1 to {max}"), fits)?
            .map(|number| number as u32))
    }

    fn has_value_for(&self, field: &Field) -> bool {
        field
            .spellings
            .iter()
            .filter_map(|name| self.values.get(*name))
            .any(|raw| is_meaningful(raw))
    }

    /// Returns the names that have a value and are not among `known`.
    pub fn unknown_names(&self, known: &[&[Field]]) -> UnknownNames<'_> {
        let is_known = |name: &str| {
            known
                .iter()
                .copied()
                .flatten()
                .any(|field| field.spellings.contains(&name))
        };
        let names = self
            .values
            .iter()
            .filter(|(name, raw)| !is_known(name) && is_meaningful(raw));
        UnknownNames {
            object: self,
            names: names
                .take(MAX_UNKNOWN_NAMES)
                .map(|(name, _)| name.as_str())
                .collect(),
        }
    }

    /// Refuses a name that was meant for one of this object's own fields.
    pub fn check_spelling(&self, own: &[Field]) -> Result<(), CallError> {
        self.unknown_names(&[own]).check_misspelt(own, &[self])
    }
}

fn is_meaningful(raw: &RawValue) -> bool {
    !matches!(raw.get(), "null" | "{}")
}

/// The names in an object that nothing reads. One is refused only if it resembles a field that was
/// not given, since the call would then run without that field.
pub(super) struct UnknownNames<'a> {
    object: &'a Fields<'a>,
    names: Vec<&'a str>,
}

impl UnknownNames<'_> {
    /// Refuses a misspelling of one of `fields`, which belong in this object. `homes` lists every
    /// object in which they may be given.
    pub fn check_misspelt(&self, fields: &[Field], homes: &[&Fields]) -> Result<(), CallError> {
        for typed in &self.names {
            let is_absent = |field: &&Field| !homes.iter().any(|home| home.has_value_for(field));
            let mut absent = fields.iter().filter(is_absent);
            if let Some(meant) =
                absent.find(|field| field.resembles(typed) || field.shares_stem(typed))
            {
                return Err(self.refuse(typed, &self.object.path_of(meant.name())));
            }
        }
        Ok(())
    }

    /// Refuses a name that resembles one of `fields`, which belong in `home` and not in this
    /// object.
    pub fn check_misplaced(&self, fields: &[Field], home: &Fields) -> Result<(), CallError> {
        for typed in &self.names {
            if let Some(meant) = fields
                .iter()
                .find(|field| !home.has_value_for(field) && field.resembles(typed))
            {
                return Err(self.refuse(typed, &home.path_of(meant.name())));
            }
        }
        Ok(())
    }

    /// Refuses a `version` that looks like a tool's version: one with three parts, or a range.
    pub fn check_version(&self, meant: &Field) -> Result<(), CallError> {
        let raw = self
            .object
            .values
            .get(VERSION)
            .filter(|_| !self.object.has_value_for(meant));
        let text = raw
            .and_then(|raw| serde_json::from_str::<String>(raw.get()).ok())
            .unwrap_or_default();
        if semver::Version::parse(&text).is_ok() || text.starts_with(['^', '~', '>', '<', '=']) {
            return Err(self.refuse(VERSION, meant.name()));
        }
        Ok(())
    }

    fn refuse(&self, typed: &str, meant: &str) -> CallError {
        let typed = self.object.path_of(&excerpt(typed, 80));
        let problem = format!(
            "is probably what {typed:?} means, and the call would run without it: use this name"
        );
        CallError::for_field(Code::MALFORMED, meant, problem).with_detail("unknown_field", typed)
    }
}

/// An object's members as they were written, including any duplicates.
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Members<'a> {
    fn into_fields(self, path: String) -> Result<Fields<'a>, CallError> {
        let mut fields = Fields {
            values: IndexMap::with_capacity(self.0.len()),
            path,
        };
        for (name, raw) in self.0 {
            if fields.has(&name) {
                return Err(CallError::for_field(
                    Code::MALFORMED,
                    &fields.path_of(&name),
                    "is given twice: give it once",
                ));
            }
            fields.values.insert(name, raw);
        }
        Ok(fields)
    }
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
