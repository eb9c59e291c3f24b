//! Runs schema validation, policies and manifest parsing in child processes, since their libraries
//! cannot be bounded in-process. A job that exceeds its memory or time limit kills one child, and
//! only its own call is refused.

mod child;
mod policy;
mod policy_names;
mod process;
mod protocol;

use std::sync::Arc;
use std::time::{Duration, Instant};

use moka::sync::Cache;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use toolbus_core::validation::SchemaCheck;
use toolbus_schemas::api::Bundle;
use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::MIB;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{CallError, Code, Json, Manifest, TenantId};
use uuid::Uuid;

use self::process::{EvaluatorProcess, ProcessFailure};
use self::protocol::Job;
use crate::FairPool;

pub use child::run_if_evaluator_process;
pub use policy::Verdict;

/// How many child processes are kept for small jobs. One tenant gets at most half of them.
const RESIDENT_PROCESSES: usize = 4;
const BASE_MEMORY: usize = 96 * MIB;
const MAX_MEMORY: usize = 512 * MIB;
/// A job that needs more than this gets a child of its own, and such jobs run one at a time.
const SMALL_JOB_MEMORY: usize = 16 * MIB;
/// A child that has compiled this many schemas and policies is replaced.
const MAX_COMPILED_PER_PROCESS: usize = 512;

/// Time limits are multiplied by this in an unoptimised build.
const DEBUG_SLOWDOWN: u32 = if cfg!(debug_assertions) { 10 } else { 1 };
const BASE_TIME: Duration = Duration::from_millis(250);
const TIME_PER_MIB: Duration = Duration::from_millis(50);
const COMPILE_TIME: Duration = Duration::from_secs(2);

/// A job adds no CPU debt if it takes no more than this, plus a quarter of the amount by which its
/// limit exceeds [`BASE_TIME`].
const FREE_TIME: Duration = Duration::from_millis(10);
/// A slow job adds this many times its CPU time to its tenant's debt, which drains in real time. So
/// a tenant's slow jobs get a tenth of a core, once their debt has passed [`BURST_ALLOWANCE`].
const CPU_DEBT_MULTIPLIER: u32 = 10;
const BURST_ALLOWANCE: Duration = Duration::from_secs(10);

pub struct Evaluator {
    small_job_slots: FairPool,
    large_job_slots: FairPool,
    idle: Mutex<Vec<EvaluatorProcess>>,
    /// The time at which each tenant's CPU debt will be paid off.
    debts: Cache<TenantId, Arc<Mutex<Instant>>>,
}

/// A Rego policy's source. Its id must be derived from its name and its text, since children cache
/// it by id.
pub struct Policy {
    pub id: Uuid,
    pub name: String,
    pub rego: String,
}

/// A job, with its input and its limits.
struct Task<'a> {
    tenant_id: &'a TenantId,
    /// How an error message describes the job.
    subject: &'a str,
    /// The schemas or policies that the child must compile first: each one's id, compile job and
    /// source.
    prerequisites: Vec<(Uuid, Job, &'a str)>,
    job: Job,
    input: &'a [u8],
    /// The memory that the job needs beyond [`BASE_MEMORY`].
    memory_bytes: usize,
    cpu_limit: Duration,
}

impl Default for Evaluator {
    fn default() -> Self {
        Self {
            small_job_slots: FairPool::new(RESIDENT_PROCESSES),
            large_job_slots: FairPool::new(1),
            idle: Mutex::default(),
            debts: Cache::builder().time_to_idle(2 * BURST_ALLOWANCE).build(),
        }
    }
}

