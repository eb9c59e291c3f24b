//! This coordinator's embedding model: checks that its vectors are comparable with the stored ones,
//! and embeds new texts. The coordinator that holds the embedding job's lease decides which model
//! the index uses.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use toolbus_embedding::{Embedder, Urgency, normalize};
use toolbus_infra::postgres::StoreError;
use toolbus_schemas::api::Job;

use super::sql::intents;
use super::sql::search::{models, vectors};
use crate::poll_interval::PollInterval;
use crate::{Coordinator, jobs};

const PROBE_TEXT: &str = "Find a tool that reads a file, sends a message or looks up the weather.";
const PROBE_INTERVAL: Duration = Duration::from_secs(30);
/// On any processor, one model gives vectors at least this similar for the same text.
const SAME_MODEL_SIMILARITY: f32 = 0.99;
const EMBED_BATCH_SIZE: i64 = 32;
const QUERY_CONCURRENCY: usize = 8;
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(5);

const NO_MODEL_SET: &str = "no embedding model is set";
const MODEL_LOADING: &str = "the embedding model is loading";
const MODEL_UNAVAILABLE: &str =
    "the embedding model is unavailable, and the coordinator's log says why";
const OTHER_MODEL: &str = "the index is of another embedding model";

pub(crate) struct EmbeddingIndex {
    /// The usable model, or the reason why there is none.
    ready: Mutex<Result<ReadyModel, &'static str>>,
    queries: Semaphore,
    /// Set when embedding has failed or has given a vector of another size.
    needs_probe: Mutex<bool>,
    pub(super) poll_interval: PollInterval,
}

#[derive(Clone)]
pub(super) struct ReadyModel {
    embedder: Arc<Embedder>,
    pub model: i32,
    pub dimensions: usize,
}

impl EmbeddingIndex {
    pub(crate) fn new(has_model: bool) -> Self {
        let ready = Mutex::new(Err(if has_model {
            MODEL_LOADING
        } else {
            NO_MODEL_SET
        }));
        Self {
            ready,
            queries: Semaphore::new(QUERY_CONCURRENCY),
            needs_probe: false.into(),
            poll_interval: PollInterval::default(),
        }
    }

    pub(super) fn ready(&self) -> Result<ReadyModel, &'static str> {
        self.ready.lock().clone()
    }

    fn set_ready(&self, ready: Result<ReadyModel, &'static str>) {
        metrics::gauge!("toolbus_embedding_ready").set(u8::from(ready.is_ok()));
        *self.ready.lock() = ready;
    }

    pub(super) async fn embed_query(
        &self,
        ready: &ReadyModel,
        query: &str,
    ) -> Result<Vec<f32>, &'static str> {
        let embed = async {
            let _permit = self.queries.acquire().await;
            ready
                .embedder
                .embed(vec![query.to_owned()], Urgency::Interactive)
                .await
                .map(|mut vectors| vectors.remove(0))
        };
        let problem = match timeout(QUERY_TIMEOUT, embed).await {
            Ok(Ok(vector)) if vector.len() == ready.dimensions => {
                return normalize(&vector)
                    .ok_or("the embedding model gave no usable vector for the query");
            }
            Ok(Ok(_)) => OTHER_MODEL,
            Ok(Err(_)) => MODEL_UNAVAILABLE,
            Err(_) => "the embedding model was too slow",
        };
        *self.needs_probe.lock() = true;
        self.poll_interval.wake();
        Err(problem)
    }
}

pub(super) async fn run_embedder(coordinator: &Coordinator) -> Infallible {
    let Some(source) = &coordinator.config.embedding else {
        return std::future::pending().await;
    };
    let index = &coordinator.embeddings;
    let mut retry_delay = MAX_POLL_INTERVAL;
    let mut embedder = None;
    loop {
        let opened = match embedder.clone() {
            Some(opened) => Ok(opened),
            None => Embedder::open(source, coordinator.config.trusted_roots.as_deref())
                .await
                .map(Arc::new),
        };
        let probed = match opened {
            Ok(opened) => probe(embedder.insert(opened)).await,
            Err(error) => Err(error),
        };
        match (probed, &embedder) {
            (Ok(probe), Some(embedder)) => {
                retry_delay = MAX_POLL_INTERVAL;
                embed_until_next_probe(coordinator, embedder, (source.name(), &probe)).await;
            }
            (probed, _) => {
                if let Err(error) = probed {
                    tracing::warn!(
                        %error,
                        "search goes by words alone until the model works"
                    );
                }
                index.set_ready(Err(MODEL_UNAVAILABLE));
                sleep(retry_delay).await;
                retry_delay = (retry_delay * 2).min(if embedder.is_some() {
                    PROBE_INTERVAL
                } else {
                    MAX_RETRY_DELAY
                });
            }
        }
    }
}

