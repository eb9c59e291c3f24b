//! A fixed amount of a resource, such as bytes or connections, that accounts share fairly.
//!
//! An account may take more only while it holds less than is free. One account alone therefore gets
//! about half, two get a third each, and a newcomer always finds room. There are two exceptions:
//!
//! A tiny amount is granted while a quarter of the pool is free, whatever its account holds. And
//! while an account that holds nothing is waiting, accounts that hold something get only tiny
//! amounts.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

#[derive(Clone)]
pub struct FairPool(Arc<Mutex<State>>);

struct State {
    total: usize,
    held: usize,
    accounts: HashMap<Arc<str>, Account>,
    /// The accounts that have waiters, in the order in which they will be served.
    queue: VecDeque<Arc<str>>,
}

#[derive(Default)]
struct Account {
    held: usize,
    waiters: VecDeque<(usize, oneshot::Sender<Reservation>)>,
}

/// An amount taken from a pool. Dropping it returns the amount.
pub struct Reservation {
    pool: FairPool,
    account: Arc<str>,
    amount: usize,
}

impl FairPool {
    pub fn new(total: usize) -> Self {
        Self(Arc::new(Mutex::new(State {
            total,
            held: 0,
            accounts: HashMap::new(),
            queue: VecDeque::new(),
        })))
    }

    pub fn total(&self) -> usize {
        self.0.lock().total
    }

    pub fn held(&self) -> usize {
        self.0.lock().held
    }

    pub fn try_reserve(&self, account: &str, amount: usize) -> Option<Reservation> {
        let mut state = self.0.lock();
        let amount = state.capped(amount);
        state
            .fits(account, amount)
            .then(|| state.take(self, account, amount))
    }

    /// Reserves `amount`, waiting for as long as it takes.
    pub async fn reserve(&self, account: &str, amount: usize) -> Reservation {
        self.wait(account, amount, usize::MAX)
            .await
            .expect("a queue without a limit refuses nobody")
    }

    /// Reserves `amount`, giving up after `max_wait`. It gives up at once if the account is already
    /// waiting for a total above `max_waiting`.
    pub async fn reserve_within(
        &self,
        account: &str,
        amount: usize,
        max_waiting: usize,
        max_wait: Duration,
    ) -> Option<Reservation> {
        let waited = tokio::time::timeout(max_wait, self.wait(account, amount, max_waiting)).await;
        // Other accounts may have been held back for this waiter, so serve the queue again.
        waited.inspect_err(|_| self.release(account, 0)).ok()?
    }

    /// Reserves an amount that is already in use, even if that exceeds the account's share.
    pub fn force_reserve(&self, account: &str, amount: usize) -> Reservation {
        self.0.lock().take(self, account, amount)
    }

    async fn wait(&self, account: &str, amount: usize, max_waiting: usize) -> Option<Reservation> {
        let granted = {
            let mut state = self.0.lock();
            let amount = state.capped(amount);
            if state.fits(account, amount) {
                return Some(state.take(self, account, amount));
            }
            state.enqueue(account, amount, max_waiting)?
        };
        granted.await.ok()
    }

    fn release(&self, account: &str, amount: usize) {
        let mut state = self.0.lock();
        state.held -= amount;
        state.account(account).held -= amount;
        state.forget_if_idle(account);
        let grants = state.grant_to_waiters(self);
        drop(state);
        for (waiter, reservation) in grants {
            // If the waiter has gone, the reservation is dropped here and takes the lock, so the
            // lock must be free.
            let _ = waiter.send(reservation);
        }
    }
}

impl State {
    /// Caps a request at the largest possible share, so that an oversized one is granted once its
    /// account holds little else.
    fn capped(&self, amount: usize) -> usize {
        amount.min((self.total / 2).max(1))
    }

