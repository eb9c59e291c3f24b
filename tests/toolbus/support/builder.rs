//! Starts a stack, and the services that stacks share.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use toolbus_client::{Bus, Http, Topology};
use toolbus_devstack::{Cache, Config, FaultProxy, Progress, Service, Services};

use super::{
    Amqp, BINARY, Node, OPERATOR_KEY, PLAIN_LAUNCHER, RESOURCE_LIMITED_LAUNCHER, Stack, blocking,
    tools,
};

#[derive(Default)]
pub struct StackBuilder {
    settings: Vec<(&'static str, String)>,
    has_own_services: bool,
    workers: Option<usize>,
    is_resource_limited: bool,
}

impl StackBuilder {
    pub fn set(mut self, name: &'static str, value: impl ToString) -> Self {
        self.settings.push((name, value.to_string()));
        self
    }

    /// Starts separate services, for a test that kills or reconfigures one.
    pub fn own_services(self) -> Self {
        Self {
            has_own_services: true,
            ..self
        }
    }

    /// Runs the coordinator and the workers under [`RESOURCE_LIMITED_LAUNCHER`].
    pub fn resource_limited(self) -> Self {
        Self {
            is_resource_limited: true,
            ..self
        }
    }

    pub fn workers(self, count: usize) -> Self {
        Self {
            workers: Some(count),
            ..self
        }
    }

    pub async fn start(self) -> Stack {
        let services = blocking(move || {
            if self.has_own_services {
                start_services()
            } else {
                shared_services()
            }
        })
        .await;
        let name = format!("t{}", uuid::Uuid::new_v4().simple());
        let urls = services.urls().clone();
        let mut admin = PgConnection::connect(&urls.postgres).await.unwrap();
        sqlx::query(AssertSqlSafe(format!("CREATE DATABASE {name}")))
            .execute(&mut admin)
            .await
            .unwrap();
        let postgres_url = format!("{}{name}", urls.postgres.strip_suffix("toolbus").unwrap());
        let [amqp, postgres, redis] =
            Service::ALL.map(|service| FaultProxy::start(services.port(service)));
        let proxies = [
            amqp.await.unwrap(),
            postgres.await.unwrap(),
            redis.await.unwrap(),
        ];
        let dir = tempfile::tempdir().unwrap();
        let effects = tools::effects_dir();
        let usual = [
            ("AMQP_URL", proxies[0].url(&urls.amqp)),
            ("POSTGRES_URL", proxies[1].url(&postgres_url)),
            ("REDIS_URL", proxies[2].url(&urls.redis)),
            ("TOOLBUS_NAMESPACE", name.clone()),
            ("TOOLBUS_ADMIN_KEY", OPERATOR_KEY.to_owned()),
            (
                "TOOLBUS_MASTER_KEY",
                toolbus_infra::crypto::vault::new_master_key(),
            ),
            ("TOOLBUS_EMBEDDING_MODEL", "none".to_owned()),
            ("TOOLBUS_ALLOW_PATHS", effects.path().display().to_string()),
            ("TMPDIR", dir.path().display().to_string()),
            ("TOOLBUS_DIR", dir.path().display().to_string()),
        ];
        let env = usual
            .into_iter()
            .chain(self.settings)
            .map(|(name, value)| (name.to_owned(), value))
            .collect();
        let script = if self.is_resource_limited {
            RESOURCE_LIMITED_LAUNCHER
        } else {
            PLAIN_LAUNCHER
        };
        let coordinator = Node::start("coordinator", &env, dir.path(), script);
        let workers = (0..self.workers.unwrap_or(1))
            .map(|_| Node::start("worker", &env, dir.path(), script))
            .collect();
        coordinator.wait_until_ready().await;
        let topology = Topology::new(&name);
        let operator = Http::new(&coordinator.url, OPERATOR_KEY).unwrap();
        let new_key =
            serde_json::from_value(json!({"tenant_id": "acme", "role": "admin"})).unwrap();
        let key = operator.create_key(&new_key).await.unwrap().key.unwrap();
        let amqp = Amqp::new(&urls.amqp, &topology);
        let stack = Stack {
            events: amqp
                .record_exchange(&topology.events_exchange, "tool.#")
                .await,
            http: Http::new(&coordinator.url, &key).unwrap(),
            bus: Bus::new(&urls.amqp, topology.clone())
                .unwrap()
                .with_key(&key)
                .into(),
            coordinator,
            workers,
            amqp,
            key,
            operator,
            topology,
            env,
            postgres_url,
            proxies,
            services,
            dir,
            effects,
        };
        stack.wait_until_ready().await;
        stack
    }
}

/// After this many stacks the shared services are replaced, since each stack leaves its queues and
/// database behind, which slows them down.
const MAX_STACKS_PER_SERVICE_SET: u32 = 40;

fn shared_services() -> Arc<Services> {
    static SHARED: Mutex<Option<(Arc<Services>, u32)>> = Mutex::new(None);
    let mut shared = SHARED.lock();
    shared.take_if(|(_, stacks)| *stacks == MAX_STACKS_PER_SERVICE_SET);
    let (services, stacks) = shared.get_or_insert_with(|| (start_services(), 0));
    *stacks += 1;
    Arc::clone(services)
}

fn start_services() -> Arc<Services> {
    let dir = tempfile::Builder::new()
        .prefix("toolbus-test-")
        .tempdir()
        .unwrap()
        .keep();
    let launcher = BINARY.into();
    let cache = Cache::per_user();
    let progress = Progress::Silent;
    Services::start(Config {
        dir,
        launcher,
        cache,
        progress,
        remove_on_exit: true,
        restart_on_crash: false,
    })
    .unwrap()
    .into()
}
