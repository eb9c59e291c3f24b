//! The states of an execution, and what a delayed one waits for.

use crate::{Status, words};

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
