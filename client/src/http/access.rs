//! The routes that say who may call what.

use std::time::Duration;

use reqwest::Method;
use serde::Serialize;
use toolbus_schemas::api::{
    Approval, DryRun, DryRunResult, IssuerInfo, Member, MintedToken, NewIssuer, NewPolicy,
    NewToken, Page, PolicyInfo, ProjectChange, ProjectInfo, ProjectSettings, ProjectTool, Removed,
    RevokedToken, Ruling, TenantChange, TenantSettings, Usage,
};
use toolbus_schemas::audit::{SealedEntry, Verification};
use toolbus_schemas::credential::{Consent, CredentialInfo, NewCredential};

use super::{Http, error_from_response, send};
use crate::{Error, Response};

/// Long enough to read a whole audit trail.
const AUDIT_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

impl Http {
    pub async fn mint_token(&self, token: &NewToken) -> Result<MintedToken, Error> {
        send(self.request(Method::POST, &["v1", "tokens"]).json(token)).await
    }

    pub async fn revoke_token(&self, id: &str) -> Result<RevokedToken, Error> {
        send(self.request(Method::DELETE, &["v1", "tokens", id])).await
    }

    pub async fn issuers(&self) -> Result<Vec<IssuerInfo>, Error> {
        self.fetch_all_pages(&["issuers"], &()).await
    }

    pub async fn put_issuer(&self, name: &str, issuer: &NewIssuer) -> Result<IssuerInfo, Error> {
        send(
            self.request(Method::PUT, &["v1", "issuers", name])
                .json(issuer),
        )
        .await
    }

    pub async fn remove_issuer(&self, name: &str) -> Result<Removed, Error> {
        send(self.request(Method::DELETE, &["v1", "issuers", name])).await
    }

    pub async fn tenant_settings(&self) -> Result<TenantSettings, Error> {
        send(self.request(Method::GET, &["v1", "tenant"])).await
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
        send(self.request(Method::PUT, &["v1", "tenant"]).json(change)).await
    }

    pub async fn projects(&self) -> Result<Vec<ProjectInfo>, Error> {
        self.fetch_all_pages(&["projects"], &()).await
    }

    pub async fn project(&self, id: &str) -> Result<ProjectInfo, Error> {
        send(self.request(Method::GET, &["v1", "projects", id])).await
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
        send(
            self.request(Method::PUT, &["v1", "projects", id])
                .json(change),
        )
        .await
    }

    pub async fn remove_project(&self, id: &str) -> Result<Removed, Error> {
        send(self.request(Method::DELETE, &["v1", "projects", id])).await
    }

    pub async fn project_tools(&self, id: &str) -> Result<Vec<ProjectTool>, Error> {
        self.fetch_all_pages(&["projects", id, "tools"], &()).await
    }

    pub async fn add_project_tool(
        &self,
        id: &str,
        tool: &ProjectTool,
    ) -> Result<ProjectTool, Error> {
        send(
            self.request(Method::POST, &["v1", "projects", id, "tools"])
                .json(tool),
        )
        .await
    }

    pub async fn remove_project_tool(&self, id: &str, tool: &str) -> Result<Removed, Error> {
        send(self.request(Method::DELETE, &["v1", "projects", id, "tools", tool])).await
    }

    pub async fn members(&self, project: &str) -> Result<Vec<Member>, Error> {
        self.fetch_all_pages(&["projects", project, "members"], &())
            .await
    }

    pub async fn add_member(&self, project: &str, member: &Member) -> Result<Member, Error> {
        send(
            self.request(Method::POST, &["v1", "projects", project, "members"])
                .json(member),
        )
        .await
    }

    pub async fn remove_member(&self, project: &str, member: &Member) -> Result<Removed, Error> {
        send(
            self.request(Method::DELETE, &["v1", "projects", project, "members"])
                .query(member),
        )
        .await
    }

    /// `since` is a day, as `2030-01-31`.
    pub async fn usage(&self, project: &str, since: Option<&str>) -> Result<Vec<Usage>, Error> {
        self.fetch_all_pages(
            &["projects", project, "tools", "usage"],
            &[("since", since)],
        )
        .await
    }

    pub async fn policies(&self) -> Result<Vec<PolicyInfo>, Error> {
        self.fetch_all_pages(&["policies"], &()).await
    }

