//! Reads executions.

use chrono::{DateTime, Utc};
use sqlx::types::Json;
use toolbus_schemas::api::{ExecutionSummary, Moment};
use toolbus_schemas::machine::State;
use toolbus_schemas::{Outcome, Response, Status};
use uuid::Uuid;

use super::execution::{columns, open_outcome, read_outcome};
use super::{Execution, Store, StoreError, StoredCall};
use crate::vault::Hash;

#[derive(Clone, Debug, sqlx::FromRow)]
pub struct Found {
    #[sqlx(flatten)]
    pub execution: Execution,
    pub fingerprint: Hash,
    outcome: Option<Vec<u8>>,
    /// Read where a request meets this execution.
    #[sqlx(default)]
    pub token_id: Option<String>,
    /// Read by [`by_invocation`] alone.
    #[sqlx(default)]
    history: Option<Json<Vec<Moment>>>,
}

impl Found {
    /// Every statement that reads one calls this.
    pub(super) fn opened(self, store: &Store) -> Self {
        Self { outcome: self.outcome.map(|stored| open_outcome(&store.vault, self.execution.id, stored)), ..self }
    }

    /// How it ended, once it has.
    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome.as_deref().filter(|_| self.execution.state == State::Finished).map(read_outcome)
    }

    /// The outcome that stands if the fallback is refused.
    pub fn provisional_outcome(&self) -> Outcome {
        read_outcome(self.outcome.as_deref().unwrap_or_default())
    }

    /// About the size of its response.
    pub fn bytes(&self) -> usize {
        [&self.outcome, &self.execution.metadata].into_iter().flatten().map(Vec::len).sum()
    }

    pub fn response(&self) -> Response {
        self.execution.response(self.outcome())
    }

    pub fn timeline(&self) -> Vec<Moment> {
        let execution = &self.execution;
        let moment = |at, event: &str, attempt, error_code| Moment { at, event: event.to_owned(), attempt, error_code };
        let mut timeline = vec![moment(execution.created_at, "admitted", None, None)];
        timeline.extend(self.history.iter().flat_map(|history| history.0.clone()));
        let attempt = Some(execution.attempts.unsigned_abs());
        timeline.extend(execution.started_at.map(|at| moment(at, "started", attempt, None)));
        let code = self.outcome().and_then(|outcome| outcome.error).map(|error| error.code);
        timeline.extend(execution.finished_at.map(|at| moment(at, "finished", None, code)));
        timeline
    }
}

pub async fn by_invocation(store: &Store, tenant_id: &str, invocation_id: &str) -> Result<Option<Found>, StoreError> {
    // A row comparison can use only the unique index. Plain equality could also pick the tenant's index, and scan it.
    const FIND: &str = concat!(
        "SELECT ",
        columns!(),
        ", e.fingerprint, e.outcome, e.token_id, e.history FROM executions e
        WHERE (e.tenant_id, e.invocation_id) >= ($1, $2) ORDER BY e.tenant_id, e.invocation_id LIMIT 1"
    );
    let next: Option<Found> = store.first(sqlx::query_as(FIND).bind(tenant_id).bind(invocation_id)).await?;
    let is_it = |next: &Found| next.execution.tenant_id == tenant_id && next.execution.invocation_id == invocation_id;
    Ok(next.filter(is_it).map(|found| found.opened(store)))
}

pub async fn by_id(store: &Store, id: Uuid) -> Result<Option<Found>, StoreError> {
    const FIND: &str = concat!("SELECT ", columns!(), ", e.fingerprint, e.outcome FROM executions e WHERE e.id = $1");
    Ok(store.first::<Found>(sqlx::query_as(FIND).bind(id)).await?.map(|found| found.opened(store)))
}

