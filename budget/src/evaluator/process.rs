//! The parent's handle to one evaluator process. Dropping it kills the process.

use std::collections::HashSet;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::time::timeout;
use toolbus_schemas::json::to_bytes;
use uuid::Uuid;

use super::protocol::{
    EVALUATOR_ARGUMENT, Job, OUT_OF_TIME_EXIT_CODE, Reply, Request, length_prefix,
};

/// How long past its CPU limit a job may go unanswered, to allow for a busy machine.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// The exit code of a Rust program that has panicked.
const PANIC_EXIT_CODE: i32 = 101;

pub(super) struct EvaluatorProcess {
    child: Child,
    input: BufWriter<ChildStdin>,
    output: BufReader<ChildStdout>,
    /// The ids of the schemas and policies that the process has compiled.
    pub compiled_ids: HashSet<Uuid>,
}

/// Why a job got no reply.
#[derive(Debug)]
pub(super) enum ProcessFailure {
    OutOfMemory,
    OutOfTime,
    /// A library met an input that it does not handle.
    Panicked,
    /// The process was lost for a reason that is not the job's fault.
    Lost(String),
}

impl EvaluatorProcess {
    pub(super) fn start(memory_bytes: usize) -> Result<Self, ProcessFailure> {
        let start = || {
            let mut command = Command::new(own_executable()?);
            command
                .arg0("toolbus")
                .arg(EVALUATOR_ARGUMENT)
                .arg(memory_bytes.to_string());
            // The allocator would otherwise begin by mapping more than the whole limit.
            command.env_clear().env("MIMALLOC_ARENA_RESERVE", "32MiB");
            // Use a separate process group, so that the child survives Ctrl-C and keeps working
            // while its parent drains.
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .process_group(0);
            let mut child = command.kill_on_drop(true).spawn()?;
            let (input, output) = child
                .stdin
                .take()
                .zip(child.stdout.take())
                .ok_or(io::ErrorKind::BrokenPipe)?;
            Ok(Self {
                child,
                input: BufWriter::new(input),
                output: BufReader::new(output),
                compiled_ids: HashSet::new(),
            })
        };
        start().map_err(|error: io::Error| ProcessFailure::Lost(error.to_string()))
    }

    pub(super) async fn run_job(
        &mut self,
        job: Job,
        cpu_limit: Duration,
        input: &[u8],
    ) -> Result<(Reply, Vec<u8>), ProcessFailure> {
        let ask = async {
            match self
                .exchange(&to_bytes(&Request { job, cpu_limit }), input)
                .await
            {
                Ok(reply) => Ok(reply),
                Err(_) => Err(self.failure_from_exit().await),
            }
        };
        timeout(cpu_limit + STALL_TIMEOUT, ask)
            .await
            .unwrap_or_else(|_| Err(ProcessFailure::Lost("it did not answer".into())))
    }

    async fn exchange(&mut self, request: &[u8], input: &[u8]) -> io::Result<(Reply, Vec<u8>)> {
        for frame in [request, input] {
            self.input.write_all(&length_prefix(frame)).await?;
            self.input.write_all(frame).await?;
        }
        self.input.flush().await?;
        Ok((
            serde_json::from_slice(&self.read_frame().await?)?,
            self.read_frame().await?,
        ))
    }

    async fn read_frame(&mut self) -> io::Result<Vec<u8>> {
        let mut frame = vec![0; self.output.read_u32().await? as usize];
        self.output.read_exact(&mut frame).await.map(|_| frame)
    }

    /// Works out why the process exited. A failed allocation aborts, and a stack overflow aborts or
    /// faults.
    async fn failure_from_exit(&mut self) -> ProcessFailure {
        let status = match self.child.wait().await {
            Ok(status) => status,
            Err(error) => return ProcessFailure::Lost(error.to_string()),
        };
        match (
            status.code(),
            status.signal().and_then(Signal::from_named_raw),
        ) {
            (Some(OUT_OF_TIME_EXIT_CODE), _) => ProcessFailure::OutOfTime,
            (Some(PANIC_EXIT_CODE), _) => ProcessFailure::Panicked,
            (_, Some(Signal::ABORT | Signal::SEGV | Signal::BUS)) => ProcessFailure::OutOfMemory,
            _ => ProcessFailure::Lost(status.to_string()),
        }
    }
}

/// On Linux this is the running binary, even after an upgrade has replaced its file.
fn own_executable() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") {
        Ok("/proc/self/exe".into())
    } else {
        std::env::current_exe()
    }
}
