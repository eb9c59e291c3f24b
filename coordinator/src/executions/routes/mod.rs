//! The routes that make, read and cancel calls.

pub(crate) mod artifacts;
pub(crate) mod checkpoints;
pub(crate) mod history;
pub(crate) mod invoke;
