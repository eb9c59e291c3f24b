//! Acquires a call's guards, such as its lock and concurrency limit, before the call is claimed. A
//! call that finds one taken waits in the database and holds no slot.

use std::time::{Duration, Instant};

use tokio::time::sleep_until;
use tokio_util::sync::CancellationToken;
use toolbus_core::delay;
use toolbus_core::lifecycle::{AttemptEnd, NextStep};
use toolbus_infra::amqp::work::Ticket;
use toolbus_infra::postgres::transitions::claims::Claim;
use toolbus_infra::redis::guards::{AcquireResult, BreakerChange, BreakerVerdict, Guards};
use toolbus_schemas::state::Wait;
use toolbus_schemas::{CallError, Code};
use uuid::Uuid;

use crate::Worker;

const DEFAULT_LOCK_WAIT_SECONDS: f64 = 300.0;
const REDIS_RETRY_DELAY: Duration = Duration::from_secs(1);

pub(crate) enum GuardDecision<'a> {
    Proceed(GuardPermit<'a>),
    Wait(Box<NextStep>),
}

/// Permission to claim a call, with the guards that were acquired for it.
pub(crate) struct GuardPermit<'a> {
    pub guards: Guards<'a>,
    token: Uuid,
    lease: Duration,
    acquired_at: Instant,
    /// The generation of the tool's cache. It is set only if Redis granted the guards.
    pub cache_generation: Option<String>,
    /// Set if the call ends without running: it is answered from the cache, or refused by the
    /// breaker.
    pub early_ending: Option<Box<AttemptEnd>>,
}

impl<'a> GuardDecision<'a> {
    pub(crate) async fn acquire(
        worker: &Worker,
        guards: Guards<'a>,
        claim: &Claim,
        ticket: &Ticket,
    ) -> Self {
        let token = claim.token;
        let lease = claim.lease;
        let acquired_at = Instant::now();
        let permit = |cache_generation, early_ending| {
            Self::Proceed(GuardPermit::new(
                guards,
                claim,
                acquired_at,
                cache_generation,
                early_ending,
            ))
        };
        if !guards.has_any() {
            return permit(None, None);
        }
        let infra = &worker.infra;
        match guards
            .acquire(&infra.redis, token, lease, ticket.has_waited_for_rate_limit)
            .await
        {
            Ok(AcquireResult::Granted { generation }) => permit(Some(generation), None),
            Ok(AcquireResult::Blocked { by, retry_after }) => {
                Self::Wait(wait_step(guards, ticket, by, retry_after).into())
            }
            Ok(AcquireResult::BreakerOpen { retry_after }) => {
                permit(None, Some(breaker_open(retry_after)))
            }
            Ok(AcquireResult::Cached(sealed)) => match guards
                .result_cache_key()
                .and_then(|slot| slot.open(&infra.vault, sealed))
            {
                Some(outcome) => permit(None, Some(AttemptEnd::Succeeded(outcome))),
                // The cache entry cannot be decrypted, so the guards are acquired again without the
                // cache.
                None => {
                    Box::pin(Self::acquire(
                        worker,
                        Guards {
                            cache_key: None,
                            ..guards
                        },
                        claim,
                        ticket,
                    ))
                    .await
                }
            },
            // Redis may have granted the guards before it failed. They are never treated as held,
            // and expire with their lease.
            Err(_) if guards.are_mandatory() => {
                Self::Wait(wait_step(guards, ticket, Wait::Redis, Some(REDIS_RETRY_DELAY)).into())
            }
            Err(_) => permit(
                None,
                worker.breakers.enter(guards, token).err().map(breaker_open),
            ),
        }
    }
}

/// Returns whether the only guard is a circuit breaker. That never makes a call wait, so Redis can
/// be asked while the claim is being written.
pub(crate) fn has_only_a_breaker(guards: Guards) -> bool {
    guards.has_any() && !guards.can_block()
}

