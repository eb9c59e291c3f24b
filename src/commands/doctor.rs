//! `toolbus doctor`.

use std::process::ExitCode;

use anyhow::{anyhow, ensure};
use serde::Serialize;
use serde_json::json;
use toolbus_backplane::Endpoints;
use toolbus_backplane::bus::{Broker, Link};
use toolbus_backplane::state::SharedState;
use toolbus_backplane::store::describe_server;
use toolbus_sandbox_runner::protocol::{Enforcement, SetupFailure};
use toolbus_schemas::Request;
use toolbus_schemas::manifest::Isolation;
use toolbus_worker::sandbox::Sandbox;

use crate::output::{Printer, exit_code, say};
use crate::settings::{ClientArgs, SandboxArgs, ServiceArgs};

const OLDEST_POSTGRES: u32 = 16;
const CALL_PATIENCE: std::time::Duration = std::time::Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    services: ServiceArgs,
    #[command(flatten)]
    client: ClientArgs,
    #[command(flatten)]
    sandbox: SandboxArgs,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    ok: bool,
    detail: String,
    remedy: Option<String>,
}

fn finding(check: &'static str, found: anyhow::Result<String>, remedy: &str) -> Finding {
    match found {
        Ok(detail) => Finding { check, ok: true, detail, remedy: None },
        Err(error) => Finding { check, ok: false, detail: error.to_string(), remedy: Some(remedy.to_owned()) },
    }
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let endpoints = args.services.endpoints(&args.client.trust, &args.client.local())?;
    let found = tokio::join!(rabbitmq(&endpoints), postgres(&endpoints), redis(&endpoints), coordinator(&args.client));
    let mut findings = vec![
        finding("rabbitmq", found.0, "start RabbitMQ and check AMQP_URL, or run `toolbus dev`"),
        finding("postgres", found.1, "start PostgreSQL 16 or later and check POSTGRES_URL, or run `toolbus dev`"),
        finding("redis", found.2, "start Redis and check that REDIS_URL names its primary, or run `toolbus dev`"),
        finding("coordinator", found.3, "start `toolbus coordinator` and check TOOLBUS_URL; its log says more"),
    ];
    if findings[3].ok && args.client.key().is_ok() {
        findings.push(finding(
            "call",
            call(&args.client).await,
            "check TOOLBUS_KEY, and start `toolbus worker` for the pool `default`",
        ));
    }
    findings.extend(sandbox(&args.sandbox)?);
    let ok = findings.iter().all(|finding| finding.ok);
    printer.show(&json!({"ok": ok, "checks": findings}), |_| {
        for Finding { check, ok, detail, remedy } in &findings {
            say!("{:4}  {check:11}  {detail}", if *ok { "ok" } else { "FAIL" });
            remedy.iter().for_each(|remedy| say!("{:19}remedy: {remedy}", ""));
        }
    })?;
    Ok(exit_code(ok))
}

async fn rabbitmq(endpoints: &Endpoints) -> anyhow::Result<String> {
    Link::open(&Broker::new(endpoints)?, "doctor").await?.close().await;
    Ok(format!("the exchanges and queues of `{}` are in place", endpoints.topology.namespace))
}

async fn postgres(endpoints: &Endpoints) -> anyhow::Result<String> {
    let (version, pgvector) = describe_server(endpoints).await?;
    let major = version.split(|letter: char| !letter.is_ascii_digit()).next().and_then(|major| major.parse().ok());
    ensure!(major >= Some(OLDEST_POSTGRES), "version {version} is too old");
    Ok(format!(
        "version {version}, {}",
        pgvector.map_or("without pgvector".to_owned(), |version| format!("pgvector {version}"))
    ))
}

async fn redis(endpoints: &Endpoints) -> anyhow::Result<String> {
    SharedState::new(endpoints)?.probe().await?;
    Ok("takes writes".to_owned())
}

async fn coordinator(client: &ClientArgs) -> anyhow::Result<String> {
    let readiness =
        client.http_with(String::new())?.readiness().await.map_err(|error| anyhow!("{}: {error}", client.url()))?;
    let problems =
        readiness.checks.iter().filter(|(_, state)| *state != "ok").map(|(name, state)| format!("{name}: {state}"));
    ensure!(readiness.ready, "not ready: {}", problems.collect::<Vec<_>>().join("; "));
    Ok(format!("ready at {}", client.url()))
}

async fn call(client: &ClientArgs) -> anyhow::Result<String> {
    let request =
        Request { expires_in_seconds: Some(CALL_PATIENCE.as_secs_f64() / 2.0), ..Request::new("echo", json!({})) };
    let response = client.http()?.invoke(request, CALL_PATIENCE).await?;
    response.error.map_or(Ok("a worker answered `echo`".to_owned()), |error| Err(error.into()))
}

/// Of this machine, which is what a worker started here would get.
fn sandbox(args: &SandboxArgs) -> anyhow::Result<Vec<Finding>> {
    let tiers = Sandbox::start(&std::env::current_exe()?, args.config()).tiers;
    let active = match tiers.choose(None) {
        Ok(active) => active,
        Err(error) => {
            let detail = |name| error.details.get(name).and_then(|text| text.as_str()).unwrap_or(&error.message);
            return Ok(vec![finding("sandbox", Err(anyhow!("{}", detail("cause"))), detail("remedy"))]);
        }
    };
    let note = |check, detail, remedy| Finding { check, ok: true, detail, remedy };
    let (limits, remedy) = match active.limits {
        Enforcement::Cgroup => ("limits held by a cgroup", None),
        Enforcement::Polled => (
            "limits polled",
            Some("for exact limits give the worker a writable cgroup, as systemd's Delegate=yes does"),
        ),
        Enforcement::Nothing => ("no confinement, and no limit but time and output", None),
    };
    let first = note("sandbox", format!("tier `{}`, with {limits}", active.isolation), remedy.map(String::from));
    let stronger = [Isolation::Namespaces, Isolation::Gvisor].into_iter().filter(|tier| *tier > active.isolation);
    let stronger = stronger.map(|tier| match tiers.offer(tier) {
        Ok(_) => note(
            tier.as_str(),
            format!("works; a manifest's `isolation: {tier}` or TOOLBUS_MIN_ISOLATION asks for it"),
            None,
        ),
        Err(SetupFailure::Sandbox { cause, remedy }) => {
            note(tier.as_str(), format!("not available: {cause}"), Some(remedy))
        }
        Err(other) => note(tier.as_str(), format!("not available: {other}"), None),
    });
    Ok(std::iter::once(first).chain(stronger).collect())
}
