//! Starts the tool's program, from inside the finished sandbox, with an environment made from nothing.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::fs::{Access, access};
use rustix::process::Pid;

use crate::protocol::{SetupFailure, Spec};
use crate::sandbox::Step;

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin";

/// Where a tier has put the things that every tool is given.
pub(crate) struct Layout {
    pub(crate) home: &'static str,
    pub(crate) scratch: &'static str,
    pub(crate) context: &'static str,
}

/// An error means that the program never ran.
pub(crate) fn spawn(spec: &Spec, layout: &Layout, [stdin, stdout, stderr]: [OwnedFd; 3]) -> Result<Pid, SetupFailure> {
    let refuse = |reason| SetupFailure::Command { reason };
    let (name, arguments) = spec.command.split_first().ok_or_else(|| refuse("it is empty".into()))?;
    if let Some((bad, _)) = spec.env.iter().find(|(name, _)| name.is_empty() || name.contains('=')) {
        return Err(refuse(format!("`{bad:.200}` is not a name for an environment variable")));
    }
    let environment = environment(spec, layout);
    let program = find(name, &environment["PATH"]).ok_or_else(|| {
        refuse(format!(
            "no program `{name:.200}` is on the sandbox's PATH ({:.1000})",
            environment["PATH"].to_string_lossy()
        ))
    })?;
    let mut command = Command::new(program);
    command.arg0(name).args(arguments).env_clear().envs(environment).stdin(stdin).stdout(stdout).stderr(stderr);
    command.spawn().map(|child| Pid::from_child(&child)).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::OutOfMemory if spec.limits.processes > 0 => Step::Start.failed(error),
        ErrorKind::ArgumentListTooLong => refuse(
            "its arguments and environment are too long: each may have 128 KiB; pass large values on stdin".into(),
        ),
        ErrorKind::NotFound => refuse(format!("`{name:.200}`, or the interpreter it names, is not in the sandbox")),
        _ => refuse(format!("`{name:.200}`: {error}")),
    })
}

fn environment<'a>(spec: &'a Spec, layout: &Layout) -> BTreeMap<&'a str, OsString> {
    let mut variables: BTreeMap<_, OsString> =
        [("PATH", SYSTEM_PATH.into()), ("HOME", layout.home.into()), ("LANG", "C.UTF-8".into())].into();
    variables.extend(spec.env.iter().map(|(name, value)| (name.as_str(), value.into())));
    let mut path = OsString::new();
    for runtime in &spec.runtime_dirs {
        path.push(runtime.join("bin"));
        path.push(":");
    }
    path.push(&variables["PATH"]);
    variables.extend([("PATH", path), ("TMPDIR", layout.scratch.into()), ("TOOLBUS_CONTEXT", layout.context.into())]);
    variables
}

/// Searching here lets the standard library use `posix_spawn`, which copies no page tables.
fn find(name: &str, path: &OsString) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(name.into());
    }
    let mut candidates = std::env::split_paths(path).map(|folder| PathBuf::from(".").join(folder).join(name));
    candidates.find(|file| file.is_file() && access(file, Access::EXEC_OK).is_ok())
}
