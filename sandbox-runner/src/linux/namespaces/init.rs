//! PID 1 of a sandbox: builds the sandbox step by step, starts the tool, and reaps children until
//! the tool is done.

use std::fs;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::Mode;
use rustix::io::retry_on_intr;
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{
    Pid, Resource, Signal, WaitOptions, chdir, set_parent_process_death_signal, setsid, umask, wait,
};
use rustix::system::{setdomainname, sethostname};
use rustix::thread::CapabilitySet;

use super::layout::{self, TOOL_DIR};
use super::mounts::{self, DetachedMount};
use super::root::Root;
use super::{gvisor, warm};
use crate::command;
use crate::linux::confine::files::{self, LandlockRules};
use crate::linux::confine::privileges;
use crate::linux::confine::syscalls::SeccompProgram;
use crate::linux::host::{SystemFiles, mount_failure};
use crate::linux::sandbox::{self, InitEvent, LaunchRequest};
use crate::linux::setup_step::SetupStep;
use crate::linux::{packet, sys, usage};
use crate::protocol::{BootInstant, Limit, PortForward, Role, RunEnd, SetupFailure, Tier};

pub(super) struct Init<'a> {
    pub(super) request: &'a LaunchRequest<'a>,
    pub(super) events: BorrowedFd<'a>,
    /// Set if the tool is forked from a warm parent.
    pub(super) parent: Option<warm::WarmParent<'a>>,
    /// Whether the network namespace was created for this run, and not reused.
    pub(super) owns_network: bool,
}

