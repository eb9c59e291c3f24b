//! Renews the leases of running calls and polls for their cancellation, on a database connection
//! that no other work can hold up.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use toolbus_infra::postgres::claims::{self, Claim};
use toolbus_infra::postgres::{Execution, Store, StoreError};
use toolbus_sandbox_runner::protocol::BootInstant;
use uuid::Uuid;

use crate::sandbox::LeaseState;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A tool is stopped this long before its lease ends in the database, which leaves time to kill it.
const KILL_MARGIN: Duration = Duration::from_millis(600);

#[derive(Default)]
pub(crate) struct Leases(Mutex<HashMap<Uuid, LeaseEntry>>);

struct LeaseEntry {
    claim: Claim,
    renew_at: BootInstant,
    held_since: Instant,
    has_lock: bool,
    state: watch::Sender<LeaseState>,
}

/// The lease is renewed until this is dropped.
pub(crate) struct Lease<'a> {
    leases: &'a Leases,
    token: Uuid,
    pub state: watch::Receiver<LeaseState>,
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.leases.0.lock().remove(&self.token);
    }
}

fn deadline(claim: &Claim, leased_at: BootInstant) -> BootInstant {
    leased_at + (claim.lease - KILL_MARGIN.min(claim.lease / 3))
}

impl Leases {
    pub(crate) fn hold(
        &self,
        claim: &Claim,
        leased_at: BootInstant,
        execution: &Execution,
    ) -> Lease<'_> {
        let (sender, standing) = watch::channel(LeaseState::HeldUntil(deadline(claim, leased_at)));
        let entry = LeaseEntry {
            claim: claim.clone(),
            renew_at: leased_at + claim.lease / 4,
            held_since: Instant::now(),
            has_lock: execution.lock_key.is_some(),
            state: sender,
        };
        self.0.lock().insert(claim.token, entry);
        Lease {
            leases: self,
            token: claim.token,
            state: standing,
        }
    }

    pub(crate) async fn run_renewal_loop(&self, store: &Store, lease: Duration) -> Infallible {
        // The timeout is short enough that a renewal lost on a dead connection leaves time for
        // another on a new one.
        let store = store.with_dedicated_connection((lease / 4).max(Duration::from_secs(1)));
        loop {
            tokio::time::sleep(POLL_INTERVAL.min(lease / 10)).await;
            if let Some(reprieved_at) = store.last_stall_seen_at() {
                self.extend_during_stall(lease.saturating_sub(reprieved_at.elapsed()));
            }
            // The next tick tries again, and the sandbox stops any tool whose lease runs out
            // meanwhile.
            if self.renew(&store).await.is_ok() {
                let _ = self.find_cancels(&store).await;
            }
        }
    }

    /// Lets tools run for `span` without a renewal, because no lease can be expired during that
    /// time while the database is stalled. Calls with a lock are left out: a standby that has taken
    /// over would give the lock to another call.
    fn extend_during_stall(&self, span: Duration) {
        let Some(span) = span.checked_sub(KILL_MARGIN) else {
            return;
        };
        let until = BootInstant::now() + span;
        for entry in self.0.lock().values().filter(|entry| !entry.has_lock) {
            let standing = *entry.state.borrow();
            if matches!(standing, LeaseState::HeldUntil(earlier) if earlier < until) {
                entry.update_state(LeaseState::HeldUntil(until));
            }
        }
    }

    async fn renew(&self, store: &Store) -> Result<(), StoreError> {
        let sent = BootInstant::now();
        let due: Vec<_> = self
            .0
            .lock()
            .values()
            .filter(|entry| entry.renew_at <= sent)
            .map(|entry| entry.claim.clone())
            .collect();
        if due.is_empty() {
            return Ok(());
        }
        let held = claims::renew(store, &due).await?;
        let mut entries = self.0.lock();
        for claim in due {
            let Some(entry) = entries.get_mut(&claim.token) else {
                continue;
            };
            entry.renew_at = sent + claim.lease / 4;
            entry.update_state(if held.contains(&claim.token) {
                LeaseState::HeldUntil(deadline(&claim, sent))
            } else {
                LeaseState::Lost
            });
        }
        Ok(())
    }

    async fn find_cancels(&self, store: &Store) -> Result<(), StoreError> {
        let is_slow = |entry: &&LeaseEntry| entry.held_since.elapsed() >= POLL_INTERVAL;
        let ids: Vec<_> = self
            .0
            .lock()
            .values()
            .filter(is_slow)
            .map(|entry| entry.claim.id)
            .collect();
        if !ids.is_empty() {
            let cancelled = claims::cancel_requested(store, &ids).await?;
            let entries = self.0.lock();
            entries
                .values()
                .filter(|entry| cancelled.contains(&entry.claim.id))
                .for_each(|entry| entry.update_state(LeaseState::Cancelled));
        }
        Ok(())
    }
}

impl LeaseEntry {
    /// Changes the state only while the lease is held, so that an order to stop is never taken
    /// back.
    fn update_state(&self, news: LeaseState) {
        self.state.send_if_modified(|standing| {
            let may_change = matches!(standing, LeaseState::HeldUntil(_));
            if may_change {
                *standing = news;
            }
            may_change
        });
    }
}
