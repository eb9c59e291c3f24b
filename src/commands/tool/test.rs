//! `toolbus tool test`: tools' examples in the real sandbox, with no service.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context as _, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use toolbus_cli_support::output::{Printer, exit_code, note, say};
use toolbus_core::redaction::masking::{self, Secrets};
use toolbus_schemas::manifest::Example;
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::{Json, Manifest, Outcome, excerpt};
use toolbus_worker::sandbox::StagedBundle;

use super::test_credentials::TestCredentials;
use crate::settings::SandboxArgs;
use crate::tool_source::sandbox::{LocalRun, LocalSandbox};
use crate::tool_source::{self, Source, describe, written};

#[derive(clap::Args)]
pub struct Args {
    /// A project, a Python file or a manifest, or a folder of those
    path: PathBuf,
    /// A credential for the tools that use it, as NAME[:KIND:PLACE][@HOST]=FILE, such as
    /// crm=token.txt or crm:header:X-Api-Key@crm.example=-
    #[arg(long = "credential", value_name = "NAME=FILE")]
    credentials: Vec<String>,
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

pub async fn run(args: &Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let credentials = TestCredentials::read(&args.credentials)?;
    let mut sandbox = LocalSandbox::new(args.sandbox.for_development().await?.config());
    let mut results = Vec::new();
    for source in tool_source::find(&args.path)? {
        let tested = test_source(&mut sandbox, &source, &credentials).await;
        results.extend(tested.with_context(|| source.path().display().to_string())?);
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

async fn test_source(
    sandbox: &mut LocalSandbox,
    source: &Source,
    credentials: &TestCredentials,
) -> anyhow::Result<Vec<ExampleResult>> {
    let (tools, staged) = match source {
        Source::Manifest(path) => {
            let manifest = written::load_manifest(sandbox, path).await?;
            let program = manifest
                .run
                .program()
                .context("only a sandboxed tool can be tested")?;
            let staged = sandbox.stage(program, program.files.clone()).await?;
            (vec![manifest], staged)
        }
        Source::Project(project) => {
            let described =
                describe::describe_project(sandbox, project, &credentials.hosts()).await?;
            (described.bundle.tools, described.staged)
        }
    };
    let mut results = Vec::new();
    for manifest in &tools {
        let of_tool = run_examples(sandbox, manifest, &staged, credentials).await?;
        if of_tool.is_empty() && tools.len() > 1 {
            note!("warning: {} has no example to run", manifest.tool_id);
        }
        results.extend(of_tool);
    }
    ensure!(
        !results.is_empty(),
        "it has no example to run: give a tool `examples`, each with `parameters` and a `result`"
    );
    Ok(results)
}

async fn run_examples(
    sandbox: &mut LocalSandbox,
    manifest: &Manifest,
    staged: &Arc<StagedBundle>,
    credentials: &TestCredentials,
) -> anyhow::Result<Vec<ExampleResult>> {
    let staged = Arc::new(Arc::clone(staged).into());
    let mut results = Vec::new();
    for (number, example) in (1..).zip(&manifest.examples) {
        let Some(parameters) = &example.parameters else {
            continue;
        };
        let LocalRun { mut outcome, files } = match credentials.for_tool(manifest) {
            Ok(own) => {
                let parameters = Json::of(parameters)?.tree()?;
                let mut run = sandbox.call(manifest, &staged, parameters, &own).await?;
                let secrets: Secrets = own
                    .iter()
                    .flat_map(|each| each.credential.masked_spellings())
                    .collect();
                masking::mask_outcome(&mut run.outcome, &|text| secrets.hide(text));
                run
            }
            Err(missing) => LocalRun {
                outcome: missing.into(),
                files: Vec::new(),
            },
        };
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
    let is_in_error = |log: &str| problem.iter().any(|problem| problem.contains(log.trim()));
    let log = outcome.log.clone().filter(|log| !ok && !is_in_error(log));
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
