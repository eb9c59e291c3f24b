//! A second Redis, for testing what happens when clients are moved to another server.

use tempfile::TempDir;

use crate::error::Context;
use crate::home::Endpoint;
use crate::service::{Running, redis};
use crate::{Port, Result, Services};

/// An empty Redis with the same password as the first. Dropping it kills it and removes its data.
pub struct ExtraRedis {
    // The fields are dropped in this order, so the server dies before its data is removed.
    _running: Running,
    _data: TempDir,
    endpoint: Endpoint,
}

impl ExtraRedis {
    pub fn start(services: &Services) -> Result<Self> {
        let site = services.site();
        let endpoint = Endpoint { port: Port::reserve()?, password: site.settings.redis.password.clone() };
        let parent = site.home.services();
        let data = TempDir::with_prefix_in("redis-", &parent).on("create a directory in", &parent)?;
        let log = site.home.log(&format!("redis-{}", endpoint.port.number()));
        let running = redis::start_in(site, &endpoint, data.path(), &log)?;
        Ok(Self { _running: running, _data: data, endpoint })
    }

    pub fn port(&self) -> u16 {
        self.endpoint.port.number()
    }

    pub fn url(&self) -> String {
        redis::url(&self.endpoint)
    }
}
