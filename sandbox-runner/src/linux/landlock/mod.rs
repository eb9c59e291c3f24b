//! The `landlock` tier, for hosts that refuse user namespaces. The tool shares the host's file tree
//! and process list.
//!
//! Landlock decides what it can open, a seccomp filter refuses what Landlock does not cover, and
//! init decides the few system calls that depend on their target. A spec that none of those can
//! confine is refused.

mod broker;
mod filter;
pub(crate) mod session;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use landlock::ABI;
use rustix::fs::{CWD, Mode};
use rustix::process::{Pid, Resource, getpid, set_child_subreaper, setpgid, setsid, umask};
use rustix::thread::CapabilitySet;

use crate::command;
use crate::folder::{self, RunFolder};
use crate::linux::confine::files::{self, LandlockRules, PathAccess};
use crate::linux::confine::identity::Identity;
use crate::linux::confine::privileges;
use crate::linux::host::{self, DEVICES, mount_failure, open_path};
use crate::linux::packet;
use crate::linux::sandbox::{InitEvent, LaunchRequest, Sandbox, fork_ceiling};
use crate::linux::setup_step::SetupStep;
use crate::linux::sys::{self, ForkOptions};
use crate::protocol::{BootInstant, RunEnd, SetupFailure, Spec};

/// Files that programs read to learn about the machine and their user. The rest of `/proc` stays
/// hidden, because it describes other processes.
const HOST_INFO_PATHS: [&str; 6] = [
    "/proc/cpuinfo",
    "/proc/meminfo",
    "/proc/stat",
    "/sys/devices/system/cpu",
    "/etc/passwd",
    "/etc/group",
];
/// How many tasks the tool's user may gain elsewhere during a run before the tool's forks fail.
const OTHER_TASKS_HEADROOM: u64 = 2048;

/// Starts a sandbox. An error means that the tool never ran, and that no process is left.
pub(crate) fn launch(
    request: &LaunchRequest,
    stdio: [OwnedFd; 3],
    newest_version: u8,
) -> Result<Sandbox, SetupFailure> {
    let LaunchRequest {
        host,
        spec,
        cgroup_join,
        ..
    } = request;
    check_confinable(spec)?;
    let version =
        ABI::from(sys::landlock_version().min(newest_version.into())).min(files::NEWEST_ABI);
    if version == ABI::Unsupported {
        return Err(SetupStep::Landlock.failed(files::unsupported_error()));
    }
    let folder = RunFolder::create(&host.work_dir, spec, host.identity == Identity::Nobody);
    let folder = folder.map_err(|error| SetupStep::Scratch.failed(error))?;
    let start = || {
        // We adopt whatever outlives init, so having no children means that the tool's whole
        // process tree has ended.
        set_child_subreaper(Some(getpid()))?;
        let (events, inner) = packet::pair()?;
        let keep = stdio.iter().chain([&inner]).map(AsRawFd::as_raw_fd);
        let keep = keep
            .chain(cgroup_join.tasks_files().iter().map(AsRawFd::as_raw_fd))
            .collect();
        let init = Init {
            request,
            folder: &folder,
            events: inner.as_fd(),
            version,
        };
        let init = sys::fork(
            ForkOptions {
                namespaces: 0,
                cgroup: cgroup_join.clone_target(),
                keep,
            },
            || init.run(stdio),
        )?;
        io::Result::Ok((init, events))
    };
    let (init, events) = start().map_err(|error| SetupStep::Start.failed(error))?;
    Ok(Sandbox {
        init,
        events,
        host_folder: Some(folder),
    })
}

fn check_confinable(spec: &Spec) -> Result<(), SetupFailure> {
    let within_writable = |path: &Path| {
        spec.mounts
            .iter()
            .any(|outer| outer.writable && path.starts_with(&outer.path))
    };
    let what = if !spec.doors.is_empty() {
        "confine a tool's network"
    } else if spec.image_dir.is_some() {
        "show a tool an image"
    } else if spec
        .mounts
        .iter()
        .any(|mount| !mount.writable && within_writable(&mount.path))
    {
        "keep a mount read-only inside a writable one"
    } else {
        return Ok(());
    };
    Err(needs_namespaces(
        format!("the tier `landlock` cannot {what}"),
        "",
    ))
}

fn needs_namespaces(cause: String, or_else: &str) -> SetupFailure {
    let remedy = format!(
        "Run this tool on a worker with the tier `namespaces`; `toolbus doctor` says how.{or_else}"
    );
    SetupFailure::Sandbox { cause, remedy }
}

