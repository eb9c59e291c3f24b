//! The directory of one set of services: who owns it, and what it remembers.
//!
//! ```text
//! logs/NAME.log
//! services/packages.json   the exact versions, which the data on disk belongs to
//! services/settings.json   ports and passwords
//! services/NAME/           one service's data
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::error::IoContext;
use crate::files::{create_private_dir, write_private};
use crate::{Error, Port, Result, Service, logs, wait};

/// How long the services of an owner that has just died may take to exit.
pub(crate) const EXIT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an owner that has just been killed may take to release the directory's lock.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct StackDir {
    dir: PathBuf,
}

impl StackDir {
    /// Locks the directory, which is the caller's for as long as the returned file is open.
    pub(crate) fn claim(dir: &Path) -> Result<(Self, File)> {
        create_private_dir(dir)?;
        let stack_dir = Self {
            dir: dir.canonicalize().path_context("find", dir)?,
        };
        let dir_lock = File::open(&stack_dir.dir).path_context("open", dir)?;
        let attempt = wait::for_value(HANDOVER_TIMEOUT, || match dir_lock.try_lock() {
            Err(TryLockError::WouldBlock) => None,
            result => Some(result),
        });
        attempt
            .ok_or_else(|| Error::InUse {
                dir: stack_dir.dir.clone(),
            })?
            .path_context("lock", dir)?;
        if !wait_for_services_to_exit(&stack_dir.dir) {
            return Err(Error::InUse { dir: stack_dir.dir });
        }
        create_private_dir(&stack_dir.services_dir())?;
        Ok((stack_dir, dir_lock))
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn services_dir(&self) -> PathBuf {
        self.dir.join("services")
    }

    pub(crate) fn data_dir(&self, service: Service) -> PathBuf {
        self.services_dir().join(service.id())
    }

    pub(crate) fn log_file(&self, name: &str) -> PathBuf {
        log_path(&self.dir, name)
    }

    /// Reserves the ports and generates the passwords, or reuses those of the last start.
    pub(crate) fn settings(&self) -> Result<Settings> {
        let path = self.services_dir().join("settings.json");
        let mut saved: SavedSettings = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => SavedSettings::default(),
            json => serde_json::from_slice(&json.path_context("read", &path)?)
                .path_context("read", &path)?,
        };
        let settings = Settings {
            rabbitmq: saved.endpoint(Service::RabbitMq)?,
            postgres: saved.endpoint(Service::Postgres)?,
            redis: saved.endpoint(Service::Redis)?,
            epmd: saved.port("epmd")?,
            erlang_distribution: saved.port("erlang_distribution")?,
            erlang_cookie: saved.password("erlang_cookie"),
        };
        write_private(
            &path,
            &serde_json::to_string_pretty(&saved).path_context("write", &path)?,
        )?;
        Ok(settings)
    }
}

pub(crate) struct Settings {
    pub(crate) rabbitmq: Endpoint,
    pub(crate) postgres: Endpoint,
    pub(crate) redis: Endpoint,
    pub(crate) epmd: Port,
    pub(crate) erlang_distribution: Port,
    pub(crate) erlang_cookie: String,
}

pub(crate) struct Endpoint {
    pub(crate) port: Port,
    pub(crate) password: String,
}

#[derive(Default, Serialize, Deserialize)]
struct SavedSettings {
    ports: BTreeMap<String, u16>,
    passwords: BTreeMap<String, String>,
}

impl SavedSettings {
    fn endpoint(&mut self, service: Service) -> Result<Endpoint> {
        Ok(Endpoint {
            port: self.port(service.id())?,
            password: self.password(service.id()),
        })
    }

    fn port(&mut self, name: &str) -> Result<Port> {
        let port = Port::reserve_preferring(self.ports.get(name).copied())?;
        self.ports.insert(name.to_owned(), port.number());
        Ok(port)
    }

    /// Returns the saved password or a new one. It is hexadecimal, so that it needs no quoting in a
    /// URL or a configuration file.
    fn password(&mut self, name: &str) -> String {
        self.passwords
            .entry(name.to_owned())
            .or_insert_with(|| uuid::Uuid::new_v4().simple().to_string())
            .clone()
    }
}

/// Waits for every process of every service in `dir` to exit, and returns whether they did in time.
pub(crate) fn wait_for_services_to_exit(dir: &Path) -> bool {
    let began = Instant::now();
    let time_left = || EXIT_TIMEOUT.saturating_sub(began.elapsed());
    Service::ALL
        .iter()
        .all(|service| logs::wait_for_writers(&log_path(dir, service.id()), time_left()))
}

fn log_path(dir: &Path, name: &str) -> PathBuf {
    dir.join("logs").join(format!("{name}.log"))
}
