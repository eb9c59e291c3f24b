//! Says what a run's report means for its call, in words that a model can act on.

use std::borrow::Cow;

use tokio::task::block_in_place;
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_core::validation::{self, Side};
use toolbus_sandbox_runner::protocol::{
    Enforcement, Limit, MAX_OUT_FILES, OutFile, Report, RunEnd, STDERR_TAIL_BYTES, SetupFailure,
};
use toolbus_schemas::artifact::Source;
use toolbus_schemas::json::TreeError;
use toolbus_schemas::limits::{MAX_ARTIFACT_BYTES, MAX_RESULT_BYTES, MIB};
use toolbus_schemas::manifest::{EntryPoint, Isolation, Output};
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::{CallError, Code, Json, Outcome, excerpt};

use super::host::HostFailure;
use super::proxy::Denial;
use super::{Job, RunOutput};

/// `EX_USAGE`: the tool says that the call was wrong, so it is not retried and does not count
/// against the breaker.
const BAD_INPUT_EXIT: i32 = 64;
/// Parsing more than this on one of the runtime's own threads could hold up the renewal of leases.
const MAX_INLINE_PARSE_BYTES: usize = 256 * 1024;
/// The most of an exception's message that the caller gets. The log has the rest.
const MAX_FAILURE_BYTES: usize = 1000;
/// The most of a script's error that the caller gets. The host keeps its message below this.
const MAX_SCRIPT_FAILURE_BYTES: usize = 8 * 1024;
/// What programs print when they are refused `/dev/shm`.
const SHARED_MEMORY_SIGNS: [&str; 4] = ["/dev/shm", "SemLock", "shm_open", "sem_open"];
/// The name of the artifact that holds a tool's stdout if that should be text but is not valid
/// UTF-8.
const STDOUT_FILE: &str = "stdout.bin";

/// A run's report, with what its channel and its proxy collected meanwhile.
pub(super) struct FinishedRun {
    pub report: Report,
    pub sources: Vec<Source>,
    pub denials: Vec<Denial>,
    /// Whether the proxy scrubbed a credential from a response to the tool.
    pub was_masked: bool,
}

pub(super) fn interpret(
    job: &Job,
    isolation: Isolation,
    start: Option<String>,
    finished: FinishedRun,
) -> RunOutput {
    let decide = || decide(job, isolation, &finished);
    let mut ending = if finished.report.stdout.len() > MAX_INLINE_PARSE_BYTES {
        block_in_place(decide)
    } else {
        decide()
    };
    let FinishedRun {
        mut report,
        sources,
        denials,
        was_masked,
    } = finished;
    if matches!(ending, AttemptEnd::Succeeded(Outcome { result: None, .. })) {
        report.out_files.push(OutFile {
            name: STDOUT_FILE.to_owned(),
            content: std::mem::take(&mut report.stdout),
        });
    }
    if let AttemptEnd::Succeeded(outcome)
    | AttemptEnd::FailedByTool(outcome)
    | AttemptEnd::FailedByCaller(outcome) = &mut ending
    {
        let enforced_by = match report.enforcement {
            Enforcement::Cgroup => "cgroup",
            Enforcement::Polled => "polled",
            Enforcement::Nothing => "nothing",
        };
        outcome.execution_metadata = ExecutionMetadata {
            cpu_ms: report.cpu.as_millis() as u64,
            memory_peak_mb: report.memory_peak_bytes.div_ceil(MIB as u64),
            isolation: Some(isolation.to_string()),
            limits_enforced_by: Some(enforced_by.to_owned()),
            start,
            masked: was_masked,
            network_denied: denials.into_iter().map(|denial| denial.target).collect(),
            ..ExecutionMetadata::default()
        };
        outcome.sources = sources;
        outcome.log =
            Some(stderr_log(job.has_secrets(), &report).into_owned()).filter(|log| !log.is_empty());
    }
    RunOutput {
        ending,
        files: report.out_files,
    }
}

/// Returns the end of the tool's stderr. If that was truncated, its first line may hold the tail of
/// a secret, which no mask would find, so that line is dropped.
pub(super) fn stderr_log(
    has_secrets: bool,
    Report {
        stderr_tail: tail, ..
    }: &Report,
) -> Cow<'_, str> {
    let is_risky = tail.len() >= STDERR_TAIL_BYTES && has_secrets;
    String::from_utf8_lossy(if is_risky {
        tail.splitn(2, |byte| *byte == b'\n')
            .nth(1)
            .unwrap_or_default()
    } else {
        tail
    })
}

