//! Checks that time and memory grow in proportion to the input while it is within the limits. Each
//! kind of valid work runs at its usual size and at ten times that.

use std::time::Duration;

use serde_json::{Value, json};
use toolbus_cli_support::fleet::ChildNode;
use toolbus_cli_support::output::percentile;
use toolbus_client::Request;

use super::BenchStack;
use super::attacks::{self, CALL_TIMEOUT, LARGE_REQUEST_BYTES};
use super::measurements::{PeakMemorySampler, time_call_ms};
use crate::bench::fleet::process::memory_mb_with_children;

const ROUNDS: usize = 5;
const ROUND_PAUSE: Duration = Duration::from_millis(500);

impl BenchStack {
    pub(super) async fn measure_growth(&mut self) -> anyhow::Result<()> {
        let row = json!({
            "type": "object",
            "properties": {"id": {"type": "integer"}, "name": {"pattern": "^a"}},
        });
        let schema =
            json!({"type": "object", "properties": {"rows": {"type": "array", "items": row}}});
        attacks::register_sink_tool(&self.http, "rows", schema).await?;
        tokio::task::block_in_place(|| self.coordinator.process.stop(Duration::ZERO));
        for terms in [1000, 10_000] {
            let request = Request::new("filter", json!({"filter": balanced_filter(terms)}));
            self.measure_request(&format!("a valid filter of {terms} terms"), request)
                .await?;
        }
        for bytes in [LARGE_REQUEST_BYTES / 10, LARGE_REQUEST_BYTES] {
            let request = Request::new("rows", attacks::rows_parameters(bytes));
            self.measure_request(
                &format!("a request of {} KB of rows", bytes / 1000),
                request,
            )
            .await?;
        }
        for items in [1000, 10_000] {
            let step = json!({
                "tool_id": "echo",
                "for_each": "${parameters.items}",
                "parameters": {"n": "${item}"},
            });
            let plan =
                json!({"steps": {"each": step}, "parameters": {"items": Vec::from_iter(0..items)}});
            self.measure_request(
                &format!("a for_each of {items} items"),
                Request::new("workflow", plan),
            )
            .await?;
        }
        Ok(())
    }

    /// Measures one request on a new coordinator without the embedding model, so that it cannot
    /// reuse memory that earlier work allocated.
    async fn measure_request(&mut self, name: &str, request: Request) -> anyhow::Result<()> {
        let mut variables = self.variables.clone();
        variables.insert("TOOLBUS_EMBEDDING_MODEL".to_owned(), "none".to_owned());
        let address = self
            .coordinator
            .url
            .trim_start_matches("http://")
            .to_owned();
        let coordinator = ChildNode::start(
            "coordinator",
            "coordinator".to_owned(),
            Some(address),
            &variables,
            &self.dir,
        )?;
        coordinator.wait_until_ready().await?;
        time_call_ms(
            self.http
                .invoke(Request::new("filter", json!({"filter": "a"})), CALL_TIMEOUT),
        )
        .await?;
        tokio::time::sleep(ROUND_PAUSE).await;
        let pid = coordinator.process.pid();
        let idle_mb = memory_mb_with_children(pid)?;
        let memory = PeakMemorySampler::start(pid);
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            times.push(time_call_ms(self.http.submit(&request, CALL_TIMEOUT)).await?);
            tokio::time::sleep(ROUND_PAUSE).await;
        }
        times.sort_by(f64::total_cmp);
        self.record_figure(format!("{name}: median ms"), percentile(&times, 50));
        self.record_figure(format!("{name}: MB above rest"), memory.finish()? - idle_mb);
        Ok(())
    }
}

/// Builds a balanced tree of `or` filters with `terms` strings as its leaves.
fn balanced_filter(terms: usize) -> Value {
    match terms {
        1 => json!("a term"),
        _ => {
            json!({
                "op": "or",
                "args": [balanced_filter(terms / 2), balanced_filter(terms - terms / 2)],
            })
        }
    }
}