pub(crate) fn wait_step(
    guards: Guards,
    ticket: &Ticket,
    reason: Wait,
    after: Option<Duration>,
) -> NextStep {
    metrics::counter!("toolbus_guard_waits_total", "guard" => reason.as_str()).increment(1);
    let max_wait = Duration::from_secs_f64(
        guards
            .tool
            .manifest
            .lock_wait_seconds
            .unwrap_or(DEFAULT_LOCK_WAIT_SECONDS),
    );
    NextStep::Wait {
        reason,
        after: after
            .unwrap_or_else(|| delay::before_recheck(ticket.waits.unsigned_abs(), fastrand::f64())),
        wake_key: guards.wake_key(reason),
        limit: (guards.lock_key.is_some() && matches!(reason, Wait::Lock | Wait::Redis))
            .then_some(max_wait),
    }
}

fn breaker_open(retry_after: Duration) -> AttemptEnd {
    let message = format!(
        "the tool has been failing, so calls are refused for up to {:.1} s more",
        retry_after.as_secs_f64()
    );
    let error = CallError::new(Code::BREAKER_OPEN, message)
        .with_detail("retry_after_ms", retry_after.as_millis() as u64);
    AttemptEnd::NotStarted(error.into())
}

impl<'a> GuardPermit<'a> {
    /// Acquires guards for which [`has_only_a_breaker`] is true.
    pub(crate) async fn check_breaker(
        worker: &Worker,
        guards: Guards<'a>,
        claim: &Claim,
        ticket: &Ticket,
    ) -> Self {
        match GuardDecision::acquire(worker, guards, claim, ticket).await {
            GuardDecision::Proceed(permit) => permit,
            GuardDecision::Wait(_) => Self::new(guards, claim, Instant::now(), None, None),
        }
    }

    fn new(
        guards: Guards<'a>,
        claim: &Claim,
        acquired_at: Instant,
        cache_generation: Option<String>,
        early_ending: Option<AttemptEnd>,
    ) -> Self {
        Self {
            guards,
            token: claim.token,
            lease: claim.lease,
            acquired_at,
            cache_generation,
            early_ending: early_ending.map(Box::new),
        }
    }

    /// Renews the guards until `done` is cancelled. This future is never dropped midway, so no
    /// renewal can arrive after the release.
    pub(crate) async fn renew_guards_until(&self, worker: &Worker, done: &CancellationToken) {
        let mut next = self.acquired_at + self.lease / 3;
        while self.cache_generation.is_some()
            && done
                .run_until_cancelled(sleep_until(next.into()))
                .await
                .is_some()
        {
            next = Instant::now() + self.lease / 3;
            // If this fails, the database still refuses a second holder of the lock.
            let _ = self
                .guards
                .renew(&worker.infra.redis, self.token, self.lease)
                .await;
        }
    }

    /// Releases the guards and wakes the calls that wait for them.
    pub(crate) async fn release(
        &self,
        worker: &Worker,
        verdict: BreakerVerdict,
    ) -> Option<BreakerChange> {
        let change = self.release_without_waking_waiters(worker, verdict).await;
        if self.cache_generation.is_some() {
            self.guards.wake_waiters(&worker.infra.store).await;
        }
        change
    }

    /// Releases the guards while the outcome is still being recorded, which is safe if the only
    /// guard is a breaker. Otherwise this does nothing and returns `None`.
    pub(crate) async fn release_early(
        &self,
        worker: &Worker,
        verdict: BreakerVerdict,
    ) -> Option<Option<BreakerChange>> {
        if self.cache_generation.is_none() || !has_only_a_breaker(self.guards) {
            return None;
        }
        Some(Box::pin(self.release_without_waking_waiters(worker, verdict)).await)
    }

    pub(crate) async fn release_without_waking_waiters(
        &self,
        worker: &Worker,
        verdict: BreakerVerdict,
    ) -> Option<BreakerChange> {
        let local = worker.breakers.record(self.guards, self.token, verdict);
        if self.cache_generation.is_none() {
            return local;
        }
        self.guards
            .release(&worker.infra.redis, self.token, verdict)
            .await
            .unwrap_or(local)
    }
}
