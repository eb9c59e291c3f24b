//! Supervises runs from outside their sandboxes: creates each one's cgroup and pipes, has a tier
//! launch it, and writes the report.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{Shutdown, shutdown};

use crate::linux::cgroup::{self, Cgroup, CgroupPaths, JoinMethod};
use crate::linux::host::Host;
use crate::linux::link::WorkerLink;
use crate::linux::namespaces::NetworkReuse;
use crate::linux::run::{PendingCleanup, Run};
use crate::linux::sandbox::{LaunchRequest, Sandbox};
use crate::linux::setup_step::SetupStep;
use crate::linux::streams::Streams;
use crate::linux::usage::{ProcessScope, UsageMeter};
use crate::linux::{landlock, namespaces, sys};
use crate::protocol::{BootInstant, Report, Reuse, Role, RunEnd, SetupFailure, Spec, Tier};

/// A supervisor that has buffered more input and output than this is not reused, because its heap
/// would count toward the memory peak of the next init that it forks.
const MAX_BUFFERED_BYTES_FOR_REUSE: usize = 1 << 20;

pub(crate) struct Supervisor<'a> {
    host: &'a Host,
    server_liveness: BorrowedFd<'a>,
    cgroup_paths: Option<CgroupPaths>,
    /// Whether it may serve another run.
    is_reusable: bool,
    has_served: bool,
    /// The last run's cgroup, if it may be reused.
    cgroup: Option<Cgroup>,
    network: NetworkReuse,
}

impl<'a> Supervisor<'a> {
    pub(crate) fn new(
        host: &'a Host,
        server_liveness: BorrowedFd<'a>,
        cgroup_paths: Option<CgroupPaths>,
        has_reuse_key: bool,
    ) -> Self {
        let network = if has_reuse_key {
            NetworkReuse::Pending
        } else {
            NetworkReuse::Disabled
        };
        Self {
            host,
            server_liveness,
            cgroup_paths,
            is_reusable: has_reuse_key,
            has_served: false,
            cgroup: None,
            network,
        }
    }

    /// Serves one run, and returns the supervisor if it can serve another. `handed` holds the run's
    /// socket, its channel, and then a warm parent's descriptors or a server's pipes.
    pub(crate) fn serve(mut self, handed: Vec<OwnedFd>) -> Option<Self> {
        let mut handed = handed.into_iter();
        let socket = UnixStream::from(handed.next()?);
        sys::set_channel(handed.next()?).ok()?;
        let mut link = WorkerLink::new(&socket, self.server_liveness);
        let ran = link
            .read_spec()?
            .and_then(|spec| self.run(&spec, &mut link, handed.collect()));
        let enforcement = cgroup::enforcement(self.cgroup_paths.is_some());
        let (report, cleanup) = ran.unwrap_or_else(|failure| {
            (
                Report::not_started(failure, enforcement),
                PendingCleanup::Cgroup(None),
            )
        });
        self.is_reusable &= matches!(report.end, RunEnd::Exited(_));
        let unreaped = match cleanup {
            PendingCleanup::Cgroup(cgroup) => {
                self.cgroup = cgroup.filter(|_| self.is_reusable);
                None
            }
            PendingCleanup::Sandbox(unreaped) => Some(unreaped),
        };
        // Whoever waits on the channel learns now that the tool is gone.
        let _ = shutdown(sys::channel(), Shutdown::Both);
        self.is_reusable &= link.send_report(&report) <= MAX_BUFFERED_BYTES_FOR_REUSE;
        if let Some(unreaped) = unreaped {
            self.cgroup = unreaped.reap();
        }
        let network = self.is_reusable.then(|| self.network.keep_if_unused())??;
        Some(Self {
            network,
            has_served: true,
            ..self
        })
    }

