//! Runs one call of a sandboxed tool. It needs no service, so `toolbus tool test` runs tools
//! exactly as a worker does.

mod channel;
mod driver;
mod ending;
mod function;
mod host;
pub(crate) mod port_forward;
mod proxy;
mod resident;
mod spec;
mod staging;
pub(crate) mod start_limiter;
mod tiers;
mod warm;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_core::manifest::CompiledManifest;
use toolbus_core::resource_limits::ResolvedLimits;
use toolbus_packages::Cache;
use toolbus_packages::tool_environments::Environments;
use toolbus_sandbox_runner::protocol::{BootInstant, OutFile};
use toolbus_schemas::artifact::Progress;
use toolbus_schemas::bridge::Document;
use toolbus_schemas::manifest::{EntryPoint, Isolation, Language, Program};
use toolbus_schemas::network::PrivateRule;
use toolbus_schemas::resources::Bounds;
use toolbus_schemas::{Json, Manifest, TenantId};

use crate::supervisor::Supervisor;

pub use toolbus_infra::leases::LeaseState;

pub use channel::ToolRequest;
pub(crate) use ending::accept_result;
pub use function::SessionProcess;
pub use host::property_names;
pub use proxy::CallCredential;
pub(crate) use proxy::Scrubber;
pub(crate) use resident::ResidentProcess;
pub(crate) use staging::TempFolder;
pub use staging::{StagedBundle, StagedTool};
pub use tiers::{AvailableTier, Tiers};

#[derive(Clone, Debug)]
pub struct SandboxConfig {
    pub min_isolation: Isolation,
    /// The gVisor program, as a name on the PATH or as a path.
    pub runsc: PathBuf,
    /// The operator's limits, which apply to every call.
    pub bounds: Bounds,
    /// A manifest may ask for mounts beneath these.
    pub allow_paths: Vec<PathBuf>,
    pub allow_private: Vec<PrivateRule>,
    /// Folders that are mounted read-only in every sandbox without an image, with their `bin` first
    /// on the PATH.
    pub runtime_dirs: Vec<PathBuf>,
    pub max_warm_parents: u16,
    /// The most processes of resident functions that are kept running.
    pub max_resident_processes: u16,
    /// A resident function's process is stopped once it has had no call for this long.
    pub resident_idle_timeout: Duration,
    /// Extra root certificates for verifying a credential's hosts, as PEM.
    pub trusted_roots: Option<String>,
}

/// Everything that one process needs to run sandboxed tools.
pub struct Sandbox {
    pub config: SandboxConfig,
    pub environments: Environments,
    authority: Mutex<Option<Arc<proxy::authority::CertificateAuthority>>>,
    // These two are declared before `tiers`, so that their processes end before their runner.
    warm_parents: warm::WarmParents,
    pub(crate) resident_functions: Supervisor<function::FunctionProcess>,
    pub tiers: Tiers,
    start_limiter: start_limiter::StartLimiter,
}

/// One call of a tool.
pub struct Job<'a> {
    pub manifest: &'a Manifest,
    pub compiled: &'a CompiledManifest,
    pub program: &'a Program,
    pub staged: &'a Arc<StagedTool>,
    pub limits: &'a ResolvedLimits,
    pub parameters: &'a Json,
    pub credentials: &'a [CallCredential],
    pub has_sensitive_parameters: bool,
    /// Holds the files that the parameters name.
    pub inputs_dir: Option<&'a Path>,
    pub context: ToolContext<'a>,
    pub stop_signal: StopSignal,
    /// The length of the call's lease.
    pub lease: Duration,
    /// Called as a resident function gets the call, which may first have had to wait for it.
    pub announce_start: &'a (dyn Fn() + Sync),
    pub progress: watch::Sender<Option<Progress>>,
    /// Receives the tool's requests. If it is `None`, checkpoints are discarded, and there are
    /// no documents, other tools or memory.
    pub tool_requests: Option<mpsc::Sender<ToolRequest>>,
    /// For a stateful function: the process that has the session's state.
    pub session: Option<&'a SessionProcess>,
}

impl Job<'_> {
    fn has_secrets(&self) -> bool {
        self.has_sensitive_parameters || !self.credentials.is_empty()
    }
}

/// The contents of the file that `$TOOLBUS_CONTEXT` names.
#[derive(Serialize)]
pub struct ToolContext<'a> {
    pub invocation_id: &'a str,
    pub tenant_id: &'a TenantId,
    pub agent_did: Option<&'a str>,
    /// Set only for a user whom the key or the token vouches for.
    pub user_id: Option<&'a str>,
    /// Whomever the request named, verified or not.
    pub claimed_user_id: Option<&'a str>,
    pub session_id: Option<&'a str>,
    pub project_id: Option<&'a str>,
    pub tool_id: &'a str,
    pub tool_version: Option<&'a str>,
    pub attempt: i32,
    pub deadline: DateTime<Utc>,
    pub tool_context: Option<&'a Json>,
    pub fencing_token: Option<i64>,
    pub traceparent: Option<String>,
    pub checkpoint: Option<&'a Json>,
    pub documents: &'a [Document],
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replay: Option<ReplayStart>,
    /// The hash of the call's owner, where that decides which process may serve it.
    #[serde(skip)]
    pub owner: Option<&'a str>,
}

/// What every run of one durable call starts from.
#[derive(Serialize)]
pub struct ReplayStart {
    /// The clock, in seconds since the epoch.
    pub now: f64,
    pub seed: String,
}

