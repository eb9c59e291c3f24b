//! The states of an execution, and what a delayed one waits for.

use crate::{Status, words};

words! {
    State {
        /// Waiting in the database for the scheduler to dispatch it.
        Held = "held",
        /// A work message for it is in the broker.
        Queued = "queued",
        /// Waiting for a time or for something else to finish. It holds no resources meanwhile.
        Delayed = "delayed",
        Running = "running",
        Finished = "finished",
    }
}

impl State {
    /// Returns the status that a caller sees until there is an outcome.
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
        RateLimit = "rate_limit",
        /// An identical cacheable call is running.
        IdenticalCall = "identical_call",
        /// An earlier call has the same idempotency key.
        IdempotencyKey = "idempotency_key",
        /// A coordinator has yet to admit the fallback tool.
        Fallback = "fallback",
        /// The tool's MCP server has been registered again, and a coordinator has yet to admit the
        /// call at the tool's new version.
        NewVersion = "new_version",
        /// Redis, which holds the call's locks and limits, is unreachable.
        Redis = "redis",
        /// A worker is installing the tool's packages or image.
        Packages = "packages",
        /// A worker could not build the call's sandbox, and has left the call for another worker.
        Sandbox = "sandbox",
        /// Nobody has approved or rejected it yet.
        Approval = "approval",
        /// The agent's running calls already use all the memory or CPU that its token allows.
        AgentLimits = "agent_limits",
        /// An API has asked for a pause.
        Upstream = "upstream",
        /// A webhook has been delivered, and its receiver has yet to call back.
        Callback = "callback",
        /// The call is a workflow, and a coordinator is making its child calls.
        Steps = "steps",
    }
}
