//! Keeps a warm parent process for each `python` tool or project in use, from which its calls are
//! forked. A call starts cold if its tool cannot have one.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::timeout;
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_core::resource_limits::GrantedMount;
use toolbus_sandbox_runner::protocol::{BootInstant, Limits, Role, RunEnd, SetupFailure, Spec};
use toolbus_schemas::credential::CredentialUse;
use toolbus_schemas::manifest::{Handler, Isolation};
use toolbus_schemas::network::HostRule;
use toolbus_schemas::{CallError, TenantId};
use uuid::Uuid;

use super::driver::{AsyncRunSockets, count_reused, receive_descriptors};
use super::ending::FinishedRun;
use super::{AvailableTier, Job, Sandbox, StagedTool, ending, host, spec};

const IDLE_TIMEOUT: Duration = Duration::from_mins(10);
/// How long a sandbox that was built in advance waits for a call.
const STANDBY_TIMEOUT: Duration = Duration::from_mins(2);
/// A parent is replaced at this age, and a tool that started cold gets another try.
const MAX_PARENT_AGE: Duration = Duration::from_hours(1);
/// Longer than a parent's age and its last child's run together.
const WALL_TIME: Duration = Duration::from_hours(24 * 30);
/// A child counts against its parent's process limit until it has entered its own sandbox, so that
/// limit is raised by this much.
const MAX_STARTING_CHILDREN: u32 = 256;

/// Everything that an import could notice. The tools of a project share a parent if they agree on
/// all of it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ParentKey {
    tenant_id: TenantId,
    /// The command of a cold start, which names the staged files and what is imported from them.
    command: Vec<String>,
    env: BTreeMap<String, String>,
    is_durable: bool,
    credentials: Vec<CredentialUse>,
    mounts: Vec<GrantedMount>,
    network: Vec<HostRule>,
    memory_mb: Option<u32>,
    cpu_millicores: Option<u32>,
}

/// Resolves to a parent, or to the reason why there is none.
type ParentFuture = Shared<BoxFuture<'static, Result<Arc<WarmParent>, String>>>;

pub(super) struct WarmParents(Cache<ParentKey, ParentFuture>);

/// A process that has imported a tool. It ends once the cache and its last running child have
/// dropped it.
struct WarmParent {
    id: Uuid,
    _run: UnixStream,
    channel: UnixStream,
    namespaces: Vec<OwnedFd>,
    started_at: BootInstant,
    /// A sandbox built in advance, with a child in it that has seen nothing of any call.
    spare: Mutex<Option<(SandboxTemplate, AsyncRunSockets)>>,
    _staged: Arc<StagedTool>,
}

/// What a sandbox is built from before its call is known.
#[derive(PartialEq)]
struct SandboxTemplate {
    spec: Spec,
    has_secrets: bool,
}

impl WarmParents {
    pub(super) fn new(capacity: u16) -> Self {
        let cache = Cache::builder()
            .max_capacity(capacity.into())
            .eviction_policy(EvictionPolicy::lru());
        Self(
            cache
                .time_to_idle(IDLE_TIMEOUT)
                .time_to_live(MAX_PARENT_AGE)
                .build(),
        )
    }

    pub(super) fn evict_idle(&self) {
        self.0.run_pending_tasks();
    }
}

