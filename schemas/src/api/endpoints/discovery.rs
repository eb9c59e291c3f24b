//! The endpoints for search, recommendations and the usage graph.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Access;
use crate::api::{
    Advice, Experiment, Hits, IntentsForgotten, NewExperiment, Occasion, Page, Recommendations,
    Removed, Search, SearchStatus, ToolUsage,
};

endpoints! {
    /// Find the tools that this key may call, by what they do.
    SearchTools = POST "/v1/tools/search" {
        access: Access::ANY_MEMBER,
        caller_fields: [agent_did, user_id, project_id],
        body: Search,
        reply: Hits,
    }

    /// Read how far indexing and learning have got.
    GetSearchStatus = GET "/v1/search" {
        access: Access::READER,
        reply: SearchStatus,
    }

    /// Forget what the search has learned from this tenant.
    ForgetIntents = DELETE "/v1/search/intents" {
        access: Access::ADMIN,
        audit_action: "search.forget",
        query: ToolQuery,
        reply: IntentsForgotten,
    }

    /// Recommend tools, each with its reason.
    Recommend = GET "/v1/recommendations" {
        access: Access::ANY_MEMBER,
        query: Occasion,
        caller_fields: [agent_did, project_id],
        reply: Recommendations,
    }

    /// Read a tool's calls by day, its agents and its related tools.
    GetToolUsage(id) = GET "/v1/tools/{id}/usage" {
        access: Access::READER,
        reply: ToolUsage,
    }

    /// List what the tenant's recent calls suggest.
    ListAdvice = GET "/v1/advice" {
        access: Access::READER,
        reply: Page<Advice>,
    }

    /// Read how often each of two rankings was followed.
    GetExperiment(id) = GET "/v1/projects/{id}/experiment" {
        access: Access::READER,
        reply: Experiment,
    }

    /// Split a project's agents between two rankings.
    StartExperiment(id) = PUT "/v1/projects/{id}/experiment" {
        access: Access::ADMIN,
        audit_action: "experiment.start",
        body: NewExperiment,
        reply: Experiment,
    }

    /// End a project's experiment.
    EndExperiment(id) = DELETE "/v1/projects/{id}/experiment" {
        access: Access::ADMIN,
        audit_action: "experiment.end",
        reply: Removed,
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ToolQuery {
    pub tool_id: Option<String>,
}
