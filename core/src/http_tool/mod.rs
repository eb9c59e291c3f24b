//! Builds the request that a tool sends to an external API, and interprets the reply. It does no
//! I/O.

mod body_usage;
mod content;
mod continuation;
mod encode;
mod paging;
mod position;
mod reply;
mod request;
mod result;
#[cfg(test)]
mod testing;

pub use content::{BodyFormat, DecodedBody, UnreadableJson};
pub use continuation::Continuation;
pub use paging::Paginator;
pub use position::SignLink;
pub use reply::{Reply, ResponseClass, retry_after};
pub use request::{OutgoingRequest, Part, Payload};
use serde_json::{Value, json};
use toolbus_schemas::manifest::{Api, Encoding, Kind};
use toolbus_schemas::network::{HostRule, origin};
use toolbus_schemas::{CallError, Code};

use self::body_usage::BodyUsage;
use crate::expression::{Expression, JsonTemplate, Template, TemplateError};
use crate::validation::Side;

const REQUEST_VARIABLES: &[&str] = &["parameters", "context"];
const REPLY_VARIABLES: &[&str] = &["body", "status", "headers", "parameters", "context"];
const RESULT_VARIABLES: &[&str] = &[
    "body",
    "status",
    "headers",
    "parameters",
    "context",
    "items",
    "truncated",
    "next",
];
const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
/// The HTTP client sets these headers, or they determine where a message ends.
pub(crate) const RESERVED_HEADERS: [&str; 4] =
    ["host", "content-length", "transfer-encoding", "connection"];

/// A manifest's `run`, compiled.
#[derive(Debug)]
pub struct ApiPlan {
    pub kind: Kind,
    pub origin: HostRule,
    method: &'static str,
    url: Template,
    query: Option<JsonTemplate>,
    headers: Option<JsonTemplate>,
    body: Option<JsonTemplate>,
    encoding: Encoding,
    styles: std::sync::Arc<request::CompiledStyles>,
    /// Set only for a `graphql` tool.
    graphql_document: Option<String>,
    result: Option<JsonTemplate>,
    /// What `result` expects of the body.
    result_body_usage: BodyUsage,
    next: Option<Expression>,
    error_when: Option<Expression>,
    error_message: Option<Expression>,
    credential_refused_when: Option<Expression>,
    rate_limited_when: Option<Expression>,
    pager: Option<paging::PagingPlan>,
}

