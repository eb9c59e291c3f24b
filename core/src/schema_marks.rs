//! Finds the parts of a value that its schema marks, for example as sensitive. When in doubt, it
//! treats a part as marked.

use serde_json::{Map, Value};
use toolbus_schemas::json::{Tree, escape_pointer};

/// Past this many pointers or subschemas, the whole value counts as marked.
const MAX_PARTS: usize = 256;
/// Past this many visits to subschemas, the whole value counts as marked too.
const MAX_STEPS: usize = 20_000_000;
const MAX_POINTER_BYTES: usize = 1024;

pub(crate) struct Mark {
    /// Whether a schema itself has the mark.
    pub is_on: fn(&Value) -> bool,
    pub can_apply_to: fn(&Tree) -> bool,
}

impl Mark {
    pub fn is_anywhere_in(&self, schema: &Value) -> bool {
        match schema {
            Value::Object(fields) => {
                (self.is_on)(schema) || fields.values().any(|field| self.is_anywhere_in(field))
            }
            Value::Array(items) => items.iter().any(|item| self.is_anywhere_in(item)),
            _ => false,
        }
    }
}

/// Returns a JSON Pointer to each marked part of `value`.
pub(crate) fn pointers(mark: &Mark, schema: &Value, value: &Tree) -> Vec<String> {
    let mut search = Search::new(mark, schema);
    let is_whole = search.visit(vec![schema], value, "").is_some();
    if is_whole {
        search.found
    } else {
        vec![String::new()]
    }
}

pub(crate) struct Search<'a> {
    mark: &'a Mark,
    root: &'a Value,
    steps: usize,
    pub found: Vec<String>,
}

impl<'a> Search<'a> {
    pub fn new(mark: &'a Mark, root: &'a Value) -> Self {
        Self {
            mark,
            root,
            steps: 0,
            found: Vec::new(),
        }
    }

    /// Returns `None` if a limit is exceeded.
    pub fn visit(&mut self, schemas: Vec<&'a Value>, value: &Tree, at: &str) -> Option<()> {
        let Some(schemas) = self.expand_unless_marked(schemas, (self.mark.can_apply_to)(value))
        else {
            self.found.push(at.to_owned());
            return (self.found.len() <= MAX_PARTS && self.steps <= MAX_STEPS).then_some(());
        };
        let mut descend = |step: &str, inner: Vec<&'a Value>, value| {
            self.spend(schemas.len())?;
            match inner.is_empty() {
                true => Some(()),
                false if at.len() + step.len() > MAX_POINTER_BYTES => None,
                false => self.visit(inner, value, &format!("{at}/{}", escape_pointer(step))),
            }
        };
        match value {
            Tree::Object(fields) => fields.iter().try_for_each(|(key, field)| {
                descend(
                    key,
                    schemas
                        .iter()
                        .flat_map(|schema| field_schemas(schema, key))
                        .collect(),
                    field,
                )
            }),
            Tree::Array(items) => items.iter().enumerate().try_for_each(|(index, item)| {
                descend(
                    &index.to_string(),
                    schemas
                        .iter()
                        .flat_map(|schema| item_schemas(schema, index))
                        .collect(),
                    item,
                )
            }),
            _ => Some(()),
        }
    }

    /// Returns these schemas with every branch that could apply. Returns `None` if one has a mark
    /// that counts, or if they cannot all be found.
    pub fn expand_unless_marked(
        &mut self,
        mut pending: Vec<&'a Value>,
        does_mark_count: bool,
    ) -> Option<Vec<&'a Value>> {
        let mut all: Vec<&Value> = Vec::new();
        self.spend(pending.len())?;
        while let Some(schema) = pending.pop() {
            self.spend(all.len())?;
            if all.iter().any(|seen| std::ptr::eq(*seen, schema)) {
                continue;
            }
            all.push(schema);
            for reference in ["$ref", "$dynamicRef"]
                .iter()
                .filter_map(|keyword| schema[keyword].as_str())
            {
                pending.push(self.root.pointer(reference.strip_prefix('#')?)?);
            }
            pending.extend(branches(schema));
            (all.len() <= MAX_PARTS && !(does_mark_count && (self.mark.is_on)(schema)))
                .then_some(())?;
        }
        Some(all)
    }

    fn spend(&mut self, steps: usize) -> Option<()> {
        self.steps += steps;
        (self.steps <= MAX_STEPS).then_some(())
    }
}

/// Returns the subschemas that may apply to the same value as `schema`, apart from its references.
pub(crate) fn branches(schema: &Value) -> impl Iterator<Item = &Value> {
    let given = move |keyword| schema.get(keyword);
    let listed = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(given);
    let conditional = ["if", "then", "else"].into_iter().filter_map(given);
    let dependent = ["dependentSchemas", "dependencies"]
        .into_iter()
        .filter_map(given);
    listed
        .filter_map(Value::as_array)
        .flatten()
        .chain(conditional)
        .chain(dependent.filter_map(Value::as_object).flat_map(Map::values))
}

/// A pattern is taken to match every field that `properties` does not name.
pub(crate) fn field_schemas<'a>(schema: &'a Value, key: &str) -> Vec<&'a Value> {
    if let Some(named) = schema["properties"].get(key) {
        return vec![named];
    }
    let patterned = schema["patternProperties"]
        .as_object()
        .into_iter()
        .flat_map(|schemas| schemas.values());
    ["additionalProperties", "unevaluatedProperties"]
        .iter()
        .filter_map(|keyword| schema.get(keyword))
        .chain(patterned)
        .collect()
}

pub(crate) fn item_schemas(schema: &Value, index: usize) -> Vec<&Value> {
    if let Some(placed) = schema["prefixItems"]
        .get(index)
        .or(schema["items"].get(index))
    {
        return vec![placed];
    }
    ["items", "additionalItems", "unevaluatedItems", "contains"]
        .iter()
        .filter_map(|keyword| schema.get(keyword))
        .collect()
}
