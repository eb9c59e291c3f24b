//! A worker's capacity for one call.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The most calls of a pool that have given up their slots and whose outcomes are not yet recorded.
const MAX_UNRECORDED_OUTCOMES: usize = 256;
/// A call with a larger result keeps its slot until that is recorded, so the slots bound the memory
/// of results.
const MAX_UNRECORDED_RESULT_BYTES: usize = 16 << 10;

/// For each slot, this many tools may keep their processes while they wait for their own calls.
const WAITING_PER_SLOT: usize = 4;
const MIN_WAITING: usize = 8;

/// How many calls a worker has in hand, in all its pools.
#[derive(Default)]
pub(crate) struct CallCounts {
    in_slots: AtomicUsize,
    unrecorded: AtomicUsize,
}

impl CallCounts {
    pub(crate) fn in_slots(&self) -> usize {
        self.in_slots.load(Relaxed)
    }

    /// The calls in slots, and those that have left theirs and wait to be recorded.
    pub(crate) fn unrecorded(&self) -> usize {
        self.unrecorded.load(Relaxed)
    }
}

/// The slots of one pool.
pub(crate) struct Slots {
    free: Arc<Semaphore>,
    recording: Arc<Semaphore>,
    waiting: Arc<Semaphore>,
    counts: Arc<CallCounts>,
    busy: metrics::Gauge,
}

/// The capacity to run one call. It is freed when this is dropped.
pub(crate) struct Slot {
    running: Option<OwnedSemaphorePermit>,
    _recording: Option<OwnedSemaphorePermit>,
    waiting: Option<OwnedSemaphorePermit>,
    slots: Arc<Slots>,
}

impl Slots {
    pub(crate) fn new(pool: &str, count: u16, counts: &Arc<CallCounts>) -> Arc<Self> {
        metrics::gauge!("toolbus_worker_slots", "pool" => pool.to_owned()).set(count);
        let max_waiting = (usize::from(count) * WAITING_PER_SLOT).max(MIN_WAITING);
        Arc::new(Self {
            waiting: Arc::new(Semaphore::new(max_waiting)),
            free: Arc::new(Semaphore::new(count.into())),
            recording: Arc::new(Semaphore::new(MAX_UNRECORDED_OUTCOMES)),
            counts: Arc::clone(counts),
            busy: metrics::gauge!("toolbus_worker_slots_busy", "pool" => pool.to_owned()),
        })
    }

    /// Waits until a slot is free. It stays free until the pool's one consumer calls [`Self::take`],
    /// unless a tool that has waited takes it first.
    pub(crate) async fn until_one_is_free(&self) {
        drop(self.free.acquire().await);
    }

    pub(crate) async fn take(self: &Arc<Self>) -> Slot {
        let permit = self.acquire().await;
        self.counts.unrecorded.fetch_add(1, Relaxed);
        Slot {
            running: Some(permit),
            _recording: None,
            waiting: None,
            slots: Arc::clone(self),
        }
    }

    async fn acquire(&self) -> OwnedSemaphorePermit {
        let permit = Arc::clone(&self.free).acquire_owned().await;
        self.busy.increment(1);
        self.counts.in_slots.fetch_add(1, Relaxed);
        permit.expect("the semaphore is never closed")
    }
}

impl Slot {
    /// Lets the next call start while this one's outcome is recorded, unless the result is large or
    /// too many others wait to be recorded.
    pub(crate) fn free_while_recording(&mut self, result_bytes: usize) {
        if result_bytes <= MAX_UNRECORDED_RESULT_BYTES
            && let Ok(permit) = Arc::clone(&self.slots.recording).try_acquire_owned()
        {
            self._recording = Some(permit);
            self.free();
        }
    }

    /// Lets another call run while this one only waits. Returns false if too many others wait.
    pub(crate) fn free_while_waiting(&mut self) -> bool {
        if self.waiting.is_none() {
            self.waiting = Arc::clone(&self.slots.waiting).try_acquire_owned().ok();
        }
        if self.waiting.is_some() {
            self.free();
        }
        self.waiting.is_some()
    }

    /// Waits for a slot in place of the one that was freed.
    pub(crate) async fn take_back(&mut self) {
        if self.running.is_none() {
            self.running = Some(self.slots.acquire().await);
            self.waiting = None;
        }
    }

    fn free(&mut self) {
        if self.running.take().is_some() {
            self.slots.busy.decrement(1);
            self.slots.counts.in_slots.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.free();
        self.slots.counts.unrecorded.fetch_sub(1, Relaxed);
    }
}
