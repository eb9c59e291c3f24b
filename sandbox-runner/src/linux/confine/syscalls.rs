//! The seccomp filter that every tool gets. It refuses the parts of the kernel that namespaces do
//! not isolate, and those that no tool needs.

use std::collections::BTreeMap;
use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_int, c_long};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, sock_filter,
};

#[rustfmt::skip]
const REFUSED: &[c_long] = &[
    // Changing the sandbox.
    libc::SYS_unshare, libc::SYS_mount, libc::SYS_umount2, libc::SYS_pivot_root, libc::SYS_chroot,
    libc::SYS_open_tree, libc::SYS_move_mount, libc::SYS_mount_setattr, libc::SYS_fsopen,
    libc::SYS_fsconfig, libc::SYS_fsmount, libc::SYS_fspick, libc::SYS_open_by_handle_at,
    // Reaching into another process.
    libc::SYS_ptrace, libc::SYS_process_vm_readv, libc::SYS_process_vm_writev,
    libc::SYS_pidfd_getfd, libc::SYS_kcmp,
    // Shared with the host, or a common start of kernel exploits.
    libc::SYS_keyctl, libc::SYS_add_key, libc::SYS_request_key, libc::SYS_bpf,
    libc::SYS_perf_event_open, libc::SYS_userfaultfd, libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter, libc::SYS_io_uring_register, libc::SYS_syslog,
    libc::SYS_fanotify_init, libc::SYS_quotactl,
    // Running the machine.
    libc::SYS_init_module, libc::SYS_finit_module, libc::SYS_delete_module, libc::SYS_kexec_load,
    libc::SYS_reboot, libc::SYS_swapon, libc::SYS_swapoff, libc::SYS_acct, libc::SYS_settimeofday,
    libc::SYS_clock_settime,
];

const NAMESPACE_FLAGS: [c_int; 7] = [
    libc::CLONE_NEWUSER,
    libc::CLONE_NEWNS,
    libc::CLONE_NEWPID,
    libc::CLONE_NEWNET,
    libc::CLONE_NEWIPC,
    libc::CLONE_NEWUTS,
    libc::CLONE_NEWCGROUP,
];

/// The socket families that a tool may use. Others, such as `AF_VSOCK`, can lead out of a network
/// namespace.
const SOCKET_FAMILIES: [c_int; 4] = [
    libc::AF_UNIX,
    libc::AF_INET,
    libc::AF_INET6,
    libc::AF_NETLINK,
];

/// The number of `setxattrat`. System calls from here on are newer than the lists above, and one of
/// them changes mounts, so all are refused. This also covers the x32 system calls.
const FIRST_UNKNOWN_SYSCALL: u32 = 463;

/// When a filter is installed, the kernel evaluates it once for every system call number. Searching
/// group by group keeps that quick.
const SYSCALLS_PER_GROUP: usize = 6;

pub(crate) struct SeccompProgram(BpfProgram);

impl SeccompProgram {
    /// `may_enter_namespaces` allows `setns`, which a warm parent needs to enter the namespaces
    /// that it is handed.
    pub(crate) fn compile(may_enter_namespaces: bool) -> io::Result<Self> {
        let setns: &[_] = if may_enter_namespaces {
            &[]
        } else {
            &[libc::SYS_setns]
        };
        let parts = [
            load_syscall_number(),
            deny_unknown_from(FIRST_UNKNOWN_SYSCALL),
            // A filter cannot read the flags of `clone3`. When told that it does not exist, the C
            // library falls back to `clone`.
            match_syscalls(&[libc::SYS_clone3], return_errno(libc::ENOSYS)),
            match_syscalls(&[REFUSED, setns].concat(), return_errno(libc::EPERM)),
            argument_rules().map_err(io::Error::other)?,
        ];
        Ok(Self(parts.concat()))
    }

    pub(crate) fn install(&self) -> io::Result<()> {
        seccompiler::apply_filter(&self.0).map_err(io::Error::other)
    }
}

fn instruction(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    }
}

/// Returns the action that fails a system call with `errno`. With 0, the call does nothing and
/// succeeds.
pub(crate) fn return_errno(errno: c_int) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno as u32
}

