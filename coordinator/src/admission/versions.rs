//! Which version of a tool one caller gets.

use toolbus_infra::postgres::tools::ToolVersion;
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{CallError, Code};

use crate::Coordinator;
use crate::access::Caller;
use crate::access::rules::{Project, Tenant};
use crate::registry::{choose, rollouts};

#[derive(Clone, Copy)]
pub(super) struct VersionChooser<'a> {
    pub caller: &'a Caller,
    pub tenant: &'a Tenant,
    pub project: Option<&'a Project>,
}

impl VersionChooser<'_> {
    pub(super) async fn resolve(
        self,
        coordinator: &Coordinator,
        tool_id: &str,
        wanted: Option<&str>,
    ) -> Result<ToolVersion, CallError> {
        let Self {
            caller, project, ..
        } = self;
        let registry = &coordinator.registry;
        match registry
            .find_with(&caller.tenant_id, tool_id, |versions| {
                self.pick(tool_id, wanted, versions)
            })
            .await
        {
            Err(mut error) if error.code == Code::TOOL_NOT_FOUND => {
                let is_allowed = |name: &str| {
                    caller.may_call(name).is_ok()
                        && project.is_none_or(|project| project.may_call(name).is_ok())
                };
                if let Some(meant) = registry
                    .suggest(&caller.tenant_id, tool_id, is_allowed)
                    .await
                {
                    error
                        .message
                        .push_str(&format!("; did you mean `{meant}`?"));
                }
                Err(error)
            }
            found => found,
        }
    }

    /// Picks the version for this caller, following any rollout. The version's status is not
    /// checked.
    pub(super) fn pick(
        self,
        tool_id: &str,
        wanted: Option<&str>,
        versions: &[ToolVersion],
    ) -> Result<ToolVersion, CallError> {
        if let Some(rollout) = self.tenant.rollouts.get(tool_id) {
            // Callers inside and outside the rollout each choose among their own versions, since a
            // prerelease would otherwise lose to any earlier version.
            let is_reached = rollouts::includes_caller(rollout, tool_id, self.caller);
            let is_its_own = |each: &&ToolVersion| {
                (each.version >= rollout.version) == is_reached && self.allows(each)
            };
            let own: Vec<_> = versions.iter().filter(is_its_own).cloned().collect();
            let serves = |tool: &ToolVersion| match tool.status {
                ToolStatus::Deprecated => !is_reached,
                status => status == ToolStatus::Active,
            };
            if let Some(tool) = choose(tool_id, wanted, &own).ok().filter(serves) {
                return Ok(tool);
            }
        }
        let best = choose(tool_id, wanted, versions)?;
        if self.allows(&best) {
            return Ok(best);
        }
        let allowed: Vec<_> = versions
            .iter()
            .filter(|each| self.allows(each))
            .cloned()
            .collect();
        choose(tool_id, wanted, &allowed).map_err(|_| {
            let problem = format!(
                "means {} of {tool_id}, which is outside the caller's ranges",
                best.version
            );
            CallError::for_field(Code::NOT_ALLOWED, "tool_version", problem)
        })
    }

    fn allows(
        self,
        ToolVersion {
            tool_id, version, ..
        }: &ToolVersion,
    ) -> bool {
        self.caller.may_call_version(tool_id, version)
            && self
                .project
                .is_none_or(|project| project.may_call_version(tool_id, version))
    }
}
