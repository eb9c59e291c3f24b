//! This coordinator's embedding model: checks that its vectors are comparable with the stored ones, and embeds new texts. The coordinator that holds the embedding job's lease decides which model the index uses.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use toolbus_embedding::{Embedder, Urgency, unit};
use toolbus_infra::postgres::StoreError;
use toolbus_schemas::api::Job;

use super::sql::intents;
use super::sql::search::{models, vectors};
use crate::poll_interval::Rhythm;
use crate::{Coordinator, jobs};

const PROBE: &str = "Find a tool that reads a file, sends a message or looks up the weather.";
const PROBE_EVERY: Duration = Duration::from_secs(30);
/// On any processor, one model gives vectors at least this similar for the same text.
const SAME_MODEL: f32 = 0.99;
const TEXTS_AT_ONCE: i64 = 32;
const QUERIES_AT_ONCE: usize = 8;
const QUERY_DEADLINE: Duration = Duration::from_secs(5);
const SLOWEST: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_mins(5);

const NONE_SET: &str = "no embedding model is set";
const LOADING: &str = "the embedding model is loading";
const MISSING: &str = "the embedding model is unavailable, and the coordinator's log says why";
const OTHER_MODEL: &str = "the index is of another embedding model";

pub(crate) struct Meaning {
    /// The usable model, or the reason why there is none.
    ready: Mutex<Result<Ready, &'static str>>,
    queries: Semaphore,
    /// Set when embedding has failed or has given a vector of another size.
    is_doubted: Mutex<bool>,
    pub(super) rhythm: Rhythm,
}

#[derive(Clone)]
pub(super) struct Ready {
    embedder: Arc<Embedder>,
    pub model: i32,
    pub dimensions: usize,
}

impl Meaning {
    pub(crate) fn new(has_model: bool) -> Self {
        let ready = Mutex::new(Err(if has_model { LOADING } else { NONE_SET }));
        Self { ready, queries: Semaphore::new(QUERIES_AT_ONCE), is_doubted: false.into(), rhythm: Rhythm::default() }
    }

    pub(super) fn ready(&self) -> Result<Ready, &'static str> {
        self.ready.lock().clone()
    }

    fn set(&self, ready: Result<Ready, &'static str>) {
        metrics::gauge!("toolbus_embedding_ready").set(u8::from(ready.is_ok()));
        *self.ready.lock() = ready;
    }

    pub(super) async fn of_query(&self, ready: &Ready, query: &str) -> Result<Vec<f32>, &'static str> {
        let embed = async {
            let _turn = self.queries.acquire().await;
            ready.embedder.embed(vec![query.to_owned()], Urgency::Now).await.map(|mut vectors| vectors.remove(0))
        };
        let problem = match timeout(QUERY_DEADLINE, embed).await {
            Ok(Ok(vector)) if vector.len() == ready.dimensions => {
                return unit(&vector).ok_or("the embedding model gave no usable vector for the query");
            }
            Ok(Ok(_)) => OTHER_MODEL,
            Ok(Err(_)) => MISSING,
            Err(_) => "the embedding model was too slow",
        };
        *self.is_doubted.lock() = true;
        self.rhythm.nudge();
        Err(problem)
    }
}

pub(super) async fn keep_embedding(coordinator: &Coordinator) -> Infallible {
    let Some(source) = &coordinator.config.embedding else { return std::future::pending().await };
    let (meaning, mut pause, mut embedder) = (&coordinator.meaning, SLOWEST, None);
    loop {
        let opened = match embedder.clone() {
            Some(opened) => Ok(opened),
            None => Embedder::open(source, coordinator.config.trusted_roots.as_deref()).await.map(Arc::new),
        };
        let probed = match opened {
            Ok(opened) => probe(embedder.insert(opened)).await,
            Err(error) => Err(error),
        };
        match (probed, &embedder) {
            (Ok(probe), Some(embedder)) => {
                pause = SLOWEST;
                work(coordinator, embedder, (source.name(), &probe)).await;
            }
            (probed, _) => {
                probed
                    .err()
                    .inspect(|error| tracing::warn!(%error, "search goes by words alone until the model works"));
                meaning.set(Err(MISSING));
                sleep(pause).await;
                pause = (pause * 2).min(if embedder.is_some() { PROBE_EVERY } else { LONGEST_RETRY });
            }
        }
    }
}