/// Returns the instruction that every filter starts with.
pub(crate) fn load_syscall_number() -> BpfProgram {
    vec![instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0)]
}

/// Returns instructions that fail every system call from `first` on with `ENOSYS`.
fn deny_unknown_from(first: u32) -> BpfProgram {
    vec![
        instruction(BPF_JMP | BPF_JGE | BPF_K, first, 0, 1),
        instruction(BPF_RET | BPF_K, return_errno(libc::ENOSYS), 0, 0),
    ]
}

/// Returns instructions that apply `action` to the listed system calls, and fall through for the
/// rest.
///
/// They are written by hand because `seccompiler` allows one action per filter and spends five
/// instructions on each system call, and every run pays for the kernel to compile them.
pub(crate) fn match_syscalls(calls: &[c_long], action: u32) -> BpfProgram {
    let mut calls = calls.to_vec();
    calls.sort_unstable();
    // The program is built backwards, so that each jump knows how far away the action is.
    let mut reversed =
        Vec::from_iter((!calls.is_empty()).then(|| instruction(BPF_RET | BPF_K, action, 0, 0)));
    for group in calls.chunks(SYSCALLS_PER_GROUP) {
        let lower_groups = reversed.len();
        for (index, &call) in group.iter().enumerate() {
            let to_answer = (reversed.len() - 1) as u8;
            let on_miss = if index == 0 { to_answer + 1 } else { 0 };
            reversed.push(instruction(
                BPF_JMP | BPF_JEQ | BPF_K,
                call as u32,
                to_answer,
                on_miss,
            ));
        }
        let to_lower = if lower_groups == 1 {
            group.len() + 1
        } else {
            group.len()
        };
        reversed.push(instruction(
            BPF_JMP | BPF_JGE | BPF_K,
            group[0] as u32,
            0,
            to_lower as u8,
        ));
    }
    reversed.into_iter().rev().collect()
}

/// Returns the rules that depend on a system call's arguments. They also kill a process that makes
/// the system calls of another architecture.
fn argument_rules() -> Result<BpfProgram, BackendError> {
    let first_argument =
        |op, value: c_int| SeccompCondition::new(0, SeccompCmpArgLen::Dword, op, value as u64);
    let has_flag = |flag: c_int| {
        SeccompRule::new(vec![first_argument(
            SeccompCmpOp::MaskedEq(flag as u64),
            flag,
        )?])
    };
    let other_family = SOCKET_FAMILIES
        .into_iter()
        .map(|family| first_argument(SeccompCmpOp::Ne, family));
    let other_family = SeccompRule::new(other_family.collect::<Result<_, _>>()?)?;

    let rules = BTreeMap::from([
        (
            libc::SYS_clone,
            NAMESPACE_FLAGS
                .into_iter()
                .map(has_flag)
                .collect::<Result<_, _>>()?,
        ),
        (libc::SYS_socket, vec![other_family.clone()]),
        (libc::SYS_socketpair, vec![other_family]),
    ]);
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        refuse,
        std::env::consts::ARCH.try_into()?,
    )?
    .try_into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the program's action for `call`, or `None` if it falls through to whatever follows.
    fn evaluate(program: &[sock_filter], call: u32) -> Option<u32> {
        let mut at = 0;
        while let Some(step) = program.get(at) {
            let holds = match u32::from(step.code) & !BPF_JMP {
                BPF_JEQ => call == step.k,
                BPF_JGE => call >= step.k,
                _ => return Some(step.k),
            };
            at += 1 + usize::from(if holds { step.jt } else { step.jf });
        }
        assert_eq!(at, program.len(), "a jump skips what follows");
        None
    }

    #[test]
    fn exactly_the_listed_calls_are_answered() {
        for length in 0..=REFUSED.len() {
            let calls = &REFUSED[..length];
            let action = return_errno(libc::EPERM);
            let program = match_syscalls(calls, action);
            for call in 0..FIRST_UNKNOWN_SYSCALL {
                assert_eq!(
                    evaluate(&program, call),
                    calls.contains(&call.into()).then_some(action),
                    "{call} of {calls:?}"
                );
            }
        }
    }
}
