//! Sorts one consumer's deliveries by tenant and by size, so that those of one tenant never wait
//! for those of another.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::Instant;
use toolbus_infra::amqp::{BusError, Delivery, QueueConsumer};
use toolbus_infra::memory::SMALL_BYTES;
use toolbus_schemas::TenantId;
use toolbus_schemas::request::Malformed;

use super::incoming::IncomingRequest;
use super::spool::{Spool, Spooled};
use crate::Coordinator;

pub(crate) const PREFETCH: u16 = 512;
const BATCH_CONCURRENCY: usize = 2;
const MAX_BATCH_DELIVERIES: usize = 256;
/// While large bodies keep being spooled to disk within this gap, none of them is processed. Other
/// tenants' messages lie between them in the queue, and are reached sooner that way.
const FLOOD_GAP: Duration = Duration::from_millis(250);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct QueueKey {
    pub tenant_id: TenantId,
    pub is_large: bool,
}

/// A delivery that waits in a queue.
pub(crate) struct WaitingDelivery {
    pub delivery: Delivery,
    /// The size of the body, whether it is in memory or spooled.
    pub bytes: usize,
    /// The parsed request, which is kept only for a small delivery.
    pub parsed: Option<Result<IncomingRequest, Malformed>>,
    /// The body on disk, if it has been moved out of `delivery`.
    pub spooled: Option<Spooled>,
}

/// Deliveries of one queue. A large one comes alone.
pub(crate) struct Batch {
    pub waiting: Vec<WaitingDelivery>,
    pub pending_ack: PendingAck,
}

/// Identifies a batch to [`TenantQueues::acknowledge`].
pub(crate) struct PendingAck {
    pub queue: QueueKey,
    tags: Vec<u64>,
    bytes_in_memory: usize,
}

#[derive(Default)]
struct TenantQueue {
    waiting: VecDeque<WaitingDelivery>,
    batches_in_flight: usize,
}

pub(crate) struct TenantQueues<'a> {
    coordinator: &'a Coordinator,
    queues: HashMap<QueueKey, TenantQueue>,
    unacknowledged: BTreeSet<u64>,
    /// The bytes of large deliveries that are in memory. The prefetch count bounds the small ones.
    bytes_in_memory: usize,
    spool: Spool,
    /// Large deliveries are not started before this time.
    large_paused_until: Option<Instant>,
}

impl<'a> TenantQueues<'a> {
    pub(crate) fn new(coordinator: &'a Coordinator) -> Self {
        Self {
            coordinator,
            queues: HashMap::new(),
            unacknowledged: BTreeSet::new(),
            bytes_in_memory: 0,
            spool: Spool::default(),
            large_paused_until: None,
        }
    }

    /// Whether another delivery can be taken. It is false only if spooling to disk has failed, and
    /// the rest then wait in the broker.
    pub(crate) fn has_room(&self) -> bool {
        self.bytes_in_memory <= self.coordinator.infra.budget.prefetch_bytes()
    }

    pub(crate) async fn add(&mut self, delivery: Delivery) {
        let bytes = delivery.data.len();
        let is_large = bytes > SMALL_BYTES;
        let read = || IncomingRequest::read(&self.coordinator.infra.vault, &delivery.data);
        let read = if is_large {
            block_in_place(read)
        } else {
            read()
        };
        let tenant_id = match &read {
            Ok(IncomingRequest {
                parent: Some(parent),
                ..
            }) => parent.maker.tenant_id.clone(),
            Ok(IncomingRequest { request, .. }) => {
                self.coordinator
                    .access
                    .tenant_of(&request.agent_context)
                    .await
            }
            Err(_) => TenantId::none(),
        };
        let mut waiting = WaitingDelivery {
            delivery,
            bytes,
            parsed: Some(read).filter(|_| !is_large),
            spooled: None,
        };
        if is_large {
            self.spool_if_over_budget(&mut waiting);
        }
        self.unacknowledged.insert(waiting.delivery.delivery_tag);
        self.queues
            .entry(QueueKey {
                tenant_id,
                is_large,
            })
            .or_default()
            .waiting
            .push_back(waiting);
    }