    /// Whether the account may take `amount` now. A reservation must leave free room in proportion
    /// to its size, so that large ones cannot shut out other accounts' small ones.
    fn fits(&self, account: &str, amount: usize) -> bool {
        let free = self.total.saturating_sub(self.held);
        let own = self.accounts.get(account).map_or(0, |account| account.held);
        let left_over = (amount / 2).min(self.total / 8);
        let is_within_share = if amount <= self.total / 1024 {
            own < free || free > self.total / 4
        } else {
            own < free && (own == 0 || !self.has_starving_waiter())
        };
        is_within_share && amount + left_over <= free
    }

    fn has_starving_waiter(&self) -> bool {
        let mut in_queue = self.queue.iter().filter_map(|name| self.accounts.get(name));
        in_queue.any(|account| {
            account.held == 0
                && account
                    .waiters
                    .iter()
                    .any(|(_, waiter)| !waiter.is_closed())
        })
    }

    fn account(&mut self, name: &str) -> &mut Account {
        self.accounts.entry(name.into()).or_default()
    }

    fn take(&mut self, pool: &FairPool, account: &str, amount: usize) -> Reservation {
        self.held += amount;
        self.account(account).held += amount;
        Reservation {
            pool: pool.clone(),
            account: account.into(),
            amount,
        }
    }

    fn enqueue(
        &mut self,
        name: &str,
        amount: usize,
        max_waiting: usize,
    ) -> Option<oneshot::Receiver<Reservation>> {
        let waiters = &mut self.account(name).waiters;
        let is_in_queue = !waiters.is_empty();
        waiters.retain(|(_, waiter)| !waiter.is_closed());
        if waiters.iter().map(|(amount, _)| amount).sum::<usize>() > max_waiting {
            return None;
        }
        let (waiter, granted) = oneshot::channel();
        waiters.push_back((amount, waiter));
        if !is_in_queue {
            self.queue.push_back(name.into());
        }
        Some(granted)
    }

    /// Grants each account in turn its first waiter that fits, until no waiter fits.
    fn grant_to_waiters(
        &mut self,
        pool: &FairPool,
    ) -> Vec<(oneshot::Sender<Reservation>, Reservation)> {
        let mut grants = Vec::new();
        let mut at = 0;
        while let Some(name) = self.queue.get(at).cloned() {
            let mut waiters = std::mem::take(&mut self.account(&name).waiters);
            let next = waiters
                .iter()
                .position(|(amount, waiter)| waiter.is_closed() || self.fits(&name, *amount));
            match next.and_then(|next| waiters.remove(next)) {
                None => at += 1,
                Some((amount, waiter)) => {
                    if !waiter.is_closed() {
                        grants.push((waiter, self.take(pool, &name, amount)));
                    }
                    self.queue.remove(at);
                    self.queue
                        .extend((!waiters.is_empty()).then(|| Arc::clone(&name)));
                    // Start over, since earlier accounts may have been held back for this waiter.
                    at = 0;
                }
            }
            self.account(&name).waiters = waiters;
            self.forget_if_idle(&name);
        }
        grants
    }

    fn forget_if_idle(&mut self, name: &str) {
        if self
            .accounts
            .get(name)
            .is_some_and(|account| account.held == 0 && account.waiters.is_empty())
        {
            self.accounts.remove(name);
        }
    }
}

impl Reservation {
    pub fn amount(&self) -> usize {
        self.amount
    }

    /// Grows the reservation to `amount`, or returns false if the account cannot have that much
    /// now. It never shrinks.
    pub fn try_grow_to(&mut self, amount: usize) -> bool {
        let mut state = self.pool.0.lock();
        let more = state.capped(amount).saturating_sub(self.amount);
        // Treat this as a new request for the whole amount, so that an account's only reservation
        // can grow to the largest share.
        state.held -= self.amount;
        state.account(&self.account).held -= self.amount;
        let fits = more == 0 || state.fits(&self.account, self.amount + more);
        self.amount += if fits { more } else { 0 };
        state.held += self.amount;
        state.account(&self.account).held += self.amount;
        fits
    }

