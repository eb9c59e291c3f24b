//! The endpoints for hooks.

use super::Access;
use crate::api::{HookDefinition, HookInfo, Page, Removed};

endpoints! {
    /// List the hooks.
    ListHooks = GET "/v1/hooks" {
        access: Access::READER,
        reply: Page<HookInfo>,
    }

    /// Read a hook.
    GetHook(name) = GET "/v1/hooks/{name}" {
        access: Access::READER,
        reply: HookInfo,
    }

    /// Have a tool judge the calls of other tools, with this key's rights.
    PutHook(name) = PUT "/v1/hooks/{name}" {
        access: Access::ADMIN,
        audit_action: "hook.put",
        body: HookDefinition,
        reply: HookInfo,
    }

    /// Remove a hook.
    RemoveHook(name) = DELETE "/v1/hooks/{name}" {
        access: Access::ADMIN,
        audit_action: "hook.remove",
        reply: Removed,
    }
}
