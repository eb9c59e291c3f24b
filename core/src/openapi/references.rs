//! Loads the files that a description refers to, and follows its references.
//!
//! Each `$ref` is rewritten on loading as `FILE#FRAGMENT`, where the file is named from the
//! description's folder and the description itself has the empty name. A reference then means the
//! same wherever it is copied.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::Value;
use toolbus_schemas::excerpt;

use super::parse::parse;
use super::{MAX_DESCRIPTION_BYTES, ReadFile};

const MAX_REFERENCE_CHAIN: usize = 32;
const MAX_FILES: usize = 50_000;

pub(super) struct Documents {
    pub root: Value,
    /// A file that cannot be loaded fails only the operations that need it.
    referenced_files: HashMap<String, Result<Value, String>>,
}

impl Documents {
    pub(super) fn load(mut root: Value, read_file: ReadFile) -> Self {
        let mut wanted = Vec::new();
        make_references_absolute(&mut root, "", &mut wanted);
        let mut others = HashMap::new();
        let mut total_bytes = 0;
        while let Some(file) = wanted.pop() {
            if file.is_empty() || others.contains_key(&file) {
                continue;
            }
            let bytes = if is_outside_folder(&file) {
                Err("is not beneath the description's folder".to_owned())
            } else if others.len() >= MAX_FILES || total_bytes > MAX_DESCRIPTION_BYTES {
                Err("makes the description too large".to_owned())
            } else {
                read_file(&file)
            };
            total_bytes += bytes.as_ref().map_or(0, Vec::len);
            let mut document = bytes.and_then(|bytes| parse(&bytes));
            if let Ok(document) = &mut document {
                make_references_absolute(document, &file, &mut wanted);
            }
            others.insert(file, document);
        }
        Self {
            root,
            referenced_files: others,
        }
    }

    /// What one reference points at, which may be another reference.
    pub(super) fn target(&self, reference: &str) -> Result<&Value, String> {
        let fail = |why: &str| {
            let shown = excerpt(reference.trim_end_matches('#'), 200);
            format!("it refers to {shown}, which {}", excerpt(why, 400))
        };
        let (file, fragment) = reference.rsplit_once('#').unwrap_or((reference, ""));
        let document = match self.referenced_files.get(file) {
            Some(document) => document.as_ref().map_err(|why| fail(why))?,
            None if file.is_empty() => &self.root,
            None => return Err(fail("is not there")),
        };
        let fragment = percent_decode_str(fragment).decode_utf8_lossy();
        let is_pointer = fragment.is_empty() || fragment.starts_with('/');
        let found = if is_pointer {
            document.pointer(&fragment)
        } else {
            find_anchor(document, &fragment)
        };
        found.ok_or_else(|| fail("is not there"))
    }

    /// Follows a chain of references to its end.
    pub(super) fn resolve<'a>(&'a self, mut value: &'a Value) -> Result<&'a Value, String> {
        for _ in 0..MAX_REFERENCE_CHAIN {
            let Some(reference) = value["$ref"].as_str() else {
                return Ok(value);
            };
            value = self.target(reference)?;
        }
        Err("its references go round in a circle".to_owned())
    }

    /// Resolves an object and merges it with its target. Fields beside a `$ref` override those of
    /// the target.
    pub(super) fn resolve_merged<'a>(
        &'a self,
        mut value: &'a Value,
        what: &str,
    ) -> Result<Value, String> {
        if !self.resolve(value)?.is_object() {
            return Err(format!("{what} is not an object"));
        }
        let mut merged = serde_json::Map::new();
        loop {
            for (key, field) in entries(value).filter(|(key, _)| *key != "$ref") {
                merged.entry(key).or_insert_with(|| field.clone());
            }
            let Some(reference) = value["$ref"].as_str() else {
                return Ok(merged.into());
            };
            value = self.target(reference)?;
        }
    }

    /// The items of a list, which may itself be given by a reference.
    pub(super) fn resolve_list<'a>(
        &'a self,
        value: &'a Value,
        what: &str,
    ) -> Result<&'a [Value], String> {
        match self.resolve(value)? {
            Value::Null => Ok(&[]),
            Value::Array(items) => Ok(items),
            _ => Err(format!("its `{what}` is not a list")),
        }
    }

    /// Resolves descriptive text, which may be in another file. Errors are ignored, since a tool
    /// works without it.
    pub(super) fn resolve_text<'a>(&'a self, value: &'a Value) -> Option<&'a str> {
        Some(self.resolve(value).ok()?.as_str()?.trim()).filter(|text| !text.is_empty())
    }
}

