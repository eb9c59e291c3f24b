//! The tools that a caller may call, for showing to a model. Policies judge parameters, so they
//! hide no tool here.

use std::sync::{Arc, OnceLock};

use futures::future::try_join_all;
use toolbus_infra::catalog::Definition;
use toolbus_infra::postgres::tools::ToolVersion;
use toolbus_schemas::api::{Feature, Page};
use toolbus_schemas::capability::ToolNameSet;
use toolbus_schemas::{CallError, Manifest, TenantId};

use super::versions::VersionChooser;
use crate::Coordinator;
use crate::access::Caller;
use crate::access::rules::{Project, Tenant};
use crate::projects::sql::ProjectId;

const MAX_CHECK_BATCH: usize = 256;
/// A page of tools ends once their definitions take more memory than this.
pub(crate) const MAX_PAGE_WEIGHT: usize = 64 << 20;

/// One caller's view of the registry. It ignores the caller's role, so that a viewer can see what
/// its key lists.
pub(crate) struct CallableTools<'a> {
    pub coordinator: &'a Coordinator,
    pub caller: &'a Caller,
    tenant: Arc<Tenant>,
    project: Option<Arc<Project>>,
    has_approval_policy: OnceLock<bool>,
}

impl<'a> CallableTools<'a> {
    pub(crate) async fn for_caller(
        coordinator: &'a Coordinator,
        caller: &'a Caller,
    ) -> Result<Self, CallError> {
        let tenant = coordinator.rules.tenant(&caller.tenant_id).await?;
        // A key that reads the whole tenant may list tools without naming a project.
        let is_outside = caller.project_id.is_none()
            && caller
                .bearer
                .as_ref()
                .is_some_and(|bearer| bearer.can_read_whole_tenant());
        let project = if is_outside {
            None
        } else {
            coordinator.rules.project_of(caller, &tenant).await?
        };
        Ok(Self {
            coordinator,
            caller,
            tenant,
            project,
            has_approval_policy: OnceLock::new(),
        })
    }

    pub(crate) fn tenant_id(&self) -> &TenantId {
        &self.caller.tenant_id
    }

    pub(crate) fn project_id(&self) -> Option<&ProjectId> {
        self.project.as_ref().map(|project| &project.id)
    }

    pub(crate) fn has_feature(&self, feature: Feature) -> bool {
        self.tenant.has_feature(self.project.as_deref(), feature)
    }

    /// Whether the project masks the results of every tool.
    pub(crate) fn masks_results(&self) -> bool {
        (self.project.as_ref()).is_some_and(|project| project.settings.mask_results)
    }

    /// Whether the tool's manifest or a policy can make its calls wait for approval.
    pub(crate) fn may_need_approval(&self, tool: &Definition) -> bool {
        let mut policies = self.tenant.policies.iter();
        let search = || policies.any(|policy| policy.rego.contains("require_approval"));
        tool.manifest.requires_approval || *self.has_approval_policy.get_or_init(search)
    }

    /// Whether the tool makes calls that can wait for approval, though the caller may not see their
    /// tools.
    pub(crate) fn may_wait_for_others(tool: &Definition) -> bool {
        tool.manifest.calls_tools() || tool.manifest.run.preset().is_some()
    }

    pub(crate) fn names(&self) -> ToolNameSet {
        let own = self.caller.tool_lists();
        ToolNameSet::common_to(
            own.chain(self.project.iter().map(|project| &project.tools))
                .map(Vec::as_slice),
        )
    }

    pub(crate) fn is_listed(&self, tool_id: &str) -> bool {
        let mut lists = self.caller.tool_lists();
        lists.all(|rules| rules.iter().any(|rule| rule.matches_name(tool_id)))
            && self
                .project
                .as_ref()
                .is_none_or(|project| project.may_call(tool_id).is_ok())
    }

