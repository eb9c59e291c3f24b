//! The second seccomp filter of the `landlock` tier. It covers what namespaces would have isolated
//! and Landlock does not.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;

use landlock::ABI;
use libc::{c_int, c_long};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use crate::linux::confine::syscalls::{load_syscall_number, match_syscalls, return_errno};
use crate::linux::sys;

pub(super) const SYS_FCHMODAT2: c_long = 452;

#[rustfmt::skip]
const REFUSED: &[c_long] = &[
    // Without a network namespace, every address is the host's.
    libc::SYS_socket, libc::SYS_connect, libc::SYS_bind,
    // Without an IPC namespace, these objects are the host's too.
    libc::SYS_shmget, libc::SYS_shmat, libc::SYS_shmctl, libc::SYS_semget, libc::SYS_semop,
    libc::SYS_semtimedop, libc::SYS_semctl, libc::SYS_msgget, libc::SYS_msgsnd, libc::SYS_msgrcv,
    libc::SYS_msgctl, libc::SYS_mq_open, libc::SYS_mq_unlink,
    // These work without the right to open the file.
    libc::SYS_fchown, libc::SYS_fchownat, libc::SYS_inotify_add_watch,
    // These can act on another process.
    libc::SYS_migrate_pages, libc::SYS_move_pages, libc::SYS_process_madvise,
    libc::SYS_get_robust_list, libc::SYS_ioprio_set,
];

/// These fail with `EOPNOTSUPP`, which programs take to mean that the file system has no extended
/// attributes.
#[rustfmt::skip]
const XATTR_SYSCALLS: &[c_long] = &[
    libc::SYS_setxattr, libc::SYS_lsetxattr, libc::SYS_fsetxattr, libc::SYS_removexattr,
    libc::SYS_lremovexattr, libc::SYS_fremovexattr, libc::SYS_getxattr, libc::SYS_lgetxattr,
    libc::SYS_listxattr, libc::SYS_llistxattr,
];

/// These are allowed only if their first argument, a process id, is 0, which means the caller.
#[rustfmt::skip]
const SELF_ONLY_SYSCALLS: [c_long; 5] = [
    libc::SYS_prlimit64, libc::SYS_sched_setaffinity, libc::SYS_sched_setscheduler,
    libc::SYS_sched_setparam, libc::SYS_sched_setattr,
];

const BROKERED_SYSCALLS: &[c_long] = &[
    libc::SYS_setpgid,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    SYS_FCHMODAT2,
    libc::SYS_utimensat,
];

/// The first argument of these is the target process. From its sixth version, Landlock restricts
/// them itself.
pub(super) const SIGNAL_SYSCALLS: &[c_long] = &[
    libc::SYS_kill,
    libc::SYS_tkill,
    libc::SYS_tgkill,
    libc::SYS_rt_sigqueueinfo,
    libc::SYS_rt_tgsigqueueinfo,
];

/// The system calls that newer architectures have left out.
#[cfg(target_arch = "x86_64")]
pub(super) mod old {
    use libc::c_long;
    pub(in super::super) const CHMOD: &[c_long] = &[libc::SYS_chmod];
    pub(super) const OPEN: &[c_long] = &[libc::SYS_open];
    pub(super) const REFUSED: &[c_long] = &[
        libc::SYS_chown,
        libc::SYS_lchown,
        libc::SYS_utime,
        libc::SYS_utimes,
        libc::SYS_futimesat,
    ];
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) mod old {
    use libc::c_long;
    pub(in super::super) const CHMOD: &[c_long] = &[];
    pub(super) const OPEN: &[c_long] = &[];
    pub(super) const REFUSED: &[c_long] = &[];
}

/// `FIONREAD`, `FIONBIO`, `FIONCLEX`, `FIOCLEX`, and the requests that query a terminal. Others can
/// change a file that is open only for reading, or direct signals at another process.
const ALLOWED_IOCTLS: [u32; 8] = [
    0x541b,
    0x5421,
    0x5450,
    0x5451,
    0x5401,
    0x802c_542a,
    0x540f,
    0x5413,
];
const F_SETOWN_EX: c_int = 15;

