//! Inputs that could exhaust a process. Each test's processes run under a cap on memory, and must
//! outlive it.

mod evaluation;
mod http;
mod messages;
mod storage;

use serde_json::json;

use crate::support::{Stack, result};

const LARGE_BYTES: usize = 7_000_000;
const MAX_PEAK_MEGABYTES: u64 = 600;

async fn start_resource_limited() -> Stack {
    Stack::builder().resource_limited().start().await
}

/// Asserts that the coordinator has stayed within its memory budget, still serves another tenant,
/// and has set no message aside as a suspect.
async fn assert_unharmed(stack: &Stack) {
    let other = stack.new_key(json!({"tenant_id": "other"})).await;
    assert_eq!(
        result(
            &stack
                .call_as(&other, "echo", json!({"parameters": {"n": 1}}))
                .await
        ),
        json!({"n": 1})
    );
    let peak = stack.coordinator.peak_megabytes();
    assert!(
        peak < MAX_PEAK_MEGABYTES,
        "the coordinator's peak was {peak} MB"
    );
    assert_eq!(
        stack
            .amqp
            .message_and_consumer_counts(&stack.topology.suspects_queue())
            .await
            .0,
        0
    );
}
