//! Tools and their immutable versions. A tenant's own tool hides a shared one of the same name.

mod code_tools;
pub(crate) mod mcp_servers;
pub(crate) mod presets;
mod registration;
pub(crate) mod rollouts;
pub(crate) mod routes;
pub(crate) mod sql;

use std::sync::Arc;
use std::time::Duration;

use semver::Version;
use toolbus_budget::Reservation;
use toolbus_infra::Infra;
use toolbus_infra::catalog::Definition;
use toolbus_infra::memory;
use toolbus_infra::postgres::tools::{self, SHARED_OWNER, ToolVersion};
use toolbus_packages::tool_environments::Environments;
use toolbus_schemas::api::VersionInfo;
use toolbus_schemas::version::{self, ToolStatus};
use toolbus_schemas::{CallError, Code, Name, TenantId, closest_match, excerpt};

use crate::access::unavailable;
use crate::epoch_cache::{Epoch, EpochCache};

const ECHO: &str = "
tool_id: echo
version: 1.0.0
description: Returns its parameters unchanged.
side_effects: pure
run: {kind: builtin, name: echo}
";
const BUILTINS: [&str; 5] = [
    ECHO,
    crate::executions::own::GET_RESULT,
    crate::discovery::SEARCH_TOOLS,
    include_str!("../executors/workflow/workflow.yaml"),
    include_str!("../executors/workflow/batch.yaml"),
];
const LISTING_CACHE_TTL: Duration = Duration::from_secs(5);
/// A call that holds a heavier definition counts it against its tenant, since the catalog may have
/// let go of it.
const MAX_UNCHARGED_WEIGHT: usize = 1 << 20;
const MAX_NAMES_COMPARED: u32 = 1000;

pub(crate) struct Registry {
    infra: Arc<Infra>,
    environments: Environments,
    listings: EpochCache<(TenantId, String), Arc<Vec<ToolVersion>>>,
    names: EpochCache<TenantId, Arc<Vec<String>>>,
}

impl Registry {
    pub(crate) fn new(infra: Arc<Infra>, epoch: Epoch, environments: Environments) -> Self {
        Self {
            infra,
            environments,
            listings: EpochCache::new(epoch.clone(), LISTING_CACHE_TTL),
            names: EpochCache::new(epoch, LISTING_CACHE_TTL),
        }
    }

