//! The endpoints for keys, tokens, issuers, policies and credentials.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Access, PageQuery, PlainText};
use crate::Name;
use crate::api::{
    self, DryRunResult, IssuerInfo, KeyInfo, MintedToken, NewIssuer, NewKey, NewPolicy, NewToken,
    Page, PolicyInfo, Removed, RevokedToken, TenantChange, TenantSettings,
};
use crate::credential::{Consent, CredentialInfo, NewCredential};

endpoints! {
    /// Make a key. It is shown once.
    CreateKey = POST "/v1/keys" {
        access: Access::ADMIN.or_operator(),
        audit_action: "key.create",
        body: NewKey,
        reply: KeyInfo,
    }

    /// List the keys.
    ListKeys = GET "/v1/keys" {
        access: Access::ADMIN.or_operator(),
        query: KeyListQuery,
        reply: Page<KeyInfo>,
    }

    /// End a key, and the tokens minted from it.
    RevokeKey(id) = DELETE "/v1/keys/{id}" {
        access: Access::ADMIN.or_operator(),
        audit_action: "key.revoke",
        reply: KeyInfo,
    }

    /// Mint a narrower, short-lived token from this key.
    MintToken = POST "/v1/tokens" {
        access: Access::CALLER,
        audit_action: "token.mint",
        body: NewToken,
        reply: MintedToken,
    }

    /// End a token, by its id.
    RevokeToken(id) = DELETE "/v1/tokens/{id}" {
        access: Access::ADMIN,
        audit_action: "token.revoke",
        reply: RevokedToken,
    }

    /// List the issuers whose tokens are accepted.
    ListIssuers = GET "/v1/issuers" {
        access: Access::ADMIN,
        reply: Page<IssuerInfo>,
    }

    /// Accept an issuer's tokens.
    PutIssuer(name) = PUT "/v1/issuers/{name}" {
        access: Access::ADMIN,
        audit_action: "issuer.put",
        body: NewIssuer,
        reply: IssuerInfo,
    }

    /// Stop accepting an issuer's tokens.
    RemoveIssuer(name) = DELETE "/v1/issuers/{name}" {
        access: Access::ADMIN,
        audit_action: "issuer.remove",
        reply: Removed,
    }

    /// Read the tenant's settings.
    GetTenant = GET "/v1/tenant" {
        access: Access::READER,
        reply: TenantSettings,
    }

    /// Change the tenant's settings that are given.
    PutTenant = PUT "/v1/tenant" {
        access: Access::ADMIN,
        audit_action: "tenant.put",
        body: TenantChange,
        reply: TenantSettings,
    }

    /// List the policies.
    ListPolicies = GET "/v1/policies" {
        access: Access::READER,
        reply: Page<PolicyInfo>,
    }

    /// Read a policy.
    GetPolicy(name) = GET "/v1/policies/{name}" {
        access: Access::READER,
        reply: PolicyInfo,
    }

    /// Store a Rego policy.
    PutPolicy(name) = PUT "/v1/policies/{name}" {
        access: Access::ADMIN,
        audit_action: "policy.put",
        body: NewPolicy,
        reply: PolicyInfo,
    }

    /// Remove a policy.
    RemovePolicy(name) = DELETE "/v1/policies/{name}" {
        access: Access::ADMIN,
        audit_action: "policy.remove",
        reply: Removed,
    }

    /// Say what would happen to a call, and why.
    DryRun = POST "/v1/dry-run" {
        access: Access::ADMIN,
        body: api::DryRun,
        reply: DryRunResult,
    }

    /// List the credentials, without their values.
    ListCredentials = GET "/v1/credentials" {
        access: Access::ADMIN,
        query: PageQuery,
        reply: Page<CredentialInfo>,
    }

    /// Store a credential.
    PutCredential(name) = PUT "/v1/credentials/{name}" {
        access: Access::ADMIN,
        audit_action: "credential.put",
        body: NewCredential,
        reply: CredentialInfo,
    }

    /// Remove a credential.
    RemoveCredential(name) = DELETE "/v1/credentials/{name}" {
        access: Access::ADMIN,
        audit_action: "credential.remove",
        query: OwnerQuery,
        reply: Removed,
    }

    /// Get a link at which a person connects an OAuth credential.
    AskConsent(name) = POST "/v1/credentials/{name}/consent" {
        access: Access::ADMIN,
        audit_action: "credential.ask_consent",
        query: OwnerQuery,
        reply: Consent,
    }

    /// Forget an OAuth grant.
    Disconnect(name) = DELETE "/v1/credentials/{name}/consent" {
        access: Access::ADMIN,
        audit_action: "credential.disconnect",
        query: OwnerQuery,
        reply: Removed,
    }

    /// Where an OAuth provider sends the browser back.
    FinishConsent = GET "/v1/oauth/callback" {
        access: Access::OPEN,
        query: ConsentQuery,
        reply: PlainText,
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct KeyListQuery {
    pub tenant_id: Option<Name>,
    #[schemars(with = "Option<String>")]
    pub cursor: Option<Uuid>,
    pub limit: Option<u32>,
}

/// Whose credential is meant: a user's, or the tenant's if `user_id` is empty.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OwnerQuery {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub user_id: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ConsentQuery {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub state: String,
    pub code: Option<String>,
    pub error: Option<String>,
}