impl Evaluator {
    /// Repairs the parameters in place and validates them. Returns a JSON Pointer to each repair.
    pub async fn repair_and_validate(
        &self,
        tenant_id: &TenantId,
        check: &SchemaCheck,
        parameters: &mut Tree,
    ) -> Result<Vec<String>, CallError> {
        if let Some(repaired) = check.accept_quickly(parameters) {
            return Ok(repaired);
        }
        self.check_debt(tenant_id)?;
        let subject = "checking the parameters against the tool's schema";
        let original = parameters.to_json();
        // The child parses its own copy, so free a large tree here while it works.
        let is_large = JsonSize::of(original.as_str()).weight() > MIB;
        if is_large {
            *parameters = Tree::Null;
        }
        let accepted = self
            .run_schema_check(tenant_id, subject, check, &original)
            .await
            .and_then(|(repaired, value)| {
                JsonSize::of(&value).check_value_count("the request, once repaired,")?;
                let value: Option<Json> = (!repaired.is_empty())
                    .then(|| parse_reply(&value))
                    .transpose()?;
                Ok((repaired, value))
            });
        let repaired_value = accepted.as_ref().ok().and_then(|(_, value)| value.as_ref());
        if let Some(value) = repaired_value.or(is_large.then_some(&original)) {
            *parameters = value
                .tree()
                .map_err(|why| CallError::for_field(Code::TOO_LARGE, "parameters", why))?;
        }
        accepted.map(|(repaired, _)| repaired)
    }

    /// Validates a result. The tool has already run, so this is never refused because of the
    /// tenant's CPU debt.
    pub async fn check_result(
        &self,
        tenant_id: &TenantId,
        check: &SchemaCheck,
        result: &Json,
    ) -> Result<(), CallError> {
        let is_small = JsonSize::of(result.as_str()).weight() <= crate::SMALL_WEIGHT;
        if is_small
            && result
                .tree()
                .is_ok_and(|mut tree| check.accept_quickly(&mut tree).is_some())
        {
            return Ok(());
        }
        self.run_schema_check(
            tenant_id,
            "checking the result against the tool's schema",
            check,
            result,
        )
        .await
        .map(drop)
    }

    async fn run_schema_check(
        &self,
        tenant_id: &TenantId,
        subject: &str,
        check: &SchemaCheck,
        value: &Json,
    ) -> Result<(Vec<String>, Vec<u8>), CallError> {
        let job = Job::RepairAndValidate {
            schema: check.id,
            treatment: check.options,
        };
        let prerequisites = vec![(
            check.id,
            Job::CompileSchema { id: check.id },
            &*check.source,
        )];
        self.run(Task {
            prerequisites,
            ..Task::for_json(tenant_id, subject, job, value)
        })
        .await
    }

    /// Evaluates the policies. `context` is their whole `input` except for the parameters. Policies
    /// that exceed a limit deny the call.
    pub async fn evaluate_policies(
        &self,
        tenant_id: &TenantId,
        policies: &[Arc<Policy>],
        context: serde_json::Value,
        parameters: &Json,
    ) -> Result<Verdict, CallError> {
        self.check_debt(tenant_id)?;
        let job = Job::EvaluatePolicies {
            policies: policies.iter().map(|policy| policy.id).collect(),
            context,
        };
        let prerequisites = policies.iter().map(|policy| {
            (
                policy.id,
                Job::CompilePolicy {
                    id: policy.id,
                    name: policy.name.clone(),
                },
                &*policy.rego,
            )
        });
        let task = Task {
            prerequisites: prerequisites.collect(),
            ..Task::for_json(tenant_id, "evaluating the policies", job, parameters)
        };
        match self.run(task).await {
            Ok((verdict, _)) => Ok(verdict),
            Err(error) if error.code == Code::UNAVAILABLE => Err(error),
            Err(error) => Ok(Verdict {
                denials: vec![error.message],
                ..Verdict::default()
            }),
        }
    }

    /// Refuses a policy that does not compile, or that has a misspelt name.
    pub async fn check_policy(
        &self,
        tenant_id: &TenantId,
        name: &str,
        rego: &str,
    ) -> Result<(), CallError> {
        let job = Job::CheckPolicy {
            name: name.to_owned(),
        };
        self.run::<()>(Task::for_source(
            tenant_id,
            "compiling the policy",
            job,
            rego.as_bytes(),
        ))
        .await
        .map(drop)
    }

