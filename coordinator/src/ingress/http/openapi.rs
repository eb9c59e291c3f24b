//! The coordinator's own description, from the table of routes and the types that their bodies are
//! read into.

use std::collections::HashMap;
use std::sync::LazyLock;

use axum::Json;
use axum::extract::State;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};
use toolbus_schemas::api::{self, ErrorBody};
use toolbus_schemas::credential::NewCredential;
use toolbus_schemas::{Manifest, Request, Response};

use super::App;
use super::routes::{Route, routes};

/// Each route with its operation's id, the fields of its query, and what it does. Queries are
/// checked against this.
const OPERATIONS: &str = "
    POST /v1/keys | create_key | | Make a key. It is shown once.
    GET /v1/keys | list_keys | tenant_id cursor limit | List the keys.
    DELETE /v1/keys/{id} | revoke_key | | End a key, and the tokens minted from it.
    POST /v1/tokens | mint_token | | Mint a narrower, short-lived token from this key.
    DELETE /v1/tokens/{id} | revoke_token | | End a token, by its id.
    GET /v1/issuers | list_issuers | | List the issuers whose tokens are accepted.
    PUT /v1/issuers/{name} | put_issuer | | Accept an issuer's tokens.
    DELETE /v1/issuers/{name} | remove_issuer | | Stop accepting an issuer's tokens.
    GET /v1/tenant | get_tenant | | Read the tenant's settings.
    PUT /v1/tenant | put_tenant | | Change the tenant's settings that are given.
    POST /v1/tools | register_tool | | Register a manifest.
    GET /v1/tools | list_tools | cursor limit format tools agent_did user_id project_id | List the tools that this key may call, or give them in a model API's shape.
    GET /v1/tools/{id} | get_tool | version | Read a tool's manifest and versions.
    DELETE /v1/tools/{id} | remove_tool | version | Remove a tool or a version for good.
    POST /v1/tools/{id}/deprecate | deprecate_tool | version | Deprecate a tool or a version.
    POST /v1/tools/{id}/disable | disable_tool | version | Refuse the calls of a tool or a version.
    POST /v1/tools/{id}/enable | enable_tool | version | Undo a deprecation or a disabling.
    DELETE /v1/tools/{id}/cache | clear_cache | | Forget a tool's cached results.
    GET /v1/cache | get_cache_stats | | Read the size and the hits of the result cache.
    POST /v1/tools/search | search_tools | agent_did user_id project_id | Find the tools that this key may call, by what they do.
    GET /v1/tools/search | get_tool_search | version | Read the manifest of the tool called search.
    DELETE /v1/tools/search | remove_tool_search | version | Remove the tool called search.
    GET /v1/search | get_search_status | | Read how far indexing and learning have got.
    DELETE /v1/search/intents | forget_intents | tool_id | Forget what the search has learned from this tenant.
    GET /v1/recommendations | recommend | after similar_to context agent_did project_id ranking limit | Recommend tools, each with its reason.
    GET /v1/tools/{id}/usage | get_tool_usage | | Read a tool's calls by day, its agents and its related tools.
    GET /v1/advice | list_advice | | List what the tenant's recent calls suggest.
    GET /v1/projects/{id}/experiment | get_experiment | | Read how often each of two rankings was followed.
    PUT /v1/projects/{id}/experiment | start_experiment | | Split a project's agents between two rankings.
    DELETE /v1/projects/{id}/experiment | end_experiment | | End a project's experiment.
    GET /v1/jobs | list_jobs | | List the scheduled jobs.
    POST /v1/jobs/{name}/run | run_job | | Make a scheduled job due now.
    POST /v1/mcp-servers | register_mcp_server | | Register an MCP server and its tools.
    GET /v1/mcp-servers | list_mcp_servers | cursor limit | List the MCP servers.
    GET /v1/mcp-servers/{name} | get_mcp_server | | Read an MCP server's tools, and the changes that hold any of them.
    POST /v1/mcp-servers/{name}/accept | accept_change | | Accept a held tool's change as a new version.
    DELETE /v1/mcp-servers/{name} | remove_mcp_server | | Remove an MCP server and its tools.
    POST /mcp | speak_mcp | tools agent_did user_id project_id session_id | Send one MCP message.
    POST /v1/tool-calls | run_tool_calls | wait reply_id agent_did user_id project_id session_id | Run the tool calls of a model's reply, and get the messages to append.
    POST /v1/executions | call_tool | wait | Call a tool, and wait for its outcome.
    GET /v1/executions | list_executions | tool_id status agent_did error_code session_id project_id id_prefix cursor limit | List calls, newest first.
    GET /v1/executions/{id} | get_execution | | Read a call's response so far, with its history.
    GET /v1/executions/{id}/status | get_status | | Read a call's status.
    GET /v1/executions/{id}/checkpoints | list_checkpoints | | List the checkpoints of a call that can be resumed from.
    DELETE /v1/executions/{id}/checkpoints | expire_checkpoints | name | Expire a call's checkpoints, or one of them.
    POST /v1/executions/{id}/cancel | cancel_execution | agent_did user_id | Cancel a waiting or a running call.
    POST /v1/executions/{id}/approve | approve_execution | | Let a waiting call run.
    POST /v1/executions/{id}/reject | reject_execution | | End a waiting call without running it.
    GET /v1/approvals | list_approvals | cursor limit | List the calls that wait for a decision.
    POST /v1/artifacts | upload_artifact | name | Store a file.
    GET /v1/artifacts/{id} | get_artifact | | Fetch a file.
    GET /v1/projects | list_projects | cursor limit | List the projects.
    GET /v1/projects/{id} | get_project | | Read a project's settings.
    PUT /v1/projects/{id} | put_project | | Make a project, or change its settings that are given.
    DELETE /v1/projects/{id} | remove_project | | Remove a project.
    GET /v1/projects/{id}/tools | list_project_tools | | List what a project allows.
    POST /v1/projects/{id}/tools | add_project_tool | | Allow a tool or a pattern in a project.
    DELETE /v1/projects/{id}/tools/{tool_id} | remove_project_tool | | Take an entry off a project's allow-list.
    DELETE /v1/projects/{id}/tools/usage | remove_project_tool_usage | | Take the tool called usage off a project's allow-list.
    GET /v1/projects/{id}/tools/usage | get_usage | since cursor limit | Count a project's calls by day, tool and agent.
    GET /v1/projects/{id}/members | list_members | | List a project's members.
    POST /v1/projects/{id}/members | add_member | | Add an agent or a user to a project.
    DELETE /v1/projects/{id}/members | remove_member | agent_did user_id | Remove an agent or a user from a project.
    GET /v1/policies | list_policies | | List the policies.
    GET /v1/policies/{name} | get_policy | | Read a policy.
    PUT /v1/policies/{name} | put_policy | | Store a Rego policy.
    DELETE /v1/policies/{name} | remove_policy | | Remove a policy.
    POST /v1/dry-run | dry_run | | Say what would happen to a call, and why.
    GET /v1/credentials | list_credentials | cursor limit | List the credentials, without their values.
    PUT /v1/credentials/{name} | put_credential | | Store a credential.
    DELETE /v1/credentials/{name} | remove_credential | user_id | Remove a credential.
    POST /v1/credentials/{name}/consent | ask_consent | user_id | Get a link at which a person connects an OAuth credential.
    DELETE /v1/credentials/{name}/consent | disconnect | user_id | Forget an OAuth grant.
    GET /v1/oauth/callback | finish_consent | state code error | Where an OAuth provider sends the browser back.
    POST /v1/callbacks/{id} | call_back | | Where a webhook's receiver sends its signed result.
    GET /v1/me | get_identity | | Say whose key this is.
    GET /v1/overview | get_overview | minutes | Read recent calls, the backlog and the workers.
    GET /v1/events | follow_events | | Follow the lifecycle events, as server-sent events.
    GET /v1/breakers | list_breakers | | List the breakers that are not closed.
    DELETE /v1/breakers/{name} | close_breaker | | Close a breaker.
    GET /v1/dead | list_dead | | List the oldest messages of the dead queue.
    POST /v1/dead/{id}/replay | replay_dead | | Publish a dead message again.
    DELETE /v1/dead/{id} | drop_dead | | Drop a dead message.
    POST /v1/executions/{id}/rerun | rerun_execution | | Make a finished call again, with its maker's rights.
    GET /v1/tools/{id}/manifest | get_manifest | version | Read a tool's manifest with its files.
    GET /v1/rollouts | list_rollouts | | List the rollouts, with each version's error rate.
    PUT /v1/tools/{id}/rollout | put_rollout | | Give a version to some callers only.
    DELETE /v1/tools/{id}/rollout | finish_rollout | | Give the newest version to every caller.
    POST /v1/tools/{id}/rollback | roll_back | | Go back to the version before.
    POST /v1/console/links | make_sign_in_link | | Make a link that signs in to the console once.
    POST /v1/console/sign-in | sign_in | | Trade a link's ticket for its keys.
    GET /openapi.json | get_description | | Read this description.
    GET /v1/audit | search_audit | action outcome code actor agent_did user_id project_id subject invocation_id text since until cursor limit | Search the audit trail, newest first.
    GET /v1/audit/export | export_audit | after | Read the audit trail as JSON Lines.
    GET /v1/audit/verify | verify_audit | head | Check that no entry of the audit trail is altered or missing.";

