//! `toolbus invoke`: calls a tool and prints its result.

use std::convert::Infallible;
use std::io::Read;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use indexmap::IndexMap;
use toolbus_cli_support::dev_folder::shell_quote;
use toolbus_cli_support::options::{ClientArgs, parse_seconds};
use toolbus_cli_support::output::{Printer, exit_code, note, pretty_json, say};
use toolbus_client::Http;
use toolbus_schemas::api::History;
use toolbus_schemas::bridge::{DocumentContext, ResumeFrom};
use toolbus_schemas::limits::{MAX_REQUEST_BYTES, MIB};
use toolbus_schemas::resources::Limits;
use toolbus_schemas::{AgentContext, Json, Name, Request};

const EXPLAIN_DELAY: Duration = Duration::from_millis(1500);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    call: CallArgs,
    /// The invocation's id. The same id again gets the same outcome and no second run
    #[arg(long)]
    id: Option<String>,
    #[arg(long)]
    idempotency_key: Option<String>,
    /// 1 to 10, 10 first
    #[arg(long)]
    priority: Option<u8>,
    /// A timeout shorter than the tool's own
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
    /// Give the call up if it has not started by then
    #[arg(long, value_name = "SECONDS")]
    expires_in: Option<f64>,
    /// Start the call at this time within a year, written as YYYY-MM-DDThh:mm:ss+02:00
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    run_at: Option<chrono::DateTime<chrono::Utc>>,
    /// Start from the last checkpoint of this earlier call
    #[arg(long, value_name = "ID")]
    resume_from: Option<String>,
    /// Start from that call's checkpoint with this name, and not from its last
    #[arg(long, value_name = "NAME", requires = "resume_from")]
    checkpoint: Option<Name>,
    /// A document that the tool is given. May be repeated
    #[arg(long, value_name = "REF")]
    document: Vec<String>,
    /// How long to wait for the outcome. With 0, print the id and return
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = parse_seconds::<0>)]
    wait: Duration,
    #[command(flatten)]
    client: ClientArgs,
}

/// What is called, and by whom.
#[derive(clap::Args)]
pub struct CallArgs {
    /// The tool, as NAME or NAME@VERSION
    tool: String,
    /// One JSON value, `-` to read it from stdin, or any of: name=text, name:=JSON, name=@FILE
    parameters: Vec<String>,
    /// The agent that the call is made as
    #[arg(long)]
    agent: Option<String>,
    /// The user that the call is made for
    #[arg(long)]
    user: Option<String>,
    /// The project that the call is made in
    #[arg(long)]
    project: Option<String>,
    /// The session that the call belongs to
    #[arg(long)]
    session: Option<String>,
}

impl CallArgs {
    pub fn into_request(self) -> anyhow::Result<Request> {
        let (tool_id, version) = self
            .tool
            .split_once('@')
            .map_or((&*self.tool, None), |(id, version)| (id, Some(version)));
        Ok(Request {
            tool_version: version.map(str::to_owned),
            agent_context: AgentContext {
                agent_did: self.agent,
                user_id: self.user,
                project_id: self.project,
                session_id: self.session,
                ..AgentContext::default()
            },
            ..Request::new(tool_id, parse_parameters(&self.parameters)?)
        })
    }
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let has_explicit_id = args.id.is_some();
    let id = args.id.unwrap_or_else(|| uuid::Uuid::now_v7().to_string());
    let documents = DocumentContext {
        document_refs: args.document,
        ..DocumentContext::default()
    };
    let request = Request {
        invocation_id: Some(id.clone()),
        resource_limits: args.timeout.map(|seconds| Limits {
            timeout_seconds: Some(seconds),
            ..Default::default()
        }),
        idempotency_key: args.idempotency_key,
        priority: args.priority,
        expires_in_seconds: args.expires_in,
        run_at: args.run_at,
        resume_from: args.resume_from.map(|invocation_id| ResumeFrom {
            invocation_id,
            name: args.checkpoint,
        }),
        document_context: Some(documents).filter(|documents| !documents.is_empty()),
        ..args.call.into_request()?
    };
    let http = args.client.http()?;
    if has_explicit_id
        && http
            .execution(&id)
            .await
            .is_ok_and(|found| found.response.status.is_final())
    {
        note!("{id} has already ended, so nothing runs. A new call needs a new --id.");
    }
    let call = async {
        if args.wait.is_zero() {
            http.submit(&request, args.wait).await
        } else {
            http.invoke(request, args.wait).await
        }
    };
    let response = tokio::select! {
        response = call => response?,
        never = print_wait_reason(&http, &id) => match never {},
    };
    printer.show(&response, |response| {
        match (&response.error, &response.result) {
            (Some(_), _) => {}
            (None, _) if !response.status.is_final() => {
                say!("{}", response.invocation_id.as_deref().unwrap_or_default())
            }
            (None, result) => say!("{}", result.as_ref().map_or("null".to_owned(), pretty_json)),
        }
    })?;
    for artifact in response.artifacts.iter().filter(|_| !printer.json) {
        note!("{}", super::artifact::download_hint(artifact));
    }
    for notice in response
        .execution_metadata
        .notices()
        .iter()
        .filter(|_| !printer.json)
    {
        note!("{notice}");
    }
    if let Some(error) = &response.error {
        note!("error: {error}");
        if response.recorded && response.attempts > 0 {
            note!(
                "For its log and what to do: toolbus explain {}",
                shell_quote(&id)
            );
        }
    }
    Ok(exit_code(response.error.is_none()))
}

