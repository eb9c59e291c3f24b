//! A coordinator's claim on a call, and what its executor is given.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;
use toolbus_core::lifecycle::NextStep;
use toolbus_infra::catalog::Definition;
use toolbus_infra::leases::{BootInstant, Lease, LeaseState, Leases};
use toolbus_infra::postgres::internal_calls;
use toolbus_infra::postgres::transitions::claims::{self, Claim};
use toolbus_infra::postgres::transitions::steps::{self, ExecutionChange};
use toolbus_infra::postgres::{Execution, Store, StoredCall};
use toolbus_infra::telemetry::traces::TraceParent;
use toolbus_schemas::state::{Purpose, Wait};
use uuid::Uuid;

use crate::Coordinator;

/// After this long without a renewal, another coordinator resumes the call.
pub(super) const LEASE: Duration = Duration::from_secs(6);
/// A mirror's lease outlasts its timeout. Otherwise a later state could be sent while a slow
/// coordinator's call with an earlier one is still on its way.
const MIRROR_LEASE: Duration = internal_calls::TIMEOUT.saturating_add(Duration::from_secs(5));
const LOCK_RECHECK_DELAY: Duration = Duration::from_millis(250);

pub(super) struct Attempt {
    pub execution: Execution,
    /// An internal call's request. A tool's call has been read before the claim.
    pub sealed_request: Option<Vec<u8>>,
    /// The database has been restored from a backup in which the call was unfinished.
    pub is_restored: bool,
    /// How long the attempt had been open when this claim took it.
    pub age_at_claim: Duration,
    lease_state: watch::Receiver<LeaseState>,
}

impl Attempt {
    /// Whether an earlier claim started this attempt, and so may have made child calls.
    pub(super) fn is_resumed(&self) -> bool {
        !self.age_at_claim.is_zero()
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.execution.cancel_requested || *self.lease_state.borrow() == LeaseState::Cancelled
    }

    pub(super) async fn until_cancelled(&self) {
        let mut lease_state = self.lease_state.clone();
        let is_cancelled = |state: &LeaseState| *state == LeaseState::Cancelled;
        if !self.execution.cancel_requested && lease_state.wait_for(is_cancelled).await.is_err() {
            std::future::pending().await
        }
    }
}

/// Returns `None` if the call has changed since it was read, or another call has its lock.
pub(super) async fn claim<'a>(
    store: &Store,
    leases: &'a Leases,
    coordinator_id: Uuid,
    due: &Execution,
) -> Option<(Attempt, Lease<'a>)> {
    if let Some(lock_key) = &due.lock_key
        && claims::is_locked(store, lock_key).await.ok()?
    {
        let wait = NextStep::wait(Wait::Coordinator, LOCK_RECHECK_DELAY);
        steps::apply(store, &[ExecutionChange::for_execution(due, wait)]).await;
        return None;
    }
    let lease = if due.purpose == Purpose::MirrorCheckpoint {
        MIRROR_LEASE
    } else {
        LEASE
    };
    let claims = [Claim {
        id: due.id,
        revision: due.revision,
        token: Uuid::new_v4(),
        lease,
    }];
    let leased_at = BootInstant::now();
    let claim = || claims::claim(store, coordinator_id, &claims);
    // If another call has just taken the lock, the statement fails and this call stays due.
    let claimed = store.retry_until_available(claim).await.ok()?.pop()?;
    let lease = leases.hold(&claims[0], leased_at, &claimed.execution);
    let attempt = Attempt {
        execution: claimed.execution,
        sealed_request: due.purpose.is_internal().then_some(claimed.call),
        is_restored: claimed.is_restored,
        age_at_claim: Duration::try_from_secs_f64(claimed.seconds_since_start).unwrap_or_default(),
        lease_state: lease.state.clone(),
    };
    Some((attempt, lease))
}

/// What a tool's executor is given.
pub(super) struct ToolCall<'a> {
    pub coordinator: &'a Coordinator,
    pub attempt: Attempt,
    pub tool: Arc<Definition>,
    pub call: StoredCall,
    /// The span of this attempt.
    pub trace: Option<TraceParent>,
    pub timeout: Duration,
    pub claimed_at: Instant,
}

impl ToolCall<'_> {
    /// The end of the timeout, or the time of the claim if it had ended by then.
    pub(super) fn deadline(&self) -> Instant {
        self.claimed_at + self.timeout.saturating_sub(self.attempt.age_at_claim)
    }

    /// How long ago the timeout ended, if it has.
    pub(super) fn overdue(&self) -> Option<Duration> {
        (self.attempt.age_at_claim + self.claimed_at.elapsed()).checked_sub(self.timeout)
    }
}
