//! `toolbus coordinator` and `toolbus worker`: read the settings, and run until a signal stops
//! them.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::value_parser;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use toolbus_cli_support::dev_folder::{self, Variables};
use toolbus_cli_support::options::{
    DEFAULT_LISTEN, OperatorArgs, ServiceArgs, TrustArgs, parse_base_url, parse_seconds,
};
use toolbus_coordinator::BusAuth;
use toolbus_infra::artifacts::ArtifactStoreConfig;
use toolbus_infra::crypto::vault::Vault;
use toolbus_infra::egress::EgressClient;
use toolbus_infra::postgres::FatalError;
use toolbus_infra::quota::{Quota, QuotaSettings};
use toolbus_infra::{ConnectionTasks, Endpoints, Infra, InfraLimits, telemetry};
use toolbus_schemas::{Name, TenantId};
use toolbus_worker::sandbox::SandboxConfig;

use crate::embedded;
use crate::settings::{DiscoveryArgs, HostAccessArgs, SandboxArgs};

const MIN_KEY_LENGTH: usize = 24;
/// With the usual backlog of 128, a burst of connections makes some wait a second for their SYN to
/// be retransmitted.
const LISTEN_BACKLOG: i32 = 4096;

#[derive(clap::Args)]
pub struct SharedArgs {
    /// 32 bytes in base64, the same for every coordinator and worker
    #[arg(long, env = "TOOLBUS_MASTER_KEY", hide_env_values = true)]
    master_key: Option<String>,
    /// How long a silent worker keeps a call, a lock or a slot
    #[arg(
        long,
        env = "TOOLBUS_LEASE_SECONDS",
        default_value = "15",
        value_parser = parse_seconds::<1>
    )]
    lease_seconds: Duration,
    /// How long running calls may take to finish after SIGTERM
    #[arg(
        long,
        env = "TOOLBUS_DRAIN_SECONDS",
        default_value = "30",
        value_parser = parse_seconds::<0>
    )]
    drain_seconds: Duration,
    /// s3://BUCKET/PREFIX, with the usual AWS_* variables [default: artifacts are kept in
    /// PostgreSQL]
    #[arg(long, env = "TOOLBUS_ARTIFACT_URL")]
    artifact_url: Option<String>,
    /// How long an artifact is kept after it was last stored or passed to a tool
    #[arg(
        long,
        env = "TOOLBUS_ARTIFACT_DAYS",
        default_value_t = 7,
        value_parser = value_parser!(u16).range(1..)
    )]
    artifact_days: u16,
    /// The artifacts that one tenant may store, and then any tenants that differ: 10240,acme=50000
    #[arg(long, env = "TOOLBUS_ARTIFACT_QUOTA_MB", default_value = "10240")]
    artifact_quota_mb: Quota,
    /// The same for checkpoints
    #[arg(long, env = "TOOLBUS_CHECKPOINT_QUOTA_MB", default_value = "5120")]
    checkpoint_quota_mb: Quota,
    /// The same for the files of its tools
    #[arg(long, env = "TOOLBUS_TOOL_FILES_QUOTA_MB", default_value = "5120")]
    tool_files_quota_mb: Quota,
    /// Whoever sends this key to /metrics also gets the metrics by tool and by tenant
    #[arg(long, env = "TOOLBUS_METRICS_KEY", hide_env_values = true)]
    metrics_key: Option<String>,
    /// What is logged: a level, or levels by module
    #[arg(long, env = "TOOLBUS_LOG", default_value = "info")]
    log: String,
    #[command(flatten)]
    trust: TrustArgs,
    #[command(flatten)]
    services: ServiceArgs,
}

