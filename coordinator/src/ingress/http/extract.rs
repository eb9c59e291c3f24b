//! What handlers take from a request. Every rejection is an error object with a code.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use serde::de::DeserializeOwned;
use toolbus_infra::postgres::tools::SHARED_OWNER;
use toolbus_infra::telemetry::traces::{self, TraceParent};
use toolbus_schemas::api::endpoints::Route;
use toolbus_schemas::{AgentContext, CallError, Code, Name, TenantId, check_id, excerpt};

use super::body::{BodyKind, UnreadBody};
use super::{ApiError, ApiResult, App};
use crate::access::{Bearer, Principal};

const MAX_JSON_BYTES: usize = 256 * 1024;

/// Only the guard inserts a principal, so a route without the guard refuses everybody.
impl FromRequestParts<App> for Principal {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &App) -> ApiResult<Self> {
        Ok(parts
            .extensions
            .get()
            .cloned()
            .ok_or_else(|| CallError::new(Code::NOT_ALLOWED, "this route has no rule"))?)
    }
}

impl Principal {
    pub(crate) fn tenant_id(&self) -> Option<&TenantId> {
        if let Self::Member(bearer) = self {
            Some(&bearer.tenant_id)
        } else {
            None
        }
    }

    /// The owner of the tools that this principal reads and manages.
    pub(crate) fn owner(&self) -> &TenantId {
        self.tenant_id().unwrap_or(SHARED_OWNER)
    }
}

/// The key or token of a tenant. It rejects the operator's key.
pub(crate) struct TenantMember(pub Arc<Bearer>);

impl FromRequestParts<App> for TenantMember {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> ApiResult<Self> {
        match Principal::from_request_parts(parts, app).await? {
            Principal::Member(bearer) => Ok(Self(bearer)),
            Principal::Operator => {
                Err(CallError::new(Code::NOT_ALLOWED, "the operator's key has no tenant").into())
            }
        }
    }
}

/// The one parameter of the path.
pub(crate) struct PathId(pub String);

/// The one parameter of the path, which must be a valid [`Name`].
pub(crate) struct PathName(pub String);

/// The two parameters of the path.
pub(crate) struct PathIds(pub String, pub String);

async fn path<const N: usize>(parts: &mut Parts, app: &App) -> ApiResult<[String; N]> {
    let ids = axum::extract::Path::<Vec<String>>::from_request_parts(parts, app)
        .await
        .ok();
    let ids: Option<[String; N]> = ids.and_then(|path| path.0.try_into().ok());
    let ids = ids
        .ok_or_else(|| CallError::for_field(Code::MALFORMED, "id", "in the path must be UTF-8"))?;
    ids.iter().try_for_each(|id| check_id("id", Some(id)))?;
    Ok(ids)
}

impl FromRequestParts<App> for PathId {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> ApiResult<Self> {
        path(parts, app).await.map(|[id]| Self(id))
    }
}

impl FromRequestParts<App> for PathName {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> ApiResult<Self> {
        let [name] = path(parts, app).await?;
        Ok(Self(
            Name::try_from(name)
                .map_err(|problem| CallError::new(Code::MALFORMED, problem))?
                .to_string(),
        ))
    }
}

impl FromRequestParts<App> for PathIds {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> ApiResult<Self> {
        path(parts, app)
            .await
            .map(|[first, second]| Self(first, second))
    }
}

/// A small JSON body. An empty one is `{}`.
pub(crate) struct JsonBody<T>(pub T);

impl<T: DeserializeOwned> axum::extract::FromRequest<App> for JsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: axum::extract::Request, app: &App) -> ApiResult<Self> {
        let body = UnreadBody::from_request(request, app)
            .await?
            .read_and_reserve_for_parsing(BodyKind::Json(MAX_JSON_BYTES))
            .await?;
        Ok(Self(parse(&body.bytes)?))
    }
}

/// A small JSON body that the handler inspects before it gives it a type.
pub(crate) struct UntypedJsonBody(pub serde_json::Value);

impl axum::extract::FromRequest<App> for UntypedJsonBody {
    type Rejection = ApiError;

    async fn from_request(request: axum::extract::Request, app: &App) -> ApiResult<Self> {
        let JsonBody(value) = JsonBody::from_request(request, app).await?;
        Ok(Self(value))
    }
}

pub(crate) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, CallError> {
    let body = body
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(body)
        .trim_ascii();
    let mut reader =
        serde_json::Deserializer::from_slice(if body.is_empty() { b"{}" } else { body });
    let read = serde_path_to_error::deserialize(&mut reader).map_err(|error| error.to_string());
    let read = read.and_then(|value| {
        reader
            .end()
            .map(|()| value)
            .map_err(|error| error.to_string())
    });
    read.map_err(|problem| CallError::new(Code::MALFORMED, excerpt(&problem, 400)))
}

pub(crate) struct Query<T>(pub T);

impl<T: DeserializeOwned> FromRequestParts<App> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &App) -> ApiResult<Self> {
        let malformed = |cause: &str| CallError::new(Code::MALFORMED, excerpt(cause, 400));
        if parts.uri.query().is_some_and(|query| query.contains("%00")) {
            return Err(malformed("the query holds a NUL").into());
        }
        Ok(Self(
            axum::extract::Query::try_from_uri(&parts.uri)
                .map_err(|rejection| malformed(&rejection.body_text()))?
                .0,
        ))
    }
}

/// The caller's identity from the query string, for routes whose body has no place for it.
pub(crate) struct CallerContext(pub AgentContext);

impl FromRequestParts<App> for CallerContext {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> ApiResult<Self> {
        let Query(context) = Query::<AgentContext>::from_request_parts(parts, app).await?;
        let AgentContext {
            agent_did,
            session_id,
            project_id,
            user_id,
            ..
        } = &context;
        for (field, id) in [
            ("agent_did", agent_did),
            ("session_id", session_id),
            ("project_id", project_id),
            ("user_id", user_id),
        ] {
            check_id(field, id.as_deref())?;
        }
        Ok(Self(AgentContext {
            capability_token: None,
            ..context
        }))
    }
}

/// The route that a call came by, and the trace that it continues.
#[derive(Clone, Copy)]
pub(crate) struct RequestOrigin {
    pub route: &'static str,
    pub trace: Option<TraceParent>,
}

impl FromRequestParts<App> for RequestOrigin {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &App) -> ApiResult<Self> {
        let trace = parts
            .headers
            .get(traces::HEADER)
            .and_then(|value| TraceParent::parse(value.to_str().ok()?));
        Ok(Self {
            route: parts
                .extensions
                .get::<Route>()
                .map_or("", |route| route.path),
            trace,
        })
    }
}

/// The key or token as it was sent.
pub(crate) struct BearerSecret(pub String);

impl FromRequestParts<App> for BearerSecret {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &App) -> ApiResult<Self> {
        Ok(Self(
            super::authorize::bearer_secret(&parts.headers)?.to_owned(),
        ))
    }
}