/// Returns an object's fields, or nothing for any other value.
pub(super) fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// Returns an array's items, or nothing for any other value.
pub(super) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn find_anchor<'a>(value: &'a Value, name: &str) -> Option<&'a Value> {
    if value["$anchor"] == name || value["$dynamicAnchor"] == name {
        return Some(value);
    }
    entries(value)
        .map(|(_, field)| field)
        .chain(items(value))
        .find_map(|inner| find_anchor(inner, name))
}

fn is_outside_folder(file: &str) -> bool {
    file.starts_with('/') || file.contains([':', '\\']) || file.split('/').any(|part| part == "..")
}

/// Resolves `relative` against the file `from`. A name that leads outside the description's folder
/// keeps its `..`.
fn resolve_file_name(from: &str, relative: &str) -> String {
    if relative.is_empty() {
        return from.to_owned();
    }
    let relative = percent_decode_str(relative).decode_utf8_lossy();
    if relative.starts_with('/') || relative.contains(':') {
        return relative.into_owned();
    }
    let mut parts: Vec<&str> = from.split('/').collect();
    parts.pop();
    for part in relative.split('/').filter(|part| !["", "."].contains(part)) {
        if part == ".." && parts.last().is_some_and(|last| *last != "..") {
            parts.pop();
        } else {
            parts.push(part);
        }
    }
    if parts.is_empty() {
        ".".to_owned()
    } else {
        parts.join("/")
    }
}

/// Rewrites the references in one file as `FILE#FRAGMENT`, and adds the files that they name to
/// `wanted`.
fn make_references_absolute(document: &mut Value, file: &str, wanted: &mut Vec<String>) {
    Rewriter {
        file,
        files_to_load: wanted,
        pointer: String::new(),
    }
    .visit(document, "");
}

struct Rewriter<'a> {
    file: &'a str,
    files_to_load: &'a mut Vec<String>,
    /// The JSON Pointer of the value being visited.
    pointer: String,
}

impl Rewriter<'_> {
    /// `resource` points at the schema that a `$recursiveRef` here would mean.
    fn visit(&mut self, value: &mut Value, resource: &str) {
        let is_named_schema = ["/components/schemas/", "/definitions/"]
            .iter()
            .any(|start| {
                self.pointer
                    .strip_prefix(start)
                    .is_some_and(|name| !name.contains('/'))
            });
        let own =
            (is_named_schema || value["$recursiveAnchor"] == true).then(|| self.pointer.clone());
        let resource = own.as_deref().unwrap_or(resource);
        let is_schema = value["type"].is_string();
        match value {
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.enter(&index.to_string(), item, resource);
                }
            }
            Value::Object(fields) => {
                let text = |word: &str| fields.get(word).and_then(Value::as_str);
                let recursive = text("$recursiveRef").map(|_| format!("#{resource}"));
                if let Some(reference) = text("$ref")
                    .or(text("$dynamicRef"))
                    .map(str::to_owned)
                    .or(recursive)
                {
                    let (relative, fragment) =
                        reference.split_once('#').unwrap_or((&reference, ""));
                    let file = resolve_file_name(self.file, relative);
                    fields.insert(
                        "$ref".to_owned(),
                        format!("{file}#{}", fragment.replace('#', "%23")).into(),
                    );
                    self.files_to_load.push(file);
                }
                for (key, field) in fields {
                    // These hold a user's data, in which `$ref` is a key like any other.
                    let is_data = ["const", "default"].contains(&key.as_str())
                        || (key == "enum" && field.is_array());
                    if !(is_schema && is_data) {
                        self.enter(key, field, resource);
                    }
                }
            }
            _ => {}
        }
    }

    fn enter(&mut self, key: &str, value: &mut Value, resource: &str) {
        if value.is_object() || value.is_array() {
            let outer = self.pointer.len();
            self.pointer.extend([
                "/",
                &key.replace('~', "~0")
                    .replace('/', "~1")
                    .replace('%', "%25"),
            ]);
            self.visit(value, resource);
            self.pointer.truncate(outer);
        }
    }
}
