//! The proxy through which one call reaches the network. It checks each host against the call's
//! rules, and each address just before it dials it.
//!
//! It reads only the traffic to a credential's hosts, and tunnels the rest.

pub(super) mod authority;
mod forward;
pub(crate) mod inject;
mod scrub;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::body::Body;
use futures::future::{join_all, pending};
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use toolbus_schemas::Code;
use toolbus_schemas::network::{Host, HostRule, PrivateRule, may_dial};

use self::authority::CertificateAuthority;
use self::forward::Upstream;
use super::port_forward;

pub use inject::CallCredential;
pub(crate) use scrub::Scrubber;

const TLS_HANDSHAKE: u8 = 0x16;
const MAX_CONNECTIONS: usize = 64;
const MAX_DENIALS: usize = 8;
const MAX_ADDRESSES: usize = 8;
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Proxy {
    rules: Vec<HostRule>,
    allow_private: Vec<PrivateRule>,
    /// The credentials that the tool has placeholders for.
    credentials: Mutex<Vec<CallCredential>>,
    authority: Option<Arc<CertificateAuthority>>,
    connections: Arc<Semaphore>,
    denials: Mutex<Vec<Denial>>,
    scrub_count: Arc<AtomicU64>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Denial {
    pub code: Code,
    pub target: String,
    pub reason: String,
}

type Refusal = (StatusCode, String);

/// What must outlive the response to a proxy request.
enum AfterResponse {
    Tunnel(OnUpgrade, HostRule, TcpStream),
    Body { _upstream: Upstream },
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

impl Proxy {
    pub(super) fn new(
        rules: &[HostRule],
        allow_private: &[PrivateRule],
        credentials: &[CallCredential],
        authority: Option<Arc<CertificateAuthority>>,
    ) -> Arc<Self> {
        let proxy = Self {
            rules: rules.to_vec(),
            allow_private: allow_private.to_vec(),
            credentials: Mutex::default(),
            authority,
            connections: Semaphore::new(MAX_CONNECTIONS).into(),
            denials: Mutex::default(),
            scrub_count: Arc::default(),
        };
        proxy.set_credentials(credentials);
        proxy.into()
    }

    /// Replaces the credentials, which is needed because an MCP server outlives an access token.
    pub(super) fn set_credentials(&self, credentials: &[CallCredential]) {
        *self.credentials.lock() = credentials
            .iter()
            .filter(|each| !each.declared.is_exposed())
            .cloned()
            .collect();
    }

    pub(super) fn denials(&self) -> Vec<Denial> {
        self.denials.lock().clone()
    }

    pub(super) fn forget_denials(&self) {
        self.denials.lock().clear();
    }

    /// Returns how often a credential has been scrubbed from a host's response.
    pub(super) fn scrub_count(&self) -> u64 {
        self.scrub_count.load(Ordering::Relaxed)
    }

    /// `listeners` are in the order of [`port_forward::of`]. Dropping this closes every connection.
    pub(super) async fn serve(self: &Arc<Self>, listeners: Vec<OwnedFd>) -> Infallible {
        let forwards = listeners
            .into_iter()
            .zip(port_forward::for_rules(&self.rules));
        let serve = |(listener, (forward, host)): (
            _,
            (toolbus_sandbox_runner::protocol::PortForward, Option<Host>),
        )| {
            self.serve_port(listener, host.map(|host| (host, forward.address.port())))
        };
        join_all(forwards.map(serve)).await;
        pending().await
    }

    async fn serve_port(
        self: &Arc<Self>,
        listener: OwnedFd,
        leads_to: Option<(Host, u16)>,
    ) -> std::io::Result<()> {
        let listener = std::net::TcpListener::from(listener);
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        let mut connections = JoinSet::new();
        loop {
            let Ok((tool, _)) = listener.accept().await else {
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let permit = Arc::clone(&self.connections).acquire_owned().await;
            let proxy = Arc::clone(self);
            let leads_to = leads_to.clone();
            let _ = tool.set_nodelay(true);
            while connections.try_join_next().is_some() {}
            connections.spawn(async move {
                let _permit = permit;
                let Some((host, port)) = leads_to else {
                    return proxy.serve_http_proxy(tool).await;
                };
                let target = HostRule {
                    host,
                    port: Some(port),
                };
                if let Ok(upstream) = proxy.dial(&target).await {
                    proxy.connect(tool, &target, upstream).await;
                }
            });
        }
    }

    async fn serve_http_proxy(&self, tool: TcpStream) {
        let after_response = Mutex::new(None);
        let service = hyper::service::service_fn(|request| async {
            Ok::<_, Infallible>(
                self.handle_request(request, &after_response)
                    .await
                    .unwrap_or_else(refusal_response),
            )
        });
        let _ = http1_server()
            .serve_connection(TokioIo::new(tool), service)
            .with_upgrades()
            .await;
        if let Some(AfterResponse::Tunnel(tool, target, upstream)) = after_response.into_inner()
            && let Ok(tool) = tool.await
        {
            self.connect(TokioIo::new(tool), &target, upstream).await;
        }
    }

    /// Connects the tool to a host. HTTP and HTTPS to a credential's host are relayed request by
    /// request, and anything else is tunnelled.
    async fn connect(&self, tool: impl Stream, target: &HostRule, mut upstream: TcpStream) {
        let mut tool = BufReader::new(tool);
        if let Some(authority) = self
            .authority
            .as_ref()
            .filter(|_| !self.credentials_for(target).is_empty())
        {
            let first = tokio::select! {
                read = tool.fill_buf() => read.ok().and_then(|bytes| bytes.first().copied()),
                // The host never speaks first in HTTP or TLS, so this is some other protocol.
                _ = upstream.readable() => None,
            };
            match first {
                Some(TLS_HANDSHAKE) => {
                    if let Ok(tool) = authority.accept(&target.host, tool).await {
                        self.relay(tool, target, upstream, Some(authority)).await;
                    }
                    return;
                }
                Some(b'A'..=b'Z') => return self.relay(tool, target, upstream, None).await,
                _ => {}
            }
        }
        let _ = copy_bidirectional(&mut tool, &mut upstream).await;
    }

    fn credentials_for(&self, target: &HostRule) -> Vec<CallCredential> {
        self.credentials
            .lock()
            .iter()
            .filter(|each| each.credential.allows_host(target))
            .cloned()
            .collect()
    }

    async fn handle_request(
        &self,
        request: Request<Incoming>,
        after_response: &Mutex<Option<AfterResponse>>,
    ) -> Result<Response<Body>, Refusal> {
        let is_tunnel = request.method() == Method::CONNECT;
        let target = HostRule::of_proxied(request.uri(), is_tunnel).ok_or((
            StatusCode::BAD_REQUEST,
            "this proxy takes http:// URLs, and CONNECT for the rest".to_owned(),
        ))?;
        let stream = self.dial(&target).await?;
        if is_tunnel {
            *after_response.lock() = Some(AfterResponse::Tunnel(
                hyper::upgrade::on(request),
                target,
                stream,
            ));
            return Ok(Response::default());
        }
        let mut upstream = Upstream::open(&target, stream, None).await?;
        let response = self.forward(request, &target, &mut upstream).await;
        *after_response.lock() = Some(AfterResponse::Body {
            _upstream: upstream,
        });
        response
    }

    /// A name is resolved once, so the address that was checked is the one that is dialled.
    async fn dial(&self, target: &HostRule) -> Result<TcpStream, Refusal> {
        if !self.rules.iter().any(|rule| rule.covers(target)) {
            let listed = self
                .rules
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(", ");
            return Err(self.deny(
                Code::NETWORK_DENIED,
                target,
                format!(
                    "{target} is not in the tool's `permissions.network`, which allows only \
                     {listed}"
                ),
            ));
        }
        let unreachable = |why: &dyn std::fmt::Display| {
            (
                StatusCode::BAD_GATEWAY,
                format!("{target} cannot be reached: {why}"),
            )
        };
        let found = timeout(
            DIAL_TIMEOUT,
            lookup_host((target.host.as_str(), target.port.unwrap_or_default())),
        )
        .await;
        let found = found
            .map_err(|timed_out| unreachable(&timed_out))?
            .map_err(|error| unreachable(&error))?;
        let is_allowed =
            |address: &SocketAddr| may_dial(&self.allow_private, target.host.as_str(), *address);
        let mut refusal = None;
        for address in found
            .filter(is_allowed)
            .take(MAX_ADDRESSES)
            .collect::<Vec<_>>()
        {
            match timeout(DIAL_TIMEOUT, TcpStream::connect(address)).await {
                Ok(Ok(stream)) => {
                    return stream
                        .set_nodelay(true)
                        .map(|()| stream)
                        .map_err(|error| unreachable(&error));
                }
                Ok(Err(error)) => refusal = Some(unreachable(&error)),
                Err(timed_out) => refusal = Some(unreachable(&timed_out)),
            }
        }
        Err(refusal.unwrap_or_else(|| {
            self.deny(
                Code::NETWORK_DENIED,
                target,
                format!(
                    "{target} has no public address, and the worker's TOOLBUS_ALLOW_PRIVATE \
                     does not list it"
                ),
            )
        }))
    }

    fn deny(&self, code: Code, target: &HostRule, reason: String) -> Refusal {
        metrics::counter!("toolbus_network_denials_total").increment(1);
        let denial = Denial {
            code,
            target: target.to_string(),
            reason,
        };
        let mut denials = self.denials.lock();
        let refusal = (StatusCode::FORBIDDEN, format!("{code}: {}", denial.reason));
        if denials.len() < MAX_DENIALS && !denials.contains(&denial) {
            denials.push(denial);
        }
        refusal
    }
}

fn http1_server() -> hyper::server::conn::http1::Builder {
    let mut server = hyper::server::conn::http1::Builder::new();
    server
        .preserve_header_case(true)
        .auto_date_header(false)
        .half_close(true);
    server
}

/// The reason is in the status line too, since that is all that most clients show of a refused
/// tunnel.
fn refusal_response((status, reason): Refusal) -> Response<Body> {
    let mut response = Response::new(Body::from(format!("{reason}\n")));
    *response.status_mut() = status;
    if let Ok(phrase) = ReasonPhrase::try_from(reason) {
        response.extensions_mut().insert(phrase);
    }
    response
}