    /// Registers the tools that every tenant has, and warms the caches.
    pub(crate) async fn prepare(&self) -> Result<(), CallError> {
        self.infra.catalog.warm().await.map_err(unavailable)?;
        for builtin in BUILTINS.into_iter().chain(code_tools::MANIFESTS) {
            match self
                .register(
                    SHARED_OWNER,
                    toolbus_core::manifest::read(builtin.as_bytes())?,
                )
                .await
            {
                // Any other refusal means that the operator has removed or replaced it.
                Err(error) if error.code == Code::UNAVAILABLE => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Finds the version that `wanted` means for this tenant, whatever its status. A miss is always
    /// confirmed in PostgreSQL, so a tool can be called as soon as its registration has returned.
    pub(crate) async fn find(
        &self,
        tenant_id: &TenantId,
        tool_id: &str,
        wanted: Option<&str>,
    ) -> Result<ToolVersion, CallError> {
        self.find_with(tenant_id, tool_id, |versions| {
            choose(tool_id, wanted, versions)
        })
        .await
    }

    /// Like [`Self::find`], but fails only in an outage.
    pub(crate) async fn find_if_registered(
        &self,
        tenant_id: &TenantId,
        tool_id: &str,
        wanted: Option<&str>,
    ) -> Result<Option<ToolVersion>, CallError> {
        match self.find(tenant_id, tool_id, wanted).await {
            Err(outage) if outage.code == Code::UNAVAILABLE => Err(outage),
            found => Ok(found.ok()),
        }
    }

    /// Like [`Self::find`], but `pick` chooses among the versions.
    pub(crate) async fn find_with(
        &self,
        tenant_id: &TenantId,
        tool_id: &str,
        pick: impl Fn(&[ToolVersion]) -> Result<ToolVersion, CallError>,
    ) -> Result<ToolVersion, CallError> {
        let key = (tenant_id.clone(), tool_id.to_owned());
        let copy = self
            .listings
            .get(&key)
            .and_then(|versions| pick(&versions).ok());
        let source = if copy.is_some() { "memory" } else { "postgres" };
        metrics::counter!("toolbus_version_lookups_total", "source" => source).increment(1);
        match copy {
            Some(found) => Ok(found),
            None => {
                let read = async { self.versions(tenant_id, tool_id).await.map(Arc::new) };
                pick(&self.listings.load(key, read).await?)
            }
        }
    }

    pub(crate) async fn definition(
        &self,
        version: &ToolVersion,
    ) -> Result<Arc<Definition>, CallError> {
        self.infra
            .catalog
            .get(version.id)
            .await
            .map_err(unavailable)?
    }

    /// Loads a definition for a call that is being admitted. A heavy one comes with a reservation
    /// of the tenant's memory.
    pub(crate) async fn load_definition_reserving_memory(
        &self,
        tenant_id: &TenantId,
        version: &ToolVersion,
    ) -> Result<(Arc<Definition>, Option<Reservation>), CallError> {
        let weight = match self.definition(version).await? {
            tool if tool.memory_bytes <= MAX_UNCHARGED_WEIGHT => return Ok((tool, None)),
            tool => tool.memory_bytes,
        };
        let account = memory::definitions_account(tenant_id);
        let reservation =
            memory::reserve(&self.infra.budget.requests, &account, weight, usize::MAX).await?;
        Ok((self.definition(version).await?, Some(reservation)))
    }

    /// Every version that the tenant sees under this name.
    pub(crate) async fn versions(
        &self,
        tenant_id: &TenantId,
        tool_id: &str,
    ) -> Result<Vec<ToolVersion>, CallError> {
        if !Name::is_valid(tool_id) {
            return Ok(Vec::new());
        }
        Ok(visible(
            tools::versions(&self.infra.store, tenant_id, tool_id)
                .await
                .map_err(unavailable)?,
        ))
    }

    /// For each of the next `limit` tools, the version that a call without `tool_version` gets.
    pub(crate) async fn page(
        &self,
        tenant_id: &TenantId,
        after: &str,
        limit: u32,
    ) -> Result<Vec<ToolVersion>, CallError> {
        let tools = self.page_of_versions(tenant_id, after, limit).await?;
        tools
            .iter()
            .map(|versions| choose(&versions[0].tool_id, None, versions))
            .collect()
    }

    /// Returns the next `limit` tools, each as all the versions that the tenant sees.
    pub(crate) async fn page_of_versions(
        &self,
        tenant_id: &TenantId,
        after: &str,
        limit: u32,
    ) -> Result<Vec<Vec<ToolVersion>>, CallError> {
        Ok(by_tool(
            &tools::page(&self.infra.store, tenant_id, after, limit)
                .await
                .map_err(unavailable)?,
        ))
    }

    /// Returns the versions that the tenant sees of each of `tool_ids` that exists.
    pub(crate) async fn versions_of(
        &self,
        tenant_id: &TenantId,
        tool_ids: &[&str],
    ) -> Result<Vec<Vec<ToolVersion>>, CallError> {
        Ok(by_tool(
            &tools::versions_of_many(&self.infra.store, tenant_id, tool_ids)
                .await
                .map_err(unavailable)?,
        ))
    }

    /// The tool that a mistyped name most likely meant, among those that `is_allowed`.
    pub(crate) async fn suggest(
        &self,
        tenant_id: &TenantId,
        typed: &str,
        is_allowed: impl Fn(&str) -> bool,
    ) -> Option<String> {
        let names = match self.names.get(tenant_id) {
            Some(names) => names,
            None => {
                let page = self.page(tenant_id, "", MAX_NAMES_COMPARED);
                let read = async {
                    page.await
                        .map(|page| Arc::new(page.into_iter().map(|tool| tool.tool_id).collect()))
                };
                self.names.load(tenant_id.clone(), read).await.ok()?
            }
        };
        closest_match(
            typed,
            names
                .iter()
                .map(String::as_str)
                .filter(|name| is_allowed(name)),
        )
        .map(str::to_owned)
    }

    /// Sets the status of the version `only`, or of all versions.
    pub(crate) async fn set_status(
        &self,
        owner: &TenantId,
        tool_id: &str,
        only: Option<&Version>,
        status: ToolStatus,
    ) -> Result<Vec<VersionInfo>, CallError> {
        let mut own = self.own_versions(owner, tool_id).await?;
        if own.is_empty() && !self.versions(owner, tool_id).await?.is_empty() {
            return Err(CallError::new(
                Code::NOT_ALLOWED,
                "this tool is shared, so only the operator's key may change it",
            ));
        }
        let newest = choose(tool_id, only.map(Version::to_string).as_deref(), &own)?;
        if newest.status == ToolStatus::Removed && status != ToolStatus::Removed {
            newest.status.check_callable(tool_id, &newest.version)?;
        }
        own.retain(|each| {
            each.status != ToolStatus::Removed && only.is_none_or(|only| each.version == *only)
        });
        own.sort_by(|a, b| b.version.cmp(&a.version));
        let ids: Vec<_> = own.iter().map(|each| each.id).collect();
        tools::set_status(&self.infra.store, &ids, status)
            .await
            .map_err(unavailable)?;
        self.listings.expire_all();
        for id in ids {
            self.infra.catalog.evict(id).await;
        }
        tracing::info!(
            owner = owner.as_str(),
            tool = tool_id,
            %status,
            versions = own.len(),
            "status changed"
        );
        Ok(own
            .into_iter()
            .map(|each| VersionInfo {
                version: each.version,
                status,
            })
            .collect())
    }

    async fn own_versions(
        &self,
        owner: &TenantId,
        tool_id: &str,
    ) -> Result<Vec<ToolVersion>, CallError> {
        let mut versions = tools::versions(&self.infra.store, owner, tool_id)
            .await
            .map_err(unavailable)?;
        versions.retain(|each| each.is_shared == (owner == SHARED_OWNER));
        Ok(versions)
    }
}

fn by_tool(rows: &[ToolVersion]) -> Vec<Vec<ToolVersion>> {
    rows.chunk_by(|a, b| a.tool_id == b.tool_id)
        .map(|versions| visible(versions.to_vec()))
        .collect()
}

fn visible(versions: Vec<ToolVersion>) -> Vec<ToolVersion> {
    let (shared, own): (Vec<_>, Vec<_>) = versions.into_iter().partition(|each| each.is_shared);
    if shared.is_empty() || own.iter().any(|each| each.status != ToolStatus::Removed) {
        own
    } else {
        shared
    }
}

pub(crate) fn choose(
    tool_id: &str,
    wanted: Option<&str>,
    versions: &[ToolVersion],
) -> Result<ToolVersion, CallError> {
    if versions.is_empty() {
        return Err(CallError::for_field(
            Code::TOOL_NOT_FOUND,
            "tool_id",
            format!("names no tool: {:?}", excerpt(tool_id, 80)),
        ));
    }
    version::select(tool_id, wanted, versions, |each| {
        (&each.version, each.status)
    })
    .cloned()
}
