//! Reads a request's body, once the memory for it has been reserved.

use std::sync::Arc;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use futures::StreamExt;
use tokio::time::timeout;
use toolbus_budget::Reservation;
use toolbus_infra::http_server::{BODY_TIMEOUT, PROGRESS_TIMEOUT};
use toolbus_infra::memory::{self, SMALL_BYTES};
use toolbus_schemas::limits::{MAX_ARTIFACT_BYTES, MAX_MANIFEST_BYTES, MAX_REQUEST_BYTES};
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{CallError, Code, TenantId};

use super::{ApiError, ApiResult, App};
use crate::access::Principal;

/// A body that has not been read yet.
pub(crate) struct UnreadBody {
    app: App,
    /// The memory account to charge: the tenant's id, or none for the operator and for a route
    /// that needs no key.
    account: TenantId,
    body: Body,
}

/// The kind of body that a route takes, which sets its size limit and its memory reservation.
#[derive(Clone, Copy)]
pub(crate) enum BodyKind {
    /// JSON of at most this many bytes.
    Json(usize),
    Artifact,
    Manifest,
}

pub(crate) const CALL_BODY: BodyKind = BodyKind::Json(MAX_REQUEST_BYTES);

pub(crate) struct ReceivedBody {
    pub bytes: Bytes,
    pub reservation: Reservation,
}

impl FromRequest<App> for UnreadBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &App) -> ApiResult<Self> {
        let account = request
            .extensions()
            .get()
            .and_then(Principal::tenant_id)
            .cloned()
            .unwrap_or_else(TenantId::none);
        Ok(Self {
            app: app.clone(),
            account,
            body: request.into_body(),
        })
    }
}

impl BodyKind {
    fn limit(self) -> usize {
        match self {
            Self::Json(limit) => limit,
            Self::Artifact => MAX_ARTIFACT_BYTES,
            Self::Manifest => MAX_MANIFEST_BYTES,
        }
    }

    fn memory_for(self, bytes: usize) -> usize {
        match self {
            Self::Json(_) | Self::Manifest => memory::for_request(bytes),
            Self::Artifact => memory::for_request(0) + bytes + bytes / 4,
        }
    }
}

impl UnreadBody {
    pub(crate) async fn read(self, kind: BodyKind) -> Result<ReceivedBody, CallError> {
        let declared = self.body.size_hint().exact().map(|bytes| bytes as usize);
        let Self { app, account, body } = self;
        let mut chunks = body.into_data_stream();
        let pool = &app.coordinator.infra.budget.requests;
        // A caller whose calls pile up is refused at once. Uploads come in bursts and have nowhere
        // else to wait, so more of them may queue.
        let max_waiting = if let BodyKind::Json(_) = kind {
            pool.total()
        } else {
            16 * pool.total()
        };
        let reserve = async |bytes| {
            memory::reserve(pool, &account, kind.memory_for(bytes), max_waiting).await
        };
        let read = async {
            let mut expected = declared.unwrap_or(SMALL_BYTES.min(kind.limit()));
            if expected > kind.limit() {
                return Err(too_large(kind));
            }
            let mut reservation = reserve(expected).await?;
            let mut bytes = Vec::with_capacity(declared.unwrap_or(0));
            while let Some(chunk) = next_chunk(&mut chunks).await? {
                if bytes.len() + chunk.len() > kind.limit() {
                    return Err(too_large(kind));
                }
                if bytes.len() + chunk.len() > expected {
                    expected = kind.limit();
                    drop(reservation);
                    reservation = reserve(expected).await?;
                }
                bytes.extend_from_slice(&chunk);
            }
            Ok(ReceivedBody {
                bytes: bytes.into(),
                reservation,
            })
        };
        timeout(BODY_TIMEOUT, read)
            .await
            .unwrap_or_else(|_| Err(too_slow()))
    }

    /// Reads the body, and also reserves the memory for keeping its parsed form while its calls
    /// run.
    pub(crate) async fn read_and_reserve_for_parsing(
        self,
        kind: BodyKind,
    ) -> Result<ReceivedBody, CallError> {
        let app = self.app.clone();
        let account = self.account.clone();
        let mut received = self.read(kind).await?;
        let size = JsonSize::of(&received.bytes).check_value_count("the body")?;
        let needed = kind.memory_for(size.bytes) + size.weight();
        if !received.reservation.try_grow_to(needed) {
            let pool = &app.coordinator.infra.budget.requests;
            let ReceivedBody { bytes, reservation } = received;
            drop(reservation);
            received = ReceivedBody {
                bytes,
                reservation: memory::reserve(pool, &account, needed, pool.total()).await?,
            };
        }
        Ok(received)
    }
}

impl ReceivedBody {
    pub(crate) fn into_reservation(self) -> Option<Arc<Reservation>> {
        Some(self.reservation.into())
    }
}

async fn next_chunk(chunks: &mut BodyDataStream) -> Result<Option<Bytes>, CallError> {
    let next = timeout(PROGRESS_TIMEOUT, chunks.next())
        .await
        .map_err(|_| too_slow())?;
    next.transpose()
        .map_err(|_| CallError::new(Code::MALFORMED, "the body was cut short"))
}

fn too_large(kind: BodyKind) -> CallError {
    let limit = kind.limit();
    let error = CallError::new(
        Code::TOO_LARGE,
        format!("the body is over its limit of {limit} bytes"),
    );
    error
        .with_detail("limit", "body_bytes")
        .with_detail("value", limit)
}

fn too_slow() -> CallError {
    let pause = PROGRESS_TIMEOUT.as_secs();
    let whole = BODY_TIMEOUT.as_secs();
    let message = format!(
        "the body did not arrive in time: it may pause for {pause} s, and take {whole} s in all"
    );
    CallError::new(Code::MALFORMED, message).with_detail("limit", "body_time")
}
