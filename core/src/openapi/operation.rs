//! Builds the manifest for one operation. The operation's parameters become the tool's parameters,
//! and its request body becomes the parameter `body`.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};
use toolbus_schemas::credential::Kind;
use toolbus_schemas::excerpt;
use toolbus_schemas::manifest::{Encoding, Styles};

use super::access::Credential;
use super::references::Documents;
use super::schema::SchemaConverter;
use super::{ApiDescription, Operation, swagger};

const MAX_SUMMARY_BYTES: usize = 2000;

pub(super) struct ConvertedOperation {
    pub manifest: Value,
    pub credential: Option<(String, Credential)>,
    /// The ways in which the tool differs from the API description.
    pub notes: BTreeSet<String>,
}

/// The request and the parameter schema of a manifest that is being built.
pub(super) struct ManifestDraft<'d> {
    pub documents: &'d Documents,
    pub schemas: SchemaConverter<'d>,
    properties: Map<String, Value>,
    required: Vec<String>,
    /// The template for each `{name}` of the path.
    pub segments: BTreeMap<String, String>,
    pub query: Map<String, Value>,
    pub headers: Map<String, Value>,
    pub body: Option<(String, Encoding)>,
    pub styles: Styles,
    pub notes: BTreeSet<String>,
}

impl ApiDescription<'_> {
    pub(super) fn convert(
        &self,
        operation: &Operation,
        tool_id: &str,
    ) -> Result<ConvertedOperation, String> {
        let (mut parameters, body) = self.inputs(operation)?;
        let mut draft = ManifestDraft::new(self);
        let base_url = self.base_url(operation, &mut draft.notes)?;
        let credential = self.credential(operation, &parameters, &base_url, &mut draft.notes)?;
        if let Some((_, credential)) = &credential {
            parameters.retain(|parameter| {
                !credential.is_sent_as(text_field(parameter, "name"), text_field(parameter, "in"))
            });
            if matches!(credential.kind, Kind::Bearer | Kind::Oauth2) {
                for parameter in &mut parameters {
                    draft.make_token_optional(parameter);
                }
            }
        }
        let mut run = self.reply_rules(operation, &parameters);
        let (parameters, body) = match self.is_swagger {
            true => swagger::upgrade(parameters, self.consumes(operation)?)?,
            false => (parameters, body),
        };
        for parameter in &parameters {
            draft.add_parameter(parameter, operation.path)?;
        }
        if let Some(body) = &body {
            draft.add_body(body, operation.method)?;
        }

        let (body, encoding) = draft.body.take().unzip();
        let mut request = json!({
            "kind": "http",
            "method": operation.method.to_uppercase(),
            "url": base_url + &draft.path_template(operation.path)?,
            "query": draft.query,
            "headers": draft.headers,
            "body": body,
            "encoding": encoding.filter(|encoding| *encoding != Encoding::Json),
            "styles": draft.styles,
            "credential": credential.as_ref().map(|(name, _)| name),
        });
        if let Some(fields) = request.as_object_mut() {
            fields.append(&mut run);
        }
        let schema = json!({
            "type": "object",
            "properties": draft.properties,
            "required": draft.required,
            "additionalProperties": false,
            "$defs": draft.schemas.definitions()?,
        });
        let only_reads = ["get", "head", "options"].contains(&operation.method);
        let manifest = json!({
            "tool_id": tool_id,
            "description": excerpt(&self.summary(operation), MAX_SUMMARY_BYTES),
            "tags": self.documents.resolve_list(&operation.definition["tags"], "tags")?,
            "side_effects": if only_reads { "read" } else { "external" },
            "retry": {"max_retries": 2},
            "run": without_empty_fields(request),
            "parameters_schema": without_empty_fields(schema),
        });
        draft.notes.append(&mut draft.schemas.notes);
        Ok(ConvertedOperation {
            manifest: without_empty_fields(manifest),
            credential,
            notes: draft.notes,
        })
    }

    /// Returns the parameters and the request body. An operation's own parameters override those of
    /// its path.
    fn inputs(&self, operation: &Operation) -> Result<(Vec<Value>, Option<Value>), String> {
        let mut parameters: Vec<Value> = Vec::new();
        for level in [operation.path_item, &operation.definition] {
            for parameter in self
                .documents
                .resolve_list(&level["parameters"], "parameters")?
            {
                let parameter = self.documents.resolve_merged(parameter, "a parameter")?;
                parameters.retain(|other| !is_same_parameter(other, &parameter));
                parameters.push(parameter);
            }
        }
        let body = operation
            .definition
            .get("requestBody")
            .filter(|body| !body.is_null());
        if self.is_swagger && body.is_some() {
            return Err("it has a `requestBody`, which Swagger 2.0 does not know".to_owned());
        }
        Ok((
            parameters,
            body.map(|body| self.documents.resolve_merged(body, "its request body"))
                .transpose()?,
        ))
    }

    fn consumes<'a>(&'a self, operation: &'a Operation) -> Result<&'a [Value], String> {
        self.documents.resolve_list(
            operation
                .definition
                .get("consumes")
                .unwrap_or(&self.documents.root["consumes"]),
            "consumes",
        )
    }

    fn summary(
        &self,
        Operation {
            method,
            path,
            definition: own,
            ..
        }: &Operation,
    ) -> String {
        let texts: Vec<_> = ["summary", "description"]
            .iter()
            .filter_map(|field| self.documents.resolve_text(&own[field]))
            .collect();
        let about = if texts.is_empty() {
            format!("{} {path}", method.to_uppercase())
        } else {
            texts.join("\n\n")
        };
        if own["deprecated"] == true {
            format!("Deprecated. {about}")
        } else {
            about
        }
    }
}

