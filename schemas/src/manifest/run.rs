//! How a tool runs: the `run` part of a manifest.

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::is_default;
use crate::words;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "RunFields", into = "RunFields")]
pub enum Run {
    Builtin(Builtin),
    Sandboxed(Program),
}

impl Run {
    pub fn kind(&self) -> &'static str {
        match self.program().map(|program| &program.entry) {
            None => Kind::Builtin.as_str(),
            Some(Entry::Command { .. }) => Kind::Process.as_str(),
            Some(Entry::Handler(_)) => Kind::Python.as_str(),
        }
    }

    pub fn program(&self) -> Option<&Program> {
        match self {
            Self::Builtin(_) => None,
            Self::Sandboxed(program) => Some(program),
        }
    }

    pub fn files_mut(&mut self) -> Option<&mut Files> {
        match self {
            Self::Builtin(_) => None,
            Self::Sandboxed(program) => Some(&mut program.files),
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

words! {
    /// A tool that runs inside the worker.
    Builtin {
        Echo = "echo",
    }
}

/// What runs in a sandbox.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    pub entry: Entry,
    pub files: Files,
    pub env: BTreeMap<String, String>,
    pub packages: Vec<String>,
    pub image: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    /// Parameters on stdin, the result on stdout.
    Command { command: Vec<String>, output: Output },
    /// A Python function, as `FILE:NAME`.
    Handler(String),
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
            Ok(text) => Self::Binary { base64: BASE64_STANDARD.encode(text) },
            Err(error) => Self::Binary { base64: BASE64_STANDARD.encode(error.as_bytes()) },
        }
    }
}

words! {
    Kind {
        Builtin = "builtin",
        Process = "process",
        Python = "python",
    }
}

// One flat struct and not a tagged enum: serde buffers those, which loses line numbers and turns `1.10` into `1.1`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunFields {
    kind: Kind,
    /// For `builtin`.
    #[serde(default, skip_serializing_if = "is_default")]
    name: Option<Builtin>,
    /// For `process`: the program and its arguments. No shell reads them.
    #[serde(default, skip_serializing_if = "is_default")]
    command: Vec<String>,
    /// For `python`: the function that is called, such as `main.py:run`.
    #[serde(default, skip_serializing_if = "is_default")]
    handler: Option<String>,
    /// From conda-forge, such as `python=3.12`, or wheels, such as `pip:six`.
    #[serde(default, skip_serializing_if = "is_default")]
    packages: Vec<String>,
    /// A container image in a registry, or the absolute path of an archive.
    #[serde(default, skip_serializing_if = "is_default")]
    image: Option<String>,
    /// `toolbus tool add` fills this from the tool's folder.
    #[serde(default, skip_serializing_if = "is_default")]
    files: Files,
    #[serde(default, skip_serializing_if = "is_default")]
    env: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    output: Output,
}

impl TryFrom<RunFields> for Run {
    type Error = &'static str;

    fn try_from(fields: RunFields) -> Result<Self, Self::Error> {
        let RunFields { kind, name, command, handler, packages, image, files, env, output } = fields;
        let is_bare = packages.is_empty() && image.is_none() && files.is_empty() && env.is_empty();
        let entry = match (kind, name, handler, command.is_empty()) {
            (Kind::Builtin, Some(name), None, true) if is_bare => return Ok(Self::Builtin(name)),
            (Kind::Builtin, ..) => return Err("a `builtin` takes a `name` and nothing else"),
            (Kind::Process, None, None, false) => Entry::Command { command, output },
            (Kind::Process, ..) => {
                return Err("a `process` takes a `command`, such as [python3, main.py], and no `name` or `handler`");
            }
            (Kind::Python, None, Some(handler), true) if output == Output::Json => Entry::Handler(handler),
            (Kind::Python, ..) => {
                return Err("a `python` tool takes a `handler`, such as main.py:run, and no `command` or `output`");
            }
        };
        Ok(Self::Sandboxed(Program { entry, files, env, packages, image }))
    }
}

impl From<Run> for RunFields {
    fn from(run: Run) -> Self {
        let (name, command, handler, packages, image, files, env, output) = Default::default();
        let bare = Self { kind: Kind::Builtin, name, command, handler, packages, image, files, env, output };
        let Program { entry, files, env, packages, image } = match run {
            Run::Builtin(name) => return Self { name: Some(name), ..bare },
            Run::Sandboxed(program) => program,
        };
        let shared = Self { packages, image, files, env, ..bare };
        match entry {
            Entry::Command { command, output } => Self { kind: Kind::Process, command, output, ..shared },
            Entry::Handler(handler) => Self { kind: Kind::Python, handler: Some(handler), ..shared },
        }
    }
}
