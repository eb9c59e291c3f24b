//! Workflows: the checked plan, and the decisions of a run.

mod flow;
mod plan;
mod scope;
pub use flow::{MayStart, StepCall, WorkflowRun};
pub use plan::WorkflowPlan;
