//! Outbound HTTP to addresses that a tenant supplied, under the same network rules as tools. Each
//! IP address is checked when it is dialled.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use moka::sync::Cache;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::ACCEPT_ENCODING;
use reqwest::{Client, Method, RequestBuilder, Response};
use toolbus_core::credential::is_secure_transport;
use toolbus_schemas::network::{self, PrivateRule, may_dial};
use url::Url;

const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: usize = 128 * 1024;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// This is shorter than servers commonly keep a connection, because a request on a connection that
/// is just being closed has no known outcome.
const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_CACHED_CLIENTS: u64 = 64;

/// An HTTP client that refuses private addresses, except those that `TOOLBUS_ALLOW_PRIVATE` lists.
#[derive(Clone)]
pub struct EgressClient {
    allow_private: Arc<[PrivateRule]>,
    trusted_roots: Option<Arc<str>>,
    clients: Cache<ClientKind, Client>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ClientKind {
    /// The rules need the port, and a DNS resolver is not told it.
    port: u16,
    has_tls: bool,
    decompresses: bool,
}

/// Why a request failed. No message quotes the URL, which may hold a key.
#[derive(Debug, thiserror::Error)]
pub enum EgressError {
    #[error("has no public address, and TOOLBUS_ALLOW_PRIVATE does not list it")]
    NotPublic,
    /// It is certain that nothing was sent.
    #[error("cannot be reached: {0}")]
    Unreachable(String),
    #[error("broke off: {0}")]
    Interrupted(String),
    #[error("gave more than {0} bytes")]
    TooLarge(usize),
}

impl From<reqwest::Error> for EgressError {
    fn from(error: reqwest::Error) -> Self {
        let error = error.without_url();
        let cause = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source())
            .last()
            .unwrap_or(&error);
        match cause.downcast_ref::<Self>() {
            Some(_) => Self::NotPublic,
            None if error.is_connect() || error.is_builder() => {
                Self::Unreachable(cause.to_string())
            }
            None => Self::Interrupted(cause.to_string()),
        }
    }
}

impl EgressClient {
    /// `trusted_roots` are additional root certificates, as PEM.
    pub fn new(allow_private: Vec<PrivateRule>, trusted_roots: Option<String>) -> Self {
        Self {
            allow_private: allow_private.into(),
            trusted_roots: trusted_roots.map(Into::into),
            clients: Cache::new(MAX_CACHED_CLIENTS),
        }
    }

    /// Starts a request on a pooled connection. The client never follows a redirect or retries.
    /// It asks for an uncompressed reply, and decompresses one that is compressed all the same.
    pub fn request(&self, method: Method, url: &Url) -> Result<RequestBuilder, EgressError> {
        let request = self.start_request(method, url, true)?;
        Ok(request.header(ACCEPT_ENCODING, "identity"))
    }

    /// Like [`Self::request`], but leaves the reply's encoding to the caller.
    pub fn raw_request(&self, method: Method, url: &Url) -> Result<RequestBuilder, EgressError> {
        self.start_request(method, url, false)
    }

    fn start_request(
        &self,
        method: Method,
        url: &Url,
        decompresses: bool,
    ) -> Result<RequestBuilder, EgressError> {
        let target = network::target(url).ok_or_else(|| {
            EgressError::Unreachable("it is no http:// or https:// URL without a user".into())
        })?;
        let port = target.port.unwrap_or_default();
        if target.host.address().is_some_and(|address| {
            !may_dial(
                &self.allow_private,
                target.host.as_str(),
                (address, port).into(),
            )
        }) {
            return Err(EgressError::NotPublic);
        }
        let kind = ClientKind {
            port,
            has_tls: url.scheme() == "https",
            decompresses,
        };
        let client = self.clients.try_get_with(kind, || self.build_client(kind));
        Ok(client
            .map_err(|error| EgressError::Unreachable(error.to_string()))?
            .request(method, url.clone()))
    }

    fn build_client(&self, kind: ClientKind) -> reqwest::Result<Client> {
        let roots = reqwest::Certificate::from_pem_bundle(
            self.trusted_roots.as_deref().unwrap_or_default().as_bytes(),
        )?;
        let client = Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never());
        let client = client
            .gzip(kind.decompresses)
            .deflate(kind.decompresses)
            .no_brotli()
            .no_zstd()
            .user_agent(concat!("toolbus/", env!("CARGO_PKG_VERSION")));
        let client = if kind.has_tls {
            client.tls_certs_merge(roots)
        } else {
            client.tls_certs_only([])
        };
        let resolver = FilteringResolver {
            allow_private: Arc::clone(&self.allow_private),
            port: kind.port,
        };
        client
            .dns_resolver(resolver)
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_CONNECTION_TIMEOUT)
            .build()
    }

    /// Fetches a small text document. The error is the end of a sentence whose subject is the
    /// address.
    pub async fn fetch_document(&self, url: &str) -> Result<String, String> {
        let url = Url::parse(url)
            .ok()
            .filter(is_secure_transport)
            .ok_or("must be an https:// URL")?;
        let get = async {
            let response = self
                .request(Method::GET, &url)?
                .timeout(DOCUMENT_TIMEOUT)
                .send()
                .await?;
            Ok::<_, EgressError>((
                response.status(),
                read_body(response, MAX_DOCUMENT_BYTES).await?,
            ))
        };
        match get.await.map_err(|error| error.to_string())? {
            (status, _) if !status.is_success() => Err(format!("answered {status}")),
            (_, body) => String::from_utf8(body)
                .ok()
                .filter(|text| !text.contains('\0'))
                .ok_or_else(|| "gave no text".into()),
        }
    }
}

pub async fn read_body(mut response: Response, max_bytes: usize) -> Result<Vec<u8>, EgressError> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > max_bytes {
            return Err(EgressError::TooLarge(max_bytes));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

struct FilteringResolver {
    allow_private: Arc<[PrivateRule]>,
    port: u16,
}

impl Resolve for FilteringResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let allow_private = Arc::clone(&self.allow_private);
        let port = self.port;
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), port)).await?;
            let allowed: Vec<SocketAddr> = found
                .filter(|address| may_dial(&allow_private, name.as_str(), *address))
                .collect();
            if allowed.is_empty() {
                Err(EgressError::NotPublic.into())
            } else {
                Ok(Box::new(allowed.into_iter()) as Addrs)
            }
        })
    }
}
