//! Reads one of a server's resources for the document bridge.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::timeout;
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_schemas::json::Tree;
use toolbus_schemas::{CallError, Code, Outcome};

use super::{EarlyExit, McpCall};
use crate::mcp::{FailureKind, RequestFailure, RequestState};

impl McpCall<'_> {
    pub(super) async fn read_resource(&mut self) -> Result<AttemptEnd, EarlyExit> {
        let key = self.connection_key();
        let found = self
            .worker
            .mcp_connections
            .get(&key, || self.open_connection(true))
            .await
            .map_err(AttemptEnd::PausedByUpstream)?;
        let connection = found.map_err(|error| RequestFailure(FailureKind::NotProcessed, error))?;
        connection.set_credentials(&self.credentials);
        let parameters = self.input.call.parameters.tree().unwrap_or(Tree::Null);
        let request_state = RequestState::new(Vec::new(), None, None, Default::default());
        self.connection = Some(Arc::clone(&connection));
        self.request = Some(Arc::clone(&request_state));
        (self.announce_start)();
        let ask = connection.request(
            "resources/read",
            json!({"uri": parameters.get("uri").text()}),
            request_state,
        );
        let timed_out = |_| {
            RequestFailure(
                FailureKind::OutcomeUnknown,
                CallError::new(
                    Code::UPSTREAM_TIMEOUT,
                    "the server did not give the resource in time",
                ),
            )
        };
        match timeout(
            Duration::from_secs_f64(self.input.limits.timeout_seconds),
            ask,
        )
        .await
        .map_err(timed_out)?
        {
            Ok((result, _)) => Ok(AttemptEnd::Succeeded(Outcome::success(result.to_json()))),
            Err(RequestFailure(FailureKind::Rejected, error)) => Ok(AttemptEnd::FailedByCaller(
                CallError::new(Code::TOOL_FAILED, error.message).into(),
            )),
            Err(failure) => Err(failure.into()),
        }
    }
}
