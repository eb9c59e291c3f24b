//! A copy of PostgreSQL's files, for testing a restore from a snapshot and a failover to a standby.

use tempfile::TempDir;

use crate::error::IoContext;
use crate::service::{RunningService, postgres};
use crate::stack_dir::Endpoint;
use crate::{Port, Result, Services};

/// A second server with the first one's data and password. Dropping it kills it and removes its
/// data.
pub struct PostgresCopy {
    // The fields are dropped in this order, so the server dies before its data is removed.
    _running: RunningService,
    _data: TempDir,
    endpoint: Endpoint,
}

impl PostgresCopy {
    /// Starts an independent server with the data as they are now, on the same timeline.
    pub fn snapshot(services: &Services) -> Result<Self> {
        Self::start(services, false)
    }

    /// Starts a standby, which follows the first server until it is promoted.
    pub fn standby(services: &Services) -> Result<Self> {
        Self::start(services, true)
    }

    fn start(services: &Services, is_standby: bool) -> Result<Self> {
        let context = services.context();
        let endpoint = Endpoint {
            port: Port::reserve()?,
            password: context.settings.postgres.password.clone(),
        };
        let parent = context.stack_dir.services_dir();
        let data = TempDir::with_prefix_in("postgres-", &parent)
            .path_context("create a directory in", &parent)?;
        let running = postgres::start_copy(context, &endpoint, data.path(), is_standby)?;
        Ok(Self {
            _running: running,
            _data: data,
            endpoint,
        })
    }

    pub fn port(&self) -> u16 {
        self.endpoint.port.number()
    }

    pub fn url(&self) -> String {
        postgres::url(&self.endpoint)
    }
}
