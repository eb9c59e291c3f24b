//! Starts one service and waits until it is ready. This module never decides when to start or stop
//! it.

pub(crate) mod postgres;
pub(crate) mod rabbitmq;
pub(crate) mod redis;

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, fs};

use rustix::process::Signal;

use crate::error::IoContext;
use crate::files;
use crate::launcher::ProgramKind;
use crate::stack_dir::{Settings, StackDir};
use crate::{Error, Port, Result, Service, SupervisedProcess, wait};

/// This is generous, because a busy machine may be recovering a large database.
const START_TIMEOUT: Duration = Duration::from_secs(180);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// Starts a service, and returns once it answers.
pub(crate) fn start(service: Service, context: &LaunchContext) -> Result<RunningService> {
    // Until a first start has succeeded, the data holds nothing of value and may be half
    // created, so start again from nothing.
    let data = context.stack_dir.data_dir(service);
    let unfinished = data.with_extension("unfinished");
    let first_start = unfinished.exists() || !data.exists();
    if first_start {
        files::write_private(&unfinished, "")?;
        files::ignore_not_found(fs::remove_dir_all(&data)).path_context("remove", &data)?;
        files::create_private_dir(&data)?;
    }
    let running = match service {
        Service::RabbitMq => rabbitmq::start(context),
        Service::Postgres => postgres::start(context, first_start),
        Service::Redis => redis::start(context),
    }?;
    if first_start {
        // Sync the removal, or a power cut could bring the marker back and have real data
        // deleted.
        let synced = fs::remove_file(&unfinished)
            .and_then(|()| fs::File::open(context.stack_dir.services_dir())?.sync_all());
        synced.path_context("remove", &unfinished)?;
    }
    Ok(running)
}

/// The processes of a service that has become ready. Dropping it kills them.
pub(crate) struct RunningService {
    server: SupervisedProcess,
    companion: Option<SupervisedProcess>,
    stop_signal: Signal,
}

impl RunningService {
    pub(crate) fn has_crashed(&self) -> bool {
        self.companion
            .iter()
            .chain([&self.server])
            .any(|process| process.try_wait().is_some())
    }

    pub(crate) fn stop(self, grace: Duration) {
        self.server.stop_with(self.stop_signal, grace);
    }

    pub(crate) fn kill(self) {
        self.server.stop_with(Signal::KILL, Duration::ZERO);
    }
}

/// Everything that is needed to start a service.
pub(crate) struct LaunchContext {
    pub(crate) stack_dir: StackDir,
    pub(crate) settings: Settings,
    pub(crate) launcher: PathBuf,
    /// Where the packages are installed.
    pub(crate) prefix: PathBuf,
    /// Set once, when the services stop. It ends every wait for readiness.
    pub(crate) stopping: AtomicBool,
}

impl LaunchContext {
    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::SeqCst)
    }

    /// Runs an installed program in `dir`. It inherits no setting, such as `PGPORT`, meant for
    /// another server.
    fn launch(
        &self,
        kind: ProgramKind,
        program: &str,
        dir: &Path,
        log: &Path,
        prepare: impl FnOnce(&mut Command),
    ) -> Result<SupervisedProcess> {
        let bin = self.prefix.join("bin");
        let mut path = bin.clone().into_os_string();
        path.push(":/usr/bin:/bin");
        if let Some(inherited) = env::var_os("PATH") {
            path.extend([":".into(), inherited]);
        }
        SupervisedProcess::launch(&self.launcher, kind, &bin.join(program), log, |command| {
            prepare(
                command
                    .current_dir(dir)
                    .env_clear()
                    .env("PATH", path)
                    .env("HOME", dir),
            );
        })
    }

    fn wait_until_ready(
        &self,
        process: &SupervisedProcess,
        mut is_ready: impl FnMut() -> bool,
    ) -> Result<()> {
        let outcome = wait::for_value(START_TIMEOUT, || match process.try_wait() {
            Some(status) => Some(Err(
                process.failure(format!("ended while starting ({status})"))
            )),
            None if self.is_stopping() => Some(Err(Error::Stopped)),
            None => is_ready().then_some(Ok(())),
        });
        outcome.unwrap_or_else(|| {
            Err(process.failure(format!("was not ready within {START_TIMEOUT:?}")))
        })
    }
}

/// Returns whether the answer to `request` starts with `expected`.
fn responds_with(port: &Port, request: &[u8], expected: &[u8]) -> bool {
    let ask = || {
        let mut stream = TcpStream::connect_timeout(
            &(Ipv4Addr::LOCALHOST, port.number()).into(),
            PROBE_TIMEOUT,
        )?;
        stream.set_read_timeout(Some(PROBE_TIMEOUT))?;
        stream.write_all(request)?;
        let mut answer = vec![0; expected.len()];
        stream.read_exact(&mut answer)?;
        io::Result::Ok(answer)
    };
    ask().is_ok_and(|answer| answer == expected)
}