pub(crate) fn query_fields(route: &Route) -> &'static [&'static str] {
    static FIELDS: LazyLock<HashMap<&str, Vec<&str>>> = LazyLock::new(|| {
        let rows = OPERATIONS
            .trim()
            .lines()
            .map(|row| row.split('|').map(str::trim).collect::<Vec<_>>());
        rows.map(|row| (row[0], row[2].split_whitespace().collect()))
            .collect()
    });
    FIELDS
        .get(format!("{} {}", route.method, route.path).as_str())
        .map_or(&[], Vec::as_slice)
}

pub(crate) async fn serve(State(app): State<App>) -> Json<Value> {
    Json(description(&app.coordinator.config.public_url))
}

fn description(public_url: &str) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut types = settings.into_generator();
    let mut paths = json!({});
    for route in routes() {
        let line = format!("{} {}", route.method, route.path);
        let mut rows = OPERATIONS
            .lines()
            .map(|row| row.split('|').map(str::trim).collect::<Vec<_>>());
        if let Some(&[_, id, query, summary]) = rows.find(|row| row[0] == line).as_deref() {
            paths[route.path][route.method.as_str().to_lowercase()] =
                operation(&route, [id, query, summary], &mut types);
        }
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "toolbus", "version": env!("CARGO_PKG_VERSION")},
        "servers": [{"url": public_url}],
        "security": [{"key": []}],
        "paths": paths,
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}, "schemas": types.take_definitions(true)},
    })
}

