//! This worker's sandbox runner, and whether it may be used.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use toolbus_backplane::catalog::Definition;
use toolbus_backplane::store::Store;
use toolbus_sandbox_runner::Runner;
use toolbus_sandbox_runner::protocol::{Enforcement, SetupFailure};
use toolbus_schemas::{CallError, Code};

use super::files::{Folder, Folders};

/// The one tier that this release builds.
pub(super) const TIER: &str = "namespaces";

/// The tiers, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Isolation {
    None,
    Landlock,
    Namespaces,
    Gvisor,
}

impl std::str::FromStr for Isolation {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "none" => Ok(Self::None),
            "landlock" => Ok(Self::Landlock),
            TIER => Ok(Self::Namespaces),
            "gvisor" => Ok(Self::Gvisor),
            _ => Err("expected one of: none, landlock, namespaces, gvisor"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct SandboxConfig {
    pub min_isolation: Isolation,
    /// A manifest may ask for mounts beneath these.
    pub allow_paths: Vec<PathBuf>,
    /// Read-only in every sandbox, with their `bin` first on the path.
    pub runtime_dirs: Vec<PathBuf>,
}

pub struct Sandbox {
    pub(super) config: SandboxConfig,
    probed: Result<(Runner, Enforcement), CallError>,
    folders: Folders,
}

impl Sandbox {
    /// Starts the runner and builds one real sandbox with it. A failure refuses every sandboxed call.
    pub fn start(executable: &Path, config: SandboxConfig) -> Self {
        let probed = probe(executable, config.min_isolation).map_err(refusal);
        if let Err(error) = &probed {
            tracing::error!(%error, "sandboxed tools will be refused");
        }
        Self { config, probed, folders: Folders::default() }
    }

    /// The active tier, or the cause and the remedy.
    pub fn isolation(&self) -> Result<&'static str, CallError> {
        self.runner().map(|_| TIER)
    }

    pub fn has_cgroup(&self) -> bool {
        matches!(self.probed, Ok((_, Enforcement::Cgroup)))
    }

    pub(super) fn runner(&self) -> Result<&Runner, CallError> {
        self.probed.as_ref().map(|(runner, _)| runner).map_err(Clone::clone)
    }

    pub(super) async fn folder(&self, store: &Store, tool: &Definition) -> Result<Arc<Folder>, CallError> {
        self.folders.get(store, self.runner()?.work_dir(), tool).await
    }
}

fn probe(executable: &Path, least: Isolation) -> Result<(Runner, Enforcement), SetupFailure> {
    let failure = |cause: String, remedy: &str| SetupFailure::Sandbox { cause, remedy: remedy.to_owned() };
    if least > Isolation::Namespaces {
        let cause = format!("TOOLBUS_MIN_ISOLATION asks for more than `{TIER}`, the strongest tier of this release");
        return Err(failure(cause, "lower TOOLBUS_MIN_ISOLATION"));
    }
    let runner = Runner::start(executable)
        .map_err(|error| failure(format!("the sandbox runner did not start: {error}"), "make $TMPDIR writable"))?;
    let limits = runner.probe()?.limits;
    Ok((runner, limits))
}

/// The error for a tool that provably never started.
pub(super) fn refusal(failure: SetupFailure) -> CallError {
    match failure {
        SetupFailure::Sandbox { cause, remedy } => {
            CallError::new(Code::NO_SANDBOX, format!("the worker cannot build a sandbox: {cause}. Remedy: {remedy}"))
                .with("cause", cause)
                .with("remedy", remedy)
        }
        SetupFailure::Mount { path, reason } => CallError::at(
            Code::FILESYSTEM_DENIED,
            "permissions.filesystem",
            format!("asks for {}: {reason} (see the worker's TOOLBUS_ALLOW_PATHS)", path.display()),
        ),
        SetupFailure::Command { reason } => {
            CallError::at(Code::TOOL_FAILED, "run.command", format!("did not start: {reason}"))
        }
        SetupFailure::LeaseLapsed => CallError::new(Code::NO_SANDBOX, "the sandbox was not ready in time"),
    }
}
