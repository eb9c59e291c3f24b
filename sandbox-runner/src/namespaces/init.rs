//! PID 1 of a sandbox: builds it in a straight line, starts the tool, and reaps until the tool is done.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::Mode;
use rustix::io::retry_on_intr;
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{
    Pid, Resource, Signal, WaitOptions, chdir, set_parent_process_death_signal, setsid, umask, wait,
};
use rustix::system::{setdomainname, sethostname};

use super::root::{LAYOUT, Root, TOOL};
use super::{Namespaces, sources};
use crate::confine::{files, privileges};
use crate::protocol::{End, Moment, SetupFailure, Spec};
use crate::sandbox::{Event, Step};
use crate::{command, packet, sys};

pub(super) struct Init<'a> {
    pub(super) tier: &'a Namespaces,
    pub(super) spec: &'a Spec,
    pub(super) events: BorrowedFd<'a>,
    pub(super) tasks: &'a [File],
    pub(super) has_cgroup: bool,
}

impl Init<'_> {
    pub(super) fn run(&self, stdio: [OwnedFd; 3]) {
        if packet::receive(self.events).is_none() {
            return; // The supervisor died before it had mapped our user.
        }
        let end = self.start(stdio).map_or_else(End::NotStarted, wait_for);
        let _ = Event::Ended(end).send(self.events, &[]);
        // A launcher that dies of SIGTERM must not cut short the grace of the program it launched.
        if !sys::is_terminating() {
            sys::signal_namespace(Signal::KILL);
        }
        while retry_on_intr(|| wait(WaitOptions::empty())).is_ok() {}
    }

    fn start(&self, stdio: [OwnedFd; 3]) -> Result<Pid, SetupFailure> {
        let Self { tier, spec, .. } = self;
        let refused = |step| move |error| tier.host.explain(step, error);

        self.tasks
            .iter()
            .try_for_each(|mut tasks| tasks.write_all(b"0"))
            .map_err(|error| Step::Cgroup.failed(error))?;
        detach().map_err(refused(Step::Root))?;
        let system = tier.system.open().map_err(refused(Step::Root))?;
        let requested = sources::open_requested(spec)?; // While we are still the worker's user, who can reach them.
        tier.identity.assume().map_err(refused(Step::User))?;
        // After the change of user, which clears it. A supervisor that died sooner makes `Starting` fail.
        set_parent_process_death_signal(Some(Signal::KILL)).map_err(|error| Step::Start.failed(error))?;

        let root = Root::build(&tier.system, &system, spec).map_err(refused(Step::Root))?;
        let proc = root.mount_proc().map_err(|error| Step::Proc.failed(error))?;
        root.enter().map_err(refused(Step::Root))?;
        requested.iter().try_for_each(|source| source.attach().map_err(|error| source.unusable(error)))?;
        root.seal().map_err(refused(Step::Root))?;

        self.limit_processes().and_then(|()| privileges::drop_all()).map_err(|error| Step::Privileges.failed(error))?;
        requested.iter().try_for_each(|source| source.check_usable())?;
        chdir(TOOL).map_err(|error| SetupFailure::Mount { path: TOOL.into(), reason: error.to_string() })?;
        files::restrict(&root.grants(&requested)).map_err(|error| Step::Landlock.failed(error))?;
        tier.filter.install().map_err(|error| Step::Seccomp.failed(error))?; // Last: it forbids the calls above.

        if Moment::now() >= spec.lease_until {
            return Err(SetupFailure::LeaseLapsed);
        }
        sys::relay_termination().map_err(|error| Step::Start.failed(error))?;
        Event::Starting
            .send(self.events, &[proc.as_fd(), root.scratch()])
            .map_err(|error| Step::Start.failed(error))?;
        let tool = command::spawn(spec, &LAYOUT, stdio)?;
        if sys::is_terminating() {
            sys::signal_namespace(Signal::TERM); // It may have come when there was nobody to pass it to.
        }
        Ok(tool)
    }

    /// Keeps a fork bomb small between two polls, and is high enough for a poll to see the excess.
    /// Since Linux 5.14 this limit counts within the user namespace, so other runs do not use it up.
    fn limit_processes(&self) -> io::Result<()> {
        if self.has_cgroup {
            return Ok(());
        }
        privileges::lower_limit(Resource::Nproc, u64::from(self.spec.limits.processes) * 2 + 32)
    }
}

/// Cuts the ties that new namespaces start out with.
fn detach() -> io::Result<()> {
    setsid()?; // No terminal, and `kill(0, ..)` cannot reach the runner.
    umask(Mode::from_raw_mode(0o022));
    // When the host runs out of memory, tools go first. A tool must not inherit a worker's exemption.
    fs::write("/proc/self/oom_score_adj", "1000")?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    sethostname(b"sandbox")?;
    setdomainname(b"")?;
    sys::bring_up_loopback()
}

fn wait_for(tool: Pid) -> End {
    loop {
        let reaped = retry_on_intr(|| wait(WaitOptions::empty())).expect("the tool is our child until it is reaped");
        match reaped.filter(|(pid, _)| *pid == tool).map(|(_, how)| (how.exit_status(), how.terminating_signal())) {
            Some((Some(code), _)) => return End::Exited(code),
            Some((_, Some(signal))) => return End::Signalled(signal),
            Some((None, None)) | None => {}
        }
    }
}
