//! Drives calls over the bus or over HTTP, and times them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures::StreamExt;
use serde::Serialize;
use serde_json::json;
use tokio::task::JoinSet;
use toolbus_cli_support::output::percentile;
use toolbus_client::{Bus, Http, Json, Request, Topology};
use toolbus_infra::Endpoints;

/// The timeout is long because a tool's first call may wait for its packages to install.
const CALL_TIMEOUT: Duration = Duration::from_secs(300);

/// A tool that a benchmark calls.
#[derive(Clone, Copy)]
pub(super) struct BenchTool {
    pub tool_id: &'static str,
    /// Whether the tool returns its parameters, in which case each result is checked against them.
    pub echoes: bool,
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Measurement {
    pub calls_per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    /// The median latency of one call at a time.
    pub alone_ms: f64,
}

/// Sends calls to the system under test. It also consumes all of that system's events, as a
/// dashboard would.
pub(super) struct LoadGenerator {
    entrance: Arc<Entrance>,
    events: Arc<AtomicU32>,
    dashboard: Arc<JoinSet<()>>,
}

enum Entrance {
    Bus(Box<Bus>),
    Http(Http),
}

impl LoadGenerator {
    pub(super) async fn new(
        endpoints: &Endpoints,
        topology: Topology,
        key: &str,
    ) -> anyhow::Result<Self> {
        let bus = Bus::new(&endpoints.amqp_url, topology)?
            .with_key(key)
            .with_trusted_roots(endpoints.trusted_roots.clone());
        let stream = bus.events(None).await?;
        let events = Arc::new(AtomicU32::new(0));
        let mut dashboard = JoinSet::new();
        let seen = Arc::clone(&events);
        dashboard.spawn(stream.for_each(move |_| {
            seen.fetch_add(1, Ordering::Relaxed);
            std::future::ready(())
        }));
        Ok(Self {
            entrance: Entrance::Bus(bus.into()).into(),
            events,
            dashboard: dashboard.into(),
        })
    }

    /// Returns a generator that calls over HTTP, and shares this one's consumer of events.
    pub(super) fn over_http(&self, http: Http) -> Self {
        Self {
            entrance: Entrance::Http(http).into(),
            events: Arc::clone(&self.events),
            dashboard: Arc::clone(&self.dashboard),
        }
    }

    /// Sends the calls, checks every response, and returns each call's latency in milliseconds.
    pub(super) async fn send_calls(
        &self,
        tool: BenchTool,
        calls: u32,
        in_flight: u32,
    ) -> anyhow::Result<Vec<f64>> {
        let next = Arc::new(AtomicU32::new(0));
        let mut callers = JoinSet::new();
        let mut latencies = Vec::new();
        for _ in 0..in_flight {
            callers.spawn(run_caller(
                Arc::clone(&self.entrance),
                tool,
                Arc::clone(&next),
                calls,
            ));
        }
        while let Some(joined) = callers.join_next().await {
            latencies.extend(joined??);
        }
        Ok(latencies)
    }

    /// Sends the calls and measures them. The clock stops only when each call's two events have
    /// arrived too.
    pub(super) async fn measure(
        &self,
        tool: BenchTool,
        calls: u32,
        in_flight: u32,
    ) -> anyhow::Result<Measurement> {
        self.events.store(0, Ordering::Relaxed);
        let began = Instant::now();
        let mut latencies = self.send_calls(tool, calls, in_flight).await?;
        let answered = Instant::now();
        while self.events.load(Ordering::Relaxed) < 2 * calls {
            ensure!(
                answered.elapsed() < CALL_TIMEOUT,
                "some calls' events did not arrive"
            );
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let calls_per_second = f64::from(calls) / began.elapsed().as_secs_f64();
        latencies.sort_by(f64::total_cmp);
        Ok(Measurement {
            calls_per_second,
            p50_ms: percentile(&latencies, 50),
            p99_ms: percentile(&latencies, 99),
            alone_ms: 0.0,
        })
    }
}

async fn run_caller(
    entrance: Arc<Entrance>,
    tool: BenchTool,
    next: Arc<AtomicU32>,
    calls: u32,
) -> anyhow::Result<Vec<f64>> {
    let mut latencies = Vec::new();
    loop {
        let number = next.fetch_add(1, Ordering::Relaxed);
        if number >= calls {
            return Ok(latencies);
        }
        let parameters = Json::from(json!({"n": number}));
        let request = Request::new(tool.tool_id, parameters.clone());
        let began = Instant::now();
        let response = match &*entrance {
            Entrance::Bus(bus) => bus.invoke(request, CALL_TIMEOUT).await?,
            Entrance::Http(http) => http.invoke(request, CALL_TIMEOUT).await?,
        };
        ensure!(response.status.is_final(), "a call did not end in time");
        latencies.push(began.elapsed().as_secs_f64() * 1000.0);
        response.error.map_or(Ok(()), Err)?;
        ensure!(
            !tool.echoes || response.result.is_some_and(|result| result == parameters),
            "`{}` gave a wrong result",
            tool.tool_id
        );
    }
}