fn operation(route: &Route, [id, query, summary]: [&str; 3], types: &mut SchemaGenerator) -> Value {
    let in_path = route
        .path
        .split('/')
        .filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'))
        .map(|name| (name, "path"));
    let parameters = in_path.chain(query.split_whitespace().map(|name| (name, "query"))).map(|(name, place)| {
        let kind = match name {
            "limit" | "minutes" => "integer",
            "after" if id == "export_audit" => "integer",
            "wait" => "number",
            _ => "string",
        };
        json!({"name": name, "in": place, "required": place == "path", "schema": {"type": kind}})
    });
    let as_json = |schema| json!({"application/json": {"schema": schema}});
    let mut operation = json!({
        "operationId": id,
        "summary": summary,
        "tags": [route.path.trim_start_matches("/v1").split('/').nth(1)],
        "parameters": parameters.collect::<Value>(),
        "responses": {
            "2XX": {"description": "It was done."},
            "default": {"description": "It was refused.", "content": as_json(types.subschema_for::<ErrorBody>())},
        },
    });
    if let Some(schema) = body(id, types) {
        operation["requestBody"] = json!({"content": as_json(schema)});
    } else if id == "upload_artifact" {
        operation["requestBody"] = json!({"required": true, "content": {"*/*": {}}});
    }
    if let Some(schema) = answer(id, types) {
        operation["responses"]["2XX"]["content"] = as_json(schema);
    }
    if route.is_open() {
        operation["security"] = json!([]);
    }
    operation
}

