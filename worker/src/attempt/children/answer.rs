//! What a tool is told of a call that it has made.

use serde::Serialize;
use toolbus_schemas::artifact::Artifact;
use toolbus_schemas::{CallError, Code, Json, Response};

#[derive(Default, Serialize)]
pub(crate) struct CallAnswer {
    ok: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    invocation_id: Option<String>,
    #[serde(flatten)]
    success: Option<Success>,
    #[serde(flatten)]
    failure: Option<Failure>,
}

#[derive(Serialize)]
struct Success {
    result: Option<Json>,
    artifacts: Vec<Artifact>,
    notices: Vec<String>,
}

#[derive(Serialize)]
struct Failure {
    code: Code,
    error: String,
    retryable: bool,
    details: serde_json::Map<String, serde_json::Value>,
}

impl From<Response> for CallAnswer {
    fn from(response: Response) -> Self {
        let answer = match response.error {
            Some(error) => error.into(),
            None => Self {
                ok: true,
                success: Some(Success {
                    notices: response.execution_metadata.notices(),
                    result: response.result,
                    artifacts: response.artifacts,
                }),
                ..Self::default()
            },
        };
        Self {
            invocation_id: response.invocation_id,
            ..answer
        }
    }
}

impl From<CallError> for CallAnswer {
    fn from(error: CallError) -> Self {
        Self {
            failure: Some(Failure {
                code: error.code,
                error: error.message,
                retryable: error.retryable,
                details: *error.details,
            }),
            ..Self::default()
        }
    }
}
