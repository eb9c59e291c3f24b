//! Everything that the rest of toolbus needs to know about a kind of tool, in one place.

use super::api::Api;
use super::mcp::Remote;
use super::program::{Language, Program};
use super::{Builtin, Kind, Run};
use crate::Name;
use crate::limits::MAX_RUN_SECONDS;

/// The timeout of a tool that does its own work, unless its manifest gives another.
const DEFAULT_TIMEOUT_SECONDS: f64 = 30.0;

/// Which process runs a tool's calls, and which of its executors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Executor<'a> {
    Worker(WorkerExecutor<'a>),
    Coordinator(CoordinatorExecutor),
}

/// The modules of `worker/src/executors/`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WorkerExecutor<'a> {
    Echo,
    Sandboxed(&'a Program),
    Api(&'a Api),
    Mcp,
}

/// The modules of `coordinator/src/executors/` that run tools. These tools have no code of their
/// own, and need the registry or admission.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CoordinatorExecutor {
    Workflow,
    Preset,
    SearchTools,
    GetResult,
}

#[derive(Clone, Copy, Debug)]
pub struct Profile<'a> {
    pub kind: Kind,
    pub executor: Executor<'a>,
    pub default_timeout_seconds: f64,
    /// Its code runs in a sandbox, so a manifest may give it mounts, hosts and credentials.
    pub is_sandboxed: bool,
    /// Callers see it in lists and searches, and may call it by its name.
    pub is_listed: bool,
    /// It has a circuit breaker even if its manifest asks for none.
    pub has_default_breaker: bool,
    /// Its upstream can ask for a pause, which then holds its later calls.
    pub obeys_pauses: bool,
    /// It acts only by calling other tools, and any of those may be unrepeatable.
    pub is_composite: bool,
    /// It can read documents, and save and resume checkpoints.
    pub has_context: bool,
    /// See [`Run::program`].
    pub program: Option<&'a Program>,
    /// See [`Run::endpoint`].
    pub endpoint: Option<(&'a str, Option<&'a Name>)>,
}

impl Run {
    pub fn profile(&self) -> Profile<'_> {
        match self {
            Self::Builtin(Builtin::Echo) => Profile::on_worker(Kind::Builtin, WorkerExecutor::Echo),
            Self::Builtin(Builtin::SearchTools) => {
                Profile::on_coordinator(Kind::Builtin, CoordinatorExecutor::SearchTools)
            }
            Self::Builtin(Builtin::GetResult) => {
                Profile::on_coordinator(Kind::Builtin, CoordinatorExecutor::GetResult)
            }
            Self::Builtin(Builtin::Workflow | Builtin::Batch) => Profile::workflow(Kind::Builtin),
            Self::Workflow(_) => Profile::workflow(Kind::Workflow),
            Self::Preset(_) => Profile {
                executor: Executor::Coordinator(CoordinatorExecutor::Preset),
                ..Profile::workflow(Kind::Preset)
            },
            Self::Sandboxed(program) => {
                let kind = match program.handler().map(|handler| handler.language) {
                    None => Kind::Process,
                    Some(Language::Python) => Kind::Python,
                    Some(Language::Node) => Kind::Node,
                };
                Profile {
                    is_sandboxed: true,
                    has_context: true,
                    program: Some(program),
                    ..Profile::on_worker(kind, WorkerExecutor::Sandboxed(program))
                }
            }
            Self::Api(api) => Profile {
                has_default_breaker: true,
                obeys_pauses: true,
                endpoint: Some((&api.url, api.credential.as_ref())),
                ..Profile::on_worker(api.kind, WorkerExecutor::Api(api))
            },
            Self::Mcp(tool) => Profile {
                has_default_breaker: true,
                ..Profile::mcp(Kind::Mcp, tool.remote.as_ref())
            },
            Self::Server(server) => Profile {
                is_listed: false,
                program: server.program.as_ref(),
                ..Profile::mcp(Kind::McpServer, server.remote.as_ref())
            },
        }
    }
}

impl<'a> Profile<'a> {
    pub fn is_run_by_coordinator(&self) -> bool {
        matches!(self.executor, Executor::Coordinator(_))
    }

    /// The profile that claims the least: above all, it does not claim to be sandboxed.
    fn plain(kind: Kind, executor: Executor<'a>) -> Self {
        Self {
            kind,
            executor,
            default_timeout_seconds: DEFAULT_TIMEOUT_SECONDS,
            is_sandboxed: false,
            is_listed: true,
            has_default_breaker: false,
            obeys_pauses: false,
            is_composite: false,
            has_context: false,
            program: None,
            endpoint: None,
        }
    }

    fn on_worker(kind: Kind, executor: WorkerExecutor<'a>) -> Self {
        Self::plain(kind, Executor::Worker(executor))
    }

    fn on_coordinator(kind: Kind, executor: CoordinatorExecutor) -> Self {
        Self::plain(kind, Executor::Coordinator(executor))
    }

    /// A workflow gets the longest timeout, since its steps have their own and may wait for people.
    fn workflow(kind: Kind) -> Self {
        Self {
            default_timeout_seconds: MAX_RUN_SECONDS,
            is_composite: true,
            ..Self::on_coordinator(kind, CoordinatorExecutor::Workflow)
        }
    }

    /// An MCP server that is not remote is a program in a sandbox.
    fn mcp(kind: Kind, remote: Option<&'a Remote>) -> Self {
        Self {
            is_sandboxed: remote.is_none(),
            obeys_pauses: true,
            endpoint: remote.map(|remote| (remote.url.as_str(), remote.credential.as_ref())),
            ..Self::on_worker(kind, WorkerExecutor::Mcp)
        }
    }
}