    /// Reads and checks a manifest, as [`toolbus_core::manifest::read`] does.
    pub async fn read_manifest(
        &self,
        tenant_id: &TenantId,
        source: &[u8],
    ) -> Result<Manifest, CallError> {
        self.run_manifest_job(tenant_id, Job::ReadManifest, source)
            .await
    }

    pub async fn read_bundle(
        &self,
        tenant_id: &TenantId,
        source: &[u8],
    ) -> Result<Bundle, CallError> {
        self.run_manifest_job(tenant_id, Job::ReadBundle, source)
            .await
    }

    /// Returns the manifest of the MCP server that `source` describes.
    pub async fn read_server(
        &self,
        tenant_id: &TenantId,
        source: &[u8],
    ) -> Result<Manifest, CallError> {
        self.run_manifest_job(tenant_id, Job::ReadServer, source)
            .await
    }

    /// Returns the manifest for one entry of an MCP server's list of tools.
    pub async fn read_listed_tool(
        &self,
        tenant_id: &TenantId,
        (server_ref, server): (Uuid, &Manifest),
        entry: &Json,
    ) -> Result<Manifest, CallError> {
        let job = Job::ReadListedTool {
            server_ref,
            server: server.clone().into(),
        };
        self.run_manifest_job(tenant_id, job, entry.as_str().as_bytes())
            .await
    }

    async fn run_manifest_job<T: DeserializeOwned>(
        &self,
        tenant_id: &TenantId,
        job: Job,
        source: &[u8],
    ) -> Result<T, CallError> {
        let ((), manifest) = self
            .run(Task::for_source(
                tenant_id,
                "reading the manifest",
                job,
                source,
            ))
            .await?;
        parse_reply(&manifest)
    }

    /// Runs a task in a child process, and returns the job's answer and its output.
    async fn run<T: DeserializeOwned>(&self, task: Task<'_>) -> Result<(T, Vec<u8>), CallError> {
        let is_small = task.memory_bytes <= SMALL_JOB_MEMORY;
        let (slots, extra_memory) = if is_small {
            (&self.small_job_slots, 0)
        } else {
            (&self.large_job_slots, task.memory_bytes)
        };
        let memory_bytes = (BASE_MEMORY + extra_memory).min(MAX_MEMORY);
        let _slot = slots.reserve(task.tenant_id, 1).await;
        let began = Instant::now();
        let mut resident = if is_small {
            self.idle.lock().pop()
        } else {
            None
        };
        let failure = loop {
            let is_new = resident.is_none();
            let attempt = async {
                let mut process = resident
                    .take()
                    .map_or_else(|| EvaluatorProcess::start(memory_bytes), Ok)?;
                task.run_in(&mut process)
                    .await
                    .map(|replied| (replied, process))
            };
            match attempt.await {
                Ok(((reply, output), process)) => {
                    if is_small && process.compiled_ids.len() < MAX_COMPILED_PER_PROCESS {
                        self.idle.lock().push(process);
                    }
                    // A policy's time limit is the same in debug and release builds, so its time is
                    // not scaled.
                    let spent = if matches!(task.job, Job::EvaluatePolicies { .. }) && is_small {
                        reply.cpu
                    } else {
                        reply.cpu / DEBUG_SLOWDOWN
                    };
                    if spent > FREE_TIME + (task.cpu_limit / DEBUG_SLOWDOWN - BASE_TIME) / 4 {
                        self.charge(task.tenant_id, spent);
                    }
                    return Ok((parse_reply(reply.answer?.as_str().as_bytes())?, output));
                }
                // What a reused child had cached for other jobs may have been the cause, so retry
                // in a new one.
                Err(ProcessFailure::OutOfMemory | ProcessFailure::Lost(_)) if !is_new => {}
                Err(failure) => break failure,
            }
        };
        if !matches!(failure, ProcessFailure::Lost(_)) {
            self.charge(
                task.tenant_id,
                began.elapsed().min(task.cpu_limit) / DEBUG_SLOWDOWN,
            );
        }
        Err(task.error(failure, memory_bytes))
    }

