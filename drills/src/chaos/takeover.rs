//! The takeover drill: kills a worker that is running repeatable calls, and times their start on
//! the other.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures::{Stream, StreamExt};
use rustix::process::Signal;
use serde_json::json;
use tokio::task::block_in_place;
use toolbus_cli_support::output::{Printer, exit_code, note, say};
use toolbus_client::{AgentContext, Event, Request};
use toolbus_schemas::event;

use super::Args;
use super::stack::{COORDINATORS, SLOTS_PER_WORKER, Stack};

const ROUNDS: u32 = 5;
const TAKEOVER_MARGIN: Duration = Duration::from_secs(2);
const STEP_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) async fn run(
    stack: &mut Stack,
    args: &Args,
    printer: Printer,
) -> anyhow::Result<ExitCode> {
    stack
        .add_tool(
            "long",
            &["sleep", "86400"],
            json!({"side_effects": "pure", "limits": {"timeout_seconds": 86_400}}),
        )
        .await?;
    let bus = stack.bus(&stack.create_tenant("drill").await?)?;
    let lease = args.lease_seconds;
    let mut events = bus.events(None).await?;
    let [victim, successor] = [COORDINATORS, COORDINATORS + 1];
    // Expired leases are not reclaimed until the database has been up for one lease.
    tokio::time::sleep(lease).await;
    let mut times = Vec::new();
    for round in 0..ROUNDS {
        block_in_place(|| stack.nodes[successor].child.process.stop(STEP_TIMEOUT));
        let mut ids = Vec::new();
        for _ in 0..SLOTS_PER_WORKER {
            ids.push(bus.submit(Request::new("long", json!({}))).await?);
        }
        wait_for_event_of_each_call(&mut events, event::STARTED, STEP_TIMEOUT).await?;
        block_in_place(|| stack.nodes[successor].child.restart())?;
        stack.wait_until_ready().await?;
        // Each round kills the worker at a different point between two lease renewals.
        tokio::time::sleep(lease / 4 * round / ROUNDS).await;

        stack.nodes[victim].child.process.signal(Signal::KILL)?;
        let killed = Instant::now();
        wait_for_event_of_each_call(&mut events, event::STARTED, lease + STEP_TIMEOUT).await?;
        times.push(killed.elapsed().as_secs_f64());
        note!(
            "round {}: running elsewhere after {:.2} s",
            round + 1,
            killed.elapsed().as_secs_f64()
        );

        for id in &ids {
            bus.cancel(id, AgentContext::default()).await?;
        }
        wait_for_event_of_each_call(&mut events, event::FAILED, STEP_TIMEOUT).await?;
        block_in_place(|| stack.nodes[victim].child.restart())?;
        stack.wait_until_ready().await?;
    }
    let longest = times.iter().copied().fold(0.0, f64::max);
    let report = json!({"lease_seconds": lease.as_secs_f64(), "seconds": times});
    printer.show(&report, |_| {
        say!(
            "With a lease of {} s, a killed worker's calls were all running elsewhere within \
             {longest:.2} s.",
            lease.as_secs_f64()
        );
    })?;
    Ok(exit_code(
        longest <= (lease + TAKEOVER_MARGIN).as_secs_f64(),
    ))
}

/// Waits until an event of `kind` has arrived for each of the round's calls.
async fn wait_for_event_of_each_call(
    events: &mut (impl Stream<Item = Event> + Unpin),
    kind: &str,
    timeout: Duration,
) -> anyhow::Result<()> {
    let wanted = events
        .filter(|event| std::future::ready(event.kind == kind))
        .take(SLOTS_PER_WORKER)
        .count();
    let count = tokio::time::timeout(timeout, wanted).await.ok();
    count
        .filter(|count| *count == SLOTS_PER_WORKER)
        .map(drop)
        .with_context(|| format!("not every call had its {kind}"))
}
