//! Every metric's description, and the rules for the `tool` label, whose values are chosen by
//! tenants.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use parking_lot::Mutex;
use toolbus_schemas::event::BREAKER_OPENED;

use crate::crypto::vault::{Hash, sha256};

const SECONDS_BUCKETS: &[f64] = &[
    0.001, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0,
];
const MEBIBYTES_BUCKETS: [u32; 6] = [16, 64, 256, 512, 1024, 4096];
/// The most tools that one process names in labels. Any further tool is `_other`.
const MAX_TOOL_LABELS: usize = 100;

/// Every metric with the label `tool` or `tenant` has one of these in its name.
const PRIVATE_PREFIXES: [&str; 2] = ["toolbus_tool_", "toolbus_tenant_"];

/// One line for each metric: its name without `toolbus_`, and its help text.
pub const DESCRIPTIONS: &str = "
    announcements_repeated_total Outcomes that the upkeep announced, since their worker may not have.
    artifact_bytes_total Bytes stored as artifacts.
    audit_lag_seconds The age of the oldest audit entry that is not sealed.
    audit_refusals_skipped_total Refusals left out of the audit trail.
    awaiting_approval Calls that wait for a decision.
    backlog Calls that wait to run.
    backlog_age_seconds The age of the oldest call that lacks only a worker.
    breaker_changes_total Breakers that opened or closed.
    call_errors_total Calls that ended with an error.
    call_seconds The time from admission to outcome, of calls that ran.
    calls_total Calls that ended.
    checkpoints_mirrored_total Checkpoints sent to a state bridge.
    checkpoints_total Checkpoints saved.
    dead_letters_total Messages put in the dead queue.
    definition_lookups_total Lookups of a tool's definition.
    dispatch_failures_total Work that the broker did not take.
    embedding_ready Whether the embedding model works.
    event_readers Open streams of /v1/events.
    events_refused_total Final events that a queue on the events exchange refused.
    graph_lag_seconds The age of the oldest calls that the usage graph has not counted.
    graph_query_seconds The time of queries of the usage graph.
    guard_waits_total Calls that found a guard taken.
    http_connections Open HTTP connections.
    job_runs_total Runs of scheduled jobs.
    leases_lost_total Outcomes that came after their lease had passed.
    leases_reaped_total Calls whose worker went silent.
    limits_reached_total Requests, jobs and connections that a limit has stopped.
    resident_processes Running processes of resident functions.
    mcp_connections Open connections to MCP servers.
    mcp_connections_total Handshakes with MCP servers.
    mcp_holds_total Tools held because their MCP server changed them.
    mcp_sessions_lost_total Sessions of stateful MCP servers that were lost.
    memory_budget_bytes The memory budget of this process.
    memory_reserved_bytes The part of that budget which is reserved now.
    neo4j_failing Whether the last write to Neo4j failed.
    network_denials_total Connections that a tool was refused.
    oauth_renewals_total Requests for a new access token.
    pool_slots The slots of live workers.
    pool_workers Live workers.
    python_starts_total Starts of python tools.
    queue_wait_seconds The time from admission to the start of an attempt.
    ready Whether each check of /readyz passes.
    requests_refused_total Refusals that claim no id.
    result_cache_lookups_total Lookups in the result cache.
    run_seconds The time of attempts.
    running Calls that are running.
    sandbox_reuses_total Parts of sandboxes that a call reused.
    search_seconds The time of searches.
    storage_bytes What all tenants store.
    storage_quota_used_ratio The part of its quota that the fullest tenant uses.
    tenant_storage_bytes What one tenant stores.
    tenant_storage_quota_bytes What one tenant may store.
    tool_attempts_total Attempts of each tool.
    tool_cpu_seconds The CPU time of sandboxed attempts.
    tool_memory_peak_bytes The peak memory of sandboxed attempts.
    version_lookups_total Lookups of the version that a name means.
    worker_slots The slots of this worker.
    worker_slots_busy The slots of this worker that are in use.";

