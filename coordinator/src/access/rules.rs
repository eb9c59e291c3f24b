//! Cached reads of what a tenant's admins have configured: settings, policies, hooks, projects
//! and credentials.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use semver::Version;
use toolbus_core::credential;
use toolbus_infra::oauth;
use toolbus_infra::postgres::credentials::{self, CredentialKey, StoredCredential};
use toolbus_infra::postgres::grants::{self, GrantId, OauthGrant};
use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::api::{Feature, HookStage, ProjectSettings, Rollout, TenantSettings};
use toolbus_schemas::capability::ToolRule;
use toolbus_schemas::{CallError, Code, Manifest, TenantId};

use super::caller::tool_not_listed;
use super::policy::{self, Policy};
use super::sql::tenants;
use super::{Caller, unavailable};
use crate::epoch_cache::{Epoch, EpochCache};
use crate::hooks::sql::Hook;
use crate::projects::sql::ProjectId;
use crate::{hooks, projects, registry};

const CACHE_TTL: Duration = Duration::from_secs(2);

pub(crate) struct TenantRules {
    store: Store,
    tenants: EpochCache<TenantId, Arc<Tenant>>,
    projects: EpochCache<ProjectId, Option<Arc<Project>>>,
    credentials: EpochCache<CredentialKey, Option<StoredCredential>>,
    grants: EpochCache<GrantId, OauthGrant>,
}

pub(crate) struct Tenant {
    pub settings: TenantSettings,
    pub policies: Vec<Arc<Policy>>,
    /// In the order of their names, in which they run.
    hooks: Vec<Hook>,
    /// The rollouts in progress, by tool id.
    pub rollouts: HashMap<String, Rollout>,
    has_projects: bool,
}

/// A tool's name, and its version if that is known.
pub(crate) type HookedTool<'a> = (&'a str, Option<&'a Version>);

pub(crate) struct Project {
    pub id: ProjectId,
    pub settings: ProjectSettings,
    pub tools: Vec<ToolRule>,
    agents: HashSet<String>,
    users: HashSet<String>,
}

impl TenantRules {
    pub(crate) fn new(store: Store, epoch: &Epoch) -> Self {
        Self {
            store,
            tenants: EpochCache::new(epoch.clone(), CACHE_TTL),
            projects: EpochCache::new(epoch.clone(), CACHE_TTL),
            credentials: EpochCache::new(epoch.clone(), CACHE_TTL),
            grants: EpochCache::new(epoch.clone(), CACHE_TTL),
        }
    }

    pub(crate) async fn tenant(&self, tenant_id: &TenantId) -> Result<Arc<Tenant>, CallError> {
        self.tenants
            .get_or_load(tenant_id, async {
                Box::pin(self.read_tenant(tenant_id)).await
            })
            .await
            .map_err(unavailable)
    }

    async fn read_tenant(&self, tenant_id: &TenantId) -> Result<Arc<Tenant>, StoreError> {
        let (settings, stored, hooks, rollouts, has_projects) = tokio::try_join!(
            tenants::settings(&self.store, tenant_id),
            tenants::policies(&self.store, tenant_id),
            hooks::sql::list(&self.store, tenant_id),
            registry::sql::list(&self.store, tenant_id),
            projects::sql::tenant_has_any(&self.store, tenant_id)
        )?;
        let rollouts = rollouts
            .into_iter()
            .map(|each| (each.tool_id, each.definition))
            .collect();
        Ok(Tenant {
            settings,
            hooks,
            rollouts,
            has_projects,
            policies: stored
                .into_iter()
                .map(|stored| policy::from_rego(stored.name, stored.rego))
                .collect(),
        }
        .into())
    }

    /// Returns the caller's project, if the caller may act in it. An unknown project id is refused,
    /// because a mistyped one would escape the project's rules. Only in a tenant that does not use
    /// projects is the id a mere label.
    pub(crate) async fn project_of(
        &self,
        caller: &Caller,
        tenant: &Tenant,
    ) -> Result<Option<Arc<Project>>, CallError> {
        let refuse = |problem| {
            Err(CallError::for_field(
                Code::NOT_ALLOWED,
                "agent_context.project_id",
                problem,
            ))
        };
        let Some(id) = caller.project_id.clone() else {
            return if tenant.settings.require_project {
                refuse("is required by this tenant")
            } else {
                Ok(None)
            };
        };
        let id = ProjectId {
            tenant_id: caller.tenant_id.clone(),
            id,
        };
        let found = self
            .projects
            .get_or_load(&id, async { Box::pin(self.read_project(&id)).await })
            .await
            .map_err(unavailable)?;
        let is_bound = caller
            .bearer
            .as_ref()
            .is_some_and(|bearer| bearer.project_id().is_some());
        match found {
            None if is_bound || tenant.has_projects || tenant.settings.require_project => {
                refuse("names no project: check its spelling, or have an admin make it")
            }
            Some(project) if !project.admits(caller) => {
                refuse("names a project that this caller is not a member of")
            }
            found => Ok(found),
        }
    }

