//! A tool's manifest: what it is, what it may do and how it runs.

mod policy;
mod run;
mod styles;

pub use policy::{CachePolicy, CacheScope, CircuitBreaker, RateLimit, Retry};
pub use run::api::{Api, Encoding, Paginate, Paging};
pub use run::mcp::{McpTasks, McpTool, Remote, Server, ToolSettings};
pub use run::preset::Preset;
pub use run::profile::{CoordinatorExecutor, Executor, Profile, WorkerExecutor};
pub use run::program::{
    EntryPoint, FileContent, Files, Handler, Isolation, Language, Output, Program,
};
pub use run::{Builtin, Kind, Run};
use schemars::JsonSchema;
use semver::Version;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::capability::ToolRule;
use crate::credential::CredentialUse;
use crate::limits::MAX_RUN_SECONDS;
use crate::network::HostRule;
use crate::resources::{Limits, Mount};
use crate::{Name, words};
pub use styles::{Style, Styles};

/// The file of `run_script` and `python_session`.
const CODE_TOOLS_FILE: &str = "toolbus_code.py";

/// Describes a tool. Only `tool_id`, `description` and `run` are required, and an unknown field is
/// refused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub tool_id: Name,
    /// A version never changes. Without one, changed content becomes the next patch.
    #[serde(
        default,
        skip_serializing_if = "is_default",
        deserialize_with = "read_version"
    )]
    #[schemars(with = "Option<String>")]
    pub version: Option<Version>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tool_name: Option<String>,
    pub description: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub category: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tags: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub examples: Vec<Example>,
    /// The tools that this one is recommended in place of.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replaces: Vec<Name>,
    /// The tools that are to be called before this one. It guides recommendations, and refuses no
    /// call.
    #[serde(default, skip_serializing_if = "is_default")]
    pub requires: Vec<Name>,
    /// A JSON Schema. `"x-sensitive": true` marks a field whose value nobody but the tool may see.
    #[serde(default = "any_object")]
    pub parameters_schema: Value,
    #[serde(default, skip_serializing_if = "is_default")]
    pub result_schema: Option<Value>,
    #[serde(default)]
    pub validate: Validate,
    /// Whether parameters are repaired where the schema leaves no doubt.
    #[serde(default = "yes")]
    pub coerce: bool,
    #[serde(default)]
    pub side_effects: SideEffects,
    /// Whether running the tool twice has the same effect as running it once.
    #[serde(default)]
    pub idempotent: bool,
    /// For a `python` tool whose only effects are its calls of tools: after a crash or a long wait
    /// it runs again, and gets the results that are on record.
    #[serde(default, skip_serializing_if = "is_default")]
    pub durable: bool,
    #[serde(default = "Name::default_pool")]
    pub pool: Name,
    #[serde(default, skip_serializing_if = "is_default")]
    pub limits: Limits,
    /// The weakest tier of sandbox that may run it. The worker's own minimum holds too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub isolation: Option<Isolation>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub permissions: Permissions,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cache: Option<CachePolicy>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retry: Option<Retry>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub circuit_breaker: Option<CircuitBreaker>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub rate_limit: Option<RateLimit>,
    /// How many of a tenant's calls to this tool run at once, across the fleet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_concurrency: Option<u32>,
    /// Calls of a tenant with the same lock name run one at a time. It may hold
    /// `${parameters.NAME}`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lock: Option<String>,
    /// How long a call waits for its lock before it fails with E3111 (lock not obtained). 300 when
    /// absent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lock_wait_seconds: Option<f64>,
    /// How long a worker that has stopped responding keeps its lease on a call of this tool.
    /// Overrides the worker's own setting.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lease_seconds: Option<f64>,
    /// Each call waits until an approver has decided on it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub requires_approval: bool,
    /// Masks personal data in results and errors, and removes control and invisible characters.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mask_results: bool,
    /// The tool that gets the same parameters when this one fails and cannot have acted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fallback: Option<Name>,
    /// When a client of `/mcp` gets a task in place of the result.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mcp_tasks: McpTasks,
    pub run: Run,
}

impl Manifest {
    /// The longest that one attempt may run. A key, a token or a request can only shorten it.
    pub fn timeout_seconds(&self) -> f64 {
        let default = self.default_timeout_seconds();
        self.limits.timeout_seconds.unwrap_or(default)
    }

    /// A durable tool gets the longest timeout, since that covers its waits.
    pub fn default_timeout_seconds(&self) -> f64 {
        if self.durable {
            MAX_RUN_SECONDS
        } else {
            self.run.profile().default_timeout_seconds
        }
    }

    /// Whether it is safe to start the tool again after it may have acted.
    pub fn is_repeatable(&self) -> bool {
        self.idempotent || self.side_effects.only_reads()
    }

