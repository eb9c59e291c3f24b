//! Migrates the database, monitors whether it can be used, and listens for changes to keys, tools
//! and rules.

use std::time::{Duration, Instant};

use sqlx::migrate::{MigrateError, MigrationType, Migrator};
use sqlx::postgres::{PgListener, PgPoolOptions};
use sqlx::{PgConnection, SqlSafeStr};
use tokio::time::{sleep, timeout};

use super::{
    Availability, QUERY_TIMEOUT, Store, StoreError, connect, connect_options, keyring,
    restore_detection,
};
use crate::amqp::HighWaterMark;
use crate::crypto::vault::Hash;
use crate::health::HealthCheck;
use crate::{Endpoints, ReconnectBackoff};

const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(3);
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(3600);
const RESTORE_CHECK_TIMEOUT: Duration = Duration::from_secs(30);
/// A listener never writes, so it cannot notice a dead connection. It reconnects this often
/// instead.
const LISTENER_LIFETIME: Duration = Duration::from_secs(60);

/// One file of `migrations/`.
#[derive(Clone, Copy)]
pub struct Migration {
    pub version: i64,
    pub name: &'static str,
    pub sql: &'static str,
}

/// Why a process cannot go on, however long it waits.
#[derive(Debug, thiserror::Error)]
pub enum FatalError {
    #[error(
        "TOOLBUS_MASTER_KEY is not the key that this database was set up with, or was rotated to"
    )]
    WrongMasterKey,
    #[error("the database cannot be migrated: {0}")]
    Migration(MigrateError),
    #[error("a task that keeps a connection has stopped")]
    TaskStopped,
}

enum MonitorError {
    Transient(String),
    Fatal(FatalError),
}

impl<E: Into<StoreError>> From<E> for MonitorError {
    fn from(error: E) -> Self {
        let error = error.into();
        Self::Transient(match error.sql_state().as_deref() {
            Some("42P01") => "waiting for a coordinator to set the database up".to_owned(),
            _ => error.to_string(),
        })
    }
}

impl Store {
    pub(crate) async fn run_monitor(
        self,
        check: HealthCheck,
        mut migrations: Option<Vec<Migration>>,
        high_water_mark: HighWaterMark,
    ) -> FatalError {
        let mut backoff = ReconnectBackoff::default();
        loop {
            let Err(error) = self
                .connect_and_watch(&check, &mut migrations, &high_water_mark)
                .await;
            if self.is_up() {
                self.mark_down();
                backoff = ReconnectBackoff::default();
            }
            match error {
                MonitorError::Transient(problem) => check.fail(problem),
                MonitorError::Fatal(failure) => return failure,
            }
            backoff.wait().await;
        }
    }

    async fn connect_and_watch(
        &self,
        check: &HealthCheck,
        migrations: &mut Option<Vec<Migration>>,
        high_water_mark: &HighWaterMark,
    ) -> Result<std::convert::Infallible, MonitorError> {
        let master = &self.vault.master_key_check();
        let mut connection = connect(
            &self
                .pool
                .options()
                .clone()
                .application_name(&keyring::application_name(master)),
        )
        .await?;
        if let Some(files) = migrations {
            timeout(MIGRATION_TIMEOUT, migrate(&mut connection, files, master))
                .await
                .map_err(|_| StoreError::TimedOut)??;
            *migrations = None;
        }
        let checked = timeout(
            RESTORE_CHECK_TIMEOUT,
            restore_detection::check_for_restore(&mut connection, high_water_mark),
        )
        .await;
        if let Err(error) = checked.map_err(|_| StoreError::TimedOut)?? {
            let problem = format!(
                "PostgreSQL has restarted, and only the broker can tell whether from a backup: \
                 {error}"
            );
            return Err(MonitorError::Transient(problem));
        }
        loop {
            let ping = keyring::refresh(&mut connection, &self.vault);
            if !timeout(PING_TIMEOUT, ping)
                .await
                .map_err(|_| StoreError::TimedOut)??
            {
                return Err(MonitorError::Fatal(FatalError::WrongMasterKey));
            }
            self.until_committing(&mut connection, check).await?;
            if !self.is_up() {
                let since_outage =
                    (*self.availability.borrow() == Availability::Down).then(Instant::now);
                self.availability
                    .send_replace(Availability::Up { since_outage });
                check.pass();
            }
            sleep(PING_INTERVAL).await;
        }
    }

    /// Calls `changed` whenever a key, a tool or a rule changes, and whenever such a change may
    /// have been missed.
    pub async fn watch_changes(&self, changed: impl Fn()) -> std::convert::Infallible {
        let pool = PgPoolOptions::new()
            .max_connections(1)
            .acquire_timeout(QUERY_TIMEOUT)
            .connect_lazy_with(self.pool.options().clone());
        let listen = async || -> sqlx::Result<()> {
            let mut listener = PgListener::connect_with(&pool).await?;
            listener.listen("toolbus_changes").await?;
            loop {
                changed();
                listener.try_recv().await?;
            }
        };
        loop {
            self.until_up().await;
            if let Ok(Err(_)) = timeout(LISTENER_LIFETIME, listen()).await {
                sleep(PING_INTERVAL).await;
            }
        }
    }
}

/// Returns the server's version and the version of pgvector that it offers. It needs no tables.
pub async fn describe_server(
    endpoints: &Endpoints,
) -> Result<(String, Option<String>), StoreError> {
    const DESCRIBE: &str = "SELECT current_setting('server_version'),
        (SELECT default_version FROM pg_available_extensions WHERE name = 'vector')";
    let mut connection = connect(&connect_options(endpoints)?).await?;
    Ok(timeout(
        QUERY_TIMEOUT,
        sqlx::query_as(DESCRIBE).fetch_one(&mut connection),
    )
    .await
    .map_err(|_| StoreError::TimedOut)??)
}

async fn migrate(
    connection: &mut PgConnection,
    files: &[Migration],
    master: &Hash,
) -> Result<(), MonitorError> {
    let migrations = files.iter().map(|file| {
        sqlx::migrate::Migration::new(
            file.version,
            file.name.into(),
            MigrationType::Simple,
            file.sql.into_sql_str(),
            false,
        )
    });
    let mut migrator = Migrator::with_migrations(migrations.collect());
    // During an upgrade an older coordinator may restart on a newer database.
    migrator.set_ignore_missing(true);
    migrator
        .run_direct(None, &mut *connection, false)
        .await
        .map_err(|error| match error {
            MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _) => error.into(),
            fatal => MonitorError::Fatal(FatalError::Migration(fatal)),
        })?;
    let first_key =
        sqlx::query("INSERT INTO installation (master_check) VALUES ($1) ON CONFLICT DO NOTHING");
    first_key.bind(master).execute(connection).await?;
    Ok(())
}
