//! Stands in for the Linux implementation on other systems, and refuses every sandbox.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

pub fn run_if_asked() {}

pub fn receive_descriptors(_: BorrowedFd) -> io::Result<Vec<OwnedFd>> {
    Err(io::ErrorKind::Unsupported.into())
}

#[derive(Debug)]
pub(crate) struct Server;

impl Server {
    pub(crate) fn start(_: &Path, _: &Path, _: Duration) -> io::Result<Self> {
        Ok(Self)
    }

    pub(crate) fn idle_supervisors(&self) -> io::Result<usize> {
        Ok(0)
    }

    pub(crate) fn hand_over(&self, _: &[BorrowedFd], _: Option<u64>) -> io::Result<()> {
        Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "sandboxes need Linux",
        ))
    }
}
