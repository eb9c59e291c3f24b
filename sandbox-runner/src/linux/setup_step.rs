//! The steps of building a sandbox, each with the remedy to suggest when it fails.

use std::fmt::Display;

use crate::protocol::SetupFailure;

/// A stage of the set-up that the host can refuse.
#[derive(Clone, Copy)]
pub(crate) enum SetupStep {
    Start,
    Cgroup,
    User,
    Root,
    Proc,
    Privileges,
    Landlock,
    Seccomp,
    Scratch,
    PortForwards,
    Gvisor,
}

impl SetupStep {
    pub(crate) fn failed(self, error: impl Display) -> SetupFailure {
        const KERNEL: &str =
            "Run the worker on Linux 5.15 or later, and look in the kernel's log for a denial.";
        let (doing, remedy) = match self {
            Self::Start => (
                "starting a process",
                "Give the worker more memory, processes or open files.",
            ),
            Self::Cgroup => (
                "making the run's cgroup",
                "Let the worker write beneath its own cgroup, and restart it.",
            ),
            Self::User => (
                "switching to the tool's user",
                "Run the worker as an ordinary user, or as a root that may become user and \
                 group 65534.",
            ),
            Self::Root => ("building the new root", KERNEL),
            Self::Proc => (
                "mounting /proc",
                "The kernel refuses while parts of the worker's /proc are masked. In Docker, \
                 add `--security-opt systempaths=unconfined`; under systemd, turn off \
                 ProtectKernelTunables, ProtectKernelLogs and ProtectHostname.",
            ),
            Self::Privileges => ("giving up privileges", KERNEL),
            Self::Landlock => (
                "applying Landlock",
                "Run the worker on Linux 5.15 or later, with `landlock` among the security \
                 modules (`lsm=` at boot).",
            ),
            Self::Seccomp => ("installing the seccomp filter", KERNEL),
            Self::Scratch => (
                "making the run's folder",
                "Give the worker a $TMPDIR that it can write to, and that user 65534 can \
                 reach if the worker is root.",
            ),
            Self::PortForwards => ("opening the ports of the tool's network", KERNEL),
            Self::Gvisor => (
                "preparing gVisor",
                "Install runsc, and give the tool a /bin/sh.",
            ),
        };
        SetupFailure::Sandbox {
            cause: format!("{doing} failed: {error}"),
            remedy: remedy.into(),
        }
    }
}
