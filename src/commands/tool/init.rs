//! `toolbus tool init`: a new tool from the template, or a manifest for a Python function.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use serde_json::json;
use toolbus_schemas::{Manifest, Name};

use crate::local::quote;
use crate::output::{Printer, say};
use crate::python;

pub async fn run(target: &Path, printer: Printer) -> anyhow::Result<ExitCode> {
    let handler = target.to_str().and_then(|text| text.rsplit_once(':')).filter(|(file, _)| file.ends_with(".py"));
    ensure!(
        target.extension().is_none_or(|extension| extension != "py"),
        "name the function too: {}:run",
        target.display()
    );
    let folder = handler.map_or(target, |(file, _)| {
        Path::new(file).parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
    });
    let whole = folder.canonicalize().or_else(|_| std::path::absolute(folder))?;
    let name = whole.file_name().unwrap_or_default().to_string_lossy();
    let tool_id: Name = name.parse().map_err(anyhow::Error::msg).context("a tool is named after its folder")?;
    let files = match handler {
        Some((file, function)) => vec![(folder.join("tool.yaml"), describe(file, function, &tool_id).await?)],
        None => vec![
            (folder.join("tool.yaml"), include_str!("../../../tools/template/tool.yaml").replace("TOOL_ID", &tool_id)),
            (folder.join("main.py"), include_str!("../../../tools/template/main.py").to_owned()),
        ],
    };
    write(folder, &files)?;
    printer.show(&json!({"tool_id": tool_id, "folder": folder.to_string_lossy()}), |_| {
        let folder = quote(&folder.to_string_lossy());
        match handler {
            Some(_) => say!("Wrote tool.yaml. Check its `side_effects`, `packages` and example. Next:"),
            None => say!("Made {folder} with tool.yaml and main.py. Next:"),
        }
        let parameters = if handler.is_some() { "NAME=VALUE" } else { "name=world" };
        say!("  toolbus tool test {folder}\n  toolbus tool add {folder}\n  toolbus invoke {tool_id} {parameters}");
    })
}

fn write(folder: &Path, files: &[(PathBuf, String)]) -> anyhow::Result<()> {
    for (path, _) in files {
        ensure!(!path.exists(), "{} already exists", path.display());
    }
    let written =
        fs::create_dir_all(folder).and_then(|()| files.iter().try_for_each(|(path, text)| fs::write(path, text)));
    written.with_context(|| format!("cannot write to {}", folder.display()))
}

/// The file is parsed and never run.
async fn describe(file: &str, function: &str, tool_id: &str) -> anyhow::Result<String> {
    let installed = Vec::from_iter(python::install_if_missing(&[]).await?);
    let mut python = tokio::process::Command::new(python::find(&installed).context("there is no Python")?);
    let output =
        python.args(["-I", "-X", "utf8", "-c", include_str!("describe.py"), file, function, tool_id]).output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Manifest::read(&output.stdout)?;
    Ok(String::from_utf8(output.stdout)?)
}