impl Init<'_> {
    pub(super) fn run(&self, stdio: [OwnedFd; 3]) {
        if packet::receive(self.events).is_none() {
            return; // The supervisor died before it had mapped our user.
        }
        let end = self
            .build()
            .and_then(|(root, requested)| self.run_tool(&root, &requested, stdio))
            .map(|end| self.blame_process_limit(end));
        let _ = InitEvent::Ended(end.unwrap_or_else(RunEnd::NotStarted)).send(self.events, &[]);
        // A launcher that dies of SIGTERM must not cut short the grace period of the program that
        // it launched.
        if !sys::is_terminating() {
            sys::signal_namespace(Signal::KILL);
            // Tearing down a fork of a large Python process takes longer than most calls, so the
            // report does not wait for it.
            if self.parent.is_some() && self.request.spec.mounts.is_empty() {
                let _ = InitEvent::Swept.send(self.events, &[]);
            }
        }
        while retry_on_intr(|| wait(WaitOptions::empty())).is_ok() {}
    }

    /// Builds the sandbox. On success this process is inside the new root, and runs as the tool's
    /// user.
    fn build(&self) -> Result<(Root, Vec<DetachedMount>), SetupFailure> {
        let LaunchRequest {
            host,
            spec,
            cgroup_join,
            ..
        } = self.request;
        let refused = |step| move |error| host.restrictions.explain(step, error);

        cgroup_join
            .join()
            .map_err(|error| SetupStep::Cgroup.failed(error))?;
        detach(spec.role).map_err(refused(SetupStep::Root))?;
        self.owns_network
            .then(sys::bring_up_loopback)
            .transpose()
            .map_err(refused(SetupStep::Root))?;
        bind_port_forwards(&spec.doors).map_err(|error| SetupStep::PortForwards.failed(error))?;
        let image = spec
            .image_dir
            .as_ref()
            .map(|image| SystemFiles::of_image(image).map_err(|why| mount_failure(image, why)));
        let image = image.transpose()?;
        let system = image.as_ref().unwrap_or(&host.system);
        let parts = mounts::open_system(system, &spec.tier).map_err(refused(SetupStep::Root))?;
        // While we are still the worker's user, who can reach them.
        let requested = mounts::open_requested(spec)?;
        host.identity.assume().map_err(refused(SetupStep::User))?;
        // This must follow the change of user, which clears the signal. If the supervisor died
        // before this point, sending `Starting` fails.
        set_parent_process_death_signal(Some(Signal::KILL))
            .map_err(|error| SetupStep::Start.failed(error))?;

        let partial = Root::populate(system, &parts, spec).map_err(refused(SetupStep::Root))?;
        let root = partial
            .mount_proc(&spec.tier)
            .map_err(|error| SetupStep::Proc.failed(error))?;
        root.enter().map_err(refused(SetupStep::Root))?;
        requested.iter().try_for_each(|source| {
            source
                .attach()
                .map_err(|error| mount_failure(&source.target, error))
        })?;
        chdir(TOOL_DIR).map_err(|error| mount_failure(Path::new(TOOL_DIR), error))?;
        if let Tier::Gvisor { .. } = spec.tier {
            gvisor::write_bundle(spec, &requested)?;
        }
        root.make_read_only().map_err(refused(SetupStep::Root))?;

        let kept = if spec.role == Role::Parent {
            warm::SETNS_CAPABILITIES
        } else {
            CapabilitySet::empty()
        };
        let dropped = self
            .limit_processes()
            .and_then(|()| privileges::drop_all_but(kept));
        dropped.map_err(|error| SetupStep::Privileges.failed(error))?;
        requested.iter().try_for_each(DetachedMount::check_usable)?;
        Ok((root, requested))
    }

    fn run_tool(
        &self,
        root: &Root,
        requested: &[DetachedMount],
        stdio: [OwnedFd; 3],
    ) -> Result<RunEnd, SetupFailure> {
        let LaunchRequest { host, spec, .. } = self.request;
        let landlock = |error| SetupStep::Landlock.failed(error);
        let seccomp = |error| SetupStep::Seccomp.failed(error);
        let rules = || LandlockRules::new(&root.grants(requested), files::NEWEST_ABI);
        if let Some(parent) = &self.parent {
            let rules = rules()
                .and_then(LandlockRules::into_descriptor)
                .map_err(landlock)?;
            self.announce_start(root)?;
            return parent.run_child(rules, stdio, self.events);
        }
        if let Tier::Gvisor { .. } = spec.tier {
            // gVisor builds a sandbox of its own within this one, which Landlock and our seccomp
            // filter would forbid.
            self.announce_start(root)?;
            return Ok(gvisor::decode_signal_exit(wait_for(
                self.spawn(gvisor::command(spec, stdio)?)?,
            )));
        }
        if spec.role == Role::Parent {
            // Landlock's rules would follow the parent's children into their own roots, so each
            // child applies its own.
            warm::send_namespaces().map_err(|error| SetupStep::Start.failed(error))?;
            SeccompProgram::compile(true).install().map_err(seccomp)?;
        } else {
            rules().and_then(LandlockRules::enforce).map_err(landlock)?;
            host.filter.install().map_err(seccomp)?; // Last: it forbids the calls above.
        }
        let mut tool = command::prepare(spec, &layout::tool_paths(), Path::new("."))?;
        let [stdin, stdout, stderr] = stdio;
        tool.stdin(stdin).stdout(stdout).stderr(stderr);
        self.announce_start(root)?;
        Ok(wait_for(self.spawn(tool)?))
    }

    /// A tool that fails at the backstop on forks may do so before any poll has seen its processes,
    /// and they are about to be killed. They are therefore counted here once more.
    fn blame_process_limit(&self, end: RunEnd) -> RunEnd {
        let LaunchRequest {
            spec, has_cgroup, ..
        } = self.request;
        let is_polled = !has_cgroup && spec.tier == Tier::Namespaces && spec.role != Role::Parent;
        let has_failed = end != RunEnd::Exited(0);
        if is_polled && has_failed && usage::threads_beside_init() > spec.limits.processes.into() {
            RunEnd::OverLimit(Limit::Processes)
        } else {
            end
        }
    }

    fn announce_start(&self, root: &Root) -> Result<(), SetupFailure> {
        if BootInstant::now() >= self.request.spec.lease_until {
            return Err(SetupFailure::LeaseLapsed);
        }
        let announced = sys::relay_termination()
            .and_then(|()| InitEvent::Starting.send(self.events, &root.supervisor_descriptors()));
        announced.map_err(|error| SetupStep::Start.failed(error))
    }

    fn spawn(&self, mut tool: std::process::Command) -> Result<Pid, SetupFailure> {
        let tool = tool
            .spawn()
            .map_err(|error| command::explain_spawn_error(self.request.spec, error))?;
        if sys::is_terminating() {
            // It may have come when there was nobody to pass it to.
            sys::signal_namespace(Signal::TERM);
        }
        Ok(Pid::from_child(&tool))
    }

    /// Keeps a fork bomb small between two polls, and is high enough for a poll to see the excess.
    /// Since Linux 5.14 this limit counts within the user namespace, so other runs do not use it
    /// up.
    fn limit_processes(&self) -> io::Result<()> {
        let LaunchRequest {
            spec, has_cgroup, ..
        } = self.request;
        let processes = spec.limits.processes;
        let max = match (&spec.tier, spec.role) {
            _ if *has_cgroup => return Ok(()),
            (Tier::Gvisor { .. }, _) => gvisor::host_tasks(processes),
            (_, Role::Parent) => {
                warm::CHILDREN_PER_FORK_CEILING.saturating_mul(sandbox::fork_ceiling(processes))
            }
            (_, Role::Program | Role::Server | Role::Child) => sandbox::fork_ceiling(processes),
        };
        privileges::lower_limit(Resource::Nproc, max.into())
    }
}

/// Cuts the ties to the host that new namespaces start with: session, umask, mount propagation and
/// host name.
fn detach(role: Role) -> io::Result<()> {
    setsid()?; // No terminal, and `kill(0, ..)` cannot reach the runner.
    umask(Mode::from_raw_mode(0o022));
    // When the host runs out of memory, tools go first. A tool must not inherit a worker's
    // exemption.
    if role != Role::Child {
        fs::write("/proc/self/oom_score_adj", "1000")?;
    }
    mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    sethostname(b"sandbox")?;
    Ok(setdomainname(b"")?)
}

/// Binds each port and sends the listeners to the worker. A socket stays in the network namespace
/// where it was created, whichever process holds it.
fn bind_port_forwards(forwards: &[PortForward]) -> io::Result<()> {
    let listeners = forwards
        .iter()
        .map(|forward| TcpListener::bind(forward.address))
        .collect::<io::Result<Vec<_>>>()?;
    if listeners.is_empty() {
        return Ok(());
    }
    packet::send(
        sys::channel(),
        b"d",
        &listeners.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
    )
}

fn wait_for(tool: Pid) -> RunEnd {
    loop {
        let reaped = retry_on_intr(|| wait(WaitOptions::empty()))
            .expect("the tool is our child until it is reaped");
        if let Some(end) = reaped
            .filter(|(pid, _)| *pid == tool)
            .and_then(|(_, how)| sandbox::end_of(how))
        {
            return end;
        }
    }
}
