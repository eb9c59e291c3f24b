//! The tiers that confine.
//!
//! ```text
//! worker               holds a `Runner`, and two sockets per run
//! └ server             this binary started again, with no environment; finds each run a supervisor
//!   └ supervisor       holds the run's clock, lease, limits and pipes, from outside the sandbox
//!     └ init           builds the sandbox, gives up its privileges, reaps
//!       └ tool
//! ```
//!
//! Each of the three in the middle has one thread, which is what makes forking them sound. Only
//! `namespaces` and `landlock` know how a sandbox is built; the supervisor sees it through
//! `sandbox`.

mod cgroup;
mod confine;
mod host;
mod kernel_file;
mod landlock;
mod link;
mod namespaces;
mod packet;
mod restrictions;
mod run;
mod sandbox;
mod server;
mod server_handle;
mod setup_step;
mod streams;
mod supervisor;
mod supervisor_pool;
mod sys;
mod usage;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

pub(crate) use server_handle::Server;

const RUNNER_FLAG: &str = "--sandbox-runner";
/// What a request carries in place of a reuse key when its run must not share a supervisor.
const NO_REUSE_KEY: &[u8] = b"-";
/// A request that starts no run, and asks how many supervisors are idle.
const COUNT_IDLE_REQUEST: &[u8] = b"?";

/// Turns this process into the runner if it was started as one, and otherwise returns.
/// Call it first in `main`, before any thread exists.
pub fn run_if_asked() {
    let mut arguments = std::env::args_os().skip(1);
    let (Some(flag), Some(work_dir)) = (arguments.next(), arguments.next()) else {
        return;
    };
    if flag != RUNNER_FLAG {
        return;
    }
    let idle_millis = arguments
        .next()
        .and_then(|millis| millis.to_str()?.parse().ok());
    let idle_timeout = Duration::from_millis(idle_millis.unwrap_or_default());
    if let Err(error) = server::serve(Path::new(&work_dir), idle_timeout) {
        eprintln!("toolbus: the sandbox runner stopped: {error}");
        std::process::exit(1);
    }
    std::process::exit(0);
}

/// Receives the one message that arrives on a run's channel before the tool starts. It holds a
/// listening socket for each port forward, or a warm parent's namespaces. Runs with neither get no
/// such message.
pub fn receive_descriptors(channel: BorrowedFd) -> io::Result<Vec<OwnedFd>> {
    packet::receive_into(channel, &mut [0]).map(|(_, descriptors)| descriptors)
}
