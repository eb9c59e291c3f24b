//! `toolbus bench api` and `toolbus bench resident`: the rate of a tool that does real work, over
//! the bus and over HTTP.

use std::process::ExitCode;

use axum::http::header::CONTENT_TYPE;
use serde_json::json;
use toolbus_cli_support::output::{Printer, note, print_table};
use toolbus_client::Http;
use toolbus_infra::Endpoints;

use super::load_generator::{BenchTool, LoadGenerator};
use super::{Args, DEFAULT_CALLS, SEQUENTIAL_CALLS, Suite, WARM_UP_CALLS, column_medians};
use crate::tools::{register_tool, serve_api};

const HTTP_CONNECTIONS: u32 = 256;

pub(super) async fn run(
    args: &Args,
    endpoints: &Endpoints,
    printer: Printer,
) -> anyhow::Result<ExitCode> {
    let client = &args.system.client;
    let http = client.http()?;
    let tool = if args.suite == Suite::Api {
        register_post(&http, args.post_to.as_deref()).await?
    } else {
        register_resident(&http).await?
    };
    let over_bus =
        LoadGenerator::new(endpoints, endpoints.topology.clone(), &client.key()?).await?;
    let over_http = over_bus.over_http(http);
    let calls = args.calls.unwrap_or(DEFAULT_CALLS);
    let alone_calls = calls.min(SEQUENTIAL_CALLS);
    over_bus.measure(tool, 1, 1).await?;
    over_bus
        .measure(tool, calls.min(WARM_UP_CALLS), args.in_flight)
        .await?;
    let mut rounds = Vec::new();
    for number in 1..=args.rounds {
        let round = [
            over_bus
                .measure(tool, calls, args.in_flight)
                .await?
                .calls_per_second,
            over_bus.measure(tool, alone_calls, 1).await?.p50_ms,
            over_http
                .measure(tool, calls, HTTP_CONNECTIONS)
                .await?
                .calls_per_second,
            over_http.measure(tool, alone_calls, 1).await?.p50_ms,
        ];
        note!("round {number}: {round:.1?}");
        rounds.push(round);
    }
    let [bus_rate, bus_alone_ms, http_rate, http_alone_ms] = column_medians(&rounds);
    let report = json!({
        "bus": {"calls_per_second": bus_rate, "alone_ms": bus_alone_ms},
        "http": {"calls_per_second": http_rate, "alone_ms": http_alone_ms},
    });
    printer.show(&report, |_| {
        let row = |name: &str, in_flight: u32, rate: f64, alone_ms: f64| {
            [
                name.to_owned(),
                in_flight.to_string(),
                format!("{rate:.0}"),
                format!("{alone_ms:.1} ms"),
            ]
        };
        print_table(
            ["", "IN FLIGHT", "CALLS/S", "ONE CALL ALONE"],
            [
                row("over the bus", args.in_flight, bus_rate, bus_alone_ms),
                row("over HTTP", HTTP_CONNECTIONS, http_rate, http_alone_ms),
            ],
        );
    })
}

/// Registers a tool that posts its parameters to `url`, or else to a server that returns them.
pub(super) async fn register_post(http: &Http, url: Option<&str>) -> anyhow::Result<BenchTool> {
    let tool = BenchTool {
        tool_id: "bench_post",
        echoes: url.is_none(),
    };
    let url = match url {
        Some(url) => url.to_owned(),
        None => {
            let echo = async |body: String| ([(CONTENT_TYPE, "application/json")], body);
            format!("http://{}/", serve_api(axum::Router::new().fallback(echo))?)
        }
    };
    let run = json!({"kind": "http", "method": "POST", "url": url, "body": "${parameters}"});
    register_tool(http, tool.tool_id, json!({"run": run})).await?;
    Ok(tool)
}

async fn register_resident(http: &Http) -> anyhow::Result<BenchTool> {
    let tool = BenchTool {
        tool_id: "bench_resident",
        echoes: true,
    };
    let run = json!({
        "kind": "python",
        "handler": "main.py:run",
        "resident": true,
        "files": {"main.py": "def run(parameters):\n    return parameters\n"},
    });
    register_tool(http, tool.tool_id, json!({"run": run})).await?;
    Ok(tool)
}
