//! The endpoints for projects, their tools, members and usage.

use chrono::NaiveDate;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Access;
use crate::api::{Member, Page, ProjectChange, ProjectInfo, ProjectTool, Removed, Usage};

endpoints! {
    /// List the projects.
    ListProjects = GET "/v1/projects" {
        access: Access::READER,
        query: ProjectListQuery,
        reply: Page<ProjectInfo>,
    }

    /// Read a project's settings.
    GetProject(id) = GET "/v1/projects/{id}" {
        access: Access::READER,
        reply: ProjectInfo,
    }

    /// Make a project, or change its settings that are given.
    PutProject(id) = PUT "/v1/projects/{id}" {
        access: Access::ADMIN,
        audit_action: "project.put",
        body: ProjectChange,
        reply: ProjectInfo,
    }

    /// Remove a project.
    RemoveProject(id) = DELETE "/v1/projects/{id}" {
        access: Access::ADMIN,
        audit_action: "project.remove",
        reply: Removed,
    }

    /// List what a project allows.
    ListProjectTools(id) = GET "/v1/projects/{id}/tools" {
        access: Access::READER,
        reply: Page<ProjectTool>,
    }

    /// Allow a tool or a pattern in a project.
    AddProjectTool(id) = POST "/v1/projects/{id}/tools" {
        access: Access::ADMIN,
        audit_action: "project.add_tool",
        body: ProjectTool,
        reply: ProjectTool,
    }

    /// Take an entry off a project's allow-list.
    RemoveProjectTool(id, tool_id) = DELETE "/v1/projects/{id}/tools/{tool_id}" {
        access: Access::ADMIN,
        audit_action: "project.remove_tool",
        reply: Removed,
    }

    /// Take the tool called usage off a project's allow-list.
    RemoveProjectToolUsage(id) = DELETE "/v1/projects/{id}/tools/usage" {
        access: Access::ADMIN,
        audit_action: "project.remove_tool",
        reply: Removed,
    }

    /// Count a project's calls by day, tool and agent.
    GetUsage(id) = GET "/v1/projects/{id}/tools/usage" {
        access: Access::READER,
        query: UsageQuery,
        reply: Page<Usage>,
    }

    /// List a project's members.
    ListMembers(id) = GET "/v1/projects/{id}/members" {
        access: Access::READER,
        reply: Page<Member>,
    }

    /// Add an agent or a user to a project.
    AddMember(id) = POST "/v1/projects/{id}/members" {
        access: Access::ADMIN,
        audit_action: "project.add_member",
        body: Member,
        reply: Member,
    }

    /// Remove an agent or a user from a project.
    RemoveMember(id) = DELETE "/v1/projects/{id}/members" {
        access: Access::ADMIN,
        audit_action: "project.remove_member",
        query: Member,
        reply: Removed,
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProjectListQuery {
    pub cursor: Option<String>,
    pub limit: Option<u32>,
    /// Accepted and ignored.
    #[schemars(skip)]
    pub since: Option<NaiveDate>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UsageQuery {
    pub cursor: Option<String>,
    pub limit: Option<u32>,
    /// The first day of usage to report.
    pub since: Option<NaiveDate>,
}
