//! Converts the server, parameters and bodies of a Swagger 2.0 description to OpenAPI 3.

use serde_json::{Map, Value, json};

use super::references::{entries, items};

/// The fields of a parameter that are not part of its schema.
const NON_SCHEMA_FIELDS: [&str; 6] = [
    "name",
    "in",
    "required",
    "allowEmptyValue",
    "collectionFormat",
    "x-multi-segment",
];

pub(super) fn server(root: &Value, operation: &Value) -> Value {
    let schemes = items(operation.get("schemes").unwrap_or(&root["schemes"]));
    let is_plain = schemes.contains(&json!("http")) && !schemes.contains(&json!("https"));
    let scheme = if is_plain { "http" } else { "https" };
    let base_path = root["basePath"].as_str().unwrap_or_default();
    match root["host"].as_str() {
        Some(host) => json!({"url": format!("{scheme}://{host}{base_path}")}),
        None => json!({"url": base_path}),
    }
}

/// Returns the ordinary parameters, and the request body that is built from the `body` and
/// `formData` parameters.
pub(super) fn upgrade(
    parameters: Vec<Value>,
    consumes: &[Value],
) -> Result<(Vec<Value>, Option<Value>), String> {
    let (of_body, others): (Vec<_>, Vec<_>) = parameters
        .into_iter()
        .partition(|parameter| parameter["in"] == "body" || parameter["in"] == "formData");
    let body = match &of_body[..] {
        [] => None,
        [body] if body["in"] == "body" => Some(whole_body(body, consumes)),
        fields if fields.iter().all(|field| field["in"] == "formData") => {
            Some(form_body(fields, consumes)?)
        }
        _ => return Err("it has more than one body".to_owned()),
    };
    Ok((
        others
            .iter()
            .map(upgrade_parameter)
            .collect::<Result<_, _>>()?,
        body,
    ))
}

fn upgrade_parameter(source: &Value) -> Result<Value, String> {
    let mut parameter = style_of(source)?;
    for word in ["name", "in", "required", "description", "x-multi-segment"] {
        parameter[word] = source[word].clone();
    }
    parameter["schema"] = schema_of(source);
    Ok(parameter)
}

fn schema_of(parameter: &Value) -> Value {
    // The specification allows `schema` only for a body, but generators write it for other
    // parameters too.
    if let Some(schema) = parameter.get("schema") {
        return schema.clone();
    }
    let of_schema =
        entries(parameter).filter(|(word, _)| !NON_SCHEMA_FIELDS.contains(&word.as_str()));
    of_schema
        .map(|(word, value)| (word.clone(), value.clone()))
        .collect()
}

/// `style` and `explode` for a `collectionFormat`.
fn style_of(parameter: &Value) -> Result<Value, String> {
    let is_form = parameter["in"] == "query" || parameter["in"] == "formData";
    let style = match parameter["collectionFormat"].as_str().unwrap_or("csv") {
        "multi" if is_form => return Ok(json!({"style": "form", "explode": true})),
        "csv" if is_form => "form",
        "csv" => "simple",
        "ssv" => "spaceDelimited",
        "pipes" => "pipeDelimited",
        "tsv" => "tabDelimited",
        other => {
            return Err(format!(
                "{} has the `collectionFormat` {other}",
                parameter["name"]
            ));
        }
    };
    Ok(json!({"style": style, "explode": false}))
}

fn whole_body(body: &Value, consumes: &[Value]) -> Value {
    let mut media_types: Vec<_> = consumes.iter().filter_map(Value::as_str).collect();
    if media_types.is_empty() {
        media_types.push("application/json");
    }
    let content: Value = media_types
        .into_iter()
        .map(|kind| (kind, json!({"schema": body["schema"]})))
        .collect();
    json!({"description": body["description"], "required": body["required"], "content": content})
}

fn form_body(fields: &[Value], consumes: &[Value]) -> Result<Value, String> {
    let mut properties = Map::new();
    let mut encoding = Map::new();
    let mut required = Vec::new();
    for field in fields {
        let name = field["name"].as_str().ok_or("a parameter has no `name`")?;
        let schema = schema_of(field);
        if schema["type"] == "array" && schema["items"]["type"] != "file" {
            encoding.insert(name.to_owned(), style_of(field)?);
        }
        if field["required"] == true {
            required.push(name);
        }
        properties.insert(name.to_owned(), schema);
    }
    let takes = |kind: &str| {
        consumes
            .iter()
            .filter_map(Value::as_str)
            .any(|each| each.starts_with(kind))
    };
    let has_file = properties
        .values()
        .any(|schema| schema["type"] == "file" || schema["items"]["type"] == "file");
    let form = "application/x-www-form-urlencoded";
    let multipart = "multipart/form-data";
    let media_type = if has_file || (takes(multipart) && !takes(form)) {
        multipart
    } else {
        form
    };
    let schema = json!({"type": "object", "properties": properties, "required": required});
    Ok(json!({
        "required": !required.is_empty(),
        "content": {media_type: {"schema": schema, "encoding": encoding}},
    }))
}
