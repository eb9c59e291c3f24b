//! Reads one of a server's resources for the document bridge.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::timeout;
use toolbus_core::lifecycle::Ending;
use toolbus_schemas::json::Tree;
use toolbus_schemas::{CallError, Code, Outcome};

use super::{Exchange, Stop};
use crate::mcp::{Errand, Fault, Reach};

impl Exchange<'_> {
    pub(super) async fn read_resource(&mut self) -> Result<Ending, Stop> {
        let key = self.key();
        let found = self.worker.servers.get(&key, || self.start(true)).await.map_err(Ending::Deferred)?;
        let connection = found.map_err(|error| Fault(Reach::Unheard, error))?;
        connection.lend(&self.lent);
        let parameters = self.input.call.parameters.tree().unwrap_or(Tree::Null);
        let errand = Errand::new(Vec::new(), None, None, Default::default());
        (self.connection, self.errand) = (Some(Arc::clone(&connection)), Some(Arc::clone(&errand)));
        (self.begin)();
        let ask = connection.ask("resources/read", json!({"uri": parameters.get("uri").text()}), errand);
        let late = |_| {
            Fault(Reach::Broken, CallError::new(Code::UPSTREAM_TIMEOUT, "the server did not give the resource in time"))
        };
        match timeout(Duration::from_secs_f64(self.input.grant.timeout_seconds), ask).await.map_err(late)? {
            Ok((result, _)) => Ok(Ending::Succeeded(Outcome::success(result.to_json()))),
            Err(Fault(Reach::Refused, error)) => {
                Ok(Ending::Rejected(CallError::new(Code::TOOL_FAILED, error.message).into()))
            }
            Err(fault) => Err(fault.into()),
        }
    }
}