fn decide(job: &Job, isolation: Isolation, finished: &FinishedRun) -> AttemptEnd {
    let FinishedRun {
        report, denials, ..
    } = finished;
    let limits = job.limits;
    let log = stderr_log(job.has_secrets(), report);
    let failure = |code, what: String| with_log(code, what, &log);
    let over_limit = |limit: &str, value: u32| {
        let error = CallError::new(
            Code::RESOURCE_LIMIT,
            format!("the tool went over its `{limit}` of {value}"),
        );
        AttemptEnd::FailedByCaller(
            error
                .with_detail("limit", limit)
                .with_detail("value", value)
                .into(),
        )
    };
    match report.end {
        RunEnd::Exited(0)
            if matches!(
                job.program.entry,
                EntryPoint::Command {
                    output: Output::Text,
                    ..
                }
            ) =>
        {
            match std::str::from_utf8(&report.stdout) {
                Ok(text) => accept_result(Json::of(&text).expect("a string always serialises")),
                Err(_) if job.compiled.result.is_some() => {
                    let what =
                        "the tool's output is not UTF-8, so it cannot match its `result_schema`"
                            .to_owned();
                    AttemptEnd::FailedByTool(failure(Code::TOOL_FAILED, what).into())
                }
                // The result will be a reference to a file that holds those bytes.
                Err(_) => AttemptEnd::Succeeded(Outcome::default()),
            }
        }
        RunEnd::Exited(0) => read_json(&report.stdout).map_or_else(
            |error| {
                let what = format!(
                    "the tool's output is not JSON ({error}), and it has no `output: text`"
                );
                AttemptEnd::FailedByTool(failure(Code::TOOL_FAILED, what).into())
            },
            accept_result,
        ),
        RunEnd::Exited(code) => {
            let message = match host_failure(job, report) {
                Some(HostFailure::Parameters(problems)) => {
                    let error = validation::mismatch_error(Side::Parameters, &problems);
                    return AttemptEnd::FailedByCaller(error.into());
                }
                Some(HostFailure::Message(message)) => Some(one_line(job, message)),
                Some(HostFailure::Script(message)) => Some(with_line_breaks(job, message)),
                None => None,
            };
            let exited = |kind, after: &str| {
                let error = match &message {
                    Some(message) if after.is_empty() => CallError::new(kind, message),
                    Some(message) => {
                        CallError::new(kind, format!("{after}the tool failed: {message}"))
                    }
                    None => failure(kind, format!("{after}the tool exited with code {code}")),
                };
                error.with_detail("exit_code", code)
            };
            let wants_memory = || {
                log.contains("Permission")
                    && SHARED_MEMORY_SIGNS.iter().any(|sign| log.contains(sign))
            };
            if let Some(denial) = denials.last() {
                let error = exited(
                    denial.code,
                    &format!("{}. After that refusal ", denial.reason),
                );
                AttemptEnd::FailedByCaller(error.with_detail("host", denial.target.as_str()).into())
            } else if isolation == Isolation::Landlock && wants_memory() {
                let why = "the tier `landlock` has no /dev/shm: `toolbus doctor` says how to \
                           get `namespaces`. Without it ";
                AttemptEnd::FailedByCaller(exited(Code::NO_SANDBOX, why).into())
            } else if code == BAD_INPUT_EXIT {
                AttemptEnd::FailedByCaller(exited(Code::TOOL_FAILED, "").into())
            } else {
                AttemptEnd::FailedByTool(exited(Code::TOOL_FAILED, "").into())
            }
        }
        RunEnd::Signalled(signal) => AttemptEnd::FailedByTool(
            failure(
                Code::SIGNALLED,
                format!("the tool was killed by signal {signal}"),
            )
            .with_detail("signal", signal)
            .into(),
        ),
        RunEnd::TimedOut => timed_out(job, failure),
        RunEnd::OverLimit(Limit::Stdout) => too_large(
            format!("the tool's result is over {} MiB", MAX_ARTIFACT_BYTES / MIB),
            "result",
        ),
        RunEnd::OverLimit(Limit::OutFiles) => too_large(
            format!(
                "$TOOLBUS_OUT must hold at most {MAX_OUT_FILES} readable files of {} MiB in all",
                MAX_ARTIFACT_BYTES / MIB
            ),
            "artifacts",
        ),
        RunEnd::OverLimit(Limit::Memory) => over_limit("memory_mb", limits.memory_mb),
        RunEnd::OverLimit(Limit::Cpu) => over_limit("cpu_millicores", limits.cpu_millicores),
        RunEnd::OverLimit(Limit::Processes) => over_limit("processes", limits.processes),
        RunEnd::OverLimit(Limit::Scratch) => over_limit("scratch_mb", limits.scratch_mb),
        RunEnd::Killed | RunEnd::LeaseLapsed => job.stop_signal.stop_reason(),
        RunEnd::NotStarted(SetupFailure::LeaseLapsed) => AttemptEnd::HandedBack,
        RunEnd::NotStarted(ref failure) => {
            AttemptEnd::NotStarted(setup_error(failure.clone()).into())
        }
    }
}

/// Returns what a function's host has said about its failure. The tool could have written it, so
/// none of it is trusted.
fn host_failure(job: &Job, report: &Report) -> Option<HostFailure> {
    job.program.handler()?;
    serde_json::from_slice(&report.stdout).ok()
}

