//! The system calls that have no safe wrapper. All of the project's unsafe code is in this module.
#![allow(unsafe_code)]

mod fork;

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub(crate) use fork::{ForkOptions, fork, fork_via_intermediate};
use rustix::mount::MountAttrFlags;
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Pid, Signal};
use rustix::thread::CapabilitySet;

const LAST_SIGNAL: c_int = 64;
/// The descriptor of the tool's channel. It is always open in the runner's processes, so that
/// nothing else is ever given this number.
const CHANNEL_FD: c_int = 3;

/// A service manager signals every process at once, and the worker needs its runs while it drains.
/// A write to a pipe that a tool has closed must only fail.
pub(crate) const IGNORED_BY_SERVER: [Signal; 5] = [
    Signal::INT,
    Signal::TERM,
    Signal::HUP,
    Signal::QUIT,
    Signal::PIPE,
];

static TERMINATING: AtomicBool = AtomicBool::new(false);

/// Closes whatever the worker left open across `exec`. Call it before opening anything.
pub(crate) fn close_inherited() -> io::Result<()> {
    close_all_except(&mut [])?;
    // SAFETY: nothing owns the channel's number yet.
    check(unsafe { libc::dup2(libc::STDOUT_FILENO, CHANNEL_FD) }).map(drop)
}

/// Makes `socket` the descriptor 3 of this process and of every program that it starts.
pub(crate) fn set_channel(socket: OwnedFd) -> io::Result<()> {
    // SAFETY: the number is reserved for this, and stays open.
    check(unsafe { libc::dup2(socket.as_raw_fd(), CHANNEL_FD) }).map(drop)
}

pub(crate) fn channel() -> BorrowedFd<'static> {
    // SAFETY: it is opened before anything else, and never closed.
    unsafe { BorrowedFd::borrow_raw(CHANNEL_FD) }
}

fn close_all_except(keep: &mut [c_int]) -> io::Result<()> {
    keep.sort_unstable();
    let mut first = CHANNEL_FD as c_uint + 1;
    for end in keep.iter().map(|&kept| kept as c_uint).chain([c_uint::MAX]) {
        if first < end {
            // SAFETY: both callers ensure that no owner of these descriptors is used or dropped
            // afterwards.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, end - 1, 0) })?;
        }
        first = first.max(end.saturating_add(1));
    }
    Ok(())
}

pub(crate) fn ignore_signal(signal: Signal) {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(signal.as_raw(), libc::SIG_IGN) };
}

pub(crate) fn restore_signal(signal: Signal) {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(signal.as_raw(), libc::SIG_DFL) };
}

/// Undoes whatever the worker ignored or blocked, which would last across every `exec` down to the
/// tool.
pub(crate) fn reset_inherited_signals() -> io::Result<()> {
    for signal in 1..=LAST_SIGNAL {
        // SAFETY: no handler is installed. The signals that cannot be changed only make the call
        // fail.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    // SAFETY: zeroes are an empty set of signals.
    check(unsafe { libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), null_mut()) })
        .map(drop)
}

/// Sets up init's signals. Those that the server ignores are restored, and from then on a `SIGTERM`
/// is recorded. PID 1 heeds only a `SIGTERM` from outside its namespace, and forwards it to every
/// process inside.
pub(crate) fn relay_termination() -> io::Result<()> {
    extern "C" fn relay(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: under `SA_SIGINFO` the kernel passes a valid record. A sender outside the
        // namespace has pid 0.
        if unsafe { (*info).si_pid() } == 0 || !rustix::process::getpid().is_init() {
            TERMINATING.store(true, Ordering::Relaxed);
            signal_namespace(Signal::TERM);
        }
    }
    IGNORED_BY_SERVER.into_iter().for_each(restore_signal);
    // SAFETY: zeroes are a valid `sigaction` with an empty mask, and `relay` is async-signal-safe.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = relay as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        check(libc::sigaction(libc::SIGTERM, &action, null_mut()))?;
    }
    Ok(())
}

pub(crate) fn is_terminating() -> bool {
    TERMINATING.load(Ordering::Relaxed)
}

/// Signals every other process of the caller's PID namespace. Does nothing unless the caller is its
/// PID 1.
pub(crate) fn signal_namespace(signal: Signal) {
    if rustix::process::getpid().is_init() {
        // SAFETY: `kill` touches no memory.
        unsafe { libc::kill(-1, signal.as_raw()) };
    }
}

/// How a process ended, and what it and the descendants it waited for used.
pub(crate) struct ReapedProcess {
    pub(crate) status: ExitStatus,
    pub(crate) cpu: Duration,
    pub(crate) largest_process_bytes: u64,
}

