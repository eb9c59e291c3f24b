//! Describes one call's sandbox to the runner.

use std::time::Duration;

use toolbus_core::resource_limits::{GrantedMount, ResolvedLimits, resolve_limits};
use toolbus_packages::EnvironmentKind;
use toolbus_sandbox_runner::protocol::{Limits, Mount, Spec};
use toolbus_schemas::CallError;
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::limits::{MAX_ARTIFACT_BYTES, MIB};
use toolbus_schemas::manifest::EntryPoint;
use toolbus_schemas::resources::Bounds;

use super::{AvailableTier, Job, Sandbox, host, port_forward};

/// Without these variables, numerical libraries start a thread for each core of the host, whatever
/// the tool's limits.
const THREAD_COUNT_VARIABLES: [&str; 3] =
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"];

/// These have the host fix the clock and the random values, and Python the order of its sets.
const REPLAY_VARIABLES: [(&str, &str); 2] = [("TOOLBUS_DURABLE", "1"), ("PYTHONHASHSEED", "0")];

impl Sandbox {
    pub(super) fn spec(&self, job: &Job, available: &AvailableTier) -> Result<Spec, CallError> {
        let Job {
            program,
            staged,
            limits,
            ..
        } = job;
        let bundle = &staged.bundle;
        let parameters = job.parameters.as_str();
        let (command, stdin) = match &program.entry {
            EntryPoint::Command { command, .. } => (command.clone(), format!("{parameters}\n")),
            // A process that has imported a whole project learns from stdin which tool to call.
            EntryPoint::Handler(handler) => (
                bundle.host_command("cold", &host::import_settings(handler, job.manifest)),
                format!("{}\n{parameters}", handler.function),
            ),
        };
        let (image_dir, mut runtime_dirs) = match bundle
            .environment
            .as_ref()
            .map(|found| (found.kind, &found.path))
        {
            Some((EnvironmentKind::Root, image)) => (Some(image.clone()), Vec::new()),
            Some((EnvironmentKind::Prefix, prefix)) => (
                None,
                [std::slice::from_ref(prefix), &self.config.runtime_dirs[..]].concat(),
            ),
            None => (None, self.config.runtime_dirs.clone()),
        };
        let runner_limits = runner_limits(limits);
        runtime_dirs.extend(self.authority(job)?.map(|authority| authority.folder()));
        Ok(Spec {
            env: self.variables(job, limits.cpu_millicores),
            image_dir,
            files_dir: Some(bundle.folder.0.clone()),
            host_dir: bundle.host.as_ref().map(|(folder, _)| folder.0.clone()),
            runtime_dirs,
            inputs_dir: job.inputs_dir.map(Into::into),
            mounts: limits.mounts.iter().map(mount).collect(),
            allow_paths: self.config.allow_paths.clone(),
            doors: port_forward::for_rules(&limits.network)
                .into_iter()
                .map(|(forward, _)| forward)
                .collect(),
            context: to_bytes(&job.context),
            stdin: stdin.into(),
            limits: runner_limits,
            ..Spec::new(available.tier.clone(), command, runner_limits.wall_time)
        })
    }

    /// Returns the tool's environment variables. A later entry replaces an earlier one, so the
    /// manifest's take precedence.
    pub(super) fn variables(&self, job: &Job, cpu_millicores: u32) -> Vec<(String, String)> {
        let mut variables = THREAD_COUNT_VARIABLES
            .map(|name| (name.to_owned(), cpu_millicores.div_ceil(1000).to_string()))
            .to_vec();
        variables.extend(
            job.staged
                .bundle
                .environment
                .iter()
                .flat_map(|environment| environment.env.clone()),
        );
        if !job.limits.network.is_empty() {
            variables.extend(port_forward::proxy_variables());
        }
        variables.extend(
            self.authority(job)
                .ok()
                .flatten()
                .iter()
                .flat_map(|authority| authority.variables()),
        );
        variables.extend(
            job.manifest
                .permissions
                .credentials
                .iter()
                .map(|declared| (declared.variable(), declared.placeholder())),
        );
        let exposed = job
            .credentials
            .iter()
            .filter(|each| each.declared.is_exposed());
        variables.extend(exposed.map(|each| {
            (
                each.declared.variable(),
                each.credential.value.reveal().to_owned(),
            )
        }));
        variables.extend(job.program.env.clone());
        if job.context.replay.is_some() {
            variables.extend(REPLAY_VARIABLES.map(|(name, value)| (name.into(), value.into())));
        }
        variables
    }

    /// Returns the limits of the job's tool without its caller's bounds, for a process that serves
    /// other callers too.
    pub(super) fn own_limits(&self, job: &Job) -> Limits {
        let no_bounds = &Bounds::default();
        let own = resolve_limits(
            &self.config.bounds,
            [no_bounds; 2],
            job.manifest,
            &job.compiled.hosts,
            no_bounds,
        );
        runner_limits(own.as_ref().unwrap_or(job.limits))
    }
}

pub(super) fn runner_limits(limits: &ResolvedLimits) -> Limits {
    Limits {
        wall_time: Duration::from_secs_f64(limits.timeout_seconds),
        memory_bytes: u64::from(limits.memory_mb) * MIB as u64,
        cpu_millicores: limits.cpu_millicores,
        cpu_head_start: None,
        processes: limits.processes,
        scratch_bytes: u64::from(limits.scratch_mb) * MIB as u64,
        // Room for a line ending after a result of exactly the limit.
        stdout_bytes: MAX_ARTIFACT_BYTES as u64 + 2,
        out_bytes: MAX_ARTIFACT_BYTES as u64,
    }
}

fn mount(granted: &GrantedMount) -> Mount {
    let GrantedMount {
        path,
        is_writable,
        allowed_roots: within,
    } = granted;
    Mount {
        path: path.into(),
        writable: *is_writable,
        within: within.iter().map(Into::into).collect(),
    }
}
