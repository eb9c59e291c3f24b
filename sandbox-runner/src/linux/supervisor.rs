//! Supervises runs from outside their sandboxes: creates each one's cgroup and pipes, has a tier launch it, and writes the report.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{Shutdown, shutdown};

use crate::linux::cgroup::{self, Cgroup, Entrance, Place};
use crate::linux::host::Host;
use crate::linux::link::Link;
use crate::linux::namespaces::Network;
use crate::linux::run::{Remains, Run};
use crate::linux::sandbox::{Order, Sandbox, Step};
use crate::linux::streams::Streams;
use crate::linux::usage::{Census, Meter};
use crate::linux::{landlock, namespaces, sys};
use crate::protocol::{End, Moment, Report, Role, SetupFailure, Spec, Tier};

/// A supervisor that has buffered more input and output than this is not reused, because its heap would count toward the memory peak of the next init that it forks.
const MOST_BYTES_CARRIED: usize = 1 << 20;

pub(crate) struct Supervisor<'a> {
    host: &'a Host,
    lifeline: BorrowedFd<'a>,
    place: Option<Place>,
    /// Whether it may serve another run.
    stays: bool,
    /// The last run's cgroup, if it may be reused.
    cgroup: Option<Cgroup>,
    network: Network,
}

impl<'a> Supervisor<'a> {
    pub(crate) fn new(host: &'a Host, lifeline: BorrowedFd<'a>, place: Option<Place>, has_kin: bool) -> Self {
        let network = if has_kin { Network::Wanted } else { Network::Unwanted };
        Self { host, lifeline, place, stays: has_kin, cgroup: None, network }
    }

    /// Serves one run, and returns the supervisor if it can serve another. `handed` holds the run's socket, its channel, and then a warm parent's descriptors or a server's pipes.
    pub(crate) fn serve(mut self, handed: Vec<OwnedFd>) -> Option<Self> {
        let mut handed = handed.into_iter();
        let socket = UnixStream::from(handed.next()?);
        sys::set_channel(handed.next()?).ok()?;
        let mut link = Link::new(&socket, self.lifeline);
        let ran = link.read_spec()?.and_then(|spec| self.run(&spec, &mut link, handed.collect()));
        let enforcement = cgroup::enforcement(self.place.is_some());
        let (report, remains) =
            ran.unwrap_or_else(|failure| (Report::not_started(failure, enforcement), Remains::Cgroup(None)));
        self.stays &= matches!(report.end, End::Exited(_));
        let unreaped = match remains {
            Remains::Cgroup(cgroup) => {
                self.cgroup = cgroup.filter(|_| self.stays);
                None
            }
            Remains::Sandbox(unreaped) => Some(unreaped),
        };
        // Whoever waits on the channel learns now that the tool is gone.
        let _ = shutdown(sys::channel(), Shutdown::Both);
        self.stays &= link.finish(&report) <= MOST_BYTES_CARRIED;
        if let Some(unreaped) = unreaped {
            self.cgroup = unreaped.clear();
        }
        let network = self.stays.then(|| self.network.carry_over())??;
        Some(Self { network, ..self })
    }

    /// Fails only before init is unblocked, so an error means that the tool never ran.
    fn run(&mut self, spec: &Spec, link: &mut Link, parent: Vec<OwnedFd>) -> Result<(Report, Remains), SetupFailure> {
        // Every other kind of launch changes the supervisor permanently, or leaves its fork visible to the host's processes.
        self.stays &= spec.tier == Tier::Namespaces && matches!(spec.role, Role::Program | Role::Child);
        let deadline = Moment::now() + spec.limits.wall_time;
        let mut limits = spec.limits;
        if let Tier::Gvisor { .. } = spec.tier {
            limits.processes = namespaces::gvisor_host_tasks(limits.processes);
        }
        let renewed = self.cgroup.take().and_then(|last| last.renew(&limits));
        let cgroup = renewed.map(Ok).or_else(|| Some(Cgroup::create(self.place.clone()?, &limits))).transpose();
        let cgroup = cgroup.map_err(|error| Step::Cgroup.failed(error))?;
        let (streams, stdio) = Streams::open(spec.limits.stdout_bytes).map_err(|error| Step::Start.failed(error))?;
        let (sandbox, census) = launch(spec, self.host, cgroup.as_ref(), &mut self.network, stdio, parent)?;
        let meter = Meter::new(spec.limits, cgroup, census);
        Ok(Run::new(sandbox, streams, meter, deadline, spec.lease_until).see_through(spec, link))
    }
}

fn launch(
    spec: &Spec,
    host: &Host,
    cgroup: Option<&Cgroup>,
    network: &mut Network,
    mut stdio: [OwnedFd; 3],
    mut parent: Vec<OwnedFd>,
) -> Result<(Sandbox, Census), SetupFailure> {
    if spec.role == Role::Server {
        stdio.iter_mut().zip(parent.drain(..)).for_each(|(own, handed)| *own = handed);
    }
    let no_cgroup = |error| Step::Cgroup.failed(error);
    let entrance = cgroup.map_or(Ok(Entrance::Tasks(Vec::new())), Cgroup::entrance).map_err(no_cgroup)?;
    let order = Order { host, spec, entrance, has_cgroup: cgroup.is_some() };
    host.identity.hand_over(&stdio).map_err(|error| Step::User.failed(error))?;
    match (&spec.tier, spec.role) {
        (Tier::Namespaces, Role::Program | Role::Server) => {
            Ok((namespaces::launch(&order, stdio, network)?, Census::Namespace))
        }
        (Tier::Namespaces, Role::Parent) => Ok((namespaces::launch(&order, stdio, network)?, Census::WithoutChildren)),
        (Tier::Namespaces, Role::Child) => {
            let cgroup = cgroup.map_or(Ok(Vec::new()), Cgroup::late_entrance).map_err(no_cgroup)?;
            Ok((namespaces::launch_child(&order, stdio, parent, &cgroup, network)?, Census::Namespace))
        }
        (Tier::Gvisor { .. }, Role::Program | Role::Server) => {
            Ok((namespaces::launch(&order, stdio, network)?, Census::Gvisor))
        }
        (Tier::Landlock { newest_version }, Role::Program | Role::Server) => {
            let sandbox = landlock::launch(&order, stdio, *newest_version)?;
            let census = Census::Session(sandbox.init);
            Ok((sandbox, census))
        }
        (Tier::None | Tier::Landlock { .. } | Tier::Gvisor { .. }, _) => Err(Step::Start.failed("no such sandbox")),
    }
}
