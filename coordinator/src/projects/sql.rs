//! Projects: their settings, tools and members, and the counts of their calls.

use chrono::NaiveDate;
use sqlx::types::Json;
use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::TenantId;
use toolbus_schemas::api::{ProjectChange, ProjectInfo, ProjectSettings, Usage};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ProjectId {
    pub tenant_id: TenantId,
    pub id: String,
}

#[derive(Clone, Copy)]
pub(crate) enum ProjectList {
    Tools,
    Agents,
    Users,
}

impl ProjectList {
    fn as_str(self) -> &'static str {
        match self {
            Self::Tools => "tool",
            Self::Agents => "agent",
            Self::Users => "user",
        }
    }
}

/// A project's settings and lists. Each list is sorted.
#[derive(Debug, sqlx_macros::FromRow)]
pub(crate) struct Project {
    #[sqlx(json)]
    pub settings: ProjectSettings,
    pub tools: Vec<String>,
    pub agents: Vec<String>,
    pub users: Vec<String>,
}

pub(crate) fn info(project_id: String, settings: ProjectSettings) -> ProjectInfo {
    let ProjectSettings {
        rate_limit,
        daily_quota,
        mask_results,
        members_only,
        features,
    } = settings;
    ProjectInfo {
        project_id,
        rate_limit,
        daily_quota,
        mask_results,
        members_only: members_only == Some(true),
        features,
    }
}

pub(crate) async fn get(store: &Store, project: &ProjectId) -> Result<Option<Project>, StoreError> {
    const GET: &str = "
        WITH entries AS (
            SELECT list, entry
            FROM project_entries
            WHERE tenant_id = $1 AND project_id = $2
        )
        SELECT settings,
            ARRAY(SELECT entry FROM entries WHERE list = 'tool' ORDER BY entry) AS tools,
            ARRAY(SELECT entry FROM entries WHERE list = 'agent' ORDER BY entry) AS agents,
            ARRAY(SELECT entry FROM entries WHERE list = 'user' ORDER BY entry) AS users
        FROM projects
        WHERE tenant_id = $1 AND id = $2";
    store
        .fetch_optional(
            sqlx::query_as(GET)
                .bind(&project.tenant_id)
                .bind(&project.id),
        )
        .await
}

pub(crate) async fn list(
    store: &Store,
    after: &ProjectId,
    limit: u32,
) -> Result<Vec<ProjectInfo>, StoreError> {
    let query = sqlx::query_as(
        "SELECT id, settings FROM projects WHERE tenant_id = $1 AND id > $2 ORDER BY id LIMIT $3",
    );
    let rows = store
        .fetch_all(
            query
                .bind(&after.tenant_id)
                .bind(&after.id)
                .bind(i64::from(limit)),
        )
        .await?;
    Ok(rows
        .into_iter()
        .map(|(id, Json(settings))| info(id, settings))
        .collect())
}

pub(crate) async fn tenant_has_any(
    store: &Store,
    tenant_id: &TenantId,
) -> Result<bool, StoreError> {
    let query = sqlx::query_as("SELECT FROM projects WHERE tenant_id = $1 LIMIT 1").bind(tenant_id);
    Ok(store.fetch_optional::<()>(query).await?.is_some())
}

/// Changes a project, and creates it if it is new. A changed rate limit starts a new window.
pub(crate) async fn put(
    store: &Store,
    project: &ProjectId,
    change: &ProjectChange,
) -> Result<ProjectInfo, StoreError> {
    const PUT: &str = "
        INSERT INTO projects AS p (tenant_id, id, settings)
        VALUES ($1, $2, merge_settings('{}', $3))
        ON CONFLICT (tenant_id, id)
        DO UPDATE SET settings = merge_settings(p.settings, $3),
            window_end = CASE
                WHEN p.settings -> 'rate_limit' = (
                    p.settings || $3
                ) -> 'rate_limit' THEN p.window_end
            END
        RETURNING settings";
    let query = sqlx::query_as(PUT)
        .bind(&project.tenant_id)
        .bind(&project.id)
        .bind(Json(change));
    let (Json(settings),) = store
        .fetch_optional(query)
        .await?
        .ok_or(sqlx::Error::RowNotFound)?;
    Ok(info(project.id.clone(), settings))
}

pub(crate) async fn remove(store: &Store, project: &ProjectId) -> Result<bool, StoreError> {
    let query = sqlx::query_as("DELETE FROM projects WHERE tenant_id = $1 AND id = $2 RETURNING 1");
    Ok(store
        .fetch_optional::<()>(query.bind(&project.tenant_id).bind(&project.id))
        .await?
        .is_some())
}

/// Adds a tool, an agent or a user to a project. Adding an agent or a user makes the project
/// members-only.
pub(crate) async fn add_entry(
    store: &Store,
    project: &ProjectId,
    list: ProjectList,
    entry: &str,
) -> Result<(), StoreError> {
    const ADD: &str = r#"
        WITH closed AS (
            UPDATE projects
            SET settings = settings || '{"members_only": true}'
            WHERE tenant_id = $1 AND id = $2 AND $3 <> 'tool'
        )
        INSERT INTO project_entries
        SELECT tenant_id, id, $3, $4
        FROM projects
        WHERE tenant_id = $1 AND id = $2
        ON CONFLICT DO NOTHING"#;
    store
        .execute(
            sqlx::query_as(ADD)
                .bind(&project.tenant_id)
                .bind(&project.id)
                .bind(list.as_str())
                .bind(entry),
        )
        .await
}

