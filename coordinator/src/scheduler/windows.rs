//! Decides how many of each tenant's calls may be queued or running in a pool. A lane is one
//! tenant's calls in one pool, and its window is that limit. The rest are held in PostgreSQL, where
//! they can be ordered, cancelled and counted, and where they block no other tenant.

use std::collections::HashMap;
use std::time::Instant;

use toolbus_infra::postgres::lanes::{LaneId, LaneLoad};
use toolbus_infra::postgres::workers::PoolCapacity;

/// A lane may queue this much of its own recent throughput, so that short calls never wait for the
/// next release.
const BUFFER_SECONDS: f64 = 0.3;
const MAX_BUFFER: f64 = 4096.0;
/// A work message holds about as many calls as one worker starts in this time. Quick calls thus
/// share messages, and slow ones spread over the workers one by one.
const MESSAGE_SECONDS: f64 = 0.05;
const MAX_CALLS_PER_MESSAGE: usize = 128;

#[derive(Default)]
pub(super) struct Windows {
    lanes: HashMap<LaneId, LaneState>,
    pools: HashMap<String, PoolState>,
    /// Whether the last survey found a lane with held calls whose window was half empty.
    pub(super) is_running_low: bool,
}

#[derive(Clone, Copy, Default)]
struct PoolState {
    workers: u32,
    slots: u32,
    /// The slots that each lane with more demand may have. `None` means all of them.
    share: Option<u32>,
}

struct LaneState {
    /// The calls that were queued or running at the last survey, plus those queued since.
    active: u32,
    has_held: bool,
    /// Calls queued per second, fading with a time constant of one second.
    rate: f64,
    rate_at: Instant,
}

impl PoolState {
    fn share(self) -> u32 {
        self.share.unwrap_or(self.slots).min(self.slots)
    }

    fn window(self, lane: &LaneState, now: Instant) -> u32 {
        let share = self.share();
        let buffer = (lane.rate(now) * BUFFER_SECONDS).min(MAX_BUFFER) as u32;
        if share == 0 {
            0
        } else {
            share + buffer.max(share.div_ceil(4))
        }
    }
}

impl LaneState {
    fn new(now: Instant) -> Self {
        Self {
            active: 0,
            has_held: false,
            rate: 0.0,
            rate_at: now,
        }
    }

    fn rate(&self, now: Instant) -> f64 {
        self.rate * (-now.saturating_duration_since(self.rate_at).as_secs_f64()).exp()
    }

    fn count_queued(&mut self, now: Instant) {
        self.active += 1;
        self.rate = self.rate(now) + 1.0;
        self.rate_at = now;
    }
}

impl Windows {
    /// Decides whether a new call is queued at once. It never overtakes a held call.
    pub(super) fn admit(&mut self, id: &LaneId, now: Instant) -> bool {
        let pool = self.pool(id);
        let lane = self.lane(id, now);
        lane.has_held |= lane.active >= pool.window(lane, now);
        if !lane.has_held {
            lane.count_queued(now);
        }
        !lane.has_held
    }

    /// A drained lane takes new calls at once. If it waited for a survey to find it empty, a caller
    /// that sends each call soon after the last would have one held at every survey.
    pub(super) fn count_released(&mut self, id: &LaneId, has_drained_lane: bool, now: Instant) {
        let lane = self.lane(id, now);
        lane.count_queued(now);
        lane.has_held &= !has_drained_lane;
    }

    /// Whether the lane is within its share, so that its calls go ahead of those of lanes that are
    /// over theirs.
    pub(super) fn is_express(&self, id: &LaneId) -> bool {
        self.lanes
            .get(id)
            .is_none_or(|lane| lane.active <= self.pool(id).share())
    }

    pub(super) fn calls_per_message(&self, id: &LaneId, now: Instant) -> usize {
        let rate = self.lanes.get(id).map_or(0.0, |lane| lane.rate(now));
        let rate_per_worker = rate / f64::from(self.pool(id).workers.max(1));
        ((rate_per_worker * MESSAGE_SECONDS) as usize).clamp(1, MAX_CALLS_PER_MESSAGE)
    }

