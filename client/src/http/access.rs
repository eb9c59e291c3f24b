//! The routes that say who may call what.

use std::time::Duration;

use serde::Serialize;
use toolbus_schemas::api::endpoints;
use toolbus_schemas::api::{
    Approval, DryRun, DryRunResult, IssuerInfo, Member, MintedToken, NewIssuer, NewPolicy,
    NewToken, Page, PolicyInfo, ProjectChange, ProjectInfo, ProjectSettings, ProjectTool, Removed,
    RevokedToken, Ruling, TenantChange, TenantSettings, Usage,
};
use toolbus_schemas::audit::{SealedEntry, Verification};
use toolbus_schemas::credential::{Consent, CredentialInfo, NewCredential};

use super::Http;
use super::request::open;
use crate::{Error, Response};

/// Long enough to read a whole audit trail.
const AUDIT_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

impl Http {
    pub async fn mint_token(&self, token: &NewToken) -> Result<MintedToken, Error> {
        self.request(endpoints::MintToken).body(token).send().await
    }

    pub async fn revoke_token(&self, id: &str) -> Result<RevokedToken, Error> {
        self.request(endpoints::RevokeToken { id }).send().await
    }

    pub async fn issuers(&self) -> Result<Vec<IssuerInfo>, Error> {
        self.request(endpoints::ListIssuers).all_pages().await
    }

    pub async fn put_issuer(&self, name: &str, issuer: &NewIssuer) -> Result<IssuerInfo, Error> {
        self.request(endpoints::PutIssuer { name })
            .body(issuer)
            .send()
            .await
    }

    pub async fn remove_issuer(&self, name: &str) -> Result<Removed, Error> {
        self.request(endpoints::RemoveIssuer { name }).send().await
    }

    pub async fn tenant_settings(&self) -> Result<TenantSettings, Error> {
        self.request(endpoints::GetTenant).send().await
    }

    /// Replaces every setting.
    pub async fn put_tenant_settings(
        &self,
        settings: &TenantSettings,
    ) -> Result<TenantSettings, Error> {
        self.change_tenant_settings(&settings.clone().into()).await
    }

    /// Keeps what `change` leaves out.
    pub async fn change_tenant_settings(
        &self,
        change: &TenantChange,
    ) -> Result<TenantSettings, Error> {
        self.request(endpoints::PutTenant).body(change).send().await
    }

    pub async fn projects(&self) -> Result<Vec<ProjectInfo>, Error> {
        self.request(endpoints::ListProjects).all_pages().await
    }

    pub async fn project(&self, id: &str) -> Result<ProjectInfo, Error> {
        self.request(endpoints::GetProject { id }).send().await
    }

    /// Makes the project, or replaces every setting of it.
    pub async fn put_project(
        &self,
        id: &str,
        settings: &ProjectSettings,
    ) -> Result<ProjectInfo, Error> {
        self.change_project(id, &settings.clone().into()).await
    }

    /// Makes the project if it is new, and keeps what `change` leaves out.
    pub async fn change_project(
        &self,
        id: &str,
        change: &ProjectChange,
    ) -> Result<ProjectInfo, Error> {
        self.request(endpoints::PutProject { id })
            .body(change)
            .send()
            .await
    }

    pub async fn remove_project(&self, id: &str) -> Result<Removed, Error> {
        self.request(endpoints::RemoveProject { id }).send().await
    }

    pub async fn project_tools(&self, id: &str) -> Result<Vec<ProjectTool>, Error> {
        self.request(endpoints::ListProjectTools { id })
            .all_pages()
            .await
    }

    pub async fn add_project_tool(
        &self,
        id: &str,
        tool: &ProjectTool,
    ) -> Result<ProjectTool, Error> {
        self.request(endpoints::AddProjectTool { id })
            .body(tool)
            .send()
            .await
    }

    pub async fn remove_project_tool(&self, id: &str, tool: &str) -> Result<Removed, Error> {
        self.request(endpoints::RemoveProjectTool { id, tool_id: tool })
            .send()
            .await
    }

    pub async fn members(&self, project: &str) -> Result<Vec<Member>, Error> {
        self.request(endpoints::ListMembers { id: project })
            .all_pages()
            .await
    }

    pub async fn add_member(&self, project: &str, member: &Member) -> Result<Member, Error> {
        self.request(endpoints::AddMember { id: project })
            .body(member)
            .send()
            .await
    }

    pub async fn remove_member(&self, project: &str, member: &Member) -> Result<Removed, Error> {
        self.request(endpoints::RemoveMember { id: project })
            .query(member)
            .send()
            .await
    }

