//! Reads single executions.

use sqlx::types::Json;
use toolbus_schemas::api::Moment;
use toolbus_schemas::state::State;
use toolbus_schemas::{Outcome, Response, TenantId};
use uuid::Uuid;

use super::execution::{columns, open_outcome, parse_outcome};
use super::{Execution, Store, StoreError, StoredCall};
use crate::amqp::ReplyTo;
use crate::crypto::vault::Hash;

/// An execution together with its stored outcome.
#[derive(Clone, Debug, sqlx_macros::FromRow)]
pub struct ExecutionRecord {
    #[sqlx(flatten)]
    pub execution: Execution,
    pub fingerprint: Hash,
    outcome: Option<Vec<u8>>,
    /// Selected only when a new request is compared with this execution.
    #[sqlx(default)]
    pub token_id: Option<String>,
    /// Selected only when a new request is compared with this execution. Rows of release 0.1.0 lack
    /// it.
    #[sqlx(default)]
    pub context_hash: Option<Hash>,
    #[sqlx(default)]
    pub asked_version: Option<String>,
    /// Selected only by [`by_invocation`].
    #[sqlx(default)]
    history: Option<Json<Vec<Moment>>>,
}

impl ExecutionRecord {
    /// Decrypts the outcome and the metadata. Every query that returns this type must call it.
    pub fn decrypted(self, store: &Store) -> Self {
        let outcome = self
            .outcome
            .map(|stored| open_outcome(&store.vault, self.execution.id, stored));
        Self {
            execution: self.execution.decrypted(&store.vault),
            outcome,
            ..self
        }
    }

    /// Returns the outcome, once the execution has finished.
    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome
            .as_deref()
            .filter(|_| self.execution.state == State::Finished)
            .map(parse_outcome)
    }

    /// Returns the outcome that becomes final if the fallback is refused.
    pub fn provisional_outcome(&self) -> Outcome {
        parse_outcome(self.outcome.as_deref().unwrap_or_default())
    }

    /// Estimates the size of the response.
    pub fn response_bytes(&self) -> usize {
        [&self.outcome, &self.execution.metadata]
            .into_iter()
            .flatten()
            .map(Vec::len)
            .sum()
    }

    pub fn response(&self) -> Response {
        self.execution.response(self.outcome())
    }

    /// Builds the response for another sender of the same call.
    pub fn response_to(&self, sender: &ReplyTo) -> Response {
        let mut response = self.response();
        response.execution_metadata.merged_with = sender
            .is_merged
            .then(|| self.execution.invocation_id.clone());
        response
    }

    pub fn timeline(&self) -> Vec<Moment> {
        let execution = &self.execution;
        let moment = |at, event: &str, attempt, error_code| Moment {
            at,
            event: event.to_owned(),
            attempt,
            error_code,
        };
        let mut timeline = vec![moment(execution.created_at, "admitted", None, None)];
        timeline.extend(self.history.iter().flat_map(|history| history.0.clone()));
        let attempt = Some(execution.attempts.unsigned_abs());
        timeline.extend(
            execution
                .started_at
                .map(|at| moment(at, "started", attempt, None)),
        );
        let code = self
            .outcome()
            .and_then(|outcome| outcome.error)
            .map(|error| error.code);
        timeline.extend(
            execution
                .finished_at
                .map(|at| moment(at, "finished", None, code)),
        );
        timeline
    }
}

