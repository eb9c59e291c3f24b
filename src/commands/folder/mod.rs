//! `toolbus apply` and `toolbus export`: a tenant's configuration as a folder.
//!
//! ```text
//! tools/NAME/tool.yaml   with the tool's files beside it, or tools/NAME.yaml
//! tools/NAME/            a project, whose code declares its tools
//! projects/NAME.yaml
//! policies/NAME.rego
//! hooks/NAME.yaml
//! triggers/NAME.yaml
//! ```

pub mod apply;
mod definitions;
pub mod export;
mod export_tools;
mod read;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use toolbus_client::{Error, Http};
use toolbus_schemas::api::{Features, Member, ProjectInfo, ProjectSettings, ToolSummary};
use toolbus_schemas::manifest::RateLimit;

const SUBFOLDERS: [&str; 5] = ["tools", "projects", "policies", "hooks", "triggers"];

/// The content of a file in `projects/`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct ProjectFile {
    /// Defaults to the file's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    project_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rate_limit: Option<RateLimit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    daily_quota: Option<u32>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    mask_results: bool,
    /// A project that lists any member is members-only even without this.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    members_only: bool,
    #[serde(skip_serializing_if = "Features::is_empty")]
    features: Features,
    tools: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    agents: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    users: BTreeSet<String>,
}

impl ProjectFile {
    fn settings(&self) -> ProjectSettings {
        let Self {
            rate_limit,
            daily_quota,
            mask_results,
            members_only,
            features,
            ..
        } = self.clone();
        ProjectSettings {
            rate_limit,
            daily_quota,
            mask_results,
            members_only: Some(members_only),
            features,
        }
    }

    fn members(&self) -> Vec<Member> {
        let agents = self.agents.iter().map(|id| Member {
            agent_did: Some(id.clone()),
            user_id: None,
        });
        agents
            .chain(self.users.iter().map(|id| Member {
                agent_did: None,
                user_id: Some(id.clone()),
            }))
            .collect()
    }
}

async fn stored_projects(http: &Http) -> Result<BTreeMap<String, ProjectFile>, Error> {
    let mut all = BTreeMap::new();
    for ProjectInfo {
        project_id: id,
        rate_limit,
        daily_quota,
        mask_results,
        members_only,
        features,
    } in http.projects().await?
    {
        let (tools, members) = tokio::try_join!(http.project_tools(&id), http.members(&id))?;
        let tools = tools.iter().map(|tool| tool.tool_id.to_string()).collect();
        let agents = members
            .iter()
            .filter_map(|member| member.agent_did.clone())
            .collect();
        let users = members
            .into_iter()
            .filter_map(|member| member.user_id)
            .collect();
        all.insert(
            id,
            ProjectFile {
                project_id: None,
                rate_limit,
                daily_quota,
                mask_results,
                members_only,
                features,
                tools,
                agents,
                users,
            },
        );
    }
    Ok(all)
}

/// Returns the tenant's own callable tools. MCP servers' tools are left out, since they are added
/// and removed with their server. So are the tenant's copies of the built-in tools that run code,
/// which follow its settings.
async fn stored_tools(http: &Http) -> Result<Vec<ToolSummary>, Error> {
    let is_own = |tool: &ToolSummary| {
        !tool.shared
            && tool.kind != "mcp"
            && tool
                .status
                .check_callable(&tool.tool_id, &tool.version)
                .is_ok()
    };
    let mut tools = Vec::new();
    for tool in http.tools().await?.into_iter().filter(is_own) {
        if !is_code_tool(http, &tool.tool_id).await? {
            tools.push(tool);
        }
    }
    Ok(tools)
}

/// The name is compared first, since a manifest comes with all of its tool's files.
async fn is_code_tool(http: &Http, tool_id: &str) -> Result<bool, Error> {
    let has_its_name = ["run_script", "python_session"].contains(&tool_id);
    Ok(has_its_name && http.manifest(tool_id, None).await?.is_code_tool())
}
