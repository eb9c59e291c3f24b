//! Runs one program in a fresh Linux sandbox.

mod packet;
pub mod protocol;
mod runner;
mod wire;

pub use runner::{Probe, Runner};

const RUNNER_FLAG: &str = "--sandbox-runner";

/// Turns this process into the runner if it was started as one, and otherwise returns.
/// Call it first in `main`, before any thread exists.
pub fn run_if_asked() {
    if std::env::args_os().nth(1).is_some_and(|flag| flag == RUNNER_FLAG) {
        std::process::exit(1);
    }
}
