//! The bodies of the routes that find tools.

use chrono::{DateTime, NaiveDate, Utc};
use schemars::JsonSchema;
use semver::Version;
use serde::{Deserialize, Serialize};

use crate::manifest::SideEffects;
use crate::words;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Search {
    /// What the tool should do, or its name.
    pub query: String,
    /// 5 when absent, and at most 100.
    pub limit: Option<u32>,
    pub category: Option<String>,
    /// A tool must have all of these tags.
    #[serde(alias = "tag", deserialize_with = "one_or_many")]
    pub tags: Vec<String>,
    /// A tool must have one of these side effects.
    #[serde(deserialize_with = "one_or_many")]
    pub side_effects: Vec<SideEffects>,
}

fn one_or_many<'de, D: serde::Deserializer<'de>, T: serde::de::DeserializeOwned>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    match serde_json::Value::deserialize(from)? {
        serde_json::Value::Null => Ok(Vec::new()),
        many @ serde_json::Value::Array(_) => serde_json::from_value(many),
        one => serde_json::from_value(one).map(|one| vec![one]),
    }
    .map_err(serde::de::Error::custom)
}

words! {
    SearchMode {
        /// By meaning, helped by words.
        Semantic = "semantic",
        /// By words alone.
        Text = "text",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Hits {
    /// The best first.
    pub items: Vec<Hit>,
    /// Always null.
    pub next_cursor: Option<String>,
    pub mode: SearchMode,
    /// Why some or all tools were matched by words alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notice: Option<String>,
    /// The part of the time that the query's embedding took.
    pub embedding_ms: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Hit {
    pub tool_id: String,
    /// Comparable only within one answer.
    pub score: f64,
    /// The version that a call gets.
    pub version: Version,
    pub tool_name: Option<String>,
    pub description: String,
    pub category: Option<String>,
    pub tags: Vec<String>,
    pub side_effects: SideEffects,
    pub parameters_schema: serde_json::Value,
}

/// The state of a tenant's search index.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SearchStatus {
    pub mode: SearchMode,
    pub notice: Option<String>,
    /// The embedding model. Null unless it is responding.
    pub model: Option<String>,
    pub tools: i64,
    pub intents: i64,
    /// How many tools and intents have yet to be embedded.
    pub pending: i64,
    /// How far the graph and the intents are behind the calls.
    pub lag_seconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct IntentsForgotten {
    /// How many intents were deleted.
    pub removed: i64,
}

/// What to recommend for. Several may be given.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Occasion {
    pub after: Option<String>,
    pub similar_to: Option<String>,
    pub context: Option<String>,
    /// Overrides the default ranking, or an experiment's.
    pub ranking: Option<Ranking>,
    /// 5 when absent, and at most 100.
    pub limit: Option<u32>,
}

words! {
    /// How much success and speed count beside relevance.
    #[derive(Default)]
    Ranking {
        #[default]
        Balanced = "balanced",
        /// Relevance alone.
        Relevant = "relevant",
        Reliable = "reliable",
        Fast = "fast",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Recommendations {
    pub items: Vec<Recommendation>,
    /// Always null.
    pub next_cursor: Option<String>,
    pub ranking: Ranking,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Recommendation {
    pub tool_id: String,
    pub score: f64,
    pub reason: String,
    pub description: String,
    /// The success rate of the tenant's calls in the last 14 days. Null if there were none.
    pub success_rate: Option<f64>,
    pub mean_ms: Option<f64>,
}

words! {
    Relation {
        /// From an agent to a tool.
        Uses = "uses",
        FollowedBy = "followed_by",
        /// In a workflow.
        DependsOn = "depends_on",
        SimilarTo = "similar_to",
        Replaces = "replaces",
        Requires = "requires",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Edge {
    pub kind: Relation,
    pub source: String,
    pub target: String,
    pub calls: i64,
    /// This and `duration_ms` are only for `uses` edges.
    pub failures: i64,
    pub duration_ms: i64,
    /// The number of calls with a half-life of 14 days, or a similarity, or 1 for an edge that a
    /// manifest declares.
    pub weight: f64,
}

/// One tool in the usage graph.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ToolUsage {
    /// The last 30 days, oldest first.
    pub days: Vec<ToolDay>,
    /// The 20 heaviest edges of each kind and direction.
    pub edges: Vec<Edge>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ToolDay {
    pub day: NaiveDate,
    pub version: String,
    pub calls: i64,
    pub failures: i64,
    /// The calls that started the tool. `duration_ms` covers only these.
    pub runs: i64,
    pub duration_ms: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewExperiment {
    pub rankings: [Ranking; 2],
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Experiment {
    pub started_at: DateTime<Utc>,
    pub arms: Vec<Arm>,
    /// The ranking that was followed more, once the difference is beyond chance.
    pub leader: Option<Ranking>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Arm {
    pub ranking: Ranking,
    pub offered: i64,
    /// The offers after which the agent called one of the tools within ten minutes.
    pub followed: i64,
}

words! {
    AdviceKind {
        Cache = "cache",
        Timeout = "timeout",
        Unused = "unused",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Advice {
    pub tool_id: String,
    pub kind: AdviceKind,
    pub message: String,
}

words! {
    /// A background job that runs on one coordinator at a time.
    Job {
        Embed = "embed",
        Mirror = "mirror",
        Relate = "relate",
        Decay = "decay",
        Advise = "advise",
        Retire = "retire",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct JobInfo {
    pub name: String,
    pub is_running: bool,
    pub due_at: DateTime<Utc>,
    pub runs: i64,
    pub finished_at: Option<DateTime<Utc>>,
}
