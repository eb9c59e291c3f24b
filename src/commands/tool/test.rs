//! `toolbus tool test`: a manifest's examples in the real sandbox, with no service.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use toolbus_cli_support::output::{Printer, exit_code, note, say};
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_core::manifest::CompiledManifest;
use toolbus_core::resource_limits::resolve_limits;
use toolbus_schemas::manifest::{Example, Program};
use toolbus_schemas::resources::Bounds;
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::{Json, Manifest, Outcome, TenantId, excerpt};
use toolbus_worker::sandbox::{Job, Sandbox, StagedTool, StopSignal, ToolContext};

use crate::commands::tool_files;
use crate::settings::SandboxArgs;

/// Nothing renews an example's lease, so it lasts this much longer than the example can.
const LEASE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// A manifest, a tool's folder, or a folder of those
    path: PathBuf,
    #[command(flatten)]
    sandbox: SandboxArgs,
}

#[derive(Serialize)]
struct ExampleResult {
    tool_id: String,
    example: usize,
    ok: bool,
    problem: Option<String>,
    #[serde(flatten)]
    outcome: Outcome,
    // These two are taken out of `outcome`, which would leave out what is false or zero.
    cached: bool,
    execution_metadata: ExecutionMetadata,
    /// The names of the files that the tool left in `$TOOLBUS_OUT`.
    files: Vec<String>,
}

struct ToolUnderTest<'a> {
    sandbox: &'a Sandbox,
    manifest: &'a Manifest,
    compiled: CompiledManifest,
    program: &'a Program,
    stage: Arc<StagedTool>,
}

pub async fn run(args: &Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let sandbox = Sandbox::start(
        &std::env::current_exe()?,
        args.sandbox.for_development().await?.config(),
    );
    let mut results = Vec::new();
    for source in tool_files::find_manifests(&args.path)? {
        let tried = async { run_examples(&sandbox, &tool_files::load_manifest(&source)?).await };
        results.extend(tried.await.with_context(|| source.display().to_string())?);
    }
    let passed = results.iter().filter(|result| result.ok).count();
    #[derive(Serialize)]
    struct Report<'a> {
        ok: bool,
        items: &'a [ExampleResult],
    }
    printer.show(
        &Report {
            ok: passed == results.len(),
            items: &results,
        },
        |_| {
            for example in &results {
                print_example_result(example);
            }
            say!("\n{passed} of {} passed", results.len());
        },
    )?;
    Ok(exit_code(passed == results.len()))
}

async fn run_examples(
    sandbox: &Sandbox,
    manifest: &Manifest,
) -> anyhow::Result<Vec<ExampleResult>> {
    let program = manifest
        .run
        .program()
        .context("only a sandboxed tool can be tested")?;
    let examples: Vec<_> = (1..)
        .zip(&manifest.examples)
        .filter(|(_, example)| example.parameters.is_some())
        .collect();
    ensure!(
        !examples.is_empty(),
        "it has no example to run: add `examples: [{{parameters: {{...}}, result: ...}}]`"
    );
    sandbox.tiers.choose(manifest.isolation)?;
    if program.image.is_some() || !program.packages.is_empty() {
        note!("preparing the packages or image of {}", manifest.tool_id);
    }
    let pinned = sandbox.environments.pin(Some(program)).await?;
    let stage = sandbox
        .stage(program, program.files.clone(), pinned.as_ref())
        .await?
        .into();
    let tool = ToolUnderTest {
        sandbox,
        manifest,
        compiled: toolbus_core::manifest::compile(manifest)?,
        program,
        stage,
    };
    let mut results = Vec::new();
    for (number, example) in examples {
        let (mut outcome, files) = tool.call(example).await?;
        let problem = find_mismatch(example, &outcome);
        results.push(ExampleResult {
            tool_id: manifest.tool_id.to_string(),
            example: number,
            ok: problem.is_none(),
            problem,
            cached: std::mem::take(&mut outcome.cached),
            execution_metadata: std::mem::take(&mut outcome.execution_metadata),
            outcome,
            files,
        });
    }
    Ok(results)
}

