//! Builds the command that starts a tool's program. The tool inherits nothing from the worker's
//! environment.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{Access, access};

use crate::protocol::{Role, SetupFailure, Spec};

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin";

/// The paths at which a tier provides the folders and the context file that every tool gets.
pub(crate) struct ToolPaths {
    /// Where the spec's `host_dir` is, if that is not at its own path.
    pub(crate) moved_host: Option<&'static str>,
    pub(crate) home: PathBuf,
    pub(crate) scratch: PathBuf,
    pub(crate) out: PathBuf,
    pub(crate) context: PathBuf,
}

/// Builds the tool's command. Call this from where the tool will start, because it looks the
/// program up from there.
pub(crate) fn prepare(
    spec: &Spec,
    paths: &ToolPaths,
    start_in: &Path,
) -> Result<Command, SetupFailure> {
    let (name, arguments) = spec
        .command
        .split_first()
        .ok_or_else(|| command_failure("it is empty".into()))?;
    if let Some((bad, _)) = spec
        .env
        .iter()
        .find(|(name, _)| name.is_empty() || name.contains('='))
    {
        return Err(command_failure(format!(
            "`{bad:.200}` is not a name for an environment variable"
        )));
    }
    let environment = environment(spec, paths);
    let program = find_program(name, &environment["PATH"], start_in).ok_or_else(|| {
        command_failure(format!(
            "no program `{name:.200}` is on the sandbox's PATH ({:.1000}); a tool's own file \
             is written `./{name:.200}`",
            environment["PATH"].to_string_lossy()
        ))
    })?;
    let as_seen_inside = |argument: &String| {
        let moved = spec
            .host_dir
            .as_ref()
            .zip(paths.moved_host)
            .and_then(|(host, moved)| {
                Some(Path::new(moved).join(Path::new(argument).strip_prefix(host).ok()?))
            });
        moved.unwrap_or_else(|| argument.into())
    };
    let mut command = Command::new(program);
    command
        .arg0(name)
        .args(arguments.iter().map(as_seen_inside))
        .env_clear()
        .envs(environment);
    Ok(command)
}

/// Returns the arguments that start `command` where only three descriptors can be passed.
///
/// The channel arrives as stdin. A shell moves it to descriptor 3 and opens the file `stdin` in its
/// place, without interpreting any of the command. A server has no channel, so it is started
/// directly.
pub(crate) fn with_channel_on_stdin(role: Role, command: &Command, stdin: &Path) -> Vec<OsString> {
    if role == Role::Server {
        return [command.get_program()]
            .into_iter()
            .chain(command.get_args())
            .map(Into::into)
            .collect();
    }
    let shell = ["/bin/sh", "-c", r#"exec "$@" 3<&0 <"$0""#].map(OsString::from);
    let rest = [stdin.as_os_str(), command.get_program()]
        .into_iter()
        .chain(command.get_args());
    shell.into_iter().chain(rest.map(Into::into)).collect()
}

/// Turns an error from starting the program into a failure that says why it never ran.
pub(crate) fn explain_spawn_error(spec: &Spec, error: io::Error) -> SetupFailure {
    let name = spec.command.first().map_or("", String::as_str);
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::OutOfMemory => SetupFailure::Sandbox {
            cause: format!("starting the tool failed: {error}"),
            remedy: "Give the worker more memory or processes.".into(),
        },
        ErrorKind::ArgumentListTooLong => command_failure(
            "its arguments and environment are too long: each may have 128 KiB; pass large \
             values on stdin"
                .into(),
        ),
        ErrorKind::NotFound => command_failure(format!(
            "`{name:.200}`, or the interpreter it names, is not in the sandbox"
        )),
        _ => command_failure(format!("`{name:.200}`: {error}")),
    }
}

fn command_failure(reason: String) -> SetupFailure {
    SetupFailure::Command { reason }
}

fn environment<'a>(spec: &'a Spec, paths: &ToolPaths) -> BTreeMap<&'a str, OsString> {
    let mut variables: BTreeMap<_, OsString> = [
        ("PATH", SYSTEM_PATH.into()),
        ("HOME", paths.home.clone().into()),
        ("LANG", "C.UTF-8".into()),
    ]
    .into();
    variables.extend(
        spec.env
            .iter()
            .map(|(name, value)| (name.as_str(), value.into())),
    );
    let mut path = OsString::new();
    for runtime in &spec.runtime_dirs {
        path.push(runtime.join("bin"));
        path.push(":");
    }
    path.push(&variables["PATH"]);
    variables.insert("PATH", path);
    let own = [
        ("TMPDIR", &paths.scratch),
        ("TOOLBUS_CONTEXT", &paths.context),
        ("TOOLBUS_OUT", &paths.out),
    ];
    variables.extend(own.map(|(name, path)| (name, path.into())));
    variables
}

/// Looks `name` up in `path`. Searching here lets the standard library use `posix_spawn`, which
/// copies no page tables.
fn find_program(name: &str, path: &OsString, start_in: &Path) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(name.into());
    }
    let mut candidates = std::env::split_paths(path).map(|folder| start_in.join(folder).join(name));
    candidates.find(|file| file.is_file() && access(file, Access::EXEC_OK).is_ok())
}
