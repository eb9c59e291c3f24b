//! The bodies of the routes for watching and changing a running system.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use semver::Version;
use serde::{Deserialize, Serialize};

use super::Role;
use crate::{CallError, words};

/// The owner of a key. The operator's key has no tenant and no role.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Identity {
    pub tenant_id: Option<String>,
    pub role: Option<Role>,
}

/// A summary of a tenant's calls, or of all calls for the operator's key, and of the workers that
/// all tenants share.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Overview {
    /// The length of time that each point covers.
    pub step_seconds: u32,
    /// Oldest first. The last is still filling.
    pub points: Vec<Point>,
    /// The totals over the whole span.
    pub total: Point,
    pub pools: Vec<PoolLoad>,
    pub workers: Vec<WorkerLoad>,
    /// The tenant's storage use. The operator gets the tenants that are nearest to their quotas.
    pub storage: Vec<StorageUse>,
}

crate::words! {
    /// What a tenant has a quota of.
    StorageKind {
        Artifacts = "artifacts",
        Checkpoints = "checkpoints",
        ToolFiles = "tool_files",
    }
}

impl StorageKind {
    pub const ALL: [Self; 3] = [Self::Artifacts, Self::Checkpoints, Self::ToolFiles];
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct StorageUse {
    pub tenant_id: String,
    pub kind: StorageKind,
    pub used_bytes: u64,
    pub quota_bytes: u64,
}

impl StorageUse {
    pub fn fraction(&self) -> f64 {
        self.used_bytes as f64 / self.quota_bytes.max(1) as f64
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Point {
    pub at: DateTime<Utc>,
    /// The calls that finished, including refused ones.
    pub calls: i64,
    pub failures: i64,
    pub cached: i64,
    /// From admission to outcome, rounded up by at most 42%.
    pub p50_ms: Option<f64>,
    pub p95_ms: Option<f64>,
    /// The largest number of calls that were waiting.
    pub backlog: i64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct PoolLoad {
    pub pool: String,
    pub workers: i64,
    pub waiting: i64,
    pub running: i64,
    pub awaiting_approval: i64,
    /// The age of the oldest call that is waiting only for a worker.
    pub oldest_seconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct WorkerLoad {
    /// The worker's id, as shown in its log.
    pub id: String,
    pub pool: String,
    pub slots: i32,
    /// How many slots are busy, with any tenant's calls.
    pub busy: i64,
    /// Null if the worker refuses sandboxed tools.
    pub isolation: Option<String>,
    /// Why it leaves sandboxed calls to other workers.
    pub problem: Option<String>,
}

words! {
    BreakerState {
        Open = "open",
        /// The next call is a probe.
        HalfOpen = "half_open",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BreakerInfo {
    /// `TOOL:VERSION`, or `@HOST:PORT` for an API's tools.
    pub name: String,
    pub state: BreakerState,
    pub open_until: DateTime<Utc>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DeadMessage {
    pub id: String,
    pub died_at: DateTime<Utc>,
    pub error: CallError,
    pub routing_key: String,
    pub bytes: usize,
    /// The start of the message, with keys and personal data masked.
    pub preview: String,
}

/// Which callers get a version and any later one. Every other caller gets an earlier version,
/// unless it asks for one of these.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollout {
    /// The version need not be registered yet.
    pub version: Version,
    /// The percentage of callers, from 0 to 100.
    #[serde(default)]
    pub percent: u8,
    #[serde(default)]
    pub projects: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RolloutStatus {
    pub tool_id: String,
    pub rollout: Rollout,
    pub started_at: DateTime<Utc>,
    /// Each version's calls since the start of the day on which the rollout began, newest version
    /// first.
    pub versions: Vec<VersionRecord>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct VersionRecord {
    pub version: Version,
    pub calls: i64,
    pub failures: i64,
    pub error_rate: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RolledBack {
    pub tool_id: String,
    pub deprecated: Vec<Version>,
    /// The version that calls now get.
    pub version: Version,
}

/// The keys that a sign-in link passes to the console.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ConsoleKeys {
    pub key: Option<String>,
    pub operator_key: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct SignInLink {
    /// It works once, within an hour.
    pub url: String,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignIn {
    pub ticket: String,
}
