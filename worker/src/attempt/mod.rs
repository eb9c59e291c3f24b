//! What an executor is, what it is given for one attempt of a call, and what it may need then.

pub(crate) mod artifacts;
pub(crate) mod bridges;
pub(crate) mod checkpoints;
pub(crate) mod children;
pub(crate) mod credentials;
pub(crate) mod durable;
pub(crate) mod masking;
pub(crate) mod memory;
pub(crate) mod requests;
pub(crate) mod session;
pub(crate) mod telemetry;

use std::sync::Arc;

use futures::future::BoxFuture;
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_core::resource_limits::ResolvedLimits;
use toolbus_infra::catalog::Definition;
use toolbus_infra::postgres::{Execution, StoredCall};
use toolbus_infra::telemetry::traces::TraceParent;
use toolbus_schemas::Outcome;

use crate::Worker;
use crate::sandbox::StopSignal;
use crate::slot::Slot;

/// A tool that is ready to run. Each module of `executors` has one.
pub(crate) trait Executor: Send + Sync {
    /// Runs one call, and returns soon after the stop signal says so. Retries follow from the
    /// result: `NotStarted` promises that nothing has acted, and `Lost` that nobody knows.
    fn run<'a>(&'a self, attempt: Attempt<'a>) -> BoxFuture<'a, AttemptEnd>;

    /// Whether the attempt counts only from when the executor calls `Attempt::announce_start`.
    /// Otherwise it counts from the call of `run`.
    fn announces_its_start(&self) -> bool {
        false
    }
}

pub(crate) struct Attempt<'a> {
    pub worker: &'a Arc<Worker>,
    pub tool: &'a Definition,
    pub input: &'a AttemptInput<'a>,
    pub stop_signal: StopSignal,
    pub announce_start: &'a (dyn Fn() + Sync),
    /// `None` for a call that runs in its parent's slot.
    pub slot: Option<&'a mut Slot>,
}

/// The call that an attempt runs, and the limits that it runs under.
pub(crate) struct AttemptInput<'a> {
    pub execution: &'a Execution,
    pub call: &'a StoredCall,
    pub limits: ResolvedLimits,
    pub fencing_token: Option<i64>,
    /// The span of this attempt.
    pub trace: Option<TraceParent>,
}

/// A success whose result does not match the tool's schema becomes a fault.
pub(crate) async fn check_result(
    worker: &Worker,
    tool: &Definition,
    input: &AttemptInput<'_>,
    ending: AttemptEnd,
) -> AttemptEnd {
    let (
        Some(check),
        AttemptEnd::Succeeded(Outcome {
            result: Some(result),
            ..
        }),
    ) = (&tool.compiled.result, &ending)
    else {
        return ending;
    };
    let evaluator = &worker.infra.budget.evaluator;
    match (
        Box::pin(evaluator.check_result(&input.execution.tenant_id, check, result)).await,
        ending,
    ) {
        (Err(error), AttemptEnd::Succeeded(outcome)) => AttemptEnd::FailedByTool(Outcome {
            result: None,
            error: Some(error),
            artifacts: Vec::new(),
            ..outcome
        }),
        (_, ending) => ending,
    }
}
