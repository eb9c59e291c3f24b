//! Copies of PostgreSQL's files. Switching to an older copy counts as a restore, and switching to a
//! complete one does not.

use std::sync::Arc;

use serde_json::json;
use sqlx::{Connection, PgConnection};
use toolbus_client::{Code, Request};
use toolbus_devstack::{PostgresCopy, Service, Services};

use crate::support::{Stack, assert_success, blocking, code, eventually};

impl Stack {
    async fn copy_postgres(
        &self,
        make: fn(&Services) -> toolbus_devstack::Result<PostgresCopy>,
    ) -> PostgresCopy {
        let services = Arc::clone(&self.services);
        blocking(move || make(&services).unwrap()).await
    }

    async fn kill_processes(&mut self) {
        self.workers.clear();
        self.coordinator.kill().await;
    }

    /// Starts a new coordinator and a new worker, which remember nothing.
    async fn start_processes(&mut self, settings: &[(&str, &str)]) {
        let worker = self.spawn_node("worker", settings);
        self.coordinator = self.add_node("coordinator", settings).await;
        worker.wait_until_ready().await;
        self.workers = vec![worker];
        self.http = self.http_as(&self.key);
    }

    /// Sends every new database connection to `copy`.
    fn switch_to(&self, copy: &PostgresCopy) {
        let wire = self.fault_proxy(Service::Postgres);
        wire.set_targets(&[copy.port()]);
        wire.cut();
        wire.restore();
    }

    /// Leaves an unrepeatable call waiting in a pool without workers.
    async fn queue_payment(&mut self, id: &str) {
        self.workers.clear();
        self.submit(Request::new("pays", json!({"for": id})).with_id(id))
            .await;
    }
}

#[tokio::test]
async fn an_older_copy_is_a_restore_but_a_crash_or_a_synchronous_failover_is_not() {
    let mut stack = Stack::builder()
        .own_services()
        .workers(0)
        .set("TOOLBUS_LEASE_SECONDS", 3)
        .start()
        .await;
    stack.add_logging_tool("pays", json!({})).await;

    // Everything crashes at once but the broker, and Redis comes back empty.
    stack.queue_payment("crash").await;
    let mut snapshots = Vec::new();
    for _ in 0..3 {
        snapshots.push(stack.copy_postgres(PostgresCopy::snapshot).await);
    }
    stack.kill_processes().await;
    redis::cmd("FLUSHALL")
        .exec_async(&mut stack.redis().await)
        .await
        .unwrap();
    let services = Arc::clone(&stack.services);
    blocking(move || {
        services.kill(Service::Postgres);
        services.revive(Service::Postgres).unwrap();
    })
    .await;
    // Until the broker has answered, nothing shows that this is not a restore.
    stack.fault_proxy(Service::RabbitMq).cut();
    let waiting = stack.spawn_node("coordinator", &[]);
    waiting.wait_until_unready("only the broker can tell").await;
    waiting.kill().await;
    stack.fault_proxy(Service::RabbitMq).restore();
    stack.start_processes(&[]).await;
    assert_success(&stack.wait_for_outcome("crash").await);

    // A synchronous standby takes over, on a new timeline.
    let standby = stack.copy_postgres(PostgresCopy::standby).await;
    stack
        .execute_sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        .await;
    stack.execute_sql("SELECT pg_reload_conf()").await;
    eventually("the standby is synchronous", async || {
        let query = sqlx::query("SELECT FROM pg_stat_replication WHERE sync_state = 'sync'");
        query
            .fetch_optional(&mut stack.database().await)
            .await
            .unwrap()
            .is_some()
    })
    .await;
    stack.queue_payment("failover").await;
    stack.kill_processes().await;
    let services = Arc::clone(&stack.services);
    blocking(move || services.kill(Service::Postgres)).await;
    let mut promoted = PgConnection::connect(&standby.url()).await.unwrap();
    assert!(
        sqlx::query_scalar::<_, bool>("SELECT pg_promote()")
            .fetch_one(&mut promoted)
            .await
            .unwrap()
    );
    stack.switch_to(&standby);
    stack.start_processes(&[]).await;
    assert_success(&stack.wait_for_outcome("failover").await);

    // In each snapshot the first call is still waiting. The first snapshot replaces the database
    // while the processes keep running.
    stack.switch_to(&snapshots[0]);
    assert_eq!(
        code(&stack.wait_for_outcome("crash").await),
        Code::OUTCOME_UNKNOWN
    );

    // The second snapshot gets new processes, and the broker as it was.
    stack.kill_processes().await;
    stack.switch_to(&snapshots[1]);
    stack.start_processes(&[]).await;
    assert_eq!(
        code(&stack.wait_for_outcome("crash").await),
        Code::OUTCOME_UNKNOWN
    );

    // With the third snapshot, Redis and the broker are empty too.
    stack.kill_processes().await;
    stack.switch_to(&snapshots[2]);
    let namespace = format!("{}-2", stack.topology.namespace);
    stack
        .start_processes(&[("TOOLBUS_NAMESPACE", &namespace)])
        .await;
    assert_eq!(
        code(&stack.wait_for_outcome("crash").await),
        Code::OUTCOME_UNKNOWN
    );
    stack
        .submit(Request::new("pays", json!({"for": "later"})).with_id("later"))
        .await;
    assert_success(&stack.wait_for_outcome("later").await);

    assert_eq!(
        stack.effects(),
        ["crash", "failover", "later"].map(|id| json!({"for": id}).to_string())
    );
}
