//! Counts unfinished calls: for each tenant, whose limit this enforces, and for each pool, as metrics.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use toolbus_backplane::store::{Store, StoreError, lanes, workers};
use toolbus_schemas::{CallError, Code};

use crate::admission::Admitted;
use crate::dispatch::Dispatcher;

const COUNT_EVERY: Duration = Duration::from_secs(1);
/// A count that takes longer than this is not repeated for every batch.
const CHEAP: Duration = Duration::from_millis(25);
/// A slow count rests this many times as long as it took.
const REST_FACTOR: u32 = 10;

pub(crate) struct Outstanding {
    limit: u32,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    /// The last count, plus what this coordinator has admitted since.
    by_tenant: HashMap<String, u32>,
    /// Every pool that has had a gauge, so that an emptied one is set to zero.
    pools: HashSet<String>,
    rest_until: Option<Instant>,
}

impl Outstanding {
    pub(crate) fn new(limit: u32) -> Self {
        Self { limit, counts: Mutex::default() }
    }

    /// Refuses the calls that would take their tenant past its limit.
    pub(crate) async fn enforce(&self, store: &Store, batch: &mut [Admitted]) {
        let mut unfinished: Vec<_> = batch.iter_mut().filter(|each| each.row.outcome.is_none()).collect();
        let room = self.limit.saturating_sub(unfinished.len() as u32);
        let is_near = |each: &&mut Admitted| {
            self.counts.lock().by_tenant.get(&each.row.execution.tenant_id).is_some_and(|count| *count > room)
        };
        // The running figure knows nothing of calls that have finished, so it alone refuses nobody.
        if unfinished.iter().any(is_near) {
            let _ = self.count(store).await;
        }
        let mut counts = self.counts.lock();
        for admitted in &mut unfinished {
            let count = counts.by_tenant.entry(admitted.row.execution.tenant_id.clone()).or_default();
            if *count < self.limit {
                *count += 1;
            } else {
                let message = format!("the tenant has {} unfinished calls, its limit: call again later", self.limit);
                admitted.refuse(CallError::new(Code::TOO_MANY_CALLS, message).with("limit", self.limit));
            }
        }
    }

    pub(crate) async fn keep_counting(&self, store: &Store, dispatcher: &Dispatcher) -> Infallible {
        loop {
            store.until_up().await;
            for pool in workers::capacity(store).await.unwrap_or_default() {
                metrics::gauge!("toolbus_pool_workers", "pool" => pool.pool.clone()).set(pool.workers as f64);
                metrics::gauge!("toolbus_pool_slots", "pool" => pool.pool.clone()).set(pool.slots as f64);
                dispatcher.note_slots(&pool.pool, pool.slots);
                self.counts.lock().pools.insert(pool.pool);
            }
            // The last figures stand until the next count.
            let _ = self.count(store).await;
            tokio::time::sleep(COUNT_EVERY).await;
        }
    }

    async fn count(&self, store: &Store) -> Result<(), StoreError> {
        let began = Instant::now();
        if self.counts.lock().rest_until.is_some_and(|until| began < until) {
            return Ok(());
        }
        let census = lanes::census(store).await?;
        let took = began.elapsed();
        let mut counts = self.counts.lock();
        counts.rest_until = (took > CHEAP).then(|| began + took * REST_FACTOR);
        counts.by_tenant.clear();
        let mut by_pool: HashMap<_, _> = counts.pools.iter().map(|pool| (pool.clone(), (0, 0, 0))).collect();
        for lane in census {
            *counts.by_tenant.entry(lane.lane.tenant_id).or_default() +=
                (lane.waiting + lane.running + lane.undecided + lane.composite) as u32;
            let (waiting, running, undecided) = by_pool.entry(lane.lane.pool).or_default();
            (*waiting, *running, *undecided) =
                (*waiting + lane.waiting, *running + lane.running, *undecided + lane.undecided);
        }
        for (pool, (waiting, running, undecided)) in by_pool {
            metrics::gauge!("toolbus_backlog", "pool" => pool.clone()).set(waiting as f64);
            metrics::gauge!("toolbus_running", "pool" => pool.clone()).set(running as f64);
            metrics::gauge!("toolbus_awaiting_approval", "pool" => pool.clone()).set(undecided as f64);
            counts.pools.insert(pool);
        }
        Ok(())
    }
}
