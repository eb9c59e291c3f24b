//! Routes for projects, their tools, members and usage.

pub(crate) mod sql;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use chrono::{Days, NaiveDate, Utc};
use serde::Deserialize;
use toolbus_schemas::api::{self, Page, ProjectChange, ProjectInfo, ProjectTool, Removed, Usage};
use toolbus_schemas::capability::ToolRule;
use toolbus_schemas::{CallError, Code, check_id};

use crate::ingress::http::authorize::{Changed, changed};
use crate::ingress::http::extract::{Given, Id, Ids, Member, Query};
use crate::ingress::http::{Answer, App, no_such, page, page_size, removed, whole};
use sql::{List, Project, ProjectId};

/// The limit for a project's tools and members together, since admission holds them in memory.
const MOST_ENTRIES: usize = 10_000;
const USUAL_DAYS: Days = Days::new(30);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ListQuery {
    cursor: Option<String>,
    limit: Option<u32>,
    /// The first day of usage to report.
    since: Option<NaiveDate>,
}

pub(crate) async fn list(
    State(app): State<App>,
    reader: Member,
    Query(query): Query<ListQuery>,
) -> Answer<Json<Page<ProjectInfo>>> {
    let (after, size) = (named(&reader, query.cursor.unwrap_or_default()), page_size(query.limit));
    Ok(Json(page(sql::list(&app.coordinator.backplane.store, &after, size + 1).await?, size, |last| {
        last.project_id.clone()
    })))
}

pub(crate) async fn show(State(app): State<App>, reader: Member, Id(id): Id) -> Answer<Json<ProjectInfo>> {
    let project = find(&app, &named(&reader, id.clone())).await?;
    Ok(Json(sql::info(id, project.settings)))
}

pub(crate) async fn put(
    State(app): State<App>,
    admin: Member,
    Id(id): Id,
    Given(change): Given<ProjectChange>,
) -> Answer<Changed<ProjectInfo>> {
    if change
        .rate_limit
        .flatten()
        .is_some_and(|rate| rate.calls == 0 || !(0.001..=86_400.0).contains(&rate.per_seconds))
    {
        let problem = "needs `calls` of 1 or more, and `per_seconds` from 0.001 to 86400";
        return Err(CallError::at(Code::MALFORMED, "rate_limit", problem).into());
    }
    Ok(changed(id.clone(), sql::put(&app.coordinator.backplane.store, &named(&admin, id), &change).await?))
}

pub(crate) async fn remove(State(app): State<App>, admin: Member, Id(id): Id) -> Answer<Changed<Removed>> {
    removed(sql::remove(&app.coordinator.backplane.store, &named(&admin, id.clone())).await?, "project", id)
}

pub(crate) async fn tools(State(app): State<App>, reader: Member, Id(id): Id) -> Answer<Json<Page<ProjectTool>>> {
    let rules = find(&app, &named(&reader, id)).await?.tools;
    Ok(whole(rules.iter().flat_map(|rule| rule.parse()).map(|tool_id| ProjectTool { tool_id })))
}

pub(crate) async fn add_tool(
    State(app): State<App>,
    admin: Member,
    Id(id): Id,
    Given(tool): Given<ProjectTool>,
) -> Answer<(StatusCode, Changed<ProjectTool>)> {
    add(&app, named(&admin, id.clone()), List::Tools, &tool.tool_id.to_string()).await?;
    Ok((StatusCode::CREATED, changed(id, tool)))
}

pub(crate) async fn remove_tool(State(app): State<App>, admin: Member, Ids(id, rule): Ids) -> Answer<Changed<Removed>> {
    let rule = rule.parse::<ToolRule>().map_or(rule, Into::into);
    take(&app, named(&admin, id), List::Tools, rule).await
}

