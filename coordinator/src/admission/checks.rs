//! All the checks of one call. New calls, fallbacks, approved calls and dry runs go through the
//! same function.

use std::sync::Arc;

use toolbus_core::file_parameters;
use toolbus_core::http_tool::ApiPlan;
use toolbus_core::redaction::{masking, sensitive};
use toolbus_core::resource_limits::resolve_limits;
use toolbus_core::validation::MAX_REPAIRS_LISTED;
use toolbus_infra::catalog::Definition;
use toolbus_infra::crypto::vault::{Hash, Vault};
use toolbus_infra::oauth;
use toolbus_infra::postgres::tools::ToolVersion;
use toolbus_infra::postgres::transitions::readmit::AdmittedColumns;
use toolbus_infra::postgres::{StoredCall, UpstreamKey};
use toolbus_schemas::api::{Feature, HookStage};
use toolbus_schemas::capability::AgentShare;
use toolbus_schemas::json::{Tree, to_bytes};
use toolbus_schemas::resources::Bounds;
use toolbus_schemas::state::{Purpose, Wait};
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{CallError, Code, artifact, excerpt};
use uuid::Uuid;

use super::proposal::ProposedCall;
use super::versions::VersionChooser;
use super::{keys, relations};
use crate::Coordinator;
use crate::access::Caller;
use crate::access::policy::{self, Policy};
use crate::access::rules::Project;
use crate::projects::sql::ProjectId;

const MAX_REASON_BYTES: usize = 512;

/// A call that has passed every check. If it has `approval_reasons`, it must still be approved
/// before it runs.
pub(crate) struct CheckedCall {
    pub tool: Arc<Definition>,
    pub is_deprecated: bool,
    pub call: StoredCall,
    pub project_with_quota: Option<ProjectId>,
    /// Whether the call has an intent that the search may learn from.
    pub has_learnable_intent: bool,
    needs_before_hooks: bool,
    /// Whether hooks must judge its result.
    pub(super) awaits_hooks: bool,
    lock_key: Option<Hash>,
    cache_key: Option<Hash>,
    share: Option<AgentShare>,
}

impl CheckedCall {
    pub(crate) fn to_columns(&self, vault: &Vault, execution: Uuid) -> AdmittedColumns {
        AdmittedColumns {
            call: self.call.seal(vault, execution),
            lock_key: self.lock_key.clone(),
            cache_key: self.cache_key.clone(),
            share: self.share.clone(),
            // Hooks come first, so that an approver sees the parameters as they have left them.
            wait: if self.call.approval_reasons.is_empty() || self.needs_before_hooks {
                self.wait_once_approved()
            } else {
                Some(Wait::Approval)
            },
            awaits_hooks: self.awaits_hooks,
        }
    }

    pub(crate) fn wait_once_approved(&self) -> Option<Wait> {
        if self.needs_before_hooks {
            return Some(Wait::BeforeHooks);
        }
        self.tool
            .manifest
            .run
            .profile()
            .is_run_by_coordinator()
            .then_some(Wait::Coordinator)
    }
}

/// Why a call may not run.
pub(crate) struct FailedCheck {
    pub error: CallError,
    /// The tool version that was chosen, if the checks got that far.
    pub tool: Option<Arc<Definition>>,
}

impl From<CallError> for FailedCheck {
    fn from(error: CallError) -> Self {
        Self { error, tool: None }
    }
}

