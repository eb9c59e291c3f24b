//! Sets up a project, a policy and a key, so that a benchmark's calls go through every admission
//! check.

use anyhow::{Context, ensure};
use serde_json::{from_value, json};
use toolbus_client::Http;

const NAME: &str = "bench";
const POLICY: &str = r#"package toolbus

deny contains "the number is negative" if {
    input.agent.project_id == "bench"
    input.parameters.n < 0
}

require_approval contains "it changes something" if {
    input.agent.project_id == "bench"
    not input.tool.side_effects in {"pure", "read"}
}
"#;

pub(super) struct GovernedProject {
    admin: Http,
    key_id: String,
    pub key: String,
}

impl GovernedProject {
    pub(super) async fn set_up(admin: Http) -> anyhow::Result<Self> {
        let is_free = admin.project(NAME).await.is_err() && admin.policy(NAME).await.is_err();
        ensure!(
            is_free,
            "the tenant already has a project or a policy called `{NAME}`: remove it first"
        );
        let limits =
            json!({"rate_limit": {"calls": u32::MAX, "per_seconds": 60}, "daily_quota": u32::MAX});
        admin.put_project(NAME, &from_value(limits)?).await?;
        admin
            .add_project_tool(NAME, &from_value(json!({"tool_id": "echo"}))?)
            .await?;
        admin.put_policy(NAME, POLICY.to_owned()).await?;
        let made = admin
            .create_key(&from_value(
                json!({"role": "agent", "agent_did": NAME, "project_id": NAME}),
            )?)
            .await?;
        Ok(Self {
            admin,
            key_id: made.id,
            key: made.key.context("the coordinator gave no key")?,
        })
    }

    pub(super) async fn remove(self) -> anyhow::Result<()> {
        self.admin.revoke_key(&self.key_id).await?;
        self.admin.remove_policy(NAME).await?;
        Ok(self.admin.remove_project(NAME).await.map(drop)?)
    }
}