pub(crate) async fn members(State(app): State<App>, reader: Member, Id(id): Id) -> Answer<Json<Page<api::Member>>> {
    let Project { agents, users, .. } = find(&app, &named(&reader, id)).await?;
    let agents = agents.into_iter().map(|id| api::Member { agent_did: Some(id), user_id: None });
    Ok(whole(agents.chain(users.into_iter().map(|id| api::Member { agent_did: None, user_id: Some(id) }))))
}

pub(crate) async fn add_member(
    State(app): State<App>,
    admin: Member,
    Id(id): Id,
    Given(member): Given<api::Member>,
) -> Answer<(StatusCode, Changed<api::Member>)> {
    let (list, entry) = entry(member.clone())?;
    add(&app, named(&admin, id.clone()), list, &entry).await?;
    Ok((StatusCode::CREATED, changed(id, member)))
}

pub(crate) async fn remove_member(
    State(app): State<App>,
    admin: Member,
    Id(id): Id,
    Query(member): Query<api::Member>,
) -> Answer<Changed<Removed>> {
    let (list, entry) = entry(member)?;
    take(&app, named(&admin, id), list, entry).await
}

pub(crate) async fn usage(
    State(app): State<App>,
    reader: Member,
    Id(id): Id,
    Query(query): Query<ListQuery>,
) -> Answer<Json<Page<Usage>>> {
    let (project, size) = (named(&reader, id), page_size(query.limit));
    find(&app, &project).await?;
    let after = match &query.cursor {
        Some(cursor) => cursor.split_once(':').and_then(|(day, rest)| {
            let (tool_id, agent_did) = rest.split_once(':')?;
            Some((day.parse().ok()?, tool_id, agent_did))
        }),
        None => Some((query.since.unwrap_or(Utc::now().date_naive() - USUAL_DAYS), "", "")),
    };
    let after = after.filter(|(day, ..)| *day >= NaiveDate::default());
    let after = after.ok_or_else(|| CallError::at(Code::MALFORMED, "cursor", "or `since` is not a day of this era"))?;
    // A call is counted when its audit entry is sealed.
    app.coordinator.auditor.head(&project.tenant_id).await?;
    let rows = sql::usage(&app.coordinator.backplane.store, &project, after, size + 1).await?;
    Ok(Json(page(rows, size, |last| {
        format!("{}:{}:{}", last.day, last.tool_id, last.agent_did.as_deref().unwrap_or_default())
    })))
}

fn named(Member(bearer): &Member, id: String) -> ProjectId {
    ProjectId { tenant_id: bearer.tenant_id.clone(), id }
}

async fn find(app: &App, id: &ProjectId) -> Answer<Project> {
    sql::get(&app.coordinator.backplane.store, id).await?.ok_or_else(|| no_such("project"))
}

fn entry(member: api::Member) -> Result<(List, String), CallError> {
    match (member.agent_did, member.user_id) {
        (Some(id), None) => check_id("agent_did", Some(&id)).map(|()| (List::Agents, id)),
        (None, Some(id)) => check_id("user_id", Some(&id)).map(|()| (List::Users, id)),
        _ => Err(CallError::at(Code::MALFORMED, "agent_did", "or `user_id` is required, and not both")),
    }
}

async fn add(app: &App, id: ProjectId, list: List, entry: &str) -> Answer<()> {
    let Project { tools, agents, users, .. } = find(app, &id).await?;
    if tools.len() + agents.len() + users.len() >= MOST_ENTRIES {
        return Err(
            CallError::new(Code::TOO_LARGE, format!("a project may have {MOST_ENTRIES} tools and members")).into()
        );
    }
    Ok(sql::add_entry(&app.coordinator.backplane.store, &id, list, entry).await?)
}

async fn take(app: &App, id: ProjectId, list: List, entry: String) -> Answer<Changed<Removed>> {
    let was_there = sql::remove_entry(&app.coordinator.backplane.store, &id, list, &entry).await?;
    if was_there {
        Ok(changed(id.id, Removed { removed: entry }))
    } else {
        Err(CallError::new(Code::NOT_FOUND, format!("the project does not list {entry:?}")).into())
    }
}
