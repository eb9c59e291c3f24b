//! The rows behind search, recommendations and the usage graph.

pub(crate) mod advice;
pub(crate) mod experiments;
pub(crate) mod graph;
pub(crate) mod intents;
pub(crate) mod search;