pub(crate) fn reap(pid: Pid) -> io::Result<ReapedProcess> {
    let mut status = 0;
    // SAFETY: zeroes are a valid `rusage`, and both pointers outlive the call.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        check(libc::wait4(pid.as_raw_pid(), &mut status, 0, &mut usage))?;
        usage
    };
    let duration =
        |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    Ok(ReapedProcess {
        status: ExitStatus::from_raw(status),
        cpu: duration(usage.ru_utime) + duration(usage.ru_stime),
        largest_process_bytes: usage.ru_maxrss as u64 * 1024,
    })
}

#[derive(Clone, Copy)]
pub(crate) enum MountScope {
    OneMount,
    WholeTree,
}

/// Adds restrictions to a mount, and lifts none.
pub(crate) fn restrict_mount(
    mount: BorrowedFd,
    attributes: MountAttrFlags,
    depth: MountScope,
) -> io::Result<()> {
    let change = [u64::from(attributes.bits()), 0, 0, 0];
    let flags = match depth {
        MountScope::OneMount => libc::AT_EMPTY_PATH,
        MountScope::WholeTree => libc::AT_EMPTY_PATH | libc::AT_RECURSIVE,
    };
    let fd = mount.as_raw_fd();
    let size = size_of_val(&change);
    // SAFETY: the array has the layout of `struct mount_attr`, and the kernel only reads it.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            c"".as_ptr(),
            flags,
            change.as_ptr(),
            size,
        )
    })?;
    Ok(())
}

/// Moves this process into a new network namespace.
pub(crate) fn unshare_network() -> io::Result<()> {
    // SAFETY: with this flag no memory and no descriptor changes hands.
    check(unsafe { libc::unshare(libc::CLONE_NEWNET) }).map(drop)
}

pub(crate) fn bring_up_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: zeroes are a valid `ifreq`, which is what `SIOCSIFFLAGS` reads; the name stays
    // terminated.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        check(libc::ioctl(
            socket.as_raw_fd(),
            libc::SIOCSIFFLAGS as _,
            &request,
        ))?;
    }
    Ok(())
}

/// Empties the bounding set but for `kept`, so that no program can grant another capability again.
pub(crate) fn clear_capability_bounds(kept: CapabilitySet) -> io::Result<()> {
    for capability in (0_usize..64).filter(|capability| kept.bits() >> capability & 1 == 0) {
        // SAFETY: this option takes one integer.
        match check(unsafe {
            libc::prctl(libc::PR_CAPBSET_DROP, capability, 0_usize, 0_usize, 0_usize)
        }) {
            Err(error) if capability > 0 && error.raw_os_error() == Some(libc::EINVAL) => break,
            result => result?,
        };
    }
    Ok(())
}

/// Returns a process's session. That is also `None` for a kernel thread, and for a session outside
/// this container, since both have the id 0.
pub(crate) fn session_of(process: Pid) -> Option<Pid> {
    // SAFETY: `getsid` touches no memory.
    Pid::from_raw(unsafe { libc::getsid(process.as_raw_pid()) }.max(0))
}

/// Returns the kernel's Landlock version, or 0 if it has no Landlock.
pub(crate) fn landlock_version() -> i32 {
    const ASK_FOR_VERSION: c_uint = 1;
    // SAFETY: with this flag the kernel reads no memory.
    unsafe {
        libc::syscall(
            libc::SYS_landlock_create_ruleset,
            0_usize,
            0_usize,
            ASK_FOR_VERSION,
        )
    }
    .max(0) as i32
}

/// Installs a seccomp filter, and returns the descriptor on which its notifications arrive.
pub(crate) fn install_notifying_filter(
    program: &[seccompiler::sock_filter],
) -> io::Result<OwnedFd> {
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_ptr().cast_mut().cast(),
    };
    let operation = libc::SECCOMP_SET_MODE_FILTER;
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    // SAFETY: both kinds of `sock_filter` have the kernel's layout, and it only reads them. The
    // result is a new descriptor.
    unsafe {
        Ok(OwnedFd::from_raw_fd(
            check(libc::syscall(libc::SYS_seccomp, operation, flags, &program))? as c_int,
        ))
    }
}

/// Receives the next system call that waits for a decision.
pub(crate) fn receive_notification(listener: BorrowedFd) -> io::Result<libc::seccomp_notif> {
    // SAFETY: zeroes are a valid record, and are what the kernel demands before it fills one in.
    unsafe {
        let mut call: libc::seccomp_notif = std::mem::zeroed();
        check(libc::ioctl(
            listener.as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_RECV,
            &mut call,
        ))?;
        Ok(call)
    }
}

/// Errors are ignored: they mean that the caller has died or been interrupted meanwhile, which
/// leaves nothing to do.
pub(crate) fn answer_notification(listener: BorrowedFd, mut answer: libc::seccomp_notif_resp) {
    // SAFETY: the kernel only reads the record.
    unsafe {
        libc::ioctl(
            listener.as_raw_fd(),
            libc::SECCOMP_IOCTL_NOTIF_SEND,
            &mut answer,
        )
    };
}

fn check<T: Copy + Into<i64>>(result: T) -> io::Result<T> {
    if result.into() < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
