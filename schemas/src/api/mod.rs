//! The HTTP API: its [`endpoints`], and their bodies other than requests, responses and manifests.

mod access;
mod discovery;
pub mod endpoints;
mod explain;
mod hooks;
mod operations;
mod triggers;

pub use access::*;
use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use semver::Version;
use serde::{Deserialize, Serialize};

use crate::Manifest;
use crate::artifact::Progress;
use crate::manifest::Files;
use crate::manifest::SideEffects;
use crate::resources::{Limits, Scope};
use crate::version::ToolStatus;
use crate::{CallError, Code, Name, Response, Status, words};

pub use discovery::*;
pub use explain::{Explanation, explain};
pub use hooks::*;
pub use operations::*;
pub use triggers::*;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ErrorBody {
    pub error: CallError,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "{T}Page")]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Pass it as `cursor` for the next page. Null on the last.
    pub next_cursor: Option<String>,
}

words! {
    Role {
        /// Calls tools and sees its own executions.
        Agent = "agent",
        /// Reads the tenant's tools and executions.
        Viewer = "viewer",
        /// Reads, and decides approvals.
        Approver = "approver",
        /// Does all of that and manages the tenant.
        Admin = "admin",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    /// Required with the operator's key, and optional with an admin's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant_id: Option<Name>,
    pub role: Role,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_did: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_id: Option<String>,
    /// Trusts whatever `user_id` the key's calls name, for credentials and project membership.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub act_for_users: bool,
    /// The tools that it may call, each a name or a pattern such as `github__*`, with an optional
    /// `@RANGE`. All when absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tools: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_in_seconds: Option<u32>,
    /// The most that each of its calls may use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
    /// The mounts and hosts that its calls' tools may have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub permissions: Option<Scope>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct KeyInfo {
    pub id: String,
    /// Shown once, when the key is made. Only its hash is kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    pub tenant_id: String,
    pub role: Role,
    pub agent_did: Option<String>,
    pub project_id: Option<String>,
    pub user_id: Option<String>,
    pub act_for_users: bool,
    pub tools: Option<Vec<String>>,
    pub limits: Limits,
    pub permissions: Scope,
    pub created_at: DateTime<Utc>,
    pub expires_at: Option<DateTime<Utc>>,
    pub revoked_at: Option<DateTime<Utc>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Registered {
    pub tool_id: String,
    pub version: Version,
    pub status: ToolStatus,
    /// False where this content was already registered.
    pub created: bool,
    /// What will make the tool's calls fail, unless it is changed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// Sandboxed tools that share their files and their packages, or one tool of any kind. Either all
/// are registered, or none.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Bundle {
    /// Their manifests, without `run.files`.
    pub tools: Vec<Manifest>,
    #[serde(default)]
    pub files: Files,
    /// The new versions last only until their tools are registered again.
    #[serde(default)]
    pub draft: bool,
}

impl Bundle {
    /// Returns each manifest with a copy of the files in it.
    pub fn whole_manifests(&self) -> impl Iterator<Item = Manifest> {
        self.tools.iter().cloned().map(|mut manifest| {
            if let Some(files) = manifest.run.files_mut() {
                files.clone_from(&self.files);
            }
            manifest
        })
    }
}

impl From<Manifest> for Bundle {
    fn from(mut manifest: Manifest) -> Self {
        Self {
            files: manifest
                .run
                .files_mut()
                .map(std::mem::take)
                .unwrap_or_default(),
            tools: vec![manifest],
            draft: false,
        }
    }
}

/// A tool in a list: the version that a call without `tool_version` gets.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ToolSummary {
    pub tool_id: String,
    pub version: Version,
    pub status: ToolStatus,
    /// Registered by the operator for every tenant.
    pub shared: bool,
    pub tool_name: Option<String>,
    pub description: String,
    pub category: Option<String>,
    pub tags: Vec<String>,
    pub kind: String,
    pub side_effects: SideEffects,
    pub parameters_schema: serde_json::Value,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct VersionInfo {
    pub version: Version,
    pub status: ToolStatus,
}

/// A tool's manifest without its files, and the state of its versions.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ToolDetails {
    /// The manifest's fields. Only those who manage the tool get more of `run` than its `kind`, and
    /// `locked`, its pinned packages.
    #[serde(flatten)]
    #[schemars(with = "endpoints::JsonObject")]
    pub manifest: serde_json::Value,
    pub status: ToolStatus,
    /// Registered by the operator for every tenant.
    pub shared: bool,
    /// Newest first.
    pub versions: Vec<VersionInfo>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct StatusChanged {
    pub tool_id: String,
    pub versions: Vec<VersionInfo>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ExecutionSummary {
    pub invocation_id: String,
    pub tool_id: String,
    pub tool_version: Option<String>,
    pub agent_did: Option<String>,
    pub status: Status,
    pub error_code: Option<Code>,
    pub attempts: u32,
    pub created_at: DateTime<Utc>,
    pub finished_at: Option<DateTime<Utc>>,
}

/// What `GET /v1/executions/{id}` adds to the response.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct History {
    pub agent_did: Option<String>,
    pub pool: String,
    /// What a pending call is waiting for, other than a free slot: `retry`, `lock`,
    /// `max_concurrency`, `rate_limit`, `identical_call`, `idempotency_key`, `fallback`, `redis`,
    /// `packages`, `approval`, `agent_limits`, `upstream`, `callback`, `run_at`, `before_hooks`,
    /// `after_hooks`, `child_calls`, `sleep`, or `worker` if its pool has none.
    pub waiting_for: Option<String>,
    /// The id that an approver must decide on: this call's, or that of a call made on its behalf.
    pub approval_id: Option<String>,
    pub timeline: Vec<Moment>,
    /// What a running tool last reported.
    pub progress: Option<Progress>,
    /// The last 8 KiB of the last attempt's stderr. Secrets are masked. Personal data is masked
    /// too, except for the caller that made the call.
    pub log: Option<String>,
    /// The parameters, with sensitive ones masked. Personal data is masked too, except for the
    /// caller that made the call, and while the call waits for approval.
    pub parameters: Option<crate::Json>,
    /// Why it needs or needed approval.
    pub approval_reasons: Vec<String>,
    pub session_id: Option<String>,
    pub project_id: Option<String>,
    /// The id of the parent call, if this is a child call.
    pub parent_id: Option<String>,
    pub trace_id: Option<String>,
    /// The steps of a workflow.
    pub graph: Vec<GraphStep>,
    pub explanation: Explanation,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GraphStep {
    pub name: String,
    pub tool_id: String,
    /// The steps that it waits for.
    pub needs: Vec<String>,
    /// The id of the step's call, which may not have been made. With `for_each`, each item's id
    /// begins with this.
    pub invocation_id: String,
}

/// The response so far, with its history. Read it as its two parts: serde cannot read raw JSON
/// through `flatten`.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Execution {
    #[serde(flatten)]
    pub response: Response,
    #[serde(flatten)]
    pub history: History,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Moment {
    pub at: DateTime<Utc>,
    /// `admitted`, `approved`, `started`, `retrying`, `worker_lost`, `handed_back`, `fell_back` or
    /// `finished`.
    pub event: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempt: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_code: Option<Code>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct StatusOnly {
    pub invocation_id: String,
    pub status: Status,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CallbackAccepted {
    pub accepted: bool,
}

/// One tenant's result cache.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CacheStats {
    pub entries: u64,
    pub bytes: u64,
    pub hits: u64,
    pub misses: u64,
    pub evictions: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CacheCleared {
    pub removed: u64,
}

/// What `/readyz` answers: each check, with `ok` or what is wrong.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Readiness {
    /// Whether the process can do its job. A check that is not essential may still be failing.
    pub ready: bool,
    pub checks: std::collections::BTreeMap<String, String>,
}
