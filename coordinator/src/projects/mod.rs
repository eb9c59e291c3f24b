//! Routes for projects, their tools, members and usage.

pub(crate) mod sql;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use chrono::{Days, NaiveDate, Utc};
use toolbus_infra::postgres::Store;
use toolbus_schemas::api::endpoints::{self, ProjectListQuery, UsageQuery};
use toolbus_schemas::api::{self, Page, ProjectChange, ProjectInfo, ProjectTool, Removed, Usage};
use toolbus_schemas::capability::ToolRule;
use toolbus_schemas::{CallError, Code, check_id};

use crate::ingress::http::authorize::{Audited, with_audit};
use crate::ingress::http::extract::{JsonBody, PathId, PathIds, Query, TenantMember};
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App, no_such, page, page_size, removed, single_page};
use sql::{Project, ProjectId, ProjectList};

/// The limit for a project's tools and members together, since admission holds them in memory.
const MAX_ENTRIES: usize = 10_000;
const DEFAULT_USAGE_DAYS: Days = Days::new(30);

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::ListProjects::handled_by(list),
        endpoints::GetProject::handled_by(show),
        endpoints::PutProject::handled_by(put),
        endpoints::RemoveProject::handled_by(remove),
        endpoints::ListProjectTools::handled_by(tools),
        endpoints::AddProjectTool::handled_by(add_tool),
        endpoints::RemoveProjectTool::handled_by(remove_tool),
        endpoints::RemoveProjectToolUsage::handled_by(remove_tool_named_usage),
        endpoints::GetUsage::handled_by(usage),
        endpoints::ListMembers::handled_by(members),
        endpoints::AddMember::handled_by(add_member),
        endpoints::RemoveMember::handled_by(remove_member),
    ]
}

async fn list(
    State(app): State<App>,
    reader: TenantMember,
    Query(query): Query<ProjectListQuery>,
) -> ApiResult<Json<Page<ProjectInfo>>> {
    let after = project_id(&reader, query.cursor.unwrap_or_default());
    let size = page_size(query.limit);
    Ok(Json(page(
        sql::list(&app.coordinator.infra.store, &after, size + 1).await?,
        size,
        |last| last.project_id.clone(),
    )))
}

async fn show(
    State(app): State<App>,
    reader: TenantMember,
    PathId(id): PathId,
) -> ApiResult<Json<ProjectInfo>> {
    let project = find(
        &app.coordinator.infra.store,
        &project_id(&reader, id.clone()),
    )
    .await?;
    Ok(Json(sql::info(id, project.settings)))
}

async fn put(
    State(app): State<App>,
    admin: TenantMember,
    PathId(id): PathId,
    JsonBody(change): JsonBody<ProjectChange>,
) -> ApiResult<Audited<ProjectInfo>> {
    if change
        .rate_limit
        .flatten()
        .is_some_and(|rate| rate.calls == 0 || !(0.001..=86_400.0).contains(&rate.per_seconds))
    {
        let problem = "needs `calls` of 1 or more, and `per_seconds` from 0.001 to 86400";
        return Err(CallError::for_field(Code::MALFORMED, "rate_limit", problem).into());
    }
    Ok(with_audit(
        id.clone(),
        sql::put(
            &app.coordinator.infra.store,
            &project_id(&admin, id),
            &change,
        )
        .await?,
    ))
}

async fn remove(
    State(app): State<App>,
    admin: TenantMember,
    PathId(id): PathId,
) -> ApiResult<Audited<Removed>> {
    removed(
        sql::remove(
            &app.coordinator.infra.store,
            &project_id(&admin, id.clone()),
        )
        .await?,
        "project",
        id,
    )
}

async fn tools(
    State(app): State<App>,
    reader: TenantMember,
    PathId(id): PathId,
) -> ApiResult<Json<Page<ProjectTool>>> {
    let rules = find(&app.coordinator.infra.store, &project_id(&reader, id))
        .await?
        .tools;
    Ok(single_page(
        rules
            .iter()
            .flat_map(|rule| rule.parse())
            .map(|tool_id| ProjectTool { tool_id }),
    ))
}

async fn add_tool(
    State(app): State<App>,
    admin: TenantMember,
    PathId(id): PathId,
    JsonBody(tool): JsonBody<ProjectTool>,
) -> ApiResult<(StatusCode, Audited<ProjectTool>)> {
    add_entry(
        &app.coordinator.infra.store,
        project_id(&admin, id.clone()),
        ProjectList::Tools,
        &tool.tool_id.to_string(),
    )
    .await?;
    Ok((StatusCode::CREATED, with_audit(id, tool)))
}

async fn remove_tool(
    State(app): State<App>,
    admin: TenantMember,
    PathIds(id, rule): PathIds,
) -> ApiResult<Audited<Removed>> {
    let rule = rule.parse::<ToolRule>().map_or(rule, Into::into);
    remove_entry(
        &app.coordinator.infra.store,
        project_id(&admin, id),
        ProjectList::Tools,
        rule,
    )
    .await
}

