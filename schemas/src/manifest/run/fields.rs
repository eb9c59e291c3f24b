//! The `run` of a manifest as it is written, and its conversion to each kind's settings.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use uuid::Uuid;

use super::api::{Api, Encoding, Paginate};
use super::mcp::{McpTool, Remote, Server, ToolSettings};
use super::preset::Preset;
use super::program::{EntryPoint, Files, Handler, Language, Output, Program};
use super::{Builtin, Kind};
use crate::Name;
use crate::manifest::{Styles, is_default};
use crate::workflow::Workflow;

// This is a flat struct because serde buffers a tagged enum, which loses line numbers and turns
// `1.10` into `1.1`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RunFields {
    pub(super) kind: Kind,
    /// For `builtin`.
    #[serde(default, skip_serializing_if = "is_default")]
    name: Option<Builtin>,
    /// For `process`: the program and its arguments. No shell reads them.
    #[serde(default, skip_serializing_if = "is_default")]
    command: Vec<String>,
    /// For `python` and `node`: the function that is called, such as `main.py:run`.
    #[serde(default, skip_serializing_if = "is_default")]
    handler: Option<String>,
    /// The `handler` of every tool in this tool's project, as `toolbus tool add` lists them.
    #[serde(default, skip_serializing_if = "is_default")]
    project: Vec<String>,
    /// For `python` and `node`: the function's process stays up between calls, and so keeps what is
    /// in its memory.
    #[serde(default, skip_serializing_if = "is_default")]
    resident: bool,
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
    /// For an API. Its scheme, host and port may not contain expressions.
    #[serde(default, skip_serializing_if = "is_default")]
    url: Option<String>,
    /// GET, or POST where there is a `body`.
    #[serde(default, skip_serializing_if = "is_default")]
    method: Option<String>,
    /// For `http`: the fields of the query. For `graphql`: the document.
    #[serde(default, skip_serializing_if = "is_default")]
    query: Option<Value>,
    /// For `graphql`. The parameters when absent.
    #[serde(default, skip_serializing_if = "is_default")]
    variables: Option<Value>,
    #[serde(default, skip_serializing_if = "is_default")]
    headers: Option<Value>,
    #[serde(default, skip_serializing_if = "is_default")]
    body: Option<Value>,
    #[serde(default, skip_serializing_if = "is_default")]
    encoding: Encoding,
    /// How lists and objects are written in the path, the query, the headers and a form.
    #[serde(default, skip_serializing_if = "is_default")]
    styles: Styles,
    #[serde(default, skip_serializing_if = "is_default")]
    credential: Option<Name>,
    /// The header that carries an idempotency key, which is the same in every attempt of one call.
    #[serde(default, skip_serializing_if = "is_default")]
    idempotency_header: Option<Name>,
    /// For `workflow`: maps each step's name to its `tool_id`, `tool_version`, `parameters`,
    /// `depends_on`, `when`, `for_each` and `on_error`.
    #[serde(default, skip_serializing_if = "is_default")]
    steps: Option<Value>,
    /// What the tool returns. When absent, an API returns the reply's body, and a workflow returns
    /// each step's result under its name.
    #[serde(default, skip_serializing_if = "is_default")]
    result: Option<Value>,
    /// An expression that is true when a reply is a failure, whatever its status.
    #[serde(default, skip_serializing_if = "is_default")]
    error_when: Option<String>,
    /// An expression that extracts a failure's message.
    #[serde(default, skip_serializing_if = "is_default")]
    error_message: Option<String>,
    /// An expression that is true when a reply should be treated as a 401.
    #[serde(default, skip_serializing_if = "is_default")]
    credential_refused_when: Option<String>,
    /// An expression that is true when a reply should be treated as a 429.
    #[serde(default, skip_serializing_if = "is_default")]
    rate_limited_when: Option<String>,
    /// How long to pause when a rate-limited reply gives no delay. 1 when absent.
    #[serde(default, skip_serializing_if = "is_default")]
    rate_limited_seconds: Option<u32>,
    /// Names the API's rate limit that this tool counts against. A pause affects only the tools in
    /// the same bucket.
    #[serde(default, skip_serializing_if = "is_default")]
    rate_limit_bucket: Option<Name>,
    /// An expression that gives the link or cursor at which a reply continues, or `true` if there
    /// is more.
    #[serde(default, skip_serializing_if = "is_default")]
    next: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    paginate: Option<Paginate>,
    /// For `webhook`: the call waits for a signed callback, whose body is its result.
    #[serde(default, skip_serializing_if = "is_default")]
    await_callback: bool,
    /// For `preset`: the tool that it calls.
    #[serde(default, skip_serializing_if = "is_default")]
    tool_id: Option<Name>,
    /// For `preset`: an exact version or a range. The newest when absent.
    #[serde(default, skip_serializing_if = "is_default")]
    tool_version: Option<String>,
    /// For `preset`: the parameters that it fixes.
    #[serde(default, skip_serializing_if = "is_default")]
    parameters: Option<Map<String, Value>>,
    /// For `preset`: its sensitive parameters, which registration encrypts.
    #[serde(default, skip_serializing_if = "is_default")]
    sealed: Option<String>,
    /// For `mcp`. The kinds `mcp` and `mcp_server` are created by registering a server, and a
    /// manifest may not use them.
    #[serde(default, skip_serializing_if = "is_default")]
    server: Option<Name>,
    #[serde(default, skip_serializing_if = "is_default")]
    tool: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    server_ref: Option<Uuid>,
    #[serde(default, skip_serializing_if = "is_default")]
    annotations: Option<Value>,
    /// For an MCP server or a `resident` function: each session has a process of its own.
    #[serde(default, skip_serializing_if = "is_default")]
    stateful: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    trust_annotations: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    may_ask: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    only: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    tools: ToolSettings,
}

