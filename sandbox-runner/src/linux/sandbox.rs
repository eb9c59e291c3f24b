//! What a supervisor knows of a sandbox, whichever tier built it: a first process, and the events
//! it sends.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, WaitStatus, kill_process};
use serde::{Deserialize, Serialize};

use crate::folder::RunFolder;
use crate::linux::cgroup::JoinMethod;
use crate::linux::host::Host;
use crate::linux::packet;
use crate::protocol::{RunEnd, Spec};

/// What a tier is given to build one sandbox.
pub(crate) struct LaunchRequest<'a> {
    pub(crate) host: &'a Host,
    pub(crate) spec: &'a Spec,
    pub(crate) cgroup_join: &'a JoinMethod,
    pub(crate) has_cgroup: bool,
}

/// A running sandbox. Its first process forwards `SIGTERM` to all the others, and if it is PID 1
/// they all die with it.
pub(crate) struct Sandbox {
    pub(crate) init: Pid,
    pub(crate) events: OwnedFd,
    /// Set in the tier without namespaces, where it holds the run's scratch files. The tool's
    /// processes are then the session of `init`.
    pub(crate) host_folder: Option<RunFolder>,
}

/// A message from a sandbox's first process to its supervisor.
#[derive(Serialize, Deserialize)]
pub(crate) enum InitEvent {
    /// Sent before the tool is spawned, so that its absence proves that the tool never ran. Carries
    /// the sandbox's `/proc`, its scratch space and its `$TOOLBUS_OUT`, and then a child's context
    /// file.
    Starting,
    /// The resources used by a tool that is not init's child, and so is missing from init's own
    /// usage.
    Used {
        cpu: Duration,
        memory_bytes: u64,
    },
    Ended(RunEnd),
    /// Every process but init has been killed, so none of them can change anything outside the
    /// sandbox any more.
    Swept,
}

pub(crate) enum PolledEvent {
    Nothing,
    Event(InitEvent, Vec<OwnedFd>),
    Closed,
}

impl Sandbox {
    /// Returns the next event, without waiting.
    pub(crate) fn poll_event(&self) -> PolledEvent {
        if poll(
            &mut [PollFd::new(&self.events, PollFlags::IN)],
            Some(&Timespec::default()),
        ) != Ok(1)
        {
            return PolledEvent::Nothing;
        }
        packet::receive(&self.events)
            .and_then(|packet| {
                Some(PolledEvent::Event(
                    serde_json::from_slice(&packet.bytes).ok()?,
                    packet.descriptors,
                ))
            })
            .unwrap_or(PolledEvent::Closed)
    }

    /// Signals the first process. Its id cannot have been reused: it is our child, and is reaped
    /// only after the last signal.
    pub(crate) fn signal(&self, signal: Signal) {
        let _ = kill_process(self.init, signal);
    }
}

/// Returns the number of processes at which forks fail, where a run's limit is enforced by polling.
/// It is high enough for a poll to see the excess.
pub(crate) fn fork_ceiling(processes: u32) -> u32 {
    processes.saturating_mul(2).saturating_add(32)
}

pub(crate) fn end_of(status: WaitStatus) -> Option<RunEnd> {
    status
        .exit_status()
        .map(RunEnd::Exited)
        .or(status.terminating_signal().map(RunEnd::Signalled))
}

impl InitEvent {
    pub(crate) fn send(&self, socket: BorrowedFd, descriptors: &[BorrowedFd]) -> io::Result<()> {
        packet::send(socket, &serde_json::to_vec(self)?, descriptors)
    }
}
