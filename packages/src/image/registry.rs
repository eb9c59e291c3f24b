//! The pulling half of the OCI distribution protocol. The `oci-client` crate is not used because it
//! follows redirects and token realms without asking anybody.

use std::path::Path;
use std::time::{Duration, Instant};

use rattler_digest::Sha256;
use rattler_digest::digest::Digest as _;
use reqwest::header::{HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Response, StatusCode};
use serde::Deserialize;
use tokio::io::{AsyncWriteExt, BufWriter};
use url::Url;

use super::credentials;
use super::dial::{self, DialRule, Dialler, registry_error};
use super::manifest::{Descriptor, MAX_DOCUMENT_BYTES};
use super::reference::{DOCKER_HUB, Digest, Repository};
use crate::{Error, Result};

const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(60);
const IMAGE_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// A client for one repository, which lives as long as it takes to pin or to fetch one image.
pub(super) struct Registry {
    repository: Repository,
    base: Url,
    dialler: Dialler,
    password: Option<HeaderValue>,
    authorization: Option<HeaderValue>,
    deadline: Instant,
}

impl Registry {
    pub async fn new(repository: &Repository, may_dial: &DialRule) -> Result<Self> {
        let host = if repository.host == DOCKER_HUB {
            "registry-1.docker.io"
        } else {
            &repository.host
        };
        let base = |scheme| {
            Url::parse(&format!("{scheme}://{host}/v2/{}/", repository.name)).map_err(bad_address)
        };
        let is_local = dial::is_loopback(&base("https")?);
        Ok(Self {
            repository: repository.clone(),
            base: base(if is_local { "http" } else { "https" })?,
            dialler: Dialler::new(may_dial, is_local),
            password: credentials::for_host(&repository.host).await?,
            authorization: None,
            deadline: Instant::now() + IMAGE_TIMEOUT,
        })
    }

    pub async fn manifest(&mut self, tag_or_digest: &str) -> Result<Vec<u8>> {
        let deadline = Instant::now() + DOCUMENT_TIMEOUT;
        read_document(
            self.get("manifests", tag_or_digest, MANIFEST_TYPES, deadline)
                .await?,
        )
        .await
    }

    pub async fn small_blob(&mut self, blob: &Descriptor) -> Result<Vec<u8>> {
        let deadline = Instant::now() + DOCUMENT_TIMEOUT;
        let bytes = read_document(
            self.get("blobs", blob.digest.as_str(), "*/*", deadline)
                .await?,
        )
        .await?;
        blob.digest.check(&Digest::of(&bytes))?;
        Ok(bytes)
    }

    pub async fn download(&mut self, blob: &Descriptor, path: &Path) -> Result<()> {
        let mut response = self
            .get("blobs", blob.digest.as_str(), "*/*", self.deadline)
            .await?;
        let mut file = BufWriter::with_capacity(
            1 << 20,
            tokio::fs::File::create(path)
                .await
                .map_err(Error::file(path))?,
        );
        let mut hash = Sha256::new();
        let mut left = blob.size;
        while let Some(chunk) = response.chunk().await.map_err(registry_error)? {
            let too_long =
                || Error::BadImage(format!("{} is longer than its manifest says", blob.digest));
            left = left.checked_sub(chunk.len() as u64).ok_or_else(too_long)?;
            hash.update(&chunk);
            file.write_all(&chunk).await.map_err(Error::file(path))?;
        }
        file.flush().await.map_err(Error::file(path))?;
        blob.digest.check(&hash.finalize().into())
    }

    async fn get(
        &mut self,
        kind: &str,
        name: &str,
        accept: &str,
        deadline: Instant,
    ) -> Result<Response> {
        let url = self
            .base
            .join(&format!("{kind}/{name}"))
            .map_err(bad_address)?;
        let mut response = self
            .dialler
            .get(&url, accept, self.authorization.as_ref(), deadline)
            .await?;
        // Only the registry may say where its password goes, not a host that it redirected to.
        if response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == url.origin()
        {
            self.authorization = self.answer_challenge(&response).await?;
            response = self
                .dialler
                .get(&url, accept, self.authorization.as_ref(), deadline)
                .await?;
        }
        self.check_status(response, name)
    }

    /// Returns the credentials for a registry that has refused a request: a token if it names a
    /// token service, and otherwise the password.
    async fn answer_challenge(&mut self, refusal: &Response) -> Result<Option<HeaderValue>> {
        #[derive(Deserialize)]
        struct TokenResponse {
            token: Option<String>,
            access_token: Option<String>,
        }
        let Some(url) = self.token_url(refusal) else {
            return Ok(self.password.clone());
        };
        let deadline = Instant::now() + DOCUMENT_TIMEOUT;
        let response = self
            .dialler
            .get(&url, "application/json", self.password.as_ref(), deadline)
            .await?;
        let json = read_document(self.check_status(response, "a token")?).await?;
        let token = serde_json::from_slice(&json)
            .ok()
            .and_then(|response: TokenResponse| response.token.or(response.access_token));
        let header = token.and_then(|token| credentials::header("Bearer", &token));
        header
            .map(Some)
            .ok_or_else(|| Error::Registry("its token service sent no token".into()))
    }

    fn token_url(&self, refusal: &Response) -> Option<Url> {
        let challenge = (refusal.headers().get_all(WWW_AUTHENTICATE).iter())
            .filter_map(|value| http_auth::parse_challenges(value.to_str().ok()?).ok())
            .flatten()
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
        let parameter = |wanted: &str| {
            let (_, value) = challenge
                .params
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
            Some(value.to_unescaped())
        };
        let mut url = Url::parse(&parameter("realm")?).ok()?;
        url.query_pairs_mut()
            .extend_pairs(parameter("service").map(|service| ("service", service)))
            .append_pair(
                "scope",
                &format!("repository:{}:pull", self.repository.name),
            );
        Some(url)
    }

    fn check_status(&self, response: Response, what: &str) -> Result<Response> {
        let status = response.status();
        let answer = format!(
            "{} answered {status} when asked for {what}",
            self.repository
        );
        match status {
            StatusCode::OK => Ok(response),
            StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => {
                Err(Error::Registry(answer.into()))
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(Error::BadImage(format!(
                "{answer}; it does not exist, or needs TOOLBUS_REGISTRY_AUTH_FILE"
            ))),
            _ if status.is_client_error() => Err(Error::BadImage(answer)),
            _ => Err(Error::Registry(answer.into())),
        }
    }
}

async fn read_document(mut response: Response) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(registry_error)? {
        if (bytes.len() + chunk.len()) as u64 > MAX_DOCUMENT_BYTES {
            return Err(Error::BadImage(format!(
                "the registry sent over {} MiB of JSON",
                MAX_DOCUMENT_BYTES >> 20
            )));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

fn bad_address(error: url::ParseError) -> Error {
    Error::BadImage(format!("its address is malformed: {error}"))
}
