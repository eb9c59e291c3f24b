//! The second stage of admission, which takes a whole batch so that each check is one round trip.

use toolbus_infra::Infra;
use toolbus_infra::postgres::Execution;
use toolbus_infra::redis::results::{self, ResultCacheKey};
use toolbus_schemas::{CallError, TenantId};

use super::decision::{Admitted, Decision, PendingRow, Refused};
use super::project_quota;
use crate::Coordinator;

/// Returns the rows to record, one for each decision and in the same order.
///
/// A cache hit counts against its project's quota, but is never an unfinished call.
pub(crate) async fn apply_shared_limits(
    coordinator: &Coordinator,
    mut batch: Vec<Decision>,
) -> Vec<PendingRow> {
    let infra = &coordinator.infra;
    let verdicts = project_quota::charge(&infra.store, &mut batch).await;
    let mut batch = refuse_where_failed(batch, verdicts);

    answer_from_cache(infra, &mut batch).await;

    let tenants: Vec<_> = batch.iter().map(tenant_if_unfinished).collect();
    let verdicts = coordinator
        .outstanding
        .reserve(&infra.store, &tenants)
        .await;
    let into_row = |decision| match decision {
        Ok(Admitted { pending, .. }) | Err(Refused(pending)) => pending,
    };
    refuse_where_failed(batch, verdicts)
        .into_iter()
        .map(into_row)
        .collect()
}

fn refuse_where_failed(
    batch: Vec<Decision>,
    verdicts: Vec<Result<(), CallError>>,
) -> Vec<Decision> {
    let judge = |(decision, verdict): (Decision, _)| match (decision, verdict) {
        (Ok(admitted), Err(error)) => Err(Refused::new(admitted.pending, error)),
        (decision, _) => decision,
    };
    batch.into_iter().zip(verdicts).map(judge).collect()
}

fn tenant_if_unfinished(decision: &Decision) -> Option<&TenantId> {
    let row = &decision.as_ref().ok()?.pending.row;
    row.outcome.is_none().then_some(&row.execution.tenant_id)
}

/// Gives an outcome to each call whose result is cached. Without Redis they all run.
async fn answer_from_cache(infra: &Infra, batch: &mut [Decision]) {
    // A call with hooks gets its cached result from a worker, so that they judge it as any other.
    let is_cacheable = |admitted: &&mut Admitted| {
        let execution = &admitted.pending.row.execution;
        execution.cache_key.is_some() && !execution.awaits_hooks
    };
    let cacheable: Vec<_> = batch.iter_mut().flatten().filter(is_cacheable).collect();
    if cacheable.is_empty() {
        return;
    }
    let keys: Vec<_> = cacheable
        .iter()
        .filter_map(|admitted| cache_key(&admitted.pending.row.execution))
        .collect();
    let found = results::get(&infra.redis, &infra.vault, &keys)
        .await
        .unwrap_or_default();
    for (admitted, cached) in cacheable.into_iter().zip(found) {
        let label = if cached.is_some() { "hit" } else { "miss" };
        metrics::counter!("toolbus_result_cache_lookups_total", "result" => label).increment(1);
        if let Some(cached) = cached {
            admitted.answer_from_cache(cached);
        }
    }
}

fn cache_key(execution: &Execution) -> Option<ResultCacheKey<'_>> {
    Some(ResultCacheKey {
        tenant_id: &execution.tenant_id,
        tool_id: &execution.tool_id,
        cache_key: execution.cache_key.as_ref()?,
    })
}