impl<'d> ManifestDraft<'d> {
    fn new(description: &'d ApiDescription<'d>) -> Self {
        Self {
            documents: &description.documents,
            schemas: SchemaConverter::new(description),
            properties: Map::new(),
            required: Vec::new(),
            segments: BTreeMap::new(),
            query: Map::new(),
            headers: Map::new(),
            body: None,
            styles: Styles::default(),
            notes: BTreeSet::new(),
        }
    }

    /// Adds a parameter of the tool for `source`, a parameter or a request body. Returns the name
    /// that it got.
    pub(super) fn add_property(
        &mut self,
        name: &str,
        mut schema: Value,
        source: &Value,
        is_required: bool,
    ) -> String {
        let mut name = name.to_owned();
        while self.properties.contains_key(&name) {
            name = format!("{name}_{}", source["in"].as_str().unwrap_or("of_request"));
        }
        if let Some(about) = self
            .documents
            .resolve_text(&source["description"])
            .filter(|_| schema.is_object())
        {
            schema["description"] = about.into();
        }
        if is_required {
            self.required.push(name.clone());
        }
        self.properties.insert(name.clone(), schema);
        name
    }

    /// Slack also lists its token as a parameter. That parameter is made optional, since the
    /// credential exists to keep the secret from the caller.
    fn make_token_optional(&mut self, parameter: &mut Value) {
        let is_token = parameter["name"] == "token"
            && parameter["in"] != "path"
            && text_field(parameter, "description")
                .to_lowercase()
                .starts_with("authentication token");
        if is_token {
            parameter["required"] = false.into();
            parameter["description"] = "Leave this out: the tool's credential is sent.".into();
            let holder = if parameter["schema"].is_object() {
                &mut parameter["schema"]
            } else {
                parameter
            };
            holder["x-sensitive"] = true.into();
            self.notes.insert(
                "the parameter `token` is optional, since the credential is sent in its place"
                    .to_owned(),
            );
        }
    }

    /// Returns the template of the path. Some descriptions tell operations apart by a fragment,
    /// which is never sent.
    fn path_template(&self, path: &str) -> Result<String, String> {
        let mut template = String::new();
        let mut rest = path.split('#').next().unwrap_or_default();
        while let Some((text, after)) = rest.split_once('{') {
            let (name, after) = after
                .split_once('}')
                .ok_or("its path has a `{` that is never closed")?;
            let segment = self.segments.get(name);
            template.push_str(text);
            template.push_str(
                segment.ok_or_else(|| {
                    format!("its path has {{{name}}}, which no parameter describes")
                })?,
            );
            rest = after;
        }
        Ok(template + rest)
    }
}

/// Returns the JMESPath expression that reads one of the tool's parameters.
pub(super) fn parameter_expression(name: &str) -> String {
    field_expression("parameters", name)
}

pub(super) fn field_expression(object: &str, name: &str) -> String {
    let is_plain = name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    if is_plain {
        format!("{object}.{name}")
    } else {
        format!("{object}.{}", json!(name))
    }
}

fn text_field<'a>(object: &'a Value, field: &str) -> &'a str {
    object[field].as_str().unwrap_or_default()
}

fn is_same_parameter(one: &Value, other: &Value) -> bool {
    let name = text_field(one, "name");
    let other_name = text_field(other, "name");
    one["in"] == other["in"]
        && (name == other_name || (one["in"] == "header" && name.eq_ignore_ascii_case(other_name)))
}

/// Removes the fields that are null, `[]` or `{}`.
fn without_empty_fields(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, field| ![json!(null), json!([]), json!({})].contains(field));
    }
    object
}
