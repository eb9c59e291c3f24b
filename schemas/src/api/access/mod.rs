//! The bodies of the routes that say who may call what.

mod changes;

pub use changes::*;
use chrono::{DateTime, NaiveDate, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::capability::ToolRule;
use crate::manifest::RateLimit;
use crate::resources::{Limits, Scope};
use crate::{CallError, Json, words};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct TenantSettings {
    /// Every call must name a project that exists.
    pub require_project: bool,
    /// How long a call waits for an approver's decision.
    pub approval_seconds: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub documents: Option<crate::bridge::DocumentBridge>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<crate::bridge::StateBridge>,
    #[serde(skip_serializing_if = "Features::is_empty")]
    pub features: Features,
    /// The packages of `run_script` and `python_session`, in place of the usual ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code_packages: Option<Vec<String>>,
}

words! {
    /// What a tenant or a project can switch on or off.
    #[derive(PartialOrd, Ord)]
    Feature {
        SemanticSearch = "semantic_search",
        Learning = "learning",
        Recommendations = "recommendations",
        ResultCache = "result_cache",
        /// The tools `run_script` and `python_session`.
        Code = "code",
    }
}

impl Feature {
    const ALL: [Self; 5] = [
        Self::SemanticSearch,
        Self::Learning,
        Self::Recommendations,
        Self::ResultCache,
        Self::Code,
    ];

    pub fn is_on_by_default(self) -> bool {
        self != Self::Code
    }
}

/// Feature switches. A feature that is not listed follows the tenant's setting, and otherwise its
/// default.
pub type Features = std::collections::BTreeMap<Feature, bool>;

impl Default for TenantSettings {
    fn default() -> Self {
        Self {
            require_project: false,
            approval_seconds: 86_400,
            documents: None,
            state: None,
            features: Features::new(),
            code_packages: None,
        }
    }
}

/// An issuer whose tokens a tenant accepts. It has either a `public_key` or a `jwks_url`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewIssuer {
    /// The tokens' `iss`.
    pub issuer: String,
    /// The tokens' `aud`. `toolbus:TENANT` when absent.
    pub audience: Option<String>,
    /// The public key, in PEM.
    pub public_key: Option<String>,
    pub jwks_url: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct IssuerInfo {
    pub name: String,
    pub issuer: String,
    pub audience: String,
    pub public_key: Option<String>,
    pub jwks_url: Option<String>,
}

/// A token to mint. An absent field takes its value from the key.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct NewToken {
    pub agent_did: Option<String>,
    pub user_id: Option<String>,
    pub project_id: Option<String>,
    pub tools: Option<Vec<ToolRule>>,
    /// 900 when absent, and at most a day.
    pub expires_in_seconds: Option<u32>,
    pub limits: Limits,
    pub permissions: Scope,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MintedToken {
    pub id: String,
    pub token: String,
    pub agent_did: String,
    pub expires_at: DateTime<Utc>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RevokedToken {
    /// The token's id.
    pub removed: String,
    /// False if the id could not be checked, because only an outside issuer knows it. In that case
    /// a mistyped id has revoked nothing.
    pub checked: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ProjectSettings {
    pub rate_limit: Option<RateLimit>,
    /// The most calls in one UTC day.
    pub daily_quota: Option<u32>,
    /// Works as in a manifest, for each of the project's calls.
    pub mask_results: bool,
    /// Adding a member sets this, and removing the last member does not clear it. Unchanged when
    /// absent.
    pub members_only: Option<bool>,
    #[serde(skip_serializing_if = "Features::is_empty")]
    pub features: Features,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ProjectInfo {
    pub project_id: String,
    pub rate_limit: Option<RateLimit>,
    pub daily_quota: Option<u32>,
    pub mask_results: bool,
    pub members_only: bool,
    #[serde(default, skip_serializing_if = "Features::is_empty")]
    pub features: Features,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProjectTool {
    pub tool_id: ToolRule,
}

/// An agent or a user, and not both.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Member {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_did: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_id: Option<String>,
}

/// A project's finished calls of one tool by one agent on one day of UTC.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    pub day: NaiveDate,
    pub tool_id: String,
    pub agent_did: Option<String>,
    pub calls: i64,
    pub failed: i64,
    pub duration_ms: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewPolicy {
    pub rego: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PolicyInfo {
    pub name: String,
    pub rego: String,
    pub updated_at: DateTime<Utc>,
}

/// A call to check against the access rules without making it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DryRun {
    /// The request, as for `POST /v1/executions`. If it has a `capability_token`, that identifies
    /// the caller instead of the key that asks.
    pub request: Json,
    /// Policies to apply in addition to the stored ones. They replace stored policies with the same
    /// names.
    #[serde(default)]
    pub policies: std::collections::BTreeMap<crate::Name, String>,
}

words! {
    Decision {
        Allow = "allow",
        Deny = "deny",
        RequireApproval = "require_approval",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DryRunResult {
    pub decision: Decision,
    pub reasons: Vec<String>,
    pub tool_version: Option<String>,
    /// What the caller would be told.
    pub error: Option<CallError>,
}

/// A call that is waiting for approval.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Approval {
    pub invocation_id: String,
    pub tool_id: String,
    pub tool_version: Option<String>,
    pub agent_did: Option<String>,
    /// The user, only if the key or the token vouches for them.
    pub user_id: Option<String>,
    /// The user that the request named, whether verified or not.
    pub claimed_user_id: Option<String>,
    pub project_id: Option<String>,
    /// Exactly the parameters that the tool will get, with sensitive ones masked.
    pub parameters: Json,
    pub tool_context: Option<Json>,
    pub intent: Option<String>,
    pub reasons: Vec<String>,
    pub created_at: DateTime<Utc>,
    pub expires_at: Option<DateTime<Utc>>,
}

/// The optional body of an approval or a rejection.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ruling {
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Removed {
    pub removed: String,
}
