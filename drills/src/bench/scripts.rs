//! `toolbus bench scripts`: what a script's call costs compared with a single call, and how the time
//! of a replay grows with the recorded calls.

use std::process::ExitCode;
use std::time::Instant;

use anyhow::ensure;
use serde_json::json;
use toolbus_cli_support::output::{Printer, note, print_table, say};
use toolbus_client::Bus;
use toolbus_infra::Endpoints;
use toolbus_schemas::Response;

use super::workflow::time_call_ms;
use super::{Args, column_medians};
use crate::scripts::{self, SUSPENDING_SLEEP_SECONDS};

const CALLS_IN_TURN: usize = 40;
/// Forty calls are over so soon that one pair of them in each round would give a noisy median.
const PAIRS_PER_ROUND: usize = 5;

pub(super) async fn run(
    args: &Args,
    endpoints: &Endpoints,
    printer: Printer,
) -> anyhow::Result<ExitCode> {
    let (_, key) = args.create_tenant().await?;
    let bus = Bus::new(&endpoints.amqp_url, endpoints.topology.clone())?
        .with_key(&key)
        .with_trusted_roots(endpoints.trusted_roots.clone());
    scripts::enable(&args.system.client.http_with(key)?, &bus).await?;

    let [singles, scripted] = compare_with_single_calls(&bus, args.rounds).await?;
    let [short, long] = compare_replays(&bus, args.rounds).await?;
    let script_ratio = scripted / singles;
    let replay_ratio = long / short;
    let report = json!({
        "single_calls_ms": singles,
        "script_ms": scripted,
        "script_ratio": script_ratio,
        "replay_100_ms": short,
        "replay_1000_ms": long,
        "replay_ratio": replay_ratio,
    });
    printer.show(&report, |_| {
        let rows = [
            ("40 single calls", singles),
            ("a script of 40 calls", scripted),
            ("a replay of 100 calls", short),
            ("a replay of 1,000 calls", long),
        ];
        print_table(
            ["", "TIME"],
            rows.map(|(name, ms)| [name.to_owned(), format!("{ms:.0} ms")]),
        );
        say!(
            "\nThe script takes {script_ratio:.2} times the single calls, and a replay of ten \
             times the calls {replay_ratio:.1} times as long."
        );
    })
}

/// Returns the median times of the single calls and of the script.
async fn compare_with_single_calls(bus: &Bus, rounds: u8) -> anyhow::Result<[f64; 2]> {
    // The first pair only warms up both paths.
    time_pair_ms(bus).await?;
    let mut pairs = Vec::new();
    for round in 1..=rounds {
        for _ in 0..PAIRS_PER_ROUND {
            pairs.push(time_pair_ms(bus).await?);
        }
        let times = column_medians(&pairs[pairs.len() - PAIRS_PER_ROUND..]);
        note!("round {round} of single calls and a script: {times:.0?} ms");
    }
    Ok(column_medians(&pairs))
}

/// Times the single calls, and then the whole call of a script that makes the same ones.
async fn time_pair_ms(bus: &Bus) -> anyhow::Result<[f64; 2]> {
    let mut singles = 0.0;
    for number in 0..CALLS_IN_TURN {
        let given = json!({"n": number});
        singles += time_call_ms(bus, "echo", &given, &given).await?;
    }
    let began = Instant::now();
    run_echoes(bus, CALLS_IN_TURN, "").await?;
    Ok([singles, began.elapsed().as_secs_f64() * 1000.0])
}

/// Returns the median times of the short replay and of the long one.
async fn compare_replays(bus: &Bus, rounds: u8) -> anyhow::Result<[f64; 2]> {
    let mut pairs = Vec::new();
    for round in 1..=rounds {
        let times = [
            time_replay_ms(bus, 100).await?,
            time_replay_ms(bus, 1000).await?,
        ];
        note!("round {round} of replays: {times:.0?} ms");
        pairs.push(times);
    }
    Ok(column_medians(&pairs))
}

/// The script is suspended after its last call, so its last attempt does nothing but replay.
async fn time_replay_ms(bus: &Bus, calls: usize) -> anyhow::Result<f64> {
    let sleep = format!("import time\ntime.sleep({SUSPENDING_SLEEP_SECONDS})");
    let response = run_echoes(bus, calls, &sleep).await?;
    ensure!(response.attempts > 1, "the script was not replayed");
    Ok(response.execution_metadata.duration_ms as f64)
}

/// Runs a script that calls `echo` in turn and then runs `ending`, and checks every answer.
async fn run_echoes(bus: &Bus, calls: usize, ending: &str) -> anyhow::Result<Response> {
    let code = format!("result = [tools.echo(n=n)['n'] for n in range({calls})]\n{ending}");
    let response = scripts::run(bus, &code).await?;
    let result = response.result.as_ref();
    let answers = result.and_then(|result| scripts::read_result(result.as_str()));
    ensure!(
        answers == Some(Vec::from_iter(0..calls)),
        "the script gave a wrong result"
    );
    Ok(response)
}
