//! The private stack that a drill breaks: the services, two coordinators and two workers. Each
//! process reaches each service through its own proxy, so that single links can be cut.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::ensure;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::task::block_in_place;
use toolbus_cli_support::fleet::{self, ChildNode};
use toolbus_cli_support::output::note;
use toolbus_client::{Bus, Http, Topology};
use toolbus_devstack::{Cluster, FaultProxy, Service, Services, Urls};
use toolbus_infra::crypto::vault;
use toolbus_packages::{Cache, Progress};

use super::Args;
use crate::scripts;
use crate::tools::register_tool;

pub(super) const COORDINATORS: usize = 2;
pub(super) const WORKERS: usize = 2;
pub(super) const SLOTS_PER_WORKER: usize = 8;

pub(super) struct Node {
    pub child: ChildNode,
    /// The proxies between this process and the services, in the order of [`Service::ALL`].
    pub proxies: [FaultProxy; 3],
}

pub(super) struct Stack {
    /// The coordinators, then the workers.
    pub nodes: Vec<Node>,
    /// A RabbitMQ cluster, which replaces the single broker in `services` when present.
    pub cluster: Option<Cluster>,
    pub services: Services,
    /// The address at which callers reach the broker. Link faults do not affect it.
    pub amqp_url: String,
    _balancer: Option<FaultProxy>,
    operator: Http,
    /// The one folder that the drills' tools may write to.
    effects: PathBuf,
    _private: TempDir,
}

