//! `toolbus tool import`.

mod edits;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use futures::StreamExt;
use serde_json::json;
use toolbus_cli_support::dev_folder::shell_quote;
use toolbus_cli_support::options::parse_base_url;
use toolbus_cli_support::output::{Printer, exit_code, note, say};
use toolbus_client::{Error, Http};
use toolbus_core::openapi::{self, Credential, Import, MAX_DESCRIPTION_BYTES, Options};
use toolbus_schemas::api::Registered;
use toolbus_schemas::credential::Kind;
use toolbus_schemas::{Manifest, Name};

const REGISTRATION_CONCURRENCY: usize = 8;
const MAX_EDITS_SHOWN: usize = 10;

#[derive(clap::Subcommand)]
pub enum Source {
    /// From OpenAPI 3 or Swagger 2.0, in JSON or YAML
    Openapi(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// The description, or `-` for stdin
    file: PathBuf,
    /// Tools are called PREFIX__OPERATION [default: the first word of the title]
    #[arg(long)]
    prefix: Option<Name>,
    /// The folder for the manifests [default: PREFIX]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// The API's address, in place of the description's server
    #[arg(long, value_parser = parse_base_url)]
    base_url: Option<String>,
    /// The credential of every tool [default: from the security scheme]
    #[arg(long)]
    credential: Option<Name>,
    /// Only operations with this tag; repeat it for more
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<String>,
    /// Only paths with this prefix; repeat it for more
    #[arg(long = "path", value_name = "PATH")]
    paths: Vec<String>,
    /// Only this operation's id, which may end in `*`; repeat it for more
    #[arg(long = "operation", value_name = "ID")]
    operations: Vec<String>,
    /// Only write the manifests, to be read and changed before `toolbus tool add`
    #[arg(long)]
    no_register: bool,
    /// Overwrite manifests and registered tools even where they were edited
    #[arg(long)]
    replace: bool,
}

pub async fn run(
    Source::Openapi(args): &Source,
    http: impl Fn() -> anyhow::Result<Http>,
    printer: Printer,
) -> anyhow::Result<ExitCode> {
    let mut import = convert(args)?;
    ensure!(
        !import.tools.is_empty() || !import.skipped.is_empty(),
        "no operation matches"
    );
    let folder = args
        .out
        .clone()
        .unwrap_or_else(|| import.prefix.clone().into());
    let http = (!args.no_register && !import.tools.is_empty())
        .then(http)
        .transpose()?;
    if !args.replace {
        fail_if_edited(&edits::find(&import.tools, &folder, http.as_ref()).await?)?;
    }
    for (manifest, text) in &import.tools {
        let written = std::fs::create_dir_all(&folder).and_then(|()| {
            std::fs::write(
                edits::manifest_path(&folder, manifest),
                edits::with_checksum(text),
            )
        });
        written.with_context(|| format!("cannot write to {}", folder.display()))?;
    }
    let registered = match &http {
        Some(http) => register(http, &mut import).await.with_context(|| {
            format!(
                "the manifests are in {}, and not all are registered",
                folder.display()
            )
        })?,
        None => Vec::new(),
    };
    print_report(&import, &folder, &registered, printer)?;
    Ok(exit_code(if args.no_register {
        !import.tools.is_empty()
    } else {
        !registered.is_empty()
    }))
}

fn convert(args: &Args) -> anyhow::Result<Import> {
    ensure!(
        !args.file.to_string_lossy().contains("://"),
        "the description must be a file: download it, or pipe it to `-`"
    );
    let is_piped = args.file.as_os_str() == "-";
    let path = if is_piped {
        Path::new("/dev/stdin")
    } else {
        &args.file
    };
    let bytes = read_bounded(path).with_context(|| format!("cannot read {}", path.display()))?;
    let real_path = path
        .canonicalize()
        .ok()
        .filter(|real| !is_piped && real.is_file());
    let folder = real_path.as_deref().and_then(Path::parent);
    let options = Options {
        prefix: args.prefix.clone(),
        base_url: args.base_url.clone(),
        credential: args.credential.clone(),
        tags: args.tags.clone(),
        paths: args.paths.clone(),
        operations: args.operations.clone(),
    };
    Ok(openapi::import(
        &bytes,
        &|file| read_within_folder(folder, file),
        &options,
    )?)
}

fn read_bounded(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?
        .take(MAX_DESCRIPTION_BYTES as u64 + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() > MAX_DESCRIPTION_BYTES {
        Err(std::io::ErrorKind::FileTooLarge.into())
    } else {
        Ok(bytes)
    }
}

/// Reads a file that the description refers to. A description is untrusted, so neither its
/// references nor a symbolic link may lead outside its folder.
fn read_within_folder(folder: Option<&Path>, file: &str) -> Result<Vec<u8>, String> {
    let unreadable = |error| format!("cannot be read: {error}");
    let folder = folder.ok_or("cannot be found from a pipe: give the description as a file")?;
    let path = folder.join(file).canonicalize().map_err(unreadable)?;
    if !path.starts_with(folder) {
        return Err("is not beneath the description's folder".to_owned());
    }
    if !path.is_file() {
        return Err("is not a file".to_owned());
    }
    read_bounded(&path).map_err(unreadable)
}

fn fail_if_edited(edits: &[String]) -> anyhow::Result<()> {
    if edits.is_empty() {
        return Ok(());
    }
    let mut listed = edits[..edits.len().min(MAX_EDITS_SHOWN)].join("\n  ");
    if edits.len() > MAX_EDITS_SHOWN {
        listed.push_str(&format!("\n  and {} more", edits.len() - MAX_EDITS_SHOWN));
    }
    bail!(
        "nothing was imported, since these were edited or came from elsewhere:\n  {listed}\n\
         Give --replace to overwrite them, or --no-register --out FOLDER to compare first"
    )
}

/// Registers the imported tools. A manifest that the coordinator refuses is added to the skipped
/// operations.
async fn register(http: &Http, import: &mut Import) -> Result<Vec<Registered>, Error> {
    let register = async |(manifest, _): &(Manifest, _)| {
        (manifest.tool_id.to_string(), http.register(manifest).await)
    };
    let mut answers = futures::stream::iter(&import.tools)
        .map(register)
        .buffered(REGISTRATION_CONCURRENCY);
    let mut registered = Vec::new();
    while let Some((tool_id, answer)) = answers.next().await {
        match answer {
            Ok(tool) => registered.push(tool),
            Err(Error::Refused(error)) if error.code.http_status() > 403 => {
                import.skipped.push((tool_id, error.to_string()));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(registered)
}

fn print_report(
    import: &Import,
    folder: &Path,
    registered: &[Registered],
    printer: Printer,
) -> anyhow::Result<()> {
    let skipped = import
        .skipped
        .iter()
        .map(|(operation, reason)| json!({"operation": operation, "reason": reason}));
    let notes = import
        .notes
        .iter()
        .map(|(note, tools)| json!({"note": note, "tools": tools}));
    let report = json!({
        "folder": folder.to_string_lossy(),
        "written": import.tools.len(),
        "items": registered,
        "skipped": skipped.collect::<Vec<_>>(),
        "notes": notes.collect::<Vec<_>>(),
        "credentials": import.credentials,
    });
    printer.show(&report, |_| {
        for (operation, reason) in &import.skipped {
            say!("skipped {operation}: {reason}");
        }
        for (note, tools) in &import.notes {
            say!("in {tools} of the tools, {note}");
        }
        say!(
            "wrote {} manifests to {}, registered {}, and skipped {}",
            import.tools.len(),
            folder.display(),
            registered.len(),
            import.skipped.len()
        );
        for (name, credential) in &import.credentials {
            note!(
                "They need a credential: {}",
                credential_set_command(name, credential)
            );
        }
    })?;
    Ok(())
}

fn credential_set_command(name: &str, credential: &Credential) -> String {
    let mut command = format!("toolbus credential set {name} --kind {}", credential.kind);
    let given = [
        ("name", &credential.name),
        ("token-url", &credential.token_url),
        ("authorize-url", &credential.authorize_url),
        ("scope", &credential.scope),
    ];
    let given = given
        .into_iter()
        .filter_map(|(flag, value)| Some((flag, value.as_ref()?)));
    for (flag, value) in given.chain(credential.hosts.iter().map(|host| ("host", host))) {
        command.push_str(&format!(" --{flag} {}", shell_quote(value)));
    }
    match credential.kind {
        Kind::Oauth2 => command.push_str(" --client-id ID"),
        Kind::Basic => command.push_str(" --username NAME"),
        _ => {}
    }
    command + " --file SECRET"
}
