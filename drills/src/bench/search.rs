//! Measures the search's recall on a labelled set, through the HTTP API alone.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::json;
use toolbus_cli_support::output::{Printer, note, print_table, say};
use toolbus_client::{Http, Request};
use toolbus_core::manifest::decode;
use toolbus_schemas::Name;
use toolbus_schemas::api::{Search, SearchStatus};

use super::Args;

const REQUEST_CONCURRENCY: usize = 16;
const SEARCH_CONCURRENCY: usize = 2;
/// How long a call may take, and how long indexing may go without progress.
const STALL_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
#[command(next_help_heading = "For `search`")]
pub(super) struct LabelledSetArgs {
    /// A JSON object that maps each tool's name to its description
    #[arg(long, value_name = "FILE")]
    tools: Option<PathBuf>,
    /// JSON Lines of {"query", "tool"}, to search for
    #[arg(long, value_name = "FILE")]
    queries: Option<PathBuf>,
    /// Other such lines, to replay as calls with an intent
    #[arg(long, value_name = "FILE")]
    usage: Option<PathBuf>,
}

#[derive(Deserialize)]
struct LabelledQuery {
    query: String,
    tool: String,
}

#[derive(Serialize)]
struct Recall {
    at_1: f64,
    at_5: f64,
}

pub(super) async fn run(args: &Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let (tools, queries) = args
        .set
        .tools
        .as_ref()
        .zip(args.set.queries.as_ref())
        .context("give --tools and --queries")?;
    let described: IndexMap<String, String> = serde_json::from_str(&read_text_file(tools)?)
        .with_context(|| format!("{} must map each name to a description", tools.display()))?;
    let ids = tool_ids_by_name(described.keys());
    let queries = read_labelled_queries(queries, &ids)?;
    let usage = args
        .set
        .usage
        .as_ref()
        .map(|path| read_labelled_queries(path, &ids))
        .transpose()?;

    let http = args
        .system
        .client
        .http_with(args.create_tenant().await?.1)?;
    register_echo_tools(
        &http,
        described
            .iter()
            .map(|(name, description)| (ids[name].clone(), description.clone())),
    )
    .await?;
    let status = wait_until_indexed(&http).await?;
    let cold = measure_recall(&http, &queries).await?;
    let mut learned = None;
    if let Some(usage) = &usage {
        note!("replaying {} calls", usage.len());
        let call = async |used: &LabelledQuery| {
            let request = Request {
                intent: Some(used.query.clone()),
                ..Request::new(&used.tool, json!({}))
            };
            http.invoke(request, STALL_TIMEOUT)
                .await?
                .error
                .map_or(anyhow::Ok(()), |error| Err(error.into()))
        };
        stream::iter(usage)
            .map(call)
            .buffer_unordered(REQUEST_CONCURRENCY)
            .try_collect::<()>()
            .await?;
        wait_until_indexed(&http).await?;
        learned = Some(measure_recall(&http, &queries).await?);
    }
    let report = json!({
        "mode": status.mode,
        "model": status.model,
        "tools": ids.len(),
        "queries": queries.len(),
        "cold": cold,
        "learned": learned,
    });
    printer.show(&report, |_| {
        let rows = [("cold", Some(&cold)), ("after the usage", learned.as_ref())].into_iter();
        let rows = rows.filter_map(|(name, recall)| {
            Some([
                name.to_owned(),
                format!("{:.3}", recall?.at_1),
                format!("{:.3}", recall?.at_5),
            ])
        });
        print_table(["", "RECALL@1", "RECALL@5"], rows);
        say!(
            "\n{} queries over {} tools, {}.",
            queries.len(),
            ids.len(),
            status
                .model
                .as_ref()
                .map_or("by words alone".to_owned(), |model| format!("with {model}"))
        );
    })
}

fn read_text_file(path: &Path) -> anyhow::Result<String> {
    let read = || anyhow::Ok(decode(&std::fs::read(path)?)?.into_owned());
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Maps each name to a valid and distinct tool id.
fn tool_ids_by_name<'a>(names: impl Iterator<Item = &'a String>) -> IndexMap<String, String> {
    let mut taken = HashSet::new();
    let id = |(number, name): (usize, &String)| {
        let mut id: String = name
            .chars()
            .map(|c| {
                if c.is_ascii_alphanumeric() || c == '-' {
                    c
                } else {
                    '_'
                }
            })
            .collect();
        if !Name::is_valid(&id) || !taken.insert(id.clone()) {
            id = format!("{id:.50}__{number}");
        }
        (name.clone(), id)
    };
    names.enumerate().map(id).collect()
}