async fn probe(embedder: &Embedder) -> Result<Vec<f32>, toolbus_embedding::Error> {
    let vector = embedder.embed(vec![PROBE.to_owned()], Urgency::Background).await?.remove(0);
    Ok(unit(&vector).unwrap_or_else(|| vec![0.0; vector.len()]))
}

/// Compares two probe vectors. A probe that got no usable vector is all zeros, and only its size is compared.
fn is_same(one: &[f32], other: &[f32]) -> bool {
    let is_unknown = [one, other].iter().any(|probe| probe.iter().all(|part| *part == 0.0));
    one.len() == other.len() && (is_unknown || one.iter().zip(other).map(|(a, b)| a * b).sum::<f32>() >= SAME_MODEL)
}

/// Embeds whatever is due, and returns when the model should be probed again.
async fn work(coordinator: &Coordinator, embedder: &Arc<Embedder>, model: (&str, &[f32])) {
    let (meaning, began) = (&coordinator.meaning, Instant::now());
    loop {
        if !jobs::was_busy("embedding", pass(coordinator, embedder, model).await) {
            meaning.rhythm.rest(false, SLOWEST).await;
        }
        if std::mem::take(&mut *meaning.is_doubted.lock()) || began.elapsed() > PROBE_EVERY {
            return;
        }
    }
}

async fn pass(
    coordinator: &Coordinator,
    embedder: &Arc<Embedder>,
    (name, probe): (&str, &[f32]),
) -> Result<bool, StoreError> {
    let (meaning, store) = (&coordinator.meaning, &coordinator.backplane.store);
    let is_holder = jobs::hold(coordinator, Job::Embed).await;
    let current = models::current(store).await?.filter(|model| model.name == name && is_same(&model.probe, probe));
    let ready = current.map(|model| Ready { embedder: Arc::clone(embedder), model: model.id, dimensions: probe.len() });
    meaning.set(ready.clone().ok_or(OTHER_MODEL));
    let model = match ready {
        _ if !is_holder => return Ok(false),
        Some(ready) => ready.model,
        None => {
            tracing::info!(model = name, dimensions = probe.len(), "indexing with a new model");
            return models::adopt(store, name, probe).await.map(|()| true);
        }
    };
    let (tools, taught) =
        (vectors::due(store, model, TEXTS_AT_ONCE).await?, intents::due(store, model, TEXTS_AT_ONCE).await?);
    let texts: Vec<_> =
        tools.iter().map(|tool| tool.text.clone()).chain(taught.iter().map(|intent| intent.text(store))).collect();
    if texts.is_empty() {
        return Ok(false);
    }
    let Some(mut embedded) = jobs::while_held(coordinator, Job::Embed, embed(embedder, texts, probe)).await.flatten()
    else {
        *meaning.is_doubted.lock() = true;
        return Ok(false);
    };
    intents::teach(store, model, &taught, embedded.split_off(tools.len())).await?;
    vectors::put(store, model, &tools, embedded).await.map(|()| true)
}

/// Embeds the texts. One that the model refuses gets no vector, and does not hold up the others. Returns `None` if the model itself is failing.
async fn embed(embedder: &Embedder, texts: Vec<String>, expected: &[f32]) -> Option<Vec<Option<Vec<f32>>>> {
    let try_all = async |texts: Vec<String>| {
        let vectors = embedder.embed(texts, Urgency::Background).await.ok()?;
        vectors
            .iter()
            .all(|each| each.len() == expected.len())
            .then(|| Vec::from_iter(vectors.iter().map(|each| unit(each))))
    };
    if let Some(vectors) = try_all(texts.clone()).await {
        return Some(vectors);
    }
    let mut vectors = Vec::new();
    for text in texts {
        let mut alone = try_all(vec![text.clone()]).await;
        if alone.is_none() {
            probe(embedder).await.ok().filter(|now| is_same(now, expected))?;
            alone = try_all(vec![text]).await;
        }
        vectors.push(alone.and_then(|mut one| one.pop()).flatten());
    }
    Some(vectors)
}
