//! Forks a single-threaded process, optionally into new namespaces and a cgroup.

use std::ffi::{c_int, c_void};
use std::io;
use std::mem::transmute;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::time::Duration;

use libc::sigset_t;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};

use super::{check, close_all_except, reap};

const CLONE_INTO_CGROUP: u64 = 1 << 33;
const STACK_BYTES: usize = 8 << 20;
/// At least one whole page, whatever the page size.
const GUARD_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct ForkOptions<'a> {
    /// `CLONE_NEW*` flags.
    pub(crate) namespaces: c_int,
    /// A version 2 cgroup in which to create the child.
    pub(crate) cgroup: Option<BorrowedFd<'a>>,
    /// The only descriptors, besides the standard three and the channel, that stay open in the
    /// child.
    pub(crate) keep: Vec<c_int>,
}

/// Runs `body` in a copy of this process, which must have one thread. `body` may use only the
/// descriptors kept.
pub(crate) fn fork(mut options: ForkOptions, body: impl FnOnce()) -> io::Result<Pid> {
    Ok(options
        .clone_process(libc::SIGCHLD)?
        .unwrap_or_else(|| options.run_and_exit(body)))
}

/// Like [`fork`], for a process whose children are created in another PID namespace than its own.
///
/// A new PID namespace can be created only from within its parent namespace. So an intermediate
/// process forks there, and makes the child ours with `CLONE_PARENT`. The intermediate shares our
/// memory, which saves a second copy.
///
/// Other processes in that namespace can stop or kill the intermediate, so the child must itself
/// report that it has started, on the other end of `events`.
pub(crate) fn fork_via_intermediate(
    options: ForkOptions,
    events: BorrowedFd,
    timeout: Duration,
    body: impl FnOnce(),
) -> io::Result<()> {
    // No signal handler may run in the intermediate, which shares our memory.
    //
    // SAFETY: any bits make a valid set of signals.
    let usual =
        block_signals(&unsafe { transmute::<[u8; size_of::<sigset_t>()], sigset_t>([u8::MAX; _]) });
    let child_main = || {
        block_signals(&usual);
        body();
    };
    let sent = run_intermediate((options, child_main), events, timeout);
    block_signals(&usual);
    sent
}

/// Blocks exactly `signals`, and returns the previous mask.
fn block_signals(signals: &sigset_t) -> sigset_t {
    let mut before = *signals;
    // SAFETY: both are valid sets.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, signals, &raw mut before) };
    before
}

fn run_intermediate<F: FnOnce()>(
    mut task: (ForkOptions, F),
    events: BorrowedFd,
    timeout: Duration,
) -> io::Result<()> {
    /// The intermediate may die at any point, so it writes nothing but its own stack and `errno`.
    extern "C" fn intermediate_main<F: FnOnce()>(task: *mut c_void) -> c_int {
        let task = task.cast::<(ForkOptions, F)>();
        // SAFETY: the owner of the argument leaves it alone until this process is reaped.
        if let Ok(None) = unsafe { &(*task).0 }.clone_process(libc::CLONE_PARENT) {
            // SAFETY: this is the child's copy, whose owner never runs again.
            let (mut options, body) = unsafe { task.read() };
            options.run_and_exit(body);
        }
        0
    }

    let stack = Stack::new()?;
    let mut handle = -1;
    let timeout = Timespec::try_from(timeout).unwrap_or_default();
    let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_PIDFD | libc::SIGCHLD;
    // SAFETY: the stack and the argument outlive the intermediate. Until it is reaped this process
    // only makes system calls, so no lock is held and no allocation is half made in the memory that
    // the child gets a copy of.
    unsafe {
        let pid = check(libc::clone(
            intermediate_main::<F>,
            stack.top(),
            flags,
            (&raw mut task).cast(),
            &raw mut handle,
        ))?;
        let pid = Pid::from_raw_unchecked(pid);
        let handle = OwnedFd::from_raw_fd(handle);
        let _ = poll(
            &mut [
                PollFd::new(&handle, PollFlags::IN),
                PollFd::new(&events, PollFlags::IN),
            ],
            Some(&timeout),
        );
        let _ = kill_process(pid, Signal::KILL);
        reap(pid).map(drop)
    }
}

impl ForkOptions<'_> {
    /// `relation` is `SIGCHLD` for a child, or `CLONE_PARENT` for a sibling. Returns `None` in the
    /// new process.
    fn clone_process(&self, relation: c_int) -> io::Result<Option<Pid>> {
        let flags = (self.namespaces | relation) as u64;
        let pid = check(match self.cgroup {
            Some(cgroup) => {
                let signal = flags & libc::CSIGNAL as u64;
                let cgroup = cgroup.as_raw_fd() as u64;
                let arguments = [
                    (flags - signal) | CLONE_INTO_CGROUP,
                    0,
                    0,
                    0,
                    signal,
                    0,
                    0,
                    0,
                    0,
                    0,
                    cgroup,
                ];
                // SAFETY: the array has the layout of `struct clone_args`. No memory is shared, and
                // with one thread no lock is held in the child's copy.
                unsafe {
                    libc::syscall(
                        libc::SYS_clone3,
                        arguments.as_ptr(),
                        size_of_val(&arguments),
                    )
                }
            }
            // SAFETY: as above. This is the older call because container profiles refuse `clone3`.
            None => unsafe {
                libc::syscall(libc::SYS_clone, flags, 0_usize, 0_usize, 0_usize, 0_usize)
            },
        })?;
        Ok(Pid::from_raw(pid as i32))
    }

    fn run_and_exit(&mut self, body: impl FnOnce()) -> ! {
        let finished = close_all_except(&mut self.keep).is_ok()
            && catch_unwind(AssertUnwindSafe(body)).is_ok();
        // SAFETY: always sound. It keeps the child from returning into frames that own the
        // descriptors just closed.
        unsafe { libc::_exit(c_int::from(!finished)) }
    }
}

/// A stack for the intermediate process, with a guard page at its low end.
struct Stack(*mut c_void);

impl Stack {
    fn new() -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the mapping is new, and the guard lies within it.
        unsafe {
            let start = libc::mmap(
                null_mut(),
                STACK_BYTES,
                access,
                flags | libc::MAP_STACK,
                -1,
                0,
            );
            let stack = (start != libc::MAP_FAILED)
                .then(|| Self(start))
                .ok_or_else(io::Error::last_os_error)?;
            check(libc::mprotect(start, GUARD_BYTES, libc::PROT_NONE)).map(|_| stack)
        }
    }

    fn top(&self) -> *mut c_void {
        self.0.wrapping_byte_add(STACK_BYTES)
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing runs on it any more.
        unsafe { libc::munmap(self.0, STACK_BYTES) };
    }
}
