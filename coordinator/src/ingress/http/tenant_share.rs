//! Keeps one tenant's requests within its share of the connections, and its replies within its
//! share of the memory.

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequestParts, RawPathParams, Request};
use axum::http::Method;
use axum::http::header::CONTENT_LENGTH;
use axum::response::Response;
use http_body_util::BodyExt;
use toolbus_budget::{Reservation, run_blocking};
use toolbus_infra::http_server::Connection;
use toolbus_infra::memory::{self, SMALL_BYTES};
use toolbus_infra::postgres;
use toolbus_infra::postgres::Store;
use toolbus_schemas::api::endpoints::Route;
use toolbus_schemas::limits::MAX_RESULT_BYTES;
use toolbus_schemas::{CallError, Code, TenantId};

use super::{ApiResult, App};

/// Serves a request of this tenant's with `handle`.
pub(crate) async fn within_share<F: Future<Output = ApiResult<Response>>>(
    app: App,
    tenant_id: TenantId,
    route: Route,
    request: Request,
    handle: impl FnOnce(Request) -> F,
) -> ApiResult<Response> {
    let connection_slot = app
        .connections
        .try_reserve(&tenant_id, 1)
        .ok_or_else(too_many_connections)?;
    let (mut parts, body) = request.into_parts();
    let in_use = parts.extensions.remove().map(Connection::mark_in_use);
    let stored_bytes = match RawPathParams::from_request_parts(&mut parts, &()).await {
        Ok(path) => {
            stored_bytes(
                &app.coordinator.infra.store,
                &tenant_id,
                &route,
                path.iter().next().map(|(_, id)| id),
            )
            .await?
        }
        Err(_) => 0,
    };
    let pool = app.coordinator.infra.budget.requests.clone();
    let account = memory::replies_account(&tenant_id);
    // Even where nothing is needed, a tenant that does not read its replies waits here.
    let reservation = memory::reserve(&pool, &account, stored_bytes, usize::MAX).await?;
    let is_large = stored_bytes > 0
        || body
            .size_hint()
            .upper()
            .is_none_or(|bytes| bytes as usize > SMALL_BYTES);
    let handled = handle(Request::from_parts(parts, body));
    let mut response = if is_large {
        run_blocking(handled).await
    } else {
        handled.await
    }?;
    if let Some(length) = response.body().size_hint().exact() {
        response
            .headers_mut()
            .entry(CONTENT_LENGTH)
            .or_insert(length.into());
    }
    let mut reservation = Some(reservation);
    let charge = move |bytes: Bytes| {
        let _kept_until_the_body_ends = (&connection_slot, &in_use);
        let charged =
            (bytes.len() > SMALL_BYTES).then(|| pool.force_reserve(&account, bytes.len()));
        reservation.take();
        charged.map_or_else(
            || bytes.clone(),
            |_reservation| {
                Bytes::from_owner(ChargedBytes {
                    bytes: bytes.clone(),
                    _reservation,
                })
            },
        )
    };
    Ok(response.map(|body| {
        let mut charge = charge;
        Body::new(body.map_frame(move |frame| frame.map_data(&mut charge)))
    }))
}

/// The memory that a route needs for what it reads from PostgreSQL. It is zero for the routes that
/// read little.
async fn stored_bytes(
    store: &Store,
    tenant_id: &TenantId,
    route: &Route,
    id: Option<&str>,
) -> ApiResult<usize> {
    let of_a_call =
        route.path.starts_with("/v1/executions/{id}") && !route.path.ends_with("/status");
    Ok(match (route.path, id) {
        (_, Some(id)) if of_a_call && !id.contains('\0') => {
            match postgres::executions::stored_bytes(store, tenant_id, id).await? {
                bytes if bytes <= SMALL_BYTES => 0,
                bytes => memory::for_reply(bytes),
            }
        }
        ("/v1/tools" | "/v1/approvals", _) if route.method == Method::GET => {
            memory::for_reply(MAX_RESULT_BYTES)
        }
        _ => 0,
    })
}

/// Bytes that count against their tenant until they have been written.
struct ChargedBytes {
    bytes: Bytes,
    _reservation: Reservation,
}

impl AsRef<[u8]> for ChargedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn too_many_connections() -> CallError {
    metrics::counter!("toolbus_limits_reached_total", "limit" => "connection_share").increment(1);
    let message = "the tenant has its share of this coordinator's connections: send the same \
        request again shortly";
    CallError::new(Code::TOO_MANY_CALLS, message)
        .with_detail("limit", "connection_share")
        .with_detail("retry_after_ms", memory::RETRY_AFTER_MS)
}
