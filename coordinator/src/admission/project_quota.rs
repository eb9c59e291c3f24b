//! Counts calls against their projects' rate limits and quotas. The counts are in PostgreSQL, so
//! they hold across all coordinators and survive the loss of Redis.

use std::collections::HashMap;

use toolbus_infra::postgres::Store;
use toolbus_schemas::{CallError, Code};

use super::Admitted;
use crate::projects;
use crate::projects::sql::{ProjectId, QuotaCharge};

/// Counts the batch, and refuses the calls that exceed their project's rate limit or quota.
pub(crate) async fn enforce(store: &Store, batch: &mut [Admitted]) {
    let mut by_project: HashMap<ProjectId, Vec<&mut Admitted>> = HashMap::new();
    for admitted in batch {
        if let Some(project) = admitted.metered_project.clone() {
            by_project.entry(project).or_default().push(admitted);
        }
    }
    for (project, calls) in by_project {
        let wanted = calls.len();
        let counted = store
            .retry_until_available(|| projects::sql::charge_calls(store, &project, wanted))
            .await
            .ok()
            .flatten();
        let granted = counted
            .as_ref()
            .map_or(0, |counted| counted.granted as usize);
        calls
            .into_iter()
            .skip(granted)
            .for_each(|admitted| admitted.refuse(refusal(counted.as_ref())));
    }
}

/// Takes back the counts of requests that turned out to be duplicates of earlier ones.
pub(crate) async fn refund(store: &Store, mut copies: Vec<ProjectId>) {
    copies.sort_by(|a, b| (&a.tenant_id, &a.id).cmp(&(&b.tenant_id, &b.id)));
    for same in copies.chunk_by(|a, b| a == b) {
        // If this fails, they stay counted until the window or the day ends.
        let _ = projects::sql::refund_calls(store, &same[0], same.len()).await;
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
