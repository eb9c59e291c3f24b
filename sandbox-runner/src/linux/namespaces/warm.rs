//! Warm starts: a parent that has imported a tool forks each call's process into a sandbox built
//! for that call.
//!
//! The call's sandbox is built like any other, by an init that the tool's code has never touched.
//! Only its user namespace is the parent's. Its PID namespace lies within the parent's, which is
//! what lets a child enter it.
//!
//! Init sends the parent one byte, with the PID namespace and a socket attached. The parent forks.
//! From that socket its child receives the other namespaces, the Landlock rules, descriptors 0 to
//! 3, and the files for joining the cgroup. So a call's parameters never pass through the parent.
//! The child writes a [`ChildExit`] on the same socket just before it exits. If it cannot, the
//! parent does so after reaping it.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::Signal;
use rustix::thread::CapabilitySet;
use serde::Deserialize;

use crate::linux::sandbox::InitEvent;
use crate::linux::{packet, sys};
use crate::protocol::{RunEnd, SetupFailure};

/// The capabilities that a warm parent keeps. They apply only in its own user namespace, where its
/// seccomp filter refuses every other use of them that we know of.
pub(super) const SETNS_CAPABILITIES: CapabilitySet =
    CapabilitySet::SYS_ADMIN.union(CapabilitySet::SYS_CHROOT);
/// Without a cgroup, children share their parent's limit on processes. That limit has room for this
/// many children that each reach their own.
pub(super) const CHILDREN_PER_FORK_CEILING: u32 = 16;

/// What a call's init needs to have a warm parent fork a child.
pub(super) struct WarmParent<'a> {
    pub(super) channel: BorrowedFd<'a>,
    /// The files through which the child joins the call's cgroup.
    pub(super) cgroup: &'a [File],
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ChildExit {
    /// The child could not enter the sandbox, and never read its parameters.
    Refused,
    /// `code` is negative for a signal.
    Ended {
        code: i32,
        cpu_micros: u64,
        memory_bytes: u64,
    },
}

/// Sends the worker the namespaces within which each child's sandbox is built. Call this from a
/// warm parent's init.
pub(super) fn send_namespaces() -> io::Result<()> {
    let user = File::open("/proc/self/ns/user")?;
    let pid = File::open("/proc/self/ns/pid")?;
    packet::send(sys::channel(), b"p", &[user.as_fd(), pid.as_fd()])
}

impl WarmParent<'_> {
    /// Has the parent fork a child into the sandbox, and waits for the child to end. Call this from
    /// the call's init, once the sandbox is built.
    pub(super) fn run_child(
        &self,
        rules: OwnedFd,
        stdio: [OwnedFd; 3],
        events: BorrowedFd,
    ) -> Result<RunEnd, SetupFailure> {
        sys::ignore_signal(Signal::CHILD); // The kernel reaps the orphans.
        let socket = self
            .request_fork(rules, stdio)
            .map_err(|_| SetupFailure::ParentGone)?;
        let mut answer = Vec::new();
        // A reset means that the socket closed with the descriptors unread, so no child has had the
        // parameters.
        if socket
            .take(1024)
            .read_to_end(&mut answer)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionReset)
        {
            return Err(SetupFailure::ParentGone);
        }
        match serde_json::from_slice(&answer) {
            Ok(ChildExit::Refused) => Err(SetupFailure::ParentGone),
            Ok(ChildExit::Ended {
                code,
                cpu_micros,
                memory_bytes,
            }) => {
                let _ = InitEvent::Used {
                    cpu: Duration::from_micros(cpu_micros),
                    memory_bytes,
                }
                .send(events, &[]);
                Ok(if code < 0 {
                    RunEnd::Signalled(code.saturating_neg())
                } else {
                    RunEnd::Exited(code)
                })
            }
            Err(_) => Ok(RunEnd::Signalled(Signal::KILL.as_raw())),
        }
    }

    fn request_fork(&self, rules: OwnedFd, stdio: [OwnedFd; 3]) -> io::Result<UnixStream> {
        let open = |name| File::open(format!("/proc/self/ns/{name}"));
        let pid = open("pid")?;
        let others = [open("mnt")?, open("net")?, open("ipc")?, open("uts")?];
        let (ours, theirs) = UnixStream::pair()?;
        let mut given: Vec<_> = others
            .iter()
            .map(AsFd::as_fd)
            .chain([rules.as_fd()])
            .collect();
        given.extend(
            stdio
                .iter()
                .map(AsFd::as_fd)
                .chain([sys::channel()])
                .chain(self.cgroup.iter().map(AsFd::as_fd)),
        );
        packet::send(&ours, b"c", &given)?;
        // The worker, which shares this socket, has made it non-blocking.
        loop {
            match packet::send(self.channel, b"f", &[pid.as_fd(), theirs.as_fd()]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    retry_on_intr(|| {
                        poll(&mut [PollFd::new(&self.channel, PollFlags::OUT)], None)
                    })?;
                }
                sent => return sent.map(|()| ours),
            }
        }
    }
}
