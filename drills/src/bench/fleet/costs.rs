//! `toolbus bench fleet`: the CPU and memory that the processes use when idle and per call, with
//! more workers, and with many calls in flight.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use toolbus_cli_support::fleet::ChildNode;
use toolbus_cli_support::output::percentile;

use super::process::{cpu_seconds, memory_mb};
use super::{BARRIER_CALLS, BARRIER_TOOL, BenchStack, CACHED_TOOL, SLOTS_PER_WORKER, SLOW_TOOL};
use crate::bench::{
    Args, DEFAULT_CALLS, ECHO_TOOL, SEQUENTIAL_CALLS, WARM_UP_CALLS, column_medians,
};

const IDLE_PERIOD: Duration = Duration::from_secs(20);
const SLOW_CALLS_PER_SLOT: u32 = 40;

impl BenchStack {
    pub(super) async fn run_fleet_suite(&mut self, args: &Args) -> anyhow::Result<()> {
        self.measure_single_worker(args).await?;
        self.measure_scaling(args).await?;
        self.measure_many_in_flight().await
    }

    async fn measure_single_worker(&mut self, args: &Args) -> anyhow::Result<()> {
        let worker = self.start_worker(SLOTS_PER_WORKER).await?;
        let calls = args.calls.unwrap_or(DEFAULT_CALLS);
        let pids = [self.coordinator.process.pid(), worker.process.pid()];
        let cpu = || anyhow::Ok([cpu_seconds(pids[0])?, cpu_seconds(pids[1])?]);
        sleep(IDLE_PERIOD / 4).await;
        let before = cpu()?;
        sleep(IDLE_PERIOD).await;
        let memory = |field| anyhow::Ok([memory_mb(pids[0], field)?, memory_mb(pids[1], field)?]);
        let rested = cpu()?;
        let resident = memory("VmRSS:")?;
        let private = memory("RssAnon:")?;
        self.generator
            .measure(ECHO_TOOL, WARM_UP_CALLS, args.in_flight)
            .await?;
        let warm = cpu()?;
        let began = Instant::now();
        self.generator
            .measure(ECHO_TOOL, calls, args.in_flight)
            .await?;
        let worked = cpu()?;
        let cores = std::thread::available_parallelism()?.get() as f64;
        let each_call = |seconds: f64| seconds * 1e6 / f64::from(calls);
        self.record_figure(
            "echo, µs of all cores a call",
            each_call(began.elapsed().as_secs_f64() * cores),
        );
        for (at, role) in ["coordinator", "worker"].into_iter().enumerate() {
            self.record_figure(
                format!("echo, µs of the {role} a call"),
                each_call(worked[at] - warm[at]),
            );
            self.record_figure(format!("idle {role}, MB"), resident[at]);
            self.record_figure(format!("idle {role}, MB of its own"), private[at]);
            self.record_figure(
                format!("idle {role}, % of a core"),
                (rested[at] - before[at]) / IDLE_PERIOD.as_secs_f64() * 100.0,
            );
        }
        self.generator
            .measure(CACHED_TOOL, SEQUENTIAL_CALLS, SLOTS_PER_WORKER)
            .await?;
        let mut rounds = Vec::new();
        for _ in 0..args.rounds {
            let mut latencies = self
                .generator
                .send_calls(CACHED_TOOL, SEQUENTIAL_CALLS, 1)
                .await?;
            latencies.sort_by(f64::total_cmp);
            rounds.push([percentile(&latencies, 50)]);
        }
        self.record_figure("a cache hit alone, ms", column_medians(&rounds)[0]);
        stop_workers(&[worker]);
        Ok(())
    }

    async fn measure_scaling(&mut self, args: &Args) -> anyhow::Result<()> {
        let mut workers = Vec::new();
        for count in [1, 2, 4, 8] {
            while workers.len() < count as usize {
                workers.push(self.start_worker(SLOTS_PER_WORKER).await?);
            }
            let slots = count * SLOTS_PER_WORKER;
            let mut rounds = Vec::new();
            self.generator
                .measure(SLOW_TOOL, slots * SLOW_CALLS_PER_SLOT / 2, args.in_flight)
                .await?;
            for _ in 0..args.rounds {
                rounds.push([self
                    .generator
                    .measure(SLOW_TOOL, slots * SLOW_CALLS_PER_SLOT, args.in_flight)
                    .await?
                    .calls_per_second]);
            }
            self.record_figure(
                format!("waits of 100 ms on {count} × {SLOTS_PER_WORKER} slots, calls a second"),
                column_medians(&rounds)[0],
            );
        }
        stop_workers(&workers);
        Ok(())
    }

    async fn measure_many_in_flight(&mut self) -> anyhow::Result<()> {
        let worker = self.start_worker(BARRIER_CALLS).await?;
        self.generator
            .measure(BARRIER_TOOL, BARRIER_CALLS, BARRIER_CALLS)
            .await?;
        self.record_figure(
            format!("a worker's peak with {BARRIER_CALLS} calls in flight, MB"),
            memory_mb(worker.process.pid(), "VmHWM:")?,
        );
        Ok(())
    }
}

/// Stops workers, so that their slots do not affect the next measurement.
fn stop_workers(workers: &[ChildNode]) {
    tokio::task::block_in_place(|| {
        for worker in workers {
            _ = worker.process.stop(IDLE_PERIOD);
        }
    });
}
