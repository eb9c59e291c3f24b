//! The seccomp filter: refuses the parts of the kernel that namespaces do not divide, or that no tool needs.

use std::collections::BTreeMap;
use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_int, c_long};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

#[rustfmt::skip]
const REFUSED: &[c_long] = &[
    // Changing the sandbox.
    libc::SYS_unshare, libc::SYS_setns, libc::SYS_mount, libc::SYS_umount2, libc::SYS_pivot_root, libc::SYS_chroot,
    libc::SYS_open_tree, libc::SYS_move_mount, libc::SYS_mount_setattr, libc::SYS_fsopen, libc::SYS_fsconfig,
    libc::SYS_fsmount, libc::SYS_fspick, libc::SYS_open_by_handle_at,
    // Reaching into another process.
    libc::SYS_ptrace, libc::SYS_process_vm_readv, libc::SYS_process_vm_writev, libc::SYS_pidfd_getfd, libc::SYS_kcmp,
    // Shared with the host, or a common start of kernel exploits.
    libc::SYS_keyctl, libc::SYS_add_key, libc::SYS_request_key, libc::SYS_bpf, libc::SYS_perf_event_open,
    libc::SYS_userfaultfd, libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register,
    libc::SYS_syslog, libc::SYS_fanotify_init, libc::SYS_quotactl,
    // Running the machine.
    libc::SYS_init_module, libc::SYS_finit_module, libc::SYS_delete_module, libc::SYS_kexec_load, libc::SYS_reboot,
    libc::SYS_swapon, libc::SYS_swapoff, libc::SYS_acct, libc::SYS_settimeofday, libc::SYS_clock_settime,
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

/// Others, such as `AF_VSOCK`, can lead out of a network namespace.
const SOCKET_FAMILIES: [c_int; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];

/// x32 calls have this bit set and the same architecture as x86-64, so they would match none of the numbers above.
const X32_BIT: u32 = 0x4000_0000;

pub(crate) struct Filter(BpfProgram);

impl Filter {
    pub(crate) fn compile() -> io::Result<Self> {
        Ok(Self([by_number(), by_argument().map_err(io::Error::other)?].concat()))
    }

    pub(crate) fn install(&self) -> io::Result<()> {
        seccompiler::apply_filter(&self.0).map_err(io::Error::other)
    }
}

/// Refuses calls by their number alone, and falls through for the rest. Written by hand because `seccompiler` has one
/// answer per filter and spends five instructions on a call, and every run pays the kernel to compile them.
fn by_number() -> BpfProgram {
    let op = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let fail = |errno: c_int| op(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | errno as u32, 0, 0);
    let mut program = vec![
        op(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0), // The call's number.
        op(BPF_JMP | BPF_JGE | BPF_K, X32_BIT, 1, 0),
        // A filter cannot read this call's flags. Told that it does not exist, the C library uses `clone`.
        op(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_clone3 as u32, 0, 1),
        fail(libc::ENOSYS),
    ];
    for (later, &call) in (0..REFUSED.len() as u8).rev().zip(REFUSED) {
        // A match skips the later comparisons and lands on the refusal; a miss of the last one skips the refusal.
        program.push(op(BPF_JMP | BPF_JEQ | BPF_K, call as u32, later, u8::from(later == 0)));
    }
    program.push(fail(libc::EPERM));
    program
}

/// Also kills a process that makes the calls of another architecture.
fn by_argument() -> Result<BpfProgram, BackendError> {
    let first_argument = |op, value: c_int| SeccompCondition::new(0, SeccompCmpArgLen::Dword, op, value as u64);
    let has_flag = |flag: c_int| SeccompRule::new(vec![first_argument(SeccompCmpOp::MaskedEq(flag as u64), flag)?]);
    let other_family = SOCKET_FAMILIES.into_iter().map(|family| first_argument(SeccompCmpOp::Ne, family));
    let other_family = SeccompRule::new(other_family.collect::<Result<_, _>>()?)?;

    let rules = BTreeMap::from([
        (libc::SYS_clone, NAMESPACE_FLAGS.into_iter().map(has_flag).collect::<Result<_, _>>()?),
        (libc::SYS_socket, vec![other_family.clone()]),
        (libc::SYS_socketpair, vec![other_family]),
    ]);
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    SeccompFilter::new(rules, SeccompAction::Allow, refuse, std::env::consts::ARCH.try_into()?)?.try_into()
}
