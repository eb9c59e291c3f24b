//! Runs one program in a fresh Linux sandbox. If a protection cannot be applied, the program does not start.
//!
//! ```text
//! worker               holds a `Runner`, and one socket per run
//! └ server             this binary started again, with no environment; forks for each socket it is handed
//!   └ supervisor       holds the run's clock, lease, limits and pipes, from outside the sandbox
//!     └ init           PID 1 of the sandbox: builds it, gives up its privileges, reaps
//!       └ tool
//! ```
//!
//! Each of the three in the middle has one thread, which is what makes forking them sound. Only `namespaces` knows
//! how a sandbox is built; the supervisor sees it through `sandbox`, so another tier is another `launch`.

mod cgroup;
mod command;
mod confine;
mod link;
mod namespaces;
mod packet;
pub mod protocol;
mod runner;
mod sandbox;
mod server;
mod streams;
mod supervisor;
mod sys;
mod usage;
mod wire;

use std::path::Path;

pub use runner::{Probe, Runner};

const RUNNER_FLAG: &str = "--sandbox-runner";

/// Turns this process into the runner if it was started as one, and otherwise returns.
/// Call it first in `main`, before any thread exists.
pub fn run_if_asked() {
    let mut arguments = std::env::args_os().skip(1);
    let (Some(flag), Some(work_dir)) = (arguments.next(), arguments.next()) else { return };
    if flag != RUNNER_FLAG {
        return;
    }
    if let Err(error) = server::serve(Path::new(&work_dir)) {
        eprintln!("toolbus: the sandbox runner stopped: {error}");
        std::process::exit(1);
    }
    std::process::exit(0);
}
