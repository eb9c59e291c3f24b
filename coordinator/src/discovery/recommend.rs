//! Recommends tools: collects the evidence for each, and weighs it by how reliably and how fast the
//! tool has run. No reason names a tool that the caller may not call.

use std::collections::HashMap;
use std::time::Instant;

use toolbus_schemas::api::{
    Edge, Feature, Hit, Occasion, Ranking, Recommendation, Recommendations, Relation,
};
use toolbus_schemas::capability::ToolNameSet;
use toolbus_schemas::{CallError, Code, excerpt};

use super::sql::experiments;
use super::sql::graph::read::{self, RecentToolStats, WHOLE_TENANT};
use super::{rounded, search, search_error};
use crate::admission::callable_tools::CallableTools;

/// How many candidates each source gives beyond the number asked for.
const EXTRA_CANDIDATES: u32 = 20;
/// The relevance of a relation that a manifest declares or a workflow implies. A tool that always
/// follows another has relevance 1.
const RELATED_WEIGHT: f64 = 0.5;
/// The weight of an agent's own habits when the request gives more specific context.
const HABIT_WEIGHT: f64 = 0.1;
const MAX_HABITS_FOLLOWED: usize = 3;
/// A tool that takes this long gets half of the score for speed.
const SLOW_MS: f64 = 1000.0;

#[derive(Default)]
struct Candidate {
    relevance: f64,
    /// The strongest reason, with what it contributed to the relevance.
    reason: (f64, String),
}

struct CandidateCollector<'a> {
    tools: &'a CallableTools<'a>,
    among: ToolNameSet,
    per_source_limit: u32,
    candidates: HashMap<String, Candidate>,
    replacements: Vec<Edge>,
}

pub(crate) async fn recommend(
    callable_tools: &CallableTools<'_>,
    occasion: Occasion,
) -> Result<Recommendations, CallError> {
    let store = &callable_tools.coordinator.infra.store;
    let limit = super::limit(occasion.limit)?;
    let began = Instant::now();
    if !callable_tools.has_feature(Feature::Recommendations) {
        return Err(CallError::new(
            Code::NOT_ALLOWED,
            "`recommendations` is switched off",
        ));
    }
    let mut experiment = None;
    let _permit = callable_tools
        .coordinator
        .search_limiter
        .acquire(callable_tools.tenant_id())
        .await?;
    if let (Some(project), Some(agent_did), None) = (
        callable_tools.project_id(),
        &callable_tools.caller.agent_did,
        occasion.ranking,
    ) {
        let arms = experiments::get(store, project)
            .await
            .map_err(search_error)?;
        experiment = arms.map(|arms| {
            (
                project,
                super::experiments::arm_of(&arms, agent_did).clone(),
                agent_did,
            )
        });
    }
    let ranking = occasion
        .ranking
        .or(experiment.as_ref().map(|(_, arm, _)| arm.ranking))
        .unwrap_or_default();

    let mut collector = CandidateCollector {
        tools: callable_tools,
        among: callable_tools.names(),
        per_source_limit: limit + EXTRA_CANDIDATES,
        candidates: HashMap::new(),
        replacements: Vec::new(),
    };
    collector.collect(&occasion).await?;
    let ids: Vec<_> = collector.candidates.keys().map(String::as_str).collect();
    let records = read::recent_stats(store, callable_tools.tenant_id(), &ids)
        .await
        .map_err(search_error)?;
    let weigh = |(tool_id, candidate): (String, Candidate)| {
        let record = records
            .iter()
            .find(|record| record.tool_id == tool_id)
            .cloned()
            .unwrap_or_default();
        Recommendation {
            score: rounded(candidate.relevance * performance_score(ranking, &record)),
            reason: candidate.reason.1,
            description: String::new(),
            success_rate: (record.calls > 0.0)
                .then(|| rounded(1.0 - record.failures / record.calls)),
            mean_ms: record.mean_ms.map(f64::round),
            tool_id,
        }
    };
    let mut weighed: Vec<_> = collector.candidates.into_iter().map(weigh).collect();
    for Edge { source, target, .. } in &collector.replacements {
        let ceiling = weighed
            .iter()
            .find(|new| new.tool_id == *source)
            .map_or(f64::MAX, |new| rounded(new.score * 0.9));
        weighed
            .iter_mut()
            .filter(|old| old.tool_id == *target)
            .for_each(|old| old.score = old.score.min(ceiling));
    }
    weighed.sort_by(|a, b| b.score.total_cmp(&a.score).then(a.tool_id.cmp(&b.tool_id)));
    let allowed = callable_tools
        .first_callable(weighed, |each| &each.tool_id, |_| true, limit)
        .await?
        .into_iter();
    let items: Vec<_> = allowed
        .map(|(each, tool)| Recommendation {
            description: tool.manifest.description.clone(),
            ..each
        })
        .collect();

    if let Some((project, arm, agent_did)) = experiment.filter(|_| !items.is_empty()) {
        let tools: Vec<_> = items.iter().map(|each| each.tool_id.as_str()).collect();
        experiments::record_offer(store, project, &arm, agent_did, &tools)
            .await
            .map_err(search_error)?;
    }
    metrics::histogram!("toolbus_graph_query_seconds", "query" => "recommend")
        .record(began.elapsed());
    Ok(Recommendations {
        items,
        next_cursor: None,
        ranking,
    })
}

