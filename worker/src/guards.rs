//! Acquires a call's guards, such as its lock and concurrency limit, before the call is claimed. A call that finds one taken waits in the database and holds no slot.

use std::time::{Duration, Instant};

use tokio::time::sleep_until;
use tokio_util::sync::CancellationToken;
use toolbus_core::delay;
use toolbus_core::lifecycle::{Ending, Step};
use toolbus_infra::amqp::work::Ticket;
use toolbus_infra::postgres::claims::Claim;
use toolbus_infra::redis::guards::{Acquired, BreakerChange, Guards, Verdict};
use toolbus_schemas::state::Wait;
use toolbus_schemas::{CallError, Code};
use uuid::Uuid;

use crate::Worker;

const DEFAULT_LOCK_WAIT_SECONDS: f64 = 300.0;
const WITHOUT_REDIS: Duration = Duration::from_secs(1);

pub(crate) enum Gate<'a> {
    Open(Pass<'a>),
    Shut(Box<Step>),
}

/// Permission to claim a call, with the guards that were acquired for it.
pub(crate) struct Pass<'a> {
    pub guards: Guards<'a>,
    token: Uuid,
    lease: Duration,
    entered: Instant,
    /// The generation of the tool's cache. It is set only if Redis granted the guards.
    pub generation: Option<String>,
    /// Set if the call ends without running: it is answered from the cache, or refused by the breaker.
    pub settled: Option<Box<Ending>>,
}

impl<'a> Gate<'a> {
    pub(crate) async fn enter(worker: &Worker, guards: Guards<'a>, claim: &Claim, ticket: &Ticket) -> Self {
        let (token, lease, entered) = (claim.token, claim.lease, Instant::now());
        let pass = |generation, settled| Self::Open(Pass::new(guards, claim, entered, generation, settled));
        if !guards.exist() {
            return pass(None, None);
        }
        let backplane = &worker.backplane;
        match guards.acquire(&backplane.state, token, lease, ticket.had_turn).await {
            Ok(Acquired::All { generation }) => pass(Some(generation), None),
            Ok(Acquired::Taken { by, turn_in }) => Self::Shut(wait(guards, ticket, by, turn_in).into()),
            Ok(Acquired::BreakerOpen { retry_after }) => pass(None, Some(breaker_open(retry_after))),
            Ok(Acquired::Cached(sealed)) => match guards.slot().and_then(|slot| slot.open(&backplane.vault, sealed)) {
                Some(outcome) => pass(None, Some(Ending::Succeeded(outcome))),
                // The cache entry cannot be decrypted, so the guards are acquired again without the cache.
                None => Box::pin(Self::enter(worker, Guards { cache_key: None, ..guards }, claim, ticket)).await,
            },
            // Redis may have granted the guards before it failed. They are never treated as held, and expire with their lease.
            Err(_) if guards.are_binding() => Self::Shut(wait(guards, ticket, Wait::Redis, Some(WITHOUT_REDIS)).into()),
            Err(_) => pass(None, worker.breakers.enter(guards, token).err().map(breaker_open)),
        }
    }
}

/// Returns whether the only guard is a circuit breaker. That never makes a call wait, so Redis can be asked while the claim is being written.
pub(crate) fn is_only_a_breaker(guards: Guards) -> bool {
    guards.exist() && !guards.are_binding() && guards.cache_key.is_none()
}

pub(crate) fn wait(guards: Guards, ticket: &Ticket, reason: Wait, after: Option<Duration>) -> Step {
    metrics::counter!("toolbus_guard_waits_total", "guard" => reason.as_str()).increment(1);
    let patience = Duration::from_secs_f64(guards.tool.manifest.lock_wait_seconds.unwrap_or(DEFAULT_LOCK_WAIT_SECONDS));
    Step::Wait {
        reason,
        after: after.unwrap_or_else(|| delay::before_recheck(ticket.waits.unsigned_abs(), fastrand::f64())),
        on: guards.waits_on(reason),
        limit: (guards.lock_key.is_some() && matches!(reason, Wait::Lock | Wait::Redis)).then_some(patience),
    }
}

fn breaker_open(retry_after: Duration) -> Ending {
    let message =
        format!("the tool has been failing, so calls are refused for up to {:.1} s more", retry_after.as_secs_f64());
    let error = CallError::new(Code::BREAKER_OPEN, message).with("retry_after_ms", retry_after.as_millis() as u64);
    Ending::NotStarted(error.into())
}

impl<'a> Pass<'a> {
    /// Acquires guards for which [`is_only_a_breaker`] is true.
    pub(crate) async fn at_the_breaker(worker: &Worker, guards: Guards<'a>, claim: &Claim, ticket: &Ticket) -> Self {
        match Gate::enter(worker, guards, claim, ticket).await {
            Gate::Open(pass) => pass,
            Gate::Shut(_) => Self::new(guards, claim, Instant::now(), None, None),
        }
    }

    fn new(
        guards: Guards<'a>,
        claim: &Claim,
        entered: Instant,
        generation: Option<String>,
        settled: Option<Ending>,
    ) -> Self {
        Self { guards, token: claim.token, lease: claim.lease, entered, generation, settled: settled.map(Box::new) }
    }

    /// Renews the guards until `done` is cancelled. This future is never dropped midway, so no renewal can arrive after the release.
    pub(crate) async fn keep(&self, worker: &Worker, done: &CancellationToken) {
        let mut next = self.entered + self.lease / 3;
        while self.generation.is_some() && done.run_until_cancelled(sleep_until(next.into())).await.is_some() {
            next = Instant::now() + self.lease / 3;
            // If this fails, the database still refuses a second holder of the lock.
            let _ = self.guards.renew(&worker.backplane.state, self.token, self.lease).await;
        }
    }

    /// Releases the guards and wakes the calls that wait for them.
    pub(crate) async fn release(&self, worker: &Worker, verdict: Verdict) -> Option<BreakerChange> {
        let change = self.give_back(worker, verdict).await;
        if self.generation.is_some() {
            self.guards.wake_waiters(&worker.backplane.store).await;
        }
        change
    }

    /// Releases the guards while the outcome is still being recorded, which is safe if the only guard is a breaker. Otherwise this does nothing and returns `None`.
    pub(crate) async fn release_early(&self, worker: &Worker, verdict: Verdict) -> Option<Option<BreakerChange>> {
        if self.generation.is_none() || !is_only_a_breaker(self.guards) {
            return None;
        }
        Some(Box::pin(self.give_back(worker, verdict)).await)
    }

    pub(crate) async fn give_back(&self, worker: &Worker, verdict: Verdict) -> Option<BreakerChange> {
        let local = worker.breakers.record(self.guards, self.token, verdict);
        if self.generation.is_none() {
            return local;
        }
        self.guards.release(&worker.backplane.state, self.token, verdict).await.unwrap_or(local)
    }
}
