//! Turns the operations of an OpenAPI 3.0 or 3.1 description into manifests.

mod operation;
mod schema;

use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};

use crate::limits::MIB;
use crate::manifest::decode;
use crate::{CallError, Code, Manifest, Name, excerpt, upstream};

pub const DESCRIPTION_BYTES: usize = 128 * MIB;
const METHODS: [&str; 8] = ["get", "head", "post", "put", "patch", "delete", "options", "trace"];
const LONGEST_CHAIN: usize = 16;

/// An operation is taken if it matches one entry of each filter that has any.
#[derive(Default)]
pub struct Options {
    /// Tools are called `PREFIX__OPERATION`. From the title when absent.
    pub prefix: Option<Name>,
    pub base_url: Option<String>,
    /// For every operation, in place of the one that its security scheme gives.
    pub credential: Option<Name>,
    pub tags: Vec<String>,
    /// Beginnings of paths.
    pub paths: Vec<String>,
    /// Ids, each with an optional `*` at its end.
    pub operations: Vec<String>,
}

#[derive(Default)]
pub struct Import {
    pub prefix: String,
    /// Each manifest, and its text.
    pub tools: Vec<(Manifest, String)>,
    /// Each operation that was left out, and why.
    pub skipped: Vec<(String, String)>,
    /// What to store under each name, as the body of `PUT /v1/credentials/{name}` without its secrets.
    pub credentials: BTreeMap<String, Value>,
}

struct Description<'a> {
    root: &'a Value,
    options: &'a Options,
    prefix: String,
}

struct Operation<'a> {
    method: &'static str,
    path: &'a str,
    shared: &'a Value,
    own: &'a Value,
}

pub fn import(bytes: &[u8], options: &Options) -> Result<Import, CallError> {
    let root = read(bytes)?;
    let title = slug(&root["info"]["title"].as_str().unwrap_or_default().to_lowercase());
    let first_word = title.split('_').next().filter(|word| !word.is_empty()).unwrap_or("api");
    let prefix =
        options.prefix.as_deref().map_or_else(|| first_word[..first_word.len().min(20)].to_owned(), str::to_owned);
    let description = Description { root: &root, options, prefix: prefix.clone() };
    let (mut import, mut taken) = (Import { prefix, ..Import::default() }, HashSet::new());
    for (path, item) in root["paths"].as_object().into_iter().flatten().filter(|(path, _)| path.starts_with('/')) {
        let shared = match description.resolve(item) {
            Ok(shared) => shared,
            Err(why) => {
                import.skipped.push((path.clone(), why));
                continue;
            }
        };
        for operation in
            METHODS.into_iter().filter_map(|method| Some(Operation { method, path, shared, own: shared.get(method)? }))
        {
            // Before the filters, so that they change no name.
            let tool_id = description.name(&operation, &mut taken);
            if options.admit(&operation) {
                match description.manifest(&operation, tool_id, &mut import.credentials).and_then(written) {
                    Ok(tool) => import.tools.push(tool),
                    Err(why) => import.skipped.push((format!("{} {path}", operation.method.to_uppercase()), why)),
                }
            }
        }
    }
    Ok(import)
}

fn read(bytes: &[u8]) -> Result<Value, CallError> {
    let refuse =
        |problem: &str| CallError::new(Code::INVALID_MANIFEST, format!("the description {}", excerpt(problem, 400)));
    let text = decode(bytes)?;
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        budget: serde_saphyr::budget! { max_total_scalar_bytes: DESCRIPTION_BYTES, max_nodes: 10_000_000, max_events: 30_000_000 },
    };
    let root: Value = match text.trim_start().starts_with('{') {
        true => serde_json::from_str(&text).map_err(|error| refuse(&format!("is not JSON: {error}")))?,
        false => serde_saphyr::from_str_with_options(&text, options)
            .map_err(|error| refuse(&format!("is not YAML: {error}")))?,
    };
    match root["openapi"].to_string().trim_start_matches('"') {
        version if version.starts_with("3.") => Ok(root),
        _ if root.get("swagger").is_some() => Err(refuse("is Swagger 2: convert it to OpenAPI 3 first")),
        _ => Err(refuse("has no `openapi: 3.0` or `3.1`")),
    }
}