/// The path of a project's usage would otherwise hide a tool of that name.
async fn remove_tool_named_usage(
    app: State<App>,
    admin: TenantMember,
    PathId(id): PathId,
) -> ApiResult<Audited<Removed>> {
    remove_tool(app, admin, PathIds(id, "usage".into())).await
}

async fn members(
    State(app): State<App>,
    reader: TenantMember,
    PathId(id): PathId,
) -> ApiResult<Json<Page<api::Member>>> {
    let Project { agents, users, .. } =
        find(&app.coordinator.infra.store, &project_id(&reader, id)).await?;
    let agents = agents.into_iter().map(|id| api::Member {
        agent_did: Some(id),
        user_id: None,
    });
    Ok(single_page(agents.chain(users.into_iter().map(|id| {
        api::Member {
            agent_did: None,
            user_id: Some(id),
        }
    }))))
}

async fn add_member(
    State(app): State<App>,
    admin: TenantMember,
    PathId(id): PathId,
    JsonBody(member): JsonBody<api::Member>,
) -> ApiResult<(StatusCode, Audited<api::Member>)> {
    let (list, entry) = member_entry(member.clone())?;
    add_entry(
        &app.coordinator.infra.store,
        project_id(&admin, id.clone()),
        list,
        &entry,
    )
    .await?;
    Ok((StatusCode::CREATED, with_audit(id, member)))
}

async fn remove_member(
    State(app): State<App>,
    admin: TenantMember,
    PathId(id): PathId,
    Query(member): Query<api::Member>,
) -> ApiResult<Audited<Removed>> {
    let (list, entry) = member_entry(member)?;
    remove_entry(
        &app.coordinator.infra.store,
        project_id(&admin, id),
        list,
        entry,
    )
    .await
}

async fn usage(
    State(app): State<App>,
    reader: TenantMember,
    PathId(id): PathId,
    Query(query): Query<UsageQuery>,
) -> ApiResult<Json<Page<Usage>>> {
    let project = project_id(&reader, id);
    let size = page_size(query.limit);
    find(&app.coordinator.infra.store, &project).await?;
    let after = match &query.cursor {
        Some(cursor) => cursor.split_once(':').and_then(|(day, rest)| {
            let (tool_id, agent_did) = rest.split_once(':')?;
            Some((day.parse().ok()?, tool_id, agent_did))
        }),
        None => Some((
            query
                .since
                .unwrap_or(Utc::now().date_naive() - DEFAULT_USAGE_DAYS),
            "",
            "",
        )),
    };
    let after = after.filter(|(day, ..)| *day >= NaiveDate::default());
    let after = after.ok_or_else(|| {
        CallError::for_field(
            Code::MALFORMED,
            "cursor",
            "or `since` is not a day of this era",
        )
    })?;
    // A call is counted when its audit entry is sealed.
    app.coordinator.auditor.head(&project.tenant_id).await?;
    let rows = sql::usage(&app.coordinator.infra.store, &project, after, size + 1).await?;
    Ok(Json(page(rows, size, |last| {
        format!(
            "{}:{}:{}",
            last.day,
            last.tool_id,
            last.agent_did.as_deref().unwrap_or_default()
        )
    })))
}

fn project_id(TenantMember(bearer): &TenantMember, id: String) -> ProjectId {
    ProjectId {
        tenant_id: bearer.tenant_id.clone(),
        id,
    }
}

async fn find(store: &Store, id: &ProjectId) -> ApiResult<Project> {
    sql::get(store, id).await?.ok_or_else(|| no_such("project"))
}

fn member_entry(member: api::Member) -> Result<(ProjectList, String), CallError> {
    match (member.agent_did, member.user_id) {
        (Some(id), None) => check_id("agent_did", Some(&id)).map(|()| (ProjectList::Agents, id)),
        (None, Some(id)) => check_id("user_id", Some(&id)).map(|()| (ProjectList::Users, id)),
        _ => Err(CallError::for_field(
            Code::MALFORMED,
            "agent_did",
            "or `user_id` is required, and not both",
        )),
    }
}

async fn add_entry(store: &Store, id: ProjectId, list: ProjectList, entry: &str) -> ApiResult<()> {
    let Project {
        tools,
        agents,
        users,
        ..
    } = find(store, &id).await?;
    if tools.len() + agents.len() + users.len() >= MAX_ENTRIES {
        return Err(CallError::new(
            Code::TOO_LARGE,
            format!("a project may have {MAX_ENTRIES} tools and members"),
        )
        .into());
    }
    Ok(sql::add_entry(store, &id, list, entry).await?)
}

async fn remove_entry(
    store: &Store,
    id: ProjectId,
    list: ProjectList,
    entry: String,
) -> ApiResult<Audited<Removed>> {
    let was_there = sql::remove_entry(store, &id, list, &entry).await?;
    if was_there {
        Ok(with_audit(id.id, Removed { removed: entry }))
    } else {
        Err(CallError::new(
            Code::NOT_FOUND,
            format!("the project does not list {entry:?}"),
        )
        .into())
    }
}
