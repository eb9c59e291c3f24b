//! A second Redis, for testing what happens when clients are moved to another server.

use tempfile::TempDir;

use crate::error::IoContext;
use crate::service::{RunningService, redis};
use crate::stack_dir::Endpoint;
use crate::{Port, Result, Services};

/// An empty Redis with the same password as the first. Dropping it kills it and removes its data.
pub struct ExtraRedis {
    // The fields are dropped in this order, so the server dies before its data is removed.
    _running: RunningService,
    _data: TempDir,
    endpoint: Endpoint,
}

impl ExtraRedis {
    pub fn start(services: &Services) -> Result<Self> {
        let context = services.context();
        let endpoint = Endpoint {
            port: Port::reserve()?,
            password: context.settings.redis.password.clone(),
        };
        let parent = context.stack_dir.services_dir();
        let data = TempDir::with_prefix_in("redis-", &parent)
            .path_context("create a directory in", &parent)?;
        let log = context
            .stack_dir
            .log_file(&format!("redis-{}", endpoint.port.number()));
        let running = redis::start_in(context, &endpoint, data.path(), &log)?;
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
        redis::url(&self.endpoint)
    }
}
