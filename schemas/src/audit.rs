//! The audit trail's entries.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Code;

/// Who did what, when and why. It never holds parameters, results or secrets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AuditEntry {
    /// RFC 3339 in UTC with milliseconds, so that times compare as text.
    pub at: String,
    /// Set by the coordinator that sealed the entry. Someone with access only to the database
    /// cannot forge it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sealed_at: Option<String>,
    /// `call`, or what a route does, such as `key.create`.
    pub action: String,
    /// A call's status, or `done`, `refused` or `unknown`.
    pub outcome: String,
    /// `operator`, `key:ID`, `token:ID`, or `broker` where the broker vouched for the caller.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub actor: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_did: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project_id: Option<String>,
    /// The tool that was called, or the thing that was changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub invocation_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<Code>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The details of a change, as JSON in a string.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<String>,
}

pub fn format_time(at: chrono::DateTime<chrono::Utc>) -> String {
    at.to_rfc3339_opts(chrono::SecondsFormat::Millis, true)
}

/// An entry in its tenant's chain, and one line of an export.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SealedEntry {
    /// The entry's position in the chain, counted from 1 without gaps.
    pub seq: i64,
    pub hash: String,
    /// An [`AuditEntry`] as it is stored.
    #[serde(flatten)]
    pub entry: serde_json::Map<String, Value>,
}

/// The result of verifying a tenant's audit chain.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Verification {
    pub ok: bool,
    /// How many entries were found intact.
    pub entries: i64,
    /// How many earlier entries have been removed by retention.
    pub retired: i64,
    /// `SEQ:HASH` of the last intact entry. Keep it elsewhere, and pass it to a later verification.
    pub head: Option<String>,
    /// The longest that an intact entry waited to be sealed. Entries that were removed and sealed
    /// again show up here.
    pub longest_wait_seconds: i64,
    /// The first entry that is altered or missing.
    pub first_bad_seq: Option<i64>,
    pub problem: Option<String>,
}
