//! The `namespaces` tier. This file is the half that stays outside; `init` is the half that goes in.

mod identity;
mod init;
mod refusal;
mod root;
mod sources;

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;

use rustix::process::Signal;

use crate::cgroup::{Cgroup, Entrance};
use crate::confine::syscalls::Filter;
use crate::packet;
use crate::protocol::{SetupFailure, Spec};
use crate::sandbox::{Sandbox, Step};
use crate::sys::{self, Fork};
use identity::Identity;
use refusal::Host;
use sources::System;

const NAMESPACES: i32 = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS;

/// What is the same for every run, worked out once.
pub(crate) struct Namespaces {
    identity: Identity,
    host: Host,
    system: System,
    filter: Filter,
}

impl Namespaces {
    pub(crate) fn prepare() -> io::Result<Self> {
        Ok(Self {
            identity: Identity::choose(),
            host: Host::read(),
            system: System::find(),
            filter: Filter::compile()?,
        })
    }

    /// An error means that the tool never ran, and that no process is left.
    pub(crate) fn launch(
        &self,
        spec: &Spec,
        stdio: [OwnedFd; 3],
        cgroup: Option<&Cgroup>,
    ) -> Result<Sandbox, SetupFailure> {
        let entrance = cgroup.map(Cgroup::entrance).transpose().map_err(|error| Step::Cgroup.failed(error))?;
        let (birthplace, tasks) = match &entrance {
            Some(Entrance::Birth(folder)) => (Some(folder.as_fd()), &[][..]),
            Some(Entrance::Tasks(files)) => (None, &files[..]),
            None => (None, &[][..]),
        };
        self.identity.hand_over(&stdio).map_err(|error| Step::User.failed(error))?;
        let (events, inner) = packet::pair().map_err(|error| Step::Start.failed(error))?;

        let keep = stdio.iter().chain([&inner]).map(AsRawFd::as_raw_fd).chain(tasks.iter().map(AsRawFd::as_raw_fd));
        let options = Fork { namespaces: NAMESPACES, cgroup: birthplace, keep: keep.collect() };
        let init = init::Init { tier: self, spec, events: inner.as_fd(), tasks, has_cgroup: cgroup.is_some() };
        let init = sys::fork(options, || init.run(stdio)).map_err(|error| self.host.explain(Step::Start, error))?;

        let sandbox = Sandbox { init, events };
        let process = PathBuf::from(format!("/proc/{}", init.as_raw_pid()));
        if let Err(error) = self.identity.map(&process) {
            sandbox.signal(Signal::KILL);
            let _ = sys::reap(init);
            return Err(self.host.explain(Step::User, error));
        }
        // If init is not there to hear this, the supervisor learns why as it would at any later moment.
        let _ = packet::send(&sandbox.events, b"mapped", &[]);
        Ok(sandbox)
    }
}
