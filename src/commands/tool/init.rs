//! `toolbus tool init`: a new project from the template, or a manifest for a Python function.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use toolbus_cli_support::dev_folder::shell_quote;
use toolbus_cli_support::output::{Printer, note, say};
use toolbus_schemas::Name;
use toolbus_schemas::manifest::{EntryPoint, Handler, Language, Program};

use crate::settings::RuntimeArgs;
use crate::tool_source::dependencies::Dependencies;
use crate::tool_source::import::{self, DESCRIBING_PACKAGES, PYDANTIC};
use crate::tool_source::sandbox::LocalSandbox;
use crate::tool_source::{files, project, refusal};

const TEMPLATE: [(&str, &str); 2] = [
    ("main.py", include_str!("../../../tools/template/main.py")),
    (
        "pyproject.toml",
        include_str!("../../../tools/template/pyproject.toml"),
    ),
];

#[derive(clap::Args)]
pub struct Args {
    /// FOLDER, or FILE.py:FUNCTION. The tool is named after the folder
    target: PathBuf,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub async fn run(args: &Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let target = args.target.as_path();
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
            let manifest = infer_manifest(args, folder, file, function, &tool_id).await?;
            vec![(folder.join("tool.yaml"), manifest)]
        }
        None => Vec::from(
            TEMPLATE.map(|(name, text)| (folder.join(name), text.replace("TOOL_ID", &tool_id))),
        ),
    };
    write_new_files(folder, &files)?;
    let report = json!({"tool_id": tool_id, "folder": folder.to_string_lossy()});
    printer.show(&report, |_| {
        let folder = shell_quote(&folder.to_string_lossy());
        match handler {
            Some(_) => {
                say!("Wrote tool.yaml. Check its `side_effects`, `packages` and example. Next:")
            }
            None => say!("Made {folder} with main.py and pyproject.toml. Next:"),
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

/// Writes a manifest from a Python function, which is imported in the sandbox.
async fn infer_manifest(
    args: &Args,
    folder: &Path,
    file: &str,
    function: &str,
    tool_id: &str,
) -> anyhow::Result<String> {
    let file = Path::new(file);
    ensure!(file.is_file(), "there is no file {}", file.display());
    let name = file
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    let handler = format!("{name}:{function}");
    let mut packages = Dependencies::read(Language::Python, folder, &[name], false)?.packages();
    let mut program = Program::new(EntryPoint::Handler(Handler {
        language: Language::Python,
        function: handler.clone(),
        project: Vec::new(),
    }));
    program.packages = [
        packages.clone(),
        DESCRIBING_PACKAGES.map(String::from).into(),
    ]
    .concat();
    files::add_files(folder, &files::list_files(folder)?, &mut program.files)?;
    let mut sandbox = LocalSandbox::new(args.runtime.config());
    let report = import::import_handler(&mut sandbox, &program, folder, &Value::Null).await?;
    if let Some(root) = project::root_of(folder).filter(|root| root != folder) {
        note!(
            "warning: a manifest takes only its own folder. To use the rest of the project, mark \
             the function with `@tool`, and run `toolbus tool add {}`",
            shell_quote(&root.to_string_lossy())
        );
    }
    let described = report
        .tools
        .first()
        .ok_or_else(|| refusal(&report.problems))?;
    if report.needs_pydantic {
        packages.push(PYDANTIC.to_owned());
    }

    let mut fields = described.fields.clone();
    fields.retain(|_, value| !value.is_null());
    let description = fields
        .shift_remove("description")
        .unwrap_or(format!("Calls {function}.").into());
    fields.insert(
        "run".to_owned(),
        json!({"kind": "python", "handler": handler, "packages": packages}),
    );
    let mut text = to_yaml(&json!({"tool_id": tool_id, "description": description}), 0);
    text += "# pure or read lets a call be retried and cached.\nside_effects: write\n";
    text += &to_yaml(&fields.into(), 0);
    toolbus_core::manifest::read(text.as_bytes())?;
    Ok(text)
}

/// Writes the outer mappings as blocks, and everything within them as JSON, which is valid YAML.
fn to_yaml(mapping: &Value, depth: usize) -> String {
    let mut text = String::new();
    for (name, value) in mapping.as_object().into_iter().flatten() {
        let is_block = depth < 2 && value.as_object().is_some_and(|inner| !inner.is_empty());
        let shown = match is_block {
            true => format!("\n{}", to_yaml(value, depth + 1)),
            false => format!(" {value}\n"),
        };
        // A parameter may have a name that YAML would misread, such as `no`.
        let name = if depth < 2 {
            name.clone()
        } else {
            json!(name).to_string()
        };
        text += &format!("{}{name}:{shown}", "  ".repeat(depth));
    }
    text
}
