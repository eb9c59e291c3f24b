//! `toolbus bench soak`: runs a mixed load for a long time, to find leaks.

use std::time::{Duration, Instant};

use serde_json::json;
use toolbus_cli_support::fleet::Member;
use toolbus_cli_support::output::note;

use super::process::{descriptors, megabytes};
use super::{CACHED, Fleet, SLOTS, WAITS, register};
use crate::bench::subject::Load;
use crate::bench::{Args, ECHO, medians};

const SANDBOXED: Load = Load { tool_id: "sandboxed", echoes: true };
const STEPS: Load = Load { tool_id: "steps", echoes: false };
const MIX: [(Load, u32); 5] = [(ECHO, 3000), (CACHED, 1000), (WAITS, 500), (SANDBOXED, 200), (STEPS, 100)];
const PARTS: u32 = 6;
const FIGURES: [&str; 6] = [
    "calls a second",
    "coordinator, MB",
    "worker, MB",
    "coordinator's descriptors",
    "worker's descriptors",
    "Redis keys",
];

impl Fleet {
    pub(super) async fn soak(&mut self, args: &Args) -> anyhow::Result<()> {
        let steps = json!({"a": {"tool_id": "echo"}, "b": {"tool_id": "echo", "depends_on": "a"}});
        register(&self.http, STEPS.tool_id, json!({"run": {"kind": "workflow", "steps": steps}})).await?;
        register(&self.http, SANDBOXED.tool_id, json!({"run": {"kind": "process", "command": ["cat"]}})).await?;
        let workers = [self.worker(SLOTS).await?, self.worker(SLOTS).await?];
        let (began, whole) = (Instant::now(), Duration::from_mins(args.minutes.into()));
        for part in 1..=PARTS {
            let mut samples = vec![self.round(args, &workers[0]).await?];
            while began.elapsed() < whole * part / PARTS {
                samples.push(self.round(args, &workers[0]).await?);
            }
            for (name, figure) in FIGURES.into_iter().zip(medians(&samples)) {
                self.note(format!("{name}, in part {part} of {PARTS}"), figure);
            }
        }
        let (mut all, mut from_the_record) = (0.0, 0.0);
        for member in workers.iter().chain([&self.coordinator]) {
            let metrics = reqwest::get(format!("{}/metrics", member.url)).await?.text().await?;
            for line in metrics.lines().filter(|line| line.starts_with("toolbus_definition_lookups_total")) {
                let count: f64 = line.rsplit(' ').next().unwrap_or_default().parse()?;
                all += count;
                from_the_record += if line.contains("postgres") { count } else { 0.0 };
            }
        }
        note!("{from_the_record} of {all} definitions came from PostgreSQL");
        self.note("definitions from a cache, %", 100.0 - from_the_record / all * 100.0);
        Ok(())
    }

    async fn round(&self, args: &Args, worker: &Member) -> anyhow::Result<[f64; FIGURES.len()]> {
        let began = Instant::now();
        futures::future::try_join_all(
            MIX.map(|(load, calls)| self.subject.send(load, calls, args.in_flight.div_ceil(5))),
        )
        .await?;
        let rate = f64::from(MIX.iter().map(|(_, calls)| calls).sum::<u32>()) / began.elapsed().as_secs_f64();
        let mut redis = redis::Client::open(&*self.endpoints.redis_url)?.get_multiplexed_async_connection().await?;
        let keys: u32 = redis::cmd("DBSIZE").query_async(&mut redis).await?;
        let pids = [&self.coordinator, worker].map(|member| member.process.pid());
        let (memory, open) = (|at: usize| megabytes(pids[at], "VmRSS:"), |at: usize| descriptors(pids[at]));
        Ok([rate, memory(0)?, memory(1)?, open(0)?, open(1)?, keys.into()])
    }
}
