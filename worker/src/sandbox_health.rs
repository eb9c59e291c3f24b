//! Tracks whether this worker can run sandboxed tools. A worker that cannot reports that, and
//! leaves their calls to the other workers of its pool.

use std::time::Duration;

use parking_lot::Mutex;
use toolbus_core::delay;
use toolbus_core::lifecycle::NextStep;
use toolbus_infra::amqp::work::Ticket;
use toolbus_infra::catalog::Definition;
use toolbus_infra::health::{Health, HealthCheck};
use toolbus_infra::postgres::workers;
use toolbus_schemas::manifest::Isolation;
use toolbus_schemas::state::Wait;

use crate::Worker;
use crate::sandbox::Sandbox;

/// If no capable worker is alive, a call is deferred this many times before it fails. That takes
/// about as long as a worker's restart.
const WAITS_BEFORE_FAILING: i32 = 6;
const MAX_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct SandboxHealth {
    sandbox: HealthCheck,
    scratch: HealthCheck,
    /// The weakest tier that a tool has asked for and this worker could not provide.
    refused_tier: Mutex<Option<Isolation>>,
}

impl SandboxHealth {
    pub(crate) fn new(health: &Health) -> Self {
        Self {
            sandbox: health.optional_check("sandbox"),
            scratch: health.optional_check("scratch"),
            refused_tier: Mutex::new(None),
        }
    }

    /// Updates the health checks. Returns the weakest tier that the worker refuses, and the reason
    /// if it refuses every tier.
    pub(crate) fn check(&self, sandbox: &Sandbox) -> (Option<Isolation>, Option<String>) {
        let without_tier = sandbox.tiers.choose(None).err().map(|error| error.message);
        let without_disk = sandbox.scratch_problem();
        self.sandbox.report(without_tier.as_ref());
        self.scratch.report(without_disk.as_ref());
        match without_tier.or(without_disk) {
            Some(problem) => (Some(Isolation::None), Some(problem)),
            None => (*self.refused_tier.lock(), None),
        }
    }
}

/// Defers a call that this worker cannot sandbox, so that another worker may take it. Returns
/// whether it did.
pub(crate) async fn defer_if_unable_to_run(
    worker: &Worker,
    ticket: &Ticket,
    tool: &Definition,
) -> bool {
    let manifest = &tool.manifest;
    if !manifest.run.profile().is_sandboxed {
        return false;
    }
    let tier = manifest.isolation.unwrap_or(Isolation::None);
    if worker.sandbox.tiers.choose(manifest.isolation).is_err() {
        let mut refused = worker.sandbox_health.refused_tier.lock();
        *refused = Some(refused.map_or(tier, |refused| refused.min(tier)));
    } else if worker.sandbox.scratch_problem().is_none() {
        return false;
    }
    if ticket.waits >= WAITS_BEFORE_FAILING
        && !workers::has_other_capable_worker(&worker.infra.store, worker.id, &manifest.pool, tier)
            .await
            .unwrap_or(true)
    {
        return false;
    }
    let step = NextStep::Wait {
        reason: Wait::Sandbox,
        after: delay::before_recheck(ticket.waits.unsigned_abs(), fastrand::f64()).min(MAX_WAIT),
        // Nothing wakes a call by this key. It is set because only waits that have a key are
        // counted.
        wake_key: Some(Wait::Sandbox.as_str().into()),
        limit: None,
    };
    worker.defer(ticket, step).await;
    true
}
