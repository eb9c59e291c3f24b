//! Routes that store and fetch a tenant's artifacts.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use serde::Deserialize;
use tokio::sync::Semaphore;
use toolbus_schemas::artifact::{self, Artifact};
use toolbus_schemas::limits::ARTIFACT_BYTES;
use toolbus_schemas::{CallError, Code};

use super::extract::{Id, Member, Query, read_body};
use super::{Answer, App};

const TURN_DEADLINE: Duration = Duration::from_secs(30);
const UPLOADS_PER_TENANT: usize = 3;
const LABEL_BYTES: usize = 255;

#[derive(Deserialize)]
pub(super) struct UploadQuery {
    name: Option<String>,
}

pub(super) async fn upload(
    State(app): State<App>,
    Member(key): Member,
    Query(UploadQuery { name }): Query<UploadQuery>,
    headers: HeaderMap,
    body: Body,
) -> Answer<(StatusCode, Json<Artifact>)> {
    let media_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let media_type = media_type.unwrap_or("application/octet-stream");
    for (field, text) in [("name", name.as_deref().unwrap_or_default()), ("Content-Type", media_type)] {
        if text.len() > LABEL_BYTES {
            return Err(CallError::at(Code::MALFORMED, field, format!("may have {LABEL_BYTES} bytes")).into());
        }
    }
    let own = app.tenant_uploads.get_with_by_ref(&key.tenant_id, || Semaphore::new(UPLOADS_PER_TENANT).into());
    let turn = tokio::time::timeout(TURN_DEADLINE, async { (own.acquire().await, app.uploads.acquire().await) }).await;
    let _turn = turn.map_err(|_| CallError::unavailable("the artifact store"))?;
    let content = read_body(body, ARTIFACT_BYTES).await?;
    let stored = app.coordinator.backplane.artifacts.put(&key.tenant_id, media_type, content).await;
    Ok((StatusCode::CREATED, Json(Artifact { name, ..stored.map_err(CallError::from)? })))
}

pub(super) async fn download(State(app): State<App>, Member(key): Member, Id(id): Id) -> Answer<Response> {
    let artifacts = &app.coordinator.backplane.artifacts;
    let stored = artifacts.find(&key.tenant_id, &id).await.map_err(CallError::from)?;
    let stored = stored.ok_or_else(|| artifact::not_found(&id))?;
    let headers = [
        (header::CONTENT_TYPE, stored.media_type.clone()),
        (header::CONTENT_LENGTH, stored.bytes.to_string()),
        // A tool wrote it, so a browser must not run it as a page of this site.
        (header::CONTENT_DISPOSITION, "attachment".to_owned()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".to_owned()),
        (header::CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'".to_owned()),
    ];
    // The first part is read now, so that a store that is away gets an error and not a cut body.
    let mut parts = artifacts.read(stored).boxed();
    let first = parts.next().await.transpose().map_err(CallError::from)?;
    Ok((headers, Body::from_stream(stream::iter(first.map(Ok)).chain(parts))).into_response())
}