    /// Whether the caller's lists allow the tool and it is registered, whatever its status.
    pub(crate) async fn is_listed_and_registered(&self, tool_id: &str) -> Result<bool, CallError> {
        Ok(self.is_listed(tool_id)
            && !self
                .coordinator
                .registry
                .versions(self.tenant_id(), tool_id)
                .await?
                .is_empty())
    }

    /// Returns a page of tools, each in the version that a call would get. A page is short only if
    /// it is the last, or its tools are huge.
    pub(crate) async fn page(
        &self,
        after: &str,
        size: u32,
    ) -> Result<Page<Arc<Definition>>, CallError> {
        let mut items = Vec::new();
        let mut after = after.to_owned();
        let mut weight = 0;
        loop {
            let found = self
                .coordinator
                .registry
                .page_of_versions(self.tenant_id(), &after, size + 1)
                .await?;
            let is_last = found.len() <= size as usize;
            for versions in found {
                if items.len() == size as usize || weight > MAX_PAGE_WEIGHT {
                    return Ok(Page {
                        items,
                        next_cursor: Some(after),
                    });
                }
                after = versions[0].tool_id.clone();
                if self.caller.may_call(&after).is_ok() {
                    items.extend(
                        self.callable_version(&versions)
                            .await?
                            .inspect(|tool| weight += tool.memory_bytes),
                    );
                }
            }
            if is_last {
                return Ok(Page {
                    items,
                    next_cursor: None,
                });
            }
        }
    }

    /// Returns the first `limit` of `items` whose tools can be called now and pass `is_wanted`,
    /// each with the version that a call would get.
    pub(crate) async fn first_callable<T>(
        &self,
        items: Vec<T>,
        tool_id: fn(&T) -> &String,
        is_wanted: impl Fn(&Manifest) -> bool,
        limit: u32,
    ) -> Result<Vec<(T, Arc<Definition>)>, CallError> {
        let mut left = items.into_iter();
        let mut found = Vec::new();
        let mut step = limit as usize;
        let limit = limit as usize;
        loop {
            let next: Vec<_> = left
                .by_ref()
                .take(if found.len() < limit { step } else { 0 })
                .collect();
            if next.is_empty() {
                found.truncate(limit);
                return Ok(found);
            }
            let ids: Vec<_> = next.iter().map(|item| tool_id(item).as_str()).collect();
            let known = self
                .coordinator
                .registry
                .versions_of(self.tenant_id(), &ids)
                .await?;
            let versions = |id: &str| {
                known
                    .iter()
                    .find(|each| each[0].tool_id == id)
                    .map_or(&[][..], Vec::as_slice)
            };
            let tools = try_join_all(Vec::from_iter(
                ids.iter().map(|id| self.callable_version(versions(id))),
            ))
            .await?;
            let tools = tools
                .into_iter()
                .map(|tool| tool.filter(|tool| is_wanted(&tool.manifest)));
            found.extend(
                next.into_iter()
                    .zip(tools)
                    .filter_map(|(item, tool)| Some((item, tool?))),
            );
            step = (2 * step).min(MAX_CHECK_BATCH);
        }
    }

    async fn callable_version(
        &self,
        versions: &[ToolVersion],
    ) -> Result<Option<Arc<Definition>>, CallError> {
        let chooser = VersionChooser {
            caller: self.caller,
            tenant: &self.tenant,
            project: self.project.as_deref(),
        };
        let tool_id = versions
            .first()
            .map(|any| &any.tool_id)
            .filter(|tool_id| self.is_listed(tool_id));
        let tool = tool_id.and_then(|tool_id| chooser.pick(tool_id, None, versions).ok());
        let Some(tool) = tool.filter(|tool| {
            tool.status
                .check_callable(&tool.tool_id, &tool.version)
                .is_ok()
        }) else {
            return Ok(None);
        };
        Ok(Some(self.coordinator.registry.definition(&tool).await?)
            .filter(|tool| tool.manifest.run.profile().is_listed)
            .filter(|tool| self.tenant.offers(self.project.as_deref(), &tool.manifest)))
    }
}