    /// Whether it is safe to make a new call in place of one that may have acted. That takes more
    /// than a repeatable tool: a step, a durable tool's call or a fallback may be of any tool.
    pub fn is_wholly_repeatable(&self) -> bool {
        self.is_repeatable() && !self.is_replayed() && self.fallback.is_none()
    }

    /// Whether a call that was unfinished in a restored backup may run. A replay may not, even of a
    /// repeatable tool: the calls that it made after the backup have no rows.
    pub fn may_run_after_restore(&self) -> bool {
        self.is_repeatable() && !self.is_replayed()
    }

    /// Whether an interrupted call goes on from the record of its child calls.
    fn is_replayed(&self) -> bool {
        self.durable || self.run.profile().is_composite
    }

    /// Whether the tool's own code may call other tools.
    pub fn calls_tools(&self) -> bool {
        !self.permissions.tools.is_empty()
    }

    /// Whether it is `run_script` or `python_session`, which need the feature `code`.
    pub fn is_code_tool(&self) -> bool {
        let handler = self.run.program().and_then(Program::handler);
        handler.is_some_and(|handler| handler.file() == CODE_TOOLS_FILE)
    }

    /// Returns the hosts that the tool may reach: its API's own host first, and then those that it
    /// lists.
    pub fn hosts(&self) -> Vec<HostRule> {
        let own = self
            .run
            .endpoint()
            .and_then(|(url, _)| crate::network::origin(url).ok());
        own.into_iter()
            .chain(self.permissions.network.iter().cloned())
            .collect()
    }

    /// Returns the credentials that the tool uses: its API's, and those in its permissions.
    pub fn credentials(&self) -> Vec<CredentialUse> {
        let own = self
            .run
            .endpoint()
            .and_then(|(_, credential)| credential.cloned());
        own.map(CredentialUse::Named)
            .into_iter()
            .chain(self.permissions.credentials.iter().cloned())
            .collect()
    }

    /// Returns the circuit breaker's settings. API and MCP tools get the default breaker unless the
    /// manifest sets one.
    pub fn breaker(&self) -> Option<CircuitBreaker> {
        self.circuit_breaker.or_else(|| {
            self.run
                .profile()
                .has_default_breaker
                .then(CircuitBreaker::default)
        })
    }

    /// Returns the name of the MCP server that this manifest describes, or that this tool belongs
    /// to.
    pub fn server_name(&self) -> Option<&str> {
        self.run.mcp().map(|tool| tool.server.as_str()).or(self
            .run
            .server()
            .map(|_| self.tool_id.trim_end_matches('_')))
    }

    /// Returns the manifest without its version and with sorted keys, so that equal content
    /// compares equal.
    pub fn canonical_content(&self) -> Value {
        let mut content = serde_json::json!(Self {
            version: None,
            ..self.clone()
        });
        content.sort_all_objects();
        content
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Example {
    #[serde(default, skip_serializing_if = "is_default")]
    pub intent: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parameters: Option<Value>,
    /// What `toolbus tool test` expects. An object may have more fields than are given here.
    #[serde(default, skip_serializing_if = "is_default")]
    pub result: Option<Value>,
    /// The code that `toolbus tool test` expects, where the call should fail.
    #[serde(default, skip_serializing_if = "is_default")]
    pub error: Option<crate::Code>,
}

words! {
    /// Which of the two schemas are enforced.
    #[derive(Default)]
    Validate {
        In = "in",
        Out = "out",
        #[default]
        Both = "both",
        None = "none",
    }
}

words! {
    #[derive(Default)]
    SideEffects {
        Pure = "pure",
        Read = "read",
        #[default]
        Write = "write",
        External = "external",
        Stateful = "stateful",
    }
}

impl SideEffects {
    pub fn only_reads(self) -> bool {
        matches!(self, Self::Pure | Self::Read)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Permissions {
    /// Host folders that the tool sees at their own paths. Each must lie beneath
    /// `TOOLBUS_ALLOW_PATHS`.
    pub filesystem: Vec<Mount>,
    /// The hosts that the tool may reach, through the worker's proxy.
    #[serde(skip_serializing_if = "is_default")]
    pub network: Vec<HostRule>,
    /// The tenant's or the user's credentials that the tool may use.
    #[serde(skip_serializing_if = "is_default")]
    pub credentials: Vec<CredentialUse>,
    /// The tools that this one may call, if its caller may.
    #[serde(skip_serializing_if = "is_default")]
    pub tools: Vec<ToolRule>,
    /// Whether the tool may use the memory of its caller's session.
    #[serde(skip_serializing_if = "is_default")]
    pub memory: bool,
}

/// Unused fields are left out of the stored form, so that a worker older than a field can still
/// read the tool.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn any_object() -> Value {
    serde_json::json!({"type": "object"})
}

fn yes() -> bool {
    true
}

fn read_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Version>, D::Error> {
    let text = Option::<String>::deserialize(deserializer)?;
    text.as_deref()
        .map(crate::version::parse)
        .transpose()
        .map_err(serde::de::Error::custom)
}
