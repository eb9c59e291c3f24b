//! One module for each way of running a tool. `Run::profile` says which a tool gets.

pub(crate) mod api;
mod echo;
mod mcp;
mod sandboxed;

use std::sync::Arc;

use toolbus_infra::catalog::Definition;
use toolbus_schemas::manifest::{self, WorkerExecutor};
use toolbus_schemas::{CallError, Code};

use crate::Worker;
use crate::attempt::Executor;

/// The error is the outcome of every call of the tool, for now.
pub(crate) type Prepared<'a> = Result<Box<dyn Executor + 'a>, CallError>;

/// Does what a tool needs before any call of it is claimed, so that none of it counts against a
/// lease or a timeout. Returns `None` if that is taking longer than a call should hold a slot.
pub(crate) async fn prepare<'a>(
    worker: &Arc<Worker>,
    tool: &'a Arc<Definition>,
) -> Option<Prepared<'a>> {
    let manifest::Executor::Worker(executor) = tool.manifest.run.profile().executor else {
        let message = "only a coordinator runs this tool";
        return Some(Err(CallError::new(Code::INVALID_WORKFLOW, message)));
    };
    Some(match executor {
        WorkerExecutor::Echo => Ok(boxed(echo::Echo)),
        WorkerExecutor::Sandboxed(program) => {
            sandboxed::prepare(worker, tool, program).await?.map(boxed)
        }
        WorkerExecutor::Api(api) => Ok(boxed(api::prepare(tool, api)?)),
        WorkerExecutor::Mcp => mcp::PreparedServer::prepare(worker, tool).await?.map(boxed),
    })
}

fn boxed<'a>(executor: impl Executor + 'a) -> Box<dyn Executor + 'a> {
    Box::new(executor)
}
