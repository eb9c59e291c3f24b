//! The `namespaces` tier, and the `gvisor` tier inside it. This module runs outside the sandbox,
//! and `init` runs inside.

mod gvisor;
mod init;
mod layout;
mod mounts;
mod network;
mod root;
mod warm;
mod warm_launch;

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;

pub(crate) use gvisor::{OWN_PROCESSES as GVISOR_PROCESSES, host_tasks as gvisor_host_tasks};
pub(crate) use network::NetworkReuse;
use rustix::process::Signal;
pub(crate) use warm_launch::launch_child;

use crate::linux::packet;
use crate::linux::sandbox::{LaunchRequest, Sandbox};
use crate::linux::setup_step::SetupStep;
use crate::linux::sys::{self, ForkOptions};
use crate::protocol::SetupFailure;

/// Returns the flags for every new namespace but the user namespace, which a warm child shares with
/// its parent.
fn namespace_flags(with_network: bool) -> i32 {
    let network = if with_network { libc::CLONE_NEWNET } else { 0 };
    libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS | network
}

/// Starts a sandbox. An error means that the tool never ran, and that no process is left.
pub(crate) fn launch(
    request: &LaunchRequest,
    stdio: [OwnedFd; 3],
    network: &mut NetworkReuse,
) -> Result<Sandbox, SetupFailure> {
    let LaunchRequest {
        host,
        cgroup_join,
        spec,
        ..
    } = request;
    let (events, inner) = packet::pair().map_err(|error| SetupStep::Start.failed(error))?;
    let keep = stdio.iter().chain([&inner]).map(AsRawFd::as_raw_fd);
    let keep = keep
        .chain(cgroup_join.tasks_files().iter().map(AsRawFd::as_raw_fd))
        .collect();
    let owns_network = !network.is_entered() || !spec.doors.is_empty();
    let namespaces = namespace_flags(owns_network) | libc::CLONE_NEWUSER;
    let options = ForkOptions {
        namespaces,
        cgroup: cgroup_join.clone_target(),
        keep,
    };
    let init = init::Init {
        request,
        events: inner.as_fd(),
        parent: None,
        owns_network,
    };
    let init = sys::fork(options, || init.run(stdio))
        .map_err(|error| host.restrictions.explain(SetupStep::Start, error))?;

    let sandbox = Sandbox {
        init,
        events,
        host_folder: None,
    };
    let process = PathBuf::from(format!("/proc/{}", init.as_raw_pid()));
    if let Err(error) = network
        .translate_identity(host.identity)
        .write_id_maps(&process)
    {
        sandbox.signal(Signal::KILL);
        let _ = sys::reap(init);
        return Err(host.restrictions.explain(SetupStep::User, error));
    }
    if spec.doors.is_empty() {
        network.record_candidate(&process, host.identity);
    }
    Ok(unblock_init(sandbox))
}

/// Tells init to go on. If init has died, the supervisor finds out in the same way as at any later
/// moment.
fn unblock_init(sandbox: Sandbox) -> Sandbox {
    let _ = packet::send(&sandbox.events, b"go", &[]);
    sandbox
}
