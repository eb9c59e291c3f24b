//! The rules of a manifest that its types cannot state, and the compiled form that admits and
//! checks calls.

mod composition;

use std::ops::RangeInclusive;

use toolbus_schemas::credential::CredentialUse;
use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::{MAX_BUNDLE_TOOLS, MAX_RUN_SECONDS, MAX_TOOL_FILES_BYTES, MIB};
use toolbus_schemas::manifest::{Builtin, EntryPoint, Files, Manifest, Program, Run, Validate};
use toolbus_schemas::network::HostRule;
use toolbus_schemas::{CallError, Code, resources};

use crate::expression::{Template, TemplateError};
use crate::http_tool::ApiPlan;
use crate::redaction::sensitive;
use crate::validation::{CheckOptions, Schema, SchemaCheck, Side};
use crate::{credential, file_parameters, workflow};

/// This is generous because an imported MCP server has one credential for each of its variables.
const MAX_CREDENTIALS: usize = 128;
const YEAR_SECONDS: f64 = 366.0 * 86_400.0;
const MAX_FILES: usize = 10_000;
const MAX_PACKAGES: usize = 200;
/// Linux refuses a longer argument or environment variable.
const MAX_ARGUMENT_BYTES: usize = 128 * 1024 - 1;

/// A manifest's schemas and templates, ready for use.
#[derive(Debug)]
pub struct CompiledManifest {
    pub parameters: SchemaCheck,
    /// Absent unless results are validated.
    pub result: Option<SchemaCheck>,
    lock: Option<Template>,
    /// Whether any field of the parameters is marked `x-sensitive`.
    pub is_sensitive: bool,
    /// Whether any field of the parameters is declared as a file.
    pub takes_files: bool,
    /// What [`Manifest::hosts`] returns, which takes the parsing of a URL.
    pub hosts: Vec<HostRule>,
    /// The compiled request and reply handling, for a tool that calls an API.
    pub api_plan: Option<ApiPlan>,
    pub workflow: Option<workflow::WorkflowPlan>,
}

impl CompiledManifest {
    /// Evaluates the name of the call's lock. `parameters` is left unchanged: it is moved into the
    /// template's scope and back only to avoid a copy.
    pub fn lock_name(&self, parameters: &mut Tree) -> Result<Option<String>, CallError> {
        let Some(lock) = &self.lock else {
            return Ok(None);
        };
        let mut scope = Tree::object([("parameters", std::mem::replace(parameters, Tree::Null))]);
        let name = lock.text(&scope);
        scope
            .at_mut("/parameters")
            .into_iter()
            .for_each(|lent| std::mem::swap(lent, parameters));
        Ok(Some(name.map_err(|why| {
            match why {
                TemplateError::Missing(field) => CallError::for_field(
                    Code::SCHEMA_VIOLATION,
                    &field,
                    "is required: it names this call's lock",
                )
                .with_detail("side", Side::Parameters.as_str()),
                other => other.into(),
            }
        })?))
    }
}

pub fn compile(manifest: &Manifest) -> Result<CompiledManifest, CallError> {
    let check = |field, source, treatment| {
        SchemaCheck::new(source, treatment).map_err(|problem| invalid(field, problem))
    };
    // A preset's schemas only describe it. The tool that it calls does the checking.
    let is_checked = manifest.run.preset().is_none();
    let of_parameters = CheckOptions {
        side: Side::Parameters,
        repairs: is_checked && manifest.coerce,
        validates: is_checked && matches!(manifest.validate, Validate::In | Validate::Both),
        is_structured_content: false,
    };
    let of_result = CheckOptions {
        side: Side::Result,
        repairs: false,
        validates: is_checked && matches!(manifest.validate, Validate::Out | Validate::Both),
        is_structured_content: manifest.run.mcp().is_some(),
    };
    let result_schema = manifest
        .result_schema
        .as_ref()
        .filter(|_| of_result.validates);
    Ok(CompiledManifest {
        hosts: manifest.hosts(),
        parameters: check(
            "parameters_schema",
            &manifest.parameters_schema,
            of_parameters,
        )?,
        result: result_schema
            .map(|source| check("result_schema", source, of_result))
            .transpose()?,
        lock: manifest
            .lock
            .as_deref()
            .map(|lock| Template::compile(lock, &["parameters"]))
            .transpose()
            .map_err(|problem| invalid("lock", problem))?,
        api_plan: manifest.run.api().map(ApiPlan::compile).transpose()?,
        workflow: if let Run::Workflow(source) = &manifest.run {
            Some(workflow::WorkflowPlan::compile(source)?)
        } else {
            None
        },
        takes_files: file_parameters::is_declared_anywhere(&manifest.parameters_schema),
        is_sensitive: sensitive::is_marked_anywhere(&manifest.parameters_schema),
    })
}