    pub async fn policy(&self, name: &str) -> Result<PolicyInfo, Error> {
        send(self.request(Method::GET, &["v1", "policies", name])).await
    }

    pub async fn put_policy(&self, name: &str, rego: String) -> Result<PolicyInfo, Error> {
        send(
            self.request(Method::PUT, &["v1", "policies", name])
                .json(&NewPolicy { rego }),
        )
        .await
    }

    pub async fn remove_policy(&self, name: &str) -> Result<Removed, Error> {
        send(self.request(Method::DELETE, &["v1", "policies", name])).await
    }

    pub async fn dry_run(&self, call: &DryRun) -> Result<DryRunResult, Error> {
        send(self.request(Method::POST, &["v1", "dry-run"]).json(call)).await
    }

    /// Lists the calls that are waiting for approval, oldest first. `query` takes `limit` and
    /// `cursor`.
    pub async fn approvals(&self, query: &impl Serialize) -> Result<Page<Approval>, Error> {
        send(self.request(Method::GET, &["v1", "approvals"]).query(query)).await
    }

    /// Approves a call. If its caller is no longer allowed to make it, the response is final and
    /// has an error.
    pub async fn approve(&self, invocation_id: &str, ruling: &Ruling) -> Result<Response, Error> {
        send(
            self.request(
                Method::POST,
                &["v1", "executions", invocation_id, "approve"],
            )
            .json(ruling),
        )
        .await
    }

    pub async fn reject(&self, invocation_id: &str, ruling: &Ruling) -> Result<Response, Error> {
        send(
            self.request(Method::POST, &["v1", "executions", invocation_id, "reject"])
                .json(ruling),
        )
        .await
    }

    pub async fn credentials(&self) -> Result<Vec<CredentialInfo>, Error> {
        self.fetch_all_pages(&["credentials"], &()).await
    }

    pub async fn put_credential(
        &self,
        name: &str,
        credential: &NewCredential,
    ) -> Result<CredentialInfo, Error> {
        send(
            self.request(Method::PUT, &["v1", "credentials", name])
                .json(credential),
        )
        .await
    }

    pub async fn remove_credential(
        &self,
        name: &str,
        user_id: Option<&str>,
    ) -> Result<Removed, Error> {
        send(
            self.request(Method::DELETE, &["v1", "credentials", name])
                .query(&[("user_id", user_id)]),
        )
        .await
    }

    /// Creates a link at which a person authorises an `oauth2` credential.
    pub async fn consent(&self, name: &str, user_id: Option<&str>) -> Result<Consent, Error> {
        send(
            self.request(Method::POST, &["v1", "credentials", name, "consent"])
                .query(&[("user_id", user_id)]),
        )
        .await
    }

    pub async fn disconnect(&self, name: &str, user_id: Option<&str>) -> Result<Removed, Error> {
        send(
            self.request(Method::DELETE, &["v1", "credentials", name, "consent"])
                .query(&[("user_id", user_id)]),
        )
        .await
    }

    /// Lists audit entries, newest first. `query` takes an entry's fields, and `text`, `since`,
    /// `until`, `limit` and `cursor`.
    pub async fn audit(&self, query: &impl Serialize) -> Result<Page<SealedEntry>, Error> {
        send(self.request(Method::GET, &["v1", "audit"]).query(query)).await
    }

    /// Verifies the audit trail. `head` comes from an earlier verification.
    pub async fn verify_audit(&self, head: Option<&str>) -> Result<Verification, Error> {
        send(
            self.request(Method::GET, &["v1", "audit", "verify"])
                .query(&[("head", head)])
                .timeout(AUDIT_TIMEOUT),
        )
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
            .request(Method::GET, &["v1", "audit", "export"])
            .query(&[("after", after)])
            .timeout(AUDIT_TIMEOUT);
        let mut response = get.send().await.map_err(Error::Http)?;
        if !response.status().is_success() {
            return Err(error_from_response(
                response.status().as_u16(),
                &response.bytes().await.map_err(Error::Http)?,
            ));
        }
        while response
            .chunk()
            .await
            .map_err(Error::Http)?
            .is_some_and(|piece| write(&piece))
        {}
        Ok(())
    }
}