/// The leader of the tool's session. It runs as the tool's user, but without the tool's
/// restrictions.
struct Init<'a> {
    request: &'a LaunchRequest<'a>,
    folder: &'a RunFolder,
    events: BorrowedFd<'a>,
    version: ABI,
}

impl Init<'_> {
    fn run(&self, stdio: [OwnedFd; 3]) {
        match self.start(stdio) {
            Ok((tool, listener, writable)) => broker::serve(tool, listener, &writable, self.events),
            Err(failure) => self.report_failure(failure),
        }
    }

    fn report_failure(&self, failure: SetupFailure) {
        let _ = InitEvent::Ended(RunEnd::NotStarted(failure)).send(self.events, &[]);
    }

    /// Starts the tool. Returns its process id, the descriptor for its seccomp notifications, and
    /// the real paths that it may write beneath.
    fn start(&self, stdio: [OwnedFd; 3]) -> Result<(Pid, OwnedFd, Vec<PathBuf>), SetupFailure> {
        let LaunchRequest {
            host, cgroup_join, ..
        } = self.request;
        cgroup_join
            .join()
            .map_err(|error| SetupStep::Cgroup.failed(error))?;
        detach().map_err(|error| SetupStep::Start.failed(error))?;
        // While we are still the worker's user, who can reach them.
        let grants = self.open_grants()?;
        let descriptors = [
            Path::new("/proc"),
            &self.folder.writable(),
            &self.folder.tool_paths().out,
        ]
        .map(|path| folder::open(CWD, path));
        let descriptors = descriptors
            .into_iter()
            .collect::<Result<Vec<_>, _>>()
            .map_err(|error| SetupStep::Scratch.failed(error))?;
        let writable = grants
            .iter()
            .filter(|(_, grant)| matches!(grant, PathAccess::Write));
        let writable = writable
            .filter_map(|(opened, _)| host::real_path(opened).ok())
            .collect();
        let grants: Vec<_> = grants
            .iter()
            .map(|(opened, grant)| (opened.as_fd(), *grant))
            .collect();

        host.identity
            .assume_on_host()
            .map_err(|error| SetupStep::User.failed(error))?;
        let dropped = self
            .apply_rlimits()
            .and_then(|()| privileges::drop_all_but(CapabilitySet::empty()));
        dropped.map_err(|error| SetupStep::Privileges.failed(error))?;
        self.check_reachable()?;

        let started = |error| SetupStep::Start.failed(error);
        sys::relay_termination().map_err(started)?;
        let (ours, theirs) = packet::pair().map_err(started)?;
        let keep = stdio
            .iter()
            .chain(&descriptors)
            .chain([&theirs])
            .map(AsRawFd::as_raw_fd);
        let keep = keep
            .chain(grants.iter().map(|(opened, _)| opened.as_raw_fd()))
            .chain([self.events.as_raw_fd()]);
        let tool = sys::fork(
            ForkOptions {
                keep: keep.collect(),
                ..ForkOptions::default()
            },
            || {
                let Err(failure) = self.exec_tool(&grants, &descriptors, &theirs, stdio);
                self.report_failure(failure);
            },
        );
        drop(theirs);
        let tool = tool.map_err(started)?;
        // If no descriptor arrives, the tool's process has already reported what went wrong.
        let listener = packet::receive(&ours).and_then(|mut packet| packet.descriptors.pop());
        Ok((
            tool,
            listener
                .ok_or_else(|| SetupStep::Seccomp.failed("the tool's process gave no answer"))?,
            writable,
        ))
    }

    fn exec_tool(
        &self,
        grants: &[(BorrowedFd, PathAccess)],
        descriptors: &[OwnedFd],
        to_init: &OwnedFd,
        [stdin, stdout, stderr]: [OwnedFd; 3],
    ) -> Result<std::convert::Infallible, SetupFailure> {
        let LaunchRequest { host, spec, .. } = self.request;
        let start_in = spec.files_dir.as_ref().unwrap_or(&self.folder.path);
        let mut tool = command::prepare(spec, &self.folder.tool_paths(), start_in)?;
        // So that `kill(0, ..)` misses init.
        setpgid(None, None).map_err(|error| SetupStep::Start.failed(error))?;
        LandlockRules::new(grants, self.version)
            .and_then(LandlockRules::enforce)
            .map_err(|error| SetupStep::Landlock.failed(error))?;
        let listener = host
            .filter
            .install()
            .and_then(|()| filter::install(self.version));
        let listener = listener.map_err(|error| SetupStep::Seccomp.failed(error))?;
        packet::send(to_init, b"l", &[listener.as_fd()])
            .map_err(|error| SetupStep::Start.failed(error))?;
        if BootInstant::now() >= spec.lease_until {
            return Err(SetupFailure::LeaseLapsed);
        }
        let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        InitEvent::Starting
            .send(self.events, &descriptors)
            .map_err(|error| SetupStep::Start.failed(error))?;
        Err(command::explain_spawn_error(
            spec,
            tool.current_dir(start_in)
                .stdin(stdin)
                .stdout(stdout)
                .stderr(stderr)
                .exec(),
        ))
    }

    fn open_grants(&self) -> Result<Vec<(OwnedFd, PathAccess)>, SetupFailure> {
        let LaunchRequest { host, spec, .. } = self.request;
        let system = host
            .system
            .mounts
            .iter()
            .map(|(path, _)| path.as_path())
            .chain(HOST_INFO_PATHS.map(Path::new));
        let system = system
            .map(|path| (path, PathAccess::Read))
            .chain(DEVICES.map(|path| (Path::new(path), PathAccess::Devices)));
        let mut grants: Vec<_> = system
            .filter_map(|(path, grant)| Some((open_path(path).ok()?, grant)))
            .collect();
        let writable = self.folder.writable();
        for (path, grant) in self
            .own_folders()
            .map(|path| (path, PathAccess::Read))
            .chain([(&writable, PathAccess::Write)])
        {
            grants.push((
                open_path(path).map_err(|error| mount_failure(path, error))?,
                grant,
            ));
        }
        for mount in &spec.mounts {
            let opened = host::open_mount(mount, &spec.allow_paths)
                .map_err(|error| mount_failure(&mount.path, error))?;
            grants.push((
                opened,
                if mount.writable {
                    PathAccess::Write
                } else {
                    PathAccess::Read
                },
            ));
        }
        Ok(grants)
    }

    fn own_folders(&self) -> impl Iterator<Item = &PathBuf> {
        let spec = self.request.spec;
        [&self.folder.path]
            .into_iter()
            .chain(&spec.files_dir)
            .chain(&spec.host_dir)
            .chain(&spec.inputs_dir)
            .chain(&spec.runtime_dirs)
    }

    /// The tool has no root of its own, so its user must be able to reach each of its folders by
    /// the host's path.
    fn check_reachable(&self) -> Result<(), SetupFailure> {
        if let Some(hidden) = self
            .own_folders()
            .find(|path| host::check_usable(path, true, false).is_err())
        {
            let cause = format!(
                "the tool's user (65534 if the worker is root) cannot reach {}",
                hidden.display()
            );
            let or_else =
                " Or run the worker as an ordinary user, or move its TMPDIR and TOOLBUS_CACHE_DIR.";
            return Err(needs_namespaces(cause, or_else));
        }
        let mut mounts = self.request.spec.mounts.iter();
        mounts.try_for_each(|mount| {
            host::check_usable(&mount.path, mount.path.is_dir(), mount.writable)
        })
    }

    /// Sets resource limits that bound what a tool can do between two polls.
    fn apply_rlimits(&self) -> io::Result<()> {
        let LaunchRequest {
            spec, has_cgroup, ..
        } = self.request;
        if !spec.mounts.iter().any(|mount| mount.writable) {
            privileges::lower_limit(
                Resource::Fsize,
                spec.limits.scratch_bytes.saturating_add(4096),
            )?;
        }
        // Without a user namespace the limit counts all of the user's tasks. The host's total is an
        // upper bound on those.
        let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
        let tasks = load
            .split(['/', ' '])
            .nth(4)
            .and_then(|tasks| tasks.parse::<u64>().ok())
            .filter(|_| !has_cgroup);
        let ceiling = u64::from(fork_ceiling(spec.limits.processes)) + OTHER_TASKS_HEADROOM;
        tasks.map_or(Ok(()), |tasks| {
            privileges::lower_limit(Resource::Nproc, tasks + ceiling)
        })
    }
}

fn detach() -> io::Result<()> {
    setsid()?;
    set_child_subreaper(Some(getpid()))?;
    umask(Mode::from_raw_mode(0o022));
    fs::write("/proc/self/oom_score_adj", "1000")
}
