//! Counts calls against their projects' rate limits and quotas. The counts are in PostgreSQL, so
//! they hold across all coordinators and survive the loss of Redis.

use std::collections::HashMap;

use toolbus_infra::postgres::Store;
use toolbus_schemas::{CallError, Code};

use super::decision::{Admitted, Decision};
use crate::projects;
use crate::projects::sql::{ProjectId, QuotaCharge};

/// Counts the batch against its projects. Returns for each call whether it is within its project's
/// rate limit and quota.
pub(super) async fn charge(store: &Store, batch: &mut [Decision]) -> Vec<Result<(), CallError>> {
    let mut verdicts = vec![Ok(()); batch.len()];
    let mut by_project: HashMap<ProjectId, Vec<(usize, &mut Admitted)>> = HashMap::new();
    for (index, decision) in batch.iter_mut().enumerate() {
        if let Ok(admitted) = decision
            && let Some(project) = admitted.project_with_quota.take()
        {
            by_project
                .entry(project)
                .or_default()
                .push((index, admitted));
        }
    }
    for (project, calls) in by_project {
        let wanted = calls.len();
        let charge = || projects::sql::charge_calls(store, &project, wanted);
        let counted = store.retry_until_available(charge).await.ok().flatten();
        let granted = counted
            .as_ref()
            .map_or(0, |counted| counted.granted as usize);
        for (place, (index, admitted)) in calls.into_iter().enumerate() {
            if place < granted {
                admitted.pending.charged_project = Some(project.clone());
            } else {
                verdicts[index] = Err(refusal(counted.as_ref()));
            }
        }
    }
    verdicts
}

/// Takes back the counts of requests that made no new call: duplicates, and those that were
/// refused afterwards.
pub(crate) async fn refund(store: &Store, mut charged: Vec<ProjectId>) {
    charged.sort_by(|a, b| (&a.tenant_id, &a.id).cmp(&(&b.tenant_id, &b.id)));
    for calls in charged.chunk_by(|a, b| a == b) {
        // If this fails, they stay counted until the window or the day ends.
        let _ = projects::sql::refund_calls(store, &calls[0], calls.len()).await;
    }
}

fn refusal(counted: Option<&QuotaCharge>) -> CallError {
    let Some(counted) = counted else {
        return CallError::for_field(
            Code::NOT_ALLOWED,
            "agent_context.project_id",
            "names a project that has just been removed",
        );
    };
    let limit = if counted.is_quota_spent {
        "daily_quota"
    } else {
        "rate_limit"
    };
    let seconds = counted.retry_after_seconds;
    let message = format!(
        "the project has reached its `{limit}`: call again in {} s",
        seconds.ceil()
    );
    CallError::new(Code::RATE_LIMITED, message)
        .with_detail("limit", limit)
        .with_detail("retry_after_ms", (seconds * 1000.0).ceil() as u64)
}
