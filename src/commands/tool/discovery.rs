//! `toolbus tool search`, `recommend`, `usage`, `advice` and `forget`.

use std::process::ExitCode;

use toolbus_cli_support::output::{Printer, note, or_dash, print_table, say};
use toolbus_client::Http;
use toolbus_schemas::api::{Occasion, Ranking, Search};
use toolbus_schemas::excerpt;
use toolbus_schemas::manifest::SideEffects;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Find tools by what they do, or by name
    Search {
        #[arg(required = true)]
        query: Vec<String>,
        #[arg(long)]
        category: Option<String>,
        /// Only tools with this tag; repeat it for more
        #[arg(long = "tag")]
        tags: Vec<String>,
        /// Only tools with one of these, as `pure,read`
        #[arg(long, value_delimiter = ',')]
        side_effects: Vec<SideEffects>,
        #[command(flatten)]
        caller: CallerArgs,
    },
    /// Recommend tools, each with its reason. With no flag, those that the tenant uses most
    Recommend {
        /// The tool that was just called
        #[arg(long, value_name = "TOOL")]
        after: Option<String>,
        #[arg(long, value_name = "TOOL")]
        similar_to: Option<String>,
        /// What is to be done, in words
        #[arg(long)]
        context: Option<String>,
        /// balanced, relevant, reliable or fast
        #[arg(long)]
        ranking: Option<Ranking>,
        #[command(flatten)]
        caller: CallerArgs,
    },
    /// Show a tool's calls by day and version, its agents and its related tools
    Usage { tool: String },
    /// List what recent calls suggest: a cache, a longer timeout, a removal
    Advice,
    /// Forget what the search has learned from this tenant's intents
    Forget {
        /// Only this tool's
        tool: Option<String>,
    },
}

#[derive(clap::Args)]
pub struct CallerArgs {
    /// [default: 5]
    #[arg(long)]
    limit: Option<u32>,
    /// For this agent
    #[arg(long)]
    agent: Option<String>,
    /// Only this project's tools
    #[arg(long)]
    project: Option<String>,
}

impl CallerArgs {
    fn query(&self) -> Vec<(&'static str, String)> {
        let named = [("agent_did", &self.agent), ("project_id", &self.project)];
        named
            .into_iter()
            .filter_map(|(name, value)| Some((name, value.clone()?)))
            .collect()
    }
}

pub async fn run(action: &Action, http: &Http, printer: Printer) -> anyhow::Result<ExitCode> {
    match action {
        Action::Search {
            query,
            category,
            tags,
            side_effects,
            caller,
        } => {
            let query = query.join(" ");
            let category = category.clone();
            let tags = tags.clone();
            let side_effects = side_effects.clone();
            let search = Search {
                query,
                limit: caller.limit,
                category,
                tags,
                side_effects,
            };
            printer.show(&http.search(&search, &caller.query()).await?, |hits| {
                let rows = hits.items.iter().map(|hit| {
                    [
                        hit.tool_id.clone(),
                        format!("{:.2}", hit.score),
                        excerpt(hit.description.trim(), 80).into(),
                    ]
                });
                print_table(["TOOL", "SCORE", "DESCRIPTION"], rows);
                if let Some(notice) = &hits.notice {
                    note!("note: {notice}");
                }
            })
        }
        Action::Recommend {
            after,
            similar_to,
            context,
            ranking,
            caller,
        } => {
            let [after, similar_to, context] = [after, similar_to, context].map(Clone::clone);
            let request = Occasion {
                after,
                similar_to,
                context,
                ranking: *ranking,
                limit: caller.limit,
            };
            printer.show(&http.recommend(&request, &caller.query()).await?, |found| {
                let rows = found.items.iter().map(|each| {
                    let success = or_dash(
                        each.success_rate
                            .map(|rate| format!("{:.0}%", rate * 100.0)),
                    );
                    [
                        each.tool_id.clone(),
                        format!("{:.2}", each.score),
                        success,
                        or_dash(each.mean_ms),
                        each.reason.clone(),
                    ]
                });
                print_table(["TOOL", "SCORE", "SUCCESS", "MEAN MS", "REASON"], rows);
            })
        }
        Action::Usage { tool } => printer.show(&http.tool_usage(tool).await?, |usage| {
            let days = usage.days.iter().map(|day| {
                let mean_ms = or_dash(day.duration_ms.checked_div(day.runs));
                [
                    day.day.to_string(),
                    day.version.clone(),
                    day.calls.to_string(),
                    day.failures.to_string(),
                    mean_ms,
                ]
            });
            print_table(["DAY", "VERSION", "CALLS", "FAILURES", "MEAN MS"], days);
            say!("");
            let edges = usage.edges.iter().map(|edge| {
                [
                    edge.source.clone(),
                    edge.kind.to_string(),
                    edge.target.clone(),
                    edge.calls.to_string(),
                    format!("{:.2}", edge.weight),
                ]
            });
            print_table(["FROM", "RELATION", "TO", "CALLS", "WEIGHT"], edges);
        }),
        Action::Advice => {
            printer.list(http.advice().await?, ["TOOL", "KIND", "ADVICE"], |advice| {
                [
                    advice.tool_id.clone(),
                    advice.kind.to_string(),
                    advice.message.clone(),
                ]
            })
        }
        Action::Forget { tool } => printer
            .show(&http.forget_intents(tool.as_deref()).await?, |_| {
                say!("forgotten")
            }),
    }
}
