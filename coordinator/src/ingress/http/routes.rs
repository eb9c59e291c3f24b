//! Every route but those of health, metrics and the console's files, with its rule. There is no
//! other way to add one.

use axum::Router;
use axum::handler::Handler;
use axum::http::Method;
use axum::middleware::from_fn_with_state;
use axum::routing::{MethodFilter, MethodRouter, on};
use toolbus_schemas::api::Role;
use toolbus_schemas::version::ToolStatus;

use super::extract::{PathId, PathIds};
use super::{App, authorize, console, openapi};
use crate::access::CALLER_ROLES;
use crate::access::routes::{credentials, keys, policies, tenant, tokens};
use crate::executions::routes::{artifacts, checkpoints, history, invoke};
use crate::ingress::{mcp, model_api};
use crate::operations::{breakers, dead_letters};
use crate::registry::routes::{mcp_servers, rollouts, tools};
use crate::{approvals, audit, callbacks, discovery, events, jobs, overview, projects};

#[derive(Clone, Debug)]
pub struct Route {
    pub method: Method,
    pub path: &'static str,
    /// A token has the role `agent`.
    pub(crate) roles: &'static [Role],
    pub(crate) is_for_operator: bool,
    /// What the audit trail calls the change that it makes.
    pub(crate) action: Option<&'static str>,
}

impl Route {
    /// It takes no key. Where it changes anything, its handler checks a signature.
    pub(crate) fn is_open(&self) -> bool {
        (self.roles, self.is_for_operator) == OPEN
    }
}

