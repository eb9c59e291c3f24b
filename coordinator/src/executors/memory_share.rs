//! The share of its tenant's memory and CPU that a call has while a coordinator runs it. A run that
//! cannot get memory is suspended.

use std::time::{Duration, Instant};

use moka::sync::Cache;
use parking_lot::Mutex;
use toolbus_budget::Reservation;
use toolbus_infra::memory;
use toolbus_infra::postgres::{self, Execution};
use toolbus_schemas::{CallError, TenantId};
use uuid::Uuid;

use crate::Coordinator;
use crate::access::unavailable;

const BYTES_PER_RUN: usize = 32 << 10;
/// How long a run waits for memory. It is shorter than the time until the run is due again.
const WAIT_TIMEOUT: Duration = Duration::from_secs(4);
/// How long a shortage is remembered. It is longer than the time until the run is due again.
const SHORTAGE_DURATION: Duration = Duration::from_secs(10);
/// A run that holds less than this gives way only to runs of its own tenant.
const SMALL_RUN_BYTES: usize = 4 << 20;

/// The runs that have recently failed to get memory.
pub(super) struct Shortages {
    /// The bytes that each run needed.
    runs: Cache<Uuid, usize>,
    tenants: Cache<TenantId, ()>,
    last: Mutex<Option<Instant>>,
}

impl Default for Shortages {
    fn default() -> Self {
        Self {
            runs: Cache::builder().time_to_live(6 * SHORTAGE_DURATION).build(),
            tenants: Cache::builder().time_to_live(SHORTAGE_DURATION).build(),
            last: Mutex::default(),
        }
    }
}

impl Shortages {
    /// Records a shortage. The returned error suspends the run, just as an outage does.
    fn record(&self, run: Uuid, tenant_id: &TenantId, bytes: usize) -> CallError {
        self.runs.insert(run, bytes);
        self.tenants.insert(tenant_id.clone(), ());
        *self.last.lock() = Some(Instant::now());
        CallError::unavailable("memory for the tenant's workflows")
    }
}

pub(super) struct MemoryAllowance<'a> {
    coordinator: &'a Coordinator,
    run: Uuid,
    tenant_id: TenantId,
    reservation: Reservation,
    /// The memory for the run's own call and its plan.
    pub base_bytes: usize,
}

impl<'a> MemoryAllowance<'a> {
    /// Reserves enough memory to read the run's call. A run that was suspended for lack of memory
    /// waits for twice what it needed then.
    pub(super) async fn reserve(
        coordinator: &'a Coordinator,
        execution: &Execution,
    ) -> Result<Self, CallError> {
        let infra = &coordinator.infra;
        let shortages = &coordinator.executors.shortages;
        let run = execution.id;
        let tenant_id = execution.tenant_id.clone();
        let stored =
            postgres::executions::stored_bytes(&infra.store, &tenant_id, &execution.invocation_id)
                .await;
        let base_bytes = BYTES_PER_RUN + 2 * stored.map_err(unavailable)?;
        let lacked = shortages.runs.remove(&run);
        let bytes = lacked.map_or(base_bytes, |lacked| 2 * lacked);
        let pool = &infra.budget.requests;
        let account = memory::workflows_account(&tenant_id);
        let reservation = pool
            .reserve_within(&account, bytes, pool.total(), WAIT_TIMEOUT)
            .await;
        let reservation =
            reservation.ok_or_else(|| shortages.record(run, &tenant_id, bytes / 2))?;
        Ok(Self {
            coordinator,
            run,
            tenant_id,
            reservation,
            base_bytes,
        })
    }

    /// Grows the reservation to `base_bytes` plus `more_bytes`.
    pub(super) fn grow_to(&mut self, more_bytes: usize) -> Result<(), CallError> {
        let bytes = self.base_bytes + more_bytes;
        if self.reservation.try_grow_to(bytes) {
            return Ok(());
        }
        Err(self
            .coordinator
            .executors
            .shortages
            .record(self.run, &self.tenant_id, bytes))
    }

    /// Whether the run should give up its memory while it only waits.
    pub(super) fn is_needed_by_others(&self) -> bool {
        let shortages = &self.coordinator.executors.shortages;
        let has_shortage = shortages
            .last
            .lock()
            .is_some_and(|at| at.elapsed() < SHORTAGE_DURATION);
        has_shortage
            && (self.reservation.amount() > SMALL_RUN_BYTES
                || shortages.tenants.contains_key(&self.tenant_id))
    }

    pub(super) async fn compute<T>(&self, work: impl FnOnce() -> T) -> T {
        self.coordinator
            .infra
            .budget
            .run_cpu_bound(&self.tenant_id, work)
            .await
    }
}
