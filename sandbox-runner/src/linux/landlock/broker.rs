//! What init does while the tool runs: it reaps children, forwards `SIGTERM`, and decides the
//! system calls that a seccomp filter cannot judge.
//!
//! A system call may continue only if the decision rests on its registers alone. One that names a
//! path is made here on the tool's behalf, on a descriptor that has been checked, so the tool
//! cannot change the path after the check.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use libc::c_long;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, Timestamps, chmod, fstat, open, utimensat};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, getpid, pidfd_open, wait};

use super::filter::{SIGNAL_SYSCALLS, SYS_FCHMODAT2, old};
use super::session;
use crate::linux::sandbox::{InitEvent, end_of};
use crate::linux::{host, sys};

/// The longest delay before an orphan is reaped, or before a `SIGTERM` that arrived between two
/// waits is noticed.
const POLL_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000_000,
};

pub(super) fn serve(tool: Pid, listener: OwnedFd, writable: &[PathBuf], events: BorrowedFd) {
    let session = getpid();
    let mut exit = pidfd_open(tool, PidfdFlags::empty()).ok();
    let mut has_relayed = false;
    'run: loop {
        let mut poll_fds = vec![
            PollFd::new(&listener, PollFlags::IN),
            PollFd::new(&events, PollFlags::empty()),
        ];
        poll_fds.extend(exit.iter().map(|exit| PollFd::new(exit, PollFlags::IN)));
        let _ = poll(&mut poll_fds, Some(&POLL_INTERVAL));
        if !poll_fds[1].revents().is_empty() {
            break; // The supervisor is dead.
        }
        if poll_fds[0].revents().contains(PollFlags::IN) {
            handle_notification(listener.as_fd(), session, writable);
        }
        if sys::is_terminating() && !std::mem::replace(&mut has_relayed, true) {
            session::signal(session, Signal::TERM);
        }
        while let Some(reaped) = wait(WaitOptions::NOHANG).transpose() {
            let Ok((process, status)) = reaped else {
                break 'run;
            };
            if let Some(end) = end_of(status).filter(|_| process == tool) {
                let _ = InitEvent::Ended(end).send(events, &[]);
                exit = None;
                // A launcher that dies of SIGTERM must not cut short the grace period of the
                // program that it launched.
                if !has_relayed {
                    break 'run;
                }
            }
        }
    }
    drop(listener);
    session::kill_and_reap(session);
}

enum Decision {
    Continue,
    Emulated,
}

fn handle_notification(listener: BorrowedFd, session: Pid, writable: &[PathBuf]) {
    let Ok(notification) = sys::receive_notification(listener) else {
        return;
    };
    let call = InterceptedSyscall {
        caller_pid: notification.pid,
        arguments: notification.data.args,
        writable,
    };
    let (error, flags) = match call.decide(notification.data.nr.into(), session) {
        Ok(Decision::Continue) => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        Ok(Decision::Emulated) => (0, 0),
        Err(errno) => (-errno.raw_os_error(), 0),
    };
    sys::answer_notification(
        listener,
        libc::seccomp_notif_resp {
            id: notification.id,
            val: 0,
            error,
            flags,
        },
    );
}

struct InterceptedSyscall<'a> {
    caller_pid: u32,
    arguments: [u64; 6],
    writable: &'a [PathBuf],
}

