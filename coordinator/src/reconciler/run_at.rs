//! Starts a call whose `run_at` has come. Every check is made again, as for a new request.

use toolbus_core::lifecycle::NextStep;
use toolbus_infra::postgres::{Execution, StoreError};
use toolbus_schemas::{CallError, Code};

use crate::access::unavailable;
use crate::{Coordinator, admission};

/// Returns the step that ends the call if it is now refused, and otherwise `None`.
pub(super) async fn start(
    coordinator: &Coordinator,
    execution: &Execution,
) -> Result<Option<NextStep>, StoreError> {
    match admit(coordinator, execution).await {
        Ok(()) => Ok(None),
        Err(refusal) if refusal.code == Code::UNAVAILABLE => Err(StoreError::Unavailable),
        Err(refusal) => Ok(Some(NextStep::Finish(refusal.into()))),
    }
}

/// The call keeps its version, unless its MCP server has been registered again meanwhile.
async fn admit(coordinator: &Coordinator, execution: &Execution) -> Result<(), CallError> {
    let catalog = &coordinator.infra.catalog;
    let tool = catalog.get(execution.tool_ref.unwrap_or_default()).await;
    let tool = tool.map_err(unavailable)??;
    let successor = catalog.successor(&tool, false).await;
    let version = successor
        .map_err(unavailable)?
        .unwrap_or(tool)
        .version
        .to_string();
    let call = admission::load_call(coordinator, execution).await?;
    admission::go_on(coordinator, execution, call, Some(&version)).await
}
