//! Fetches a small document from an address that a tenant gave, under the rules that hold for tools.

use std::net::SocketAddr;
use std::time::Duration;

use toolbus_schemas::network::{PrivateRule, may_dial};
use url::Url;

const DEADLINE: Duration = Duration::from_secs(5);
const DOCUMENT_BYTES: usize = 128 * 1024;

#[derive(Clone)]
pub struct Outside {
    pub allow_private: Vec<PrivateRule>,
    /// More trusted roots, as PEM.
    pub trusted_roots: Option<String>,
}

impl Outside {
    /// Follows no redirect. The error completes a sentence about the address.
    pub async fn fetch(&self, url: &str) -> Result<String, String> {
        let url = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme())).ok_or("is not a URL")?;
        tokio::time::timeout(DEADLINE, self.get(url)).await.map_err(|_| "did not answer in time")?
    }

    async fn get(&self, url: Url) -> Result<String, String> {
        let failed = |error: reqwest::Error| format!("cannot be fetched: {}", error.without_url());
        let (host, is_plain) = (url.host_str().unwrap_or_default().trim_matches(['[', ']']), url.scheme() == "http");
        let found = tokio::net::lookup_host((host, url.port_or_known_default().unwrap_or_default())).await;
        let found = found.map_err(|error| format!("cannot be looked up: {error}"))?;
        let allowed: Vec<SocketAddr> = found.filter(|address| may_dial(&self.allow_private, host, *address)).collect();
        if allowed.is_empty() {
            return Err("has no public address, and TOOLBUS_ALLOW_PRIVATE does not list it".into());
        }
        if !url.username().is_empty() || is_plain && !allowed.iter().all(|address| address.ip().is_loopback()) {
            return Err("must use HTTPS, and hold no password".into());
        }
        let roots = reqwest::Certificate::from_pem_bundle(self.trusted_roots.as_deref().unwrap_or_default().as_bytes());
        let client = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        let client = if is_plain { client.tls_certs_only([]) } else { client.tls_certs_merge(roots.map_err(failed)?) };
        let client = client.resolve_to_addrs(host, &allowed).build().map_err(failed)?;
        let (mut response, mut body) = (client.get(url.clone()).send().await.map_err(failed)?, Vec::new());
        if !response.status().is_success() {
            return Err(format!("answered {}", response.status()));
        }
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            body.extend_from_slice(&chunk);
            if body.len() > DOCUMENT_BYTES {
                return Err(format!("gave more than {DOCUMENT_BYTES} bytes"));
            }
        }
        String::from_utf8(body).ok().filter(|text| !text.contains('\0')).ok_or_else(|| "gave no text".into())
    }
}
