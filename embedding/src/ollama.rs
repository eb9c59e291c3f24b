//! A model that Ollama serves.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use crate::Error;

/// This is long because Ollama loads a model on its first request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_RESPONSE_BYTES: usize = 32 << 20;

pub(crate) struct Ollama {
    client: reqwest::Client,
    url: String,
    model: String,
}

#[derive(Deserialize)]
struct EmbedResponse {
    /// Some servers write a number that is not finite as null.
    embeddings: Vec<Vec<Option<f32>>>,
}

impl Ollama {
    pub(crate) fn new(client: reqwest::Client, url: &str, model: &str) -> Self {
        Self {
            client,
            url: format!("{url}/api/embed"),
            model: model.to_owned(),
        }
    }

    pub(crate) async fn embed(&self, texts: Vec<String>) -> Result<Vec<Vec<f32>>, Error> {
        let action = format!("get embeddings of {} from Ollama", self.model);
        let failed = |error| Error::from_request(&action, error);
        let request = self
            .client
            .post(&self.url)
            .timeout(REQUEST_TIMEOUT)
            .json(&json!({"model": self.model, "input": texts}));
        let mut response = request
            .send()
            .await
            .and_then(reqwest::Response::error_for_status)
            .map_err(failed)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_RESPONSE_BYTES {
                return Err(Error::new(&action, "its answer is over 32 MiB"));
            }
        }
        let EmbedResponse { embeddings } = serde_json::from_slice(&body)
            .map_err(|_| Error::new(&action, "its answer holds no `embeddings`"))?;
        Ok(embeddings
            .iter()
            .map(|vector| vector.iter().map(|part| part.unwrap_or(f32::NAN)).collect())
            .collect())
    }
}
