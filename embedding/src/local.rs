//! Runs a BERT model in this process. A text's vector is the mean of its tokens' vectors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config, DTYPE};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tokenizers::{Tokenizer, TruncationParams};
use tokio::sync::oneshot;

use crate::{Error, Urgency};

pub(crate) const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];
/// A longer text is truncated.
const MOST_TOKENS: usize = 256;
const MOST_THREADS: usize = 4;
#[cfg(target_os = "linux")]
const BACKGROUND_NICENESS: i32 = 10;

type Cause = Box<dyn std::error::Error + Send + Sync>;

pub(crate) struct Local {
    model: BertModel,
    tokenizer: Tokenizer,
    now: ThreadPool,
    background: ThreadPool,
}

impl Local {
    pub(crate) fn load(folder: &Path) -> Result<Self, Error> {
        let load = || -> Result<_, Cause> {
            let [config, tokenizer, weights] =
                FILES.map(|name| std::fs::read(folder.join(name)).map_err(|error| format!("{name}: {error}")));
            let config: Config = serde_json::from_slice(&config?)?;
            let mut tokenizer = Tokenizer::from_bytes(tokenizer?)?;
            let max_length = MOST_TOKENS.min(config.max_position_embeddings);
            tokenizer
                .with_padding(None)
                .with_truncation(Some(TruncationParams { max_length, ..Default::default() }))?;
            let model =
                BertModel::load(VarBuilder::from_buffered_safetensors(weights?, DTYPE, &Device::Cpu)?, &config)?;
            let threads = std::thread::available_parallelism()?.get().min(MOST_THREADS);
            let pool = || ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| "embedding".to_owned());
            Ok(Self {
                model,
                tokenizer,
                now: pool().build()?,
                background: pool().start_handler(|_| give_way()).build()?,
            })
        };
        load().map_err(|cause| Error::of(&format!("load a BERT model from {}", folder.display()), cause))
    }

    pub(crate) async fn embed(self: &Arc<Self>, texts: Vec<String>, urgency: Urgency) -> Result<Vec<Vec<f32>>, Error> {
        let (pool, this) = (if urgency == Urgency::Now { &self.now } else { &self.background }, Arc::clone(self));
        let (done, vectors) = oneshot::channel();
        pool.spawn(move || {
            let all = || texts.par_iter().map(|text| this.embed_one(text)).collect::<Result<Vec<_>, _>>();
            // A panic that reached the pool would end the process.
            if !done.is_closed()
                && let Ok(all) = catch_unwind(AssertUnwindSafe(all))
            {
                let _ = done.send(all);
            }
        });
        vectors.await.map_err(Cause::from).flatten().map_err(|cause| Error::of("embed", cause))
    }

    /// Texts are not batched: on a CPU the padding costs more than batching saves.
    fn embed_one(&self, text: &str) -> Result<Vec<f32>, Cause> {
        let tokens = Tensor::new(self.tokenizer.encode_fast(text, true)?.get_ids(), &Device::Cpu)?.unsqueeze(0)?;
        Ok(self.model.forward(&tokens, &tokens.zeros_like()?, None)?.mean(1)?.squeeze(0)?.to_vec1()?)
    }
}

/// Only Linux has per-thread priorities, so this does nothing elsewhere.
fn give_way() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), BACKGROUND_NICENESS);
}
