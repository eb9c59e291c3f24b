//! Reuses network namespaces. A network namespace is the most expensive part of a sandbox, and most
//! tools never touch theirs. So a supervisor enters its first run's namespace, and later runs
//! inherit it for as long as no packet has crossed it and no socket is left in it.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::thread::move_into_link_name_space;

use crate::linux::confine::identity::{Identity, SANDBOX_USER_ID};
use crate::linux::{kernel_file, sys};

pub(crate) enum NetworkReuse {
    /// Every run gets a network namespace of its own.
    Disabled,
    /// The supervisor may serve more runs, and has no namespace to reuse yet.
    Pending,
    /// The current run's namespace may be reused. The files are the namespaces that the supervisor
    /// must enter.
    Candidate(TrafficCounters, Vec<File>),
    /// The supervisor is in the namespace, so its runs inherit it.
    Entered(TrafficCounters),
}

/// Files in `/proc` that show whether a network namespace has been used. They stay readable after
/// the process that they were opened through has gone.
pub(crate) struct TrafficCounters {
    interfaces: File,
    sockets: File,
    /// IPv6 flow labels outlive their sockets. A kernel without IPv6 has no such file.
    flow_labels: Option<File>,
}

impl NetworkReuse {
    pub(crate) fn is_entered(&self) -> bool {
        matches!(self, Self::Entered(_))
    }

    /// Returns `identity` as it is numbered in the supervisor's current user namespace.
    pub(super) fn translate_identity(&self, identity: Identity) -> Identity {
        match identity {
            Identity::Worker { .. } if self.is_entered() => Identity::Worker {
                uid: SANDBOX_USER_ID,
                gid: SANDBOX_USER_ID,
            },
            unchanged => unchanged,
        }
    }

    /// Remembers a new run's namespace for reuse. `process` is the folder in `/proc` of an init
    /// that is still blocked.
    pub(super) fn record_candidate(&mut self, process: &Path, identity: Identity) {
        let open = |name: &&str| File::open(process.join(name));
        // Only root may enter a network namespace from outside the user namespace that owns it.
        let namespaces: &[_] = if identity == Identity::Nobody {
            &["ns/net"]
        } else {
            &["ns/user", "ns/net"]
        };
        let candidate = || {
            io::Result::Ok(Self::Candidate(
                TrafficCounters::open(process)?,
                namespaces.iter().map(open).collect::<io::Result<_>>()?,
            ))
        };
        if let Self::Pending = self {
            *self = candidate().unwrap_or(Self::Disabled);
        }
    }

    /// Creates a namespace to reuse, which a supervisor may do once it is in a warm parent's user
    /// namespace. Returns whether the supervisor is now in a reusable namespace.
    pub(super) fn create_and_enter(&mut self) -> io::Result<bool> {
        if let Self::Pending = self {
            sys::unshare_network()?;
            sys::bring_up_loopback()?;
            *self = Self::Entered(TrafficCounters::open(Path::new("/proc/self"))?);
        }
        Ok(self.is_entered())
    }

    /// Decides the state for the next run. Call this once a run's processes are gone. Returns
    /// `None` if the supervisor must serve no further run.
    pub(crate) fn keep_if_unused(self) -> Option<Self> {
        match self {
            Self::Candidate(counters, namespaces) if counters.are_zero() => {
                namespaces
                    .iter()
                    .try_for_each(|namespace| move_into_link_name_space(namespace.as_fd(), None))
                    .ok()?;
                Some(Self::Entered(counters))
            }
            Self::Entered(counters) => counters.are_zero().then_some(Self::Entered(counters)),
            Self::Candidate(..) | Self::Pending | Self::Disabled => Some(Self::Disabled),
        }
    }
}

impl TrafficCounters {
    fn open(process: &Path) -> io::Result<Self> {
        Ok(Self {
            interfaces: File::open(process.join("net/dev"))?,
            sockets: File::open(process.join("net/sockstat"))?,
            flow_labels: File::open(process.join("net/ip6_flowlabel")).ok(),
        })
    }

    fn are_zero(&self) -> bool {
        let read = kernel_file::read_again::<4096>;
        let is_zero = |interface: &str| {
            interface
                .split_ascii_whitespace()
                .skip(1)
                .all(|count| count == "0")
        };
        read(&self.sockets).is_some_and(|text| text.starts_with("sockets: used 0\n"))
            && self
                .flow_labels
                .iter()
                .all(|file| read(file).is_some_and(|text| text.lines().count() <= 1))
            && read(&self.interfaces)
                .is_some_and(|text| text.contains(" lo: ") && text.lines().skip(2).all(is_zero))
    }
}
