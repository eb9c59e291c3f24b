//! `toolbus bench soak`: runs a mixed load for a long time, to find leaks.

use std::time::{Duration, Instant};

use serde_json::json;
use toolbus_cli_support::fleet::ChildNode;
use toolbus_cli_support::output::note;

use super::process::{memory_mb, open_descriptors};
use super::{BenchStack, CACHED_TOOL, SLOTS_PER_WORKER, SLOW_TOOL, register_tool};
use crate::bench::load_generator::BenchTool;
use crate::bench::{Args, ECHO_TOOL, column_medians};

const SANDBOXED_TOOL: BenchTool = BenchTool {
    tool_id: "sandboxed",
    echoes: true,
};
const WORKFLOW_TOOL: BenchTool = BenchTool {
    tool_id: "steps",
    echoes: false,
};
const CALLS_PER_ROUND: [(BenchTool, u32); 5] = [
    (ECHO_TOOL, 3000),
    (CACHED_TOOL, 1000),
    (SLOW_TOOL, 500),
    (SANDBOXED_TOOL, 200),
    (WORKFLOW_TOOL, 100),
];
const REPORT_PERIODS: u32 = 6;
const FIGURE_NAMES: [&str; 6] = [
    "calls a second",
    "coordinator, MB",
    "worker, MB",
    "coordinator's descriptors",
    "worker's descriptors",
    "Redis keys",
];

impl BenchStack {
    pub(super) async fn run_soak_suite(&mut self, args: &Args) -> anyhow::Result<()> {
        let steps = json!({"a": {"tool_id": "echo"}, "b": {"tool_id": "echo", "depends_on": "a"}});
        register_tool(
            &self.http,
            WORKFLOW_TOOL.tool_id,
            json!({"run": {"kind": "workflow", "steps": steps}}),
        )
        .await?;
        register_tool(
            &self.http,
            SANDBOXED_TOOL.tool_id,
            json!({"run": {"kind": "process", "command": ["cat"]}}),
        )
        .await?;
        let workers = [
            self.start_worker(SLOTS_PER_WORKER).await?,
            self.start_worker(SLOTS_PER_WORKER).await?,
        ];
        let began = Instant::now();
        let whole = Duration::from_mins(args.minutes.into());
        for part in 1..=REPORT_PERIODS {
            let mut samples = vec![self.run_soak_round(args, &workers[0]).await?];
            while began.elapsed() < whole * part / REPORT_PERIODS {
                samples.push(self.run_soak_round(args, &workers[0]).await?);
            }
            for (name, figure) in FIGURE_NAMES.into_iter().zip(column_medians(&samples)) {
                self.record_figure(
                    format!("{name}, in part {part} of {REPORT_PERIODS}"),
                    figure,
                );
            }
        }
        let mut all = 0.0;
        let mut from_postgres = 0.0;
        for member in workers.iter().chain([&self.coordinator]) {
            let metrics = reqwest::get(format!("{}/metrics", member.url))
                .await?
                .text()
                .await?;
            for line in metrics
                .lines()
                .filter(|line| line.starts_with("toolbus_definition_lookups_total"))
            {
                let count: f64 = line.rsplit(' ').next().unwrap_or_default().parse()?;
                all += count;
                from_postgres += if line.contains("postgres") {
                    count
                } else {
                    0.0
                };
            }
        }
        note!("{from_postgres} of {all} definitions came from PostgreSQL");
        self.record_figure(
            "definitions from a cache, %",
            100.0 - from_postgres / all * 100.0,
        );
        Ok(())
    }

    async fn run_soak_round(
        &self,
        args: &Args,
        worker: &ChildNode,
    ) -> anyhow::Result<[f64; FIGURE_NAMES.len()]> {
        let began = Instant::now();
        futures::future::try_join_all(CALLS_PER_ROUND.map(|(tool, calls)| {
            self.generator
                .send_calls(tool, calls, args.in_flight.div_ceil(5))
        }))
        .await?;
        let rate = f64::from(CALLS_PER_ROUND.iter().map(|(_, calls)| calls).sum::<u32>())
            / began.elapsed().as_secs_f64();
        let mut redis = redis::Client::open(&*self.endpoints.redis_url)?
            .get_multiplexed_async_connection()
            .await?;
        let keys: u32 = redis::cmd("DBSIZE").query_async(&mut redis).await?;
        let pids = [&self.coordinator, worker].map(|member| member.process.pid());
        let memory = |at: usize| memory_mb(pids[at], "VmRSS:");
        let open = |at: usize| open_descriptors(pids[at]);
        Ok([
            rate,
            memory(0)?,
            memory(1)?,
            open(0)?,
            open(1)?,
            keys.into(),
        ])
    }
}