/// Checks everything that must hold before a manifest is registered. The cost of this is unbounded,
/// so a coordinator runs it in the evaluator.
pub fn check(manifest: &Manifest) -> Result<(), CallError> {
    require(
        "description",
        !manifest.description.trim().is_empty(),
        "must say what the tool does",
    )?;
    let may_cache = manifest.cache.is_none() || manifest.side_effects.only_reads();
    require(
        "cache",
        may_cache,
        "needs `side_effects: pure` or `read`, since a cached call does not run",
    )?;
    require(
        "fallback",
        manifest.fallback.as_ref() != Some(&manifest.tool_id),
        "must name another tool",
    )?;
    for (field, tools) in [
        ("replaces", &manifest.replaces),
        ("requires", &manifest.requires),
    ] {
        require(
            field,
            tools.len() <= 32 && !tools.contains(&manifest.tool_id),
            "may name up to 32 other tools",
        )?;
    }
    check_credentials(manifest)?;
    resources::check_permission_lists(
        &manifest.permissions.filesystem,
        &manifest.permissions.network,
        Code::INVALID_MANIFEST,
    )?;
    manifest.limits.check(Code::INVALID_MANIFEST)?;
    check_numbers(manifest)?;
    require(
        "lock",
        manifest
            .lock
            .as_ref()
            .is_none_or(|lock| (1..=512).contains(&lock.len())),
        "must be 1 to 512 bytes",
    )?;
    if manifest.run.endpoint().is_some() {
        require(
            "permissions.filesystem",
            manifest.permissions.filesystem.is_empty(),
            "is only for sandboxed tools",
        )?;
    }
    if let Some(api) = manifest.run.api() {
        require(
            "run.paginate",
            api.paginate.is_none() || manifest.is_repeatable(),
            "needs `side_effects: read`",
        )?;
        let holds_nothing = manifest.lock.is_none() && manifest.cache.is_none();
        require(
            "run.await_callback",
            !api.await_callback || holds_nothing,
            "cannot have a `lock` or a `cache`",
        )?;
    }
    require(
        "isolation",
        manifest.isolation.is_none() || manifest.run.profile().is_sandboxed,
        "is only for sandboxed tools",
    )?;
    manifest.run.program().map(check_program).transpose()?;
    composition::check(manifest)?;
    for (field, source) in [
        ("parameters_schema", Some(&manifest.parameters_schema)),
        ("result_schema", manifest.result_schema.as_ref()),
    ] {
        source
            .map(Schema::compile)
            .transpose()
            .map_err(|problem| invalid(field, problem))?;
    }
    compile(manifest)?
        .workflow
        .map_or(Ok(()), |plan| plan.check_paths())
}

