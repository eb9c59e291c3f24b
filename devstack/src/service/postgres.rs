//! PostgreSQL, with the database `toolbus` and a superuser of that name: only a superuser may
//! create `vector`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::process::Command;

use rustix::process::{Signal, geteuid};

use super::{LaunchContext, RunningService, START_TIMEOUT, Service};
use crate::error::IoContext;
use crate::home::{self, Endpoint};
use crate::launcher::{NOBODY, ProgramKind};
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

pub(super) fn start(site: &LaunchContext, first_start: bool) -> Result<RunningService> {
    let data = site.stack_dir.data_dir(Service::Postgres);
    let endpoint = &site.settings.postgres;
    let port = format!("--port={}", endpoint.port.number());
    if first_start {
        initialise(site, &data)?;
    }
    let running = serve(site, endpoint, &data)?;
    if first_start {
        let createdb = launch(site, "createdb", |command| {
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
    site: &LaunchContext,
    endpoint: &Endpoint,
    data: &Path,
    is_standby: bool,
) -> Result<RunningService> {
    set_data_dir_owner(data)?;
    let backup = launch(site, "pg_basebackup", |command| {
        command
            .arg("--dbname")
            .arg(url(&site.settings.postgres))
            .arg("--pgdata")
            .arg(data);
        command
            .args(["--checkpoint=fast", "--no-sync"])
            .args(is_standby.then_some("--write-recovery-conf"));
    })?;
    backup.wait_for_success(START_TIMEOUT)?;
    serve(site, endpoint, data)
}

fn serve(site: &LaunchContext, endpoint: &Endpoint, data: &Path) -> Result<RunningService> {
    // No server runs here, but after a crash this file names a process id that may be somebody
    // else's by now.
    let pid_file = data.join("postmaster.pid");
    home::ignore_not_found(fs::remove_file(&pid_file)).path_context("remove", &pid_file)?;

    let port = format!("--port={}", endpoint.port.number());
    let server = launch(site, "postgres", |command| {
        command
            .arg("-D")
            .arg(data)
            .arg(port)
            .args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
    })?;
    site.wait_until_ready(&server, || pid_file_says_ready(&pid_file))?;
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

fn initialise(site: &LaunchContext, data: &Path) -> Result<()> {
    set_data_dir_owner(data)?;
    let password_file = data.with_extension("password");
    home::write_private(&password_file, &site.settings.postgres.password)?;
    let initdb = launch(site, "initdb", |command| {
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
    site: &LaunchContext,
    program: &str,
    prepare: impl FnOnce(&mut Command),
) -> Result<SupervisedProcess> {
    let service = Service::Postgres;
    site.launch(
        ProgramKind::Postgres,
        program,
        &site.stack_dir.data_dir(service),
        &site.stack_dir.log_file(service.id()),
        prepare,
    )
}

/// Makes the same test as `pg_ctl`: the file's last line is the server's status.
fn pid_file_says_ready(pid_file: &Path) -> bool {
    fs::read(pid_file).is_ok_and(|text| text.trim_ascii_end().ends_with(b"\nready"))
}
