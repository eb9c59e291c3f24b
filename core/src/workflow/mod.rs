//! Workflows: the checked plan, and the decisions of a run.

mod flow;
mod plan;
mod scope;
pub use flow::{Flow, Launch, MayStart};
pub use plan::Plan;
