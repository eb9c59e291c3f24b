//! Records an attempt in the metrics, the trace and the log.

use std::time::Duration;

use toolbus_core::lifecycle::AttemptEnd;
use toolbus_infra::catalog::Definition;
use toolbus_infra::telemetry::metrics::tool_label;
use toolbus_infra::telemetry::traces::{Span, TraceParent};
use toolbus_schemas::limits::MIB;

use super::AttemptInput;

/// Puts the call's ids on whatever is logged during its run.
pub(crate) fn log_span(
    AttemptInput {
        execution, trace, ..
    }: &AttemptInput,
) -> tracing::Span {
    tracing::info_span!(
        "attempt",
        invocation_id = execution.invocation_id,
        trace_id = trace.map(TraceParent::trace_id)
    )
}

pub(crate) fn record_attempt(
    tool: &Definition,
    input: &AttemptInput,
    mut span: Span,
    [waited, took]: [Duration; 2],
    ending: &mut AttemptEnd,
) {
    let AttemptInput {
        execution, trace, ..
    } = input;
    let label = tool_label(&tool.manifest.tool_id);
    metrics::histogram!("toolbus_run_seconds", "kind" => tool.manifest.run.kind()).record(took);
    metrics::histogram!("toolbus_queue_wait_seconds", "pool" => tool.manifest.pool.to_string())
        .record(waited);
    let Some(outcome) = ending.outcome_mut() else {
        return span.set_error("stopped");
    };
    let about = &outcome.execution_metadata;
    let code = outcome.error.as_ref().map(|error| error.code);
    if about.limits_enforced_by.is_some() {
        metrics::histogram!("toolbus_tool_cpu_seconds", "tool" => label.clone())
            .record(Duration::from_millis(about.cpu_ms));
        metrics::histogram!("toolbus_tool_memory_peak_bytes", "tool" => label.clone())
            .record(about.memory_peak_mb as f64 * MIB as f64);
    }
    let result = if code.is_some() { "failure" } else { "success" };
    metrics::counter!("toolbus_tool_attempts_total", "tool" => label, "result" => result)
        .increment(1);
    let invocation_id = &execution.invocation_id;
    let tenant = execution.tenant_id.as_str();
    let tool = &execution.tool_id;
    let attempt = execution.attempts;
    match code {
        Some(code) => {
            span.set_error(code);
            tracing::info!(
                invocation_id,
                trace_id = trace.map(TraceParent::trace_id),
                tenant,
                tool,
                attempt,
                %code,
                "an attempt failed"
            );
        }
        None => tracing::debug!(
            invocation_id,
            trace_id = trace.map(TraceParent::trace_id),
            tenant,
            tool,
            attempt,
            "an attempt succeeded"
        ),
    }
}