impl InterceptedSyscall<'_> {
    fn decide(&self, number: c_long, session: Pid) -> Result<Decision> {
        let [first, second, third, fourth, ..] = self.arguments;
        let continue_if = |allowed: bool, errno| {
            if allowed {
                Ok(Decision::Continue)
            } else {
                Err(errno)
            }
        };
        match number {
            libc::SYS_setpgid => continue_if(second as i32 != session.as_raw_pid(), Errno::PERM),
            // As in a PID namespace, a process that is not the tool's own appears not to exist.
            _ if SIGNAL_SYSCALLS.contains(&number) => {
                continue_if(may_signal(session, first as i32), Errno::SRCH)
            }
            _ if old::CHMOD.contains(&number) => set_mode(
                self.open_writable_target(libc::AT_FDCWD as u64, first, 0)?,
                second,
            ),
            libc::SYS_fchmod => set_mode(self.open_writable_target(first, 0, 0)?, second),
            libc::SYS_fchmodat => set_mode(self.open_writable_target(first, second, 0)?, third),
            SYS_FCHMODAT2 => set_mode(self.open_writable_target(first, second, fourth)?, third),
            libc::SYS_utimensat => {
                let target = self.open_writable_target(first, second, fourth)?;
                utimensat(
                    CWD,
                    descriptor_path(&target),
                    &self.read_timestamps(third)?,
                    AtFlags::empty(),
                )
                .map(|()| Decision::Emulated)
            }
            _ => Err(Errno::NOSYS),
        }
    }

    /// Opens the file named by a directory descriptor, the address of a path and `AT_*` flags.
    /// Fails unless the tool may write there.
    fn open_writable_target(&self, base: u64, address: u64, flags: u64) -> Result<OwnedFd> {
        let own = PathBuf::from(format!("/proc/{}", self.caller_pid));
        let mut bytes = [0; libc::PATH_MAX as usize];
        let length = if address == 0 {
            1
        } else {
            self.read_memory(address, &mut bytes)?
        };
        let path = CStr::from_bytes_until_nul(&bytes[..length]).map_err(|_| Errno::NAMETOOLONG)?;
        let path = Path::new(OsStr::from_bytes(path.to_bytes()));
        let base = own.join(if base as i32 == libc::AT_FDCWD {
            "cwd".into()
        } else {
            format!("fd/{}", base as i32)
        });
        let mut how = OFlags::PATH | OFlags::CLOEXEC;
        let whole = if path.as_os_str().is_empty() {
            base
        } else {
            how.set(
                OFlags::NOFOLLOW,
                flags as i32 & libc::AT_SYMLINK_NOFOLLOW != 0,
            );
            path.strip_prefix("/proc/self")
                .map_or_else(|_| base.join(path), |rest| own.join(rest))
        };
        let target = open(whole, how, Mode::empty())?;
        let real = host::real_path(&target).map_err(|_| Errno::PERM)?;
        if self.writable.iter().any(|root| real.starts_with(root)) {
            Ok(target)
        } else {
            Err(Errno::PERM)
        }
    }

    fn read_timestamps(&self, address: u64) -> Result<Timestamps> {
        let mut words = [0, libc::UTIME_NOW, 0, libc::UTIME_NOW];
        if address != 0 {
            let mut bytes = [0; 32];
            if self.read_memory(address, &mut bytes)? < bytes.len() {
                return Err(Errno::FAULT);
            }
            words = std::array::from_fn(|index| i64::from_ne_bytes(bytes.as_chunks().0[index]));
        }
        let time = |index: usize| Timespec {
            tv_sec: words[index],
            tv_nsec: words[index + 1],
        };
        Ok(Timestamps {
            last_access: time(0),
            last_modification: time(2),
        })
    }

    /// Reads as much of the caller's memory at `address` as is mapped.
    fn read_memory(&self, address: u64, bytes: &mut [u8]) -> Result<usize> {
        let memory =
            File::open(format!("/proc/{}/mem", self.caller_pid)).map_err(|_| Errno::PERM)?;
        memory.read_at(bytes, address).map_err(|_| Errno::FAULT)
    }
}

fn may_signal(session: Pid, target: i32) -> bool {
    match Pid::from_raw(target.saturating_abs()) {
        None => true, // The caller's own group.
        Some(process) if target > 0 => process != session && session::contains(session, process),
        Some(group) => target != -1 && session::groups(session).contains(&group),
    }
}

fn set_mode(target: OwnedFd, mode: u64) -> Result<Decision> {
    if FileType::from_raw_mode(fstat(&target)?.st_mode) == FileType::Symlink {
        return Err(Errno::OPNOTSUPP);
    }
    // The set-user-id and set-group-id bits are never set, because the file is on one of the host's
    // file systems.
    chmod(
        descriptor_path(&target),
        Mode::from_raw_mode(mode as u32 & 0o1777),
    )
    .map(|()| Decision::Emulated)
}

fn descriptor_path(target: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", target.as_raw_fd())
}