impl<'a> ToolContext<'a> {
    /// A context that names its tenant and nothing else.
    pub fn for_tenant(tenant_id: &'a TenantId) -> Self {
        Self {
            invocation_id: "",
            tenant_id,
            agent_did: None,
            user_id: None,
            claimed_user_id: None,
            session_id: None,
            project_id: None,
            tool_id: "",
            tool_version: None,
            attempt: 0,
            deadline: DateTime::default(),
            tool_context: None,
            fencing_token: None,
            traceparent: None,
            checkpoint: None,
            documents: &[],
            replay: None,
            owner: None,
        }
    }
}

/// The two ways in which a call is stopped from outside: through its lease, or by the worker's
/// shutdown.
#[derive(Clone)]
pub struct StopSignal {
    pub lease_state: watch::Receiver<LeaseState>,
    pub interrupt: CancellationToken,
}

/// How a run ended, and the files that it produced.
pub struct RunOutput {
    /// A successful result may be over the inline limit. If a success has no result, the last of
    /// `files` is its result.
    pub ending: AttemptEnd,
    pub files: Vec<OutFile>,
}

impl From<AttemptEnd> for RunOutput {
    fn from(ending: AttemptEnd) -> Self {
        Self {
            ending,
            files: Vec::new(),
        }
    }
}

impl Sandbox {
    /// Starts the runner and probes it with a real sandbox. If that fails, every sandboxed call is
    /// refused.
    pub fn start(executable: &Path, config: SandboxConfig) -> Self {
        let tiers = Tiers::probe(executable, &config);
        let mut environments =
            Environments::new(config.allow_paths.clone(), config.allow_private.clone());
        let is_landlock = tiers
            .choose(None)
            .is_ok_and(|best| best.isolation == Isolation::Landlock);
        if is_landlock && rustix::process::geteuid().is_root() {
            environments.cache = Cache::for_other_users();
        }
        Self {
            environments,
            authority: Mutex::default(),
            warm_parents: warm::WarmParents::new(config.max_warm_parents),
            resident_functions: Supervisor::new(
                config.max_resident_processes,
                config.resident_idle_timeout,
            ),
            tiers,
            start_limiter: start_limiter::StartLimiter::for_this_machine(),
            config,
        }
    }

    pub async fn run(&self, job: &Job<'_>) -> RunOutput {
        let available = match self.tiers.choose(job.manifest.isolation) {
            Ok(available) => available,
            Err(error) => return AttemptEnd::NotStarted(error.into()).into(),
        };
        let (finished, start) = match &job.program.entry {
            EntryPoint::Handler(handler) if job.program.is_resident => {
                let finished = self.run_resident(job, &available, handler).await;
                (finished, Some("resident".to_owned()))
            }
            entry => match (self.spec(job, &available), entry) {
                (Err(error), _) => (Err(AttemptEnd::NotStarted(error.into())), None),
                (Ok(spec), EntryPoint::Handler(handler))
                    if handler.language == Language::Python =>
                {
                    Box::pin(self.run_handler(job, &available, handler, spec)).await
                }
                (Ok(spec), _) => (Box::pin(self.start_cold(job, spec)).await, None),
            },
        };
        finished.map_or_else(RunOutput::from, |finished| {
            ending::interpret(job, available.isolation, start, finished)
        })
    }

    /// Stops the warm parents that have been idle.
    pub(crate) fn evict_idle_parents(&self) {
        self.warm_parents.evict_idle();
    }
}

impl StopSignal {
    /// Returns a signal for a call that has no lease, and that ends within `time`.
    pub fn without_lease(time: Duration) -> Self {
        Self {
            lease_state: watch::channel(LeaseState::HeldUntil(BootInstant::now() + time)).1,
            interrupt: CancellationToken::new(),
        }
    }

    /// Returns when the lease ends, or `None` if the tool must not start or go on.
    fn lease_deadline(&mut self) -> Option<BootInstant> {
        match *self.lease_state.borrow_and_update() {
            LeaseState::HeldUntil(deadline) if !self.interrupt.is_cancelled() => Some(deadline),
            LeaseState::HeldUntil(_) | LeaseState::Cancelled | LeaseState::Lost => None,
        }
    }

    /// Waits for a renewal or a stop.
    async fn next_lease_deadline(&mut self) -> Option<BootInstant> {
        if let Some(Err(_)) = self
            .interrupt
            .run_until_cancelled(self.lease_state.changed())
            .await
        {
            self.interrupt.cancelled().await;
        }
        self.lease_deadline()
    }

    pub(crate) async fn stop_requested(mut self) {
        let mut until = self.lease_deadline();
        while until.is_some() {
            until = self.next_lease_deadline().await;
        }
    }

    /// Returns as soon as the call must stop, including when its lease runs out. It is for calls
    /// that no runner watches.
    pub(crate) async fn stopped_or_expired(mut self) -> AttemptEnd {
        while let Some(left) = self
            .lease_deadline()
            .map(BootInstant::remaining)
            .filter(|left| !left.is_zero())
        {
            let _ = tokio::time::timeout(left, self.next_lease_deadline()).await;
        }
        self.stop_reason()
    }

    /// Returns how the attempt ends, given that its tool was stopped.
    fn stop_reason(&self) -> AttemptEnd {
        match *self.lease_state.borrow() {
            LeaseState::Cancelled => AttemptEnd::Cancelled,
            LeaseState::HeldUntil(_) if self.interrupt.is_cancelled() => AttemptEnd::Interrupted,
            LeaseState::HeldUntil(_) | LeaseState::Lost => AttemptEnd::Lost,
        }
    }
}
