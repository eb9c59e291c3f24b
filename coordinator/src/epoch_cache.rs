//! A short-lived cache of rows that can change. A notification from the database invalidates all
//! entries at once, and their lifetime bounds the staleness if a notification is missed.

use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use moka::sync::Cache;

const MAX_ENTRIES: u64 = 50_000;

/// Counts the changes that this process has heard of.
#[derive(Clone, Default)]
pub(crate) struct Epoch(Arc<AtomicU64>);

impl Epoch {
    pub(crate) fn advance(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }

    fn current(&self) -> u64 {
        self.0.load(Ordering::SeqCst)
    }
}

pub(crate) struct EpochCache<K, V> {
    entries: Cache<K, (u64, V)>,
    epoch: Epoch,
}

impl<K: Hash + Eq + Send + Sync + 'static, V: Clone + Send + Sync + 'static> EpochCache<K, V> {
    pub(crate) fn new(epoch: Epoch, lifetime: Duration) -> Self {
        Self {
            entries: Cache::builder()
                .max_capacity(MAX_ENTRIES)
                .time_to_live(lifetime)
                .build(),
            epoch,
        }
    }

    pub(crate) fn get(&self, key: &K) -> Option<V> {
        self.entries
            .get(key)
            .filter(|(read_in, _)| *read_in == self.epoch.current())
            .map(|(_, value)| value)
    }

    /// Reads and caches a value. The entry carries the epoch from before `read` began, so a change
    /// during the read invalidates it too.
    pub(crate) async fn load<E>(
        &self,
        key: K,
        read: impl Future<Output = Result<V, E>>,
    ) -> Result<V, E> {
        let read_in = self.epoch.current();
        let value = read.await?;
        self.entries.insert(key, (read_in, value.clone()));
        Ok(value)
    }

    pub(crate) async fn get_or_load<E>(
        &self,
        key: &K,
        read: impl Future<Output = Result<V, E>>,
    ) -> Result<V, E>
    where
        K: Clone,
    {
        match self.get(key) {
            Some(copy) => Ok(copy),
            None => Box::pin(self.load(key.clone(), read)).await,
        }
    }

    /// Invalidates every cache that shares this epoch. Call it after a change that must be visible
    /// before this process replies.
    pub(crate) fn expire_all(&self) {
        self.epoch.advance();
    }
}
