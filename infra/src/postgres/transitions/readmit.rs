//! Writes what admission has decided about a waiting call that it has checked again.

use sqlx::types::Json;
use toolbus_core::lifecycle::{self, StateChange};
use toolbus_schemas::capability::AgentShare;
use toolbus_schemas::state::{State, Wait};
use uuid::Uuid;

use crate::catalog::Definition;
use crate::crypto::vault::Hash;
use crate::postgres::{COORDINATOR_POOL, Execution, Store, StoreError};

/// What admission has decided about a call, in the form that is stored.
pub struct AdmittedColumns {
    /// The sealed `StoredCall`.
    pub call: Vec<u8>,
    pub lock_key: Option<Hash>,
    pub cache_key: Option<Hash>,
    pub share: Option<AgentShare>,
    /// What the call waits for in place of a worker: hooks, an approval, or a coordinator.
    pub wait: Option<Wait>,
    pub awaits_hooks: bool,
}

impl AdmittedColumns {
    pub fn pool<'a>(&self, tool: &'a Definition) -> &'a str {
        match self.wait {
            Some(Wait::Coordinator) => COORDINATOR_POOL,
            _ => &tool.manifest.pool,
        }
    }
}

/// Why a call has been through admission again.
#[derive(Clone, Copy)]
pub enum Readmission {
    Approved,
    /// It has failed, and moves to its tool's fallback.
    Fallback,
    /// Its `run_at` has come, its hooks have passed it, or it moves to its MCP tool's new version.
    CheckedAgain,
}

/// The start of each statement below, with the parameters that [`readmit`] binds.
macro_rules! set_admitted_columns {
    () => {
        "UPDATE executions
        SET revision = revision + 1, state = $3, wait = $4, pool = $5, tool_id = $6,
            tool_version = $7, tool_ref = $8, call = $9, lock_key = $10, cache_key = $11,
            share = $12, awaits_hooks = $13, written_by = DEFAULT,"
    };
}

const APPROVE: &str = concat!(
    set_admitted_columns!(),
    "   wait_until = NULL,
        due_at = least('infinity',
            CASE WHEN $4::text IS NOT NULL THEN now() WHEN attempts = 0 THEN expires_at END),
        history = coalesce(history, '[]') || jsonb_build_object('at', now(), 'event', 'approved')
    WHERE id = $1 AND revision = $2 AND NOT cancel_requested
        AND least('infinity', wait_until, CASE WHEN attempts = 0 THEN expires_at END) > now()
    RETURNING id"
);

const MOVE_TO_FALLBACK: &str = concat!(
    set_admitted_columns!(),
    "   handed_on_by = handed_on_by || (tool_id || '@' || tool_version),
        fallbacks = fallbacks + 1, retries = 0, losses = 0,
        outcome = NULL, fencing_token = NULL, wait_until = NULL, first_started_at = NULL,
        due_at = CASE
            WHEN cancel_requested OR $4::text IS NOT NULL THEN now()
            ELSE least('infinity', CASE WHEN attempts = 0 THEN expires_at END)
        END
    WHERE id = $1 AND revision = $2
    RETURNING id"
);

const GO_ON: &str = concat!(
    set_admitted_columns!(),
    "   fencing_token = NULL,
        -- A call that waits for approval keeps its deadline.
        wait_until = CASE WHEN wait = 'approval' AND wait = $4 THEN wait_until END,
        due_at = CASE
            WHEN wait = 'approval' AND wait = $4 THEN due_at
            WHEN cancel_requested OR $4::text IS NOT NULL THEN now()
            ELSE least('infinity', CASE WHEN attempts = 0 THEN expires_at END)
        END
    WHERE id = $1 AND revision = $2
    RETURNING id"
);

/// Returns false if the row has changed since it was read. An approval is also too late once the
/// call has been cancelled or has expired.
pub async fn readmit(
    store: &Store,
    reason: Readmission,
    execution: &Execution,
    tool: &Definition,
    terms: &AdmittedColumns,
) -> Result<bool, StoreError> {
    let change = StateChange::Readmit {
        must_wait: terms.wait.is_some(),
    };
    let state: State = match lifecycle::transition(execution.state, change) {
        Ok(state) => state,
        Err(error) => {
            tracing::error!(execution = %execution.id, %error, "illegal readmission");
            return Ok(false);
        }
    };
    let statement = match reason {
        Readmission::Approved => APPROVE,
        Readmission::Fallback => MOVE_TO_FALLBACK,
        Readmission::CheckedAgain => GO_ON,
    };
    let query = sqlx::query_as(statement)
        .bind(execution.id)
        .bind(execution.revision)
        .bind(state.as_str())
        .bind(terms.wait.map(Wait::as_str))
        .bind(terms.pool(tool))
        .bind(tool.manifest.tool_id.as_str())
        .bind(tool.version.to_string())
        .bind(tool.id)
        .bind(&terms.call)
        .bind(&terms.lock_key)
        .bind(&terms.cache_key)
        .bind(terms.share.as_ref().map(Json))
        .bind(terms.awaits_hooks);
    Ok(store.fetch_optional::<(Uuid,)>(query).await?.is_some())
}
