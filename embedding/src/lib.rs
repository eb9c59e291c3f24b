//! Turns text into vectors, with a model in this process or with Ollama. It knows nothing of tools.

mod bert;
mod hub;
mod local;
mod ollama;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use self::local::LocalModel;
use self::ollama::Ollama;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// pgvector stores no more dimensions than this.
const MAX_DIMENSIONS: usize = 16_000;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Where the model is. It has no `Debug`, since a URL may hold a password.
#[derive(Clone)]
pub enum ModelSource {
    /// `model` is a folder, or else a name on the hub, which is fetched once into `cache`.
    Local {
        model: String,
        hub_url: String,
        cache: PathBuf,
    },
    Ollama {
        url: String,
        model: String,
    },
}

impl ModelSource {
    /// Returns the model's name. A folder's path is left out, since every caller can see the name.
    pub fn name(&self) -> &str {
        match self {
            Self::Local { model, .. } if hub::is_model_name(model) => model,
            Self::Local { model, .. } => Path::new(model)
                .file_name()
                .and_then(|name| name.to_str())
                .unwrap_or("local"),
            Self::Ollama { model, .. } => model,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn new(action: &str, cause: impl std::fmt::Display) -> Self {
        Self(format!("cannot {action}: {cause}"))
    }

    /// Describes a failed request without its URL, which may hold a password.
    fn from_request(action: &str, error: reqwest::Error) -> Self {
        let error = error.without_url();
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| {
            error.source()
        });
        Self::new(
            action,
            causes.last().map(ToString::to_string).unwrap_or_default(),
        )
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    /// A caller is waiting for the result.
    Interactive,
    /// The work runs at a lower priority than the rest of the process.
    Background,
}

pub struct Embedder(Backend);

enum Backend {
    Local(Arc<LocalModel>),
    Ollama(Ollama),
}

impl Embedder {
    /// Loads or connects to the model. `trusted_roots` holds extra root certificates, in PEM.
    pub async fn open(source: &ModelSource, trusted_roots: Option<&str>) -> Result<Self, Error> {
        Ok(Self(match source {
            ModelSource::Ollama { url, model } => {
                Backend::Ollama(Ollama::new(http_client(url, trusted_roots)?, url, model))
            }
            ModelSource::Local {
                model,
                hub_url,
                cache,
            } => {
                let folder = match hub::is_model_name(model) && !Path::new(model).is_dir() {
                    true => {
                        hub::fetch(
                            || http_client(hub_url, trusted_roots),
                            hub_url,
                            model,
                            cache,
                        )
                        .await?
                    }
                    false => model.into(),
                };
                let loaded = tokio::task::spawn_blocking(move || LocalModel::load(&folder)).await;
                Backend::Local(
                    loaded
                        .map_err(|error| Error::new("load the model", error))??
                        .into(),
                )
            }
        }))
    }

    /// Returns one vector for each text, as the model gave it. Pass each through [`normalize`]
    /// before comparing it.
    pub async fn embed(
        &self,
        texts: Vec<String>,
        urgency: Urgency,
    ) -> Result<Vec<Vec<f32>>, Error> {
        let count = texts.len();
        let vectors = match &self.0 {
            Backend::Local(local) => local.embed(texts, urgency).await?,
            Backend::Ollama(ollama) => ollama.embed(texts).await?,
        };
        if vectors.len() != count
            || !vectors
                .iter()
                .all(|each| (1..=MAX_DIMENSIONS).contains(&each.len()))
        {
            return Err(Error(format!(
                "the model must give one vector of 1 to {MAX_DIMENSIONS} numbers for each text"
            )));
        }
        Ok(vectors)
    }
}

/// Scales a vector to length 1. Returns `None` for a zero or non-finite vector, which would make
/// every score NaN.
pub fn normalize(vector: &[f32]) -> Option<Vec<f32>> {
    let length = vector
        .iter()
        .map(|part| f64::from(*part).powi(2))
        .sum::<f64>()
        .sqrt();
    length.is_normal().then(|| {
        vector
            .iter()
            .map(|part| (f64::from(*part) / length) as f32)
            .collect()
    })
}

fn http_client(url: &str, trusted_roots: Option<&str>) -> Result<reqwest::Client, Error> {
    let failed = |error| Error::from_request("make an HTTP client", error);
    let roots = trusted_roots
        .map(|pem| reqwest::Certificate::from_pem_bundle(pem.as_bytes()))
        .transpose();
    let roots = roots.map_err(failed)?.unwrap_or_default();
    let client = reqwest::Client::builder();
    // Plain HTTP is meant for a nearby server, so it skips the proxy, and must work on a machine
    // with no root certificates.
    let client = if url.starts_with("http:") {
        client.no_proxy().tls_certs_only(roots)
    } else {
        client.tls_certs_merge(roots)
    };
    client
        .connect_timeout(CONNECT_TIMEOUT)
        .build()
        .map_err(failed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_finite_vector_with_a_direction_is_kept() {
        assert_eq!(normalize(&[3.0, -4.0]), Some(vec![0.6, -0.8]));
        assert_eq!(normalize(&[f32::MAX, 0.0]), Some(vec![1.0, 0.0]));
        for vector in [
            &[0.0, 0.0][..],
            &[],
            &[1.0, f32::NAN],
            &[1.0, f32::INFINITY],
        ] {
            assert_eq!(normalize(vector), None, "{vector:?}");
        }
    }
}
