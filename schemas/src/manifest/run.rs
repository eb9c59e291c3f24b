//! How a tool runs: the `run` part of a manifest.

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use super::{Api, Encoding, McpTool, Paginate, Remote, Server, ToolSettings, is_default};
use crate::manifest::Styles;
use crate::workflow::Workflow;
use crate::{Name, words};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "RunFields", into = "RunFields")]
pub enum Run {
    Builtin(Builtin),
    Sandboxed(Program),
    Api(Box<Api>),
    Server(Box<Server>),
    Mcp(Box<McpTool>),
    Workflow(Box<Workflow>),
}

impl Run {
    pub fn kind(&self) -> &'static str {
        let kind = match self {
            Self::Builtin(_) => Kind::Builtin,
            Self::Sandboxed(Program {
                entry: EntryPoint::Command { .. },
                ..
            }) => Kind::Process,
            Self::Sandboxed(Program {
                entry: EntryPoint::Handler(_),
                ..
            }) => Kind::Python,
            Self::Api(api) => api.kind,
            Self::Server(_) => Kind::McpServer,
            Self::Mcp(_) => Kind::Mcp,
            Self::Workflow(_) => Kind::Workflow,
        };
        kind.as_str()
    }

    pub fn api(&self) -> Option<&Api> {
        if let Self::Api(api) = self {
            Some(api)
        } else {
            None
        }
    }

    pub fn mcp(&self) -> Option<&McpTool> {
        if let Self::Mcp(tool) = self {
            Some(tool)
        } else {
            None
        }
    }

    pub fn server(&self) -> Option<&Server> {
        if let Self::Server(server) = self {
            Some(server)
        } else {
            None
        }
    }

    /// Whether the tool only makes other calls, so that a coordinator runs it instead of a worker.
    pub fn is_composite(&self) -> bool {
        matches!(
            self,
            Self::Workflow(_) | Self::Builtin(Builtin::Workflow | Builtin::Batch)
        )
    }

    /// Whether a coordinator runs the tool. Such a tool has no code of its own, and needs the
    /// registry.
    pub fn is_run_by_coordinator(&self) -> bool {
        self.is_composite() || matches!(self, Self::Builtin(Builtin::SearchTools))
    }

    /// Whether it is an MCP server, or a tool of one.
    pub fn is_mcp(&self) -> bool {
        matches!(self, Self::Server(_) | Self::Mcp(_))
    }

    /// Returns the URL that the worker itself calls, and the name of its credential.
    pub fn endpoint(&self) -> Option<(&str, Option<&Name>)> {
        let remote = match self {
            Self::Builtin(_) | Self::Sandboxed(_) | Self::Workflow(_) => return None,
            Self::Api(api) => return Some((&api.url, api.credential.as_ref())),
            Self::Server(server) => &server.remote,
            Self::Mcp(tool) => &tool.remote,
        };
        remote
            .as_ref()
            .map(|remote| (remote.url.as_str(), remote.credential.as_ref()))
    }

    pub fn is_sandboxed(&self) -> bool {
        !matches!(self, Self::Builtin(_) | Self::Workflow(_)) && self.endpoint().is_none()
    }

    /// Returns the program to run in a sandbox. An MCP tool has none, since the program belongs to
    /// its server.
    pub fn program(&self) -> Option<&Program> {
        match self {
            Self::Builtin(_) | Self::Api(_) | Self::Mcp(_) | Self::Workflow(_) => None,
            Self::Sandboxed(program) => Some(program),
            Self::Server(server) => server.program.as_ref(),
        }
    }

    pub fn files_mut(&mut self) -> Option<&mut Files> {
        match self {
            Self::Builtin(_) | Self::Api(_) | Self::Mcp(_) | Self::Workflow(_) => None,
            Self::Sandboxed(program) => Some(&mut program.files),
            Self::Server(server) => server.program.as_mut().map(|program| &mut program.files),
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
    /// A tool that is part of toolbus.
    Builtin {
        Echo = "echo",
        Workflow = "workflow",
        Batch = "batch",
        SearchTools = "search_tools",
    }
}

/// What runs in a sandbox.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    pub entry: EntryPoint,
    pub files: Files,
    pub env: BTreeMap<String, String>,
    pub packages: Vec<String>,
    pub image: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum EntryPoint {
    /// Parameters on stdin, the result on stdout.
    Command {
        command: Vec<String>,
        output: Output,
    },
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
    #[derive(Default)]
    Kind {
        #[default]
        Builtin = "builtin",
        Process = "process",
        Python = "python",
        Http = "http",
        Graphql = "graphql",
        Webhook = "webhook",
        Mcp = "mcp",
        McpServer = "mcp_server",
        Workflow = "workflow",
    }
}

// This is a flat struct because serde buffers a tagged enum, which loses line numbers and turns
// `1.10` into `1.1`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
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

impl Kind {
    fn allowed_fields(self) -> &'static str {
        match self {
            Self::Builtin => "name",
            Self::Workflow => "steps result",
            Self::Process => "command output files env packages image",
            Self::Python => "handler files env packages image",
            Self::Http => {
                "url method query headers body encoding styles credential idempotency_header result error_when \
                error_message credential_refused_when rate_limited_when rate_limited_seconds rate_limit_bucket next paginate"
            }
            Self::Graphql => {
                "url query variables headers credential idempotency_header result credential_refused_when \
                rate_limited_when rate_limited_seconds rate_limit_bucket next"
            }
            Self::Webhook => "url credential headers body await_callback",
            Self::Mcp => {
                "server tool server_ref url credential stateful trust_annotations annotations"
            }
            Self::McpServer => {
                "command files env packages image url credential stateful trust_annotations may_ask only tools"
            }
        }
    }
}

