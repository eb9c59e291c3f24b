//! Serves HTTP. It gathers every feature's routes, and puts the guard before each, so that no route
//! can skip its access rule. Only health, metrics and the console's files are served without it.

mod openapi;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::middleware::from_fn_with_state;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use toolbus_infra::{http_server, telemetry};
use toolbus_schemas::api::endpoints::Route;

use super::http::handler::RouteHandler;
use super::http::{App, authorize, console, routing_error};
use super::{agent_calls, mcp, model_api};
use crate::access::routes::{credentials, keys, policies, tenant, tokens};
use crate::executions::routes::{artifacts, checkpoints, history, invoke};
use crate::operations::{breakers, dead_letters};
use crate::registry::routes::{mcp_servers, rollouts, tools};
use crate::{
    Coordinator, approvals, audit, callbacks, discovery, events, hooks, jobs, overview, projects,
    triggers,
};

pub(crate) async fn serve(
    coordinator: &Arc<Coordinator>,
    listener: TcpListener,
    stop: CancellationToken,
) {
    let max_connections = http_server::max_connections(coordinator.infra.budget.bytes());
    let app = App::new(coordinator, max_connections, stop.clone());
    let routes = api_router(app)
        .merge(console::files())
        .merge(telemetry::routes(Arc::clone(&coordinator.infra)))
        .fallback(async || {
            routing_error(
                StatusCode::NOT_FOUND,
                "there is no such route: /openapi.json lists them",
            )
        })
        .method_not_allowed_fallback(async || {
            routing_error(
                StatusCode::METHOD_NOT_ALLOWED,
                "this route does not take that method",
            )
        });
    http_server::serve(listener, routes, max_connections, stop).await;
}

/// Every route of the HTTP API.
pub fn routes() -> Vec<Route> {
    route_handlers().map(|handler| handler.route).collect()
}

fn route_handlers() -> impl Iterator<Item = RouteHandler> {
    let by_feature = [
        keys::routes(),
        tokens::routes(),
        tenant::routes(),
        policies::routes(),
        hooks::routes::routes(),
        triggers::routes::routes(),
        credentials::routes(),
        callbacks::routes::routes(),
        tools::routes(),
        rollouts::routes(),
        mcp_servers::routes(),
        discovery::routes::routes(),
        invoke::routes(),
        model_api::routes(),
        agent_calls::routes(),
        mcp::routes(),
        history::routes(),
        checkpoints::routes(),
        approvals::routes::routes(),
        artifacts::routes(),
        projects::routes(),
        overview::routes(),
        events::routes(),
        breakers::routes(),
        dead_letters::routes(),
        jobs::routes::routes(),
        console::routes(),
        audit::routes::routes(),
        openapi::routes(),
    ];
    by_feature.into_iter().flatten()
}

fn api_router(app: App) -> Router {
    let mut router = Router::new();
    for RouteHandler { route, handler } in route_handlers() {
        let path = route.path;
        let guard = from_fn_with_state((app.clone(), route), authorize::guard);
        router = router.route(path, handler.route_layer(guard));
    }
    router.with_state(app)
}
