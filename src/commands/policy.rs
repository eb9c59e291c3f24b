//! `toolbus policy`: stores and tests Rego policies.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, exit_code, format_time, say};
use toolbus_schemas::Json;
use toolbus_schemas::api::{Decision, DryRun};

use super::invoke::{CallArgs, read_text};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Store a Rego policy, or replace the one with that name
    Set { name: String, file: String },
    /// List the policies
    List,
    /// Print a policy
    Show { name: String },
    /// Remove a policy
    Remove { name: String },
    /// Say what would happen to a call, and why, without making it. It exits non-zero on a denial
    Test {
        #[command(flatten)]
        call: CallArgs,
        /// Try NAME.rego beside the stored policies, or in place of the one called NAME; repeat it
        /// for more
        #[arg(long = "with", value_name = "FILE")]
        drafts: Vec<String>,
        /// Judge the call as this key's or token's [default: TOOLBUS_KEY]
        #[arg(long = "as", value_name = "KEY")]
        caller: Option<String>,
        /// Exit non-zero unless the decision is this: allow, deny or require_approval
        #[arg(long)]
        expect: Option<Decision>,
    },
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    match args.action {
        Action::Set { name, file } => printer
            .show(&http.put_policy(&name, read_text(&file)?).await?, |_| {
                say!("stored {name}")
            }),
        Action::List => printer.list(
            http.policies().await?,
            ["NAME", "LINES", "UPDATED"],
            |each| {
                [
                    each.name.clone(),
                    each.rego.lines().count().to_string(),
                    format_time(each.updated_at),
                ]
            },
        ),
        Action::Show { name } => printer.show(&http.policy(&name).await?, |policy| {
            for line in policy.rego.lines() {
                say!("{line}");
            }
        }),
        Action::Remove { name } => printer.show_removed(&http.remove_policy(&name).await?),
        Action::Test {
            call,
            drafts,
            caller,
            expect,
        } => {
            let read = |file: &String| {
                let name = Path::new(file)
                    .file_stem()
                    .and_then(|stem| stem.to_str()?.parse().ok());
                Ok((
                    name.with_context(|| {
                        format!("{file} must be called NAME.rego, in letters, digits, `_` or `-`")
                    })?,
                    read_text(file)?,
                ))
            };
            let mut request = call.into_request()?;
            let policies = drafts.iter().map(read).collect::<anyhow::Result<_>>()?;
            request.agent_context.capability_token = caller.map(Into::into);
            let judgement = http
                .dry_run(&DryRun {
                    request: Json::of(&request)?,
                    policies,
                })
                .await?;
            printer.show(&judgement, |judgement| {
                say!(
                    "{}{}",
                    judgement.decision,
                    judgement
                        .error
                        .as_ref()
                        .map(|error| format!(" ({})", error.code))
                        .unwrap_or_default()
                );
                for reason in &judgement.reasons {
                    say!("  {reason}");
                }
            })?;
            Ok(exit_code(expect.map_or(
                judgement.decision != Decision::Deny,
                |expected| judgement.decision == expected,
            )))
        }
    }
}
