//! The operator's settings for what sandboxed tools may use and reach.

use std::path::PathBuf;
use std::str::FromStr;

use clap::value_parser;
use toolbus_cli_support::dev_folder::Variables;
use toolbus_cli_support::options::parse_seconds;
use toolbus_packages::tool_environments::Environments;
use toolbus_schemas::manifest::Isolation;
use toolbus_schemas::network::{HostRule, PrivateRule};
use toolbus_schemas::resources::{Bounds, Limits, Scope};
use toolbus_worker::sandbox::SandboxConfig;

/// A coordinator needs these too, since it reads a tool's image to pin it.
#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Sandbox")]
pub struct HostAccessArgs {
    /// Host folders beneath which a manifest may ask for mounts or an image's archive
    #[arg(
        long,
        env = "TOOLBUS_ALLOW_PATHS",
        value_delimiter = ',',
        value_parser = parse_absolute_path
    )]
    allow_paths: Vec<String>,
    /// Names, addresses and ranges that are not public and may still be reached, each with an
    /// optional port
    #[arg(
        long,
        env = "TOOLBUS_ALLOW_PRIVATE",
        value_delimiter = ',',
        value_parser = validate_entry::<PrivateRule>
    )]
    allow_private: Option<Vec<String>>,
}

impl HostAccessArgs {
    pub fn environments(&self) -> Environments {
        Environments::new(parse_list(&self.allow_paths), self.allow_private())
    }

    pub fn allow_private(&self) -> Vec<PrivateRule> {
        parse_list(self.allow_private.as_deref().unwrap_or_default())
    }
}

/// Commands that import a tool's code on its author's machine need only these.
#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Sandbox")]
pub struct RuntimeArgs {
    /// The weakest tier that may run a tool: none, landlock, namespaces or gvisor
    #[arg(long, env = "TOOLBUS_MIN_ISOLATION", default_value = "landlock")]
    min_isolation: Isolation,
    /// gVisor's program
    #[arg(long, env = "TOOLBUS_RUNSC", default_value = "runsc")]
    runsc: String,
    /// Host folders that every tool sees read-only, with their `bin` first on its PATH
    #[arg(
        long,
        env = "TOOLBUS_RUNTIME_DIRS",
        value_delimiter = ',',
        value_parser = parse_absolute_path
    )]
    runtime_dirs: Vec<String>,
}

impl RuntimeArgs {
    /// Returns the settings of a sandbox that allows no mounts, and keeps no process ready.
    pub fn config(&self) -> SandboxConfig {
        SandboxConfig {
            min_isolation: self.min_isolation,
            runsc: PathBuf::from(&self.runsc),
            bounds: Bounds::default(),
            allow_paths: Vec::new(),
            allow_private: Vec::new(),
            runtime_dirs: parse_list(&self.runtime_dirs),
            max_warm_parents: 0,
            max_resident_processes: 1,
            resident_idle_timeout: std::time::Duration::ZERO,
            trusted_roots: None,
        }
    }
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Sandbox")]
pub struct SandboxArgs {
    #[command(flatten)]
    runtime: RuntimeArgs,
    #[command(flatten)]
    reach: HostAccessArgs,
    /// The hosts that a manifest may list, as HOST, HOST:PORT or *.NAME [default: any]
    #[arg(
        long,
        env = "TOOLBUS_ALLOW_HOSTS",
        value_delimiter = ',',
        value_parser = validate_entry::<HostRule>
    )]
    allow_hosts: Option<Vec<String>>,
    /// The longest timeout that a call may have
    #[arg(long, env = "TOOLBUS_MAX_TIMEOUT_SECONDS", value_parser = parse_seconds::<1>)]
    max_timeout_seconds: Option<std::time::Duration>,
    /// The most memory that a call may have
    #[arg(long, env = "TOOLBUS_MAX_MEMORY_MB", value_parser = value_parser!(u32).range(1..))]
    max_memory_mb: Option<u32>,
    /// The most CPU that a call may have
    #[arg(long, env = "TOOLBUS_MAX_CPU_MILLICORES", value_parser = value_parser!(u32).range(1..))]
    max_cpu_millicores: Option<u32>,
    /// The most processes and threads that a call may have
    #[arg(long, env = "TOOLBUS_MAX_PROCESSES", value_parser = value_parser!(u32).range(1..))]
    max_processes: Option<u32>,
    /// The most scratch space that a call may have
    #[arg(long, env = "TOOLBUS_MAX_SCRATCH_MB", value_parser = value_parser!(u32).range(1..))]
    max_scratch_mb: Option<u32>,
    /// The `python` tools that a worker keeps imported. With 0, every call starts cold
    #[arg(long, env = "TOOLBUS_WARM_PARENTS", default_value_t = 16)]
    warm_parents: u16,
    /// The processes of resident functions that a worker keeps at once
    #[arg(
        long,
        env = "TOOLBUS_RESIDENT_PROCESSES",
        default_value_t = 32,
        value_parser = value_parser!(u16).range(1..)
    )]
    resident_processes: u16,
    /// How long a resident function's process is kept after its last call
    #[arg(
        long,
        env = "TOOLBUS_RESIDENT_IDLE_SECONDS",
        default_value = "600",
        value_parser = parse_seconds::<1>
    )]
    resident_idle_seconds: std::time::Duration,
}

