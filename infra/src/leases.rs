//! Renews the leases of running calls and polls for their cancellation, on a database connection
//! that no other work can hold up.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use uuid::Uuid;

use crate::postgres::transitions::claims::{self, Claim};
use crate::postgres::{Execution, Store, StoreError};

pub use toolbus_sandbox_runner::protocol::BootInstant;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A tool is stopped this long before its lease ends in the database, which leaves time to kill it.
const KILL_MARGIN: Duration = Duration::from_millis(600);

/// The state of a running call's lease.
#[derive(Clone, Copy, PartialEq)]
pub enum LeaseState {
    /// The tool may run until then.
    HeldUntil(BootInstant),
    Cancelled,
    /// The database has given the call to another claim.
    Lost,
}

/// The leases that one worker or coordinator holds.
#[derive(Default)]
pub struct Leases(Mutex<HashMap<Uuid, LeaseEntry>>);

struct LeaseEntry {
    claim: Claim,
    renew_at: BootInstant,
    held_since: Instant,
    has_lock: bool,
    state: watch::Sender<LeaseState>,
}

/// The lease is renewed until this is dropped.
pub struct Lease<'a> {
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
    pub fn hold(&self, claim: &Claim, leased_at: BootInstant, execution: &Execution) -> Lease<'_> {
        let (sender, state) = watch::channel(LeaseState::HeldUntil(deadline(claim, leased_at)));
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
            state,
        }
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    pub async fn run_renewal_loop(&self, store: &Store, lease: Duration) -> Infallible {
        // The timeout is short enough that a renewal lost on a dead connection leaves time for
        // another on a new one.
        let store = store.with_dedicated_connection((lease / 4).max(Duration::from_secs(1)));
        loop {
            tokio::time::sleep(POLL_INTERVAL.min(lease / 10)).await;
            if let Some(stall_seen_at) = store.last_stall_seen_at() {
                self.extend_during_stall(lease.saturating_sub(stall_seen_at.elapsed()));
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
            let state = *entry.state.borrow();
            if matches!(state, LeaseState::HeldUntil(earlier) if earlier < until) {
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
        let held: HashSet<_> = claims::renew(store, &due).await?.into_iter().collect();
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
        let has_run_a_while = |entry: &&LeaseEntry| entry.held_since.elapsed() >= POLL_INTERVAL;
        let ids: Vec<_> = self
            .0
            .lock()
            .values()
            .filter(has_run_a_while)
            .map(|entry| entry.claim.id)
            .collect();
        if !ids.is_empty() {
            let cancelled: HashSet<_> = claims::cancel_requested(store, &ids)
                .await?
                .into_iter()
                .collect();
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
    /// An order to stop is never taken back. A cancelled call can still lose its lease.
    fn update_state(&self, new: LeaseState) {
        self.state.send_if_modified(|state| {
            let may_change = match state {
                LeaseState::HeldUntil(_) => true,
                LeaseState::Cancelled => new == LeaseState::Lost,
                LeaseState::Lost => false,
            };
            if may_change {
                *state = new;
            }
            may_change
        });
    }
}
