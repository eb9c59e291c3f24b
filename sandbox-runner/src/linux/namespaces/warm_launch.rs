//! The supervisor's half of a warm start: it starts a call's init inside a warm parent's
//! namespaces.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{fstat, stat};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_peercred};
use rustix::process::{DumpableBehavior, Pid, set_dumpable_behavior};
use rustix::thread::move_into_link_name_space;

use super::init::Init;
use super::warm::WarmParent;
use super::{NetworkReuse, namespace_flags, unblock_init};
use crate::linux::packet;
use crate::linux::sandbox::{LaunchRequest, Sandbox};
use crate::linux::sys::{self, ForkOptions};
use crate::protocol::{BootInstant, SetupFailure};

/// Bounds the wait for a call's init to start, because the parent can stop any process in its PID
/// namespace.
const FORK_TIMEOUT: Duration = Duration::from_secs(10);

/// Starts the sandbox for a warm parent's child. The supervisor stays in the parent's user
/// namespace afterwards, where it has every capability.
pub(crate) fn launch_child(
    request: &LaunchRequest,
    stdio: [OwnedFd; 3],
    parent: Vec<OwnedFd>,
    cgroup: &[File],
    network: &mut NetworkReuse,
) -> Result<Sandbox, SetupFailure> {
    let [user, pid, channel] =
        <[OwnedFd; 3]>::try_from(parent).map_err(|_| SetupFailure::ParentGone)?;
    let launch = || {
        if fstat(&user)?.st_ino != stat("/proc/self/ns/user")?.st_ino {
            move_into_link_name_space(user.as_fd(), None)?;
        }
        move_into_link_name_space(pid.as_fd(), None)?;
        // The parent can see the processes that are forked from here on, and they can still see the
        // host's files, so it must not be able to inspect them.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        let owns_network = !(request.spec.doors.is_empty() && network.create_and_enter()?);
        let (events, inner) = packet::pair()?;
        let keep = stdio
            .iter()
            .chain([&inner, &channel])
            .map(AsRawFd::as_raw_fd);
        let keep: Vec<_> = keep
            .chain(
                request
                    .cgroup_join
                    .tasks_files()
                    .iter()
                    .chain(cgroup)
                    .map(AsRawFd::as_raw_fd),
            )
            .collect();
        let parent = Some(WarmParent {
            channel: channel.as_fd(),
            cgroup,
        });
        let init = Init {
            request,
            events: inner.as_fd(),
            parent,
            owns_network,
        };
        let options = ForkOptions {
            namespaces: namespace_flags(owns_network),
            cgroup: request.cgroup_join.clone_target(),
            keep,
        };
        let child_main = || _ = send_own_pid(init.events).map(|()| init.run(stdio));
        let deadline = BootInstant::now() + FORK_TIMEOUT;
        sys::fork_via_intermediate(options, events.as_fd(), FORK_TIMEOUT, child_main)?;
        drop(inner);
        io::Result::Ok(Sandbox {
            init: receive_init_pid(&events, deadline)?,
            events,
            host_folder: None,
        })
    };
    launch()
        .map(unblock_init)
        .map_err(|_| SetupFailure::ParentGone)
}

/// Sends a new socket. The kernel tells the receiver which process created it, by that process's id
/// in the receiver's PID namespace.
fn send_own_pid(events: BorrowedFd) -> io::Result<()> {
    packet::send(events, b"i", &[packet::pair()?.0.as_fd()])
}

fn receive_init_pid(events: &OwnedFd, deadline: BootInstant) -> io::Result<Pid> {
    set_socket_timeout(
        events,
        Timeout::Recv,
        Some(deadline.remaining().max(Duration::from_millis(1))),
    )?;
    let (_, sockets) = packet::receive_into(events, &mut [0])?;
    Ok(socket_peercred(sockets.first().ok_or(Errno::PROTO)?)?.pid)
}
