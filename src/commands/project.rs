//! `toolbus project`: manages projects, with their tools, members, limits and usage.

use std::process::ExitCode;

use serde_json::json;
use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, or_dash, print_table, say};
use toolbus_client::{Error, Http};
use toolbus_schemas::api::{
    Experiment, Member, NewExperiment, ProjectChange, ProjectInfo, ProjectTool, Ranking,
};
use toolbus_schemas::capability::ToolRule;
use toolbus_schemas::manifest::RateLimit;

use crate::settings::FeatureArgs;

const HEADER: [&str; 5] = [
    "PROJECT",
    "RATE",
    "DAILY QUOTA",
    "MASKS RESULTS",
    "MEMBERS ONLY",
];

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a project, which allows no tool yet, or change the settings that are given
    Set(SettingsArgs),
    /// List the projects
    List,
    /// Show a project with its tools and members
    Show { project: String },
    /// Remove a project. Keys and tokens that are bound to it can then call nothing
    Remove { project: String },
    /// Allow tools, each as `csv_parser`, `github__*` or `refund@^2`
    Allow {
        project: String,
        #[arg(required = true)]
        tools: Vec<ToolRule>,
    },
    /// Take an entry off the allow-list
    Disallow { project: String, tool: String },
    /// Add an agent or a user. From then on the project is for members only
    AddMember(MemberArgs),
    /// Remove an agent or a user
    RemoveMember(MemberArgs),
    /// Compare two rankings of recommendations on the project's agents, or show how that is going
    Experiment {
        project: String,
        /// Start one, with two of: balanced, relevant, reliable, fast
        #[arg(num_args = 2)]
        rankings: Vec<Ranking>,
        #[arg(long, conflicts_with = "rankings")]
        end: bool,
    },
    /// Count the finished calls by day, tool and agent
    Usage {
        project: String,
        /// The first day, as 2030-01-31 [default: 30 days ago]
        #[arg(long, value_name = "DAY")]
        since: Option<String>,
    },
}

#[derive(clap::Args)]
struct SettingsArgs {
    project: String,
    #[command(flatten)]
    features: FeatureArgs,
    /// As 100/60, or `none`
    #[arg(
        long,
        value_name = "CALLS/SECONDS",
        value_parser = |text: &str| parse_or_none(text, parse_rate_limit)
    )]
    rate_limit: Option<Limit<RateLimit>>,
    /// Calls in a day of UTC, or `none`
    #[arg(
        long,
        value_name = "CALLS",
        value_parser = |text: &str| parse_or_none(text, |text| text.parse::<u32>().ok())
    )]
    daily_quota: Option<Limit<u32>>,
    /// Whether personal data is masked in its calls' results
    #[arg(long, value_name = "true|false", hide_possible_values = true)]
    mask_results: Option<bool>,
    /// Whether only its members may call in it
    #[arg(long, value_name = "true|false", hide_possible_values = true)]
    members_only: Option<bool>,
}

type Limit<T> = Option<T>;

