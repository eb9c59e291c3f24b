//! Gradual rollouts: gives a new version to some callers first, and rolls it back.

use toolbus_infra::crypto::vault::sha256;
use toolbus_infra::postgres::{Store, StoreError, tools};
use toolbus_schemas::api::{RolledBack, Rollout, RolloutStatus, VersionRecord};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{CallError, Code, TenantId};

use super::sql::{self, StoredRollout};
use crate::access::{Caller, unavailable};
use crate::registry;
use crate::registry::Registry;

/// Whether the rollout includes this caller, who is identified by agent, or else user, or else key.
/// An included caller stays included as the percentage rises.
pub(crate) fn includes_caller(rollout: &Rollout, tool_id: &str, caller: &Caller) -> bool {
    let who = caller
        .agent_did
        .clone()
        .or(caller.user_id.clone())
        .or(caller.key().map(|key| key.id.to_string()));
    let hash = sha256(&to_bytes(&(tool_id, &rollout.version, who)));
    u16::from_be_bytes([hash[0], hash[1]]) % 100 < rollout.percent.into()
        || caller
            .project_id
            .as_ref()
            .is_some_and(|project| rollout.projects.contains(project))
}

pub(crate) async fn status(
    store: &Store,
    tenant_id: &TenantId,
    stored: StoredRollout,
) -> Result<RolloutStatus, StoreError> {
    let StoredRollout {
        tool_id,
        definition: rollout,
        started_at,
    } = stored;
    let record = |(version, calls, failures): (String, i64, i64)| {
        Some(VersionRecord {
            version: version.parse().ok()?,
            calls,
            failures,
            error_rate: failures as f64 / calls.max(1) as f64,
        })
    };
    let mut versions: Vec<_> = sql::version_stats(store, tenant_id, &tool_id, started_at)
        .await?
        .into_iter()
        .filter_map(record)
        .collect();
    versions.sort_by(|a, b| b.version.cmp(&a.version));
    Ok(RolloutStatus {
        tool_id,
        rollout,
        started_at,
        versions,
    })
}

/// Deprecates the versions being rolled out, or else the one that calls get, so that an earlier one
/// is chosen. Calls that already wait for them, or that name them, still run.
pub(crate) async fn roll_back(
    store: &Store,
    registry: &Registry,
    tenant_id: &TenantId,
    tool_id: &str,
) -> Result<RolledBack, CallError> {
    let versions = registry.versions(tenant_id, tool_id).await?;
    let current = registry::choose(tool_id, None, &versions)?;
    if current.is_shared {
        return Err(CallError::new(
            Code::NOT_ALLOWED,
            "this tool is shared, so only the operator's key may change it",
        ));
    }
    let rollout = sql::list(store, tenant_id)
        .await
        .map_err(unavailable)?
        .into_iter()
        .find(|each| each.tool_id == tool_id);
    let first_bad = rollout.map_or(current.version, |stored| stored.definition.version);
    let (earlier, bad): (Vec<_>, Vec<_>) = versions
        .into_iter()
        .filter(|each| each.status == ToolStatus::Active)
        .partition(|each| each.version < first_bad);
    let Ok(good) = registry::choose(tool_id, None, &earlier) else {
        let problem = format!("has no active version before {first_bad}: enable one first");
        return Err(CallError::for_field(
            Code::VERSION_NOT_FOUND,
            "tool_id",
            problem,
        ));
    };
    tools::set_status(
        store,
        &Vec::from_iter(bad.iter().map(|each| each.id)),
        ToolStatus::Deprecated,
    )
    .await
    .map_err(unavailable)?;
    sql::remove(store, tenant_id, tool_id)
        .await
        .map_err(unavailable)?;
    Ok(RolledBack {
        tool_id: tool_id.to_owned(),
        deprecated: bad.into_iter().map(|each| each.version).collect(),
        version: good.version,
    })
}