fn one_line(job: &Job, message: String) -> String {
    if job.has_secrets() {
        return whole_or_nothing(message);
    }
    let words: Vec<_> = message.split_whitespace().collect();
    excerpt(&words.join(" "), MAX_FAILURE_BYTES).into_owned()
}

fn with_line_breaks(job: &Job, message: String) -> String {
    if job.has_secrets() {
        return whole_or_nothing(message);
    }
    excerpt(&message, MAX_SCRIPT_FAILURE_BYTES).into_owned()
}

/// A message that may hold a secret is left whole, since no mask would find a part of one.
fn whole_or_nothing(message: String) -> String {
    if message.len() <= STDERR_TAIL_BYTES {
        message
    } else {
        "the tool failed with a message that is too long to show".to_owned()
    }
}

pub(super) fn with_log(code: Code, what: String, log: &str) -> CallError {
    match log.trim() {
        "" => CallError::new(code, what),
        log => CallError::new(code, format!("{what}: {log}")),
    }
}

/// Returns the error for a long-lived program, which `subject` names, that went over a limit.
pub(super) fn resident_over_limit(subject: &str, limit: Limit) -> CallError {
    let name = match limit {
        Limit::Memory => "memory_mb",
        Limit::Processes => "processes",
        Limit::Cpu => "cpu_millicores",
        Limit::Scratch | Limit::Stdout | Limit::OutFiles => "scratch_mb",
    };
    let message = format!("{subject} went over its `{name}`");
    CallError::new(Code::RESOURCE_LIMIT, message).with_detail("limit", name)
}

pub(super) fn timed_out(job: &Job, failure: impl Fn(Code, String) -> CallError) -> AttemptEnd {
    let seconds = job.limits.timeout_seconds;
    let error = failure(
        Code::TIMEOUT,
        format!("the tool did not finish within {seconds} s"),
    );
    AttemptEnd::FailedByTool(error.with_detail("timeout_seconds", seconds).into())
}

fn read_json(stdout: &[u8]) -> serde_json::Result<Json> {
    if stdout.trim_ascii().is_empty() {
        return Json::of(&());
    }
    serde_json::from_slice(stdout.strip_prefix("\u{feff}".as_bytes()).unwrap_or(stdout))
}

/// Accepts a tool's result if it is within the limits. Its schema is checked afterwards, by the
/// evaluator.
pub(crate) fn accept_result(result: Json) -> AttemptEnd {
    let check = || match result.check() {
        Ok(()) => Ok(()),
        Err(error @ TreeError::TooDeep) => Err(CallError::new(
            Code::TOO_LARGE,
            format!("the tool's result {error}"),
        )),
        Err(error) => Err(CallError::new(
            Code::TOOL_FAILED,
            format!("the tool's result {error}"),
        )),
    };
    let checked = match result.as_str().len() {
        bytes if bytes > MAX_ARTIFACT_BYTES => {
            return too_large(
                format!(
                    "the tool's result is over {} MiB as JSON",
                    MAX_ARTIFACT_BYTES / MIB
                ),
                "result",
            );
        }
        bytes if bytes <= MAX_INLINE_PARSE_BYTES => check(),
        bytes if bytes <= MAX_RESULT_BYTES => block_in_place(check),
        // A larger result will be stored as a file.
        _ => Ok(()),
    };
    checked.map_or_else(
        |error| AttemptEnd::FailedByTool(error.into()),
        |()| AttemptEnd::Succeeded(Outcome::success(result)),
    )
}

fn too_large(what: String, side: &str) -> AttemptEnd {
    AttemptEnd::FailedByCaller(
        CallError::new(Code::TOO_LARGE, format!("{what}: ask it for less"))
            .with_detail("side", side)
            .into(),
    )
}

/// Returns the error for a tool that provably never started.
pub(super) fn setup_error(failure: SetupFailure) -> CallError {
    match failure {
        SetupFailure::Sandbox { cause, remedy } => CallError::new(
            Code::NO_SANDBOX,
            format!("the worker cannot build a sandbox: {cause}. Remedy: {remedy}"),
        )
        .with_detail("cause", cause)
        .with_detail("remedy", remedy),
        SetupFailure::Mount { path, reason } => CallError::for_field(
            Code::FILESYSTEM_DENIED,
            "permissions.filesystem",
            format!(
                "asks for {}: {reason} (see the worker's TOOLBUS_ALLOW_PATHS)",
                path.display()
            ),
        ),
        SetupFailure::Command { reason } => CallError::for_field(
            Code::TOOL_FAILED,
            "run.command",
            format!("did not start: {reason}"),
        ),
        SetupFailure::LeaseLapsed | SetupFailure::ParentGone => {
            CallError::new(Code::NO_SANDBOX, "the sandbox was not ready in time")
        }
    }
}