    /// Applies a survey, which must be sorted by pool. Returns the window of each lane that has
    /// held calls and room for some.
    pub(super) fn update(
        &mut self,
        capacities: &[PoolCapacity],
        survey: &[LaneLoad],
        now: Instant,
    ) -> Vec<(LaneId, u32)> {
        self.lanes.retain(|_, lane| {
            lane.active = 0;
            lane.has_held = false;
            lane.rate(now) > 1.0
        });
        let pool_state = |capacity: &PoolCapacity| PoolState {
            workers: capacity.workers as u32,
            slots: capacity.slots as u32,
            share: None,
        };
        self.pools = capacities
            .iter()
            .map(|capacity| (capacity.pool.clone(), pool_state(capacity)))
            .collect();
        self.is_running_low = false;
        let mut open = Vec::new();
        for lanes in survey.chunk_by(|a, b| a.lane.pool == b.lane.pool) {
            let mut pool = self.pool(&lanes[0].lane);
            let demands = lanes.iter().map(|each| {
                if each.has_held {
                    u32::MAX
                } else {
                    each.active as u32
                }
            });
            pool.share = fair_share(pool.slots, demands.collect());
            self.pools.insert(lanes[0].lane.pool.clone(), pool);
            for surveyed in lanes {
                let lane = self.lane(&surveyed.lane, now);
                lane.active = surveyed.active as u32;
                lane.has_held = surveyed.has_held;
                let window = pool.window(lane, now);
                let is_low = lane.has_held && lane.active < window.div_ceil(2);
                open.extend(
                    (lane.has_held && lane.active < window)
                        .then(|| (surveyed.lane.clone(), window)),
                );
                self.is_running_low |= is_low;
            }
        }
        open
    }

    fn pool(&self, id: &LaneId) -> PoolState {
        self.pools.get(&id.pool).copied().unwrap_or_default()
    }

    fn lane(&mut self, id: &LaneId, now: Instant) -> &mut LaneState {
        self.lanes
            .entry(id.clone())
            .or_insert_with(|| LaneState::new(now))
    }
}

/// Max-min fairness: small demands are met in full, and the others split what is left evenly.
/// `None` if all are met.
fn fair_share(slots: u32, mut demands: Vec<u32>) -> Option<u32> {
    demands.sort_unstable();
    let mut left = slots;
    for (index, demand) in demands.iter().enumerate() {
        let even = left.div_ceil((demands.len() - index) as u32);
        if *demand >= even {
            return Some(even.max(1));
        }
        left -= demand;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lane(tenant: &str) -> LaneId {
        LaneId {
            pool: "default".to_owned(),
            tenant_id: tenant.parse().unwrap(),
        }
    }

    fn surveyed(tenant: &str, active: i64, has_held: bool) -> LaneLoad {
        LaneLoad {
            lane: lane(tenant),
            active,
            has_held,
        }
    }

    fn capacity(workers: i64, slots: i64) -> [PoolCapacity; 1] {
        [PoolCapacity {
            pool: "default".to_owned(),
            workers,
            slots,
        }]
    }

    #[test]
    fn floods_split_what_the_modest_leave() {
        const FLOOD: u32 = u32::MAX;
        assert_eq!(fair_share(16, vec![3, 4]), None);
        assert_eq!(fair_share(16, vec![FLOOD]), Some(16));
        assert_eq!(fair_share(16, vec![FLOOD, 2, FLOOD]), Some(7));
        assert_eq!(fair_share(2, vec![FLOOD; 5]), Some(1));
    }

    #[test]
    fn calls_share_messages_only_where_a_worker_starts_them_quickly() {
        let mut windows = Windows::default();
        let now = Instant::now();
        windows.update(&capacity(2, 32), &[], now);
        for (tenant, calls_a_second) in [("slow", 20), ("quick", 4000)] {
            (0..calls_a_second).for_each(|_| windows.count_released(&lane(tenant), true, now));
        }
        assert_eq!(windows.calls_per_message(&lane("slow"), now), 1);
        assert_eq!(windows.calls_per_message(&lane("quick"), now), 100);
    }

    #[test]
    fn a_new_call_is_queued_at_once_only_after_the_last_held_one_is_released() {
        let mut windows = Windows::default();
        let now = Instant::now();
        windows.update(&capacity(1, 16), &[surveyed("busy", 0, true)], now);

        windows.count_released(&lane("busy"), false, now);
        assert!(!windows.admit(&lane("busy"), now));

        windows.count_released(&lane("busy"), true, now);
        assert!(windows.admit(&lane("busy"), now));
    }

    #[test]
    fn a_flood_is_held_and_a_newcomer_goes_ahead_of_it() {
        let mut windows = Windows::default();
        let now = Instant::now();
        assert!(
            !windows.admit(&lane("early"), now),
            "a pool without workers holds everything"
        );
        windows.update(&capacity(1, 16), &[], now);
        assert_eq!(
            (0..100)
                .filter(|_| windows.admit(&lane("flood"), now))
                .count(),
            22
        );
        assert!(!windows.is_express(&lane("flood")));

        assert_eq!(
            windows.update(&capacity(1, 16), &[surveyed("flood", 12, true)], now),
            [(lane("flood"), 22)]
        );
        assert!(
            !windows.admit(&lane("flood"), now),
            "a new call does not pass the held ones"
        );
        assert!(windows.admit(&lane("newcomer"), now) && windows.is_express(&lane("newcomer")));
    }
}
