//! Merges the writes of many tasks into one, by taking whatever is ready. A lone write is not delayed, unless the
//! batcher's owner knows that more are about to come.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

const QUEUED_JOBS: usize = 1024;
const BATCH_ITEMS: usize = 512;
const BATCH_BYTES: usize = 8 << 20;

/// Its tasks end when the last clone is dropped.
pub struct Batcher<I, O> {
    jobs: mpsc::Sender<Job<I, O>>,
}

struct Job<I, O> {
    items: Vec<I>,
    done: oneshot::Sender<Vec<O>>,
}

impl<I, O> Clone for Batcher<I, O> {
    fn clone(&self) -> Self {
        Self { jobs: self.jobs.clone() }
    }
}

impl<I: Send + 'static, O: Send + 'static> Batcher<I, O> {
    /// `write` gives one output for each item, in order. At most `at_once` writes are under way.
    pub fn new<F>(at_once: usize, bytes: fn(&I) -> usize, write: impl Fn(Vec<I>) -> F + Clone + Send + 'static) -> Self
    where
        F: Future<Output = Vec<O>> + Send + 'static,
    {
        Self::gathering(at_once, bytes, |_| Duration::ZERO, write)
    }

    /// Given how many items a batch has, `patience` says until how long after the first it waits for another.
    pub fn gathering<F>(
        at_once: usize,
        bytes: fn(&I) -> usize,
        patience: impl Fn(usize) -> Duration + Clone + Send + Sync + 'static,
        write: impl Fn(Vec<I>) -> F + Clone + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Vec<O>> + Send + 'static,
    {
        let (jobs, queue) = mpsc::channel(QUEUED_JOBS);
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..at_once {
            let (queue, patience, write) = (Arc::clone(&queue), patience.clone(), write.clone());
            tokio::spawn(async move {
                while let Some((items, waiting)) = take_ready(&queue, bytes, &patience).await {
                    let mut outputs = write(items).await.into_iter();
                    for (count, done) in waiting {
                        // Whoever has stopped waiting needs no answer.
                        let _ = done.send(outputs.by_ref().take(count).collect());
                    }
                }
            });
        }
        Self { jobs }
    }

    /// Waits for room, then for the write. Dropping the future does not withdraw the items.
    pub async fn submit(&self, items: Vec<I>) -> Vec<O> {
        if items.is_empty() {
            return Vec::new();
        }
        let (done, outputs) = oneshot::channel();
        let _ = self.jobs.send(Job { items, done }).await;
        outputs.await.unwrap_or_default()
    }

    /// For writes that may be lost: when the queue is full, they are.
    pub fn offer(&self, items: Vec<I>) {
        if !items.is_empty() {
            let _ = self.jobs.try_send(Job { items, done: oneshot::channel().0 });
        }
    }

    /// Returns once everything queued earlier has been taken up, and written too where `at_once` is 1.
    pub async fn flush(&self) {
        let (done, outputs) = oneshot::channel();
        let _ = self.jobs.send(Job { items: Vec::new(), done }).await;
        let _ = outputs.await;
    }
}

type Waiting<O> = Vec<(usize, oneshot::Sender<Vec<O>>)>;

async fn take_ready<I, O>(
    queue: &Mutex<mpsc::Receiver<Job<I, O>>>,
    bytes: fn(&I) -> usize,
    patience: impl Fn(usize) -> Duration,
) -> Option<(Vec<I>, Waiting<O>)> {
    let mut queue = queue.lock().await;
    let (mut items, mut waiting, mut total) = (Vec::new(), Vec::new(), 0);
    let mut next = Some(queue.recv().await?);
    let began = Instant::now();
    while let Some(job) = next {
        total += job.items.iter().map(bytes).sum::<usize>();
        waiting.push((job.items.len(), job.done));
        items.extend(job.items);
        if items.len() >= BATCH_ITEMS || total >= BATCH_BYTES {
            break;
        }
        next = queue.try_recv().ok();
        if next.is_none()
            && let wait = patience(items.len())
            && !wait.is_zero()
        {
            next = timeout_at(began + wait, queue.recv()).await.ok().flatten();
        }
    }
    Some((items, waiting))
}
