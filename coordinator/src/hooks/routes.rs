//! Routes that store, list and remove a tenant's hooks.

use axum::Json;
use axum::extract::State;
use toolbus_schemas::api::{HookDefinition, HookInfo, Page, Removed, endpoints};
use toolbus_schemas::{AgentContext, CallError, Code};

use super::sql::{self, MAX_HOOKS};
use crate::ingress::http::authorize::{Audited, with_audit};
use crate::ingress::http::extract::{JsonBody, PathId, PathName, TenantMember};
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App, no_such, removed, single_page};

const MAX_TOOL_RULES: usize = 100;

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::ListHooks::handled_by(list),
        endpoints::GetHook::handled_by(show),
        endpoints::PutHook::handled_by(put),
        endpoints::RemoveHook::handled_by(remove),
    ]
}

async fn list(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
) -> ApiResult<Json<Page<HookInfo>>> {
    let hooks = sql::list(&app.coordinator.infra.store, &reader.tenant_id).await?;
    Ok(single_page(hooks.into_iter().map(HookInfo::from)))
}

async fn show(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
    PathId(name): PathId,
) -> ApiResult<Json<HookInfo>> {
    let hooks = sql::list(&app.coordinator.infra.store, &reader.tenant_id).await?;
    let hook = hooks.into_iter().find(|hook| hook.name == name);
    Ok(Json(hook.ok_or_else(|| no_such("hook"))?.into()))
}

async fn put(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathName(name): PathName,
    JsonBody(definition): JsonBody<HookDefinition>,
) -> ApiResult<Audited<HookInfo>> {
    let coordinator = &app.coordinator;
    let tenant_id = &admin.tenant_id;
    if !(1..=MAX_TOOL_RULES).contains(&definition.tools.len()) {
        let problem = format!("must name 1 to {MAX_TOOL_RULES} tools, or `*` for all of them");
        return Err(CallError::for_field(Code::MALFORMED, "tools", problem).into());
    }
    // A hook whose creator may not call its tool would deny every call that it judges.
    let tool_id = &definition.tool_id;
    let creator = admin.to_caller(&AgentContext::default())?;
    creator.may_call(tool_id)?;
    coordinator.registry.find(tenant_id, tool_id, None).await?;

    let key_id = admin.key_id().expect("only a key has the role `admin`");
    let store = &coordinator.infra.store;
    let Some(hook) = sql::put(store, tenant_id, &name, &definition, key_id).await? else {
        let message = format!("a tenant may have {MAX_HOOKS} hooks");
        return Err(CallError::new(Code::TOO_LARGE, message).into());
    };
    Ok(with_audit(name, hook.into()))
}

async fn remove(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathId(name): PathId,
) -> ApiResult<Audited<Removed>> {
    let was_there = sql::remove(&app.coordinator.infra.store, &admin.tenant_id, &name).await?;
    removed(was_there, "hook", name)
}