impl TryFrom<RunFields> for Run {
    type Error = String;

    fn try_from(fields: RunFields) -> Result<Self, String> {
        let kind = fields.kind;
        let given = serde_json::json!(fields);
        let is_its_own = |name: &String| {
            name == "kind" || kind.allowed_fields().split(' ').any(|own| own == name)
        };
        if let Some(name) = given
            .as_object()
            .into_iter()
            .flat_map(|given| given.keys())
            .find(|name| !is_its_own(name))
        {
            return Err(format!(
                "the kind `{kind}` takes no `{name}`, but only: {}",
                kind.allowed_fields().replace(' ', ", ")
            ));
        }
        let RunFields {
            name,
            command,
            handler,
            packages,
            image,
            files,
            env,
            output,
            ..
        } = fields;
        let RunFields {
            stateful,
            trust_annotations,
            annotations,
            may_ask,
            only,
            tools,
            ..
        } = fields;
        let remote = || {
            fields.url.clone().map(|url| Remote {
                url,
                credential: fields.credential.clone(),
            })
        };
        let entry = match kind {
            Kind::Mcp => {
                let named = fields.server.zip(fields.tool).zip(fields.server_ref);
                let ((server, tool), server_ref) =
                    named.ok_or("an `mcp` tool is made by `toolbus mcp add`")?;
                let tool = McpTool {
                    server,
                    tool,
                    server_ref,
                    remote: remote(),
                    stateful,
                    trust_annotations,
                    annotations,
                };
                return Ok(Self::Mcp(tool.into()));
            }
            Kind::McpServer => {
                let program = (!command.is_empty()).then_some(Program {
                    entry: EntryPoint::Command { command, output },
                    files,
                    env,
                    packages,
                    image,
                });
                if program.is_some() == fields.url.is_some() {
                    return Err("a server takes either a `command` or a `url`".into());
                }
                return Ok(Self::Server(
                    Server {
                        program,
                        remote: remote(),
                        stateful,
                        trust_annotations,
                        may_ask,
                        only,
                        tools,
                    }
                    .into(),
                ));
            }
            Kind::Workflow => {
                let steps = fields.steps.ok_or("a `workflow` takes `steps`")?;
                return Ok(Self::Workflow(
                    Workflow {
                        steps,
                        result: fields.result,
                    }
                    .into(),
                ));
            }
            Kind::Builtin => return Ok(Self::Builtin(name.ok_or("a `builtin` takes a `name`")?)),
            Kind::Process if command.is_empty() => {
                return Err("a `process` takes a `command`, such as [python3, main.py]".into());
            }
            Kind::Process => EntryPoint::Command { command, output },
            Kind::Python => EntryPoint::Handler(
                handler.ok_or("a `python` tool takes a `handler`, such as main.py:run")?,
            ),
            Kind::Http | Kind::Graphql | Kind::Webhook => {
                return Ok(Self::Api(Box::new(Api {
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
                })));
            }
        };
        Ok(Self::Sandboxed(Program {
            entry,
            files,
            env,
            packages,
            image,
        }))
    }
}

