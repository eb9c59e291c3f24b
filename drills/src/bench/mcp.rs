//! `toolbus bench mcp`: the latency that toolbus adds to a call of a stdio MCP server, compared
//! with the bare relay's latency.

use std::process::{ExitCode, Stdio};
use std::time::Instant;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use toolbus_cli_support::output::{Printer, note, percentile, print_table, say};
use toolbus_infra::Endpoints;
use toolbus_schemas::mcp::NewServer;

use super::load_generator::{BenchTool, LoadGenerator};
use super::relay::Relay;
use super::{Args, ECHO_TOOL, SEQUENTIAL_CALLS, column_medians};

const SERVER_SCRIPT: &str = include_str!("server.py");
const SERVER_NAME: &str = "bench";
const MCP_ECHO_TOOL: BenchTool = BenchTool {
    tool_id: "bench__echo",
    echoes: false,
};

pub(super) async fn run(
    args: &Args,
    endpoints: &Endpoints,
    printer: Printer,
) -> anyhow::Result<ExitCode> {
    let http = args.system.client.http()?;
    let calls = args.calls.unwrap_or(SEQUENTIAL_CALLS);
    ensure!(
        http.mcp_server(SERVER_NAME).await.is_err(),
        "there is already a server called {SERVER_NAME}: remove it first"
    );
    let command = ["python3", "-c", SERVER_SCRIPT].map(String::from).into();
    http.add_mcp_server(&NewServer {
        name: SERVER_NAME.to_owned(),
        command,
        ..NewServer::default()
    })
    .await?;
    let relay = Relay::start(endpoints)
        .await
        .context("cannot start the relay")?;
    let measure = async {
        let key = args.system.client.key()?;
        let toolbus = LoadGenerator::new(endpoints, endpoints.topology.clone(), &key).await?;
        let bare = LoadGenerator::new(endpoints, relay.topology.clone(), &key).await?;
        let mut rounds = Vec::new();
        for number in 0..=args.rounds {
            let round = [
                toolbus.measure(MCP_ECHO_TOOL, calls, 1).await?.p50_ms,
                median_direct_latency_ms(calls).await?,
                bare.measure(ECHO_TOOL, calls, 1).await?.p50_ms,
            ];
            // Round 0 is a warm-up, and is not counted.
            if number > 0 {
                note!("round {number}: {round:.2?}");
                rounds.push(round);
            }
        }
        anyhow::Ok(column_medians(&rounds))
    };
    let measured = measure.await;
    relay.remove().await?;
    http.remove_mcp_server(SERVER_NAME).await?;

    let [through, direct, relay] = measured?;
    let times = (through - direct) / relay;
    let report = json!({
        "through_ms": through,
        "direct_ms": direct,
        "added_ms": through - direct,
        "relay_ms": relay,
        "times_relay": times,
    });
    printer.show(&report, |_| {
        let rows = [
            ("the server, through toolbus", through),
            ("the server, directly", direct),
            ("the bare relay", relay),
        ];
        print_table(
            ["ONE CALL ALONE", "MEDIAN"],
            rows.map(|(name, ms)| [name.to_owned(), format!("{ms:.2} ms")]),
        );
        say!(
            "\ntoolbus adds {:.1} ms, which is {times:.1} times the relay's latency.",
            through - direct
        );
    })
}

/// Calls the server directly over its pipes, and returns the median latency.
async fn median_direct_latency_ms(calls: u32) -> anyhow::Result<f64> {
    let mut command = tokio::process::Command::new("python3");
    command
        .args(["-c", SERVER_SCRIPT])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    let mut server = command.spawn().context("cannot start python3")?;
    let (mut stdin, stdout) = server
        .stdin
        .take()
        .zip(server.stdout.take())
        .context("the server has no pipes")?;
    let mut lines = BufReader::new(stdout).lines();
    let mut latencies = Vec::new();
    for number in 0..=calls {
        let method = if number == 0 {
            "initialize"
        } else {
            "tools/call"
        };
        let request = json!({
            "jsonrpc": "2.0",
            "id": number,
            "method": method,
            "params": {"name": "echo", "arguments": {"n": number}},
        });
        let began = Instant::now();
        stdin.write_all(format!("{request}\n").as_bytes()).await?;
        let answer: Value =
            serde_json::from_str(&lines.next_line().await?.context("the server has ended")?)?;
        ensure!(answer["id"] == number, "the server gave a wrong answer");
        latencies.extend((number > 0).then(|| began.elapsed().as_secs_f64() * 1000.0));
    }
    latencies.sort_by(f64::total_cmp);
    Ok(percentile(&latencies, 50))
}
