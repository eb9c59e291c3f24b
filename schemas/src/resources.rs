//! What a call may use, as an operator, a key, a token, a tool or a request states it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limits::MAX_RUN_SECONDS;
use crate::network::HostRule;
use crate::{CallError, Code, words};

/// The most mounts, and the most hosts, that one list may hold.
pub const MAX_PERMISSIONS: usize = 32;

/// The most that one run may use. An absent limit is taken from the other levels, and failing that
/// from the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// 30 by default, and a day for a workflow or a batch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<f64>,
    /// 1024 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
    /// 1000 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_millicores: Option<u32>,
    /// Counts threads too. 256 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub processes: Option<u32>,
    /// 100 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scratch_mb: Option<u32>,
}

/// Each limit's name, minimum and maximum, in the order of [`Limits::values`].
pub const LIMITS: [(&str, f64, f64); 5] = [
    ("timeout_seconds", 0.001, MAX_RUN_SECONDS),
    ("memory_mb", 1.0, 1_048_576.0),
    ("cpu_millicores", 1.0, 1_024_000.0),
    ("processes", 1.0, 32_768.0),
    ("scratch_mb", 1.0, 1_048_576.0),
];

impl Limits {
    /// The defaults, in the order of [`Self::values`]. The timeout's depends on the tool's kind.
    pub fn defaults(timeout_seconds: f64) -> [f64; 5] {
        [timeout_seconds, 1024.0, 1000.0, 256.0, 100.0]
    }

    /// Whether any limit other than the timeout is set.
    pub fn has_process_limits(&self) -> bool {
        Self {
            timeout_seconds: None,
            ..*self
        } != Self::default()
    }

    pub fn values(&self) -> [Option<f64>; 5] {
        let [memory, cpu, processes, scratch] = [
            self.memory_mb,
            self.cpu_millicores,
            self.processes,
            self.scratch_mb,
        ]
        .map(|value| value.map(f64::from));
        [self.timeout_seconds, memory, cpu, processes, scratch]
    }

    pub fn check(&self, code: Code) -> Result<(), CallError> {
        for (value, (name, least, most)) in self.values().into_iter().zip(LIMITS) {
            if value.is_some_and(|value| !(least..=most).contains(&value)) {
                return Err(CallError::for_field(
                    code,
                    &format!("limits.{name}"),
                    format!("must be from {least} to {most}"),
                ));
            }
        }
        Ok(())
    }
}

/// Mounts and hosts. A list that is absent sets no bound, and an empty one allows nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Scope {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filesystem: Option<Vec<Mount>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Vec<HostRule>>,
}

impl Scope {
    pub fn check(&self, code: Code) -> Result<(), CallError> {
        check_permission_lists(
            self.filesystem.as_deref().unwrap_or_default(),
            self.network.as_deref().unwrap_or_default(),
            code,
        )
    }
}

pub fn check_permission_lists(
    mounts: &[Mount],
    hosts: &[HostRule],
    code: Code,
) -> Result<(), CallError> {
    let is_plain = |path: &str| {
        path.starts_with('/')
            && path.len() <= 1024
            && !path.contains('\0')
            && !path.split('/').any(|part| part == "..")
    };
    if !mounts.iter().all(|mount| is_plain(&mount.path)) {
        return Err(CallError::for_field(
            code,
            "permissions.filesystem.path",
            "must be an absolute path without `..`",
        ));
    }
    if hosts.iter().any(|rule| rule.port == Some(0)) {
        return Err(CallError::for_field(
            code,
            "permissions.network.port",
            "must be from 1 to 65535",
        ));
    }
    if mounts.len().max(hosts.len()) > MAX_PERMISSIONS {
        return Err(CallError::for_field(
            code,
            "permissions",
            format!("may list {MAX_PERMISSIONS} paths and as many hosts"),
        ));
    }
    Ok(())
}

/// The limits and permissions that one level sets: the operator, an agent or a request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bounds {
    pub limits: Limits,
    pub permissions: Scope,
}

impl Bounds {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    pub path: String,
    #[serde(default)]
    pub mode: MountMode,
}

impl std::fmt::Display for Mount {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} ({})", self.path, self.mode)
    }
}

words! {
    #[derive(Default)]
    MountMode {
        #[default]
        ReadOnly = "ro",
        ReadWrite = "rw",
    }
}
