//! Triggers: calls that are made on a schedule, or when an event is recorded.

use std::convert::Infallible;
use std::sync::Arc;

use crate::Coordinator;

pub(crate) async fn run_triggers(_coordinator: &Arc<Coordinator>) -> Infallible {
    std::future::pending().await
}
