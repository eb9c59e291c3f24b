//! Handles one work message from delivery to report: guards, claim, acknowledgement, run.
//!
//! Nothing starts without a claim in the database. The message is acknowledged before anything
//! starts, so a long run never meets the broker's acknowledgement timeout.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use toolbus_core::lifecycle::NextStep;
use toolbus_infra::amqp::work::{Ticket, WorkMessage};
use toolbus_infra::amqp::{self, Delivery};
use toolbus_infra::catalog::Definition;
use toolbus_infra::postgres::Store;
use toolbus_infra::postgres::claims::{self, Claim, ClaimedExecution};
use toolbus_infra::postgres::steps::ExecutionChange;
use toolbus_infra::redis::guards::{BreakerVerdict, Guards};
use toolbus_sandbox_runner::protocol::BootInstant;
use toolbus_schemas::state::Wait;
use toolbus_schemas::version::ToolStatus;
use uuid::Uuid;

use crate::consume::Slot;
use crate::guards::{self, GuardDecision, GuardPermit};
use crate::{Worker, executors, mcp, report, sandbox_health};

const INSTALL_RECHECK_DELAY: Duration = Duration::from_secs(1);

/// A call that this worker has claimed.
pub(crate) struct ClaimedCall<'a> {
    pub claim: Claim,
    pub claimed: ClaimedExecution,
    /// A time no later than when the database began the lease, so that our deadline never falls
    /// after the database's.
    pub leased_at: BootInstant,
    pub permit: GuardPermit<'a>,
}

pub(crate) async fn handle(worker: Arc<Worker>, delivery: Delivery, slot: Slot) {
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

/// Runs a child call in the slot of the call that is waiting for it. Otherwise calls that all wait
/// for documents could fill the slots that are needed to read those documents.
pub(crate) fn run_in_parent_slot(
    worker: Arc<Worker>,
    work: WorkMessage,
    tool: Arc<Definition>,
) -> BoxFuture<'static, ()> {
    Box::pin(async move { process_work(&worker, &work, &tool, async {}, None).await })
}

async fn process_work(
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
    let Some(program) = executors::prepare(worker, tool).await else {
        let after = INSTALL_RECHECK_DELAY.mul_f64(1.0 + fastrand::f64());
        let wait = |ticket| {
            ExecutionChange::for_ticket(
                ticket,
                NextStep::Wait {
                    reason: Wait::Packages,
                    after,
                    wake_key: None,
                    limit: None,
                },
            )
        };
        worker
            .changes
            .submit(work.tickets.iter().map(wait).collect())
            .await;
        return ack.await;
    };
    let calls = claim(worker, work, tool).await;
    if !calls.is_empty() && !tool.manifest.is_repeatable() {
        worker.infra.high_water_mark.request_raise();
    }
    ack.await;
    let mut ended = Vec::with_capacity(calls.len());
    for call in calls {
        if has_successor(worker, tool, &call.claimed).await {
            send_to_successor(worker, call).await;
        } else {
            ended.push(executors::attempt(worker, tool, &program, call).await);
        }
    }
    report::record_attempts(worker, tool, ended, slot).await;
}

/// Returns whether the call's tool version is disabled only because its MCP server has been
/// registered again.
async fn has_successor(worker: &Worker, tool: &Definition, claimed: &ClaimedExecution) -> bool {
    if claimed.tool_status != ToolStatus::Disabled {
        return false;
    }
    // This claim counts as an attempt already.
    let has_run = claimed.execution.attempts > 1;
    let backplane = &worker.infra;
    let successor = Box::pin(
        backplane
            .store
            .retry_until_available(|| backplane.catalog.successor(tool, has_run)),
    )
    .await;
    matches!(successor, Ok(Some(_)))
}

