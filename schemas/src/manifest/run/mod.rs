//! How a tool runs: the `run` part of a manifest, and the list of its kinds.
//!
//! Code that treats kinds differently asks [`Run::profile`], and does not match on [`Run`].

pub(super) mod api;
mod fields;
pub(super) mod mcp;
pub(super) mod preset;
pub(super) mod profile;
pub(super) mod program;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::api::Api;
use self::fields::{RunFields, RunSettings};
use self::mcp::{McpTool, Server};
use self::preset::Preset;
use self::program::{Files, Program};
use crate::workflow::Workflow;
use crate::{Name, words};

/// Declares [`Run`] and [`Kind`] from one list. Each variant of `Run` has the type of its
/// settings, and one or more kinds, each with its word and the fields that it takes.
macro_rules! run_kinds {
    ($($variant:ident($settings:ty) { $($kind:ident = $word:literal takes $fields:literal,)+ })+) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(try_from = "RunFields", into = "RunFields")]
        pub enum Run {
            $($variant($settings),)+
        }

        words! {
            Kind { $($($kind = $word,)+)+ }
        }

        impl Kind {
            /// The names of the fields that this kind takes, with a space between each two.
            fn field_names(self) -> &'static str {
                match self {
                    $($(Self::$kind => $fields,)+)+
                }
            }
        }

        impl TryFrom<RunFields> for Run {
            type Error = String;

            fn try_from(fields: RunFields) -> Result<Self, String> {
                fields.refuse_those_of_other_kinds()?;
                match fields.kind {
                    $($(Kind::$kind)|+ => RunSettings::from_fields(fields).map(Self::$variant),)+
                }
            }
        }

        impl From<Run> for RunFields {
            fn from(run: Run) -> Self {
                let kind = run.profile().kind;
                let fields = match run {
                    $(Run::$variant(settings) => settings.into_fields(),)+
                };
                fields.with_kind(kind)
            }
        }

        impl Run {
            /// The tool's own files, if it is of a kind that has any.
            pub fn files_mut(&mut self) -> Option<&mut Files> {
                match self {
                    $(Self::$variant(settings) => settings.files_mut(),)+
                }
            }
        }
    };
}

run_kinds! {
    Builtin(Builtin) {
        Builtin = "builtin" takes "name",
    }
    Sandboxed(Program) {
        Process = "process" takes "command output files env packages image",
        Python = "python" takes "handler project resident stateful files env packages image",
        Node = "node" takes "handler project resident stateful files env packages image",
    }
    Api(Box<Api>) {
        Http = "http" takes "url method query headers body encoding styles credential \
            idempotency_header result error_when error_message credential_refused_when \
            rate_limited_when rate_limited_seconds rate_limit_bucket next paginate",
        Graphql = "graphql" takes "url query variables headers credential idempotency_header \
            result credential_refused_when rate_limited_when rate_limited_seconds \
            rate_limit_bucket next",
        Webhook = "webhook" takes "url credential headers body await_callback",
    }
    Mcp(Box<McpTool>) {
        Mcp = "mcp" takes "server tool server_ref url credential stateful trust_annotations \
            annotations",
    }
    Server(Box<Server>) {
        McpServer = "mcp_server" takes "command files env packages image url credential stateful \
            trust_annotations may_ask only tools",
    }
    Workflow(Box<Workflow>) {
        Workflow = "workflow" takes "steps result",
    }
    Preset(Box<Preset>) {
        Preset = "preset" takes "tool_id tool_version parameters sealed",
    }
}

words! {
    /// A tool that is part of toolbus.
    Builtin {
        Echo = "echo",
        Workflow = "workflow",
        Batch = "batch",
        SearchTools = "search_tools",
        GetResult = "get_result",
    }
}

impl Run {
    /// The word for the tool's kind, as a manifest has it.
    pub fn kind(&self) -> &'static str {
        self.profile().kind.as_str()
    }

    /// The URL that the worker itself calls, and the name of its credential.
    pub fn endpoint(&self) -> Option<(&str, Option<&Name>)> {
        self.profile().endpoint
    }

    /// The program to run in a sandbox. An MCP tool has none, since it belongs to its server.
    pub fn program(&self) -> Option<&Program> {
        self.profile().program
    }

    pub fn api(&self) -> Option<&Api> {
        let Self::Api(api) = self else { return None };
        Some(api)
    }

    pub fn awaits_callback(&self) -> bool {
        self.api().is_some_and(|api| api.await_callback)
    }

    pub fn mcp(&self) -> Option<&McpTool> {
        let Self::Mcp(tool) = self else { return None };
        Some(tool)
    }

    pub fn server(&self) -> Option<&Server> {
        let Self::Server(server) = self else {
            return None;
        };
        Some(server)
    }

    pub fn preset(&self) -> Option<&Preset> {
        let Self::Preset(preset) = self else {
            return None;
        };
        Some(preset)
    }

    /// Whether it is a function that has a process for each owner's session.
    pub fn is_stateful_function(&self) -> bool {
        self.program().is_some_and(|program| program.is_stateful)
    }

    /// Whether it is an MCP server, or a tool of one.
    pub fn is_mcp(&self) -> bool {
        self.profile().executor == profile::Executor::Worker(profile::WorkerExecutor::Mcp)
    }
}