/// What is registered is what was written, read back.
fn written(manifest: Value) -> Result<(Manifest, String), String> {
    let text = serde_saphyr::to_string(&manifest).map_err(|error| error.to_string())?;
    Ok((Manifest::read(text.as_bytes()).map_err(|error| error.message)?, text))
}

impl Options {
    fn admit(&self, Operation { path, own, .. }: &Operation) -> bool {
        let any =
            |wanted: &[String], fits: &dyn Fn(&str) -> bool| wanted.is_empty() || wanted.iter().any(|each| fits(each));
        let id = own["operationId"].as_str().unwrap_or_default();
        any(&self.tags, &|tag| own["tags"].as_array().is_some_and(|tags| tags.iter().any(|own| own == tag)))
            && any(&self.paths, &|start| path.starts_with(start))
            && any(&self.operations, &|wanted| {
                wanted.strip_suffix('*').map_or(wanted == id, |start| id.starts_with(start))
            })
    }
}

impl<'a> Description<'a> {
    fn target(&self, reference: &str) -> Result<&'a Value, String> {
        let pointer = reference
            .strip_prefix('#')
            .ok_or_else(|| format!("it refers to another file, {reference}: bundle the description first"))?;
        let pointer = percent_encoding::percent_decode_str(pointer).decode_utf8_lossy();
        self.root.pointer(&pointer).ok_or_else(|| format!("it refers to {reference}, which is not there"))
    }

    fn resolve(&self, mut value: &'a Value) -> Result<&'a Value, String> {
        for _ in 0..LONGEST_CHAIN {
            let Some(reference) = value["$ref"].as_str() else { return Ok(value) };
            value = self.target(reference)?;
        }
        Err("its references go round in a circle".to_owned())
    }

    /// A name that is too long or taken ends in a hash of the method and the path, so it is the same in every import.
    fn name(&self, Operation { method, path, own, .. }: &Operation, taken: &mut HashSet<String>) -> String {
        let words = own["operationId"]
            .as_str()
            .map(slug)
            .filter(|id| !id.is_empty())
            .unwrap_or_else(|| slug(&format!("{method} {path}")));
        let name = format!("{}__{words}", self.prefix);
        if name.len() <= 64 && taken.insert(name.to_lowercase()) {
            return name;
        }
        let hash = method
            .bytes()
            .chain(path.bytes())
            .fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        format!("{}_{hash:08x}", name[..name.len().min(55)].trim_end_matches('_'))
    }

    fn base_url(&self, operation: &Operation) -> Result<String, String> {
        let server = [operation.own, operation.shared, self.root].into_iter().find_map(|level| level["servers"].get(0));
        let mut url = server.and_then(|server| server["url"].as_str()).unwrap_or_default().to_owned();
        for (name, variable) in server.and_then(|server| server["variables"].as_object()).into_iter().flatten() {
            url = url.replace(&format!("{{{name}}}"), &crate::json::Tree::from(&variable["default"]).text());
        }
        let url = self.options.base_url.as_deref().unwrap_or(&url).trim_end_matches('/');
        upstream::origin(url)
            .map(|_| url.to_owned())
            .map_err(|_| "it names no server by a whole URL: give --base-url".to_owned())
    }

    /// The credential's name, and what it must be. `None` where the operation needs none.
    fn credential(&self, operation: &Operation) -> Result<Option<(String, Value)>, String> {
        let choices = operation
            .own
            .get("security")
            .unwrap_or(&self.root["security"])
            .as_array()
            .map(Vec::as_slice)
            .unwrap_or_default();
        let schemes = &self.root["components"]["securitySchemes"];
        let usable =
            choices.iter().filter_map(Value::as_object).filter(|choice| choice.len() == 1).find_map(|choice| {
                let name = choice.keys().next()?;
                Some((name, credential_for(self.resolve(&schemes[name]).ok()?)?))
            });
        Ok(Some(match (&self.options.credential, usable) {
            (Some(given), usable) => (given.to_string(), usable.map_or(json!({"kind": "bearer"}), |(_, body)| body)),
            (None, Some((_, body))) if schemes.as_object().is_some_and(|schemes| schemes.len() == 1) => {
                (self.prefix.clone(), body)
            }
            (None, Some((name, body))) => (format!("{}_{}", self.prefix, slug(name)).chars().take(64).collect(), body),
            (None, None) if choices.is_empty() || choices.contains(&json!({})) => return Ok(None),
            (None, None) => return Err("it needs a cookie, a certificate or several credentials at once".to_owned()),
        }))
    }
}

