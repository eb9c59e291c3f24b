//! Counts unfinished calls: for each tenant, whose limit this enforces, and for each pool, as
//! metrics.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use toolbus_infra::postgres::lanes::{self, LaneBacklog};
use toolbus_infra::postgres::{Store, StoreError, workers};
use toolbus_schemas::api::PoolLoad;
use toolbus_schemas::{CallError, Code};

use crate::admission::Admitted;
use crate::overview;
use crate::scheduler::Dispatcher;

const COUNT_INTERVAL: Duration = Duration::from_secs(1);
/// A count that takes longer than this is not repeated for every batch.
const SLOW_COUNT_THRESHOLD: Duration = Duration::from_millis(25);
/// After a slow count, counting pauses for this many times as long as it took.
const SLOW_COUNT_BACKOFF_FACTOR: u32 = 10;
/// The coordinator is idle this long after the last call arrived, if no call is unfinished.
const IDLE_AFTER: Duration = Duration::from_secs(10);
const IDLE_SLEEP: Duration = Duration::from_secs(1);

pub(crate) struct OutstandingCalls {
    limit: u32,
    counts: Mutex<Counts>,
    is_idle: watch::Sender<bool>,
}

#[derive(Default)]
struct Counts {
    /// The last count, plus what this coordinator has admitted since.
    by_tenant: HashMap<String, u32>,
    /// Every pool that has had a gauge, so that an emptied one is set to zero.
    pools: HashSet<String>,
    skip_count_until: Option<Instant>,
    last_call: Option<Instant>,
    census: Vec<LaneBacklog>,
}

impl OutstandingCalls {
    pub(crate) fn new(limit: u32) -> Self {
        Self {
            limit,
            counts: Mutex::default(),
            is_idle: watch::Sender::new(false),
        }
    }

    /// Lets a loop that only serves calls sleep longer while there are none. It returns as soon as
    /// one arrives.
    pub(crate) async fn sleep_while_idle(&self) {
        let _ = tokio::time::timeout(
            IDLE_SLEEP,
            self.is_idle.subscribe().wait_for(|is_lull| !is_lull),
        )
        .await;
    }

    fn set_idle(&self, is_lull: bool) {
        self.is_idle
            .send_if_modified(|was| std::mem::replace(was, is_lull) != is_lull);
    }

    /// Refuses the calls that would take their tenant past its limit.
    pub(crate) async fn enforce(&self, store: &Store, batch: &mut [Admitted]) {
        let mut unfinished: Vec<_> = batch
            .iter_mut()
            .filter(|each| each.row.outcome.is_none())
            .collect();
        let room = self.limit.saturating_sub(unfinished.len() as u32);
        let is_near = |each: &&mut Admitted| {
            self.counts
                .lock()
                .by_tenant
                .get(&each.row.execution.tenant_id)
                .is_some_and(|count| *count > room)
        };
        // The running total does not know which calls have finished, so the calls are counted
        // afresh before any is refused.
        if unfinished.iter().any(is_near) {
            let _ = self.count(store).await;
        }
        let mut counts = self.counts.lock();
        counts.last_call = Some(Instant::now());
        self.set_idle(false);
        for admitted in &mut unfinished {
            let count = counts
                .by_tenant
                .entry(admitted.row.execution.tenant_id.clone())
                .or_default();
            if *count < self.limit {
                *count += 1;
            } else {
                let message = format!(
                    "the tenant has {} unfinished calls, its limit: call again later",
                    self.limit
                );
                admitted.refuse(
                    CallError::new(Code::TOO_MANY_CALLS, message).with_detail("limit", self.limit),
                );
            }
        }
    }

    pub(crate) async fn run_count_loop(
        &self,
        store: &Store,
        dispatcher: &Dispatcher,
    ) -> Infallible {
        loop {
            store.until_up().await;
            if let Ok(served) = workers::capacity(store).await {
                served
                    .iter()
                    .for_each(|each| dispatcher.set_pool_slots(&each.pool, each.slots));
                let pools = &mut self.counts.lock().pools;
                pools.extend(served.iter().map(|each| each.pool.clone()));
                for pool in pools.iter() {
                    let found = served.iter().find(|each| each.pool == *pool);
                    let (workers, slots) =
                        found.map_or((0, 0), |found| (found.workers, found.slots));
                    metrics::gauge!("toolbus_pool_workers", "pool" => pool.clone())
                        .set(workers as f64);
                    metrics::gauge!("toolbus_pool_slots", "pool" => pool.clone()).set(slots as f64);
                }
            }
            // The last figures stand until the next count.
            if self.count(store).await.is_ok() {
                let census = self.counts.lock().census.clone();
                let _ = overview::sql::record_backlog(store, &census).await;
            }
            tokio::time::sleep(COUNT_INTERVAL).await;
        }
    }

    async fn count(&self, store: &Store) -> Result<(), StoreError> {
        let began = Instant::now();
        if self
            .counts
            .lock()
            .skip_count_until
            .is_some_and(|until| began < until)
        {
            return Ok(());
        }
        let census = lanes::count_unfinished(store).await?;
        let took = began.elapsed();
        let mut counts = self.counts.lock();
        counts.skip_count_until =
            (took > SLOW_COUNT_THRESHOLD).then(|| began + took * SLOW_COUNT_BACKOFF_FACTOR);
        self.set_idle(
            census.is_empty() && counts.last_call.is_none_or(|at| at.elapsed() > IDLE_AFTER),
        );
        counts.by_tenant.clear();
        for lane in &census {
            *counts
                .by_tenant
                .entry(lane.lane.tenant_id.clone())
                .or_default() +=
                (lane.waiting + lane.running + lane.undecided + lane.composite) as u32;
        }
        for load in by_pool(counts.pools.clone(), &census) {
            let gauge = |name: &'static str, value: f64| {
                metrics::gauge!(name, "pool" => load.pool.clone()).set(value)
            };
            gauge("toolbus_backlog", load.waiting as f64);
            gauge("toolbus_backlog_age_seconds", load.oldest_seconds);
            gauge("toolbus_running", load.running as f64);
            gauge("toolbus_awaiting_approval", load.awaiting_approval as f64);
            counts.pools.insert(load.pool);
        }
        counts.census = census;
        Ok(())
    }

    /// One tenant's unfinished calls or everybody's, as last counted, in each of `pools` and any
    /// other that has some.
    pub(crate) fn loads(
        &self,
        pools: impl IntoIterator<Item = String>,
        tenant_id: Option<&str>,
    ) -> Vec<PoolLoad> {
        by_pool(
            pools,
            self.counts
                .lock()
                .census
                .iter()
                .filter(|lane| tenant_id.is_none_or(|own| own == lane.lane.tenant_id)),
        )
    }
}

fn by_pool<'a>(
    pools: impl IntoIterator<Item = String>,
    census: impl IntoIterator<Item = &'a LaneBacklog>,
) -> Vec<PoolLoad> {
    let mut loads: BTreeMap<_, _> = pools
        .into_iter()
        .map(|pool| (pool, PoolLoad::default()))
        .collect();
    for lane in census {
        let load = loads.entry(lane.lane.pool.clone()).or_default();
        load.waiting += lane.waiting;
        load.running += lane.running;
        load.awaiting_approval += lane.undecided;
        load.oldest_seconds = load.oldest_seconds.max(lane.oldest_seconds);
    }
    loads
        .into_iter()
        .map(|(pool, load)| PoolLoad { pool, ..load })
        .collect()
}