pub(crate) async fn remove_entry(
    store: &Store,
    project: &ProjectId,
    list: ProjectList,
    entry: &str,
) -> Result<bool, StoreError> {
    const REMOVE: &str = "
        DELETE FROM project_entries
        WHERE tenant_id = $1 AND project_id = $2 AND list = $3 AND entry = $4
        RETURNING 1";
    let query = sqlx::query_as(REMOVE)
        .bind(&project.tenant_id)
        .bind(&project.id)
        .bind(list.as_str())
        .bind(entry);
    Ok(store.fetch_optional::<()>(query).await?.is_some())
}

#[derive(Debug, sqlx_macros::FromRow)]
pub(crate) struct QuotaCharge {
    pub granted: i64,
    /// Whether the daily quota refuses the remaining calls. If not, the rate limit does.
    pub is_quota_spent: bool,
    pub retry_after_seconds: f64,
}

/// Counts as many of `calls` as the rate limit and the daily quota have room for. The commit does
/// not wait for the disk, since recording those calls does.
pub(crate) async fn charge_calls(
    store: &Store,
    project: &ProjectId,
    calls: usize,
) -> Result<Option<QuotaCharge>, StoreError> {
    const COUNT: &str = "
        WITH old AS (
            SELECT (now() AT TIME ZONE 'UTC')::date AS today,
                (settings #>> '{rate_limit,calls}')::bigint AS rate,
                (settings ->> 'daily_quota')::bigint AS quota,
                CASE WHEN window_end > now() THEN window_calls ELSE 0 END AS window_calls,
                CASE
                    WHEN window_end > now() THEN window_end
                    ELSE now() + (
                        settings #>> '{rate_limit,per_seconds}'
                    )::float8 * interval '1 s'
                END AS window_end,
                CASE
                    WHEN day = (now() AT TIME ZONE 'UTC')::date THEN day_calls
                    ELSE 0
                END AS day_calls
            FROM projects
            WHERE tenant_id = $1
                AND id = $2
                AND (SELECT set_config('synchronous_commit', 'off', true)) IS NOT NULL
            FOR NO KEY UPDATE
        ),
        n AS (
            SELECT *, greatest(0, least($3, rate - window_calls, quota - day_calls)) AS granted
            FROM old
        )
        UPDATE projects p
        SET window_end = n.window_end,
            window_calls = n.window_calls + granted,
            day = today,
            day_calls = n.day_calls + granted
        FROM n
        WHERE tenant_id = $1 AND id = $2
        RETURNING granted,
            coalesce(p.day_calls >= quota, false) AS is_quota_spent,
            coalesce(
                extract(
                    epoch FROM CASE
                        WHEN p.day_calls >= quota THEN (today + 1)::timestamp AT TIME ZONE 'UTC'
                        ELSE n.window_end
                    END - now()
                ),
                0
            )::float8 AS retry_after_seconds";
    store
        .fetch_optional(
            sqlx::query_as(COUNT)
                .bind(&project.tenant_id)
                .bind(&project.id)
                .bind(calls as i64),
        )
        .await
}

/// Takes back the charge for requests that turned out not to be new calls.
pub(crate) async fn refund_calls(
    store: &Store,
    project: &ProjectId,
    calls: usize,
) -> Result<(), StoreError> {
    const UNCOUNT: &str = "UPDATE projects SET window_calls = greatest(0, window_calls - $3),
        day_calls = greatest(0, day_calls - $3) WHERE tenant_id = $1 AND id = $2";
    store
        .execute(
            sqlx::query_as(UNCOUNT)
                .bind(&project.tenant_id)
                .bind(&project.id)
                .bind(calls as i64),
        )
        .await
}

/// Lists a project's usage by day, tool and agent, starting after `after`.
pub(crate) async fn usage(
    store: &Store,
    project: &ProjectId,
    after: (NaiveDate, &str, &str),
    limit: u32,
) -> Result<Vec<Usage>, StoreError> {
    const USAGE: &str =
        "SELECT day, tool_id, nullif(agent_did, ''), calls, failed, duration_ms FROM project_usage
        WHERE tenant_id = $1 AND project_id = $2 AND (day, tool_id, agent_did) > ($3, $4, $5)
        ORDER BY day, tool_id, agent_did LIMIT $6";
    let query = sqlx::query_as(USAGE)
        .bind(&project.tenant_id)
        .bind(&project.id);
    let rows = store
        .fetch_all(
            query
                .bind(after.0)
                .bind(after.1)
                .bind(after.2)
                .bind(i64::from(limit)),
        )
        .await?;
    let usage = |(day, tool_id, agent_did, calls, failed, duration_ms)| Usage {
        day,
        tool_id,
        agent_did,
        calls,
        failed,
        duration_ms,
    };
    Ok(rows.into_iter().map(usage).collect())
}