type Who = (&'static [Role], bool);

const OPEN: Who = (&[], false);
const ANY_MEMBER: Who = (
    &[Role::Agent, Role::Viewer, Role::Approver, Role::Admin],
    false,
);
const CALLER: Who = (CALLER_ROLES, false);
const READER: Who = (&[Role::Viewer, Role::Approver, Role::Admin], false);
const APPROVER: Who = (&[Role::Approver, Role::Admin], false);
const ADMIN: Who = (&[Role::Admin], false);
const OPERATOR: Who = (&[], true);

const fn or_operator(who: Who) -> Who {
    (who.0, true)
}

#[rustfmt::skip]
fn table() -> Vec<(Route, MethodRouter<App>)> {
    let to = |status| move |app, admin, id, query| tools::set_status(app, admin, id, query, status);
    let remove_the_tool_usage = |app, member, PathId(id)| projects::remove_tool(app, member, PathIds(id, "usage".into()));
    let show_the_tool_search = |app, reader, query| tools::show(app, reader, PathId("search".into()), query);
    let remove_the_tool_search = |app, admin, query| tools::set_status(app, admin, PathId("search".into()), query, ToolStatus::Removed);
    let manager = or_operator(ADMIN);
    vec![
        row("POST /v1/keys", manager, Some("key.create"), keys::create),
        row("GET /v1/keys", manager, None, keys::list),
        row("DELETE /v1/keys/{id}", manager, Some("key.revoke"), keys::revoke),
        row("POST /v1/tokens", CALLER, Some("token.mint"), tokens::mint),
        row("DELETE /v1/tokens/{id}", ADMIN, Some("token.revoke"), tokens::revoke),
        row("GET /v1/issuers", ADMIN, None, tokens::issuers),
        row("PUT /v1/issuers/{name}", ADMIN, Some("issuer.put"), tokens::put_issuer),
        row("DELETE /v1/issuers/{name}", ADMIN, Some("issuer.remove"), tokens::remove_issuer),
        row("GET /v1/tenant", READER, None, tenant::settings),
        row("PUT /v1/tenant", ADMIN, Some("tenant.put"), tenant::put_settings),

        row("POST /v1/tools", manager, Some("tool.register"), tools::register),
        row("GET /v1/tools", or_operator(ANY_MEMBER), None, tools::list),
        row("GET /v1/tools/{id}", or_operator(ANY_MEMBER), None, tools::show),
        row("DELETE /v1/tools/{id}", manager, Some("tool.remove"), to(ToolStatus::Removed)),
        row("POST /v1/tools/{id}/deprecate", manager, Some("tool.deprecate"), to(ToolStatus::Deprecated)),
        row("POST /v1/tools/{id}/disable", manager, Some("tool.disable"), to(ToolStatus::Disabled)),
        row("POST /v1/tools/{id}/enable", manager, Some("tool.enable"), to(ToolStatus::Active)),
        row("DELETE /v1/tools/{id}/cache", ADMIN, Some("cache.clear"), tools::clear_cache),
        row("GET /v1/cache", READER, None, tools::cache_stats),

        row("POST /v1/tools/search", ANY_MEMBER, None, discovery::routes::search),
        row("GET /v1/tools/search", or_operator(ANY_MEMBER), None, show_the_tool_search),
        row("DELETE /v1/tools/search", manager, Some("tool.remove"), remove_the_tool_search),
        row("GET /v1/search", READER, None, discovery::routes::status),
        row("DELETE /v1/search/intents", ADMIN, Some("search.forget"), discovery::routes::forget),
        row("GET /v1/recommendations", ANY_MEMBER, None, discovery::routes::recommend),
        row("GET /v1/tools/{id}/usage", READER, None, discovery::routes::usage),
        row("GET /v1/advice", READER, None, discovery::routes::advice),
        row("GET /v1/projects/{id}/experiment", READER, None, discovery::routes::experiment),
        row("PUT /v1/projects/{id}/experiment", ADMIN, Some("experiment.start"), discovery::routes::start_experiment),
        row("DELETE /v1/projects/{id}/experiment", ADMIN, Some("experiment.end"), discovery::routes::end_experiment),
        row("GET /v1/jobs", OPERATOR, None, jobs::routes::list),
        row("POST /v1/jobs/{name}/run", OPERATOR, Some("job.run"), jobs::routes::run),

        row("POST /v1/mcp-servers", ADMIN, Some("mcp_server.register"), mcp_servers::register),
        row("GET /v1/mcp-servers", ADMIN, None, mcp_servers::list),
        row("GET /v1/mcp-servers/{name}", ADMIN, None, mcp_servers::show),
        row("POST /v1/mcp-servers/{name}/accept", ADMIN, Some("mcp_server.accept"), mcp_servers::accept),
        row("DELETE /v1/mcp-servers/{name}", ADMIN, Some("mcp_server.remove"), mcp_servers::remove),
        row("POST /mcp", CALLER, None, mcp::serve),
        row("POST /v1/tool-calls", CALLER, None, model_api::run),
        row("POST /v1/executions", CALLER, None, invoke::submit),
        row("GET /v1/executions", ANY_MEMBER, None, history::list),
        row("GET /v1/executions/{id}", ANY_MEMBER, None, history::show),
        row("GET /v1/executions/{id}/status", ANY_MEMBER, None, history::status),
        row("GET /v1/executions/{id}/checkpoints", ANY_MEMBER, None, checkpoints::list),
        row("DELETE /v1/executions/{id}/checkpoints", CALLER, Some("checkpoint.expire"), checkpoints::expire),
        row("POST /v1/executions/{id}/cancel", CALLER, Some("call.cancel"), invoke::cancel),
        row("POST /v1/executions/{id}/approve", APPROVER, Some("call.approve"), approvals::routes::approve),
        row("POST /v1/executions/{id}/reject", APPROVER, Some("call.reject"), approvals::routes::reject),
        row("GET /v1/approvals", APPROVER, None, approvals::routes::list),
        row("POST /v1/artifacts", CALLER, None, artifacts::upload),
        row("GET /v1/artifacts/{id}", ANY_MEMBER, None, artifacts::download),

        row("GET /v1/projects", READER, None, projects::list),
        row("GET /v1/projects/{id}", READER, None, projects::show),
        row("PUT /v1/projects/{id}", ADMIN, Some("project.put"), projects::put),
        row("DELETE /v1/projects/{id}", ADMIN, Some("project.remove"), projects::remove),
        row("GET /v1/projects/{id}/tools", READER, None, projects::tools),
        row("POST /v1/projects/{id}/tools", ADMIN, Some("project.add_tool"), projects::add_tool),
        row("DELETE /v1/projects/{id}/tools/{tool_id}", ADMIN, Some("project.remove_tool"), projects::remove_tool),
        row("DELETE /v1/projects/{id}/tools/usage", ADMIN, Some("project.remove_tool"), remove_the_tool_usage),
        row("GET /v1/projects/{id}/tools/usage", READER, None, projects::usage),
        row("GET /v1/projects/{id}/members", READER, None, projects::members),
        row("POST /v1/projects/{id}/members", ADMIN, Some("project.add_member"), projects::add_member),
        row("DELETE /v1/projects/{id}/members", ADMIN, Some("project.remove_member"), projects::remove_member),

        row("GET /v1/policies", READER, None, policies::list),
        row("GET /v1/policies/{name}", READER, None, policies::show),
        row("PUT /v1/policies/{name}", ADMIN, Some("policy.put"), policies::put),
        row("DELETE /v1/policies/{name}", ADMIN, Some("policy.remove"), policies::remove),
        row("POST /v1/dry-run", ADMIN, None, policies::dry_run),
        row("GET /v1/credentials", ADMIN, None, credentials::list),
        row("PUT /v1/credentials/{name}", ADMIN, Some("credential.put"), credentials::put),
        row("DELETE /v1/credentials/{name}", ADMIN, Some("credential.remove"), credentials::remove),
        row("POST /v1/credentials/{name}/consent", ADMIN, Some("credential.ask_consent"), credentials::consent),
        row("DELETE /v1/credentials/{name}/consent", ADMIN, Some("credential.disconnect"), credentials::disconnect),
        row("GET /v1/oauth/callback", OPEN, None, callbacks::routes::consent),
        row("POST /v1/callbacks/{id}", OPEN, None, callbacks::routes::webhook),

        row("GET /v1/me", or_operator(ANY_MEMBER), None, overview::identity),
        row("GET /v1/overview", or_operator(READER), None, overview::overview),
        row("GET /v1/events", ANY_MEMBER, None, events::follow),
        row("GET /v1/breakers", READER, None, breakers::list),
        row("DELETE /v1/breakers/{name}", ADMIN, Some("breaker.close"), breakers::close),
        row("GET /v1/dead", OPERATOR, None, dead_letters::list),
        row("POST /v1/dead/{id}/replay", OPERATOR, Some("dead.replay"), |app, id| dead_letters::remove(app, id, dead_letters::Disposition::Replay)),
        row("DELETE /v1/dead/{id}", OPERATOR, Some("dead.drop"), |app, id| dead_letters::remove(app, id, dead_letters::Disposition::Drop)),
        row("POST /v1/executions/{id}/rerun", ADMIN, Some("call.rerun"), invoke::rerun),
        row("GET /v1/tools/{id}/manifest", manager, None, tools::manifest),
        row("GET /v1/rollouts", READER, None, rollouts::list),
        row("PUT /v1/tools/{id}/rollout", ADMIN, Some("rollout.put"), rollouts::put),
        row("DELETE /v1/tools/{id}/rollout", ADMIN, Some("rollout.finish"), rollouts::finish),
        row("POST /v1/tools/{id}/rollback", ADMIN, Some("tool.roll_back"), rollouts::roll_back),
        row("POST /v1/console/links", or_operator(READER), None, console::create_sign_in_link),
        row("POST /v1/console/sign-in", OPEN, None, console::sign_in),

        row("GET /openapi.json", OPEN, None, openapi::serve),
        row("GET /v1/audit", or_operator(READER), None, audit::routes::search),
        row("GET /v1/audit/export", or_operator(READER), None, audit::routes::export),
        row("GET /v1/audit/verify", or_operator(READER), None, audit::routes::verify),
    ]
}

fn row<T: 'static>(
    line: &'static str,
    (roles, is_for_operator): Who,
    action: Option<&'static str>,
    handler: impl Handler<T, App>,
) -> (Route, MethodRouter<App>) {
    let (method, path) = line.split_once(' ').expect("a row has a method and a path");
    let method: Method = method.parse().expect("a row's method is a word");
    let filter = MethodFilter::try_from(method.clone()).expect("a row's method is a usual one");
    (
        Route {
            method,
            path,
            roles,
            is_for_operator,
            action,
        },
        on(filter, handler),
    )
}

pub fn routes() -> Vec<Route> {
    table().into_iter().map(|(route, _)| route).collect()
}

pub(crate) fn router(app: App) -> Router {
    let add = |router: Router<App>, (route, handler): (Route, MethodRouter<App>)| {
        router.route(
            route.path,
            handler.route_layer(from_fn_with_state((app.clone(), route), authorize::guard)),
        )
    };
    table().into_iter().fold(Router::new(), add).with_state(app)
}
