//! Files that are passed by reference, and the progress and sources that a tool reports while it
//! runs.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::json::{Tree, escape_pointer};
use crate::{CallError, Code, Json};

/// The names of an artifact that holds a result which was too large for its response: any JSON, or
/// one string.
pub const JSON_RESULT_NAME: &str = "result.json";
pub const TEXT_RESULT_NAME: &str = "result.txt";

/// With an artifact's id after it, this names the artifact in a string.
pub const ARTIFACT_URI: &str = "toolbus://artifacts/";
/// The `format` of a string parameter that takes a file.
pub const FILE_FORMAT: &str = "toolbus-artifact";

const REFERENCE_KEY: &str = "$artifact";
const PREVIEW_BYTES: usize = 1024;
const MAX_INPUTS: usize = 32;

/// A stored file. As a parameter, this object or just its `$artifact` reaches the tool as the
/// file's path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Artifact {
    /// The SHA-256 of the content, in hex.
    #[serde(rename = "$artifact")]
    pub id: String,
    /// Its path within `$TOOLBUS_OUT`, or the URI under which an MCP server linked to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub media_type: String,
    pub bytes: u64,
    /// The beginning, if it is text.
    pub preview: Option<String>,
    pub expires_at: DateTime<Utc>,
    /// The request's own `metadata`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Json>,
}

/// A source that a result is based on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Source {
    pub title: Option<String>,
    pub url: Option<String>,
    /// The SHA-256 of a document's text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
}

/// The progress that a running tool reports.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    /// From 0 to 100.
    pub progress: f64,
    pub message: Option<String>,
}

/// An artifact that a call's parameters refer to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArtifactInput {
    pub id: String,
    /// The id, plus the extension from the reference's `name`, since many programs go by a file's
    /// extension.
    pub file_name: String,
}

impl ArtifactInput {
    /// Returns the path that schemas, locks and the cache see. The worker replaces it with the
    /// file's real path.
    pub fn placeholder_path(&self) -> String {
        format!("/$artifact/{}", self.file_name)
    }
}

