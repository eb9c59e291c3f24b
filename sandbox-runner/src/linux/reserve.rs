//! Keeps supervisors that have finished a run and wait briefly for another with the same reuse key. Reuse saves a fork and a cgroup.
//!
//! A sandbox is forked from its supervisor, so its init's memory holds traces of earlier runs. No tool can read that memory, and as a second defence the reuse key confines the traces to one tool of one tenant.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::linux::packet::{self, Packet};

const WAIT: Duration = Duration::from_millis(250);

/// The idle supervisors. Only the server dismisses one, so no run is ever handed to a supervisor that is exiting.
pub(crate) struct Reserve {
    offers: OwnedFd,
    /// The other end of `offer_receiver`. Every supervisor shares it, to offer itself for another run.
    desk: OwnedFd,
    /// Ordered from oldest to newest.
    waiting: VecDeque<Waiting>,
}

struct Waiting {
    kin: Vec<u8>,
    socket: OwnedFd,
    until: Instant,
}

impl Reserve {
    pub(crate) fn new() -> io::Result<Self> {
        let (offers, desk) = packet::pair()?;
        Ok(Self { offers, desk, waiting: VecDeque::new() })
    }

    /// Hands runs to idle supervisors until one arrives that needs a new supervisor, and returns that one. Returns `None` once the worker is gone.
    pub(crate) fn next_unserved(&mut self, requests: &OwnedFd) -> Option<Packet> {
        loop {
            let now = Instant::now();
            self.waiting.retain(|each| each.until > now);
            let timeout = self.waiting.front().and_then(|oldest| Timespec::try_from(oldest.until - now).ok());
            let mut interests = [&self.offers, requests].map(|socket| PollFd::new(socket, PollFlags::IN));
            let _ = poll(&mut interests, timeout.as_ref());
            let [has_offer, has_request] = interests.map(|interest| !interest.revents().is_empty());
            if has_offer {
                self.take_offer();
            } else if has_request {
                let request = packet::receive(requests)?;
                if !self.hand_to_kin(&request) {
                    return Some(request);
                }
            }
        }
    }

    /// Returns the descriptor that a new supervisor must keep open for [`Self::wait_for_next_run`].
    pub(crate) fn desk(&self) -> RawFd {
        self.desk.as_raw_fd()
    }

    /// Offers the calling supervisor for reuse. Returns the descriptors of its next run, or `None` if it is dismissed.
    pub(crate) fn wait_for_kin(&self, kin: &[u8]) -> Option<Vec<OwnedFd>> {
        let (ours, theirs) = packet::pair().ok()?;
        packet::send(&self.desk, kin, &[theirs.as_fd()]).ok()?;
        drop(theirs);
        packet::receive(&ours).map(|run| run.descriptors)
    }

    fn take_offer(&mut self) {
        let Some(Packet { bytes: kin, mut descriptors }) = packet::receive(&self.offers) else { return };
        self.waiting.extend(descriptors.pop().map(|socket| Waiting { kin, socket, until: Instant::now() + WAIT }));
    }

    /// Picks the newest matching supervisor, so that those which the load does not need time out.
    fn hand_to_kin(&mut self, request: &Packet) -> bool {
        let newest = self.waiting.iter().rposition(|each| each.kin == request.bytes);
        let descriptors: Vec<_> = request.descriptors.iter().map(AsFd::as_fd).collect();
        let chosen = newest.and_then(|index| self.waiting.remove(index));
        chosen.is_some_and(|chosen| packet::send(&chosen.socket, &request.bytes, &descriptors).is_ok())
    }
}
