//! Handles one work message from delivery to report: guards, claim, acknowledgement, run.
//!
//! Nothing starts without a claim in the database. The message is acknowledged before anything
//! starts, so a long run never meets the broker's acknowledgement timeout.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use toolbus_core::lifecycle::NextStep;
use toolbus_infra::amqp::work::{Ticket, WorkMessage};
use toolbus_infra::amqp::{self, Delivery};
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
use crate::{Worker, executors, mcp, report, sandbox_health};

const INSTALL_RECHECK_DELAY: Duration = Duration::from_secs(1);

pub(crate) async fn handle_delivery(worker: Arc<Worker>, delivery: Delivery, slot: Slot) {
    let (work, tool) = match read_work(&worker, &delivery).await {
        Ok(read) => read,
        Err(problem) => {
            // The reconciler will send the work again, perhaps to a newer worker.
            tracing::warn!(problem, "passing over a work message");
            return amqp::ack(&delivery).await;
        }
    };
    process_work(&worker, &work, &tool, amqp::ack(&delivery), Some(slot)).await;
}

/// Claims and runs the calls of one work message. `ack` acknowledges it.
pub(crate) async fn process_work(
    worker: &Arc<Worker>,
    work: &WorkMessage,
    tool: &Arc<Definition>,
    ack: impl Future<Output = ()>,
    slot: Option<Slot>,
) {
    if mcp::forward_to_session_owner(worker, work, tool).await {
        return ack.await;
    }
    if sandbox_health::defer_if_unable_to_run(worker, work, tool).await {
        return ack.await;
    }
    let Some(prepared) = executors::prepare(worker, tool).await else {
        let after = INSTALL_RECHECK_DELAY.mul_f64(1.0 + fastrand::f64());
        let wait =
            |ticket| ExecutionChange::for_ticket(ticket, NextStep::wait(Wait::Packages, after));
        worker
            .change_writer
            .submit(work.tickets.iter().map(wait).collect())
            .await;
        return ack.await;
    };
    let calls = guard_and_claim(worker, work, tool).await;
    if !calls.is_empty() && !tool.manifest.is_repeatable() {
        worker.infra.high_water_mark.schedule_update();
    }
    ack.await;
    let mut ended = Vec::with_capacity(calls.len());
    for call in calls {
        if has_newer_mcp_version(worker, tool, &call.claimed).await {
            send_to_successor(worker, call).await;
        } else {
            ended.push(run_attempt(worker, tool, &prepared, call).await);
        }
    }
    report::record_attempts(worker, tool, ended, slot).await;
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

async fn read_work(
    worker: &Worker,
    delivery: &Delivery,
) -> Result<(WorkMessage, Arc<Definition>), String> {
    let work: WorkMessage =
        serde_json::from_slice(&delivery.data).map_err(|_| "it cannot be read")?;
    let loaded = worker
        .infra
        .store
        .retry_until_available(|| worker.infra.catalog.get(work.tool_ref))
        .await;
    let tool = loaded
        .map_err(|error| error.to_string())?
        .map_err(|error| error.to_string())?;
    Ok((work, tool))
}

/// Claims the calls whose guards are free, and sends the others back to wait in the database.
async fn guard_and_claim<'a>(
    worker: &Worker,
    work: &'a WorkMessage,
    tool: &'a Definition,
) -> Vec<ClaimedCall<'a>> {
    let lease = tool
        .manifest
        .lease_seconds
        .map_or(worker.config.lease, Duration::from_secs_f64);
    let mut calls = Vec::new();
    let mut waits = Vec::new();
    let mut to_claim_together = Vec::new();
    for ticket in &work.tickets {
        let claim = Claim {
            id: ticket.id,
            revision: ticket.revision,
            token: Uuid::new_v4(),
            lease,
        };
        let lock_key = ticket.lock_key.as_deref();
        let cache_key = ticket.cache_key.as_deref();
        let guards = Guards {
            tenant_id: &work.tenant_id,
            tool,
            lock_key,
            cache_key,
            share: ticket.share.as_ref(),
        };
        if work.tickets.len() == 1 && guards::has_only_a_breaker(guards) {
            calls.extend(claim_while_checking_breaker(worker, guards, ticket, claim).await);
            continue;
        }
        match GuardDecision::acquire(worker, guards, &claim, ticket).await {
            GuardDecision::Wait(step) => waits.push(ExecutionChange::for_ticket(ticket, *step)),
            GuardDecision::Proceed(permit) if lock_key.is_none() => {
                to_claim_together.push((claim, permit))
            }
            GuardDecision::Proceed(permit) => {
                match claim_locked(worker, ticket, claim, permit).await {
                    Ok(call) => calls.extend(call),
                    Err(wait) => waits.push(*wait),
                }
            }
        }
    }
    worker.change_writer.submit(waits).await;
    let claimed = worker
        .claim_writer
        .submit(
            to_claim_together
                .iter()
                .map(|(claim, _)| claim.clone())
                .collect(),
        )
        .await;
    for ((claim, permit), claimed) in to_claim_together.into_iter().zip(claimed) {
        calls.extend(keep_or_release_permit(worker, claim, permit, claimed).await);
    }
    calls
}

async fn claim_while_checking_breaker<'a>(
    worker: &Worker,
    guards: Guards<'a>,
    ticket: &Ticket,
    claim: Claim,
) -> Option<ClaimedCall<'a>> {
    let (mut claimed, permit) = tokio::join!(
        worker.claim_writer.submit(vec![claim.clone()]),
        GuardPermit::check_breaker(worker, guards, &claim, ticket)
    );
    keep_or_release_permit(worker, claim, permit, claimed.pop().flatten()).await
}

/// Claims a call with a lock in a statement of its own, because the database refuses a second
/// holder of a lock by failing the whole statement.
async fn claim_locked<'a>(
    worker: &Worker,
    ticket: &Ticket,
    claim: Claim,
    permit: GuardPermit<'a>,
) -> Result<Option<ClaimedCall<'a>>, Box<ExecutionChange>> {
    let store = &worker.infra.store;
    let claims = [claim.clone()];
    match store
        .retry_until_available(|| write_claims_once(store, worker.id, &claims))
        .await
    {
        Ok((mut claimed, leased_at)) => Ok(keep_or_release_permit(
            worker,
            claim,
            permit,
            claimed.pop().map(|claimed| (claimed, leased_at)),
        )
        .await),
        Err(_) => {
            permit
                .release_without_waking_waiters(worker, BreakerVerdict::NotRun)
                .await;
            Err(ExecutionChange::for_ticket(
                ticket,
                guards::wait_step(permit.guards, ticket, Wait::Lock, None),
            )
            .into())
        }
    }
}

async fn keep_or_release_permit<'a>(
    worker: &Worker,
    claim: Claim,
    permit: GuardPermit<'a>,
    claimed: Option<(ClaimedExecution, BootInstant)>,
) -> Option<ClaimedCall<'a>> {
    if claimed.is_none() {
        // The message was a duplicate, or the call has changed since it was sent.
        permit.release(worker, BreakerVerdict::NotRun).await;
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
