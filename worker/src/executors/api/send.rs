//! Sends one request and follows its redirects. Each hop is checked like the first, and only the
//! API's own origin gets the credential and the manifest's headers.

use reqwest::header::{
    ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, LOCATION,
};
use reqwest::{Method, Response};
use toolbus_core::http_tool::{OutgoingRequest, Reply};
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_infra::crypto::webhook;
use toolbus_infra::egress::EgressError;
use toolbus_infra::telemetry::traces::{self, KeyValue, Span, SpanKind};
use toolbus_schemas::manifest::Kind;
use toolbus_schemas::network::{self, HostRule};
use toolbus_schemas::{CallError, Code};

use super::{ApiCall, CallFailure, not_started, rejected};

const MAX_REDIRECTS: usize = 5;

impl ApiCall<'_> {
    /// Returns the final reply, and whether there was a redirect. Reading is boxed so that its
    /// state takes no memory while the API is awaited.
    pub(super) async fn send_following_redirects(
        &mut self,
        first: &OutgoingRequest,
    ) -> Result<(Reply, bool), CallFailure> {
        let mut redirected = None;
        for _ in 0..=MAX_REDIRECTS {
            let request = redirected.as_ref().unwrap_or(first);
            let target = self.check_target(request)?;
            let response = self.send(request, &target).await?;
            self.redirected_to = redirected
                .as_ref()
                .map(|request: &OutgoingRequest| request.url.clone());
            let status = response.status().as_u16();
            let location = response
                .headers()
                .get(LOCATION)
                .and_then(|value| value.to_str().ok());
            let may_follow =
                self.plan.kind != Kind::Webhook && [301, 302, 303, 307, 308].contains(&status);
            let Some(url) = location
                .filter(|_| may_follow)
                .and_then(|location| request.url.join(location).ok())
            else {
                return Ok((
                    Box::pin(self.read_reply(response, &target)).await?,
                    redirected.is_some(),
                ));
            };
            // Following these would turn the request into a GET, which would seem to succeed and do
            // nothing.
            if [301, 302].contains(&status) && !["GET", "HEAD"].contains(&request.method) {
                return Ok((Box::pin(self.read_reply(response, &target)).await?, true));
            }
            redirected = Some(request.redirected(status, url));
        }
        Err(rejected(CallError::new(
            Code::UPSTREAM_ERROR,
            format!("the API redirected more than {MAX_REDIRECTS} times"),
        )))
    }

    fn check_target(&self, request: &OutgoingRequest) -> Result<HostRule, CallFailure> {
        let target = network::target(&request.url);
        let target = target.ok_or_else(|| {
            rejected(CallError::new(
                Code::NETWORK_DENIED,
                "the API pointed at what is no plain HTTP address",
            ))
        })?;
        if !self
            .input
            .limits
            .network
            .iter()
            .any(|rule| rule.covers(&target))
        {
            return Err(denied(
                &target,
                "is not in the tool's `permissions.network`",
            ));
        }
        Ok(target)
    }

    async fn send(
        &mut self,
        request: &OutgoingRequest,
        target: &HostRule,
    ) -> Result<Response, CallFailure> {
        let is_own_origin = *target == self.plan.origin
            && self
                .api
                .url
                .to_lowercase()
                .starts_with(&format!("{}:", request.url.scheme()));
        let mut request = request.clone();
        let mut headers = HeaderMap::new();
        let payload = self.encode_body(&request).await.map_err(not_started)?;
        let default_headers = [
            (ACCEPT, "application/json, */*;q=0.8"),
            (ACCEPT_ENCODING, "gzip, deflate"),
        ];
        let mut given: Vec<_> = default_headers
            .map(|(name, value)| (name.to_string(), value.to_owned()))
            .into();
        given.extend(
            payload
                .as_ref()
                .map(|(media_type, _)| (CONTENT_TYPE.to_string(), media_type.clone())),
        );
        let mut span = Span::start(self.input.trace, SpanKind::Client, || {
            let port = request.url.port_or_known_default().map_or(0, i64::from);
            let address = KeyValue::new(
                "server.address",
                request.url.host_str().unwrap_or_default().to_owned(),
            );
            (
                request.method.to_owned(),
                vec![
                    KeyValue::new("http.request.method", request.method),
                    address,
                    KeyValue::new("server.port", port),
                ],
            )
        });
        if is_own_origin {
            given.extend(
                span.context
                    .map(|parent| (traces::HEADER.to_owned(), parent.into())),
            );
            given.append(&mut request.headers);
            given.extend(
                self.api
                    .idempotency_header
                    .as_ref()
                    .map(|name| (name.to_string(), self.stable_id())),
            );
            given.extend(self.authorise(
                &mut request,
                payload.as_ref().map_or(&[][..], |(_, body)| body),
            )?);
        }
        for (name, value) in given {
            let header = HeaderName::try_from(&name)
                .ok()
                .zip(HeaderValue::from_bytes(value.as_bytes()).ok());
            let (name, mut value) = header.ok_or_else(|| {
                not_started(CallError::for_field(
                    Code::MALFORMED,
                    &name,
                    "is no valid header",
                ))
            })?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        let method = Method::from_bytes(request.method.as_bytes()).unwrap_or_default();
        let has_length = payload.is_some() || ["POST", "PUT", "PATCH"].contains(&request.method);
        let mut outgoing = self
            .worker
            .config
            .egress
            .raw_request(method, &request.url)
            .map_err(|egress_error| self.failure_from_egress(egress_error, target))?
            .headers(headers);
        if has_length {
            let body = payload.map(|(_, body)| body).unwrap_or_default();
            outgoing = outgoing
                .header(reqwest::header::CONTENT_LENGTH, body.len())
                .body(body);
        }
        let had_acted = std::mem::replace(&mut self.may_have_acted, true);
        let sent = outgoing.send().await;
        if let Ok(status) = sent.as_ref().map(|response| response.status().as_u16()) {
            span.set_attribute(|| KeyValue::new("http.response.status_code", i64::from(status)));
            (status >= 400).then(|| span.set_error(status));
        }
        sent.map_err(EgressError::from).map_err(|egress_error| {
            span.set_error("connection");
            self.may_have_acted = had_acted || matches!(egress_error, EgressError::Interrupted(_));
            self.failure_from_egress(egress_error, target)
        })
    }

    /// Returns the headers that carry the credential or a signature made with it. A query
    /// credential is put into `request`.
    fn authorise(
        &self,
        request: &mut OutgoingRequest,
        body: &[u8],
    ) -> Result<Vec<(String, String)>, CallFailure> {
        let Some(current) = self.credentials.last() else {
            return Ok(Vec::new());
        };
        let credential = &current.credential;
        current.check_transport(&request.url).map_err(not_started)?;
        Ok(match credential.kind {
            toolbus_schemas::credential::Kind::Query => {
                request.set_in_query(&credential.place, credential.value.reveal());
                Vec::new()
            }
            toolbus_schemas::credential::Kind::Webhook => {
                let id = self.stable_id();
                let timestamp = chrono::Utc::now().timestamp().to_string();
                let signature = webhook::sign(&credential.signing_key(), &id, &timestamp, body);
                webhook::HEADERS
                    .map(String::from)
                    .into_iter()
                    .zip([id, timestamp, signature])
                    .collect()
            }
            _ => vec![(credential.place.clone(), credential.wire_value())],
        })
    }

    /// Returns an id that is the same in every attempt of a call, and different for each fallback
    /// tool.
    fn stable_id(&self) -> String {
        let execution = self.input.execution;
        uuid::Uuid::from_u128(
            execution.id.as_u128() ^ u128::from(execution.fallbacks.unsigned_abs()),
        )
        .to_string()
    }

    pub(super) fn failure_from_egress(
        &self,
        egress_error: EgressError,
        target: &HostRule,
    ) -> CallFailure {
        let error = |code| CallError::new(code, format!("{target} {egress_error}"));
        match egress_error {
            EgressError::NotPublic => denied(target, &egress_error.to_string()),
            EgressError::Unreachable(_) => (
                AttemptEnd::FailedBeforeEffect,
                error(Code::CONNECTION_FAILED),
            ),
            EgressError::TooLarge(_) => {
                rejected(error(Code::TOO_LARGE).with_detail("side", "result"))
            }
            EgressError::Interrupted(_) if self.tool.manifest.is_repeatable() => {
                (AttemptEnd::FailedByTool, error(Code::CONNECTION_FAILED))
            }
            EgressError::Interrupted(_) => {
                let message = format!(
                    "{target} {egress_error}. The outcome is unknown: check whether it acted \
                     before calling again"
                );
                (
                    AttemptEnd::FailedByTool,
                    CallError::new(Code::OUTCOME_UNKNOWN, message),
                )
            }
        }
    }
}

fn denied(target: &HostRule, why: &str) -> CallFailure {
    metrics::counter!("toolbus_network_denials_total").increment(1);
    not_started(
        CallError::new(Code::NETWORK_DENIED, format!("{target} {why}"))
            .with_detail("host", target.to_string()),
    )
}
