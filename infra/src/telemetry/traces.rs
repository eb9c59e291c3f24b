//! Spans, exported over OTLP. Without an endpoint no span is created, but a caller's trace context
//! is still passed on.
//!
//! A span is never given a parameter, a result, a message or a URL's path.

use std::sync::OnceLock;

use opentelemetry::trace::{
    Span as _, SpanContext, SpanId, Status, TraceContextExt, TraceFlags, TraceId, TraceState,
    Tracer, TracerProvider,
};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use serde::{Deserialize, Serialize};

pub use opentelemetry::KeyValue;
pub use opentelemetry::trace::SpanKind;

pub const HEADER: &str = "traceparent";

static TRACER: OnceLock<(SdkTracerProvider, SdkTracer)> = OnceLock::new();

/// Starts the exporter, if an endpoint is set. The standard `OTEL_*` variables are read here and by
/// the SDK.
pub(super) fn start(role: &'static str) {
    let variable = |name: &str| {
        std::env::var(name)
            .ok()
            .filter(|value| !value.is_empty())
            .map(|value| value.to_lowercase())
    };
    let has_endpoint = variable("OTEL_EXPORTER_OTLP_ENDPOINT")
        .or(variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"))
        .is_some();
    let is_off = variable("OTEL_SDK_DISABLED").as_deref() == Some("true")
        || variable("OTEL_TRACES_EXPORTER").as_deref() == Some("none");
    if is_off || !has_endpoint {
        return;
    }
    let exporter = match opentelemetry_otlp::SpanExporter::builder()
        .with_http()
        .build()
    {
        Ok(exporter) => exporter,
        Err(error) => {
            tracing::error!(
                %error,
                "no traces will be sent: only OTLP over HTTP with protobuf, uncompressed, is spoken"
            );
            return;
        }
    };
    let mut resource = Resource::builder()
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    if variable("OTEL_SERVICE_NAME").is_none()
        && !variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|all| all.contains("service.name="))
    {
        resource = resource.with_service_name(format!("toolbus-{role}"));
    }
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(exporter)
        .with_resource(resource.build())
        .build();
    TRACER.get_or_init(|| (provider.clone(), provider.tracer("toolbus")));
}

/// Exports the remaining spans, waiting a few seconds at most.
pub async fn shutdown() {
    if let Some((provider, _)) = TRACER.get() {
        let _ = tokio::task::spawn_blocking(|| provider.shutdown()).await;
    }
}

/// A span of some trace, as the W3C `traceparent` header identifies it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct TraceParent {
    trace: u128,
    span: u64,
    is_sampled: bool,
}

impl TraceParent {
    /// Returns `None` for an invalid header, which the standard says to ignore.
    pub fn parse(header: &str) -> Option<Self> {
        let mut parts = header.trim().split('-');
        let mut next = |digits: usize| {
            let part = parts.next().filter(|part| {
                part.len() == digits
                    && part
                        .bytes()
                        .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
            });
            u128::from_str_radix(part?, 16).ok()
        };
        let [version, trace, span, flags] = [next(2)?, next(32)?, next(16)?, next(2)?];
        let is_valid =
            version != 0xff && trace != 0 && span != 0 && (version > 0 || parts.next().is_none());
        is_valid.then_some(Self {
            trace,
            span: span as u64,
            is_sampled: flags & 1 == 1,
        })
    }

    /// Returns an OpenTelemetry context in which this is the remote parent span.
    fn to_context(self) -> opentelemetry::Context {
        let flags = TraceFlags::default().with_sampled(self.is_sampled);
        let remote = SpanContext::new(
            TraceId::from(self.trace),
            SpanId::from(self.span),
            flags,
            true,
            TraceState::NONE,
        );
        opentelemetry::Context::new().with_remote_span_context(remote)
    }

    pub fn trace_id(self) -> String {
        format!("{:032x}", self.trace)
    }
}

impl From<TraceParent> for String {
    fn from(
        TraceParent {
            trace,
            span,
            is_sampled,
        }: TraceParent,
    ) -> Self {
        format!("00-{trace:032x}-{span:016x}-{:02x}", u8::from(is_sampled))
    }
}

impl TryFrom<String> for TraceParent {
    type Error = &'static str;

    fn try_from(header: String) -> Result<Self, Self::Error> {
        Self::parse(&header).ok_or("expected a traceparent")
    }
}

/// A span that ends when it is dropped.
#[derive(Default)]
pub struct Span {
    inner: Option<Box<opentelemetry_sdk::trace::Span>>,
    /// The parent to give to child spans: this span, or its own parent if tracing is off.
    pub context: Option<TraceParent>,
}

impl Span {
    /// Starts a span. `describe` returns its name and attributes, and is called only if tracing is
    /// on.
    pub fn start(
        parent: Option<TraceParent>,
        kind: SpanKind,
        describe: impl FnOnce() -> (String, Vec<KeyValue>),
    ) -> Self {
        let Some((_, tracer)) = TRACER.get() else {
            return Self {
                inner: None,
                context: parent,
            };
        };
        let parent_context =
            parent.map_or_else(opentelemetry::Context::new, TraceParent::to_context);
        let (name, attributes) = describe();
        let inner = tracer
            .span_builder(name)
            .with_kind(kind)
            .with_attributes(attributes)
            .start_with_context(tracer, &parent_context);
        let span_context = inner.span_context();
        let trace = u128::from_be_bytes(span_context.trace_id().to_bytes());
        let span = u64::from_be_bytes(span_context.span_id().to_bytes());
        Self {
            context: Some(TraceParent {
                trace,
                span,
                is_sampled: span_context.is_sampled(),
            }),
            inner: Some(inner.into()),
        }
    }

    pub fn set_attribute(&mut self, attribute: impl FnOnce() -> KeyValue) {
        if let Some(inner) = &mut self.inner {
            inner.set_attribute(attribute());
        }
    }

    /// Marks the span as failed. `kind` must be a code or a status, and never a message.
    pub fn set_error(&mut self, kind: impl ToString) {
        if let Some(inner) = &mut self.inner {
            inner.set_attribute(KeyValue::new("error.type", kind.to_string()));
            inner.set_status(Status::error(""));
        }
    }
}

/// Masks any personal data in an id that a caller chose.
pub fn masked(id: &str) -> String {
    toolbus_core::redaction::masking::sanitize(id).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_header_is_continued() {
        let good = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
        assert_eq!(
            TraceParent::parse(good).map(String::from).as_deref(),
            Some(good)
        );
        assert_eq!(
            TraceParent::parse(&format!("01{}-more", &good[2..])),
            TraceParent::parse(good)
        );
        let zeros = [
            good.replace("b7ad6b7169203331", &"0".repeat(16)),
            format!("00-{}{}", "0".repeat(32), &good[35..]),
        ];
        for bad in [
            good.to_uppercase(),
            format!("ff{}", &good[2..]),
            format!("{good}-more"),
            good.replace("-b", "-+"),
        ]
        .iter()
        .chain(&zeros)
        {
            assert_eq!(TraceParent::parse(bad), None, "{bad}");
        }
        assert!((0..good.len()).all(|end| TraceParent::parse(&good[..end]).is_none()));
    }
}
