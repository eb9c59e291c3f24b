//! Moves recorded calls to the workers' queues.
//!
//! A lane is one tenant's calls in one pool, and its window is how many of them may be queued or
//! running at once. A new call within the window is sent at once. The others are held in
//! PostgreSQL, and the release loop sends them as the window frees.

pub(crate) mod outstanding;
mod windows;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use toolbus_core::lifecycle::NextStep;
use toolbus_infra::amqp::work::WorkMessage;
use toolbus_infra::postgres::lanes::{LaneId, LaneLoad, LaneSurvey, QueuedCall};
use toolbus_infra::postgres::transitions::release::{ReleasedCall, release};
use toolbus_infra::postgres::transitions::steps::{self, ExecutionChange};
use toolbus_infra::postgres::{StoreError, workers};
use toolbus_infra::{Infra, load};
use uuid::Uuid;

use self::outstanding::OutstandingCalls;
use self::windows::Windows;
use crate::poll_interval::PollInterval;
use crate::scan_pacer::ScanPacer;

/// Bounds the total size of the calls that one message refers to, so that large calls spread over
/// the workers.
const MAX_BYTES_PER_MESSAGE: i64 = 4 << 20;
const MIN_CLAIM_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_POLL_INTERVAL_WITH_BACKLOG: Duration = Duration::from_millis(40);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A survey's cost grows with the number of lanes, so the loop sleeps longer. No worker idles for
/// that, since many lanes have many calls queued.
const LANES_PER_MILLISECOND_OF_SLEEP: usize = 20;
/// Fewer and larger releases save CPU time, for as long as no lane runs out of queued calls.
const EXTRA_SLEEP_WHEN_OVERLOADED: Duration = Duration::from_millis(50);
/// Transaction ids start afresh in a restored database, so what a survey remembers is not trusted
/// for ever.
const MIN_FULL_SURVEY_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Dispatcher {
    infra: Arc<Infra>,
    windows: Mutex<Windows>,
    /// How many calls were queued or running at the last survey.
    active_calls: AtomicUsize,
    pub release_poll: PollInterval,
    /// A queued call that no worker has claimed after this long is dispatched again.
    pub claim_timeout: Duration,
}

impl Dispatcher {
    pub(crate) fn new(infra: Arc<Infra>, lease: Duration) -> Self {
        Self {
            infra,
            windows: Mutex::default(),
            active_calls: AtomicUsize::new(0),
            release_poll: PollInterval::default(),
            claim_timeout: lease.max(MIN_CLAIM_TIMEOUT),
        }
    }

    /// Takes a place in the lane's window for a new call. Returns false if there is none, and the
    /// call must be held.
    pub(crate) fn try_enter_window(&self, lane: &LaneId) -> bool {
        self.infra.publisher.is_ready() && self.windows.lock().admit(lane, Instant::now())
    }

    pub(crate) fn active_calls(&self) -> usize {
        self.active_calls.load(Ordering::Relaxed)
    }

    /// Publishes work for queued calls, and returns whether the broker has confirmed it. If not,
    /// the calls are held again.
    pub(crate) async fn send(&self, calls: Vec<QueuedCall>) -> bool {
        if calls.is_empty() {
            return true;
        }
        let work_messages = self.pack(&calls);
        let to_message = |(lane, work): &(&LaneId, WorkMessage)| {
            work.to_message(
                self.infra.topology(),
                &lane.pool,
                self.windows.lock().is_express(lane),
                self.claim_timeout,
            )
        };
        let messages: Vec<_> = work_messages.iter().map(to_message).collect();
        let pools: Vec<_> = work_messages
            .iter()
            .map(|(lane, _)| lane.pool.as_str())
            .collect();
        let problem = match self
            .infra
            .publisher
            .publish_mandatory(&pools, &messages)
            .await
        {
            Ok(true) => return true,
            Ok(false) => "the broker returned or refused a work message".to_owned(),
            Err(error) => error.to_string(),
        };
        tracing::warn!(
            problem,
            calls = calls.len(),
            "holding calls that could not be dispatched"
        );
        metrics::counter!("toolbus_dispatch_failures_total").increment(1);
        let changes: Vec<_> = calls
            .iter()
            .map(|call| ExecutionChange::for_ticket(&call.ticket, NextStep::Requeue))
            .collect();
        steps::apply(&self.infra.store, &changes).await;
        false
    }

