//! The endpoints for triggers.

use super::Access;
use crate::api::{Page, Removed, TriggerDefinition, TriggerInfo};

endpoints! {
    /// List the triggers.
    ListTriggers = GET "/v1/triggers" {
        access: Access::READER,
        reply: Page<TriggerInfo>,
    }

    /// Read a trigger.
    GetTrigger(name) = GET "/v1/triggers/{name}" {
        access: Access::READER,
        reply: TriggerInfo,
    }

    /// Call a tool on a schedule or on an event, with this key's rights.
    PutTrigger(name) = PUT "/v1/triggers/{name}" {
        access: Access::ADMIN,
        audit_action: "trigger.put",
        body: TriggerDefinition,
        reply: TriggerInfo,
    }

    /// Remove a trigger.
    RemoveTrigger(name) = DELETE "/v1/triggers/{name}" {
        access: Access::ADMIN,
        audit_action: "trigger.remove",
        reply: Removed,
    }
}
