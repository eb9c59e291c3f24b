//! `toolbus mcp`.

mod add;
mod convert;
mod import;
mod launcher;
mod restrictions;
mod secrets;
mod serve;
mod settings;
mod variables;

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, note, print_table, say};
use toolbus_client::Http;
use toolbus_schemas::mcp::{Acceptance, Change, NewServer, ServerInfo};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Register a server and its tools. With --replace it changes a server, or picks up its new
    /// tools
    Add(Box<add::Args>),
    /// Register the servers in a settings file of Claude Desktop, Cursor or VS Code
    Import(import::Args),
    /// List the servers
    List,
    /// Print a server's tools, and for each held tool the change that must be accepted
    Show { name: String },
    /// Accept a held tool's change as a new version
    Accept {
        name: String,
        tool_id: String,
        /// The change, as `show` names it [default: show it and ask]
        #[arg(long)]
        digest: Option<String>,
    },
    /// Remove a server, its tools and the credentials that `import` made for it
    Remove { name: String },
    /// Serve this key's tools to an MCP client over stdin and stdout
    Serve(serve::Args),
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = || args.client.http();
    match args.action {
        Action::Add(add) => {
            let may_replace = add.replace;
            let server = add.into_server()?;
            toolbus_core::mcp::server_manifest(&server)?;
            printer.show(
                &register(&http()?, &server, may_replace).await?,
                print_server,
            )
        }
        Action::Import(import) => import::run(&import, http, printer).await,
        Action::List => printer.list(
            http()?.mcp_servers().await?,
            ["SERVER", "TRANSPORT", "TOOLS", "HELD"],
            |server| {
                let held = server.tools.iter().filter(|tool| tool.change.is_some());
                [
                    server.name.clone(),
                    server.transport.clone(),
                    server.tools.len().to_string(),
                    held.count().to_string(),
                ]
            },
        ),
        Action::Show { name } => printer.show(&http()?.mcp_server(&name).await?, print_server),
        Action::Accept {
            name,
            tool_id,
            digest,
        } => {
            let digest = match digest {
                Some(digest) => digest,
                None => confirm_change(&http()?, &name, &tool_id).await?,
            };
            printer.show(
                &http()?
                    .accept_change(&name, &Acceptance { tool_id, digest })
                    .await?,
                print_server,
            )
        }
        Action::Remove { name } => {
            let removed = http()?.remove_mcp_server(&name).await?;
            remove_imported_credentials(&http()?, &name, |_| true).await?;
            printer.show_removed(&removed)
        }
        Action::Serve(serve) => serve::run(serve, http()?).await,
    }
}

async fn register(
    http: &Http,
    server: &NewServer,
    may_replace: bool,
) -> anyhow::Result<ServerInfo> {
    let name = &server.name;
    ensure!(
        may_replace || http.mcp_server(name).await.is_err(),
        "{name} is already registered. --replace replaces all of its settings, which \
         `toolbus mcp show {name} --json` prints"
    );
    note!("{name}: starting it to list its tools. Packages can take a minute");
    Ok(http.add_mcp_server(server).await?)
}

/// Removes those of the credentials that an import created for `server` whose name matches the
/// predicate.
async fn remove_imported_credentials(
    http: &Http,
    server: &str,
    should_remove: impl Fn(&str) -> bool,
) -> anyhow::Result<()> {
    for each in http.credentials().await?.iter().filter(|each| {
        each.name.starts_with(&convert::credential_prefix(server)) && should_remove(&each.name)
    }) {
        http.remove_credential(&each.name, each.user_id.as_deref())
            .await?;
    }
    Ok(())
}

async fn confirm_change(http: &Http, name: &str, tool_id: &str) -> anyhow::Result<String> {
    let tool = http
        .mcp_server(name)
        .await?
        .tools
        .into_iter()
        .find(|tool| tool.tool_id == tool_id);
    let change = tool.and_then(|tool| tool.change).with_context(|| {
        format!("{name} has no held tool {tool_id}: `toolbus mcp show {name}` names those that are")
    })?;
    note!("{}", format_differences(&change));
    ensure!(
        std::io::stdin().is_terminal(),
        "to accept this, add --digest {}",
        change.digest
    );
    note!("Accept it? Type yes.");
    let answer = std::io::stdin()
        .lines()
        .next()
        .transpose()?
        .unwrap_or_default();
    ensure!(
        answer.trim().eq_ignore_ascii_case("yes"),
        "{tool_id} stays held"
    );
    Ok(change.digest)
}

fn format_differences(Change { differences, .. }: &Change) -> String {
    let lines = differences
        .iter()
        .map(|each| match each.now.is_null() && each.at.is_empty() {
            true => "  The server no longer lists it, and accepting that removes it.".to_owned(),
            false => format!("  {}\n    - {}\n    + {}", each.at, each.pinned, each.now),
        });
    // Escape the characters that a model would read but a person would not see.
    let visible = |letter: char| {
        if letter == '\n' || letter.is_ascii() || letter.is_alphanumeric() {
            letter.to_string()
        } else {
            letter.escape_unicode().to_string()
        }
    };
    lines
        .collect::<Vec<_>>()
        .join("\n")
        .chars()
        .map(visible)
        .collect()
}

fn print_server(server: &ServerInfo) {
    let rows = server.tools.iter().map(|tool| {
        [
            tool.tool_id.clone(),
            tool.version.to_string(),
            tool.status.to_string(),
            tool.side_effects.to_string(),
            tool.suggested_side_effects.to_string(),
            if tool.requires_approval {
                "required"
            } else {
                "-"
            }
            .to_owned(),
        ]
    });
    print_table(
        [
            "TOOL",
            "VERSION",
            "STATUS",
            "SIDE EFFECTS",
            "THE SERVER CLAIMS",
            "APPROVAL",
        ],
        rows,
    );
    for each in &server.skipped {
        say!("left out {}: {}", each.tool, each.reason);
    }
    if server.partial_listing {
        say!("The server's list broke off or went in a circle, so tools may be missing.");
    }
    for (tool_id, change) in server
        .tools
        .iter()
        .filter_map(|tool| Some((&tool.tool_id, tool.change.as_ref()?)))
    {
        say!(
            "\n{tool_id} is held:\n{}\n  toolbus mcp accept {} {tool_id} --digest {}",
            format_differences(change),
            server.name,
            change.digest
        );
    }
}
