//! Runs a BERT model in this process. A text's vector is the mean of its tokens' vectors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tokenizers::{Tokenizer, TruncationParams};
use tokio::sync::oneshot;

use crate::bert::{Bert, Config};
use crate::{BoxError, Error, Urgency};

pub(crate) const MODEL_FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];
/// A longer text is truncated.
const MAX_TOKENS: usize = 256;
const MAX_THREADS: usize = 4;
#[cfg(target_os = "linux")]
const BACKGROUND_NICENESS: i32 = 10;

pub(crate) struct LocalModel {
    model: Bert,
    tokenizer: Tokenizer,
    interactive_pool: ThreadPool,
    background_pool: ThreadPool,
}

impl LocalModel {
    pub(crate) fn load(folder: &Path) -> Result<Self, Error> {
        let load = || -> Result<_, BoxError> {
            let [config, tokenizer, weights] = MODEL_FILES.map(|name| {
                std::fs::read(folder.join(name)).map_err(|error| format!("{name}: {error}"))
            });
            let config: Config = serde_json::from_slice(&config?)?;
            let mut tokenizer = str::from_utf8(&tokenizer?)?.parse::<Tokenizer>()?;
            let max_length = MAX_TOKENS.min(config.max_position_embeddings);
            tokenizer
                .with_padding(None)
                .with_truncation(Some(TruncationParams {
                    max_length,
                    ..Default::default()
                }))?;
            let model = Bert::load(&config, &weights?)?;
            let threads = std::thread::available_parallelism()?.get().min(MAX_THREADS);
            let pool = || {
                ThreadPoolBuilder::new()
                    .num_threads(threads)
                    .thread_name(|_| "embedding".to_owned())
            };
            Ok(Self {
                model,
                tokenizer,
                interactive_pool: pool().build()?,
                background_pool: pool().start_handler(|_| lower_thread_priority()).build()?,
            })
        };
        load().map_err(|cause| {
            Error::new(
                &format!("load a BERT model from {}", folder.display()),
                cause,
            )
        })
    }

    pub(crate) async fn embed(
        self: &Arc<Self>,
        texts: Vec<String>,
        urgency: Urgency,
    ) -> Result<Vec<Vec<f32>>, Error> {
        let pool = if urgency == Urgency::Interactive {
            &self.interactive_pool
        } else {
            &self.background_pool
        };
        let this = Arc::clone(self);
        let (done, vectors) = oneshot::channel();
        pool.spawn(move || {
            let all = || {
                texts
                    .par_iter()
                    .map(|text| this.embed_one(text))
                    .collect::<Result<Vec<_>, _>>()
            };
            // A panic that reached the pool would end the process.
            if !done.is_closed()
                && let Ok(all) = catch_unwind(AssertUnwindSafe(all))
            {
                let _ = done.send(all);
            }
        });
        vectors
            .await
            .map_err(BoxError::from)
            .flatten()
            .map_err(|cause| Error::new("embed", cause))
    }

    /// Texts are not batched: on a CPU the padding costs more than batching saves.
    fn embed_one(&self, text: &str) -> Result<Vec<f32>, BoxError> {
        let tokens = self.tokenizer.encode_fast(text, true)?;
        self.model.mean_vector(tokens.get_ids())
    }
}

/// Only Linux has per-thread priorities, so this does nothing elsewhere.
fn lower_thread_priority() {
    #[cfg(target_os = "linux")]
    let _ =
        rustix::process::setpriority_process(Some(rustix::thread::gettid()), BACKGROUND_NICENESS);
}