#[allow(clippy::derivable_impls, reason = "`run_kinds!` marks no variant")]
impl Default for Kind {
    /// This is only a placeholder, so that `RunFields` can be built from a few of its fields.
    fn default() -> Self {
        Self::Builtin
    }
}

impl RunFields {
    pub(super) fn with_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub(super) fn refuse_those_of_other_kinds(&self) -> Result<(), String> {
        let kind = self.kind;
        let allowed = kind.field_names();
        let is_allowed = |name: &str| name == "kind" || allowed.split(' ').any(|own| own == name);
        let given = serde_json::json!(self);
        let mut names = given.as_object().into_iter().flat_map(|given| given.keys());
        match names.find(|name| !is_allowed(name)) {
            Some(name) => Err(format!(
                "the kind `{kind}` takes no `{name}`, but only: {}",
                allowed.replace(' ', ", ")
            )),
            None => Ok(()),
        }
    }

    fn remote(&self) -> Option<Remote> {
        Some(Remote {
            url: self.url.clone()?,
            credential: self.credential.clone(),
        })
    }

    fn from_remote(remote: Option<Remote>) -> Self {
        let Some(Remote { url, credential }) = remote else {
            return Self::default();
        };
        Self {
            url: Some(url),
            credential,
            ..Self::default()
        }
    }
}

/// The settings of one variant of `Run`.
pub(super) trait RunSettings: Sized {
    /// The error says what is missing, in words for the manifest's author.
    fn from_fields(fields: RunFields) -> Result<Self, String>;

    /// The caller fills in `kind`.
    fn into_fields(self) -> RunFields;

    fn files_mut(&mut self) -> Option<&mut Files> {
        None
    }
}

impl<T: RunSettings> RunSettings for Box<T> {
    fn from_fields(fields: RunFields) -> Result<Self, String> {
        T::from_fields(fields).map(Self::new)
    }

    fn into_fields(self) -> RunFields {
        T::into_fields(*self)
    }

    fn files_mut(&mut self) -> Option<&mut Files> {
        T::files_mut(self)
    }
}

impl RunSettings for Builtin {
    fn from_fields(fields: RunFields) -> Result<Self, String> {
        Ok(fields.name.ok_or("a `builtin` takes a `name`")?)
    }

    fn into_fields(self) -> RunFields {
        RunFields {
            name: Some(self),
            ..RunFields::default()
        }
    }
}

impl RunSettings for Program {
    fn from_fields(fields: RunFields) -> Result<Self, String> {
        let is_function = matches!(fields.kind, Kind::Python | Kind::Node);
        let entry = if is_function {
            let (language, example) = match fields.kind {
                Kind::Python => (Language::Python, "main.py:run"),
                _ => (Language::Node, "main.ts:run"),
            };
            let missing = || {
                format!(
                    "a `{}` tool takes a `handler`, such as {example}",
                    fields.kind
                )
            };
            EntryPoint::Handler(Handler {
                language,
                function: fields.handler.ok_or_else(missing)?,
                project: fields.project,
            })
        } else if fields.command.is_empty() {
            return Err("a `process` takes a `command`, such as [python3, main.py]".into());
        } else {
            EntryPoint::Command {
                command: fields.command,
                output: fields.output,
            }
        };
        Ok(Self {
            entry,
            files: fields.files,
            env: fields.env,
            packages: fields.packages,
            image: fields.image,
            is_resident: fields.resident,
            is_stateful: is_function && fields.stateful,
        })
    }

    fn into_fields(self) -> RunFields {
        let shared = RunFields {
            packages: self.packages,
            image: self.image,
            resident: self.is_resident,
            stateful: self.is_stateful,
            files: self.files,
            env: self.env,
            ..RunFields::default()
        };
        match self.entry {
            EntryPoint::Command { command, output } => RunFields {
                command,
                output,
                ..shared
            },
            EntryPoint::Handler(handler) => RunFields {
                handler: Some(handler.function),
                project: handler.project,
                ..shared
            },
        }
    }

