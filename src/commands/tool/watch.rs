//! `toolbus tool add --watch`: registers a draft at each save.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use toolbus_cli_support::output::{Printer, note};
use toolbus_client::Http;
use toolbus_schemas::api::{Registered, ToolDetails};
use toolbus_schemas::version::{self, ToolStatus};

use super::add::{self, Args};
use crate::commands::serve;
use crate::tool_source::sandbox::LocalSandbox;
use crate::tool_source::{Source, files};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Each watched file with its size and the time of its last change.
type Snapshot = Vec<(PathBuf, u64, Option<SystemTime>)>;

pub async fn run(http: &Http, args: &Args, printer: Printer) -> anyhow::Result<ExitCode> {
    // A mistyped path should end the command, and not be waited on.
    let sources = add::find_all(args)?;
    let stop = serve::cancel_on_signal()?;
    stop.run_until_cancelled(watch(http, args, sources, printer))
        .await;
    note!(
        "any draft stays until its tool is registered again, which `toolbus tool add` does for good"
    );
    Ok(ExitCode::SUCCESS)
}

async fn watch(http: &Http, args: &Args, sources: Vec<Source>, printer: Printer) {
    let mut sandbox = LocalSandbox::new(args.runtime.config());
    let mut watched: Vec<_> = sources.iter().map(watched_path).collect();
    watched.extend(args.paths.iter().cloned());
    watched.sort();
    watched.dedup();
    let mut registered = Vec::new();
    loop {
        // A save during the registration counts as a change.
        let before = snapshot(&watched);
        if let Err(error) =
            register_drafts(http, args, &mut sandbox, &mut registered, printer).await
        {
            note!("error: {error:#}");
        }
        note!("watching for changes");
        while snapshot(&watched) == before {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

/// Also removes the drafts in `registered` whose tools have since been renamed or deleted.
async fn register_drafts(
    http: &Http,
    args: &Args,
    sandbox: &mut LocalSandbox,
    registered: &mut Vec<Registered>,
    printer: Printer,
) -> anyhow::Result<()> {
    let report = add::register_all(http, sandbox, &add::find_all(args)?, true).await?;
    report.show(printer)?;
    registered.retain(|old| report.items.iter().all(|new| new.tool_id != old.tool_id));
    // A tool whose file has an error is missing too.
    if report.errors.is_empty() {
        for gone in registered
            .drain(..)
            .filter(|gone| version::is_draft(&gone.version))
        {
            let details = http
                .tool(&gone.tool_id, None)
                .await?
                .parse::<ToolDetails>()?
                .versions;
            for draft in details.iter().filter(|each| {
                version::is_draft(&each.version) && each.status != ToolStatus::Removed
            }) {
                http.set_tool_status(
                    &gone.tool_id,
                    Some(&draft.version.to_string()),
                    ToolStatus::Removed,
                )
                .await?;
            }
            note!("removed the draft of {}", gone.tool_id);
        }
    }
    registered.extend(report.items);
    Ok(())
}

fn watched_path(source: &Source) -> PathBuf {
    match source {
        Source::Project(project) if project.names.len() > 1 => project.root.clone(),
        Source::Manifest(path) if files::is_tool_manifest(path) => path.with_file_name("."),
        _ => source.path().to_owned(),
    }
}

fn snapshot(watched: &[PathBuf]) -> Snapshot {
    let files_of = |path: &Path| match path.is_dir() {
        true => files::list_files(path)
            .unwrap_or_default()
            .iter()
            .map(|name| path.join(name))
            .collect(),
        false => vec![path.to_owned()],
    };
    let describe = |file: PathBuf| {
        let metadata = file.metadata().ok()?;
        Some((file, metadata.len(), metadata.modified().ok()))
    };
    watched
        .iter()
        .flat_map(|path| files_of(path))
        .filter_map(describe)
        .collect()
}
