//! The endpoints for the audit trail.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Access, JsonLines};
use crate::api::Page;
use crate::audit::{SealedEntry, Verification};

endpoints! {
    /// Search the audit trail, newest first.
    SearchAudit = GET "/v1/audit" {
        access: Access::READER.or_operator(),
        query: AuditSearchQuery,
        reply: Page<SealedEntry>,
    }

    /// Read the audit trail as JSON Lines.
    ExportAudit = GET "/v1/audit/export" {
        access: Access::READER.or_operator(),
        query: AuditExportQuery,
        reply: JsonLines<SealedEntry>,
    }

    /// Check that no entry of the audit trail is altered or missing.
    VerifyAudit = GET "/v1/audit/verify" {
        access: Access::READER.or_operator(),
        query: AuditVerifyQuery,
        reply: Verification,
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AuditSearchQuery {
    pub action: Option<String>,
    pub outcome: Option<String>,
    pub code: Option<String>,
    pub actor: Option<String>,
    pub agent_did: Option<String>,
    pub user_id: Option<String>,
    pub project_id: Option<String>,
    #[serde(alias = "tool_id")]
    pub subject: Option<String>,
    pub invocation_id: Option<String>,
    pub text: Option<String>,
    pub since: Option<DateTime<Utc>>,
    pub until: Option<DateTime<Utc>>,
    #[schemars(with = "Option<String>")]
    pub cursor: Option<i64>,
    pub limit: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AuditExportQuery {
    #[serde(default)]
    pub after: i64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AuditVerifyQuery {
    pub head: Option<String>,
}