impl SandboxArgs {
    pub fn config(&self) -> SandboxConfig {
        let limits = Limits {
            timeout_seconds: self.max_timeout_seconds.map(|time| time.as_secs_f64()),
            memory_mb: self.max_memory_mb,
            cpu_millicores: self.max_cpu_millicores,
            processes: self.max_processes,
            scratch_mb: self.max_scratch_mb,
        };
        SandboxConfig {
            bounds: Bounds {
                limits,
                permissions: Scope {
                    filesystem: None,
                    network: self.allow_hosts.as_deref().map(parse_list),
                },
            },
            allow_paths: parse_list(&self.reach.allow_paths),
            allow_private: self.reach.allow_private(),
            max_warm_parents: self.warm_parents,
            max_resident_processes: self.resident_processes,
            resident_idle_timeout: self.resident_idle_seconds,
            ..self.runtime.config()
        }
    }

    /// Returns the settings for a tool author's own machine: tools may reach its loopback address,
    /// and Python is installed if it is missing.
    pub async fn for_development(&self) -> anyhow::Result<Self> {
        let mut args = self.clone();
        args.reach
            .allow_private
            .get_or_insert_with(|| vec!["127.0.0.1".to_owned()]);
        args.runtime.runtime_dirs.extend(
            crate::python::install_if_missing(&self.config().runtime_dirs)
                .await?
                .map(|dir| dir.display().to_string()),
        );
        Ok(args)
    }

    /// Returns these settings as environment variables, to pass to a child process.
    pub fn variables(&self) -> Variables {
        let number = |value: Option<u32>| value.map(|value| value.to_string());
        let variables = [
            (
                "MIN_ISOLATION",
                Some(self.runtime.min_isolation.to_string()),
            ),
            ("RUNSC", Some(self.runtime.runsc.clone())),
            ("ALLOW_PATHS", Some(self.reach.allow_paths.join(","))),
            (
                "ALLOW_PRIVATE",
                self.reach.allow_private.as_ref().map(|list| list.join(",")),
            ),
            (
                "ALLOW_HOSTS",
                self.allow_hosts.as_ref().map(|list| list.join(",")),
            ),
            ("RUNTIME_DIRS", Some(self.runtime.runtime_dirs.join(","))),
            (
                "MAX_TIMEOUT_SECONDS",
                self.max_timeout_seconds
                    .map(|time| time.as_secs_f64().to_string()),
            ),
            ("MAX_MEMORY_MB", number(self.max_memory_mb)),
            ("MAX_CPU_MILLICORES", number(self.max_cpu_millicores)),
            ("MAX_PROCESSES", number(self.max_processes)),
            ("MAX_SCRATCH_MB", number(self.max_scratch_mb)),
            ("WARM_PARENTS", Some(self.warm_parents.to_string())),
            (
                "RESIDENT_PROCESSES",
                Some(self.resident_processes.to_string()),
            ),
            (
                "RESIDENT_IDLE_SECONDS",
                Some(self.resident_idle_seconds.as_secs_f64().to_string()),
            ),
        ];
        variables
            .into_iter()
            .filter_map(|(name, value)| Some((format!("TOOLBUS_{name}"), value?)))
            .collect()
    }
}

/// Parses the entries of a list setting. An empty variable gives an empty list.
fn parse_list<T: FromStr>(entries: &[String]) -> Vec<T> {
    entries
        .iter()
        .filter(|entry| !entry.is_empty())
        .flat_map(|entry| entry.parse())
        .collect()
}

fn validate_entry<T: FromStr<Err = String>>(text: &str) -> Result<String, String> {
    let text = text.trim();
    if text.is_empty() {
        Ok(String::new())
    } else {
        text.parse::<T>().map(|_| text.to_owned())
    }
}

fn parse_absolute_path(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    if text.is_empty() || text.starts_with('/') {
        Ok(text.into())
    } else {
        Err("expected an absolute path")
    }
}
