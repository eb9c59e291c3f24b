//! The flood drill: one tenant fills a pool with calls of 100 ms, a second calls now and then, and
//! a third floods too.

use std::collections::HashMap;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::sleep;
use toolbus_cli_support::output::{Printer, exit_code, note, percentile, say};
use toolbus_client::{Bus, Event, Request};
use toolbus_schemas::event;

use super::Args;
use super::stack::{SLOTS_PER_WORKER, Stack, WORKERS};

const TOOL: &str = "wait";
const PHASE_DURATION: Duration = Duration::from_secs(8);
const SETTLE_DELAY: Duration = Duration::from_secs(2);
const PROBE_CALLS: u32 = 100;
const MAX_P95_START_SECONDS: f64 = 0.5;

pub(super) async fn run(stack: &Stack, args: &Args, printer: Printer) -> anyhow::Result<ExitCode> {
    stack
        .add_tool(TOOL, &["sleep", "0.1"], json!({"side_effects": "pure"}))
        .await?;
    let caller = async |tenant_id| stack.bus(&stack.create_tenant(tenant_id).await?);
    let first = caller("first").await?;
    let second = caller("second").await?;
    let quiet = caller("quiet").await?;
    let events = Arc::new(Mutex::new(Vec::new()));
    let mut listener = JoinSet::new();
    let kept = Arc::clone(&events);
    listener.spawn(quiet.events(None).await?.for_each(move |event| {
        kept.lock().push(event);
        std::future::ready(())
    }));
    let phase = async || {
        sleep(SETTLE_DELAY).await;
        let from = Utc::now();
        sleep(PHASE_DURATION).await;
        (from, Utc::now())
    };

    note!("one tenant floods");
    flood(&first, args.calls()).await?;
    let alone = phase().await;
    note!("a quiet tenant calls");
    let waits = measure_start_delays(&quiet, &events).await?;
    note!("a second tenant floods");
    flood(&second, args.calls()).await?;
    let together = phase().await;
    sleep(SETTLE_DELAY).await;

    let events = events.lock();
    let slots = WORKERS * SLOTS_PER_WORKER;
    let (mean, peak) = slots_used(&events, "first", alone);
    let shares = ["first", "second"].map(|tenant_id| slots_used(&events, tenant_id, together).0);
    let [p50, p95, longest] = [50, 95, 100].map(|percent| percentile(&waits, percent));
    let report = json!({
        "calls": args.calls(),
        "slots": slots,
        "alone": {"mean_slots": mean, "peak_slots": peak},
        "together_mean_slots": shares,
        "quiet_start_seconds": {"p50": p50, "p95": p95, "longest": longest},
    });
    printer.show(&report, |_| {
        say!(
            "A flood of {} calls alone used {mean:.1} of {slots} slots on average, and {peak} \
             at its peak.",
            args.calls()
        );
        say!(
            "A quiet tenant's calls started after {p50:.3} s at p50, {p95:.3} s at p95 and \
             {longest:.3} s at most."
        );
        say!(
            "Two floods used {:.1} and {:.1} slots.",
            shares[0],
            shares[1]
        );
    })?;
    Ok(exit_code(p95 <= MAX_P95_START_SECONDS && peak >= slots))
}

async fn flood(bus: &Bus, calls: u32) -> anyhow::Result<()> {
    let sending = futures::stream::iter(0..calls)
        .map(|_| bus.submit(Request::new(TOOL, json!({}))))
        .buffer_unordered(256);
    Ok(sending.try_for_each(|_| async { Ok(()) }).await?)
}

/// Sends calls at a steady rate, and returns the sorted delays in seconds from sending each call to
/// its start.
async fn measure_start_delays(bus: &Bus, events: &Mutex<Vec<Event>>) -> anyhow::Result<Vec<f64>> {
    let mut sent = HashMap::new();
    let began = Instant::now();
    for number in 0..PROBE_CALLS {
        tokio::time::sleep_until((began + PHASE_DURATION * number / PROBE_CALLS).into()).await;
        let at = Utc::now();
        sent.insert(bus.submit(Request::new(TOOL, json!({}))).await?, at);
    }
    sleep(SETTLE_DELAY).await;
    let events = events.lock();
    let starts: HashMap<_, _> = events
        .iter()
        .filter(|event| event.kind == event::STARTED)
        .map(|event| (&event.data.invocation_id, event.time))
        .collect();
    let mut waits: Vec<_> = sent
        .iter()
        .map(|(id, at)| (starts.get(id).copied().unwrap_or_else(Utc::now) - at).as_seconds_f64())
        .collect();
    waits.sort_by(f64::total_cmp);
    Ok(waits)
}

/// Returns the mean and the peak number of the tenant's calls that were running during the period.
fn slots_used(
    events: &[Event],
    tenant_id: &str,
    (from, to): (DateTime<Utc>, DateTime<Utc>),
) -> (f64, usize) {
    let mut starts = HashMap::new();
    let mut steps = Vec::new();
    for Event {
        kind, time, data, ..
    } in events
    {
        if data.tenant_id != tenant_id {
            continue;
        }
        if kind == event::STARTED {
            starts.insert(&data.invocation_id, *time);
            steps.push((*time, 1));
        } else if let Some(started) = starts.remove(&data.invocation_id) {
            // A final event is dated when the outcome is recorded, by which time the slot is free.
            let ran_for = Duration::from_millis(data.duration_ms.unwrap_or_default());
            steps.push((started + ran_for, -1));
        }
    }
    steps.sort_unstable();
    let mut running = 0i32;
    let mut peak = 0;
    let mut slot_seconds = 0.0;
    let mut last = from;
    for (at, step) in steps.into_iter().take_while(|(at, _)| *at <= to) {
        if at > from {
            slot_seconds += f64::from(running) * (at - last).as_seconds_f64();
            peak = peak.max(running);
            last = at;
        }
        running += step;
    }
    (
        slot_seconds / (to - from).as_seconds_f64(),
        peak.unsigned_abs() as usize,
    )
}
