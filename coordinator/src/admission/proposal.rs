//! The input of admission's checks, whether it comes from a new request or from a recorded call.

use std::sync::Arc;

use toolbus_infra::postgres::{CallRelations, ContextInputs, Inherited};
use toolbus_infra::telemetry::traces::TraceParent;
use toolbus_schemas::bridge::ResumeFrom;
use toolbus_schemas::json::Tree;
use toolbus_schemas::resources::Bounds;
use toolbus_schemas::state::Purpose;
use toolbus_schemas::{Json, Request};

use super::submission::Submission;
use crate::access::policy::Policy;

/// A call to be checked: one tool and the parameters for it.
pub(crate) struct ProposedCall<'a> {
    pub tool_id: &'a str,
    pub tool_version: Option<&'a str>,
    pub parameters: Tree,
    pub tool_context: Option<&'a Json>,
    pub intent: Option<&'a str>,
    pub session_id: Option<&'a str>,
    pub bounds: Bounds,
    /// The request came by the routing key that allows only sandboxed tools.
    pub needs_sandbox: bool,
    pub purpose: Purpose,
    /// JSON pointers to the parameters that an earlier tool of the same call marked as sensitive.
    pub sensitive: &'a [String],
    /// Policies to evaluate in place of the tenant's own, for a dry run.
    pub policies: Option<&'a [Arc<Policy>]>,
    pub relations: CallRelations,
    pub resume_from: Option<&'a ResumeFrom>,
    pub trace: Option<TraceParent>,
}

impl<'a> ProposedCall<'a> {
    pub(crate) fn from_request(request: &'a Request, parameters: Tree) -> Self {
        Self {
            tool_id: &request.tool_id,
            tool_version: request.tool_version.as_deref(),
            parameters,
            tool_context: request.tool_context.as_ref(),
            intent: request.intent.as_deref(),
            session_id: request.agent_context.session_id.as_deref(),
            bounds: request.bounds(),
            needs_sandbox: false,
            purpose: Purpose::Call,
            sensitive: &[],
            policies: None,
            relations: CallRelations {
                inherited: Inherited {
                    priority: request.priority,
                    ..Inherited::default()
                },
                context: ContextInputs {
                    documents: request.document_context.clone(),
                    ..ContextInputs::default()
                },
                ..CallRelations::default()
            },
            resume_from: request.resume_from.as_ref(),
            trace: None,
        }
    }

    pub(super) fn from_submission(submission: &'a Submission, parameters: Tree) -> Self {
        let mut proposal = Self {
            needs_sandbox: submission.reply_to.is_sandbox_request,
            purpose: submission.purpose,
            trace: submission.trace,
            ..Self::from_request(&submission.request, parameters)
        };
        if let Some(origin) = &submission.child_origin {
            proposal.relations = origin.relations.clone();
            proposal.sensitive = &origin.sensitive;
        }
        proposal
    }
}
