//! A program that runs in a sandbox: the `run` of the kinds `process`, `python` and `node`.

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::words;

/// What runs in a sandbox.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    pub entry: EntryPoint,
    pub files: Files,
    pub env: BTreeMap<String, String>,
    pub packages: Vec<String>,
    pub image: Option<String>,
    /// Its process serves one call after another. Only a handler's can.
    pub is_resident: bool,
    /// Each owner's session has one resident process, whose loss is reported.
    pub is_stateful: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum EntryPoint {
    /// Parameters on stdin, the result on stdout.
    Command {
        command: Vec<String>,
        output: Output,
    },
    Handler(Handler),
}

/// A function that toolbus imports and calls.
#[derive(Clone, Debug, PartialEq)]
pub struct Handler {
    pub language: Language,
    /// `FILE:NAME`.
    pub function: String,
    /// The `function` of every tool in its project, its own included. Empty if it has no project.
    pub project: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Language {
    Python,
    Node,
}

impl Program {
    pub fn new(entry: EntryPoint) -> Self {
        Self {
            entry,
            files: Files::new(),
            env: BTreeMap::new(),
            packages: Vec::new(),
            image: None,
            is_resident: false,
            is_stateful: false,
        }
    }

    pub fn handler(&self) -> Option<&Handler> {
        let EntryPoint::Handler(handler) = &self.entry else {
            return None;
        };
        Some(handler)
    }

    /// Whether a worker must install anything before it can run the program.
    pub fn has_environment(&self) -> bool {
        let language = self.handler().map(|handler| handler.language);
        self.image.is_some() || !self.packages.is_empty() || language == Some(Language::Node)
    }
}

impl Handler {
    pub fn file(&self) -> &str {
        file_of(&self.function)
    }

    /// Its own file, and those of the other tools in its project.
    pub fn project_files(&self) -> impl Iterator<Item = &str> {
        let functions = std::iter::once(&self.function).chain(&self.project);
        functions.map(|function| file_of(function))
    }
}

fn file_of(function: &str) -> &str {
    let file = function.split_once(':').map_or(function, |(file, _)| file);
    file.trim_start_matches("./")
}

words! {
    /// How stdout becomes the result.
    #[derive(Default)]
    Output {
        #[default]
        Json = "json",
        Text = "text",
    }
}

/// A tool's own files, by relative path.
pub type Files = BTreeMap<String, FileContent>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a file must be its text, or {base64: ...}")]
pub enum FileContent {
    Text(String),
    Binary { base64: String },
}

impl FileContent {
    pub fn bytes(&self) -> Result<Cow<'_, [u8]>, base64::DecodeError> {
        match self {
            Self::Text(text) => Ok(text.as_bytes().into()),
            Self::Binary { base64 } => BASE64_STANDARD.decode(base64).map(Cow::Owned),
        }
    }
}

impl From<Vec<u8>> for FileContent {
    fn from(bytes: Vec<u8>) -> Self {
        match String::from_utf8(bytes) {
            Ok(text) if !text.contains('\0') => Self::Text(text),
            Ok(text) => Self::Binary {
                base64: BASE64_STANDARD.encode(text),
            },
            Err(error) => Self::Binary {
                base64: BASE64_STANDARD.encode(error.as_bytes()),
            },
        }
    }
}

words! {
    /// The tiers of sandbox, weakest first.
    #[derive(PartialOrd, Ord)]
    Isolation {
        None = "none",
        Landlock = "landlock",
        Namespaces = "namespaces",
        Gvisor = "gvisor",
    }
}
