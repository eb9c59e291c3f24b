//! Turns a request body into the parameter `body`, sent as the media type that fits its value.

use serde_json::{Value, json};
use toolbus_schemas::manifest::{Encoding, Style};

use super::media_type::{is_json, without_parameters};
use super::operation::{ManifestDraft, parameter_expression};
use super::outline::{ANY, Applicability, LIST, OBJECT, TEXT, is_file};
use super::parameter::style_of;
use super::references::entries;
use super::schema::{ValuePosition, artifact_schema};

const JSON: &str = "application/json";

/// The ways to encode a body, most preferred first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum MediaFamily {
    Json,
    /// JSON Merge Patch means the same in every API, unlike vendor-specific kinds of patch.
    MergePatch,
    OtherJson,
    /// `*/*`, with a schema that JSON can hold or with none.
    Wildcard,
    Form,
    Multipart,
    JsonPatch,
    /// A YAML body is sent as JSON, which is valid YAML.
    Yaml,
    Raw,
    Unsupported,
}

struct MediaOption<'a> {
    family: MediaFamily,
    media_type: &'a str,
    schema: &'a Value,
    encoding: &'a Value,
}

impl ManifestDraft<'_> {
    pub(super) fn add_body(&mut self, body: &Value, method: &str) -> Result<(), String> {
        let documents = self.documents;
        let mut media_options = Vec::new();
        for (media_type, media) in entries(documents.resolve(&body["content"])?) {
            let media = documents.resolve(media)?;
            let family = self.media_family(media_type, &media["schema"]);
            media_options.push(MediaOption {
                family,
                media_type,
                schema: &media["schema"],
                encoding: &media["encoding"],
            });
        }
        media_options.sort_by_key(|option| option.family);
        let best = media_options
            .first()
            .ok_or("its request body has no `content`")?;
        let is_required = body["required"] == true;
        if !is_required
            && ["get", "head", "delete"].contains(&method)
            && is_empty_object(best.schema)
        {
            return Ok(());
        }

        let offered = |family| media_options.iter().find(|option| option.family == family);
        let types = documents.allowed_types(&[best.schema]);
        let with_files = offered(MediaFamily::Multipart)
            .filter(|option| !self.file_fields(option.schema).is_empty());
        let takes_patch_list =
            method == "patch" && (types & LIST == 0 || best.family == MediaFamily::MergePatch);
        let json_patch = offered(MediaFamily::JsonPatch).filter(|_| takes_patch_list);
        let mut content_type = ContentType::FromEncoding;
        let (schema, encoding) = match (best.family, with_files, json_patch) {
            (MediaFamily::Unsupported, ..) => {
                return Err(format!(
                    "its body is {}, which is not supported",
                    best.media_type
                ));
            }
            (MediaFamily::Json, Some(multipart), _) if types & TEXT == 0 || types == ANY => (
                json!({
                    "anyOf": [self.data_schema(best)?, self.multipart_schema_with_file(multipart)?],
                }),
                Encoding::Auto,
            ),
            (MediaFamily::Form, None, _) => {
                (self.form_schema(best, ValuePosition::Data)?, Encoding::Form)
            }
            (MediaFamily::Form, Some(multipart), _) => (
                self.form_schema(multipart, ValuePosition::Multipart)?,
                Encoding::Multipart,
            ),
            (MediaFamily::Multipart, ..) => (
                self.form_schema(best, ValuePosition::Multipart)?,
                Encoding::Multipart,
            ),
            (MediaFamily::Wildcard, ..) => (
                self.data_schema(best)?,
                if types == ANY {
                    Encoding::Auto
                } else {
                    Encoding::Json
                },
            ),
            (MediaFamily::JsonPatch, ..) => {
                content_type = ContentType::Fixed(best.media_type);
                (self.json_patch_schema(best)?, Encoding::Json)
            }
            (MediaFamily::Raw, ..) => {
                content_type = raw_content_type(&media_options);
                let kinds: Vec<_> = media_options
                    .iter()
                    .map(|option| option.media_type)
                    .collect();
                let text = json!({
                    "type": "string",
                    "description": format!("The body, as {}.", kinds.join(" or ")),
                });
                (json!({"anyOf": [text, artifact_schema()]}), Encoding::Raw)
            }
            (_, _, Some(patch)) => {
                content_type =
                    ContentType::ByBodyType("array", patch.media_type, Some(best.media_type));
                let object = json!({"type": "object", "allOf": [self.data_schema(best)?]});
                (
                    json!({"anyOf": [object, self.json_patch_schema(patch)?]}),
                    Encoding::Json,
                )
            }
            _ => {
                if best.media_type != JSON && !best.media_type.contains('*') {
                    content_type = ContentType::Fixed(best.media_type);
                }
                (self.data_schema(best)?, Encoding::Json)
            }
        };
        let found = parameter_expression(&self.add_property("body", schema, body, is_required));
        self.headers.extend(
            content_type
                .template(&found)?
                .map(|header| ("Content-Type".to_owned(), header.into())),
        );
        self.body = Some((format!("${{{found}}}"), encoding));
        Ok(())
    }

    fn media_family(&self, media_type: &str, schema: &Value) -> MediaFamily {
        let is_bytes = self
            .documents
            .applicable_schemas(&[schema], Applicability::Certain)
            .into_iter()
            .any(is_file);
        let types = self.documents.allowed_types(&[schema]);
        match without_parameters(media_type).as_str() {
            "application/x-www-form-urlencoded" if types & OBJECT != 0 => MediaFamily::Form,
            "multipart/form-data" if types & OBJECT != 0 => MediaFamily::Multipart,
            other if other.starts_with("multipart/") => MediaFamily::Unsupported,
            _ if is_bytes => MediaFamily::Raw,
            JSON => MediaFamily::Json,
            "application/merge-patch+json" => MediaFamily::MergePatch,
            "application/json-patch+json" => MediaFamily::JsonPatch,
            "*/*" | "application/*" | "application/*+json" if types != TEXT => {
                MediaFamily::Wildcard
            }
            other if is_json(other) => MediaFamily::OtherJson,
            other if other.ends_with("yaml") && types & TEXT == 0 => MediaFamily::Yaml,
            _ => MediaFamily::Raw,
        }
    }

    fn data_schema(&mut self, option: &MediaOption) -> Result<Value, String> {
        self.schemas.convert(option.schema, ValuePosition::Data)
    }

    /// A JSON Patch is a list, although Kubernetes describes it as an object.
    fn json_patch_schema(&mut self, option: &MediaOption) -> Result<Value, String> {
        if self.documents.allowed_types(&[option.schema]) == LIST {
            return self.data_schema(option);
        }
        let operations = ["add", "remove", "replace", "move", "copy", "test"];
        let properties = json!({
            "op": {"enum": operations},
            "path": {"type": "string"},
            "from": {"type": "string"},
            "value": {},
        });
        let step = json!({"type": "object", "required": ["op", "path"], "properties": properties});
        Ok(json!({"type": "array", "description": "A JSON Patch (RFC 6902).", "items": step}))
    }

    fn file_fields(&self, schema: &Value) -> Vec<String> {
        let fields = self
            .documents
            .properties(&[schema], Applicability::Possible)
            .into_iter();
        fields
            .filter(|(_, schemas)| self.documents.may_hold_file(schemas))
            .map(|(name, _)| name.to_owned())
            .collect()
    }

    /// Returns the schema of a multipart body that holds at least one file. A body without any is
    /// sent as JSON.
    fn multipart_schema_with_file(&mut self, option: &MediaOption) -> Result<Value, String> {
        let files = json!({
            "anyOf": [
                artifact_schema(),
                {"type": "array", "items": {}, "contains": artifact_schema()},
            ],
        });
        let holding = |name: &String| json!({"required": [name], "properties": {name: files}});
        let choices: Vec<_> = self
            .file_fields(option.schema)
            .iter()
            .map(holding)
            .collect();
        Ok(json!({
            "allOf": [self.form_schema(option, ValuePosition::Multipart)?, {"anyOf": choices}],
        }))
    }

    /// Returns the schema of a form or a multipart body, and records the style of each field.
    fn form_schema(
        &mut self,
        option: &MediaOption,
        position: ValuePosition,
    ) -> Result<Value, String> {
        let documents = self.documents;
        let is_multipart = position == ValuePosition::Multipart;
        if !is_multipart {
            // OpenAPI sends an object as JSON, unless its `encoding` gives a style.
            self.styles.body.insert("*".to_owned(), Style::JsonObjects);
        }
        let fields = documents.properties(&[option.schema], Applicability::Possible);
        for (name, encoding) in entries(documents.resolve(option.encoding)?) {
            let schemas = fields
                .get(name.as_str())
                .map_or(&[&Value::Null][..], Vec::as_slice);
            let holds_files = is_multipart && documents.may_hold_file(schemas);
            let types = documents.allowed_types(schemas);
            if entries(&encoding["headers"]).any(|(_, header)| header["required"] == true) {
                return Err(format!(
                    "the part `{name}` needs headers of its own, which is not supported"
                ));
            }
            if ["style", "explode", "allowReserved"]
                .iter()
                .any(|word| encoding.get(word).is_some())
            {
                let style = style_of(encoding, "query")
                    .map_err(|why| format!("the field `{name}` {why}"))?;
                self.styles.body.insert(name.clone(), style);
            } else if let Some(media_type) = encoding["contentType"].as_str() {
                // A string field that is declared to be JSON already holds JSON, and is not encoded
                // again.
                if is_json(media_type) && types != TEXT && !holds_files {
                    self.styles.body.insert(name.clone(), Style::Json);
                } else if types == OBJECT && !holds_files {
                    return Err(format!(
                        "the field `{name}` is written as {media_type}, which is not supported"
                    ));
                }
                if is_multipart && !media_type.contains([',', '*']) {
                    self.styles
                        .part_types
                        .insert(name.clone(), media_type.to_owned());
                }
            }
        }
        self.schemas.convert(option.schema, position)
    }
}

