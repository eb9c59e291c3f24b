//! Turns the operations of an OpenAPI 3 or Swagger 2.0 description into manifests. An operation
//! whose request cannot be made as it is described is skipped with the reason, and never guessed
//! at.

mod access;
mod body;
mod media_type;
mod operation;
mod outline;
mod parameter;
mod parse;
mod references;
mod reply;
mod schema;
mod swagger;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::Value;
use toolbus_schemas::limits::MIB;
use toolbus_schemas::{CallError, Code, Manifest, Name, excerpt};

use self::operation::ConvertedOperation;
use self::references::{Documents, entries, items};

pub use access::Credential;

/// The maximum total size of a description's files.
pub const MAX_DESCRIPTION_BYTES: usize = 128 * MIB;
/// No tool can use the last two, so they are reported as skipped.
const METHODS: [&str; 9] = [
    "get", "head", "post", "put", "patch", "delete", "options", "trace", "query",
];

/// Reads a file by its path from the description's folder, which never holds `..`. An error
/// completes the sentence "it refers to a file which ...".
pub type ReadFile<'a> = &'a dyn Fn(&str) -> Result<Vec<u8>, String>;

/// Options for an import. An operation is imported if it matches at least one entry of every
/// non-empty filter.
#[derive(Default)]
pub struct Options {
    /// Tools are named `PREFIX__OPERATION`. The default prefix is the first word of the API's
    /// title.
    pub prefix: Option<Name>,
    pub base_url: Option<String>,
    /// The credential for every operation, in place of the one derived from its security scheme.
    pub credential: Option<Name>,
    pub tags: Vec<String>,
    /// Path prefixes.
    pub paths: Vec<String>,
    /// Operation ids, each of which may end in the wildcard `*`.
    pub operations: Vec<String>,
}

/// The result of importing an API description.
#[derive(Default)]
pub struct Import {
    pub prefix: String,
    /// Each manifest, and its text.
    pub tools: Vec<(Manifest, String)>,
    /// Each operation that was left out, and why.
    pub skipped: Vec<(String, String)>,
    /// Each way in which the tools differ from the description, with the number of tools affected.
    pub notes: BTreeMap<String, usize>,
    pub credentials: BTreeMap<String, Credential>,
}

struct ApiDescription<'a> {
    documents: Documents,
    is_swagger: bool,
    options: &'a Options,
    prefix: String,
    /// Caches whether each regular expression compiles.
    patterns: RefCell<HashMap<String, bool>>,
}

struct Operation<'a> {
    method: &'static str,
    path: &'a str,
    /// The path item, which holds what the operations of one path have in common.
    path_item: &'a Value,
    definition: Value,
}

pub fn import(bytes: &[u8], read_file: ReadFile, options: &Options) -> Result<Import, CallError> {
    let refuse = |problem: &str| {
        CallError::new(
            Code::INVALID_MANIFEST,
            format!("the description {}", excerpt(problem, 400)),
        )
    };
    let root = parse::parse(bytes).map_err(|why| refuse(&why))?;
    let has_version = |field: &str, start: &str| {
        root[field]
            .to_string()
            .trim_start_matches('"')
            .starts_with(start)
    };
    let is_swagger = has_version("swagger", "2");
    if !is_swagger && !has_version("openapi", "3.") {
        return Err(refuse("has neither `openapi: 3.x` nor `swagger: 2.0`"));
    }
    let prefix = options
        .prefix
        .as_deref()
        .map_or_else(|| prefix_of(&root), str::to_owned);
    let documents = Documents::load(root, read_file);
    let description = ApiDescription {
        documents,
        is_swagger,
        options,
        prefix,
        patterns: RefCell::default(),
    };
    let paths = description
        .documents
        .resolve(&description.documents.root["paths"]);
    let paths = paths.map_err(|why| refuse(&format!("has no paths: {why}")))?;

    let mut import = Import {
        prefix: description.prefix.clone(),
        ..Import::default()
    };
    let mut taken = HashSet::new();
    for (path, item) in entries(paths).filter(|(path, _)| !path.starts_with("x-")) {
        if let Err(why) = description.import_path(path, item, &mut taken, &mut import)
            && options.includes_path(path)
        {
            import.skipped.push((path.clone(), why));
        }
    }
    Ok(import)
}

