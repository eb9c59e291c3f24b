//! `resources/read`, for the two kinds of link that a result can hold: to an artifact, and to the
//! whole of a result that was shortened.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rmcp::ErrorData;
use serde_json::{Value, json};
use toolbus_schemas::Code;
use toolbus_schemas::artifact::{self, ARTIFACT_URI};
use url::form_urlencoded;

use super::McpRequest;
use super::rpc::rpc_error;
use crate::executions::routes::{artifacts, history};
use crate::ingress::http::ApiResult;

const RESULT_URI: &str = "toolbus://results/";

pub(super) fn result_uri(invocation_id: &str) -> String {
    let id = form_urlencoded::byte_serialize(invocation_id.as_bytes());
    format!("{RESULT_URI}{}", id.collect::<String>())
}

impl McpRequest {
    pub(super) async fn read_resource(&self, uri: &str) -> Result<Value, ErrorData> {
        let read = match (uri.strip_prefix(ARTIFACT_URI), uri.strip_prefix(RESULT_URI)) {
            (Some(id), _) if artifact::is_id(id) => self.read_artifact(id).await,
            (_, Some(id)) => self.read_result(id).await,
            _ => Err(artifact::not_found(uri).into()),
        };
        let mut content = read.map_err(|failure| match failure.0.code {
            Code::ARTIFACT_NOT_FOUND | Code::NOT_FOUND => {
                ErrorData::resource_not_found("no such resource", Some(json!({"uri": uri})))
            }
            _ => rpc_error(failure.0),
        })?;
        content["uri"] = uri.into();
        Ok(content)
    }

    async fn read_artifact(&self, id: &str) -> ApiResult<Value> {
        let infra = &self.app.coordinator.infra;
        let stored = artifacts::find(infra, &self.bearer, id).await?;
        let mut content = json!({"mimeType": stored.media_type});
        let (bytes, _reservation) =
            artifacts::read_into_memory(infra, &self.bearer, stored).await?;
        match str::from_utf8(&bytes) {
            Ok(text) if !text.contains('\0') => content["text"] = text.into(),
            _ => content["blob"] = BASE64_STANDARD.encode(bytes).into(),
        }
        Ok(content)
    }

    async fn read_result(&self, encoded_id: &str) -> ApiResult<Value> {
        let infra = &self.app.coordinator.infra;
        let mut decoded = form_urlencoded::parse(encoded_id.as_bytes());
        let id = decoded.next().map(|(id, _)| id).unwrap_or_default();
        if !toolbus_schemas::request::is_invocation_id(&id) {
            return Err(history::not_found().into());
        }
        let found = history::find(&infra.store, &self.bearer, &id).await?;
        let result = history::response_for(infra, &self.bearer, &found)
            .await?
            .result;
        let result = result.ok_or_else(history::not_found)?;
        Ok(json!({"mimeType": "application/json", "text": result.as_str()}))
    }
}
