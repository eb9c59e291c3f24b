//! Times the routes that read a large catalogue and history.

use std::process::ExitCode;
use std::time::Instant;

use indexmap::IndexMap;
use serde_json::json;
use toolbus_cli_support::output::{Printer, percentile, print_table};
use toolbus_client::Http;
use toolbus_schemas::api::{Occasion, Search};

use super::Args;
use super::history::{self, AGENTS, search_query, tool_id};

const SAMPLES: u32 = 200;
const LIST_SAMPLES: u32 = 20;
/// The list routes that the console's pages request. `RARE` and `COMMON` stand for the ids of a
/// rarely and a commonly used tool.
const CONSOLE_ROUTES: &str = "overview?minutes=1440
    executions
    executions?tool_id=RARE
    executions?agent_did=agent:7
    executions?session_id=session-7
    executions?project_id=none
    executions?status=timeout
    executions?status=running
    executions?error_code=E3401
    executions?id_prefix=0
    executions?tool_id=COMMON&status=error
    executions?tool_id=COMMON&agent_did=agent:7
    tools
    tools/COMMON/usage
    approvals
    breakers
    rollouts
    projects
    advice
    keys
    audit
    audit?action=none
    audit?text=none";
pub(super) async fn run(args: &Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let (tenant_id, key) = args.create_tenant().await?;
    let http = args.system.client.http_with(key.clone())?;
    let (endpoints, vault) = args.system.endpoints_and_vault()?;
    history::populate(args, (&endpoints, vault), &http, &tenant_id).await?;

    let mut pick_tool = history::skewed_tool_picker(args.catalogue);
    let mut times: IndexMap<&str, Vec<f64>> = IndexMap::new();
    for sample in 0..SAMPLES {
        for (name, ms) in time_discovery_routes(&http, pick_tool(), sample % AGENTS).await? {
            times.entry(name).or_default().push(ms);
        }
    }
    let web = reqwest::Client::builder().build()?;
    for route in CONSOLE_ROUTES.lines().map(str::trim) {
        for _ in 0..LIST_SAMPLES {
            let url = format!(
                "{}/v1/{}",
                args.system.client.url(),
                route
                    .replace("RARE", &tool_id(args.catalogue - 1))
                    .replace("COMMON", &tool_id(0))
            );
            let began = Instant::now();
            web.get(url)
                .bearer_auth(&key)
                .send()
                .await?
                .error_for_status()?
                .bytes()
                .await?;
            times.entry(route).or_default().push(elapsed_ms(began));
        }
    }
    for ms in times.values_mut() {
        ms.sort_by(f64::total_cmp);
    }
    let report: IndexMap<_, _> = times
        .iter()
        .map(|(name, ms)| {
            (
                name,
                json!({"p50_ms": percentile(ms, 50), "p95_ms": percentile(ms, 95)}),
            )
        })
        .collect();
    printer.show(&report, |_| {
        let row = |(name, ms): (&&str, &Vec<f64>)| {
            [
                name.to_string(),
                format!("{:.1} ms", percentile(ms, 50)),
                format!("{:.1} ms", percentile(ms, 95)),
            ]
        };
        print_table(["", "P50", "P95"], times.iter().map(row));
    })
}

async fn time_discovery_routes(
    http: &Http,
    tool: u32,
    agent: u32,
) -> anyhow::Result<Vec<(&'static str, f64)>> {
    let search = Search {
        query: search_query(tool),
        ..Search::default()
    };
    let began = Instant::now();
    let embedding_ms = http.search(&search, &[]).await?.embedding_ms;
    let mut times = vec![
        ("search", elapsed_ms(began)),
        ("its embedding", embedding_ms),
    ];
    let agent = [("agent_did", format!("agent:{agent}"))];
    for (name, occasion, caller) in [
        (
            "recommend after a tool",
            Occasion {
                after: Some(tool_id(tool)),
                ..Occasion::default()
            },
            &agent[..],
        ),
        (
            "recommend similar tools",
            Occasion {
                similar_to: Some(tool_id(tool)),
                ..Occasion::default()
            },
            &[],
        ),
        (
            "recommend for a context",
            Occasion {
                context: Some(search_query(tool)),
                ..Occasion::default()
            },
            &[],
        ),
        ("recommend for an agent", Occasion::default(), &agent),
        ("recommend for the tenant", Occasion::default(), &[]),
    ] {
        let began = Instant::now();
        http.recommend(&occasion, caller).await?;
        times.push((name, elapsed_ms(began)));
    }
    Ok(times)
}

fn elapsed_ms(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1000.0
}
