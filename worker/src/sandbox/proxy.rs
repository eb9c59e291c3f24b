//! One call's way out. It checks each host against the call's rules, and each address just before it dials it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures::future::{join_all, pending};
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header::{HOST, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use toolbus_schemas::Code;
use toolbus_schemas::network::{Host, HostRule, PrivateRule, may_dial};

use super::doors;

const MOST_CONNECTIONS: usize = 64;
const MOST_DENIALS: usize = 8;
const MOST_ADDRESSES: usize = 8;
const DIAL_DEADLINE: Duration = Duration::from_secs(10);

pub(super) struct Proxy {
    rules: Vec<HostRule>,
    allow_private: Vec<PrivateRule>,
    connections: Arc<Semaphore>,
    denials: Mutex<Vec<Denial>>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Denial {
    pub target: String,
    pub reason: String,
}

type Refusal = (StatusCode, String);

/// What must outlive the answer to a request.
enum Afterwards {
    Tunnel(OnUpgrade, TcpStream),
    Body { _upstream: AbortOnDropHandle<hyper::Result<()>> },
}

impl Proxy {
    pub(super) fn new(rules: &[HostRule], allow_private: &[PrivateRule]) -> Arc<Self> {
        let (rules, allow_private) = (rules.to_vec(), allow_private.to_vec());
        Self { rules, allow_private, connections: Semaphore::new(MOST_CONNECTIONS).into(), denials: Mutex::default() }
            .into()
    }

    pub(super) fn denials(&self) -> Vec<Denial> {
        self.denials.lock().clone()
    }

    /// `listeners` are in the order of [`doors::of`]. Dropping this closes every connection.
    pub(super) async fn serve(self: &Arc<Self>, listeners: Vec<OwnedFd>) -> Infallible {
        let doors = listeners.into_iter().zip(doors::of(&self.rules));
        let serve = |(listener, (door, host)): (_, (toolbus_sandbox_runner::protocol::Door, Option<Host>))| {
            self.serve_door(listener, host.map(|host| (host, door.address.port())))
        };
        join_all(doors.map(serve)).await;
        pending().await
    }

    async fn serve_door(self: &Arc<Self>, listener: OwnedFd, leads_to: Option<(Host, u16)>) -> std::io::Result<()> {
        let listener = std::net::TcpListener::from(listener);
        listener.set_nonblocking(true)?;
        let (listener, mut connections) = (TcpListener::from_std(listener)?, JoinSet::new());
        loop {
            let Ok((mut tool, _)) = listener.accept().await else {
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let (turn, proxy, leads_to) =
                (Arc::clone(&self.connections).acquire_owned().await, Arc::clone(self), leads_to.clone());
            let _ = tool.set_nodelay(true);
            while connections.try_join_next().is_some() {}
            connections.spawn(async move {
                let _turn = turn;
                let Some((host, port)) = leads_to else { return proxy.speak_http(tool).await };
                if let Ok(mut upstream) = proxy.dial(host, port).await {
                    let _ = copy_bidirectional(&mut tool, &mut upstream).await;
                }
            });
        }
    }

    async fn speak_http(&self, tool: TcpStream) {
        let afterwards = Mutex::new(None);
        let service = hyper::service::service_fn(|request| async {
            Ok::<_, Infallible>(self.answer(request, &afterwards).await.unwrap_or_else(refuse))
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        server.preserve_header_case(true).auto_date_header(false).half_close(true);
        let _ = server.serve_connection(TokioIo::new(tool), service).with_upgrades().await;
        if let Some(Afterwards::Tunnel(tool, mut upstream)) = afterwards.into_inner()
            && let Ok(tool) = tool.await
        {
            let _ = copy_bidirectional(&mut TokioIo::new(tool), &mut upstream).await;
        }
    }

    async fn answer(
        &self,
        mut request: Request<Incoming>,
        afterwards: &Mutex<Option<Afterwards>>,
    ) -> Result<Response<Body>, Refusal> {
        let (uri, is_tunnel) = (request.uri().clone(), request.method() == Method::CONNECT);
        let host = uri.host().and_then(Host::exact).filter(|_| is_tunnel || uri.scheme_str() == Some("http"));
        let host = host
            .ok_or((StatusCode::BAD_REQUEST, "this proxy takes http:// URLs, and CONNECT for the rest".to_owned()))?;
        let upstream = self.dial(host, uri.port_u16().unwrap_or(if is_tunnel { 443 } else { 80 })).await?;
        if is_tunnel {
            *afterwards.lock() = Some(Afterwards::Tunnel(hyper::upgrade::on(request), upstream));
            return Ok(Response::default());
        }
        // Otherwise the header could pick another site at the same address.
        let authority = uri.authority().and_then(|authority| authority.as_str().rsplit('@').next());
        if let Some(authority) = authority.and_then(|text| HeaderValue::from_str(text).ok()) {
            request.headers_mut().insert(HOST, authority);
        }
        ["proxy-connection", "proxy-authorization"].into_iter().for_each(|name| _ = request.headers_mut().remove(name));
        *request.uri_mut() = uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        let broken = |error| (StatusCode::BAD_GATEWAY, format!("the host gave no usable answer: {error}"));
        let handshake =
            hyper::client::conn::http1::Builder::new().preserve_header_case(true).handshake(TokioIo::new(upstream));
        let (mut sender, connection) = handshake.await.map_err(broken)?;
        *afterwards.lock() = Some(Afterwards::Body { _upstream: AbortOnDropHandle::new(tokio::spawn(connection)) });
        Ok(sender.send_request(request).await.map_err(broken)?.map(Body::new))
    }

    /// A name is resolved once, so the address that was checked is the one that is dialled.
    async fn dial(&self, host: Host, port: u16) -> Result<TcpStream, Refusal> {
        let target = HostRule { host, port: Some(port) };
        if !self.rules.iter().any(|rule| rule.covers(&target)) {
            let listed = self.rules.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            return Err(self.deny(
                &target,
                format!("{target} is not in the tool's `permissions.network`, which allows only {listed}"),
            ));
        }
        let unreachable =
            |why: &dyn std::fmt::Display| (StatusCode::BAD_GATEWAY, format!("{target} cannot be reached: {why}"));
        let found = timeout(DIAL_DEADLINE, lookup_host((target.host.as_str(), port))).await;
        let found = found.map_err(|late| unreachable(&late))?.map_err(|error| unreachable(&error))?;
        let is_allowed = |address: &SocketAddr| may_dial(&self.allow_private, target.host.as_str(), *address);
        let mut refusal = None;
        for address in found.filter(is_allowed).take(MOST_ADDRESSES).collect::<Vec<_>>() {
            match timeout(DIAL_DEADLINE, TcpStream::connect(address)).await {
                Ok(Ok(stream)) => {
                    return stream.set_nodelay(true).map(|()| stream).map_err(|error| unreachable(&error));
                }
                Ok(Err(error)) => refusal = Some(unreachable(&error)),
                Err(late) => refusal = Some(unreachable(&late)),
            }
        }
        Err(refusal.unwrap_or_else(|| {
            self.deny(
                &target,
                format!("{target} has no public address, and the worker's TOOLBUS_ALLOW_PRIVATE does not list it"),
            )
        }))
    }

    fn deny(&self, target: &HostRule, reason: String) -> Refusal {
        metrics::counter!("toolbus_network_denials_total").increment(1);
        let (denial, mut denials) = (Denial { target: target.to_string(), reason }, self.denials.lock());
        let refusal = (StatusCode::FORBIDDEN, format!("{}: {}", Code::NETWORK_DENIED, denial.reason));
        if denials.len() < MOST_DENIALS && !denials.contains(&denial) {
            denials.push(denial);
        }
        refusal
    }
}

/// The reason is in the status line too, since that is all that most clients show of a refused tunnel.
fn refuse((status, reason): Refusal) -> Response<Body> {
    let mut response = Response::new(Body::from(format!("{reason}\n")));
    *response.status_mut() = status;
    if let Ok(phrase) = ReasonPhrase::try_from(reason) {
        response.extensions_mut().insert(phrase);
    }
    response
}
