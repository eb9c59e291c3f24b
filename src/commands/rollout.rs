//! `toolbus rollout`: gives a new version to some callers first, or rolls it back.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, bail};
use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, print_table, say};
use toolbus_schemas::api::{Page, RolloutChange, RolloutStatus};
use toolbus_schemas::version;

use crate::settings::RuntimeArgs;
use crate::tool_source::sandbox::LocalSandbox;
use crate::tool_source::{self, Source, written};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    client: ClientArgs,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each rollout, with the error rate of each version (the default)
    Status,
    /// Give a version to some callers only, or change who gets it. What is not given is kept
    Start {
        /// NAME@VERSION, or a manifest or a tool's folder, which is then registered
        tool: String,
        /// The percentage of callers that get it
        #[arg(
            long,
            required_unless_present_any = ["projects", "no_projects"],
            value_parser = clap::value_parser!(u8).range(..=100)
        )]
        percent: Option<u8>,
        /// Give it to all of this project's calls; repeat it for more
        #[arg(long = "project", value_name = "PROJECT")]
        projects: Vec<String>,
        /// Take it back from the projects that have it
        #[arg(long, conflicts_with = "projects")]
        no_projects: bool,
    },
    /// Give the newest version to every caller
    Finish { tool: String },
    /// Go back to the version before, with or without a rollout
    Back { tool: String },
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    match args.action.unwrap_or(Action::Status) {
        Action::Status => printer.show(
            &Page {
                items: http.rollouts().await?,
                next_cursor: None,
            },
            |page| {
                for rollout in &page.items {
                    print_rollout(rollout);
                }
                if page.items.is_empty() {
                    say!("no version is being rolled out");
                }
            },
        ),
        Action::Start {
            tool,
            percent,
            projects,
            no_projects,
        } => {
            let (tool_id, version, manifest) = match tool
                .split_once('@')
                .filter(|_| !Path::new(&tool).exists())
            {
                Some((tool_id, version)) => (
                    tool_id.to_owned(),
                    version::parse(version).map_err(anyhow::Error::msg)?,
                    None,
                ),
                None => {
                    let found = tool_source::find(Path::new(&tool))
                        .context("give NAME@VERSION, a manifest or a tool's folder")?;
                    let [Source::Manifest(path)] = &found[..] else {
                        bail!(
                            "{tool} is not one tool's manifest: give NAME@VERSION, and then register it"
                        );
                    };
                    let mut sandbox = LocalSandbox::new(args.runtime.config());
                    let manifest = written::load_manifest(&mut sandbox, path).await?;
                    let version = manifest
                        .version
                        .clone()
                        .context("give the manifest a `version`")?;
                    (manifest.tool_id.to_string(), version, Some(manifest))
                }
            };
            // If the version is already registered, registering it again checks that its content is
            // the same, before any caller is moved.
            if let Some(manifest) = &manifest
                && http
                    .manifest(&tool_id, Some(&version.to_string()))
                    .await
                    .is_ok()
            {
                http.register(manifest).await?;
            }
            // Start the rollout before registering a new version, so that there is no moment in
            // which every caller gets it.
            let projects = (no_projects || !projects.is_empty()).then_some(Some(projects));
            let change = RolloutChange {
                version,
                percent: percent.map(Some),
                projects,
            };
            let started = http.change_rollout(&tool_id, &change).await?;
            if let Some(manifest) = manifest {
                let remedy = format!(
                    "the version is not registered. Mend it and start again, or \
                     `toolbus rollout finish {tool_id}`"
                );
                http.register(&manifest).await.context(remedy)?;
            }
            printer.show(&started, print_rollout)
        }
        Action::Finish { tool } => printer.show(&http.finish_rollout(&tool).await?, |_| {
            say!("every caller now gets the newest version of {tool}")
        }),
        Action::Back { tool } => printer.show(&http.roll_back(&tool).await?, |back| {
            for version in &back.deprecated {
                say!("{tool} {version} is deprecated");
            }
            say!("calls of {tool} now get {}", back.version);
        }),
    }
}

fn print_rollout(
    RolloutStatus {
        tool_id,
        rollout,
        versions,
        ..
    }: &RolloutStatus,
) {
    let projects = String::from_iter(
        rollout
            .projects
            .iter()
            .map(|project| format!(", and the project {project}")),
    );
    say!(
        "{tool_id} {} goes to {}% of callers{projects}",
        rollout.version,
        rollout.percent
    );
    let rows = versions.iter().map(|each| {
        [
            each.version.to_string(),
            each.calls.to_string(),
            each.failures.to_string(),
            format!("{:.1}%", each.error_rate * 100.0),
        ]
    });
    print_table(["VERSION", "CALLS", "FAILURES", "ERROR RATE"], rows);
}
