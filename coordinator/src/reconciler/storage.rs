//! Compacts the counts of what tenants store, and reports them as metrics.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use toolbus_infra::postgres::storage;
use toolbus_schemas::api::{StorageKind, StorageUse};

use crate::Coordinator;

const MEASURE_INTERVAL: Duration = Duration::from_secs(15);
/// How many tenants get metrics of their own in one process. The fullest are chosen first, and keep
/// their place.
const MAX_LABELLED_TENANTS: usize = 100;

pub(crate) async fn run_storage_meter(coordinator: &Coordinator) -> Infallible {
    let backplane = &coordinator.infra;
    let mut named = HashSet::new();
    loop {
        backplane.store.until_up().await;
        // The next pass tries both again.
        let _ = storage::compact(&backplane.store).await;
        if let Ok(uses) = backplane.quotas.all_usage_fullest_first().await {
            report(&uses, &mut named);
        }
        tokio::time::sleep(MEASURE_INTERVAL).await;
    }
}

fn report(uses: &[StorageUse], named: &mut HashSet<String>) {
    for kind in StorageKind::ALL {
        let of_kind = || uses.iter().filter(|each| each.kind == kind);
        let total: u64 = of_kind().map(|each| each.used_bytes).sum();
        metrics::gauge!("toolbus_storage_bytes", "kind" => kind.as_str()).set(total as f64);
        let fullest = of_kind().next().map_or(0.0, StorageUse::fraction);
        metrics::gauge!("toolbus_storage_quota_used_ratio", "kind" => kind.as_str()).set(fullest);
    }
    for each in uses {
        if named.len() < MAX_LABELLED_TENANTS {
            named.insert(each.tenant_id.clone());
        }
        if named.contains(&each.tenant_id) {
            let labels = [
                ("tenant", each.tenant_id.clone()),
                ("kind", each.kind.to_string()),
            ];
            metrics::gauge!("toolbus_tenant_storage_bytes", &labels).set(each.used_bytes as f64);
            metrics::gauge!("toolbus_tenant_storage_quota_bytes", &labels)
                .set(each.quota_bytes as f64);
        }
    }
}
