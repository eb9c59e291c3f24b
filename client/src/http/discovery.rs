//! Search, recommendations and the usage graph.

use toolbus_schemas::api::endpoints;
use toolbus_schemas::api::{
    Advice, Experiment, Hits, NewExperiment, Occasion, Recommendations, Removed, Search,
    SearchStatus, ToolUsage,
};

use super::Http;
use super::request::fetch_json;
use crate::{Error, Json};

impl Http {
    /// `caller` takes `agent_did`, `user_id` and `project_id`.
    pub async fn search(&self, search: &Search, caller: &[(&str, String)]) -> Result<Hits, Error> {
        self.request(endpoints::SearchTools)
            .query_pairs(caller)
            .body(search)
            .send()
            .await
    }

    pub async fn search_status(&self) -> Result<SearchStatus, Error> {
        self.request(endpoints::GetSearchStatus).send().await
    }

    /// Deletes the intents that search has learned from the tenant's calls, for one tool or for
    /// all.
    pub async fn forget_intents(&self, tool_id: Option<&str>) -> Result<Json, Error> {
        let delete = self
            .request(endpoints::ForgetIntents)
            .query_pairs(&[("tool_id", tool_id)]);
        fetch_json(delete.untyped()).await
    }

    /// `caller` is as for [`Self::search`].
    pub async fn recommend(
        &self,
        occasion: &Occasion,
        caller: &[(&str, String)],
    ) -> Result<Recommendations, Error> {
        self.request(endpoints::Recommend)
            .query(occasion)
            .query_pairs(caller)
            .send()
            .await
    }

    pub async fn tool_usage(&self, tool_id: &str) -> Result<ToolUsage, Error> {
        self.request(endpoints::GetToolUsage { id: tool_id })
            .send()
            .await
    }

    pub async fn advice(&self) -> Result<Vec<Advice>, Error> {
        self.request(endpoints::ListAdvice).all_pages().await
    }

    pub async fn experiment(&self, project: &str) -> Result<Experiment, Error> {
        self.request(endpoints::GetExperiment { id: project })
            .send()
            .await
    }

    pub async fn start_experiment(
        &self,
        project: &str,
        experiment: &NewExperiment,
    ) -> Result<Experiment, Error> {
        self.request(endpoints::StartExperiment { id: project })
            .body(experiment)
            .send()
            .await
    }

    pub async fn end_experiment(&self, project: &str) -> Result<Removed, Error> {
        self.request(endpoints::EndExperiment { id: project })
            .send()
            .await
    }
}
