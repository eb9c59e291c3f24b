//! Merges the writes of many tasks into batches, by taking whatever is ready.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::timeout;

const MAX_QUEUED_JOBS: usize = 1024;
const MAX_BATCH_ITEMS: usize = 512;
const MAX_BATCH_BYTES: usize = 8 << 20;
/// How often a batch that waits for more items asks whether it should go on waiting.
const WAIT_CHECK_INTERVAL: Duration = Duration::from_millis(2);

type WaitRule = dyn Fn(usize, Duration) -> bool + Send + Sync;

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
    /// a time, and none waits for more items.
    pub fn new<F>(
        concurrency: usize,
        bytes: fn(&I) -> usize,
        write: impl Fn(Vec<I>) -> F + Clone + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Vec<O>> + Send + 'static,
    {
        Self::with_wait_rule(concurrency, bytes, |_, _| false, write)
    }

    /// Like [`Self::new`], but a batch waits for more items for as long as `should_wait` says so.
    /// It is given the number of items so far, and the time since the first.
    pub fn with_wait_rule<F>(
        concurrency: usize,
        bytes: fn(&I) -> usize,
        should_wait: impl Fn(usize, Duration) -> bool + Send + Sync + 'static,
        write: impl Fn(Vec<I>) -> F + Clone + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Vec<O>> + Send + 'static,
    {
        let should_wait: Arc<WaitRule> = Arc::new(should_wait);
        let (jobs, queue) = mpsc::channel(MAX_QUEUED_JOBS);
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..concurrency {
            let queue = Arc::clone(&queue);
            let should_wait = Arc::clone(&should_wait);
            let write = write.clone();
            tokio::spawn(async move {
                while let Some((items, waiters)) = next_batch(&queue, bytes, &*should_wait).await {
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
    should_wait: &WaitRule,
) -> Option<(Vec<I>, Waiters<O>)> {
    let mut queue = queue.lock().await;
    let mut items = Vec::new();
    let mut waiters = Vec::new();
    let mut total_bytes = 0;
    let mut next = Some(queue.recv().await?);
    let began = Instant::now();
    while let Some(job) = next {
        total_bytes += job.items.iter().map(bytes).sum::<usize>();
        waiters.push((job.items.len(), job.done));
        items.extend(job.items);
        if items.len() >= MAX_BATCH_ITEMS || total_bytes >= MAX_BATCH_BYTES {
            break;
        }
        next = queue.try_recv().ok();
        while next.is_none() && !queue.is_closed() && should_wait(items.len(), began.elapsed()) {
            next = timeout(WAIT_CHECK_INTERVAL, queue.recv())
                .await
                .unwrap_or(None);
        }
    }
    Some((items, waiters))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_batch_waits_for_more_items_until_its_rule_says_no() {
        let (asked, mut was_asked) = mpsc::channel(1);
        let wait_for_two = move |items, _| {
            let _ = asked.try_send(());
            items < 2
        };
        let answer_with_batch_size = async |items: Vec<()>| vec![items.len(); items.len()];
        let batcher = Batcher::with_wait_rule(1, |_| 0, wait_for_two, answer_with_batch_size);

        let late_submit = async {
            was_asked.recv().await;
            was_asked.recv().await;
            batcher.submit(vec![()]).await
        };
        let sizes = tokio::join!(batcher.submit(vec![()]), late_submit);

        assert_eq!(sizes, (vec![2], vec![2]));
    }
}
