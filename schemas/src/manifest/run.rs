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
    Process(Process),
}

impl Run {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Builtin(_) => Kind::Builtin.as_str(),
            Self::Process(_) => Kind::Process.as_str(),
        }
    }

    pub fn is_sandboxed(&self) -> bool {
        matches!(self, Self::Process(_))
    }

    pub fn files_mut(&mut self) -> Option<&mut Files> {
        match self {
            Self::Builtin(_) => None,
            Self::Process(process) => Some(&mut process.files),
        }
    }
}

words! {
    /// A tool that runs inside the worker.
    Builtin {
        Echo = "echo",
    }
}

/// A program in a fresh sandbox: parameters on stdin, the result on stdout.
#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub command: Vec<String>,
    pub files: Files,
    pub env: BTreeMap<String, String>,
    pub output: Output,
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

    fn try_from(RunFields { kind, name, command, files, env, output }: RunFields) -> Result<Self, Self::Error> {
        match (kind, name) {
            (Kind::Builtin, Some(name)) if command.is_empty() && files.is_empty() && env.is_empty() => {
                Ok(Self::Builtin(name))
            }
            (Kind::Builtin, _) => Err("a `builtin` takes a `name` and nothing else"),
            (Kind::Process, None) if !command.is_empty() => Ok(Self::Process(Process { command, files, env, output })),
            (Kind::Process, _) => Err("a `process` takes a `command`, such as [python3, main.py], and no `name`"),
        }
    }
}

impl From<Run> for RunFields {
    fn from(run: Run) -> Self {
        match run {
            Run::Builtin(name) => {
                let (command, files, env, output) = Default::default();
                Self { kind: Kind::Builtin, name: Some(name), command, files, env, output }
            }
            Run::Process(Process { command, files, env, output }) => {
                Self { kind: Kind::Process, name: None, command, files, env, output }
            }
        }
    }
}
