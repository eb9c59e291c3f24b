//! What the handlers of HTTP routes are built from: shared state, extractors, errors, paging and
//! the guard. Features import this module, and [`super::router`] imports the features.

pub(crate) mod authorize;
pub(crate) mod body;
pub(crate) mod call;
pub(crate) mod console;
pub(crate) mod extract;
pub(crate) mod handler;
mod query_names;
mod tenant_share;

use std::sync::Arc;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::sync::CancellationToken;
use toolbus_budget::FairPool;
use toolbus_infra::postgres::{StoreError, StoredCall};
use toolbus_schemas::api::{ErrorBody, Page, Removed};
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{CallError, Code, TenantId};

use self::authorize::{Audited, with_audit};
use crate::events::readers::EventReaders;
use crate::intake::Recorder;
use crate::{Coordinator, access};

const LISTING_CONCURRENCY: usize = 2;
const PERMIT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(15);
const DEFAULT_PAGE_SIZE: u32 = 100;
pub(crate) const MAX_PAGE_SIZE: u32 = 1000;

#[derive(Clone)]
pub(crate) struct App {
    pub coordinator: Arc<Coordinator>,
    pub recorder: Recorder,
    /// One unit is reserved for each request in progress, so that tenants share the connections.
    pub connections: FairPool,
    /// Limits concurrent listings. A filtered list may scan a long history, and must leave database
    /// connections for the calls.
    pub listings: Arc<Semaphore>,
    /// Limits concurrent verifications, each of which reads a whole audit trail.
    pub verifications: Arc<Semaphore>,
    pub dead_queue: Arc<Semaphore>,
    pub event_readers: Arc<EventReaders>,
    /// Ends the streams of events.
    pub stop: CancellationToken,
}

impl App {
    pub(crate) fn new(
        coordinator: &Arc<Coordinator>,
        max_connections: usize,
        stop: CancellationToken,
    ) -> Self {
        Self {
            coordinator: Arc::clone(coordinator),
            recorder: Recorder::new(coordinator),
            connections: FairPool::new(max_connections),
            listings: Semaphore::new(LISTING_CONCURRENCY).into(),
            verifications: Semaphore::new(LISTING_CONCURRENCY).into(),
            dead_queue: Semaphore::new(1).into(),
            event_readers: Arc::default(),
            stop,
        }
    }

    /// Runs `work`, which parses the call's parameters, within its tenant's share of the memory.
    pub(crate) async fn with_parse_budget<T>(
        &self,
        tenant_id: &TenantId,
        call: &StoredCall,
        work: impl FnOnce() -> T,
    ) -> T {
        let size = JsonSize::of(call.parameters.as_str());
        self.coordinator
            .infra
            .budget
            .with_parse_memory(tenant_id, size, async { work() })
            .await
    }
}

pub(crate) fn routing_error(status: StatusCode, message: &str) -> Response {
    (
        status,
        Json(ErrorBody {
            error: CallError::new(Code::MALFORMED, message),
        }),
    )
        .into_response()
}

pub(crate) struct ApiError(pub CallError);

pub(crate) type ApiResult<T> = Result<T, ApiError>;

impl From<CallError> for ApiError {
    fn from(error: CallError) -> Self {
        Self(error)
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        Self(access::unavailable(error))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        error_response(
            &self.0,
            (
                axum::Extension(self.0.clone()),
                Json(ErrorBody {
                    error: self.0.clone(),
                }),
            ),
        )
    }
}

pub(crate) fn error_response(error: &CallError, body: impl IntoResponse) -> Response {
    let status = StatusCode::from_u16(error.code.http_status()).unwrap_or(StatusCode::BAD_REQUEST);
    let mut response = (status, body).into_response();
    let retry_after_ms = error
        .details
        .get("retry_after_ms")
        .and_then(|ms| ms.as_u64())
        .unwrap_or(1);
    response.headers_mut().extend(match status {
        StatusCode::UNAUTHORIZED => {
            Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")))
        }
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            Some((header::RETRY_AFTER, retry_after_ms.div_ceil(1000).into()))
        }
        _ => None,
    });
    response
}

pub(crate) async fn acquire_permit(permits: &Semaphore) -> ApiResult<SemaphorePermit<'_>> {
    let permit = tokio::time::timeout(PERMIT_TIMEOUT, permits.acquire())
        .await
        .ok()
        .and_then(Result::ok);
    Ok(permit.ok_or_else(|| CallError::unavailable("the list"))?)
}

pub(crate) fn no_such(thing: &str) -> ApiError {
    CallError::for_field(Code::NOT_FOUND, "id", format!("names no {thing}")).into()
}

pub(crate) fn removed(was_there: bool, thing: &str, name: String) -> ApiResult<Audited<Removed>> {
    if was_there {
        Ok(with_audit(name.clone(), Removed { removed: name }))
    } else {
        Err(no_such(thing))
    }
}

/// Wraps a list that is too short to need paging.
pub(crate) fn single_page<T>(items: impl IntoIterator<Item = T>) -> Json<Page<T>> {
    Json(Page {
        items: items.into_iter().collect(),
        next_cursor: None,
    })
}

pub(crate) fn page_size(limit: Option<u32>) -> u32 {
    limit.unwrap_or(DEFAULT_PAGE_SIZE).clamp(1, MAX_PAGE_SIZE)
}

/// `rows` were read with a limit of one more than `size`, which shows whether another page follows.
pub(crate) fn page<R>(mut rows: Vec<R>, size: u32, cursor: impl Fn(&R) -> String) -> Page<R> {
    let has_more = rows.len() > size as usize;
    rows.truncate(size as usize);
    Page {
        next_cursor: rows.last().filter(|_| has_more).map(cursor),
        items: rows,
    }
}
