//! Makes manifests of the tools that a project's code declares.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};
use toolbus_cli_support::output::note;
use toolbus_client::Http;
use toolbus_schemas::api::Bundle;
use toolbus_schemas::manifest::{EntryPoint, Handler, Language, Program, Run};
use toolbus_schemas::network::HostRule;
use toolbus_schemas::{CallError, Manifest};
use toolbus_worker::sandbox::StagedBundle;

use super::dependencies::Dependencies;
use super::import::{DESCRIBING_PACKAGES, DescribedTool, run_import};
use super::project::Project;
use super::sandbox::LocalSandbox;
use super::{Place, refusal};

/// The hosts to which each credential may be sent, by its name.
pub type CredentialHosts = HashMap<String, Vec<HostRule>>;

/// A project's tools, ready to be registered.
pub struct DescribedProject {
    pub bundle: Bundle,
    pub staged: Arc<StagedBundle>,
    pub dependencies: Dependencies,
    /// Where each tool is declared, by its name.
    places: HashMap<String, Place>,
}

impl DescribedProject {
    /// Restates a coordinator's refusal of the bundle at the line that caused it.
    pub fn locate(&self, error: CallError) -> CallError {
        let tool_id = error.details.get("tool_id").and_then(Value::as_str);
        match tool_id.and_then(|tool_id| self.places.get(tool_id)) {
            Some(place) => CallError {
                message: place.problem(&error.message).to_string(),
                ..error
            },
            None => self.dependencies.locate(error),
        }
    }
}

/// The operator's key has no credentials, so for it this is empty.
pub async fn stored_credential_hosts(
    http: &Http,
) -> Result<CredentialHosts, toolbus_client::Error> {
    let stored = match http.credentials().await {
        Err(toolbus_client::Error::Refused(_)) => Vec::new(),
        other => other?,
    };
    let mut hosts = CredentialHosts::new();
    for credential in stored {
        let rules = credential
            .hosts
            .iter()
            .flat_map(|host| host.parse::<HostRule>());
        hosts.entry(credential.name).or_default().extend(rules);
    }
    Ok(hosts)
}

/// A tool that lists credentials and no hosts is given the hosts of those credentials.
pub async fn describe_project(
    sandbox: &mut LocalSandbox,
    project: &Project,
    credential_hosts: &CredentialHosts,
) -> anyhow::Result<DescribedProject> {
    let Project {
        root,
        language,
        modules,
        ..
    } = project;
    let dependencies = Dependencies::read(*language, root, modules, project.names.len() == 1)?;
    let mut packages = dependencies.packages();
    if *language == Language::Python {
        // If the project lists one of these with another range, both ranges hold.
        packages.retain(|entry| !DESCRIBING_PACKAGES.contains(&entry.as_str()));
        packages.extend(DESCRIBING_PACKAGES.map(String::from));
    }
    let files = project.read_files()?;
    let any_function = |file: &String| format!("{file}:any");
    let handler = Handler {
        language: *language,
        function: any_function(&modules[0]),
        project: modules.iter().map(any_function).collect(),
    };
    let program = Program {
        packages,
        ..Program::new(EntryPoint::Handler(handler))
    };
    let staged = sandbox.stage(&program, files.clone()).await;
    let staged = staged.map_err(|error| match error.downcast::<CallError>() {
        Ok(refused) => dependencies.locate(refused).into(),
        Err(other) => other,
    })?;
    let settings = json!({"files": modules, "handler": null, "properties": null});
    let mut report = run_import(sandbox, &program, &staged, root, &settings).await?;
    if report.tools.is_empty() && report.problems.is_empty() {
        let place = Place {
            file: root.join(&modules[0]),
            line: None,
        };
        let problem =
            "no tool is declared here: mark a function with `@tool`, or export a `tool()`";
        report.problems.push(place.problem(problem));
    }

    report.tools.sort_by(|a, b| a.handler.cmp(&b.handler));
    let handlers: Vec<_> = report
        .tools
        .iter()
        .map(|tool| tool.handler.clone())
        .collect();
    let kind = Run::Sandboxed(program.clone()).kind();
    let shared_run = json!({"kind": kind, "project": handlers, "packages": program.packages});
    let mut tools = Vec::new();
    let mut places: HashMap<String, Place> = HashMap::new();
    for tool in report.tools {
        let place = tool.place.clone();
        match tool.into_manifest(&shared_run, credential_hosts) {
            Err(message) => report.problems.push(place.problem(message)),
            Ok(manifest) => {
                let tool_id = &manifest.tool_id;
                if let Some(other) = places.insert(tool_id.to_string(), place.clone()) {
                    report.problems.push(place.problem(format!(
                        "{other} declares a tool called {tool_id} too: rename one, or give it a `name`"
                    )));
                }
                tools.push(manifest);
            }
        }
    }
    if !report.problems.is_empty() {
        return Err(refusal(&report.problems).into());
    }
    if let Some(reason) = report.cold_because {
        note!(
            "warning: the import {reason}, so each call will import the project again. For a \
             faster start, do that inside a function"
        );
    }
    Ok(DescribedProject {
        bundle: Bundle {
            tools,
            files,
            draft: false,
        },
        staged,
        dependencies,
        places,
    })
}

impl DescribedTool {
    fn into_manifest(
        self,
        shared_run: &Value,
        credential_hosts: &CredentialHosts,
    ) -> Result<Manifest, String> {
        let mut fields = self.fields;
        fields.retain(|_, value| !value.is_null());
        let function = self.handler.rsplit(':').next().unwrap_or_default();
        let name = fields.remove("name").unwrap_or(function.into());
        let name = fields
            .entry("tool_id")
            .or_insert(name)
            .as_str()
            .unwrap_or_default();
        let in_words = name.replace(['_', '-'], " ");
        fields.entry("description").or_insert(in_words.into());

        let mut run = shared_run.clone();
        run["handler"] = self.handler.into();
        let own_run = fields.remove("run").unwrap_or(json!({}));
        let own_run = own_run
            .as_object()
            .ok_or("`run` must be a mapping")?
            .clone();
        let short_forms =
            ["resident", "env"].map(|name| Some((name.to_owned(), fields.remove(name)?)));
        for (name, value) in own_run.into_iter().chain(short_forms.into_iter().flatten()) {
            if !["resident", "env"].contains(&name.as_str()) {
                return Err(format!(
                    "`run.{name}` is the same for the whole project, and comes from its files: a \
                     tool may set only `resident` and `env`"
                ));
            }
            run[name] = value;
        }
        fields.insert("run".to_owned(), run);
        let mut manifest =
            toolbus_core::manifest::from_value(&fields.into()).map_err(|error| error.message)?;
        add_credential_hosts(&mut manifest, credential_hosts)?;
        toolbus_core::manifest::check(&manifest).map_err(|error| error.message)?;
        Ok(manifest)
    }
}

fn add_credential_hosts(manifest: &mut Manifest, known: &CredentialHosts) -> Result<(), String> {
    let permissions = &mut manifest.permissions;
    if !permissions.network.is_empty() {
        return Ok(());
    }
    for credential in permissions
        .credentials
        .iter()
        .filter(|each| !each.is_exposed())
    {
        let name = credential.name();
        let hosts = known.get(name).ok_or_else(|| {
            format!(
                "the hosts of the credential `{name}` are not known: list them in \
                 `permissions.network`, or first store it with `toolbus credential set {name} \
                 --host HOST`. For `tool test`, give --credential {name}@HOST=FILE"
            )
        })?;
        for host in hosts {
            if !permissions.network.contains(host) {
                permissions.network.push(host.clone());
            }
        }
    }
    Ok(())
}
