//! One operation's manifest. Its parameters become the tool's, and its request body the parameter `body`.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::schema::{Schemas, artifact};
use super::{Description, Operation};
use crate::{excerpt, upstream};

const DESCRIPTION_BYTES: usize = 2000;
/// OpenAPI says that a parameter with one of these names is ignored.
const IGNORED_HEADERS: [&str; 3] = ["accept", "content-type", "authorization"];

#[derive(Default)]
struct Draft {
    properties: Map<String, Value>,
    required: Vec<String>,
    /// The template for each `{name}` of the path.
    segments: BTreeMap<String, String>,
    query: Map<String, Value>,
    headers: Map<String, Value>,
    body: Option<(String, &'static str)>,
}

impl<'a> Description<'a> {
    pub(super) fn manifest(
        &self,
        operation: &Operation<'a>,
        tool_id: String,
        credentials: &mut BTreeMap<String, Value>,
    ) -> Result<Value, String> {
        let (Operation { method, path, own, .. }, mut draft, mut schemas) =
            (operation, Draft::default(), Schemas::new(self));
        for parameter in self.parameters(operation)? {
            draft.add_parameter(parameter, &mut schemas)?;
        }
        if let Some(body) = own.get("requestBody") {
            draft.add_body(self.resolve(body)?, &mut schemas)?;
        }
        let (base_url, credential) = (self.base_url(operation)?, self.credential(operation)?);
        let url = base_url.clone() + &draft.path(path)?;
        let (body, encoding) = draft.body.unzip();
        let run = json!({
            "kind": "http", "method": method.to_uppercase(), "url": url, "query": draft.query, "headers": draft.headers, "body": body,
            "encoding": encoding.filter(|encoding| *encoding != "json"), "credential": credential.as_ref().map(|(name, _)| name),
        });
        if let Some((name, body)) = credential {
            let host = json!(upstream::origin(&base_url)?.to_string());
            let hosts = &mut credentials.entry(name).or_insert_with(|| tidy(body))["hosts"];
            let mut all = hosts.as_array().cloned().unwrap_or_default();
            all.extend((!all.contains(&host)).then_some(host));
            *hosts = all.into();
        }
        let texts: Vec<_> = ["summary", "description"]
            .iter()
            .filter_map(|field| Some(own[field].as_str()?.trim()))
            .filter(|text| !text.is_empty())
            .collect();
        let about = if texts.is_empty() { format!("{} {path}", method.to_uppercase()) } else { texts.join("\n\n") };
        let about = if own["deprecated"] == true { format!("Deprecated. {about}") } else { about };
        let schema = json!({
            "type": "object", "properties": draft.properties, "required": draft.required, "additionalProperties": false, "$defs": schemas.finish()?,
        });
        let only_reads = ["get", "head", "options"].contains(method);
        Ok(tidy(json!({
            "tool_id": tool_id, "description": excerpt(&about, DESCRIPTION_BYTES), "tags": own["tags"],
            "side_effects": if only_reads { "read" } else { "external" }, "retry": {"max_retries": 2}, "run": tidy(run), "parameters_schema": tidy(schema),
        })))
    }

    /// The operation's own replace those of its path.
    fn parameters(&self, operation: &Operation<'a>) -> Result<Vec<&'a Value>, String> {
        let mut all: Vec<&Value> = Vec::new();
        for parameter in
            [operation.shared, operation.own].into_iter().filter_map(|level| level["parameters"].as_array()).flatten()
        {
            let parameter = self.resolve(parameter)?;
            all.retain(|other| (&other["name"], &other["in"]) != (&parameter["name"], &parameter["in"]));
            all.push(parameter);
        }
        Ok(all)
    }
}

impl Draft {
    /// Returns the expression that finds it.
    fn add_property(&mut self, name: &str, mut schema: Value, about: &Value, is_required: bool) -> String {
        let mut name = name.to_owned();
        while self.properties.contains_key(&name) {
            name = format!("{name}_{}", about["in"].as_str().unwrap_or("of_request"));
        }
        if let (Some(text), true) = (about.get("description"), schema.is_object()) {
            schema["description"] = text.clone();
        }
        self.required.extend(is_required.then(|| name.clone()));
        self.properties.insert(name.clone(), schema);
        field("parameters", &name)
    }