impl ApiPlan {
    pub fn compile(api: &Api) -> Result<Self, CallError> {
        let shape = |field, source: Option<&Value>, names| {
            source
                .map(|source| JsonTemplate::compile(source, names))
                .transpose()
                .map_err(invalid_field(field))
        };
        let expression = |field, source: &Option<String>| {
            source
                .as_deref()
                .map(|source| Expression::compile(source, REPLY_VARIABLES))
                .transpose()
                .map_err(invalid_field(field))
        };
        let is_fields = |source: &Value| {
            source.is_object() || source.as_str().is_some_and(|text| text.starts_with("${"))
        };
        let (query, document, body) = match (api.kind, &api.query) {
            (Kind::Graphql, Some(Value::String(document))) => (
                None,
                Some(document.clone()),
                Some(api.variables.clone().unwrap_or(json!("${parameters}"))),
            ),
            (Kind::Graphql, _) => {
                return Err(invalid_field("query")(
                    "must be the GraphQL document, as text",
                ));
            }
            (Kind::Webhook, _) if api.credential.is_none() => {
                return Err(invalid_field("credential")(
                    "is required: it signs the webhook",
                ));
            }
            (Kind::Webhook, _) => (
                None,
                None,
                Some(api.body.clone().unwrap_or_else(standard_webhook_payload)),
            ),
            (_, query) if query.iter().all(is_fields) => (query.as_ref(), None, api.body.clone()),
            _ => {
                return Err(invalid_field("query")(
                    "must be fields, each written like `name: value`",
                ));
            }
        };
        let asked = api
            .method
            .as_deref()
            .unwrap_or(if body.is_some() { "POST" } else { "GET" });
        let method = METHODS
            .into_iter()
            .find(|method| method.eq_ignore_ascii_case(asked));
        let is_header = |name: &String| {
            is_header_name(name) && !RESERVED_HEADERS.contains(&&*name.to_lowercase())
        };
        if !api.headers.iter().all(|headers| {
            headers
                .as_object()
                .is_some_and(|headers| headers.keys().all(is_header))
        }) {
            return Err(invalid_field("headers")(
                "must be fields named like headers, and not Host, Content-Length or their kin",
            ));
        }
        // Without `${`, a result is one expression.
        let result = api.result.as_ref().map(|result| {
            match result.as_str().filter(|text| !text.contains("${")) {
                Some(bare) => json!(format!("${{{bare}}}")),
                None => result.clone(),
            }
        });
        let result = shape("result", result.as_ref(), RESULT_VARIABLES)?;
        let result_use = BodyUsage::of(result.iter().flat_map(JsonTemplate::expressions));
        Ok(Self {
            kind: api.kind,
            origin: origin(&api.url).map_err(invalid_field("url"))?,
            method: method.ok_or_else(|| {
                invalid_field("method")(format!("must be one of: {}", METHODS.join(", ")))
            })?,
            url: Template::compile(&api.url, REQUEST_VARIABLES).map_err(invalid_field("url"))?,
            query: shape("query", query, REQUEST_VARIABLES)?,
            headers: shape("headers", api.headers.as_ref(), REQUEST_VARIABLES)?,
            body: shape(
                if document.is_some() {
                    "variables"
                } else {
                    "body"
                },
                body.as_ref(),
                REQUEST_VARIABLES,
            )?,
            encoding: api.encoding,
            styles: request::CompiledStyles::compile(api).map_err(invalid_field("styles"))?,
            graphql_document: document,
            result,
            result_body_usage: result_use,
            next: expression("next", &api.next)?,
            error_when: expression("error_when", &api.error_when)?,
            error_message: expression("error_message", &api.error_message)?,
            credential_refused_when: expression(
                "credential_refused_when",
                &api.credential_refused_when,
            )?,
            rate_limited_when: expression("rate_limited_when", &api.rate_limited_when)?,
            pager: api
                .paginate
                .as_ref()
                .map(paging::PagingPlan::compile)
                .transpose()
                .map_err(invalid_field("paginate"))?,
        })
    }

    /// Whether the request uses the verified `context.user_id`, and never the unverified
    /// `context.claimed_user_id`.
    pub fn requires_verified_user(&self) -> bool {
        let shapes = [&self.query, &self.headers, &self.body]
            .into_iter()
            .flatten();
        let expressions = shapes
            .flat_map(JsonTemplate::expressions)
            .chain(self.url.expressions());
        let paths: Vec<_> = expressions.flat_map(Expression::paths).collect();
        let reads = |field| paths.iter().any(|path| path.names == ["context", field]);
        reads("user_id") && !reads("claimed_user_id")
    }
}

/// Returns the default payload, in the form that the Standard Webhooks specification recommends.
fn standard_webhook_payload() -> Value {
    json!({
        "type": "${context.tool_id}",
        "timestamp": "${context.created_at}",
        "data": "${parameters}",
        "callback_url": "${context.callback_url}",
    })
}

fn invalid_field<P: std::fmt::Display>(field: &'static str) -> impl Fn(P) -> CallError {
    move |problem| CallError::for_field(Code::INVALID_MANIFEST, &format!("run.{field}"), problem)
}

fn is_header_name(name: &str) -> bool {
    !name.is_empty()
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

/// The error for a request that cannot be built from the call's parameters.
impl From<TemplateError> for CallError {
    fn from(why: TemplateError) -> Self {
        let (TemplateError::Missing(field) | TemplateError::Failed(field, _)) = &why;
        Self::new(Code::SCHEMA_VIOLATION, why.to_string())
            .with_detail("field", field.as_str())
            .with_detail("side", Side::Parameters.as_str())
    }
}