impl From<Run> for RunFields {
    fn from(run: Run) -> Self {
        let Program {
            entry,
            files,
            env,
            packages,
            image,
        } = match run {
            Run::Builtin(name) => {
                return Self {
                    name: Some(name),
                    ..Self::default()
                };
            }
            Run::Workflow(workflow) => {
                let Workflow { steps, result } = *workflow;
                return Self {
                    kind: Kind::Workflow,
                    steps: Some(steps),
                    result,
                    ..Self::default()
                };
            }
            Run::Api(api) => return Self::from_api(*api),
            Run::Server(server) => return Self::from_server(*server),
            Run::Mcp(tool) => return Self::from_mcp_tool(*tool),
            Run::Sandboxed(program) => program,
        };
        let shared = Self {
            packages,
            image,
            files,
            env,
            ..Self::default()
        };
        match entry {
            EntryPoint::Command { command, output } => Self {
                kind: Kind::Process,
                command,
                output,
                ..shared
            },
            EntryPoint::Handler(handler) => Self {
                kind: Kind::Python,
                handler: Some(handler),
                ..shared
            },
        }
    }
}

impl RunFields {
    fn from_remote(remote: Remote) -> Self {
        Self {
            url: Some(remote.url),
            credential: remote.credential,
            ..Self::default()
        }
    }

    fn from_server(
        Server {
            program,
            remote,
            stateful,
            trust_annotations,
            may_ask,
            only,
            tools,
        }: Server,
    ) -> Self {
        let way = program
            .map(|program| Run::Sandboxed(program).into())
            .or(remote.map(Self::from_remote));
        Self {
            kind: Kind::McpServer,
            stateful,
            trust_annotations,
            may_ask,
            only,
            tools,
            ..way.unwrap_or_default()
        }
    }

    fn from_mcp_tool(tool: McpTool) -> Self {
        Self {
            kind: Kind::Mcp,
            server: Some(tool.server),
            tool: Some(tool.tool),
            server_ref: Some(tool.server_ref),
            stateful: tool.stateful,
            trust_annotations: tool.trust_annotations,
            annotations: tool.annotations,
            ..tool.remote.map(Self::from_remote).unwrap_or_default()
        }
    }

    fn from_api(api: Api) -> Self {
        Self {
            kind: api.kind,
            url: Some(api.url),
            method: api.method,
            query: api.query,
            variables: api.variables,
            headers: api.headers,
            body: api.body,
            encoding: api.encoding,
            styles: api.styles,
            credential: api.credential,
            idempotency_header: api.idempotency_header,
            result: api.result,
            error_when: api.error_when,
            error_message: api.error_message,
            credential_refused_when: api.credential_refused_when,
            rate_limited_when: api.rate_limited_when,
            rate_limited_seconds: api.rate_limited_seconds,
            rate_limit_bucket: api.rate_limit_bucket,
            next: api.next,
            paginate: api.paginate,
            await_callback: api.await_callback,
            ..Self::default()
        }
    }
}
