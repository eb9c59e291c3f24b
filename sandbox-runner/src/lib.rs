//! Runs one program in a fresh sandbox. If a protection cannot be applied, the program does not
//! start.
//!
//! Everything that confines is in `linux`. The rest builds on any Unix, where the only tier is
//! `None`.

mod command;
mod folder;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(not(target_os = "linux"))]
#[path = "unsupported.rs"]
mod linux;
pub mod protocol;
mod runner;
mod unconfined;
mod wire;

pub use linux::{receive_descriptors, run_if_asked};
pub use runner::{Probe, RunSockets, Runner};

/// The user and group id under which tools run when the worker is root.
const NOBODY: u32 = 65534;
