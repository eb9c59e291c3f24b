//! `process` tools: a fresh sandbox per call, parameters on stdin, the result on stdout.

use std::io;
use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::watch;
use toolbus_backplane::catalog::Definition;
use toolbus_sandbox_runner::protocol::{self, Control, End, Enforcement, Limit, Moment, Report, SetupFailure, Spec};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::limits::{MIB, RESULT_BYTES};
use toolbus_schemas::machine::Ending;
use toolbus_schemas::manifest::{Limits, MountMode, Output, Process};
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::{CallError, Code, Json};

use super::files::Folder;
use super::sandbox::{TIER, refusal};
use super::{Input, accept, annotate, result_too_large};
use crate::Worker;
use crate::leases::Standing;

/// `EX_USAGE`: the tool says that the call was wrong, so it is not retried and does not count against the breaker.
const BAD_INPUT_EXIT: i32 = 64;
/// How long past the tool's timeout the runner has to report.
const REPORT_GRACE: Duration = Duration::from_secs(30);

/// The file that `$TOOLBUS_CONTEXT` names.
#[derive(Serialize)]
struct Context<'a> {
    invocation_id: &'a str,
    tenant_id: &'a str,
    agent_did: Option<&'a str>,
    user_id: Option<&'a str>,
    session_id: Option<&'a str>,
    project_id: Option<&'a str>,
    tool_id: &'a str,
    tool_version: Option<&'a str>,
    attempt: i32,
    deadline: DateTime<Utc>,
    tool_context: Option<&'a Json>,
    fencing_token: Option<i64>,
}

pub(super) async fn run(
    worker: &Worker,
    tool: &Definition,
    program: (&Process, &Folder),
    input: &Input<'_>,
    mut standing: watch::Receiver<Standing>,
) -> Ending {
    let Standing::Until(lease_until) = *standing.borrow_and_update() else { return Ending::HandedBack };
    if worker.interrupt.is_cancelled() {
        return Ending::HandedBack;
    }
    let socket = match open(worker) {
        Ok(socket) => socket,
        Err(error) => return Ending::NotStarted(error.into()),
    };
    let spec = spec(worker, tool, program, input, lease_until);
    let exchange = exchange(worker, socket, &spec, &mut standing);
    let report = match tokio::time::timeout(spec.limits.wall_time + REPORT_GRACE, exchange).await {
        Ok(Ok(report)) => report,
        _ => {
            tracing::error!(execution = %input.execution.id, "the sandbox runner gave no report");
            return Ending::Lost;
        }
    };
    let stopped = match *standing.borrow() {
        Standing::Cancelled => Ending::Cancelled,
        Standing::Until(_) if worker.interrupt.is_cancelled() => Ending::Interrupted,
        Standing::Until(_) | Standing::Lost => Ending::Lost,
    };
    let usage = ExecutionMetadata {
        cpu_ms: report.cpu.as_millis() as u64,
        memory_peak_mb: report.memory_peak_bytes.div_ceil(MIB as u64),
        isolation: Some(TIER.to_owned()),
        limits_enforced_by: Some(
            if report.enforcement == Enforcement::Cgroup { "cgroup" } else { "polled" }.to_owned(),
        ),
        ..ExecutionMetadata::default()
    };
    match interpret(tool, program.0.output, input.limits, report, stopped) {
        not_started @ Ending::NotStarted(_) => not_started,
        ending => annotate(ending, |_| usage),
    }
}

fn open(worker: &Worker) -> Result<UnixStream, CallError> {
    let socket = worker.sandbox.runner()?.open().and_then(|socket| {
        socket.set_nonblocking(true)?;
        UnixStream::from_std(socket)
    });
    socket.map_err(|error| {
        let remedy = "check the worker's limits on processes and open files".to_owned();
        refusal(SetupFailure::Sandbox { cause: format!("the sandbox runner cannot be reached: {error}"), remedy })
    })
}

