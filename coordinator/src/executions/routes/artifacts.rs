//! Routes that store and fetch a tenant's artifacts.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use futures::{StreamExt, TryStreamExt, stream};
use toolbus_budget::Reservation;
use toolbus_core::redaction::masking;
use toolbus_infra::Infra;
use toolbus_infra::artifacts::{ArtifactOrigin, StoredArtifact};
use toolbus_infra::memory;
use toolbus_infra::postgres::executions;
use toolbus_schemas::api::endpoints::{self, FileContent, UploadQuery};
use toolbus_schemas::artifact::{self, Artifact};
use toolbus_schemas::{AgentContext, CallError, Code};

use crate::access::Bearer;
use crate::ingress::http::body::{BodyKind, ReceivedBody, UnreadBody};
use crate::ingress::http::extract::{PathId, Query, TenantMember};
use crate::ingress::http::handler::{HandledBy, RawReply, RouteHandler};
use crate::ingress::http::{ApiResult, App};

const MAX_LABEL_BYTES: usize = 255;
/// A download holds a part or two at a time.
const DOWNLOAD_BUFFER_BYTES: usize = 2 << 20;

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::UploadArtifact::handled_by(upload),
        endpoints::GetArtifact::handled_by(download),
    ]
}

async fn upload(
    State(app): State<App>,
    TenantMember(key): TenantMember,
    Query(UploadQuery { name }): Query<UploadQuery>,
    headers: HeaderMap,
    body: UnreadBody,
) -> ApiResult<(StatusCode, Json<Artifact>)> {
    let media_type = headers
        .get(header::CONTENT_TYPE)
        .and_then(|value| value.to_str().ok());
    let media_type = media_type.unwrap_or("application/octet-stream");
    for (field, text) in [
        ("name", name.as_deref().unwrap_or_default()),
        ("Content-Type", media_type),
    ] {
        if text.len() > MAX_LABEL_BYTES {
            return Err(CallError::for_field(
                Code::MALFORMED,
                field,
                format!("may have {MAX_LABEL_BYTES} bytes"),
            )
            .into());
        }
    }
    let ReceivedBody {
        bytes: content,
        reservation: _reservation,
    } = body.read(BodyKind::Artifact).await?;
    let stored = app
        .coordinator
        .infra
        .artifacts
        .put(ArtifactOrigin::Upload(&key.tenant_id), media_type, content)
        .await;
    Ok((
        StatusCode::CREATED,
        Json(Artifact {
            name,
            ..stored.map_err(CallError::from)?
        }),
    ))
}

async fn download(
    State(app): State<App>,
    TenantMember(key): TenantMember,
    PathId(id): PathId,
) -> ApiResult<RawReply<FileContent>> {
    let artifacts = &app.coordinator.infra.artifacts;
    let stored = find(&app.coordinator.infra, &key, &id).await?;
    let headers = [
        (header::CONTENT_TYPE, stored.media_type.clone()),
        (header::CONTENT_LENGTH, stored.bytes.to_string()),
        // A tool wrote it, so a browser must not run it as a page of this site.
        (header::CONTENT_DISPOSITION, "attachment".to_owned()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".to_owned()),
        (
            header::CONTENT_SECURITY_POLICY,
            "sandbox; default-src 'none'".to_owned(),
        ),
    ];
    let budget = &app.coordinator.infra.budget;
    let reservation = memory::reserve_reply(
        budget,
        &key.tenant_id,
        (stored.bytes as usize).min(DOWNLOAD_BUFFER_BYTES),
    )
    .await?;
    // The first part is read now, so that an unavailable store gives an error response and not a
    // truncated body.
    let mut parts = artifacts.read(stored).boxed();
    let first = parts.next().await.transpose().map_err(CallError::from)?;
    let parts = stream::iter(first.map(Ok)).chain(parts).inspect(move |_| {
        let _kept_until_the_last_part = &reservation;
    });
    Ok(RawReply::new((headers, Body::from_stream(parts))))
}

/// Finds an artifact that `reader` may fetch. One that belongs to a call is as visible as that
/// call's result. It cannot be masked, since its id is its hash, so if it would need masking only
/// the call's maker gets it.
pub(crate) async fn find(
    infra: &Infra,
    reader: &Arc<Bearer>,
    id: &str,
) -> ApiResult<StoredArtifact> {
    let caller = reader.to_caller(&AgentContext::default())?;
    let stored = infra
        .artifacts
        .find(caller.as_reader(), id)
        .await
        .map_err(CallError::from)?;
    let stored = stored.ok_or_else(|| artifact::not_found(id))?;
    let Some(execution_id) = stored.execution_id else {
        return Ok(stored);
    };
    let owner = executions::by_id(&infra.store, execution_id)
        .await?
        .map(|found| found.execution);
    let owner = owner
        .filter(|owner| reader.can_see(owner))
        .ok_or_else(|| artifact::not_found(id))?;
    if !reader.can_read_unmasked(&owner)
        && (stored.is_sensitive || holds_personal_data(infra, reader, stored.clone()).await?)
    {
        let message = "the artifact holds sensitive or personal data, so only the maker of its \
            call may fetch it";
        return Err(CallError::new(Code::NOT_ALLOWED, message).into());
    }
    Ok(stored)
}

/// Reads a whole artifact. It counts against the reader's tenant until the reservation is dropped.
pub(crate) async fn read_into_memory(
    infra: &Infra,
    reader: &Bearer,
    stored: StoredArtifact,
) -> Result<(Vec<u8>, Reservation), CallError> {
    let reservation =
        memory::reserve_reply(&infra.budget, &reader.tenant_id, stored.bytes as usize).await?;
    let parts = infra.artifacts.read(stored).try_collect::<Vec<_>>().await?;
    Ok((parts.concat(), reservation))
}

async fn holds_personal_data(
    infra: &Infra,
    reader: &Bearer,
    stored: StoredArtifact,
) -> ApiResult<bool> {
    let (content, _reservation) = read_into_memory(infra, reader, stored).await?;
    Ok(tokio::task::block_in_place(
        || match serde_json::from_slice::<toolbus_schemas::Json>(&content) {
            Ok(mut json) => masking::mask_json(&mut json, &masking::mask_personal_data),
            Err(_) => content
                .utf8_chunks()
                .any(|chunk| masking::mask_personal_data(chunk.valid()) != chunk.valid()),
        },
    ))
}
