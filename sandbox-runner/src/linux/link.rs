//! A supervisor's end of its run's socket. It never blocks on the worker while a tool runs, and
//! every wait here ends when the worker or the server is gone.

use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};

use crate::protocol::{Control, Report, SetupFailure, Spec};

const READ_BYTES: usize = 64 * 1024;

pub(crate) struct WorkerLink<'a> {
    socket: &'a UnixStream,
    /// A pipe that hangs up when the server stops.
    server_liveness: BorrowedFd<'a>,
    received: Vec<u8>,
    bytes_read: usize,
    /// False once the worker has shut down its writing half. Such a worker still wants its report.
    more_to_read: bool,
}

impl<'a> WorkerLink<'a> {
    pub(crate) fn new(socket: &'a UnixStream, server_liveness: BorrowedFd<'a>) -> Self {
        Self {
            socket,
            server_liveness,
            received: Vec::new(),
            bytes_read: 0,
            more_to_read: true,
        }
    }

    /// Waits for the run's spec. Returns `None` if the worker leaves before all of it has arrived.
    pub(crate) fn read_spec(&mut self) -> Option<Result<Spec, SetupFailure>> {
        while self.more_to_read && self.wait(PollFlags::empty(), None) {
            if let Some(spec) = Spec::decode_next(&mut self.received) {
                return Some(spec);
            }
        }
        None
    }

    /// Returns a warm child's second spec, if it has arrived. Fails once the worker or the server
    /// is gone.
    pub(crate) fn next_spec(&mut self) -> Result<Option<Spec>, SetupFailure> {
        self.wait(PollFlags::empty(), Some(&Timespec::default()))
            .then_some(())
            .ok_or(SetupFailure::ParentGone)?;
        Spec::decode_next(&mut self.received).transpose()
    }

    /// Returns the descriptors to poll before calling [`Self::controls`].
    pub(crate) fn poll_fds(&self) -> [PollFd<'a>; 2] {
        self.poll_fds_with(PollFlags::empty())
    }

    /// Returns the controls that have arrived. If the worker or the server is gone, that counts as
    /// a kill.
    pub(crate) fn controls(&mut self) -> Vec<Control> {
        if !self.wait(PollFlags::empty(), Some(&Timespec::default())) {
            return vec![Control::Kill];
        }
        std::iter::from_fn(|| Control::decode_next(&mut self.received)).collect()
    }

    /// Sends the report, then reads until the worker closes its end, because closing with a control
    /// unread would reset the connection. Returns roughly how many bytes the run made this process
    /// buffer.
    pub(crate) fn send_report(mut self, report: &Report) -> usize {
        let message = report.encode();
        let held = message.len() + self.bytes_read;
        let mut unsent = &message[..];
        while !unsent.is_empty() {
            match send(
                self.socket,
                unsent,
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            ) {
                Ok(sent) => unsent = &unsent[sent..],
                Err(Errno::AGAIN) if self.wait(PollFlags::OUT, None) => self.received.clear(),
                Err(_) => return held,
            }
        }
        let _ = shutdown(self.socket, Shutdown::Write);
        while self.wait(PollFlags::empty(), None) {
            self.received.clear();
        }
        held
    }

    fn poll_fds_with(&self, mut flags: PollFlags) -> [PollFd<'a>; 2] {
        flags.set(PollFlags::IN, self.more_to_read);
        [
            PollFd::new(self.socket, flags),
            PollFd::from_borrowed_fd(self.server_liveness, PollFlags::empty()),
        ]
    }

    /// Waits for input or for the events in `also`, and buffers what has arrived. Returns false
    /// once the worker or the server is gone.
    fn wait(&mut self, also: PollFlags, timeout: Option<&Timespec>) -> bool {
        let mut poll_fds = self.poll_fds_with(also);
        let _ = poll(&mut poll_fds, timeout);
        if poll_fds[0].revents().contains(PollFlags::IN) {
            self.received.reserve(READ_BYTES);
            let read = recv(
                self.socket,
                spare_capacity(&mut self.received),
                RecvFlags::DONTWAIT,
            );
            self.bytes_read += read.map_or(0, |(bytes, _)| bytes);
            self.more_to_read = matches!(read, Ok((1.., _)) | Err(Errno::AGAIN));
        }
        !poll_fds.iter().any(|poll_fd| {
            poll_fd
                .revents()
                .intersects(PollFlags::HUP | PollFlags::ERR)
        })
    }
}