/// Installs the filter. Returns the descriptor on which init receives the system calls that it must
/// decide.
pub(super) fn install(version: ABI) -> io::Result<OwnedFd> {
    let when = |holds: bool, calls: &'static [c_long]| if holds { calls } else { &[] };
    let has_scopes = version >= ABI::V6;
    let has_truncate = version >= ABI::V3;
    let absent = [
        when(!has_scopes, &[libc::SYS_pidfd_send_signal]),
        when(!has_truncate, &[libc::SYS_openat2]),
    ];
    let refused = [
        REFUSED,
        old::REFUSED,
        when(!has_truncate, &[libc::SYS_truncate]),
    ];
    let parts = [
        load_syscall_number(),
        match_syscalls(&absent.concat(), return_errno(libc::ENOSYS)),
        match_syscalls(&refused.concat(), return_errno(libc::EPERM)),
        match_syscalls(XATTR_SYSCALLS, return_errno(libc::EOPNOTSUPP)),
        // The tool's processes are found by their session, so none may leave it. `setsid` does
        // nothing and reports success.
        match_syscalls(&[libc::SYS_setsid], return_errno(0)),
        match_syscalls(
            &[
                BROKERED_SYSCALLS,
                old::CHMOD,
                when(!has_scopes, SIGNAL_SYSCALLS),
            ]
            .concat(),
            libc::SECCOMP_RET_USER_NOTIF,
        ),
        argument_rules(has_truncate).map_err(io::Error::other)?,
    ];
    seccompiler::apply_filter(&ioctl_rules().map_err(io::Error::other)?)
        .map_err(io::Error::other)?;
    sys::install_notifying_filter(&parts.concat())
}

fn argument(index: u8, op: SeccompCmpOp, value: u32) -> Result<SeccompCondition, BackendError> {
    SeccompCondition::new(index, SeccompCmpArgLen::Dword, op, value.into())
}

fn argument_rules(has_truncate: bool) -> Result<BpfProgram, BackendError> {
    let rule = |index, op, value: c_int| SeccompRule::new(vec![argument(index, op, value as u32)?]);
    let not_zero = |index| rule(index, SeccompCmpOp::Ne, 0);
    let mut rules = BTreeMap::from([
        (libc::SYS_setpriority, vec![not_zero(0)?, not_zero(1)?]),
        (
            libc::SYS_fcntl,
            vec![
                rule(1, SeccompCmpOp::Eq, libc::F_SETOWN)?,
                rule(1, SeccompCmpOp::Eq, F_SETOWN_EX)?,
            ],
        ),
    ]);
    // A datagram socket of a pair can still be aimed at any path.
    let kinds =
        [libc::SOCK_DGRAM, libc::SOCK_RAW].map(|kind| rule(1, SeccompCmpOp::MaskedEq(0xf), kind));
    let other_family = rule(0, SeccompCmpOp::Ne, libc::AF_UNIX);
    rules.insert(
        libc::SYS_socketpair,
        kinds
            .into_iter()
            .chain([other_family])
            .collect::<Result<_, _>>()?,
    );
    for call in SELF_ONLY_SYSCALLS {
        rules.insert(call, vec![not_zero(0)?]);
    }
    let opens = old::OPEN
        .iter()
        .map(|call| (*call, 1))
        .chain([(libc::SYS_openat, 2)])
        .filter(|_| !has_truncate);
    for (call, flags) in opens {
        // Before its third version, Landlock lets a file be emptied by an open that does not ask to
        // write.
        let mask = || SeccompCmpOp::MaskedEq((libc::O_ACCMODE | libc::O_TRUNC) as u64);
        rules.insert(
            call,
            vec![
                rule(flags, mask(), libc::O_TRUNC)?,
                rule(flags, mask(), libc::O_TRUNC | 3)?,
            ],
        );
    }
    compile(rules, libc::EPERM)
}

fn ioctl_rules() -> Result<BpfProgram, BackendError> {
    let is_none_of = ALLOWED_IOCTLS
        .into_iter()
        .map(|request| argument(1, SeccompCmpOp::Ne, request));
    compile(
        [(
            libc::SYS_ioctl,
            vec![SeccompRule::new(is_none_of.collect::<Result<_, _>>()?)?],
        )]
        .into(),
        libc::ENOTTY,
    )
}

fn compile(
    rules: BTreeMap<c_long, Vec<SeccompRule>>,
    errno: c_int,
) -> Result<BpfProgram, BackendError> {
    let refuse = SeccompAction::Errno(errno as u32);
    SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        refuse,
        std::env::consts::ARCH.try_into()?,
    )?
    .try_into()
}