/// Finds the tool version that the caller gets, and checks the call against it.
pub(crate) async fn check(
    coordinator: &Coordinator,
    caller: &Caller,
    mut proposal: ProposedCall<'_>,
) -> Result<CheckedCall, FailedCheck> {
    // No project, policy or list of tools applies to an admin who registers an MCP server.
    if proposal.purpose == Purpose::ListServerTools {
        let version = coordinator
            .registry
            .find(&caller.tenant_id, proposal.tool_id, proposal.tool_version)
            .await?;
        let tool = coordinator.registry.definition(&version).await?;
        return Ok(Box::pin(
            CallChecker {
                coordinator,
                caller,
                project: None,
                tool: &tool,
            }
            .run(&version, &[], proposal),
        )
        .await?);
    }
    let caller = &*caller.narrowed(&proposal.relations.inherited);
    let tool_id = proposal.tool_id;
    let is_granted = proposal.relations.granted_tool.as_deref() == Some(tool_id);
    // This check comes first, so that a caller learns nothing about a tool that it may not call.
    if !is_granted {
        caller.may_call(tool_id)?;
    }
    let tenant = coordinator.rules.tenant(&caller.tenant_id).await?;
    let is_hook = proposal.purpose == Purpose::Hook;
    // A hook judges the calls of every project, so it needs none of its own.
    let project = if is_hook && caller.project_id.is_none() {
        None
    } else {
        coordinator.rules.project_of(caller, &tenant).await?
    };
    let project = project.as_deref();
    let version = if is_granted {
        let registry = &coordinator.registry;
        (registry.find(&caller.tenant_id, tool_id, proposal.tool_version)).await?
    } else {
        if let Some(project) = project {
            project.may_call(tool_id)?;
        }
        let chooser = VersionChooser {
            caller,
            tenant: &tenant,
            project,
        };
        (chooser.resolve(coordinator, tool_id, proposal.tool_version)).await?
    };
    let (tool, _reservation) = coordinator
        .registry
        .load_definition_reserving_memory(&caller.tenant_id, &version)
        .await?;
    let not_found = |problem| CallError::for_field(Code::TOOL_NOT_FOUND, "tool_id", problem);
    if !tool.manifest.run.profile().is_listed && proposal.purpose != Purpose::ReadServerResource {
        return Err(not_found("names an MCP server: add a tool's name to it").into());
    }
    if !tenant.offers(project, &tool.manifest) {
        let problem = "names a tool that exists only where the feature `code` is on: an admin can \
            run `toolbus tenant --on code`";
        return Err(not_found(problem).into());
    }
    let policies = proposal.policies.unwrap_or(&tenant.policies);
    let checker = CallChecker {
        coordinator,
        caller,
        project,
        tool: &tool,
    };
    let run_checks = async {
        relations::check_nesting(&tool.manifest, &proposal.relations.inherited)?;
        relations::resolve(coordinator, caller, &tenant.settings, &tool, &mut proposal).await?;
        checker.run(&version, policies, proposal).await
    };
    let mut checked = run_checks.await.map_err(|error| FailedCheck {
        error,
        tool: Some(Arc::clone(&tool)),
    })?;
    checked.has_learnable_intent &= tenant.has_feature(project, Feature::Learning);
    checked
        .cache_key
        .take_if(|_| !tenant.has_feature(project, Feature::ResultCache));
    let hooked = [(tool_id, Some(&tool.version))];
    let has_hooks = |stage| !is_hook && tenant.hooks_for(stage, &hooked).next().is_some();
    checked.needs_before_hooks =
        !checked.call.relations.hooks.has_passed && has_hooks(HookStage::Before);
    checked.awaits_hooks = has_hooks(HookStage::After);
    Ok(checked)
}

/// Returns JSON pointers to those of `parameters` that a call of `tool` would treat as sensitive.
pub(crate) async fn find_sensitive(
    coordinator: &Coordinator,
    caller: &Caller,
    tool: &Arc<Definition>,
    parameters: &mut Tree,
) -> Result<Vec<String>, CallError> {
    let checker = CallChecker {
        coordinator,
        caller,
        project: None,
        tool,
    };
    checker.find_sensitive(&[], parameters).await
}

struct CallChecker<'a> {
    coordinator: &'a Coordinator,
    caller: &'a Caller,
    project: Option<&'a Project>,
    tool: &'a Arc<Definition>,
}