    fn charge(&self, tenant_id: &TenantId, cpu: Duration) {
        let debt = self
            .debts
            .get_with_by_ref(tenant_id, || Mutex::new(Instant::now()).into());
        let mut paid_at = debt.lock();
        *paid_at = Instant::now().max(*paid_at) + cpu * CPU_DEBT_MULTIPLIER;
    }

    fn check_debt(&self, tenant_id: &TenantId) -> Result<(), CallError> {
        let paid_at = self.debts.get(tenant_id).map(|paid_at| *paid_at.lock());
        let Some(wait) = paid_at
            .and_then(|paid_at| paid_at.checked_duration_since(Instant::now() + BURST_ALLOWANCE))
        else {
            return Ok(());
        };
        let message =
            "the tenant's policies or schemas are too slow for this many calls: call again later";
        let error =
            CallError::new(Code::TOO_MANY_CALLS, message).with_detail("limit", "evaluation_share");
        Err(error.with_detail("retry_after_ms", wait.as_millis() as u64 + 1))
    }
}

impl<'a> Task<'a> {
    fn for_json(tenant_id: &'a TenantId, subject: &'a str, job: Job, value: &'a Json) -> Self {
        let weight = JsonSize::of(value.as_str()).weight();
        Self {
            tenant_id,
            subject,
            prerequisites: Vec::new(),
            job,
            input: value.as_str().as_bytes(),
            memory_bytes: 4 * weight,
            cpu_limit: (BASE_TIME + TIME_PER_MIB.mul_f64(weight as f64 / MIB as f64))
                * DEBUG_SLOWDOWN,
        }
    }

    fn for_source(tenant_id: &'a TenantId, subject: &'a str, job: Job, input: &'a [u8]) -> Self {
        Self {
            tenant_id,
            subject,
            prerequisites: Vec::new(),
            job,
            input,
            memory_bytes: 8 * input.len(),
            cpu_limit: (COMPILE_TIME + 4 * TIME_PER_MIB * (input.len() / MIB) as u32)
                * DEBUG_SLOWDOWN,
        }
    }

    async fn run_in(
        &self,
        process: &mut EvaluatorProcess,
    ) -> Result<(protocol::Reply, Vec<u8>), ProcessFailure> {
        for (id, compile_job, source) in &self.prerequisites {
            if !process.compiled_ids.contains(id) {
                let compiled = process
                    .run_job(
                        compile_job.clone(),
                        COMPILE_TIME * DEBUG_SLOWDOWN,
                        source.as_bytes(),
                    )
                    .await?;
                if compiled.0.answer.is_err() {
                    return Ok(compiled);
                }
                process.compiled_ids.insert(*id);
            }
        }
        process
            .run_job(self.job.clone(), self.cpu_limit, self.input)
            .await
    }

    fn error(&self, failure: ProcessFailure, memory_bytes: usize) -> CallError {
        let (limit, problem) = match failure {
            ProcessFailure::OutOfMemory => (
                "evaluation_memory",
                format!("needs over {} MiB of memory", memory_bytes / MIB),
            ),
            ProcessFailure::OutOfTime => (
                "evaluation_time",
                format!("takes over {} ms of CPU", self.cpu_limit.as_millis()),
            ),
            ProcessFailure::Panicked => ("evaluation", "makes the evaluator fail".to_owned()),
            ProcessFailure::Lost(cause) => {
                tracing::warn!(cause, "an evaluator did not start, or was lost");
                return CallError::unavailable("the evaluator");
            }
        };
        tracing::warn!(
            tenant = self.tenant_id.as_str(),
            limit,
            "{} {problem}",
            self.subject
        );
        metrics::counter!("toolbus_limits_reached_total", "limit" => limit).increment(1);
        CallError::new(Code::RESOURCE_LIMIT, format!("{} {problem}", self.subject))
            .with_detail("limit", limit)
    }
}

fn parse_reply<T: DeserializeOwned>(json: &[u8]) -> Result<T, CallError> {
    serde_json::from_slice(json).map_err(|error| {
        CallError::new(
            Code::TOO_LARGE,
            format!("the evaluator's answer cannot be read: {error}"),
        )
    })
}