enum ContentType<'a> {
    /// The default media type of the body's encoding.
    FromEncoding,
    Fixed(&'a str),
    /// A JSON type, the media type for a body of that type, and the media type for any other body.
    /// If the last is `None`, the encoding's default applies.
    ByBodyType(&'static str, &'a str, Option<&'a str>),
}

impl ContentType<'_> {
    /// Returns the template for the `Content-Type` header. `body` is the expression that gives the
    /// body.
    fn template(&self, body: &str) -> Result<Option<String>, String> {
        let checked = |media_type: &str| match media_type.contains(['\'', '\\', '{']) {
            true => Err(format!("{media_type} is no media type")),
            false => Ok(media_type.to_owned()),
        };
        Ok(match *self {
            Self::FromEncoding => None,
            Self::Fixed(media_type) => Some(checked(media_type)?),
            Self::ByBodyType(kind, first, second) => {
                let second = second
                    .map(checked)
                    .transpose()?
                    .map_or("`null`".to_owned(), |second| format!("'{second}'"));
                Some(format!(
                    "${{type(not_null({body}, `false`)) == '{kind}' && '{}' || {second}}}",
                    checked(first)?
                ))
            }
        })
    }
}

/// If several media types are accepted, a file is sent with its own media type rather than the
/// first one listed.
fn raw_content_type<'a>(media_options: &[MediaOption<'a>]) -> ContentType<'a> {
    let raw: Vec<_> = media_options
        .iter()
        .filter(|option| option.family == MediaFamily::Raw)
        .map(|option| option.media_type)
        .collect();
    match raw.iter().find(|media_type| !media_type.contains('*')) {
        None => ContentType::FromEncoding,
        Some(only) if raw.len() == 1 => ContentType::Fixed(only),
        Some(first) => ContentType::ByBodyType("string", first, None),
    }
}

/// Stripe gives each GET a body that can hold nothing.
fn is_empty_object(schema: &Value) -> bool {
    *schema == json!({"type": "object", "properties": {}, "additionalProperties": false})
}
