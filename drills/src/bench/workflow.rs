//! `toolbus bench workflow`: what a step costs compared with a single call, and how the time of a
//! `for_each` grows with its items.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::ensure;
use serde_json::{Value, json};
use toolbus_cli_support::output::{Printer, note, print_table, say};
use toolbus_client::{Bus, Request};
use toolbus_infra::Endpoints;

use super::{Args, column_medians};

const CHAIN_STEPS: usize = 40;
const CALL_TIMEOUT: Duration = Duration::from_secs(300);

pub(super) async fn run(
    args: &Args,
    endpoints: &Endpoints,
    printer: Printer,
) -> anyhow::Result<ExitCode> {
    let bus = Bus::new(&endpoints.amqp_url, endpoints.topology.clone())?
        .with_key(&args.system.client.key()?);
    let bus = bus.with_trusted_roots(endpoints.trusted_roots.clone());
    let given = json!({"n": 1});
    let mut rounds = Vec::new();
    let mut steps = json!({"s1": {"tool_id": "echo", "parameters": given}});
    for step in 2..=CHAIN_STEPS {
        steps[format!("s{step}")] =
            json!({"tool_id": "echo", "parameters": format!("${{steps.s{}.result}}", step - 1)});
    }
    let chain = json!({"steps": steps, "result": format!("${{steps.s{CHAIN_STEPS}.result}}")});
    time_call_ms(&bus, "workflow", &chain, &given).await?;
    for round in 1..=args.rounds {
        let mut singles = 0.0;
        for _ in 0..CHAIN_STEPS {
            singles += time_call_ms(&bus, "echo", &given, &given).await?;
        }
        let chained = time_call_ms(&bus, "workflow", &chain, &given).await?;
        let times = [
            singles,
            chained,
            time_for_each_ms(&bus, 1000).await?,
            time_for_each_ms(&bus, 10_000).await?,
        ];
        note!("round {round}: {times:.0?} ms");
        rounds.push(times);
    }
    let times @ [singles, chained, small, large] = column_medians(&rounds);
    let report = json!({
        "single_calls_ms": singles,
        "chain_ms": chained,
        "for_each_1000_ms": small,
        "for_each_10000_ms": large,
    });
    printer.show(&report, |_| {
        let names = [
            "40 single calls",
            "a chain of 40 steps",
            "for_each over 1,000",
            "for_each over 10,000",
        ];
        print_table(
            ["", "TIME"],
            names
                .into_iter()
                .zip(times)
                .map(|(name, ms)| [name.to_owned(), format!("{ms:.0} ms")]),
        );
        say!(
            "\nThe chain takes {:.2} times the single calls, and ten times the items {:.1} \
             times as long.",
            chained / singles,
            large / small
        );
    })
}

async fn time_for_each_ms(bus: &Bus, count: usize) -> anyhow::Result<f64> {
    let items = Vec::from_iter(0..count);
    let step = json!({
        "tool_id": "echo",
        "parameters": {"n": "${item}"},
        "for_each": {"items": items, "concurrency": 256},
    });
    time_call_ms(
        bus,
        "workflow",
        &json!({"steps": {"each": step}, "result": "${steps.each.result[*].n}"}),
        &json!(items),
    )
    .await
}

/// Makes a call, checks its result against `expected`, and returns how long it took.
pub(super) async fn time_call_ms(
    bus: &Bus,
    tool_id: &str,
    parameters: &Value,
    expected: &Value,
) -> anyhow::Result<f64> {
    let request = Request::new(tool_id, parameters.clone());
    let began = Instant::now();
    let response = bus.invoke(request, CALL_TIMEOUT).await?;
    let took = began.elapsed();
    response.error.map_or(Ok(()), Err)?;
    ensure!(
        response.result == Some(expected.clone().into()),
        "`{tool_id}` gave a wrong result"
    );
    Ok(took.as_secs_f64() * 1000.0)
}
