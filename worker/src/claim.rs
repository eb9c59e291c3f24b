//! Takes one call from its ticket to its report: guards, claim, run.
//!
//! Nothing starts without a claim in the database. Calls that come together share their statements
//! and their round trips to Redis, through the batchers that each of them submits to.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use toolbus_core::lifecycle::NextStep;
use toolbus_infra::amqp::work::{OfferedCall, Ticket};
use toolbus_infra::catalog::Definition;
use toolbus_infra::postgres::Store;
use toolbus_infra::postgres::transitions::claims::{self, Claim, ClaimedExecution};
use toolbus_infra::postgres::transitions::steps::ExecutionChange;
use toolbus_infra::redis::guards::{BreakerVerdict, Guards};
use toolbus_sandbox_runner::protocol::BootInstant;
use toolbus_schemas::state::Wait;
use toolbus_schemas::version::ToolStatus;
use uuid::Uuid;

use crate::guards::{self, GuardDecision, GuardPermit};
use crate::run::{ClaimedCall, run_attempt};
use crate::slot::Slot;
use crate::{Worker, executors, report, sandbox_health, session_routing};

const INSTALL_RECHECK_DELAY: Duration = Duration::from_secs(1);

/// Claims a call, runs it and reports it. `on_claim` is called, or dropped, as soon as the call
/// needs its work message no longer. No run thus meets the broker's acknowledgement timeout.
pub(crate) async fn process_call(
    worker: Arc<Worker>,
    offered: OfferedCall,
    mut slot: Option<Slot>,
    on_claim: impl FnOnce(),
) {
    let worker = &worker;
    let Some(tool) = &load_tool(worker, offered.tool_ref).await else {
        return;
    };
    if session_routing::forward_to_session_owner(worker, &offered, tool).await
        || sandbox_health::defer_if_unable_to_run(worker, &offered.ticket, tool).await
    {
        return;
    }
    let Some(prepared) = executors::prepare(worker, tool).await else {
        let after = INSTALL_RECHECK_DELAY.mul_f64(1.0 + fastrand::f64());
        let step = NextStep::wait(Wait::Packages, after);
        return worker.defer(&offered.ticket, step).await;
    };
    let Some(call) = guard_and_claim(worker, &offered, tool).await else {
        return;
    };
    if !tool.manifest.is_repeatable() {
        worker.infra.high_water_mark.schedule_update();
    }
    on_claim();
    if has_newer_mcp_version(worker, tool, &call.claimed).await {
        return Box::pin(send_to_successor(worker, call)).await;
    }
    let ended = run_attempt(worker, tool, &prepared, call, slot.as_mut()).await;
    report::record_attempt(worker, tool, ended, slot).await;
}

async fn load_tool(worker: &Worker, tool_ref: Uuid) -> Option<Arc<Definition>> {
    let infra = &worker.infra;
    let loaded = infra
        .store
        .retry_until_available(|| infra.catalog.get(tool_ref))
        .await;
    let problem = match loaded {
        Ok(Ok(tool)) => return Some(tool),
        Ok(Err(error)) => error.to_string(),
        Err(error) => error.to_string(),
    };
    // The reconciler will send the call again, perhaps to a newer worker.
    tracing::warn!(problem, "passing over a call whose tool cannot be read");
    None
}

/// Returns whether the call's tool version is disabled only because its MCP server has been
/// registered again, which gave the tool a newer version: its successor.
async fn has_newer_mcp_version(
    worker: &Worker,
    tool: &Definition,
    claimed: &ClaimedExecution,
) -> bool {
    if claimed.tool_status != ToolStatus::Disabled {
        return false;
    }
    // `attempts` already includes this claim, so an earlier attempt makes it two.
    let has_run = claimed.execution.attempts > 1;
    let infra = &worker.infra;
    let successor = Box::pin(
        infra
            .store
            .retry_until_available(|| infra.catalog.successor(tool, has_run)),
    )
    .await;
    matches!(successor, Ok(Some(_)))
}