#[derive(clap::Args)]
struct MemberArgs {
    project: String,
    #[arg(long, required_unless_present = "user", conflicts_with = "user")]
    agent: Option<String>,
    #[arg(long)]
    user: Option<String>,
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    match args.action {
        Action::Set(given) => printer.show(&set(&http, given).await?, |project| {
            print_table(HEADER, [row(project)])
        }),
        Action::List => printer.list(http.projects().await?, HEADER, row),
        Action::Show { project } => show(&http, &project, printer).await,
        Action::Remove { project } => printer.show_removed(&http.remove_project(&project).await?),
        Action::Allow { project, tools } => {
            for tool_id in tools {
                http.add_project_tool(&project, &ProjectTool { tool_id })
                    .await?;
            }
            show(&http, &project, printer).await
        }
        Action::Disallow { project, tool } => {
            printer.show_removed(&http.remove_project_tool(&project, &tool).await?)
        }
        Action::AddMember(MemberArgs {
            project,
            agent,
            user,
        }) => {
            http.add_member(
                &project,
                &Member {
                    agent_did: agent,
                    user_id: user,
                },
            )
            .await?;
            show(&http, &project, printer).await
        }
        Action::RemoveMember(MemberArgs {
            project,
            agent,
            user,
        }) => printer.show_removed(
            &http
                .remove_member(
                    &project,
                    &Member {
                        agent_did: agent,
                        user_id: user,
                    },
                )
                .await?,
        ),
        Action::Experiment {
            project, end: true, ..
        } => printer.show_removed(&http.end_experiment(&project).await?),
        Action::Experiment {
            project, rankings, ..
        } => match rankings.try_into() {
            Ok(rankings) => printer.show(
                &http
                    .start_experiment(&project, &NewExperiment { rankings })
                    .await?,
                print_experiment,
            ),
            Err(_) => printer.show(&http.experiment(&project).await?, print_experiment),
        },
        Action::Usage { project, since } => {
            let header = ["DAY", "TOOL", "AGENT", "CALLS", "FAILED", "RUN MS"];
            printer.list(
                http.usage(&project, since.as_deref()).await?,
                header,
                |used| {
                    let [calls, failed, ms] = [used.calls, used.failed, used.duration_ms]
                        .map(|number| number.to_string());
                    [
                        used.day.to_string(),
                        used.tool_id.clone(),
                        or_dash(used.agent_did.as_ref()),
                        calls,
                        failed,
                        ms,
                    ]
                },
            )
        }
    }
}

fn print_experiment(experiment: &Experiment) {
    let rows = experiment.arms.iter().map(|arm| {
        [
            arm.ranking.to_string(),
            arm.offered.to_string(),
            arm.followed.to_string(),
        ]
    });
    print_table(["RANKING", "OFFERED", "FOLLOWED"], rows);
    match experiment.leader {
        Some(leader) => say!("\n`{leader}` is followed more."),
        None => say!("\nSo far the difference could be chance."),
    }
}

async fn set(http: &Http, given: SettingsArgs) -> Result<ProjectInfo, Error> {
    let change = ProjectChange {
        rate_limit: given.rate_limit,
        daily_quota: given.daily_quota,
        mask_results: given.mask_results.map(Some),
        members_only: given.members_only.map(Some),
        features: given.features.changes(),
    };
    http.change_project(&given.project, &change).await
}

async fn show(http: &Http, id: &str, printer: Printer) -> anyhow::Result<ExitCode> {
    let (project, tools, members) =
        tokio::try_join!(http.project(id), http.project_tools(id), http.members(id))?;
    let tools: Vec<_> = tools.iter().map(|tool| tool.tool_id.to_string()).collect();
    let mut shown = json!(project);
    shown["tools"] = json!(tools);
    shown["members"] = json!(members);
    printer.show(&shown, |_| {
        print_table(HEADER, [row(&project)]);
        say!(
            "\ntools: {}",
            if tools.is_empty() {
                "none".to_owned()
            } else {
                tools.join(", ")
            }
        );
        for (feature, is_on) in &project.features {
            say!("{feature}: {}", if *is_on { "on" } else { "off" });
        }
        for id in members.iter().flat_map(|member| &member.agent_did) {
            say!("agent: {id}");
        }
        for id in members.iter().flat_map(|member| &member.user_id) {
            say!("user: {id}");
        }
    })
}

fn row(project: &ProjectInfo) -> [String; 5] {
    let rate = or_dash(
        project
            .rate_limit
            .map(|rate| format!("{}/{}", rate.calls, rate.per_seconds)),
    );
    [
        project.project_id.clone(),
        rate,
        or_dash(project.daily_quota),
        project.mask_results.to_string(),
        project.members_only.to_string(),
    ]
}

fn parse_or_none<T>(
    text: &str,
    read: impl Fn(&str) -> Option<T>,
) -> Result<Limit<T>, &'static str> {
    if text == "none" {
        Ok(None)
    } else {
        read(text).map(Some).ok_or("expected that form, or `none`")
    }
}

fn parse_rate_limit(text: &str) -> Option<RateLimit> {
    let (calls, seconds) = text.split_once('/')?;
    Some(RateLimit {
        calls: calls.parse().ok()?,
        per_seconds: seconds
            .parse()
            .ok()
            .filter(|seconds: &f64| seconds.is_finite())?,
    })
}