    fn spool_if_over_budget(&mut self, waiting: &mut WaitingDelivery) {
        let infra = &self.coordinator.infra;
        if self.bytes_in_memory + waiting.bytes > infra.budget.prefetch_bytes() {
            match block_in_place(|| self.spool.put(&infra.vault, &waiting.delivery.data)) {
                Ok(spooled) => {
                    waiting.spooled = Some(spooled);
                    waiting.delivery.data = Vec::new();
                }
                Err(error) => {
                    tracing::warn!(
                        %error,
                        "large requests cannot wait in $TMPDIR, so others wait for them"
                    )
                }
            }
        }
        self.bytes_in_memory += waiting.delivery.data.len();
        // Past half of the prefetch count, large deliveries must be processed, or they would soon
        // fill it.
        let has_room = self.unacknowledged.len() < usize::from(PREFETCH / 2);
        self.large_paused_until =
            (waiting.spooled.is_some() && has_room).then(|| Instant::now() + FLOOD_GAP);
    }

    /// The time at which paused large deliveries may start.
    pub(crate) fn large_paused_until(&self) -> Option<Instant> {
        self.large_paused_until
    }

    /// Returns the batches that may start now. No large one starts during shutdown, since there may
    /// be minutes of them.
    pub(crate) fn next_batches(&mut self, is_stopping: bool) -> Vec<Batch> {
        let mut batches = Vec::new();
        self.large_paused_until
            .take_if(|ends| *ends <= Instant::now());
        for (key, queue) in &mut self.queues {
            let at_once = if key.is_large {
                usize::from(self.large_paused_until.is_none() && !is_stopping)
            } else {
                BATCH_CONCURRENCY
            };
            while queue.batches_in_flight < at_once && !queue.waiting.is_empty() {
                let count = if key.is_large {
                    1
                } else {
                    queue.waiting.len().min(MAX_BATCH_DELIVERIES)
                };
                let waiting: Vec<_> = queue.waiting.drain(..count).collect();
                let tags = waiting
                    .iter()
                    .map(|each| each.delivery.delivery_tag)
                    .collect();
                let bytes_in_memory = if key.is_large {
                    waiting[0].delivery.data.len()
                } else {
                    0
                };
                batches.push(Batch {
                    waiting,
                    pending_ack: PendingAck {
                        queue: key.clone(),
                        tags,
                        bytes_in_memory,
                    },
                });
                queue.batches_in_flight += 1;
            }
        }
        batches
    }

    /// Acknowledges a batch. One cumulative acknowledgement covers the deliveries that have no
    /// unacknowledged one before them.
    pub(crate) async fn acknowledge(
        &mut self,
        pending_ack: PendingAck,
        inbox: &QueueConsumer,
    ) -> Result<(), BusError> {
        self.bytes_in_memory -= pending_ack.bytes_in_memory;
        if let Some(queue) = self.queues.get_mut(&pending_ack.queue) {
            queue.batches_in_flight -= 1;
            if queue.batches_in_flight == 0 && queue.waiting.is_empty() {
                self.queues.remove(&pending_ack.queue);
            }
        }
        for tag in &pending_ack.tags {
            self.unacknowledged.remove(tag);
        }
        let oldest_open = self.unacknowledged.first().copied().unwrap_or(u64::MAX);
        let (leading, others) = pending_ack
            .tags
            .split_at(pending_ack.tags.partition_point(|tag| *tag < oldest_open));
        if let Some(last) = leading.last() {
            inbox.ack_through(*last).await?;
        }
        futures::future::try_join_all(others.iter().map(|tag| inbox.ack(*tag)))
            .await
            .map(drop)
    }
}
