//! The evaluator's child process. The kernel limits its memory, and it exits when a job runs out of
//! CPU time.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};
use toolbus_core::mcp::{ListedTool, tool_manifest};
use toolbus_core::validation::Schema;
use toolbus_schemas::json::{Tree, to_bytes};
use toolbus_schemas::{CallError, Code, Json};
use uuid::Uuid;

use super::policy::{self, CompiledPolicy};
use super::protocol::{
    EVALUATOR_ARGUMENT, Job, OUT_OF_TIME_EXIT_CODE, Reply, Request, length_prefix,
};

const WATCHDOG_INTERVAL: Duration = Duration::from_millis(10);
const WATCHDOG_STACK_BYTES: usize = 128 << 10;

/// The CPU time of the process, in microseconds, at which its job is over its limit. It is 0
/// between jobs.
static DEADLINE: AtomicU64 = AtomicU64::new(0);

/// Serves jobs and never returns if this process was started as an evaluator. Call it first in
/// `main`.
pub fn run_if_evaluator_process() {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [role, memory_bytes] = &arguments[..] else {
        return;
    };
    if let Some(memory_bytes) = memory_bytes
        .to_str()
        .and_then(|text| text.parse().ok())
        .filter(|_| role == EVALUATOR_ARGUMENT)
    {
        // Serving ends when the parent closes the pipe.
        let Err(_) = serve(memory_bytes);
        std::process::exit(1);
    }
}

fn serve(memory_bytes: u64) -> io::Result<std::convert::Infallible> {
    let limit = |max| Rlimit {
        current: Some(max),
        maximum: Some(max),
    };
    // A core file would hold a call's parameters.
    setrlimit(Resource::Core, limit(0))?;
    // Only Linux counts mapped memory against the data limit.
    if cfg!(target_os = "linux") {
        let inherited = rustix::process::getrlimit(Resource::Data)
            .maximum
            .unwrap_or(u64::MAX);
        setrlimit(Resource::Data, limit(memory_bytes.min(inherited)))?;
    }
    let watchdog = std::thread::Builder::new()
        .stack_size(WATCHDOG_STACK_BYTES)
        .spawn(run_watchdog)?;
    let mut input = io::stdin().lock();
    // Bypass `Stdout`, which is line-buffered.
    let mut output = io::BufWriter::new(std::fs::File::from(
        io::stdout().as_fd().try_clone_to_owned()?,
    ));
    let mut cache = CompiledCache::default();
    loop {
        let Request { job, cpu_limit } = serde_json::from_slice(&read_frame(&mut input)?)?;
        let job_input = read_frame(&mut input)?;
        let began = cpu_time();
        DEADLINE.store((began + cpu_limit).as_micros() as u64, Ordering::SeqCst);
        watchdog.thread().unpark();
        let mut job_output = Vec::new();
        let answer = cache.run_job(job, job_input, &mut job_output);
        DEADLINE.store(0, Ordering::SeqCst);
        for frame in [
            to_bytes(&Reply {
                answer,
                cpu: cpu_time() - began,
            }),
            job_output,
        ] {
            output.write_all(&length_prefix(&frame))?;
            output.write_all(&frame)?;
        }
        output.flush()?;
    }
}

fn read_frame(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    input.read_exact(&mut frame).map(|()| frame)
}

fn run_watchdog() {
    loop {
        std::thread::sleep(WATCHDOG_INTERVAL);
        let used = cpu_time().as_micros() as u64;
        match DEADLINE.load(Ordering::SeqCst) {
            0 => std::thread::park(),
            deadline if used > deadline => std::process::exit(OUT_OF_TIME_EXIT_CODE),
            _ => {}
        }
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime)
        .try_into()
        .unwrap_or_default()
}

/// The schemas and policies compiled so far. The parent tracks them, and replaces this process
/// before there are too many.
#[derive(Default)]
struct CompiledCache {
    schemas: HashMap<Uuid, Schema>,
    policies: HashMap<Uuid, CompiledPolicy>,
}

impl CompiledCache {
    fn run_job(
        &mut self,
        job: Job,
        input: Vec<u8>,
        output: &mut Vec<u8>,
    ) -> Result<Json, CallError> {
        let mut answer = serde_json::Value::Null;
        match job {
            Job::CompileSchema { id } => {
                drop(self.schemas.insert(id, Schema::read(&parse_text(input)?)?))
            }
            Job::CompilePolicy { id, name } => drop(
                self.policies
                    .insert(id, CompiledPolicy::from_stored(&name, &parse_text(input)?)),
            ),
            Job::RepairAndValidate { schema, treatment } => {
                let schema = &self.schemas[&schema];
                let mut value = parse_tree(input)?;
                let repaired = treatment.repair(schema, &mut value);
                if !repaired.is_empty() {
                    *output = to_bytes(&value.to_json());
                }
                treatment.validate(schema, value)?;
                answer = repaired.into();
            }
            Job::EvaluatePolicies { policies, context } => {
                let policies: Vec<_> = policies.iter().map(|id| &self.policies[id]).collect();
                answer = serde_json::json!(policy::evaluate_policies(
                    &policies,
                    context,
                    &parse_tree(input)?
                ));
            }
            Job::CheckPolicy { name } => drop(CompiledPolicy::compile(&name, &parse_text(input)?)?),
            Job::ReadManifest => *output = to_bytes(&toolbus_core::manifest::read(&input)?),
            Job::ReadBundle => *output = to_bytes(&toolbus_core::manifest::read_bundle(&input)?),
            Job::ReadServer => {
                *output = to_bytes(&toolbus_core::mcp::server_manifest(
                    &toolbus_core::mcp::read_server(&input)?,
                )?)
            }
            Job::ReadListedTool { server_ref, server } => {
                let listed = ListedTool::read(&parse_json(input)?)
                    .map_err(|why| CallError::new(Code::INVALID_MANIFEST, why))?;
                *output = to_bytes(&tool_manifest((server_ref, &server), &listed)?);
            }
        }
        Ok(answer.into())
    }
}

fn parse_text(input: Vec<u8>) -> Result<String, CallError> {
    String::from_utf8(input).map_err(unreadable)
}

fn parse_json(input: Vec<u8>) -> Result<Json, CallError> {
    serde_json::from_slice(&input).map_err(unreadable)
}

fn parse_tree(input: Vec<u8>) -> Result<Tree, CallError> {
    parse_json(input)?.tree().map_err(unreadable)
}

fn unreadable(cause: impl std::fmt::Display) -> CallError {
    CallError::new(
        Code::MALFORMED,
        format!("the value cannot be read: {cause}"),
    )
}
