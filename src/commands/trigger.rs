//! `toolbus trigger`: manages the calls that are made on a schedule or on an event.

use std::process::ExitCode;

use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, format_time, or_dash, say};
use toolbus_schemas::Name;
use toolbus_schemas::api::{Firing, TriggerDefinition, TriggerEvent, TriggerInfo};
use toolbus_schemas::capability::ToolRule;

use super::invoke::parse_parameters;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Store a trigger, or replace the one with that name. It calls with your key's rights
    Set(SetArgs),
    /// List the triggers
    List,
    /// Show a trigger, with its last firing and its next
    Show { name: String },
    /// Remove a trigger
    Remove { name: String },
}

#[derive(clap::Args)]
struct SetArgs {
    name: String,
    /// The tool that each firing calls
    tool_id: Name,
    /// Its parameters, as for `invoke`. Expressions in them read `event` or `scheduled_at`
    parameters: Vec<String>,
    /// Fire on this schedule, such as '0 9 * * MON-FRI'
    #[arg(long, required_unless_present = "events", conflicts_with_all = ["events", "tools"])]
    cron: Option<String>,
    /// The schedule's time zone, such as Europe/Berlin [default: UTC]
    #[arg(long, conflicts_with = "events")]
    timezone: Option<String>,
    /// Fire on this event: completed, failed or approval_required; repeat it for more
    #[arg(long = "event", value_name = "EVENT")]
    events: Vec<TriggerEvent>,
    /// A tool whose events fire it, as `refund`, `crm_*` or `refund@^2`; repeat it for more
    /// [default: all]
    #[arg(long = "tool", value_name = "TOOL")]
    tools: Option<Vec<ToolRule>>,
    /// The project that the calls are made in [default: the key's]
    #[arg(long)]
    project: Option<String>,
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    match args.action {
        Action::Set(set) => {
            let definition = TriggerDefinition {
                tool_id: set.tool_id,
                parameters: parse_parameters(&set.parameters)?,
                project_id: set.project,
                cron: set.cron,
                timezone: set.timezone,
                events: set.events,
                tools: set.tools,
            };
            printer.show(&http.put_trigger(&set.name, &definition).await?, describe)
        }
        Action::List => printer.list(
            http.triggers().await?,
            ["NAME", "CALLS", "ON", "LAST", "NEXT", "STATE"],
            |trigger| {
                let last = trigger.last_firing.as_ref();
                [
                    trigger.name.clone(),
                    trigger.definition.tool_id.to_string(),
                    cause(&trigger.definition),
                    or_dash(last.map(|firing| format_time(firing.at))),
                    or_dash(trigger.next_at.map(format_time)),
                    state(trigger),
                ]
            },
        ),
        Action::Show { name } => printer.show(&http.trigger(&name).await?, describe),
        Action::Remove { name } => printer.show_removed(&http.remove_trigger(&name).await?),
    }
}

fn describe(trigger: &TriggerInfo) {
    let definition = &trigger.definition;
    let count = |events: i64| (events > 0).then(|| events.to_string());
    let lines = [
        ("state", Some(state(trigger))),
        ("on", Some(cause(definition))),
        ("calls", Some(definition.tool_id.to_string())),
        ("parameters", Some(definition.parameters.as_str().into())),
        ("project", definition.project_id.clone()),
        ("key", Some(trigger.key_id.clone())),
        ("next", trigger.next_at.map(format_time)),
        ("last firing", trigger.last_firing.as_ref().map(summary)),
        ("last refusal", trigger.last_refusal.as_ref().map(summary)),
        ("waiting events", count(trigger.waiting_events)),
        ("dropped events", count(trigger.dropped_events)),
    ];
    say!("{}", trigger.name);
    for (label, value) in lines {
        if let Some(value) = value {
            say!("  {label:<15} {value}");
        }
    }
}

/// Says what fires a trigger.
fn cause(definition: &TriggerDefinition) -> String {
    if let Some(cron) = &definition.cron {
        let timezone = definition.timezone.as_deref().unwrap_or("UTC");
        return format!("{cron} ({timezone})");
    }
    let events = joined(&definition.events).replace("tool.execution.", "");
    match &definition.tools {
        Some(tools) => format!("{events} of {}", joined(tools)),
        None => events,
    }
}

fn state(trigger: &TriggerInfo) -> String {
    let last = trigger.last_firing.as_ref();
    match (
        &trigger.stopped,
        last.and_then(|last| last.refusal.as_ref()),
    ) {
        (Some(reason), _) => format!("stopped: {}", reason.message),
        (None, Some(refusal)) => format!("active, but refused with {}", refusal.code),
        (None, None) => "active".to_owned(),
    }
}

fn summary(firing: &Firing) -> String {
    let mut parts = vec![format_time(firing.at)];
    parts.extend(firing.invocation_id.clone());
    parts.extend(firing.refusal.as_ref().map(ToString::to_string));
    parts.join("  ")
}

fn joined(items: &[impl ToString]) -> String {
    Vec::from_iter(items.iter().map(ToString::to_string)).join(", ")
}
