//! Builds the request that a tool sends to an external API, and interprets the reply. It does no I/O.

mod body_use;
mod content;
mod encode;
mod paging;
mod position;
mod reply;
mod request;
mod result;
#[cfg(test)]
mod testing;

pub use content::{Content, Format, UnreadableJson};
pub use paging::Pages;
pub use position::SignLink;
pub use reply::{Meaning, Reply, retry_after};
pub use request::{Outgoing, Part, Payload};
pub use result::Remainder;
use serde_json::{Value, json};
use toolbus_schemas::manifest::{Api, Encoding, Kind};
use toolbus_schemas::network::{HostRule, origin};
use toolbus_schemas::{CallError, Code};

use self::body_use::BodyUse;
use crate::expression::{Expression, Shape, Template, Unfilled};
use crate::validation::Side;

const OF_REQUEST: &[&str] = &["parameters", "context"];
const OF_REPLY: &[&str] = &["body", "status", "headers", "parameters", "context"];
const OF_RESULT: &[&str] = &["body", "status", "headers", "parameters", "context", "items", "truncated", "next"];
const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
/// The HTTP client sets these headers, or they determine where a message ends.
pub(crate) const RESERVED_HEADERS: [&str; 4] = ["host", "content-length", "transfer-encoding", "connection"];

/// A manifest's `run`, compiled.
#[derive(Debug)]
pub struct Plan {
    pub kind: Kind,
    pub origin: HostRule,
    method: &'static str,
    url: Template,
    query: Option<Shape>,
    headers: Option<Shape>,
    body: Option<Shape>,
    encoding: Encoding,
    layout: std::sync::Arc<request::Layout>,
    /// Set only for a `graphql` tool.
    document: Option<String>,
    result: Option<Shape>,
    /// What `result` expects of the body.
    result_use: BodyUse,
    next: Option<Expression>,
    error_when: Option<Expression>,
    error_message: Option<Expression>,
    credential_refused_when: Option<Expression>,
    rate_limited_when: Option<Expression>,
    pager: Option<paging::Pager>,
}

impl Plan {
    pub fn compile(api: &Api) -> Result<Self, CallError> {
        let shape = |field, source: Option<&Value>, names| {
            source.map(|source| Shape::compile(source, names)).transpose().map_err(wrong(field))
        };
        let expression = |field, source: &Option<String>| {
            source.as_deref().map(|source| Expression::compile(source, OF_REPLY)).transpose().map_err(wrong(field))
        };
        let is_fields =
            |source: &Value| source.is_object() || source.as_str().is_some_and(|text| text.starts_with("${"));
        let (query, document, body) = match (api.kind, &api.query) {
            (Kind::Graphql, Some(Value::String(document))) => {
                (None, Some(document.clone()), Some(api.variables.clone().unwrap_or(json!("${parameters}"))))
            }
            (Kind::Graphql, _) => return Err(wrong("query")("must be the GraphQL document, as text")),
            (Kind::Webhook, _) if api.credential.is_none() => {
                return Err(wrong("credential")("is required: it signs the webhook"));
            }
            (Kind::Webhook, _) => (None, None, Some(api.body.clone().unwrap_or_else(standard_payload))),
            (_, query) if query.iter().all(is_fields) => (query.as_ref(), None, api.body.clone()),
            _ => return Err(wrong("query")("must be fields, each written like `name: value`")),
        };
        let asked = api.method.as_deref().unwrap_or(if body.is_some() { "POST" } else { "GET" });
        let method = METHODS.into_iter().find(|method| method.eq_ignore_ascii_case(asked));
        let is_header = |name: &String| is_header_name(name) && !RESERVED_HEADERS.contains(&&*name.to_lowercase());
        if !api.headers.iter().all(|headers| headers.as_object().is_some_and(|headers| headers.keys().all(is_header))) {
            return Err(wrong("headers")(
                "must be fields named like headers, and not Host, Content-Length or their kin",
            ));
        }
        // Without `${`, a result is one expression.
        let result = api.result.as_ref().map(|result| match result.as_str().filter(|text| !text.contains("${")) {
            Some(bare) => json!(format!("${{{bare}}}")),
            None => result.clone(),
        });
        let result = shape("result", result.as_ref(), OF_RESULT)?;
        let result_use = BodyUse::of(result.iter().flat_map(Shape::expressions));
        Ok(Self {
            kind: api.kind,
            origin: origin(&api.url).map_err(wrong("url"))?,
            method: method.ok_or_else(|| wrong("method")(format!("must be one of: {}", METHODS.join(", "))))?,
            url: Template::compile(&api.url, OF_REQUEST).map_err(wrong("url"))?,
            query: shape("query", query, OF_REQUEST)?,
            headers: shape("headers", api.headers.as_ref(), OF_REQUEST)?,
            body: shape(if document.is_some() { "variables" } else { "body" }, body.as_ref(), OF_REQUEST)?,
            encoding: api.encoding,
            layout: request::Layout::compile(api).map_err(wrong("styles"))?,
            document,
            result,
            result_use,
            next: expression("next", &api.next)?,
            error_when: expression("error_when", &api.error_when)?,
            error_message: expression("error_message", &api.error_message)?,
            credential_refused_when: expression("credential_refused_when", &api.credential_refused_when)?,
            rate_limited_when: expression("rate_limited_when", &api.rate_limited_when)?,
            pager: api.paginate.as_ref().map(paging::Pager::compile).transpose().map_err(wrong("paginate"))?,
        })
    }

    /// Whether the request uses the verified `context.user_id`, and never the unverified `context.claimed_user_id`.
    pub fn names_only_a_verified_user(&self) -> bool {
        let shapes = [&self.query, &self.headers, &self.body].into_iter().flatten();
        let expressions = shapes.flat_map(Shape::expressions).chain(self.url.expressions());
        let paths: Vec<_> = expressions.flat_map(Expression::paths).collect();
        let reads = |field| paths.iter().any(|path| path.names == ["context", field]);
        reads("user_id") && !reads("claimed_user_id")
    }
}

/// Returns the default payload, in the form that the Standard Webhooks specification recommends.
fn standard_payload() -> Value {
    json!({"type": "${context.tool_id}", "timestamp": "${context.created_at}", "data": "${parameters}", "callback_url": "${context.callback_url}"})
}

fn wrong<P: std::fmt::Display>(field: &'static str) -> impl Fn(P) -> CallError {
    move |problem| CallError::at(Code::INVALID_MANIFEST, &format!("run.{field}"), problem)
}

fn is_header_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

/// The error for a request that cannot be built from the call's parameters.
impl From<Unfilled> for CallError {
    fn from(why: Unfilled) -> Self {
        let (Unfilled::Missing(field) | Unfilled::Failed(field, _)) = &why;
        Self::new(Code::SCHEMA_VIOLATION, why.to_string())
            .with("field", field.as_str())
            .with("side", Side::Parameters.as_str())
    }
}