/// Reads JSON Lines of labelled queries, and replaces each tool's name with its id.
fn read_labelled_queries(
    path: &Path,
    ids: &IndexMap<String, String>,
) -> anyhow::Result<Vec<LabelledQuery>> {
    let text = read_text_file(path)?;
    let mut all = Vec::new();
    for (index, line) in text
        .lines()
        .enumerate()
        .filter(|(_, line)| !line.trim().is_empty())
    {
        let place = || format!("{}, line {}", path.display(), index + 1);
        let LabelledQuery { query, tool } = serde_json::from_str(line).with_context(place)?;
        ensure!(!query.trim().is_empty(), "{}: the query is empty", place());
        all.push(LabelledQuery {
            query,
            tool: ids
                .get(&tool)
                .with_context(|| format!("{}: there is no tool {tool:?}", place()))?
                .clone(),
        });
    }
    ensure!(!all.is_empty(), "{} has no lines", path.display());
    Ok(all)
}

/// Registers an echo tool for each pair of an id and a description.
pub(super) async fn register_echo_tools(
    http: &Http,
    tools: impl Iterator<Item = (String, String)>,
) -> anyhow::Result<()> {
    let register = async |(tool_id, description): (String, String)| {
        let run = json!({"kind": "builtin", "name": "echo"});
        let manifest = json!({
            "tool_id": tool_id,
            "description": description,
            "side_effects": "pure",
            "run": run,
        });
        http.register(
            &toolbus_core::manifest::read(manifest.to_string().as_bytes()).context(tool_id)?,
        )
        .await?;
        anyhow::Ok(())
    };
    stream::iter(tools)
        .map(register)
        .buffer_unordered(REQUEST_CONCURRENCY)
        .try_collect()
        .await
}

/// Waits until the model has loaded, and everything has been counted and embedded.
pub(super) async fn wait_until_indexed(http: &Http) -> anyhow::Result<SearchStatus> {
    let mut last = None;
    let mut moved_at = Instant::now();
    let mut noted_at = Instant::now();
    loop {
        let status = http.search_status().await?;
        let is_loading = status
            .notice
            .as_ref()
            .is_some_and(|notice| notice.ends_with("loading"));
        if (status.pending == 0 || status.model.is_none())
            && status.lag_seconds == 0.0
            && !is_loading
        {
            return Ok(status);
        }
        if last.replace(status.pending) != Some(status.pending)
            || status.lag_seconds > 0.0 && status.lag_seconds < STALL_TIMEOUT.as_secs_f64()
        {
            moved_at = Instant::now();
        }
        ensure!(
            moved_at.elapsed() < STALL_TIMEOUT,
            "indexing has stalled: {}",
            json!(status)
        );
        if noted_at.elapsed() > Duration::from_secs(15) {
            note!(
                "{} texts to embed; counting is {:.0} s behind",
                status.pending,
                status.lag_seconds
            );
            noted_at = Instant::now();
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

async fn measure_recall(http: &Http, queries: &[LabelledQuery]) -> anyhow::Result<Recall> {
    note!("searching {} times", queries.len());
    let place = async |labelled: &LabelledQuery| {
        let hits = http
            .search(
                &Search {
                    query: labelled.query.clone(),
                    limit: Some(5),
                    ..Search::default()
                },
                &[],
            )
            .await?;
        anyhow::Ok(
            hits.items
                .iter()
                .position(|hit| hit.tool_id == labelled.tool),
        )
    };
    let places: Vec<_> = stream::iter(queries)
        .map(place)
        .buffer_unordered(SEARCH_CONCURRENCY)
        .try_collect()
        .await?;
    let within = |count| {
        places
            .iter()
            .flatten()
            .filter(|place| **place < count)
            .count() as f64
            / places.len() as f64
    };
    Ok(Recall {
        at_1: within(1),
        at_5: within(5),
    })
}
