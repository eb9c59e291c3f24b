//! Reads the settings file of an MCP client into one entry for each server.

use anyhow::{Context, bail, ensure};
use jsonc_parser::ast;
use serde_json::{Map, Value};
use toolbus_core::manifest::decode;

/// The JSON pointers at which the various clients list their servers.
const SERVER_LIST_POINTERS: [&str; 3] = ["/mcpServers", "/servers", "/mcp/servers"];

pub(super) struct ClientSettings {
    /// The parts of the file that concern MCP. Numbers are kept as strings, so that no digit is
    /// lost.
    pub file: Value,
    pub servers: Vec<ServerEntry>,
}

pub(super) struct ServerEntry {
    /// The name from the file, converted to a valid toolbus server name.
    pub name: String,
    pub name_in_file: String,
    pub fields: Value,
}

impl ClientSettings {
    pub(super) fn read(bytes: &[u8]) -> anyhow::Result<Self> {
        let text = decode(bytes)?;
        let parsed = jsonc_parser::parse_to_ast(&text, &Default::default(), &Default::default())?;
        let Some(ast::Value::Object(mut root)) = parsed.value else {
            bail!("it holds no JSON object")
        };
        // Ignore the rest of an editor's settings, so that a mistake there does not stop the
        // import.
        root.properties.retain(|property| {
            let name = property.name.as_str().to_lowercase();
            ["mcp", "server", "tools", "inputs", "permissions"]
                .iter()
                .any(|word| name.contains(word))
        });
        let file = to_value(ast::Value::Object(root), &text)?;
        let places: Vec<_> = SERVER_LIST_POINTERS
            .iter()
            .filter_map(|place| file.pointer(place)?.as_object())
            .collect();
        ensure!(
            !places.is_empty(),
            "it has no `mcpServers` and no `servers`"
        );
        let entry = |(name, fields): (&String, &Value)| ServerEntry {
            name: slug(name, 40),
            name_in_file: name.clone(),
            fields: fields.clone(),
        };
        let servers = places.into_iter().flatten().map(entry).collect();
        Ok(Self { file, servers })
    }

    /// Returns the declaration of a VS Code input, which is a value that the editor prompts its
    /// user for.
    pub(super) fn input(&self, id: &str) -> Option<&Value> {
        let lists = [&self.file["inputs"], &self.file["mcp"]["inputs"]]
            .into_iter()
            .filter_map(Value::as_array);
        lists.flatten().find(|input| input["id"] == id)
    }
}

/// Converts parsed JSONC to JSON. Null fields are dropped, and a duplicate field is an error.
fn to_value(value: ast::Value, text: &str) -> anyhow::Result<Value> {
    Ok(match value {
        ast::Value::StringLit(string) => string.value.into_owned().into(),
        ast::Value::NumberLit(number) => number.value.into(),
        ast::Value::BooleanLit(boolean) => boolean.value.into(),
        ast::Value::NullKeyword(_) => Value::Null,
        ast::Value::Array(array) => array
            .elements
            .into_iter()
            .map(|item| to_value(item, text))
            .collect::<anyhow::Result<_>>()?,
        ast::Value::Object(object) => {
            let mut fields = Map::new();
            for property in object.properties {
                let name = property.name.into_string();
                let is_comment = name.starts_with(['/', '_', '#']);
                if fields.contains_key(&name) && !is_comment {
                    let line = text
                        .get(..property.range.start)
                        .context("it cannot be read")?
                        .split('\n')
                        .count();
                    bail!("line {line}: {name:?} is given twice in one object: remove one");
                }
                fields.insert(name, to_value(property.value, text)?);
            }
            fields.retain(|_, field| !field.is_null());
            fields.into()
        }
    })
}

pub(super) fn slug(text: &str, max_bytes: usize) -> String {
    let words: Vec<_> = text
        .split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-')
        .filter(|word| !word.is_empty())
        .collect();
    let joined = words.join("_");
    joined[..joined.len().min(max_bytes)]
        .trim_end_matches('_')
        .to_owned()
}
