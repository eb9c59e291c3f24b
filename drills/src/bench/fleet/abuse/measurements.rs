//! The measurements that are taken while an attack runs. Each runs on its own thread, so that the
//! attack's work does not delay it.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use serde_json::json;
use tokio::task::{JoinSet, block_in_place};
use tokio_util::sync::CancellationToken;
use toolbus_client::{Bus, Http, Request, Response};

use crate::bench::fleet::process::memory_mb_with_children;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(5);
const CALL_INTERVAL: Duration = Duration::from_millis(20);
const CALL_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct PeakMemorySampler {
    stop: CancellationToken,
    sampler: JoinHandle<anyhow::Result<f64>>,
}

impl PeakMemorySampler {
    pub(super) fn start(pid: u32) -> Self {
        let stop = CancellationToken::new();
        let stopped = stop.clone();
        let sampler = std::thread::spawn(move || {
            let mut peak = memory_mb_with_children(pid)?;
            while !stopped.is_cancelled() {
                std::thread::sleep(SAMPLE_INTERVAL);
                peak = peak.max(memory_mb_with_children(pid)?);
            }
            Ok(peak)
        });
        Self { stop, sampler }
    }

    /// Stops sampling, and returns the peak memory in megabytes, including that of the evaluator
    /// processes.
    pub(super) fn finish(self) -> anyhow::Result<f64> {
        self.stop.cancel();
        block_in_place(|| self.sampler.join()).map_err(|_| anyhow!("the sampler failed"))?
    }
}

/// A well-behaved tenant. It calls `echo` at a steady rate over both HTTP and the bus, whether or
/// not earlier calls have been answered.
pub(super) struct QuietTenant {
    stop: CancellationToken,
    caller: JoinHandle<anyhow::Result<[Vec<f64>; 2]>>,
}

impl QuietTenant {
    /// Returns once both of its connections are open.
    pub(super) async fn start(http: Http, bus: Arc<Bus>) -> anyhow::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let stop = CancellationToken::new();
        let connected = CancellationToken::new();
        let stopped = stop.clone();
        let on_connection = connected.clone().drop_guard();
        let call = async move {
            time_call_ms(http.invoke(echo_request(), CALL_TIMEOUT)).await?;
            time_call_ms(bus.invoke(echo_request(), CALL_TIMEOUT)).await?;
            drop(on_connection);
            let mut over_http = JoinSet::new();
            let mut on_the_bus = JoinSet::new();
            let mut pace = tokio::time::interval(CALL_INTERVAL);
            while stopped.run_until_cancelled(pace.tick()).await.is_some() {
                let http = http.clone();
                let bus = Arc::clone(&bus);
                over_http.spawn(async move {
                    time_call_ms(http.submit(&echo_request(), CALL_TIMEOUT)).await
                });
                on_the_bus.spawn(async move {
                    time_call_ms(bus.invoke(echo_request(), CALL_TIMEOUT)).await
                });
            }
            Ok([
                sorted_latencies(over_http).await?,
                sorted_latencies(on_the_bus).await?,
            ])
        };
        let caller = std::thread::spawn(move || runtime.block_on(call));
        connected.cancelled().await;
        Ok(Self { stop, caller })
    }

    /// Stops calling, and returns the sorted latencies in milliseconds, over HTTP and over the bus.
    /// Fails if any call failed.
    pub(super) async fn stop(self) -> anyhow::Result<[Vec<f64>; 2]> {
        self.stop.cancel();
        tokio::task::spawn_blocking(|| self.caller.join())
            .await?
            .map_err(|_| anyhow!("the quiet tenant failed"))?
    }
}

fn echo_request() -> Request {
    Request::new("echo", json!({"n": 1}))
}

/// Returns how many milliseconds a call took. Fails unless the call succeeded.
pub(super) async fn time_call_ms(
    call: impl Future<Output = Result<Response, toolbus_client::Error>>,
) -> anyhow::Result<f64> {
    let began = Instant::now();
    let response = call.await?;
    ensure!(
        response.error.is_none() && response.status.is_final(),
        "a valid call failed: {:?}",
        response.error
    );
    Ok(began.elapsed().as_secs_f64() * 1000.0)
}

async fn sorted_latencies(calls: JoinSet<anyhow::Result<f64>>) -> anyhow::Result<Vec<f64>> {
    let mut times = calls
        .join_all()
        .await
        .into_iter()
        .collect::<anyhow::Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times)
}
