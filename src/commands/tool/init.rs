//! `toolbus tool init`: a new tool from the template, or a manifest for a Python function.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use serde_json::json;
use toolbus_cli_support::dev_folder::shell_quote;
use toolbus_cli_support::output::{Printer, note, say};
use toolbus_schemas::manifest::EntryPoint;
use toolbus_schemas::{Manifest, Name};

use crate::python;

pub async fn run(target: &Path, printer: Printer) -> anyhow::Result<ExitCode> {
    let handler = target
        .to_str()
        .and_then(|text| text.rsplit_once(':'))
        .filter(|(file, _)| file.ends_with(".py"));
    ensure!(
        target.extension().is_none_or(|extension| extension != "py"),
        "name the function too: {}:run",
        target.display()
    );
    let folder = handler.map_or(target, |(file, _)| {
        Path::new(file)
            .parent()
            .filter(|folder| *folder != Path::new(""))
            .unwrap_or(Path::new("."))
    });
    let whole = folder
        .canonicalize()
        .or_else(|_| std::path::absolute(folder))?;
    let name = whole.file_name().unwrap_or_default().to_string_lossy();
    let tool_id: Name = name
        .parse()
        .map_err(anyhow::Error::msg)
        .context("a tool is named after its folder")?;
    let files = match handler {
        Some((file, function)) => {
            let installed = Vec::from_iter(python::install_if_missing(&[]).await?);
            let python = python::find(&installed).context("there is no Python")?;
            vec![(
                folder.join("tool.yaml"),
                infer_manifest(&python, file.as_ref(), function, &tool_id).await?,
            )]
        }
        None => vec![
            (
                folder.join("tool.yaml"),
                include_str!("../../../tools/template/tool.yaml").replace("TOOL_ID", &tool_id),
            ),
            (
                folder.join("main.py"),
                include_str!("../../../tools/template/main.py").to_owned(),
            ),
        ],
    };
    write_new_files(folder, &files)?;
    let report = json!({"tool_id": tool_id, "folder": folder.to_string_lossy()});
    printer.show(&report, |_| {
        let folder = shell_quote(&folder.to_string_lossy());
        match handler {
            Some(_) => {
                say!("Wrote tool.yaml. Check its `side_effects`, `packages` and example. Next:")
            }
            None => say!("Made {folder} with tool.yaml and main.py. Next:"),
        }
        let parameters = if handler.is_some() {
            "NAME=VALUE"
        } else {
            "name=world"
        };
        say!("  toolbus tool test {folder}");
        say!("  toolbus tool add {folder}");
        say!("  toolbus invoke {tool_id} {parameters}");
    })
}

fn write_new_files(folder: &Path, files: &[(PathBuf, String)]) -> anyhow::Result<()> {
    for (path, _) in files {
        ensure!(
            !path.exists(),
            "{} already exists: edit it, or delete it to have a new one written",
            path.display()
        );
    }
    let written = fs::create_dir_all(folder).and_then(|()| {
        files
            .iter()
            .try_for_each(|(path, text)| fs::write(path, text))
    });
    written.with_context(|| format!("cannot write to {}", folder.display()))
}

/// Warns if a handler's file cannot be parsed, or its function takes a parameter that the manifest
/// refuses. Does nothing if no Python is installed.
pub(super) async fn warn_of_drift(source: &Path, manifest: &Manifest) -> Option<()> {
    let EntryPoint::Handler(handler) = &manifest.run.program()?.entry else {
        return None;
    };
    let (file, function) = handler.split_once(':')?;
    let file = Some(source.with_file_name(file)).filter(|file| file.is_file())?;
    match infer_manifest(&python::find(&[])?, &file, function, &manifest.tool_id).await {
        // Do not warn of a missing function: it may be imported or assigned, which parsing the file
        // does not show.
        Err(error) => error
            .to_string()
            .starts_with("cannot read")
            .then(|| note!("warning: {error}")),
        Ok(text) => {
            let found = toolbus_core::manifest::read(text.as_bytes())
                .ok()?
                .parameters_schema;
            let schema = &manifest.parameters_schema;
            let is_refused = |name: &&String| {
                schema["additionalProperties"] == false && schema["properties"].get(*name).is_none()
            };
            let name = found["properties"].as_object()?.keys().find(is_refused)?;
            note!(
                "warning: `{function}` takes `{name}`, which {} refuses: add it to \
                 `parameters_schema`",
                source.display()
            );
            None
        }
    }
}

/// Writes a manifest from a Python function's signature. The file is parsed and never run.
async fn infer_manifest(
    python: &Path,
    file: &Path,
    function: &str,
    tool_id: &str,
) -> anyhow::Result<String> {
    let mut python = tokio::process::Command::new(python);
    python
        .args(["-I", "-X", "utf8", "-c", include_str!("describe.py")])
        .arg(file)
        .args([function, tool_id]);
    let output = python.output().await?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    toolbus_core::manifest::read(&output.stdout)?;
    Ok(String::from_utf8(output.stdout)?)
}
