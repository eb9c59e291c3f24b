//! Reads a request from the bus: a caller's, or one that a worker makes for a running tool.

use toolbus_core::redaction::sensitive::all_pointers;
use toolbus_infra::child_calls::{ChildRequest, RunningParent};
use toolbus_infra::crypto::vault::Vault;
use toolbus_infra::postgres::CallRelations;
use toolbus_schemas::request::Malformed;
use toolbus_schemas::{CallError, Request};

use crate::Coordinator;
use crate::admission::{ChildOrigin, Parent, ParentAttempt};

const SEARCH_TOOL: &str = "search_tools";

pub(crate) struct IncomingRequest {
    pub request: Request,
    pub parent: Option<Box<RunningParent>>,
}

impl IncomingRequest {
    pub(super) fn read(vault: &Vault, body: &[u8]) -> Result<Self, Malformed> {
        Ok(match ChildRequest::open(vault, body) {
            Some(ChildRequest { request, parent }) => Self {
                request,
                parent: Some(parent.into()),
            },
            None => Self {
                request: Request::read(body)?,
                parent: None,
            },
        })
    }
}

/// Gives a tool's call the rights that its parent's maker has now.
pub(super) async fn child_origin(
    coordinator: &Coordinator,
    request: &Request,
    parent: &RunningParent,
) -> Result<ChildOrigin, CallError> {
    let access = &coordinator.access;
    let caller = access.caller_of_running_tool(&parent.maker).await?;
    // The built-in search shows only what the caller may call, so it takes no right of its own.
    let is_search = request.tool_id == SEARCH_TOOL && {
        let found = (coordinator.registry).find(&caller.tenant_id, SEARCH_TOOL, None);
        found.await?.is_shared
    };
    let mut inherited = parent.inherited.clone();
    inherited.must_be_repeatable |= parent.is_behind;
    let parameters = request.parameters.as_ref();
    let secret_parameters = parameters.filter(|_| inherited.inherits_secrets);
    Ok(ChildOrigin {
        caller,
        parent: Some(Parent {
            id: parent.id,
            invocation_id: parent.invocation_id.clone(),
            attempt: Some(ParentAttempt {
                revision: parent.revision,
                is_behind: parent.is_behind,
                gives_up_place: parent.gives_up_place,
            }),
        }),
        relations: CallRelations {
            inherited,
            granted_tool: is_search.then(|| SEARCH_TOOL.to_owned()),
            needs_valid_token: true,
            ..CallRelations::default()
        },
        sensitive: secret_parameters.map(all_pointers).unwrap_or_default(),
        is_compensation: false,
    })
}
