//! The transport to a remote MCP server: one POST for each message, answered with JSON or with
//! server-sent events. It follows no redirect.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderName, HeaderValue, RETRY_AFTER};
use reqwest::{Method, RequestBuilder, Response};
use toolbus_core::http_tool::retry_after;
use toolbus_core::mcp::mirrored_headers;
use toolbus_infra::egress::{self, EgressClient, EgressError};
use toolbus_schemas::credential::Kind;
use toolbus_schemas::json::Tree;
use toolbus_schemas::mcp::{SESSION_HEADER, VERSION_HEADER, VERSION_KEY};
use toolbus_schemas::sse::SseDecoder;
use toolbus_schemas::{CallError, Code};
use url::Url;

use super::pending_requests::{
    FailureKind, MAX_MESSAGE_BYTES, Outgoing, PendingRequests, RequestFailure,
};
use crate::sandbox::CallCredential;

const MAX_ERROR_BODY_BYTES: usize = 16 * 1024;
/// The timeout for a message that no call waits on.
const BACKGROUND_REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// After its answer a stream has this long to end, which lets its connection be used again.
const STREAM_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const MIN_RESUME_DELAY: Duration = Duration::from_millis(100);
const MAX_RESUME_RETRIES: usize = 3;
const RESUME_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Where a stream of events can be resumed, and how long the server wants its client to wait first.
#[derive(Default)]
struct StreamPosition {
    last_id: Option<String>,
    retry: Duration,
}

pub(crate) struct RemoteServer {
    egress: EgressClient,
    url: Url,
    /// The credentials that are sent with every request.
    credentials: Mutex<Vec<CallCredential>>,
    session: Mutex<Option<HeaderValue>>,
    /// The protocol version that the handshake agreed on.
    pub(super) version: Mutex<Option<String>>,
}

impl RemoteServer {
    pub(crate) fn new(egress: EgressClient, url: Url) -> Self {
        Self {
            egress,
            url,
            credentials: Mutex::default(),
            session: Mutex::default(),
            version: Mutex::default(),
        }
    }

    /// Keeps the last credential of each name, because a renewed token comes after the one that it
    /// replaces.
    pub(super) fn set_credentials(&self, credentials: &[CallCredential]) {
        let mut current: Vec<CallCredential> = Vec::new();
        for each in credentials {
            current.retain(|earlier| earlier.declared.name() != each.declared.name());
            current.push(each.clone());
        }
        *self.credentials.lock() = current;
    }

    /// Sends a message. A request is sent in the background. Any other message is awaited, since it
    /// must arrive before the next one.
    pub(super) async fn send(self: Arc<Self>, pending: Arc<PendingRequests>, outgoing: Outgoing) {
        let Some(id) = outgoing.id.clone() else {
            // Without sessions, closing a request's stream is what cancels it.
            if self.version.lock().is_some()
                || outgoing.message.get("method").as_str() != Some("notifications/cancelled")
            {
                let _ = tokio::time::timeout(
                    BACKGROUND_REQUEST_TIMEOUT,
                    self.post(&pending, &outgoing),
                )
                .await;
            }
            return;
        };
        tokio::spawn(async move {
            let given_up = async {
                match &outgoing.state {
                    Some(request_state) => request_state.finished.cancelled().await,
                    None => tokio::time::sleep(BACKGROUND_REQUEST_TIMEOUT).await,
                }
                tokio::time::sleep(STREAM_DRAIN_TIMEOUT).await;
            };
            let ended = tokio::select! {
                ended = self.post(&pending, &outgoing) => ended,
                () = given_up => Ok(()),
            };
            if pending.is_pending(&id) {
                pending.fail(
                    &id,
                    ended.err().unwrap_or_else(|| {
                        self.failure_from_egress(EgressError::Interrupted(
                            "its reply held no answer".into(),
                        ))
                    }),
                );
            }
        });
    }

