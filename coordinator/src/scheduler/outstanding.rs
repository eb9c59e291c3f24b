//! Counts unfinished calls: for each tenant, whose limit this enforces, and for each pool, as
//! metrics.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use toolbus_infra::postgres::lanes::{self, LaneBacklog};
use toolbus_infra::postgres::{COORDINATOR_POOL, Store, StoreError, workers};
use toolbus_schemas::api::PoolLoad;
use toolbus_schemas::{CallError, Code, TenantId};

use crate::overview;
use crate::scan_pacer::ScanPacer;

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
    by_tenant: HashMap<TenantId, u32>,
    /// Every pool that has had a gauge, so that an emptied one is set to zero.
    pools: HashSet<String>,
    skip_count_until: Option<Instant>,
    last_call: Option<Instant>,
    backlogs: Vec<LaneBacklog>,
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
            self.is_idle.subscribe().wait_for(|is_idle| !is_idle),
        )
        .await;
    }

    fn set_idle(&self, is_idle: bool) {
        self.is_idle
            .send_if_modified(|was| std::mem::replace(was, is_idle) != is_idle);
    }

    /// Counts one more unfinished call for each tenant that is named. Returns for each entry
    /// whether its tenant is still within its limit.
    pub(crate) async fn reserve(
        &self,
        store: &Store,
        tenants: &[Option<&TenantId>],
    ) -> Vec<Result<(), CallError>> {
        let new_calls = tenants.iter().flatten().count() as u32;
        let safe_count = self.limit.saturating_sub(new_calls);
        let is_near_limit = |tenant_id: &&TenantId| {
            self.counts
                .lock()
                .by_tenant
                .get(*tenant_id)
                .is_some_and(|count| *count > safe_count)
        };
        // The running total does not know which calls have finished, so the calls are counted
        // afresh before any is refused.
        if tenants.iter().flatten().any(is_near_limit) {
            let _ = self.count(store).await;
        }
        let mut counts = self.counts.lock();
        counts.last_call = Some(Instant::now());
        self.set_idle(false);
        let reserve = |tenant_id: &Option<&TenantId>| {
            let Some(tenant_id) = *tenant_id else {
                return Ok(());
            };
            let count = counts.by_tenant.entry(tenant_id.clone()).or_default();
            if *count >= self.limit {
                let limit = self.limit;
                let message =
                    format!("the tenant has {limit} unfinished calls, its limit: call again later");
                return Err(
                    CallError::new(Code::TOO_MANY_CALLS, message).with_detail("limit", limit)
                );
            }
            *count += 1;
            Ok(())
        };
        tenants.iter().map(reserve).collect()
    }

    pub(crate) async fn run_count_loop(&self, store: &Store) -> Infallible {
        let mut pacer = ScanPacer::default();
        loop {
            store.until_up().await;
            if let Ok(capacities) = workers::capacity(store).await {
                let pools = &mut self.counts.lock().pools;
                pools.extend(capacities.iter().map(|each| each.pool.clone()));
                for pool in pools.iter() {
                    let found = capacities.iter().find(|each| each.pool == *pool);
                    let (workers, slots) =
                        found.map_or((0, 0), |found| (found.workers, found.slots));
                    metrics::gauge!("toolbus_pool_workers", "pool" => pool.clone())
                        .set(workers as f64);
                    metrics::gauge!("toolbus_pool_slots", "pool" => pool.clone()).set(slots as f64);
                }
            }
            // The last figures stand until the next count.
            let began = Instant::now();
            if pacer.is_due(began) && self.count(store).await.is_ok() {
                pacer.record(began, Instant::now());
                let backlogs = self.counts.lock().backlogs.clone();
                let _ = overview::sql::record_backlog(store, &backlogs).await;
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
        let mut backlogs = lanes::count_unfinished(store).await?;
        let took = began.elapsed();
        let mut counts = self.counts.lock();
        counts.skip_count_until =
            (took > SLOW_COUNT_THRESHOLD).then(|| began + took * SLOW_COUNT_BACKOFF_FACTOR);
        self.set_idle(
            backlogs.is_empty() && counts.last_call.is_none_or(|at| at.elapsed() > IDLE_AFTER),
        );
        counts.by_tenant.clear();
        for lane in &backlogs {
            *counts
                .by_tenant
                .entry(lane.lane.tenant_id.clone())
                .or_default() +=
                (lane.waiting + lane.running + lane.undecided + lane.dormant) as u32;
        }
        // The rest is about the load on workers, and the coordinators' own calls need none.
        backlogs.retain(|lane| lane.lane.pool != COORDINATOR_POOL);
        for load in by_pool(counts.pools.clone(), &backlogs) {
            let gauge = |name: &'static str, value: f64| {
                metrics::gauge!(name, "pool" => load.pool.clone()).set(value)
            };
            gauge("toolbus_backlog", load.waiting as f64);
            gauge("toolbus_backlog_age_seconds", load.oldest_seconds);
            gauge("toolbus_running", load.running as f64);
            gauge("toolbus_awaiting_approval", load.awaiting_approval as f64);
            counts.pools.insert(load.pool);
        }
        counts.backlogs = backlogs;
        Ok(())
    }

    /// One tenant's unfinished calls or everybody's, as last counted, in each of `pools` and any
    /// other that has some.
    pub(crate) fn loads(
        &self,
        pools: impl IntoIterator<Item = String>,
        tenant_id: Option<&TenantId>,
    ) -> Vec<PoolLoad> {
        by_pool(
            pools,
            self.counts
                .lock()
                .backlogs
                .iter()
                .filter(|lane| tenant_id.is_none_or(|own| *own == lane.lane.tenant_id)),
        )
    }
}

fn by_pool<'a>(
    pools: impl IntoIterator<Item = String>,
    backlogs: impl IntoIterator<Item = &'a LaneBacklog>,
) -> Vec<PoolLoad> {
    let mut loads: BTreeMap<_, _> = pools
        .into_iter()
        .map(|pool| (pool, PoolLoad::default()))
        .collect();
    for lane in backlogs {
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
