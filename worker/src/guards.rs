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
    standing: Standing,
    /// Set if the call ends without running: it is answered from the cache, or refused by the
    /// breaker.
    early_ending: Option<Box<AttemptEnd>>,
}

/// What a call holds in Redis.
enum Standing {
    Nothing,
    /// Its only guard is a breaker, which cannot make it wait, and so is asked after the claim.
    BreakerUnasked,
    /// Its only guard is a breaker that was closed. It holds nothing, but its run counts.
    BreakerClosed,
    /// All of its guards. `generation` is that of the tool's cache.
    Granted {
        generation: String,
    },
}

impl<'a> GuardDecision<'a> {
    pub(crate) async fn acquire(
        worker: &Worker,
        guards: Guards<'a>,
        claim: &Claim,
        ticket: &Ticket,
    ) -> Self {
        let mut permit = GuardPermit {
            guards,
            token: claim.token,
            lease: claim.lease,
            acquired_at: Instant::now(),
            standing: Standing::Nothing,
            early_ending: None,
        };
        if guards.can_block() {
            let acquire = permit.acquire(worker, ticket.has_waited_for_rate_limit);
            if let Err((reason, after)) = Box::pin(acquire).await {
                return Self::Wait(wait_step(guards, ticket, reason, after).into());
            }
        } else if guards.has_any() {
            permit.standing = Standing::BreakerUnasked;
        }
        Self::Proceed(permit)
    }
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

fn breaker_open(retry_after: Duration) -> Box<AttemptEnd> {
    let message = format!(
        "the tool has been failing, so calls are refused for up to {:.1} s more",
        retry_after.as_secs_f64()
    );
    let error = CallError::new(Code::BREAKER_OPEN, message)
        .with_detail("retry_after_ms", retry_after.as_millis() as u64);
    AttemptEnd::NotStarted(error.into()).into()
}

impl<'a> GuardPermit<'a> {
    /// Asks Redis for all the guards. The error is the guard to wait for, and how long if that is
    /// known.
    async fn acquire(
        &mut self,
        worker: &Worker,
        has_waited_for_rate_limit: bool,
    ) -> Result<(), (Wait, Option<Duration>)> {
        let infra = &worker.infra;
        loop {
            let guards = self.guards;
            let acquired = guards.acquire(
                &infra.redis,
                self.token,
                self.lease,
                has_waited_for_rate_limit,
            );
            match acquired.await {
                Ok(AcquireResult::Granted { generation }) => {
                    self.standing = Standing::Granted { generation };
                }
                Ok(AcquireResult::Blocked { by, retry_after }) => return Err((by, retry_after)),
                Ok(AcquireResult::BreakerOpen { retry_after }) => {
                    self.early_ending = Some(breaker_open(retry_after));
                }
                Ok(AcquireResult::Cached(sealed)) => {
                    let cache_key = guards.result_cache_key();
                    let Some(outcome) = cache_key.and_then(|key| key.open(&infra.vault, sealed))
                    else {
                        // The entry cannot be decrypted, so the call goes on without the cache.
                        self.guards.cache_key = None;
                        continue;
                    };
                    self.early_ending = Some(AttemptEnd::Succeeded(outcome).into());
                }
                // Redis may have granted the guards before it failed. They are never treated as
                // held, and expire with their lease.
                Err(_) if guards.are_mandatory() => {
                    return Err((Wait::Redis, Some(REDIS_RETRY_DELAY)));
                }
                Err(_) => {
                    let entered = worker.breakers.enter(guards, self.token);
                    self.early_ending = entered.err().map(breaker_open);
                }
            }
            return Ok(());
        }
    }

    /// Returns how the call ends without running, if its guards say that it must.
    pub(crate) async fn early_ending(&mut self, worker: &Worker) -> Option<Box<AttemptEnd>> {
        if let Standing::BreakerUnasked = self.standing {
            self.standing = Standing::Nothing;
            if let Ok(true) = self.guards.is_breaker_closed(&worker.infra.redis).await {
                self.standing = Standing::BreakerClosed;
            } else {
                // A breaker makes no call wait: it refuses this one, or lets it be the trial.
                let _ = Box::pin(self.acquire(worker, false)).await;
            }
        }
        self.early_ending.take()
    }

    /// Returns the generation of the tool's cache, if Redis has granted the guards.
    pub(crate) fn cache_generation(&self) -> Option<&str> {
        match &self.standing {
            Standing::Granted { generation } => Some(generation),
            Standing::Nothing | Standing::BreakerUnasked | Standing::BreakerClosed => None,
        }
    }

    /// Renews the guards until `done` is cancelled. This future is never dropped midway, so no
    /// renewal can arrive after the release.
    pub(crate) async fn renew_guards_until(&self, worker: &Worker, done: &CancellationToken) {
        let mut next = self.acquired_at + self.lease / 3;
        while self.cache_generation().is_some()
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
        if self.cache_generation().is_some() {
            Box::pin(self.guards.wake_waiters(&worker.infra.store)).await;
        }
        change
    }

    pub(crate) async fn release_without_waking_waiters(
        &self,
        worker: &Worker,
        verdict: BreakerVerdict,
    ) -> Option<BreakerChange> {
        let local = worker.breakers.record(self.guards, self.token, verdict);
        let shared = match self.standing {
            Standing::Nothing | Standing::BreakerUnasked => return local,
            Standing::BreakerClosed => worker.run_recorder.record(self.guards, verdict).await,
            Standing::Granted { .. } => {
                Box::pin(
                    self.guards
                        .release(&worker.infra.redis, self.token, verdict),
                )
                .await
            }
        };
        shared.unwrap_or(local)
    }
}
