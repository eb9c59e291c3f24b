//! Redis, with a password and an append-only file, so that it too keeps its data from one start to
//! the next.

use std::path::Path;

use rustix::process::Signal;

use super::{LaunchContext, RunningService, Service, responds_with};
use crate::Result;
use crate::files;
use crate::launcher::ProgramKind;
use crate::stack_dir::Endpoint;

pub(crate) fn url(Endpoint { port, password }: &Endpoint) -> String {
    format!("redis://:{password}@127.0.0.1:{}", port.number())
}

pub(super) fn start(context: &LaunchContext) -> Result<RunningService> {
    start_in(
        context,
        &context.settings.redis,
        &context.stack_dir.data_dir(Service::Redis),
        &context.stack_dir.log_file(Service::Redis.id()),
    )
}

pub(crate) fn start_in(
    context: &LaunchContext,
    endpoint: &Endpoint,
    data: &Path,
    log: &Path,
) -> Result<RunningService> {
    let file = data.join("redis.conf");
    files::write_private(&file, &configuration(endpoint))?;
    let server = context.launch(ProgramKind::Plain, "redis-server", data, log, |command| {
        command.arg(&file);
    })?;
    // While it loads its data it accepts the password but refuses the ping.
    let request = format!("AUTH {}\r\nPING\r\n", endpoint.password);
    context.wait_until_ready(&server, || {
        responds_with(&endpoint.port, request.as_bytes(), b"+OK\r\n+PONG")
    })?;
    Ok(RunningService {
        server,
        companion: None,
        stop_signal: Signal::TERM,
    })
}

/// With `masterauth`, either of two servers can be made the other's replica.
fn configuration(Endpoint { port, password }: &Endpoint) -> String {
    format!(
        "bind 127.0.0.1\n\
         port {}\n\
         requirepass {password}\n\
         masterauth {password}\n\
         repl-diskless-sync-delay 0\n\
         appendonly yes\n\
         save \"\"\n",
        port.number()
    )
}
