//! The only way that a request reaches a registry, its token service or the target of a redirect.
//! Names are resolved here and the client gets only the addresses that passed the rule, so it
//! cannot dial others.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderValue, LOCATION};
use reqwest::{Client, Response, redirect};
use url::{Host, Origin, Url};

use crate::{Error, Result, channel};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 5;

/// Whether an address may be dialled for an image. It gets the host, without port or brackets, and
/// each address that the host stands for: the registry's, its token service's and those of every
/// redirect.
pub type DialRule = Arc<dyn Fn(&str, SocketAddr) -> bool + Send + Sync>;

pub(super) struct Dialler {
    may_dial: DialRule,
    /// Whether the registry is on loopback. Only such a registry may redirect to plain HTTP.
    is_local: bool,
    clients: HashMap<Origin, Client>,
}

impl Dialler {
    pub fn new(may_dial: &DialRule, is_local: bool) -> Self {
        Self {
            may_dial: Arc::clone(may_dial),
            is_local,
            clients: HashMap::new(),
        }
    }

    /// Follows redirects, and shows `authorization` only to the origin of `url`. The deadline
    /// covers the body too.
    pub async fn get(
        &mut self,
        url: &Url,
        accept: &str,
        authorization: Option<&HeaderValue>,
        deadline: Instant,
    ) -> Result<Response> {
        let mut next = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self
                .client(&next)
                .await?
                .get(next.clone())
                .header(ACCEPT, accept);
            if let Some(value) = authorization.filter(|_| next.origin() == url.origin()) {
                request = request.header(AUTHORIZATION, value);
            }
            let request = request.timeout(deadline.saturating_duration_since(Instant::now()));
            let response = request.send().await.map_err(registry_error)?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            let location = response
                .headers()
                .get(LOCATION)
                .and_then(|value| next.join(value.to_str().ok()?).ok());
            next = location.ok_or_else(|| Error::Registry("it redirected to nowhere".into()))?;
        }
        Err(Error::Registry("it redirected too often".into()))
    }

    async fn client(&mut self, url: &Url) -> Result<Client> {
        let is_secure =
            url.scheme() == "https" || url.scheme() == "http" && self.is_local && is_loopback(url);
        let (true, Some(host), Some(port)) =
            (is_secure, url.host_str(), url.port_or_known_default())
        else {
            return Err(Error::bad_image(
                "its registry points to an address without HTTPS",
            ));
        };
        if let Some(client) = self.clients.get(&url.origin()) {
            return Ok(client.clone());
        }
        let host = host.trim_matches(['[', ']']);
        let found =
            match tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((host, port))).await
            {
                Ok(Ok(found)) => found,
                Ok(Err(error)) => {
                    return Err(Error::Registry(
                        format!("could not look up {host}: {error}").into(),
                    ));
                }
                Err(_) => {
                    return Err(Error::Registry(
                        format!("looking up {host} took too long").into(),
                    ));
                }
            };
        let allowed: Vec<_> = found
            .filter(|address| {
                (address.ip().is_loopback() || !is_loopback(url)) && (self.may_dial)(host, *address)
            })
            .collect();
        if allowed.is_empty() {
            return Err(Error::Denied {
                host: host.to_owned(),
                port,
            });
        }
        let mut builder = channel::builder()
            .redirect(redirect::Policy::none())
            .resolve_to_addrs(host, &allowed);
        if is_loopback(url) {
            builder = builder.no_proxy();
        }
        // Do not decompress: a digest covers the bytes as they are stored.
        let client = builder
            .no_gzip()
            .no_zstd()
            .no_brotli()
            .no_deflate()
            .build()
            .map_err(registry_error)?;
        self.clients.insert(url.origin(), client.clone());
        Ok(client)
    }
}

pub(super) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// Wraps an error without its URL, since the URL of a redirect is often signed.
pub(super) fn registry_error(error: reqwest::Error) -> Error {
    Error::Registry(error.without_url().into())
}
