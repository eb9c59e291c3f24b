//! `toolbus artifact`: uploads and downloads the files that tools take and produce.

use std::io::{IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use serde_json::json;
use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, format_time, note, say};
use toolbus_client::Http;
use toolbus_schemas::artifact::Artifact;
use toolbus_schemas::limits::{MAX_ARTIFACT_BYTES, MIB};
use toolbus_schemas::{CallError, Code};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Upload a file, and print the reference that passes it to a tool
    Put { file: PathBuf },
    /// Write an artifact's content to stdout or a file
    Get {
        id: String,
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    match args.action {
        Action::Put { file } => printer.show(&upload(&http, &file).await?, |stored| {
            note!(
                "Stored {} bytes until {}. A call takes the reference as a parameter.",
                stored.bytes,
                format_time(stored.expires_at)
            );
            say!("{}", json!({"$artifact": stored.id, "name": stored.name}));
        }),
        Action::Get {
            id,
            output: Some(file),
        } => {
            let content = http.artifact(&id).await?;
            std::fs::write(&file, &content)
                .with_context(|| format!("cannot write {}", file.display()))?;
            let written = json!({"file": file.to_string_lossy(), "bytes": content.len()});
            printer.show(&written, |_| {
                note!("wrote {} bytes to {}", content.len(), file.display())
            })
        }
        Action::Get { id, output: None } => {
            let content = http.artifact(&id).await?;
            let mut stdout = std::io::stdout();
            if stdout.is_terminal() {
                say!(
                    "{}",
                    str::from_utf8(&content)
                        .context("the artifact is not text: save it with --output FILE")?
                );
            } else {
                stdout.write_all(&content).and_then(|()| stdout.flush())?;
            }
            Ok(ExitCode::SUCCESS)
        }
    }
}

async fn upload(http: &Http, path: &Path) -> anyhow::Result<Artifact> {
    let mut content = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| {
        file.take(MAX_ARTIFACT_BYTES as u64 + 1)
            .read_to_end(&mut content)
    });
    let too_large = || {
        CallError::new(
            Code::TOO_LARGE,
            format!("an artifact may have {} MiB", MAX_ARTIFACT_BYTES / MIB),
        )
    };
    ensure!(
        read.with_context(|| format!("cannot read {}", path.display()))? <= MAX_ARTIFACT_BYTES,
        too_large()
    );
    let media_type = mime_guess::from_path(path)
        .first_raw()
        .unwrap_or("application/octet-stream");
    Ok(http
        .upload(
            path.file_name().and_then(|name| name.to_str()),
            media_type,
            content,
        )
        .await?)
}

/// Describes an artifact in one line, with the command that downloads it.
pub fn download_hint(artifact: &Artifact) -> String {
    format!(
        "{} ({} bytes): toolbus artifact get {}",
        artifact.name.as_deref().unwrap_or("artifact"),
        artifact.bytes,
        artifact.id
    )
}