    async fn post(
        &self,
        pending: &PendingRequests,
        outgoing: &Outgoing,
    ) -> Result<(), RequestFailure> {
        let method = outgoing.message.get("method").as_str().unwrap_or_default();
        let params = outgoing.message.get("params");
        let mut request = self
            .request(Method::POST)?
            .header(ACCEPT, "application/json, text/event-stream");
        if let Some(version) = params.get("_meta").get(VERSION_KEY).as_str() {
            let mirrored = mirrored_headers(
                method,
                params,
                outgoing
                    .state
                    .as_ref()
                    .and_then(|request_state| request_state.schema.as_ref()),
            );
            let valid = mirrored
                .into_iter()
                .filter_map(|(name, value)| Some((HeaderName::try_from(name).ok()?, value)));
            request = valid.fold(
                request.header(VERSION_HEADER, version),
                |request, (name, value)| request.header(name, value),
            );
        }
        let had_session = self.session.lock().is_some();
        if !outgoing.may_send() {
            return Ok(());
        }
        let request = request
            .header(CONTENT_TYPE, "application/json")
            .body(outgoing.message.to_json().as_str().to_owned());
        let mut response = request
            .send()
            .await
            .map_err(|error| self.failure_from_egress(error.into()))?;
        if !response.status().is_success() {
            return Err(self
                .failure_from_status(pending, response, had_session)
                .await);
        }
        if method == "initialize" {
            *self.session.lock() = response.headers().get(SESSION_HEADER).cloned();
            *self.version.lock() = None;
        }
        let is_handshake = method == "initialize";
        if !response.headers().get(CONTENT_TYPE).is_some_and(|kind| {
            kind.as_bytes()
                .to_ascii_lowercase()
                .starts_with(b"text/event-stream")
        }) {
            let body = egress::read_body(response, MAX_MESSAGE_BYTES).await;
            let body = body.map_err(|egress_error| self.failure_from_egress(egress_error))?;
            self.receive(pending, &body, is_handshake).await;
            return Ok(());
        }
        let mut position = StreamPosition::default();
        loop {
            let ended = self
                .read_events(response, &mut position, pending, is_handshake)
                .await;
            let is_awaited = (outgoing.id.as_ref()).is_some_and(|id| pending.is_pending(id));
            let is_too_large = matches!(ended, Err(RequestFailure(FailureKind::Rejected, _)));
            // Only the revisions with sessions can resume a stream.
            let may_resume = is_awaited && !is_too_large && self.version.lock().is_some();
            let Some(last_id) = position.last_id.as_ref().filter(|_| may_resume) else {
                return ended;
            };
            tokio::time::sleep(position.retry.max(MIN_RESUME_DELAY)).await;
            let mut resumed = self.resume(last_id).await;
            for _ in 0..MAX_RESUME_RETRIES {
                if resumed.is_err() {
                    tokio::time::sleep(RESUME_RETRY_DELAY).await;
                    resumed = self.resume(last_id).await;
                }
            }
            response = resumed?;
        }
    }

    async fn read_events(
        &self,
        mut response: Response,
        position: &mut StreamPosition,
        pending: &PendingRequests,
        is_handshake: bool,
    ) -> Result<(), RequestFailure> {
        let mut events = SseDecoder::default();
        while let Some(chunk) = response
            .chunk()
            .await
            .map_err(|error| self.failure_from_egress(error.into()))?
        {
            for event in events.feed(&chunk) {
                position.last_id = event.id.or(position.last_id.take());
                position.retry = event.retry_ms.map_or(position.retry, Duration::from_millis);
                if !event.data.is_empty() {
                    self.receive(pending, &event.data, is_handshake).await;
                }
            }
            if events.buffered_bytes() > MAX_MESSAGE_BYTES {
                return Err(RequestFailure::too_large());
            }
        }
        Ok(())
    }

    /// Asks for the rest of a stream that ended before its answer, as a server may end one to make
    /// its client poll. The server has the request by then, so any failure leaves the outcome open.
    async fn resume(&self, last_id: &str) -> Result<Response, RequestFailure> {
        let lost = |why| self.failure_from_egress(EgressError::Interrupted(why));
        let request = self
            .request(Method::GET)
            .map_err(RequestFailure::after_processing)?;
        let request = request
            .header(ACCEPT, "text/event-stream")
            .header("last-event-id", last_id);
        match request.send().await.map_err(EgressError::from) {
            Ok(response) if response.status().is_success() => Ok(response),
            Ok(response) => Err(lost(format!("resuming it gave {}", response.status()))),
            Err(error) => Err(lost(format!("it could not be resumed, as it {error}"))),
        }
    }

    async fn receive(&self, pending: &PendingRequests, message: &[u8], is_handshake: bool) {
        // The agreed version is recorded before `rmcp` sees the answer, since its next message must
        // carry that version.
        if is_handshake {
            let answer: serde_json::Value = serde_json::from_slice(message).unwrap_or_default();
            if let Some(version) = answer["result"]["protocolVersion"].as_str() {
                *self.version.lock() = Some(version.to_owned());
            }
        }
        pending.receive(message).await;
    }

