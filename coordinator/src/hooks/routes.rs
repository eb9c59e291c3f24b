//! Routes that store, list and remove a tenant's hooks.

use axum::Json;
use axum::extract::State;
use toolbus_schemas::api::{HookDefinition, HookInfo, Page, Removed, endpoints};
use toolbus_schemas::capability::ToolNameSet;
use toolbus_schemas::{AgentContext, CallError, Code, TenantId};

use super::sql::{self, Hook, MAX_HOOKS};
use crate::Coordinator;
use crate::access::sql::keys;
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
    let store = &app.coordinator.infra.store;
    let mut all = Vec::new();
    for hook in sql::list(store, &reader.tenant_id).await? {
        all.push(describe(&app.coordinator, &reader.tenant_id, hook).await?);
    }
    Ok(single_page(all))
}

async fn show(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
    PathId(name): PathId,
) -> ApiResult<Json<HookInfo>> {
    let store = &app.coordinator.infra.store;
    let hooks = sql::list(store, &reader.tenant_id).await?;
    let hook = hooks.into_iter().find(|hook| hook.name == name);
    let hook = hook.ok_or_else(|| no_such("hook"))?;
    Ok(Json(
        describe(&app.coordinator, &reader.tenant_id, hook).await?,
    ))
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
    Ok(with_audit(
        name,
        describe(coordinator, tenant_id, hook).await?,
    ))
}

async fn remove(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathId(name): PathId,
) -> ApiResult<Audited<Removed>> {
    let was_there = sql::remove(&app.coordinator.infra.store, &admin.tenant_id, &name).await?;
    removed(was_there, "hook", name)
}

async fn describe(
    coordinator: &Coordinator,
    tenant_id: &TenantId,
    hook: Hook,
) -> ApiResult<HookInfo> {
    let key = keys::by_id(&coordinator.infra.store, hook.key_id).await?;
    let why_missing =
        async |tool_id: &str| match coordinator.registry.find(tenant_id, tool_id, None).await {
            Err(outage) if outage.code == Code::UNAVAILABLE => Err(outage),
            Err(missing) => Ok(Some(missing)),
            Ok(found) => Ok(found.status.check_callable(tool_id, &found.version).err()),
        };
    let tool_error = why_missing(&hook.definition.tool_id).await?;
    let mut unknown_tools = Vec::new();
    for name in ToolNameSet::common_to([&*hook.definition.tools]).names {
        if why_missing(&name).await?.is_some() {
            unknown_tools.push(name);
        }
    }
    Ok(HookInfo {
        name: hook.name,
        tools: hook.definition.tools,
        when: hook.definition.when,
        tool_id: hook.definition.tool_id,
        key_id: hook.key_id.to_string(),
        error: keys::why_unusable(key.as_ref()).or(tool_error),
        unknown_tools,
        updated_at: hook.updated_at,
    })
}