/// Scores a tool's success rate and speed from 0 to 1. The success rate is smoothed with two
/// imaginary calls that succeed 90% of the time.
fn performance_score(ranking: Ranking, record: &RecentToolStats) -> f64 {
    let success = (record.calls - record.failures + 1.8) / (record.calls + 2.0);
    let speed = record.mean_ms.map_or(0.5, |ms| SLOW_MS / (SLOW_MS + ms));
    match ranking {
        Ranking::Relevant => 1.0,
        Ranking::Balanced => success * (0.75 + 0.25 * speed),
        Ranking::Reliable => success.powi(4),
        Ranking::Fast => success * speed,
    }
}

impl CandidateCollector<'_> {
    async fn collect(
        &mut self,
        Occasion {
            after,
            similar_to,
            context,
            ..
        }: &Occasion,
    ) -> Result<(), CallError> {
        for (field, tool_id) in [("after", after), ("similar_to", similar_to)] {
            if let Some(tool_id) = tool_id
                && !self.tools.is_listed_and_registered(tool_id).await?
            {
                let problem = format!(
                    "names no tool that this key may call: {:?}",
                    excerpt(tool_id, 80)
                );
                return Err(CallError::for_field(Code::TOOL_NOT_FOUND, field, problem));
            }
        }
        if let Some(tool_id) = after {
            self.add_followers(tool_id, 1.0).await?;
            for edge in self
                .incoming_edges(&[Relation::DependsOn, Relation::Requires], &[tool_id])
                .await?
            {
                let verb = if edge.kind == Relation::Requires {
                    "requires"
                } else {
                    "in workflows, it depends on"
                };
                self.add(
                    edge.source,
                    RELATED_WEIGHT * edge.weight.min(1.0),
                    format!("{verb} {tool_id}"),
                );
            }
        }
        if let Some(tool_id) = similar_to {
            self.add_hits(
                search::similar_to(self.tools, tool_id, self.per_source_limit).await?,
                &format!("is similar to {tool_id}"),
            );
        }
        if let Some(query) = context.clone() {
            self.add_hits(
                search::matching_text(self.tools, query, self.per_source_limit).await?,
                "fits the context",
            );
        }
        self.add_habits(after.is_some() || similar_to.is_some() || context.is_some())
            .await?;
        self.add_replacements(similar_to.as_deref()).await?;
        self.candidates.retain(|tool_id, _| {
            ![after, similar_to]
                .iter()
                .any(|own| own.as_ref() == Some(tool_id))
        });
        Ok(())
    }

    async fn add_followers(&mut self, tool_id: &str, worth: f64) -> Result<(), CallError> {
        for (edge, share) in self.outgoing_edges(Relation::FollowedBy, tool_id).await? {
            self.add(
                edge.target,
                worth * share,
                format!("followed {tool_id} {} in a session", times(edge.calls)),
            );
        }
        Ok(())
    }

    /// Adds the tools that the agent usually calls. If the request gives an occasion, habits only
    /// reorder the existing candidates.
    async fn add_habits(&mut self, has_occasion: bool) -> Result<(), CallError> {
        let agent_did = self
            .tools
            .caller
            .agent_did
            .as_deref()
            .filter(|agent_did| *agent_did != WHOLE_TENANT);
        let used = if let Some(agent_did) = agent_did {
            self.outgoing_edges(Relation::Uses, agent_did).await?
        } else {
            Vec::new()
        };
        for (place, (edge, share)) in used.into_iter().enumerate() {
            if has_occasion {
                self.candidates
                    .entry(edge.target)
                    .and_modify(|candidate| candidate.relevance *= 1.0 + HABIT_WEIGHT * share);
                continue;
            }
            if place < MAX_HABITS_FOLLOWED {
                self.add_followers(&edge.target, RELATED_WEIGHT * share)
                    .await?;
            }
            self.add(
                edge.target,
                share,
                format!("this agent has called it {}", times(edge.calls)),
            );
        }
        if !has_occasion && self.candidates.len() < self.per_source_limit as usize {
            for (edge, share) in self.outgoing_edges(Relation::Uses, WHOLE_TENANT).await? {
                self.add(
                    edge.target,
                    HABIT_WEIGHT * share,
                    format!("the tenant has called it {}", times(edge.calls)),
                );
            }
        }
        Ok(())
    }

    /// Adds each tool that replaces a candidate, with that candidate's relevance.
    async fn add_replacements(&mut self, similar_to: Option<&str>) -> Result<(), CallError> {
        let known: Vec<_> = self
            .candidates
            .keys()
            .map(String::as_str)
            .chain(similar_to)
            .collect();
        for edge in self.incoming_edges(&[Relation::Replaces], &known).await? {
            let old = self
                .candidates
                .get(&edge.target)
                .map_or(0.0, |old| old.relevance);
            let relevance = if similar_to == Some(&edge.target) {
                1.0
            } else {
                old
            };
            self.add(
                edge.source.clone(),
                relevance,
                format!("replaces {}", edge.target),
            );
            self.replacements.push(edge);
        }
        Ok(())
    }

    fn add_hits(&mut self, hits: Vec<Hit>, reason: &str) {
        hits.into_iter()
            .for_each(|hit| self.add(hit.tool_id, hit.score.min(1.0), reason.to_owned()));
    }

    fn add(&mut self, tool_id: String, relevance: f64, reason: String) {
        if relevance > 0.0 {
            let candidate = self.candidates.entry(tool_id).or_default();
            candidate.relevance += relevance;
            if relevance > candidate.reason.0 {
                candidate.reason = (relevance, reason);
            }
        }
    }

    /// Returns the edges from `source`, each with its fraction of their total weight.
    async fn outgoing_edges(
        &self,
        kind: Relation,
        source: &str,
    ) -> Result<Vec<(Edge, f64)>, CallError> {
        let store = &self.tools.coordinator.infra.store;
        let scope = (self.tools.tenant_id(), &self.among);
        let edges = read::outgoing_edges(store, scope, kind, source, self.per_source_limit)
            .await
            .map_err(search_error)?;
        let total: f64 = edges.iter().map(|edge| edge.weight).sum();
        Ok(edges
            .into_iter()
            .map(|edge| (edge.weight / total, edge))
            .map(|(share, edge)| (edge, share))
            .collect())
    }

    async fn incoming_edges(
        &self,
        kinds: &[Relation],
        targets: &[&str],
    ) -> Result<Vec<Edge>, CallError> {
        let store = &self.tools.coordinator.infra.store;
        let scope = (self.tools.tenant_id(), &self.among);
        read::incoming_edges(store, scope, kinds, targets, self.per_source_limit)
            .await
            .map_err(search_error)
    }
}

fn times(calls: i64) -> String {
    if calls == 1 {
        "once".to_owned()
    } else {
        format!("{calls} times")
    }
}