    fn request(&self, method: Method) -> Result<RequestBuilder, RequestFailure> {
        let mut request = self
            .egress
            .request(method, &self.url)
            .map_err(|egress_error| self.failure_from_egress(egress_error))?;
        for CallCredential { credential, .. } in self.credentials.lock().iter() {
            request = match credential.kind {
                Kind::Query => request.query(&[(&credential.place, credential.value.reveal())]),
                _ => request.header(&credential.place, credential.wire_value()),
            };
        }
        if let Some(session) = &*self.session.lock() {
            request = request.header(SESSION_HEADER, session);
        }
        Ok(self
            .version
            .lock()
            .iter()
            .fold(request, |request, version| {
                request.header(VERSION_HEADER, version)
            }))
    }

    async fn failure_from_status(
        &self,
        pending: &PendingRequests,
        response: Response,
        had_session: bool,
    ) -> RequestFailure {
        let status = response.status().as_u16();
        let retry_after_header = response
            .headers()
            .get(RETRY_AFTER)
            .and_then(|value| value.to_str().ok())
            .map(Tree::from);
        let body = egress::read_body(response, MAX_ERROR_BODY_BYTES)
            .await
            .unwrap_or_default();
        let text = String::from_utf8_lossy(&body);
        let hint = match status {
            300..=399 => " (no redirect is followed: register the address that it leads to)",
            401 if self.credentials.lock().is_empty() => " (it needs a `credential`)",
            404 | 405 if !had_session => " (an MCP address often ends in /mcp)",
            _ => "",
        };
        let error = |code| {
            CallError::new(
                code,
                format!("the server answered {status}{hint}: {}", text.trim()),
            )
            .with_detail("http_status", status)
        };
        match status {
            // The specification says 404 for an expired session, but the official example servers
            // answer 400.
            400 | 404
                if had_session && (status == 404 || text.to_lowercase().contains("session id")) =>
            {
                pending.retire();
                RequestFailure(FailureKind::StaleConnection, error(Code::UPSTREAM_ERROR))
            }
            401 => RequestFailure(FailureKind::NotProcessed, error(Code::CREDENTIAL_REFUSED)),
            403 => RequestFailure(FailureKind::Rejected, error(Code::CREDENTIAL_REFUSED)),
            429 => {
                let pause = retry_after(
                    &Tree::object(retry_after_header.map(|value| ("retry-after", value))),
                    chrono::Utc::now(),
                );
                let pause = pause.unwrap_or(Duration::from_secs(1));
                RequestFailure(
                    FailureKind::NotProcessed,
                    error(Code::RATE_LIMITED)
                        .with_detail("retry_after_ms", pause.as_millis() as u64),
                )
            }
            500.. => RequestFailure(FailureKind::OutcomeUnknown, error(Code::UPSTREAM_ERROR)),
            _ => {
                // The body may be a JSON-RPC error that lists the protocol versions which the
                // server supports.
                if body.starts_with(b"{") {
                    pending.receive(&body).await;
                }
                RequestFailure(FailureKind::Rejected, error(Code::UPSTREAM_ERROR))
            }
        }
    }

    fn failure_from_egress(&self, egress_error: EgressError) -> RequestFailure {
        let error = |code| CallError::new(code, format!("{} {egress_error}", self.url.authority()));
        match egress_error {
            EgressError::NotPublic => {
                RequestFailure(FailureKind::NotProcessed, error(Code::NETWORK_DENIED))
            }
            EgressError::Unreachable(_) => {
                RequestFailure(FailureKind::NotProcessed, error(Code::CONNECTION_FAILED))
            }
            EgressError::Interrupted(_) => {
                RequestFailure(FailureKind::OutcomeUnknown, error(Code::CONNECTION_FAILED))
            }
            EgressError::TooLarge(_) => RequestFailure::too_large(),
        }
    }
}

/// Tells the server that its session is over.
impl Drop for RemoteServer {
    fn drop(&mut self) {
        if self.session.get_mut().is_some()
            && let (Ok(request), Ok(runtime)) = (
                self.request(Method::DELETE),
                tokio::runtime::Handle::try_current(),
            )
        {
            runtime.spawn(request.timeout(BACKGROUND_REQUEST_TIMEOUT).send());
        }
    }
}