#[derive(clap::Args)]
pub struct CoordinatorArgs {
    /// The HTTP address
    #[arg(long, env = "TOOLBUS_LISTEN", default_value = DEFAULT_LISTEN)]
    listen: String,
    /// Where browsers and webhooks' receivers reach the coordinators [default: from the address]
    #[arg(long, env = "TOOLBUS_PUBLIC_URL", value_parser = parse_base_url)]
    public_url: Option<String>,
    #[command(flatten)]
    operator: OperatorArgs,
    /// `token`: each request on the bus carries a key. `broker`: whoever may publish is trusted
    #[arg(long, env = "TOOLBUS_BUS_AUTH", default_value = "token")]
    bus_auth: BusAuth,
    /// With `broker`, the tenant of a request that names none
    #[arg(long, env = "TOOLBUS_DEFAULT_TENANT", default_value = "default")]
    default_tenant: TenantId,
    /// The unfinished calls that one tenant may have
    #[arg(
        long,
        env = "TOOLBUS_MAX_OUTSTANDING",
        default_value_t = 200_000,
        value_parser = value_parser!(u32).range(1..)
    )]
    max_outstanding: u32,
    /// How long a finished call is kept
    #[arg(
        long,
        env = "TOOLBUS_RETENTION_DAYS",
        default_value_t = 30,
        value_parser = value_parser!(u16).range(1..)
    )]
    retention_days: u16,
    /// How long an entry of the audit trail is kept
    #[arg(
        long,
        env = "TOOLBUS_AUDIT_DAYS",
        default_value_t = 400,
        value_parser = value_parser!(u16).range(1..)
    )]
    audit_days: u16,
    /// The memory for requests, replies, workflows and tools' definitions, of which each tenant
    /// gets a fair share
    #[arg(
        long,
        env = "TOOLBUS_COORDINATOR_MEMORY_MB",
        default_value_t = 512,
        value_parser = value_parser!(u32).range(128..)
    )]
    memory_mb: u32,
    /// The most connections to PostgreSQL that it opens
    #[arg(
        long,
        env = "TOOLBUS_COORDINATOR_CONNECTIONS",
        default_value_t = 16,
        value_parser = value_parser!(u32).range(10..=1000)
    )]
    connections: u32,
    #[command(flatten)]
    shared: SharedArgs,
    #[command(flatten)]
    reach: HostAccessArgs,
    #[command(flatten)]
    discovery: DiscoveryArgs,
}

#[derive(clap::Args)]
pub struct WorkerArgs {
    /// A pool to serve; repeat it for more
    #[arg(
        long = "pool",
        env = "TOOLBUS_POOLS",
        value_name = "NAME",
        value_delimiter = ',',
        default_value = "default"
    )]
    pools: Vec<Name>,
    /// Calls at once, in each pool
    #[arg(
        long,
        env = "TOOLBUS_CONCURRENCY",
        default_value_t = 16,
        value_parser = value_parser!(u16).range(1..)
    )]
    concurrency: u16,
    /// Serve /healthz, /readyz and /metrics here
    #[arg(long, env = "TOOLBUS_WORKER_LISTEN")]
    listen: Option<String>,
    /// The most that one tenant's cached results may take in Redis
    #[arg(long, env = "TOOLBUS_CACHE_MB", default_value_t = 64)]
    cache_mb: u32,
    /// How long packages and images stay on disk after their last use
    #[arg(long, env = "TOOLBUS_EVICT_DAYS", default_value_t = 7)]
    evict_days: u16,
    /// The processes of MCP servers that are kept at once
    #[arg(
        long,
        env = "TOOLBUS_MCP_SERVERS",
        default_value_t = 32,
        value_parser = value_parser!(u16).range(1..)
    )]
    mcp_servers: u16,
    /// How long an MCP server is kept after its last call. A stateful one's session is kept six
    /// times as long
    #[arg(
        long,
        env = "TOOLBUS_MCP_IDLE_SECONDS",
        default_value = "600",
        value_parser = parse_seconds::<1>
    )]
    mcp_idle_seconds: Duration,
    /// The memory for parsed parameters and replies, and for tools' definitions. Sandboxes have
    /// their own
    #[arg(
        long,
        env = "TOOLBUS_WORKER_MEMORY_MB",
        default_value_t = 1024,
        value_parser = value_parser!(u32).range(128..)
    )]
    memory_mb: u32,
    /// The most connections to PostgreSQL that it opens. Writes are batched, so a few serve any
    /// number of slots
    #[arg(
        long,
        env = "TOOLBUS_WORKER_CONNECTIONS",
        default_value_t = 6,
        value_parser = value_parser!(u32).range(4..=1000)
    )]
    connections: u32,
    #[command(flatten)]
    shared: SharedArgs,
    #[command(flatten)]
    sandbox: SandboxArgs,
}