/// Hands the call back, because only a coordinator can admit it at another version.
async fn send_to_successor(worker: &Worker, call: ClaimedCall<'_>) {
    let step = NextStep::Wait {
        reason: Wait::NewVersion,
        after: Duration::ZERO,
        wake_key: None,
        limit: None,
    };
    let change = ExecutionChange {
        never_started: true,
        ..ExecutionChange::for_execution(&call.claimed.execution, step)
    };
    worker.changes.submit(vec![change]).await;
    call.permit.release(worker, BreakerVerdict::Unused).await;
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
async fn claim<'a>(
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
    let mut batched = Vec::new();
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
        if work.tickets.len() == 1 && guards::is_only_a_breaker(guards) {
            calls.extend(claim_while_checking_breaker(worker, guards, ticket, claim).await);
            continue;
        }
        match GuardDecision::acquire(worker, guards, &claim, ticket).await {
            GuardDecision::Wait(step) => waits.push(ExecutionChange::for_ticket(ticket, *step)),
            GuardDecision::Proceed(pass) if lock_key.is_none() => batched.push((claim, pass)),
            GuardDecision::Proceed(pass) => match claim_locked(worker, ticket, claim, pass).await {
                Ok(call) => calls.extend(call),
                Err(wait) => waits.push(*wait),
            },
        }
    }
    worker.changes.submit(waits).await;
    let taken = worker
        .claims
        .submit(batched.iter().map(|(claim, _)| claim.clone()).collect())
        .await;
    for ((claim, pass), taken) in batched.into_iter().zip(taken) {
        calls.extend(keep_or_release_permit(worker, claim, pass, taken).await);
    }
    calls
}

async fn claim_while_checking_breaker<'a>(
    worker: &Worker,
    guards: Guards<'a>,
    ticket: &Ticket,
    claim: Claim,
) -> Option<ClaimedCall<'a>> {
    let (mut taken, pass) = tokio::join!(
        worker.claims.submit(vec![claim.clone()]),
        GuardPermit::check_breaker(worker, guards, &claim, ticket)
    );
    keep_or_release_permit(worker, claim, pass, taken.pop().flatten()).await
}

/// Claims a call with a lock in a statement of its own, because the database refuses a second
/// holder of a lock by failing the whole statement.
async fn claim_locked<'a>(
    worker: &Worker,
    ticket: &Ticket,
    claim: Claim,
    pass: GuardPermit<'a>,
) -> Result<Option<ClaimedCall<'a>>, Box<ExecutionChange>> {
    let store = &worker.infra.store;
    let claims = [claim.clone()];
    match store
        .retry_until_available(|| take_claims(store, worker.id, &claims))
        .await
    {
        Ok((mut taken, leased_at)) => Ok(keep_or_release_permit(
            worker,
            claim,
            pass,
            taken.pop().map(|taken| (taken, leased_at)),
        )
        .await),
        Err(_) => {
            pass.release_without_waking(worker, BreakerVerdict::Unused)
                .await;
            Err(ExecutionChange::for_ticket(
                ticket,
                guards::wait_step(pass.guards, ticket, Wait::Lock, None),
            )
            .into())
        }
    }
}

async fn keep_or_release_permit<'a>(
    worker: &Worker,
    claim: Claim,
    pass: GuardPermit<'a>,
    taken: Option<(ClaimedExecution, BootInstant)>,
) -> Option<ClaimedCall<'a>> {
    if taken.is_none() {
        // The message was a duplicate, or the call has changed since it was sent.
        pass.release(worker, BreakerVerdict::Unused).await;
    }
    taken.map(|(claimed, leased_at)| ClaimedCall {
        claim,
        claimed,
        leased_at,
        permit: pass,
    })
}

async fn take_claims(
    store: &Store,
    worker_id: Uuid,
    claims: &[Claim],
) -> Result<(Vec<ClaimedExecution>, BootInstant), toolbus_infra::postgres::StoreError> {
    let sent = BootInstant::now();
    Ok((claims::claim(store, worker_id, claims).await?, sent))
}

/// Writes one batch of claims. It never gives up during an outage, because a claim whose reply was
/// lost may have taken effect.
pub(crate) async fn claim_all(
    store: Store,
    worker_id: Uuid,
    claims: Vec<Claim>,
) -> Vec<Option<(ClaimedExecution, BootInstant)>> {
    let mut by_token = HashMap::new();
    match store
        .retry_until_available(|| take_claims(&store, worker_id, &claims))
        .await
    {
        Ok((taken, leased_at)) => {
            by_token.extend(taken.into_iter().map(|row| (row.token, (row, leased_at))))
        }
        Err(error) => tracing::error!(%error, "the record refused some claims"),
    }
    claims
        .iter()
        .map(|claim| by_token.remove(&claim.token))
        .collect()
}