impl Sandbox {
    /// Runs a Python handler, and also returns whether it started warm or cold. Waiting for the
    /// import counts against the timeout, as it does in a cold start.
    pub(super) async fn run_handler(
        &self,
        job: &Job<'_>,
        available: &AvailableTier,
        handler: &Handler,
        mut spec: Spec,
    ) -> (Result<FinishedRun, AttemptEnd>, Option<String>) {
        let began = Instant::now();
        let wall_time = spec.limits.wall_time;
        let key = ParentKey {
            tenant_id: job.context.tenant_id.clone(),
            command: std::mem::take(&mut spec.command),
            env: job.program.env.clone(),
            is_durable: job.context.replay.is_some(),
            credentials: job.manifest.permissions.credentials.clone(),
            mounts: job.limits.mounts.clone(),
            network: job.limits.network.clone(),
            memory_mb: job.manifest.limits.memory_mb,
            cpu_millicores: job.manifest.limits.cpu_millicores,
        };
        let started = async {
            match (available.isolation, self.config.max_warm_parents) {
                (_, 0) => Err("TOOLBUS_WARM_PARENTS is 0".to_owned()),
                _ if job
                    .credentials
                    .iter()
                    .any(|each| each.declared.is_exposed()) =>
                {
                    Err("it is given a credential's value".to_owned())
                }
                (Isolation::Namespaces, _) => {
                    self.get_or_start_parent(&key, job, handler, &spec).await
                }
                (other, _) => Err(format!("the tier `{other}` has no warm starts")),
            }
        };
        let started = tokio::select! {
            started = timeout(wall_time, started) => started,
            () = job.stop_signal.clone().stop_requested() => {
                return (Err(AttemptEnd::HandedBack), None);
            }
        };
        let Ok(started) = started else {
            return (
                Err(ending::timed_out(job, |code, what| {
                    CallError::new(code, format!("{what}: its import is too slow"))
                })),
                None,
            );
        };
        spec.limits.wall_time = wall_time.saturating_sub(began.elapsed());
        let why_cold = match started {
            Err(why) => why,
            Ok(parent) => {
                let finished = self.run_child(job, &parent, &spec).await;
                let is_gone = finished.as_ref().is_ok_and(|done| {
                    done.report.end == RunEnd::NotStarted(SetupFailure::ParentGone)
                });
                if is_gone || matches!(finished, Err(AttemptEnd::Lost)) {
                    self.warm_parents.0.invalidate(&key);
                }
                if !is_gone {
                    count_start("warm");
                    return (finished, Some("warm".to_owned()));
                }
                "its parent had ended".to_owned()
            }
        };
        count_start("cold");
        spec.command = key.command;
        spec.limits.wall_time = wall_time.saturating_sub(began.elapsed());
        (
            self.start_cold(job, spec).await,
            Some(format!("cold: {why_cold}")),
        )
    }

    /// Runs the call in the spare sandbox if that matches, or else in a new one. A spare is then
    /// built for the next call.
    async fn run_child(
        &self,
        job: &Job<'_>,
        parent: &WarmParent,
        spec: &Spec,
    ) -> Result<FinishedRun, AttemptEnd> {
        let mut call = Spec {
            role: Role::Child,
            command: Vec::new(),
            env: Vec::new(),
            ..spec.clone()
        };
        let payload = (
            std::mem::take(&mut call.context),
            std::mem::take(&mut call.stdin),
        );
        let template = SandboxTemplate {
            spec: Spec {
                limits: spec::runner_limits(job.limits),
                lease_until: parent.started_at,
                ..call.clone()
            },
            has_secrets: job.has_secrets(),
        };
        (call.context, call.stdin) = payload;
        let spare = parent.spare.lock().take_if(|(built, _)| *built == template);
        let mut finished = None;
        if let Some((_, sockets)) = spare {
            let tried = self.drive_run(job, call.clone(), Ok(sockets)).await;
            let never_started = tried
                .as_ref()
                .is_ok_and(|done| matches!(done.report.end, RunEnd::NotStarted(_)));
            if !never_started {
                if tried.is_ok() {
                    count_reused("spare_sandbox");
                }
                finished = Some(tried);
            }
        }
        let finished = match finished {
            Some(finished) => finished,
            None => {
                let sockets = self.build_child_sandbox(job, parent, &template.spec).await;
                self.drive_run(job, call, sockets).await
            }
        };
        // A sandbox with mounts or inputs is never built in advance, because a call must see them
        // as they are when it arrives.
        if template.spec.mounts.is_empty()
            && template.spec.inputs_dir.is_none()
            && parent
                .spare
                .lock()
                .as_ref()
                .is_none_or(|(built, _)| *built != template)
            && let Ok(sockets) = self.build_child_sandbox(job, parent, &template.spec).await
        {
            *parent.spare.lock() = Some((template, sockets));
        }
        finished
    }

