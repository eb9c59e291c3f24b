//! The life of an execution: its states, every legal move between them, and the decisions that pick a move.
//!
//! A stored execution also has a revision, which every move raises and every write must match. Whoever acts on an
//! old view of an execution therefore writes nothing.

mod decide;
#[cfg(test)]
mod model;

use std::time::Duration;

pub use decide::{Due, Ending, Progress, Rules, after_attempt, cancelled, restored, when_due};

use crate::{Code, Outcome, Status, words};

words! {
    State {
        /// Waits in the record for its tenant's turn.
        Held = "held",
        /// A work message for it is in the broker.
        Queued = "queued",
        /// Waits for a time or for something else to finish, and holds nothing meanwhile.
        Delayed = "delayed",
        Running = "running",
        Finished = "finished",
    }
}

impl State {
    /// What a caller sees before there is an outcome.
    pub fn status(self) -> Option<Status> {
        match self {
            Self::Held | Self::Queued | Self::Delayed => Some(Status::Pending),
            Self::Running => Some(Status::Running),
            Self::Finished => None,
        }
    }
}

words! {
    /// What a delayed execution waits for.
    Wait {
        Retry = "retry",
        Lock = "lock",
        Concurrency = "max_concurrency",
        Rate = "rate_limit",
        /// An identical cacheable call is running.
        SameCall = "identical_call",
        /// An earlier call has the same idempotency key.
        Leader = "idempotency_key",
        /// A coordinator has yet to admit the fallback tool.
        Fallback = "fallback",
        /// Its MCP server has been registered again, and a coordinator has yet to admit it at the tool's new version.
        NewVersion = "new_version",
        /// Redis holds its guards and is away.
        Redis = "redis",
        /// A worker is installing the tool's packages or image.
        Packages = "packages",
        /// A worker that cannot build its sandbox has left it to another.
        Sandbox = "sandbox",
        /// Nobody has approved or rejected it yet.
        Approval = "approval",
        /// The agent's running calls have the memory or CPU that its token allows.
        Share = "agent_limits",
        /// An API has asked for a pause.
        Upstream = "upstream",
        /// A webhook has been delivered, and its receiver has yet to call back.
        Callback = "callback",
        /// It is a workflow, whose calls a coordinator makes.
        Steps = "steps",
    }
}

/// A move that a worker or the upkeep decided on.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Finish(Outcome),
    /// Back into line, having lost nothing.
    Requeue,
    /// Back into line, because its worker was lost.
    Recover,
    Retry {
        after: Duration,
        code: Code,
    },
    /// Hand over to the fallback tool. The outcome stands if that is refused.
    FallBack(Outcome),
    /// Look again after a time, or sooner when what `on` names is released. `limit` bounds the whole wait.
    Wait {
        reason: Wait,
        after: Duration,
        on: Option<Vec<u8>>,
        limit: Option<Duration>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Move<'a> {
    Dispatch,
    Claim,
    Take(&'a Step),
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("an execution that is {0} cannot make that move")]
pub struct Refused(pub State);

/// Every legal transition.
pub fn transition(state: State, next: Move) -> Result<State, Refused> {
    use State::{Delayed, Finished, Held, Queued, Running};
    match (state, next) {
        (Held, Move::Dispatch) => Ok(Queued),
        (Queued, Move::Claim) => Ok(Running),
        (Held | Queued | Delayed | Running, Move::Take(Step::Finish(_))) => Ok(Finished),
        (Held | Queued | Delayed | Running, Move::Take(Step::Requeue)) | (Running, Move::Take(Step::Recover)) => {
            Ok(Held)
        }
        (Running, Move::Take(Step::Retry { .. } | Step::FallBack(_))) => Ok(Delayed),
        (Queued | Delayed | Running, Move::Take(Step::Wait { .. })) => Ok(Delayed),
        (Held | Queued | Delayed | Running | Finished, _) => Err(Refused(state)),
    }
}
