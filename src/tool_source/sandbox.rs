//! Runs a tool on its author's machine, in the real sandbox and with no service.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use toolbus_cli_support::output::note;
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_core::resource_limits::resolve_limits;
use toolbus_packages::PinnedEnvironment;
use toolbus_schemas::json::Tree;
use toolbus_schemas::manifest::{Files, Program};
use toolbus_schemas::resources::Bounds;
use toolbus_schemas::{CallError, Code, Manifest, Outcome, TenantId};
use toolbus_worker::sandbox::{
    CallCredential, Job, Sandbox, SandboxConfig, StagedBundle, StagedTool, StopSignal, ToolContext,
};

/// Nothing renews a call's lease, so it lasts this much longer than the call can.
const LEASE: Duration = Duration::from_secs(60);

pub struct LocalSandbox {
    config: SandboxConfig,
    /// It is started only once it is needed.
    sandbox: Option<Sandbox>,
    /// What each image and list of packages has resolved to, since that takes seconds.
    pinned: HashMap<(Option<String>, Vec<String>), Option<PinnedEnvironment>>,
}

/// How a call ended, and the names of the files that it left.
pub struct LocalRun {
    pub outcome: Outcome,
    pub files: Vec<String>,
}

impl LocalSandbox {
    pub fn new(config: SandboxConfig) -> Self {
        Self {
            config,
            sandbox: None,
            pinned: HashMap::new(),
        }
    }

    async fn started(&mut self) -> anyhow::Result<&Sandbox> {
        if self.sandbox.is_none() {
            let mut config = self.config.clone();
            let python = crate::python::install_if_missing(&config.runtime_dirs).await?;
            config.runtime_dirs.extend(python);
            self.sandbox = Some(Sandbox::start(&std::env::current_exe()?, config));
        }
        Ok(self.sandbox.as_ref().expect("it has just been started"))
    }

    /// Writes a program's files, and installs its packages or its image.
    pub async fn stage(
        &mut self,
        program: &Program,
        files: Files,
    ) -> anyhow::Result<Arc<StagedBundle>> {
        self.started().await?.tiers.choose(None)?;
        let key = (
            program.image.clone(),
            toolbus_packages::required_packages(program)?,
        );
        if !self.pinned.contains_key(&key) {
            if program.has_environment() {
                let wanted: Vec<_> = key.0.iter().chain(&key.1).map(String::as_str).collect();
                note!(
                    "preparing {}",
                    toolbus_schemas::excerpt(&wanted.join(", "), 200)
                );
            }
            let pinned = self
                .started()
                .await?
                .environments
                .pin(Some(program))
                .await?;
            self.pinned.insert(key.clone(), pinned);
        }
        let pinned = self.pinned[&key].clone();
        Ok(self
            .started()
            .await?
            .stage(program, files, pinned.as_ref())
            .await?)
    }

    /// Calls a tool as a coordinator and a worker would, with its schemas and its limits.
    pub async fn call(
        &mut self,
        manifest: &Manifest,
        staged: &Arc<StagedTool>,
        mut parameters: Tree,
        credentials: &[CallCredential],
    ) -> anyhow::Result<LocalRun> {
        let sandbox = self.started().await?;
        sandbox.tiers.choose(manifest.isolation)?;
        let program = manifest.run.program().expect("only a program is staged");
        let compiled = toolbus_core::manifest::compile(manifest)?;
        let unbound = Bounds::default();
        let admitted = compiled.parameters.accept(&mut parameters).and_then(|_| {
            let operator = &sandbox.config.bounds;
            resolve_limits(operator, [&unbound; 2], manifest, &compiled.hosts, &unbound)
        });
        let limits = match admitted {
            Ok(limits) => limits,
            Err(refusal) => {
                return Ok(LocalRun {
                    outcome: refusal.into(),
                    files: Vec::new(),
                });
            }
        };
        let tenant_id: TenantId = "test".parse().expect("a valid name");
        let timeout = Duration::from_secs_f64(limits.timeout_seconds);
        let began = Instant::now();
        let job = Job {
            manifest,
            compiled: &compiled,
            program,
            staged,
            limits: &limits,
            parameters: &parameters.to_json(),
            credentials,
            has_sensitive_parameters: false,
            inputs_dir: None,
            context: ToolContext {
                invocation_id: "test",
                tool_id: &manifest.tool_id,
                attempt: 1,
                deadline: chrono::Utc::now() + timeout,
                ..ToolContext::for_tenant(&tenant_id)
            },
            stop_signal: StopSignal::without_lease(2 * timeout + LEASE),
            lease: LEASE,
            announce_start: &|| {},
            progress: tokio::sync::watch::channel(None).0,
            tool_requests: None,
            session: None,
        };
        let mut ran = sandbox.run(&job).await;
        // A resident function's process is still starting, or is about to be restarted.
        while let AttemptEnd::PausedByUpstream(pause) = ran.ending {
            tokio::time::sleep(pause).await;
            ran = sandbox.run(&job).await;
        }
        let no_report = || CallError::new(Code::NO_SANDBOX, "the sandbox runner gave no report");
        let mut outcome = std::mem::take(ran.ending.outcome_mut().ok_or_else(no_report)?);
        if let Some((check, result)) = compiled.result.as_ref().zip(outcome.result.as_ref())
            && let Err(error) = check.accept(&mut result.tree()?)
        {
            outcome.result = None;
            outcome.error = Some(error);
        }
        outcome.execution_metadata.duration_ms = began.elapsed().as_millis() as u64;
        let files = ran.files.into_iter().map(|file| file.name).collect();
        Ok(LocalRun { outcome, files })
    }
}
