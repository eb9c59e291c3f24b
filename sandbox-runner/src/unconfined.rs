//! The `none` tier: a thread of the worker runs the tool as a plain process group. It enforces the
//! timeout, the lease and the sizes of output and scratch, and nothing else.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use rustix::fs::CWD;
use rustix::process::{Pid, Signal, geteuid, kill_process_group};

use crate::folder::{self, RunFolder};
use crate::protocol::{
    BootInstant, Control, Enforcement, Limit, Report, Reuse, RunEnd, STDERR_TAIL_BYTES,
    SetupFailure, Spec,
};
use crate::{NOBODY, command};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) fn start(
    work_dir: &Path,
    socket: UnixStream,
    channel: UnixStream,
    handed: Vec<OwnedFd>,
) -> io::Result<()> {
    let work_dir = work_dir.to_owned();
    socket.set_read_timeout(Some(POLL_INTERVAL))?;
    let serve = move || {
        let mut link = WorkerLink {
            socket,
            received: Vec::new(),
        };
        let spec = loop {
            match Spec::decode_next(&mut link.received) {
                Some(spec) => break spec,
                None if link.receive() => {}
                None => return,
            }
        };
        let report = spec.and_then(|spec| run(&spec, &work_dir, &mut link, channel, handed));
        let report =
            report.unwrap_or_else(|failure| Report::not_started(failure, Enforcement::Nothing));
        let _ = link
            .socket
            .write_all(&report.encode())
            .and_then(|()| link.socket.shutdown(Shutdown::Write));
        // Closing with a control unread would reset the connection under the worker.
        while link.receive() {}
    };
    std::thread::Builder::new()
        .name("unconfined".into())
        .spawn(serve)
        .map(drop)
}

struct WorkerLink {
    socket: UnixStream,
    received: Vec<u8>,
}

impl WorkerLink {
    /// Waits briefly for more bytes. Returns false once the worker has closed its end.
    fn receive(&mut self) -> bool {
        let mut chunk = [0; 64 * 1024];
        match self.socket.read(&mut chunk) {
            Ok(length) => {
                self.received.extend_from_slice(&chunk[..length]);
                length > 0
            }
            Err(error) => matches!(
                error.kind(),
                ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted
            ),
        }
    }
}

fn run(
    spec: &Spec,
    work_dir: &Path,
    link: &mut WorkerLink,
    channel: UnixStream,
    handed: Vec<OwnedFd>,
) -> Result<Report, SetupFailure> {
    let refuse = |cause: String, remedy: &str| SetupFailure::Sandbox {
        cause,
        remedy: remedy.into(),
    };
    if spec.image_dir.is_some() || !spec.doors.is_empty() {
        let cause = "the tier `none` has neither images nor a proxy".into();
        return Err(refuse(
            cause,
            "Run this tool on a Linux worker with the tier `namespaces`.",
        ));
    }
    let is_root = geteuid().is_root();
    let prepare = || {
        let folder = RunFolder::create(work_dir, spec, is_root)?;
        fs::write(folder.path.join("stdin"), &spec.stdin)?;
        fs::set_permissions(folder.path.join("stdin"), fs::Permissions::from_mode(0o644))?;
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| folder.path.join(name));
        let streams = [File::create_new(stdout)?, File::create_new(stderr)?];
        let whole = folder::open(CWD, folder.writable())?;
        let out = folder::open(CWD, folder.tool_paths().out)?;
        io::Result::Ok((
            folder,
            [streams[0].try_clone()?, streams[1].try_clone()?],
            streams,
            whole,
            out,
        ))
    };
    let (folder, [tool_stdout, tool_stderr], [stdout, stderr], whole, out) =
        prepare().map_err(|error| {
            refuse(
                format!("making the run's folder failed: {error}"),
                "Check $TMPDIR.",
            )
        })?;

    let start_in = spec.files_dir.as_ref().unwrap_or(&folder.path);
    let tool = command::prepare(spec, &folder.tool_paths(), start_in)?;
    let words = command::with_channel_on_stdin(spec.role, &tool, &folder.path.join("stdin"));
    let mut shell = Command::new(&words[0]);
    shell.args(&words[1..]).env_clear().envs(
        tool.get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    let [stdin, tool_stdout] = handed
        .try_into()
        .unwrap_or([channel.into(), tool_stdout.into()]);
    shell
        .current_dir(start_in)
        .process_group(0)
        .stdin::<OwnedFd>(stdin)
        .stdout(tool_stdout)
        .stderr(tool_stderr);
    if is_root {
        shell.uid(NOBODY).gid(NOBODY);
    }
    if BootInstant::now() >= spec.lease_until {
        return Err(SetupFailure::LeaseLapsed);
    }
    let mut child = shell
        .spawn()
        .map_err(|error| command::explain_spawn_error(spec, error))?;
    // The command would otherwise keep a server's stdout open.
    drop(shell);

    let length = |file: &File| file.metadata().map_or(0, |about| about.len());
    let exceeded_limit = || {
        let is_full = folder::exceeds_size(
            whole.as_fd(),
            spec.limits.scratch_bytes.saturating_sub(length(&stderr)),
        );
        let is_full = is_full || length(&stderr) > spec.limits.scratch_bytes;
        (length(&stdout) > spec.limits.stdout_bytes)
            .then_some(Limit::Stdout)
            .or(is_full.then_some(Limit::Scratch))
    };
    let end = watch(spec, &mut child, link, exceeded_limit);
    let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
    let _ = child.wait();
    let read = |mut file: &File, from: u64, max: u64| {
        let mut bytes = Vec::new();
        let _ = file
            .seek(SeekFrom::Start(from))
            .and_then(|_| file.take(max).read_to_end(&mut bytes));
        bytes
    };
    let tail = STDERR_TAIL_BYTES as u64;
    let mut report = Report {
        end: exceeded_limit().map_or(end, RunEnd::OverLimit),
        stdout: read(&stdout, 0, spec.limits.stdout_bytes),
        stderr_tail: read(&stderr, length(&stderr).saturating_sub(tail), tail),
        out_files: Vec::new(),
        cpu: Duration::ZERO,
        memory_peak_bytes: 0,
        enforcement: Enforcement::Nothing,
        reuse: Reuse::default(),
    };
    folder::add_out_files(&mut report, out.as_fd(), spec.limits.out_bytes);
    Ok(report)
}

fn watch(
    spec: &Spec,
    child: &mut Child,
    link: &mut WorkerLink,
    exceeded_limit: impl Fn() -> Option<Limit>,
) -> RunEnd {
    let deadline = BootInstant::now() + spec.limits.wall_time;
    let mut lease_until = spec.lease_until;
    while link.receive() {
        while let Some(control) = Control::decode_next(&mut link.received) {
            let Control::ExtendLease(until) = control else {
                return RunEnd::Killed;
            };
            lease_until = lease_until.max(until);
        }
        if let Ok(Some(status)) = child.try_wait() {
            return status.code().map_or(
                RunEnd::Signalled(status.signal().unwrap_or_default()),
                RunEnd::Exited,
            );
        }
        if let Some(limit) = exceeded_limit() {
            return RunEnd::OverLimit(limit);
        }
        if BootInstant::now() >= deadline.min(lease_until) {
            return if deadline <= lease_until {
                RunEnd::TimedOut
            } else {
                RunEnd::LeaseLapsed
            };
        }
    }
    RunEnd::Killed
}
