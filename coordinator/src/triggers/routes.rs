//! Routes that store, list and remove a tenant's triggers.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use chrono::Utc;
use serde_json::json;
use toolbus_schemas::api::{Page, Removed, TriggerDefinition, TriggerInfo, endpoints};
use toolbus_schemas::{AgentContext, CallError, Code};

use super::definition::{self, StoredDefinition};
use super::sql::{self, MAX_TRIGGERS, TriggerStatus};
use crate::access::Bearer;
use crate::access::sql::keys;
use crate::ingress::http::authorize::{Audited, with_audit};
use crate::ingress::http::extract::{JsonBody, PathId, PathName, TenantMember};
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App, no_such, removed, single_page};
use crate::{Coordinator, admission};

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::ListTriggers::handled_by(list),
        endpoints::GetTrigger::handled_by(show),
        endpoints::PutTrigger::handled_by(put),
        endpoints::RemoveTrigger::handled_by(remove),
    ]
}

async fn list(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
) -> ApiResult<Json<Page<TriggerInfo>>> {
    let coordinator = &app.coordinator;
    let mut all = Vec::new();
    for status in sql::list(&coordinator.infra.store, &reader.tenant_id).await? {
        all.push(describe(coordinator, &reader, status).await?);
    }
    Ok(single_page(all))
}

async fn show(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
    PathId(name): PathId,
) -> ApiResult<Json<TriggerInfo>> {
    let coordinator = &app.coordinator;
    let status = sql::get(&coordinator.infra.store, &reader.tenant_id, &name).await?;
    let status = status.ok_or_else(|| no_such("trigger"))?;
    Ok(Json(describe(coordinator, &reader, status).await?))
}

async fn put(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathName(name): PathName,
    JsonBody(definition): JsonBody<TriggerDefinition>,
) -> ApiResult<Audited<TriggerInfo>> {
    let coordinator = &app.coordinator;
    let store = &coordinator.infra.store;
    let tenant_id = &admin.tenant_id;
    let mut stored = StoredDefinition {
        definition,
        sensitive: Vec::new(),
    };
    mark_sensitive(coordinator, &admin, &mut stored).await?;
    let mut earlier = sql::get(store, tenant_id, &name)
        .await?
        .and_then(|status| status.trigger.definition(&store.vault).ok());
    if let Some(earlier) = &mut earlier {
        mark_sensitive(coordinator, &admin, earlier).await?;
    }
    let check = || {
        stored.unmask(earlier.as_ref())?;
        definition::check(&stored.definition, Utc::now())
    };
    let budget = &coordinator.infra.budget;
    let first_at = budget.run_cpu_bound(tenant_id, check).await?;
    check_rights(coordinator, &admin, &stored.definition).await?;

    let key_id = admin.key_id().expect("only a key has the role `admin`");
    let Some(status) = sql::put(store, tenant_id, &name, &stored, key_id, first_at).await? else {
        let message = format!("a tenant may have {MAX_TRIGGERS} triggers");
        return Err(CallError::new(Code::TOO_LARGE, message).into());
    };
    // The audit trail never holds parameters.
    let audited = json!({
        "tool_id": stored.definition.tool_id,
        "project_id": stored.definition.project_id,
        "cron": stored.definition.cron,
        "timezone": stored.definition.timezone,
        "events": stored.definition.events,
        "tools": stored.definition.tools,
    });
    let (details, _) = with_audit(name, audited);
    Ok((details, Json(describe(coordinator, &admin, status).await?)))
}

async fn remove(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathId(name): PathId,
) -> ApiResult<Audited<Removed>> {
    let was_there = sql::remove(&app.coordinator.infra.store, &admin.tenant_id, &name).await?;
    removed(was_there, "trigger", name)
}

/// Refuses a trigger whose every firing would be refused for its tool or its project.
async fn check_rights(
    coordinator: &Coordinator,
    admin: &Arc<Bearer>,
    definition: &TriggerDefinition,
) -> Result<(), CallError> {
    let tool_id = &definition.tool_id;
    let creator = admin.to_caller(&AgentContext {
        project_id: definition.project_id.clone(),
        ..AgentContext::default()
    })?;
    creator.may_call(tool_id)?;
    let tenant = coordinator.rules.tenant(&admin.tenant_id).await?;
    if tenant.settings.require_project && creator.project_id.is_none() {
        let problem = "is required by this tenant";
        return Err(CallError::for_field(
            Code::NOT_ALLOWED,
            "project_id",
            problem,
        ));
    }
    if let Some(project) = coordinator.rules.project_of(&creator, &tenant).await? {
        project.may_call(tool_id)?;
    }
    let registry = &coordinator.registry;
    let found = registry.find(&admin.tenant_id, tool_id, None).await;
    found.map(drop)
}

/// Adds the parameters that the trigger's tool now treats as sensitive, if that tool exists.
async fn mark_sensitive(
    coordinator: &Coordinator,
    member: &Arc<Bearer>,
    stored: &mut StoredDefinition,
) -> Result<(), CallError> {
    let registry = &coordinator.registry;
    let tool_id = &stored.definition.tool_id;
    let found = registry.find_if_registered(&member.tenant_id, tool_id, None);
    let Some(version) = found.await? else {
        return Ok(());
    };
    let tool = match registry.definition(&version).await {
        Ok(tool) => tool,
        Err(error) if error.code == Code::UNAVAILABLE => return Err(error),
        Err(_) => return Ok(()),
    };
    let caller = member.to_caller(&AgentContext::default())?;
    let mut parameters = definition::parameters(&stored.definition)?;
    let found = admission::find_sensitive(coordinator, &caller, &tool, &mut parameters).await?;
    stored.sensitive.extend(found);
    Ok(())
}

async fn describe(
    coordinator: &Coordinator,
    reader: &Arc<Bearer>,
    status: TriggerStatus,
) -> ApiResult<TriggerInfo> {
    let store = &coordinator.infra.store;
    let trigger = &status.trigger;
    let mut stored = trigger.definition(&store.vault)?;
    mark_sensitive(coordinator, reader, &mut stored).await?;
    let stopped = keys::why_unusable(keys::by_id(store, trigger.key_id).await?.as_ref());
    Ok(TriggerInfo {
        name: trigger.name.clone(),
        definition: stored.masked()?,
        key_id: trigger.key_id.to_string(),
        next_at: trigger.scheduled_at.filter(|_| stopped.is_none()),
        stopped,
        last_firing: status.last_firing(&store.vault),
        last_refusal: status.last_refusal(&store.vault),
        waiting_events: status.waiting_events,
        dropped_events: status.dropped_events,
        updated_at: trigger.updated_at,
    })
}
