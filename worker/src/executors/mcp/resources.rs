//! Reads a server's resources: one for the document bridge, or those that a result links to.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;
use tokio::time::timeout;
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_infra::artifacts::ArtifactOrigin;
use toolbus_sandbox_runner::protocol::OutFile;
use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::MAX_ARTIFACT_BYTES;
use toolbus_schemas::{CallError, Code, Outcome};

use super::{EarlyExit, McpCall};
use crate::Worker;
use crate::attempt::AttemptInput;
use crate::attempt::artifacts::{self, BINARY_MEDIA_TYPE};
use crate::attempt::masking::OutputMasker;
use crate::mcp::{Connection, FailureKind, RequestFailure, RequestState};
use crate::sandbox::RunOutput;

const MAX_LINKS: usize = 32;
const MAX_URI_BYTES: usize = 2048;
const MAX_MEDIA_TYPE_BYTES: usize = 255;
/// The time for all the links of one result together.
const LINKS_TIMEOUT: Duration = Duration::from_secs(10);

/// The copy of a resource. The file's name is the resource's URI.
pub(super) struct LinkedResource {
    file: OutFile,
    media_type: String,
}

/// Returns the resources that a result links to, and that its caller has no way to ask for.
pub(super) fn linked_uris(result: &Tree) -> Vec<String> {
    let blocks = result.get("content").items().iter();
    let mut uris: Vec<_> = blocks
        .filter(|block| block.get("type").as_str() == Some("resource_link"))
        .filter_map(|link| link.get("uri").as_str())
        // Anybody can follow a link to the web.
        .filter(|uri| !uri.starts_with("https://") && uri.len() <= MAX_URI_BYTES)
        .take(MAX_LINKS)
        .map(str::to_owned)
        .collect();
    uris.sort_unstable();
    uris.dedup();
    uris
}

/// Reads them at once, because a link may last only as long as this connection. A link that cannot
/// be read, or that is past the limits, stays as it is.
pub(super) async fn read_linked(connection: &Connection, uris: &[String]) -> Vec<LinkedResource> {
    let mut copies = Vec::new();
    let read_all = async {
        let mut bytes = 0;
        for uri in uris {
            let Some(copy) = read_one(connection, uri).await else {
                continue;
            };
            bytes += copy.file.content.len();
            if bytes > MAX_ARTIFACT_BYTES {
                return;
            }
            copies.push(copy);
        }
    };
    let _ = timeout(LINKS_TIMEOUT, read_all).await;
    copies
}

/// Returns `None` unless the resource is one file, and came unchanged.
async fn read_one(connection: &Connection, uri: &str) -> Option<LinkedResource> {
    let read = connection.request("resources/read", json!({"uri": uri}), Arc::default());
    let (result, was_repaired) = read.await.ok()?;
    let ([resource], false) = (result.get("contents").items(), was_repaired) else {
        return None;
    };
    let (content, usual_type) = match resource.get("text").as_str() {
        Some(text) => (text.into(), "text/plain"),
        None => {
            let blob = resource.get("blob").as_str()?;
            (BASE64_STANDARD.decode(blob).ok()?, BINARY_MEDIA_TYPE)
        }
    };
    let fits_a_header = |kind: &&str| {
        kind.len() <= MAX_MEDIA_TYPE_BYTES && kind.bytes().all(|byte| (b' '..=b'~').contains(&byte))
    };
    let media_type = resource.get("mimeType").as_str().filter(fits_a_header);
    Some(LinkedResource {
        file: OutFile {
            name: uri.to_owned(),
            content,
        },
        media_type: media_type.unwrap_or(usual_type).to_owned(),
    })
}

/// Masks the outcome and the copies, and stores the copies of a success as its artifacts. If one
/// cannot be stored, the call still succeeds, with the server's own links from there on.
pub(super) async fn store_copies(
    worker: &Worker,
    input: &AttemptInput<'_>,
    masker: &OutputMasker<'_>,
    ending: AttemptEnd,
    copies: Vec<LinkedResource>,
) -> AttemptEnd {
    let (files, media_types): (_, Vec<_>) = (copies.into_iter())
        .map(|copy| (copy.file, copy.media_type))
        .unzip();
    let RunOutput { mut ending, files } = masker.apply(RunOutput { ending, files });
    if let AttemptEnd::Succeeded(outcome) = &mut ending {
        let origin = ArtifactOrigin::File(input.execution, input.call);
        for (file, media_type) in files.into_iter().zip(media_types) {
            match artifacts::put(worker, origin, (file.name, &media_type), file.content).await {
                Ok(artifact) => outcome.artifacts.push(artifact),
                Err(_) => break,
            }
        }
    }
    ending
}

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