/// Returns the default prefix, which is the first word of the API's title.
fn prefix_of(root: &Value) -> String {
    let title = slug(
        &root["info"]["title"]
            .as_str()
            .unwrap_or_default()
            .to_lowercase(),
    );
    title
        .split('_')
        .next()
        .filter(|word| !word.is_empty())
        .unwrap_or("api")
        .chars()
        .take(20)
        .collect()
}

impl Import {
    fn add(
        &mut self,
        ConvertedOperation {
            manifest,
            credential,
            notes,
        }: ConvertedOperation,
    ) -> Result<(), String> {
        // The manifest is parsed back from its YAML, so that what is registered matches what is
        // written to disk.
        let text = serde_saphyr::to_string(&manifest).map_err(|error| error.to_string())?;
        let read_back = crate::manifest::read(text.as_bytes()).map_err(|error| error.message)?;
        if read_back.parameters_schema != manifest["parameters_schema"] {
            return Err("its schema changes when it is written as YAML".to_owned());
        }
        self.tools.push((read_back, text));
        for note in notes {
            *self.notes.entry(note).or_default() += 1;
        }
        if let Some((name, credential)) = credential {
            match self.credentials.entry(name) {
                Entry::Occupied(known) => known.into_mut().merge(credential),
                Entry::Vacant(new) => {
                    new.insert(credential);
                }
            }
        }
        Ok(())
    }
}

impl Options {
    fn includes_path(&self, path: &str) -> bool {
        self.paths.is_empty() || self.paths.iter().any(|start| path.starts_with(start))
    }

    fn includes(
        &self,
        Operation {
            path,
            definition: own,
            ..
        }: &Operation,
    ) -> bool {
        let id = own["operationId"].as_str().unwrap_or_default();
        let has_tag = |wanted: &String| items(&own["tags"]).iter().any(|tag| tag == wanted);
        let has_id = |wanted: &String| {
            wanted
                .strip_suffix('*')
                .map_or(wanted == id, |start| id.starts_with(start))
        };
        self.includes_path(path)
            && (self.tags.is_empty() || self.tags.iter().any(has_tag))
            && (self.operations.is_empty() || self.operations.iter().any(has_id))
    }
}

impl ApiDescription<'_> {
    /// `taken` holds the names that earlier operations got.
    fn import_path(
        &self,
        path: &str,
        item: &Value,
        taken: &mut HashSet<String>,
        import: &mut Import,
    ) -> Result<(), String> {
        if !path.starts_with('/') {
            return Err("a path must begin with `/`".to_owned());
        }
        let shared = self.documents.resolve_merged(item, "the path")?;
        for method in METHODS
            .into_iter()
            .filter(|method| shared.get(method).is_some())
        {
            let added = self
                .documents
                .resolve_merged(&shared[method], "the operation")
                .and_then(|own| {
                    let operation = Operation {
                        method,
                        path,
                        path_item: &shared,
                        definition: own,
                    };
                    // The name is chosen before the filters apply, so that filtering never changes
                    // a name.
                    let tool_id = self.unique_tool_id(&operation, taken);
                    if self.options.includes(&operation) {
                        import.add(self.convert(&operation, &tool_id)?)
                    } else {
                        Ok(())
                    }
                });
            if let Err(why) = added
                && self.options.includes_path(path)
            {
                import
                    .skipped
                    .push((format!("{} {path}", method.to_uppercase()), why));
            }
        }
        match shared.get("additionalOperations") {
            Some(_) => {
                Err("its `additionalOperations` have methods that no tool can use".to_owned())
            }
            None => Ok(()),
        }
    }

    /// A name that is too long or taken ends in a hash of the method and the path, so it is the
    /// same in every import.
    fn unique_tool_id(
        &self,
        Operation {
            method,
            path,
            definition: own,
            ..
        }: &Operation,
        taken: &mut HashSet<String>,
    ) -> String {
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
            .fold(0x811c_9dc5_u32, |hash, byte| {
                (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
            });
        format!(
            "{}_{hash:08x}",
            name[..name.len().min(55)].trim_end_matches('_')
        )
    }
}

/// `listPets` and `pets/list-all` become `list_pets` and `pets_list_all`.
fn slug(text: &str) -> String {
    let mut spaced = String::new();
    let mut last = ' ';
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
