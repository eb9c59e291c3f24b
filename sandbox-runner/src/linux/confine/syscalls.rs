//! The seccomp filter that every tool gets. It refuses the parts of the kernel that namespaces do
//! not isolate, and those that no tool needs.

use std::io;
use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, c_int, c_long,
    seccomp_data,
};
use seccompiler::{BpfProgram, sock_filter};

#[cfg(target_arch = "x86_64")]
const MACHINE: u16 = libc::EM_X86_64;
#[cfg(target_arch = "aarch64")]
const MACHINE: u16 = libc::EM_AARCH64;
#[cfg(target_arch = "riscv64")]
const MACHINE: u16 = libc::EM_RISCV;
/// The kernel's `AUDIT_ARCH_*` value: the machine, with the flags for 64 bits and little endian.
const ARCHITECTURE: u32 = MACHINE as u32 | 0x8000_0000 | 0x4000_0000;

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

const NAMESPACE_FLAGS: c_int = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWCGROUP;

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
    pub(crate) fn compile(may_enter_namespaces: bool) -> Self {
        let setns: &[_] = if may_enter_namespaces {
            &[]
        } else {
            &[libc::SYS_setns]
        };
        let parts = [
            kill_other_architectures(),
            load_syscall_number(),
            deny_unknown_from(FIRST_UNKNOWN_SYSCALL),
            // A filter cannot read the flags of `clone3`. When told that it does not exist, the C
            // library falls back to `clone`.
            match_syscalls(&[libc::SYS_clone3], return_errno(libc::ENOSYS)),
            match_syscalls(&[REFUSED, setns].concat(), return_errno(libc::EPERM)),
            check_first_argument(libc::SYS_clone, refuse_namespace_flags()),
            check_first_argument(libc::SYS_socket, refuse_other_socket_families()),
            check_first_argument(libc::SYS_socketpair, refuse_other_socket_families()),
            vec![answer(libc::SECCOMP_RET_ALLOW)],
        ];
        Self(parts.concat())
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

/// Returns the instruction that reads 32 bits of the kernel's `seccomp_data`.
fn load(offset: usize) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0)
}

/// Returns the instruction that ends the filter with `action`.
fn answer(action: u32) -> sock_filter {
    instruction(BPF_RET | BPF_K, action, 0, 0)
}

/// Returns the action that fails a system call with `errno`. With 0, the call does nothing and
/// succeeds.
pub(crate) fn return_errno(errno: c_int) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno as u32
}

/// Returns the instruction that must come before any that match a system call.
pub(crate) fn load_syscall_number() -> BpfProgram {
    vec![load(offset_of!(seccomp_data, nr))]
}

/// Returns instructions that kill a process which makes the system calls of another architecture,
/// since their numbers mean other things.
fn kill_other_architectures() -> BpfProgram {
    vec![
        load(offset_of!(seccomp_data, arch)),
        instruction(BPF_JMP | BPF_JEQ | BPF_K, ARCHITECTURE, 1, 0),
        answer(libc::SECCOMP_RET_KILL_PROCESS),
    ]
}

