//! Converts responses to the form that a model reads, with the images among their files.

use std::sync::Arc;

use toolbus_core::mcp::{ModelContent, is_image_for_models};
use toolbus_infra::catalog::Definition;
use toolbus_schemas::Response;
use toolbus_schemas::artifact::Artifact;
use toolbus_schemas::limits::MIB;
use toolbus_schemas::size::JsonSize;

use crate::Coordinator;
use crate::access::Bearer;
use crate::executions::routes::artifacts;

/// In base64 this stays under the 5 MB that the strictest model API takes for one image.
const MAX_IMAGE_BYTES: u64 = 3 * MIB as u64;
/// The limit for all the images of one reply together.
const MAX_TOTAL_IMAGE_BYTES: u64 = 6 * MIB as u64;

/// Presents the responses that go into one reply.
pub(crate) struct Presenter<'a> {
    coordinator: &'a Coordinator,
    reader: &'a Arc<Bearer>,
    image_bytes_left: u64,
}

impl<'a> Presenter<'a> {
    pub(crate) fn new(coordinator: &'a Coordinator, reader: &'a Arc<Bearer>) -> Self {
        Self {
            coordinator,
            reader,
            image_bytes_left: MAX_TOTAL_IMAGE_BYTES,
        }
    }

    pub(crate) async fn present(&mut self, response: &Response) -> ModelContent {
        let tool = self.tool_of(response).await;
        let is_mcp = tool.is_some_and(|tool| tool.manifest.run.mcp().is_some());
        let result = response.result.as_ref();
        let size = JsonSize::of(result.map_or("", |result| result.as_str()));
        let convert = async { ModelContent::of(response, is_mcp) };
        let mut shown = (self.coordinator.infra.budget)
            .with_parse_memory(&self.reader.tenant_id, size, convert)
            .await;
        for artifact in &response.artifacts {
            if is_image_for_models(&artifact.media_type) && !shown.is_error {
                match self.read_image(artifact).await {
                    Some(bytes) => shown.add_image(&bytes),
                    None => shown.add_text(&format!(
                        "The image {} is too large or cannot be read, so it is only linked.",
                        artifact.name.as_ref().unwrap_or(&artifact.id)
                    )),
                }
            }
        }
        shown
    }

    /// Returns the tool that gave the response's result.
    pub(crate) async fn tool_of(&self, response: &Response) -> Option<Arc<Definition>> {
        let registry = &self.coordinator.registry;
        let tool_id = response.result.as_ref().and(response.tool_id.as_ref())?;
        let version = response.tool_version.as_deref();
        let version = registry
            .find(&self.reader.tenant_id, tool_id, version)
            .await;
        registry.definition(&version.ok()?).await.ok()
    }

    async fn read_image(&mut self, artifact: &Artifact) -> Option<Vec<u8>> {
        if artifact.bytes > MAX_IMAGE_BYTES.min(self.image_bytes_left) {
            return None;
        }
        self.image_bytes_left -= artifact.bytes;
        let infra = &self.coordinator.infra;
        let stored = artifacts::find(infra, self.reader, &artifact.id)
            .await
            .ok()?;
        let read = artifacts::read_into_memory(infra, self.reader, stored).await;
        read.ok().map(|(bytes, _reservation)| bytes)
    }
}