fn check_credentials(manifest: &Manifest) -> Result<(), CallError> {
    let field = "permissions.credentials";
    let uses = &manifest.permissions.credentials;
    if manifest.run.is_mcp() && !manifest.run.profile().is_sandboxed {
        let are_names = uses
            .iter()
            .all(|each| matches!(each, CredentialUse::Named(_)));
        let problem = format!("of a remote server is a list of up to {MAX_CREDENTIALS} names");
        return require(field, are_names && uses.len() <= MAX_CREDENTIALS, &problem);
    }
    require(
        field,
        uses.is_empty() || manifest.run.profile().is_sandboxed,
        "is only for sandboxed tools: an API takes `run.credential`",
    )?;
    require(
        field,
        uses.len() <= MAX_CREDENTIALS,
        &format!("may list {MAX_CREDENTIALS}"),
    )?;
    let variables: std::collections::HashSet<_> = uses.iter().map(|each| each.variable()).collect();
    require(
        field,
        variables.len() == uses.len(),
        "gives two credentials the same variable",
    )?;
    let are_variables = variables
        .iter()
        .all(|name| credential::is_variable_name(name));
    require(
        field,
        are_variables,
        "needs an `env` of up to 128 letters, digits, `_`, `.` or `-`",
    )?;
    let has_way_out =
        !manifest.permissions.network.is_empty() || uses.iter().all(|each| each.is_exposed());
    require(
        field,
        has_way_out,
        "needs the credential's hosts in `permissions.network`",
    )
}

fn check_numbers(manifest: &Manifest) -> Result<(), CallError> {
    let retry = manifest.retry;
    let breaker = manifest.circuit_breaker;
    let rate = manifest.rate_limit;
    let numbers: [(&str, Option<f64>, RangeInclusive<f64>); _] = [
        (
            "cache.ttl_seconds",
            manifest.cache.map(|cache| cache.ttl_seconds),
            0.001..=YEAR_SECONDS,
        ),
        (
            "retry.max_retries",
            retry.map(|retry| retry.max_retries.into()),
            0.0..=100.0,
        ),
        (
            "retry.backoff_base",
            retry.map(|retry| retry.backoff_base),
            0.0..=MAX_RUN_SECONDS,
        ),
        (
            "retry.backoff_mult",
            retry.map(|retry| retry.backoff_mult),
            1.0..=100.0,
        ),
        (
            "retry.max_backoff",
            retry.map(|retry| retry.max_backoff),
            0.0..=MAX_RUN_SECONDS,
        ),
        (
            "circuit_breaker.failure_rate",
            breaker.map(|breaker| breaker.failure_rate),
            1.0..=100.0,
        ),
        (
            "circuit_breaker.window",
            breaker.map(|breaker| breaker.window.into()),
            1.0..=1000.0,
        ),
        (
            "circuit_breaker.min_calls",
            breaker.map(|breaker| breaker.min_calls.into()),
            1.0..=1000.0,
        ),
        (
            "circuit_breaker.open_seconds",
            breaker.map(|breaker| breaker.open_seconds),
            0.001..=MAX_RUN_SECONDS,
        ),
        (
            "rate_limit.calls",
            rate.map(|rate| rate.calls.into()),
            1.0..=1_000_000.0,
        ),
        (
            "rate_limit.per_seconds",
            rate.map(|rate| rate.per_seconds),
            0.001..=YEAR_SECONDS,
        ),
        (
            "max_concurrency",
            manifest.max_concurrency.map(f64::from),
            1.0..=1_000_000.0,
        ),
        (
            "lock_wait_seconds",
            manifest.lock_wait_seconds,
            0.0..=YEAR_SECONDS,
        ),
        (
            "lease_seconds",
            manifest.lease_seconds,
            1.0..=MAX_RUN_SECONDS,
        ),
    ];
    numbers.into_iter().try_for_each(|(field, value, range)| {
        let problem = format!("must be from {} to {}", range.start(), range.end());
        require(
            field,
            value.is_none_or(|value| range.contains(&value)),
            &problem,
        )
    })
}

/// Compiles the plan of a built-in tool that takes it as its parameters. Returns `None` for any
/// other tool.
pub fn inline_plan(
    run: &Run,
    parameters: &Tree,
) -> Result<Option<workflow::WorkflowPlan>, CallError> {
    match run {
        Run::Builtin(Builtin::Workflow) => {
            workflow::WorkflowPlan::compile_inline(parameters).map(Some)
        }
        Run::Builtin(Builtin::Batch) => workflow::WorkflowPlan::compile_batch(parameters).map(Some),
        _ => Ok(None),
    }
}

