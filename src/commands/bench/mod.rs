//! `toolbus bench`: `echo` through a running system, and the same load through a bare relay on the same broker.

mod relay;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::value_parser;
use futures::StreamExt;
use serde::Serialize;
use serde_json::json;
use tokio::task::JoinSet;
use toolbus_backplane::Endpoints;
use toolbus_client::{Bus, Json, Request, Topology};

use self::relay::Relay;
use crate::output::{Printer, note, percentile, say, table};
use crate::settings::{ClientArgs, ServiceArgs};

const PATIENCE: Duration = Duration::from_secs(60);
const CALLS_ALONE: u32 = 200;
const WARM_UP_CALLS: u32 = 4000;

#[derive(clap::Args)]
pub struct Args {
    /// Calls in each round
    #[arg(long, default_value_t = 20_000, value_parser = value_parser!(u32).range(1..=10_000_000))]
    calls: u32,
    /// Calls that are unanswered at any moment
    #[arg(long, default_value_t = 512, value_parser = value_parser!(u32).range(1..=65_536))]
    in_flight: u32,
    /// Rounds of each, in turn. The figures are those of the median round
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u8).range(1..))]
    rounds: u8,
    #[command(flatten)]
    services: ServiceArgs,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Clone, Copy, Serialize)]
struct Figures {
    calls_per_second: f64,
    p50_ms: f64,
    p99_ms: f64,
    /// The median latency of one call at a time.
    alone_ms: f64,
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let endpoints = args.services.endpoints(&args.client.trust, &args.client.local())?;
    let key = args.client.key()?;
    let relay = Relay::start(&endpoints).await.context("cannot start the relay")?;
    let measured = tokio::select! {
        measured = compare(&args, &endpoints, &key, relay.topology.clone()) => measured,
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
    };
    relay.remove().await?;
    let [toolbus, relay] = measured?;
    let share = toolbus.calls_per_second / relay.calls_per_second;
    let report = json!({"toolbus": toolbus, "relay": relay, "share_of_relay": share, "calls": args.calls, "in_flight": args.in_flight});
    printer.show(&report, |_| {
        let row = |name: &str, figures: Figures| {
            let [p50, p99, alone] = [figures.p50_ms, figures.p99_ms, figures.alone_ms].map(|ms| format!("{ms:.1} ms"));
            [name.to_owned(), format!("{:.0}", figures.calls_per_second), p50, p99, alone]
        };
        table(
            ["", "CALLS/S", "P50", "P99", "ONE CALL ALONE"],
            [row("toolbus echo", toolbus), row("bare relay", relay)],
        );
        say!("\ntoolbus has {:.0}% of the relay's rate, with {} calls in flight.", share * 100.0, args.in_flight);
    })
}

async fn compare(args: &Args, endpoints: &Endpoints, key: &str, relay: Topology) -> anyhow::Result<[Figures; 2]> {
    let subjects =
        [Subject::new(endpoints, endpoints.topology.clone(), key).await?, Subject::new(endpoints, relay, key).await?];
    let mut rounds = [Vec::new(), Vec::new()];
    for subject in &subjects {
        subject.drive(1, 1).await?;
        subject.drive(args.calls.min(WARM_UP_CALLS), args.in_flight).await?;
    }
    for round in 1..=args.rounds {
        for (subject, rounds) in subjects.iter().zip(&mut rounds) {
            let alone_ms = subject.drive(args.calls.min(CALLS_ALONE), 1).await?.p50_ms;
            rounds.push(Figures { alone_ms, ..subject.drive(args.calls, args.in_flight).await? });
        }
        let [toolbus, relay] = rounds.each_ref().map(|rounds| rounds[usize::from(round) - 1].calls_per_second);
        note!("round {round}: toolbus {toolbus:.0} calls/s, relay {relay:.0} calls/s");
    }
    Ok(rounds.map(|mut rounds| {
        rounds.sort_by(|a, b| a.calls_per_second.total_cmp(&b.calls_per_second));
        rounds[(rounds.len() - 1) / 2]
    }))
}

/// One of the two systems, with a dashboard that reads all of its events.
struct Subject {
    bus: Arc<Bus>,
    events: Arc<AtomicU32>,
    _dashboard: JoinSet<()>,
}

impl Subject {
    async fn new(endpoints: &Endpoints, topology: Topology, key: &str) -> anyhow::Result<Self> {
        let bus =
            Bus::new(&endpoints.amqp_url, topology)?.with_key(key).with_trusted_roots(endpoints.trusted_roots.clone());
        let (stream, events, mut dashboard) = (bus.events(None).await?, Arc::new(AtomicU32::new(0)), JoinSet::new());
        let seen = Arc::clone(&events);
        dashboard.spawn(stream.for_each(move |_| {
            seen.fetch_add(1, Ordering::Relaxed);
            std::future::ready(())
        }));
        Ok(Self { bus: bus.into(), events, _dashboard: dashboard })
    }

    /// Checks every answer, and stops the clock only when each call's two events have come too.
    async fn drive(&self, calls: u32, in_flight: u32) -> anyhow::Result<Figures> {
        let (next, began, mut callers) = (Arc::new(AtomicU32::new(0)), Instant::now(), JoinSet::new());
        self.events.store(0, Ordering::Relaxed);
        for _ in 0..in_flight {
            callers.spawn(call_until(Arc::clone(&self.bus), Arc::clone(&next), calls));
        }
        let mut latencies = Vec::new();
        while let Some(joined) = callers.join_next().await {
            latencies.extend(joined??);
        }
        let answered = Instant::now();
        while self.events.load(Ordering::Relaxed) < 2 * calls {
            ensure!(answered.elapsed() < PATIENCE, "some calls' events did not arrive");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let calls_per_second = f64::from(calls) / began.elapsed().as_secs_f64();
        latencies.sort_by(f64::total_cmp);
        Ok(Figures {
            calls_per_second,
            p50_ms: percentile(&latencies, 50),
            p99_ms: percentile(&latencies, 99),
            alone_ms: 0.0,
        })
    }
}

async fn call_until(bus: Arc<Bus>, next: Arc<AtomicU32>, calls: u32) -> anyhow::Result<Vec<f64>> {
    let mut latencies = Vec::new();
    loop {
        let number = next.fetch_add(1, Ordering::Relaxed);
        if number >= calls {
            return Ok(latencies);
        }
        let (parameters, began) = (Json::from(json!({"n": number})), Instant::now());
        let response = bus.invoke(Request::new("echo", parameters.clone()), PATIENCE).await?;
        latencies.push(began.elapsed().as_secs_f64() * 1000.0);
        response.error.map_or(Ok(()), Err)?;
        ensure!(response.result == Some(parameters), "`echo` gave another result than its parameters");
    }
}