fn body(id: &str, types: &mut SchemaGenerator) -> Option<schemars::Schema> {
    Some(match id {
        "create_key" => types.subschema_for::<api::NewKey>(),
        "mint_token" => types.subschema_for::<api::NewToken>(),
        "put_issuer" => types.subschema_for::<api::NewIssuer>(),
        "put_tenant" => types.subschema_for::<api::TenantChange>(),
        "register_tool" => types.subschema_for::<Manifest>(),
        "call_tool" => types.subschema_for::<Request>(),
        "approve_execution" | "reject_execution" => types.subschema_for::<api::Ruling>(),
        "put_project" => types.subschema_for::<api::ProjectChange>(),
        "add_project_tool" => types.subschema_for::<api::ProjectTool>(),
        "add_member" => types.subschema_for::<api::Member>(),
        "search_tools" => types.subschema_for::<api::Search>(),
        "start_experiment" => types.subschema_for::<api::NewExperiment>(),
        "put_rollout" => types.subschema_for::<api::RolloutChange>(),
        "make_sign_in_link" => types.subschema_for::<api::ConsoleKeys>(),
        "sign_in" => types.subschema_for::<api::SignIn>(),
        "put_policy" => types.subschema_for::<api::NewPolicy>(),
        "dry_run" => types.subschema_for::<api::DryRun>(),
        "put_credential" => types.subschema_for::<NewCredential>(),
        "register_mcp_server" => types.subschema_for::<toolbus_schemas::mcp::NewServer>(),
        "accept_change" => types.subschema_for::<toolbus_schemas::mcp::Acceptance>(),
        "call_back" | "speak_mcp" | "run_tool_calls" => types.subschema_for::<Value>(),
        _ => return None,
    })
}

fn answer(id: &str, types: &mut SchemaGenerator) -> Option<schemars::Schema> {
    Some(match id {
        "create_key" | "revoke_key" => types.subschema_for::<api::KeyInfo>(),
        "list_keys" => types.subschema_for::<api::Page<api::KeyInfo>>(),
        "register_tool" => types.subschema_for::<api::Registered>(),
        "list_tools" => types.subschema_for::<api::Page<api::ToolSummary>>(),
        "register_mcp_server" | "get_mcp_server" | "accept_change" => {
            types.subschema_for::<toolbus_schemas::mcp::ServerInfo>()
        }
        "list_mcp_servers" => types.subschema_for::<api::Page<toolbus_schemas::mcp::ServerInfo>>(),
        "run_tool_calls" => types.subschema_for::<toolbus_schemas::model_api::ToolResults>(),
        "search_tools" => types.subschema_for::<api::Hits>(),
        "get_search_status" => types.subschema_for::<api::SearchStatus>(),
        "recommend" => types.subschema_for::<api::Recommendations>(),
        "get_tool_usage" => types.subschema_for::<api::ToolUsage>(),
        "list_advice" => types.subschema_for::<api::Page<api::Advice>>(),
        "get_experiment" | "start_experiment" => types.subschema_for::<api::Experiment>(),
        "list_jobs" => types.subschema_for::<api::Page<api::JobInfo>>(),
        "get_identity" => types.subschema_for::<api::Identity>(),
        "get_overview" => types.subschema_for::<api::Overview>(),
        "list_breakers" => types.subschema_for::<api::Page<api::BreakerInfo>>(),
        "list_dead" => types.subschema_for::<api::Page<api::DeadMessage>>(),
        "get_manifest" => types.subschema_for::<Manifest>(),
        "list_rollouts" => types.subschema_for::<api::Page<api::RolloutStatus>>(),
        "put_rollout" => types.subschema_for::<api::RolloutStatus>(),
        "roll_back" => types.subschema_for::<api::RolledBack>(),
        "make_sign_in_link" => types.subschema_for::<api::SignInLink>(),
        "get_cache_stats" => types.subschema_for::<api::CacheStats>(),
        "call_tool" | "rerun_execution" | "cancel_execution" | "approve_execution"
        | "reject_execution" => types.subschema_for::<Response>(),
        "list_executions" => types.subschema_for::<api::Page<api::ExecutionSummary>>(),
        "get_execution" => types.subschema_for::<api::Execution>(),
        "list_checkpoints" => {
            types.subschema_for::<api::Page<toolbus_schemas::bridge::CheckpointInfo>>()
        }
        "get_status" => types.subschema_for::<api::StatusOnly>(),
        "upload_artifact" => types.subschema_for::<toolbus_schemas::artifact::Artifact>(),
        _ => return None,
    })
}