pub async fn by_invocation(
    store: &Store,
    tenant_id: &TenantId,
    invocation_id: &str,
) -> Result<Option<ExecutionRecord>, StoreError> {
    // A row comparison can use only the unique index. Plain equality could also pick the tenant's
    // index, and scan it.
    const FIND: &str = concat!(
        "SELECT ",
        columns!(),
        ", e.fingerprint, e.outcome, e.token_id, e.context_hash, e.asked_version, e.history FROM executions e
        WHERE (e.tenant_id, e.invocation_id) >= ($1, $2) ORDER BY e.tenant_id, e.invocation_id LIMIT 1"
    );
    let next: Option<ExecutionRecord> = store
        .fetch_optional(sqlx::query_as(FIND).bind(tenant_id).bind(invocation_id))
        .await?;
    let is_it = |next: &ExecutionRecord| {
        next.execution.tenant_id == *tenant_id && next.execution.invocation_id == invocation_id
    };
    // No caller may reach an internal call by its id.
    let is_visible = |found: &ExecutionRecord| !found.execution.purpose.is_internal();
    Ok(next
        .filter(is_it)
        .filter(is_visible)
        .map(|found| found.decrypted(store)))
}

pub async fn by_id(store: &Store, id: Uuid) -> Result<Option<ExecutionRecord>, StoreError> {
    const FIND: &str = concat!(
        "SELECT ",
        columns!(),
        ", e.fingerprint, e.outcome FROM executions e WHERE e.id = $1"
    );
    Ok(store
        .fetch_optional::<ExecutionRecord>(sqlx::query_as(FIND).bind(id))
        .await?
        .map(|found| found.decrypted(store)))
}

/// Returns those of `ids` that have finished, stopping after about 16 MiB of outcomes.
pub async fn finished(store: &Store, ids: &[Uuid]) -> Result<Vec<ExecutionRecord>, StoreError> {
    const FIND: &str = concat!(
        "SELECT ",
        columns!(),
        ", e.fingerprint, e.outcome FROM (SELECT *, sum(octet_length(outcome)) OVER (ORDER BY id) AS so_far
            FROM executions WHERE id = ANY($1) AND status IS NOT NULL) e
        WHERE so_far - octet_length(outcome) < 16 * 1024 * 1024"
    );
    Ok(store
        .fetch_all::<ExecutionRecord>(sqlx::query_as(FIND).bind(ids))
        .await?
        .into_iter()
        .map(|found| found.decrypted(store))
        .collect())
}

/// Returns `None` for a call that was refused, or that shares another call's outcome.
pub async fn stored_call(store: &Store, id: Uuid) -> Result<Option<StoredCall>, StoreError> {
    let query = sqlx::query_as("SELECT call FROM executions WHERE id = $1").bind(id);
    let packed = store
        .fetch_optional::<(Option<Vec<u8>>,)>(query)
        .await?
        .and_then(|row| row.0);
    Ok(packed.and_then(|packed| StoredCall::open(&store.vault, id, packed).ok()))
}

/// Returns the size of an execution's outcome and metadata, once it has finished.
pub async fn outcome_bytes(store: &Store, id: Uuid) -> Result<Option<usize>, StoreError> {
    const SIZE: &str =
        "SELECT coalesce(octet_length(outcome), 0) + coalesce(octet_length(metadata), 0)
        FROM executions WHERE id = $1 AND status IS NOT NULL";
    Ok(store
        .fetch_optional::<(i32,)>(sqlx::query_as(SIZE).bind(id))
        .await?
        .map(|(bytes,)| bytes as usize))
}

/// Returns the size of an execution's call, outcome and metadata together, or 0 if there is no such
/// execution.
pub async fn stored_bytes(
    store: &Store,
    tenant_id: &TenantId,
    invocation_id: &str,
) -> Result<usize, StoreError> {
    const SIZE: &str = "
        SELECT coalesce(octet_length(call), 0) + coalesce(octet_length(outcome), 0) + coalesce(octet_length(metadata), 0)
        FROM (SELECT * FROM executions WHERE (tenant_id, invocation_id) >= ($1, $2) ORDER BY tenant_id, invocation_id LIMIT 1) e
        WHERE tenant_id = $1 AND invocation_id = $2";
    let size = store
        .fetch_optional::<(i32,)>(sqlx::query_as(SIZE).bind(tenant_id).bind(invocation_id))
        .await?;
    Ok(size.map_or(0, |(bytes,)| bytes as usize))
}
