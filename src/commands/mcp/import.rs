//! `toolbus mcp import`. An entry that cannot be imported is reported, and the others are still
//! imported.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use serde_json::json;
use toolbus_cli_support::output::{Printer, exit_code, note, say};
use toolbus_client::{Error, Http};

use super::convert::{self, ImportedServer};
use super::settings::ClientSettings;
use super::{add, print_server, register, remove_imported_credentials, restrictions};

#[derive(clap::Args)]
pub struct Args {
    file: PathBuf,
    /// Import only this server; repeat it for more
    #[arg(long, value_name = "SERVER")]
    only: Vec<String>,
    /// Let a server reach a host; repeat it for more
    #[arg(long = "host", value_name = "SERVER=HOST", value_parser = add::parse_key_value)]
    hosts: Vec<(String, String)>,
    /// Give each session of this server a process of its own; repeat it for more
    #[arg(long, value_name = "SERVER")]
    stateful: Vec<String>,
    /// Print each server as `mcp add --file` takes it, without its values, and store nothing
    #[arg(long)]
    dry_run: bool,
    /// Replace the servers that are already registered, with all of their settings
    #[arg(long)]
    replace: bool,
}

pub(super) async fn run(
    args: &Args,
    http: impl Fn() -> anyhow::Result<Http>,
    printer: Printer,
) -> anyhow::Result<ExitCode> {
    let read = std::fs::read(&args.file)
        .map_err(Into::into)
        .and_then(|bytes| ClientSettings::read(&bytes));
    let settings = read.with_context(|| format!("cannot read {}", args.file.display()))?;
    for name in args
        .only
        .iter()
        .chain(&args.stateful)
        .chain(args.hosts.iter().map(|(name, _)| name))
    {
        let known: Vec<_> = settings
            .servers
            .iter()
            .map(|entry| entry.name.as_str())
            .collect();
        ensure!(
            known.contains(&name.as_str()),
            "the file has no server {name}, but: {}",
            known.join(", ")
        );
    }
    let workspace = workspace_folder(&std::path::absolute(&args.file)?);
    let mut names = HashSet::new();
    let mut items = Vec::new();
    let mut errors = Vec::new();
    for entry in settings
        .servers
        .iter()
        .filter(|entry| args.only.is_empty() || args.only.contains(&entry.name))
    {
        let name = entry.name.clone();
        if restrictions::is_server_disabled(&settings, entry) {
            note!("{name}: left out, since it is switched off");
            continue;
        }
        let import = async {
            ensure!(
                names.insert(name.clone()),
                "another server of the file has the same name, but for its punctuation"
            );
            let hosts = args
                .hosts
                .iter()
                .filter(|(server, _)| *server == name)
                .map(|(_, host)| host.parse().map_err(anyhow::Error::msg));
            let ImportedServer {
                mut server,
                credentials,
                notes,
            } = convert::convert(
                &settings,
                entry,
                hosts.collect::<Result<_, _>>()?,
                &workspace,
            )?;
            server.stateful = args.stateful.contains(&name);
            toolbus_core::mcp::server_manifest(&server)?;
            for text in &notes {
                note!("{name}: {text}");
            }
            if args.dry_run {
                if !printer.json {
                    say!("{:#}", json!(server));
                }
                return Ok(json!(server));
            }
            let http = http()?;
            let is_new = |name: &str| credentials.iter().any(|(new, _)| new == name);
            let registered = async {
                for (credential, value) in &credentials {
                    http.put_credential(credential, value).await?;
                }
                register(&http, &server, args.replace).await
            };
            let registered = registered.await;
            remove_imported_credentials(&http, &name, |credential| {
                is_new(credential) != registered.is_ok()
            })
            .await?;
            let registered = registered?;
            for (credential, _) in &credentials {
                note!("{name}: stored the credential {credential}");
            }
            if !printer.json {
                print_server(&registered);
            }
            anyhow::Ok(json!(registered))
        };
        match import.await {
            Ok(item) => items.push(item),
            Err(error) if matches!(error.downcast_ref(), Some(Error::Http(_))) => {
                return Err(error);
            }
            Err(error) => {
                note!("error: {name}: {error:#}");
                errors.push(json!({"name": name, "error": {"message": format!("{error:#}")}}));
            }
        }
    }
    printer.show(&json!({"items": items, "errors": errors}), |_| ())?;
    Ok(exit_code(errors.is_empty()))
}

/// Returns the workspace that a settings file belongs to. Editors keep the file in a hidden folder
/// of the workspace.
fn workspace_folder(file: &Path) -> PathBuf {
    let folder = file.parent().unwrap_or(file);
    folder
        .parent()
        .filter(|_| folder.ends_with(".vscode") || folder.ends_with(".cursor"))
        .unwrap_or(folder)
        .to_owned()
}
