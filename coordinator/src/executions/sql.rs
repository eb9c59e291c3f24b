//! Lists a tenant's executions. Each filter has an index over the announced rows, and the few other
//! rows are scanned. An index orders rows only by `id_period`, so each period's are then sorted.

use chrono::{DateTime, Utc};
use sqlx::AssertSqlSafe;
use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::api::ExecutionSummary;
use toolbus_schemas::{Code, Status, TenantId};
use uuid::Uuid;

/// Each field that is set must match.
#[derive(Debug)]
pub(crate) struct ExecutionFilter {
    pub agent_did: Option<String>,
    /// An empty string matches the calls without a user.
    pub user_id: Option<String>,
    pub key_id: Option<Uuid>,
    pub tool_id: Option<String>,
    pub status: Option<Status>,
    pub error_code: Option<Code>,
    pub session_id: Option<String>,
    pub project_id: Option<String>,
    /// A prefix of the invocation id. Only the first 10,000 ids with that prefix are considered.
    pub id_prefix: Option<String>,
    pub includes_hooks: bool,
}

#[derive(sqlx_macros::FromRow)]
struct SummaryRow {
    id: Uuid,
    invocation_id: String,
    tool_id: String,
    tool_version: Option<String>,
    agent_did: Option<String>,
    shown_status: Status,
    error_code: Option<String>,
    attempts: i32,
    created_at: DateTime<Utc>,
    finished_at: Option<DateTime<Utc>>,
}

const STATUS: &str = "
    coalesce(status, CASE
        WHEN state = 'running' OR wait = 'coordinator' AND started_at IS NOT NULL THEN 'running'
        WHEN state = 'delayed' AND wait IN ('child_calls', 'sleep', 'after_hooks') THEN 'running'
        WHEN state = 'delayed' AND wait = 'approval' THEN 'pending_approval'
        ELSE 'pending'
    END)";
const COLUMNS: &str = "
    id, tenant_id, invocation_id, tool_id, tool_version, agent_did, user_id, key_id, session_id,
    project_id, error_code, attempts, created_at, finished_at, is_internal, purpose";
const MATCHES: &str = "
    tenant_id = $1
    AND id_period(id) <= id_period($2) AND id < $2
    AND NOT is_internal
    AND ($3::text IS NULL OR agent_did = $3)
    AND ($4::uuid IS NULL OR key_id = $4)
    AND ($5::text IS NULL OR tool_id = $5)
    AND ($6::text IS NULL OR shown_status = $6)
    AND ($8::text IS NULL OR user_id = $8 OR $8 = '' AND user_id IS NULL)
    AND ($9::text IS NULL OR error_code = $9)
    AND ($10::text IS NULL OR session_id = $10)
    AND ($11::text IS NULL OR project_id = $11)
    AND ($12::text IS NULL OR invocation_id ^@ $12)
    AND ($13 OR purpose IS DISTINCT FROM 'hook')";

/// Returns the newest invocation id that begins with `prefix` and contains `part`.
pub(crate) async fn newest_id_with(
    store: &Store,
    tenant_id: &TenantId,
    prefix: &str,
    part: &str,
) -> Result<Option<String>, StoreError> {
    const NEWEST: &str = "
        SELECT invocation_id
        FROM (
            SELECT id, invocation_id FROM executions
            WHERE (tenant_id, invocation_id) >= ($1, $2)
                AND (tenant_id, invocation_id) < ($1, $2 || '~')
                AND strpos(invocation_id, $3) > 0
            -- Keeps the planner on the index of invocation ids.
            OFFSET 0
        ) e
        ORDER BY id DESC
        LIMIT 1";
    let query = sqlx::query_as(NEWEST).bind(tenant_id).bind(prefix);
    let found = store.fetch_optional(query.bind(part)).await?;
    Ok(found.map(|(id,)| id))
}

/// Lists executions, newest first. Each comes with the id to pass as `before` to continue after it.
pub(crate) async fn list(
    store: &Store,
    tenant_id: &TenantId,
    filter: &ExecutionFilter,
    before: Option<Uuid>,
    limit: u32,
) -> Result<Vec<(Uuid, ExecutionSummary)>, StoreError> {
    let newest = |status: &str, rows: &str| {
        format!(
            "(
                SELECT *
                FROM (SELECT {COLUMNS}, {status} AS shown_status FROM executions {rows}) e
                WHERE {MATCHES}
                ORDER BY id_period(id) DESC, id DESC
                LIMIT $7
            )"
        )
    };
    let statement = if filter.id_prefix.is_some() {
        let rows = "
            WHERE (tenant_id, invocation_id) >= ($1, $12)
                AND (tenant_id, invocation_id) < ($1, $12 || chr(1114111))
            ORDER BY tenant_id, invocation_id
            LIMIT 10000";
        newest(STATUS, rows)
    } else {
        let announced = newest("status", "WHERE due_at IS NULL");
        let others = newest(STATUS, "WHERE due_at IS NOT NULL OFFSET 0");
        format!("{announced} UNION ALL {others} ORDER BY id DESC LIMIT $7")
    };
    let query = sqlx::query_as(AssertSqlSafe(statement))
        .bind(tenant_id)
        .bind(before.unwrap_or(Uuid::max()))
        .bind(&filter.agent_did)
        .bind(filter.key_id)
        .bind(&filter.tool_id)
        .bind(filter.status.map(Status::as_str))
        .bind(i64::from(limit))
        .bind(&filter.user_id)
        .bind(filter.error_code.map(String::from))
        .bind(&filter.session_id)
        .bind(&filter.project_id)
        .bind(&filter.id_prefix)
        .bind(filter.includes_hooks);
    let summarise = |row: SummaryRow| {
        let SummaryRow {
            id,
            invocation_id,
            tool_id,
            tool_version,
            agent_did,
            shown_status: status,
            created_at,
            finished_at,
            ..
        } = row;
        let error_code = row.error_code.and_then(|code| code.try_into().ok());
        let attempts = row.attempts.unsigned_abs();
        (
            id,
            ExecutionSummary {
                invocation_id,
                tool_id,
                tool_version,
                agent_did,
                status,
                error_code,
                attempts,
                created_at,
                finished_at,
            },
        )
    };
    Ok(store
        .fetch_all(query)
        .await?
        .into_iter()
        .map(summarise)
        .collect())
}
