//! PostgreSQL, with the database `toolbus` and a superuser of that name: only a superuser may
//! create `vector`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::process::Command;

use rustix::process::{Signal, geteuid};

use super::{LaunchContext, RunningService, START_TIMEOUT, Service};
use crate::error::IoContext;
use crate::files;
use crate::launcher::{NOBODY, ProgramKind};
use crate::stack_dir::Endpoint;
use crate::{Result, SupervisedProcess};

const SETTINGS: [&str; 6] = [
    "listen_addresses=127.0.0.1",
    // A socket's path may have only 107 bytes.
    "unix_socket_directories=",
    "max_connections=400",
    "fsync=on",
    // Keep shared memory in the data directory, so that a killed server leaves nothing in /dev/shm.
    "dynamic_shared_memory_type=mmap",
    "timezone=UTC",
];

pub(crate) fn url(Endpoint { port, password }: &Endpoint) -> String {
    format!(
        "postgres://toolbus:{password}@127.0.0.1:{}/toolbus",
        port.number()
    )
}

pub(super) fn start(context: &LaunchContext, first_start: bool) -> Result<RunningService> {
    let data = context.stack_dir.data_dir(Service::Postgres);
    let endpoint = &context.settings.postgres;
    let port = format!("--port={}", endpoint.port.number());
    if first_start {
        initialise(context, &data)?;
    }
    let running = serve(context, endpoint, &data)?;
    if first_start {
        let createdb = launch(context, "createdb", |command| {
            command.args(["--host=127.0.0.1", &port, "--username=toolbus", "toolbus"]);
            command.env("PGPASSWORD", &endpoint.password);
        })?;
        createdb.wait_for_success(START_TIMEOUT)?;
    }
    Ok(running)
}

/// Copies the running server's files into the empty folder `data`, and starts another server on
/// them.
pub(crate) fn start_copy(
    context: &LaunchContext,
    endpoint: &Endpoint,
    data: &Path,
    is_standby: bool,
) -> Result<RunningService> {
    set_data_dir_owner(data)?;
    let backup = launch(context, "pg_basebackup", |command| {
        command
            .arg("--dbname")
            .arg(url(&context.settings.postgres))
            .arg("--pgdata")
            .arg(data);
        command
            .args(["--checkpoint=fast", "--no-sync"])
            .args(is_standby.then_some("--write-recovery-conf"));
    })?;
    backup.wait_for_success(START_TIMEOUT)?;
    serve(context, endpoint, data)
}

fn serve(context: &LaunchContext, endpoint: &Endpoint, data: &Path) -> Result<RunningService> {
    // No server runs here, but after a crash this file names a process id that may be somebody
    // else's by now.
    let pid_file = data.join("postmaster.pid");
    files::ignore_not_found(fs::remove_file(&pid_file)).path_context("remove", &pid_file)?;

    let port = format!("--port={}", endpoint.port.number());
    let server = launch(context, "postgres", |command| {
        command
            .arg("-D")
            .arg(data)
            .arg(port)
            .args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
    })?;
    context.wait_until_ready(&server, || pid_file_says_ready(&pid_file))?;
    // `SIGTERM` would wait for every client to leave.
    Ok(RunningService {
        server,
        companion: None,
        stop_signal: Signal::INT,
    })
}

/// PostgreSQL refuses a folder that is another user's, or that others can read.
fn set_data_dir_owner(data: &Path) -> Result<()> {
    fs::set_permissions(data, Permissions::from_mode(0o700)).path_context("make private", data)?;
    if geteuid().is_root() {
        chown(data, Some(NOBODY), Some(NOBODY)).path_context("give the user `nobody`", data)?;
    }
    Ok(())
}

fn initialise(context: &LaunchContext, data: &Path) -> Result<()> {
    set_data_dir_owner(data)?;
    let password_file = data.with_extension("password");
    files::write_private(&password_file, &context.settings.postgres.password)?;
    let initdb = launch(context, "initdb", |command| {
        command.args([
            "--username=toolbus",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            "--no-locale",
        ]);
        command
            .arg("--no-instructions")
            .arg("--pwfile")
            .arg(&password_file)
            .arg("--pgdata")
            .arg(data);
        // The password is random, so stretching it would only slow each connection down.
        command.args(["--set", "scram_iterations=16"]);
        // This spares `initdb` a search of the whole time zone database.
        command.env("TZ", "UTC");
    })?;
    initdb.wait_for_success(START_TIMEOUT)?;
    fs::remove_file(&password_file).path_context("remove", &password_file)
}

fn launch(
    context: &LaunchContext,
    program: &str,
    prepare: impl FnOnce(&mut Command),
) -> Result<SupervisedProcess> {
    let service = Service::Postgres;
    context.launch(
        ProgramKind::Postgres,
        program,
        &context.stack_dir.data_dir(service),
        &context.stack_dir.log_file(service.id()),
        prepare,
    )
}

/// Makes the same test as `pg_ctl`: the file's last line is the server's status.
fn pid_file_says_ready(pid_file: &Path) -> bool {
    fs::read(pid_file).is_ok_and(|text| text.trim_ascii_end().ends_with(b"\nready"))
}