pub async fn coordinator(args: CoordinatorArgs) -> anyhow::Result<ExitCode> {
    let admin_key = args
        .operator
        .admin_key
        .as_deref()
        .unwrap_or_default()
        .trim();
    let is_short = admin_key.chars().count() < MIN_KEY_LENGTH;
    let problem = is_short
        .then(|| format!("TOOLBUS_ADMIN_KEY must be set to {MIN_KEY_LENGTH} characters or more"));
    let embedding = args.discovery.embedding();
    let neo4j = args.discovery.neo4j();
    let discovery_problems = [embedding.as_ref().err(), neo4j.as_ref().err()]
        .into_iter()
        .flatten()
        .map(ToString::to_string);
    let (endpoints, vault, artifact_store) = args.shared.validate_and_start_telemetry(
        "coordinator",
        problem.into_iter().chain(discovery_problems).collect(),
    )?;
    let listener = bind(&args.listen).await?;
    let stop = cancel_on_signal()?;
    let limits = args.shared.limits(
        args.memory_mb,
        args.connections - toolbus_coordinator::OTHER_CONNECTIONS,
    );
    let (infra, connections) = Infra::start(
        &endpoints,
        vault,
        artifact_store,
        limits,
        Some(embedded::migrations()),
    )?;
    let config = toolbus_coordinator::Config {
        admin_key: admin_key.into(),
        bus_auth: args.bus_auth,
        default_tenant: args.default_tenant,
        lease: args.shared.lease_seconds,
        drain: args.shared.drain_seconds,
        max_outstanding: args.max_outstanding,
        retention: days(args.retention_days),
        audit_retention: days(args.audit_days),
        environments: args.reach.environments(),
        egress: EgressClient::new(args.reach.allow_private(), endpoints.trusted_roots.clone()),
        trusted_roots: endpoints.trusted_roots,
        embedding: embedding?,
        neo4j: neo4j?,
        public_url: args
            .public_url
            .map_or_else(|| listener.local_addr().map(default_public_url), Ok)?,
    };
    run_until_stopped(
        toolbus_coordinator::run(config, infra, listener, stop),
        connections,
    )
    .await
}

pub async fn worker(mut args: WorkerArgs) -> anyhow::Result<ExitCode> {
    let (endpoints, vault, artifact_store) = args
        .shared
        .validate_and_start_telemetry("worker", Vec::new())?;
    let stop = cancel_on_signal()?;
    let limits = args.shared.limits(
        args.memory_mb,
        args.connections - toolbus_worker::OTHER_CONNECTIONS,
    );
    let (infra, connections) = Infra::start(&endpoints, vault, artifact_store, limits, None)?;
    let listener = match &args.listen {
        Some(listen) => Some(bind(listen).await?),
        None => None,
    };
    args.pools.sort();
    args.pools.dedup();
    let config = toolbus_worker::Config {
        pools: args.pools,
        concurrency: args.concurrency,
        lease: args.shared.lease_seconds,
        drain_timeout: args.shared.drain_seconds,
        cache_bytes_per_tenant: u64::from(args.cache_mb) << 20,
        evict_after: days(args.evict_days),
        max_mcp_processes: args.mcp_servers,
        mcp_idle_timeout: args.mcp_idle_seconds,
        executable: std::env::current_exe()?,
        egress: EgressClient::new(
            args.sandbox.config().allow_private,
            endpoints.trusted_roots.clone(),
        ),
        sandbox: SandboxConfig {
            trusted_roots: endpoints.trusted_roots,
            ..args.sandbox.config()
        },
    };
    run_until_stopped(
        toolbus_worker::run(config, infra, listener, stop),
        connections,
    )
    .await
}

