//! The copies of the database's high-water mark that live outside the database: one in this
//! process, and a few in a short queue.
//!
//! A mark is recorded here only after PostgreSQL has committed it. So a database whose own mark is
//! lower has lost commits, as after a restore from a backup.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use lapin::options::BasicGetOptions;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::declare::MAX_QUEUED_MARKS;
use super::{
    BROKER_TIMEOUT, Broker, BrokerConnection, BusError, Message, Publisher, with_broker_timeout,
};

/// An empty queue is read again, because a reader that has just died may still hold every mark
/// unacknowledged.
const MAX_EMPTY_READS: usize = 4;
const EMPTY_READ_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct HighWaterMark(Arc<Inner>);

struct Inner {
    broker: Broker,
    publisher: Publisher,
    /// The last mark that this process raised, or 0 before the first.
    in_memory: AtomicI64,
    raise_requested: Notify,
}

impl HighWaterMark {
    pub(crate) fn new(broker: Broker, publisher: Publisher) -> Self {
        Self(Arc::new(Inner {
            broker,
            publisher,
            in_memory: AtomicI64::new(0),
            raise_requested: Notify::new(),
        }))
    }

    /// Asks for the mark to be raised soon, because something has been committed that must not
    /// happen twice.
    pub fn schedule_update(&self) {
        self.0.raise_requested.notify_one();
    }

    pub(crate) async fn until_raise_requested(&self) {
        self.0.raise_requested.notified().await;
    }

    pub(crate) fn in_memory(&self) -> Option<i64> {
        Some(self.0.in_memory.load(Ordering::SeqCst)).filter(|mark| *mark > 0)
    }

    /// Records a committed mark in memory and in the broker. Returns whether the broker confirmed
    /// it.
    pub(crate) async fn record(&self, mark: i64) -> bool {
        self.0.in_memory.store(mark, Ordering::SeqCst);
        let queue = self.0.broker.topology().marks_queue();
        let message = Message::new("", &queue, "text/plain", mark.to_string().into_bytes());
        self.0
            .publisher
            .publish_mandatory(&[], &[message])
            .await
            .unwrap_or(false)
    }

    /// Returns the highest mark in the broker. Reading hides the marks from other readers, so
    /// callers must hold a lock that admits one at a time.
    pub(crate) async fn read_from_broker(&self) -> Result<Option<i64>, BusError> {
        let opened = timeout(
            BROKER_TIMEOUT,
            BrokerConnection::open(&self.0.broker, "high-water mark"),
        )
        .await;
        let connection = opened.map_err(|_| BusError::TimedOut)??;
        let highest = timeout(BROKER_TIMEOUT, self.read_highest(&connection)).await;
        // Nothing was acknowledged, so closing the connection requeues the marks.
        connection.close().await;
        highest.map_err(|_| BusError::TimedOut)?
    }

    async fn read_highest(&self, connection: &BrokerConnection) -> Result<Option<i64>, BusError> {
        let channel = connection.channel().await?;
        let queue = self.0.broker.topology().marks_queue();
        let mut highest = None;
        for _ in 0..MAX_EMPTY_READS {
            for _ in 0..2 * MAX_QUEUED_MARKS {
                let got = with_broker_timeout(
                    channel.basic_get(queue.as_str().into(), BasicGetOptions::default()),
                )
                .await?;
                let Some(got) = got else { break };
                highest = highest.max(serde_json::from_slice(&got.delivery.data).ok());
            }
            if highest.is_some() {
                break;
            }
            sleep(EMPTY_READ_PAUSE).await;
        }
        Ok(highest)
    }
}
