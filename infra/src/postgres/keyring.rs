//! Stores the key ring, encrypted under each master key that is in use, and rotates master and data
//! keys without downtime.

use std::time::Duration;

use sqlx::PgConnection;
use toolbus_schemas::audit::{self, AuditEntry};

use super::{StoreError, connect, connect_options, credentials, grants, triggers};
use crate::Endpoints;
use crate::crypto::vault::{Hash, KeyRing, Vault};

/// Within this time every process has read the ring again, or has noticed that the database is
/// unavailable.
const PROPAGATION_DELAY: Duration = Duration::from_secs(5);
const ROTATION_LOCK: i64 = i64::from_be_bytes(*b"toolbusk");

#[derive(Debug, thiserror::Error)]
pub enum RotationError {
    #[error("TOOLBUS_MASTER_KEY is not a master key of this database")]
    UnknownKey,
    #[error(
        "{0} coordinators or workers still run with another master key: \
         restart them with this one first"
    )]
    OthersInUse(i64),
    #[error(
        "TOOLBUS_MASTER_KEY is the old key, and this would end the one that was added: \
         run it with the new key"
    )]
    OldKey,
    #[error("another rotation is under way")]
    Busy,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<sqlx::Error> for RotationError {
    fn from(error: sqlx::Error) -> Self {
        Self::Store(error.into())
    }
}

/// Returns the `application_name` of a process's monitoring connection, which shows which master
/// keys are in use.
pub(super) fn application_name(master_check: &Hash) -> String {
    format!("toolbus master {}", hex::encode(&master_check[..6]))
}

/// Loads the current ring into the vault. Returns false if the database does not know the vault's
/// master key.
pub(super) async fn refresh(connection: &mut PgConnection, vault: &Vault) -> sqlx::Result<bool> {
    const READ: &str = "SELECT (SELECT sealed FROM keyring WHERE master_check = $1),
        master_check = $1 AND NOT EXISTS (SELECT FROM keyring) FROM installation";
    Ok(
        match sqlx::query_as(READ)
            .bind(vault.master_key_check())
            .fetch_one(connection)
            .await?
        {
            (Some(wrapped), _) => vault.load_wrapped_ring(wrapped).is_ok(),
            (None, is_the_first) => is_the_first,
        },
    )
}

/// A command's own connection for reading and changing the key ring.
pub struct KeyRotation {
    connection: PgConnection,
    vault: Vault,
}

impl KeyRotation {
    /// Connects and loads the ring, after which `vault` can open whatever the fleet has sealed.
    pub async fn open(endpoints: &Endpoints, vault: &Vault) -> Result<Self, RotationError> {
        let connection = connect(&connect_options(endpoints).map_err(StoreError::from)?).await?;
        let mut keyring = Self {
            connection,
            vault: vault.clone(),
        };
        keyring.refresh().await.map(|()| keyring)
    }

    /// Lets processes run with the master key of `new` as well as the current one.
    pub async fn add_master_key(&mut self, new: &Vault) -> Result<(), RotationError> {
        self.acquire_lock().await?;
        let current = self.vault.clone();
        let ring = self.vault.ring();
        self.store_ring(&current, &ring).await?;
        self.store_ring(new, &ring).await?;
        self.audit_action("master_key.add").await
    }

    /// Retires every other master key, starts a data key that none of them has protected, and
    /// re-encrypts the credentials and triggers under it. Returns the new generation and the number
    /// of credentials. It is safe to repeat after an interruption.
    pub async fn rotate(&mut self) -> Result<(u16, usize), RotationError> {
        const OTHERS: &str = "
            SELECT count(*) FROM pg_stat_activity
            WHERE datname = current_database()
                AND application_name LIKE 'toolbus master %' AND application_name <> $1";
        const RETIRE: &str = "WITH retired AS (DELETE FROM keyring WHERE master_check <> $1)
            UPDATE installation SET master_check = $1";
        self.acquire_lock().await?;
        let current = self.vault.clone();
        let mut ring = self.vault.ring();
        const IS_OLD: &str = "
            SELECT master_check = $1 AND EXISTS (SELECT FROM keyring WHERE master_check <> $1)
            FROM installation";
        if sqlx::query_scalar(IS_OLD)
            .bind(current.master_key_check())
            .fetch_one(&mut self.connection)
            .await?
        {
            return Err(RotationError::OldKey);
        }
        match sqlx::query_scalar(OTHERS)
            .bind(application_name(&current.master_key_check()))
            .fetch_one(&mut self.connection)
            .await?
        {
            0 => {}
            others => return Err(RotationError::OthersInUse(others)),
        }
        sqlx::query(RETIRE)
            .bind(current.master_key_check())
            .execute(&mut self.connection)
            .await?;
        // Every process must be able to open the new generation before any process seals under it.
        ring.add_generation();
        self.store_ring(&current, &ring).await?;
        tokio::time::sleep(PROPAGATION_DELAY).await;
        let generation = ring.activate_newest_generation();
        self.store_ring(&current, &ring).await?;
        tokio::time::sleep(PROPAGATION_DELAY).await;
        self.refresh().await?;
        let resealed = credentials::reseal(&mut self.connection, &current).await?;
        grants::reseal(&mut self.connection, &current).await?;
        triggers::reseal(&mut self.connection, &current).await?;
        self.audit_action("master_key.rotate")
            .await
            .map(|()| (generation, resealed))
    }

    /// Takes the rotation lock, which is released when the connection closes.
    async fn acquire_lock(&mut self) -> Result<(), RotationError> {
        let lock = sqlx::query_scalar("SELECT pg_try_advisory_lock($1)").bind(ROTATION_LOCK);
        if lock.fetch_one(&mut self.connection).await? {
            self.refresh().await
        } else {
            Err(RotationError::Busy)
        }
    }

    async fn refresh(&mut self) -> Result<(), RotationError> {
        refresh(&mut self.connection, &self.vault)
            .await?
            .then_some(())
            .ok_or(RotationError::UnknownKey)
    }

    async fn store_ring(&mut self, master: &Vault, ring: &KeyRing) -> sqlx::Result<()> {
        let write = sqlx::query(
            "INSERT INTO keyring VALUES ($1, $2)
            ON CONFLICT (master_check) DO UPDATE SET sealed = $2",
        );
        write
            .bind(master.master_key_check())
            .bind(master.wrap_ring(ring))
            .execute(&mut self.connection)
            .await
            .map(drop)
    }

    async fn audit_action(&mut self, action: &str) -> Result<(), RotationError> {
        let at = audit::format_time(chrono::Utc::now());
        let actor = Some("operator".to_owned());
        let entry = AuditEntry {
            at,
            action: action.to_owned(),
            outcome: "done".to_owned(),
            actor,
            ..AuditEntry::default()
        };
        let note = sqlx::query("INSERT INTO audit_pending (tenant_id, entry) VALUES ('', $1)");
        Ok(note
            .bind(sqlx::types::Json(entry))
            .execute(&mut self.connection)
            .await
            .map(drop)?)
    }
}