fn parse_time(text: &str) -> Result<chrono::DateTime<chrono::Utc>, &'static str> {
    text.parse()
        .map_err(|_| "write the seconds and the offset too, as in YYYY-MM-DDThh:mm:ssZ")
}

/// After a delay, prints once why a call has not started, unless it is simply queued. Never
/// returns.
async fn print_wait_reason(http: &Http, id: &str) -> Infallible {
    tokio::time::sleep(EXPLAIN_DELAY).await;
    if let Ok(History {
        waiting_for,
        approval_id,
        pool,
        ..
    }) = http.execution(id).await.map(|found| found.history)
    {
        match (approval_id, waiting_for.as_deref()) {
            (Some(approval_id), _) => note!(
                "{id} is waiting for approval: with another key, run \
                 `toolbus approvals approve {approval_id}`"
            ),
            (_, Some("worker")) => {
                note!("{id} is waiting, since no worker serves the pool `{pool}`")
            }
            (_, None | Some("steps")) => {}
            (_, Some(reason)) => note!("{id} is waiting for: {reason}"),
        }
    }
    std::future::pending().await
}

pub fn parse_parameters(words: &[String]) -> anyhow::Result<Json> {
    match words {
        [word] if word == "-" => return read_text("-")?.parse().context("stdin is not JSON"),
        [word] if word.trim_start().starts_with(['{', '[']) => {
            return word.parse().context("the parameters are not JSON");
        }
        _ => {}
    }
    let mut fields = IndexMap::new();
    for word in words {
        let (name, value) = word
            .split_once('=')
            .with_context(|| format!("{word:?} is neither JSON nor name=value"))?;
        let (name, value) = match (name.strip_suffix(':'), value.strip_prefix('@')) {
            (Some(name), _) => (
                name,
                value
                    .parse()
                    .with_context(|| format!("the value of `{name}` is not JSON"))?,
            ),
            (None, Some(path)) => (name, Json::of(&read_text(path)?)?),
            (None, None) => (name, Json::of(&value)?),
        };
        if fields.insert(name, value).is_some() {
            bail!("`{name}` is given twice");
        }
    }
    Ok(Json::of(&fields)?)
}

/// Reads a text file, or stdin for `-`. The text may be UTF-8 or UTF-16, with a byte order mark.
pub fn read_text(path: &str) -> anyhow::Result<String> {
    // A shell does not expand the `~` in `name=@~/file`, so expand it here.
    let in_home = path
        .strip_prefix("~/")
        .zip(std::env::home_dir())
        .map(|(rest, home)| home.join(rest));
    let file = in_home.unwrap_or_else(|| path.into());
    let open = || -> std::io::Result<Box<dyn Read>> {
        Ok(if path == "-" {
            Box::new(std::io::stdin())
        } else {
            Box::new(std::fs::File::open(&file)?)
        })
    };
    // Allow twice the request limit, since UTF-16 can shrink by half when it is converted to UTF-8.
    let mut bytes = Vec::new();
    let max_bytes = 2 * MAX_REQUEST_BYTES;
    open()
        .and_then(|file| file.take(max_bytes as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {path}"))?;
    if bytes.len() > max_bytes {
        bail!(
            "E3404: {path} is over the {} MiB that a request may hold",
            MAX_REQUEST_BYTES / MIB
        );
    }
    Ok(toolbus_core::manifest::decode(&bytes)
        .map_err(|error| anyhow!("{path}: {}", error.message))?
        .into_owned())
}
