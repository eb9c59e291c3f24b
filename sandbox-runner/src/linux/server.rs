//! The long-lived runner process. For each run that the worker hands over, it reuses an idle
//! supervisor or forks a new one. It never reads a run's socket, so no run's data is in the memory
//! that the next one is forked from.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{FlockOperation, flock};
use rustix::net::{SocketType, sockopt::socket_type};
use rustix::process::{Signal, WaitOptions, getpid, set_child_subreaper, wait};

use super::{NO_REUSE_KEY, cgroup};
use crate::linux::cgroup::ParentCgroup;
use crate::linux::host::Host;
use crate::linux::packet::Packet;
use crate::linux::setup_step::SetupStep;
use crate::linux::supervisor::Supervisor;
use crate::linux::supervisor_pool::SupervisorPool;
use crate::linux::sys::{self, ForkOptions};
use crate::protocol::Report;

/// Serves runs. Returns once the worker is gone and nothing of its runs is left.
pub(crate) fn serve(work_dir: &Path, idle_timeout: Duration) -> io::Result<()> {
    // The work folder is deleted at the end, so someone who passes the runner's flag by hand must
    // be stopped here.
    if socket_type(io::stdin()) != Ok(SocketType::SEQPACKET) {
        return Err(io::Error::other("only a worker can start it"));
    }
    sys::close_inherited()?;
    let requests = io::stdin().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    sys::reset_inherited_signals()?;
    for signal in sys::IGNORED_BY_SERVER {
        sys::ignore_signal(signal);
    }
    // Together these make the kernel reap supervisors, and the init of one that was killed.
    sys::ignore_signal(Signal::CHILD);
    set_child_subreaper(Some(getpid()))?;
    // systemd-tmpfiles does not age out a folder that is locked.
    let _in_use = File::open(work_dir)
        .inspect(|folder| _ = flock(folder, FlockOperation::NonBlockingLockShared));

    let host = Host::prepare(work_dir)?;
    let mut cgroups = ParentCgroup::create();
    let (server_liveness, liveness_writer) = io::pipe()?;
    let mut supervisors = SupervisorPool::new(idle_timeout)?;
    for number in 0_u64.. {
        let Some(Packet {
            bytes: reuse_key,
            descriptors,
        }) = supervisors.next_unserved(&requests)
        else {
            break;
        };
        let keep = descriptors
            .iter()
            .map(AsRawFd::as_raw_fd)
            .chain([server_liveness.as_raw_fd(), supervisors.offer_descriptor()])
            .collect();
        let mut run = Some(descriptors);
        if let Some(cgroups) = &mut cgroups {
            cgroups.recreate_if_missing();
        }
        let supervisor_main = || {
            sys::restore_signal(Signal::CHILD);
            let cgroup_paths = cgroups.as_ref().map(|parent| parent.paths_for_run(number));
            let has_reuse_key = reuse_key != NO_REUSE_KEY;
            let supervisor =
                Supervisor::new(&host, server_liveness.as_fd(), cgroup_paths, has_reuse_key);
            let mut next = run.take().map(|run| (supervisor, run));
            while let Some(supervisor) = next.and_then(|(supervisor, run)| supervisor.serve(run)) {
                next = supervisors
                    .wait_for_next_run(&reuse_key)
                    .map(|run| (supervisor, run));
            }
        };
        let options = ForkOptions {
            keep,
            ..ForkOptions::default()
        };
        if let Err(error) = sys::fork(options, supervisor_main)
            && let Some(socket) = run.into_iter().flatten().next()
        {
            let report = Report::not_started(
                SetupStep::Start.failed(error),
                cgroup::enforcement(cgroups.is_some()),
            );
            let _ = UnixStream::from(socket).write_all(&report.encode());
        }
    }

    drop(supervisors);
    drop(liveness_writer);
    // With SIGCHLD ignored, this returns when the last child is gone.
    let _ = wait(WaitOptions::empty());
    drop(cgroups);
    let _ = crate::folder::remove(work_dir);
    Ok(())
}
