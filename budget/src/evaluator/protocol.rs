//! What a process says to its evaluator, over that one's standard input and output.
//!
//! Each message is two frames, and each frame is its length in four bytes and then its bytes. A request is a [`Job`] and
//! the job's input. A reply is a [`Reply`] and the job's output.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use toolbus_core::validation::Treatment;
use toolbus_schemas::{CallError, Json, Manifest};
use uuid::Uuid;

pub(super) const ARGUMENT: &str = "__evaluator";
/// The exit code of an evaluator whose job has used up its time.
pub(super) const OUT_OF_TIME: i32 = 3;

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub job: Job,
    pub cpu_limit: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Job {
    /// Compiles the input and keeps it.
    LearnSchema {
        id: Uuid,
    },
    /// The same. A policy that does not compile is kept as one that denies every call.
    LearnPolicy {
        id: Uuid,
        name: String,
    },
    /// Answers with a pointer to each repair, and puts the value out if there is any.
    Accept {
        schema: Uuid,
        treatment: Treatment,
    },
    /// Answers with the verdict on the parameters.
    Judge {
        policies: Vec<Uuid>,
        about: serde_json::Value,
    },
    CheckPolicy {
        name: String,
    },
    /// This and the next two put out a checked manifest.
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

pub(super) fn length_of(frame: &[u8]) -> [u8; 4] {
    (frame.len() as u32).to_be_bytes()
}