    async fn build_child_sandbox(
        &self,
        job: &Job<'_>,
        parent: &WarmParent,
        template: &Spec,
    ) -> Result<AsyncRunSockets, CallError> {
        let handed: Vec<_> = parent
            .namespaces
            .iter()
            .map(AsFd::as_fd)
            .chain([parent.channel.as_fd()])
            .collect();
        let (mut run, channel) = self.open_for_job(job, parent.id, &template.tier, &handed)?;
        // A failed write means that the run is over, which its report tells.
        let _ = run
            .write_all(
                &Spec {
                    lease_until: BootInstant::now() + STANDBY_TIMEOUT,
                    ..template.clone()
                }
                .encode(),
            )
            .await;
        Ok((run, channel))
    }

    fn get_or_start_parent(
        &self,
        key: &ParentKey,
        job: &Job,
        handler: &Handler,
        call: &Spec,
    ) -> ParentFuture {
        let mut is_new = false;
        let parent = self.warm_parents.0.get_with_by_ref(key, || {
            is_new = true;
            let (spec, import_time) = self.parent_spec(job, handler, call);
            let sockets = self.open(&spec.tier, &[]);
            let staged = Arc::clone(job.staged);
            // The parent starts in a task of its own, so that it goes on if the first caller gives
            // up.
            let task = tokio::spawn(async move {
                let sockets = sockets.map_err(|error| error.message)?;
                let timed_out = "its import took longer than its timeout".to_owned();
                timeout(import_time, WarmParent::start(sockets, spec, staged))
                    .await
                    .unwrap_or(Err(timed_out))
            });
            task.map(|joined| joined.unwrap_or_else(|error| Err(error.to_string())))
                .boxed()
                .shared()
        });
        if is_new {
            self.warm_parents.evict_idle();
        }
        parent
    }

    /// Returns the parent's spec and its import timeout. The spec holds nothing of any call: no
    /// parameters, no context, no network, and the tool's limits in place of the caller's.
    fn parent_spec(&self, job: &Job, handler: &Handler, call: &Spec) -> (Spec, Duration) {
        let limits = self.own_limits(job);
        let settings = host::import_settings(handler, job.manifest);
        let command = job.staged.bundle.host_command("parent", &settings);
        let spec = Spec {
            role: Role::Parent,
            env: self.variables(job, limits.cpu_millicores),
            image_dir: call.image_dir.clone(),
            files_dir: call.files_dir.clone(),
            host_dir: call.host_dir.clone(),
            runtime_dirs: call.runtime_dirs.clone(),
            mounts: call.mounts.clone(),
            allow_paths: call.allow_paths.clone(),
            limits: Limits {
                wall_time: WALL_TIME,
                processes: limits.processes + MAX_STARTING_CHILDREN,
                ..limits
            },
            ..Spec::new(call.tier.clone(), command, WALL_TIME)
        };
        (spec, limits.wall_time)
    }
}

impl WarmParent {
    /// After its import a parent writes one line, which is either empty or the reason why it must
    /// not be forked.
    async fn start(
        (mut run, mut channel): AsyncRunSockets,
        spec: Spec,
        staged: Arc<StagedTool>,
    ) -> Result<Arc<Self>, String> {
        let mut line = String::new();
        let greeting = async {
            run.write_all(&spec.encode()).await?;
            let namespaces = receive_descriptors(&channel).await?;
            BufReader::new((&mut channel).take(256))
                .read_line(&mut line)
                .await?;
            std::io::Result::Ok(namespaces)
        };
        match (greeting.await, line.strip_suffix('\n')) {
            (Ok(namespaces), Some("")) => Ok(Self {
                id: Uuid::new_v4(),
                _run: run,
                channel,
                namespaces,
                started_at: BootInstant::now(),
                spare: Mutex::default(),
                _staged: staged,
            }
            .into()),
            (Ok(_), Some(why)) => Err(why.to_owned()),
            _ => {
                Err("its import failed in a parent, which has no network and no context".to_owned())
            }
        }
    }
}

pub(super) fn count_start(start: &'static str) {
    metrics::counter!("toolbus_python_starts_total", "start" => start).increment(1);
}
