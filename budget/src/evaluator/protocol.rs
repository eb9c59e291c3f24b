//! The protocol between a process and its evaluator, over the evaluator's standard input and
//! output.
//!
//! Each message is two frames, and each frame is a four-byte length followed by that many bytes. A
//! request is a [`Request`] and the job's input. A reply is a [`Reply`] and the job's output.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use toolbus_core::validation::CheckOptions;
use toolbus_schemas::{CallError, Json, Manifest};
use uuid::Uuid;

pub(super) const EVALUATOR_ARGUMENT: &str = "__evaluator";
/// The exit code of an evaluator whose job has used up its time.
pub(super) const OUT_OF_TIME_EXIT_CODE: i32 = 3;

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub job: Job,
    pub cpu_limit: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Job {
    /// Compiles the input as a schema, and caches it under `id`.
    CompileSchema {
        id: Uuid,
    },
    /// Compiles the input as a policy, and caches it under `id`. A policy that does not compile is
    /// cached as one that denies every call.
    CompilePolicy {
        id: Uuid,
        name: String,
    },
    /// Repairs and validates the input. Answers with a JSON Pointer to each repair, and outputs the
    /// value if it was repaired.
    RepairAndValidate {
        schema: Uuid,
        treatment: CheckOptions,
    },
    /// Evaluates the policies on the input parameters, and answers with the verdict.
    EvaluatePolicies {
        policies: Vec<Uuid>,
        context: serde_json::Value,
    },
    CheckPolicy {
        name: String,
    },
    ReadBundle,
    /// This job and the next two output a checked manifest.
    ReadManifest,
    ReadServer,
    ReadListedTool {
        server_ref: Uuid,
        server: Box<Manifest>,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Reply {
    pub answer: Result<Json, CallError>,
    pub cpu: Duration,
}

pub(super) fn length_prefix(frame: &[u8]) -> [u8; 4] {
    (frame.len() as u32).to_be_bytes()
}