    /// Fails only before init is unblocked, so an error means that the tool never ran.
    fn run(
        &mut self,
        spec: &Spec,
        link: &mut WorkerLink,
        handed: Vec<OwnedFd>,
    ) -> Result<(Report, PendingCleanup), SetupFailure> {
        // Every other kind of launch changes the supervisor permanently, or leaves its fork visible
        // to the host's processes.
        self.is_reusable &=
            spec.tier == Tier::Namespaces && matches!(spec.role, Role::Program | Role::Child);
        let reuse = Reuse {
            supervisor: self.has_served,
            // A run with port forwards always gets a network namespace of its own.
            network_namespace: self.network.is_entered() && spec.doors.is_empty(),
            warm_parent: spec.role == Role::Child,
        };
        let deadline = BootInstant::now() + spec.limits.wall_time;
        let mut limits = spec.limits;
        if let Tier::Gvisor { .. } = spec.tier {
            limits.processes = namespaces::gvisor_host_tasks(limits.processes);
        }
        let reused = self.cgroup.take().and_then(|last| last.reuse(&limits));
        let cgroup = reused
            .map(Ok)
            .or_else(|| Some(Cgroup::create(self.cgroup_paths.clone()?, &limits)))
            .transpose();
        let cgroup = cgroup.map_err(|error| SetupStep::Cgroup.failed(error))?;
        let (streams, stdio) = Streams::open(spec.limits.stdout_bytes)
            .map_err(|error| SetupStep::Start.failed(error))?;
        let (sandbox, scope) = launch(
            spec,
            self.host,
            cgroup.as_ref(),
            &mut self.network,
            stdio,
            handed,
        )?;
        let meter = UsageMeter::new(spec.limits, cgroup, scope);
        let run = Run::new(sandbox, streams, meter, deadline, spec.lease_until);
        let (mut report, cleanup) = run.run_to_end(spec, link);
        if !matches!(report.end, RunEnd::NotStarted(_)) {
            report.reuse = reuse;
        }
        Ok((report, cleanup))
    }
}

fn launch(
    spec: &Spec,
    host: &Host,
    cgroup: Option<&Cgroup>,
    network: &mut NetworkReuse,
    mut stdio: [OwnedFd; 3],
    mut handed: Vec<OwnedFd>,
) -> Result<(Sandbox, ProcessScope), SetupFailure> {
    if spec.role == Role::Server {
        for (own, workers) in stdio.iter_mut().zip(handed.drain(..)) {
            *own = workers;
        }
    }
    let no_cgroup = |error| SetupStep::Cgroup.failed(error);
    let nothing_to_join = JoinMethod::TasksFiles(Vec::new());
    let cgroup_join = cgroup
        .map_or(Ok(&nothing_to_join), Cgroup::join_method)
        .map_err(no_cgroup)?;
    let request = LaunchRequest {
        host,
        spec,
        cgroup_join,
        has_cgroup: cgroup.is_some(),
    };
    host.identity
        .allow_reopening(&stdio)
        .map_err(|error| SetupStep::User.failed(error))?;
    match (&spec.tier, spec.role) {
        (Tier::Namespaces, Role::Program | Role::Server) => Ok((
            namespaces::launch(&request, stdio, network)?,
            ProcessScope::Namespace,
        )),
        (Tier::Namespaces, Role::Parent) => Ok((
            namespaces::launch(&request, stdio, network)?,
            ProcessScope::WithoutChildren,
        )),
        (Tier::Namespaces, Role::Child) => {
            let cgroup = cgroup
                .map_or(Ok(Vec::new()), Cgroup::open_join_files)
                .map_err(no_cgroup)?;
            Ok((
                namespaces::launch_child(&request, stdio, handed, &cgroup, network)?,
                ProcessScope::Namespace,
            ))
        }
        (Tier::Gvisor { .. }, Role::Program | Role::Server) => Ok((
            namespaces::launch(&request, stdio, network)?,
            ProcessScope::Gvisor,
        )),
        (Tier::Landlock { newest_version }, Role::Program | Role::Server) => {
            let sandbox = landlock::launch(&request, stdio, *newest_version)?;
            let scope = ProcessScope::Session(sandbox.init);
            Ok((sandbox, scope))
        }
        (Tier::None | Tier::Landlock { .. } | Tier::Gvisor { .. }, _) => {
            Err(SetupStep::Start.failed("no such sandbox"))
        }
    }
}