/// Those of `ids` that have finished, as far as 16 MiB of outcomes go.
pub async fn finished(store: &Store, ids: &[Uuid]) -> Result<Vec<Found>, StoreError> {
    const FIND: &str = concat!(
        "SELECT ",
        columns!(),
        ", e.fingerprint, e.outcome FROM (SELECT *, sum(octet_length(outcome)) OVER (ORDER BY id) AS so_far
            FROM executions WHERE id = ANY($1) AND status IS NOT NULL) e
        WHERE so_far - octet_length(outcome) < 16 * 1024 * 1024"
    );
    Ok(store.all::<Found>(sqlx::query_as(FIND).bind(ids)).await?.into_iter().map(|found| found.opened(store)).collect())
}

/// `None` for a call that was refused, or that shares another's outcome.
pub async fn call(store: &Store, id: Uuid) -> Result<Option<StoredCall>, StoreError> {
    let query = sqlx::query_as("SELECT call FROM executions WHERE id = $1").bind(id);
    let packed = store.first::<(Option<Vec<u8>>,)>(query).await?.and_then(|row| row.0);
    Ok(packed.and_then(|packed| StoredCall::unpack(&store.vault, id, packed).ok()))
}

/// Each field that is set must match.
#[derive(Debug, Default)]
pub struct Filter {
    pub agent_did: Option<String>,
    /// Empty for the calls without one.
    pub user_id: Option<String>,
    pub key_id: Option<Uuid>,
    pub tool_id: Option<String>,
    pub status: Option<Status>,
    pub before: Option<Uuid>,
}

#[derive(sqlx::FromRow)]
struct Listed {
    id: Uuid,
    invocation_id: String,
    tool_id: String,
    tool_version: Option<String>,
    agent_did: Option<String>,
    #[sqlx(try_from = "String")]
    status: Status,
    error_code: Option<String>,
    attempts: i32,
    created_at: DateTime<Utc>,
    finished_at: Option<DateTime<Utc>>,
}

/// Newest first, each with the id that continues the list after it.
pub async fn list(
    store: &Store,
    tenant_id: &str,
    filter: &Filter,
    limit: u32,
) -> Result<Vec<(Uuid, ExecutionSummary)>, StoreError> {
    const LIST: &str = "
        SELECT * FROM (SELECT id, invocation_id, tool_id, tool_version, agent_did, user_id, key_id, error_code, attempts,
                created_at, finished_at,
                coalesce(status, CASE WHEN state = 'running' OR wait = 'steps' AND started_at IS NOT NULL THEN 'running'
                    WHEN state = 'delayed' AND wait = 'approval' THEN 'pending_approval' ELSE 'pending' END) AS status
            FROM executions WHERE tenant_id = $1 AND id < $2) e
        WHERE ($3::text IS NULL OR agent_did = $3) AND ($4::uuid IS NULL OR key_id = $4)
            AND ($5::text IS NULL OR tool_id = $5) AND ($6::text IS NULL OR status = $6)
            AND ($8::text IS NULL OR coalesce(user_id, '') = $8)
        ORDER BY id DESC LIMIT $7";
    let query = sqlx::query_as(LIST)
        .bind(tenant_id)
        .bind(filter.before.unwrap_or(Uuid::max()))
        .bind(&filter.agent_did)
        .bind(filter.key_id)
        .bind(&filter.tool_id)
        .bind(filter.status.map(Status::as_str))
        .bind(i64::from(limit))
        .bind(&filter.user_id);
    let summarise = |row: Listed| {
        let Listed { id, invocation_id, tool_id, tool_version, agent_did, status, created_at, finished_at, .. } = row;
        let (error_code, attempts) =
            (row.error_code.and_then(|code| code.try_into().ok()), row.attempts.unsigned_abs());
        let summary = ExecutionSummary {
            invocation_id,
            tool_id,
            tool_version,
            agent_did,
            status,
            error_code,
            attempts,
            created_at,
            finished_at,
        };
        (id, summary)
    };
    Ok(store.all(query).await?.into_iter().map(summarise).collect())
}
