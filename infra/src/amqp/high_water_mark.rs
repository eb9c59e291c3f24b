//! The copies of the database's high-water mark that live outside the database: one in this process, and a few in a short queue.
//!
//! A mark is recorded here only after PostgreSQL has committed it. So a database whose own mark is lower has lost commits, as after a restore from a backup.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use lapin::options::BasicGetOptions;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::{Broker, BusError, DEADLINE, Link, Message, Publisher, in_time};

/// The queue keeps several marks, since those of different processes can arrive out of order.
pub(super) const MARKS_KEPT: i32 = 8;
/// An empty queue is read again, because a reader that has just died may still hold every mark unacknowledged.
const EMPTY_READS: usize = 4;
const EMPTY_READ_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Marks(Arc<Inner>);

struct Inner {
    broker: Broker,
    publisher: Publisher,
    /// The last mark that this process raised, or 0 before the first.
    remembered: AtomicI64,
    is_wanted: Notify,
}

impl Marks {
    pub(crate) fn new(broker: Broker, publisher: Publisher) -> Self {
        Self(Arc::new(Inner { broker, publisher, remembered: AtomicI64::new(0), is_wanted: Notify::new() }))
    }

    /// Asks for the mark to be raised soon, because something has been committed that must not happen twice.
    pub fn raise_soon(&self) {
        self.0.is_wanted.notify_one();
    }

    pub(crate) async fn until_wanted(&self) {
        self.0.is_wanted.notified().await;
    }

    pub(crate) fn remembered(&self) -> Option<i64> {
        Some(self.0.remembered.load(Ordering::SeqCst)).filter(|mark| *mark > 0)
    }

    /// Records a committed mark in memory and in the broker. Returns whether the broker confirmed it.
    pub(crate) async fn keep(&self, mark: i64) -> bool {
        self.0.remembered.store(mark, Ordering::SeqCst);
        let queue = self.0.broker.topology().marks_queue();
        let message = Message::new("", &queue, "text/plain", mark.to_string().into_bytes());
        self.0.publisher.deliver(&[], &[message]).await.unwrap_or(false)
    }

    /// Returns the highest mark in the broker. Reading hides the marks from other readers, so callers must hold a lock that admits one at a time.
    pub(crate) async fn read_from_broker(&self) -> Result<Option<i64>, BusError> {
        let opened = timeout(DEADLINE, Link::open(&self.0.broker, "high-water mark")).await;
        let link = opened.map_err(|_| BusError::TimedOut)??;
        let highest = timeout(DEADLINE, self.highest(&link)).await;
        // Nothing was acknowledged, so closing the connection requeues the marks.
        link.close().await;
        highest.map_err(|_| BusError::TimedOut)?
    }

    async fn highest(&self, link: &Link) -> Result<Option<i64>, BusError> {
        let channel = link.channel().await?;
        let queue = self.0.broker.topology().marks_queue();
        let mut highest = None;
        for _ in 0..EMPTY_READS {
            for _ in 0..2 * MARKS_KEPT {
                let got = in_time(channel.basic_get(queue.as_str().into(), BasicGetOptions::default())).await?;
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
