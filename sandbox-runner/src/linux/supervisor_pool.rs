//! Keeps supervisors that have finished a run and wait briefly for another with the same reuse key.
//! Reuse saves a fork and a cgroup.
//!
//! A sandbox is forked from its supervisor, so its init's memory holds traces of earlier runs. No
//! tool can read that memory, and as a second defence the reuse key confines the traces to one tool
//! of one tenant.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::COUNT_IDLE_REQUEST;
use crate::linux::packet::{self, Packet};

/// The idle supervisors. Only the server dismisses one, so no run is ever handed to a supervisor
/// that is exiting.
pub(crate) struct SupervisorPool {
    offer_receiver: OwnedFd,
    /// The other end of `offer_receiver`. Every supervisor shares it, to offer itself for another
    /// run.
    offer_sender: OwnedFd,
    /// Ordered from oldest to newest.
    idle: VecDeque<IdleSupervisor>,
    idle_timeout: Duration,
}

struct IdleSupervisor {
    reuse_key: Vec<u8>,
    socket: OwnedFd,
    expires_at: Instant,
}

impl SupervisorPool {
    pub(crate) fn new(idle_timeout: Duration) -> io::Result<Self> {
        let (offer_receiver, offer_sender) = packet::pair()?;
        Ok(Self {
            offer_receiver,
            offer_sender,
            idle: VecDeque::new(),
            idle_timeout,
        })
    }

    /// Hands runs to idle supervisors until one arrives that needs a new supervisor, and returns
    /// that one. Returns `None` once the worker is gone.
    pub(crate) fn next_unserved(&mut self, requests: &OwnedFd) -> Option<Packet> {
        loop {
            let now = Instant::now();
            self.idle.retain(|each| each.expires_at > now);
            let timeout = self
                .idle
                .front()
                .and_then(|oldest| Timespec::try_from(oldest.expires_at - now).ok());
            let mut poll_fds =
                [&self.offer_receiver, requests].map(|socket| PollFd::new(socket, PollFlags::IN));
            let _ = poll(&mut poll_fds, timeout.as_ref());
            let [has_offer, has_request] = poll_fds.map(|poll_fd| !poll_fd.revents().is_empty());
            if has_offer {
                self.receive_offer();
            } else if has_request {
                let request = packet::receive(requests)?;
                if request.bytes == COUNT_IDLE_REQUEST {
                    self.send_idle_count(&request);
                } else if !self.hand_to_idle_supervisor(&request) {
                    return Some(request);
                }
            }
        }
    }

    /// Returns the descriptor that a new supervisor must keep open for [`Self::wait_for_next_run`].
    pub(crate) fn offer_descriptor(&self) -> RawFd {
        self.offer_sender.as_raw_fd()
    }

    /// Offers the calling supervisor for reuse. Returns the descriptors of its next run, or `None`
    /// if it is dismissed.
    pub(crate) fn wait_for_next_run(&self, reuse_key: &[u8]) -> Option<Vec<OwnedFd>> {
        let (ours, theirs) = packet::pair().ok()?;
        packet::send(&self.offer_sender, reuse_key, &[theirs.as_fd()]).ok()?;
        drop(theirs);
        packet::receive(&ours).map(|run| run.descriptors)
    }

    /// Answers on the socket that the request carries.
    fn send_idle_count(&self, request: &Packet) {
        if let Some(socket) = request.descriptors.first() {
            let _ = packet::send(socket, &self.idle.len().to_ne_bytes(), &[]);
        }
    }

    fn receive_offer(&mut self) {
        let Some(Packet {
            bytes: reuse_key,
            mut descriptors,
        }) = packet::receive(&self.offer_receiver)
        else {
            return;
        };
        if let Some(socket) = descriptors.pop() {
            self.idle.push_back(IdleSupervisor {
                reuse_key,
                socket,
                expires_at: Instant::now() + self.idle_timeout,
            });
        }
    }

    /// Picks the newest matching supervisor, so that those which the load does not need time out.
    fn hand_to_idle_supervisor(&mut self, request: &Packet) -> bool {
        let newest = self
            .idle
            .iter()
            .rposition(|each| each.reuse_key == request.bytes);
        let descriptors: Vec<_> = request.descriptors.iter().map(AsFd::as_fd).collect();
        let chosen = newest.and_then(|index| self.idle.remove(index));
        chosen.is_some_and(|chosen| {
            packet::send(&chosen.socket, &request.bytes, &descriptors).is_ok()
        })
    }
}
