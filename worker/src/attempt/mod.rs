//! What any executor may need during one attempt of a call.

pub(crate) mod artifacts;
pub(crate) mod bridges;
pub(crate) mod checkpoints;
pub(crate) mod credentials;
pub(crate) mod masking;
pub(crate) mod telemetry;
