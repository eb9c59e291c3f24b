//! The rules for the manifest of a tool that calls other tools, or that keeps state for a session.

use toolbus_schemas::manifest::{Kind, Manifest};
use toolbus_schemas::resources::MountMode;
use toolbus_schemas::{CallError, check_id};

use super::{invalid, require};

const MAX_TOOL_RULES: usize = 256;

pub(super) fn check(manifest: &Manifest) -> Result<(), CallError> {
    let permissions = &manifest.permissions;
    let profile = manifest.run.profile();
    let is_stateful = manifest.run.is_stateful_function();
    if profile.is_run_by_coordinator() {
        check_composite(manifest)?;
    }
    if !profile.has_context {
        let fields = [
            ("permissions.tools", manifest.calls_tools()),
            ("permissions.memory", permissions.memory),
        ];
        refuse_any(fields, "is only for `process`, `python` and `node` tools")?;
    }
    require(
        "permissions.tools",
        permissions.tools.len() <= MAX_TOOL_RULES,
        &format!("may hold {MAX_TOOL_RULES} entries"),
    )?;
    require(
        "cache",
        manifest.cache.is_none() || !(manifest.calls_tools() || permissions.memory || is_stateful),
        "cannot be given to a tool with `permissions.tools`, `permissions.memory` or \
         `run.stateful`, since its result depends on who calls it",
    )?;
    if is_stateful {
        require("run.stateful", is_resident(manifest), "needs `resident`")?;
        let problem = "cannot be given with `run.stateful`, which locks each session";
        require("lock", manifest.lock.is_none(), problem)?;
    }
    if let Some(preset) = manifest.run.preset() {
        let is_other = preset.tool_id != manifest.tool_id;
        require("run.tool_id", is_other, "must name another tool")?;
        check_id("run.tool_version", preset.tool_version.as_deref())?;
    }
    if manifest.durable {
        check_durable(manifest)?;
    }
    Ok(())
}

/// Refuses run policies, such as retries and locks, on a tool that the coordinator runs.
fn check_composite(manifest: &Manifest) -> Result<(), CallError> {
    let fields = [
        ("cache", manifest.cache.is_some()),
        ("retry", manifest.retry.is_some()),
        ("fallback", manifest.fallback.is_some()),
        ("lock", manifest.lock.is_some()),
        ("circuit_breaker", manifest.circuit_breaker.is_some()),
        ("rate_limit", manifest.rate_limit.is_some()),
        ("max_concurrency", manifest.max_concurrency.is_some()),
        ("permissions", manifest.permissions != Default::default()),
        ("limits", manifest.limits.has_process_limits()),
    ];
    let problem = "belongs on the tools that a workflow or a preset calls: it takes only \
        `limits.timeout_seconds`";
    refuse_any(fields, problem)
}

fn check_durable(manifest: &Manifest) -> Result<(), CallError> {
    let is_python = manifest.run.profile().kind == Kind::Python;
    require("durable", is_python, "is only for `python` tools")?;
    let permissions = &manifest.permissions;
    let mut mounts = permissions.filesystem.iter();
    let effects = [
        ("permissions.network", !permissions.network.is_empty()),
        (
            "permissions.credentials",
            !permissions.credentials.is_empty(),
        ),
        (
            "permissions.filesystem",
            mounts.any(|mount| mount.mode == MountMode::ReadWrite),
        ),
        ("permissions.memory", permissions.memory),
        ("run.resident", is_resident(manifest)),
    ];
    let problem = "gives a `durable` tool an effect that each replay would repeat: move that into \
        a tool which this one calls";
    refuse_any(effects, problem)?;
    let policies = [
        ("retry", manifest.retry.is_some()),
        ("fallback", manifest.fallback.is_some()),
        ("lock", manifest.lock.is_some()),
        ("cache", manifest.cache.is_some()),
    ];
    refuse_any(policies, "belongs on the tools that a `durable` tool calls")
}

fn is_resident(manifest: &Manifest) -> bool {
    let program = manifest.run.program();
    program.is_some_and(|program| program.is_resident)
}

/// Refuses the first of the fields that is given.
fn refuse_any<const N: usize>(fields: [(&str, bool); N], problem: &str) -> Result<(), CallError> {
    match fields.into_iter().find(|(_, is_given)| *is_given) {
        Some((field, _)) => Err(invalid(field, problem)),
        None => Ok(()),
    }
}
