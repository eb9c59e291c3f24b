//! RabbitMQ, with a port mapper (`epmd`) of its own and the administrator `toolbus`.
//!
//! Erlang is started directly: RabbitMQ's shell scripts break on a path with a space in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;

use super::{LaunchContext, RunningService, Service, responds_with};
use crate::error::IoContext;
use crate::files;
use crate::launcher::ProgramKind;
use crate::stack_dir::Endpoint;
use crate::{Port, Result, SupervisedProcess};

/// The data is stored under this name, so it must never change. The private port mapper keeps it
/// from clashing.
const NODE_NAME: &str = "toolbus@localhost";
/// Flags for every Erlang node that we start: UTF-8 paths, no busy-waiting, loopback only, and no
/// port mapper but ours.
const ERLANG_FLAGS: &str = "+fnu +sbwt none +sbwtdcpu none +sbwtdio none \
    -noinput -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}";
/// What `rabbitmq-server` passes, except that schedulers are not bound to cores, which other
/// programs share here.
const SERVER_FLAGS: &str = "-s rabbit boot -boot start_sasl +W w +B i +pc unicode \
    +P 1048576 +t 5000000 +Q 65536 \
    +MBas ageffcbf +MHas ageffcbf +MBlmbcs 512 +MHlmbcs 512 +MMmcs 30 \
    -syslog logger [] -syslog syslog_error_logger false \
    -kernel prevent_overlapping_partitions false";
const RABBITMQCTL_TIMEOUT: Duration = Duration::from_secs(120);

const EPMD_LIST_NAMES: &[u8] = b"\0\x01n";
const AMQP_HEADER: &[u8] = b"AMQP\0\0\x09\x01";
const AMQP_METHOD_FRAME: &[u8] = b"\x01";

pub(crate) fn url(Endpoint { port, password }: &Endpoint) -> String {
    format!("amqp://toolbus:{password}@127.0.0.1:{}/%2f", port.number())
}

pub(super) fn start(context: &LaunchContext) -> Result<RunningService> {
    let node = Node::standalone(context);
    let epmd = node.start_epmd()?;
    Ok(RunningService {
        server: node.start()?,
        companion: Some(epmd),
        stop_signal: Signal::TERM,
    })
}

pub(crate) struct Node<'a> {
    pub(crate) context: &'a LaunchContext,
    pub(crate) name: &'a str,
    pub(crate) data: PathBuf,
    pub(crate) log: PathBuf,
    pub(crate) amqp: &'a Port,
    pub(crate) distribution: &'a Port,
    pub(crate) epmd: &'a Port,
}

impl<'a> Node<'a> {
    pub(crate) fn standalone(context: &'a LaunchContext) -> Self {
        Self {
            context,
            name: NODE_NAME,
            data: context.stack_dir.data_dir(Service::RabbitMq),
            log: context.stack_dir.log_file(Service::RabbitMq.id()),
            amqp: &context.settings.rabbitmq.port,
            distribution: &context.settings.erlang_distribution,
            epmd: &context.settings.epmd,
        }
    }

    pub(crate) fn start_epmd(&self) -> Result<SupervisedProcess> {
        let epmd = self.launch("epmd", &self.log, |_| {})?;
        let port = u32::from(self.epmd.number()).to_be_bytes();
        self.context
            .wait_until_ready(&epmd, || responds_with(self.epmd, EPMD_LIST_NAMES, &port))?;
        Ok(epmd)
    }

    pub(crate) fn start(&self) -> Result<SupervisedProcess> {
        files::write_private(
            &self.data.join(".erlang.cookie"),
            &self.context.settings.erlang_cookie,
        )?;
        files::write_private(&self.data.join("rabbitmq.conf"), &self.configuration())?;
        let server = self.launch("erl", &self.log, |command| {
            command.args(SERVER_FLAGS.split_whitespace());
        })?;
        let server = server.with_name("RabbitMQ");
        self.context.wait_until_ready(&server, || {
            responds_with(self.amqp, AMQP_HEADER, AMQP_METHOD_FRAME)
        })?;
        Ok(server)
    }

    /// Runs `rabbitmqctl` and returns all that it printed.
    pub(crate) fn rabbitmqctl(&self, args: &[&str]) -> Result<String> {
        let dir = self.context.stack_dir.services_dir();
        let output = tempfile::Builder::new()
            .prefix("rabbitmqctl-")
            .tempfile_in(&dir)
            .path_context("create a file in", &dir)?;
        let program = self.launch("escript", output.path(), |command| {
            command
                .arg(self.context.prefix.join("lib/rabbitmq/escript/rabbitmqctl"))
                .args(args);
        })?;
        program
            .with_name("rabbitmqctl")
            .wait_for_success(RABBITMQCTL_TIMEOUT)?;
        Ok(
            String::from_utf8_lossy(&fs::read(output.path()).path_context("read", output.path())?)
                .into_owned(),
        )
    }

    fn configuration(&self) -> String {
        format!(
            "listeners.tcp.1 = 127.0.0.1:{}
\
             default_user = toolbus
\
             default_pass = '{}'
\
             log.console = true
\
             log.console.use_colors = off
\
             log.file = false
",
            self.amqp.number(),
            self.context.settings.rabbitmq.password
        )
    }

    fn launch(
        &self,
        program: &str,
        log: &Path,
        prepare: impl FnOnce(&mut Command),
    ) -> Result<SupervisedProcess> {
        let installation = self.context.prefix.join("lib/rabbitmq");
        self.context
            .launch(ProgramKind::Plain, program, &self.data, log, |command| {
                command
                    .env("ERL_FLAGS", ERLANG_FLAGS)
                    .env("ERL_LIBS", installation.join("plugins"))
                    .env("ERL_EPMD_ADDRESS", "127.0.0.1")
                    .env("ERL_EPMD_PORT", self.epmd.number().to_string())
                    .env("ERL_CRASH_DUMP_SECONDS", "0")
                    .env("RABBITMQ_HOME", &installation)
                    .env("RABBITMQ_NODENAME", self.name)
                    .env("RABBITMQ_DIST_PORT", self.distribution.number().to_string())
                    .env("RABBITMQ_CONFIG_FILE", self.data.join("rabbitmq.conf"))
                    // Moves every other default path, those in /etc and /var, into the data
                    // directory.
                    .env("SYS_PREFIX", &self.data);
                prepare(command);
            })
    }
}