pub fn is_id(text: &str) -> bool {
    text.len() == 64
        && text
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub fn not_found(id: &str) -> CallError {
    let problem = format!(
        "names no artifact that this caller may use, or one that has expired: {:?}",
        crate::excerpt(id, 80)
    );
    CallError::for_field(Code::ARTIFACT_NOT_FOUND, REFERENCE_KEY, problem)
}

pub fn preview(content: &[u8]) -> Option<String> {
    let start = &content[..content.len().min(PREVIEW_BYTES)];
    let text = start.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    // The only invalid bytes allowed are those of a character that the cut has split.
    let is_text =
        text.len() == start.len() || start.len() < content.len() && text.len() + 4 > start.len();
    (is_text && !text.contains('\0')).then(|| text.to_owned())
}

/// Replaces each artifact reference with its placeholder path, and returns the artifacts.
pub fn extract_inputs(parameters: &mut Tree) -> Result<Vec<ArtifactInput>, CallError> {
    let mut inputs = Vec::new();
    visit(parameters, &mut |value| {
        let Tree::Object(fields) = value else {
            return Ok(());
        };
        let Some(id) = fields.get(REFERENCE_KEY) else {
            return Ok(());
        };
        let id = match id {
            Tree::String(id) if is_id(id) => id.clone(),
            other => return Err(not_found(other.to_json().as_str().trim_matches('"'))),
        };
        let name = if let Some(Tree::String(name)) = fields.get("name") {
            name.as_str()
        } else {
            ""
        };
        let extension = name.rsplit_once('.').map(|(_, extension)| extension);
        let extension = extension.filter(|text| {
            (1..=16).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
        });
        let input = ArtifactInput {
            file_name: extension.map_or(id.clone(), |extension| format!("{id}.{extension}")),
            id,
        };
        add_input(&mut inputs, input, value)
    })?;
    Ok(inputs)
}

/// Replaces each string that is an artifact's URI with the artifact's reference. Returns JSON
/// Pointers to those strings.
pub fn uris_to_references(parameters: &mut Tree) -> Vec<String> {
    let within = |step: &dyn Fn() -> String, inner: &mut Tree| {
        let pointers = uris_to_references(inner).into_iter();
        Vec::from_iter(pointers.map(|rest| format!("/{}{rest}", step())))
    };
    match parameters {
        Tree::String(text) => match text.strip_prefix(ARTIFACT_URI) {
            Some(id) if !id.contains(char::is_whitespace) => {
                *parameters = Tree::object([(REFERENCE_KEY, id.into())]);
                vec![String::new()]
            }
            _ => Vec::new(),
        },
        Tree::Array(items) => (items.iter_mut().enumerate())
            .flat_map(|(index, item)| within(&|| index.to_string(), item))
            .collect(),
        Tree::Object(fields) => (fields.iter_mut())
            .flat_map(|(key, value)| within(&|| escape_pointer(key), value))
            .collect(),
        Tree::Null | Tree::Bool(_) | Tree::Number(_) => Vec::new(),
    }
}

/// Adds `input` to `inputs`, and puts its placeholder path in `place`.
pub fn add_input(
    inputs: &mut Vec<ArtifactInput>,
    input: ArtifactInput,
    place: &mut Tree,
) -> Result<(), CallError> {
    *place = Tree::String(input.placeholder_path());
    if !inputs.contains(&input) {
        inputs.push(input);
    }
    if inputs.len() > MAX_INPUTS {
        return Err(CallError::for_field(
            Code::TOO_LARGE,
            "parameters",
            format!("may name {MAX_INPUTS} artifacts"),
        ));
    }
    Ok(())
}

/// Replaces each placeholder path with what `value` returns for its artifact.
pub fn substitute_inputs(
    parameters: &mut Tree,
    inputs: &[ArtifactInput],
    value: impl Fn(&ArtifactInput) -> Tree,
) {
    let placeholders: Vec<_> = inputs
        .iter()
        .map(|input| (Tree::String(input.placeholder_path()), input))
        .collect();
    let _ = visit(parameters, &mut |place| {
        if let Some((_, input)) = placeholders.iter().find(|(stand_in, _)| stand_in == place) {
            *place = value(input);
        }
        Ok(())
    });
}

/// Undoes [`extract_inputs`].
pub fn restore_references(parameters: &mut Tree, inputs: &[ArtifactInput]) {
    let field = |name: &str, text: &String| (name.to_owned(), Tree::String(text.clone()));
    substitute_inputs(parameters, inputs, |input| {
        Tree::Object(
            [
                field(REFERENCE_KEY, &input.id),
                field("name", &input.file_name),
            ]
            .into(),
        )
    });
}

fn visit(
    tree: &mut Tree,
    change: &mut impl FnMut(&mut Tree) -> Result<(), CallError>,
) -> Result<(), CallError> {
    change(tree)?;
    match tree {
        Tree::Array(items) => items.iter_mut().try_for_each(|item| visit(item, change)),
        Tree::Object(fields) => fields
            .values_mut()
            .try_for_each(|value| visit(value, change)),
        Tree::Null | Tree::Bool(_) | Tree::Number(_) | Tree::String(_) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_reference_becomes_a_plain_file_name_and_back() {
        let id = "a".repeat(64);
        let written = json!({
            "a": [{REFERENCE_KEY: id, "name": "x/../y.csv"}],
            "b": {REFERENCE_KEY: id, "name": "y./../z"},
            "c": 1,
        });
        let mut tree = Json::from(written).tree().unwrap();
        let inputs = extract_inputs(&mut tree).unwrap();
        assert_eq!(
            inputs
                .iter()
                .map(|input| &input.file_name)
                .collect::<Vec<_>>(),
            [&format!("{id}.csv"), &id]
        );
        let taken = tree.clone();
        restore_references(&mut tree, &inputs);
        assert_eq!((extract_inputs(&mut tree).unwrap(), tree), (inputs, taken));
        for bad in [json!("../x"), json!(7)] {
            let refusal = extract_inputs(
                &mut Json::from(json!({"a": {REFERENCE_KEY: bad}}))
                    .tree()
                    .unwrap(),
            )
            .unwrap_err();
            assert_eq!(refusal.code, Code::ARTIFACT_NOT_FOUND);
        }
    }

    #[test]
    fn only_a_string_that_is_a_whole_uri_becomes_a_reference() {
        let id = "a".repeat(64);
        let uri = format!("{ARTIFACT_URI}{id}");
        let sentences = [format!("{uri} is ready"), format!("see {uri}")];
        let mut tree = Tree::from(&json!({"a/b": [1, uri], "notes": sentences}));
        assert_eq!(uris_to_references(&mut tree), ["/a~1b/1"]);
        let expected = json!({"a/b": [1, {REFERENCE_KEY: id}], "notes": sentences});
        assert_eq!(tree, Tree::from(&expected));
    }

    #[test]
    fn only_text_has_a_preview() {
        assert_eq!(
            preview(format!("a{}", "é".repeat(600)).as_bytes())
                .unwrap()
                .len(),
            PREVIEW_BYTES - 1
        );
        assert_eq!(
            [preview(b"\x89PNG"), preview(b"a\0"), preview(b"")],
            [None, None, Some(String::new())]
        );
    }
}
