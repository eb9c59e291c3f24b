//! Derives advice for a tenant's admins from its recent calls: what to cache, which timeouts to
//! raise, and which tools are unused.

use toolbus_infra::Infra;
use toolbus_infra::postgres::StoreError;
use toolbus_schemas::api::{Advice, AdviceKind};
use toolbus_schemas::limits::MAX_RUN_SECONDS;
use toolbus_schemas::manifest::{Kind, SideEffects};
use toolbus_schemas::{Manifest, TenantId};

use super::sql::advice::{self, UNUSED_DAYS, VersionSample};
use crate::access::sql::tenants;
use crate::registry::Registry;

const MIN_RUNS: i64 = 10;
const MIN_TIMEOUTS: i64 = 3;
/// The first two ratios are fractions of the runs, and the last is a fraction of the timeout.
const HIGH_REPEAT_RATIO: f64 = 0.3;
const HIGH_TIMEOUT_RATIO: f64 = 0.05;
const NEAR_TIMEOUT_RATIO: f64 = 0.8;

pub(super) async fn refresh(infra: &Infra, registry: &Registry) -> Result<(), StoreError> {
    let store = &infra.store;
    let mut after = TenantId::none();
    while let ids @ [_, ..] = &tenants::ids(store, &after).await?[..] {
        for tenant_id in ids {
            advice::put(
                store,
                tenant_id,
                &for_tenant(infra, registry, tenant_id).await?,
            )
            .await?;
            after.clone_from(tenant_id);
        }
    }
    Ok(())
}

async fn for_tenant(
    infra: &Infra,
    registry: &Registry,
    tenant_id: &TenantId,
) -> Result<Vec<Advice>, StoreError> {
    let mut all = Vec::new();
    for sample in advice::samples(&infra.store, tenant_id).await? {
        let Ok(tool) = infra.catalog.get(sample.tool_ref).await? else {
            continue;
        };
        // Only the current version gets advice, since it may already have fixed the problem.
        if registry
            .find(tenant_id, &tool.manifest.tool_id, None)
            .await
            .is_ok_and(|now| now.id == tool.id)
        {
            all.extend(from_runs(&tool.manifest, &sample));
        }
    }
    let message = format!(
        "It has had no call for {UNUSED_DAYS} days. Remove it, or describe it so that it is \
         found."
    );
    let unused = advice::unused_tools(&infra.store, tenant_id)
        .await?
        .into_iter();
    all.extend(unused.map(|tool_id| Advice {
        tool_id,
        kind: AdviceKind::Unused,
        message: message.clone(),
    }));
    Ok(all)
}

fn from_runs(manifest: &Manifest, sample: &VersionSample) -> Vec<Advice> {
    let &VersionSample {
        runs,
        repeats,
        timeouts,
        ..
    } = sample;
    let mut all = Vec::new();
    let mut advise = |kind, message| {
        all.push(Advice {
            tool_id: manifest.tool_id.to_string(),
            kind,
            message,
        })
    };
    let is_many = |count: i64, share: f64| count as f64 >= runs as f64 * share;
    let could_cache = manifest.side_effects == SideEffects::Pure && manifest.cache.is_none();
    let profile = manifest.run.profile();
    let is_worth_it = profile.kind != Kind::Builtin && !profile.is_run_by_coordinator();
    if could_cache && is_worth_it && runs >= MIN_RUNS && is_many(repeats, HIGH_REPEAT_RATIO) {
        advise(
            AdviceKind::Cache,
            format!(
                "It is pure, and {repeats} of its last {runs} runs repeated an earlier call. \
                 Give it a `cache`."
            ),
        );
    }
    let timeout = manifest.timeout_seconds();
    if timeout >= MAX_RUN_SECONDS {
        // There is no longer timeout to advise.
        return all;
    }
    let slow = sample
        .p95_seconds
        .filter(|seconds| runs >= MIN_RUNS && *seconds >= timeout * NEAR_TIMEOUT_RATIO);
    let remedy = format!("Raise `limits.timeout_seconds` from {timeout}.");
    if timeouts >= MIN_TIMEOUTS && is_many(timeouts, HIGH_TIMEOUT_RATIO) {
        advise(
            AdviceKind::Timeout,
            format!("{timeouts} of its last {runs} runs timed out. {remedy}"),
        );
    } else if let Some(seconds) = slow {
        advise(
            AdviceKind::Timeout,
            format!("One run in twenty takes {seconds:.1} s or more. {remedy}"),
        );
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_needs_enough_evidence() {
        let sample = |runs, repeats, timeouts, p95| VersionSample {
            runs,
            repeats,
            timeouts,
            p95_seconds: Some(p95),
            ..VersionSample::default()
        };
        for (more, sample, expected) in [
            (
                "side_effects: pure",
                sample(10, 3, 0, 1.0),
                &[AdviceKind::Cache][..],
            ),
            ("side_effects: pure", sample(9, 8, 0, 29.0), &[]),
            (
                "side_effects: write",
                sample(10, 0, 0, 29.0),
                &[AdviceKind::Timeout],
            ),
            (
                "limits: {timeout_seconds: 86400}",
                sample(10, 0, 5, 86000.0),
                &[],
            ),
            ("side_effects: pure", sample(100, 29, 4, 1.0), &[]),
            (
                "side_effects: pure\ncache: {ttl_seconds: 1}",
                sample(10, 9, 0, 1.0),
                &[],
            ),
            (
                "side_effects: write",
                sample(10, 7, 3, 1.0),
                &[AdviceKind::Timeout],
            ),
            (
                "limits: {timeout_seconds: 2}",
                sample(10, 0, 0, 1.7),
                &[AdviceKind::Timeout],
            ),
        ] {
            let manifest =
                format!("tool_id: t\ndescription: d\nrun: {{kind: process, command: [x]}}\n{more}");
            let advice = from_runs(
                &toolbus_core::manifest::read(manifest.as_bytes()).unwrap(),
                &sample,
            );
            assert_eq!(
                Vec::from_iter(advice.iter().map(|each| each.kind)),
                expected,
                "{more} {sample:?}"
            );
        }
    }
}
