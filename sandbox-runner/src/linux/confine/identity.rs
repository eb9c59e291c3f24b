//! Chooses the user that a tool runs as. Inside a user namespace it is always user 1000. On the
//! host it is the worker's user, unless that is root: a user mapped to root would still own root's
//! files, so a root worker's tools run as `nobody`.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Mode, fchmod};
use rustix::process::{Gid, Uid, getegid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::NOBODY;

pub(crate) const SANDBOX_USER_ID: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Identity {
    Worker { uid: u32, gid: u32 },
    Nobody,
}

impl Identity {
    pub(crate) fn choose() -> Self {
        let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
        Self::for_worker(geteuid().as_raw(), getegid().as_raw(), &map)
    }

    /// In a rootless container that maps no other user, root is an ordinary user of the host, and
    /// so is kept.
    fn for_worker(uid: u32, gid: u32, uid_map: &str) -> Self {
        let on_host = outer_id(uid_map, uid).unwrap_or(uid.into());
        let is_root = on_host == 0 || (uid == 0 && outer_id(uid_map, NOBODY).is_some());
        if is_root {
            Self::Nobody
        } else {
            Self::Worker { uid, gid }
        }
    }

    /// Lets the tool open its standard streams by name. Opening `/dev/stderr` opens the pipe anew,
    /// which checks the pipe's permissions. Widening them is safe, because no path outside the run
    /// leads to the pipe.
    pub(crate) fn allow_reopening(self, pipes: &[OwnedFd]) -> io::Result<()> {
        if self == Self::Nobody {
            pipes
                .iter()
                .try_for_each(|pipe| fchmod(pipe, Mode::from_raw_mode(0o666)))?;
        }
        Ok(())
    }

    /// Writes the user and group maps of a new user namespace. Call this from outside it, with the
    /// new process's folder in `/proc`.
    pub(crate) fn write_id_maps(self, process: &Path) -> io::Result<()> {
        let (uid, gid) = match self {
            Self::Nobody => (NOBODY, NOBODY),
            Self::Worker { uid, gid } => {
                fs::write(process.join("setgroups"), "deny")?;
                (uid, gid)
            }
        };
        fs::write(
            process.join("uid_map"),
            format!("{SANDBOX_USER_ID} {uid} 1"),
        )?;
        fs::write(
            process.join("gid_map"),
            format!("{SANDBOX_USER_ID} {gid} 1"),
        )
    }

    /// Switches to the tool's user from inside the user namespace. Capabilities survive the switch,
    /// because the namespace has no user 0 to switch away from.
    pub(crate) fn assume(self) -> io::Result<()> {
        self.switch_to(SANDBOX_USER_ID)
    }

    /// Switches to the tool's user in a tier that has no user namespace.
    pub(crate) fn assume_on_host(self) -> io::Result<()> {
        if self == Self::Nobody {
            self.switch_to(NOBODY)
        } else {
            Ok(())
        }
    }

    fn switch_to(self, id: u32) -> io::Result<()> {
        if self == Self::Nobody {
            set_thread_groups(&[])?;
        }
        let uid = Uid::from_raw(id);
        let gid = Gid::from_raw(id);
        set_thread_res_gid(gid, gid, gid)?;
        Ok(set_thread_res_uid(uid, uid, uid)?)
    }
}

fn outer_id(map: &str, id: u32) -> Option<u64> {
    map.lines().find_map(|line| {
        let mut numbers = line
            .split_ascii_whitespace()
            .map(|number| number.parse::<u64>().ok());
        let inner = numbers.next()??;
        let outer = numbers.next()??;
        let count = numbers.next()??;
        u64::from(id)
            .checked_sub(inner)
            .filter(|&offset| offset < count)
            .map(|offset| outer + offset)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tool_is_never_the_hosts_root() {
        let own = |uid| Identity::Worker { uid, gid: 7 };
        for (uid, map, expected) in [
            (0, "0 0 4294967295", Identity::Nobody),
            (1000, "0 0 4294967295", own(1000)),
            (0, "0 1000 1\n1 100000 65536", Identity::Nobody),
            (0, "0 1000 1", own(0)),
            (0, "0 0 1", Identity::Nobody),
            (1000, "1000 0 1", Identity::Nobody),
            (0, "", Identity::Nobody),
        ] {
            assert_eq!(
                Identity::for_worker(uid, 7, map),
                expected,
                "user {uid} under {map:?}"
            );
        }
    }
}
