//! The routes for triggers.

use toolbus_schemas::api::{Removed, TriggerDefinition, TriggerInfo, endpoints};

use super::Http;
use crate::Error;

impl Http {
    pub async fn triggers(&self) -> Result<Vec<TriggerInfo>, Error> {
        self.request(endpoints::ListTriggers).all_pages().await
    }

    pub async fn trigger(&self, name: &str) -> Result<TriggerInfo, Error> {
        self.request(endpoints::GetTrigger { name }).send().await
    }

    /// Stores a trigger, whose tool is then called with the rights of this client's key.
    pub async fn put_trigger(
        &self,
        name: &str,
        trigger: &TriggerDefinition,
    ) -> Result<TriggerInfo, Error> {
        self.request(endpoints::PutTrigger { name })
            .body(trigger)
            .send()
            .await
    }

    pub async fn remove_trigger(&self, name: &str) -> Result<Removed, Error> {
        self.request(endpoints::RemoveTrigger { name }).send().await
    }
}
