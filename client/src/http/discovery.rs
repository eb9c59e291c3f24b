//! Search, recommendations and the usage graph.

use reqwest::Method;
use toolbus_schemas::api::{
    Advice, Experiment, Hits, NewExperiment, Occasion, Recommendations, Removed, Search,
    SearchStatus, ToolUsage,
};

use super::{Http, send};
use crate::{Error, Json};

impl Http {
    /// `caller` takes `agent_did`, `user_id` and `project_id`.
    pub async fn search(&self, search: &Search, caller: &[(&str, String)]) -> Result<Hits, Error> {
        send(
            self.request(Method::POST, &["v1", "tools", "search"])
                .query(caller)
                .json(search),
        )
        .await
    }

    pub async fn search_status(&self) -> Result<SearchStatus, Error> {
        send(self.request(Method::GET, &["v1", "search"])).await
    }

    /// Deletes the intents that search has learned from the tenant's calls, for one tool or for
    /// all.
    pub async fn forget_intents(&self, tool_id: Option<&str>) -> Result<Json, Error> {
        send(
            self.request(Method::DELETE, &["v1", "search", "intents"])
                .query(&[("tool_id", tool_id)]),
        )
        .await
    }

    /// `caller` is as for [`Self::search`].
    pub async fn recommend(
        &self,
        occasion: &Occasion,
        caller: &[(&str, String)],
    ) -> Result<Recommendations, Error> {
        send(
            self.request(Method::GET, &["v1", "recommendations"])
                .query(occasion)
                .query(caller),
        )
        .await
    }

    pub async fn tool_usage(&self, tool_id: &str) -> Result<ToolUsage, Error> {
        send(self.request(Method::GET, &["v1", "tools", tool_id, "usage"])).await
    }

    pub async fn advice(&self) -> Result<Vec<Advice>, Error> {
        self.fetch_all_pages(&["advice"], &()).await
    }

    pub async fn experiment(&self, project: &str) -> Result<Experiment, Error> {
        send(self.request(Method::GET, &["v1", "projects", project, "experiment"])).await
    }

    pub async fn start_experiment(
        &self,
        project: &str,
        experiment: &NewExperiment,
    ) -> Result<Experiment, Error> {
        send(
            self.request(Method::PUT, &["v1", "projects", project, "experiment"])
                .json(experiment),
        )
        .await
    }

    pub async fn end_experiment(&self, project: &str) -> Result<Removed, Error> {
        send(self.request(Method::DELETE, &["v1", "projects", project, "experiment"])).await
    }
}
