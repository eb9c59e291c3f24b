//! `toolbus doctor`: checks the services and the sandbox, and suggests a remedy for each problem.

use std::process::ExitCode;

use anyhow::{anyhow, ensure};
use serde::Serialize;
use serde_json::json;
use toolbus_cli_support::options::{ClientArgs, ServiceArgs};
use toolbus_cli_support::output::{Printer, exit_code, say};
use toolbus_infra::Endpoints;
use toolbus_infra::amqp::{Broker, BrokerConnection};
use toolbus_infra::postgres::{describe_server, find_stall};
use toolbus_infra::redis::RedisClient;
use toolbus_sandbox_runner::protocol::{Enforcement, SetupFailure};
use toolbus_schemas::Request;
use toolbus_schemas::api::Readiness;
use toolbus_schemas::manifest::Isolation;
use toolbus_worker::sandbox::Sandbox;

use crate::settings::SandboxArgs;

const MIN_POSTGRES_VERSION: u32 = 16;
const QUOTA_WARNING_FRACTION: f64 = 0.9;
const CALL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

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
        Ok(detail) => Finding {
            check,
            ok: true,
            detail,
            remedy: None,
        },
        Err(error) => Finding {
            check,
            ok: false,
            detail: error.to_string(),
            remedy: Some(remedy.to_owned()),
        },
    }
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let endpoints = args
        .services
        .endpoints(&args.client.trust, &args.client.dev_variables())?;
    let found = tokio::join!(
        check_rabbitmq(&endpoints),
        check_postgres(&endpoints),
        check_redis(&endpoints),
        fetch_readiness(&args.client)
    );
    let has_postgres = found.1.is_ok();
    let readiness = found.3.as_ref().ok().cloned();
    let coordinator_remedy = match readiness {
        Some(_) => "mend what it names, and it becomes ready by itself",
        None => "start `toolbus coordinator` and check TOOLBUS_URL; its log says more",
    };
    let mut findings = vec![
        finding(
            "rabbitmq",
            found.0,
            "start RabbitMQ and check AMQP_URL, or run `toolbus dev`",
        ),
        finding(
            "postgres",
            found.1,
            "start PostgreSQL 16 or later and check POSTGRES_URL, or run `toolbus dev`",
        ),
        finding(
            "redis",
            found.2,
            "start Redis and check that REDIS_URL names its primary, or run `toolbus dev`",
        ),
        finding(
            "coordinator",
            found
                .3
                .and_then(|readiness| check_ready(&readiness, &args.client)),
            coordinator_remedy,
        ),
    ];
    let can_call = findings[3].ok && args.client.key().is_ok();
    if has_postgres {
        findings.extend(check_commits(&endpoints).await);
    }
    if let Some(problem) = redis_eviction_problem(&endpoints).await {
        findings.push(finding(
            "eviction",
            Err(anyhow!(problem)),
            "set `maxmemory-policy noeviction`, or give toolbus a Redis of its own",
        ));
    }
    findings.extend(readiness.iter().flat_map(degradations));
    if can_call {
        findings.extend(check_workers_and_quotas(&args.client).await);
        findings.push(finding(
            "call",
            check_echo_call(&args.client).await,
            "check TOOLBUS_KEY, and start `toolbus worker` for the pool `default`",
        ));
    }
    findings.extend(check_sandbox(&args.sandbox)?);
    let ok = findings.iter().all(|finding| finding.ok);
    printer.show(&json!({"ok": ok, "checks": findings}), |_| {
        for Finding {
            check,
            ok,
            detail,
            remedy,
        } in &findings
        {
            say!(
                "{:4}  {check:11}  {detail}",
                if *ok { "ok" } else { "FAIL" }
            );
            if let Some(remedy) = &remedy {
                say!("{:19}remedy: {remedy}", "");
            }
        }
    })?;
    Ok(exit_code(ok))
}

async fn check_rabbitmq(endpoints: &Endpoints) -> anyhow::Result<String> {
    BrokerConnection::open(&Broker::new(endpoints)?, "doctor")
        .await?
        .close()
        .await;
    Ok(format!(
        "the exchanges and queues of `{}` are in place",
        endpoints.topology.namespace
    ))
}

async fn check_postgres(endpoints: &Endpoints) -> anyhow::Result<String> {
    let (version, pgvector) = describe_server(endpoints).await?;
    let major = version
        .split(|letter: char| !letter.is_ascii_digit())
        .next()
        .and_then(|major| major.parse().ok());
    ensure!(
        major >= Some(MIN_POSTGRES_VERSION),
        "version {version} is too old"
    );
    Ok(format!(
        "version {version}, {}",
        pgvector.map_or("without pgvector".to_owned(), |version| format!(
            "pgvector {version}"
        ))
    ))
}

async fn check_redis(endpoints: &Endpoints) -> anyhow::Result<String> {
    RedisClient::new(endpoints)?.probe().await?;
    Ok("takes writes".to_owned())
}

/// Checks that PostgreSQL's commits are not stalled. Returns `None` if the database has not been
/// set up yet.
async fn check_commits(endpoints: &Endpoints) -> Option<Finding> {
    let found = find_stall(endpoints).await.ok()?;
    let remedy = match found {
        Some(problem) if problem.contains("standby") => {
            "bring the standby back, or take it out of `synchronous_standby_names`"
        }
        _ => "free or add disk space for PostgreSQL",
    };
    Some(finding(
        "commits",
        found.map_or(Ok("go through".to_owned()), |problem| Err(anyhow!(problem))),
        remedy,
    ))
}

async fn redis_eviction_problem(endpoints: &Endpoints) -> Option<String> {
    RedisClient::new(endpoints).ok()?.eviction_problem().await
}