impl CallChecker<'_> {
    async fn run(
        &self,
        version: &ToolVersion,
        policies: &[Arc<Policy>],
        proposal: ProposedCall<'_>,
    ) -> Result<CheckedCall, CallError> {
        let Self {
            coordinator,
            caller,
            project,
            tool,
        } = self;
        let manifest = &self.tool.manifest;
        let vault = &coordinator.infra.vault;
        let tenant_id = &caller.tenant_id;
        let ProposedCall {
            tool_id,
            mut parameters,
            tool_context,
            intent,
            session_id,
            bounds,
            needs_sandbox,
            sensitive,
            ..
        } = proposal;
        version.status.check_callable(tool_id, &version.version)?;
        self.check_sandbox_and_user(needs_sandbox)?;
        // A hook sees the references to files as they are, so that it can hand them back.
        let is_hook = proposal.purpose == Purpose::Hook && proposal.relations.inherited.depth == 0;
        let gets_paths = manifest.run.profile().is_sandboxed && !is_hook;
        let sends_files = manifest
            .run
            .api()
            .is_some_and(|api| api.encoding.takes_files());
        // A schema that declares its files has said that its other strings are text.
        let declares_files = gets_paths && tool.compiled.takes_files;
        let mut repaired = Vec::new();
        if (gets_paths || sends_files) && !declares_files && manifest.coerce {
            repaired = artifact::uris_to_references(&mut parameters);
        }
        let mut inputs = gets_paths
            .then(|| artifact::extract_inputs(&mut parameters))
            .transpose()?;
        let budget = &coordinator.infra.budget;
        let validation = budget
            .evaluator
            .repair_and_validate(tenant_id, &tool.compiled.parameters, &mut parameters)
            .await;
        let sensitive = self.find_sensitive(sensitive, &mut parameters).await?;
        match validation {
            Ok(pointers) => repaired.extend(pointers),
            Err(mut error) => {
                masking::mask_error(&mut error, &sensitive::mask(parameters, &sensitive));
                return Err(error);
            }
        }
        repaired.truncate(MAX_REPAIRS_LISTED);
        if let Some(inputs) = inputs.as_mut().filter(|_| declares_files) {
            let schema = &manifest.parameters_schema;
            let resolve = || file_parameters::resolve(schema, &mut parameters, inputs);
            budget.run_cpu_bound(tenant_id, resolve).await?;
        }
        if manifest.run.profile().is_composite {
            budget
                .run_cpu_bound(tenant_id, || {
                    relations::check_composite(tool, &parameters, &bounds)
                })
                .await?;
        }
        let mut call = StoredCall {
            relations: proposal.relations,
            trace: proposal.trace,
            parameters: parameters.to_json(),
            tool_context: tool_context.cloned(),
            inputs: inputs.unwrap_or_default(),
            agent_bounds: caller.key_bounds(),
            request_bounds: bounds,
            intent: intent.map(str::to_owned),
            repaired,
            fallback_from: None,
            token: caller.token().cloned(),
            sensitive,
            credential_owners: Vec::new(),
            public_url: None,
            has_verified_user: caller.verified_user().is_some(),
            owner: keys::owner(vault, caller, manifest),
            pause_key: None,
            retention_days: coordinator.config.retention.as_secs() / 86_400,
            approval_reasons: Vec::new(),
            masks_results: manifest.mask_results
                || project.is_some_and(|project| project.settings.mask_results),
        };
        // The worker adds the operator's bounds, which may differ from pool to pool.
        let limits = resolve_limits(
            &Bounds::default(),
            [&call.agent_bounds, &call.token_bounds()],
            manifest,
            &tool.compiled.hosts,
            &call.request_bounds,
        )?;
        let mut lock_name = None;
        if manifest.lock.is_some() {
            lock_name = budget
                .run_cpu_bound(tenant_id, || tool.compiled.lock_name(&mut parameters))
                .await?;
        }
        call.approval_reasons = self.evaluate_policies(policies, &call).await?;
        let mut credentials = Vec::new();
        if manifest.run.endpoint().is_some() || !manifest.permissions.credentials.is_empty() {
            credentials = Box::pin(self.resolve_credentials(&mut call)).await?;
        }
        // An API tool's parameters keep their references to artifacts, since the worker reads the
        // files only as it writes the request.
        let uploads = sends_files
            .then(|| artifact::extract_inputs(&mut parameters.clone()))
            .transpose()?;
        let files = uploads.as_ref().unwrap_or(&call.inputs);
        call.relations.inherited.inherits_secrets |= coordinator
            .infra
            .artifacts
            .retain_inputs(caller.as_reader(), files)
            .await?;
        let lock_key = lock_name
            .map(|name| vault.hash("lock", &[tenant_id.as_bytes(), name.as_bytes()]))
            .or_else(|| keys::session_lock(vault, manifest, &call, session_id));
        relations::check_lock(lock_key.as_ref(), &call.relations.inherited)?;
        Ok(CheckedCall {
            tool: Arc::clone(tool),
            is_deprecated: version.status == ToolStatus::Deprecated,
            project_with_quota: project
                .filter(|project| project.is_metered())
                .map(|project| project.id.clone()),
            needs_before_hooks: false,
            awaits_hooks: false,
            lock_key,
            cache_key: keys::cache_key(vault, caller, tool, &call, &parameters, &credentials),
            share: keys::agent_share(vault, caller, tool, &limits, &call),
            has_learnable_intent: intent.is_some_and(|intent| !intent.trim().is_empty()),
            call,
        })
    }

    /// Refuses a tool that has no sandbox where the request demands one, or that acts for a user
    /// who is not verified.
    fn check_sandbox_and_user(&self, needs_sandbox: bool) -> Result<(), CallError> {
        let Self { caller, tool, .. } = self;
        let manifest = &tool.manifest;
        if needs_sandbox && !manifest.run.profile().is_sandboxed {
            let problem = format!(
                "names a `{}` tool, which runs in no sandbox: use tool.execute.request",
                manifest.run.kind()
            );
            return Err(CallError::for_field(Code::NO_SANDBOX, "tool_id", problem));
        }
        let has_unverified_user = caller.user_id.is_some() && caller.verified_user().is_none();
        // The API's request would lack its filter by user, and might then reach everybody's data.
        if has_unverified_user
            && tool
                .compiled
                .api_plan
                .as_ref()
                .is_some_and(ApiPlan::requires_verified_user)
        {
            let problem = "is not verified, and this tool acts for its user: \
                use a key that is bound to the user, or that has `act_for_users`";
            return Err(CallError::for_field(
                Code::NOT_ALLOWED,
                "agent_context.user_id",
                problem,
            ));
        }
        Ok(())
    }

    /// Returns JSON pointers to the sensitive parameters, including those that are `known` already.
    async fn find_sensitive(
        &self,
        known: &[String],
        parameters: &mut Tree,
    ) -> Result<Vec<String>, CallError> {
        let Self {
            coordinator,
            caller,
            tool,
            ..
        } = self;
        let manifest = &tool.manifest;
        let tenant_id = &caller.tenant_id;
        let budget = &coordinator.infra.budget;
        let mut sensitive = known.to_vec();
        let inline_plan_pointers = relations::inline_call_pointers(&manifest.run)
            .iter()
            .filter(|at| parameters.at_mut(at).is_some());
        sensitive.extend(inline_plan_pointers.map(|pointer| (*pointer).to_owned()));
        if tool.compiled.is_sensitive {
            let find = || sensitive::pointers(&manifest.parameters_schema, parameters);
            sensitive.extend(budget.run_cpu_bound(tenant_id, find).await);
        }
        if let Some(plan) = &tool.compiled.workflow {
            sensitive.extend(
                Box::pin(relations::sensitive_inputs(
                    coordinator,
                    tenant_id,
                    plan,
                    parameters,
                ))
                .await?,
            );
        }
        sensitive.sort_unstable();
        sensitive.dedup();
        Ok(sensitive)
    }

    /// Finds the call's credentials, and returns their ids and the ids of their OAuth grants.
    async fn resolve_credentials(&self, call: &mut StoredCall) -> Result<Vec<Uuid>, CallError> {
        let Self {
            coordinator,
            caller,
            tool,
            ..
        } = self;
        let config = &self.coordinator.config;
        let mut ids = Vec::new();
        for required_credential in tool.manifest.credentials() {
            let (credential_key, stored) = coordinator
                .rules
                .credential(caller, required_credential.name())
                .await?;
            stored
                .credential
                .check_use(&required_credential, &tool.manifest)?;
            let store_and_egress = (&coordinator.infra.store, &config.egress);
            if let Some(client) = oauth::GrantClient::new(
                store_and_egress,
                (&credential_key, &stored),
                caller.verified_user(),
                &config.public_url,
            )? {
                ids.push(coordinator.rules.oauth_grant_id(&client).await?);
            }
            ids.push(stored.id);
            call.credential_owners.push(credential_key.user_id);
        }
        let awaits_callback = tool.manifest.run.awaits_callback();
        call.public_url = (awaits_callback || !ids.is_empty()).then(|| config.public_url.clone());
        call.pause_key = tool.manifest.run.profile().obeys_pauses.then(|| {
            let host = tool.compiled.hosts.first();
            let parts = [caller.tenant_id.as_bytes(), &to_bytes(&(host, &ids))];
            UpstreamKey::from_hash(&coordinator.infra.vault.hash("pause", &parts))
        });
        Ok(ids)
    }

    /// Returns the reasons why the call needs approval, or fails if a policy denies it. A reason
    /// may quote a parameter, so each is masked.
    async fn evaluate_policies(
        &self,
        policies: &[Arc<Policy>],
        call: &StoredCall,
    ) -> Result<Vec<String>, CallError> {
        let mut reasons = Vec::from_iter(
            self.tool
                .manifest
                .requires_approval
                .then(|| "the tool requires approval".to_owned()),
        );
        if policies.is_empty() {
            return Ok(reasons);
        }
        let input = policy::input_for(self.caller, self.tool);
        let evaluator = &self.coordinator.infra.budget.evaluator;
        let verdict = Box::pin(evaluator.evaluate_policies(
            &self.caller.tenant_id,
            policies,
            input,
            &call.parameters,
        ))
        .await?;
        let mask_reason =
            |reason: &String| excerpt(&call.mask()(reason), MAX_REASON_BYTES).into_owned();
        if !verdict.denials.is_empty() {
            let denials: Vec<_> = verdict.denials.iter().map(mask_reason).collect();
            let message = format!("a policy denies the call: {}", denials.join("; "));
            return Err(CallError::new(Code::NOT_ALLOWED, message).with_detail("reasons", denials));
        }
        reasons.extend(verdict.approval_reasons.iter().map(mask_reason));
        Ok(reasons)
    }
}