async fn probe(embedder: &Embedder) -> Result<Vec<f32>, toolbus_embedding::Error> {
    let vector = embedder
        .embed(vec![PROBE_TEXT.to_owned()], Urgency::Background)
        .await?
        .remove(0);
    Ok(normalize(&vector).unwrap_or_else(|| vec![0.0; vector.len()]))
}

/// Compares two probe vectors. A probe that got no usable vector is all zeros, and only its size is
/// compared.
fn is_same_model(one: &[f32], other: &[f32]) -> bool {
    let is_unknown = [one, other]
        .iter()
        .any(|probe| probe.iter().all(|part| *part == 0.0));
    one.len() == other.len()
        && (is_unknown
            || one.iter().zip(other).map(|(a, b)| a * b).sum::<f32>() >= SAME_MODEL_SIMILARITY)
}

/// Embeds whatever is due, and returns when the model should be probed again.
async fn embed_until_next_probe(
    coordinator: &Coordinator,
    embedder: &Arc<Embedder>,
    model: (&str, &[f32]),
) {
    let index = &coordinator.embeddings;
    let began = Instant::now();
    loop {
        if !jobs::was_busy("embedding", embed_due(coordinator, embedder, model).await) {
            index.poll_interval.wait(false, MAX_POLL_INTERVAL).await;
        }
        if std::mem::take(&mut *index.needs_probe.lock()) || began.elapsed() > PROBE_INTERVAL {
            return;
        }
    }
}

async fn embed_due(
    coordinator: &Coordinator,
    embedder: &Arc<Embedder>,
    (name, probe): (&str, &[f32]),
) -> Result<bool, StoreError> {
    let index = &coordinator.embeddings;
    let store = &coordinator.infra.store;
    let is_holder = jobs::acquire_lease(coordinator, Job::Embed).await;
    let current = models::current(store)
        .await?
        .filter(|model| model.name == name && is_same_model(&model.probe, probe));
    let ready = current.map(|model| ReadyModel {
        embedder: Arc::clone(embedder),
        model: model.id,
        dimensions: probe.len(),
    });
    index.set_ready(ready.clone().ok_or(OTHER_MODEL));
    let model = match ready {
        _ if !is_holder => return Ok(false),
        Some(ready) => ready.model,
        None => {
            tracing::info!(
                model = name,
                dimensions = probe.len(),
                "indexing with a new model"
            );
            return models::switch_to(store, name, probe).await.map(|()| true);
        }
    };
    let tools = vectors::unembedded(store, model, EMBED_BATCH_SIZE).await?;
    let due_intents = intents::unembedded(store, model, EMBED_BATCH_SIZE).await?;
    let texts: Vec<_> = tools
        .iter()
        .map(|tool| tool.text.clone())
        .chain(due_intents.iter().map(|intent| intent.text(store)))
        .collect();
    if texts.is_empty() {
        return Ok(false);
    }
    let Some(mut embedded) =
        jobs::while_leased(coordinator, Job::Embed, embed(embedder, texts, probe))
            .await
            .flatten()
    else {
        *index.needs_probe.lock() = true;
        return Ok(false);
    };
    intents::put_embeddings(store, model, &due_intents, embedded.split_off(tools.len())).await?;
    vectors::put(store, model, &tools, embedded)
        .await
        .map(|()| true)
}

/// Embeds the texts. One that the model refuses gets no vector, and does not hold up the others.
/// Returns `None` if the model itself is failing.
async fn embed(
    embedder: &Embedder,
    texts: Vec<String>,
    expected: &[f32],
) -> Option<Vec<Option<Vec<f32>>>> {
    let try_all = async |texts: Vec<String>| {
        let vectors = embedder.embed(texts, Urgency::Background).await.ok()?;
        vectors
            .iter()
            .all(|each| each.len() == expected.len())
            .then(|| Vec::from_iter(vectors.iter().map(|each| normalize(each))))
    };
    if let Some(vectors) = try_all(texts.clone()).await {
        return Some(vectors);
    }
    let mut vectors = Vec::new();
    for text in texts {
        let mut alone = try_all(vec![text.clone()]).await;
        if alone.is_none() {
            probe(embedder)
                .await
                .ok()
                .filter(|now| is_same_model(now, expected))?;
            alone = try_all(vec![text]).await;
        }
        vectors.push(alone.and_then(|mut one| one.pop()).flatten());
    }
    Some(vectors)
}
