//! The long-lived runner process: forks a supervisor for each socket the worker hands over.
//! It never reads a run's socket, so no run's data is in the memory that the next one is forked from.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::{FlockOperation, flock};
use rustix::net::{SocketType, sockopt::socket_type};
use rustix::process::{Signal, WaitOptions, getpid, set_child_subreaper, wait};

use super::{cgroup, packet, supervisor};
use crate::linux::cgroup::Parent;
use crate::linux::host::Host;
use crate::linux::link::Link;
use crate::linux::sandbox::Step;
use crate::linux::sys::{self, Fork};
use crate::protocol::Report;

/// Returns once the worker is gone and nothing of its runs is left.
pub(crate) fn serve(work_dir: &Path) -> io::Result<()> {
    // Someone who types the flag by hand must not lose the folder they name.
    if socket_type(io::stdin()) != Ok(SocketType::SEQPACKET) {
        return Err(io::Error::other("only a worker can start it"));
    }
    sys::close_inherited()?;
    let requests = io::stdin().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    // A service manager signals every process at once, and the worker needs its runs while it drains.
    for signal in [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT] {
        sys::ignore(signal);
    }
    // Together these make the kernel reap supervisors, and the init of one that was killed.
    sys::ignore(Signal::CHILD);
    set_child_subreaper(Some(getpid()))?;
    // systemd-tmpfiles does not age out a folder that is locked.
    let _in_use = File::open(work_dir).inspect(|folder| _ = flock(folder, FlockOperation::NonBlockingLockShared));

    let host = Host::prepare(work_dir)?;
    let mut cgroups = Parent::create();
    let (lifeline, alive) = io::pipe()?;
    for number in 0_u64.. {
        let Some(request) = packet::receive(&requests) else { break };
        let keep = request.descriptors.iter().map(AsRawFd::as_raw_fd).chain([lifeline.as_raw_fd()]).collect();
        let mut handed = request.descriptors.into_iter();
        let (Some(socket), Some(channel)) = (handed.next().map(UnixStream::from), handed.next()) else { continue };
        cgroups.iter_mut().for_each(Parent::mend);
        let forked = sys::fork(Fork { keep, ..Fork::default() }, || {
            sys::restore(Signal::CHILD);
            let place = cgroups.as_ref().map(|parent| parent.place_for(number));
            if sys::set_channel(channel).is_ok() {
                supervisor::serve(Link::new(&socket, lifeline.as_fd()), &host, place, handed.collect());
            }
        });
        if let Err(error) = forked {
            let report = Report::not_started(Step::Start.failed(error), cgroup::enforcement(cgroups.is_some()));
            let _ = (&socket).write_all(&report.encode());
        }
    }

    drop(alive);
    // With SIGCHLD ignored, this returns when the last child is gone.
    let _ = wait(WaitOptions::empty());
    drop(cgroups);
    let _ = crate::folder::remove(work_dir);
    Ok(())
}