    async fn read_project(&self, id: &ProjectId) -> Result<Option<Arc<Project>>, StoreError> {
        Ok(projects::sql::get(&self.store, id).await?.map(|found| {
            let tools = found.tools.iter().flat_map(|rule| rule.parse()).collect();
            let settings = found.settings;
            let agents = found.agents.into_iter().collect();
            let users = found.users.into_iter().collect();
            Project {
                id: id.clone(),
                settings,
                tools,
                agents,
                users,
            }
            .into()
        }))
    }

    /// Finds the verified user's own credential of this name, or else the tenant's.
    pub(crate) async fn credential(
        &self,
        caller: &Caller,
        name: &str,
    ) -> Result<(CredentialKey, StoredCredential), CallError> {
        for user_id in caller.verified_user().into_iter().chain([""]) {
            let credential_id = CredentialKey {
                tenant_id: caller.tenant_id.clone(),
                name: name.to_owned(),
                user_id: user_id.to_owned(),
            };
            let found = self
                .credentials
                .get_or_load(
                    &credential_id,
                    credentials::get(&self.store, &credential_id),
                )
                .await;
            if let Some(stored) = found.map_err(unavailable)? {
                return Ok((credential_id, stored));
            }
        }
        Err(credential::missing_error(name))
    }

    /// Returns the id of the client's OAuth grant, which differs for each consent and so for each
    /// account. Missing consent is always confirmed in PostgreSQL, never from the cache.
    pub(crate) async fn oauth_grant_id(
        &self,
        client: &oauth::GrantClient,
    ) -> Result<uuid::Uuid, CallError> {
        let grant = match self
            .grants
            .get(&client.grant)
            .filter(|grant| !client.lacks_consent(grant))
        {
            Some(copy) => copy,
            None => self
                .grants
                .load(
                    client.grant.clone(),
                    grants::get(&self.store, &client.grant),
                )
                .await
                .map_err(unavailable)?,
        };
        if client.lacks_consent(&grant) {
            Err(client.consent_required_error(&grant))
        } else {
            Ok(grant.id)
        }
    }
}

impl Tenant {
    pub(crate) fn has_feature(&self, project: Option<&Project>, feature: Feature) -> bool {
        let own = project.and_then(|project| project.settings.features.get(&feature));
        *own.or(self.settings.features.get(&feature))
            .unwrap_or(&feature.is_on_by_default())
    }

    /// Whether the tool exists for these callers, which `run_script` and `python_session` do only
    /// where the feature `code` is on.
    pub(crate) fn offers(&self, project: Option<&Project>, tool: &Manifest) -> bool {
        !tool.is_code_tool() || self.has_feature(project, Feature::Code)
    }

    /// Returns the hooks of this stage that judge calls of any of `tools`.
    pub(crate) fn hooks_for<'a>(
        &'a self,
        stage: HookStage,
        tools: &'a [HookedTool<'a>],
    ) -> impl Iterator<Item = &'a Hook> {
        let covers = |rule: &ToolRule| {
            tools.iter().any(|(tool_id, version)| match version {
                // A range of versions leaves out every prerelease, and a draft is one.
                Some(version) if version.pre.is_empty() => rule.allows(tool_id, version),
                _ => rule.matches_name(tool_id),
            })
        };
        self.hooks.iter().filter(move |hook| {
            hook.definition.when == stage && hook.definition.tools.iter().any(covers)
        })
    }
}

impl Project {
    fn admits(&self, caller: &Caller) -> bool {
        self.settings.members_only != Some(true)
            || caller.is_assigned_to_project()
            || caller
                .agent_did
                .as_ref()
                .is_some_and(|agent| self.agents.contains(agent))
            || caller
                .verified_user()
                .is_some_and(|user| self.users.contains(user))
    }

    pub(crate) fn may_call(&self, tool_id: &str) -> Result<(), CallError> {
        if self.tools.iter().any(|rule| rule.matches_name(tool_id)) {
            Ok(())
        } else {
            Err(tool_not_listed("the project's", &self.tools))
        }
    }

    pub(crate) fn may_call_version(&self, tool_id: &str, version: &Version) -> bool {
        self.tools.iter().any(|rule| rule.allows(tool_id, version))
    }

    pub(crate) fn is_metered(&self) -> bool {
        self.settings.rate_limit.is_some() || self.settings.daily_quota.is_some()
    }
}
