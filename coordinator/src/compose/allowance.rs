//! A run's part of its tenant's memory and CPU. A run that finds no memory lets go, and is taken up again from the record.

use toolbus_backplane::store::{Execution, executions};
use toolbus_budget::Reservation;
use toolbus_schemas::CallError;
use toolbus_schemas::workflow::{Flow, Launch, MayStart};

use super::Children;
use crate::access::unavailable;
use crate::{Coordinator, memory};

const BYTES_PER_RUN: usize = 32 << 10;

pub(super) struct Allowance<'a> {
    pub coordinator: &'a Coordinator,
    tenant_id: String,
    room: Reservation,
    /// For the run's call and its plan.
    pub base_bytes: usize,
}

impl<'a> Allowance<'a> {
    /// With room to read the run's call.
    pub(super) async fn take(coordinator: &'a Coordinator, workflow: &Execution) -> Result<Self, CallError> {
        let (backplane, tenant_id) = (&coordinator.backplane, workflow.tenant_id.clone());
        let stored = executions::stored_bytes(&backplane.store, &tenant_id, &workflow.invocation_id).await;
        let base_bytes = BYTES_PER_RUN + 2 * stored.map_err(unavailable)?;
        let room = backplane.budget.requests.try_reserve(&memory::workflows_account(&tenant_id), base_bytes);
        Ok(Self { coordinator, tenant_id, room: room.ok_or_else(|| coordinator.composer.note_shortage())?, base_bytes })
    }

    /// Makes room for so much beside the base.
    pub(super) fn hold(&mut self, bytes: usize) -> Result<(), CallError> {
        let has_room = self.room.try_grow_to(self.base_bytes + bytes);
        if has_room { Ok(()) } else { Err(self.coordinator.composer.note_shortage()) }
    }

    pub(super) async fn compute<T>(&self, work: impl FnOnce() -> T) -> T {
        self.coordinator.backplane.budget.compute(&self.tenant_id, work).await
    }

    pub(super) async fn next_launches(
        &mut self,
        flow: &mut Flow<'_>,
        children: &Children<'_>,
        may_start: MayStart,
    ) -> Result<Vec<Launch>, CallError> {
        let launches = self.compute(|| flow.next(|key| children.was_made_earlier(key), may_start)).await;
        let launched_bytes = launches.iter().map(|launch| launch.parameters.as_str().len()).sum();
        self.hold(flow.weight() + memory::for_request(launched_bytes)).map(|()| launches)
    }
}
