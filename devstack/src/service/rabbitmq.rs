//! RabbitMQ, with a port mapper (`epmd`) of its own and the administrator `toolbus`.
//!
//! Erlang is started directly: RabbitMQ's shell scripts break on a path with a space in it.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;

use super::{Running, Service, Site, answers};
use crate::error::Context;
use crate::home::{self, Endpoint};
use crate::launcher::Kind;
use crate::{Result, Supervised};

/// The data is filed under this name, so it never changes. The private port mapper keeps it from clashing.
const NODE: &str = "toolbus@localhost";
/// For every Erlang node we cause: UTF-8 paths, no busy-waiting, loopback only, and no port mapper but ours.
const ERLANG_FLAGS: &str = "+fnu +sbwt none +sbwtdcpu none +sbwtdio none -noinput -start_epmd false \
    -kernel inet_dist_use_interface {127,0,0,1}";
/// What `rabbitmq-server` passes, except that schedulers are not bound to cores, which other programs share here.
const SERVER_FLAGS: &str = "-s rabbit boot -boot start_sasl +W w +B i +pc unicode +P 1048576 +t 5000000 +Q 65536 \
    +MBas ageffcbf +MHas ageffcbf +MBlmbcs 512 +MHlmbcs 512 +MMmcs 30 \
    -syslog logger [] -syslog syslog_error_logger false -kernel prevent_overlapping_partitions false";
const CONTROL_LIMIT: Duration = Duration::from_secs(120);

const EPMD_LIST_NAMES: &[u8] = b"\0\x01n";
const AMQP_HEADER: &[u8] = b"AMQP\0\0\x09\x01";
const AMQP_METHOD_FRAME: &[u8] = b"\x01";

pub(crate) fn url(Endpoint { port, password }: &Endpoint) -> String {
    format!("amqp://toolbus:{password}@127.0.0.1:{}/%2f", port.number())
}

pub(super) fn start(site: &Site) -> Result<Running> {
    let settings = &site.settings;
    let data = site.home.data(Service::RabbitMq);
    let log = site.home.log(Service::RabbitMq.id());
    home::write_private(&data.join(".erlang.cookie"), &settings.erlang_cookie)?;
    home::write_private(&data.join("rabbitmq.conf"), &configuration(&settings.rabbitmq))?;

    let epmd = launch(site, "epmd", &log, |_| {})?;
    site.wait_until_ready(&epmd, || {
        answers(&settings.epmd, EPMD_LIST_NAMES, &u32::from(settings.epmd.number()).to_be_bytes())
    })?;
    let server = launch(site, "erl", &log, |command| {
        command.args(SERVER_FLAGS.split_whitespace());
    })?
    .known_as("RabbitMQ");
    site.wait_until_ready(&server, || answers(&settings.rabbitmq.port, AMQP_HEADER, AMQP_METHOD_FRAME))?;
    Ok(Running { server, companion: Some(epmd), stop_signal: Signal::TERM })
}

/// Runs `rabbitmqctl` and returns all that it printed.
pub(crate) fn control(site: &Site, args: &[&str]) -> Result<String> {
    let dir = site.home.services();
    let output = tempfile::Builder::new().prefix("rabbitmqctl-").tempfile_in(&dir).on("create a file in", &dir)?;
    let program = launch(site, "escript", output.path(), |command| {
        command.arg(site.prefix.join("lib/rabbitmq/escript/rabbitmqctl")).args(args);
    })?;
    program.known_as("rabbitmqctl").finish(CONTROL_LIMIT)?;
    Ok(String::from_utf8_lossy(&fs::read(output.path()).on("read", output.path())?).into_owned())
}

fn configuration(Endpoint { port, password }: &Endpoint) -> String {
    format!(
        "listeners.tcp.1 = 127.0.0.1:{}\n\
         default_user = toolbus\n\
         default_pass = '{password}'\n\
         log.console = true\n\
         log.console.use_colors = off\n\
         log.file = false\n",
        port.number()
    )
}

fn launch(site: &Site, program: &str, log: &Path, prepare: impl FnOnce(&mut Command)) -> Result<Supervised> {
    let data = site.home.data(Service::RabbitMq);
    let installation = site.prefix.join("lib/rabbitmq");
    site.launch(Kind::Plain, program, &data, log, |command| {
        command
            .env("ERL_FLAGS", ERLANG_FLAGS)
            .env("ERL_LIBS", installation.join("plugins"))
            .env("ERL_EPMD_ADDRESS", "127.0.0.1")
            .env("ERL_EPMD_PORT", site.settings.epmd.number().to_string())
            .env("ERL_CRASH_DUMP_SECONDS", "0")
            .env("RABBITMQ_HOME", &installation)
            .env("RABBITMQ_NODENAME", NODE)
            .env("RABBITMQ_DIST_PORT", site.settings.erlang_distribution.number().to_string())
            .env("RABBITMQ_CONFIG_FILE", data.join("rabbitmq.conf"))
            // Moves every other default path, those in /etc and /var, into the data directory.
            .env("SYS_PREFIX", &data);
        prepare(command);
    })
}
