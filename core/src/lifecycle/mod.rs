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
    restored_from_backup_error, wait_to_limit, when_due,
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
    /// Give up a coordinator's claim, and keep the attempt open. Any coordinator resumes it after
    /// `after`.
    Suspend {
        after: Duration,
    },
    /// Hand over to the fallback tool. If that call is refused, this outcome is final.
    FallBack(Outcome),
    /// Keep this successful outcome from everybody until hooks have judged it.
    Judge(Outcome),
    /// Check again after `after`, or sooner if the resource named by `wake_key` is released.
    /// `limit` bounds the whole wait.
    Wait {
        reason: Wait,
        after: Duration,
        wake_key: Option<Vec<u8>>,
        limit: Option<Duration>,
    },
}

impl NextStep {
    /// Returns the step as it is for a call whose result hooks must judge.
    pub fn with_after_hooks(self) -> Self {
        match self {
            Self::Finish(outcome) if outcome.error.is_none() => Self::Judge(outcome),
            other => other,
        }
    }

    /// A wait that ends only with time.
    pub fn wait(reason: Wait, after: Duration) -> Self {
        Self::Wait {
            reason,
            after,
            wake_key: None,
            limit: None,
        }
    }
}

/// Every way in which a recorded execution's state is written. Each has one statement in
/// `infra/src/postgres/transitions/`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StateChange<'a> {
    /// The scheduler sends a held call to the broker.
    Dispatch,
    /// A worker or a coordinator takes the call, to run it.
    Claim,
    /// The lock, slot or identical call that it waited for has been released.
    Wake,
    /// It has passed admission again: after its approval, for its fallback, or at a new version, at
    /// its `run_at`, or after its hooks. It must then wait if it needs more than a worker.
    Readmit {
        must_wait: bool,
    },
    /// Its webhook's callback has arrived, possibly before the worker has reported.
    ReceiveCallback,
    Apply(&'a NextStep),
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("an execution that is {0} cannot make that move")]
pub struct IllegalTransition(pub State);

/// Returns the state that follows `change`. This function defines every legal transition.
pub fn transition(state: State, change: StateChange) -> Result<State, IllegalTransition> {
    use NextStep::{FallBack, Finish, Judge, Recover, Requeue, Retry, Suspend};
    use State::{Delayed, Finished, Held, Queued, Running};
    use StateChange::{Apply, Claim, Dispatch, Readmit, ReceiveCallback, Wake};
    match (state, change) {
        (Held, Dispatch) => Ok(Queued),
        // A worker claims a held call only in the slot of a parent that waits for it, and a
        // coordinator claims its own calls while they are delayed.
        (Held | Queued | Delayed, Claim) => Ok(Running),
        (Delayed, Wake | Readmit { must_wait: false }) => Ok(Held),
        (Delayed, Readmit { must_wait: true }) => Ok(Delayed),
        (Held | Queued | Delayed | Running, ReceiveCallback) => Ok(Delayed),
        (Held | Queued | Delayed | Running, Apply(Finish(_))) => Ok(Finished),
        (Held | Queued | Delayed | Running, Apply(Requeue)) => Ok(Held),
        (Running, Apply(Recover)) => Ok(Held),
        (Running, Apply(Retry { .. } | FallBack(_) | Suspend { .. })) => Ok(Delayed),
        // A webhook's outcome comes while the call is delayed.
        (Delayed | Running, Apply(Judge(_))) => Ok(Delayed),
        (Queued | Delayed | Running, Apply(NextStep::Wait { .. })) => Ok(Delayed),
        (Held | Queued | Delayed | Running | Finished, _) => Err(IllegalTransition(state)),
    }
}
