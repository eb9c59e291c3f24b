//! `toolbus bench abuse`: what one tenant's worst inputs cost the coordinator, and a quiet tenant beside it.

mod attacks;
mod growth;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use toolbus_cli_support::fleet;
use toolbus_cli_support::output::percentile;
use toolbus_client::{Bus, Http, Topology};

use self::attacks::{Abuser, Timings};
use self::watch::{MemoryWatch, QuietTenant};
use super::{Fleet, SLOTS};

/// The only setting that differs from the defaults, since reaching the default quota would take 10 GB of uploads.
pub(super) const SMALL_QUOTA: (&str, &str) = ("TOOLBUS_ARTIFACT_QUOTA_MB", "10240,hoarder=200");
/// How long to wait for the embedding model to load.
const SETTLE: Duration = Duration::from_secs(10);

impl Fleet {
    pub(super) async fn abuse(&mut self) -> anyhow::Result<()> {
        let _worker = self.worker(SLOTS).await?;
        let abuser = Abuser::new(self.coordinator.url.clone(), self.key.clone(), self.endpoints.clone()).await?;
        let hoarder = Http::new(&self.coordinator.url, fleet::new_admin_key(&self.operator, "hoarder").await?)?;
        tokio::time::sleep(SETTLE).await;
        self.during("no abuse", attacks::nothing()).await?;
        self.during("recursive anyOf", abuser.wrong_filters()).await?;
        self.during("200 x 7 MB of text over HTTP", abuser.flood_http(attacks::text_request())).await?;
        self.during("200 x 7 MB of rows over HTTP", abuser.flood_http(attacks::rows_request())).await?;
        self.during("200 x 7 MB on the bus, each confirmed", abuser.flood_bus(1)).await?;
        self.during("200 x 7 MB on the bus, at once", abuser.flood_bus(attacks::FLOOD)).await?;
        self.during("200 x 7 MB at once to a queue that nobody reads", abuser.flood_broker()).await?;
        self.during("doubling expression", abuser.doubling_expressions()).await?;
        self.during("squaring policy", abuser.squaring_policy()).await?;
        self.during("5,000 stuck connections", abuser.stuck_connections()).await?;
        self.during("artifacts past the quota", attacks::hoard(&hoarder)).await?;
        self.during("a full queue of events", abuser.full_event_queue()).await?;
        self.growth().await
    }

    /// Runs an attack, and records its latencies, the coordinator's peak memory and the quiet tenant's latencies.
    async fn during(
        &mut self,
        name: &str,
        attack: impl Future<Output = anyhow::Result<Timings>>,
    ) -> anyhow::Result<()> {
        let key = fleet::new_admin_key(&self.operator, "quiet").await?;
        let bus = Arc::new(Bus::new(&self.endpoints.amqp_url, Topology::default())?.with_key(&key));
        let quiet = QuietTenant::start(Http::new(&self.coordinator.url, &key)?, bus).await?;
        let memory = MemoryWatch::start(self.coordinator.process.pid());
        let Timings { refused_ms, queued_ms } = attack.await?;
        self.note(format!("{name}: peak MB"), memory.peak()?);
        for (outcome, mut times) in [("refused", refused_ms), ("queued", queued_ms)] {
            times.sort_by(f64::total_cmp);
            if let Some(slowest) = times.last() {
                self.note(format!("{name}: {} {outcome}, median ms", times.len()), percentile(&times, 50));
                self.note(format!("{name}: {} {outcome}, slowest ms", times.len()), *slowest);
            }
        }
        for (entrance, times) in ["over HTTP", "on the bus"].into_iter().zip(quiet.stop().await?) {
            self.note(format!("{name}: quiet p99 ms {entrance}"), percentile(&times, 99));
        }
        Ok(())
    }
}
