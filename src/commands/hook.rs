//! `toolbus hook`: manages the tools that judge the calls of other tools.

use std::process::ExitCode;

use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, format_time, say};
use toolbus_schemas::Name;
use toolbus_schemas::api::{HookDefinition, HookInfo, HookStage};
use toolbus_schemas::capability::ToolRule;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Store a hook, or replace the one with that name. Its tool is called with your key's rights
    Set {
        name: String,
        /// The tool that judges the calls
        tool_id: Name,
        /// When it judges them: before or after
        #[arg(long)]
        when: HookStage,
        /// A tool whose calls it judges, as `refund`, `crm_*`, `refund@^2` or `*`; repeat it for
        /// more
        #[arg(long = "tool", value_name = "TOOL", required = true)]
        tools: Vec<ToolRule>,
    },
    /// List the hooks
    List,
    /// Show a hook
    Show { name: String },
    /// Remove a hook
    Remove { name: String },
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    match args.action {
        Action::Set {
            name,
            tool_id,
            when,
            tools,
        } => {
            let definition = HookDefinition {
                tools,
                when,
                tool_id,
            };
            printer.show(&http.put_hook(&name, &definition).await?, describe)
        }
        Action::List => printer.list(
            http.hooks().await?,
            ["NAME", "CALLS", "WHEN", "TOOLS", "UPDATED", "STATE"],
            |hook| {
                [
                    hook.name.clone(),
                    hook.tool_id.to_string(),
                    hook.when.to_string(),
                    judged_tools(hook),
                    format_time(hook.updated_at),
                    state(hook),
                ]
            },
        ),
        Action::Show { name } => printer.show(&http.hook(&name).await?, describe),
        Action::Remove { name } => printer.show_removed(&http.remove_hook(&name).await?),
    }
}

fn describe(hook: &HookInfo) {
    say!(
        "{}: calls {} {} each call of {}, with the rights of the key {}",
        hook.name,
        hook.tool_id,
        hook.when,
        judged_tools(hook),
        hook.key_id
    );
    if hook.error.is_some() || !hook.unknown_tools.is_empty() {
        say!("{}", state(hook));
    }
}

fn state(hook: &HookInfo) -> String {
    match &hook.error {
        Some(error) => format!("denies every call: {}", error.message),
        None if hook.unknown_tools.is_empty() => "active".to_owned(),
        None => format!(
            "active, but no tool is named {}",
            hook.unknown_tools.join(" or ")
        ),
    }
}

fn judged_tools(hook: &HookInfo) -> String {
    let rules: Vec<_> = hook.tools.iter().map(ToString::to_string).collect();
    rules.join(", ")
}
