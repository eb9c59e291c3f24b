//! `toolbus bench fleet`: the CPU and memory that the processes use when idle and per call, with more workers, and with many calls in flight.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use toolbus_cli_support::fleet::Member;
use toolbus_cli_support::output::percentile;

use super::process::{cpu_seconds, megabytes};
use super::{CACHED, Fleet, GATHERS, IN_FLIGHT, SLOTS, WAITS};
use crate::bench::{Args, CALLS, CALLS_ALONE, ECHO, WARM_UP_CALLS, medians};

const REST: Duration = Duration::from_secs(20);
const WAITS_PER_SLOT: u32 = 40;

impl Fleet {
    pub(super) async fn costs(&mut self, args: &Args) -> anyhow::Result<()> {
        self.one_of_each(args).await?;
        self.scaling(args).await?;
        self.crowd().await
    }

    async fn one_of_each(&mut self, args: &Args) -> anyhow::Result<()> {
        let (worker, calls) = (self.worker(SLOTS).await?, args.calls.unwrap_or(CALLS));
        let pids = [self.coordinator.process.pid(), worker.process.pid()];
        let cpu = || anyhow::Ok([cpu_seconds(pids[0])?, cpu_seconds(pids[1])?]);
        sleep(REST / 4).await;
        let before = cpu()?;
        sleep(REST).await;
        let memory = |field| anyhow::Ok([megabytes(pids[0], field)?, megabytes(pids[1], field)?]);
        let (rested, resident, private) = (cpu()?, memory("VmRSS:")?, memory("RssAnon:")?);
        self.subject.drive(ECHO, WARM_UP_CALLS, args.in_flight).await?;
        let (warm, began) = (cpu()?, Instant::now());
        self.subject.drive(ECHO, calls, args.in_flight).await?;
        let (worked, cores) = (cpu()?, std::thread::available_parallelism()?.get() as f64);
        let each_call = |seconds: f64| seconds * 1e6 / f64::from(calls);
        self.note("echo, µs of all cores a call", each_call(began.elapsed().as_secs_f64() * cores));
        for (at, role) in ["coordinator", "worker"].into_iter().enumerate() {
            self.note(format!("echo, µs of the {role} a call"), each_call(worked[at] - warm[at]));
            self.note(format!("idle {role}, MB"), resident[at]);
            self.note(format!("idle {role}, MB of its own"), private[at]);
            self.note(format!("idle {role}, % of a core"), (rested[at] - before[at]) / REST.as_secs_f64() * 100.0);
        }
        self.subject.drive(CACHED, CALLS_ALONE, SLOTS).await?;
        let mut rounds = Vec::new();
        for _ in 0..args.rounds {
            let mut latencies = self.subject.send(CACHED, CALLS_ALONE, 1).await?;
            latencies.sort_by(f64::total_cmp);
            rounds.push([percentile(&latencies, 50)]);
        }
        self.note("a cache hit alone, ms", medians(&rounds)[0]);
        stop(&[worker]);
        Ok(())
    }

    async fn scaling(&mut self, args: &Args) -> anyhow::Result<()> {
        let mut workers = Vec::new();
        for count in [1, 2, 4, 8] {
            while workers.len() < count as usize {
                workers.push(self.worker(SLOTS).await?);
            }
            let (slots, mut rounds) = (count * SLOTS, Vec::new());
            self.subject.drive(WAITS, slots * WAITS_PER_SLOT / 2, args.in_flight).await?;
            for _ in 0..args.rounds {
                rounds.push([self
                    .subject
                    .drive(WAITS, slots * WAITS_PER_SLOT, args.in_flight)
                    .await?
                    .calls_per_second]);
            }
            self.note(format!("waits of 100 ms on {count} × {SLOTS} slots, calls a second"), medians(&rounds)[0]);
        }
        stop(&workers);
        Ok(())
    }

    async fn crowd(&mut self) -> anyhow::Result<()> {
        let worker = self.worker(IN_FLIGHT).await?;
        self.subject.drive(GATHERS, IN_FLIGHT, IN_FLIGHT).await?;
        self.note(
            format!("a worker's peak with {IN_FLIGHT} calls in flight, MB"),
            megabytes(worker.process.pid(), "VmHWM:")?,
        );
        Ok(())
    }
}

/// Stops workers, so that their slots do not affect the next measurement.
fn stop(workers: &[Member]) {
    tokio::task::block_in_place(|| workers.iter().for_each(|worker| _ = worker.process.stop(REST)));
}
