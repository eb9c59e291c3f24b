//! What a supervisor knows of a sandbox, whichever tier built it: a first process, and the events it sends.

use std::fmt::Display;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use crate::packet;
use crate::protocol::{End, SetupFailure};

/// The first process passes `SIGTERM` on to the whole tree, and takes the tree with it when it dies.
pub(crate) struct Sandbox {
    pub(crate) init: Pid,
    pub(crate) events: OwnedFd,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    /// Sent before the tool is spawned, so that its absence proves that the tool never ran.
    /// Carries the sandbox's `/proc` and its scratch folder.
    Starting,
    Ended(End),
}

pub(crate) enum Heard {
    Nothing,
    Event(Event, Vec<OwnedFd>),
    Gone,
}

impl Sandbox {
    /// Never waits.
    pub(crate) fn listen(&self) -> Heard {
        if poll(&mut [PollFd::new(&self.events, PollFlags::IN)], Some(&Timespec::default())) != Ok(1) {
            return Heard::Nothing;
        }
        packet::receive(&self.events)
            .and_then(|packet| Some(Heard::Event(serde_json::from_slice(&packet.bytes).ok()?, packet.descriptors)))
            .unwrap_or(Heard::Gone)
    }

    /// The id cannot have been reused: the process is our child, and is reaped only after the last signal.
    pub(crate) fn signal(&self, signal: Signal) {
        let _ = kill_process(self.init, signal);
    }
}

impl Event {
    pub(crate) fn send(&self, socket: BorrowedFd, descriptors: &[BorrowedFd]) -> io::Result<()> {
        packet::send(socket, &serde_json::to_vec(self)?, descriptors)
    }
}

/// A stage of the set-up that the host can refuse.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Start,
    Cgroup,
    User,
    Root,
    Proc,
    Privileges,
    Landlock,
    Seccomp,
}

impl Step {
    pub(crate) fn failed(self, error: impl Display) -> SetupFailure {
        const KERNEL: &str = "Run the worker on Linux 5.15 or later, and look in the kernel's log for a denial.";
        let (doing, remedy) = match self {
            Self::Start => ("starting a process", "Give the worker more memory, processes or open files."),
            Self::Cgroup => ("making the run's cgroup", "Let the worker write beneath its own cgroup, and restart it."),
            Self::User => (
                "switching to the tool's user",
                "Run the worker as an ordinary user, or as a root that may become user and group 65534.",
            ),
            Self::Root => ("building the new root", KERNEL),
            Self::Proc => (
                "mounting /proc",
                "The kernel refuses while parts of the worker's /proc are masked. In Docker, add \
                 `--security-opt systempaths=unconfined`; under systemd, turn off ProtectKernelTunables, \
                 ProtectKernelLogs and ProtectHostname.",
            ),
            Self::Privileges => ("giving up privileges", KERNEL),
            Self::Landlock => (
                "applying Landlock",
                "Run the worker on Linux 5.15 or later, with `landlock` among the security modules (`lsm=` at boot).",
            ),
            Self::Seccomp => ("installing the seccomp filter", KERNEL),
        };
        SetupFailure::Sandbox { cause: format!("{doing} failed: {error}"), remedy: remedy.into() }
    }
}