impl SharedArgs {
    fn limits(&self, memory_mb: u32, database_connections: u32) -> InfraLimits {
        let quotas = QuotaSettings {
            artifacts: self.artifact_quota_mb.clone(),
            checkpoints: self.checkpoint_quota_mb.clone(),
            tool_files: self.tool_files_quota_mb.clone(),
        };
        InfraLimits {
            memory_bytes: (memory_mb as usize) << 20,
            database_connections,
            quotas,
        }
    }

    /// Validates the settings, and reports every problem at once, together with the caller's
    /// `problems`. Starts logging and metrics if there are none.
    fn validate_and_start_telemetry(
        &self,
        role: &'static str,
        mut problems: Vec<String>,
    ) -> anyhow::Result<(Endpoints, Vault, ArtifactStoreConfig)> {
        let vault = self.master_key.as_deref().and_then(Vault::new);
        if vault.is_none() {
            let env = dev_folder::default_dir().join("env");
            let mut problem =
                "TOOLBUS_MASTER_KEY must be 32 bytes in base64, the same in every process"
                    .to_owned();
            problem += &match env.exists() {
                true => format!(
                    ". To join `toolbus dev`, first run: set -a; . {}; set +a",
                    dev_folder::shell_quote(&env.to_string_lossy())
                ),
                false => ". For a new database, `openssl rand -base64 32` prints one".to_owned(),
            };
            problems.push(problem);
        }
        let endpoints = self.services.endpoints(&self.trust, &Variables::new());
        match &endpoints {
            Ok(endpoints) => problems.extend(endpoints.problems().iter().map(ToString::to_string)),
            Err(error) => problems.push(format!("{error:#}")),
        }
        let metrics_key = self
            .metrics_key
            .as_deref()
            .map(str::trim)
            .filter(|key| !key.is_empty());
        if metrics_key.is_some_and(|key| key.chars().count() < MIN_KEY_LENGTH) {
            problems.push(format!(
                "TOOLBUS_METRICS_KEY must have {MIN_KEY_LENGTH} characters or more"
            ));
        }
        let artifact_store =
            ArtifactStoreConfig::new(self.artifact_url.as_deref(), days(self.artifact_days));
        problems.extend(artifact_store.as_ref().err().map(ToString::to_string));
        let (Ok(endpoints), Some(vault), Ok(artifact_store), true) =
            (endpoints, vault, artifact_store, problems.is_empty())
        else {
            bail!("the settings cannot be used:\n  {}", problems.join("\n  "));
        };
        telemetry::start(role, &self.log, metrics_key);
        Ok((endpoints, vault, artifact_store))
    }
}

fn default_public_url(mut address: std::net::SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
    }
    format!("http://{address}")
}

fn days(count: u16) -> Duration {
    Duration::from_hours(24 * u64::from(count))
}

async fn bind(address: &str) -> anyhow::Result<TcpListener> {
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))?;
    rustix::net::listen(&listener, LISTEN_BACKLOG)?;
    tracing::info!(address = %listener.local_addr()?, "listening");
    Ok(listener)
}

async fn run_until_stopped(
    role: impl Future<Output = ()>,
    mut connections: ConnectionTasks,
) -> anyhow::Result<ExitCode> {
    let ended: Result<(), FatalError> = tokio::select! {
        () = role => Ok(()),
        failure = connections.wait_for_fatal_error() => Err(failure),
    };
    telemetry::traces::shutdown().await;
    ended?;
    tracing::info!("stopped");
    Ok(ExitCode::SUCCESS)
}

/// Returns a token that the first SIGTERM or SIGINT cancels. A further SIGINT ends the process at
/// once, which loses no calls.
pub fn cancel_on_signal() -> anyhow::Result<CancellationToken> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let stop = CancellationToken::new();
    let stopping = stop.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("draining");
        stopping.cancel();
        interrupt.recv().await;
        std::process::exit(130);
    });
    Ok(stop)
}