    /// `since` is a day, as `2030-01-31`.
    pub async fn usage(&self, project: &str, since: Option<&str>) -> Result<Vec<Usage>, Error> {
        self.request(endpoints::GetUsage { id: project })
            .query_pairs(&[("since", since)])
            .all_pages()
            .await
    }

    pub async fn policies(&self) -> Result<Vec<PolicyInfo>, Error> {
        self.request(endpoints::ListPolicies).all_pages().await
    }

    pub async fn policy(&self, name: &str) -> Result<PolicyInfo, Error> {
        self.request(endpoints::GetPolicy { name }).send().await
    }

    pub async fn put_policy(&self, name: &str, rego: String) -> Result<PolicyInfo, Error> {
        self.request(endpoints::PutPolicy { name })
            .body(&NewPolicy { rego })
            .send()
            .await
    }

    pub async fn remove_policy(&self, name: &str) -> Result<Removed, Error> {
        self.request(endpoints::RemovePolicy { name }).send().await
    }

    pub async fn dry_run(&self, call: &DryRun) -> Result<DryRunResult, Error> {
        self.request(endpoints::DryRun).body(call).send().await
    }

    /// Lists the calls that are waiting for approval, oldest first. `query` takes `limit` and
    /// `cursor`.
    pub async fn approvals(&self, query: &impl Serialize) -> Result<Page<Approval>, Error> {
        self.request(endpoints::ListApprovals)
            .query_pairs(query)
            .send()
            .await
    }

    /// Approves a call. If its caller is no longer allowed to make it, the response is final and
    /// has an error.
    pub async fn approve(&self, invocation_id: &str, ruling: &Ruling) -> Result<Response, Error> {
        self.request(endpoints::ApproveExecution { id: invocation_id })
            .body(ruling)
            .send()
            .await
    }

    pub async fn reject(&self, invocation_id: &str, ruling: &Ruling) -> Result<Response, Error> {
        self.request(endpoints::RejectExecution { id: invocation_id })
            .body(ruling)
            .send()
            .await
    }

    pub async fn credentials(&self) -> Result<Vec<CredentialInfo>, Error> {
        self.request(endpoints::ListCredentials).all_pages().await
    }

    pub async fn put_credential(
        &self,
        name: &str,
        credential: &NewCredential,
    ) -> Result<CredentialInfo, Error> {
        self.request(endpoints::PutCredential { name })
            .body(credential)
            .send()
            .await
    }

    pub async fn remove_credential(
        &self,
        name: &str,
        user_id: Option<&str>,
    ) -> Result<Removed, Error> {
        self.request(endpoints::RemoveCredential { name })
            .query_pairs(&[("user_id", user_id)])
            .send()
            .await
    }

    /// Creates a link at which a person authorises an `oauth2` credential.
    pub async fn consent(&self, name: &str, user_id: Option<&str>) -> Result<Consent, Error> {
        self.request(endpoints::AskConsent { name })
            .query_pairs(&[("user_id", user_id)])
            .send()
            .await
    }

    pub async fn disconnect(&self, name: &str, user_id: Option<&str>) -> Result<Removed, Error> {
        self.request(endpoints::Disconnect { name })
            .query_pairs(&[("user_id", user_id)])
            .send()
            .await
    }

    /// Lists audit entries, newest first. `query` takes an entry's fields, and `text`, `since`,
    /// `until`, `limit` and `cursor`.
    pub async fn audit(&self, query: &impl Serialize) -> Result<Page<SealedEntry>, Error> {
        self.request(endpoints::SearchAudit)
            .query_pairs(query)
            .send()
            .await
    }

    /// Verifies the audit trail. `head` comes from an earlier verification.
    pub async fn verify_audit(&self, head: Option<&str>) -> Result<Verification, Error> {
        self.request(endpoints::VerifyAudit)
            .query_pairs(&[("head", head)])
            .timeout(AUDIT_TIMEOUT)
            .send()
            .await
    }

    /// Streams the entries after sequence number `after` to `write`, as chunks of JSON Lines, until
    /// `write` returns false.
    pub async fn export_audit(
        &self,
        after: u64,
        mut write: impl FnMut(&[u8]) -> bool,
    ) -> Result<(), Error> {
        let get = self
            .request(endpoints::ExportAudit)
            .query_pairs(&[("after", after)])
            .timeout(AUDIT_TIMEOUT);
        let mut response = open(get.untyped()).await?;
        while response
            .chunk()
            .await
            .map_err(Error::Http)?
            .is_some_and(|piece| write(&piece))
        {}
        Ok(())
    }
}
