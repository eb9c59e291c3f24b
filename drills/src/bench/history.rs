//! Generates a large catalogue and call history. The history is inserted directly into PostgreSQL,
//! as calls that were answered without a worker. From there it reaches the audit trail and the
//! usage graph in the normal way.

use std::time::Duration;

use toolbus_cli_support::output::note;
use toolbus_client::{CallError, Code, Http, Json};
use toolbus_infra::artifacts::ArtifactStoreConfig;
use toolbus_infra::crypto::vault::Vault;
use toolbus_infra::postgres::transitions::insert::{self, NewExecution};
use toolbus_infra::postgres::{Execution, announcements};
use toolbus_infra::quota::QuotaSettings;
use toolbus_infra::{Endpoints, Infra, InfraLimits};
use toolbus_schemas::state::State;
use toolbus_schemas::{Outcome, TenantId};
use uuid::Uuid;

use super::Args;
use super::search::{register_echo_tools, wait_until_indexed};

const EXECUTIONS: u32 = 1_000_000;
pub(super) const AGENTS: u32 = 1000;
const CALLS_PER_SESSION: u32 = 10;
const INSERT_BATCH_SIZE: usize = 1000;
const VERBS: &str = "\
    create list update delete search export archive approve summarise translate schedule \
    validate merge import compare publish assign cancel restore forecast";
const NOUNS: &str = "\
    invoices tickets orders contacts meetings documents shipments payments reports alerts \
    contracts photos recipes flights playlists repositories surveys leads prescriptions \
    dashboards subscriptions receipts warranties bookings courses mortgages podcasts patents \
    sensors donations campaigns payslips refunds licences routes menus grades claims tenders \
    backups";
const DOMAINS: &str = "\
    sales support finance legal warehouse clinic school airline hotel factory bank museum farm \
    studio library laboratory harbour charity pharmacy garage stadium council newsroom kitchen \
    mine";

/// Returns the verb, noun and domain that name tool `number`. They repeat after 20,000 tools.
fn tool_words(number: u32) -> [&'static str; 3] {
    let mut rest = number as usize;
    [VERBS, NOUNS, DOMAINS].map(|list| {
        let list: Vec<_> = list.split_whitespace().collect();
        let word = list[rest % list.len()];
        rest /= list.len();
        word
    })
}

pub(super) fn tool_id(number: u32) -> String {
    format!("{}_{number}", tool_words(number).join("_"))
}

pub(super) fn search_query(number: u32) -> String {
    let [verb, thing, place] = tool_words(number);
    format!("I need to {verb} last week's {thing} for our {place} team")
}

/// Returns a generator of random tool numbers, skewed so that a few tools get most of the calls.
pub(super) fn skewed_tool_picker(catalogue: u32) -> impl FnMut() -> u32 {
    let mut random = fastrand::Rng::with_seed(7);
    move || (random.f64().powi(3) * f64::from(catalogue)) as u32
}

pub(super) async fn populate(
    args: &Args,
    (endpoints, vault): (&Endpoints, Vault),
    http: &Http,
    tenant_id: &str,
) -> anyhow::Result<()> {
    let tenant_id: TenantId = tenant_id.parse().map_err(anyhow::Error::msg)?;
    let limits = InfraLimits {
        memory_bytes: 128 << 20,
        database_connections: 3,
        quotas: QuotaSettings::default(),
    };
    let (infra, _connections) = Infra::start(
        endpoints,
        vault,
        ArtifactStoreConfig::new(None, Duration::ZERO)?,
        limits,
        None,
    )?;
    let executions = args.calls.unwrap_or(EXECUTIONS);
    note!("registering {} tools", args.catalogue);
    let described = |number| {
        let [verb, thing, place] = tool_words(number);
        (
            tool_id(number),
            format!("Lets an agent {verb} the {thing} in the {place} system."),
        )
    };
    register_echo_tools(http, (0..args.catalogue).map(described)).await?;
    note!("storing {executions} executions");
    let mut pick_tool = skewed_tool_picker(args.catalogue);
    for first in (0..executions).step_by(INSERT_BATCH_SIZE) {
        let rows: Vec<_> = (first..executions)
            .take(INSERT_BATCH_SIZE)
            .map(|number| finished_execution(&tenant_id, number, pick_tool()))
            .collect();
        let store = &infra.store;
        let rows = Vec::from_iter(&rows);
        store
            .retry_until_available(|| insert::insert_all(store, &rows, Duration::ZERO))
            .await?;
        announcements::mark_announced(
            store,
            &Vec::from_iter(rows.iter().map(|row| row.execution.id)),
        )
        .await?;
    }
    wait_until_indexed(http).await.map(drop)
}

fn finished_execution(tenant_id: &TenantId, number: u32, tool: u32) -> NewExecution {
    let id = Uuid::now_v7();
    let session = number / CALLS_PER_SESSION;
    let execution = Execution {
        agent_did: Some(format!("agent:{}", session % AGENTS)),
        session_id: Some(format!("session-{session}")),
        tool_version: Some("1.0.0".to_owned()),
        state: State::Finished,
        ..Execution::new(id, tenant_id.clone(), id.to_string(), tool_id(tool))
    };
    let outcome = match number % 50 {
        49 => CallError::new(Code::SCHEMA_VIOLATION, "for `toolbus bench`").into(),
        _ => Outcome {
            cached: true,
            ..Outcome::success(Json::empty_object())
        },
    };
    NewExecution {
        outcome: Some(outcome),
        ..NewExecution::new(execution, id.as_bytes().to_vec())
    }
}
