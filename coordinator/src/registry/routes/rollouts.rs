//! Routes that roll a version out and back.

use axum::Json;
use axum::extract::State;
use toolbus_schemas::api::endpoints;
use toolbus_schemas::api::{Page, Removed, RolledBack, RolloutChange, RolloutStatus};
use toolbus_schemas::{CallError, Code, check_id};

use crate::ingress::http::authorize::{Audited, with_audit};
use crate::ingress::http::extract::{JsonBody, PathId, TenantMember};
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App, removed, single_page};
use crate::registry::rollouts;
use crate::registry::sql::{self as stored, MAX_ROLLOUTS};

const MAX_PROJECTS: usize = 100;

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::ListRollouts::handled_by(list),
        endpoints::PutRollout::handled_by(put),
        endpoints::FinishRollout::handled_by(finish),
        endpoints::RollBack::handled_by(roll_back),
    ]
}

async fn list(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
) -> ApiResult<Json<Page<RolloutStatus>>> {
    let store = &app.coordinator.infra.store;
    let mut all = Vec::new();
    for each in stored::list(store, &reader.tenant_id)
        .await?
        .into_iter()
        .filter(|each| reader.lists_tool(&each.tool_id))
    {
        all.push(rollouts::status(store, &reader.tenant_id, each).await?);
    }
    Ok(single_page(all))
}

async fn put(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathId(id): PathId,
    JsonBody(rollout): JsonBody<RolloutChange>,
) -> ApiResult<Audited<RolloutStatus>> {
    let store = &app.coordinator.infra.store;
    let tenant_id = &admin.tenant_id;
    app.coordinator.registry.find(tenant_id, &id, None).await?;
    let projects = rollout.projects.clone().flatten().unwrap_or_default();
    if rollout.percent.flatten() > Some(100) || projects.len() > MAX_PROJECTS {
        return Err(CallError::new(
            Code::MALFORMED,
            format!("`percent` is at most 100, and `projects` names at most {MAX_PROJECTS}"),
        )
        .into());
    }
    projects
        .iter()
        .try_for_each(|project| check_id("projects", Some(project)))?;
    let is_stored = stored::put(store, tenant_id, &id, &rollout).await?;
    match stored::list(store, tenant_id)
        .await?
        .into_iter()
        .find(|each| each.tool_id == id)
    {
        Some(now) if is_stored => Ok(with_audit(
            id,
            rollouts::status(store, tenant_id, now).await?,
        )),
        Some(other) => {
            let problem = format!(
                "differs from {}, which is being rolled out: finish that, or roll it back",
                other.definition.version
            );
            Err(CallError::for_field(Code::VERSION_EXISTS, "version", problem).into())
        }
        None => Err(CallError::new(
            Code::TOO_LARGE,
            format!("a tenant may have {MAX_ROLLOUTS} rollouts"),
        )
        .into()),
    }
}

/// Ends the rollout, so that every caller gets the newest version.
async fn finish(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathId(id): PathId,
) -> ApiResult<Audited<Removed>> {
    removed(
        stored::remove(&app.coordinator.infra.store, &admin.tenant_id, &id).await?,
        "tool with a rollout",
        id,
    )
}

async fn roll_back(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathId(id): PathId,
) -> ApiResult<Audited<RolledBack>> {
    Ok(with_audit(
        id.clone(),
        rollouts::roll_back(
            &app.coordinator.infra.store,
            &app.coordinator.registry,
            &admin.tenant_id,
            &id,
        )
        .await?,
    ))
}
