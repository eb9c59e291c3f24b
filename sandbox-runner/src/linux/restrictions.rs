//! Says why a host refuses namespaces, and what to do about it. The kernel itself says only "not
//! permitted".

use std::fs;
use std::io;

use rustix::io::Errno;

use crate::linux::cgroup::parse_counter;
use crate::linux::setup_step::SetupStep;
use crate::protocol::SetupFailure;

/// The host's settings that can forbid namespaces. They are read in advance, because a half-built
/// sandbox cannot read them.
#[derive(Default)]
pub(crate) struct HostRestrictions {
    userns_disabled: bool,
    apparmor_restricts_userns: bool,
    /// This process's AppArmor profile, if it is being enforced.
    apparmor_profile: Option<String>,
    has_seccomp_filter: bool,
}

impl HostRestrictions {
    pub(crate) fn read() -> Self {
        let read = |path| {
            fs::read_to_string(path)
                .unwrap_or_default()
                .trim_end_matches(['\n', '\0'])
                .to_owned()
        };
        let label = read("/proc/self/attr/apparmor/current");
        Self {
            userns_disabled: read("/proc/sys/user/max_user_namespaces") == "0"
                || read("/proc/sys/kernel/unprivileged_userns_clone") == "0",
            apparmor_restricts_userns: read(
                "/proc/sys/kernel/apparmor_restrict_unprivileged_userns",
            ) == "1"
                && label == "unconfined",
            apparmor_profile: label.strip_suffix(" (enforce)").map(Into::into),
            has_seccomp_filter: parse_counter(&read("/proc/self/status"), "Seccomp:") == Some(2),
        }
    }

    pub(crate) fn explain(&self, step: SetupStep, error: io::Error) -> SetupFailure {
        let Some((why, remedy)) =
            Errno::from_io_error(&error).and_then(|errno| self.likely_cause(step, errno))
        else {
            return step.failed(error);
        };
        SetupFailure::Sandbox {
            cause: format!("namespaces are refused ({error}): {why}"),
            remedy: remedy.into(),
        }
    }

    fn likely_cause(&self, step: SetupStep, errno: Errno) -> Option<(String, &'static str)> {
        let creating = matches!(step, SetupStep::Start);
        if creating && (errno == Errno::NOSPC || (errno == Errno::PERM && self.userns_disabled)) {
            return Some((
                "the kernel's settings allow no more of them".into(),
                "Raise the sysctls user.max_user_namespaces and its neighbours, and set \
                 kernel.unprivileged_userns_clone to 1 where it exists.",
            ));
        }
        if ![Errno::PERM, Errno::ACCESS, Errno::NOSYS].contains(&errno) {
            return None;
        }
        // Seccomp refuses the creation of a namespace. AppArmor allows that, and refuses the steps
        // that follow.
        if self.has_seccomp_filter
            && errno != Errno::ACCESS
            && (creating || !self.apparmor_restricts_userns)
        {
            return matches!(step, SetupStep::Start | SetupStep::Root).then(|| {
                (
                    "the worker runs under a seccomp filter, such as Docker's default one".into(),
                    "Start the container with `--security-opt seccomp=deploy/seccomp.json \
                     --security-opt systempaths=unconfined`; under systemd, turn off \
                     RestrictNamespaces and SystemCallFilter.",
                )
            });
        }
        if self.apparmor_restricts_userns {
            return Some((
                "AppArmor restricts unprivileged user namespaces, as on Ubuntu 24.04 and later"
                    .into(),
                "Put the path of this program in deploy/apparmor/toolbus, copy that to \
                 /etc/apparmor.d/ and run `sudo apparmor_parser -r /etc/apparmor.d/toolbus`.",
            ));
        }
        if let Some(profile) = &self.apparmor_profile {
            return Some((
                format!("the worker runs under the AppArmor profile {profile}"),
                "Load deploy/apparmor/toolbus-container with apparmor_parser, and start the \
                 container with `--security-opt apparmor=toolbus-container`.",
            ));
        }
        creating.then(|| {
            (
                "a security module forbids them, or the worker is in a chroot".into(),
                "Allow this program to create user namespaces; the kernel's log names the denial.",
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_host_gets_its_own_remedy() {
        let ubuntu = HostRestrictions {
            apparmor_restricts_userns: true,
            ..HostRestrictions::default()
        };
        let docker = HostRestrictions {
            has_seccomp_filter: true,
            apparmor_profile: Some("docker-default".into()),
            ..HostRestrictions::default()
        };
        let disabled = HostRestrictions {
            userns_disabled: true,
            ..HostRestrictions::default()
        };
        for (host, step, errno, remedy) in [
            (
                &ubuntu,
                SetupStep::User,
                Errno::PERM,
                "/etc/apparmor.d/toolbus",
            ),
            (
                &ubuntu,
                SetupStep::Root,
                Errno::ACCESS,
                "/etc/apparmor.d/toolbus",
            ),
            (
                &ubuntu,
                SetupStep::Start,
                Errno::AGAIN,
                "more memory, processes",
            ),
            (
                &docker,
                SetupStep::Start,
                Errno::PERM,
                "seccomp=deploy/seccomp.json",
            ),
            (
                &docker,
                SetupStep::Root,
                Errno::ACCESS,
                "apparmor=toolbus-container",
            ),
            (&docker, SetupStep::User, Errno::PERM, "ordinary user"),
            (
                &disabled,
                SetupStep::Start,
                Errno::PERM,
                "unprivileged_userns_clone",
            ),
            (
                &HostRestrictions::default(),
                SetupStep::Start,
                Errno::NOSPC,
                "max_user_namespaces",
            ),
            (
                &HostRestrictions::default(),
                SetupStep::Start,
                Errno::PERM,
                "kernel's log",
            ),
        ] {
            let explained = host.explain(step, errno.into()).to_string();
            assert!(explained.contains(remedy), "{explained}");
        }
    }
}