impl ToolUnderTest<'_> {
    async fn call(&self, example: &Example) -> anyhow::Result<(Outcome, Vec<String>)> {
        let Self {
            sandbox,
            manifest,
            compiled,
            program,
            stage,
        } = self;
        let mut parameters = Json::of(&example.parameters)?.tree()?;
        let unbound = Bounds::default();
        let admitted = compiled.parameters.accept(&mut parameters);
        let operator = &sandbox.config.bounds;
        let limits = match admitted.and_then(|_| {
            resolve_limits(operator, [&unbound; 2], manifest, &compiled.hosts, &unbound)
        }) {
            Ok(limits) => limits,
            Err(refusal) => return Ok((refusal.into(), Vec::new())),
        };
        let tenant_id: TenantId = "test".parse().expect("a valid name");
        let timeout = Duration::from_secs_f64(limits.timeout_seconds);
        let began = Instant::now();
        let tool_id = &*manifest.tool_id;
        let deadline = chrono::Utc::now() + timeout;
        let job = Job {
            manifest,
            compiled,
            program,
            staged: stage,
            limits: &limits,
            parameters: &parameters.to_json(),
            credentials: &[],
            has_sensitive_parameters: false,
            inputs_dir: None,
            context: ToolContext {
                invocation_id: "test",

                tool_id,
                attempt: 1,
                deadline,
                ..ToolContext::for_tenant(&tenant_id)
            },
            stop_signal: StopSignal::without_lease(2 * timeout + LEASE),
            lease: LEASE,
            announce_start: &|| {},
            progress: tokio::sync::watch::channel(None).0,
            tool_requests: None,
        };
        let mut ran = sandbox.run(&job).await;
        // A resident function's process is still starting, or is about to be restarted.
        while let AttemptEnd::PausedByUpstream(pause) = ran.ending {
            tokio::time::sleep(pause).await;
            ran = sandbox.run(&job).await;
        }
        let (AttemptEnd::Succeeded(mut outcome)
        | AttemptEnd::FailedByTool(mut outcome)
        | AttemptEnd::FailedByCaller(mut outcome)
        | AttemptEnd::FailedBeforeEffect(mut outcome)
        | AttemptEnd::NotStarted(mut outcome)) = ran.ending
        else {
            anyhow::bail!("the sandbox runner gave no report");
        };
        if let Some((check, result)) = compiled.result.as_ref().zip(outcome.result.as_ref())
            && let Err(error) = check.accept(&mut result.tree()?)
        {
            outcome = Outcome {
                result: None,
                error: Some(error),
                ..outcome
            };
        }
        outcome.execution_metadata.duration_ms = began.elapsed().as_millis() as u64;
        Ok((
            outcome,
            ran.files.into_iter().map(|file| file.name).collect(),
        ))
    }
}

fn find_mismatch(example: &Example, outcome: &Outcome) -> Option<String> {
    let result = outcome
        .result
        .as_ref()
        .and_then(|result| result.parse().ok())
        .unwrap_or(json!(null));
    match (example.error, &outcome.error, &example.result) {
        (Some(expected), Some(error), _) if error.code == expected => None,
        (Some(expected), None, _) => Some(format!("expected {expected}, and it succeeded")),
        (_, Some(error), _) => Some(error.to_string()),
        (None, None, Some(expected)) if !matches_expected(expected, &result) => Some(format!(
            "expected {expected}, and got {}",
            excerpt(&result.to_string(), 2000)
        )),
        (None, None, _) => None,
    }
}

/// Compares a result with the expected one. An object may have more fields than were expected, and
/// `2` equals `2.0`.
fn matches_expected(expected: &Value, found: &Value) -> bool {
    match (expected, found) {
        (Value::Object(expected), Value::Object(found)) => {
            expected.iter().all(|(name, expected)| {
                found
                    .get(name)
                    .is_some_and(|found| matches_expected(expected, found))
            })
        }
        (Value::Array(expected), Value::Array(found)) => {
            expected.len() == found.len()
                && expected
                    .iter()
                    .zip(found)
                    .all(|(expected, found)| matches_expected(expected, found))
        }
        (Value::Number(one), Value::Number(other)) if one.is_f64() || other.is_f64() => {
            one.as_f64() == other.as_f64()
        }
        _ => expected == found,
    }
}

fn print_example_result(
    ExampleResult {
        tool_id,
        example,
        ok,
        problem,
        outcome,
        cached: _,
        execution_metadata: used,
        files,
    }: &ExampleResult,
) {
    let notes = [
        format!("{} ms", used.duration_ms),
        format!("{} MB", used.memory_peak_mb),
    ];
    let notes: Vec<_> = notes
        .into_iter()
        .chain(used.isolation.clone())
        .chain(used.start.clone())
        .collect();
    say!(
        "{:4}  {tool_id}, example {example} ({})",
        if *ok { "ok" } else { "FAIL" },
        notes.join(", ")
    );
    let result = outcome
        .result
        .as_ref()
        .filter(|_| *ok)
        .map(|result| excerpt(result.as_str(), 200).into_owned());
    let log = outcome
        .log
        .clone()
        .filter(|_| !ok && outcome.error.is_none());
    let files = files.iter().map(|name| format!("artifact: {name}"));
    let lines = problem
        .clone()
        .into_iter()
        .chain(result)
        .chain(log)
        .chain(files);
    for line in lines {
        say!("      {}", line.trim_end());
    }
}