fn check_program(program: &Program) -> Result<(), CallError> {
    let fits =
        |bytes: usize, text: &str| bytes + text.len() <= MAX_ARGUMENT_BYTES && !text.contains('\0');
    let problem =
        "must hold no NUL and nothing over 128 KiB; put long text in a file or the parameters";
    match &program.entry {
        EntryPoint::Command { command, .. } => require(
            "run.command",
            command.iter().all(|word| fits(0, word)),
            problem,
        )?,
        EntryPoint::Handler(handler) => {
            let is_path = |text: &str| {
                !text.is_empty() && !text.contains(|c: char| c == ':' || c.is_control())
            };
            let is_handler = |text: &String| {
                let parts = text.split_once(':');
                text.len() <= 1024
                    && parts.is_some_and(|(file, function)| is_path(file) && is_path(function))
            };
            require(
                "run.handler",
                is_handler(&handler.function),
                "must name a file and a function, like main.py:run",
            )?;
            let project = &handler.project;
            require(
                "run.project",
                project.is_empty()
                    || project.contains(&handler.function) && project.iter().all(is_handler),
                "must be a list of handlers, with this tool's among them",
            )?;
            require(
                "run.project",
                project.len() <= MAX_BUNDLE_TOOLS
                    && project.concat().len() <= MAX_ARGUMENT_BYTES / 4,
                &format!("may hold {MAX_BUNDLE_TOOLS} handlers, of 32 KiB in all"),
            )?;
        }
    }
    let is_entry =
        |text: &String| (1..=512).contains(&text.trim().len()) && !text.contains(char::is_control);
    let are_entries =
        program.packages.len() <= MAX_PACKAGES && program.packages.iter().all(is_entry);
    require(
        "run.packages",
        are_entries,
        &format!("may hold {MAX_PACKAGES} entries, such as numpy or `pip:six`"),
    )?;
    require(
        "run.image",
        program.image.iter().all(is_entry),
        "must name an image in a registry, or an archive's path",
    )?;
    require(
        "run.image",
        program.image.is_none() || program.packages.is_empty(),
        "cannot be given with `packages`",
    )?;
    require(
        "run.env",
        program
            .env
            .iter()
            .all(|(name, value)| fits(name.len() + 1, value)),
        problem,
    )?;
    let is_variable = |name: &String| !name.is_empty() && !name.contains(['=', '\0']);
    require(
        "run.env",
        program.env.keys().all(is_variable),
        "has a name that is empty or holds `=`",
    )?;
    check_files(&program.files)
}

pub(super) fn check_files(files: &Files) -> Result<(), CallError> {
    require(
        "run.files",
        files.len() <= MAX_FILES,
        &format!("may hold at most {MAX_FILES} files"),
    )?;
    let mut total = 0;
    for (path, content) in files {
        let field = format!("run.files.{path}");
        let is_part = |part: &str| {
            !["", ".", ".."].contains(&part) && part.len() <= 255 && !part.contains('\0')
        };
        require(
            &field,
            path.len() <= 1024 && path.split('/').all(is_part),
            "must be a relative path without `..`",
        )?;
        let under_a_file = path
            .match_indices('/')
            .any(|(end, _)| files.contains_key(&path[..end]));
        require(
            &field,
            !under_a_file,
            "lies beneath a name that is itself a file",
        )?;
        total += content
            .bytes()
            .map_err(|error| invalid(&field, format!("is not base64: {error}")))?
            .len();
    }
    if total > MAX_TOOL_FILES_BYTES {
        let problem = format!(
            "hold {total} bytes, and the limit is {} MiB",
            MAX_TOOL_FILES_BYTES / MIB
        );
        return Err(CallError::for_field(Code::TOO_LARGE, "run.files", problem));
    }
    Ok(())
}

fn require(field: &str, holds: bool, problem: &str) -> Result<(), CallError> {
    if holds {
        Ok(())
    } else {
        Err(invalid(field, problem))
    }
}

fn invalid(field: &str, problem: impl std::fmt::Display) -> CallError {
    CallError::for_field(Code::INVALID_MANIFEST, field, problem)
}