async fn fetch_readiness(client: &ClientArgs) -> anyhow::Result<Readiness> {
    client
        .http_with(String::new())?
        .readiness()
        .await
        .map_err(|error| anyhow!("{}: {error}", client.url()))
}

fn failing_checks(readiness: &Readiness) -> impl Iterator<Item = (&String, &String)> {
    readiness.checks.iter().filter(|(_, state)| *state != "ok")
}

fn check_ready(readiness: &Readiness, client: &ClientArgs) -> anyhow::Result<String> {
    let problems: Vec<_> = failing_checks(readiness)
        .map(|(name, state)| format!("{name}: {state}"))
        .collect();
    ensure!(readiness.ready, "not ready: {}", problems.join("; "));
    Ok(format!("ready at {}", client.url()))
}

/// Reports the failing checks of a coordinator that is ready in spite of them.
fn degradations(readiness: &Readiness) -> Vec<Finding> {
    let describe = |(name, state): (&String, &String)| {
        let remedy = match name.as_str() {
            "events" => {
                "find the full queue with `rabbitmqctl list_queues name messages \
                 arguments`, and give it a consumer or `x-overflow: drop-head`"
            }
            "redis" => "bring Redis back, and check the coordinator's REDIS_URL",
            // This is already reported as the `eviction` finding.
            "redis_eviction" => return None,
            _ => "bring RabbitMQ back or clear its alarm, and check the coordinator's AMQP_URL",
        };
        Some(finding("degraded", Err(anyhow!("{name}: {state}")), remedy))
    };
    failing_checks(readiness)
        .filter(|_| readiness.ready)
        .filter_map(describe)
        .collect()
}

/// Reports workers that cannot run sandboxed tools, and quotas that are nearly used up. Reports
/// nothing if the key may not read the overview.
async fn check_workers_and_quotas(client: &ClientArgs) -> Vec<Finding> {
    let Ok(overview) = async { anyhow::Ok(client.http()?.overview(1).await?) }.await else {
        return Vec::new();
    };
    let without_sandbox = overview.workers.iter().filter_map(|worker| {
        let problem = anyhow!(
            "{} runs no sandboxed tool: {}",
            worker.id,
            worker.problem.as_ref()?
        );
        Some(finding(
            "worker",
            Err(problem),
            "free its $TMPDIR, or run `toolbus doctor` on its machine",
        ))
    });
    let full = overview
        .storage
        .iter()
        .filter(|each| each.fraction() >= QUOTA_WARNING_FRACTION)
        .map(|each| {
            let problem = anyhow!(
                "{} has used {:.0}% of its quota of {}",
                each.tenant_id,
                each.fraction() * 100.0,
                each.kind
            );
            finding(
                "storage",
                Err(problem),
                "remove what is not needed, or raise the tenant's TOOLBUS_*_QUOTA_MB",
            )
        });
    without_sandbox.chain(full).collect()
}

async fn check_echo_call(client: &ClientArgs) -> anyhow::Result<String> {
    let request = Request {
        expires_in_seconds: Some(CALL_TIMEOUT.as_secs_f64() / 2.0),
        ..Request::new("echo", json!({}))
    };
    let response = client.http()?.invoke(request, CALL_TIMEOUT).await?;
    response
        .error
        .map_or(Ok("a worker answered `echo`".to_owned()), |error| {
            Err(error.into())
        })
}

/// Reports the isolation that a worker started on this machine would get.
fn check_sandbox(args: &SandboxArgs) -> anyhow::Result<Vec<Finding>> {
    let sandbox = Sandbox::start(&std::env::current_exe()?, args.config());
    let tiers = &sandbox.tiers;
    let active = match tiers.choose(None) {
        Ok(active) => active,
        Err(error) => {
            let detail = |name| {
                error
                    .details
                    .get(name)
                    .and_then(|text| text.as_str())
                    .unwrap_or(&error.message)
            };
            return Ok(vec![finding(
                "sandbox",
                Err(anyhow!("{}", detail("cause"))),
                detail("remedy"),
            )]);
        }
    };
    let note = |check, detail, remedy| Finding {
        check,
        ok: true,
        detail,
        remedy,
    };
    let (limits, remedy) = match active.enforcement {
        Enforcement::Cgroup => ("limits held by a cgroup", None),
        Enforcement::Polled => (
            "limits polled",
            Some(
                "for exact limits give the worker a writable cgroup, as systemd's Delegate=yes \
                 does",
            ),
        ),
        Enforcement::Nothing => ("no confinement, and no limit but time and output", None),
    };
    let first = note(
        "sandbox",
        format!("tier `{}`, with {limits}", active.isolation),
        remedy.map(String::from),
    );
    let stronger = [Isolation::Namespaces, Isolation::Gvisor]
        .into_iter()
        .filter(|tier| *tier > active.isolation);
    let stronger = stronger.map(|tier| match tiers.availability(tier) {
        Ok(_) => note(
            tier.as_str(),
            format!("works; a manifest's `isolation: {tier}` or TOOLBUS_MIN_ISOLATION asks for it"),
            None,
        ),
        Err(SetupFailure::Sandbox { cause, remedy }) => note(
            tier.as_str(),
            format!("not available: {cause}"),
            Some(remedy),
        ),
        Err(other) => note(tier.as_str(), format!("not available: {other}"), None),
    });
    let remedy = "free space there, or point TMPDIR at a larger disk";
    let scratch = sandbox
        .scratch_problem()
        .map(|problem| finding("scratch", Err(anyhow!(problem)), remedy));
    Ok(std::iter::once(first)
        .chain(stronger)
        .chain(scratch)
        .collect())
}