    fn files_mut(&mut self) -> Option<&mut Files> {
        Some(&mut self.files)
    }
}

impl RunSettings for Api {
    fn from_fields(fields: RunFields) -> Result<Self, String> {
        let kind = fields.kind;
        Ok(Self {
            kind,
            url: fields
                .url
                .ok_or_else(|| format!("the kind `{kind}` takes a `url`"))?,
            method: fields.method,
            query: fields.query,
            variables: fields.variables,
            headers: fields.headers,
            body: fields.body,
            encoding: fields.encoding,
            styles: fields.styles,
            credential: fields.credential,
            idempotency_header: fields.idempotency_header,
            result: fields.result,
            error_when: fields.error_when,
            error_message: fields.error_message,
            credential_refused_when: fields.credential_refused_when,
            rate_limited_when: fields.rate_limited_when,
            rate_limited_seconds: fields.rate_limited_seconds,
            rate_limit_bucket: fields.rate_limit_bucket,
            next: fields.next,
            paginate: fields.paginate,
            await_callback: fields.await_callback,
        })
    }

    fn into_fields(self) -> RunFields {
        RunFields {
            url: Some(self.url),
            method: self.method,
            query: self.query,
            variables: self.variables,
            headers: self.headers,
            body: self.body,
            encoding: self.encoding,
            styles: self.styles,
            credential: self.credential,
            idempotency_header: self.idempotency_header,
            result: self.result,
            error_when: self.error_when,
            error_message: self.error_message,
            credential_refused_when: self.credential_refused_when,
            rate_limited_when: self.rate_limited_when,
            rate_limited_seconds: self.rate_limited_seconds,
            rate_limit_bucket: self.rate_limit_bucket,
            next: self.next,
            paginate: self.paginate,
            await_callback: self.await_callback,
            ..RunFields::default()
        }
    }
}

impl RunSettings for McpTool {
    fn from_fields(fields: RunFields) -> Result<Self, String> {
        let remote = fields.remote();
        let (Some(server), Some(tool), Some(server_ref)) =
            (fields.server, fields.tool, fields.server_ref)
        else {
            return Err("an `mcp` tool is made by `toolbus mcp add`".into());
        };
        Ok(Self {
            server,
            tool,
            server_ref,
            remote,
            stateful: fields.stateful,
            trust_annotations: fields.trust_annotations,
            annotations: fields.annotations,
        })
    }

    fn into_fields(self) -> RunFields {
        RunFields {
            server: Some(self.server),
            tool: Some(self.tool),
            server_ref: Some(self.server_ref),
            stateful: self.stateful,
            trust_annotations: self.trust_annotations,
            annotations: self.annotations,
            ..RunFields::from_remote(self.remote)
        }
    }
}

impl RunSettings for Server {
    fn from_fields(mut fields: RunFields) -> Result<Self, String> {
        let has_command = !fields.command.is_empty();
        if has_command == fields.url.is_some() {
            return Err("a server takes either a `command` or a `url`".into());
        }
        Ok(Self {
            remote: fields.remote(),
            stateful: fields.stateful,
            trust_annotations: fields.trust_annotations,
            may_ask: fields.may_ask,
            only: std::mem::take(&mut fields.only),
            tools: std::mem::take(&mut fields.tools),
            program: has_command
                .then(|| Program::from_fields(fields))
                .transpose()?,
        })
    }

    fn into_fields(self) -> RunFields {
        let transport = match self.program {
            Some(program) => program.into_fields(),
            None => RunFields::from_remote(self.remote),
        };
        RunFields {
            stateful: self.stateful,
            trust_annotations: self.trust_annotations,
            may_ask: self.may_ask,
            only: self.only,
            tools: self.tools,
            ..transport
        }
    }

    fn files_mut(&mut self) -> Option<&mut Files> {
        self.program.as_mut()?.files_mut()
    }
}

impl RunSettings for Workflow {
    fn from_fields(fields: RunFields) -> Result<Self, String> {
        Ok(Self {
            steps: fields.steps.ok_or("a `workflow` takes `steps`")?,
            result: fields.result,
        })
    }

    fn into_fields(self) -> RunFields {
        RunFields {
            steps: Some(self.steps),
            result: self.result,
            ..RunFields::default()
        }
    }
}

impl RunSettings for Preset {
    fn from_fields(fields: RunFields) -> Result<Self, String> {
        Ok(Self {
            tool_id: fields.tool_id.ok_or("a `preset` takes a `tool_id`")?,
            tool_version: fields.tool_version,
            parameters: fields.parameters.unwrap_or_default(),
            sealed: fields.sealed,
        })
    }

    fn into_fields(self) -> RunFields {
        RunFields {
            tool_id: Some(self.tool_id),
            tool_version: self.tool_version,
            parameters: Some(self.parameters),
            sealed: self.sealed,
            ..RunFields::default()
        }
    }
}