impl Stack {
    pub(super) async fn start(args: &Args) -> anyhow::Result<Self> {
        let dir = match &args.keep {
            Some(dir) => std::path::absolute(dir)?,
            None => tempfile::Builder::new()
                .prefix("toolbus-chaos-")
                .tempdir()?
                .keep(),
        };
        ensure!(
            !dir.join("services").exists(),
            "{} already holds a stack",
            dir.display()
        );
        note!("starting a private stack in {}", dir.display());
        let services = fleet::start_services(&dir, args.keep.is_none(), false).await?;
        let cluster = args
            .cluster
            .then(|| block_in_place(|| Cluster::start(&services)))
            .transpose()?;
        let mut balancer = None;
        if cluster.is_some() {
            block_in_place(|| services.kill(Service::RabbitMq));
            balancer = Some(start_proxy(&services, cluster.as_ref(), Service::RabbitMq).await?);
        }
        let direct = services.urls();
        let amqp_url = balancer
            .as_ref()
            .map_or_else(|| direct.amqp.clone(), |proxy| proxy.url(&direct.amqp));
        // A worker that runs as root runs its tools as another user, so the effects folder is
        // world-writable. Its private parent keeps other users out.
        let private = tempfile::Builder::new()
            .prefix("toolbus-effects-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        let effects = private.path().join("open");
        std::fs::create_dir(&effects)?;
        std::fs::set_permissions(&effects, Permissions::from_mode(0o777))?;
        let python = Cache::per_user()
            .ensure(&["python=3.12"], Progress::Silent)
            .await?;
        let admin_key = vault::new_api_key();
        let settings = [
            ("TOOLBUS_ADMIN_KEY", admin_key.clone()),
            ("TOOLBUS_MASTER_KEY", vault::new_master_key()),
            (
                "TOOLBUS_LEASE_SECONDS",
                args.lease_seconds.as_secs_f64().to_string(),
            ),
            ("TOOLBUS_CONCURRENCY", SLOTS_PER_WORKER.to_string()),
            ("TOOLBUS_RUNTIME_DIRS", python.display().to_string()),
            ("TOOLBUS_ALLOW_PRIVATE", "127.0.0.1".to_owned()),
            ("TOOLBUS_EMBEDDING_MODEL", "none".to_owned()),
            (
                "TOOLBUS_ALLOW_PATHS",
                effects.to_string_lossy().into_owned(),
            ),
        ];
        let mut nodes = Vec::new();
        for (role, count) in [("coordinator", COORDINATORS), ("worker", WORKERS)] {
            for number in 1..=count {
                let [amqp, postgres, redis] =
                    Service::ALL.map(|service| start_proxy(&services, cluster.as_ref(), service));
                let proxies = [amqp.await?, postgres.await?, redis.await?];
                let urls = Urls {
                    amqp: proxies[0].url(&direct.amqp),
                    postgres: proxies[1].url(&direct.postgres),
                    redis: proxies[2].url(&direct.redis),
                };
                let mut variables = fleet::url_variables(&urls);
                variables.extend(
                    settings
                        .clone()
                        .map(|(name, value)| (name.to_owned(), value)),
                );
                nodes.push(Node {
                    child: ChildNode::start(
                        role,
                        format!("{role}-{number}"),
                        None,
                        &variables,
                        &dir,
                    )?,
                    proxies,
                });
            }
        }
        let operator = Http::new(&nodes[0].child.url, admin_key)?;
        let stack = Self {
            operator,
            nodes,
            cluster,
            services,
            amqp_url,
            effects,
            _balancer: balancer,
            _private: private,
        };
        stack.wait_until_ready().await?;
        Ok(stack)
    }

    pub(super) async fn wait_until_ready(&self) -> anyhow::Result<()> {
        for node in &self.nodes {
            node.child.wait_until_ready().await?;
        }
        Ok(())
    }

    /// Creates a tenant, and returns an admin key for it.
    pub(super) async fn create_tenant(&self, tenant_id: &str) -> anyhow::Result<String> {
        fleet::new_admin_key(&self.operator, tenant_id).await
    }

    /// Creates a tenant that may run scripts, and returns a client for it once a first one has run.
    pub(super) async fn create_script_caller(&self, tenant_id: &str) -> anyhow::Result<Bus> {
        let key = self.create_tenant(tenant_id).await?;
        let bus = self.bus(&key)?;
        scripts::enable(&self.http(&key)?, &bus).await?;
        Ok(bus)
    }

    /// Returns a client of the first coordinator.
    pub(super) fn http(&self, key: &str) -> anyhow::Result<Http> {
        Ok(Http::new(&self.nodes[0].child.url, key)?)
    }

    /// Returns a client whose link to the broker is never cut or stalled.
    pub(super) fn bus(&self, key: &str) -> anyhow::Result<Bus> {
        Ok(Bus::new(&self.amqp_url, Topology::default())?.with_key(key))
    }

    /// Registers a sandboxed tool that runs `command` and may write to `$EFFECTS`.
    pub(super) async fn add_tool(
        &self,
        tool_id: &str,
        command: &[&str],
        mut manifest: Value,
    ) -> anyhow::Result<()> {
        manifest["run"] = json!({"kind": "process", "command": command});
        self.add_sandboxed_tool(tool_id, manifest).await
    }

    pub(super) async fn add_sandboxed_tool(
        &self,
        tool_id: &str,
        mut manifest: Value,
    ) -> anyhow::Result<()> {
        manifest["permissions"] = json!({"filesystem": [{"path": self.effects, "mode": "rw"}]});
        manifest["run"]["env"] = json!({"EFFECTS": self.effects_log()});
        self.register(tool_id, manifest).await
    }

    /// Registers a tool for every tenant.
    pub(super) async fn register(&self, tool_id: &str, manifest: Value) -> anyhow::Result<()> {
        register_tool(&self.operator, tool_id, manifest).await
    }

    pub(super) fn effects_log(&self) -> PathBuf {
        self.effects.join("log")
    }

    /// Returns the log, which does not exist until a tool has run.
    pub(super) fn read_effects(&self) -> String {
        std::fs::read_to_string(self.effects_log()).unwrap_or_default()
    }
}

async fn start_proxy(
    services: &Services,
    cluster: Option<&Cluster>,
    service: Service,
) -> std::io::Result<FaultProxy> {
    let proxy = FaultProxy::start(services.port(service)).await?;
    if let (Some(cluster), Service::RabbitMq) = (cluster, service) {
        proxy.set_targets(&cluster.ports());
    }
    Ok(proxy)
}