    /// Packs the calls of each lane and tool into shared messages. It takes only the calls that are
    /// here, and never waits for more.
    fn pack<'a>(&self, calls: &'a [QueuedCall]) -> Vec<(&'a LaneId, WorkMessage)> {
        let windows = self.windows.lock();
        let now = Instant::now();
        let mut works: Vec<(&LaneId, WorkMessage)> = Vec::new();
        let mut unfilled_messages: HashMap<(&LaneId, Uuid), (usize, i64)> = HashMap::new();
        for call in calls {
            let key = (&call.lane, call.tool_ref);
            let ticket = call.ticket.clone();
            let bytes = i64::from(call.bytes);
            if let Some((index, total)) = unfilled_messages.get_mut(&key)
                && works[*index].1.tickets.len() < windows.calls_per_message(&call.lane, now)
                && *total + bytes <= MAX_BYTES_PER_MESSAGE
            {
                *total += bytes;
                works[*index].1.tickets.push(ticket);
                continue;
            }
            unfilled_messages.insert(key, (works.len(), bytes));
            works.push((
                &call.lane,
                WorkMessage {
                    tenant_id: call.lane.tenant_id.clone(),
                    tool_ref: call.tool_ref,
                    tickets: vec![ticket],
                },
            ));
        }
        works
    }

    pub(crate) async fn run_release_loop(&self, outstanding: &OutstandingCalls) -> Infallible {
        let mut previous_loads = Vec::new();
        let mut survey = LaneSurvey::default();
        let mut full_surveys = ScanPacer::default();
        let mut surveyed_in_full_at = Instant::now();
        loop {
            self.infra.store.until_up().await;
            let began = Instant::now();
            let is_full = full_surveys.is_due(began)
                && began - surveyed_in_full_at >= MIN_FULL_SURVEY_INTERVAL;
            let released = if is_full {
                // If it fails, the last survey still serves.
                let mut fresh = LaneSurvey::default();
                let released = self.release_held(&mut fresh).await;
                if let Ok(Some(_)) = released {
                    survey = fresh;
                }
                surveyed_in_full_at = Instant::now();
                full_surveys.record(began, surveyed_in_full_at);
                released
            } else {
                self.release_held(&mut survey).await
            };
            let Ok(Some(loads)) = released else {
                tokio::time::sleep(MAX_POLL_INTERVAL).await;
                continue;
            };
            self.wait_for_next_release(&loads, loads != previous_loads)
                .await;
            outstanding.sleep_while_idle().await;
            previous_loads = loads;
        }
    }

    async fn wait_for_next_release(&self, loads: &[LaneLoad], have_loads_changed: bool) {
        let max_interval = if loads.iter().any(|lane| lane.has_held) {
            MAX_POLL_INTERVAL_WITH_BACKLOG
        } else {
            MAX_POLL_INTERVAL
        };
        self.release_poll
            .wait(have_loads_changed, max_interval)
            .await;
        let for_lanes =
            Duration::from_millis((loads.len() / LANES_PER_MILLISECOND_OF_SLEEP) as u64);
        tokio::time::sleep(for_lanes.min(MAX_POLL_INTERVAL)).await;
        if load::is_overloaded(self.active_calls()) && !self.windows.lock().is_running_low {
            tokio::time::sleep(EXTRA_SLEEP_WHEN_OVERLOADED).await;
        }
    }

    /// Releases held calls into the lanes that have room, and returns their loads. Returns `None`
    /// if the broker takes no work.
    async fn release_held(
        &self,
        survey: &mut LaneSurvey,
    ) -> Result<Option<Vec<LaneLoad>>, StoreError> {
        let store = &self.infra.store;
        if !self.infra.publisher.is_ready() {
            return Ok(None);
        }
        let pools = workers::capacity(store).await?;
        let has_workers = |name: &str| pools.iter().any(|each| each.pool == name && each.slots > 0);
        let loads = survey.refresh(store, has_workers).await?;
        let active_calls = loads.iter().map(|lane| lane.active as usize).sum();
        self.active_calls.store(active_calls, Ordering::Relaxed);
        let lanes_with_room = self.windows.lock().update(&pools, &loads, Instant::now());
        if lanes_with_room.is_empty() {
            return Ok(Some(loads));
        }
        let released = release(store, survey, &lanes_with_room, self.claim_timeout).await?;
        let now = Instant::now();
        let mut calls = Vec::new();
        for ReleasedCall {
            call,
            has_drained_lane,
        } in released
        {
            self.windows
                .lock()
                .count_released(&call.lane, has_drained_lane, now);
            calls.push(call);
        }
        self.release_poll.wake();
        Ok(self.send(calls).await.then_some(loads))
    }
}