/// Hands the call back, because only a coordinator can admit it at another version.
async fn send_to_successor(worker: &Worker, call: ClaimedCall<'_>) {
    let step = NextStep::wait(Wait::NewVersion, Duration::ZERO);
    let change = ExecutionChange {
        never_started: true,
        ..ExecutionChange::for_execution(&call.claimed.execution, step)
    };
    worker.change_writer.submit(vec![change]).await;
    call.permit.release(worker, BreakerVerdict::NotRun).await;
}

/// Claims the call if its guards are free, and otherwise sends it back to wait in the database.
async fn guard_and_claim<'a>(
    worker: &Worker,
    offered: &'a OfferedCall,
    tool: &'a Definition,
) -> Option<ClaimedCall<'a>> {
    let ticket = &offered.ticket;
    let claim = Claim {
        id: ticket.id,
        revision: ticket.revision,
        token: Uuid::new_v4(),
        lease: worker.lease_of(tool),
    };
    let guards = Guards {
        tenant_id: &offered.tenant_id,
        tool,
        lock_key: ticket.lock_key.as_deref(),
        cache_key: ticket.cache_key.as_deref(),
        share: ticket.share.as_ref(),
    };
    let permit = match GuardDecision::acquire(worker, guards, &claim, ticket).await {
        GuardDecision::Proceed(permit) => permit,
        GuardDecision::Wait(step) => {
            worker.defer(ticket, *step).await;
            return None;
        }
    };
    if guards.lock_key.is_some() {
        return Box::pin(claim_locked(worker, ticket, claim, permit)).await;
    }
    let mut claimed = worker.claim_writer.submit(vec![claim.clone()]).await;
    keep_or_release_permit(worker, claim, permit, claimed.pop().flatten()).await
}

/// Claims a call with a lock in a statement of its own, because the database refuses a second
/// holder of a lock by failing the whole statement.
async fn claim_locked<'a>(
    worker: &Worker,
    ticket: &Ticket,
    claim: Claim,
    permit: GuardPermit<'a>,
) -> Option<ClaimedCall<'a>> {
    let store = &worker.infra.store;
    let claims = [claim.clone()];
    let written = store
        .retry_until_available(|| write_claims_once(store, worker.id, &claims))
        .await;
    let Ok((mut claimed, leased_at)) = written else {
        permit
            .release_without_waking_waiters(worker, BreakerVerdict::NotRun)
            .await;
        let step = guards::wait_step(permit.guards, ticket, Wait::Lock, None);
        worker.defer(ticket, step).await;
        return None;
    };
    let claimed = claimed.pop().map(|claimed| (claimed, leased_at));
    keep_or_release_permit(worker, claim, permit, claimed).await
}

async fn keep_or_release_permit<'a>(
    worker: &Worker,
    claim: Claim,
    permit: GuardPermit<'a>,
    claimed: Option<(ClaimedExecution, BootInstant)>,
) -> Option<ClaimedCall<'a>> {
    if claimed.is_none() {
        // The message was a duplicate, or the call has changed since it was sent.
        Box::pin(permit.release(worker, BreakerVerdict::NotRun)).await;
    }
    claimed.map(|(claimed, leased_at)| ClaimedCall {
        claim,
        claimed,
        leased_at,
        permit,
    })
}

async fn write_claims_once(
    store: &Store,
    worker_id: Uuid,
    claims: &[Claim],
) -> Result<(Vec<ClaimedExecution>, BootInstant), toolbus_infra::postgres::StoreError> {
    let sent = BootInstant::now();
    Ok((claims::claim(store, worker_id, claims).await?, sent))
}

/// Writes one batch of claims. It never gives up during an outage, because a claim whose reply was
/// lost may have taken effect.
pub(crate) async fn write_claim_batch(
    store: Store,
    worker_id: Uuid,
    claims: Vec<Claim>,
) -> Vec<Option<(ClaimedExecution, BootInstant)>> {
    let mut by_token = HashMap::new();
    match store
        .retry_until_available(|| write_claims_once(&store, worker_id, &claims))
        .await
    {
        Ok((claimed, leased_at)) => {
            by_token.extend(claimed.into_iter().map(|row| (row.token, (row, leased_at))))
        }
        Err(error) => tracing::error!(%error, "the database refused some claims"),
    }
    claims
        .iter()
        .map(|claim| by_token.remove(&claim.token))
        .collect()
}
