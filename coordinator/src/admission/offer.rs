//! The tools that a caller may call, for showing to a model. A policy judges parameters, so it hides none.

use std::sync::Arc;

use toolbus_backplane::catalog::Definition;
use toolbus_schemas::api::Page;
use toolbus_schemas::{CallError, Code};

use super::checks::resolve;
use crate::Coordinator;
use crate::access::Caller;

/// Each in the version that a call would get. A page is short only where it is the last.
pub(crate) async fn page(
    coordinator: &Coordinator,
    caller: &Caller,
    after: &str,
    size: u32,
) -> Result<Page<Arc<Definition>>, CallError> {
    let (registry, tenant) = (&coordinator.registry, coordinator.rules.tenant(&caller.tenant_id).await?);
    let project = coordinator.rules.project_of(caller, &tenant).await?;
    let (project, mut items, mut after) = (project.as_deref(), Vec::new(), after.to_owned());
    loop {
        let found = registry.page(&caller.tenant_id, &after, size + 1).await?;
        let is_last = found.len() <= size as usize;
        for mut tool in found {
            if items.len() == size as usize {
                return Ok(Page { items, next_cursor: Some(after) });
            }
            after = tool.tool_id.clone();
            if caller.may_call(&after).is_err() || project.is_some_and(|project| project.may_call(&after).is_err()) {
                continue;
            }
            if !caller.may_call_version(&after, &tool.version)
                || project.is_some_and(|project| !project.may_call_version(&after, &tool.version))
            {
                match resolve(coordinator, caller, project, &after, None).await {
                    Ok(allowed) => tool = allowed,
                    Err(error) if error.code == Code::UNAVAILABLE => return Err(error),
                    Err(_) => continue,
                }
            }
            if tool.status.check(&after, &tool.version).is_ok() {
                items.push(registry.definition(&tool).await?);
            }
        }
        if is_last {
            return Ok(Page { items, next_cursor: None });
        }
    }
}
