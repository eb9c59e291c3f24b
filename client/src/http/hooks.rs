//! The routes for hooks.

use toolbus_schemas::api::{HookDefinition, HookInfo, Removed, endpoints};

use super::Http;
use crate::Error;

impl Http {
    pub async fn hooks(&self) -> Result<Vec<HookInfo>, Error> {
        self.request(endpoints::ListHooks).all_pages().await
    }

    pub async fn hook(&self, name: &str) -> Result<HookInfo, Error> {
        self.request(endpoints::GetHook { name }).send().await
    }

    /// Stores a hook, whose tool is then called with the rights of this client's key.
    pub async fn put_hook(&self, name: &str, hook: &HookDefinition) -> Result<HookInfo, Error> {
        self.request(endpoints::PutHook { name })
            .body(hook)
            .send()
            .await
    }

    pub async fn remove_hook(&self, name: &str) -> Result<Removed, Error> {
        self.request(endpoints::RemoveHook { name }).send().await
    }
}