    /// Grows the reservation to `amount`. It holds nothing while it waits, so that two growing
    /// reservations cannot deadlock.
    pub async fn grow_to(&mut self, amount: usize) {
        if !self.try_grow_to(amount) {
            self.pool
                .release(&self.account, std::mem::take(&mut self.amount));
            *self = self.pool.reserve(&self.account, amount).await;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.pool.release(&self.account, self.amount);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn reserve_until_refused(pool: &FairPool, account: &str) -> Vec<Reservation> {
        std::iter::from_fn(|| pool.try_reserve(account, 1)).collect()
    }

    #[test]
    fn each_account_gets_half_of_what_the_others_leave() {
        let pool = FairPool::new(64);
        let taken = ["a", "b", "c"].map(|account| reserve_until_refused(&pool, account));
        assert_eq!(taken.each_ref().map(Vec::len), [32, 16, 8]);
    }

    #[test]
    fn what_is_larger_than_the_pool_runs_alone_and_leaves_room_for_the_small() {
        let pool = FairPool::new(64);
        let _huge = pool.try_reserve("a", 1000).unwrap();
        assert!(pool.try_reserve("a", 1).is_none() && pool.try_reserve("b", 1000).is_none());
        assert!(pool.try_reserve("b", 4).is_some());
    }

    #[test]
    fn a_long_queue_of_one_account_does_not_come_before_another() {
        let pool = FairPool::new(64);
        let first = pool.try_reserve("a", 48).unwrap();
        let mut waiting = ["a", "a", "b"].map(|account| Box::pin(pool.reserve(account, 48)));
        assert!(
            waiting
                .iter_mut()
                .all(|waiter| waiter.now_or_never().is_none())
        );
        drop(first);
        drop(waiting[0].as_mut().now_or_never().unwrap());
        assert!(waiting[1].as_mut().now_or_never().is_none());
        assert!(waiting[2].as_mut().now_or_never().is_some());
    }

    #[test]
    fn a_steady_stream_of_one_account_makes_way_for_what_another_waits_for() {
        let pool = FairPool::new(64);
        let mut stream: VecDeque<_> = std::iter::from_fn(|| pool.try_reserve("a", 4)).collect();
        let mut large = Box::pin(pool.reserve("b", 32));
        assert!(large.as_mut().now_or_never().is_none());
        stream.pop_front();
        assert!(pool.try_reserve("a", 4).is_none());
        stream.pop_front();
        assert!(large.as_mut().now_or_never().is_some());
    }

    #[test]
    fn an_account_that_has_its_share_can_still_have_tiny_amounts() {
        let pool = FairPool::new(4096);
        let _share = pool.try_reserve("a", 2048).unwrap();
        assert!(pool.try_reserve("a", 5).is_none() && pool.try_reserve("a", 4).is_some());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn no_more_than_the_total_is_held_and_every_waiter_is_served_in_the_end(
            moves in prop::collection::vec((0..4, "[abc]", 0..100_usize), 0..60),
        ) {
            let pool = FairPool::new(100);
            let mut held: Vec<Reservation> = Vec::new();
            let mut waiting = Vec::new();
            for (kind, account, amount) in &moves {
                match kind {
                    0 => waiting.push(Box::pin(pool.reserve(account, *amount))),
                    1 if !held.is_empty() => drop(held.remove(amount % held.len())),
                    2 if !waiting.is_empty() => drop(waiting.remove(amount % waiting.len())),
                    _ => drop(held.last_mut().map(|last| last.try_grow_to(*amount))),
                }
                waiting.retain_mut(|waiter| {
                    waiter.now_or_never().map(|granted| held.push(granted)).is_none()
                });
                prop_assert!(pool.held() <= 100);
            }
            held.clear();
            while !waiting.is_empty() {
                let before = waiting.len();
                waiting.retain_mut(|waiter| waiter.now_or_never().is_none());
                prop_assert!(waiting.len() < before);
            }
            prop_assert_eq!((pool.held(), pool.0.lock().accounts.len()), (0, 0));
        }
    }
}
