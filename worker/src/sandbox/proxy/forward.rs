//! Forwards a tool's HTTP requests to one host. Credentials are injected into requests, and
//! scrubbed from responses.

use std::convert::Infallible;
use std::fmt::Display;

use axum::body::Body;
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::header::{ACCEPT_ENCODING, CONTENT_ENCODING, HOST, HeaderValue, UPGRADE};
use hyper::{Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;
use toolbus_schemas::Code;
use toolbus_schemas::network::HostRule;

use super::authority::CertificateAuthority;
use super::{Proxy, Refusal, Scrubber, Stream, http1_server, refusal_response};

/// One connection to a host, which ends when this is dropped.
pub(super) struct Upstream {
    sender: SendRequest<Incoming>,
    is_tls: bool,
    is_loopback: bool,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

impl Upstream {
    pub(super) async fn open(
        target: &HostRule,
        stream: TcpStream,
        tls: Option<&CertificateAuthority>,
    ) -> Result<Self, Refusal> {
        let is_loopback = stream
            .peer_addr()
            .is_ok_and(|address| address.ip().is_loopback());
        let stream: Box<dyn Stream> = match tls {
            Some(authority) => Box::new(
                authority
                    .connect(&target.host, stream)
                    .await
                    .map_err(bad_gateway)?,
            ),
            None => Box::new(stream),
        };
        let (sender, connection) = Builder::new()
            .preserve_header_case(true)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(bad_gateway)?;
        Ok(Self {
            sender,
            is_tls: tls.is_some(),
            is_loopback,
            _connection: AbortOnDropHandle::new(tokio::spawn(connection)),
        })
    }
}

impl Proxy {
    /// Serves every request on one of the tool's connections.
    pub(super) async fn relay(
        &self,
        tool: impl Stream,
        target: &HostRule,
        first: TcpStream,
        tls: Option<&CertificateAuthority>,
    ) {
        let link = Mutex::new((Some(first), None::<Upstream>));
        let forward_one = async |request| {
            let (unused, kept) = &mut *link.lock().await;
            if let Some(upstream) = kept
                && upstream.sender.ready().await.is_ok()
            {
                return self.forward(request, target, upstream).await;
            }
            let stream = match unused.take() {
                Some(stream) => stream,
                None => self.dial(target).await?,
            };
            self.forward(
                request,
                target,
                kept.insert(Upstream::open(target, stream, tls).await?),
            )
            .await
        };
        let service = hyper::service::service_fn(|request| async {
            Ok::<_, Infallible>(forward_one(request).await.unwrap_or_else(refusal_response))
        });
        let _ = http1_server()
            .serve_connection(TokioIo::new(tool), service)
            .await;
    }

    pub(super) async fn forward(
        &self,
        mut request: Request<Incoming>,
        target: &HostRule,
        upstream: &mut Upstream,
    ) -> Result<Response<Body>, Refusal> {
        // The Host header is replaced, or the tool could use it to pick another site at the same
        // address.
        let authority = target.to_string();
        let authority = authority
            .strip_suffix(if upstream.is_tls { ":443" } else { ":80" })
            .unwrap_or(&authority);
        request
            .headers_mut()
            .insert(HOST, HeaderValue::from_str(authority).map_err(bad_gateway)?);
        for name in ["proxy-connection", "proxy-authorization"] {
            request.headers_mut().remove(name);
        }
        *request.uri_mut() = request
            .uri()
            .path_and_query()
            .cloned()
            .map(Uri::from)
            .unwrap_or_default();
        let (mut head, body) = request.into_parts();
        let mut was_injected = false;
        let credentials = self.credentials_for(target);
        for each in credentials
            .iter()
            .filter(|each| each.inject_credential(&mut head))
        {
            if !(upstream.is_tls || upstream.is_loopback || each.credential.allow_http) {
                let reason = format!(
                    "the credential `{}` goes to {target} only over HTTPS",
                    each.declared.name()
                );
                return Err(self.deny(Code::CREDENTIAL_DENIED, target, reason));
            }
            was_injected = true;
        }
        let scrubber = Scrubber::for_credentials(&credentials);
        if scrubber.is_some() {
            head.headers
                .insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            head.headers.remove(UPGRADE);
        }
        let response = upstream
            .sender
            .send_request(Request::from_parts(head, body))
            .await
            .map_err(bad_gateway)?;
        let is_compressed = response
            .headers()
            .get_all(CONTENT_ENCODING)
            .iter()
            .any(|encoding| encoding != "identity");
        if was_injected && scrubber.is_some() && is_compressed {
            return Err(bad_gateway(
                "it is compressed, though that was declined, and so cannot be checked for the \
                 credential",
            ));
        }
        Ok(match scrubber {
            Some(scrubber) => scrubber.scrub_response(response, &self.scrub_count),
            None => response.map(Body::new),
        })
    }
}

fn bad_gateway(error: impl Display) -> Refusal {
    (
        StatusCode::BAD_GATEWAY,
        format!("the host gave no usable answer: {error}"),
    )
}
