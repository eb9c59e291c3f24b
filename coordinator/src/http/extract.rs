//! What handlers take from a request. Every rejection is an error object with a code.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::FromRequestParts;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use futures::StreamExt;
use serde::de::DeserializeOwned;
use toolbus_backplane::store::keys::Key;
use toolbus_backplane::store::tools::SHARED;
use toolbus_schemas::api::Role;
use toolbus_schemas::{CallError, Code, excerpt};

use super::{Answer, App, Failure};
use crate::access::{Principal, require_role};

const BODY_DEADLINE: Duration = Duration::from_secs(120);
/// This much of an oversized body is read and dropped, so that its sender gets to read the refusal.
const BYTES_DRAINED: usize = 64 << 20;

impl FromRequestParts<App> for Principal {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Answer<Self> {
        let header = parts.headers.get(AUTHORIZATION).and_then(|value| std::str::from_utf8(value.as_bytes()).ok());
        let bearer = header
            .and_then(|header| header.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let (_, token) =
            bearer.ok_or_else(|| CallError::new(Code::INVALID_TOKEN, "send a key as `Authorization: Bearer KEY`"))?;
        Ok(app.coordinator.access.authenticate(token.trim()).await?)
    }
}

/// Any key of a tenant.
pub(super) struct Member(pub Arc<Key>);

impl FromRequestParts<App> for Member {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Answer<Self> {
        match Principal::from_request_parts(parts, app).await? {
            Principal::Key(key) => Ok(Self(key)),
            Principal::Operator => Err(CallError::new(
                Code::NOT_ALLOWED,
                "the operator's key has no tenant: make a tenant's key and use that",
            )
            .into()),
        }
    }
}

/// A tenant's admin, or the operator.
pub(super) struct Admin(pub Option<Arc<Key>>);

impl Admin {
    pub(super) fn tenant_id(&self) -> Option<&str> {
        self.0.as_ref().map(|key| key.tenant_id.as_str())
    }

    /// Whose tools it manages.
    pub(super) fn owner(&self) -> &str {
        self.tenant_id().unwrap_or(SHARED)
    }
}

impl FromRequestParts<App> for Admin {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Answer<Self> {
        let Principal::Key(key) = Principal::from_request_parts(parts, app).await? else { return Ok(Self(None)) };
        require_role(&key, &[Role::Admin], "manage the tenant")?;
        Ok(Self(Some(key)))
    }
}

/// The one parameter of the path, which holds no control character.
pub(super) struct Id(pub String);

impl FromRequestParts<App> for Id {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Answer<Self> {
        let id = axum::extract::Path::<String>::from_request_parts(parts, app).await.ok();
        let id = id.map(|path| path.0).filter(|id| !id.contains(char::is_control));
        Ok(Self(id.ok_or_else(|| {
            CallError::at(Code::MALFORMED, "id", "in the path must be UTF-8 with no control character")
        })?))
    }
}

pub(super) struct Query<T>(pub T);

impl<T: DeserializeOwned> FromRequestParts<App> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &App) -> Answer<Self> {
        let malformed = |cause: &str| CallError::new(Code::MALFORMED, excerpt(cause, 400));
        if parts.uri.query().is_some_and(|query| query.contains("%00")) {
            return Err(malformed("the query holds a NUL").into());
        }
        Ok(Self(
            axum::extract::Query::try_from_uri(&parts.uri).map_err(|rejection| malformed(&rejection.body_text()))?.0,
        ))
    }
}

/// Reads a body of at most `limit` bytes. Handlers call it after the key has been checked.
pub(super) async fn read_body(body: Body, limit: usize) -> Result<Bytes, CallError> {
    let read = async {
        let (mut chunks, mut bytes, mut total) = (body.into_data_stream(), Vec::new(), 0);
        while total <= limit + BYTES_DRAINED
            && let Some(chunk) = chunks.next().await
        {
            let chunk = chunk.map_err(|_| CallError::new(Code::MALFORMED, "the body was cut short"))?;
            total += chunk.len();
            if total <= limit {
                bytes.extend_from_slice(&chunk);
            }
        }
        if total > limit {
            return Err(CallError::new(Code::TOO_LARGE, format!("the body is over its limit of {limit} bytes")));
        }
        Ok(bytes.into())
    };
    tokio::time::timeout(BODY_DEADLINE, read)
        .await
        .map_err(|_| CallError::new(Code::MALFORMED, "the body did not arrive in time"))?
}