/// Alerts depend on these counters, and Prometheus sees no increase in a counter that first appears
/// at 1.
const ZERO_INITIALIZED_COUNTERS: [&str; 4] = [
    "dead_letters_total",
    "dispatch_failures_total",
    "leases_lost_total",
    "leases_reaped_total",
];
/// The error codes for which toolbus is at fault, and not a caller or a tool.
const INTERNAL_ERROR_CODES: [&str; 5] = ["E3101", "E3109", "E3112", "E3113", "E3901"];

static HANDLE: OnceLock<PrometheusHandle> = OnceLock::new();
static KEY_HASH: OnceLock<Hash> = OnceLock::new();

/// Installs the Prometheus recorder. Without a `key`, nobody can read the metrics by tool and by
/// tenant.
pub(super) fn start(key: Option<&str>) {
    if let Some(key) = key {
        KEY_HASH.get_or_init(|| sha256(key.as_bytes()));
    }
    let bytes = MEBIBYTES_BUCKETS.map(|mebibytes| f64::from(mebibytes) * 1024.0 * 1024.0);
    let builder = PrometheusBuilder::new().set_buckets(SECONDS_BUCKETS);
    let builder = builder.and_then(|builder| {
        builder.set_buckets_for_metric(Matcher::Suffix("_bytes".to_owned()), &bytes)
    });
    let handle = HANDLE.get_or_init(|| {
        builder
            .and_then(PrometheusBuilder::install_recorder)
            .expect("the recorder is installed once")
    });
    for (name, help) in DESCRIPTIONS
        .lines()
        .filter_map(|line| line.trim().split_once(' '))
    {
        // The exporter keeps descriptions by name, whatever the kind.
        metrics::describe_gauge!(format!("toolbus_{name}"), help);
    }
    for name in ZERO_INITIALIZED_COUNTERS {
        metrics::counter!(format!("toolbus_{name}")).increment(0);
    }
    for code in INTERNAL_ERROR_CODES {
        metrics::counter!("toolbus_call_errors_total", "code" => code).increment(0);
    }
    metrics::counter!("toolbus_requests_refused_total", "code" => "E3901").increment(0);
    metrics::counter!("toolbus_limits_reached_total", "limit" => "memory_share").increment(0);
    metrics::counter!("toolbus_breaker_changes_total", "change" => BREAKER_OPENED).increment(0);
    tokio::spawn(async {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            handle.run_upkeep();
        }
    });
}

/// Renders the metrics. Tenants and their tools can often reach this port, so the metrics by tool
/// and by tenant are shown only to a reader with the key.
pub(super) fn render(presented_key: Option<&str>) -> String {
    let all = HANDLE
        .get()
        .map(PrometheusHandle::render)
        .unwrap_or_default();
    if presented_key.is_some_and(|key| KEY_HASH.get() == Some(&sha256(key.as_bytes()))) {
        return all;
    }
    all.split_inclusive('\n')
        .filter(|line| !PRIVATE_PREFIXES.iter().any(|prefix| line.contains(prefix)))
        .collect()
}

pub fn tool_label(tool_id: &str) -> Arc<str> {
    static NAMED: LazyLock<Mutex<HashSet<Arc<str>>>> = LazyLock::new(Mutex::default);
    let mut named = NAMED.lock();
    if named.len() < MAX_TOOL_LABELS && !named.contains(tool_id) {
        named.insert(tool_id.into());
    }
    named
        .get(tool_id)
        .cloned()
        .unwrap_or_else(|| "_other".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_so_many_tools_are_named() {
        let labels: HashSet<_> = (0..5000)
            .map(|number| tool_label(&number.to_string()))
            .collect();
        assert_eq!(
            (labels.len(), &*tool_label("7")),
            (MAX_TOOL_LABELS + 1, "7")
        );
    }
}