/// Returns instructions that fail every system call from `first` on with `ENOSYS`.
fn deny_unknown_from(first: u32) -> BpfProgram {
    vec![
        instruction(BPF_JMP | BPF_JGE | BPF_K, first, 0, 1),
        answer(return_errno(libc::ENOSYS)),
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
    let mut reversed = Vec::from_iter((!calls.is_empty()).then(|| answer(action)));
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

/// Returns instructions that run `check` on the low half of the first argument of `call`, and fall
/// through for other system calls. Every path through `check` must end the filter.
fn check_first_argument(call: c_long, check: BpfProgram) -> BpfProgram {
    let past_check = check.len() as u8 + 1;
    let mut program = vec![
        instruction(BPF_JMP | BPF_JEQ | BPF_K, call as u32, 0, past_check),
        load(offset_of!(seccomp_data, args)),
    ];
    program.extend(check);
    program
}

fn refuse_namespace_flags() -> BpfProgram {
    vec![
        instruction(BPF_JMP | BPF_JSET | BPF_K, NAMESPACE_FLAGS as u32, 0, 1),
        answer(return_errno(libc::EPERM)),
        answer(libc::SECCOMP_RET_ALLOW),
    ]
}

fn refuse_other_socket_families() -> BpfProgram {
    let mut program = Vec::new();
    for (index, family) in SOCKET_FAMILIES.into_iter().enumerate() {
        let to_allow = (SOCKET_FAMILIES.len() - index) as u8;
        program.push(instruction(
            BPF_JMP | BPF_JEQ | BPF_K,
            family as u32,
            to_allow,
            0,
        ));
    }
    program.push(answer(return_errno(libc::EPERM)));
    program.push(answer(libc::SECCOMP_RET_ALLOW));
    program
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALLOWED: Option<u32> = Some(libc::SECCOMP_RET_ALLOW);
    const REFUSAL: Option<u32> = Some(libc::SECCOMP_RET_ERRNO | libc::EPERM as u32);

    /// Returns the program's action, or `None` if it falls through to whatever follows.
    fn evaluate(program: &[sock_filter], architecture: u32, call: u32, first: u32) -> Option<u32> {
        // These are the 32-bit words of `seccomp_data`, up to the first argument.
        let data = [call, architecture, 0, 0, first];
        let mut loaded = call;
        let mut at = 0;
        while let Some(step) = program.get(at) {
            let code = u32::from(step.code);
            if code == BPF_RET | BPF_K {
                return Some(step.k);
            }
            let holds = match code & !BPF_JMP {
                _ if code == BPF_LD | BPF_W | BPF_ABS => {
                    loaded = data[step.k as usize / 4];
                    true
                }
                BPF_JEQ => loaded == step.k,
                BPF_JGE => loaded >= step.k,
                BPF_JSET => loaded & step.k != 0,
                _ => panic!("unknown instruction {code}"),
            };
            at += 1 + usize::from(if holds { step.jt } else { step.jf });
        }
        assert_eq!(at, program.len(), "a jump skips what follows");
        None
    }

    fn action_for(call: c_long, first: c_int) -> Option<u32> {
        let SeccompProgram(program) = SeccompProgram::compile(false);
        evaluate(&program, ARCHITECTURE, call as u32, first as u32)
    }

    #[test]
    fn a_clone_is_refused_if_any_of_its_flags_asks_for_a_namespace() {
        for flag in (0..32).map(|bit| 1 << bit) {
            let expected = if flag & NAMESPACE_FLAGS == 0 {
                ALLOWED
            } else {
                REFUSAL
            };
            assert_eq!(action_for(libc::SYS_clone, flag | libc::SIGCHLD), expected);
        }
    }

    #[test]
    fn only_the_listed_socket_families_are_allowed() {
        for family in 0..64 {
            let expected = if SOCKET_FAMILIES.contains(&family) {
                ALLOWED
            } else {
                REFUSAL
            };
            assert_eq!(action_for(libc::SYS_socket, family), expected);
            assert_eq!(action_for(libc::SYS_socketpair, family), expected);
            assert_eq!(action_for(libc::SYS_read, family), ALLOWED);
        }
    }

    #[test]
    fn every_call_of_another_architecture_kills() {
        let SeccompProgram(program) = SeccompProgram::compile(false);
        let i386 = u32::from(libc::EM_386) | 0x4000_0000;
        for call in 0..=FIRST_UNKNOWN_SYSCALL {
            let action = evaluate(&program, i386, call, 0);
            assert_eq!(action, Some(libc::SECCOMP_RET_KILL_PROCESS));
        }
    }

    #[test]
    fn exactly_the_listed_calls_are_answered() {
        for length in 0..=REFUSED.len() {
            let calls = &REFUSED[..length];
            let action = return_errno(libc::EPERM);
            let program = match_syscalls(calls, action);
            for call in 0..FIRST_UNKNOWN_SYSCALL {
                assert_eq!(
                    evaluate(&program, ARCHITECTURE, call, 0),
                    calls.contains(&call.into()).then_some(action),
                    "{call} of {calls:?}"
                );
            }
        }
    }
}
