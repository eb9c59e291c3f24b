//! `toolbus bench tenfold`: measures `echo` on an empty system, and again with a large catalogue, a
//! long history and many tenants that have a backlog.

use std::time::Duration;

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use toolbus_cli_support::fleet::new_admin_key;
use toolbus_cli_support::output::note;
use toolbus_client::{Http, Request};
use toolbus_infra::crypto::vault::Vault;

use super::{BenchStack, SLOTS_PER_WORKER, register_tool};
use crate::bench::relay::Relay;
use crate::bench::{Args, DEFAULT_CALLS, compare_with_relay, history};

const TENANTS: u32 = 1000;
const BACKLOG_PER_TENANT: u32 = 100;
const TENANT_CONCURRENCY: usize = 64;

impl BenchStack {
    pub(super) async fn run_tenfold_suite(&mut self, args: &Args) -> anyhow::Result<()> {
        let _workers = [
            self.start_worker(SLOTS_PER_WORKER).await?,
            self.start_worker(SLOTS_PER_WORKER).await?,
        ];
        self.measure_against_relay(args, "empty").await?;
        let vault = Vault::new(&self.variables["TOOLBUS_MASTER_KEY"]).context("no master key")?;
        history::populate(args, (&self.endpoints, vault), &self.http, "bench").await?;
        note!("giving {TENANTS} tenants a backlog");
        register_tool(
            &self.operator,
            "unserved",
            json!({"pool": "unserved", "run": {"kind": "process", "command": ["cat"]}}),
        )
        .await?;
        let backlogs =
            stream::iter(0..TENANTS).map(|number| self.create_tenant_with_backlog(number));
        backlogs
            .buffer_unordered(TENANT_CONCURRENCY)
            .try_collect::<()>()
            .await?;
        self.measure_against_relay(args, "full").await
    }

    async fn create_tenant_with_backlog(&self, number: u32) -> anyhow::Result<()> {
        let key = new_admin_key(&self.operator, &format!("tenant-{number}")).await?;
        let http = Http::new(&self.coordinator.url, &key)?;
        for _ in 0..BACKLOG_PER_TENANT {
            http.submit(&Request::new("unserved", json!({})), Duration::ZERO)
                .await?
                .error
                .map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// Measures toolbus and the bare relay together. A change in the relay's rate shows how much of
    /// a difference is due to the machine.
    async fn measure_against_relay(&mut self, args: &Args, state: &str) -> anyhow::Result<()> {
        let relay = Relay::start(&self.endpoints).await?;
        let [toolbus, bare] = compare_with_relay(
            args,
            DEFAULT_CALLS,
            &self.endpoints,
            &self.key,
            relay.topology.clone(),
        )
        .await?;
        self.record_figure(
            format!("{state}: echo, calls a second"),
            toolbus.calls_per_second,
        );
        self.record_figure(
            format!("{state}: bare relay, calls a second"),
            bare.calls_per_second,
        );
        relay.remove().await
    }
}
