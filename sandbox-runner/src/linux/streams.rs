//! A tool's standard streams. Input is written while output is read, so neither side can stall the
//! other.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Write};
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, ioctl_fionbio};

use crate::protocol::STDERR_TAIL_BYTES;

const CHUNK_BYTES: usize = 64 * 1024;

/// The supervisor's ends of the tool's pipes. Each is `None` once it is closed.
pub(crate) struct Streams<'a> {
    stdin: Option<PipeWriter>,
    stdout: Option<PipeReader>,
    stderr: Option<PipeReader>,
    unsent: &'a [u8],
    /// Only the part that is read into is ever touched. After a fork, each touched page is copied.
    chunk: Vec<u8>,
    output: Output,
    stdout_limit: usize,
}

#[derive(Default)]
pub(crate) struct Output {
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr_tail: Vec<u8>,
    pub(crate) overflowed: bool,
}

impl<'a> Streams<'a> {
    /// Creates the pipes. Also returns the tool's descriptors 0, 1 and 2.
    pub(crate) fn open(stdout_limit: u64) -> io::Result<(Self, [OwnedFd; 3])> {
        let (tool_stdin, stdin) = io::pipe()?;
        let (stdout, tool_stdout) = io::pipe()?;
        let (stderr, tool_stderr) = io::pipe()?;
        ioctl_fionbio(&stdin, true)?;
        ioctl_fionbio(&stdout, true)?;
        ioctl_fionbio(&stderr, true)?;
        let streams = Self {
            stdin: Some(stdin),
            stdout: Some(stdout),
            stderr: Some(stderr),
            unsent: &[],
            chunk: Vec::with_capacity(CHUNK_BYTES),
            output: Output::default(),
            stdout_limit: usize::try_from(stdout_limit).unwrap_or(usize::MAX),
        };
        Ok((
            streams,
            [tool_stdin.into(), tool_stdout.into(), tool_stderr.into()],
        ))
    }

    /// Sets what the tool reads on stdin. Call this before the first [`Self::pump`].
    pub(crate) fn set_input(&mut self, input: &'a [u8]) {
        self.unsent = input;
    }

    pub(crate) fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let writable = self
            .stdin
            .iter()
            .map(|pipe| PollFd::new(pipe, PollFlags::OUT));
        writable.chain(
            self.stdout
                .iter()
                .chain(&self.stderr)
                .map(|pipe| PollFd::new(pipe, PollFlags::IN)),
        )
    }

    /// Moves at most one chunk of each stream, so that a flood of output cannot delay the timeout.
    /// Returns whether any output arrived.
    pub(crate) fn pump(&mut self) -> bool {
        self.write_input();
        let Output {
            stdout,
            stderr_tail,
            overflowed,
        } = &mut self.output;

        let chunk = read(&mut self.stdout, &mut self.chunk);
        let had_stdout = !chunk.is_empty();
        let room = self.stdout_limit - stdout.len();
        *overflowed |= chunk.len() > room;
        stdout.extend_from_slice(&chunk[..chunk.len().min(room)]);

        let chunk = read(&mut self.stderr, &mut self.chunk);
        stderr_tail.extend_from_slice(chunk);
        stderr_tail.drain(..stderr_tail.len().saturating_sub(STDERR_TAIL_BYTES));
        had_stdout || !chunk.is_empty()
    }

    pub(crate) fn overflowed(&self) -> bool {
        self.output.overflowed
    }

    /// Collects what is still in the pipes. Call it once every writer is dead.
    pub(crate) fn finish(mut self) -> Output {
        while self.pump() {}
        self.output
    }

    fn write_input(&mut self) {
        let Some(pipe) = &mut self.stdin else { return };
        match pipe.write(self.unsent) {
            Ok(written) => self.unsent = &self.unsent[written..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => self.unsent = &[], // A tool need not read its input.
        }
        if self.unsent.is_empty() {
            self.stdin = None;
        }
    }
}

/// Reads what has arrived into `chunk`, and closes a pipe that has ended.
fn read<'b>(pipe: &mut Option<PipeReader>, chunk: &'b mut Vec<u8>) -> &'b [u8] {
    chunk.clear();
    if let Some(open) = pipe {
        match rustix::io::read(open, spare_capacity(chunk)) {
            Ok(1..) | Err(Errno::AGAIN) => {}
            Ok(0) | Err(_) => *pipe = None,
        }
    }
    chunk
}