fn spec(
    worker: &Worker,
    tool: &Definition,
    (process, folder): (&Process, &Folder),
    input: &Input,
    lease_until: Moment,
) -> Spec {
    let (execution, limits, config) = (input.execution, input.limits, &worker.sandbox.config);
    let wall_time = Duration::from_secs_f64(limits.timeout_seconds);
    let context = Context {
        invocation_id: &execution.invocation_id,
        tenant_id: &execution.tenant_id,
        agent_did: execution.agent_did.as_deref(),
        user_id: execution.user_id.as_deref(),
        session_id: execution.session_id.as_deref(),
        project_id: execution.project_id.as_deref(),
        tool_id: &execution.tool_id,
        tool_version: execution.tool_version.as_deref(),
        attempt: execution.attempts,
        deadline: Utc::now() + wall_time,
        tool_context: input.call.tool_context.as_ref(),
        fencing_token: input.fencing_token,
    };
    let mounts = tool.manifest.permissions.filesystem.iter();
    Spec {
        command: process.command.clone(),
        env: process.env.clone().into_iter().collect(),
        files_dir: Some(folder.path.clone()),
        runtime_dirs: config.runtime_dirs.clone(),
        mounts: mounts
            .map(|mount| protocol::Mount {
                path: mount.path.clone().into(),
                writable: mount.mode == MountMode::ReadWrite,
            })
            .collect(),
        allow_paths: config.allow_paths.clone(),
        context: to_bytes(&context),
        stdin: [input.call.parameters.as_str().as_bytes(), b"\n"].concat(),
        limits: protocol::Limits {
            wall_time,
            memory_bytes: u64::from(limits.memory_mb) * MIB as u64,
            cpu_millicores: limits.cpu_millicores,
            processes: limits.processes,
            scratch_bytes: u64::from(limits.scratch_mb) * MIB as u64,
            // Room for a line ending after a result of exactly the limit.
            stdout_bytes: RESULT_BYTES as u64 + 2,
        },
        lease_until,
    }
}

/// Sends the run, passes on renewals and stops, and reads the report. Dropping the socket kills the tool.
async fn exchange(
    worker: &Worker,
    mut socket: UnixStream,
    spec: &Spec,
    standing: &mut watch::Receiver<Standing>,
) -> io::Result<Report> {
    let (mut from_runner, mut to_runner) = socket.split();
    let control = async {
        to_runner.write_all(&spec.encode()).await?;
        while let Some(Ok(())) = worker.interrupt.run_until_cancelled(standing.changed()).await {
            let Standing::Until(moment) = *standing.borrow_and_update() else { break };
            to_runner.write_all(&Control::ExtendLease(moment).encode()).await?;
        }
        to_runner.write_all(&Control::Kill.encode()).await
    };
    // A failed write means that the run is over, which the report tells.
    let control = async {
        let _ = control.await;
        std::future::pending().await
    };
    let mut report = Vec::new();
    tokio::select! {
        read = from_runner.read_to_end(&mut report) => read?,
        never = control => never,
    };
    Report::decode(&report)
}

/// `stopped` is what it means if the worker had the tool killed.
fn interpret(tool: &Definition, output: Output, limits: Limits, report: Report, stopped: Ending) -> Ending {
    let log = String::from_utf8_lossy(&report.stderr_tail);
    let failure = |code, what: String| match log.trim() {
        "" => CallError::new(code, what),
        log => CallError::new(code, format!("{what}: {log}")),
    };
    let over = |limit: &str, value: u32| {
        let error = CallError::new(Code::RESOURCE_LIMIT, format!("the tool went over its `{limit}` of {value}"));
        Ending::Rejected(error.with("limit", limit).with("value", value).into())
    };
    match report.end {
        End::Exited(0) => match read_result(output, &report.stdout) {
            Ok(result) => accept(tool, result),
            Err(error) => Ending::Faulted(
                failure(
                    Code::TOOL_FAILED,
                    format!("the tool's output is not JSON ({error}), and it has no `output: text`"),
                )
                .into(),
            ),
        },
        End::Exited(code) => {
            let error = failure(Code::TOOL_FAILED, format!("the tool exited with code {code}")).with("exit_code", code);
            if code == BAD_INPUT_EXIT { Ending::Rejected(error.into()) } else { Ending::Faulted(error.into()) }
        }
        End::Signalled(signal) => Ending::Faulted(
            failure(Code::SIGNALLED, format!("the tool was killed by signal {signal}")).with("signal", signal).into(),
        ),
        End::TimedOut => {
            let error = failure(Code::TIMEOUT, format!("the tool did not finish within {} s", limits.timeout_seconds));
            Ending::Faulted(error.with("timeout_seconds", limits.timeout_seconds).into())
        }
        End::OverLimit(Limit::Stdout) => Ending::Rejected(result_too_large().into()),
        End::OverLimit(Limit::Memory) => over("memory_mb", limits.memory_mb),
        End::OverLimit(Limit::Cpu) => over("cpu_millicores", limits.cpu_millicores),
        End::OverLimit(Limit::Processes) => over("processes", limits.processes),
        End::OverLimit(Limit::Scratch) => over("scratch_mb", limits.scratch_mb),
        End::Killed | End::LeaseLapsed => stopped,
        End::NotStarted(SetupFailure::LeaseLapsed) => Ending::HandedBack,
        End::NotStarted(failure) => Ending::NotStarted(refusal(failure).into()),
    }
}

fn read_result(output: Output, stdout: &[u8]) -> serde_json::Result<Json> {
    match output {
        Output::Text => Json::of(&String::from_utf8_lossy(stdout)),
        Output::Json if stdout.trim_ascii().is_empty() => Json::of(&()),
        Output::Json => serde_json::from_slice(stdout.strip_prefix("\u{feff}".as_bytes()).unwrap_or(stdout)),
    }
}
