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
        /// A coordinator runs it, and none holds it at the moment.
        Coordinator = "coordinator",
        /// Its `run_at` has yet to come.
        RunAt = "run_at",
        /// Hooks have yet to pass its parameters.
        BeforeHooks = "before_hooks",
        /// Its tool has succeeded, and hooks have yet to pass the result.
        AfterHooks = "after_hooks",
        /// A durable call's own calls have yet to end.
        Children = "child_calls",
        /// A durable call sleeps.
        Sleep = "sleep",
    }
}

words! {
    /// Why a call is made.
    #[derive(Default)]
    Purpose {
        /// A caller or a workflow wants the tool's result.
        #[default]
        Call = "call",
        /// A preset makes this call, or one that encloses it. The caller gets only the preset's own
        /// result, which has passed the preset's hooks and masks.
        Preset = "preset",
        /// This call judges another as its hook, or is made on behalf of one that does.
        Hook = "hook",
        /// An admin is registering an MCP server, and this call lists its tools.
        ListServerTools = "list_server_tools",
        /// This call reads one of an MCP server's resources, as a document.
        ReadServerResource = "read_server_resource",
        /// A worker needs the documents of a call that it runs.
        ReadDocuments = "read_documents",
        /// A worker needs the mirrored checkpoint that a call resumes from.
        RestoreCheckpoint = "restore_checkpoint",
        /// A worker has saved a checkpoint, which is to be copied to the tenant's own store.
        MirrorCheckpoint = "mirror_checkpoint",
    }
}

impl Purpose {
    /// The purpose of a call that is made on behalf of one with this purpose.
    pub fn of_child(self, usual: Self) -> Self {
        match self {
            Self::Hook | Self::Preset => self,
            _ => usual,
        }
    }

    /// An internal call is work that a worker hands to the coordinators. It names no tool, and no
    /// caller ever sees it: it has no response, no event and no audit entry.
    pub fn is_internal(self) -> bool {
        match self {
            Self::Call
            | Self::Preset
            | Self::Hook
            | Self::ListServerTools
            | Self::ReadServerResource => false,
            Self::ReadDocuments | Self::RestoreCheckpoint | Self::MirrorCheckpoint => true,
        }
    }
}