    fn add_parameter<'a>(&mut self, parameter: &'a Value, schemas: &mut Schemas<'_, 'a>) -> Result<(), String> {
        let (name, place) =
            parameter["name"].as_str().zip(parameter["in"].as_str()).ok_or("a parameter has no `name` or `in`")?;
        let is_required = parameter["required"] == true || place == "path";
        let is_ignored = |names: &[&str]| place == "header" && names.contains(&&*name.to_lowercase());
        match place {
            "cookie" if is_required => return Err(format!("it needs the cookie `{name}`")),
            _ if place == "cookie" || is_ignored(&IGNORED_HEADERS) || is_ignored(&upstream::RESERVED_HEADERS) => {
                return Ok(());
            }
            _ => {}
        }
        let as_json = parameter["content"].as_object().and_then(|content| content.values().next());
        let source = &as_json.unwrap_or(parameter)["schema"];
        let found = self.add_property(name, schemas.convert(source)?, parameter, is_required);
        let (shape, style) = (schemas.description.resolve(source)?, parameter["style"].as_str());
        // A schema of 3.1 allows null through a list of types, or of choices.
        let choice = ["anyOf", "oneOf"]
            .iter()
            .filter_map(|word| shape[word].as_array())
            .flatten()
            .find(|choice| choice["type"] != "null");
        let shape = schemas.description.resolve(choice.filter(|_| shape["type"].is_null()).unwrap_or(shape))?;
        let kind = shape["type"]
            .as_array()
            .and_then(|kinds| kinds.iter().find(|kind| *kind != "null"))
            .unwrap_or(&shape["type"]);
        let explodes = parameter["explode"]
            .as_bool()
            .unwrap_or(place == "query" && matches!(style, None | Some("form" | "deepObject")));
        let expression = match (style, kind.as_str()) {
            _ if as_json.is_some() => format!("{found} && to_string({found})"),
            (Some(style @ ("label" | "matrix")), _) => return Err(format!("`{name}` has the style `{style}`")),
            (Some("deepObject"), _) => found,
            (_, Some("array")) if !(explodes && place == "query") => {
                let separator = match style {
                    Some("spaceDelimited") => " ",
                    Some("pipeDelimited") => "|",
                    _ => ",",
                };
                format!("{found} && join('{separator}', map(&to_string(@), {found}))")
            }
            (_, Some("object")) => {
                let keys = shape["properties"].as_object().filter(|_| explodes && place == "query");
                let keys =
                    keys.ok_or_else(|| format!("`{name}` is an object in a style that is not supported"))?.keys();
                self.query.extend(keys.map(|key| (key.clone(), json!(format!("${{{}}}", field(&found, key))))));
                return Ok(());
            }
            _ if place == "path" && parameter["x-multi-segment"] == true => format!("split(to_string({found}), '/')"),
            _ => found,
        };
        let template = format!("${{{expression}}}");
        match place {
            "path" => drop(self.segments.insert(name.to_owned(), template)),
            "header" => drop(self.headers.insert(name.to_owned(), template.into())),
            _ => drop(self.query.insert(name.to_owned(), template.into())),
        }
        Ok(())
    }

    fn add_body<'a>(&mut self, body: &'a Value, schemas: &mut Schemas<'_, 'a>) -> Result<(), String> {
        const PREFERRED: [(&str, &str); 3] =
            [("json", "json"), ("x-www-form-urlencoded", "form"), ("multipart/form-data", "multipart")];
        let rank = |media_type: &str| {
            PREFERRED.iter().position(|(end, _)| media_type.split(';').next().is_some_and(|kind| kind.ends_with(end)))
        };
        let content = body["content"].as_object().into_iter().flatten();
        let Some((media_type, about)) = content.min_by_key(|(media_type, _)| rank(media_type).unwrap_or(usize::MAX))
        else {
            return Ok(());
        };
        let encoding = rank(media_type).map_or("raw", |rank| PREFERRED[rank].1);
        let schema = if encoding == "raw" {
            json!({"anyOf": [{"type": "string"}, artifact()]})
        } else {
            schemas.convert(&about["schema"])?
        };
        if ["json", "raw"].contains(&encoding) && media_type != "application/json" && !media_type.contains('*') {
            self.headers.insert("Content-Type".to_owned(), media_type.as_str().into());
        }
        let found = self.add_property("body", schema, body, body["required"] == true);
        self.body = Some((format!("${{{found}}}"), encoding));
        Ok(())
    }

    fn path(&self, path: &str) -> Result<String, String> {
        let (mut template, mut rest) = (String::new(), path.split('#').next().unwrap_or_default());
        while let Some((text, (name, after))) =
            rest.split_once('{').and_then(|(text, after)| Some((text, after.split_once('}')?)))
        {
            template.extend([
                text,
                self.segments
                    .get(name)
                    .ok_or_else(|| format!("its path has {{{name}}}, which no parameter describes"))?,
            ]);
            rest = after;
        }
        Ok(template + rest)
    }
}

fn field(of: &str, name: &str) -> String {
    let is_plain = name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    if is_plain { format!("{of}.{name}") } else { format!("{of}.{}", json!(name)) }
}

/// Without the fields that say nothing.
fn tidy(mut object: Value) -> Value {
    object
        .as_object_mut()
        .into_iter()
        .for_each(|fields| fields.retain(|_, field| ![json!(null), json!([]), json!({})].contains(field)));
    object
}