fn credential_for(scheme: &Value) -> Option<Value> {
    let word = |field: &str| scheme[field].as_str().unwrap_or_default().to_lowercase();
    Some(match (&*word("type"), &*word("scheme"), &*word("in")) {
        ("http", kind @ ("bearer" | "basic"), _) => json!({"kind": kind}),
        ("apikey", _, kind @ ("header" | "query")) => json!({"kind": kind, "name": scheme["name"]}),
        ("oauth2" | "openidconnect", ..) => {
            match ["authorizationCode", "clientCredentials"].iter().find_map(|flow| scheme["flows"].get(flow)) {
                Some(flow) => {
                    json!({"kind": "oauth2", "token_url": flow["tokenUrl"], "authorize_url": flow["authorizationUrl"]})
                }
                None => json!({"kind": "bearer"}),
            }
        }
        _ => return None,
    })
}

/// `listPets` and `pets/list-all` become `list_pets` and `pets_list_all`.
fn slug(text: &str) -> String {
    let (mut spaced, mut last) = (String::new(), ' ');
    for letter in text.chars() {
        spaced.extend((letter.is_ascii_uppercase() && last.is_ascii_lowercase()).then_some(' '));
        spaced.push(letter.to_ascii_lowercase());
        last = letter;
    }
    spaced
        .split(|letter: char| !letter.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join("_")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::tests::tree;

    const PETS: &str = r#"
openapi: 3.1.0
info: {title: Pets and more}
servers: [{url: "https://{region}.example.com/v1", variables: {region: {default: eu}}}]
security: [{key: []}]
components: {securitySchemes: {key: {type: apiKey, in: header, name: X-Key}}}
paths:
  /pets/{ids}:
    parameters: [{name: ids, in: path, schema: {anyOf: [{type: "null"}, {type: array}]}}]
    get:
      operationId: listPets
      tags: [store]
      parameters: [{name: kinds, in: query, explode: false, schema: {type: [array, "null"]}}]
    put:
      requestBody: {content: {multipart/form-data: {schema: {properties: {photo: {type: string, contentMediaType: image/png}}}}}}
    delete: {parameters: [{name: session, in: cookie, required: true}]}
"#;

    #[test]
    fn operations_become_tools_or_are_skipped_with_a_reason() {
        let Import { tools, skipped, credentials, .. } = import(PETS.as_bytes(), &Options::default()).unwrap();
        let [(list, _), (put, text)] = &tools[..] else { panic!("{skipped:?}") };
        assert_eq!([&*list.tool_id, &*put.tool_id], ["pets__list_pets", "pets__put_pets_ids"]);
        assert!(list.is_repeatable() && !put.is_repeatable() && text.contains("$artifact"));
        let request = list
            .compile()
            .unwrap()
            .plan
            .unwrap()
            .request(&tree(r#"{"parameters": {"ids": [1, 2], "kinds": ["a", "b"]}}"#));
        assert_eq!(request.unwrap().url.as_str(), "https://eu.example.com/v1/pets/1%2C2?kinds=a%2Cb");
        assert_eq!(skipped, [("DELETE /pets/{ids}".into(), "it needs the cookie `session`".into())]);
        assert_eq!(credentials["pets"], json!({"kind": "header", "name": "X-Key", "hosts": ["eu.example.com:443"]}));
    }

    #[test]
    fn each_filter_narrows() {
        let one = |text: &str| vec![text.to_owned()];
        for (options, count) in [
            (Options { tags: one("store"), ..Options::default() }, 1),
            (Options { operations: one("list*"), ..Options::default() }, 1),
            (Options { paths: one("/pets"), ..Options::default() }, 2),
            (Options { paths: one("/other"), tags: one("store"), ..Options::default() }, 0),
        ] {
            assert_eq!(import(PETS.as_bytes(), &options).unwrap().tools.len(), count);
        }
    }
}
