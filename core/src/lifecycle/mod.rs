//! The life of an execution: its states, every legal move between them, and the decisions that pick
//! a move.
//!
//! A stored execution also has a revision, which every move raises and every write must match.
//! Whoever acts on an old view of an execution therefore writes nothing.

mod decide;
#[cfg(test)]
mod model;

use std::time::Duration;

use toolbus_schemas::state::{State, Wait};
use toolbus_schemas::{Code, Outcome};

pub use decide::{
    AttemptEnd, DueState, ExecutionProgress, FailurePolicy, after_attempt, cancelled_error,
    restored_from_backup_error, when_due,
};

/// What a worker or the reconciler has decided should happen to an execution next.
#[derive(Clone, Debug, PartialEq)]
pub enum NextStep {
    Finish(Outcome),
    /// Return to the queue without counting a retry or a lost worker.
    Requeue,
    /// Return to the queue because the worker was lost.
    Recover,
    Retry {
        after: Duration,
        code: Code,
    },
    /// Hand over to the fallback tool. If that call is refused, this outcome is final.
    FallBack(Outcome),
    /// Check again after `after`, or sooner if the resource named by `wake_key` is released.
    /// `limit` bounds the whole wait.
    Wait {
        reason: Wait,
        after: Duration,
        wake_key: Option<Vec<u8>>,
        limit: Option<Duration>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StateChange<'a> {
    Dispatch,
    Claim,
    Apply(&'a NextStep),
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("an execution that is {0} cannot make that move")]
pub struct IllegalTransition(pub State);

/// Returns the state that follows `next`. This function defines every legal transition.
pub fn transition(state: State, next: StateChange) -> Result<State, IllegalTransition> {
    use State::{Delayed, Finished, Held, Queued, Running};
    match (state, next) {
        (Held, StateChange::Dispatch) => Ok(Queued),
        (Queued, StateChange::Claim) => Ok(Running),
        (Held | Queued | Delayed | Running, StateChange::Apply(NextStep::Finish(_))) => {
            Ok(Finished)
        }
        (Held | Queued | Delayed | Running, StateChange::Apply(NextStep::Requeue))
        | (Running, StateChange::Apply(NextStep::Recover)) => Ok(Held),
        (Running, StateChange::Apply(NextStep::Retry { .. } | NextStep::FallBack(_))) => {
            Ok(Delayed)
        }
        (Queued | Delayed | Running, StateChange::Apply(NextStep::Wait { .. })) => Ok(Delayed),
        (Held | Queued | Delayed | Running | Finished, _) => Err(IllegalTransition(state)),
    }
}
