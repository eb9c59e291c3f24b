//! Copies checkpoints to the tenant's own store, and reads them back.

use toolbus_infra::postgres::checkpoints;
use toolbus_schemas::json::Tree;
use toolbus_schemas::{CallError, Code, Json};

use super::BridgeTask;
use crate::access::unavailable;
use crate::executors::children::Secrecy;

impl BridgeTask<'_> {
    /// Copies the latest checkpoint. One that a later checkpoint has superseded is never sent.
    pub(super) async fn mirror_checkpoint(&mut self) -> Result<Json, CallError> {
        let store = &self.coordinator.infra.store;
        let execution = self.execution;
        let last = checkpoints::find(store, execution.id, &execution.tool_id, None)
            .await
            .map_err(unavailable)?;
        if let Some((bridge, number)) = self.settings.state.as_ref().zip(last) {
            let state = checkpoints::restore(store, execution.id, number)
                .await
                .map_err(unavailable)?;
            // A later checkpoint has replaced this one, and has queued its own copy.
            let Ok(state) = state else {
                return Ok(Json::empty_object());
            };
            let key = self.state_key(&execution.invocation_id);
            let serial = Tree::Number(number.to_string());
            let scope = Tree::object([
                ("key", key),
                ("number", serial),
                ("state", state.as_str().into()),
            ]);
            self.children.secrecy = Secrecy::All;
            self.children.may_outlive_parent = true;
            self.call_mapped_tool(&bridge.save, format!("save.{number}"), &scope)
                .await??;
        }
        Ok(Json::empty_object())
    }

    pub(super) async fn restore_checkpoint(&mut self) -> Result<Json, CallError> {
        let none = || {
            CallError::for_field(
                Code::CHECKPOINT_NOT_FOUND,
                "resume_from",
                "names no checkpoint, here or in the state bridge",
            )
        };
        let (bridge, resume) = self
            .settings
            .state
            .as_ref()
            .zip(self.call.relations.context.resume.as_ref())
            .ok_or_else(none)?;
        let scope = Tree::object([("key", self.state_key(&resume.invocation_id))]);
        self.children.secrecy = Secrecy::All;
        let failed = |why: String| {
            CallError::new(
                Code::RESTORE_FAILED,
                format!("the state bridge gave no state: {why}"),
            )
        };
        match self
            .call_mapped_tool(&bridge.restore, "restore".to_owned(), &scope)
            .await?
            .map_err(|error| failed(error.to_string()))?
        {
            Tree::Null => Err(none()),
            state => state
                .text()
                .parse()
                .map_err(|_| failed("what it holds is not JSON".to_owned())),
        }
    }

    /// The key under which the state is stored. No other caller or tool can derive the same key.
    fn state_key(&self, invocation_id: &str) -> Tree {
        let execution = self.execution;
        let key_id = execution
            .key_id
            .filter(|_| execution.agent_did.is_none())
            .unwrap_or_default();
        let [agent, user] = [&execution.agent_did, &execution.user_id]
            .map(|part| part.as_deref().unwrap_or_default());
        let names = [
            &execution.tenant_id,
            agent,
            user,
            &execution.tool_id,
            invocation_id,
        ]
        .map(str::as_bytes);
        let is_verified = [u8::from(self.call.has_verified_user)];
        let parts = [&names[..], &[key_id.as_bytes(), &is_verified]].concat();
        Tree::String(hex::encode(
            self.coordinator.infra.vault.hash("mirror", &parts),
        ))
    }
}
