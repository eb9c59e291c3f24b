//! Merges the writes of many tasks into batches, by taking whatever is ready. No write waits for
//! others to come.

use std::sync::Arc;

use tokio::sync::{Mutex, mpsc, oneshot};

const MAX_QUEUED_JOBS: usize = 1024;
const MAX_BATCH_ITEMS: usize = 512;
const MAX_BATCH_BYTES: usize = 8 << 20;

/// A handle for submitting items of type `I` and receiving outputs of type `O`. The writer tasks
/// end when the last clone is dropped.
pub struct Batcher<I, O> {
    jobs: mpsc::Sender<Job<I, O>>,
}

struct Job<I, O> {
    items: Vec<I>,
    done: oneshot::Sender<Vec<O>>,
}

impl<I, O> Clone for Batcher<I, O> {
    fn clone(&self) -> Self {
        Self {
            jobs: self.jobs.clone(),
        }
    }
}

impl<I: Send + 'static, O: Send + 'static> Batcher<I, O> {
    /// `write` must return one output for each item, in order. At most `concurrency` writes run at
    /// a time.
    pub fn new<F>(
        concurrency: usize,
        bytes: fn(&I) -> usize,
        write: impl Fn(Vec<I>) -> F + Clone + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Vec<O>> + Send + 'static,
    {
        let (jobs, queue) = mpsc::channel(MAX_QUEUED_JOBS);
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..concurrency {
            let queue = Arc::clone(&queue);
            let write = write.clone();
            tokio::spawn(async move {
                while let Some((items, waiters)) = next_batch(&queue, bytes).await {
                    let mut outputs = write(items).await.into_iter();
                    for (count, done) in waiters {
                        // A submitter that has stopped waiting needs no answer.
                        let _ = done.send(outputs.by_ref().take(count).collect());
                    }
                }
            });
        }
        Self { jobs }
    }

    /// Waits for room in the queue, and then for the write. Dropping the future does not withdraw
    /// the items.
    pub async fn submit(&self, items: Vec<I>) -> Vec<O> {
        if items.is_empty() {
            return Vec::new();
        }
        let (done, outputs) = oneshot::channel();
        let _ = self.jobs.send(Job { items, done }).await;
        outputs.await.unwrap_or_default()
    }

    /// Queues the items without waiting, and drops them if the queue is full.
    pub fn submit_best_effort(&self, items: Vec<I>) {
        if !items.is_empty() {
            let _ = self.jobs.try_send(Job {
                items,
                done: oneshot::channel().0,
            });
        }
    }

    /// Returns once everything queued earlier has been taken by a writer. With a `concurrency` of
    /// 1, it has also been written.
    pub async fn flush(&self) {
        let (done, outputs) = oneshot::channel();
        let _ = self
            .jobs
            .send(Job {
                items: Vec::new(),
                done,
            })
            .await;
        let _ = outputs.await;
    }
}

/// For each submitter in a batch, its number of items and the channel for their outputs.
type Waiters<O> = Vec<(usize, oneshot::Sender<Vec<O>>)>;

async fn next_batch<I, O>(
    queue: &Mutex<mpsc::Receiver<Job<I, O>>>,
    bytes: fn(&I) -> usize,
) -> Option<(Vec<I>, Waiters<O>)> {
    let mut queue = queue.lock().await;
    let mut items = Vec::new();
    let mut waiters = Vec::new();
    let mut total_bytes = 0;
    let mut next = Some(queue.recv().await?);
    while let Some(job) = next {
        total_bytes += job.items.iter().map(bytes).sum::<usize>();
        waiters.push((job.items.len(), job.done));
        items.extend(job.items);
        if items.len() >= MAX_BATCH_ITEMS || total_bytes >= MAX_BATCH_BYTES {
            break;
        }
        next = queue.try_recv().ok();
    }
    Some((items, waiters))
}
