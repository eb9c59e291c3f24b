//! What admission makes of a request: a call that may run, or a refusal. Both are recorded.

use std::sync::Arc;

use toolbus_budget::Reservation;
use toolbus_core::redaction::masking;
use toolbus_infra::catalog::Definition;
use toolbus_infra::postgres::transitions::insert::NewExecution;
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::state::State;
use toolbus_schemas::{CallError, Outcome};

use crate::projects::sql::ProjectId;

pub(crate) type Decision = Result<Admitted, Refused>;

/// A row that has yet to be written.
pub(crate) struct PendingRow {
    pub row: Box<NewExecution>,
    /// The project whose rate limit and quota have counted the call.
    pub charged_project: Option<ProjectId>,
    /// The request's memory. It is held until the row is written, even if the sender has gone.
    pub reservation: Option<Arc<Reservation>>,
}

pub(crate) struct Admitted {
    pub(super) pending: PendingRow,
    /// The project whose rate limit and quota are to count the call.
    pub(super) project_with_quota: Option<ProjectId>,
    /// What the response says about this call if it is answered from the result cache.
    pub(super) cache_hit_metadata: ExecutionMetadata,
}

/// A row whose outcome is the refusal.
pub(crate) struct Refused(pub(super) PendingRow);

pub(crate) fn row_of(decision: &Decision) -> &NewExecution {
    match decision {
        Ok(Admitted { pending, .. }) | Err(Refused(pending)) => &pending.row,
    }
}

impl PendingRow {
    pub(super) fn new(row: NewExecution, reservation: Option<Arc<Reservation>>) -> Self {
        Self {
            row: Box::new(row),
            charged_project: None,
            reservation,
        }
    }

    pub(super) fn set_tool(&mut self, tool: &Definition) {
        self.row.execution.tool_ref = Some(tool.id);
        self.row.execution.tool_version = Some(tool.version.to_string());
        self.row.pool = tool.manifest.pool.to_string();
    }

    fn finish(&mut self, outcome: Outcome) {
        self.row.execution.state = State::Finished;
        self.row.outcome = Some(outcome);
    }
}

impl Admitted {
    /// Ends the call with an earlier call's outcome, so that it does not run.
    pub(super) fn answer_from_cache(&mut self, cached: Outcome) {
        let own = std::mem::take(&mut self.cache_hit_metadata);
        let execution_metadata = ExecutionMetadata {
            repaired: own.repaired,
            deprecated: own.deprecated,
            sensitive: own.sensitive,
            ..cached.execution_metadata
        };
        self.pending.finish(Outcome {
            execution_metadata,
            ..cached
        });
    }
}

impl Refused {
    /// A refused call keeps no parameters, and binds no idempotency key.
    pub(super) fn new(mut pending: PendingRow, error: CallError) -> Self {
        pending.row.call = None;
        pending.row.idempotency_hash = None;
        pending.row.execution.cache_key = None;
        pending.row.execution.wait = None;
        pending.row.run_at = None;
        // A policy's reason may have quoted a sensitive parameter.
        let execution_metadata = ExecutionMetadata {
            masked: error.message.contains(masking::SECRET_PLACEHOLDER),
            ..ExecutionMetadata::default()
        };
        pending.finish(Outcome {
            execution_metadata,
            ..error.into()
        });
        Self(pending)
    }
}
