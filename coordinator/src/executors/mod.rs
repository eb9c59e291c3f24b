//! Runs the calls that need a coordinator, since they make other calls or read the registry.

pub(crate) mod children;
pub(crate) mod workflow;
