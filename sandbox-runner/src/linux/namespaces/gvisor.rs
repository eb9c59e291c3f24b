//! The `gvisor` tier: `runsc` runs the tool on a kernel of its own, inside a namespace sandbox
//! whose root it uses. So mounts, scratch space, limits and ending the process tree work as in the
//! `namespaces` tier, and `runsc` itself sees no more of the host than the tool.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;

use rustix::mount::{MountFlags, mount};
use serde_json::{Value, json};

use super::layout::{self, RUNSC, TOOL_DIR};
use super::mounts::{DetachedMount, MountKind};
use crate::command;
use crate::linux::sandbox::fork_ceiling;
use crate::linux::setup_step::SetupStep;
use crate::linux::sys;
use crate::protocol::{Role, RunEnd, SetupFailure, Spec};

const BUNDLE: &str = "/run/tool/gvisor";
const STATE: &str = "/run/tool/gvisor/state";
const STDIN: &str = "/run/tool/stdin";

/// On the host, gVisor has one process for each of the tool's, and about this many of its own.
pub(crate) const OWN_PROCESSES: u64 = 8;

/// Returns how many host threads gVisor may need for a tool with this process limit.
pub(crate) fn host_tasks(processes: u32) -> u32 {
    fork_ceiling(processes)
        .saturating_mul(4)
        .saturating_add(512)
}

/// Writes the OCI bundle for `runsc`. Call this from inside the new root, before it is made
/// read-only.
pub(super) fn write_bundle(spec: &Spec, requested: &[DetachedMount]) -> Result<(), SetupFailure> {
    let paths = layout::tool_paths();
    let tool = command::prepare(spec, &paths, Path::new("."))?;
    let text = |word: &OsStr| word.to_string_lossy().into_owned();
    let variables = tool
        .get_envs()
        .map(|(name, value)| format!("{}={}", text(name), text(value.unwrap_or_default())));

    let own = [
        &paths.home,
        Path::new("/dev/shm"),
        &paths.scratch,
        &paths.out,
    ];
    let writable_mounts = requested
        .iter()
        .filter(|source| source.kind == MountKind::Writable)
        .map(|source| source.target.as_path());
    let bind = |path: &Path| {
        json!({
            "type": "bind",
            "source": path,
            "destination": path,
            "options": ["rbind", "rw"],
        })
    };
    let mut mounts: Vec<Value> = own.into_iter().chain(writable_mounts).map(bind).collect();
    mounts.push(
        json!({"type": "tmpfs", "source": "tmpfs", "destination": BUNDLE, "options": ["ro"]}),
    );
    let arguments = command::with_channel_on_stdin(spec.role, &tool, Path::new(STDIN));
    let arguments: Value = arguments.iter().map(|word| text(word)).collect();
    let forks = fork_ceiling(spec.limits.processes);
    let config = json!({
        "ociVersion": "1.0.0",
        "hostname": "sandbox",
        // The root is read-only already, and `runsc` may not remount it.
        "root": {"path": "/", "readonly": false},
        "mounts": mounts,
        "process": {
            // A rootless `runsc` knows its one host user by this id. It has no capabilities.
            "user": {"uid": 0, "gid": 0},
            "capabilities": {},
            "noNewPrivileges": true,
            "cwd": TOOL_DIR,
            "args": arguments,
            "env": variables.collect::<Value>(),
            "rlimits": [{"type": "RLIMIT_NPROC", "soft": forks, "hard": forks}],
        },
        "linux": {
            "namespaces": [{"type": "pid"}, {"type": "mount"}, {"type": "ipc"}, {"type": "uts"}],
        },
    });
    let write = || {
        fs::metadata("/bin/sh").and_then(|_| fs::metadata(RUNSC))?;
        ["/sys", STATE]
            .into_iter()
            .try_for_each(fs::create_dir_all)?;
        mount(
            "tmpfs",
            STATE,
            "tmpfs",
            MountFlags::NOSUID | MountFlags::NODEV,
            c"size=4m",
        )?;
        fs::write(STDIN, &spec.stdin)?;
        fs::write(Path::new(BUNDLE).join("config.json"), config.to_string())
    };
    write().map_err(|error| SetupStep::Gvisor.failed(error))
}

pub(super) fn command(
    spec: &Spec,
    [stdin, stdout, stderr]: [OwnedFd; 3],
) -> Result<Command, SetupFailure> {
    // To `runsc`, the host's network is the sandbox's own network namespace, where the port
    // forwards listen.
    let network = if spec.doors.is_empty() {
        "--network=none"
    } else {
        "--network=host"
    };
    let channel = sys::channel()
        .try_clone_to_owned()
        .map_err(|error| SetupStep::Start.failed(error))?;
    let stdin = if spec.role == Role::Server {
        stdin
    } else {
        channel
    };
    let mut runsc = Command::new(RUNSC);
    // Newer releases would otherwise hide writes to the root in an overlay.
    runsc.args([
        "--rootless",
        "--ignore-cgroups",
        "--overlay2=none",
        network,
        "--root",
        STATE,
    ]);
    runsc
        .args(["run", "--bundle", BUNDLE, "tool"])
        .env_clear()
        .stdin(stdin)
        .stdout(stdout)
        .stderr(stderr);
    Ok(runsc)
}

/// `runsc` reports death by a signal as a shell would, with an exit code of 128 plus the signal.
pub(super) fn decode_signal_exit(end: RunEnd) -> RunEnd {
    match end {
        RunEnd::Exited(code @ 129..=192) => RunEnd::Signalled(code - 128),
        end => end,
    }
}
