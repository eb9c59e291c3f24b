//! Routes that register MCP servers, and that show and accept the changes of their tools.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::{Extension, Json};
use serde_json::json;
use toolbus_core::mcp::ToolListing;
use toolbus_infra::catalog::Definition;
use toolbus_infra::postgres::{servers, workers};
use toolbus_schemas::api::endpoints::{self, PageQuery};
use toolbus_schemas::api::{Page, Removed};
use toolbus_schemas::mcp::{Acceptance, ServerInfo};
use toolbus_schemas::state::Purpose;
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{CallError, Code, Request};

use crate::access::Bearer;
use crate::admission::Submission;
use crate::ingress::http::authorize::{AuditDetails, Audited};
use crate::ingress::http::body::{BodyKind, ReceivedBody, UnreadBody};
use crate::ingress::http::extract::{JsonBody, PathName, Query, RequestOrigin, TenantMember};
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App, page, page_size, removed};
use crate::registry::mcp_servers::RegisteredServer;

/// A worker may first have to install the server's packages.
const LISTING_TIMEOUT: Duration = Duration::from_mins(10);

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::RegisterMcpServer::handled_by(register),
        endpoints::ListMcpServers::handled_by(list),
        endpoints::GetMcpServer::handled_by(show),
        endpoints::AcceptChange::handled_by(accept),
        endpoints::RemoveMcpServer::handled_by(remove),
    ]
}

async fn register(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    body: UnreadBody,
) -> ApiResult<Audited<ServerInfo>> {
    let ReceivedBody { bytes, reservation } = body.read(BodyKind::Manifest).await?;
    let manifest = app
        .coordinator
        .infra
        .budget
        .evaluator
        .read_server(&admin.tenant_id, &bytes)
        .await?;
    drop(bytes);
    let coordinator = &app.coordinator;
    let registry = &app.coordinator.registry;
    let owner = &admin.tenant_id;
    let id = manifest.tool_id.to_string();
    let name = manifest.server_name().unwrap_or_default().to_owned();
    if !workers::capacity(&coordinator.infra.store)
        .await?
        .iter()
        .any(|pool| pool.pool == *manifest.pool && pool.workers > 0)
    {
        let problem = format!(
            "has no worker, and only a worker can list the server's tools: start one for `{}`",
            manifest.pool
        );
        return Err(CallError::for_field(Code::UNAVAILABLE, "pool", problem).into());
    }
    for other in registry
        .versions(owner, &id)
        .await?
        .iter()
        .filter(|other| other.status != ToolStatus::Removed)
    {
        if registry
            .definition(other)
            .await?
            .manifest
            .run
            .server()
            .is_none()
        {
            return Err(CallError::for_field(
                Code::VERSION_EXISTS,
                "name",
                format!("is taken by the tool {id}"),
            )
            .into());
        }
    }
    let registered = registry.register(owner, manifest).await?;
    drop(reservation);
    let server = registry
        .definition(
            &registry
                .find(owner, &id, Some(&registered.version.to_string()))
                .await?,
        )
        .await?;
    let listing = async {
        let listing = list_tools(&app, &admin, &server).await?;
        let known = RegisteredServer::read(coordinator, owner, &name).await?;
        known
            .check_names(&server, &listing)
            .map(|()| (listing, known))
    };
    let listing = listing.await;
    if listing.is_err() && registered.created {
        registry
            .set_status(owner, &id, Some(&registered.version), ToolStatus::Removed)
            .await?;
    }
    let (listing, known) = listing?;
    let skipped = known.reconcile(&server, &listing).await?;
    let info = ServerInfo {
        skipped,
        partial_listing: !listing.is_complete,
        ..RegisteredServer::read(coordinator, owner, &name)
            .await?
            .info()
    };
    let details = json!({
        "version": registered.version,
        "tools": info.tools.len(),
        "skipped": info.skipped.len(),
    });
    Ok((
        Extension(AuditDetails {
            subject: Some(name),
            details: Some(details.to_string()),
            ..AuditDetails::default()
        }),
        Json(info),
    ))
}

async fn list_tools(
    app: &App,
    admin: &Arc<Bearer>,
    server: &Definition,
) -> Result<ToolListing, CallError> {
    let request = Request {
        tool_id: server.manifest.tool_id.to_string(),
        tool_version: Some(server.version.to_string()),
        expires_in_seconds: Some(LISTING_TIMEOUT.as_secs_f64()),
        priority: Some(10),
        ..Request::default()
    };
    let response = app
        .submit(
            Submission {
                bearer: Some(Arc::clone(admin)),
                purpose: Purpose::ListServerTools,
                ..Submission::new(request, 0)
            },
            RequestOrigin {
                route: "/v1/mcp-servers",
                trace: None,
            },
        )
        .await
        .wait(LISTING_TIMEOUT)
        .await;
    if let Some(error) = response.error {
        return Err(CallError {
            message: format!("the server's tools cannot be listed: {}", error.message),
            ..error
        });
    }
    response
        .result
        .and_then(|result| result.parse().ok())
        .ok_or_else(|| CallError::unavailable("a worker to list the server's tools"))
}

async fn list(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    Query(query): Query<PageQuery>,
) -> ApiResult<Json<Page<ServerInfo>>> {
    let size = page_size(query.limit);
    let names = page(
        servers::names(
            &app.coordinator.infra.store,
            &admin.tenant_id,
            &query.cursor,
            size + 1,
        )
        .await?,
        size,
        String::clone,
    );
    let mut items = Vec::new();
    for name in &names.items {
        match RegisteredServer::read(&app.coordinator, &admin.tenant_id, name).await {
            Err(error) if error.code == Code::NOT_FOUND => {}
            read => items.push(read?.info()),
        }
    }
    Ok(Json(Page {
        items,
        next_cursor: names.next_cursor,
    }))
}

async fn show(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathName(name): PathName,
) -> ApiResult<Json<ServerInfo>> {
    Ok(Json(
        RegisteredServer::read(&app.coordinator, &admin.tenant_id, &name)
            .await?
            .info(),
    ))
}

async fn accept(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathName(name): PathName,
    JsonBody(acceptance): JsonBody<Acceptance>,
) -> ApiResult<Audited<ServerInfo>> {
    let read = || RegisteredServer::read(&app.coordinator, &admin.tenant_id, &name);
    let accepted = read().await?.accept(&acceptance).await?;
    let change = AuditDetails {
        subject: Some(acceptance.tool_id),
        details: Some(json!(accepted).to_string()),
        ..AuditDetails::default()
    };
    Ok((Extension(change), Json(read().await?.info())))
}

async fn remove(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathName(name): PathName,
) -> ApiResult<Audited<Removed>> {
    RegisteredServer::read(&app.coordinator, &admin.tenant_id, &name)
        .await?
        .remove_where(|_| true)
        .await?;
    removed(true, "MCP server", name)
}
