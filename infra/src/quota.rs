//! Storage quotas: how much a tenant may store in artifacts, checkpoints and tools' files.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;

use toolbus_schemas::api::{StorageKind, StorageUse};
use toolbus_schemas::limits::MIB;
use toolbus_schemas::{CallError, Code, TenantId};

use crate::postgres::{Store, StoreError, storage};

/// A default in megabytes, followed by overrides for single tenants: `10240,acme=50000`.
#[derive(Clone, Debug, Default)]
pub struct Quota {
    default_mb: u32,
    by_tenant: HashMap<TenantId, u32>,
}

impl FromStr for Quota {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str =
            "expected megabytes, and then any tenants that differ, like 10240,acme=50000";
        let mut parts = text.split(',').map(str::trim);
        let default_mb = parts
            .next()
            .and_then(|default| default.parse().ok())
            .ok_or(EXPECTED)?;
        let parse_override = |part: &str| {
            let (tenant_id, megabytes) = part.split_once('=')?;
            Some((
                tenant_id.trim().parse().ok()?,
                megabytes.trim().parse().ok()?,
            ))
        };
        let by_tenant = parts
            .filter(|part| !part.is_empty())
            .map(parse_override)
            .collect::<Option<_>>()
            .ok_or(EXPECTED)?;
        Ok(Self {
            default_mb,
            by_tenant,
        })
    }
}

/// The quota for each kind of storage. `Default` allows nothing to be stored.
#[derive(Clone, Debug, Default)]
pub struct QuotaSettings {
    pub artifacts: Quota,
    pub checkpoints: Quota,
    pub tool_files: Quota,
}

#[derive(Clone)]
pub struct Quotas {
    store: Store,
    settings: Arc<QuotaSettings>,
}

impl Quotas {
    pub(crate) fn new(store: Store, settings: QuotaSettings) -> Self {
        Self {
            store,
            settings: settings.into(),
        }
    }

    /// Checks that the tenant has room for `more_bytes`. The inner error means that it would exceed
    /// its quota.
    pub async fn check(
        &self,
        tenant_id: &TenantId,
        kind: StorageKind,
        more_bytes: usize,
    ) -> Result<Result<(), CallError>, StoreError> {
        let StorageUse {
            used_bytes,
            quota_bytes,
            ..
        } = self.usage(tenant_id, kind).await?;
        if used_bytes + more_bytes as u64 <= quota_bytes {
            return Ok(Ok(()));
        }
        let (limit, setting, remedy) = match kind {
            StorageKind::Artifacts => (
                "artifact_quota",
                "TOOLBUS_ARTIFACT_QUOTA_MB",
                "wait until some expire",
            ),
            StorageKind::Checkpoints => (
                "checkpoint_quota",
                "TOOLBUS_CHECKPOINT_QUOTA_MB",
                "expire some",
            ),
            StorageKind::ToolFiles => (
                "tool_files_quota",
                "TOOLBUS_TOOL_FILES_QUOTA_MB",
                "remove old versions",
            ),
        };
        metrics::counter!("toolbus_limits_reached_total", "limit" => limit).increment(1);
        let message = format!(
            "this would take the tenant's {} past their quota of {} MB: \
             {remedy}, or ask the operator to raise {setting}",
            kind.as_str().replace('_', " "),
            quota_bytes / MIB as u64,
        );
        Ok(Err(CallError::new(Code::OVER_STORAGE_QUOTA, message)
            .with_detail("limit", limit)
            .with_detail("value", quota_bytes)))
    }

    pub async fn tenant_usage(&self, tenant_id: &TenantId) -> Result<Vec<StorageUse>, StoreError> {
        futures::future::try_join_all(StorageKind::ALL.map(|kind| self.usage(tenant_id, kind)))
            .await
    }

    /// Returns every tenant's storage use, with those nearest to their quotas first.
    pub async fn all_usage_fullest_first(&self) -> Result<Vec<StorageUse>, StoreError> {
        let describe = |(tenant_id, kind, bytes): (TenantId, String, i64)| {
            Some(self.with_quota(&tenant_id, kind.parse().ok()?, bytes.max(0).unsigned_abs()))
        };
        let mut all: Vec<_> = storage::used_by_all_tenants(&self.store)
            .await?
            .into_iter()
            .filter_map(describe)
            .collect();
        all.sort_by(|a, b| b.fraction().total_cmp(&a.fraction()));
        Ok(all)
    }

    async fn usage(
        &self,
        tenant_id: &TenantId,
        kind: StorageKind,
    ) -> Result<StorageUse, StoreError> {
        Ok(self.with_quota(
            tenant_id,
            kind,
            storage::used_bytes(&self.store, tenant_id, kind).await?,
        ))
    }

    fn with_quota(&self, tenant_id: &TenantId, kind: StorageKind, used_bytes: u64) -> StorageUse {
        let quota = match kind {
            StorageKind::Artifacts => &self.settings.artifacts,
            StorageKind::Checkpoints => &self.settings.checkpoints,
            StorageKind::ToolFiles => &self.settings.tool_files,
        };
        let quota_bytes =
            u64::from(*quota.by_tenant.get(tenant_id).unwrap_or(&quota.default_mb)) * MIB as u64;
        StorageUse {
            tenant_id: tenant_id.to_string(),
            kind,
            used_bytes,
            quota_bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quota_is_a_number_and_then_the_tenants_that_differ() {
        let quota: Quota = " 10, acme = 20,".parse().unwrap();
        assert_eq!(
            (quota.default_mb, quota.by_tenant),
            (10, [("acme".parse().unwrap(), 20)].into())
        );
        for wrong in ["", "10GB", "acme=20", "10,acme", "10,a b=1", "-1"] {
            assert!(wrong.parse::<Quota>().is_err(), "{wrong}");
        }
    }
}
