//! `toolbus bench abuse`: what one tenant's worst inputs cost the coordinator, and a quiet tenant
//! beside it.

mod attacks;
mod growth;
mod measurements;

use std::sync::Arc;
use std::time::Duration;

use toolbus_cli_support::fleet;
use toolbus_cli_support::output::percentile;
use toolbus_client::{Bus, Http, Topology};

use self::attacks::{AbusiveTenant, Timings};
use self::measurements::{PeakMemorySampler, QuietTenant};
use super::{BenchStack, SLOTS_PER_WORKER};

/// The only setting that differs from the defaults, since reaching the default quota would take 10
/// GB of uploads.
pub(super) const SMALL_QUOTA_SETTING: (&str, &str) =
    ("TOOLBUS_ARTIFACT_QUOTA_MB", "10240,hoarder=200");
/// How long to wait for the embedding model to load.
const MODEL_LOAD_DELAY: Duration = Duration::from_secs(10);

impl BenchStack {
    pub(super) async fn run_abuse_suite(&mut self) -> anyhow::Result<()> {
        let _worker = self.start_worker(SLOTS_PER_WORKER).await?;
        let abuser = AbusiveTenant::new(
            self.coordinator.url.clone(),
            self.key.clone(),
            self.endpoints.clone(),
        )
        .await?;
        let over_quota_tenant = Http::new(
            &self.coordinator.url,
            fleet::new_admin_key(&self.operator, "hoarder").await?,
        )?;
        tokio::time::sleep(MODEL_LOAD_DELAY).await;
        self.measure_attack("no abuse", attacks::stay_idle())
            .await?;
        self.measure_attack("recursive anyOf", abuser.send_invalid_filters())
            .await?;
        self.measure_attack(
            "200 x 7 MB of text over HTTP",
            abuser.flood_http(attacks::large_text_request()),
        )
        .await?;
        self.measure_attack(
            "200 x 7 MB of rows over HTTP",
            abuser.flood_http(attacks::large_rows_request()),
        )
        .await?;
        self.measure_attack("200 x 7 MB on the bus, each confirmed", abuser.flood_bus(1))
            .await?;
        self.measure_attack(
            "200 x 7 MB on the bus, at once",
            abuser.flood_bus(attacks::FLOOD_REQUESTS),
        )
        .await?;
        self.measure_attack(
            "200 x 7 MB at once to a queue that nobody reads",
            abuser.flood_broker(),
        )
        .await?;
        self.measure_attack("doubling expression", abuser.send_doubling_expressions())
            .await?;
        self.measure_attack("squaring policy", abuser.trigger_quadratic_policy())
            .await?;
        self.measure_attack("5,000 stuck connections", abuser.open_stuck_connections())
            .await?;
        self.measure_attack(
            "artifacts past the quota",
            attacks::upload_past_quota(&over_quota_tenant),
        )
        .await?;
        self.measure_attack("a full queue of events", abuser.overflow_event_queue())
            .await?;
        self.measure_growth().await
    }

    /// Runs an attack, and records its latencies, the coordinator's peak memory and the quiet
    /// tenant's latencies.
    async fn measure_attack(
        &mut self,
        name: &str,
        attack: impl Future<Output = anyhow::Result<Timings>>,
    ) -> anyhow::Result<()> {
        let key = fleet::new_admin_key(&self.operator, "quiet").await?;
        let bus = Arc::new(Bus::new(&self.endpoints.amqp_url, Topology::default())?.with_key(&key));
        let quiet = QuietTenant::start(Http::new(&self.coordinator.url, &key)?, bus).await?;
        let memory = PeakMemorySampler::start(self.coordinator.process.pid());
        let Timings {
            refused_ms,
            queued_ms,
        } = attack.await?;
        self.record_figure(format!("{name}: peak MB"), memory.finish()?);
        for (outcome, mut times) in [("refused", refused_ms), ("queued", queued_ms)] {
            times.sort_by(f64::total_cmp);
            if let Some(slowest) = times.last() {
                self.record_figure(
                    format!("{name}: {} {outcome}, median ms", times.len()),
                    percentile(&times, 50),
                );
                self.record_figure(
                    format!("{name}: {} {outcome}, slowest ms", times.len()),
                    *slowest,
                );
            }
        }
        for (entrance, times) in ["over HTTP", "on the bus"]
            .into_iter()
            .zip(quiet.stop().await?)
        {
            self.record_figure(
                format!("{name}: quiet p99 ms {entrance}"),
                percentile(&times, 99),
            );
        }
        Ok(())
    }
}
